//! The chat's own commands, by which a person sees, steers and answers tasks, and takes their work.

use std::{collections::HashMap, path::PathBuf};

use anyhow::{Result, bail};
use asyncagent_agent::saving_cancel;
use asyncagent_core::{Location, Review, Status, TaskId, UpdateStrategy, one_line};
use asyncagent_middleware::{Instruction, TaskError, TaskManager, TaskView};

use super::Chat;
use crate::terminal::typed_answer;

pub const HELP: &str = "/tasks             list this conversation's tasks
/result ID         show a task's whole result
/file ID NAME      show one of its files
/save ID FOLDER    save its files
/transcript ID     show all that it has said and done
/follow ID         the same, as it goes on. Another /follow, or Ctrl-C, ends that.
/steer ID TEXT     give it a message at its next step
/answer ID TEXT    answer a task that is waiting for you
/cancel ID         stop a task
/diff ID           show what it has changed in its workspace
/apply ID          bring that into your files
/discard ID        delete its workspace
/tokens            show what the last turn, and the conversation with its tasks, have taken
/quit              leave (also Ctrl-D). Ctrl-C stops the turn and leaves the tasks.
Any part of an ID that fits one task will do. With only one task to choose from, leave it out.
For a line break, press Alt-Enter, or end the line with a backslash.";

/// Whether the help has this command.
pub fn is_command(name: &str) -> bool {
    name.starts_with('/') && HELP.lines().any(|line| line.split(' ').next() == Some(name))
}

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

    async fn answer(
        &mut self,
        manager: &TaskManager<'_>,
        task: &TaskView,
        text: &str,
    ) -> Result<()> {
        let (id, shown) = (task.id().as_str(), self.0.get(task.id()).cloned().unwrap_or_default());
        match manager.answer(id, &shown, typed_answer(text)).await {
            Err(TaskError::OtherQuestion(_)) => bail!(
                "nothing was answered, since you haven't seen this question yet\n{}",
                self.show(&manager.check(id).await?).unwrap_or_default()
            ),
            answered => Ok(answered.map(drop)?),
        }
    }

    pub fn were_shown_of(&self, task: &TaskId) -> bool {
        self.0.contains_key(task)
    }

    pub fn list<'a>(&mut self, tasks: impl IntoIterator<Item = &'a TaskView>) -> Vec<String> {
        tasks.into_iter().flat_map(|task| [row(task)].into_iter().chain(self.show(task))).collect()
    }
}

impl Chat {
    /// Runs a command, and returns the lines to show. The supervisor's next notice saves what it did.
    pub(super) async fn command(&mut self, name: &str, rest: &str) -> Result<Vec<String>> {
        let state = self.server.state(&self.thread).await?;
        let Some((subagents, mut conversation)) = self.conversation_with(&state)? else {
            bail!("`{}` has no subagents", self.agent)
        };
        let manager = subagents.manage(&mut conversation);
        let tasks = manager.list().await;
        let those = |fits: fn(&TaskView) -> bool| tasks.iter().filter(|task| fits(task)).collect();
        let (live, finished) = (
            |task: &TaskView| task.record.is_live(),
            |task: &TaskView| !task.status().is_working(),
        );
        let said = |task: &TaskView, what: &str| {
            vec![format!("  {} {}: {what}", task.record.agent_name, task.id())]
        };
        Ok(match name {
            "/cancel" => {
                let task = choose(those(live), rest, "live")?;
                self.server
                    .append(&self.thread.id, saving_cancel(&subagents, &task.record))
                    .await?;
                said(task, manager.cancel(task.id().as_str()).await?.status().as_str())
            }
            "/answer" => {
                let waiting = those(|task| *task.status() == Status::Waiting);
                let (task, answer) =
                    choose_with(&tasks, waiting, rest, "waiting", "/answer ID TEXT")?;
                self.questions.answer(&manager, task, answer).await?;
                said(task, "answered")
            }
            "/steer" => {
                let working = those(|task| task.status().is_working());
                let (task, text) = choose_with(&tasks, working, rest, "at work", "/steer ID TEXT")?;
                let steer = Instruction::new(text).with_strategy(UpdateStrategy::Steer);
                manager.update(task.id().as_str(), steer).await?;
                said(
                    task,
                    if task.takes_steers() {
                        "gets it at its next step"
                    } else {
                        "can't be steered, so it gets that when this run ends, or asks a question, which is then dropped"
                    },
                )
            }
            "/result" => {
                let task = choose(those(finished), rest, "finished")?;
                result(&manager.check(task.id().as_str()).await?)
            }
            "/file" => {
                let (task, name) =
                    choose_with(&tasks, those(finished), rest, "finished", "/file ID NAME")?;
                match str::from_utf8(&manager.file(task.id().as_str(), name).await?) {
                    Ok(text) => vec![text.trim_end_matches('\n').into()],
                    Err(_) => bail!("that file isn't text: use /save"),
                }
            }
            "/save" => {
                let (task, folder) =
                    choose_with(&tasks, those(finished), rest, "finished", "/save ID FOLDER")?;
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
                saved.into_iter().map(line).collect()
            }
            "/transcript" | "/follow" => {
                let task = choose(
                    those(if name == "/follow" { live } else { |_| true }),
                    rest,
                    if name == "/follow" { "live" } else { "known" },
                )?;
                self.watch(task, name == "/follow").await?;
                Vec::new()
            }
            "/diff" | "/apply" | "/discard" => {
                let review = match name {
                    "/diff" => Review::Diff,
                    "/apply" => Review::Apply,
                    _ => Review::Discard,
                };
                let task = choose(those(|_| true), rest, "known")?;
                let text = manager.review(task.id().as_str(), review).await?;
                let text = String::from_utf8_lossy(&text);
                vec![
                    if text.is_empty() { "  It has no changes to apply." } else { text.trim_end() }
                        .into(),
                ]
            }
            _ if tasks.is_empty() => vec!["  No tasks yet.".into()],
            _ => self.questions.list(&tasks),
        })
    }

    async fn watch(&mut self, task: &TaskView, to_its_end: bool) -> Result<()> {
        if task.record.location != Location::InProcess {
            bail!(
                "it is on another server: use `asyncagent task follow {} --url URL`",
                task.record.thread_id
            );
        }
        let mut view = self.view.of_task(&*self.server.thread(&task.record.thread_id).await?);
        match (to_its_end, self.interactive) {
            (true, true) => self.following = Some(tokio::spawn(view.follow())),
            (true, false) => view.follow().await?,
            (false, _) => drop(view.catch_up().await?),
        }
        Ok(())
    }
}

fn result(task: &TaskView) -> Vec<String> {
    let mut lines = vec![row(task)];
    if let Some(seen) = &task.seen {
        lines.extend(seen.result.iter().map(|result| result.text().into_owned()));
        lines.extend(seen.data.iter().map(|data| format!("{data:#}")));
        lines.extend(seen.error.iter().map(|error| format!("  It failed: {error}")));
        lines.extend(
            seen.files.iter().map(|file| {
                format!("  file: {} ({} bytes)", one_line(&file.name, 1_024), file.size)
            }),
        );
    }
    lines
}

/// A task, and the words after its id.
fn choose_with<'a>(
    all: &[TaskView],
    fitting: Vec<&'a TaskView>,
    rest: &'a str,
    kind: &str,
    usage: &str,
) -> Result<(&'a TaskView, &'a str)> {
    let (first, after) = rest.split_once(char::is_whitespace).unwrap_or((rest, ""));
    // With one task to choose from, a short first word is part of the text, and not an id.
    let is_prose = usage.ends_with("TEXT");
    let names_task = (fitting.len() > 1 || first.len() >= 4 || !is_prose && !after.is_empty())
        && all.iter().any(|task| task.id().as_str().contains(first));
    let (id, text) = if names_task { (first, after.trim()) } else { ("", rest) };
    let task = choose(fitting, id, kind)?;
    if text.is_empty() {
        bail!("give the rest too: {usage}");
    }
    Ok((task, text))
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
