//! The state of a graph that keeps its own: named texts, stored in pages.

use std::collections::{BTreeMap, BTreeSet};

use asyncagent_core::JsonMap;
use serde_json::{Value, value::RawValue};

use crate::{ServerError, StateWrite, Step};

/// The key of a thread's state that has the pages, as `NUMBER:NAME`.
const KEY: &str = "__documents__";
const PAGE: usize = 8 << 10;

/// How the names of the documents that readers are shown begin.
const VALUE: &str = "value/";
/// The key of a state that isn't an object.
const ROOT: &str = "__root__";
const PRIVATE: &str = "private";
const NEXT: &str = "next";

/// Named texts in a thread's state. A save writes only the pages that have changed, so a text
/// that grows at its end costs what it has grown by.
#[derive(Debug, Default)]
pub struct Documents {
    texts: BTreeMap<String, String>,
    /// For each that has changed since the last save: how many pages it had, and which differ.
    unsaved: BTreeMap<String, (usize, BTreeSet<usize>)>,
}

fn page(text: &str, number: usize) -> &str {
    let [start, end] = [number, number + 1].map(|it| text.floor_char_boundary(it * PAGE));
    &text[start..end]
}

fn page_count(text: &str) -> usize {
    text.len().div_ceil(PAGE)
}

impl Documents {
    /// Those in a thread's state, if its graph has saved any.
    pub fn read(state: &JsonMap) -> Option<Self> {
        let pages = state.get(KEY)?.as_object()?.iter().filter_map(|(entry, text)| {
            let (number, name) = entry.split_once(':')?;
            Some(((name, number.parse::<usize>().ok()?), text.as_str()?))
        });
        let mut documents = Self::default();
        for ((name, _), text) in BTreeMap::from_iter(pages) {
            documents.texts.entry(name.into()).or_default().push_str(text);
        }
        Some(documents)
    }

    /// A document. An empty one is the same as none.
    pub fn get(&self, name: &str) -> Option<&str> {
        self.texts.get(name).map(String::as_str)
    }

    /// The documents whose names begin with this, each with the rest of its name.
    pub fn under<'a>(&'a self, prefix: &'a str) -> impl Iterator<Item = (&'a str, &'a str)> {
        let later = self.texts.range(prefix.to_owned()..);
        later.map_while(move |(name, text)| Some((name.strip_prefix(prefix)?, text.as_str())))
    }

    /// Replaces a document, and gives what it was.
    pub fn set(&mut self, name: &str, text: impl Into<String>) -> String {
        let (text, before) = (text.into(), self.texts.remove(name).unwrap_or_default());
        let pages = 0..page_count(&text).max(page_count(&before));
        let differing = pages.filter(|number| page(&text, *number) != page(&before, *number));
        self.mark(name, &before, differing);
        self.texts.extend((!text.is_empty()).then(|| (name.into(), text)));
        before
    }

    /// Adds to the end of a document.
    pub fn append(&mut self, name: &str, more: &str) {
        let mut text = self.texts.remove(name).unwrap_or_default();
        self.mark(name, &text, text.len() / PAGE..(text.len() + more.len()).div_ceil(PAGE));
        text.push_str(more);
        self.texts.extend((!text.is_empty()).then(|| (name.into(), text)));
    }

    /// Removes those whose names begin with this, unless `keep` takes the rest of the name.
    pub fn retain(&mut self, prefix: &str, keep: impl Fn(&str) -> bool) {
        let spent = self.under(prefix).filter(|(rest, _)| !keep(rest));
        for name in Vec::from_iter(spent.map(|(rest, _)| format!("{prefix}{rest}"))) {
            self.set(&name, "");
        }
    }

    fn mark(&mut self, name: &str, before: &str, pages: impl Iterator<Item = usize>) {
        let mut pages = pages.peekable();
        if pages.peek().is_some() {
            let unsaved = self.unsaved.entry(name.into());
            unsaved.or_insert_with(|| (page_count(before), BTreeSet::new())).1.extend(pages);
        }
    }

    /// Whether anything has changed since the last [`save_with`](Self::save_with).
    pub fn is_unsaved(&self) -> bool {
        !self.unsaved.is_empty()
    }

    /// Adds the changes so far to a step, which must then be saved.
    pub fn save_with(&mut self, mut step: Step) -> Step {
        for (name, (stored, pages)) in std::mem::take(&mut self.unsaved) {
            for number in pages {
                let (key, entry) = (KEY.into(), format!("{number}:{name}"));
                match page(self.get(&name).unwrap_or_default(), number) {
                    "" if number < stored => step.removed_state.push((key, entry)),
                    "" => {}
                    text => {
                        step.state.push(StateWrite { key, entry, value: text.into(), shelf: None })
                    }
                }
            }
        }
        step
    }

    /// Sets the values that readers are shown as the thread's. `private` has the keys that are no
    /// part of a run's output. It gives those that changed, each with the JSON that it had.
    pub fn show(
        &mut self,
        values: &BTreeMap<String, Box<RawValue>>,
        private: &[String],
    ) -> BTreeMap<String, String> {
        self.retain(VALUE, |key| values.contains_key(key));
        self.set(PRIVATE, private.join("\n"));
        let set = |(key, json): (&String, &RawValue)| {
            let before = self.set(&format!("{VALUE}{key}"), json.get());
            (before != json.get()).then(|| (key.clone(), before))
        };
        values.iter().map(|(key, json)| (key, &**json)).filter_map(set).collect()
    }

    /// The JSON of one of the values that are [shown](Self::show).
    pub fn value(&self, key: &str) -> Option<&str> {
        self.get(&format!("{VALUE}{key}"))
    }

    /// The JSON of all of them, or of those in a run's output, and of any `more`.
    pub fn values(
        &self,
        only_output: bool,
        more: Option<(&str, Value)>,
    ) -> Result<Box<RawValue>, ServerError> {
        let private = self.get(PRIVATE).filter(|_| only_output).unwrap_or_default();
        let shown = self.under(VALUE).filter(|(key, _)| !private.lines().any(|it| it == *key));
        let more = more.map(|(key, value)| (key, value.to_string()));
        let all = shown.chain(more.iter().map(|(key, json)| (*key, json.as_str())));
        let json = match &Vec::from_iter(all)[..] {
            [(ROOT, json)] => (*json).to_owned(),
            all => {
                let fields = all.iter().map(|(key, json)| format!("{}:{json}", Value::from(*key)));
                format!("{{{}}}", Vec::from_iter(fields).join(","))
            }
        };
        RawValue::from_string(json).map_err(|error| {
            ServerError::Damaged(format!("a thread's values can't be read: {error}"))
        })
    }

    /// Says which nodes the graph stopped before.
    pub fn set_next(&mut self, nodes: &[String]) {
        self.set(NEXT, nodes.join("\n"));
    }

    /// The nodes that the graph stopped before, if it said.
    pub fn next(&self) -> Vec<String> {
        self.get(NEXT).unwrap_or_default().lines().map(String::from).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::store::set_state;

    #[test]
    fn what_is_saved_reads_back_and_an_append_writes_only_the_end() {
        let (mut random, mut documents) = (fastrand::Rng::with_seed(1), Documents::default());
        let mut state = JsonMap::new();
        for _ in 0..400 {
            for _ in 0..random.usize(1..4) {
                let length = [0, 1, PAGE / 3, PAGE, PAGE + 1][random.usize(..5)];
                let text = ["a", "é", "語"][random.usize(..3)].repeat(length);
                match (["a", "1:b"][random.usize(..2)], random.bool()) {
                    (name, true) => drop(documents.set(name, text)),
                    (name, false) => documents.append(name, &text),
                }
            }
            let step = documents.save_with(Step::default());
            for (key, entry) in step.removed_state {
                state[&key].as_object_mut().unwrap().remove(&entry);
            }
            step.state
                .into_iter()
                .for_each(|it| set_state(&mut state, &it.key, &it.entry, it.value));
            assert_eq!(Documents::read(&state).unwrap_or_default().texts, documents.texts);
        }
        documents.set("long", "a".repeat(100 * PAGE + 1));
        documents.save_with(Step::default());
        documents.set("long", "a".repeat(100 * PAGE + 2));
        assert_eq!(documents.save_with(Step::default()).state.len(), 1);
    }
}
