//! A conversation with a supervisor. It is an ordinary thread: each line is a run on it, and the
//! server wakes it when a task ends.

mod input;
mod tasks;
mod view;

use std::{process::ExitCode, sync::Arc};

use anyhow::{Result, anyhow, bail};
use asyncagent_agent::saved_tasks;
use asyncagent_asgi_local::{NewRun, Server, Thread};
use asyncagent_core::{JsonMap, Message, TaskId, ThreadId};
use asyncagent_middleware::{Conversation, Middleware};
use input::Input;
use tokio::sync::mpsc;
pub use view::View;

use crate::{agents, config::Config, deployment::Source, terminal};

#[derive(clap::Args)]
pub struct Options {
    /// The agent to talk to.
    #[arg(long, value_name = "NAME", default_value = "supervisor")]
    agent: String,
    /// Its model, as provider:name. With this, no configuration file is needed.
    #[arg(long, value_name = "M")]
    model: Option<String>,
    /// The conversation to create or resume. [default: a new one]
    #[arg(long, value_name = "ID", value_parser = clap::builder::NonEmptyStringValueParser::new())]
    thread: Option<String>,
    #[command(flatten)]
    source: Source,
}

pub async fn run(Options { agent, model, thread, source }: Options) -> Result<ExitCode> {
    let config = match (source.has_config(), &model) {
        (true, _) => Config::load(
            source.config_path(),
            model.as_deref().map(|model| (agent.as_str(), model)),
        )?,
        (false, Some(model)) => Config::built_in(model)?,
        (false, None) => bail!(
            "there is no asyncagent.toml here: pass `--model provider:name`, or write one with `asyncagent init`"
        ),
    };
    if !config.agents.contains_key(&agent) {
        let names: Vec<_> = config.agents.keys().map(String::as_str).collect();
        bail!("there is no agent `{agent}`: pass `--agent` with one of: {}", names.join(", "));
    }
    let stop = terminal::stop_requested()?;
    let server = source.open(Some(&config)).await?;
    let thread_id = thread.map_or_else(ThreadId::generate, ThreadId::from);
    // Read before any graph can add to it, so that all they add is shown.
    let thread = server.create_thread_as(&thread_id, Default::default(), true).await?;
    let subagents = agents::register(&config, &server).await?.remove(&agent);

    let input::Console { input, print, columns, mode } = input::open()?;
    let view = View::new(&server, &thread, print, columns);
    let mut chat = Chat {
        server: server.clone(),
        agent,
        subagents,
        view,
        questions: Default::default(),
        thread,
        interactive: columns.is_some(),
        failed: false,
    };
    let outcome = tokio::select! {
        outcome = chat.converse(input) => outcome.map(|()| if chat.failed { ExitCode::FAILURE } else { ExitCode::SUCCESS }),
        () = stop => Ok(ExitCode::from(130)),
        () = server.stopping() => Err(anyhow!("the engine has failed: start again to resume")),
    };
    terminal::divert_log(None);
    drop(mode);
    let is_unused = server
        .thread(&thread_id)
        .await
        .is_ok_and(|thread| thread.run_count == 0 && thread.metadata.is_empty());
    if is_unused {
        server.delete_thread(&thread_id).await?;
    } else if source.is_durable() {
        terminal::warn(&format!(
            "To resume this conversation and its tasks, add: --thread {thread_id}"
        ));
    }
    server.shutdown().await;
    outcome
}

struct Chat {
    server: Server,
    agent: String,
    subagents: Option<Middleware>,
    view: View,
    questions: tasks::Questions,
    /// As of the last look.
    thread: Arc<Thread>,
    interactive: bool,
    /// Whether something in a script went wrong.
    failed: bool,
}

impl Chat {
    async fn converse(&mut self, mut input: mpsc::Receiver<Input>) -> Result<()> {
        let mut changes = self.server.subscribe(&self.thread.id);
        if self.interactive {
            (self.view.print)(&format!("Talking to {}. /help lists the commands.", self.agent));
            self.view.recap().await?;
            self.show_questions(|_, _| true).await?;
        }
        loop {
            self.catch_up().await?;
            // A script stays one line ahead, which is enough to end a wait.
            let ready = self.interactive || self.thread.queue.is_empty();
            tokio::select! {
                _ = changes.activity() => {}
                next = input.recv(), if ready => match next {
                    Some(Input::Line(line)) => {
                        if let Err(error) = self.take(line.trim_end()).await {
                            self.complain(&format!("{error:#}"));
                        }
                    }
                    Some(Input::Interrupt) if self.thread.current.is_some() => {
                        self.server.cancel_thread(&self.thread.id).await?;
                        (self.view.print)("  Stopped the turn. Its tasks go on.");
                    }
                    Some(Input::Interrupt) => (self.view.print)("  Ctrl-D or /quit leaves."),
                    Some(Input::Unreadable(problem)) => self.complain(&problem),
                    None if self.interactive => return Ok(()),
                    None => return self.see_tasks_through().await,
                }
            }
        }
    }

    fn complain(&mut self, problem: &str) {
        self.failed = !self.interactive;
        let line = format!("error: {problem}");
        if self.interactive { (self.view.print)(&line) } else { terminal::warn(&line) }
    }

    async fn catch_up(&mut self) -> Result<()> {
        let update = self.view.catch_up().await?;
        self.thread = update.thread;
        update.errors.iter().for_each(|error| self.complain(error));
        if !update.askers.is_empty() {
            self.show_questions(|_, id| update.askers.contains(id)).await?;
        }
        Ok(())
    }

    /// With its open tasks, and perhaps some closed ones.
    async fn conversation(&self) -> Result<Option<(Middleware, Conversation)>> {
        self.conversation_with(&self.server.unshelved_state(&self.thread).await?)
    }

    fn conversation_with(&self, state: &JsonMap) -> Result<Option<(Middleware, Conversation)>> {
        let Some(subagents) = self.subagents.clone() else { return Ok(None) };
        let mut conversation = subagents.conversation(self.thread.id.clone());
        conversation.tasks = saved_tasks(&subagents, state)?;
        Ok(Some((subagents, conversation)))
    }

    async fn show_questions(
        &mut self,
        wanted: impl Fn(&tasks::Questions, &TaskId) -> bool,
    ) -> Result<()> {
        let Some((subagents, conversation)) = self.conversation().await? else { return Ok(()) };
        for task in subagents.tasks(&conversation).await {
            if wanted(&self.questions, task.id())
                && let Some(line) = self.questions.show(&task)
            {
                (self.view.print)(&line);
            }
        }
        Ok(())
    }

    async fn take(&mut self, line: &str) -> Result<()> {
        let (name, rest) = line.trim().split_once(char::is_whitespace).unwrap_or((line.trim(), ""));
        match name {
            "" => {}
            "/help" => (self.view.print)(tasks::HELP),
            "/tasks" | "/cancel" | "/answer" | "/save" => {
                // In a script, a command is about what the lines before it did.
                match name {
                    _ if self.interactive => {}
                    "/answer" => {
                        self.settle(true).await?;
                        self.show_questions(|questions, id| !questions.were_shown_of(id)).await?;
                    }
                    _ => self.settle(name == "/save").await?,
                }
                let state = self.server.state(&self.thread).await?;
                let Some(supervisor) = self.conversation_with(&state)? else {
                    bail!("`{}` has no subagents", self.agent)
                };
                tasks::command(&self.server, supervisor, &mut self.questions, name, rest.trim())
                    .await?
                    .iter()
                    .for_each(|line| (self.view.print)(line));
            }
            // A path is a message; a lone word is a mistyped command.
            _ if rest.is_empty()
                && name
                    .strip_prefix('/')
                    .is_some_and(|word| word.chars().all(char::is_alphabetic)) =>
            {
                bail!("there is no command {name}: see /help");
            }
            _ => {
                let run = match self.thread.question() {
                    Some(shown) => {
                        NewRun::answering(self.agent.as_str(), terminal::typed_answer(line))
                            .for_question(&shown.id)
                    }
                    None => NewRun::new(self.agent.as_str(), [Message::human(line)]),
                };
                self.server.create_run(&self.thread.id, run.attended()).await?;
            }
        }
        Ok(())
    }

    /// Waits until the supervisor is idle and, with `tasks_too`, none of its tasks is at work.
    async fn settle(&mut self, tasks_too: bool) -> Result<()> {
        let mut changes = self.server.subscribe(&self.thread.id);
        loop {
            self.catch_up().await?;
            if self.thread.current.is_none() {
                let watched = self
                    .conversation()
                    .await?
                    .filter(|_| tasks_too && self.thread.question().is_none());
                let Some((subagents, conversation)) = watched else { return Ok(()) };
                let wakes = tokio::select! {
                    wakes = subagents.wake_or_done(&conversation) => wakes,
                    () = changes.changed() => continue,
                };
                // The state may be newer than the thread, if a wake began in between.
                if !wakes
                    && self.server.thread(&self.thread.id).await?.run_count == self.thread.run_count
                {
                    return Ok(());
                }
            }
            changes.changed().await;
        }
    }

    async fn see_tasks_through(&mut self) -> Result<()> {
        self.settle(true).await?;
        let Some((subagents, conversation)) = self.conversation().await? else { return Ok(()) };
        let left: Vec<_> = subagents
            .tasks(&conversation)
            .await
            .into_iter()
            .filter(|task| task.record.is_live())
            .collect();
        if !left.is_empty() {
            (self.view.print)("These tasks are not finished:");
        }
        for line in self.questions.list(&left) {
            (self.view.print)(&line);
        }
        Ok(())
    }
}
