use std::{ops::Range, sync::Arc, time::Duration};

use asyncagent_core::{
    JsonMap, OpenCalls, Question, RunId, Status, ThreadId, Timestamp, TraceHeaders, Usage, Uuid,
};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::Strategy;

pub(crate) fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

/// A URL to call when a run ends.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Webhook {
    /// Where to post.
    pub url: String,
    /// Whether it may lead to a private address. Not so for a URL that came from the network.
    pub allow_private: bool,
}

// The URL often holds a token.
impl std::fmt::Debug for Webhook {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Webhook").finish_non_exhaustive()
    }
}

/// What a caller chooses for a run, besides its input.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct RunSettings {
    /// What to do about runs that are still going.
    #[serde(skip_serializing_if = "is_default")]
    pub strategy: Strategy,
    /// The caller's own notes on the run.
    #[serde(skip_serializing_if = "JsonMap::is_empty")]
    pub metadata: JsonMap,
    /// The run context, for the graph and the in-process tasks that it starts.
    #[serde(skip_serializing_if = "JsonMap::is_empty")]
    pub context: Arc<JsonMap>,
    /// The keys of the context whose values were fixed for its user.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub(crate) fixed: Vec<String>,
    /// The caller's trace headers.
    #[serde(skip_serializing_if = "TraceHeaders::is_empty")]
    pub trace: TraceHeaders,
    /// Who to tell when the run ends.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub webhook: Option<Webhook>,
    /// What an A2A client has said of that webhook, which is then its push notification.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub push: Option<Box<Value>>,
    /// How long the run may take from its first start.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub timeout: Option<Duration>,
    /// The stream modes for a reader that names none. Empty means `values`.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub stream_modes: Vec<String>,
    /// The most steps that the run may take, as LangGraph counts them: a model call is one, and the
    /// calls that it asks for are another.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub recursion_limit: Option<u32>,
    /// The caller's tags, for a graph that traces itself.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub tags: Vec<String>,
    /// Whether a person is waiting for the reply, and would rather have an error than a long wait.
    #[serde(skip_serializing_if = "is_default")]
    pub attended: bool,
}

/// One run of a graph on a thread. Positions count the thread's messages, from 0.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Run {
    /// Its id.
    pub id: RunId,
    /// Its thread.
    pub thread_id: ThreadId,
    /// Its place among the thread's runs, from 0.
    pub number: u64,
    /// The graph.
    pub graph_id: Arc<str>,
    /// Where it stands. A run that asked a person is over, and stays `waiting`.
    pub status: Status,
    /// What its caller chose.
    #[serde(default, skip_serializing_if = "is_default")]
    pub settings: Arc<RunSettings>,
    /// When it was accepted.
    pub created_at: Timestamp,
    /// When it first started.
    pub started_at: Option<Timestamp>,
    /// When it last did anything.
    pub updated_at: Timestamp,
    /// How many times it has started.
    pub attempt: u32,
    /// How many times its process has died since it last saved a step.
    #[serde(default, skip_serializing_if = "is_default")]
    pub crashes: u32,
    /// The messages that it added, input included. `None` until its turn comes.
    pub messages: Option<Range<usize>>,
    /// Its input. A run that goes on with another's work has that run's input.
    pub input: Range<usize>,
    /// Its last reply.
    pub reply: Option<usize>,
    /// How many steps it has saved.
    pub steps: u64,
    /// What it said that it is doing, up to 2 kB.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub activity: Option<String>,
    /// The tokens that its messages took.
    #[serde(default, skip_serializing_if = "Usage::is_zero")]
    pub usage: Usage,
    /// Why it failed. Past 8 kB, the middle is left out.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub error: Option<String>,
    /// What it asked. It stays if the run is cancelled before it has an answer.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub question: Option<Arc<Question>>,
    /// The part of the thread's inbox with the answers that led to it, and that it may still need.
    #[serde(default, rename = "inbox", skip_serializing_if = "is_default")]
    pub answers: Range<usize>,
    /// Format 1 has each question with its answer here. The next answer moves them to the inbox.
    #[serde(default, rename = "answers", skip_serializing_if = "Vec::is_empty")]
    pub(crate) inline_answers: Vec<(Value, Value)>,
    /// The run that followed it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub next_run: Option<RunId>,
    /// Whether that run took the answer to its question.
    #[serde(default, skip_serializing_if = "is_default")]
    pub answered: bool,
    /// The tool calls that were open before its turn, which a rollback opens again.
    #[serde(default, skip_serializing_if = "OpenCalls::is_empty")]
    pub(crate) open_before: OpenCalls,
    /// Whether it has saved state or begun tasks. Deleting its messages would then lose outcomes.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) irreversible: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) continues: Option<RunId>,
    /// Whether an answer to its question was rolled back, so that the call in question may have run.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) was_answered_once: bool,
    /// Why it goes on with that run's work.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) sequel: Sequel,
    /// Where in the thread's inbox its notes are.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) notes: Range<usize>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) work: Work,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Sequel {
    #[default]
    Answer,
    Steer,
    Retry,
}

/// What the runs that share one piece of work hand on to each other.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Work {
    /// The numbers of the runs under which its data and its files are stored.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub data: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub files: Option<u64>,
    /// The place of its first note in the thread's inbox.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub first_note: Option<usize>,
    /// The position of the first message since its last retry.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub retried_at: Option<usize>,
    #[serde(skip_serializing_if = "is_default")]
    pub retries: u32,
}

impl Work {
    pub fn data_blob(&self) -> Option<String> {
        self.data.map(|number| format!("data/{number}"))
    }

    /// How the names of its files' blobs begin.
    pub fn files_prefix(&self) -> Option<String> {
        self.files.map(|number| format!("file/{number}/"))
    }
}

/// The id that LangGraph servers give a graph's assistant.
pub fn assistant_id(graph_id: &str) -> Uuid {
    const NAMESPACE: Uuid = Uuid::from_u128(0x6ba7b821_9dad_11d1_80b4_00c04fd430c8);
    Uuid::new_v5(&NAMESPACE, graph_id.as_bytes())
}

/// A status in the words of LangGraph Server, where a run that asked a person has succeeded.
pub fn langgraph_status(status: &Status) -> &str {
    match status {
        Status::Waiting => "success",
        Status::Cancelled => "interrupted",
        status => status.as_str(),
    }
}

impl Run {
    /// The run whose work this is: itself, or the first of those that it goes on from.
    pub fn origin(&self) -> &RunId {
        self.continues.as_ref().unwrap_or(&self.id)
    }

    /// Whether it began with an answer, and goes on with the work of the run that asked.
    pub fn is_answer(&self) -> bool {
        self.is_sequel() && self.sequel == Sequel::Answer
    }

    /// Whether it is only shown as cancelled because this run, a steer, has taken over its work.
    pub fn is_taken_over_by(&self, next: &Self) -> bool {
        next.sequel == Sequel::Steer && self.next_run.as_ref() == Some(&next.id)
    }

    /// Whether it goes on with the work of a run that failed or was stopped.
    pub fn is_retry(&self) -> bool {
        self.sequel == Sequel::Retry
    }

    pub(crate) fn is_sequel(&self) -> bool {
        self.continues.is_some() || !self.inline_answers.is_empty()
    }

    /// The position of the first message that its work has added since its input, or its last retry.
    pub fn try_start(&self) -> usize {
        self.work.retried_at.unwrap_or(self.input.end)
    }

    /// What it asked, unless it has been cancelled since.
    pub fn open_question(&self) -> Option<&Question> {
        self.question.as_deref().filter(|_| self.status == Status::Waiting)
    }

    /// How many notes it has sent.
    pub fn note_count(&self) -> usize {
        self.notes.len()
    }

    /// When it times out, once it has started.
    pub fn deadline(&self) -> Option<Timestamp> {
        self.started_at?.checked_add(self.settings.timeout?).ok()
    }
}
