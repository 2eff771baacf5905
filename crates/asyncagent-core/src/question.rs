//! What a waiting run asks, and who may answer.

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::{Approval, JsonMap, ToolCall};

/// The field that marks a question as one that a task passes up from a task of its own.
const RELAYED_FOR: &str = "asked_by_task";
/// The field that says who is asked, if that isn't a person.
const ADDRESSEE: &str = "for";
/// The field with all the questions that one stands for.
const SEVERAL: &str = "__interrupts__";
/// What stands for a call's id in the question of a graph that only pauses.
const PAUSE: &str = "__pause__";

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

    /// The value of a question that stands for several, which are asked at once. A plain answer is
    /// for the first, and an object with their ids as its keys is for each that it names.
    pub fn several(all: &[Self]) -> Value {
        let Some(first) = all.first() else { return Value::Null };
        let mut value = first.approval().map_or_else(|| json!({}), |it| it.fields().into());
        (value["question"], value[SEVERAL]) = (first.text().into(), json!(all));
        value
    }

    fn parts(&self) -> Option<Vec<Self>> {
        Vec::deserialize(self.value.get(SEVERAL)?).ok().filter(|all| !all.is_empty())
    }

    /// The value of the question of a graph that pauses before these nodes, and asks nothing itself.
    pub fn pause(nodes: &[String]) -> Value {
        Approval::question(&nodes.join(", "), &json!({}), PAUSE)
    }

    /// Whether it is such a [`pause`](Self::pause).
    pub fn is_pause(&self) -> bool {
        self.value["call"] == PAUSE
    }

    /// The interrupts that LangChain's clients know it as, with an approval's calls in the fields
    /// that they read.
    pub fn for_langchain(&self) -> Vec<Self> {
        let mut shown = self.clone();
        if let Some((approval, fields)) = self.approval().zip(shown.value.as_object_mut())
            && fields.contains_key("call")
        {
            for (key, value) in approval.fields() {
                fields.entry(key).or_insert(value);
            }
        }
        self.parts().unwrap_or_else(|| Vec::from_iter((!self.is_pause()).then_some(shown)))
    }

    /// Whether this is its id, or that of one of the [several](Self::several) that it stands for.
    pub fn is_named(&self, id: &str) -> bool {
        self.id == id || self.parts().is_some_and(|parts| parts.iter().any(|part| part.id == id))
    }

    /// Whether it stands for more than one, and this answer doesn't say which it is for.
    pub fn finds_unclear(&self, answer: &Value) -> bool {
        let has_ids =
            answer.as_object().is_some_and(|by_id| by_id.keys().any(|key| Self::is_id(key)));
        !has_ids && self.parts().is_some_and(|parts| parts.len() > 1)
    }

    /// Whether this could be the id of an interrupt.
    pub fn is_id(text: &str) -> bool {
        text.len() == 32 && text.bytes().all(|byte| byte.is_ascii_hexdigit())
    }

    /// The answer in the form that its asker reads, or why it can't be right. That of
    /// [several](Self::several) is an object by their ids.
    pub fn accept(&self, answer: Value) -> Result<Value, String> {
        let Some(parts) = self.parts() else {
            return match self.approval() {
                Some(approval) => approval.accept(&answer),
                None if answer.is_null() => Err("it is null".into()),
                None => Ok(answer),
            };
        };
        let by_id = match answer {
            Value::Object(by_id) if by_id.keys().any(|key| Self::is_id(key)) => by_id,
            answer => JsonMap::from_iter([(parts[0].id.clone(), answer)]),
        };
        let accept = |(id, answer)| {
            let part = parts.iter().find(|part| part.id == id);
            Ok((id, part.ok_or("it names a question that isn't open")?.accept(answer)?))
        };
        by_id.into_iter().map(accept).collect::<Result<JsonMap, String>>().map(Value::Object)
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
