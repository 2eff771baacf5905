use asyncagent_core::{ClientError, Status, Uuid};

use super::{
    Scope,
    args::Args,
    reply::{Failure, Reply},
    report::{Report, shorten},
};
use crate::{
    api::{Instruction, TaskError},
    conversation::Attempt,
};

/// `later` holds the keys of the updates after this one, if this one may have run before.
pub async fn run(
    scope: &Scope<'_>,
    args: &Args<'_>,
    key: Uuid,
    attempt: Attempt,
    later: &[Uuid],
) -> Result<Reply, Failure> {
    let (record, tasks) = (scope.named_task(args)?, &scope.tasks);
    let (instruction, task) = (Instruction::new(args.text(&["message"])?), tasks.task(&record));
    let has_landed = match attempt {
        Attempt::First => Ok(false),
        _ => tasks.landed(&task, &[&[key], later].concat()).await,
    };
    let held_up_by = match has_landed {
        Ok(true) => Ok(None),
        Ok(false) => tasks.instruct(&record, key, &instruction, false).await,
        Err(ClientError::Unsupported(_)) if attempt == Attempt::Unknown => {
            tasks.instruct(&record, key, &instruction, false).await
        }
        Err(error) if error.is_transient() => {
            tasks.instruct(&record, key, &instruction, true).await
        }
        Err(error) => Err(ClientError::OutcomeUnknown {
            thread_id: None,
            cause: format!("the call was cut off, and {error}"),
        }
        .into()),
    };

    let mut view = task.view(Some(&record));
    let note = match held_up_by {
        Ok(None) if *view.status() != Status::Pending => {
            "The task now follows your message.".into()
        }
        Ok(None) => "Queued. It starts when the current run ends.".into(),
        Ok(Some(why)) => format!(
            "Kept, and sent once as soon as possible; don't repeat it. For now, {}.",
            shorten(&why.to_string(), 300)
        ),
        Err(TaskError::Limit(limit)) => return Err(limit.into()),
        Err(TaskError::Client(error @ ClientError::OutcomeUnknown { .. })) => {
            let text = format!(
                "The outcome of this update is unknown ({error}). It was not sent again; check the task first."
            );
            return Err(Failure::new(text).about(view.record));
        }
        Err(error) => {
            return Err(
                Failure::new(format!("The update was not sent: {error}")).about(view.record)
            );
        }
    };
    let mut report = Report::brief(scope.names, &view, view.record.latest());
    report.add("note", note);
    let dropped = view.tell(|seen| seen.status == Status::Cancelled && seen.question.is_some());
    let dropped: Vec<_> =
        dropped.iter().filter_map(|(_, seen)| Some(seen.question.as_ref()?.text())).collect();
    if !dropped.is_empty() {
        report.add("dropped_question", shorten(&dropped.join("\n"), 2_000));
        task.hand_over(&view.record, false);
    }
    Ok(Reply::one(report, &view.record, view.record.latest()))
}

/// Notes the run of an update that was cut off after it had been sent.
pub async fn settle(scope: &Scope<'_>, args: &Args<'_>, key: Uuid) {
    let (Ok(record), Ok(text)) = (scope.named_task(args), args.text(&["message"])) else { return };
    let task = scope.tasks.task(&record);
    match scope.tasks.landed(&task, &[key]).await {
        Ok(true) => scope.tasks.note(&task.view(Some(&record)).record),
        // It isn't looked for again, so its machine has to find it, or send it.
        Err(error) if error.is_transient() => {
            drop(scope.tasks.instruct(&record, key, &text.into(), true).await)
        }
        _ => {}
    }
}
