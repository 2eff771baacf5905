use std::{
    collections::VecDeque,
    ops::Range,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicUsize, Ordering},
    },
};

use asyncagent_core::{JsonMap, Lineage, Message, Role, ThreadId, TraceHeaders, Uuid};
use futures::TryFutureExt;
use parking_lot::Mutex;
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::{
    Draft, GraphError, Letter, Run, Server, ServerError, Step, Thread, Workspace,
    engine::{Engine, outlast_store, worker::Worker},
    error::Interruption,
    inbox::digest,
    notes::Sent,
    steering::{Reading, is_steer},
    store::{Change, Op, StateQuery, StoreError},
};

/// A graph's view of its run, and its way to write. Clones are cheap and share everything.
///
/// What it reads is as of the start of this attempt: it doesn't show later saves.
#[derive(Clone)]
pub struct RunContext(Arc<Shared>, Arc<Loaded>);

pub(crate) struct Shared {
    pub engine: Arc<Engine>,
    pub worker: Arc<Worker>,
    pub reading: tokio::sync::Mutex<Reading>,
    pub sent: Sent,
    pub workspace: OnceLock<Box<Workspace>>,
    thread: Arc<Thread>,
    run: Arc<Run>,
    /// Held across a write, so that writes are numbered in the order they are stored.
    writes: tokio::sync::Mutex<u64>,
    message_count: AtomicUsize,
    /// Each wait in `idle` holds a clone.
    idlers: Arc<()>,
}

#[derive(Default)]
struct Loaded {
    /// The position of the first of `messages`.
    first: usize,
    messages: Vec<Message>,
    /// The end of the run's input, if that is before `first`.
    task: Option<Box<Message>>,
    state: JsonMap,
    unused_answers: Mutex<VecDeque<(Uuid, Value)>>,
    answer_count: usize,
}

impl RunContext {
    /// With no messages and no state, or with all of a thread that has only these messages.
    pub(crate) fn new(
        engine: &Arc<Engine>,
        worker: &Arc<Worker>,
        thread: &Arc<Thread>,
        messages: Vec<Message>,
    ) -> Result<Self, ServerError> {
        let shared = Shared {
            engine: engine.clone(),
            worker: worker.clone(),
            thread: thread.clone(),
            run: thread.latest().ok_or(ServerError::Replaced)?.clone(),
            writes: tokio::sync::Mutex::new(0),
            message_count: thread.message_count.into(),
            idlers: Arc::default(),
            reading: Default::default(),
            sent: Sent::default(),
            workspace: OnceLock::new(),
        };
        let first = thread.message_count - messages.len();
        Ok(Self(shared.into(), Loaded { first, messages, ..Loaded::default() }.into()))
    }

    /// The same, with what its graph needs from the store.
    pub(crate) async fn load(&self) -> Result<Self, ServerError> {
        let Shared { engine, worker, thread, run, .. } = &*self.0;
        let mut loaded = Loaded::default();
        if thread.has_state {
            loaded.state =
                self.read(|| engine.store.state(&thread.id, StateQuery::Unshelved)).await?;
        }
        loaded.first =
            worker.hosted.graph.history_from(thread, &loaded.state).min(thread.message_count);
        loaded.messages = self.read_messages(loaded.first..thread.message_count).await?;
        if thread.current.is_none() {
            return Ok(Self(self.0.clone(), loaded.into()));
        }
        if !run.input.is_empty() && run.input.end <= loaded.first {
            loaded.task =
                self.read_messages(run.input.end - 1..run.input.end).await?.pop().map(Box::new);
        }
        let answers = loaded.unused_answers.get_mut();
        answers
            .extend(run.inline_answers.iter().map(|(asked, value)| (digest(asked), value.clone())));
        if !run.answers.is_empty() {
            for letter in self.read_inbox(run.answers.clone()).await? {
                if let Letter::Answer { question, value } = letter {
                    answers.push_back((question, value));
                }
            }
        }
        loaded.answer_count = answers.len();
        Ok(Self(self.0.clone(), loaded.into()))
    }

    async fn read<T, F>(&self, read: impl Fn() -> F) -> Result<T, ServerError>
    where
        F: Future<Output = Result<T, StoreError>>,
    {
        outlast_store(|| read().err_into()).await
    }

    pub(crate) async fn read_inbox(&self, range: Range<usize>) -> Result<Vec<Letter>, ServerError> {
        self.read(|| self.0.engine.store.inbox(self.thread_id(), range.clone())).await
    }

    pub(crate) fn shared(&self) -> &Shared {
        &self.0
    }

    /// As of the last write.
    pub(crate) fn message_count(&self) -> usize {
        self.0.message_count.load(Ordering::Relaxed)
    }

    /// Its thread, as of the start of this attempt.
    pub fn thread(&self) -> &Thread {
        &self.0.thread
    }

    /// As the thread's own user sees it.
    pub(crate) fn server(&self) -> Server {
        Server::of(&self.0.engine).as_user_of(self.thread())
    }

    /// The thread's id. For a task, that is the task's id.
    pub fn thread_id(&self) -> &ThreadId {
        &self.0.thread.id
    }

    /// The thread's metadata. A task's has `subagent_name` and `parent_thread_id`.
    pub fn metadata(&self) -> &JsonMap {
        &self.0.thread.metadata
    }

    /// The run that this attempt began as or, during a standby, the last one.
    pub fn run(&self) -> &Run {
        &self.0.run
    }

    /// The run context that the caller sent.
    pub fn context(&self) -> &Arc<JsonMap> {
        &self.0.run.settings.context
    }

    /// The trace headers to pass on: the caller's, unless the server has a
    /// [hook](crate::ServerBuilder::on_run_span).
    pub fn trace(&self) -> &TraceHeaders {
        self.0.worker.trace.as_deref().unwrap_or(&self.0.run.settings.trace)
    }

    /// 1 the first time, and more when the run resumes after a restart.
    pub fn attempt(&self) -> u32 {
        self.0.run.attempt
    }

    /// The whole conversation, unless its graph has [asked for less](crate::Graph::history_from).
    pub fn messages(&self) -> &[Message] {
        &self.1.messages
    }

    /// The position in the thread of the first of [`messages`](Self::messages).
    pub fn first_position(&self) -> usize {
        self.1.first
    }

    /// Those of the thread's messages that lie in the range, from the store.
    pub async fn read_messages(&self, range: Range<usize>) -> Result<Vec<Message>, ServerError> {
        match range.is_empty() {
            true => Ok(Vec::new()),
            false => {
                self.read(|| self.0.engine.store.messages(self.thread_id(), range.clone())).await
            }
        }
    }

    /// Those of [`messages`](Self::messages) that this run saved, or was steered with, before a
    /// restart, a question or a retry.
    pub fn output(&self) -> &[Message] {
        let start = self.0.run.input.end.saturating_sub(self.1.first);
        self.messages().get(start..).unwrap_or_default()
    }

    /// The conversation up to the end of this run's input: [`messages`](Self::messages) without
    /// [`output`](Self::output).
    pub fn given(&self) -> &[Message] {
        &self.messages()[..self.messages().len() - self.output().len()]
    }

    /// The text of the last user message, but for steers that it has read.
    pub fn text(&self) -> String {
        let last = self.instructions().find(|message| !is_steer(message));
        last.map(|message| message.text().into_owned()).unwrap_or_default()
    }

    /// The structured input that the task was last given, or an empty object, as a `T`.
    pub fn input<T: DeserializeOwned>(&self) -> Result<T, GraphError> {
        let none = JsonMap::new();
        let input = self.instructions().find_map(Message::input).unwrap_or(&none);
        T::deserialize(input).map_err(|error| format!("the input doesn't fit: {error}").into())
    }

    /// The user's messages, latest first.
    fn instructions(&self) -> impl Iterator<Item = &Message> {
        let messages = self.1.task.as_deref().into_iter().chain(self.messages());
        messages.rev().filter(|message| message.role == Role::Human && !message.is_aside())
    }

    /// The thread's saved state, but for what is on a [shelf](crate::Shelf).
    pub fn state(&self) -> &JsonMap {
        &self.1.state
    }

    /// These entries of `state[key]`, from the store, whether or not they are on a shelf.
    pub async fn shelved(&self, key: &str, entries: Vec<String>) -> Result<JsonMap, ServerError> {
        let query = StateQuery::Named(key.into(), entries);
        self.read(|| self.0.engine.store.state(self.thread_id(), query.clone())).await
    }

    /// The latest values on one of a key's shelves, latest first, and how many it has in all.
    pub async fn shelf(
        &self,
        key: &str,
        label: &str,
        limit: usize,
    ) -> Result<(Vec<Value>, usize), ServerError> {
        self.read(|| self.0.engine.store.shelf(self.thread_id(), key, label, limit)).await
    }

    /// The same context with no messages, state or answers, to keep through a long wait.
    pub fn unloaded(&self) -> Self {
        Self(
            self.0.clone(),
            Loaded { first: self.0.thread.message_count, ..Loaded::default() }.into(),
        )
    }

    /// Saves a step, waiting out any failure of the store. It fails once the run was cancelled
    /// or replaced, or the server stops.
    pub async fn save(&self, step: impl Into<Step>) -> Result<(), ServerError> {
        self.write(step.into()).await.map(drop)
    }

    pub(crate) async fn write(&self, step: Step) -> Result<Change, ServerError> {
        let Shared { engine, worker, thread, writes, .. } = &*self.0;
        let mut write = writes.lock().await;
        // What a graph makes of the refusals during a shutdown must not outlast it.
        if engine.draining.is_cancelled() {
            return Err(ServerError::Stopped);
        }
        *write += 1;
        let save = || Op::Save { owner: worker.owner, write: *write, step: step.clone() };
        let change = outlast_store(|| engine.submit(&thread.id, save(), None)).await?;
        let count = change.thread.as_ref().map_or(0, |thread| thread.message_count);
        self.0.message_count.store(count, Ordering::Relaxed);
        Ok(change)
    }

    /// Says what the run is doing, for anyone who checks on it.
    pub async fn progress(&self, activity: impl Into<String>) -> Result<(), ServerError> {
        self.save(Step::default().with_activity(activity)).await
    }

    /// Shows readers of the run's stream more of the message that will be saved under this id.
    pub fn stream_text(&self, message_id: &str, text: &str) {
        let position = self.message_count();
        let mut draft = self.0.worker.draft.lock();
        match &mut *draft {
            Some(draft) if draft.message_id == message_id => draft.text.push_str(text),
            other => {
                *other = Some(Draft { message_id: message_id.into(), position, text: text.into() })
            }
        }
        drop(draft);
        self.0.engine.events.touch_draft(self.thread_id());
    }

    /// Asks a person: `let answer = run.ask("Which branch?")?;`.
    ///
    /// The first time, this returns an error that ends the run as `waiting`. Once there is an
    /// answer, the graph is run again from the top and the same question returns it. Save
    /// whatever must not be done twice before asking.
    pub fn ask(&self, question: impl Into<Value>) -> Result<Value, GraphError> {
        let question = question.into();
        let (digest, mut answers) = (digest(&question), self.1.unused_answers.lock());
        let place = answers.iter().position(|(asked, _)| *asked == digest);
        let answer = place.and_then(|place| answers.remove(place));
        answer.map(|(_, value)| value).ok_or(GraphError(Interruption::Asked(question)))
    }

    pub(crate) fn forget_answers(&self) {
        self.1.unused_answers.lock().clear();
    }

    /// Whether [`ask`](Self::ask) has given an answer in this attempt.
    pub fn has_used_an_answer(&self) -> bool {
        self.1.unused_answers.lock().len() < self.1.answer_count
    }

    /// Fails if the tree that this thread is in has spent the server's
    /// [budget](crate::ServerBuilder::tree_token_budget). Call it before each model call.
    pub async fn check_budget(&self) -> Result<(), ServerError> {
        let Some(limit) = self.0.engine.tree_token_budget else { return Ok(()) };
        let root = Lineage::read(self.metadata()).map(|lineage| lineage.root_thread_id);
        let (server, root) = (self.server(), root.as_ref().unwrap_or(self.thread_id()));
        let used = outlast_store(|| server.tree_usage(root)).await?.total_tokens;
        if used < limit { Ok(()) } else { Err(ServerError::BudgetSpent { limit, used }) }
    }

    /// Waits without holding a slot. Use it to wait for other runs, which may need that slot.
    pub async fn idle<T>(&self, wait: impl Future<Output = T>) -> T {
        let worker = &self.0.worker;
        worker.slot.lock().take();
        let idler = self.0.idlers.clone();
        let outcome = wait.await;
        drop(idler);
        // What another wait is for may need the slot.
        if Arc::strong_count(&self.0.idlers) == 1 && worker.has_run && worker.slot.lock().is_none()
        {
            let slot = worker.hosted.slot(&self.0.engine).await;
            *worker.slot.lock() = slot;
        }
        outcome
    }

    /// Resolves once another run waits behind this one.
    pub async fn followed(&self) {
        let mut changes = self.0.engine.events.subscribe(self.thread_id());
        loop {
            match self.0.engine.store.thread(self.thread_id()).await {
                Ok(Some(thread)) if !thread.queue.is_empty() => return,
                _ => changes.changed().await,
            }
        }
    }

    /// Resolves once the run is over, for whatever reason.
    pub async fn stopped(&self) {
        self.0.worker.stop.cancelled().await;
    }

    /// Whether the run is over. Blocking work should look at this now and then.
    pub fn is_stopped(&self) -> bool {
        self.0.worker.stop.is_cancelled()
    }
}
