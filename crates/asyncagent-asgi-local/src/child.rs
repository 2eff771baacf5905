//! The children of a plain graph.

use std::sync::Arc;

use asyncagent_core::{
    Content, Launch, Lineage, Message, Observation, Question, RunId, RunRequest, Status, ThreadId,
    Uuid,
};
use futures::{FutureExt, future::BoxFuture};
use serde::{Serialize, de::DeserializeOwned};
use serde_json::Value;

use crate::{
    GraphError, NewRun, Run, RunContext, ServerError, engine::outlast_store, tree::SPAWNED_BY,
};

/// How deep children may nest, which ends a graph that spawns itself for ever.
const MAX_DEPTH: u32 = 16;

/// A task that a graph has [spawned](RunContext::spawn).
///
/// Awaiting it gives its result. Its failure is then the error, and its question is asked in turn,
/// with the answer passed down. Dropping it stops nothing.
#[derive(Clone)]
pub struct Child {
    parent: RunContext,
    thread_id: ThreadId,
    run_id: RunId,
}

impl RunContext {
    /// Starts a graph of this server as a child, with this run's context and trace.
    ///
    /// `key` names it within this run. When the graph starts again, after a crash or a question,
    /// the same key gives the same child. If this run is cancelled, replaced, fails or times out,
    /// its children are stopped. They count towards the `max_tasks` that it was launched under.
    pub async fn spawn(
        &self,
        key: &str,
        graph_id: &str,
        input: impl Into<Content>,
    ) -> Result<Child, ServerError> {
        self.spawn_message(key, graph_id, Message::human(input)).await
    }

    /// Like [`spawn`](Self::spawn), with a struct as the child's [input](Self::input).
    pub async fn spawn_with(
        &self,
        key: &str,
        graph_id: &str,
        input: impl Serialize,
    ) -> Result<Child, GraphError> {
        let Value::Object(input) = serde_json::to_value(input)? else {
            return Err("a child's input must be a struct or a map".into());
        };
        Ok(self.spawn_message(key, graph_id, Message::human("").with_input(input)).await?)
    }

    async fn spawn_message(
        &self,
        key: &str,
        graph_id: &str,
        input: Message,
    ) -> Result<Child, ServerError> {
        let lineage = Lineage::under(self.thread_id(), Lineage::read(self.metadata()).as_ref());
        if lineage.task_depth > MAX_DEPTH {
            return Err(ServerError::Limit {
                name: "depth of children",
                limit: MAX_DEPTH as usize,
            });
        }
        let origin = self.run().origin();
        let name = |what: &str| {
            Uuid::new_v5(
                &Uuid::NAMESPACE_OID,
                format!("{what} {:?} {origin:?} {key}", self.thread_id()).as_bytes(),
            )
        };
        let request = RunRequest::with_key(name("run"), graph_id, vec![input]);
        let mut launch = Launch::on(name("thread").into(), request);
        launch.metadata = lineage.to_metadata(graph_id);
        launch.metadata.insert(SPAWNED_BY.into(), origin.as_str().into());
        let Launch { thread_id, metadata, run: request, .. } = launch.described();

        let mut run = NewRun::new(graph_id, request.messages);
        (run.id, run.new_thread, run.max_tasks) =
            (Some(request.key.into()), Some(metadata), self.thread().max_tasks);
        (run.settings.context, run.settings.trace) = (self.context().clone(), self.trace().clone());
        let server = self.server();
        if self.is_stopped() {
            return Err(ServerError::Replaced);
        }
        let run_id = outlast_store(|| server.create_run(&thread_id, run.clone())).await?.id.clone();
        if self.run().work.retries > 0 {
            // A child that the failure cut short, or that caused it, gets another try too.
            let mut retry = NewRun::retrying(graph_id);
            retry.id = Some(name(&format!("retry {}", self.run().work.retries)).into());
            match outlast_store(|| server.create_run(&thread_id, retry.clone())).await {
                Ok(_) | Err(ServerError::NothingToRetry) => {}
                Err(error) => return Err(error),
            }
        }
        Ok(Child { parent: self.clone(), thread_id, run_id })
    }
}

impl Child {
    /// Its task's id.
    pub fn id(&self) -> &ThreadId {
        &self.thread_id
    }

    /// Waits until it has ended or asks a person, whatever the outcome. The parent holds no slot
    /// meanwhile.
    pub async fn join(&self) -> Result<Observation, ServerError> {
        match async { self.observe(&self.last_run().await?).await }.await {
            Err(ServerError::Damaged(why)) => Ok(Observation::failure(why)),
            seen => seen,
        }
    }

    /// Stops it.
    pub async fn cancel(&self) -> Result<(), ServerError> {
        let server = self.parent.server();
        outlast_store(|| server.cancel_thread(&self.thread_id)).await
    }

    async fn observe(&self, run: &Arc<Run>) -> Result<Observation, ServerError> {
        let server = self.parent.server();
        outlast_store(|| server.observe(run)).await
    }

    /// Follows it through any answers and follow-ups.
    async fn last_run(&self) -> Result<Arc<Run>, ServerError> {
        let (server, mut run_id) = (self.parent.server(), self.run_id.clone());
        self.parent
            .idle(async {
                loop {
                    let run = outlast_store(|| server.join(&self.thread_id, &run_id)).await?;
                    match &run.next_run {
                        Some(next) => run_id = next.clone(),
                        None => return Ok(run),
                    }
                }
            })
            .await
    }

    async fn relay(&self, asker: &Run, question: &Question) -> Result<(), GraphError> {
        let value = self.parent.ask(question.relayed_for(self.thread_id.as_str()))?;
        let run = NewRun::answering(asker.graph_id.clone(), value).for_question(&question.id);
        let server = self.parent.server();
        match outlast_store(|| server.create_run(&self.thread_id, run.clone())).await {
            Ok(_) | Err(ServerError::NoQuestion) => Ok(()),
            Err(error) => Err(error.into()),
        }
    }

    /// Like awaiting it, for its result's data as a `T`.
    pub async fn data<T: DeserializeOwned>(&self) -> Result<T, GraphError> {
        let data = self
            .success()
            .await?
            .data
            .ok_or_else(|| format!("its child {} gave no data", self.thread_id))?;
        T::deserialize(&*data).map_err(|error| {
            format!("the data of its child {} doesn't fit: {error}", self.thread_id).into()
        })
    }

    async fn success(&self) -> Result<Observation, GraphError> {
        loop {
            let run = self.last_run().await?;
            match (&run.status, &run.question) {
                (Status::Success, _) => return Ok(self.observe(&run).await?),
                (Status::Waiting, Some(question)) => self.relay(&run, question).await?,
                (status, _) => {
                    let why =
                        run.error.as_ref().map(|error| format!(": {error}")).unwrap_or_default();
                    return Err(format!(
                        "its child `{}` ({}) ended as {status}{why}",
                        run.graph_id, self.thread_id
                    )
                    .into());
                }
            }
        }
    }
}

impl IntoFuture for Child {
    type Output = Result<Content, GraphError>;
    type IntoFuture = BoxFuture<'static, Self::Output>;

    fn into_future(self) -> Self::IntoFuture {
        async move { Ok(self.success().await?.result_or_data().unwrap_or_default()) }.boxed()
    }
}
