//! One claim on one thread: a run of its graph, or a standby.

use std::{
    any::Any,
    panic::AssertUnwindSafe,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use asyncagent_core::{Message, RunId, Timestamp, TraceHeaders, clock};
use futures::{
    FutureExt,
    future::{BoxFuture, Either, Shared, join_all, select},
};
use parking_lot::Mutex;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;
use tracing::{Instrument, Span, field::Empty};

use super::{
    Engine,
    hosted::{Hosted, Offer, Slot},
    outlast_store, report,
};
use crate::{
    GraphError, Run, RunContext, Server, ServerError, Standby, Step, Thread,
    error::Interruption,
    store::{Ending, Exit, Op, Owner},
};

/// How long to wait for a stopped graph that cleans up, or blocks its thread instead of yielding.
pub const STOP_GRACE: Duration = Duration::from_secs(5);

/// The text so far of a message that a graph is still writing. It is not stored.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Draft {
    /// The id that the message will have.
    pub message_id: String,
    /// The position that it will have in the thread.
    pub position: usize,
    /// The text.
    pub text: String,
}

impl Draft {
    /// The text as a message, unless the thread has moved past it.
    pub(crate) fn into_message(self, next_position: usize) -> Option<Message> {
        (self.position == next_position && !self.text.is_empty()).then(|| {
            let mut message = Message::ai(self.text);
            message.id = Some(self.message_id);
            message.into_partial()
        })
    }
}

pub struct Worker {
    pub owner: Owner,
    /// False for a standby.
    pub has_run: bool,
    /// Whether its graph has looked for steers.
    pub reads_inbox: AtomicBool,
    /// Its thread, as of the last write here. While this holds its large values, no store reads them again.
    pub thread: Mutex<Arc<Thread>>,
    pub hosted: Arc<Hosted>,
    pub slot: Mutex<Option<Slot>>,
    pub draft: Mutex<Option<Draft>>,
    /// The headers for the run's own tasks, if they aren't its caller's.
    pub trace: Option<Box<TraceHeaders>>,
    /// Whether its thread is known to be marked as a parent.
    pub has_children: AtomicBool,
    /// Whether its claim may be one that only it can end.
    pub lingers: AtomicBool,
    pub cleanups: Mutex<Vec<Shared<BoxFuture<'static, ()>>>>,
    pub stop: CancellationToken,
    gone: CancellationToken,
}

impl Worker {
    /// Its run, which a steer replaces.
    pub fn run_id(&self) -> Option<RunId> {
        self.thread.lock().current.as_ref().map(|run| run.id.clone())
    }

    pub fn draft_of_run(&self) -> Option<(RunId, Draft)> {
        self.run_id().zip(self.draft.lock().clone())
    }

    pub fn stop_unless_owned_by(&self, owner: Option<Owner>) {
        if owner != Some(self.owner) {
            self.stop.cancel();
        }
    }

    /// If this is dropped, the next call goes on with them.
    pub async fn clean_up(&self) {
        let cleanups = self.cleanups.lock().clone();
        if !cleanups.is_empty() {
            let _ = Box::pin(AssertUnwindSafe(join_all(cleanups)).catch_unwind()).await;
            self.cleanups.lock().clear();
        }
    }

    /// If it was told to stop, waits until its graph has been dropped and has cleaned up.
    pub async fn stopped(&self) {
        if self.stop.is_cancelled() && !self.gone.is_cancelled() {
            let _ = timeout(STOP_GRACE, self.gone.cancelled()).await;
        }
    }
}

/// Starts the worker that was given `thread` by a write that appended `appended`.
pub fn spawn(engine: &Arc<Engine>, thread: Arc<Thread>, appended: &[Message], offer: Offer) {
    let span = thread.current.as_ref().map_or_else(Span::none, |run| run_span(engine, run));
    let hook = engine.on_run_span.as_ref().zip(thread.current.as_ref());
    let worker = Arc::new(Worker {
        trace: hook.map(|(hook, run)| Box::new(hook(&span, &run.settings.trace))),
        owner: offer.owner,
        has_run: thread.current.is_some(),
        reads_inbox: false.into(),
        thread: Mutex::new(thread.clone()),
        hosted: offer.hosted,
        slot: Mutex::new(offer.slot),
        draft: Mutex::default(),
        has_children: thread.has_children.into(),
        lingers: false.into(),
        cleanups: Mutex::default(),
        stop: CancellationToken::new(),
        gone: CancellationToken::new(),
    });
    let previous = engine.workers.lock().insert(thread.id.clone(), worker.clone());
    previous.iter().for_each(|previous| previous.stop.cancel());
    if engine.draining.is_cancelled() {
        // It stays in the map, where the shutdown finds it and releases its claim.
        return worker.gone.cancel();
    }

    thread.current.iter().for_each(|run| report::started(&thread, run));
    // A thread's first run has its whole conversation at hand.
    let is_at_hand =
        appended.len() == thread.message_count && !thread.has_state && thread.run_count == 1;
    let messages = is_at_hand.then(|| appended.to_vec());
    let (runtime, engine) = (&engine.runtime, engine.clone());
    let life = async move {
        if let Some(previous) = previous {
            Box::pin(previous.stopped()).await;
        }
        let work = Box::pin(work(&engine, &worker, &thread, messages));
        // The graph's destructors run in here too, and may panic.
        let outcome = AssertUnwindSafe(worker.stop.run_until_cancelled(work)).catch_unwind().await;
        worker.stop.cancel();
        if worker.lingers.load(Ordering::Relaxed) && !matches!(outcome, Ok(Some(Ok(())))) {
            Box::pin(let_go(&engine, &worker, &thread)).await;
        }
        if matches!(outcome, Ok(Some(Err(_))) | Err(_)) {
            // Someone may have taken this worker as a sign that its run was still going.
            engine.events.touch(&thread.id, None);
        }
        worker.slot.lock().take();
        worker.gone.cancel();
        let mut workers = engine.workers.lock();
        let current = workers.get(&thread.id).is_some_and(|known| Arc::ptr_eq(known, &worker));
        if current && !engine.draining.is_cancelled() {
            workers.remove(&thread.id);
        }
    };
    runtime.spawn(life.instrument(span));
}

async fn let_go(engine: &Arc<Engine>, worker: &Worker, thread: &Thread) {
    worker.clean_up().await;
    let release = || Op::Release { owner: worker.owner, exit: Exit::CleanedUp };
    let _ = outlast_store(|| engine.submit(&thread.id, release(), None)).await;
}

fn run_span(engine: &Engine, run: &Run) -> Span {
    let Run { id, thread_id, graph_id, .. } = run;
    let span = tracing::info_span!(parent: None, "run", otel.name = %graph_id, %graph_id, %thread_id, run_id = %id, status = Empty, otel.status_code = Empty, gen_ai.operation.name = Empty, gen_ai.agent.name = Empty, gen_ai.conversation.id = Empty);
    if let Some(cause) = engine.causes.take(thread_id, |run_id| run_id == id) {
        span.follows_from(&cause);
    }
    span
}

async fn work(
    engine: &Arc<Engine>,
    worker: &Arc<Worker>,
    thread: &Arc<Thread>,
    messages: Option<Vec<Message>>,
) -> Result<(), ServerError> {
    if let Some(orphans) = &thread.orphans {
        Server::of(engine).stop_orphans(&thread.id, orphans).boxed().await?;
        outlast_store(|| engine.submit(&thread.id, Op::Swept { owner: worker.owner }, None))
            .await?;
        if thread.current.is_none() && !thread.standby {
            return Ok(());
        }
    }
    let context = match messages {
        Some(messages) => RunContext::new(engine, worker, thread, messages)?,
        None => match Box::pin(load(engine, worker, thread)).await? {
            Some(context) => context,
            None => return Ok(()),
        },
    };
    let Some(run) = &thread.current else {
        return Box::pin(stand_by(engine, worker, thread, context)).await;
    };
    let ending = run_graph(worker, run, context).await;
    worker.clean_up().await;
    worker.slot.lock().take();
    // A graph that returns because of the shutdown hasn't finished. It resumes on the next start.
    if engine.draining.is_cancelled() {
        return Err(ServerError::Stopped);
    }
    match finish(engine, worker, thread, ending).await {
        // Its last step may be what can't be stored.
        Err(ServerError::Damaged(why)) => {
            Box::pin(finish(engine, worker, thread, Ending::Error(why))).await
        }
        finished => finished,
    }
}

/// `None` if something that the graph needs can't be read. Its run fails, and it isn't woken again.
async fn load(
    engine: &Arc<Engine>,
    worker: &Arc<Worker>,
    thread: &Arc<Thread>,
) -> Result<Option<RunContext>, ServerError> {
    let bare = RunContext::new(engine, worker, thread, Vec::new())?;
    let loaded = AssertUnwindSafe(bare.load()).catch_unwind().await;
    let why = match loaded {
        Ok(Err(ServerError::Damaged(why))) => why,
        Ok(loaded) => return loaded.map(Some),
        Err(panic) => panicked(&*panic),
    };
    bare.save(Step::default().with_standby(false)).await?;
    if thread.current.is_some() {
        finish(engine, worker, thread, Ending::Error(why)).await?;
    }
    Ok(None)
}

async fn finish(
    engine: &Arc<Engine>,
    worker: &Worker,
    thread: &Thread,
    ending: Ending,
) -> Result<(), ServerError> {
    report::ending(&ending);
    let is_cut_short = matches!(ending, Ending::Error(_) | Ending::Timeout);
    let draft = || is_cut_short.then(|| worker.draft_of_run()).flatten();
    let finish = || Op::Finish { owner: worker.owner, ending: ending.clone(), draft: draft() };
    outlast_store(|| engine.submit(&thread.id, finish(), None)).await.map(drop)
}

async fn run_graph(worker: &Worker, run: &Run, context: RunContext) -> Ending {
    // A wake that never took its news would be followed by another at once.
    let has_budget = context.shared().engine.tree_token_budget.is_some() && !run.input.is_empty();
    // A timeout drops the graph, whose destructors may panic too.
    let work = without_panic(async {
        if has_budget {
            Box::pin(context.check_budget()).await?;
        }
        let work = worker.hosted.graph.run(context);
        match run.deadline() {
            None => work.await.map(Some),
            Some(deadline) => match select(work, Box::pin(overdue(worker, deadline))).await {
                Either::Left((outcome, _)) => outcome.map(Some),
                Either::Right(_) => Ok(None),
            },
        }
    });
    match work.await {
        Ok(Some(step)) => Ending::Success(step),
        Ok(None) => Ending::Timeout,
        Err(GraphError(Interruption::Failed(text))) => Ending::Error(text),
        Err(GraphError(Interruption::Asked(question))) => Ending::Question(question),
    }
}

/// A worker that waits for a person has no deadline, and the answer brings a new one.
async fn overdue(worker: &Worker, mut deadline: Timestamp) {
    loop {
        sleep(clock::until(deadline)).await;
        let current = worker.thread.lock().current.as_ref().map(|run| run.deadline());
        deadline = match current {
            Some(Some(later)) if later > deadline => later,
            Some(_) => return,
            None => clock::now() + Duration::from_secs(1),
        };
    }
}

async fn stand_by(
    engine: &Arc<Engine>,
    worker: &Worker,
    thread: &Thread,
    context: RunContext,
) -> Result<(), ServerError> {
    // A wake that got nothing done would otherwise be followed by another at once, for ever.
    if thread.last.as_ref().is_some_and(|run| run.steps == 0 && run.input.is_empty()) {
        sleep(Duration::from_secs(1)).await;
    }
    let writer = context.unloaded();
    let outcome = without_panic(async { worker.hosted.graph.stand_by(context).await }).await;
    if let Err(error) = &outcome {
        tracing::error!(thread_id = %thread.id, %error, "the graph failed while standing by");
    }
    if !matches!(outcome, Ok(Standby::Wake)) {
        return writer.save(Step::default().with_standby(false)).boxed().await;
    }
    let wake = || {
        let offer = worker.hosted.try_offer_in_turn(engine);
        let next = offer.as_ref().map(|offer| offer.owner);
        engine.submit(
            &thread.id,
            Op::Wake { owner: worker.owner, fresh_id: RunId::generate(), worker: next },
            offer,
        )
    };
    Box::pin(outlast_store(wake)).await.map(drop)
}

async fn without_panic<T>(
    work: impl Future<Output = Result<T, GraphError>>,
) -> Result<T, GraphError> {
    AssertUnwindSafe(work)
        .catch_unwind()
        .await
        .unwrap_or_else(|panic| Err(panicked(&*panic).into()))
}

fn panicked(panic: &(dyn Any + Send)) -> String {
    let text = panic
        .downcast_ref::<String>()
        .map(String::as_str)
        .or(panic.downcast_ref::<&str>().copied());
    format!("the graph panicked: {}", text.unwrap_or("(no message)"))
}
