//! Waiting for tasks, and for news of any.

use std::{slice, sync::Arc, time::Duration};

use asyncagent_core::{ClientError, Content, Status, TaskRecord, clock};
use futures::{StreamExt, stream::FuturesUnordered};

use super::{TaskError, TaskManager};
use crate::{
    driver::{LOOK_LIMIT, Task, TaskView, look},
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
    pub async fn result(&self, task_id: &str) -> Result<Content, TaskError> {
        let view = self.wait(task_id).await?;
        if let Some(question) = view.question() {
            return Err(TaskError::Waiting(question.clone().into()));
        }
        let (result, error) = view.seen.map(|seen| (seen.result, seen.error)).unwrap_or_default();
        match (view.record.status(), result, error) {
            (Status::Success, None, Some(lost)) => Err(ClientError::BadReply(lost).into()),
            (Status::Success, result, _) => Ok(result.unwrap_or_default()),
            (status, _, error) => Err(TaskError::Failed { status: status.clone(), error }),
        }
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
