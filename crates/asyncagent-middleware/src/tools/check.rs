use std::slice;

use super::{Args, Failure, Reply, named_task};
use crate::{
    report::{PAGE, Report},
    tracking::{LOOK_LIMIT, refresh},
    turn::Turn,
};

pub async fn run(turn: &Turn<'_>, args: &Args<'_>) -> Result<Reply, Failure> {
    let record = named_task(turn, args)?;
    let offset = args.number("offset")?.unwrap_or(0.0).min(u32::MAX.into()) as usize;
    let chosen = match args.optional_text(&["run_id"])?.map(str::trim) {
        None => None,
        Some(wanted) => {
            let run = record
                .runs()
                .iter()
                .rfind(|run| run.run_id.as_ref().is_some_and(|id| id.as_str() == wanted));
            Some(
                run.ok_or_else(|| {
                    Failure::new("The task has no such run. Leave `run_id` out for its latest.")
                })?
                .key,
            )
        }
    };
    let task = turn.track(&record);
    refresh(slice::from_ref(&task), chosen.or(Some(record.latest().key)), LOOK_LIMIT).await;

    let mut snapshot = task.snapshot();
    let run =
        chosen.and_then(|key| snapshot.record.run(key)).unwrap_or(snapshot.record.latest()).clone();
    let report = Report::full(&turn.shared.names, &snapshot, &run, offset, PAGE);
    // A later page alone doesn't show the outcome.
    if let Some(outcome) = snapshot.outcome(&run).filter(|_| offset == 0) {
        snapshot.mark_reported(&outcome);
    }
    match report.cut {
        // The next page is read from memory.
        true => task.watch(),
        false => task.release(&snapshot.record),
    }
    Ok(Reply::one(report, &snapshot.record, &run))
}
