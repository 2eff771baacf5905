//! Which of a graph's checkpoints are kept, and how they lie in its thread's documents.
//!
//! The graph and each of its subgraphs have a *space*. Only a space's latest checkpoint is kept,
//! with the writes of the tasks that have finished since. A delta channel isn't in a checkpoint,
//! but is replayed, so its last snapshot and the writes since then are kept too.

use std::collections::BTreeMap;

use asyncagent_asgi_local::{Documents, GraphError};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_json::{Value, json};

const SPACES: &str = "checkpoint/";

/// A checkpoint without its values. All that Python has packed is opaque text here.
#[derive(Serialize, Deserialize)]
pub struct Head {
    id: String,
    parent: Option<String>,
    checkpoint: String,
    /// The channels that have a value in it.
    has: Vec<String>,
}

#[derive(Deserialize)]
pub struct Put {
    pub space: String,
    head: Head,
    /// Those that have changed.
    values: BTreeMap<String, String>,
    /// The delta channels that have no snapshot in it.
    replayed: Vec<String>,
    /// The nodes that run after it.
    pub next: Vec<String>,
}

/// What one task wrote.
#[derive(Serialize, Deserialize)]
pub struct Batch {
    /// The checkpoint that it began from.
    after: String,
    task: String,
    path: String,
    /// Each with its place and its channel. A place below zero is a slot, such as the task's error.
    writes: Vec<(i64, String, String)>,
}

impl Batch {
    /// Whether any of the user's code ran for it.
    pub fn is_work(&self) -> bool {
        !self.path.is_empty() && !self.path.ends_with("__start__")
    }

    pub fn has_used_an_answer(&self) -> bool {
        self.writes.iter().any(|(_, channel, _)| channel == "__resume__")
    }
}

fn name(space: &str, part: &str) -> String {
    format!("{SPACES}{space}\n{part}")
}

fn lines<T: DeserializeOwned>(text: &str) -> Result<Vec<T>, GraphError> {
    let read = serde_json::Deserializer::from_str(text).into_iter().collect::<Result<_, _>>();
    read.map_err(|error| format!("its checkpoint can't be read: {error}").into())
}

/// Each write's task, channel and value, in the order that LangGraph applies them.
fn in_order(batches: &[Batch]) -> Vec<(&str, &str, &str)> {
    let mut ordered = BTreeMap::new();
    for Batch { after, task, path, writes } in batches {
        for (place, channel, value) in writes {
            let write = (task.as_str(), channel.as_str(), value.as_str());
            let known = ordered.entry((after, path, task, *place)).or_insert(write);
            if *place < 0 {
                *known = write;
            }
        }
    }
    ordered.into_values().collect()
}

pub fn add_writes(documents: &mut Documents, space: &str, batch: &Batch) {
    documents.append(&name(space, "pending"), &json!(batch).to_string());
}

pub fn put(documents: &mut Documents, put: Put) -> Result<(), GraphError> {
    let Put { space, head, values, replayed, .. } = put;
    let is_replayed = |channel: &str| replayed.iter().any(|it| it == channel);
    let pending = lines::<Batch>(&documents.set(&name(&space, "pending"), ""))?;
    let (early, settled): (Vec<_>, Vec<_>) =
        pending.into_iter().partition(|it| it.after == head.id);
    early.iter().for_each(|batch| add_writes(documents, &space, batch));
    documents.retain(&name(&space, "history/"), is_replayed);
    for (task, channel, value) in in_order(&settled).into_iter().filter(|it| is_replayed(it.1)) {
        documents.append(
            &name(&space, &format!("history/{channel}")),
            &json!([task, value]).to_string(),
        );
    }
    let is_kept = |channel: &str| is_replayed(channel) || head.has.iter().any(|it| it == channel);
    documents.retain(&name(&space, "value/"), is_kept);
    for (channel, value) in values {
        documents.set(&name(&space, &format!("value/{channel}")), value);
    }
    documents.set(&name(&space, "head"), json!(head).to_string());
    // A space with a task's id in its name served one call, in a step that is now over.
    let below = if space.is_empty() { SPACES.into() } else { format!("{SPACES}{space}|") };
    documents.retain(&below, |rest| !rest.lines().next().is_some_and(|it| it.contains(':')));
    Ok(())
}

/// All that is kept of a space, or null.
pub fn get(documents: &Documents, space: &str) -> Result<Value, GraphError> {
    let text = |part| documents.get(&name(space, part)).unwrap_or_default();
    let Some(head) = lines::<Head>(text("head"))?.pop() else { return Ok(Value::Null) };
    let mut pending = lines::<Batch>(text("pending"))?;
    pending.retain(|batch| batch.after == head.id);
    let mut stored = json!(head);
    stored["pending"] = json!(in_order(&pending));
    stored["values"] = documents.under(&name(space, "value/")).collect();
    stored["history"] = json!({});
    for (channel, writes) in documents.under(&name(space, "history/")) {
        stored["history"][channel] = lines::<Value>(writes)?.into();
    }
    Ok(stored)
}
