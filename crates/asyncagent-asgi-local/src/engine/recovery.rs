//! Takes over from processes that died.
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

use super::{Engine, outlast_store, unless_damaged};
use crate::{
    ServerError,
    store::{Abandoned, Exit, Need, NodeId, Op},
};

/// Releases the threads of nodes that are gone.
pub async fn release_abandoned(engine: &Arc<Engine>) -> Result<(), ServerError> {
    let (threads, mut suspects) =
        (engine.store.abandoned().await?, HashMap::<NodeId, usize>::new());
    for owner in threads.iter().filter_map(|thread| thread.owner.filter(|_| thread.is_suspect)) {
        *suspects.entry(owner.node).or_default() += 1;
    }
    let releases = threads.iter().map(|Abandoned { thread_id, owner, is_suspect }| {
        // Any write has the store set aside one that can't be read.
        let owner = owner.unwrap_or_else(|| engine.new_owner());
        let exit = Exit::Crash { prime_suspect: *is_suspect && suspects[&owner.node] == 1 };
        engine.submit(thread_id, Op::Release { owner, exit }, None)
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

async fn start_in_turn(engine: &Arc<Engine>) -> Result<(), ServerError> {
    let graphs: Vec<_> = engine.graphs.read().values().cloned().collect();
    let mut suspects = Vec::new();
    for hosted in graphs.iter().filter(|hosted| !hosted.is_left()) {
        for (id, _) in engine.store.unclaimed(&hosted.id, Need::Suspect, "", usize::MAX).await? {
            let thread = unless_damaged(engine.store.thread(&id).await)?;
            suspects.extend(thread.and_then(|thread| Some((thread.current.clone()?, hosted))));
        }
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
        match release_abandoned(&engine).await {
            Ok(()) => {}
            Err(error @ ServerError::Damaged(_)) => {
                return tracing::error!(%error, "the store has failed");
            }
            Err(error) => tracing::warn!(%error, "abandoned work can't be taken over yet"),
        }
    }
}
