use asyncagent_core::{ClientError, Message, RunId, Status, Timestamp};
use serde_json::Value;

use crate::wire;

/// The metadata key under which a run carries its request's key.
pub const KEY: &str = "async_subagent_key";

/// The metadata key that marks a run as a retry.
pub const RETRY: &str = "async_subagent_retry";

/// A run as a server describes it.
pub struct WireRun {
    pub id: RunId,
    pub status: Status,
    pub key: Option<String>,
    pub created_at: Option<Timestamp>,
    pub body: Value,
}

impl WireRun {
    pub fn read(body: Value, known_id: Option<&RunId>) -> Result<Self, ClientError> {
        let id = known_id.cloned().or_else(|| wire::id(&body, &["run_id", "id"]).map(RunId::from));
        // Aegra returns a run's config, and not its metadata.
        let key = wire::id(&body["metadata"], &[KEY])
            .or_else(|| wire::id(&body["config"]["metadata"], &[KEY]));
        Ok(Self {
            id: id.ok_or_else(|| wire::missing("run_id"))?,
            status: wire::status(&body)?,
            key,
            created_at: wire::time(&body["created_at"]),
            body,
        })
    }

    /// The messages that it was created with. The last carries the input's other keys.
    pub fn input(&self) -> Vec<Message> {
        let places = ["/kwargs/input", "/input"].map(|place| self.body.pointer(place));
        let input = places.into_iter().flatten().find(|input| input.get("messages").is_some());
        let mut messages = wire::messages(&input.unwrap_or(&self.body)["messages"]);
        let mut keys = input.and_then(Value::as_object).cloned().unwrap_or_default();
        keys.remove("messages");
        let last = messages.pop().map(|last| last.with_input(keys));
        messages.extend(last);
        messages
    }

    /// The `files` that it was created with.
    pub fn input_files(&self) -> &Value {
        self.body.pointer("/kwargs/input/files").unwrap_or(&self.body["input"]["files"])
    }

    pub fn is_retry(&self) -> bool {
        [&self.body["metadata"], &self.body["config"]["metadata"]]
            .iter()
            .any(|it| it[RETRY] == true)
    }

    pub fn is_answer(&self) -> bool {
        let no_input = self
            .body
            .get("input")
            .is_some_and(|input| input.is_null() || *input == serde_json::json!({}));
        self.body["kwargs"]["command"].get("resume").is_some()
            || (no_input && self.input().is_empty() && !self.is_retry())
    }
}
