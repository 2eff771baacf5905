//! What a host does to tasks for a person, outside the model's turn.

use std::slice;

use asyncagent_core::{ClientError, Command, Observation, Status, TaskRecord, Uuid};
use futures::future::join_all;
use serde_json::Value;

use crate::{
    Conversation, Middleware,
    tracking::{LOOK_LIMIT, Snapshot, Tracked, Waiter, refresh},
    turn::Turn,
};

/// Something that a host asked of a task couldn't be done.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[non_exhaustive]
pub enum TaskError {
    /// The conversation has no such task.
    #[error("this conversation has no task `{0}`")]
    Unknown(String),
    /// The task has no open question.
    #[error("the task isn't waiting for an answer: it is {0}")]
    NotWaiting(Status),
    /// The task may still be running. It stays tracked, and the cancel is sent again.
    #[error("the stop is unconfirmed: {0}")]
    Unconfirmed(ClientError),
    /// Its server failed or refused.
    #[error(transparent)]
    Client(#[from] ClientError),
}

/// A task as a person is shown it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct TaskView {
    /// Its record, brought up to date.
    pub record: TaskRecord,
    /// What its server says of its latest run. `None` if the model has been told of its end.
    pub seen: Option<Observation>,
    /// Why its server can't be reached, if it can't.
    pub stale: Option<String>,
}

impl Middleware {
    /// The conversation's tasks, oldest first, with the open ones refreshed. It uses up no outcome.
    pub async fn tasks(&self, conversation: &Conversation) -> Vec<TaskView> {
        let tasks: Vec<_> =
            conversation.tasks.iter().map(|record| self.0.subagents.track(record)).collect();
        refresh(&tasks, None, LOOK_LIMIT).await;
        let view = |task: &Tracked| {
            let snapshot = task.snapshot();
            let seen =
                snapshot.seen(snapshot.record.latest().key).map(|seen| seen.observation.clone());
            TaskView {
                seen,
                stale: snapshot.stale.map(|(_, why)| why.to_string()),
                record: snapshot.record,
            }
        };
        let mut views: Vec<_> = tasks.iter().map(view).collect();
        views.sort_by_key(|view| view.record.created_at);
        views
    }

    fn task(&self, conversation: &Conversation, task_id: &str) -> Result<Tracked, TaskError> {
        let record = conversation
            .tasks
            .get(task_id.trim())
            .ok_or_else(|| TaskError::Unknown(task_id.into()))?;
        Ok(self.0.subagents.track(record))
    }

    /// Gives a waiting task a person's answer. No tool does this, so a model can't approve.
    ///
    /// The command has no messages. If it isn't applied, the task's new run is found anyway.
    pub async fn answer(
        &self,
        conversation: &Conversation,
        task_id: &str,
        answer: impl Into<Value>,
    ) -> Result<Command, TaskError> {
        let task = self.task(conversation, task_id)?;
        refresh(slice::from_ref(&task), None, LOOK_LIMIT).await;
        let snapshot = task.snapshot();
        match (snapshot.record.status(), snapshot.stale) {
            (Status::Waiting, _) => {}
            (_, Some((_, why))) => return Err(ClientError::Unreachable(why.to_string()).into()),
            (status, None) => return Err(TaskError::NotWaiting(status.clone())),
        }
        let request = task.request(Uuid::now_v7(), Vec::new());
        task.answer(
            answer.into(),
            Turn::new(self, conversation).with_context(request, &snapshot.record.location),
        )
        .await?;
        Ok(record_of(&task))
    }

    /// Resolves once a task no longer asks this question, whoever answered or dropped it.
    pub async fn question_closed(
        &self,
        conversation: &Conversation,
        task_id: &str,
        question_id: &str,
    ) {
        let Ok(task) = self.task(conversation, task_id) else { return };
        let waiter = Waiter::on(slice::from_ref(&task));
        let is_open = |now: &Snapshot| {
            let seen = now.seen(now.record.latest().key);
            let is_it = |seen: &Observation| {
                seen.question.as_ref().is_some_and(|open| open.id == question_id)
            };
            *now.record.status() == Status::Waiting && seen.is_none_or(|seen| is_it(seen))
        };
        refresh(slice::from_ref(&task), None, LOOK_LIMIT).await;
        while task.read(is_open) {
            waiter.changed().await;
        }
    }

    /// Stops a task for a person. The model hears of it in a notice.
    pub async fn cancel(
        &self,
        conversation: &Conversation,
        task_id: &str,
    ) -> Result<Command, TaskError> {
        let task = self.task(conversation, task_id)?;
        task.cancel().await.map_err(TaskError::Unconfirmed)?;
        Ok(record_of(&task))
    }

    /// Stops every live task, including one whose launch was cut off. Call it when a supervisor
    /// that is itself a task is cancelled or fails. Tasks that are live afterwards didn't confirm.
    pub async fn cancel_all(&self, conversation: &Conversation) -> Command {
        let turn = Turn::new(self, conversation);
        turn.settle().await.tasks.iter().for_each(|record| turn.note(record));
        let live =
            turn.with_changes(conversation.tasks.open()).into_iter().filter(TaskRecord::is_live);
        let stops = live.map(|record| async move {
            let task = self.0.subagents.track(&record);
            let _ = task.cancel().await;
            task.snapshot().record
        });
        Command { messages: Vec::new(), tasks: join_all(stops).await }
    }
}

fn record_of(task: &Tracked) -> Command {
    Command { messages: Vec::new(), tasks: vec![task.snapshot().record] }
}
