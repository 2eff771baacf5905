//! What a waiting run asks, and who may answer.

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::{Approval, ToolCall};

/// The field that marks a question as one that a task passes up from a task of its own.
const RELAYED_FOR: &str = "asked_by_task";
/// The field that says who is asked, if that isn't a person.
const ADDRESSEE: &str = "for";

/// Something that a run waits to be told: by a person, unless it [asks its supervisor](Self::is_for_supervisor).
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Question {
    /// Tells this question from every other that its task asks.
    pub id: String,
    /// Text, or any JSON that the graph chose.
    pub value: Value,
}

impl Question {
    /// The value of a question that the supervisor's model may answer.
    pub fn for_supervisor(text: &str) -> Value {
        json!({"question": text, ADDRESSEE: "supervisor"})
    }

    /// Whether the supervisor's model may answer it. That is never so for an approval.
    pub fn is_for_supervisor(&self) -> bool {
        self.value[ADDRESSEE] == "supervisor" && self.approval().is_none()
    }

    /// The calls that it asks a person to allow, if it is such a question.
    pub fn approval(&self) -> Option<Approval> {
        Approval::read(&self.value)
    }

    /// Whether it is about this tool call, which then hasn't run. Any other open call may have
    /// done work before it asked.
    pub fn holds_up(&self, call: &ToolCall) -> bool {
        match self.value["call"].as_str() {
            Some(which) => which.strip_suffix(&call.id).is_some_and(|rest| rest.ends_with('/')),
            None => {
                self.approval().is_some_and(|it| it.calls.iter().any(|own| own.name == call.name))
            }
        }
    }

    /// The same question, with an approval's calls also in the fields that LangChain's clients read.
    pub fn for_langchain(&self) -> Self {
        let mut shown = self.clone();
        if let Some((approval, fields)) = self.approval().zip(shown.value.as_object_mut()) {
            approval
                .fields()
                .into_iter()
                .for_each(|(key, value)| _ = fields.entry(key).or_insert(value));
        }
        shown
    }

    /// The answer in the form that its asker reads, or why it can't be right.
    pub fn accept(&self, answer: Value) -> Result<Value, String> {
        match self.approval() {
            Some(approval) => approval.accept(&answer),
            None if answer.is_null() => Err("it is null".into()),
            None => Ok(answer),
        }
    }

    /// What a parent asks in turn, for its task with this id. Each question gives another value, so
    /// an answer to it is for this one alone.
    pub fn relayed_for(&self, task_id: &str) -> Value {
        let mut relayed = match self.approval() {
            Some(approval) => approval.fields().into(),
            None if self.is_for_supervisor() => Self::for_supervisor(""),
            None => json!({}),
        };
        relayed["question"] = self.text().into();
        (relayed[RELAYED_FOR], relayed["id"]) = (task_id.into(), self.id.as_str().into());
        relayed
    }

    /// The ids of the task and of its question, if this one was [relayed](Self::relayed_for).
    pub fn source(&self) -> Option<(&str, &str)> {
        self.value[RELAYED_FOR].as_str().zip(self.value["id"].as_str())
    }

    /// The question as a person reads it.
    pub fn text(&self) -> String {
        let words = || self.value.as_str().or_else(|| self.value["question"].as_str());
        let of_calls = || self.approval().map(|approval| approval.text());
        words().map(str::to_owned).or_else(of_calls).unwrap_or_else(|| self.value.to_string())
    }
}
