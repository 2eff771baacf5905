use asyncagent_core::{ClientError, Message, Status, TaskRecord, Uuid};

use super::{Args, Failure, Reply, limits, named_task};
use crate::{
    conversation::Call,
    report::{Report, shorten},
    tracking::Sent,
    turn::Turn,
};

/// `replay` holds the calls after this one, if this one may have run before.
pub async fn run(
    turn: &Turn<'_>,
    args: &Args<'_>,
    key: Uuid,
    replay: Option<&[Call<'_>]>,
) -> Result<Reply, Failure> {
    let record = named_task(turn, args)?;
    let message = args.text(&["message"])?;
    let task = turn.track(&record);
    let sent = match replay {
        Some(later) => match task.landed(key).await {
            Ok(false) => turn.overtaken(&task, later).await,
            landed => landed,
        },
        None => Ok(false),
    };
    let request =
        turn.with_context(task.request(key, vec![Message::human(message)]), &record.location);
    let sent = match sent {
        Ok(true) => Ok(Sent::Delivered),
        Ok(false) => {
            if let Some(spec) = task.spec.as_ref().filter(|_| !record.is_live()) {
                limits::admit(turn, spec).await?;
            }
            task.update(request).await
        }
        Err(error) if error.is_transient() => Ok(task.hold(&request, Some(unknown(&error)))),
        Err(error) => Err(unknown(&error)),
    };

    let mut snapshot = task.snapshot();
    let note = match sent {
        Ok(Sent::Delivered) if *snapshot.record.status() != Status::Pending => {
            "The task now follows your message.".into()
        }
        Ok(Sent::Delivered | Sent::Held(None)) => {
            "Queued. It starts when the current run ends.".into()
        }
        Ok(Sent::Held(Some(why))) => {
            format!(
                "Kept, and sent once as soon as possible; don't repeat it. For now, {}.",
                shorten(&why.to_string(), 300)
            )
        }
        Err(error @ ClientError::OutcomeUnknown { .. }) => {
            let text = format!(
                "The outcome of this update is unknown ({error}). It was not sent again; check the task first."
            );
            return Err(Failure::new(text).about(snapshot.record));
        }
        Err(error) => {
            return Err(
                Failure::new(format!("The update was not sent: {error}")).about(snapshot.record)
            );
        }
    };
    let mut report = Report::brief(&turn.shared.names, &snapshot, snapshot.record.latest());
    report.add("note", note);
    let dropped = snapshot.news().find(|outcome| {
        outcome.seen.status == Status::Cancelled && outcome.seen.question.is_some()
    });
    if let Some(outcome) = dropped {
        let question =
            outcome.seen.question.as_ref().map(|question| question.text()).unwrap_or_default();
        report.add("dropped_question", shorten(&question, 2_000));
        snapshot.mark_reported(&outcome);
    }
    Ok(Reply::one(report, &snapshot.record, snapshot.record.latest()))
}

fn unknown(error: &ClientError) -> ClientError {
    ClientError::OutcomeUnknown {
        thread_id: None,
        cause: format!("the call was cut off, and {error}"),
    }
}

/// The record of a task whose update was cut off after it had been sent.
pub async fn settle(turn: &Turn<'_>, args: &Args<'_>, key: Uuid) -> Option<TaskRecord> {
    let record = named_task(turn, args).ok().filter(|record| record.run(key).is_none())?;
    let task = turn.track(&record);
    match task.landed(key).await {
        Ok(true) => {}
        // It isn't looked for again, so the watcher has to find it, or send it.
        Err(error) if error.is_transient() => {
            let request = task.request(key, vec![Message::human(args.text(&["message"]).ok()?)]);
            task.hold(&request, Some(unknown(&error)));
        }
        _ => return None,
    }
    Some(task.snapshot().record)
}
