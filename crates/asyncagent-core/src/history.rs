//! Providers refuse a history in which a tool call has no result. A fork, an interrupt and a
//! crash all leave such calls, and all are mended here.

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::{Message, Question, Role, ToolCall};

/// Why a tool call has no result of its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Unanswered {
    /// Its run was stopped.
    Interrupted,
    /// The conversation was copied to a subagent while the call ran.
    Forked,
    /// It waited for an answer, and its question was dropped.
    Dropped,
}

impl Unanswered {
    const KEY: &str = "unanswered";

    fn as_str(self) -> &'static str {
        match self {
            Self::Interrupted => "interrupted",
            Self::Forked => "forked",
            Self::Dropped => "dropped",
        }
    }

    /// The tool message that stands in for the result.
    pub fn result_for(self, call: &ToolCall) -> Message {
        self.mark(match self {
            Self::Interrupted => Message::tool_error(
                call,
                "This call was interrupted before it returned. It may or may not have had effects.",
            ),
            Self::Dropped => Message::tool_error(
                call,
                "The question about this call was dropped with no answer, so the call never ran.",
            ),
            Self::Forked => Message::tool(
                call,
                "The supervisor handles this call. You are a subagent with a copy of its \
                 conversation, and your own task follows.",
            ),
        })
    }

    /// Has the message stand for something that had no answer, for this reason.
    pub fn mark(self, mut message: Message) -> Message {
        message.set_metadata(Self::KEY, self.as_str());
        message
    }

    /// Whether the message stands in for a result, for this reason.
    pub fn marks(self, message: &Message) -> bool {
        message.metadata(Self::KEY).is_some_and(|reason| reason == self.as_str())
    }
}

/// The tool calls at the end of a history that have no result yet.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct OpenCalls(Vec<(String, String)>);

impl OpenCalls {
    /// Whether every call has its result.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Appends `message` to `history`, first closing the calls that it would leave behind.
    pub fn append(&mut self, history: &mut Vec<Message>, message: Message, reason: Unanswered) {
        if message.role == Role::Tool {
            let answered = |(id, _): &(String, String)| message.tool_call_id.as_ref() == Some(id);
            if let Some(position) = self.0.iter().position(answered) {
                self.0.remove(position);
            }
        } else {
            self.close(history, reason);
            self.0
                .extend(message.tool_calls.iter().map(|call| (call.id.clone(), call.name.clone())));
        }
        history.push(message);
    }

    /// Gives every open call a stand-in result.
    pub fn close(&mut self, history: &mut Vec<Message>, reason: Unanswered) {
        history.extend(self.drain().map(|call| reason.result_for(&call)));
    }

    /// The same, once this question has been dropped.
    pub fn close_for(&mut self, history: &mut Vec<Message>, dropped: &Question) {
        history.extend(self.drain().map(|call| match dropped.holds_up(&call) {
            true => Unanswered::Dropped.result_for(&call),
            false => Unanswered::Interrupted.result_for(&call),
        }));
    }

    fn drain(&mut self) -> impl Iterator<Item = ToolCall> {
        self.0.drain(..).map(|(id, name)| ToolCall::new(id, name, Value::Null))
    }
}

/// The same messages in the same order, with a stand-in result for each call that has none.
pub fn mend(messages: impl IntoIterator<Item = Message>, reason: Unanswered) -> Vec<Message> {
    let (mut history, mut open) = (Vec::new(), OpenCalls::default());
    for message in messages {
        open.append(&mut history, message, reason);
    }
    open.close(&mut history, reason);
    history
}
