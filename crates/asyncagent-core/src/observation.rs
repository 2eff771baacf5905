//! What a client learns about a run.

use std::{borrow::Cow, sync::Arc};

use base64::{Engine, prelude::BASE64_STANDARD};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::{Content, Question, RunId, Status, Usage, json_in};

/// One of the files of a result. [`Client::read_file`](crate::Client::read_file) gives its bytes.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct File {
    /// Its name as the task wrote it, which may be any text. Don't use it as a path unchecked.
    pub name: String,
    /// Its size in bytes.
    pub size: u64,
}

impl File {
    /// The largest that a file may be: 256 MiB.
    pub const MAX_SIZE: usize = 256 << 20;

    /// A file with this name and size.
    pub fn new(name: impl Into<String>, size: u64) -> Self {
        Self { name: name.into(), size }
    }

    /// The bytes of one of the `files` in a LangGraph state: text, or an object whose `content` is
    /// text, base64 or a list of lines.
    pub fn bytes_in_state(file: &Value) -> Option<Cow<'_, [u8]>> {
        match file.get("content").unwrap_or(file) {
            Value::String(text) if file["encoding"] == "base64" => {
                BASE64_STANDARD.decode(text).ok().map(Cow::Owned)
            }
            Value::String(text) => Some(text.as_bytes().into()),
            Value::Array(lines) => {
                let lines: Option<Vec<_>> = lines.iter().map(Value::as_str).collect();
                Some(lines?.join("\n").into_bytes().into())
            }
            _ => None,
        }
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
    /// Whether it reads its inbox, so that a steer reaches it before it ends.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub takes_steers: bool,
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
    /// The structured part of its result.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub data: Option<Arc<Value>>,
    /// The files that it wrote, by name.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub files: Vec<File>,
    /// How many notes it has sent. [`Client::notes`](crate::Client::notes) gives them.
    #[serde(default)]
    pub notes: usize,
    /// Why it failed.
    pub error: Option<String>,
    /// What it asks, when it is waiting.
    pub question: Option<Question>,
    /// How far it has come.
    pub progress: Progress,
    /// The tokens that its task has taken so far, in all its runs and with its own tasks.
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
            data: None,
            files: Vec::new(),
            notes: 0,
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

    /// Its result or, if that is only data, the data's JSON.
    pub fn result_or_data(&self) -> Option<Content> {
        self.result.clone().or_else(|| Some(self.data.as_ref()?.to_string().into()))
    }

    /// Drops a result that is only the JSON of its data, which a reader would be shown twice.
    pub fn drop_text_that_repeats_data(&mut self) {
        let Some(data) = &self.data else { return };
        let repeats = |result: &mut Content| {
            json_in(&result.text()).is_ok_and(|said| said == **data)
                && result.attachments().next().is_none()
        };
        self.result.take_if(repeats);
    }

    /// A run that failed.
    pub fn failure(error: impl Into<String>) -> Self {
        Self { error: Some(error.into()), ..Self::new(Status::Error) }
    }

    /// What a reader is told of a [`result_is_earlier`](Self::result_is_earlier).
    pub const EARLIER: &str =
        "Its last reply was empty. This is an earlier message, and may not be its answer.";

    /// A run that waits for an answer.
    pub fn waiting(question: Question) -> Self {
        Self { question: Some(question), ..Self::new(Status::Waiting) }
    }
}
