//! Running a task again after it has failed.

use asyncagent_core::{ClientError, Status, TaskRecord, UpdateStrategy, Uuid, new_id};

use super::{Instruction, Plan, Sent, TaskError, TaskManager};
use crate::driver::{LOOK_LIMIT, TaskView, within};

impl TaskManager<'_> {
    /// Runs a task that failed, timed out or was cancelled again, from its last saved step.
    ///
    /// If its server has forgotten it, or keeps no steps, it starts over from all its instructions
    /// in order. That is a new task, so go by the id of the view that this gives.
    pub async fn retry(&self, task_id: &str) -> Result<TaskView, TaskError> {
        Ok(self.run_again(&self.known(task_id)?, new_id(), &Instruction::new(""), false).await?.0)
    }

    /// With text in the instruction, this is a follow-up, unless the task has to start over.
    pub(crate) async fn run_again(
        &self,
        record: &TaskRecord,
        key: Uuid,
        instruction: &Instruction,
        may_have_run: bool,
    ) -> Result<(TaskView, Sent), TaskError> {
        let record = &self.noted(self.inspect(record, None).await.1).record;
        if record.is_live() || *record.status() == Status::Success {
            return Err(TaskError::NotFailed(record.status().clone()));
        }
        if !self.is_forgotten(record).await? {
            // Should anyone have revived it since, this mustn't stop their run.
            let instruction = instruction.clone().with_strategy(UpdateStrategy::Enqueue);
            match self.instruct(record, key, &instruction, false).await {
                Err(TaskError::Client(ClientError::Unsupported(_)))
                    if record.follow_ups().is_some() => {}
                sent => return sent.map(|sent| (self.view_of(record), sent)),
            }
        }
        let plan = self.plan_to_start_over(record, key, instruction)?;
        Ok((self.launch_once(&plan, may_have_run).await?, Sent::Taken))
    }

    async fn is_forgotten(&self, record: &TaskRecord) -> Result<bool, ClientError> {
        let Some(run_id) = record.run_id() else { return Ok(true) };
        match within(LOOK_LIMIT, self.task(record).link.client.check(&record.reference(run_id)))
            .await
        {
            Err(ClientError::NotFound(_)) => Ok(true),
            seen => seen.map(|_| false),
        }
    }

    pub(crate) fn plan_to_start_over<'a>(
        &'a self,
        record: &'a TaskRecord,
        key: Uuid,
        instruction: &Instruction,
    ) -> Result<Plan<'a>, TaskError> {
        let mut plan = Plan::new(self.subagent(&record.agent_name)?, &record.description, key);
        let input = record.input.as_deref().map(serde_json::from_str).transpose();
        plan.input =
            plan.subagent.accept(input.map_err(|error| TaskError::BadInput(error.to_string()))?)?;
        plan.follow_ups = record.follow_ups().ok_or(TaskError::InstructionsLost)?;
        plan.follow_ups
            .extend((!instruction.text.is_empty()).then(|| instruction.text.as_str().into()));
        plan.failures_before = instruction.failures_before;
        Ok(plan)
    }
}
