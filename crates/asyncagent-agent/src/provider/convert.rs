//! Between our messages and `genai`'s.

use asyncagent_core::{Attachment, Content, Message, Role, ToolCall, Usage};
use genai::{
    adapter::AdapterKind,
    chat::{self, ChatMessage, ChatRequest, ContentPart, MessageContent, StreamEnd, ToolResponse},
};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::ModelRequest;

/// The metadata key of what a provider needs to be shown again, and no other may be.
const REASONING: &str = "provider_reasoning";

#[derive(Default, Serialize, Deserialize)]
struct Reasoning {
    provider: String,
    parts: Vec<ContentPart>,
    /// For each tool call.
    signatures: Vec<Option<Vec<String>>>,
}

pub fn request(request: ModelRequest<'_>, kind: AdapterKind) -> ChatRequest {
    let mut messages = Vec::new();
    // A tool's result can only be text, so its images follow the turn's last result.
    let mut attachments = Vec::new();
    let flush = |messages: &mut Vec<ChatMessage>, attachments: &mut Vec<ContentPart>| {
        if !attachments.is_empty() {
            let label = ContentPart::from_text("Attached to the tool results above:");
            messages.push(ChatMessage::user(MessageContent::from_parts(
                [vec![label], std::mem::take(attachments)].concat(),
            )));
        }
    };
    for message in request.messages {
        if message.role != Role::Tool {
            flush(&mut messages, &mut attachments);
        }
        match &message.role {
            Role::Tool => {
                let mut response = ToolResponse::new(
                    message.tool_call_id.clone().unwrap_or_default(),
                    message.text(),
                );
                response.fn_name = message.name().map(Into::into);
                messages.push(response.into());
                attachments
                    .extend(message.content.attachments().map(|block| attachment(block, kind)));
            }
            Role::Ai => messages.extend(assistant(message, kind)),
            Role::System => messages.push(ChatMessage::system(message.text().into_owned())),
            Role::Human | Role::Other(_) => {
                let text = Some(message.text())
                    .filter(|text| !text.is_empty())
                    .map(ContentPart::from_text);
                let parts: Vec<_> = text
                    .into_iter()
                    .chain(message.content.attachments().map(|block| attachment(block, kind)))
                    .collect();
                messages.push(ChatMessage::user(MessageContent::from_parts(parts)));
            }
        }
    }
    flush(&mut messages, &mut attachments);

    let mut chat = ChatRequest::new(messages);
    chat.system = Some(request.system.to_owned()).filter(|system| !system.is_empty());
    let tools = request.tools.iter().map(|tool| {
        chat::Tool::new(tool.name.as_str())
            .with_description(&tool.description)
            .with_schema(tool.parameters.clone())
    });
    chat.tools = Some(tools.collect::<Vec<_>>()).filter(|tools| !tools.is_empty());
    chat
}

/// `None` for a message with nothing in it, which providers refuse.
fn assistant(message: &Message, kind: AdapterKind) -> Option<ChatMessage> {
    let saved = message.metadata(REASONING).and_then(|saved| Reasoning::deserialize(saved).ok());
    let Reasoning { mut parts, signatures, .. } =
        saved.filter(|saved| saved.provider == kind.as_lower_str()).unwrap_or_default();
    let (reasoning, text) = (parts.len(), message.text());
    if !text.trim().is_empty() {
        parts.push(ContentPart::from_text(text));
    }
    parts.extend(message.tool_calls.iter().enumerate().map(|(place, call)| {
        ContentPart::ToolCall(chat::ToolCall {
            call_id: call.id.clone(),
            fn_name: call.name.clone(),
            fn_arguments: if call.args.is_object() { call.args.clone() } else { json!({}) },
            thought_signatures: signatures.get(place).cloned().flatten(),
        })
    }));
    (parts.len() > reasoning).then(|| ChatMessage::assistant(MessageContent::from_parts(parts)))
}

/// What a provider can't take becomes a note, since it would otherwise fail every later call.
fn attachment(block: &Value, kind: AdapterKind) -> ContentPart {
    let takes = |media_type: &str, inline: bool| match (kind, media_type) {
        (AdapterKind::Gemini, _) => true,
        (AdapterKind::Ollama, _) => inline && media_type.starts_with("image/"),
        (_, "image/png" | "image/jpeg" | "image/gif" | "image/webp") => true,
        (_, "application/pdf") => inline || kind == AdapterKind::Anthropic,
        _ => false,
    };
    match Attachment::read(block) {
        Attachment::Base64 { media_type, data } if takes(media_type, true) => {
            ContentPart::from_binary_base64(media_type, data, None)
        }
        Attachment::Url { media_type, url } if takes(media_type, false) => {
            ContentPart::from_binary_url(media_type, url, None)
        }
        other => ContentPart::from_text(other.to_string()),
    }
}

pub fn reply(end: StreamEnd, id: String, kind: AdapterKind) -> Message {
    let mut reasoning = Reasoning { provider: kind.as_lower_str().into(), ..Reasoning::default() };
    let (mut text, mut calls) = (String::new(), Vec::new());
    for part in end.captured_content.map(MessageContent::into_parts).unwrap_or_default() {
        match part {
            ContentPart::Text(more) => text.push_str(&more),
            ContentPart::ToolCall(call) => {
                reasoning.signatures.push(call.thought_signatures);
                // A call with no arguments streams none.
                let empty = call.fn_arguments.is_null() || call.fn_arguments == "";
                calls.push(ToolCall::new(
                    call.call_id,
                    call.fn_name,
                    if empty { json!({}) } else { call.fn_arguments },
                ));
            }
            other => reasoning.parts.push(other),
        }
    }
    if !calls.is_empty()
        && !reasoning.parts.iter().any(|part| matches!(part, ContentPart::ReasoningContent(_)))
    {
        reasoning.parts.extend(end.captured_reasoning_content.map(ContentPart::ReasoningContent));
    }

    let mut message = Message::ai(Content::from(text));
    (message.id, message.tool_calls) = (Some(id), calls);
    if !reasoning.parts.is_empty() || reasoning.signatures.iter().any(Option::is_some) {
        message.set_metadata(REASONING, json!(reasoning));
    }
    if let Some(reason) = end.captured_stop_reason {
        message.set_metadata("finish_reason", reason.raw());
    }
    let count = |tokens: Option<i32>| tokens.and_then(|tokens| tokens.try_into().ok()).unwrap_or(0);
    match end.captured_usage {
        Some(usage) => message
            .with_usage(Usage::new(count(usage.prompt_tokens), count(usage.completion_tokens))),
        None => message,
    }
}
