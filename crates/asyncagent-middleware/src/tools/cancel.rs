use asyncagent_core::Status;

use super::{Args, Failure, Reply, named_task};
use crate::{
    conversation::Call,
    report::{Report, shorten},
    tracking::Snapshot,
    turn::Turn,
};

/// `later` holds the calls after this one, if this one may have run before.
pub async fn run(turn: &Turn<'_>, args: &Args<'_>, later: &[Call<'_>]) -> Result<Reply, Failure> {
    let record = named_task(turn, args)?;
    let task = turn.track(&record);
    let reply = |snapshot: Snapshot, confirmed: bool, note: String| {
        let mut report = Report::brief(&turn.shared.names, &snapshot, snapshot.record.latest());
        report.add("stop_confirmed", confirmed);
        report.add("note", note);
        task.release(&snapshot.record);
        Ok(Reply::one(report, &snapshot.record, snapshot.record.latest()))
    };

    let stopped = match turn.overtaken(&task, later).await {
        Ok(true) => {
            return reply(
                task.snapshot(),
                true,
                "It was stopped, and then took your next update.".into(),
            );
        }
        Err(error) if error.is_transient() => {
            task.cancel_later(&record);
            Err(error)
        }
        // Even a task that looks finished may have been given a run that we haven't heard of.
        _ => task.cancel().await,
    };
    let (mut snapshot, mut caveats) = (task.snapshot(), Vec::new());
    for outcome in snapshot
        .news()
        .filter(|outcome| outcome.seen.status == Status::Cancelled)
        .collect::<Vec<_>>()
    {
        caveats.extend(outcome.seen.error.as_deref().map(|text| shorten(text, 300).into_owned()));
        snapshot.mark_reported(&outcome);
    }
    let note = match (&stopped, snapshot.record.status()) {
        (Ok(()), Status::Cancelled) => "Stopped.".into(),
        (Ok(()), _) => "It had already ended, so there was nothing to stop.".into(),
        (Err(why), _) => format!(
            "The stop is unconfirmed: {}. The task may still be running. It stays tracked, and you will be told how it ends.",
            shorten(&why.to_string(), 300)
        ),
    };
    caveats.insert(0, note);
    reply(snapshot, stopped.is_ok(), caveats.join(" "))
}
