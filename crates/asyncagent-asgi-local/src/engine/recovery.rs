//! Takes over from processes that died, and follows those that are alive.
//!
//! When a process dies, nothing says which of its runs was the cause. So runs that have been
//! through two crashes without progress restart one after another, the latest to have started
//! going first. The culprit is soon the only suspect at work, and only such a run is ever failed.

use std::{
    cmp::Reverse,
    collections::HashMap,
    sync::{Arc, Weak},
    time::Duration,
};

use futures::future::join_all;
use tokio::{
    sync::Notify,
    time::{sleep, timeout},
};

use super::{Engine, outlast_store};
use crate::{
    ServerError, Thread, ThreadQuery,
    store::{Exit, ForeignChanges, Need, NodeId, Op, Store},
};

/// Releases the threads of nodes that are gone.
pub async fn release_abandoned(engine: &Engine) -> Result<(), ServerError> {
    let threads = engine.store.abandoned().await?;
    let claims = || threads.iter().filter_map(|thread| Some((thread, thread.claim?.owner)));
    let is_suspect = |thread: &Thread| matches!(thread.need(), Some((_, Need::Suspect)));
    let mut suspects = HashMap::<NodeId, usize>::new();
    for (thread, owner) in claims() {
        *suspects.entry(owner.node).or_default() += usize::from(is_suspect(thread));
    }
    let releases = claims().map(|(thread, owner)| {
        let exit = Exit::Crash { prime_suspect: is_suspect(thread) && suspects[&owner.node] == 1 };
        engine.submit(&thread.id, Op::Release { owner, exit }, None)
    });
    for outcome in join_all(releases).await {
        // Any other refusal means that another node got there first.
        if let Err(error @ ServerError::Store(_)) = outcome {
            return Err(error);
        }
    }
    Ok(())
}

pub async fn try_suspects_forever(engine: Weak<Engine>, wanted: Arc<Notify>) {
    loop {
        wanted.notified().await;
        // Graphs are registered one by one, and the order of trial is chosen among them all.
        sleep(Duration::from_millis(250)).await;
        let Some(engine) = engine.upgrade() else { return };
        let _ = outlast_store(|| start_in_turn(&engine)).await;
    }
}

async fn start_in_turn(engine: &Engine) -> Result<(), ServerError> {
    let graphs: Vec<_> = engine.graphs.read().values().cloned().collect();
    let mut suspects = Vec::new();
    for hosted in &graphs {
        let threads = engine.store.unclaimed(&hosted.id, Need::Suspect, usize::MAX).await?;
        suspects
            .extend(threads.iter().filter_map(|thread| Some((thread.current.clone()?, hosted))));
    }
    suspects.sort_by_key(|(run, _)| Reverse((run.crashes, run.updated_at)));
    // The trial doubles with each crash, so that it ends up longer than the culprit takes.
    let crashes = suspects.first().map_or(0, |(run, _)| run.crashes.min(20));
    let head_start = Duration::from_millis(500 << crashes).div_f64(suspects.len().max(1) as f64);

    for (run, hosted) in suspects {
        let mut changes = engine.events.subscribe(&run.thread_id);
        let offer = hosted.offer(engine, hosted.slot(engine).await);
        let op =
            Op::Claim { worker: offer.owner, graph_id: hosted.id.clone(), need: Need::Suspect };
        if let Err(error @ ServerError::Store(_)) =
            engine.submit(&run.thread_id, op, Some(offer)).await
        {
            return Err(error);
        }
        let cleared = async {
            while let Ok(Some(thread)) = engine.store.thread(&run.thread_id).await
                && matches!(thread.need(), Some((_, Need::Suspect)))
            {
                changes.changed().await;
            }
        };
        let _ = timeout(head_start, cleared).await;
    }
    Ok(())
}

pub async fn sweep_forever(engine: Weak<Engine>, interval: Duration) {
    loop {
        sleep(interval).await;
        let Some(engine) = engine.upgrade() else { return };
        if let Err(error) = release_abandoned(&engine).await {
            tracing::warn!(%error, "abandoned work can't be taken over yet");
        }
    }
}

/// Does for other processes' writes what the committer does for ours.
pub async fn follow_forever(engine: Weak<Engine>, store: Arc<dyn Store>) {
    loop {
        let changes = store.foreign_changes().await;
        let Some(engine) = engine.upgrade() else { return };
        let (thread_ids, complete) = match changes {
            ForeignChanges::Threads(thread_ids) => (thread_ids, true),
            ForeignChanges::Unknown => (engine.workers.lock().keys().cloned().collect(), false),
        };
        // Workers are picked before the read, so that a newer one isn't judged by old news.
        let workers: HashMap<_, _> = thread_ids.iter().map(|id| (id, engine.worker(id))).collect();
        let query = ThreadQuery { ids: Some(thread_ids.clone()), ..ThreadQuery::default() };
        let Ok(threads) = outlast_store(|| async { Ok(store.search(&query).await?) }).await else {
            return;
        };
        let mut threads: HashMap<_, _> =
            threads.into_iter().map(|thread| (thread.id.clone(), thread)).collect();
        for (thread_id, worker) in workers {
            let thread = threads.remove(thread_id);
            if let Some(worker) = worker {
                worker.stop_unless_owned_by(
                    thread.as_ref().and_then(|thread| Some(thread.claim?.owner)),
                );
            }
            let runs = thread.iter().flat_map(|thread| thread.last.iter().chain(&thread.current));
            runs.clone()
                .filter(|run| run.started_at.is_some())
                .for_each(|run| _ = engine.causes.lock().remove(&run.id));
            engine.events.publish(thread_id, runs);
            if let Some((graph_id, need)) = thread.as_ref().and_then(|thread| thread.unmet_need())
                && let Ok(hosted) = engine.graph(graph_id)
            {
                hosted.look_for(&engine, need);
            }
        }
        if !complete {
            engine.graphs.read().values().for_each(|hosted| hosted.look_for_work(&engine));
            engine.events.publish_gap();
        }
    }
}
