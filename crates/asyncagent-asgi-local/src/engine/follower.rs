//! Does for other processes' writes what the committer does for ours.

use std::{
    collections::HashMap,
    sync::{Arc, Weak},
};

use asyncagent_core::ThreadId;

use super::{Engine, outlast_store};
use crate::{
    Server, ServerError, Thread, ThreadQuery,
    store::{ForeignChanges, Store},
};

pub async fn follow_forever(engine: Weak<Engine>, store: Arc<dyn Store>) {
    loop {
        let changes = store.foreign_changes().await;
        let Some(engine) = engine.upgrade() else { return };
        // A claim that we are committing may be what they took back, and has no worker yet.
        if engine.committing.try_lock().is_err() {
            tokio::spawn(check_workers_after_commit(engine.clone(), changes.clone()));
        }
        let thread_ids = changed(&engine, &changes);
        let Ok(threads) = check_workers(&engine, &thread_ids).await else { return };
        for thread_id in &thread_ids {
            let thread = threads.get(thread_id);
            engine.causes.drop_spent(thread_id, thread.map(|thread| &**thread));
            if let Some((graph_id, need)) = thread.and_then(|thread| thread.unmet_need())
                && let Ok(hosted) = engine.graph(graph_id)
            {
                hosted.look_for(&engine, need);
            }
        }
        if changes == ForeignChanges::Unknown {
            engine.graphs.read().values().for_each(|hosted| hosted.look_for_work(&engine));
            engine.events.publish_gap();
        }
    }
}

fn changed(engine: &Engine, changes: &ForeignChanges) -> Vec<ThreadId> {
    match changes {
        ForeignChanges::Threads(thread_ids) => thread_ids.clone(),
        ForeignChanges::Unknown => engine.workers.lock().keys().cloned().collect(),
    }
}

async fn check_workers_after_commit(engine: Arc<Engine>, changes: ForeignChanges) {
    let between_commits = engine.committing.lock().await;
    let mut thread_ids = changed(&engine, &changes);
    thread_ids.retain(|thread_id| engine.worker(thread_id).is_some());
    drop(between_commits);
    if !thread_ids.is_empty() {
        engine.draining.run_until_cancelled(check_workers(&engine, &thread_ids)).await;
    }
}

/// Reads the threads, stops the workers that no longer own theirs, and tells subscribers.
async fn check_workers(
    engine: &Arc<Engine>,
    thread_ids: &[ThreadId],
) -> Result<HashMap<ThreadId, Arc<Thread>>, ServerError> {
    // Workers are picked before the read, so that a newer one isn't judged by old news.
    let workers: Vec<_> =
        thread_ids.iter().filter_map(|id| Some((id, engine.worker(id)?))).collect();
    let server = Server::of(engine);
    let query = ThreadQuery { ids: Some(thread_ids.to_vec()), ..ThreadQuery::default() };
    let threads = outlast_store(|| server.search(&query)).await?;
    let threads: HashMap<_, _> =
        threads.into_iter().map(|thread| (thread.id.clone(), thread)).collect();
    for (thread_id, worker) in workers {
        let thread = threads.get(thread_id);
        worker.stop_unless_owned_by(thread.and_then(|thread| thread.owner()));
        // Another node may have queued a steer for it.
        let mut known = worker.thread.lock();
        if let Some(thread) =
            thread.filter(|it| it.run_count > known.run_count && !worker.stop.is_cancelled())
        {
            *known = thread.clone();
        }
    }
    for thread_id in thread_ids {
        let thread = threads.get(thread_id);
        let runs = thread.iter().flat_map(|thread| thread.last.iter().chain(&thread.current));
        let user = thread.and_then(|thread| thread.user.as_ref());
        engine.events.publish((thread_id, user), thread, runs, || {});
    }
    // A deleted or damaged thread leaves no run to name.
    if thread_ids.iter().any(|id| !threads.contains_key(id)) {
        engine.events.publish_gap();
    }
    Ok(threads)
}
