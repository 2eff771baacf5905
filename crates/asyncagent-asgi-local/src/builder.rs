use std::sync::Arc;

use asyncagent_core::{TraceHeaders, WebhookSender};
use tokio::sync::{Notify, mpsc};

use crate::{
    Server, ServerError,
    engine::{
        Engine, SpanHook, committer, dispatcher, events::Events, follower, hosted, recovery,
        webhooks,
    },
    store::{MemoryStore, Store},
};

/// Sets up a [`Server`].
#[must_use]
pub struct ServerBuilder {
    store: Arc<dyn Store>,
    max_concurrent: usize,
    max_queued: usize,
    max_tasks_per_user: usize,
    tree_token_budget: Option<u64>,
    webhooks: Option<Arc<dyn WebhookSender>>,
    on_run_span: Option<Box<SpanHook>>,
}

impl ServerBuilder {
    pub(crate) fn new() -> Self {
        Self {
            store: Arc::new(MemoryStore::new()),
            max_concurrent: 100_000,
            max_queued: 1_000_000,
            max_tasks_per_user: 10_000,
            tree_token_budget: None,
            webhooks: None,
            on_run_span: None,
        }
    }

    /// Where to keep threads. The default is memory.
    pub fn store(self, store: impl Store) -> Self {
        Self { store: Arc::new(store), ..self }
    }

    /// How many graphs may run at once, at least 1. Further runs wait as `pending`. The default
    /// is 100,000, since a graph that awaits a model costs little.
    pub fn max_concurrent(self, max_concurrent: usize) -> Self {
        Self { max_concurrent, ..self }
    }

    /// How many runs of one graph may wait for a slot before more are refused. The default is a
    /// million.
    pub fn max_queued(self, max_queued: usize) -> Self {
        Self { max_queued, ..self }
    }

    /// How many live threads one [user](Server::as_user) may have. The default is 10,000.
    pub fn max_tasks_per_user(self, max_tasks_per_user: usize) -> Self {
        Self { max_tasks_per_user, ..self }
    }

    /// How many tokens a top-level conversation and all the tasks under it may take. Once they
    /// have, no run of theirs begins, and an agent makes no further model call. None by default.
    pub fn tree_token_budget(self, tokens: u64) -> Self {
        Self { tree_token_budget: Some(tokens), ..self }
    }

    /// What posts webhooks. Without one, a run with a webhook is refused.
    pub fn webhooks(self, sender: impl WebhookSender) -> Self {
        Self { webhooks: Some(Arc::new(sender)), ..self }
    }

    /// Ties runs into a distributed trace. `hook` gets each run's span, before it is entered, and
    /// its caller's headers. What it returns becomes [`RunContext::trace`](crate::RunContext::trace).
    pub fn on_run_span(
        self,
        hook: impl Fn(&tracing::Span, &TraceHeaders) -> TraceHeaders + Send + Sync + 'static,
    ) -> Self {
        Self { on_run_span: Some(Box::new(hook)), ..self }
    }

    /// Starts the server. Work left in the store resumes as its graphs are registered.
    pub async fn start(self) -> Result<Server, ServerError> {
        let server = self.spawn();
        recovery::release_abandoned(&server.engine).await?;
        Ok(server)
    }

    pub(crate) fn spawn(self) -> Server {
        let (requests, inbox) = mpsc::unbounded_channel();
        let engine = Arc::new(Engine {
            runtime: tokio::runtime::Handle::current(),
            store: self.store,
            graphs: Default::default(),
            left: Default::default(),
            slots: Arc::new(hosted::semaphore(self.max_concurrent)),
            max_queued: self.max_queued,
            max_tasks_per_user: self.max_tasks_per_user,
            tree_token_budget: self.tree_token_budget,
            workers: Default::default(),
            causes: Default::default(),
            on_run_span: self.on_run_span,
            committing: Default::default(),
            writing: Default::default(),
            events: Arc::new(Events::new()),
            stages: Arc::default(),
            requests,
            dispatch: Arc::default(),
            suspects: Arc::default(),
            webhooks_due: self.webhooks.as_ref().map(|_| Arc::new(Notify::new())),
            draining: Default::default(),
            stopped: Default::default(),
            failed: Default::default(),
            epochs: 0.into(),
        });
        let Engine { stopped, draining, dispatch, suspects, store, .. } = &*engine;
        engine.spawn_loop("writer", stopped, |weak| committer::commit_forever(weak, inbox));
        engine.spawn_loop("dispatcher", draining, |weak| {
            dispatcher::dispatch_forever(weak, dispatch.clone())
        });
        engine.spawn_loop("recovery", draining, |weak| {
            recovery::try_suspects_forever(weak, suspects.clone())
        });
        if let Some(interval) = store.sweep_interval() {
            engine.spawn_loop("sweeper", draining, |weak| recovery::sweep_forever(weak, interval));
            engine.spawn_loop("follower", draining, |weak| {
                follower::follow_forever(weak, store.clone())
            });
        }
        if let Some((sender, due)) = self.webhooks.zip(engine.webhooks_due.clone()) {
            engine.spawn_loop("webhook sender", draining, |weak| {
                webhooks::deliver_forever(weak, sender, due)
            });
        }
        Server::of(&engine)
    }
}
