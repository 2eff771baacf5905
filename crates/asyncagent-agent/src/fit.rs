//! Cuts a conversation down to a number of tokens, and says in it what was cut.

use std::borrow::Cow;

use asyncagent_core::{Attachment, Content, Message, Role};
use serde_json::{Value, json};

const BYTES_A_TOKEN: usize = 4;
/// About what providers charge for a large image.
const IMAGE_TOKENS: u64 = 1_500;
/// No message is cut shorter than this. Older ones are left out instead.
const LEAST_KEPT: u64 = 200;
const WHY: &str = "as the conversation is too long for the model's context";

pub fn text_tokens(bytes: usize) -> u64 {
    (bytes / BYTES_A_TOKEN) as u64
}

/// About how long a value is as JSON, without writing it.
pub fn json_bytes(value: &Value) -> usize {
    match value {
        Value::String(text) => text.len() + 3,
        Value::Array(items) => 2 + items.iter().map(json_bytes).sum::<usize>(),
        Value::Object(fields) => {
            2 + fields.iter().map(|(name, value)| name.len() + 3 + json_bytes(value)).sum::<usize>()
        }
        _ => 6,
    }
}

fn attachment_tokens(block: &Value) -> u64 {
    match Attachment::read(block) {
        Attachment::Base64 { media_type, data } if media_type.starts_with("text/") => {
            text_tokens(data.len())
        }
        Attachment::Base64 { .. } | Attachment::Url { .. } => IMAGE_TOKENS,
        Attachment::Other(block) => text_tokens(json_bytes(block)),
    }
}

pub fn estimate(message: &Message) -> u64 {
    let calls = message.tool_calls.iter().map(|call| call.name.len() + json_bytes(&call.args));
    let attachments: u64 = message.content.attachments().map(attachment_tokens).sum();
    text_tokens(message.text().len() + calls.sum::<usize>()) + attachments + 4
}

pub fn tokens(messages: &[Message]) -> u64 {
    messages.iter().map(estimate).sum()
}

/// The longest messages lose their middles first. If that isn't enough, the oldest go, but for
/// the very first, which holds the task or a summary.
pub fn fit(messages: &[Message], budget: u64) -> Cow<'_, [Message]> {
    let sizes: Vec<_> = messages.iter().map(estimate).collect();
    let total = |sizes: &[u64], cap: u64| sizes.iter().map(|size| cap.min(*size)).sum::<u64>();
    if total(&sizes, u64::MAX) <= budget {
        return messages.into();
    }
    // In coarse steps, so that the next call cuts at the same places and its prefix stays cached.
    let mut cap = budget.max(LEAST_KEPT);
    while cap > LEAST_KEPT && total(&sizes, cap) > budget {
        cap = (cap * 3 / 4).max(LEAST_KEPT);
    }

    let (mut excess, mut resumes_at) = (total(&sizes, cap).saturating_sub(budget), 1);
    let is_result = |place: usize| messages[place].role == Role::Tool;
    let has_later_turn = messages.iter().rposition(|message| message.role != Role::Tool);
    while resumes_at + 1 < messages.len()
        && (excess > 0
            || (is_result(resumes_at) && resumes_at > 1 && Some(resumes_at) < has_later_turn))
    {
        excess = excess.saturating_sub(cap.min(sizes[resumes_at]));
        resumes_at += 1;
    }

    let shortened = |place: usize| match sizes[place] > cap {
        true => shorten(&messages[place], cap),
        false => messages[place].clone(),
    };
    let gap = (resumes_at > 1).then(|| {
        Message::human(format!("({} messages are left out here, {WHY}.)", resumes_at - 1))
    });
    [shortened(0)]
        .into_iter()
        .chain(gap)
        .chain((resumes_at..messages.len()).map(shortened))
        .collect()
}

fn shorten(message: &Message, cap: u64) -> Message {
    let mut short = message.clone();
    let shares = message.tool_calls.len() + 1;
    let bytes = usize::try_from(cap).unwrap_or(usize::MAX).saturating_mul(BYTES_A_TOKEN) / shares;
    for call in short.tool_calls.iter_mut().filter(|call| json_bytes(&call.args) > bytes) {
        call.args = json!({"shortened": without_middle(&call.args.to_string(), bytes)});
    }

    let mut room = cap / 2;
    let (kept, dropped): (Vec<_>, Vec<_>) = message.content.attachments().partition(|block| {
        room.checked_sub(attachment_tokens(block)).map(|left| room = left).is_some()
    });
    let taken = usize::try_from(cap / 2 - room).unwrap_or(0) * BYTES_A_TOKEN;
    let mut text = without_middle(&message.text(), bytes.saturating_sub(taken)).into_owned();
    if !dropped.is_empty() {
        text += &format!("\n({} attachments are left out here, {WHY}.)", dropped.len());
    }
    short.content = Content::with_attachments(text, kept.into_iter().cloned().collect());
    short
}

/// Both ends stay, since a log has its verdict at the end, and a page says there how to read on.
fn without_middle(text: &str, bytes: usize) -> Cow<'_, str> {
    const NOTE_BYTES: usize = 120;
    if text.len() <= bytes.max(NOTE_BYTES) {
        return text.into();
    }
    let kept = bytes.saturating_sub(NOTE_BYTES);
    let start = text.floor_char_boundary(kept * 3 / 4);
    let end = text.ceil_char_boundary(text.len() - kept / 4);
    let cut = end - start;
    format!("{}\n({cut} bytes are cut here, {WHY}.)\n{}", &text[..start], &text[end..]).into()
}
