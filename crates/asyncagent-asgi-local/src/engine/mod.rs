//! The machinery around the rules.
//!
//! Every write goes through the committer, which batches it, and then starts and stops workers
//! to match what was stored. The dispatcher finds threads that still need a worker.

pub mod causes;
pub mod committer;
pub mod dispatcher;
pub mod events;
pub mod follower;
pub mod hosted;
pub mod recovery;
pub mod report;
pub mod webhooks;
pub mod worker;

use std::{
    collections::{BTreeSet, HashMap},
    panic::AssertUnwindSafe,
    sync::{
        Arc, OnceLock, Weak,
        atomic::{AtomicU64, Ordering},
    },
    time::Duration,
};

use asyncagent_core::{ThreadId, TraceHeaders};
use backon::{ExponentialBuilder, Retryable};
use futures::FutureExt;
use parking_lot::{Mutex, RwLock};
use tokio::sync::{Notify, Semaphore, mpsc};
use tokio_util::sync::CancellationToken;

use self::{causes::Causes, committer::Request, events::Events, hosted::Hosted, worker::Worker};
use crate::{
    ServerError,
    live::Stages,
    store::{Owner, Store, StoreError},
};

pub type SpanHook = dyn Fn(&tracing::Span, &TraceHeaders) -> TraceHeaders + Send + Sync;

pub struct Engine {
    /// Where graphs run, whichever runtime their callers are on.
    pub runtime: tokio::runtime::Handle,
    pub store: Arc<dyn Store>,
    pub graphs: RwLock<HashMap<Arc<str>, Arc<Hosted>>>,
    /// The graphs whose work is left to other nodes, also if they are registered later.
    pub left: RwLock<BTreeSet<String>>,
    pub slots: Arc<Semaphore>,
    pub max_queued: usize,
    pub max_tasks_per_user: usize,
    pub tree_token_budget: Option<u64>,
    pub workers: Mutex<HashMap<ThreadId, Arc<Worker>>>,
    pub causes: Causes,
    pub on_run_span: Option<Box<SpanHook>>,
    /// Held from the start of a commit until its effects are carried out.
    pub committing: tokio::sync::Mutex<()>,
    /// The same for a store that commits at once.
    pub writing: Mutex<()>,
    pub events: Arc<Events>,
    pub stages: Arc<Stages>,
    pub requests: mpsc::UnboundedSender<Request>,
    pub dispatch: Arc<Notify>,
    pub suspects: Arc<Notify>,
    /// `None` if there is no sender.
    pub webhooks_due: Option<Arc<Notify>>,
    /// Cancelled when no more work may start.
    pub draining: CancellationToken,
    /// Cancelled when nothing more may be written.
    pub stopped: CancellationToken,
    /// The background loop that died, if one has.
    pub failed: OnceLock<&'static str>,
    pub epochs: AtomicU64,
}

impl Engine {
    pub fn new_owner(&self) -> Owner {
        Owner { node: self.store.node(), epoch: self.epochs.fetch_add(1, Ordering::Relaxed) }
    }

    pub fn graph(&self, graph_id: &str) -> Result<Arc<Hosted>, ServerError> {
        let hosted = self.graphs.read().get(graph_id).cloned();
        hosted.ok_or_else(|| ServerError::NoGraph {
            graph_id: graph_id.into(),
            known: self.graph_ids(),
        })
    }

    pub fn graph_ids(&self) -> Vec<String> {
        let mut ids: Vec<_> = self.graphs.read().keys().map(|id| id.to_string()).collect();
        ids.sort();
        ids
    }

    pub fn worker(&self, thread_id: &ThreadId) -> Option<Arc<Worker>> {
        self.workers.lock().get(thread_id).cloned()
    }

    /// Runs a background loop until the token is cancelled. A loop that holds the engine only while
    /// it works lets a forgotten server be freed. If it ends sooner, the engine takes no more work.
    pub fn spawn_loop<F>(
        self: &Arc<Self>,
        name: &'static str,
        until: &CancellationToken,
        body: impl FnOnce(Weak<Self>) -> F,
    ) where
        F: Future<Output = ()> + Send + 'static,
    {
        let (engine, work) = (Arc::downgrade(self), AssertUnwindSafe(body(Arc::downgrade(self))));
        let work = until.clone().run_until_cancelled_owned(work.catch_unwind());
        tokio::spawn(async move {
            work.await;
            if let Some(engine) = engine.upgrade().filter(|engine| !engine.draining.is_cancelled())
            {
                tracing::error!("the engine's {name} has died, so this server takes no more work");
                engine.failed.get_or_init(|| name);
                engine.draining.cancel();
                engine.events.publish_gap();
            }
        });
    }
}

impl Drop for Engine {
    fn drop(&mut self) {
        self.draining.cancel();
        self.stopped.cancel();
    }
}

/// For a caller that passes over what can't be read. The store has logged it.
pub fn unless_damaged<T>(read: Result<Option<T>, StoreError>) -> Result<Option<T>, ServerError> {
    read.or_else(|error| if error.is_lasting { Ok(None) } else { Err(error.into()) })
}

/// Repeats a call for as long as the store fails. Workers have no caller to hand the error to,
/// and giving up would strand their run.
pub async fn outlast_store<T, F>(call: impl FnMut() -> F) -> Result<T, ServerError>
where
    F: Future<Output = Result<T, ServerError>>,
{
    wait_out_store(Duration::MAX, call).await
}

/// Repeats a call while the store fails, until the pauses add up to `patience`.
pub async fn wait_out_store<T, F>(
    patience: Duration,
    call: impl FnMut() -> F,
) -> Result<T, ServerError>
where
    F: Future<Output = Result<T, ServerError>>,
{
    let backoff = ExponentialBuilder::new()
        .with_total_delay(Some(patience))
        .with_min_delay(Duration::from_millis(50))
        .with_max_delay(Duration::from_secs(2))
        .without_max_times();
    call.retry(backoff)
        .when(|error| matches!(error, ServerError::Store(_)))
        .notify(|error, _| {
            metrics::counter!("asyncagent_retries_total", "of" => "store").increment(1);
            tracing::warn!(%error, "retrying");
        })
        .await
}
