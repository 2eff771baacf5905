use asyncagent_core::{ClientError, Status, TaskRecord, UpdateStrategy, Uuid};

use super::{
    Scope,
    args::Args,
    failures,
    reply::{Failure, Reply},
    report::{Report, shorten},
    start,
    turn::Later,
};
use crate::{
    api::{Instruction, Sent, TaskError},
    conversation::Attempt,
    driver::TaskView,
};

pub async fn run(
    scope: &Scope<'_>,
    args: &Args<'_>,
    key: Uuid,
    attempt: Attempt,
    later: &Later,
) -> Result<Reply, Failure> {
    let (record, tasks) = (scope.named_task(args)?, &scope.tasks);
    let ((mut instruction, is_retry), task) = (parse(args)?, tasks.task(&record));
    // Talking to a live task is no new try, and doesn't start the count over either.
    instruction.failures_before = match record.is_live() {
        true => record.latest().failures_before,
        false => failures::answered(scope, &record.agent_name)?,
    };
    instruction.is_doomed = later.cancels;
    let has_landed = match attempt {
        Attempt::First => Ok(false),
        _ => tasks.landed(&task, &[&[key], &later.updates[..]].concat()).await,
    };
    let has_landed = match has_landed {
        Err(ClientError::Unsupported(_)) if attempt == Attempt::Unknown => Ok(false),
        known => known,
    };
    let sent = match has_landed {
        Ok(true) => {
            tasks.keep(&record, key, &instruction);
            Ok(Sent::Taken)
        }
        Ok(false) if is_retry => {
            match tasks.run_again(&record, key, &instruction, attempt != Attempt::First).await {
                Ok((view, _)) if view.id() != &record.task_id => {
                    return Ok(started_over(scope, &record, &view));
                }
                again => again.map(|(_, sent)| sent),
            }
        }
        Ok(false) => tasks.instruct(&record, key, &instruction, false).await,
        Err(error) if error.is_transient() => {
            tasks.instruct(&record, key, &instruction, true).await
        }
        Err(error) => Err(ClientError::OutcomeUnknown {
            thread_id: None,
            cause: format!("the call was cut off, and {error}"),
        }
        .into()),
    };

    let mut view = tasks.view_of(&record);
    let steers = instruction.strategy_for(&task) == UpdateStrategy::Steer;
    let is_next = view.record.runs().iter().filter(|run| run.status.is_working()).count() <= 2;
    let note = match sent {
        Ok(Sent::Answered) => "That answered its question, and it goes on.".into(),
        Ok(Sent::Taken) if instruction.text.is_empty() => "It goes on from its last saved step.".into(),
        Ok(Sent::Taken) if *view.status() != Status::Pending => "The task now follows your message.".into(),
        Ok(Sent::Taken) if steers && view.takes_steers() && is_next => "It gets your message at its next step.".into(),
        Ok(Sent::Taken) if steers && view.takes_steers() => "It gets your message after those that are queued before it.".into(),
        Ok(Sent::Taken) if steers => "This task can't be steered, so your message is queued. It starts when the current run ends.".into(),
        Ok(Sent::Taken) => "Queued. It starts when the current run ends.".into(),
        Ok(Sent::HeldUp(why)) => format!(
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

/// The instruction, and whether it is a retry, which needs no text.
fn parse(args: &Args<'_>) -> Result<(Instruction, bool), Failure> {
    let is_retry = args.flag("retry")?;
    let text = if is_retry {
        args.optional_text(&["message"])?.unwrap_or_default()
    } else {
        args.text(&["message"])?
    };
    let mut instruction = Instruction::new(text);
    instruction.strategy =
        args.choice("strategy", &["interrupt", "steer", "enqueue"])?.map(|word| match word {
            "interrupt" => UpdateStrategy::Interrupt,
            "steer" => UpdateStrategy::Steer,
            _ => UpdateStrategy::Enqueue,
        });
    Ok((instruction, is_retry))
}

fn started_over(scope: &Scope<'_>, old: &TaskRecord, new: &TaskView) -> Reply {
    let mut report = Report::named(scope.names, &new.record, new.record.latest());
    report.add(
        "note",
        format!(
            "Its server had no steps of {} to go on from. This new task has all its instructions.",
            old.task_id
        ),
    );
    Reply::one(report, &new.record, new.record.latest())
}

/// Notes the run of an update that was cut off after it had been sent.
pub async fn settle(scope: &Scope<'_>, args: &Args<'_>, key: Uuid) {
    let (Ok(record), Ok((instruction, is_retry))) = (scope.named_task(args), parse(args)) else {
        return;
    };
    let task = scope.tasks.task(&record);
    match scope.tasks.landed(&task, &[key]).await {
        Ok(true) => scope.tasks.keep(&record, key, &instruction),
        // It isn't looked for again, so its machine has to find it, or send it.
        Err(error) if error.is_transient() => {
            drop(scope.tasks.instruct(&record, key, &instruction, true).await)
        }
        Ok(false) if is_retry => {
            if let Ok(plan) = scope.tasks.plan_to_start_over(&record, key, &instruction) {
                start::settle_plan(scope, &plan).await;
            }
        }
        _ => {}
    }
}
