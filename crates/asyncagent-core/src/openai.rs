//! Messages as OpenAI's Chat Completions takes them.

use serde_json::{Value, json};

use crate::{Attachment, Message, Role, ToolCall};

impl Message {
    /// The message as OpenAI's Chat Completions takes it, with none of our metadata.
    ///
    /// Only a user's message can hold images and PDFs there. Any other attachment becomes a note.
    pub fn to_openai(&self) -> Value {
        let role = match &self.role {
            Role::Other(_) => &Role::Human,
            role => role,
        };
        let (mut text, mut media) = (self.text().into_owned(), Vec::new());
        for attachment in self.content.attachments().map(Attachment::read) {
            match part(attachment).filter(|_| *role == Role::Human) {
                Some(part) => media.push(part),
                None => text = format!("{text}\n{attachment}"),
            }
        }
        let content = match media.is_empty() {
            true if text.is_empty() && !self.tool_calls.is_empty() => Value::Null,
            true => text.into(),
            false => [json!({"type": "text", "text": text})].into_iter().chain(media).collect(),
        };
        let mut message = json!({"role": role.as_role(), "content": content});
        if !self.tool_calls.is_empty() {
            message["tool_calls"] = self.tool_calls.iter().map(call).collect();
        }
        if let Some(id) = &self.tool_call_id {
            message["tool_call_id"] = id.as_str().into();
        }
        message
    }
}

impl crate::ToolSpec {
    /// The tool as OpenAI's Chat Completions takes it.
    pub fn to_openai(&self) -> Value {
        json!({"type": "function", "function": self})
    }
}

fn call(call: &ToolCall) -> Value {
    let arguments = call.args.as_str().map_or_else(|| call.args.to_string(), str::to_owned);
    let mut written = json!({"id": call.id, "type": "function", "function": {"name": call.name, "arguments": arguments}});
    // Gemini's compatible address wants its signature back.
    if let Some(signature) = call.extra.get("extra_content") {
        written["extra_content"] = signature.clone();
    }
    written
}

fn part(attachment: Attachment<'_>) -> Option<Value> {
    let (media_type, url) = match attachment {
        Attachment::Base64 { media_type, data } => {
            (media_type, format!("data:{media_type};base64,{data}"))
        }
        Attachment::Url { media_type, url } => (media_type, url.into()),
        Attachment::Other(_) => return None,
    };
    match media_type {
        "image/png" | "image/jpeg" | "image/gif" | "image/webp" => {
            Some(json!({"type": "image_url", "image_url": {"url": url}}))
        }
        "application/pdf" if url.starts_with("data:") => {
            Some(json!({"type": "file", "file": {"filename": "document.pdf", "file_data": url}}))
        }
        _ => None,
    }
}
