use std::{borrow::Borrow, future::pending, sync::Arc};

use asyncagent_core::{Command, Message, ThreadId, ToolCall, ToolSpec};
use futures::{Stream, StreamExt, stream};
use serde_json::Value;

use crate::{
    api::{Held, Supervisor, TaskError, TaskManager},
    conversation::{Call, Conversation},
    driver::{Task, TaskView},
    tools::{self, Names, Scope, TaskMetadata, Turn, Wanted, is_roster},
};

/// Gives an agent background subagents. One serves any number of conversations, holds nothing
/// that a restart would lose, and is cheap to clone.
#[derive(Clone)]
pub struct Middleware(pub(crate) Arc<Shared>);

pub(crate) struct Shared {
    pub supervisor: Supervisor,
    pub names: Names,
    tools: Vec<ToolSpec>,
    guidance: String,
}

impl Middleware {
    pub(crate) fn new(supervisor: Supervisor, names: Names) -> Self {
        let (tools, guidance) =
            (tools::specs(&names, &supervisor.subagents), tools::guidance(&names));
        Self(Arc::new(Shared { supervisor, names, tools, guidance }))
    }

    fn turn<'a>(&'a self, conversation: &'a Conversation) -> Turn<'a> {
        let tasks = TaskManager::new(&self.0.supervisor, Held::Shared(conversation));
        Turn::new(Scope { tasks, names: &self.0.names }, conversation.last_calls())
    }

    /// The tools to offer the model.
    pub fn tools(&self) -> &[ToolSpec] {
        &self.0.tools
    }

    /// Text to add to the system prompt.
    pub fn guidance(&self) -> &str {
        &self.0.guidance
    }

    /// What the tools are called.
    pub fn names(&self) -> &Names {
        &self.0.names
    }

    /// Whether a tool of this name is one of ours.
    pub fn handles(&self, tool_name: &str) -> bool {
        self.0.names.tool(tool_name).is_some()
    }

    /// An empty conversation that saves its tasks under this middleware's state key.
    pub fn conversation(&self, id: impl Into<ThreadId>) -> Conversation {
        let mut conversation = Conversation::new(id);
        conversation.state_key.clone_from(&self.0.names.state_key);
        conversation
    }

    /// For a host that keeps closed tasks out of the conversation: the records to put back, with
    /// [`Conversation::tasks_elsewhere`], before anything else is done about the model's last calls.
    ///
    /// A record may be taken out if the model has replied since it closed, and its id is a UUID.
    pub fn wanted(&self, conversation: &Conversation) -> Wanted {
        self.turn(conversation).wanted()
    }

    /// Runs our tools among the conversation's [pending calls](Conversation::pending_calls), and
    /// leaves yours alone. A failure is a tool message that the model can act on.
    ///
    /// Calls on different tasks run side by side, and calls on one task in the model's order. It
    /// is safe to call again after a crash, or after its future was dropped.
    pub async fn run_tools(&self, conversation: &Conversation) -> Command {
        let mut results: Vec<_> = self.turn(conversation).run(pending()).collect().await;
        results.sort_by_key(|(place, _)| *place);
        let mut all = Command::default();
        results.into_iter().for_each(|(_, command)| all.append(command));
        all
    }

    /// Like [`run_tools`](Self::run_tools), giving each call's result as soon as it is there. A
    /// wait ends early when `end_wait` resolves, which is how a user's new input gets through.
    pub fn tool_results<'a>(
        &'a self,
        conversation: &'a Conversation,
        end_wait: impl Future<Output = ()> + Send + 'a,
    ) -> impl Stream<Item = Command> + Send + 'a {
        self.turn(conversation).run(end_wait).map(|(_, command)| command)
    }

    /// Runs one call, for a host that dispatches tools one at a time. Apply each command before
    /// the next call. Only a call that is in the conversation is protected against replay.
    pub async fn call(&self, conversation: &Conversation, call: &ToolCall) -> Command {
        let known = conversation
            .last_calls()
            .into_iter()
            .find(|known| known.result.is_none() && known.call == call);
        self.turn(conversation)
            .call(&known.unwrap_or(Call::loose(call, None)), None, pending())
            .await
    }

    /// Like [`call`](Self::call), for a call that isn't in the conversation. A repeat under the
    /// same key starts and sends nothing a second time.
    pub async fn call_with_key(
        &self,
        conversation: &Conversation,
        call: &ToolCall,
        key: &str,
    ) -> Command {
        let call = Call::loose(call, Some(conversation.key_named(&format!("call {key}"))));
        self.turn(conversation).call(&call, None, pending()).await
    }

    /// What the model should be told before its next call. Apply it, save, then call the model.
    ///
    /// It has every in-process outcome so far, and the remote ones that have come in. It asks no
    /// remote server for a status.
    pub async fn notices(&self, conversation: &Conversation) -> Command {
        let turn = self.turn(conversation);
        turn.settle().await;
        turn.scope.tasks.catch_up().await;
        tools::notices(&turn.scope)
    }

    /// Records the tasks of launches and updates that were interrupted after they had been sent.
    /// [`notices`](Self::notices) does this too; call it yourself to go idle after an interrupt.
    pub async fn settle(&self, conversation: &Conversation) -> Command {
        let turn = self.turn(conversation);
        turn.settle().await;
        changes(&turn.scope.tasks)
    }

    /// Whether the message tells of an outcome or a note that would wake an idle supervisor.
    pub fn tells_outcome(&self, message: &Message) -> bool {
        let wakes = |name: &str| {
            self.0.supervisor.subagents.named(name).is_none_or(|it| it.spec.notify_parent)
        };
        let is_outcome = |task: &TaskMetadata| {
            (!task.status.is_working() || !task.notes.is_empty()) && wakes(&task.subagent)
        };
        !is_roster(message) && TaskMetadata::of(message).iter().any(is_outcome)
    }

    /// Resolves when an idle supervisor should take a turn, starting with [`notices`](Self::notices).
    ///
    /// It is cancel-safe and uses nothing up, so it fits in a `select!` beside user input.
    pub async fn wake(&self, conversation: &Conversation) {
        self.turn(conversation).scope.tasks.await_news(Task::wakes, false).await;
    }

    /// Like [`wake`](Self::wake), but returns false once no task is at work: all have ended, wait
    /// for a person, or have been out of reach for 30 seconds.
    pub async fn wake_or_done(&self, conversation: &Conversation) -> bool {
        self.turn(conversation).scope.tasks.await_news(Task::wakes, true).await
    }

    /// Like [`wake_or_done`](Self::wake_or_done), whatever `notify_parent` says. For a supervisor
    /// that is itself a task, and isn't finished until its own tasks are.
    pub async fn outcome_or_done(&self, conversation: &Conversation) -> bool {
        self.turn(conversation).scope.tasks.await_news(|_| true, true).await
    }

    /// Names each conversation that should take a turn: [`wake`](Self::wake) for all at once.
    ///
    /// Give it the saved conversations when the program starts; it keeps only their open tasks'
    /// records. It also names any whose save was made in the middle of a turn on tasks. Tasks that
    /// are started later are followed by themselves. A turn that is under way may take the news
    /// first, and `notices` is then empty. Each name goes to one reader.
    ///
    /// # Panics
    /// Outside a tokio runtime.
    pub fn news<C: Borrow<Conversation>, I: IntoIterator<Item = C>>(
        &self,
        saved: I,
    ) -> impl Stream<Item = ThreadId> + Send + Unpin + use<C, I> {
        // The stream holds the middleware, whose watchers feed it.
        let (news, middleware) = (self.0.supervisor.boards.news(), self.clone());
        let unfinished = saved.into_iter().filter_map(|conversation| {
            let conversation = conversation.borrow();
            let unheard = &conversation.messages[conversation.last_reply().unwrap_or(0)..];
            self.follow(conversation);
            let is_mid_turn = self.turn(conversation).has_pending_calls()
                || unheard.iter().any(|message| self.tells_outcome(message));
            is_mid_turn.then(|| conversation.id.clone())
        });
        stream::iter(unfinished.collect::<Vec<_>>())
            .chain(news)
            .inspect(move |_| _ = &middleware)
            .boxed()
    }

    /// Goes by the conversation as it is saved: has [`news`](Self::news) follow its tasks, and name
    /// it again for news that it lacks. Call it for one that another process has written, or after
    /// a turn that couldn't be saved.
    ///
    /// # Panics
    /// Outside a tokio runtime.
    pub fn follow(&self, conversation: &Conversation) {
        self.turn(conversation).scope.tasks.board().remind();
    }

    /// The typed API on a conversation's tasks. Save the conversation afterwards.
    pub fn manage<'a>(&'a self, conversation: &'a mut Conversation) -> TaskManager<'a> {
        let doomed = self.turn(conversation).scope.tasks.changes();
        conversation.tasks.extend(doomed);
        TaskManager::new(&self.0.supervisor, Held::Exclusive(conversation))
    }

    /// [`TaskManager::list`], for a conversation that is only borrowed.
    pub async fn tasks(&self, conversation: &Conversation) -> Vec<TaskView> {
        self.turn(conversation).scope.tasks.list().await
    }

    /// [`TaskManager::answer`], as a command. No tool does this, so a model can't approve. If the
    /// command isn't applied, the task's new run is found anyway.
    pub async fn answer(
        &self,
        conversation: &Conversation,
        task_id: &str,
        question_id: &str,
        answer: impl Into<Value>,
    ) -> Result<Command, TaskError> {
        let tasks = &self.turn(conversation).scope.tasks;
        tasks.answer(task_id, question_id, answer).await.map(|_| changes(tasks))
    }

    /// Resolves once a task no longer asks this question, whoever answered or dropped it.
    pub async fn question_closed(
        &self,
        conversation: &Conversation,
        task_id: &str,
        question_id: &str,
    ) {
        self.turn(conversation).scope.tasks.question_closed(task_id, question_id).await;
    }

    /// [`TaskManager::cancel`], as a command. After an error, the next [`notices`](Self::notices)
    /// has the record that keeps the request.
    pub async fn cancel(
        &self,
        conversation: &Conversation,
        task_id: &str,
    ) -> Result<Command, TaskError> {
        let tasks = &self.turn(conversation).scope.tasks;
        tasks.cancel(task_id).await.map(|_| changes(tasks))
    }

    /// Stops every live task, including one whose launch was cut off. Call it when a supervisor
    /// that is itself a task is cancelled or fails. Tasks that are live afterwards didn't confirm.
    pub async fn cancel_all(&self, conversation: &Conversation) -> Command {
        let turn = self.turn(conversation);
        turn.settle().await;
        turn.scope.tasks.stop_all().await;
        changes(&turn.scope.tasks)
    }
}

fn changes(tasks: &TaskManager<'_>) -> Command {
    Command { messages: Vec::new(), tasks: tasks.unsaved() }
}
