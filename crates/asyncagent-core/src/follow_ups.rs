use std::{collections::BTreeSet, sync::Arc};

use serde::{Deserialize, Serialize};
use uuid::Uuid;

/// The bytes that are kept. A record is written whole at each change, so it can't grow for ever.
const ROOM: usize = 128 << 10;
/// About what an entry takes besides its text.
const OVERHEAD: usize = 64;

/// The first instructions that a task was given after its launch, each with its run's number and key.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct FollowUps(Option<Arc<BTreeSet<Entry>>>);

type Entry = (u32, Uuid, Arc<str>);

impl FollowUps {
    pub fn is_empty(&self) -> bool {
        self.0.is_none()
    }

    pub fn iter(&self) -> impl Iterator<Item = &Entry> {
        self.0.iter().flat_map(|entries| entries.iter())
    }

    /// Whether none has been left out for want of room.
    pub fn is_whole(&self) -> bool {
        self.iter().map(size).sum::<usize>() <= ROOM
    }

    /// Marks follow-ups as not to be given again, with an empty entry that sorts just before each.
    pub fn strike(&mut self, is_void: impl Fn(Uuid) -> bool) {
        let void = self.iter().filter(|(_, key, _)| is_void(*key));
        let marks: Vec<_> = void.map(|(number, key, _)| (*number, *key, "".into())).collect();
        if !marks.is_empty() {
            self.extend(marks);
        }
    }

    /// The texts in order, but for those that are struck.
    pub fn standing(&self) -> Vec<Arc<str>> {
        let mut seen = BTreeSet::new();
        let first_of_each = self.iter().filter(|(_, key, _)| seen.insert(*key));
        first_of_each.map(|(.., text)| text.clone()).filter(|text| !text.is_empty()).collect()
    }

    /// Keeps entries up to the one that passes the room, which gives the same in any order of merges.
    pub fn extend(&mut self, more: impl IntoIterator<Item = Entry>) {
        let (all, mut used) = (self.iter().cloned().chain(more).collect::<BTreeSet<_>>(), 0);
        let fits = |entry: &Entry| {
            let has_room = used <= ROOM;
            used += size(entry);
            has_room
        };
        let kept: BTreeSet<_> = all.into_iter().take_while(fits).collect();
        self.0 = (!kept.is_empty()).then(|| kept.into());
    }
}

fn size((.., text): &Entry) -> usize {
    text.len() + OVERHEAD
}
