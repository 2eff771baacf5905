//! Follow-ups, answers and cancels.

use std::{sync::Arc, time::Duration};

use asyncagent_core::{ClientError, Message, Status, TaskRecord, UpdateStrategy, Uuid, new_id};
use futures::future::join_all;
use serde_json::Value;
use tokio::time::timeout;

use super::{TaskError, TaskManager};
use crate::{
    driver::{Task, TaskView},
    machine::{Event, Machine, Order, STOP_LIMIT},
};

/// New instructions for a task. Any string converts into one.
#[derive(Clone, Debug)]
#[must_use]
pub struct Instruction {
    text: String,
    key: Option<String>,
    strategy: Option<UpdateStrategy>,
}

impl Instruction {
    /// What to tell the task.
    pub fn new(text: impl Into<String>) -> Self {
        Self { text: text.into(), key: None, strategy: None }
    }

    /// Makes a repeat harmless: a task takes one instruction for each key.
    pub fn with_key(self, key: impl Into<String>) -> Self {
        Self { key: Some(key.into()), ..self }
    }

    /// What to do about a run that is still going, in place of the subagent's `update_strategy`.
    pub fn with_strategy(self, strategy: UpdateStrategy) -> Self {
        Self { strategy: Some(strategy), ..self }
    }
}

impl<T: Into<String>> From<T> for Instruction {
    fn from(text: T) -> Self {
        Self::new(text)
    }
}

impl TaskManager<'_> {
    /// Gives a task new instructions, whether it is running or finished. If its turn hasn't come,
    /// or a remote server is out of reach, they are kept in its record and sent once.
    pub async fn update(
        &self,
        task_id: &str,
        instruction: impl Into<Instruction>,
    ) -> Result<TaskView, TaskError> {
        let (record, instruction) = (self.known(task_id)?, instruction.into());
        if instruction.text.trim().is_empty() {
            return Err(TaskError::EmptyText);
        }
        let key = instruction
            .key
            .as_ref()
            .map(|key| self.conversation().key_named(&format!("update {} {key}", record.task_id)));
        let task = self.task(&record);
        let has_landed = match key {
            Some(key) => self.landed(&task, &[key]).await,
            None => Ok(false),
        };
        match has_landed {
            Ok(true) => {}
            Ok(false) | Err(ClientError::Unsupported(_)) => {
                drop(self.instruct(&record, key.unwrap_or_else(new_id), &instruction, false).await?)
            }
            Err(error) => return Err(error.into()),
        }
        Ok(self.noted(task.view(Some(&record))))
    }

    /// Stops a task and waits up to five seconds to see that. Follow-ups that it hasn't begun never
    /// run. If the stop is unconfirmed, the record keeps the request, and it is sent again.
    pub async fn cancel(&self, task_id: &str) -> Result<TaskView, TaskError> {
        let (view, stopped) = self.stop(&self.known(task_id)?).await;
        stopped.map(|()| view).map_err(TaskError::Unconfirmed)
    }

    /// Gives a person's answer to the question with this id, which [`TaskView::question`] shows.
    /// It never reaches another question, so a repeat is refused.
    pub async fn answer(
        &self,
        task_id: &str,
        question_id: &str,
        answer: impl Into<Value>,
    ) -> Result<TaskView, TaskError> {
        let (record, answer) = (self.known(task_id)?, answer.into());
        let (task, view) = self.inspect(&record, None).await;
        match (view.question(), &view.stale) {
            (Some(open), _) if open.id == question_id => {}
            (_, Some(why)) => return Err(ClientError::Unreachable(why.clone()).into()),
            (Some(open), None) => return Err(TaskError::OtherQuestion(open.clone().into())),
            (None, None) => return Err(TaskError::NotWaiting(view.status().clone())),
        }
        let key = new_id();
        let request = self
            .with_context(task.read(|machine| machine.request(key, Vec::new())), &record.location);
        let order = Order::Answer(request.into(), answer, view.record.latest().key);
        task.handle(Event::Order { key, order, in_doubt: false });
        task.until(|machine| machine.first_try(key)).await?;
        Ok(self.noted(task.view(Some(&record))))
    }

    /// Whether an earlier try of one of these follow-ups was taken or kept. If so, the first such
    /// is in the record.
    pub(crate) async fn landed(
        &self,
        task: &Arc<Task>,
        keys: &[Uuid],
    ) -> Result<bool, ClientError> {
        let thread_id = task.read(|machine| machine.record().thread_id.clone());
        for &key in keys {
            if task.read(|machine| machine.knows(key))
                && task.until(|machine| machine.first_try(key)).await.is_ok()
            {
                return Ok(true);
            }
            if let Some(run_id) = task.link.find(&thread_id, key).await? {
                match task.read(|machine| machine.record().clone()) {
                    record if record.first_kept() == 0 => task.handle(Event::Found(key, run_id)),
                    // It may be one that is forgotten. If it is new, the run before it says so.
                    record => drop(self.inspect(&record, None).await),
                }
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Orders a follow-up. If it is kept for later, this gives the error that held it up, if any.
    pub(crate) async fn instruct(
        &self,
        record: &TaskRecord,
        key: Uuid,
        instruction: &Instruction,
        in_doubt: bool,
    ) -> Result<Option<ClientError>, TaskError> {
        let task = self.task(record);
        let spec =
            task.read(|machine| machine.spec().cloned()).filter(|_| !record.is_live() && !in_doubt);
        let _admitted = match &spec {
            Some(spec) => Some(self.admit(spec).await?),
            None => None,
        };
        let mut request =
            task.read(|machine| machine.request(key, vec![Message::human(&*instruction.text)]));
        request.strategy = instruction.strategy.unwrap_or(request.strategy);
        let order = Order::FollowUp(self.with_context(request, &record.location).into());
        task.handle(Event::Order { key, order, in_doubt });
        let outcome = task.until(|machine| machine.first_try(key)).await;
        self.noted(task.view(Some(record)));
        Ok(outcome?)
    }

    /// The task after a cancel, and why its stop is unconfirmed, if it is.
    pub(crate) async fn stop(&self, record: &TaskRecord) -> (TaskView, Result<(), ClientError>) {
        let task = self.task(record);
        task.handle(Event::Cancel);
        // Whatever becomes of this future, the request is kept.
        self.noted(task.view(Some(record)));
        let stopped =
            timeout(STOP_LIMIT + Duration::from_secs(1), task.until(Machine::stopped)).await;
        let view = self.noted(task.view(Some(record)));
        let late =
            |_| Err(view.stale.clone().map_or(ClientError::StillRunning, ClientError::Unreachable));
        let stopped = stopped.unwrap_or_else(late);
        (view, stopped)
    }

    /// Has the runs of this record stopped, unless it turns out that a later one has been sent.
    pub(crate) fn stop_later(&self, record: &TaskRecord) -> TaskView {
        let (task, mut doomed) = (self.task(record), record.clone());
        doomed.request_cancel(|_| true);
        task.handle(Event::Saved(&doomed));
        self.noted(task.view(Some(&doomed)))
    }

    pub(crate) async fn stop_all(&self) {
        let records = self.with_changes(self.conversation().tasks.open());
        join_all(records.iter().filter(|record| record.is_live()).map(|record| self.stop(record)))
            .await;
    }

    /// Resolves once a task no longer asks this question, whoever answered or dropped it.
    pub(crate) async fn question_closed(&self, task_id: &str, question_id: &str) {
        let Ok(record) = self.known(task_id) else { return };
        let (task, _) = self.inspect(&record, None).await;
        task.until(|machine| {
            let view = TaskView::new(machine, None);
            let is_open =
                view.seen.is_none() || view.question().is_some_and(|open| open.id == question_id);
            (*view.status() != Status::Waiting || !is_open).then_some(())
        })
        .await;
    }
}
