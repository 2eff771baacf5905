//! The chat's own commands, by which a person sees, cancels and answers tasks, and saves their files.

use std::{collections::HashMap, path::PathBuf};

use anyhow::{Result, bail};
use asyncagent_agent::saving_cancel;
use asyncagent_asgi_local::Server;
use asyncagent_core::{Status, TaskId, one_line};
use asyncagent_middleware::{Conversation, Middleware, TaskError, TaskView};

use crate::terminal::typed_answer;

pub const HELP: &str = "/tasks             list this conversation's tasks
/cancel ID         stop a task
/answer ID TEXT    answer a task that is waiting for you
/save ID FOLDER    save the files of a task's result
/quit              leave (also Ctrl-D). Ctrl-C stops the turn and leaves the tasks.
Any part of an ID that fits one task will do. With only one task to choose from, leave it out.";

/// The question that the person was last shown of each task. An answer is for that one.
#[derive(Default)]
pub struct Questions(HashMap<TaskId, String>);

impl Questions {
    /// The question whole, since a person may be approving what it says.
    pub fn show(&mut self, task: &TaskView) -> Option<String> {
        let question = task.question()?;
        self.0.insert(task.id().clone(), question.id.clone());
        let (record, text) = (&task.record, question.text().replace('\n', "\n  | "));
        let whom = if question.is_for_supervisor() { "its supervisor or you" } else { "a person" };
        Some(format!(
            "  {} is waiting for {whom}, and asks:\n  | {text}\n  Reply with: /answer {} TEXT",
            record.agent_name, record.task_id
        ))
    }

    pub fn were_shown_of(&self, task: &TaskId) -> bool {
        self.0.contains_key(task)
    }

    pub fn list<'a>(&mut self, tasks: impl IntoIterator<Item = &'a TaskView>) -> Vec<String> {
        tasks.into_iter().flat_map(|task| [row(task)].into_iter().chain(self.show(task))).collect()
    }
}

/// Runs a command, and returns the lines to show. The supervisor's next notice saves what it did.
pub async fn command(
    server: &Server,
    (subagents, mut conversation): (Middleware, Conversation),
    questions: &mut Questions,
    name: &str,
    rest: &str,
) -> Result<Vec<String>> {
    let thread_id = conversation.id.clone();
    let manager = subagents.manage(&mut conversation);
    let tasks = manager.list().await;
    match name {
        "/cancel" => {
            let task =
                choose(tasks.iter().filter(|task| task.record.is_live()).collect(), rest, "live")?;
            server.append(&thread_id, saving_cancel(&subagents, &task.record)).await?;
            let stopped = manager.cancel(task.id().as_str()).await?;
            Ok(vec![format!("  {} {}: {}", task.record.agent_name, task.id(), stopped.status())])
        }
        "/answer" => {
            let waiting: Vec<_> =
                tasks.iter().filter(|task| *task.status() == Status::Waiting).collect();
            let (first, after) = rest.split_once(char::is_whitespace).unwrap_or((rest, ""));
            // With one task waiting, a short first word is part of the answer, and not an id.
            let names_task = (waiting.len() > 1 || first.len() >= 8)
                && tasks.iter().any(|task| task.id().as_str().contains(first));
            let (id, answer) = if names_task { (first, after.trim()) } else { ("", rest) };
            let task = choose(waiting, id, "waiting")?;
            if answer.is_empty() {
                bail!("give the answer too: /answer ID TEXT");
            }
            let shown = questions.0.get(task.id()).cloned().unwrap_or_default();
            match manager.answer(task.id().as_str(), &shown, typed_answer(answer)).await {
                Err(TaskError::OtherQuestion(_)) => bail!(
                    "nothing was answered, since you haven't seen this question yet\n{}",
                    questions.show(&manager.check(task.id().as_str()).await?).unwrap_or_default()
                ),
                answered => answered?,
            };
            Ok(vec![format!("  {} {}: answered", task.record.agent_name, task.id())])
        }
        "/save" => {
            let (first, after) = rest.split_once(char::is_whitespace).unwrap_or(("", rest));
            let names_task = tasks.iter().any(|task| task.id().as_str().contains(first));
            let (id, folder) = if names_task { (first, after.trim()) } else { ("", rest) };
            if folder.is_empty() {
                bail!("give the folder too: /save ID FOLDER");
            }
            let task = choose(
                tasks.iter().filter(|task| !task.status().is_working()).collect(),
                id,
                "finished",
            )?;
            let saved = manager.save_files(task.id().as_str(), folder).await?;
            if saved.is_empty() {
                bail!("its result has no files");
            }
            let line = |file: Result<PathBuf, TaskError>| {
                file.map_or_else(
                    |error| format!("  error: {error}"),
                    |path| format!("  saved {}", path.display()),
                )
            };
            Ok(saved.into_iter().map(line).collect())
        }
        _ if tasks.is_empty() => Ok(vec!["  No tasks yet.".into()]),
        _ => Ok(questions.list(&tasks)),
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

fn row(task: &TaskView) -> String {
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
