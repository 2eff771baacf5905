//! What callers and graphs hand to the engine.

use std::sync::Arc;

use asyncagent_core::{JsonMap, Message, RunId, Usage};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::{Note, RunSettings};

/// What a new run does about the thread's live runs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Strategy {
    /// Waits behind them.
    #[default]
    Enqueue,
    /// Is refused.
    Reject,
    /// Cancels them. Their input and saved steps stay.
    Interrupt,
    /// Deletes them, with their messages.
    Rollback,
    /// Waits behind them, unless the run before it [reads its inbox](crate::RunContext::inbox)
    /// first. It then takes that run's place, and the work goes on under its id.
    Steer,
}

/// A person's answer to a thread's open question.
#[derive(Clone, Debug)]
pub struct Answer {
    /// The id of the question that the person saw. If another is open by now, the answer is refused.
    pub question_id: Option<String>,
    /// The answer.
    pub value: Value,
}

/// A run to create.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct NewRun {
    /// Its id. If the thread already has a run with this id, that run is returned and none is made.
    pub id: Option<RunId>,
    /// The graph.
    pub graph_id: Arc<str>,
    /// The input.
    pub messages: Vec<Message>,
    /// An answer, in place of input.
    pub answer: Option<Answer>,
    /// Whether to go on with the last run, which failed or was stopped, in place of input.
    pub is_retry: bool,
    /// Strategy, context, timeout and so on.
    pub settings: RunSettings,
    /// Take the context, timeout and webhook that `settings` leaves unset from the thread's newest
    /// run. An answer, a retry and a steer always do.
    pub keeps_settings: bool,
    /// Refuse the run if it would drop an open question.
    pub keeps_question: bool,
    /// If the thread doesn't exist, create it with this metadata.
    pub new_thread: Option<JsonMap>,
    /// Refuse to create the thread if this many live tasks share its root.
    pub max_tasks: Option<usize>,
    /// The span that asked for the run. The run's own span follows from it.
    pub cause: tracing::Span,
}

impl NewRun {
    /// A run with this input, which waits its turn.
    pub fn new(graph_id: impl Into<Arc<str>>, messages: impl Into<Vec<Message>>) -> Self {
        Self {
            id: None,
            graph_id: graph_id.into(),
            messages: messages.into(),
            answer: None,
            is_retry: false,
            settings: RunSettings::default(),
            keeps_settings: false,
            keeps_question: false,
            new_thread: None,
            max_tasks: None,
            cause: tracing::Span::current(),
        }
    }

    /// A run that answers the open question.
    pub fn answering(graph_id: impl Into<Arc<str>>, value: impl Into<Value>) -> Self {
        let answer = Some(Answer { question_id: None, value: value.into() });
        Self { answer, ..Self::new(graph_id, []) }
    }

    /// A run that goes on from the last saved step of one that failed, timed out or was cancelled.
    pub fn retrying(graph_id: impl Into<Arc<str>>) -> Self {
        Self { is_retry: true, ..Self::new(graph_id, []) }
    }

    /// Has an answer refused unless the open question is the one with this id.
    pub fn for_question(mut self, question_id: impl Into<String>) -> Self {
        if let Some(answer) = &mut self.answer {
            answer.question_id = Some(question_id.into());
        }
        self
    }

    /// Sets what to do about live runs.
    pub fn with_strategy(mut self, strategy: Strategy) -> Self {
        self.settings.strategy = strategy;
        self
    }

    /// Says that a person is waiting for the reply.
    pub fn attended(mut self) -> Self {
        self.settings.attended = true;
        self
    }

    /// Creates the thread, with no metadata, if it doesn't exist.
    pub fn creating_thread(mut self) -> Self {
        self.new_thread.get_or_insert_default();
        self
    }
}

/// One entry of a thread's state, `state[key][entry]`. A write costs the same however many
/// entries there are.
#[derive(Clone, Debug, PartialEq)]
pub struct StateWrite {
    /// The top-level key, such as `async_tasks`.
    pub key: String,
    /// The key inside it, such as a task id.
    pub entry: String,
    /// The new value.
    pub value: Value,
    /// Where it is put away, if runs needn't be given it.
    pub shelf: Option<Shelf>,
}

/// The place of a state entry that is kept, and that a run gets only if it
/// [asks](crate::RunContext::shelved).
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Shelf {
    /// The shelf, among those of the entry's key.
    pub label: String,
    /// Higher is later.
    pub place: i64,
}

/// What a graph saves in one write. Text, a message, a list of messages and `()` convert into it.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Step {
    /// Messages to append.
    pub messages: Vec<Message>,
    /// State to set.
    pub state: Vec<StateWrite>,
    /// Entries of the state to remove, each with its key.
    pub(crate) removed_state: Vec<(String, String)>,
    /// What the run does next, for anyone who checks on it.
    pub activity: Option<String>,
    /// Turns [`Graph::stand_by`](crate::Graph::stand_by) on or off for the thread.
    pub standby: Option<bool>,
    /// Whether the graph is past every question so far, and won't ask any of them again.
    pub spends_answers: bool,
    /// The structured part of the run's result, in place of any before.
    pub data: Option<Arc<Value>>,
    /// Files of the run's result, each in place of any with its name.
    pub files: Vec<(String, Arc<[u8]>)>,
    /// Tokens that aren't in `messages`, such as those of its tasks on other servers.
    pub usage_elsewhere: Usage,
    /// Notes for the supervisor, which [`RunContext::note`](crate::RunContext::note) has checked.
    pub(crate) notes: Vec<String>,
    pub(crate) takes_steers: bool,
    pub(crate) lingers: bool,
    /// A question that its worker waits for the answer to.
    pub(crate) question: Option<Arc<Value>>,
}

impl Step {
    /// Also sets `state[key][entry]`.
    pub fn with_state(
        mut self,
        key: impl Into<String>,
        entry: impl Into<String>,
        value: Value,
    ) -> Self {
        self.state.push(StateWrite { key: key.into(), entry: entry.into(), value, shelf: None });
        self
    }

    /// Also says that the graph won't ask any earlier question again, so that a run which has asked
    /// thousands needn't be given their answers.
    pub fn spending_answers(self) -> Self {
        Self { spends_answers: true, ..self }
    }

    /// Also gives the result this data.
    pub fn with_data(self, data: Value) -> Self {
        Self { data: Some(data.into()), ..self }
    }

    /// Also gives the result a file, of up to 256 MiB. Its name has 1 to 1,024 bytes.
    pub fn with_file(mut self, name: impl Into<String>, bytes: impl AsRef<[u8]>) -> Self {
        self.files.push((name.into(), bytes.as_ref().into()));
        self
    }

    /// Also sends a note to the supervisor, so that it is sent only if this step is saved.
    pub fn with_note(mut self, note: Note) -> Self {
        self.notes.push(note.0);
        self
    }

    /// Also says what the run does next.
    pub fn with_activity(self, activity: impl Into<String>) -> Self {
        Self { activity: Some(activity.into()), ..self }
    }

    /// Also turns standing by on or off.
    pub fn with_standby(self, standby: bool) -> Self {
        Self { standby: Some(standby), ..self }
    }
}

impl From<Vec<Message>> for Step {
    fn from(messages: Vec<Message>) -> Self {
        Self { messages, ..Self::default() }
    }
}

impl From<Message> for Step {
    fn from(message: Message) -> Self {
        vec![message].into()
    }
}

impl From<String> for Step {
    fn from(reply: String) -> Self {
        Message::ai(reply).into()
    }
}

impl From<&str> for Step {
    fn from(reply: &str) -> Self {
        Message::ai(reply).into()
    }
}

impl From<()> for Step {
    fn from((): ()) -> Self {
        Self::default()
    }
}
