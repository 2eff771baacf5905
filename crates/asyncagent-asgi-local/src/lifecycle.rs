//! A server's health, and its end.

use std::{sync::Arc, time::Duration};

use futures::future::join_all;
use metrics::gauge;
use tokio::time::timeout;

use crate::{
    Server, ServerError,
    engine::{hosted::Hosted, worker::Worker},
    store::{Exit, Op, StoreError},
};

impl Server {
    /// Sets the gauges `asyncagent_runs_running` and `asyncagent_runs_queued`. Call it before
    /// metrics are read.
    pub async fn measure(&self) -> Result<(), ServerError> {
        let graphs: Vec<_> = self.engine.graphs.read().values().cloned().collect();
        for Hosted { id, .. } in graphs.iter().map(|hosted| &**hosted) {
            let runs_it = |worker: &&Arc<Worker>| worker.has_run && worker.hosted.id == *id;
            let running = self.engine.workers.lock().values().filter(runs_it).count();
            gauge!("asyncagent_runs_running", "graph" => id.clone()).set(running as f64);
            let queued = self.engine.store.count_queued(id).await?;
            gauge!("asyncagent_runs_queued", "graph" => id.clone()).set(queued as f64);
        }
        Ok(())
    }

    /// Succeeds if the server takes work, and its store answers within three seconds.
    pub async fn ready(&self) -> Result<(), ServerError> {
        let answer = timeout(Duration::from_secs(3), self.engine.store.thread(&"".into())).await;
        answer.map_err(|_| StoreError::new("it doesn't answer"))??;
        if self.is_stopping() { Err(ServerError::Stopped) } else { Ok(()) }
    }

    /// Whether a shutdown has begun.
    pub fn is_stopping(&self) -> bool {
        self.engine.draining.is_cancelled()
    }

    /// The background task whose death has stopped the server, if one has died.
    pub fn failure(&self) -> Option<&'static str> {
        self.engine.failed.get().copied()
    }

    /// Resolves once a shutdown has begun.
    pub fn stopping(&self) -> impl Future<Output = ()> + use<> {
        self.engine.draining.clone().cancelled_owned()
    }

    /// Stops every graph and hands its run back to the store, where it resumes from its last
    /// step on the next start, or in another process.
    pub async fn shutdown(&self) {
        self.stop_workers().await;
        // Claims that were on their way get a worker that never starts.
        let _ = self.flush().await;
        let workers = std::mem::take(&mut *self.engine.workers.lock());
        let release = |owner| Op::Release { owner, exit: Exit::Orderly };
        join_all(workers.iter().map(|(id, worker)| self.write(id, release(worker.owner)))).await;
        self.halt().await;
    }

    /// Stops as if the process had died, for testing recovery.
    pub async fn crash(&self) {
        self.halt().await;
    }

    async fn halt(&self) {
        self.engine.stopped.cancel();
        self.stop_workers().await;
        self.engine.workers.lock().clear();
        // A graph may hold a client of this server, which would keep both alive.
        self.engine.graphs.write().clear();
        self.engine.store.close().await;
    }

    async fn stop_workers(&self) {
        self.engine.draining.cancel();
        self.engine.events.publish_gap();
        let mut workers: Vec<_> = self.engine.workers.lock().values().cloned().collect();
        workers.sort_by_key(|worker| worker.owner.epoch);
        workers.iter().for_each(|worker| worker.stop.cancel());
        join_all(workers.iter().map(|worker| worker.stopped())).await;
    }
}
