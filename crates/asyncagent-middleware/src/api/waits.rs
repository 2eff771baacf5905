//! Waiting for tasks, and for news of any.

use std::{slice, sync::Arc, time::Duration};

use asyncagent_core::{ClientError, Content, Observation, Status, TaskRecord, clock};
use futures::{StreamExt, stream::FuturesUnordered};
use serde::de::DeserializeOwned;

use super::{TaskError, TaskManager};
use crate::{
    driver::{LOOK_LIMIT, Task, TaskView, look, notes, within},
    machine::{Event, Machine},
};

/// How long a server may be out of reach before its tasks count as not going to end.
const PATIENCE: Duration = Duration::from_secs(30);

impl TaskManager<'_> {
    /// Waits until a task has ended or asks a person, through any outage of its server. Dropping
    /// the future cancels nothing.
    pub async fn wait(&self, task_id: &str) -> Result<TaskView, TaskError> {
        self.wait_any(&[task_id]).await
    }

    /// Like [`wait`](Self::wait), for the first of several.
    pub async fn wait_any(&self, task_ids: &[&str]) -> Result<TaskView, TaskError> {
        let records = task_ids.iter().map(|id| self.known(id)).collect::<Result<Vec<_>, _>>()?;
        let mut waits: FuturesUnordered<_> =
            records.iter().map(|record| self.outcome(record)).collect();
        waits
            .next()
            .await
            .map(|view| self.noted(view))
            .ok_or_else(|| TaskError::Unknown(String::new()))
    }

    /// Waits for a task's whole result. It can be read again for as long as its server keeps it.
    /// One that is only data is that data's JSON.
    pub async fn result(&self, task_id: &str) -> Result<Content, TaskError> {
        Ok(self.success(task_id).await?.result_or_data().unwrap_or_default())
    }

    /// Like [`result`](Self::result), for its data as a `T`.
    pub async fn data<T: DeserializeOwned>(&self, task_id: &str) -> Result<T, TaskError> {
        let data = self.success(task_id).await?.data;
        let data = data.ok_or_else(|| TaskError::BadData("the task gave none".into()))?;
        T::deserialize(&*data).map_err(|error| TaskError::BadData(error.to_string()))
    }

    /// The notes of the runs that a task's record has, whether or not the model has heard them.
    pub async fn notes(&self, task_id: &str) -> Result<Vec<String>, TaskError> {
        let record = self.check(task_id).await?.record;
        let (task, mut all) = (self.task(&record), Vec::new());
        for (run, run_id) in
            record.runs().iter().filter_map(|run| Some((run, run.run_id.as_ref()?)))
        {
            all.extend(
                within(
                    LOOK_LIMIT,
                    notes(&*task.link.client, &record.reference(run_id), 0..run.notes),
                )
                .await?,
            );
        }
        Ok(all)
    }

    async fn success(&self, task_id: &str) -> Result<Observation, TaskError> {
        let view = self.wait(task_id).await?;
        if let Some(question) = view.question() {
            return Err(TaskError::Waiting(question.clone().into()));
        }
        let status = view.record.status().clone();
        match view.seen.unwrap_or_else(|| Observation::new(status.clone())) {
            seen if status != Status::Success => {
                Err(TaskError::Failed { status, error: seen.error })
            }
            Observation { result: None, data: None, error: Some(lost), .. } => {
                Err(ClientError::BadReply(lost).into())
            }
            seen => Ok(seen),
        }
    }

    /// Resolves once the task has a note or a question for the model.
    pub(crate) async fn called_by(&self, record: &TaskRecord) {
        let calls = |machine: &Machine| {
            let may_call =
                machine.notes().next().is_some() || *machine.record().status() == Status::Waiting;
            (may_call && TaskView::new(machine, Some(record)).calls_on_the_model()).then_some(())
        };
        self.task(record).until(calls).await;
    }

    pub(crate) async fn outcome(&self, record: &TaskRecord) -> TaskView {
        let task = self.task(record);
        // No watcher fetches a result that the model has had.
        if !record.latest().is_open() {
            task.handle(Event::Reread(record.latest().key));
            look(slice::from_ref(&task), false, LOOK_LIMIT).await;
        }
        task.until(|machine| {
            Some(TaskView::new(machine, Some(record))).filter(TaskView::has_outcome)
        })
        .await
    }

    /// Takes in whatever has happened in-process by now, which costs no request.
    pub(crate) async fn catch_up(&self) {
        let board = self.board();
        let Some(local) = self.supervisor.subagents.local() else { return };
        local.take_hints();
        let mut behind = board.flagged();
        behind.retain(|task| Arc::ptr_eq(&task.link, local) && task.read(Machine::is_behind));
        if !behind.is_empty() {
            Box::pin(look(&behind, false, LOOK_LIMIT)).await;
        }
    }

    /// Brings every live task's status up to date, asking only where a change may be untold.
    pub(crate) async fn refresh(&self) {
        self.catch_up().await;
        look(&self.board().unsure(), false, LOOK_LIMIT).await;
    }

    /// Looks at these tasks for a second at most.
    pub(crate) async fn glance(&self, tasks: &[Arc<Task>]) {
        look(tasks, tasks.len() == 1, Duration::from_secs(1)).await;
    }

    /// The tasks that differ from their records, or have news for the model.
    pub(crate) fn news(&self) -> Vec<(Arc<Task>, TaskView)> {
        self.board().changes(|id| self.record(id))
    }

    /// Waits for news of a task that `counts`. With `or_done`, returns false once none is at work.
    pub(crate) async fn await_news(&self, counts: fn(&Task) -> bool, or_done: bool) -> bool {
        let is_at_work = |record: &TaskRecord| {
            self.task(record).read(|machine| {
                let is_given_up = machine
                    .stale()
                    .is_some_and(|(since, _)| clock::between(*since, clock::now()) >= PATIENCE);
                !is_given_up && TaskView::new(machine, Some(record)).is_working()
            })
        };
        self.board()
            .until(|| {
                // In this order, so that a task that ends in between counts as news.
                let is_done = or_done && !self.conversation().tasks.open().any(is_at_work);
                let has_news =
                    self.news().iter().any(|(task, view)| view.has_news() && counts(task));
                (has_news || is_done).then_some(has_news)
            })
            .await
    }
}
