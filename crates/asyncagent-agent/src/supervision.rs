//! What an agent does about its own tasks, besides calling the tools.

use std::{pin::pin, time::Duration};

use asyncagent_asgi_local::{GraphError, Standby};
use asyncagent_core::{Question, Status, TaskId, TaskRecord};
use asyncagent_middleware::{Middleware, TaskError, is_roster};
use futures::{FutureExt, future::select};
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
        if !self.run.has_steer() && !self.relay_question(subagents).await? {
            let news = async {
                if !subagents.outcome_or_done(&self.conversation).await {
                    sleep(PAUSE).await;
                }
            };
            self.run.idle(select(pin!(news), pin!(self.run.steered()))).await;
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

    pub async fn stand_by(&mut self) -> Result<Standby, GraphError> {
        let Some(subagents) = &self.agent.subagents else { return Ok(Standby::Done) };
        // Boxed, since this future is most of what an idle supervisor keeps in memory.
        let Some(awaited) = Box::pin(self.prepare_to_wait(subagents)).await? else {
            return Ok(Standby::Done);
        };
        self.shrink();
        let conversation = &self.conversation;
        match awaited {
            Awaited::News(None) => subagents.wake(conversation).boxed().await,
            Awaited::News(Some(pause)) => {
                _ = timeout(pause, subagents.wake(conversation)).boxed().await
            }
            Awaited::Answer(Some((task_id, id))) => {
                subagents.question_closed(conversation, &task_id, &id).boxed().await
            }
            Awaited::Answer(None) => {
                subagents.wake(conversation).boxed().await;
                std::future::pending().await
            }
        }
        Ok(Standby::Wake)
    }

    /// `None` if there is nothing to wait for.
    async fn prepare_to_wait(
        &mut self,
        subagents: &Middleware,
    ) -> Result<Option<Awaited>, GraphError> {
        self.recall().await?;
        if self.conversation.lineage.is_some() && self.run.run().status.is_terminal() {
            loop {
                self.save(subagents.cancel_all(&self.conversation).await).await?;
                if self.conversation.tasks.live() == 0 {
                    return Ok(None);
                }
                sleep(PAUSE).await;
            }
        }
        self.save(subagents.settle(&self.conversation).await).await?;
        if let Some(question) = self.run.run().open_question() {
            return Ok(Some(Awaited::Answer(
                question.source().map(|(task, id)| (task.into(), id.into())),
            )));
        }
        let pause = self.pause_before_retry().await?;
        Ok((pause.is_some() || self.conversation.tasks.open().len() > 0)
            .then_some(Awaited::News(pause)))
    }

    /// Lets go of all but the open tasks, and any calls that are still to be made.
    fn shrink(&mut self) {
        (self.run, self.unshelved) = (self.run.unloaded(), Default::default());
        self.conversation.tasks = self.conversation.tasks.open().cloned().collect();
        if self.conversation.pending_calls().is_empty() {
            self.conversation.messages = Vec::new();
        }
    }
}

/// What a standby waits for.
enum Awaited {
    /// An outcome or, after this long, another try at the model.
    News(Option<Duration>),
    /// A person. If the question is a task's, with these ids, they may answer that task directly.
    /// If it is its own, a wake would drop it, so outcomes wait for the run that takes the answer.
    Answer(Option<(String, String)>),
}
