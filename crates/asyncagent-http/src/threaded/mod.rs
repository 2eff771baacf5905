//! What the dialects with threads and runs share.
//!
//! None of their servers makes run creation idempotent, and they disagree on what a second run
//! does to a first. So each run carries its request's key, a lost reply is settled by looking for
//! that key, and a follow-up is sent only once the runs before it have stopped.

mod agent_protocol;
mod creation;
mod langgraph;
mod outcome;
mod run;
mod search;

use std::{
    collections::HashSet,
    sync::{Arc, atomic::AtomicBool},
    time::Duration,
};

pub use agent_protocol::AgentProtocol;
use asyncagent_core::{
    Client, ClientError, Entry, JsonMap, Launch, Message, Observation, RunId, RunRequest, Status,
    TaskRef, ThreadId, UpdateStrategy, Uuid, async_trait, check_each,
};
use creation::Creation;
use futures::{FutureExt, StreamExt, future::ready, stream::BoxStream};
pub use langgraph::{Langgraph, run_body};
use run::WireRun;
use serde_json::{Value, json};
use tokio::time::{Instant, sleep};

use crate::{
    transport::{Request, Transport},
    wire,
};

/// The routes and shapes in which the dialects differ.
#[async_trait]
pub trait Dialect: Send + Sync + 'static {
    /// The request that creates a run.
    async fn create(
        &self,
        http: &Transport,
        thread: &ThreadId,
        run: &Creation<'_>,
    ) -> Result<Request, ClientError>;
    fn get(&self, http: &Transport, task: &TaskRef) -> Result<Request, ClientError>;
    fn list(&self, http: &Transport, thread: &ThreadId) -> Result<Request, ClientError>;
    fn cancel(&self, http: &Transport, task: &TaskRef) -> Result<Request, ClientError>;
    /// The thread's present values, under `values`, with whatever else the server tells.
    async fn state(&self, http: &Transport, thread: &ThreadId) -> Result<Value, ClientError>;
    /// Fills in the outcome of a run that has ended, and gives the values that it left.
    async fn outcome(
        &self,
        http: &Transport,
        task: &TaskRef,
        run: &WireRun,
        earlier: &[WireRun],
        seen: &mut Observation,
    ) -> Result<Value, ClientError>;
    /// Fills in what a live run is doing.
    async fn progress(&self, _http: &Transport, _task: &TaskRef, _seen: &mut Observation) {}
    /// The value that answers the thread's open question.
    async fn resume(
        &self,
        http: &Transport,
        thread: &ThreadId,
        answer: Value,
    ) -> Result<Value, ClientError>;
    /// Results for the calls that wait on the thread's open question, which new input drops.
    async fn dropped_calls(
        &self,
        _http: &Transport,
        _thread: &ThreadId,
    ) -> Result<Vec<Message>, ClientError> {
        Ok(Vec::new())
    }
    /// Additions to a thread search that some servers ignore or refuse.
    fn narrowing(&self, _ids: &[&ThreadId]) -> JsonMap {
        JsonMap::new()
    }
    /// Its status for a run that is at work, where that isn't `running`.
    fn working(&self) -> Status {
        Status::Running
    }
}

pub struct Threaded<D> {
    http: Arc<Transport>,
    dialect: D,
    no_search: AtomicBool,
    no_narrowing: AtomicBool,
}

impl<D: Dialect> Threaded<D> {
    pub fn new(http: Arc<Transport>, dialect: D) -> Self {
        Self { http, dialect, no_search: false.into(), no_narrowing: false.into() }
    }

    async fn create_thread(
        &self,
        id: &ThreadId,
        metadata: &JsonMap,
    ) -> Result<ThreadId, ClientError> {
        let body = json!({"thread_id": id, "metadata": metadata, "if_exists": "do_nothing"});
        // A repeat can at worst leave an empty thread on a server that chooses its own ids.
        let reply = self.http.repeatable(self.http.post(&["threads"])?.json(&body)).await?;
        Ok(wire::id(&reply, &["thread_id", "id"]).ok_or_else(|| wire::missing("thread_id"))?.into())
    }

    async fn run(&self, task: &TaskRef) -> Result<WireRun, ClientError> {
        let reply = self.http.optional(self.dialect.get(&self.http, task)?).await?;
        WireRun::read(
            reply.ok_or_else(|| ClientError::NotFound(format!("run {}", task.run_id)))?,
            Some(&task.run_id),
        )
    }

    /// The thread's latest runs, oldest first. `None` if the server doesn't list them.
    async fn runs(&self, thread: &ThreadId) -> Result<Option<Vec<WireRun>>, ClientError> {
        let Some(Value::Array(rows)) =
            self.http.optional(self.dialect.list(&self.http, thread)?).await?
        else {
            return Ok(None);
        };
        let mut runs = rows
            .into_iter()
            .rev()
            .map(|row| WireRun::read(row, None))
            .collect::<Result<Vec<_>, _>>()?;
        runs.sort_by_key(|run| run.created_at);
        Ok(Some(runs))
    }

    async fn stop(&self, task: &TaskRef) -> Result<(), ClientError> {
        match self.http.repeatable(self.dialect.cancel(&self.http, task)?).await {
            Ok(_) => Ok(()),
            // Some servers refuse to cancel a run that has ended.
            Err(fault)
                if !fault.error.is_transient() && !self.run(task).await?.status.is_working() =>
            {
                Ok(())
            }
            Err(fault) => Err(fault.into()),
        }
    }

    /// The task's runs as far as the server lists them, and at least the one that it names.
    async fn known_runs(&self, task: &TaskRef) -> Result<Vec<WireRun>, ClientError> {
        match self.runs(&task.thread_id).await?.filter(|runs| !runs.is_empty()) {
            Some(runs) => Ok(runs),
            None => Ok(vec![self.run(task).await?]),
        }
    }

    /// Cancels the live runs, newest first so that none starts meanwhile.
    async fn stop_all(&self, task: &TaskRef, runs: &[WireRun]) -> Result<(), ClientError> {
        for run in runs.iter().rev().filter(|run| run.status.is_working()) {
            self.stop(&task.with_run(run.id.clone())).await?;
        }
        Ok(())
    }

    /// The input of cancelled runs that never reached the thread.
    async fn lost_input(
        &self,
        thread: &ThreadId,
        runs: &[WireRun],
    ) -> Result<Vec<Message>, ClientError> {
        let last_kept = runs.iter().rposition(|run| run.status != Status::Cancelled);
        let mut input: Vec<_> = runs[last_kept.map_or(0, |place| place + 1)..]
            .iter()
            .flat_map(WireRun::input)
            .collect();
        if !input.is_empty() {
            let stored = wire::messages(
                &self.dialect.state(&self.http, thread).await?["values"]["messages"],
            );
            let same = |a: &Message, b: &Message| match (&a.id, &b.id) {
                (Some(a), Some(b)) => a == b,
                _ => (&a.role, &a.content) == (&b.role, &b.content),
            };
            let mut ids = HashSet::new();
            input.retain(|message| {
                !stored.iter().any(|kept| same(kept, message))
                    && message.id.clone().is_none_or(|id| ids.insert(id))
            });
        }
        Ok(input)
    }
}

/// Gives the instruction an id, by which it is later found in the thread. No such server steers.
fn mark(mut request: RunRequest) -> RunRequest {
    if request.strategy == UpdateStrategy::Steer {
        request.strategy = UpdateStrategy::Enqueue;
    }
    if let Some(message) = request.messages.last_mut() {
        message.id.get_or_insert_with(|| request.key.to_string());
    }
    request
}

#[async_trait]
impl<D: Dialect> Client for Threaded<D> {
    async fn start(&self, launch: Launch) -> Result<TaskRef, ClientError> {
        let thread = self.create_thread(&launch.thread_id, &launch.metadata).await?;
        let run_id = self
            .create_run(
                &thread,
                Creation { request: &mark(launch.run), resume: None, repeatable: true },
            )
            .await?;
        Ok(TaskRef::new(thread, run_id))
    }

    async fn check(&self, task: &TaskRef) -> Result<Observation, ClientError> {
        let mut seen = self.observe(task).await?;
        if seen.status == Status::Running {
            self.dialect.progress(&self.http, task, &mut seen).await;
        }
        Ok(seen)
    }

    async fn update(&self, task: &TaskRef, request: RunRequest) -> Result<RunId, ClientError> {
        let mut runs = self.known_runs(task).await?;
        if let Some(made) = self.with_key(&task.thread_id, &runs, &request.key.to_string()).await? {
            return Ok(made);
        }
        let patience = Instant::now() + self.http.limits.deadline / 4;
        while runs.iter().any(|run| run.status.is_working()) {
            if request.strategy != UpdateStrategy::Interrupt || Instant::now() > patience {
                return Err(ClientError::StillRunning);
            }
            self.stop_all(task, &runs).await?;
            runs = self.known_runs(task).await?;
            if runs.iter().any(|run| run.status.is_working()) {
                sleep(Duration::from_millis(200)).await;
            }
        }
        let mut request = mark(request);
        request.messages.splice(..0, self.lost_input(&task.thread_id, &runs).await?);
        if !request.messages.is_empty() {
            request
                .messages
                .splice(..0, self.dialect.dropped_calls(&self.http, &task.thread_id).await?);
        }
        let repeatable = runs.iter().any(|run| run.key.is_some());
        match self
            .create_run(&task.thread_id, Creation { request: &request, resume: None, repeatable })
            .await
        {
            Err(ClientError::Http { status: 409, .. }) => Err(ClientError::StillRunning),
            made => made,
        }
    }

    async fn retry(&self, task: &TaskRef, request: RunRequest) -> Result<RunId, ClientError> {
        // A minimal server keeps no steps, and would take this for a run with no input.
        let state = self
            .http
            .optional(self.http.get(&["threads", task.thread_id.as_str(), "state"])?)
            .await?;
        state.ok_or(ClientError::Unsupported("run a task again"))?;
        self.update(task, request).await
    }

    async fn read_file(&self, task: &TaskRef, name: &str) -> Result<Arc<[u8]>, ClientError> {
        self.file(task, name).await
    }

    async fn cancel(&self, task: &TaskRef) -> Result<(), ClientError> {
        self.stop_all(task, &self.known_runs(task).await?).await
    }

    async fn answer(
        &self,
        task: &TaskRef,
        answer: Value,
        request: RunRequest,
    ) -> Result<RunId, ClientError> {
        let resume = Some(self.dialect.resume(&self.http, &task.thread_id, answer).await?);
        // Last, to leave the least time for another answer to come between.
        let runs = self.known_runs(task).await?;
        if let Some(made) = self.with_key(&task.thread_id, &runs, &request.key.to_string()).await? {
            return Ok(made);
        }
        let mut later = runs.iter().skip_while(|run| run.id != task.run_id);
        if later
            .next()
            .is_none_or(|asker| later.any(|run| run.key.is_none() || run.key != asker.key))
        {
            return Err(ClientError::Refused(
                "the question has had another answer, or was dropped".into(),
            ));
        }
        self.create_run(&task.thread_id, Creation { request: &request, resume, repeatable: true })
            .await
    }

    async fn find(&self, thread_id: &ThreadId, key: Uuid) -> Result<Option<RunId>, ClientError> {
        match self.look_up(thread_id, key).await {
            // "Not found" can mean no such thread, or no such route. A thread that is sure to
            // exist tells them apart, and shows whether the server would have used our id.
            Err(ClientError::Unsupported(_)) if self.keeps_ids_and_lists_runs().await? => {
                let exists = self
                    .http
                    .optional(self.http.get(&["threads", thread_id.as_str()])?)
                    .await?
                    .is_some();
                if exists { self.look_up(thread_id, key).await } else { Ok(None) }
            }
            other => other,
        }
    }

    async fn search(&self, metadata: &JsonMap) -> Result<Vec<ThreadId>, ClientError> {
        self.search_narrowly(
            JsonMap::from_iter([("metadata".into(), json!(metadata))]),
            &[],
            usize::MAX,
        )
        .await
    }

    async fn entry(&self, thread_id: &ThreadId) -> Result<Entry, ClientError> {
        let missing = || ClientError::NotFound(format!("task {thread_id}"));
        let thread = self
            .http
            .optional(self.http.get(&["threads", thread_id.as_str()])?)
            .await?
            .ok_or_else(missing)?;
        let runs =
            self.runs(thread_id).await?.ok_or(ClientError::Unsupported("list a thread's runs"))?;
        runs.last().and_then(|run| wire::entry(&thread, &run.body)).ok_or_else(missing)
    }

    fn check_batch<'a>(
        &'a self,
        tasks: &'a [TaskRef],
    ) -> BoxStream<'a, (usize, Result<Observation, ClientError>)> {
        let answer = move |busy: Result<HashSet<ThreadId>, ClientError>| {
            // A thread that is asked about twice has a follow-up, and is busy with only one of them.
            let mut once = HashSet::new();
            let twice: HashSet<_> =
                tasks.iter().map(|task| &task.thread_id).filter(|id| !once.insert(*id)).collect();
            let checks = tasks.iter().map(|task| match &busy {
                Ok(busy) if !busy.contains(&task.thread_id) || twice.contains(&task.thread_id) => {
                    self.observe(task).boxed()
                }
                Ok(_) => ready(Ok(Observation::new(Status::Running))).boxed(),
                Err(error) => ready(Err(error.clone())).boxed(),
            });
            check_each(checks.collect())
        };
        self.busy(tasks).map(answer).flatten_stream().boxed()
    }
}
