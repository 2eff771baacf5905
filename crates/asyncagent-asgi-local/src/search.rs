//! Finding threads and runs, and pruning, in memory for a page of small records.

use std::{sync::Arc, time::Duration};

use asyncagent_core::{ThreadId, Timestamp, clock};
use futures::{Stream, StreamExt, TryStreamExt, stream};

use crate::{
    Run, RunQuery, Server, ServerError, Thread, ThreadQuery,
    engine::unless_damaged,
    store::{Found, FoundRun, Op},
};

type Result<T> = std::result::Result<T, ServerError>;

/// How many threads a prune looks at together, and how many of them may be large.
const PRUNE_PAGE: usize = 1000;
const LARGE_AT_ONCE: usize = 4;

/// The results of a search. Large ones are read one at a time, as they are asked for.
pub struct Results<T> {
    server: Server,
    found: Vec<T>,
}

impl<T> Results<T> {
    /// How many the search found.
    pub fn count(&self) -> usize {
        self.found.len()
    }
}

impl Results<Found<Thread>> {
    /// Their ids.
    pub fn ids(&self) -> impl Iterator<Item = &ThreadId> {
        self.found.iter().map(Found::id)
    }

    /// The threads, but for any that has since been deleted or can't be read.
    pub fn read(self) -> impl Stream<Item = Result<Arc<Thread>>> + Send + 'static {
        let Self { server, found } = self;
        stream::iter(found).map(Ok).try_filter_map(move |found| server.clone().whole_thread(found))
    }
}

impl Results<FoundRun> {
    /// The runs, but for any that has since been deleted or can't be read.
    pub fn read(self) -> impl Stream<Item = Result<Arc<Run>>> + Send + 'static {
        let Self { server, found } = self;
        stream::iter(found).map(Ok).try_filter_map(move |found| server.clone().whole_run(found))
    }
}

impl Server {
    /// A thread, unless it is missing, damaged or another user's.
    pub(crate) async fn thread_if_any(&self, id: &ThreadId) -> Result<Option<Arc<Thread>>> {
        Ok(unless_damaged(self.engine.store.thread(id).await)?
            .filter(|thread| self.may_see(thread)))
    }

    async fn whole_thread(self, found: Found<Thread>) -> Result<Option<Arc<Thread>>> {
        match found {
            Found::Whole(thread) => Ok(Some(thread)),
            Found::Named(id) => self.thread_if_any(&id).await,
        }
    }

    async fn whole_run(self, found: FoundRun) -> Result<Option<Arc<Run>>> {
        match found {
            Found::Whole(run) => Ok(Some(run)),
            Found::Named((thread_id, id)) => {
                unless_damaged(self.engine.store.run(Some(&thread_id), &id).await)
            }
        }
    }

    /// The threads that match, to be read one by one.
    pub async fn find(&self, query: &ThreadQuery) -> Result<Results<Found<Thread>>> {
        Ok(Results {
            server: self.clone(),
            found: self.engine.store.search(&*self.scoped(query).await?).await?,
        })
    }

    /// The threads that match, all in memory at once.
    pub async fn search(&self, query: &ThreadQuery) -> Result<Vec<Arc<Thread>>> {
        self.find(query).await?.read().try_collect().await
    }

    /// How many threads match, on all pages.
    pub async fn count(&self, query: &ThreadQuery) -> Result<usize> {
        Ok(self.engine.store.count(&*self.scoped(query).await?).await?)
    }

    /// The runs that match, newest first, to be read one by one. A live run's progress is as of its start.
    pub async fn find_runs(&self, query: &RunQuery) -> Result<Results<FoundRun>> {
        let query = RunQuery { user: self.user_name().or(query.user.clone()), ..query.clone() };
        let found = match query.thread_id.as_ref().filter(|_| self.user.is_some()) {
            Some(id) if self.thread_if_any(id).await?.is_none() => Vec::new(),
            _ => self.engine.store.runs(&query).await?,
        };
        Ok(Results { server: self.clone(), found })
    }

    /// The same, all in memory at once.
    pub async fn runs(&self, query: &RunQuery) -> Result<Vec<Arc<Run>>> {
        self.find_runs(query).await?.read().try_collect().await
    }

    /// Deletes the threads that have been at rest for this long, and says how many. A thread
    /// that is live, has tasks of its own under way, or whose parent does, is kept.
    pub async fn prune(&self, idle_for: Duration) -> Result<usize> {
        self.require_operator("prune")?;
        let before = clock::now().checked_sub(idle_for).unwrap_or(Timestamp::MIN);
        let mut query = ThreadQuery {
            updated_before: Some(before),
            ascending: true,
            limit: Some(PRUNE_PAGE),
            ..Default::default()
        };
        let mut deleted = 0;
        loop {
            let found = self.engine.store.search(&query).await?;
            if found.is_empty() {
                return Ok(deleted);
            }
            let has_large = found.iter().any(|found| matches!(found, Found::Named(_)));
            let outcomes = stream::iter(found).map(|found| self.prune_one(found, before));
            let mut outcomes =
                outcomes.buffer_unordered(if has_large { LARGE_AT_ONCE } else { PRUNE_PAGE });
            while let Some(outcome) = outcomes.next().await {
                match outcome {
                    Ok(true) => deleted += 1,
                    Ok(false) | Err(ServerError::Damaged(_)) => query.offset += 1,
                    Err(ServerError::NoThread(_)) => {}
                    Err(error) => return Err(error),
                }
            }
        }
    }

    async fn prune_one(&self, found: Found<Thread>, before: Timestamp) -> Result<bool> {
        let thread = match found {
            Found::Whole(thread) => thread,
            Found::Named(id) => self.thread(&id).await?,
        };
        let is_at_work = |parent: Arc<Thread>| {
            parent.user == thread.user && (parent.standby || parent.is_live())
        };
        if let Some(parent) = thread.parent()
            && unless_damaged(self.engine.store.thread(&parent.into()).await)?
                .is_some_and(is_at_work)
        {
            return Ok(false);
        }
        Ok(self.write(&thread.id, Op::DeleteThread { idle_before: Some(before) }).await?.dirty)
    }
}
