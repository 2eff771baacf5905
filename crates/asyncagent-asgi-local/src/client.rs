use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use async_trait::async_trait;
use asyncagent_core::{
    AsyncSubAgent, Client, ClientError, Entry, Features, Hint, JsonMap, Launch, Observation,
    Review, RunId, RunRequest, SpecError, TaskRef, ThreadId, UpdateStrategy, Uuid,
};
use futures::{StreamExt, stream::BoxStream};
use serde_json::Value;

use crate::{
    Answer, NewRun, Server, ServerError, Strategy, ThreadQuery, Webhook, engine::wait_out_store,
};

/// How long a launch or update waits for a store that is down, such as a database that restarts.
const PATIENCE: Duration = Duration::from_secs(90);

/// The [`Client`] of an in-process [`Server`].
#[derive(Clone)]
pub struct LocalClient {
    server: Server,
}

impl LocalClient {
    pub(crate) fn new(server: Server) -> Self {
        Self { server }
    }

    /// Adds a run to a task, as its user. A user may have taken the id of a task that was deleted,
    /// and that thread lacks the task's runs.
    async fn follow(&self, task: &TaskRef, run: NewRun) -> Result<RunId, ClientError> {
        let thread = wait_out_store(PATIENCE, || self.server.thread(&task.thread_id)).await?;
        if thread.user.is_none() || self.server.user().is_some() {
            return self.create(&task.thread_id, run).await;
        }
        let server = self.server.as_user_of(&thread);
        wait_out_store(PATIENCE, || server.run(&task.thread_id, &task.run_id)).await?;
        Self { server }.create(&task.thread_id, run).await
    }

    async fn create(&self, thread_id: &ThreadId, run: NewRun) -> Result<RunId, ClientError> {
        let in_doubt = AtomicBool::new(false);
        let attempt = || async {
            self.server.create_run(thread_id, run.clone()).await.inspect_err(|error| {
                let doubt = matches!(error, ServerError::Store(error) if error.in_doubt);
                in_doubt.fetch_or(doubt, Ordering::Relaxed);
            })
        };
        match wait_out_store(PATIENCE, attempt).await {
            Err(error @ (ServerError::Store(_) | ServerError::Stopped))
                if in_doubt.load(Ordering::Relaxed) =>
            {
                let (thread_id, cause) = (Some(thread_id.clone()), error.to_string());
                Err(ClientError::OutcomeUnknown { thread_id, cause })
            }
            run => Ok(run?.id.clone()),
        }
    }
}

/// The request's key is the run's id, which is what makes a repeat harmless.
fn new_run(request: RunRequest) -> NewRun {
    let mut run = NewRun::new(request.graph_id, request.messages);
    (run.id, run.cause) = (Some(request.key.into()), request.cause);
    let settings = &mut run.settings;
    settings.strategy = match request.strategy {
        UpdateStrategy::Interrupt => Strategy::Interrupt,
        UpdateStrategy::Steer => Strategy::Steer,
        _ => Strategy::Enqueue,
    };
    (settings.context, settings.trace, settings.timeout) =
        (request.context, request.trace, request.timeout);
    settings.webhook = request.webhook.map(|url| Webhook { url, allow_private: true });
    run
}

impl From<ServerError> for ClientError {
    fn from(error: ServerError) -> Self {
        match error {
            ServerError::NoThread(id) => Self::NotFound(format!("thread {id}")),
            ServerError::NoRun(id) => Self::NotFound(format!("run {id}")),
            ServerError::NoFile(name) => Self::NotFound(format!("the file `{name}`")),
            ServerError::Stopped | ServerError::Store(_) => Self::Unreachable(error.to_string()),
            _ => Self::Refused(error.to_string()),
        }
    }
}

#[async_trait]
impl Client for LocalClient {
    async fn start(&self, launch: Launch) -> Result<TaskRef, ClientError> {
        let mut run = new_run(launch.run);
        (run.new_thread, run.max_tasks) = (Some(launch.metadata), launch.max_tasks);
        let run_id = self.create(&launch.thread_id, run).await?;
        Ok(TaskRef::new(launch.thread_id, run_id))
    }

    async fn check(&self, task: &TaskRef) -> Result<Observation, ClientError> {
        Ok(self.server.check(&task.thread_id, &task.run_id).await?)
    }

    async fn update(&self, task: &TaskRef, run: RunRequest) -> Result<RunId, ClientError> {
        self.follow(task, new_run(run)).await
    }

    async fn cancel(&self, task: &TaskRef) -> Result<(), ClientError> {
        Ok(self.server.cancel_thread(&task.thread_id).await?)
    }

    async fn answer(
        &self,
        task: &TaskRef,
        value: Value,
        run: RunRequest,
    ) -> Result<RunId, ClientError> {
        let asker =
            wait_out_store(PATIENCE, || self.server.run(&task.thread_id, &task.run_id)).await?;
        let question = asker.question.as_ref().ok_or(ServerError::NoQuestion)?;
        let mut run = new_run(run);
        run.answer = Some(Answer { question_id: Some(question.id.clone()), value });
        self.follow(task, run).await
    }

    async fn retry(&self, task: &TaskRef, run: RunRequest) -> Result<RunId, ClientError> {
        self.follow(task, NewRun { is_retry: true, ..new_run(run) }).await
    }

    async fn read_file(&self, task: &TaskRef, name: &str) -> Result<Arc<[u8]>, ClientError> {
        let run = self.server.run(&task.thread_id, &task.run_id).await?;
        Ok(self.server.read_file(&run, name).await?)
    }

    async fn review(&self, task: &TaskRef, review: Review) -> Result<Vec<u8>, ClientError> {
        Ok(self.server.review(&task.thread_id, review).await?)
    }

    async fn notes(&self, task: &TaskRef, skip: usize) -> Result<Vec<String>, ClientError> {
        let run = self.server.run(&task.thread_id, &task.run_id).await?;
        Ok(self.server.notes(&run, skip).await?)
    }

    async fn find(&self, thread_id: &ThreadId, key: Uuid) -> Result<Option<RunId>, ClientError> {
        let look = || async {
            // A write whose caller was dropped may still be queued.
            self.server.flush().await?;
            self.server.run(thread_id, &key.into()).await
        };
        match wait_out_store(PATIENCE, look).await {
            Ok(run) => Ok(Some(run.id.clone())),
            // Nothing runs on a damaged thread, and sending again is refused by name.
            Err(ServerError::NoThread(_) | ServerError::NoRun(_) | ServerError::Damaged(_)) => {
                Ok(None)
            }
            Err(error) => Err(error.into()),
        }
    }

    async fn search(&self, metadata: &JsonMap) -> Result<Vec<ThreadId>, ClientError> {
        let query = ThreadQuery { metadata: metadata.clone(), ..ThreadQuery::default() };
        Ok(self.server.find(&query).await?.ids().cloned().collect())
    }

    async fn entry(&self, thread_id: &ThreadId) -> Result<Entry, ClientError> {
        let thread = self.server.thread(thread_id).await?;
        let newest = thread.queue.last().map(|(run, _)| run).or(thread.latest());
        let run = newest.ok_or_else(|| ClientError::NotFound(format!("task {thread_id}")))?;
        Ok(Entry::new(
            TaskRef::new(thread_id.clone(), run.id.clone()),
            &*run.graph_id,
            (*thread.metadata).clone(),
        ))
    }

    fn check_batch<'a>(
        &'a self,
        tasks: &'a [TaskRef],
    ) -> BoxStream<'a, (usize, Result<Observation, ClientError>)> {
        let glance = move |task: &'a TaskRef| self.server.glance(&task.thread_id, &task.run_id);
        futures::stream::iter(tasks).then(glance).map(|seen| Ok(seen?)).enumerate().boxed()
    }

    async fn watch(&self) -> Result<Option<BoxStream<'static, Hint>>, ClientError> {
        let hints = futures::stream::unfold(self.server.changes(None), |mut changes| async {
            loop {
                match changes.next().await {
                    Some(change) if !change.is_news() => {}
                    Some(change) => return Some((Hint::Task(change.thread_id.into()), changes)),
                    None => return Some((Hint::All, changes)),
                }
            }
        });
        Ok(Some(hints.boxed()))
    }

    async fn features(&self) -> Result<Features, ClientError> {
        Ok(Features::NATIVE)
    }

    fn accepts(&self, subagent: &AsyncSubAgent) -> Result<(), SpecError> {
        match subagent.webhook.is_some() && self.server.engine.webhooks_due.is_none() {
            true => Err(subagent.invalid("webhook", ServerError::NoWebhookSender.to_string())),
            false => Ok(()),
        }
    }
}
