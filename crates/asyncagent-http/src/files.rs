//! The `files` of a LangGraph state, as deepagents and its predecessors keep them.

use std::borrow::Cow;

use asyncagent_core::File;
use base64::{Engine, prelude::BASE64_STANDARD};
use serde_json::Value;

/// A file is text, or an object whose `content` is text, base64 or a list of lines.
pub fn bytes(file: &Value) -> Option<Cow<'_, [u8]>> {
    match file.get("content").unwrap_or(file) {
        Value::String(text) if file["encoding"] == "base64" => {
            BASE64_STANDARD.decode(text).ok().map(Cow::Owned)
        }
        Value::String(text) => Some(text.as_bytes().into()),
        Value::Array(lines) => {
            let lines: Option<Vec<_>> = lines.iter().map(Value::as_str).collect();
            Some(lines?.join("\n").into_bytes().into())
        }
        _ => None,
    }
}

/// The files that differ from how they were in each of these earlier sets.
pub fn written(files: &Value, before: &[&Value]) -> Vec<File> {
    let read = |(name, file): (&String, &Value)| {
        let now = bytes(file)?;
        let is_old = before.iter().any(|files| bytes(&files[name]).is_some_and(|then| then == now));
        (!is_old).then(|| File::new(name, now.len() as u64))
    };
    files.as_object().into_iter().flatten().filter_map(read).collect()
}
