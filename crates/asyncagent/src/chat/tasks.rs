//! The chat's own commands, by which a person sees, cancels and answers tasks.

use anyhow::{Result, bail};
use asyncagent_core::{Status, one_line};
use asyncagent_middleware::{Conversation, Middleware, TaskView};

pub const HELP: &str = "/tasks             list this conversation's tasks
/cancel ID         stop a task
/answer ID TEXT    answer a task that is waiting for you
/quit              leave (also Ctrl-D). Ctrl-C stops the turn and leaves the tasks.
Any part of an ID that fits one task will do. With only one task to choose from, leave it out.";

/// Runs a command, and returns the lines to show.
pub async fn command(
    subagents: &Middleware,
    conversation: &Conversation,
    name: &str,
    rest: &str,
) -> Result<Vec<String>> {
    let tasks = subagents.tasks(conversation).await;
    match name {
        "/cancel" => {
            let task =
                choose(tasks.iter().filter(|task| task.record.is_live()).collect(), rest, "live")?;
            // The supervisor's next notice saves this.
            let stopped = subagents.cancel(conversation, task.record.task_id.as_str()).await?;
            Ok(stopped
                .tasks
                .iter()
                .map(|record| {
                    format!("  {} {}: {}", record.agent_name, record.task_id, record.status())
                })
                .collect())
        }
        "/answer" => {
            let waiting: Vec<_> =
                tasks.iter().filter(|task| *task.record.status() == Status::Waiting).collect();
            let (first, after) = rest.split_once(char::is_whitespace).unwrap_or((rest, ""));
            // With one task waiting, a short first word is part of the answer, and not an id.
            let names_task = (waiting.len() > 1 || first.len() >= 8)
                && tasks.iter().any(|task| task.record.task_id.as_str().contains(first));
            let (id, answer) = if names_task { (first, after.trim()) } else { ("", rest) };
            let task = choose(waiting, id, "waiting")?;
            if answer.is_empty() {
                bail!("give the answer too: /answer ID TEXT");
            }
            let _found_again_later =
                subagents.answer(conversation, task.record.task_id.as_str(), answer).await?;
            Ok(vec![format!("  {} {}: answered", task.record.agent_name, task.record.task_id)])
        }
        _ if tasks.is_empty() => Ok(vec!["  No tasks yet.".into()]),
        _ => Ok(tasks
            .iter()
            .flat_map(|task| [row(task)].into_iter().chain(question(task)))
            .collect()),
    }
}

fn choose<'a>(mut tasks: Vec<&'a TaskView>, part: &str, kind: &str) -> Result<&'a TaskView> {
    tasks.retain(|task| task.record.task_id.as_str().contains(part));
    match tasks[..] {
        [task] => Ok(task),
        [] if part.is_empty() => bail!("no task is {kind}"),
        [] => bail!("no {kind} task has `{part}` in its id: see /tasks"),
        _ if part.is_empty() => bail!("{} tasks are {kind}: give an id, from /tasks", tasks.len()),
        _ => bail!("that fits {} {kind} tasks: give more of the id, from /tasks", tasks.len()),
    }
}

pub fn row(task: &TaskView) -> String {
    let record = &task.record;
    let activity = task.seen.as_ref().and_then(|seen| seen.progress.activity.as_deref());
    let remark =
        task.stale.as_ref().map(|why| format!("stale: {why}")).or(activity.map(Into::into));
    let remark = remark.map(|remark| format!(" ({})", one_line(&remark, 80))).unwrap_or_default();
    format!(
        "  {}  {:<9}  {}: {}{remark}",
        record.task_id,
        one_line(record.status().as_str(), 20),
        record.agent_name,
        one_line(&record.description, 60)
    )
}

/// The question whole, since a person may be approving what it says.
pub fn question(task: &TaskView) -> Option<String> {
    let question = task
        .seen
        .as_ref()?
        .question
        .as_ref()
        .filter(|_| *task.record.status() == Status::Waiting)?;
    let (record, text) = (&task.record, question.text().replace('\n', "\n  | "));
    Some(format!(
        "  {} is waiting for a person, and asks:\n  | {text}\n  Reply with: /answer {} TEXT",
        record.agent_name, record.task_id
    ))
}
