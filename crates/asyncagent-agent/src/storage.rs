//! How a supervisor's tasks are kept in its thread's state.

use asyncagent_asgi_local::Step;
use asyncagent_core::{Command, JsonMap, TaskRecord, TaskState};
use asyncagent_middleware::{Conversation, Middleware};
use serde::Deserialize;
use serde_json::json;

/// The tasks in the state of a thread that a supervisor [`Agent`](crate::Agent) has run on.
pub fn saved_tasks(
    subagents: &Middleware,
    state: &JsonMap,
) -> Result<TaskState, serde_json::Error> {
    let read =
        |key: &str| state.get(key).map_or_else(|| Ok(TaskState::default()), TaskState::deserialize);
    let mut tasks = read(&subagents.names().state_key)?;
    let mut cancels = read(&cancels_key(subagents))?.iter().cloned().collect::<Vec<_>>();
    cancels.retain(|cancel| tasks.get(cancel.task_id.as_str()).is_some_and(TaskRecord::is_live));
    tasks.extend(cancels);
    Ok(tasks)
}

/// Apart from the records, which a supervisor that is at work would write over.
fn cancels_key(subagents: &Middleware) -> String {
    format!("{}_cancels", subagents.names().state_key)
}

/// The write that keeps a person's request to stop a task, which its supervisor then sees through,
/// after a restart too. [`Server::append`](asyncagent_asgi_local::Server::append) takes it at any time.
pub fn saving_cancel(subagents: &Middleware, record: &TaskRecord) -> Step {
    let mut record = record.clone();
    record.request_cancel(|_| true);
    Step::default().with_state(cancels_key(subagents), record.task_id.as_str(), json!(record))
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
