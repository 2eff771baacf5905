//! A conversation with a supervisor. It is an ordinary thread: each line is a run on it, and the
//! server wakes it when a task ends.

mod conversations;
mod input;
mod tasks;
mod view;

use std::{process::ExitCode, sync::Arc};

use anyhow::{Result, anyhow, bail};
use asyncagent_agent::saved_tasks;
use asyncagent_asgi_local::{NewRun, Server, Thread};
use asyncagent_core::{JsonMap, Message, TaskId, ThreadId, Usage};
use asyncagent_middleware::{Conversation, Middleware};
use input::Input;
use tokio::{sync::mpsc, task::JoinHandle};
pub use view::View;

use crate::{agents, config::Config, deployment::Source, sharing, terminal};

#[derive(clap::Args)]
pub struct Options {
    /// The agent to talk to.
    #[arg(long, value_name = "NAME", default_value = "supervisor")]
    agent: String,
    /// Its model, as provider:name. With this, no configuration file is needed.
    #[arg(long, value_name = "M")]
    model: Option<String>,
    /// Lists the latest conversations.
    #[arg(long, conflicts_with_all = ["thread", "goes_on"])]
    list: bool,
    /// Resumes the last conversation.
    #[arg(long = "continue", short = 'c', conflicts_with = "thread")]
    goes_on: bool,
    /// The conversation to create or resume, or the start of its id. [default: a new one]
    #[arg(long, value_name = "ID", value_parser = clap::builder::NonEmptyStringValueParser::new())]
    thread: Option<String>,
    #[command(flatten)]
    source: Source,
}

pub async fn run(
    Options { agent, model, list, goes_on, thread, source }: Options,
) -> Result<ExitCode> {
    if list {
        let server = source.open(None).await?;
        let listed = conversations::list(&server, &agent).await;
        server.shutdown().await;
        return listed.map(|()| ExitCode::SUCCESS);
    }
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
    let thread_id = match thread {
        Some(given) if !source.is_durable() => given.into(),
        Some(given) => conversations::named(&server, &agent, &given).await?.unwrap_or_else(|| {
            terminal::warn(&format!(
                "There is no conversation `{given}` yet, so this is a new one."
            ));
            given.into()
        }),
        None if goes_on => conversations::last(&server, &agent).await?,
        None => ThreadId::generate(),
    };
    sharing::leave_work_to_serve(&source, &config, &server);
    // Read before any graph can add to it, so that all they add is shown.
    let thread = server.create_thread_as(&thread_id, Default::default(), true).await?;
    let subagents = agents::register(&config, &server).await?.remove(&agent);

    let input::Console { input, print, columns, mode } =
        input::open(source.is_durable().then(|| source.beside("history").ok()).flatten())?;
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
        following: None,
        is_warned: false,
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
    /// What shows the task that is being followed.
    following: Option<JoinHandle<Result<()>>>,
    /// Whether the person has just been told what leaving would stop.
    is_warned: bool,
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
                    Some(Input::Leave(reply)) => _ = reply.send(self.may_leave()),
                    Some(Input::Interrupt) if self.is_following() => self.stop_following(),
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

    /// The first time, it says what leaving would stop.
    fn may_leave(&mut self) -> bool {
        let runs = self.server.runs_here();
        let tasks: Vec<_> = runs.iter().filter(|run| run.thread_id != self.thread.id).collect();
        if tasks.is_empty() || std::mem::replace(&mut self.is_warned, true) {
            return true;
        }
        let rows: String = tasks
            .iter()
            .take(20)
            .map(|run| format!("\n  {}  {}", run.thread_id, run.graph_id))
            .collect();
        (self.view.print)(&format!(
            "Leaving stops the tasks that run in this terminal ({}):{rows}\n\
             Agents go on when you come back, and commands fail as interrupted. To have them go on now,\n\
             start `asyncagent serve` first. Ctrl-D or /quit again leaves.",
            tasks.len()
        ));
        false
    }

    fn is_following(&self) -> bool {
        self.following.as_ref().is_some_and(|following| !following.is_finished())
    }

    fn stop_following(&mut self) {
        self.following.take().iter().for_each(JoinHandle::abort);
    }

    async fn show_tokens(&mut self) -> Result<()> {
        let turn = self.thread.latest().map(|run| run.usage).unwrap_or_default();
        let tree = self.server.tree_usage(&self.thread.id).await?;
        for (what, usage) in [("The last turn", turn), ("The conversation and its tasks", tree)] {
            let Usage { total_tokens, input_tokens, output_tokens, .. } = usage;
            (self.view.print)(&format!(
                "  {what}: {total_tokens} tokens ({input_tokens} in, {output_tokens} out)"
            ));
        }
        Ok(())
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
        self.is_warned = false;
        match name {
            "" => {}
            "/help" => (self.view.print)(tasks::HELP),
            "/follow" if self.is_following() && rest.is_empty() => self.stop_following(),
            _ if tasks::is_command(name) && name != "/quit" => {
                // In a script, a command is about what the lines before it did.
                match name {
                    "/follow" if self.interactive => self.stop_following(),
                    _ if self.interactive => {}
                    "/answer" => {
                        self.wait_until_idle(true).await?;
                        self.show_questions(|questions, id| !questions.were_shown_of(id)).await?;
                    }
                    "/tasks" | "/cancel" | "/steer" | "/follow" => {
                        self.wait_until_idle(false).await?
                    }
                    _ => self.wait_until_idle(true).await?,
                }
                if name == "/tokens" {
                    return self.show_tokens().await;
                }
                self.command(name, rest.trim())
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
    async fn wait_until_idle(&mut self, tasks_too: bool) -> Result<()> {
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
        self.wait_until_idle(true).await?;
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
