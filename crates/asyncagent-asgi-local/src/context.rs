use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering},
};

use asyncagent_core::{JsonMap, Message, Role, ThreadId, TraceHeaders};
use parking_lot::Mutex;
use serde_json::Value;

use crate::{
    Draft, GraphError, Run, Server, ServerError, Step, Thread,
    engine::{Engine, outlast_store, worker::Worker},
    error::Interruption,
    store::Op,
};

/// A graph's view of its run, and its way to write. Clones are cheap and share everything.
///
/// What it reads is as of the start of this attempt: it doesn't show later saves.
#[derive(Clone)]
pub struct RunContext(Arc<Shared>);

struct Shared {
    engine: Arc<Engine>,
    worker: Arc<Worker>,
    thread: Arc<Thread>,
    run: Arc<Run>,
    messages: Vec<Message>,
    state: JsonMap,
    /// Held across a write, so that writes are numbered in the order they are stored.
    writes: tokio::sync::Mutex<u64>,
    message_count: AtomicUsize,
    unused_answers: Mutex<Vec<(Value, Value)>>,
    /// Each wait in `idle` holds a clone.
    idlers: Arc<()>,
}

impl RunContext {
    pub(crate) async fn load(
        engine: &Arc<Engine>,
        worker: &Arc<Worker>,
        thread: &Arc<Thread>,
        messages: Option<Vec<Message>>,
    ) -> Result<Self, ServerError> {
        let run = thread.latest().ok_or(ServerError::Replaced)?.clone();
        let read = || async {
            let messages = engine.store.messages(&thread.id, 0..thread.message_count).await?;
            let state = match thread.has_state {
                true => engine.store.state(&thread.id).await?,
                false => JsonMap::new(),
            };
            Ok((messages, state))
        };
        let (messages, state) = match messages {
            Some(messages) if !thread.has_state => (messages, JsonMap::new()),
            _ => Box::pin(outlast_store(read)).await?,
        };
        Ok(Self(Arc::new(Shared {
            engine: engine.clone(),
            worker: worker.clone(),
            thread: thread.clone(),
            unused_answers: Mutex::new(run.answers.clone()),
            message_count: thread.message_count.into(),
            run,
            messages,
            state,
            writes: tokio::sync::Mutex::new(0),
            idlers: Arc::default(),
        })))
    }

    pub(crate) fn thread(&self) -> &Thread {
        &self.0.thread
    }

    pub(crate) fn server(&self) -> Server {
        Server { engine: self.0.engine.clone() }
    }

    /// The thread's id. For a task, that is the task's id.
    pub fn thread_id(&self) -> &ThreadId {
        &self.0.thread.id
    }

    /// The thread's metadata. A task's has `subagent_name` and `parent_thread_id`.
    pub fn metadata(&self) -> &JsonMap {
        &self.0.thread.metadata
    }

    /// The run or, during a standby, the last one.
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

    /// The whole conversation.
    pub fn messages(&self) -> &[Message] {
        &self.0.messages
    }

    /// What this run saved before a restart, or before it asked a person.
    pub fn output(&self) -> &[Message] {
        self.0.messages.get(self.0.run.input.end..).unwrap_or_default()
    }

    /// The text of the last user message.
    pub fn text(&self) -> String {
        let last = self.0.messages.iter().rfind(|message| message.role == Role::Human);
        last.map(|message| message.text().into_owned()).unwrap_or_default()
    }

    /// The thread's saved state.
    pub fn state(&self) -> &JsonMap {
        &self.0.state
    }

    /// Saves a step, waiting out any failure of the store. It fails once the run was cancelled
    /// or replaced, or the server stops.
    pub async fn save(&self, step: impl Into<Step>) -> Result<(), ServerError> {
        let (Shared { engine, worker, thread, writes, .. }, step) = (&*self.0, step.into());
        let mut write = writes.lock().await;
        // What a graph makes of the refusals during a shutdown must not outlast it.
        if engine.draining.is_cancelled() {
            return Err(ServerError::Stopped);
        }
        *write += 1;
        let save = || Op::Save { owner: worker.owner, write: *write, step: step.clone() };
        let change = outlast_store(|| engine.submit(&thread.id, save(), None)).await?;
        self.0
            .message_count
            .store(change.thread.map_or(0, |thread| thread.message_count), Ordering::Relaxed);
        Ok(())
    }

    /// Says what the run is doing, for anyone who checks on it.
    pub async fn progress(&self, activity: impl Into<String>) -> Result<(), ServerError> {
        self.save(Step::default().with_activity(activity)).await
    }

    /// Shows readers of the run's stream more of the message that will be saved under this id.
    pub fn stream_text(&self, message_id: &str, text: &str) {
        let position = self.0.message_count.load(Ordering::Relaxed);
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
        let (question, mut answers) = (question.into(), self.0.unused_answers.lock());
        match answers.iter().position(|(asked, _)| *asked == question) {
            Some(place) => Ok(answers.remove(place).1),
            None => Err(GraphError(Interruption::Asked(question))),
        }
    }

    /// Waits without holding a slot. Use it to wait for other runs, which may need that slot.
    pub async fn idle<T>(&self, wait: impl Future<Output = T>) -> T {
        let worker = &self.0.worker;
        worker.slot.lock().take();
        let idler = self.0.idlers.clone();
        let outcome = wait.await;
        drop(idler);
        // What another wait is for may need the slot.
        if Arc::strong_count(&self.0.idlers) == 1
            && worker.run_id.is_some()
            && worker.slot.lock().is_none()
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
