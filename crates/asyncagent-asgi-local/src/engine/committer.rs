//! The one task that writes.
//!
//! It also carries out each write's effects. Were that left to the caller, a caller dropped
//! between the commit and its reply would leave a run claimed and never started.

use std::sync::{Arc, Weak, atomic::Ordering};

use asyncagent_core::{ThreadId, clock};
use futures::TryFutureExt;
use tokio::sync::{mpsc, oneshot};

use super::{Engine, hosted::Offer, outlast_store, report, worker};
use crate::{
    ServerError,
    store::{Change, Exit, Need, Op, Owner},
};

/// The most operations in one transaction.
const BATCH: usize = 512;

type Reply = oneshot::Sender<Result<Change, ServerError>>;

pub struct Request {
    thread_id: ThreadId,
    op: Op,
    offer: Option<Offer>,
    reply: Reply,
}

impl Engine {
    /// Queues an operation at once. It is carried out even if the future is dropped.
    pub fn submit(
        self: &Arc<Self>,
        thread_id: &ThreadId,
        op: Op,
        offer: Option<Offer>,
    ) -> impl Future<Output = Result<Change, ServerError>> + use<> {
        let (reply, outcome) = oneshot::channel();
        // Dropping `reply`, as a closed channel does too, is reported below.
        match self.store.immediate() {
            Some(_) if self.stopped.is_cancelled() => {}
            // Handing it to the committer would cost more than the write.
            Some(store) => {
                let _in_order = self.writing.lock();
                let outcome = store.commit_one(thread_id.clone(), op, clock::now());
                let _ = reply.send(follow_up(self, thread_id, outcome, offer));
            }
            None => {
                drop(self.requests.send(Request { thread_id: thread_id.clone(), op, offer, reply }))
            }
        }
        async { outcome.await.unwrap_or(Err(ServerError::Stopped)) }
    }
}

pub async fn commit_forever(engine: Weak<Engine>, mut requests: mpsc::UnboundedReceiver<Request>) {
    let mut batch = Vec::new();
    while requests.recv_many(&mut batch, BATCH).await > 0 {
        let Some(engine) = engine.upgrade() else { return };
        let _committing = engine.committing.lock().await;
        let (ops, rest): (Vec<_>, Vec<_>) = batch
            .drain(..)
            .map(|Request { thread_id, op, offer, reply }| {
                ((thread_id.clone(), op), (thread_id, offer, reply))
            })
            .unzip();
        let outcomes = match engine.store.commit(ops, clock::now()).await {
            Ok(outcomes) => outcomes,
            Err(error) => vec![Err(error.into()); rest.len()],
        };
        for ((thread_id, offer, reply), outcome) in rest.into_iter().zip(outcomes) {
            let _ = reply.send(follow_up(&engine, &thread_id, outcome, offer));
        }
    }
}

fn follow_up(
    engine: &Arc<Engine>,
    thread_id: &ThreadId,
    outcome: Result<Change, ServerError>,
    offer: Option<Offer>,
) -> Result<Change, ServerError> {
    match (&outcome, offer) {
        (Ok(change @ Change { dirty: true, .. }), offer) => {
            carry_out(engine, thread_id, change, offer)
        }
        (Err(ServerError::Store(error)), Some(offer)) if error.in_doubt => {
            take_back(engine, thread_id.clone(), offer.owner)
        }
        (Err(ServerError::Damaged(_)), _) => give_up_if_damaged(engine, thread_id.clone()),
        _ => {}
    }
    outcome
}

/// No write can end the run of a thread that can't be read, so its watchers are told to look.
fn give_up_if_damaged(engine: &Arc<Engine>, thread_id: ThreadId) {
    let engine = engine.clone();
    tokio::spawn(async move {
        let read = outlast_store(|| engine.store.thread(&thread_id).err_into()).await;
        if let Err(ServerError::Damaged(_)) = read {
            engine.worker(&thread_id).iter().for_each(|worker| worker.stop.cancel());
            engine.events.publish_gap();
        }
    });
}

/// A claim that may have been stored has no worker, and nobody else would take it from a live node.
fn take_back(engine: &Arc<Engine>, thread_id: ThreadId, owner: Owner) {
    let engine = engine.clone();
    tokio::spawn(async move {
        outlast_store(|| {
            engine.submit(&thread_id, Op::Release { owner, exit: Exit::Unstarted }, None)
        })
        .await
    });
}

fn carry_out(engine: &Arc<Engine>, thread_id: &ThreadId, change: &Change, offer: Option<Offer>) {
    let thread = change.thread.as_ref();
    let owner = thread.and_then(|thread| thread.owner());
    report::committed(change);
    let match_workers = || match (thread, offer) {
        (Some(thread), Some(offer)) if owner == Some(offer.owner) => {
            worker::spawn(engine, thread.clone(), &change.messages, offer);
        }
        _ => {
            if let Some(worker) = engine.worker(thread_id) {
                worker.stop_unless_owned_by(owner);
                if let Some(thread) = thread.filter(|_| owner == Some(worker.owner)) {
                    *worker.thread.lock() = thread.clone();
                }
            }
        }
    };
    engine.events.publish(
        (thread_id, change.user.as_ref()),
        thread,
        change.runs.iter().chain(&change.deleted_runs),
        match_workers,
    );

    if let Some((graph_id, need)) = thread.and_then(|thread| thread.unmet_need())
        && let Ok(hosted) = engine.graph(graph_id)
        && !hosted.is_left()
    {
        hosted.queued.fetch_add(usize::from(Need::Run.covers().contains(&need)), Ordering::Relaxed);
        hosted.look_for(engine, need);
    }
    if let Some(due) = engine.webhooks_due.as_ref().filter(|_| !change.webhooks.is_empty()) {
        due.notify_one();
    }
    for run in change.ended.iter().filter(|run| run.started_at.is_none()) {
        engine.causes.take(thread_id, |run_id| *run_id == run.id);
    }
}
