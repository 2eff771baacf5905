//! Tasks of tasks: noting that a thread has them, adding up their usage, and stopping them with it.

use std::{
    collections::HashSet,
    pin::pin,
    sync::{Arc, atomic::Ordering},
};

use asyncagent_core::{JsonMap, Lineage, Status, ThreadId, Usage};
use futures::{TryStreamExt, future::join_all};

use crate::{
    Server, ServerError, Thread, ThreadQuery,
    engine::{outlast_store, worker::Worker},
    store::Op,
    thread::Orphans,
};

/// The metadata key of the run that spawned a child.
pub const SPAWNED_BY: &str = "parent_run_id";

/// A parent that is at work in this process.
pub struct Parent(ThreadId, Arc<Worker>);

impl Server {
    /// Marks the parent of a thread that is about to be made, if that parent is on this store. If it
    /// is a user's, it also gives the server to make the thread with, so that the child is theirs too.
    pub(crate) async fn adopt(
        &self,
        child: &JsonMap,
    ) -> Result<(Option<Self>, Option<Parent>), ServerError> {
        let Some(id) = child.get(Lineage::PARENT).and_then(|id| id.as_str()).map(ThreadId::from)
        else {
            return Ok((None, None));
        };
        let worker = self.engine.worker(&id);
        let parent = match &worker {
            Some(worker) => Some(worker.thread.lock().clone()).filter(|it| self.may_see(it)),
            None => self.thread_if_any(&id).await?,
        };
        let Some(parent) = parent else { return Ok((None, None)) };
        let is_unmarked = match &worker {
            Some(worker) => !worker.has_children.load(Ordering::Relaxed),
            None => {
                !parent.has_children && child.get(Lineage::DEPTH).is_some_and(|depth| depth != 1)
            }
        };
        if is_unmarked
            && let Err(error @ (ServerError::Store(_) | ServerError::Stopped)) =
                self.write(&id, Op::Adopt).await
        {
            return Err(error);
        }
        worker.iter().for_each(|worker| worker.has_children.store(true, Ordering::Relaxed));
        let maker =
            (self.user.is_none() && parent.user.is_some()).then(|| self.as_user_of(&parent));
        Ok((maker, worker.map(|worker| Parent(id, worker))))
    }

    /// A child whose launch was under way when its parent was stopped may have missed the sweep.
    pub(crate) async fn stop_if_late(&self, Parent(id, worker): Parent, child: &ThreadId) {
        let is_over = |parent: Arc<Thread>| {
            let is_cut_short = parent
                .last
                .as_ref()
                .is_some_and(|run| run.status.is_terminal() && run.status != Status::Success);
            parent.is_task() && parent.current.is_none() && is_cut_short
        };
        if worker.stop.is_cancelled()
            && self.engine.store.thread(&id).await.is_ok_and(|parent| parent.is_none_or(is_over))
        {
            let _ = Box::pin(self.cancel_thread(child)).await;
        }
    }

    /// The tokens that a conversation and all the tasks under it have taken, as far as this store
    /// has them. The conversation may be a program's own, which no store has.
    pub async fn tree_usage(&self, id: &ThreadId) -> Result<Usage, ServerError> {
        let own = self.thread_if_any(id).await?;
        let mut usage = own.map(|thread| thread.usage).unwrap_or_default();
        usage += self.usage_below(id).await?;
        Ok(usage)
    }

    pub(crate) async fn usage_below(&self, id: &ThreadId) -> Result<Usage, ServerError> {
        let (mut parents, mut visited) = (vec![id.clone()], HashSet::from([id.clone()]));
        let mut usage = Usage::default();
        while let Some(parent) = parents.pop() {
            let mut children = pin!(self.find(&ThreadQuery::children_of(&parent)).await?.read());
            while let Some(child) = children.try_next().await? {
                if visited.insert(child.id.clone()) {
                    usage += child.usage;
                    parents.extend(child.has_children.then(|| child.id.clone()));
                }
            }
        }
        Ok(usage)
    }

    /// Stops these tasks of a thread's, and all that are under them.
    pub(crate) async fn stop_orphans(
        &self,
        id: &ThreadId,
        orphans: &Orphans,
    ) -> Result<(), ServerError> {
        // A launch that its parent had begun may still be queued.
        outlast_store(|| self.flush()).await?;
        let mut first = ThreadQuery::children_of(id);
        if let Orphans::Of(run_id) = orphans {
            first.metadata.insert(SPAWNED_BY.into(), run_id.as_str().into());
        }
        let (mut queries, mut visited) = (vec![first], HashSet::from([id.clone()]));
        while let Some(query) = queries.pop() {
            let brief =
                |child: Arc<Thread>| (child.id.clone(), child.is_live(), child.has_children);
            let find =
                || async { self.find(&query).await?.read().map_ok(brief).try_collect().await };
            let mut children: Vec<_> = outlast_store(find).await?;
            children.retain(|(id, ..)| visited.insert(id.clone()));
            let (live, ended): (Vec<_>, Vec<_>) =
                children.iter().partition(|(_, is_live, _)| *is_live);
            // Each of these stops its own.
            let stops =
                join_all(live.iter().map(|(id, ..)| outlast_store(|| self.cancel_thread(id))))
                    .await;
            if stops.contains(&Err(ServerError::Stopped)) {
                return Err(ServerError::Stopped);
            }
            queries.extend(
                ended
                    .iter()
                    .filter(|(.., has_children)| *has_children)
                    .map(|(id, ..)| ThreadQuery::children_of(id)),
            );
        }
        Ok(())
    }
}
