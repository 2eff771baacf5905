//! What a client learns about a run.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::{Content, RunId, Status, Usage};

/// Something that only a person can answer.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Question {
    /// Tells this question from every other that its task asks.
    pub id: String,
    /// Text, or any JSON that the graph chose.
    pub value: Value,
}

impl Question {
    /// The field that marks a question as one that a task passes up from a task of its own.
    const RELAYED_FOR: &str = "asked_by_task";

    /// What a parent asks in turn, for its task with this id. Each question gives another value, so
    /// an answer to it is for this one alone.
    pub fn relayed_for(&self, task_id: &str) -> Value {
        serde_json::json!({"question": self.text(), Self::RELAYED_FOR: task_id, "id": self.id})
    }

    /// The ids of the task and of its question, if this one was [relayed](Self::relayed_for).
    pub fn source(&self) -> Option<(&str, &str)> {
        self.value[Self::RELAYED_FOR].as_str().zip(self.value["id"].as_str())
    }

    /// The question as a person reads it.
    pub fn text(&self) -> String {
        let text = self.value.as_str().or_else(|| self.value["question"].as_str());
        text.map_or_else(|| self.value.to_string(), str::to_owned)
    }
}

/// How far a run has come, as far as its server tells.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Progress {
    /// What it is doing.
    pub activity: Option<String>,
    /// The steps that it has saved.
    pub steps: Option<u64>,
    /// When it started.
    pub started_at: Option<Timestamp>,
    /// When it last did anything. For a run that is over, when it ended.
    pub active_at: Option<Timestamp>,
}

/// One look at one run.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Observation {
    /// Where the run stands.
    pub status: Status,
    /// Its result or, if it was cut short, its last message.
    pub result: Option<Content>,
    /// Whether its last reply was empty, so that `result` is an earlier message.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub result_is_earlier: bool,
    /// Why it failed.
    pub error: Option<String>,
    /// What it asks, when it is waiting.
    pub question: Option<Question>,
    /// How far it has come.
    pub progress: Progress,
    /// The tokens that it took.
    pub usage: Usage,
    /// The run that followed it on the same task.
    pub next_run: Option<RunId>,
    /// Whether `next_run` carries a person's answer to this run's question.
    pub answered: bool,
}

impl Observation {
    /// A status and nothing else.
    pub fn new(status: Status) -> Self {
        Self {
            status,
            result: None,
            result_is_earlier: false,
            error: None,
            question: None,
            progress: Progress::default(),
            usage: Usage::default(),
            next_run: None,
            answered: false,
        }
    }

    /// A run that finished.
    pub fn success(result: impl Into<Content>) -> Self {
        Self { result: Some(result.into()), ..Self::new(Status::Success) }
    }

    /// A run that failed.
    pub fn failure(error: impl Into<String>) -> Self {
        Self { error: Some(error.into()), ..Self::new(Status::Error) }
    }

    /// What a reader is told of a [`result_is_earlier`](Self::result_is_earlier).
    pub const EARLIER: &str =
        "Its last reply was empty. This is an earlier message, and may not be its answer.";

    /// A run that waits for a person.
    pub fn waiting(question: Question) -> Self {
        Self { question: Some(question), ..Self::new(Status::Waiting) }
    }
}
