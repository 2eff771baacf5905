//! What every wire format needs: refusals, loose JSON, ids, signatures and streams.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::atomic::{AtomicU64, Ordering};

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::Value;
use wiremock::ResponseTemplate;

pub const CREATED: u64 = 1_798_761_600;

pub type Verdict<T = ()> = Result<T, Refusal>;

/// Why a request is refused. Each provider wraps it in its own JSON.
pub struct Refusal {
    pub status: u16,
    pub message: String,
    pub code: Option<&'static str>,
}

impl Refusal {
    pub fn new(status: u16, message: impl Into<String>) -> Self {
        Self { status, message: message.into(), code: None }
    }

    pub fn coded(code: &'static str, message: impl Into<String>) -> Self {
        Self { code: Some(code), ..Self::new(400, message) }
    }
}

impl From<String> for Refusal {
    fn from(message: String) -> Self {
        Self::new(400, message)
    }
}

pub fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

pub fn list(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

/// A message's content as a list, whether or not it was sent as a bare string.
pub fn parts(content: &Value) -> Vec<Value> {
    match content {
        Value::String(text) => vec![serde_json::json!({"type": "text", "text": text})],
        other => list(other).to_vec(),
    }
}

pub fn joined_text(parts: &[Value]) -> String {
    parts.iter().map(|part| text(&part["text"])).collect()
}

/// The first key of `object` that isn't among the space-separated `known` ones.
pub fn unknown_key<'a>(object: &'a Value, known: &str) -> Option<&'a String> {
    object.as_object()?.keys().find(|key| !known.split_whitespace().any(|name| name == *key))
}

/// Whether `name` is made of ASCII letters, digits and `extra`, and isn't empty.
pub fn spelled_with(name: &str, extra: &str) -> bool {
    !name.is_empty() && name.chars().all(|c| c.is_ascii_alphanumeric() || extra.contains(c))
}

/// `(5, 1)` for `claude-fable-5-1` in the family `claude`, and `(0, 0)` outside it.
pub fn generation(model: &str, family: &str) -> (u32, u32) {
    let rest = model.split_once(family).map_or("", |(_, rest)| rest);
    let mut numbers = rest
        .split(|c: char| !c.is_ascii_digit())
        .filter_map(|digits| digits.parse().ok())
        // A snapshot's date is no version.
        .take_while(|number| *number < 100);
    (numbers.next().unwrap_or(0), numbers.next().unwrap_or(0))
}

pub fn hash(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

/// An id that no mock in this process has given out.
pub fn id(prefix: &str, digits: usize) -> String {
    static NEXT: AtomicU64 = AtomicU64::new(1);
    format!("{prefix}{:0digits$}", NEXT.fetch_add(1, Ordering::Relaxed))
}

/// A signature holds all that is needed to check it, so any mock of the same issuer accepts it.
pub fn sign(issuer: &str, claim: &str) -> String {
    BASE64_STANDARD.encode(format!("{:x} {claim}", hash((issuer, claim))))
}

/// The claim in a signature, unless it is another issuer's or was tampered with.
pub fn verify(issuer: &str, signature: &str) -> Option<String> {
    let decoded = String::from_utf8(BASE64_STANDARD.decode(signature).ok()?).ok()?;
    let (_, claim) = decoded.split_once(' ')?;
    (sign(issuer, claim) == signature).then(|| claim.to_owned())
}

/// Cuts text into as many as three deltas.
pub fn pieces(text: &str) -> Vec<String> {
    let chars: Vec<char> = text.chars().collect();
    chars.chunks(chars.len().div_ceil(3).max(1)).map(String::from_iter).collect()
}

/// `base` with the fields of `extra` set.
pub fn with(mut base: Value, extra: Value) -> Value {
    if let (Some(base), Value::Object(extra)) = (base.as_object_mut(), extra) {
        base.extend(extra);
    }
    base
}

pub fn event_stream(body: String) -> ResponseTemplate {
    ResponseTemplate::new(200).set_body_raw(body, "text/event-stream")
}

/// A stream in which each event is named for its `type`.
pub fn named_events(events: impl IntoIterator<Item = Value>) -> ResponseTemplate {
    let frame = |event: Value| format!("event: {}\ndata: {event}\n\n", text(&event["type"]));
    event_stream(events.into_iter().map(frame).collect())
}
