//! Searches. What matches is defined here; a store only narrows the candidates.

use std::{collections::HashSet, sync::Arc};

use asyncagent_core::{JsonMap, Lineage, Status, ThreadId, Timestamp};
use serde_json::Value;

use crate::{Run, Thread, ThreadStatus};

/// The order of a thread search.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum SortBy {
    /// By last change.
    #[default]
    UpdatedAt,
    /// By creation.
    CreatedAt,
    /// By id.
    Id,
}

/// Which threads to find. The default is all of them, latest changed first.
#[derive(Clone, Debug, Default)]
pub struct ThreadQuery {
    /// Metadata that a thread's must contain, at any depth.
    pub metadata: JsonMap,
    /// Only this user's or, if it is empty, the operator's.
    pub user: Option<Arc<str>>,
    /// Only these threads.
    pub ids: Option<Vec<ThreadId>>,
    /// Only this status.
    pub status: Option<ThreadStatus>,
    /// Only threads that last changed before this.
    pub updated_before: Option<Timestamp>,
    /// The order.
    pub sort_by: SortBy,
    /// Lowest first.
    pub ascending: bool,
    /// How many matches to skip.
    pub offset: usize,
    /// How many to return at most.
    pub limit: Option<usize>,
}

impl ThreadQuery {
    /// The tasks that one conversation started.
    pub fn children_of(parent: &ThreadId) -> Self {
        let metadata = JsonMap::from_iter([(Lineage::PARENT.into(), parent.as_str().into())]);
        Self { metadata, ..Self::default() }
    }

    /// The parent that the metadata asks for. Stores index it.
    pub fn parent(&self) -> Option<&str> {
        self.metadata.get(Lineage::PARENT)?.as_str()
    }

    /// Whether the thread is a match, `ids` aside: a store looks those up.
    pub fn matches(&self, thread: &Thread) -> bool {
        let wants_graph =
            self.metadata.contains_key("graph_id") || self.metadata.contains_key("assistant_id");
        let metadata = if wants_graph { thread.shown_metadata() } else { thread.metadata.clone() };
        self.user.as_deref().is_none_or(|user| thread.user_key() == user)
            && self.status.is_none_or(|status| thread.status() == status)
            && self.updated_before.is_none_or(|before| thread.updated_at < before)
            && contains_all(&metadata, &self.metadata)
    }

    /// How many of the candidates match, on all pages.
    pub(crate) fn count(&self, candidates: impl Iterator<Item = Arc<Thread>>) -> usize {
        candidates
            .filter(|thread| self.matches(thread))
            .map(|thread| thread.id.clone())
            .collect::<HashSet<_>>()
            .len()
    }

    /// The page of results, from candidates in any order.
    pub(crate) fn page(&self, candidates: impl Iterator<Item = Arc<Thread>>) -> Vec<Arc<Thread>> {
        let mut found: Vec<_> = candidates.filter(|thread| self.matches(thread)).collect();
        let time = |thread: &Thread| match self.sort_by {
            SortBy::UpdatedAt => Some(thread.updated_at),
            SortBy::CreatedAt => Some(thread.created_at),
            SortBy::Id => None,
        };
        found.sort_unstable_by(|a, b| (time(a), &a.id).cmp(&(time(b), &b.id)));
        found.dedup_by(|a, b| a.id == b.id);
        if !self.ascending {
            found.reverse();
        }
        found.into_iter().skip(self.offset).take(self.limit.unwrap_or(usize::MAX)).collect()
    }
}

/// Which runs to list, newest first.
#[derive(Clone, Debug, Default)]
pub struct RunQuery {
    /// Only this thread's.
    pub thread_id: Option<ThreadId>,
    /// Without `thread_id`, only those on this user's threads. A store looks that up.
    pub user: Option<Arc<str>>,
    /// Only this graph's.
    pub graph_id: Option<String>,
    /// Only these statuses.
    pub statuses: Option<Vec<Status>>,
    /// Metadata that a run's must contain.
    pub metadata: JsonMap,
    /// How many matches to skip.
    pub offset: usize,
    /// How many to return at most.
    pub limit: Option<usize>,
}

impl RunQuery {
    /// All the runs of one thread.
    pub fn on(thread_id: &ThreadId) -> Self {
        Self { thread_id: Some(thread_id.clone()), ..Self::default() }
    }

    /// Whether the run is a match, `thread_id` aside: a store looks that up.
    pub fn matches(&self, run: &Run) -> bool {
        self.graph_id.as_ref().is_none_or(|graph_id| **graph_id == *run.graph_id)
            && self.statuses.as_ref().is_none_or(|statuses| statuses.contains(&run.status))
            && contains_all(&run.settings.metadata, &self.metadata)
    }
}

fn contains_all(have: &JsonMap, want: &JsonMap) -> bool {
    want.iter().all(|(key, want)| have.get(key).is_some_and(|have| contains(have, want)))
}

fn contains(have: &Value, want: &Value) -> bool {
    match (have, want) {
        (Value::Object(have), Value::Object(want)) => contains_all(have, want),
        (Value::Array(have), Value::Array(want)) => {
            want.iter().all(|want| have.iter().any(|have| contains(have, want)))
        }
        _ => have == want,
    }
}
