//! How a supervisor's tasks are kept in its thread's state.

use asyncagent_asgi_local::Step;
use asyncagent_core::{Command, JsonMap, TaskState};
use asyncagent_middleware::{Conversation, Middleware};
use serde::Deserialize;
use serde_json::json;

/// The tasks in the state of a thread that a supervisor [`Agent`](crate::Agent) has run on.
pub fn saved_tasks(
    subagents: &Middleware,
    state: &JsonMap,
) -> Result<TaskState, serde_json::Error> {
    state
        .get(&subagents.names().state_key)
        .map_or_else(|| Ok(TaskState::default()), TaskState::deserialize)
}

/// The one write that stores a command on a thread, in the form that [`saved_tasks`] reads.
pub fn saving(subagents: &Middleware, conversation: &Conversation, command: &Command) -> Step {
    let mut step = Step::from(command.messages.clone());
    for update in &command.tasks {
        let mut record = update.clone();
        if let Some(saved) = conversation.tasks.get(record.task_id.as_str()) {
            record.merge(saved);
        }
        step.standby = step.standby.or(record.is_open().then_some(true));
        step =
            step.with_state(&subagents.names().state_key, record.task_id.as_str(), json!(record));
    }
    step
}
