//! A2A 0.3, which is still deployed, as another spelling of 1.0.

use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_json::{Value, json};

/// A version of the protocol.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Version {
    /// 0.3.
    #[serde(rename = "0.3")]
    Older,
    /// 1.0.
    #[serde(rename = "1.0")]
    Current,
}

/// A method of its JSON-RPC binding.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "they are the protocol's")]
pub enum Method {
    Send,
    Stream,
    Get,
    List,
    Cancel,
    Subscribe,
    SetPush,
    GetPush,
    ListPush,
    DeletePush,
}

const METHODS: [(Method, &str, &str); 10] = [
    (Method::Send, "SendMessage", "message/send"),
    (Method::Stream, "SendStreamingMessage", "message/stream"),
    (Method::Get, "GetTask", "tasks/get"),
    (Method::List, "ListTasks", "tasks/list"),
    (Method::Cancel, "CancelTask", "tasks/cancel"),
    (Method::Subscribe, "SubscribeToTask", "tasks/resubscribe"),
    (Method::SetPush, "CreateTaskPushNotificationConfig", "tasks/pushNotificationConfig/set"),
    (Method::GetPush, "GetTaskPushNotificationConfig", "tasks/pushNotificationConfig/get"),
    (Method::ListPush, "ListTaskPushNotificationConfigs", "tasks/pushNotificationConfig/list"),
    (Method::DeletePush, "DeleteTaskPushNotificationConfig", "tasks/pushNotificationConfig/delete"),
];

/// The key that wraps each kind of result in 1.0, and its `kind` in 0.3.
const KINDS: [(&str, &str); 4] = [
    ("task", "task"),
    ("message", "message"),
    ("statusUpdate", "status-update"),
    ("artifactUpdate", "artifact-update"),
];

/// A file's fields in 1.0, and in 0.3's `file`.
const FILE_FIELDS: [(&str, &str); 4] =
    [("raw", "bytes"), ("url", "uri"), ("filename", "name"), ("mediaType", "mimeType")];

impl Method {
    /// The method with this name, and the version that calls it so.
    pub fn named(name: &str) -> Option<(Self, Version)> {
        let (method, current, _) =
            METHODS.into_iter().find(|(_, new, old)| [*new, *old].contains(&name))?;
        Some((method, if name == current { Version::Current } else { Version::Older }))
    }

    /// Its name in a version.
    pub fn name(self, version: Version) -> &'static str {
        let (_, current, older) = METHODS[self as usize];
        if version == Version::Current { current } else { older }
    }
}

/// Visits each of the protocol's own objects, with the key that it is under, and no data or metadata.
fn walk(value: &mut Value, key: &str, visit: &impl Fn(&mut Value, &str)) {
    match value {
        Value::Array(all) => all.iter_mut().for_each(|each| walk(each, key, visit)),
        Value::Object(fields) => {
            for (key, inner) in
                fields.iter_mut().filter(|(key, _)| !["data", "metadata"].contains(&key.as_str()))
            {
                walk(inner, key, visit);
            }
            visit(value, key);
        }
        _ => {}
    }
}

fn take(object: &mut Value, key: &str) -> Option<Value> {
    object.as_object_mut()?.remove(key).filter(|value| !value.is_null())
}

fn upgrade(object: &mut Value, key: &str) {
    let mut respell = |field: &str, prefix: &str| {
        if let Some(word) = object[field].as_str().filter(|word| !word.starts_with(prefix)) {
            let word = word.to_uppercase().replace('-', "_").replace("UNKNOWN", "UNSPECIFIED");
            object[field] = format!("{prefix}{word}").into();
        }
    };
    respell("role", "ROLE_");
    respell("state", "TASK_STATE_");
    // Protobuf's JSON leaves out whatever is empty.
    let defaults = match key {
        "message" | "history" => json!({"messageId": "", "role": "", "parts": []}),
        "artifact" | "artifacts" => json!({"artifactId": "", "parts": []}),
        "status" => json!({"state": ""}),
        _ if object["status"].is_object() => json!({"contextId": ""}),
        _ => Value::Null,
    };
    for (field, default) in defaults.as_object().into_iter().flatten() {
        if object[field].is_null() {
            object[field] = default.clone();
        }
    }
    if let Some(mut file) = take(object, "file") {
        for (new, old) in FILE_FIELDS {
            take(&mut file, old).into_iter().for_each(|value| object[new] = value);
        }
    }
    if let Some(Value::Bool(blocks)) = take(object, "blocking") {
        object["returnImmediately"] = (!blocks).into();
    }
    if let Some(schemes) = take(object, "schemes") {
        object["scheme"] = schemes.get(0).cloned().unwrap_or("Bearer".into());
    }
}

fn downgrade(object: &mut Value, key: &str) {
    for (field, prefix) in [("role", "ROLE_"), ("state", "TASK_STATE_")] {
        if let Some(word) = object[field].as_str().and_then(|word| word.strip_prefix(prefix)) {
            object[field] = word.to_lowercase().replace('_', "-").into();
        }
    }
    if key == "parts" {
        let kind = ["text", "data"].into_iter().find(|kind| object.get(kind).is_some());
        object["kind"] = kind.unwrap_or("file").into();
        for (new, old) in FILE_FIELDS {
            take(object, new)
                .filter(|_| kind.is_none())
                .into_iter()
                .for_each(|value| object["file"][old] = value);
        }
        if kind == Some("data") && !object["data"].is_object() {
            object["data"] = json!({"value": object["data"].take()});
        }
    } else if object.get("messageId").is_some() {
        object["kind"] = "message".into();
    } else if object.get("id").is_some() && object.get("status").is_some() {
        object["kind"] = "task".into();
    } else if key == "statusUpdate" {
        object["final"] =
            (!matches!(object["status"]["state"].as_str(), Some("submitted" | "working"))).into();
    }
    if let Some(Value::Bool(returns)) = take(object, "returnImmediately") {
        object["blocking"] = (!returns).into();
    }
    if let Some(scheme) = take(object, "scheme") {
        object["schemes"] = json!([scheme]);
    }
}

impl Version {
    /// Reads parameters or a result of either version.
    pub fn read<T: DeserializeOwned>(mut json: Value) -> serde_json::Result<T> {
        walk(&mut json, "", &upgrade);
        serde_json::from_value(json)
    }

    /// The same for a result that may be a task, a message or an update.
    pub fn read_event<T: DeserializeOwned>(json: Value) -> serde_json::Result<T> {
        match KINDS.iter().find(|(_, kind)| json["kind"] == *kind) {
            Some((key, _)) => Self::read(json!({*key: json})),
            None => Self::read(json),
        }
    }

    /// Writes parameters or a result.
    pub fn write(self, value: &impl Serialize) -> Value {
        let mut json = serde_json::to_value(value).unwrap_or_default();
        if self == Self::Older {
            walk(&mut json, "", &downgrade);
        }
        json
    }

    /// The same for a result that may be a task, a message or an update.
    pub fn write_event(self, event: &impl Serialize) -> Value {
        let mut json = self.write(event);
        for (key, kind) in KINDS.into_iter().filter(|_| self == Self::Older) {
            if let Some(mut inner) = take(&mut json, key) {
                inner["kind"] = kind.into();
                return inner;
            }
        }
        json
    }
}
