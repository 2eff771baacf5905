//! The open Agent Protocol specification, version 0.1.6.

use std::{collections::HashMap, sync::Arc};

use asyncagent_core::{ClientError, Observation, Status, TaskRef, ThreadId, async_trait};
use parking_lot::Mutex;
use serde_json::{Value, json};

use super::{
    Creation, Dialect,
    run::{KEY, WireRun},
};
use crate::{
    transport::{Request, Transport},
    wire,
};

#[derive(Default)]
pub struct AgentProtocol {
    takes_messages: Mutex<HashMap<Arc<str>, bool>>,
}

impl AgentProtocol {
    /// Whether the agent has the capability for a run's `messages`. Otherwise they go in `input`.
    async fn takes_messages(
        &self,
        http: &Transport,
        agent_id: &Arc<str>,
    ) -> Result<bool, ClientError> {
        if let Some(known) = self.takes_messages.lock().get(agent_id) {
            return Ok(*known);
        }
        let agent = http.optional(http.get(&["agents", agent_id])?).await?;
        let takes = agent.is_none_or(|agent| agent["capabilities"]["ap.io.messages"] == true);
        self.takes_messages.lock().insert(agent_id.clone(), takes);
        Ok(takes)
    }
}

/// The specification keeps messages beside the values, and lets servers keep them inside.
fn values_with_messages(mut body: Value) -> Value {
    let mut take = |field| body.get_mut(field).map(Value::take);
    let mut values = take("values").filter(Value::is_object).unwrap_or_else(|| json!({}));
    if let Some(messages) = take("messages").filter(Value::is_array) {
        values["messages"] = messages;
    }
    values
}

#[async_trait]
impl Dialect for AgentProtocol {
    async fn create(
        &self,
        http: &Transport,
        thread: &ThreadId,
        run: &Creation<'_>,
    ) -> Result<Request, ClientError> {
        let request = run.request;
        if request.messages.is_empty() {
            return Err(ClientError::Unsupported("run a task again"));
        }
        let mut body = json!({"thread_id": thread, "agent_id": request.graph_id, "metadata": {KEY: request.key}});
        let mut input = wire::input(&request.messages);
        if self.takes_messages(http, &request.graph_id).await? {
            body["messages"] =
                input.as_object_mut().and_then(|keys| keys.remove("messages")).into();
        }
        if input != json!({}) {
            body["input"] = input;
        }
        if let Some(webhook) = &request.webhook {
            body["webhook"] = json!(webhook);
        }
        Ok(http.post(&["runs"])?.json(&body))
    }

    fn get(&self, http: &Transport, task: &TaskRef) -> Result<Request, ClientError> {
        http.get(&["runs", task.run_id.as_str()])
    }

    fn list(&self, http: &Transport, thread: &ThreadId) -> Result<Request, ClientError> {
        Ok(http.post(&["runs", "search"])?.json(&json!({"thread_id": thread, "limit": 1000})))
    }

    fn cancel(&self, http: &Transport, task: &TaskRef) -> Result<Request, ClientError> {
        Ok(http
            .post(&["runs", task.run_id.as_str(), "cancel"])?
            .query("wait=true&action=interrupt"))
    }

    async fn state(&self, http: &Transport, thread: &ThreadId) -> Result<Value, ClientError> {
        let thread = http.repeatable(http.get(&["threads", thread.as_str()])?).await?;
        Ok(json!({"values": values_with_messages(thread)}))
    }

    async fn outcome(
        &self,
        http: &Transport,
        task: &TaskRef,
        run: &WireRun,
        _earlier: &[WireRun],
        seen: &mut Observation,
    ) -> Result<Value, ClientError> {
        let values = match http.repeatable(http.get(&["runs", task.run_id.as_str(), "wait"])?).await
        {
            Ok(output) => values_with_messages(output),
            // The specification doesn't say where a failed run's error goes. Some answer with it.
            Err(fault) if seen.status != Status::Success && !fault.error.is_transient() => {
                seen.error.get_or_insert_with(|| fault.error.to_string());
                return Ok(Value::Null);
            }
            Err(fault) => return Err(fault.into()),
        };
        if let Some(question) = wire::question(&values["__interrupt__"]) {
            (seen.status, seen.question) = (Status::Waiting, Some(question));
        }
        wire::read_values(seen, &values, run.key.as_deref());
        Ok(values)
    }

    async fn resume(&self, _: &Transport, _: &ThreadId, _: Value) -> Result<Value, ClientError> {
        Err(ClientError::Unsupported(
            "pass on a person's answer: the open Agent Protocol has no way to",
        ))
    }

    fn working(&self) -> Status {
        Status::Pending
    }
}
