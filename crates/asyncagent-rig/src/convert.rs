//! Between our messages and rig's. Text, images, tool calls and results carry over.

use asyncagent_core::{Attachment, Content, Message, Role, ToolCall};
use rig_agent::core::message::{
    self as rig, AssistantContent, AssistantMessage, CallId, DocumentSourceKind, ImageMediaType,
    MimeType, ToolName, ToolResultContent, UserContent,
};
use serde_json::{Value, json};

fn image_block(image: &rig::Image) -> Option<Value> {
    let media_type = image.media_type.as_ref().map(MimeType::to_mime_type);
    match &image.data {
        DocumentSourceKind::Base64(data) => {
            Some(json!({"type": "image", "base64": data, "mime_type": media_type}))
        }
        DocumentSourceKind::Url(url) => {
            Some(json!({"type": "image", "url": url, "mime_type": media_type}))
        }
        _ => None,
    }
}

fn content<'a>(
    texts: impl Iterator<Item = String>,
    images: impl Iterator<Item = &'a rig::Image>,
) -> Content {
    Content::with_attachments(
        texts.collect::<Vec<_>>().join("\n"),
        images.filter_map(image_block).collect(),
    )
}

/// Rig's one user message can hold several tool results. The agent's preamble is its own.
pub fn from_rig(message: &rig::Message) -> Vec<Message> {
    let (mut texts, mut images, mut messages) = (Vec::new(), Vec::new(), Vec::new());
    match message {
        rig::Message::System { .. } => {}
        rig::Message::User { content: parts } => {
            for part in parts {
                match part {
                    UserContent::Text(text) => texts.push(text.text.clone()),
                    UserContent::Image(image) => images.push(image),
                    UserContent::ToolResult(result) => messages.push(tool_result(result)),
                    _ => texts.push("(An attachment was left out.)".into()),
                }
            }
            if !texts.is_empty() || !images.is_empty() {
                messages.push(Message::human(content(texts.into_iter(), images.into_iter())));
            }
        }
        rig::Message::Assistant(reply) => {
            for part in &reply.content {
                match part {
                    AssistantContent::Text(text) => texts.push(text.text.clone()),
                    AssistantContent::Image(image) => images.push(image),
                    _ => {}
                }
            }
            let mut message = Message::ai(content(texts.into_iter(), images.into_iter()));
            let call = |call: &rig::ToolCall| {
                ToolCall::new(
                    call.id.wire(),
                    call.function.name.as_str(),
                    call.function.arguments_value(),
                )
            };
            message.tool_calls = reply.tool_calls().map(call).collect();
            messages.push(message);
        }
    }
    messages
}

fn tool_result(result: &rig::ToolResult) -> Message {
    let text = |part: &ToolResultContent| {
        part.as_text().map(Into::into).or_else(|| part.as_json().map(Value::to_string))
    };
    let images = result.content.iter().filter_map(|part| match part {
        ToolResultContent::Image(image) => Some(image),
        _ => None,
    });
    let call = ToolCall::new(result.call.wire(), result.name.as_str(), Value::Null);
    let content = content(result.content.iter().filter_map(text), images);
    if result.is_error {
        Message::tool_error(&call, content)
    } else {
        Message::tool(&call, content)
    }
}

/// The message's text, then its attachments, as one of rig's kinds of part.
pub fn parts<Part>(
    message: &Message,
    text: impl Fn(String) -> Part,
    image: impl Fn(rig::Image) -> Part,
) -> Vec<Part> {
    let attachments = message.content.attachments().map(|block| {
        let attachment = Attachment::read(block);
        let (media_type, data) = match attachment {
            Attachment::Base64 { media_type, data } => {
                (media_type, DocumentSourceKind::base64(data))
            }
            Attachment::Url { media_type, url } => (media_type, DocumentSourceKind::url(url)),
            Attachment::Other(_) => ("", DocumentSourceKind::Unknown),
        };
        match ImageMediaType::from_mime_type(media_type) {
            Some(media_type) => {
                image(rig::Image { data, media_type: Some(media_type), ..Default::default() })
            }
            None => text(attachment.to_string()),
        }
    });
    [text(message.text().into_owned())].into_iter().chain(attachments).collect()
}

/// `None` for a message that rig has no form for.
pub fn to_rig(message: &Message) -> Option<rig::Message> {
    Some(match message.role {
        Role::System => rig::Message::system(message.text()),
        Role::Ai => {
            let text =
                Some(message.text()).filter(|text| !text.is_empty()).map(AssistantContent::text);
            let calls = message.tool_calls.iter().filter_map(|call| {
                Some(AssistantContent::tool_call(
                    &call.id,
                    ToolName::new(&call.name).ok()?,
                    call.args.clone(),
                ))
            });
            let content: Vec<_> = text.into_iter().chain(calls).collect();
            (!content.is_empty())
                .then(|| rig::Message::Assistant(AssistantMessage::new(content)))?
        }
        Role::Tool => rig::Message::tool_results(vec![rig::ToolResult {
            call: CallId::from_wire(message.tool_call_id.clone()?),
            name: ToolName::new(message.name().unwrap_or("tool")).ok()?,
            content: parts(message, ToolResultContent::text, ToolResultContent::Image),
            is_error: message.is_error(),
        }]),
        _ => rig::Message::User { content: parts(message, UserContent::text, UserContent::Image) },
    })
}
