//! What an agent does about its own tasks, besides calling the tools.

use std::time::Duration;

use asyncagent_asgi_local::{GraphError, Standby};
use asyncagent_core::{Question, Status, TaskId, TaskRecord};
use asyncagent_middleware::{Middleware, TaskError, is_roster};
use tokio::time::{sleep, timeout};

use crate::session::Session;

/// How long to leave a server that can't be reached.
const PAUSE: Duration = Duration::from_secs(5);

impl Session<'_> {
    pub async fn take_notices(&mut self) -> Result<(), GraphError> {
        let Some(subagents) = &self.agent.subagents else { return Ok(()) };
        let mut command = subagents.notices(&self.conversation).await;
        // A roster alone is no reason to speak again.
        if self.has_the_last_word() && command.messages.iter().all(is_roster) {
            command.messages.clear();
        }
        self.save(command).await
    }

    /// A task isn't finished while tasks of its own are open. A top-level supervisor is woken.
    pub fn must_see_tasks_through(&self) -> bool {
        self.conversation.lineage.is_some() && self.conversation.tasks.open().len() > 0
    }

    /// Waits for something to happen to them. Returns false if the run can end.
    pub async fn await_own_tasks(&mut self) -> Result<bool, GraphError> {
        let Some(subagents) =
            self.agent.subagents.as_ref().filter(|_| self.must_see_tasks_through())
        else {
            return Ok(false);
        };
        if !self.relay_question(subagents).await?
            && !self.run.idle(subagents.outcome_or_done(&self.conversation)).await
        {
            self.run.idle(sleep(PAUSE)).await;
        }
        Ok(true)
    }

    async fn open_questions(&self, subagents: &Middleware) -> Vec<(TaskId, Question)> {
        let is_waiting = |record: &TaskRecord| *record.status() == Status::Waiting;
        let mut waiting = subagents.conversation(self.conversation.id.clone());
        waiting.tasks =
            self.conversation.tasks.open().filter(|record| is_waiting(record)).cloned().collect();
        let tasks = subagents.tasks(&waiting).await;
        tasks
            .iter()
            .filter_map(|task| Some((task.id().clone(), task.question()?.clone())))
            .collect()
    }

    /// Only the top of the tree has a person, so a question travels up, and its answer down.
    async fn relay_question(&mut self, subagents: &Middleware) -> Result<bool, GraphError> {
        let Some((task_id, asked)) = self.open_questions(subagents).await.into_iter().next() else {
            return Ok(false);
        };
        let answer = self.run.ask(asked.relayed_for(task_id.as_str()))?;
        loop {
            match subagents
                .answer(&self.conversation, task_id.as_str(), &asked.id, answer.clone())
                .await
            {
                Ok(command) => return self.save(command).await.map(|()| true),
                Err(TaskError::NotWaiting(_) | TaskError::OtherQuestion(_)) => return Ok(true),
                Err(TaskError::Client(error)) if error.is_transient() => {
                    self.run.idle(sleep(PAUSE)).await
                }
                Err(error) => return Err(error.into()),
            }
        }
    }

    pub async fn stand_by(mut self) -> Result<Standby, GraphError> {
        let Some(subagents) = &self.agent.subagents else { return Ok(Standby::Done) };
        let last = self.run.run().clone();
        if self.conversation.lineage.is_some() && last.status.is_terminal() {
            loop {
                self.save(subagents.cancel_all(&self.conversation).await).await?;
                if self.conversation.tasks.live() == 0 {
                    return Ok(Standby::Done);
                }
                sleep(PAUSE).await;
            }
        }
        self.save(subagents.settle(&self.conversation).await).await?;
        match last.open_question().map(Question::source) {
            None => match self.pause_before_retry().await? {
                Some(pause) => _ = timeout(pause, subagents.wake(&self.conversation)).await,
                None if self.conversation.tasks.open().len() == 0 => return Ok(Standby::Done),
                None => subagents.wake(&self.conversation).await,
            },
            // The person may answer the task that asked, directly.
            Some(Some((task_id, id))) => {
                subagents.question_closed(&self.conversation, task_id, id).await
            }
            // A wake would drop its own question. Outcomes wait for the run that takes the answer.
            Some(None) => {
                subagents.wake(&self.conversation).await;
                std::future::pending().await
            }
        }
        Ok(Standby::Wake)
    }
}
