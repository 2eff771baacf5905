//! Searches for threads, which also spare a look at each run that is still going.

use std::{collections::HashSet, sync::atomic::Ordering};

use asyncagent_core::{ClientError, JsonMap, TaskRef, ThreadId};
use serde_json::{Value, json};

use super::{Dialect, Threaded};
use crate::wire;

/// The most rows that servers give in one page.
const PAGE: usize = 1000;
/// From this many runs on, one search for busy threads is cheaper than a look at each.
const BATCH_FROM: usize = 5;

impl<D: Dialect> Threaded<D> {
    /// The ids of the threads that a search finds, up to a number of pages.
    async fn search_ids(
        &self,
        mut query: JsonMap,
        max_pages: usize,
    ) -> Result<Vec<ThreadId>, ClientError> {
        let (mut found, mut seen) = (Vec::new(), HashSet::new());
        query.insert("limit".into(), PAGE.into());
        for page in 0..max_pages {
            query.insert("offset".into(), (page * PAGE).into());
            let request = self.http.post(&["threads", "search"])?.json(&json!(query));
            let Some(Value::Array(rows)) = self.http.optional(request).await? else {
                return Err(ClientError::Unsupported("search for threads"));
            };
            let wanted = rows
                .iter()
                .filter(|row| query.get("status").is_none_or(|status| row["status"] == *status));
            let before = found.len();
            found.extend(
                wanted
                    .filter_map(|row| wire::id(row, &["thread_id"]))
                    .map(ThreadId::from)
                    .filter(|id| seen.insert(id.clone())),
            );
            if rows.len() < PAGE || found.len() == before {
                break;
            }
        }
        Ok(found)
    }

    /// A search with the dialect's additions, unless this server refuses them.
    pub(super) async fn search_narrowly(
        &self,
        query: JsonMap,
        ids: &[&ThreadId],
        max_pages: usize,
    ) -> Result<Vec<ThreadId>, ClientError> {
        if !self.no_narrowing.load(Ordering::Relaxed) {
            let narrow = query.clone().into_iter().chain(self.dialect.narrowing(ids)).collect();
            match self.search_ids(narrow, max_pages).await {
                Err(ClientError::Http { status: 400 | 422, .. }) => {
                    self.no_narrowing.store(true, Ordering::Relaxed)
                }
                other => return other,
            }
        }
        self.search_ids(query, max_pages).await
    }

    pub(super) async fn busy(&self, tasks: &[TaskRef]) -> Result<HashSet<ThreadId>, ClientError> {
        if tasks.len() < BATCH_FROM || self.no_search.load(Ordering::Relaxed) {
            return Ok(HashSet::new());
        }
        let ids: Vec<_> = tasks.iter().map(|task| &task.thread_id).collect();
        let query = JsonMap::from_iter([("status".into(), "busy".into())]);
        match self.search_narrowly(query, &ids, tasks.len().div_ceil(PAGE) + 2).await {
            Ok(busy) => Ok(busy.into_iter().collect()),
            Err(error) if error.is_transient() => Err(error),
            Err(_) => {
                self.no_search.store(true, Ordering::Relaxed);
                Ok(HashSet::new())
            }
        }
    }
}
