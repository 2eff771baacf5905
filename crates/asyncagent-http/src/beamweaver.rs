//! BeamWeaver's dialect. A task is one run that takes further input, and nothing can be looked up.

use std::sync::Arc;

use asyncagent_core::{
    AsyncSubAgent, Client, ClientError, Content, Features, Launch, Observation, RunId, RunRequest,
    SpecError, Status, TaskRef, Usage, async_trait,
};
use serde_json::{Value, json};

use crate::{transport::Transport, wire};

pub struct Beamweaver(pub Arc<Transport>);

#[async_trait]
impl Client for Beamweaver {
    async fn start(&self, Launch { run, .. }: Launch) -> Result<TaskRef, ClientError> {
        let body = json!({"assistant_id": run.graph_id, "input": wire::input(&run.messages)});
        let reply = self
            .0
            .at_most_once(self.0.post(&["runs"])?.json(&body))
            .await
            .map_err(|fault| fault.of_creation(None))?;
        let task_id = wire::id(&reply, &["thread_id", "task_id", "id", "run_id"])
            .unwrap_or_else(|| format!("async-{}", run.key));
        let run_id = wire::id(&reply, &["run_id", "id"]).unwrap_or_else(|| task_id.clone());
        Ok(TaskRef::new(task_id, run_id))
    }

    async fn check(&self, task: &TaskRef) -> Result<Observation, ClientError> {
        let reply = self.0.optional(self.0.get(&["runs", task.thread_id.as_str()])?).await?;
        let reply =
            reply.ok_or_else(|| ClientError::NotFound(format!("task {}", task.thread_id)))?;
        let messages = wire::messages(&reply["values"]["messages"]);
        let mut seen = Observation::new(wire::status(&reply)?);
        seen.result = match &reply["result"] {
            Value::Null => messages
                .iter()
                .map(|message| &message.content)
                .rfind(|content| !content.is_empty())
                .cloned(),
            Value::String(text) => Some(text.as_str().into()),
            Value::Array(blocks)
                if !blocks.is_empty() && blocks.iter().all(|block| block["type"].is_string()) =>
            {
                Some(Content::from(blocks.clone()))
            }
            other => Some(other.to_string().into()),
        };
        seen.error = wire::error_text(&reply["error"]).filter(|_| seen.status != Status::Success);
        seen.usage = Usage::of(&messages);
        Ok(seen)
    }

    async fn update(&self, task: &TaskRef, run: RunRequest) -> Result<RunId, ClientError> {
        let request = self
            .0
            .post(&["runs", task.thread_id.as_str(), "input"])?
            .json(&json!({"message": run.text()}));
        let reply = self.0.at_most_once(request).await.map_err(|fault| fault.of_creation(None))?;
        Ok(wire::id(&reply, &["run_id"]).map_or_else(|| task.run_id.clone(), RunId::from))
    }

    async fn cancel(&self, task: &TaskRef) -> Result<(), ClientError> {
        let request = self.0.post(&["runs", task.thread_id.as_str(), "cancel"])?.json(&json!({}));
        match self.0.repeatable(request).await {
            Ok(_) => Ok(()),
            Err(_) if self.check(task).await.is_ok_and(|seen| seen.status.is_terminal()) => Ok(()),
            Err(fault) => Err(fault.into()),
        }
    }

    async fn features(&self) -> Result<Features, ClientError> {
        let mut features = Features::default();
        features.reuses_runs = true;
        Ok(features)
    }

    fn accepts(&self, subagent: &AsyncSubAgent) -> Result<(), SpecError> {
        match subagent.webhook {
            Some(_) => {
                Err(subagent
                    .invalid("webhook", "the `beamweaver` protocol has no webhooks: remove it"))
            }
            None => Ok(()),
        }
    }
}
