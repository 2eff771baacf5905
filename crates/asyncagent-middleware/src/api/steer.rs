//! Follow-ups, answers and cancels.

use std::{sync::Arc, time::Duration};

use asyncagent_core::{ClientError, Status, TaskRecord, UpdateStrategy, Uuid, new_id, one_line};
use futures::future::join_all;
use serde_json::Value;
use tokio::time::timeout;

use super::{TaskError, TaskManager};
use crate::{
    driver::{Task, TaskView},
    machine::{Event, Machine, Order, STOP_LIMIT, follow_up},
};

/// New instructions for a task. Any string converts into one.
#[derive(Clone, Debug)]
#[must_use]
pub struct Instruction {
    /// Empty for a retry.
    pub(crate) text: String,
    key: Option<String>,
    pub(crate) strategy: Option<UpdateStrategy>,
    pub(crate) failures_before: usize,
    /// Whether a later call of its turn cancels the task.
    pub(crate) is_doomed: bool,
}

/// What became of an instruction.
pub enum Sent {
    /// Its server has it, or it waits for its turn.
    Taken,
    /// It was the answer to the task's question.
    Answered,
    /// It is kept until this error has passed.
    HeldUp(ClientError),
}

impl Instruction {
    /// What to tell the task.
    pub fn new(text: impl Into<String>) -> Self {
        Self { text: text.into(), key: None, strategy: None, failures_before: 0, is_doomed: false }
    }

    /// Makes a repeat harmless: a task takes one instruction for each key.
    pub fn with_key(self, key: impl Into<String>) -> Self {
        Self { key: Some(key.into()), ..self }
    }

    /// What to do about a run that is still going, in place of the subagent's `update_strategy`.
    pub fn with_strategy(self, strategy: UpdateStrategy) -> Self {
        Self { strategy: Some(strategy), ..self }
    }

    pub(crate) fn strategy_for(&self, task: &Task) -> UpdateStrategy {
        let usual = || task.read(|machine| Some(machine.spec()?.update_strategy));
        self.strategy.or_else(usual).unwrap_or_default()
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
    /// If the task has asked its supervisor a question that the model has heard, they answer that.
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
            Ok(true) => key.into_iter().for_each(|key| self.keep(&record, key, &instruction)),
            Ok(false) | Err(ClientError::Unsupported(_)) => {
                drop(self.instruct(&record, key.unwrap_or_else(new_id), &instruction, false).await?)
            }
            Err(error) => return Err(error.into()),
        }
        Ok(self.view_of(&record))
    }

    /// Stops a task and waits up to five seconds to see that. Follow-ups that it hasn't begun never
    /// run. If the stop is unconfirmed, the record keeps the request, and it is sent again.
    pub async fn cancel(&self, task_id: &str) -> Result<TaskView, TaskError> {
        let (view, stopped) = self.stop(&self.known(task_id)?).await;
        stopped.map(|()| view).map_err(TaskError::Unconfirmed)
    }

    /// Gives a person's answer to the question with this id, which [`TaskView::question`] shows.
    /// It never reaches another question, so a repeat is refused.
    ///
    /// An approval takes words, a [`Decision`](asyncagent_core::Decision) or a list with one for
    /// each call. Any other question takes any JSON.
    pub async fn answer(
        &self,
        task_id: &str,
        question_id: &str,
        answer: impl Into<Value>,
    ) -> Result<TaskView, TaskError> {
        let (record, answer) = (self.known(task_id)?, answer.into());
        let (task, view) = self.inspect(&record, None).await;
        let answer = match (view.question(), &view.stale) {
            (Some(open), _) if open.id == question_id => {
                open.accept(answer).map_err(TaskError::BadAnswer)?
            }
            (_, Some(why)) => return Err(ClientError::Unreachable(why.clone()).into()),
            (Some(open), None) => return Err(TaskError::OtherQuestion(open.clone().into())),
            (None, None) => return Err(TaskError::NotWaiting(view.status().clone())),
        };
        self.send_answer(&task, &view.record, new_id(), answer).await?;
        Ok(self.view_of(&record))
    }

    /// To the question of the record's latest run.
    async fn send_answer(
        &self,
        task: &Arc<Task>,
        record: &TaskRecord,
        key: Uuid,
        answer: Value,
    ) -> Result<(), ClientError> {
        let request = self
            .with_context(task.read(|machine| machine.request(key, Vec::new())), &record.location);
        let order = Order::Answer(request.into(), answer, record.latest().key);
        task.handle(Event::Order { key, order, in_doubt: false });
        task.until(|machine| machine.first_try(key)).await.map(drop)
    }

    /// A task with all that has been noted of it.
    pub(crate) fn view_of(&self, record: &TaskRecord) -> TaskView {
        let noted = self.record(record.task_id.as_str());
        self.noted(self.task(record).view(Some(noted.as_ref().unwrap_or(record))))
    }

    /// Notes what the record keeps of the instruction that made the run with this key.
    pub(crate) fn keep(&self, record: &TaskRecord, key: Uuid, instruction: &Instruction) {
        let mut record = self.view_of(record).record;
        record.remember(key, &instruction.text);
        record.edit(key, |run| run.failures_before = instruction.failures_before);
        self.note(&record);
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

    /// Orders a follow-up, or answers the question that the task has put to the model.
    pub(crate) async fn instruct(
        &self,
        record: &TaskRecord,
        key: Uuid,
        instruction: &Instruction,
        in_doubt: bool,
    ) -> Result<Sent, TaskError> {
        let task = self.task(record);
        let asker = record.latest();
        if asker.status == Status::Waiting
            && asker.asks_supervisor
            && !asker.reported_questions.is_empty()
        {
            // Kept for later, an answer would drop its question and pass for a new task.
            if in_doubt {
                let cause =
                    "the call was cut off, and may have answered the task's question".into();
                return Err(ClientError::OutcomeUnknown { thread_id: None, cause }.into());
            }
            let (_, view) = self.inspect(record, None).await;
            if let Some(asked) = view.question_put_to_the_model() {
                let (asked, answer) = (one_line(&asked.text(), 500), instruction.text.as_str());
                self.send_answer(&task, &view.record, key, answer.into()).await?;
                let text = format!("To the question \"{asked}\", the answer is: {answer}");
                self.keep(record, key, &Instruction { text, ..instruction.clone() });
                return Ok(Sent::Answered);
            }
            if let Some(why) = view.stale.filter(|_| *view.record.status() == Status::Waiting) {
                return Err(ClientError::Unreachable(why).into());
            }
        }
        let spec =
            task.read(|machine| machine.spec().cloned()).filter(|_| !record.is_live() && !in_doubt);
        let _admitted = match &spec {
            Some(spec) => Some(self.admit(spec).await?),
            None => None,
        };
        let mut request = task.read(|machine| machine.request(key, follow_up(&instruction.text)));
        request.strategy = instruction.strategy_for(&task);
        let order = Order::FollowUp(self.with_context(request, &record.location).into());
        task.handle(match in_doubt && instruction.is_doomed {
            true => Event::DoomedOrder { key, order },
            false => Event::Order { key, order, in_doubt },
        });
        let outcome = task.until(|machine| machine.first_try(key)).await;
        self.keep(record, key, instruction);
        Ok(outcome?.map_or(Sent::Taken, Sent::HeldUp))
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
