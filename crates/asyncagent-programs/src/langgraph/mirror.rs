//! A graph's state as a task's messages, data and files.

use std::{
    borrow::Cow,
    collections::{BTreeMap, HashSet},
};

use asyncagent_asgi_local::Step;
use asyncagent_core::{File, Message};
use serde::Deserialize;
use serde_json::{Value, value::RawValue};

type Values = BTreeMap<String, Box<RawValue>>;

/// Each message, with its id or else its place.
fn messages(json: &str) -> Vec<(String, &RawValue)> {
    #[derive(Deserialize)]
    struct Named<'a> {
        #[serde(borrow)]
        id: Cow<'a, str>,
    }
    let name = |(place, json): (usize, &RawValue)| {
        serde_json::from_str::<Named<'_>>(json.get()).map_or(place.to_string(), |it| it.id.into())
    };
    let all: Vec<&RawValue> = serde_json::from_str(json).unwrap_or_default();
    all.into_iter().enumerate().map(|item| (name(item), item.1)).collect()
}

fn files(json: &str) -> BTreeMap<String, &RawValue> {
    serde_json::from_str(json).unwrap_or_default()
}

/// Adds to the step what is new in the values. `changed` has the JSON that each key had before.
pub fn add_news(step: &mut Step, values: &Values, changed: &BTreeMap<String, String>) {
    let change = |key| Some((changed.get(key)?.as_str(), values.get(key)?.get()));
    if let Some((before, now)) = change("messages") {
        let known: HashSet<_> = messages(before).into_iter().map(|(name, _)| name).collect();
        let new = messages(now).into_iter().filter(|(name, _)| !known.contains(name));
        step.messages
            .extend(new.filter_map(|(_, json)| serde_json::from_str::<Message>(json.get()).ok()));
    }
    if let Some((before, now)) = change("files") {
        let before = files(before);
        for (name, json) in files(now) {
            let is_new = before.get(&name).is_none_or(|old| old.get() != json.get());
            let file = is_new.then(|| serde_json::from_str::<Value>(json.get()).ok()).flatten();
            if let Some(bytes) = file.as_ref().and_then(File::bytes_in_state) {
                step.files.push((name.replace(char::is_control, "_"), bytes.into()));
            }
        }
    }
    if let Some((_, now)) = change("structured_response") {
        step.data =
            serde_json::from_str(now).ok().filter(|data: &Value| !data.is_null()).map(Into::into);
    }
}
