//! What a run's id says. It is saved with its task, so a restart loses none of it.

use asyncagent_core::{
    ClientError, RunId, Uuid,
    a2a::wire::{SendMessageResponse, Task, TaskState, TaskStatus},
};
use serde::{Deserialize, Serialize};

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Handle {
    /// An A2A task, and the id of any question of it that this run has answered.
    Task(String, Option<String>),
    /// A reply that made no task, so that the agent can't be asked for it again.
    Reply(Box<Task>),
    /// The id of a message that had no reply yet, and of any question that it answers.
    Sent(Uuid, Option<String>),
}

impl Handle {
    pub fn of(reply: SendMessageResponse, answered: Option<String>) -> Self {
        match reply {
            SendMessageResponse::Task(task) => Self::Task(task.id, answered),
            SendMessageResponse::Message(message) => Self::Reply(Box::new(Task {
                id: String::new(),
                context_id: message.context_id.clone().unwrap_or_default(),
                status: TaskStatus {
                    state: TaskState::Completed,
                    message: Some(message),
                    timestamp: None,
                },
                artifacts: None,
                history: None,
                metadata: None,
            })),
        }
    }

    pub fn read(id: &RunId) -> Result<Self, ClientError> {
        match id.as_str() {
            json if json.starts_with('{') => {
                serde_json::from_str(json).map_err(|_| ClientError::BadId(json.into()))
            }
            task_id => Ok(Self::Task(task_id.into(), None)),
        }
    }

    pub fn into_id(self) -> RunId {
        match self {
            Self::Task(task_id, None) if !task_id.starts_with('{') => task_id.into(),
            other => serde_json::json!(other).to_string().into(),
        }
    }
}
