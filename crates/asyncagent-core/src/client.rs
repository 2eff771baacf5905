use std::sync::Arc;

use async_trait::async_trait;
use futures::{FutureExt, StreamExt, stream::BoxStream};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use uuid::Uuid;

use crate::{
    AsyncSubAgent, ClientError, JsonMap, Launch, Observation, RunId, RunRequest, SpecError, TaskId,
    ThreadId,
};

/// One run of one task.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct TaskRef {
    /// The id that the model sees.
    pub task_id: TaskId,
    /// The task's thread.
    pub thread_id: ThreadId,
    /// The run.
    pub run_id: RunId,
}

impl TaskRef {
    /// A run of a task whose id is its thread's.
    pub fn new(thread_id: impl Into<ThreadId>, run_id: impl Into<RunId>) -> Self {
        let thread_id = thread_id.into();
        Self { task_id: thread_id.clone().into(), thread_id, run_id: run_id.into() }
    }

    /// Another run of the same task.
    pub fn with_run(&self, run_id: RunId) -> Self {
        Self { run_id, ..self.clone() }
    }
}

/// A task as its server lists it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Entry {
    /// Its newest run.
    pub task: TaskRef,
    /// Its graph, or the id of that graph's assistant.
    pub graph_id: String,
    /// Its thread's metadata.
    pub metadata: JsonMap,
}

impl Entry {
    /// An entry with these fields.
    pub fn new(task: TaskRef, graph_id: impl Into<String>, metadata: JsonMap) -> Self {
        Self { task, graph_id: graph_id.into(), metadata }
    }

    /// The start of what it was asked to do, if its launch was [described](Launch::described).
    pub fn description(&self) -> &str {
        self.metadata.get(Launch::DESCRIPTION).and_then(Value::as_str).unwrap_or_default()
    }
}

/// What a server does by itself. The supervisor stands in for the rest, while it runs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Features {
    /// It queues a follow-up behind a live run, and keeps each run's outcome.
    pub queue: bool,
    /// It stops a run at its timeout.
    pub deadlines: bool,
    /// A follow-up goes on under the same run id, so `check` can't tell it from the run before.
    pub reuses_runs: bool,
    /// It takes [`UpdateStrategy::Steer`](crate::UpdateStrategy::Steer). Otherwise a steer is queued.
    pub steers: bool,
}

impl Features {
    /// What our own engine does.
    pub const NATIVE: Self =
        Self { queue: true, deadlines: true, reuses_runs: false, steers: true };
}

/// A reason to look again. Hints carry no status, so a late or repeated one does no harm.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Hint {
    /// This task changed.
    Task(TaskId),
    /// Changes may have been missed.
    All,
}

/// The way to one server. `start`, `check`, `update` and `cancel` are enough.
///
/// A call that may have reached the server and got no reply must fail with
/// [`ClientError::OutcomeUnknown`]. Any other error means that no run was made.
#[async_trait]
pub trait Client: Send + Sync + 'static {
    /// Creates a task with its first run, and returns without waiting for it.
    async fn start(&self, launch: Launch) -> Result<TaskRef, ClientError>;

    /// Looks at a run, without disturbing it.
    async fn check(&self, task: &TaskRef) -> Result<Observation, ClientError>;

    /// Gives a task a follow-up run, after `task.run_id`. No earlier input may be lost.
    async fn update(&self, task: &TaskRef, run: RunRequest) -> Result<RunId, ClientError>;

    /// Stops every run of a task. For a task that is over it does nothing.
    async fn cancel(&self, task: &TaskRef) -> Result<(), ClientError>;

    /// Answers the question of a waiting run. `run` has no messages.
    async fn answer(
        &self,
        _task: &TaskRef,
        _answer: Value,
        _run: RunRequest,
    ) -> Result<RunId, ClientError> {
        Err(ClientError::Unsupported("pass on a person's answer"))
    }

    /// Runs a task that failed or was stopped again, from its last saved step. `run` has no messages.
    async fn retry(&self, _task: &TaskRef, _run: RunRequest) -> Result<RunId, ClientError> {
        Err(ClientError::Unsupported("run a task again"))
    }

    /// The bytes of one of a run's [`files`](Observation::files).
    async fn read_file(&self, _task: &TaskRef, _name: &str) -> Result<Arc<[u8]>, ClientError> {
        Err(ClientError::Unsupported("give a result's files"))
    }

    /// Shows, applies or discards what a task has changed in its workspace. It gives the diff, or
    /// words for a person.
    async fn review(&self, _task: &TaskRef, _review: Review) -> Result<Vec<u8>, ClientError> {
        Err(ClientError::Unsupported("reach a task's workspace"))
    }

    /// A run's [`notes`](Observation::notes) in order, after the first `skip`. Of many, it may give
    /// only the first few.
    async fn notes(&self, _task: &TaskRef, _skip: usize) -> Result<Vec<String>, ClientError> {
        Err(ClientError::Unsupported("give a task's notes"))
    }

    /// The run that was made for this [`RunRequest::key`], or `None` if it is certain that none was.
    async fn find(&self, _thread_id: &ThreadId, _key: Uuid) -> Result<Option<RunId>, ClientError> {
        Err(ClientError::Unsupported("look a run up"))
    }

    /// The threads whose metadata contains `metadata`.
    async fn search(&self, _metadata: &JsonMap) -> Result<Vec<ThreadId>, ClientError> {
        Err(ClientError::Unsupported("search for threads"))
    }

    /// The task on this thread, for a caller that has no record of it.
    async fn entry(&self, _thread_id: &ThreadId) -> Result<Entry, ClientError> {
        Err(ClientError::Unsupported("find a task by its id"))
    }

    /// Looks at many runs, and gives each answer as it comes, with its run's place in the list. It
    /// may leave out a live run's progress, and take a run for live while its thread is busy.
    fn check_batch<'a>(
        &'a self,
        tasks: &'a [TaskRef],
    ) -> BoxStream<'a, (usize, Result<Observation, ClientError>)> {
        check_each(tasks.iter().map(|task| self.check(task)).collect())
    }

    /// All the answers of [`check_batch`](Self::check_batch), in order.
    async fn check_many(&self, tasks: &[TaskRef]) -> Vec<Result<Observation, ClientError>> {
        in_order(self.check_batch(tasks)).await
    }

    /// Every change from now until the stream ends, or `None` if the server has to be polled.
    async fn watch(&self) -> Result<Option<BoxStream<'static, Hint>>, ClientError> {
        Ok(None)
    }

    /// What the server does by itself.
    async fn features(&self) -> Result<Features, ClientError> {
        Ok(Features::default())
    }

    /// Refuses a subagent that asks for something this client can't do.
    fn accepts(&self, _subagent: &AsyncSubAgent) -> Result<(), SpecError> {
        Ok(())
    }
}

/// Runs checks 16 at a time, and gives each answer as it comes, with its place.
pub fn check_each<'a, F: Future<Output: Send> + Send + 'a>(
    checks: Vec<F>,
) -> BoxStream<'a, (usize, F::Output)> {
    let numbered = futures::stream::iter(checks).enumerate();
    numbered
        .map(|(place, check)| check.map(move |answer| (place, answer)))
        .buffer_unordered(16)
        .boxed()
}

/// Collects answers in the order of their places.
pub async fn in_order<T>(answers: BoxStream<'_, (usize, T)>) -> Vec<T> {
    let mut answers: Vec<_> = answers.collect().await;
    answers.sort_by_key(|(place, _)| *place);
    answers.into_iter().map(|(_, answer)| answer).collect()
}

/// What a person does with the work in a task's workspace.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Review {
    /// Reads what hasn't been applied.
    Diff,
    /// Brings that into the checkout, all or nothing.
    Apply,
    /// Deletes the workspace, with whatever is in it.
    Discard,
}

impl Review {
    /// Its name on the wire.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Diff => "diff",
            Self::Apply => "apply",
            Self::Discard => "discard",
        }
    }
}
