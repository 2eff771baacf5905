//! Finds workers for the threads that didn't get one when their need arose.

use std::{
    sync::{Arc, Weak, atomic::Ordering},
    time::Duration,
};

use futures::future::join_all;
use tokio::sync::Notify;

use super::{Engine, hosted::Hosted};
use crate::{
    ServerError,
    store::{Need, Op, StoreError},
};

/// The most threads that one graph claims before the next graph has a turn.
const BATCH: usize = 256;

pub async fn dispatch_forever(engine: Weak<Engine>, wanted: Arc<Notify>) {
    for round in 0_usize.. {
        wanted.notified().await;
        let Some(engine) = engine.upgrade() else { return };
        let mut graphs: Vec<_> = engine.graphs.read().values().cloned().collect();
        // Taking turns to go first keeps one graph's backlog from starving another's.
        let first = round.checked_rem(graphs.len()).unwrap_or(0);
        graphs.sort_by(|a, b| a.id.cmp(&b.id));
        graphs.rotate_left(first);
        for hosted in graphs.iter().filter(|hosted| !hosted.is_left()) {
            for need in [Need::Run, Need::Standby] {
                if let Err(error) = dispatch(&engine, hosted, need).await {
                    if let ServerError::Damaged(_) = error {
                        return tracing::error!(%error, "the store has failed");
                    }
                    tracing::warn!(%error, "queued work can't be started yet");
                    tokio::time::sleep(Duration::from_millis(250)).await;
                    hosted.look_for_work(&engine);
                }
            }
        }
    }
}

async fn dispatch(
    engine: &Arc<Engine>,
    hosted: &Arc<Hosted>,
    need: Need,
) -> Result<(), ServerError> {
    let backlog = hosted.backlog(need);
    let room = match need {
        Need::Standby => BATCH,
        _ => hosted.room(engine).min(BATCH),
    };
    // The flag is lowered before the read, so work that arrives meanwhile raises it again.
    if room == 0 || !backlog.swap(false, Ordering::SeqCst) {
        return Ok(());
    }
    let after = hosted.last_served.lock().clone();
    let threads = engine.store.unclaimed(&hosted.id, need, &after, room).await?;
    let claims: Vec<_> = threads
        .iter()
        .map_while(|(thread_id, _)| {
            let offer = match need {
                Need::Standby => hosted.offer(engine, None),
                _ => hosted.try_offer(engine)?,
            };
            let op = Op::Claim { worker: offer.owner, graph_id: hosted.id.clone(), need };
            Some(engine.submit(thread_id, op, Some(offer)))
        })
        .collect();

    let more = threads.len() == room || claims.len() < threads.len();
    if need == Need::Run {
        if let Some((_, user)) = threads[..claims.len()].last() {
            hosted.last_served.lock().clone_from(user);
        }
        let left =
            |queued: usize| Some(if more { queued.saturating_sub(claims.len()).max(1) } else { 0 });
        let _ = hosted.queued.fetch_update(Ordering::Relaxed, Ordering::Relaxed, left);
    }
    if more {
        hosted.look_for(engine, need);
    }
    let failed = |outcome| match outcome {
        Err(error @ ServerError::Store(_)) => Some(error),
        // That thread has left the queue, and the others can be tried again.
        Err(ServerError::Damaged(why)) => Some(StoreError::new(why).into()),
        _ => None,
    };
    join_all(claims).await.into_iter().find_map(failed).map_or(Ok(()), Err)
}
