use std::{
    collections::BTreeSet,
    ops::Range,
    sync::{Arc, atomic::Ordering},
    time::Duration,
};

use asyncagent_core::{JsonMap, Message, RunId, ThreadId};
use serde_json::Value;
use tokio::time::timeout;

use crate::{
    Aspect, Changes, Cursor, Draft, Graph, LocalClient, NewRun, Run, ServerBuilder, ServerError,
    Step, Subscription, Thread, User,
    engine::{Engine, hosted::Hosted, unless_damaged, worker::STOP_GRACE},
    store::{Change, Op, StateQuery},
    thread::Orphans,
};

type Result<T> = std::result::Result<T, ServerError>;

/// Runs graphs on threads. Clones are cheap and share the server.
///
/// A write that has been polled once is carried out even if its future is dropped.
#[derive(Clone)]
pub struct Server {
    pub(crate) engine: Arc<Engine>,
    pub(crate) user: Option<Arc<User>>,
}

impl Server {
    pub(crate) fn of(engine: &Arc<Engine>) -> Self {
        Self { engine: engine.clone(), user: None }
    }

    /// A server with every default, which keeps its threads in memory.
    pub async fn start() -> Self {
        Self::builder().spawn()
    }

    /// A server with a store, limits or webhooks.
    pub fn builder() -> ServerBuilder {
        ServerBuilder::new()
    }

    /// Hosts a graph, in place of any with the same id, and takes up its stored work.
    pub fn register(&self, graph_id: impl Into<Arc<str>>, graph: impl Graph) {
        let hosted = Arc::new(Hosted::new(graph_id.into(), Box::new(graph)));
        hosted.set_left(self.engine.left.read().contains(&*hosted.id));
        self.engine.graphs.write().insert(hosted.id.clone(), hosted.clone());
        self.engine.store.announce(&hosted.id);
        hosted.look_for_work(&self.engine);
    }

    /// Has other nodes on the store do these graphs' work, but for runs that a person
    /// [attends](NewRun::attended) here. Runs at work go on. It replaces any earlier list.
    pub fn leave_to_others(&self, graph_ids: impl IntoIterator<Item = String>) {
        let left: BTreeSet<_> = graph_ids.into_iter().collect();
        *self.engine.left.write() = left.clone();
        for hosted in self.engine.graphs.read().values() {
            if hosted.set_left(left.contains(&*hosted.id)) && !hosted.is_left() {
                hosted.look_for_work(&self.engine);
            }
        }
    }

    /// The runs that are at work in this process, or wait here for a person.
    pub fn runs_here(&self) -> Vec<Arc<Run>> {
        let workers = self.engine.workers.lock();
        let at_work = workers.values().filter(|worker| worker.has_run);
        at_work
            .map(|worker| worker.thread.lock().clone())
            .filter(|thread| self.may_see(thread))
            .filter_map(|thread| thread.latest().cloned())
            .filter(|run| !run.status.is_terminal())
            .collect()
    }

    /// The ids of the hosted graphs, sorted.
    pub fn graph_ids(&self) -> Vec<String> {
        self.engine.graph_ids()
    }

    /// The same, with those that other nodes on the store host.
    pub async fn all_graph_ids(&self) -> Result<Vec<String>> {
        let ids: BTreeSet<_> =
            self.graph_ids().into_iter().chain(self.engine.store.announced().await?).collect();
        Ok(ids.into_iter().collect())
    }

    /// What a graph [says](Graph::describe) that it is like.
    pub async fn describe(&self, graph_id: &str, aspect: Aspect) -> Result<Option<Value>> {
        let Ok(hosted) = self.engine.graph(graph_id) else { return Ok(None) };
        hosted.graph.describe(aspect).await.map_err(|error| ServerError::Unfit(error.to_string()))
    }

    /// The client through which a supervisor starts tasks here.
    pub fn client(&self) -> LocalClient {
        LocalClient::new(self.clone())
    }

    pub(crate) async fn write(&self, id: &ThreadId, op: Op) -> Result<Change> {
        self.engine.submit(id, self.signed(op), None).await
    }

    /// Waits until every earlier write has been carried out.
    pub(crate) async fn flush(&self) -> Result<()> {
        // No thread has this id, so it only takes its turn.
        match self.write(&"".into(), Op::DeleteRun { run_id: "".into() }).await {
            Err(error @ (ServerError::Stopped | ServerError::Store(_))) => Err(error),
            _ => Ok(()),
        }
    }

    async fn write_thread(&self, id: &ThreadId, op: Op) -> Result<Arc<Thread>> {
        self.write(id, op).await?.thread.ok_or_else(|| ServerError::NoThread(id.clone()))
    }

    /// Writes, then waits until any graph that the write stopped here has been dropped, and any
    /// that cleans up elsewhere has done so.
    async fn write_and_stop(&self, id: &ThreadId, op: Op) -> Result<Change> {
        let change = self.write(id, op).await?;
        if let Some(worker) = self.engine.worker(id) {
            worker.stopped().await;
        } else if change.thread.as_ref().is_some_and(|thread| thread.is_stopping()) {
            let _ = Box::pin(timeout(STOP_GRACE, self.cleaned_up(id))).await;
        }
        Ok(change)
    }

    async fn cleaned_up(&self, id: &ThreadId) {
        let mut changes = self.subscribe(id);
        while self.thread(id).await.is_ok_and(|thread| thread.is_stopping()) {
            changes.changed().await;
        }
    }

    async fn cancel(
        &self,
        id: &ThreadId,
        run_id: Option<&RunId>,
        rollback: bool,
    ) -> Result<Change> {
        let draft = self.engine.worker(id).and_then(|worker| worker.draft_of_run());
        self.write_and_stop(id, Op::Cancel { run_id: run_id.cloned(), rollback, draft }).await
    }

    /// Creates a thread with a new id.
    pub async fn create_thread(&self, metadata: JsonMap) -> Result<Arc<Thread>> {
        self.create_thread_as(&ThreadId::generate(), metadata, false).await
    }

    /// Creates a thread with the given id. With `exists_ok`, an existing one is returned unchanged.
    pub async fn create_thread_as(
        &self,
        id: &ThreadId,
        metadata: JsonMap,
        exists_ok: bool,
    ) -> Result<Arc<Thread>> {
        let (maker, _) = self.adopt(&metadata).await?;
        maker
            .as_ref()
            .unwrap_or(self)
            .write_thread(id, Op::CreateThread { metadata, exists_ok })
            .await
    }

    /// Sets keys of a thread's metadata.
    pub async fn patch_thread(&self, id: &ThreadId, metadata: JsonMap) -> Result<Arc<Thread>> {
        self.write_thread(id, Op::PatchThread { metadata }).await
    }

    /// Saves a step on a thread that no graph is working on or standing by for, or state alone on any.
    pub async fn append(&self, id: &ThreadId, step: Step) -> Result<()> {
        self.write(id, Op::Append { step }).await.map(drop)
    }

    /// Deletes a thread with its runs, messages and state. Its work stops, and so do its tasks.
    pub async fn delete_thread(&self, id: &ThreadId) -> Result<()> {
        let delete = Op::DeleteThread { idle_before: None };
        let thread = match self.thread(id).await {
            Err(ServerError::Damaged(_)) => None,
            thread => Some(thread?),
        };
        if thread.as_ref().is_some_and(|thread| !thread.standby && !thread.has_children) {
            return self.write_and_stop(id, delete).await.map(drop);
        }
        let (server, id) = (self.clone(), id.clone());
        // Once the thread is gone nobody can ask again, so this goes on if its caller is dropped.
        let finish = tokio::spawn(async move {
            // Its tasks go first, so that a crash leaves none with no parent to stop it.
            if thread.is_some() {
                server.write_and_stop(&id, Op::Disown).await?;
            }
            server.stop_orphans(&id, &Orphans::All).await?;
            let state = server.engine.store.state(&id, StateQuery::Unshelved).await;
            let state = unless_damaged(state.map(Some))?.unwrap_or_default();
            server.write_and_stop(&id, delete).await?;
            let Some(thread) = thread else {
                // It leaves no run to name.
                server.engine.events.publish_gap();
                return Ok(());
            };
            server.clean_up(&thread, state).await;
            Ok(())
        });
        finish.await.unwrap_or(Err(ServerError::Stopped))
    }

    /// A thread.
    pub async fn thread(&self, id: &ThreadId) -> Result<Arc<Thread>> {
        let thread = self.engine.store.thread(id).await;
        // Nothing says whose a damaged thread is.
        let thread = if self.user.is_some() { unless_damaged(thread)? } else { thread? };
        thread
            .filter(|thread| self.may_see(thread))
            .ok_or_else(|| ServerError::NoThread(id.clone()))
    }

    /// Those of a thread's messages that lie in the range.
    pub async fn messages(&self, id: &ThreadId, range: Range<usize>) -> Result<Vec<Message>> {
        if self.user.is_some() {
            self.thread(id).await?;
        }
        match range.is_empty() {
            true => Ok(Vec::new()),
            false => Ok(self.engine.store.messages(id, range).await?),
        }
    }

    /// The state that graphs have saved on a thread.
    pub async fn state(&self, thread: &Thread) -> Result<JsonMap> {
        match thread.has_state {
            true => Ok(self.engine.store.state(&thread.id, StateQuery::All).await?),
            false => Ok(JsonMap::new()),
        }
    }

    /// The same, but for what is on a [shelf](crate::Shelf).
    pub async fn unshelved_state(&self, thread: &Thread) -> Result<JsonMap> {
        Ok(self.engine.store.state(&thread.id, StateQuery::Unshelved).await?)
    }

    /// Creates a run, and returns once it is stored.
    pub async fn create_run(&self, thread_id: &ThreadId, mut run: NewRun) -> Result<Arc<Run>> {
        let engine = &self.engine;
        if engine.draining.is_cancelled() {
            return Err(ServerError::Stopped);
        }
        let hosted = match engine.graph(&run.graph_id) {
            Err(error)
                if !engine
                    .store
                    .announced()
                    .await?
                    .iter()
                    .any(|graph| **graph == *run.graph_id) =>
            {
                return Err(error);
            }
            hosted => hosted.ok(),
        };
        if run.settings.webhook.is_some() && engine.webhooks_due.is_none() {
            return Err(ServerError::NoWebhookSender);
        }
        let (maker, parent) = match &run.new_thread {
            Some(metadata) => self.adopt(metadata).await?,
            None => (None, None),
        };
        let offer =
            hosted.as_ref().and_then(|hosted| match hosted.is_left() && run.settings.attended {
                true => hosted.try_offer(engine),
                false => hosted.try_offer_in_turn(engine),
            });
        if offer.is_none()
            && hosted
                .as_ref()
                .is_some_and(|hosted| hosted.queued.load(Ordering::Relaxed) >= engine.max_queued)
        {
            let full = ServerError::Limit { name: "max_queued", limit: engine.max_queued };
            // A repeat adds nothing to the queue.
            let Some(id) = &run.id else { return Err(full) };
            return self.run(thread_id, id).await.or(Err(full));
        }
        let fresh_id = run.id.clone().unwrap_or_else(RunId::generate);
        let cause = std::mem::replace(&mut run.cause, tracing::Span::none());
        if !cause.is_disabled() && hosted.is_some() {
            engine.causes.insert(thread_id, fresh_id.clone(), cause);
        }
        let worker = offer.as_ref().map(|offer| offer.owner);
        let op = Op::CreateRun { run: Box::new(run), fresh_id: fresh_id.clone(), worker };
        let change =
            engine.submit(thread_id, maker.as_ref().unwrap_or(self).signed(op), offer).await;
        if !change.as_ref().is_ok_and(|change| change.dirty) {
            engine.causes.take(thread_id, |run_id| *run_id == fresh_id);
        }
        if let Some(parent) = parent {
            self.stop_if_late(parent, thread_id).await;
        }
        change?.subject.ok_or(ServerError::NoRun(fresh_id))
    }

    /// A run, with its thread as of the same moment or earlier.
    pub async fn thread_and_run(
        &self,
        thread_id: &ThreadId,
        id: &RunId,
    ) -> Result<(Arc<Thread>, Arc<Run>)> {
        let thread = self.thread(thread_id).await?;
        let run = match thread.run(id) {
            Some(run) => Some(run.clone()),
            None => self.engine.store.run(Some(thread_id), id).await?,
        };
        Ok((thread, run.ok_or_else(|| ServerError::NoRun(id.clone()))?))
    }

    /// A run.
    pub async fn run(&self, thread_id: &ThreadId, id: &RunId) -> Result<Arc<Run>> {
        Ok(self.thread_and_run(thread_id, id).await?.1)
    }

    /// The thread that a run belongs to.
    pub async fn thread_of(&self, id: &RunId) -> Result<ThreadId> {
        let run = self.engine.store.run(None, id).await?;
        let thread_id = run.ok_or_else(|| ServerError::NoRun(id.clone()))?.thread_id.clone();
        match self.user {
            Some(_) if matches!(self.thread(&thread_id).await, Err(ServerError::NoThread(_))) => {
                Err(ServerError::NoRun(id.clone()))
            }
            _ => Ok(thread_id),
        }
    }

    /// Waits until a run has ended or asked a person.
    pub async fn join(&self, thread_id: &ThreadId, id: &RunId) -> Result<Arc<Run>> {
        Ok(self.join_thread(thread_id, id).await?.1)
    }

    /// The same, with the run's thread.
    pub async fn join_thread(
        &self,
        thread_id: &ThreadId,
        id: &RunId,
    ) -> Result<(Arc<Thread>, Arc<Run>)> {
        let mut changes = self.subscribe(thread_id);
        loop {
            // A run's end is final, so news of it needs no read.
            if let Some(thread) =
                changes.hint().filter(|thread| !thread.is_stopping() && self.may_see(thread))
                && let Some(run) = thread.run(id).filter(|run| run.status.is_terminal()).cloned()
            {
                return Ok((thread, run));
            }
            if self.running_here(thread_id, id).is_none() {
                let (thread, run) = self.thread_and_run(thread_id, id).await?;
                if !run.status.is_working() && !thread.is_stopping() {
                    return Ok((thread, run));
                }
            }
            if self.is_stopping() {
                return Err(ServerError::Stopped);
            }
            changes.changed().await;
        }
    }

    /// The run, if it is at work in this process. That another process has just stopped it may
    /// not be known yet, but its subscribers are then about to be told.
    pub(crate) fn running_here(&self, thread_id: &ThreadId, id: &RunId) -> Option<Arc<Run>> {
        let worker = self.engine.worker(thread_id).filter(|worker| !worker.stop.is_cancelled())?;
        let thread = worker.thread.lock();
        thread.current.clone().filter(|run| run.id == *id && self.may_see(&thread))
    }

    /// Cancels one run. For a run that is over it does nothing.
    pub async fn cancel_run(&self, thread_id: &ThreadId, id: &RunId) -> Result<()> {
        self.cancel(thread_id, Some(id), false).await.map(drop)
    }

    /// Cancels one run and deletes it, with the messages that it added.
    pub async fn roll_back_run(&self, thread_id: &ThreadId, id: &RunId) -> Result<()> {
        self.cancel(thread_id, Some(id), true).await.map(drop)
    }

    /// Cancels all of a thread's live runs, and drops its open question and the follow-ups that
    /// haven't begun. A task's own tasks stop too, which this waits up to three seconds to see.
    pub async fn cancel_thread(&self, id: &ThreadId) -> Result<()> {
        let mut changes = self.subscribe(id);
        let mut thread = self.cancel(id, None, false).await?.thread;
        let cascade = async {
            while thread.as_ref().is_some_and(|thread| {
                (thread.standby && thread.is_task() || thread.orphans.is_some())
                    && !thread.is_live()
            }) {
                changes.changed().await;
                thread = self.engine.store.thread(id).await?;
            }
            Ok(())
        };
        timeout(Duration::from_secs(3), cascade).await.unwrap_or(Ok(()))
    }

    /// Cancels a thread's runs and all the tasks under it, and ends its standby, so that nothing
    /// wakes it. Its model hears of them at its next turn.
    pub async fn cancel_tree(&self, id: &ThreadId) -> Result<()> {
        let thread = self.write_and_stop(id, Op::Disown).await?.thread;
        self.stop_orphans(id, &Orphans::All).await?;
        if let Some(thread) = thread {
            self.clean_up(&thread, self.unshelved_state(&thread).await?).await;
        }
        Ok(())
    }

    async fn clean_up(&self, thread: &Thread, state: JsonMap) {
        if let Some(hosted) = thread.latest().and_then(|run| self.engine.graph(&run.graph_id).ok())
        {
            hosted.graph.clean_up(&thread.id, state).await;
        }
    }

    /// Deletes a run that is over. Its messages stay.
    pub async fn delete_run(&self, thread_id: &ThreadId, id: &RunId) -> Result<()> {
        self.write(thread_id, Op::DeleteRun { run_id: id.clone() }).await.map(drop)
    }

    /// Tells when a thread may have changed, or the server stops.
    pub fn subscribe(&self, id: &ThreadId) -> Subscription {
        self.engine.events.subscribe(id)
    }

    /// Every run's status changes, from now or from where an earlier reader left off.
    pub fn changes(&self, after: Option<Cursor>) -> Changes {
        self.engine.events.changes(after, self.user_name())
    }

    /// Reads the message that a run in this process last streamed.
    pub fn draft<T>(&self, run: &Run, read: impl FnOnce(&Draft) -> T) -> Option<T> {
        let worker = self.engine.worker(&run.thread_id)?;
        let is_its_own = worker.run_id().as_ref() == Some(&run.id);
        let draft = worker.draft.lock();
        draft.as_ref().filter(|_| is_its_own).map(read)
    }
}
