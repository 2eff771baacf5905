//! A2A's messages and tasks as ours, and ours as A2A's. Its types are those of version 1.0.

mod version;

pub use ::a2a as wire;
use base64::{Engine, prelude::BASE64_STANDARD};
use serde_json::{Value, json};
pub use version::{Method, Version};
use wire::{Part, PartContent, Task, TaskState};

use crate::{
    Approval, Attachment, Content, File, JsonMap, Message, Observation, Question, Status, Uuid,
};

/// The extension by which a card says that a repeated message id makes no second run.
pub const IDEMPOTENT: &str = "urn:asyncagent:idempotent-messages";

/// A message's text and attachments, and its structured input as data.
pub fn parts(content: &Content, data: Option<Value>) -> Vec<Part> {
    let attachment = |block| match Attachment::read(block) {
        Attachment::Base64 { media_type, data } => match BASE64_STANDARD.decode(data) {
            Ok(bytes) => Part::raw(bytes).with_media_type(media_type),
            Err(_) => Part::data(block.clone()),
        },
        Attachment::Url { media_type, url } => Part::url(url).with_media_type(media_type),
        _ => Part::data(block.clone()),
    };
    let mut parts =
        Vec::from_iter(content.attachments().map(attachment).chain(data.map(Part::data)));
    if parts.is_empty() || !content.text().is_empty() {
        parts.insert(0, Part::text(content.text()));
    }
    parts
}

/// A file as one of LangChain's content blocks. A URL stays a URL.
fn block(part: &Part) -> Option<Value> {
    let media_type = part.media_type.as_deref().unwrap_or("application/octet-stream");
    let kind = if media_type.starts_with("image/") { "image" } else { "file" };
    let (field, value) = match &part.content {
        PartContent::Raw(bytes) => ("base64", BASE64_STANDARD.encode(bytes)),
        PartContent::Url(url) => ("url", url.clone()),
        _ => return None,
    };
    let mut block = json!({"type": kind, "mime_type": media_type, field: value});
    part.filename.iter().for_each(|name| block["filename"] = name.as_str().into());
    Some(block)
}

fn is_thought(part: &Part) -> bool {
    part.metadata.as_ref().is_some_and(|it| it.get("adk_thought").is_some_and(|it| *it == true))
}

fn text(parts: &[Part]) -> String {
    parts.iter().filter(|part| !is_thought(part)).filter_map(Part::as_text).collect()
}

/// The one value of these parts, or a list of several.
fn data<'a>(parts: impl IntoIterator<Item = &'a Part>) -> Option<Value> {
    let value = |part: &Part| match &part.content {
        PartContent::Data(value) => Some(value.clone()),
        _ => None,
    };
    let mut all = Vec::from_iter(parts.into_iter().filter_map(value));
    if all.len() > 1 { Some(all.into()) } else { all.pop() }
}

/// A client's message as a run's input. Data that isn't one object is the input's `data`.
pub fn read_input(message: &wire::Message) -> Message {
    let lines = Vec::from_iter(message.parts.iter().filter_map(Part::as_text));
    let blocks = message.parts.iter().filter_map(block).collect();
    let input = match data(&message.parts) {
        Some(Value::Object(fields)) => fields,
        other => JsonMap::from_iter(other.map(|value| ("data".into(), value))),
    };
    let mut read =
        Message::human(Content::with_attachments(lines.join("\n"), blocks)).with_input(input);
    read.id = Some(message.message_id.clone());
    read
}

/// A client's message as the answer to a question.
pub fn read_answer(message: &wire::Message) -> Value {
    data(&message.parts).unwrap_or_else(|| text(&message.parts).into())
}

/// The groups of parts that a task has given as its result.
fn results(task: &Task) -> Vec<(Option<&str>, &[Part])> {
    let artifacts = task.artifacts.iter().flatten();
    let mut groups = Vec::from_iter(artifacts.map(|it| (it.name.as_deref(), &it.parts[..])));
    if task.status.state == TaskState::Completed
        && groups.iter().all(|(_, parts)| text(parts).is_empty())
    {
        let said = task.history.iter().flatten().rfind(|message| message.role == wire::Role::Agent);
        let said = task.status.message.as_ref().or(said.filter(|_| groups.is_empty()));
        groups.extend(said.map(|message| (None, &message.parts[..])));
    }
    groups
}

/// The files that a task has sent with their bytes, each under a name of its own.
pub fn files(task: &Task) -> Vec<(String, &[u8])> {
    let mut files: Vec<(String, &[u8])> = Vec::new();
    for (artifact, parts) in results(task) {
        for part in parts {
            let PartContent::Raw(bytes) = &part.content else { continue };
            let name =
                part.filename.as_deref().or(artifact).filter(|it| !it.is_empty()).unwrap_or("file");
            let is_taken = files.iter().any(|(known, _)| known == name);
            files.push((
                if is_taken { format!("{}-{name}", files.len() + 1) } else { name.into() },
                bytes,
            ));
        }
    }
    files
}

/// What a task has come to.
pub fn observe(task: &Task) -> Observation {
    let said = task.status.message.as_ref().map_or(&[][..], |message| &message.parts);
    let words = Some(text(said)).filter(|words| !words.is_empty());
    let mut seen = match task.status.state {
        TaskState::Submitted => return Observation::new(Status::Pending),
        TaskState::Working | TaskState::Unspecified => {
            let mut seen = Observation::new(Status::Running);
            seen.progress.activity = words.map(|words| crate::one_line(&words, 200));
            return seen;
        }
        TaskState::Completed => Observation::new(Status::Success),
        TaskState::Canceled => Observation::new(Status::Cancelled),
        TaskState::Failed => {
            Observation::failure(words.unwrap_or("it failed, and gave no reason".into()))
        }
        TaskState::Rejected => {
            Observation::failure(format!("the agent declined it. {}", words.unwrap_or_default()))
        }
        TaskState::InputRequired | TaskState::AuthRequired => {
            let value = match (words, data(said)) {
                (_, Some(data)) if Approval::read(&data).is_some() => data,
                (Some(words), Some(data)) => json!({"question": words, "data": data}),
                (words, data) => {
                    words.map(Value::from).or(data).unwrap_or("It needs more input.".into())
                }
            };
            let which = task.status.message.as_ref().map(|message| &message.message_id);
            let id = Uuid::new_v5(
                &Uuid::nil(),
                json!([task.id, which, task.status.timestamp]).to_string().as_bytes(),
            );
            Observation::waiting(Question { id: id.simple().to_string(), value })
        }
    };
    let groups = results(task);
    let parts = || groups.iter().flat_map(|(_, parts)| *parts);
    let texts =
        Vec::from_iter(groups.iter().map(|(_, parts)| text(parts)).filter(|it| !it.is_empty()));
    let links =
        parts().filter(|part| matches!(part.content, PartContent::Url(_))).filter_map(block);
    seen.result = Some(Content::with_attachments(texts.join("\n\n"), links.collect()))
        .filter(|it| !it.is_empty());
    seen.data = data(parts()).map(Into::into);
    seen.files =
        files(task).into_iter().map(|(name, bytes)| File::new(name, bytes.len() as u64)).collect();
    seen
}
