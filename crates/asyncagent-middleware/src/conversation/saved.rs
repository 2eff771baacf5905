//! A conversation's saved form.
//!
//! Format 1 has no `format_version`, and its tasks are under whichever key holds task records.
//! Format 2 names that key in `state_key`, unless it is `async_tasks`.

use std::collections::BTreeMap;

use asyncagent_core::{Lineage, Message, TaskState, ThreadId};
use serde::{Deserialize, Deserializer, Serialize, Serializer, de, ser::SerializeMap};
use serde_json::Value;

use super::{Conversation, JOBS_KEY, TASKS_KEY};

const FORMAT: u32 = 2;

impl Serialize for Conversation {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut map = serializer.serialize_map(None)?;
        map.serialize_entry("format_version", &FORMAT)?;
        map.serialize_entry("id", &self.id)?;
        map.serialize_entry("messages", &self.messages)?;
        if self.state_key != TASKS_KEY {
            map.serialize_entry("state_key", &self.state_key)?;
        }
        map.serialize_entry(&self.state_key, &self.tasks)?;
        if let Some(lineage) = &self.lineage {
            map.serialize_entry("lineage", lineage)?;
        }
        map.end()
    }
}

#[derive(Deserialize)]
struct Saved {
    format_version: Option<u32>,
    id: ThreadId,
    messages: Vec<Message>,
    lineage: Option<Lineage>,
    async_tasks: Option<TaskState>,
    #[serde(flatten)]
    rest: BTreeMap<String, Value>,
}

impl Saved {
    fn state_key(&self) -> Result<&str, String> {
        match self.format_version {
            None | Some(1) => self.key_of_format_1(),
            Some(FORMAT) => {
                Ok(self.rest.get("state_key").and_then(Value::as_str).unwrap_or(TASKS_KEY))
            }
            Some(other) => Err(format!(
                "the conversation is of format {other}, and this release reads up to {FORMAT}: upgrade asyncagent"
            )),
        }
    }

    fn key_of_format_1(&self) -> Result<&str, String> {
        let is_record =
            |value: &Value| value.get("task_id").is_some() && value.get("runs").is_some();
        let holds_records =
            |value: &Value| value.as_object().is_some_and(|map| map.values().any(is_record));
        let usual = self.async_tasks.iter().filter(|tasks| !tasks.is_empty()).map(|_| TASKS_KEY);
        let others =
            self.rest.iter().filter(|(_, value)| holds_records(value)).map(|(key, _)| key.as_str());
        match usual.chain(others).collect::<Vec<_>>()[..] {
            [] if self.rest.contains_key(JOBS_KEY) => Ok(JOBS_KEY),
            [] => Ok(TASKS_KEY),
            [key] => Ok(key),
            [one, another, ..] => {
                Err(format!("both `{one}` and `{another}` hold task records: keep one"))
            }
        }
    }
}

impl<'de> Deserialize<'de> for Conversation {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let mut saved = Saved::deserialize(deserializer)?;
        let state_key = saved.state_key().map_err(de::Error::custom)?.to_owned();
        let tasks = match saved.rest.remove(&state_key) {
            Some(tasks) => serde_json::from_value(tasks).map_err(|error| {
                de::Error::custom(format!("the tasks under `{state_key}`: {error}"))
            })?,
            None => saved.async_tasks,
        };
        let Saved { id, messages, lineage, .. } = saved;
        Ok(Self { messages, tasks: tasks.unwrap_or_default(), lineage, state_key, ..Self::new(id) })
    }
}
