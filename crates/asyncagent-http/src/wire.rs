//! Reading what servers write, in any dialect.

use std::borrow::Cow;

use asyncagent_core::{
    ClientError, Content, Entry, JsonMap, Message, Observation, Question, Role, Status, TaskRef,
    Timestamp, Usage,
};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::files;

/// A body as JSON. An empty one is null, and a string that holds an object is that object.
pub fn parse_body(bytes: &[u8]) -> serde_json::Result<Value> {
    if bytes.trim_ascii().is_empty() {
        return Ok(Value::Null);
    }
    let body: Value = serde_json::from_slice(bytes)?;
    let inner = body.as_str().and_then(|text| serde_json::from_str(text).ok());
    Ok(inner.filter(Value::is_object).unwrap_or(body))
}

/// The words of an error, wherever this server puts them.
pub fn error_text(error: &Value) -> Option<String> {
    let text = match error {
        Value::Null => return None,
        Value::String(text) => text.clone(),
        Value::Array(problems) => {
            problems.iter().filter_map(error_text).collect::<Vec<_>>().join("; ")
        }
        _ => {
            let said = ["detail", "message", "msg", "error"]
                .iter()
                .find_map(|key| error_text(&error[key]));
            said.unwrap_or_else(|| error.to_string())
        }
    };
    Some(text).filter(|text| !text.trim().is_empty())
}

/// The first of these fields that holds an id, as text or a number.
pub fn id(body: &Value, fields: &[&str]) -> Option<String> {
    fields.iter().find_map(|field| match &body[field] {
        Value::String(id) if !id.is_empty() => Some(id.clone()),
        Value::Number(id) => Some(id.to_string()),
        _ => None,
    })
}

pub fn missing(field: &str) -> ClientError {
    ClientError::BadReply(format!("it has no `{field}`"))
}

pub fn status(body: &Value) -> Result<Status, ClientError> {
    body["status"].as_str().map(Status::from_wire).ok_or_else(|| missing("status"))
}

pub fn time(value: &Value) -> Option<Timestamp> {
    value.as_str()?.parse().ok()
}

/// An entry that isn't a message but has content counts as a reply.
pub fn messages(list: &Value) -> Vec<Message> {
    let read = |entry| {
        Message::deserialize(entry).ok().or_else(|| {
            Some(Message::ai(Content::deserialize(Value::get(entry, "content")?).ok()?))
        })
    };
    list.as_array().into_iter().flatten().filter_map(read).collect()
}

/// A graph's input: the messages, beside the keys of any structured input that they carry.
pub fn input(messages: &[Message]) -> Value {
    let mut input = JsonMap::new();
    let mut write = |message: &Message| {
        let mut message = Cow::Borrowed(message);
        if message.input().is_some() {
            input.extend(message.to_mut().take_input().unwrap_or_default());
        }
        json!(message.with_role_key())
    };
    let messages = messages.iter().map(&mut write).collect();
    input.insert("messages".into(), messages);
    input.into()
}

/// Reads the result, its data and the usage of the run that left a thread with these values.
pub fn read_values(seen: &mut Observation, values: &Value, input_id: Option<&str>) {
    let messages = messages(&values["messages"]);
    let by_id = messages
        .iter()
        .rposition(|message| input_id.is_some() && message.id.as_deref() == input_id);
    // Only what follows its input is this run's: an earlier answer must not pass for its result.
    let input = by_id.or_else(|| messages.iter().rposition(|message| message.role == Role::Human));
    let output = &messages[input.map_or(0, |input| input + 1)..];
    seen.usage = Usage::of(&messages);
    let succeeded = seen.status == Status::Success;
    let any_output = || output.iter().rfind(|message| succeeded && !message.content.is_empty());
    seen.result = output
        .iter()
        .rfind(|message| message.is_reply())
        .or_else(any_output)
        .map(|message| message.content.clone());
    let ends_empty = output.last().is_some_and(|last| last.role == Role::Ai && !last.is_reply());
    seen.result_is_earlier = succeeded && ends_empty && seen.result.is_some();

    if let Some(data) =
        values.get("structured_response").filter(|data| succeeded && !data.is_null())
    {
        // What the model said on its way to the structure is no answer.
        let said_last = output.last().filter(|last| last.is_reply() && last.tool_calls.is_empty());
        (seen.result, seen.result_is_earlier) = (said_last.map(|last| last.content.clone()), false);
        seen.data = Some(data.clone().into());
        return seen.drop_text_that_repeats_data();
    }

    // A graph that doesn't answer in messages has its result in its other keys.
    let mut rest = values
        .as_object()
        .filter(|_| succeeded && seen.result.is_none())
        .cloned()
        .unwrap_or_default();
    rest.remove("messages");
    if !files::written(&values["files"], &[]).is_empty() {
        rest.remove("files");
    }
    if !rest.is_empty() {
        seen.result = Some(Value::Object(rest).to_string().into());
    }
}

/// The first of a list of LangGraph interrupts.
pub fn question(interrupts: &Value) -> Option<Question> {
    let first = interrupts.get(0)?;
    let mut value = first.get("value").unwrap_or(first).clone();
    if let Some(kinds) =
        decisions_in(&first["response_schema"]).filter(|_| value["type"] == "tool_approval")
    {
        value["allowed_decisions"] = kinds;
    }
    Some(Question { id: id(first, &["id"]).unwrap_or_default(), value })
}

/// LangChain's `per_call` mode says which decisions it allows only in the schema of its answer.
fn decisions_in(schema: &Value) -> Option<Value> {
    let several =
        schema["discriminator"]["mapping"].as_object().map(|kinds| kinds.keys().cloned().collect());
    several.or_else(|| Some(json!([schema.pointer("/properties/type/const")?])))
}

/// A thread with its newest run.
pub fn entry(thread: &Value, run: &Value) -> Option<Entry> {
    let task = TaskRef::new(id(thread, &["thread_id"])?, id(run, &["run_id", "id"])?);
    let graph_id =
        id(&thread["metadata"], &["graph_id"]).or_else(|| id(run, &["assistant_id", "agent_id"]));
    Some(Entry::new(
        task,
        graph_id.unwrap_or_default(),
        thread["metadata"].as_object().cloned().unwrap_or_default(),
    ))
}
