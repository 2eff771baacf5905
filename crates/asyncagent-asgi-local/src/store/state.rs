//! One thread's state, for the memory store.

use std::collections::{BTreeMap, BTreeSet};

use asyncagent_core::JsonMap;
use serde_json::Value;

use super::StateQuery;
use crate::{Shelf, StateWrite};

/// A key, and an entry or a label under it.
type Pair = (String, String);

#[derive(Default)]
pub struct State {
    unshelved: BTreeMap<Pair, Value>,
    shelved: BTreeMap<Pair, (Shelf, Value)>,
    shelves: BTreeMap<Pair, BTreeSet<(i64, String)>>,
}

/// Sets `state[key][entry]`.
pub fn insert(state: &mut JsonMap, key: &str, entry: &str, value: Value) {
    state.entry(key).or_insert_with(|| JsonMap::new().into())[entry] = value;
}

impl State {
    pub fn remove(&mut self, name: &Pair) {
        self.unshelved.remove(name);
        if let Some((Shelf { label, place }, _)) = self.shelved.remove(name) {
            self.shelves
                .entry((name.0.clone(), label))
                .or_default()
                .remove(&(place, name.1.clone()));
        }
    }

    pub fn write(&mut self, StateWrite { key, entry, value, shelf }: StateWrite) {
        let name = (key.clone(), entry.clone());
        self.remove(&name);
        let Some(shelf) = shelf else { return drop(self.unshelved.insert(name, value)) };
        self.shelves.entry((key, shelf.label.clone())).or_default().insert((shelf.place, entry));
        self.shelved.insert(name, (shelf, value));
    }

    pub fn read(&self, query: StateQuery) -> JsonMap {
        let mut state = JsonMap::new();
        let mut add =
            |((key, entry), value): (&Pair, &Value)| insert(&mut state, key, entry, value.clone());
        match query {
            StateQuery::Unshelved => self.unshelved.iter().for_each(add),
            StateQuery::All => {
                let shelved = self.shelved.iter().map(|(name, (_, value))| (name, value));
                shelved.chain(&self.unshelved).for_each(add);
            }
            StateQuery::Named(key, entries) => {
                for name in entries.into_iter().map(|entry| (key.clone(), entry)) {
                    let shelved = self.shelved.get(&name).map(|(_, value)| value);
                    shelved
                        .or(self.unshelved.get(&name))
                        .into_iter()
                        .for_each(|value| add((&name, value)));
                }
            }
        }
        state
    }

    pub fn shelf(&self, key: &str, label: &str, limit: usize) -> (Vec<Value>, usize) {
        let Some(shelf) = self.shelves.get(&(key.into(), label.into())) else {
            return (Vec::new(), 0);
        };
        let value =
            |(_, entry): &(i64, String)| self.shelved[&(key.into(), entry.clone())].1.clone();
        (shelf.iter().rev().take(limit).map(value).collect(), shelf.len())
    }
}
