//! Shows a thread as it grows, whichever process writes to it.

use std::sync::Arc;

use anyhow::Result;
use asyncagent_asgi_local::{RunQuery, Server, Thread};
use asyncagent_core::{Message, Role, Status, TaskId, ThreadId, Unanswered, keep_ends, one_line};
use asyncagent_middleware::{Names, TaskMetadata, is_notice, is_roster};

use super::input::Printer;

pub struct View {
    server: Server,
    thread_id: ThreadId,
    pub print: Printer,
    /// Where to break a streamed line. Without it, a reply is printed whole.
    columns: Option<usize>,
    /// The first message, and the first run, whose end hasn't been shown.
    next: (usize, u64),
    /// The id of the reply that is being streamed, and how much of it is shown.
    streamed: (String, usize),
    /// Whether the person has been told that the model is being waited for.
    told_of_wait: bool,
    /// Whether it shows a task, with its instructions and calls.
    is_transcript: bool,
}

/// What [`View::catch_up`] found.
pub struct Update {
    pub thread: Arc<Thread>,
    pub errors: Vec<String>,
    /// The tasks whose questions a notice told of.
    pub askers: Vec<TaskId>,
}

impl View {
    /// Starts after all that the thread has now.
    pub fn new(server: &Server, thread: &Thread, print: Printer, columns: Option<usize>) -> Self {
        let next = (
            thread.message_count,
            thread.current.as_ref().map_or(thread.run_count, |run| run.number),
        );
        Self {
            server: server.clone(),
            thread_id: thread.id.clone(),
            print,
            columns,
            next,
            streamed: Default::default(),
            told_of_wait: false,
            is_transcript: false,
        }
    }

    /// A view of a task, from its first message.
    pub fn of_task(&self, thread: &Thread) -> Self {
        let print = self.print.clone();
        let print =
            Arc::new(move |text: &str| print(&format!("  | {}", text.replace('\n', "\n  | "))));
        let mut view = Self::new(
            &self.server,
            thread,
            print,
            self.columns.map(|columns| columns.saturating_sub(4)),
        );
        (view.next.0, view.is_transcript) = (0, true);
        view
    }

    /// Shows its task until that ends or asks a person.
    pub async fn follow(mut self) -> Result<()> {
        let (mut changes, mut shown) = (self.server.subscribe(&self.thread_id), None);
        loop {
            let thread = self.catch_up().await?.thread;
            let Some(run) = &thread.current else {
                let status = thread.latest().map(|run| run.status.to_string()).unwrap_or_default();
                (self.print)(&format!("({status})"));
                return Ok(());
            };
            if let Some(activity) = run.activity.as_ref().filter(|it| Some(*it) != shown.as_ref()) {
                (self.print)(&format!("({})", one_line(activity, 160)));
                shown = Some(activity.clone());
            }
            changes.activity().await;
        }
    }

    /// Shows the end of the conversation so far.
    pub async fn recap(&mut self) -> Result<()> {
        for message in self
            .server
            .messages(&self.thread_id, self.next.0.saturating_sub(10)..self.next.0)
            .await?
        {
            if message.role == Role::Human && !is_notice(&message) {
                (self.print)(&format!("> {}", message.text()));
            }
            self.show(&message);
        }
        Ok(())
    }

    pub async fn catch_up(&mut self) -> Result<Update> {
        let thread = self.server.thread(&self.thread_id).await?;
        let mut askers = Vec::new();
        for message in self.server.messages(&thread.id, self.next.0..thread.message_count).await? {
            self.show(&message);
            if is_notice(&message) && !is_roster(&message) {
                let waiting = TaskMetadata::of(&message)
                    .into_iter()
                    .filter(|task| task.status == Status::Waiting);
                askers.extend(waiting.map(|task| task.task_id));
            }
        }
        self.stream(&thread);
        self.show_wait(&thread);

        let ended = thread.current.as_ref().map_or(thread.run_count, |run| run.number);
        let mut errors = Vec::new();
        if ended > self.next.1 {
            // The margin is for runs that were queued after the thread was read.
            let query = RunQuery {
                limit: Some((thread.run_count - self.next.1) as usize + 100),
                ..RunQuery::on(&thread.id)
            };
            let runs = self.server.runs(&query).await?;
            errors.extend(
                runs.iter()
                    .rev()
                    .filter(|run| (self.next.1..ended).contains(&run.number))
                    .filter_map(|run| run.error.clone()),
            );
            if let Some(question) = thread.question().filter(|_| !self.is_transcript) {
                (self.print)(&format!("? {}", question.text()));
            }
        }
        self.next = (thread.message_count, ended);
        Ok(Update { thread, errors, askers })
    }

    /// Once for each outage, and only to a person.
    fn show_wait(&mut self, thread: &Thread) {
        let activity = thread.current.as_ref().and_then(|run| run.activity.as_deref());
        let wait = activity.filter(|activity| activity.starts_with("waiting for its model: "));
        if let Some(wait) = wait.filter(|_| !self.told_of_wait && self.columns.is_some()) {
            (self.print)(&format!("  The agent is {wait}."));
        }
        self.told_of_wait = wait.is_some();
    }

    /// Prints the lines of the reply that are complete, since the prompt is below them.
    fn stream(&mut self, thread: &Thread) {
        let Some((run, columns)) = thread.current.as_ref().zip(self.columns) else { return };
        let rest = self.server.draft(run, |draft| {
            if self.streamed.0 != draft.message_id && draft.position == thread.message_count {
                self.streamed = (draft.message_id.clone(), 0);
            }
            draft
                .text
                .get(self.streamed.1..)
                .filter(|_| draft.position == thread.message_count)
                .map(str::to_owned)
        });
        if let Some(rest) = rest.flatten() {
            self.streamed.1 += self.print_lines(&rest, columns.max(20));
        }
    }

    /// Returns how many bytes it printed.
    fn print_lines(&mut self, text: &str, columns: usize) -> usize {
        let mut rest = text;
        loop {
            let full = rest.char_indices().nth(columns).map(|(end, _)| end);
            let (line, after) = match (rest[..full.unwrap_or(rest.len())].find('\n'), full) {
                (Some(end), _) => (&rest[..end], end + 1),
                (None, Some(end)) => rest[..end]
                    .rfind(' ')
                    .map_or((&rest[..end], end), |space| (&rest[..space], space + 1)),
                (None, None) => return text.len() - rest.len(),
            };
            (self.print)(line.trim_end_matches('\r'));
            rest = &rest[after..];
        }
    }

    fn show(&mut self, message: &Message) {
        let text = message.text();
        let tasks = TaskMetadata::of(message);
        let line = |task: &TaskMetadata| {
            format!("{} {}: {}", task.subagent, task.task_id, one_line(task.status.as_str(), 40))
        };
        for task in &tasks {
            for note in &task.notes {
                (self.print)(&format!(
                    "  [note] {} {}: {}",
                    task.subagent,
                    task.task_id,
                    one_line(note, 200)
                ));
            }
        }
        match message.role {
            Role::Ai => {
                let shown =
                    if message.id.as_ref() == Some(&self.streamed.0) { self.streamed.1 } else { 0 };
                let mut rest = text.get(shown..).unwrap_or_default();
                rest = &rest
                    [self.columns.map_or(0, |columns| self.print_lines(rest, columns.max(20)))..];
                if !rest.trim().is_empty() {
                    (self.print)(rest.trim_end());
                }
                for call in message.tool_calls.iter().filter(|_| self.is_transcript) {
                    (self.print)(&format!(
                        "calls {} {}",
                        call.name,
                        one_line(&call.args.to_string(), 400)
                    ));
                }
                if self.columns.is_some()
                    && !self.is_transcript
                    && message.tool_calls.iter().any(|call| call.name == Names::tasks().wait)
                {
                    (self.print)("  Waiting for tasks. Type anything to go on.");
                }
            }
            Role::Tool if self.is_transcript => (self.print)(&keep_ends(&text, 2_000)),
            _ if self.is_transcript && !is_notice(message) => (self.print)(&format!("> {text}")),
            Role::Tool if Unanswered::Interrupted.marks(message) => {
                (self.print)(&format!("  [{}] interrupted", message.name().unwrap_or("tool")));
            }
            Role::Tool if message.is_error() || tasks.is_empty() => {
                (self.print)(&format!(
                    "  [{}] {}",
                    message.name().unwrap_or("tool"),
                    one_line(&text, 160)
                ));
            }
            Role::Tool => {
                for task in &tasks {
                    (self.print)(&format!(
                        "  [{}] {}",
                        message.name().unwrap_or("tool"),
                        line(task)
                    ));
                }
            }
            _ if is_notice(message) && !is_roster(message) => {
                // The model may not pass on why a task failed.
                for task in tasks.iter().filter(|task| !task.status.is_working()) {
                    let why = task
                        .error
                        .as_ref()
                        .map(|error| format!(" ({})", one_line(error, 400)))
                        .unwrap_or_default();
                    (self.print)(&format!("  [notice] {}{why}", line(task)));
                }
            }
            _ => {}
        }
    }
}
