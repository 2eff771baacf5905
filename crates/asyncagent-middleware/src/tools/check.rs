use asyncagent_core::RunRecord;

use super::{
    Scope,
    args::Args,
    reply::{Failure, Reply},
    report::{PAGE, Report},
};

pub async fn run(scope: &Scope<'_>, args: &Args<'_>) -> Result<Reply, Failure> {
    let record = scope.named_task(args)?;
    let offset = args.number("offset")?.unwrap_or(0.0).min(u32::MAX.into()) as usize;
    let chosen = args.optional_text(&["run_id"])?.map(|wanted| {
        let is_it =
            |run: &&RunRecord| run.run_id.as_ref().is_some_and(|id| id.as_str() == wanted.trim());
        let missing =
            || Failure::new("The task has no such run. Leave `run_id` out for its latest.");
        record.runs().iter().rfind(is_it).map(|run| run.key).ok_or_else(missing)
    });
    let chosen = chosen.transpose()?;
    let (task, mut view) = scope.tasks.inspect(&record, chosen).await;

    let run = chosen.and_then(|key| view.record.run(key)).unwrap_or(view.record.latest()).clone();
    let report = Report::full(scope.names, &view, &run, offset, PAGE);
    // A later page alone doesn't show the outcome.
    if offset == 0 {
        view.mark_told(run.key);
    }
    task.hand_over(&view.record, report.cut);
    Ok(Reply::one(report, &view.record, &run))
}
