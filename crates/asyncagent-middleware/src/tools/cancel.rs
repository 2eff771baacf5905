use asyncagent_core::Status;

use super::{
    Scope,
    args::Args,
    reply::{Failure, Reply},
    report::{Report, shorten},
    turn::Later,
};
use crate::driver::TaskView;

pub async fn run(scope: &Scope<'_>, args: &Args<'_>, later: &Later) -> Result<Reply, Failure> {
    let record = scope.named_task(args)?;
    let task = scope.tasks.task(&record);
    let reply = |view: TaskView, confirmed: bool, note: String| {
        let mut report = Report::brief(scope.names, &view, view.record.latest());
        report.add("stop_confirmed", confirmed);
        report.add("note", note);
        task.hand_over(&view.record, false);
        Ok(Reply::one(report, &view.record, view.record.latest()))
    };

    let (mut view, stopped) = match scope.tasks.landed(&task, &later.updates).await {
        Ok(true) => {
            return reply(
                task.view(Some(&record)),
                true,
                "It was stopped, and then took your next update.".into(),
            );
        }
        Err(error) if error.is_transient() => (scope.tasks.stop_later(&record), Err(error)),
        _ => scope.tasks.stop(&record).await,
    };
    let mut notes = vec![match (&stopped, view.status()) {
        (Ok(()), Status::Cancelled) => "Stopped.".into(),
        (Ok(()), _) => "It had already ended, so there was nothing to stop.".into(),
        (Err(why), _) => format!(
            "The stop is unconfirmed: {}. The task may still be running. It stays tracked, and {} how it ends.",
            shorten(&why.to_string(), 300),
            scope.how_it_is_told()
        ),
    }];
    let told = view.tell(|seen| seen.status == Status::Cancelled);
    notes.extend(
        told.iter().filter_map(|(_, seen)| Some(shorten(seen.error.as_ref()?, 300).into_owned())),
    );
    reply(view, stopped.is_ok(), notes.join(" "))
}
