//! The `langgraph` dialect with our server's additions, used when its `/info` announces them.

use std::{
    io,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
    time::Duration,
};

use asyncagent_core::{
    Client, ClientError, Entry, Features, File, Hint, JsonMap, Launch, Observation, Review, RunId,
    RunRequest, TaskRef, ThreadId, Uuid, async_trait,
};
use futures::{StreamExt, future::ready, stream::BoxStream};
use parking_lot::Mutex;
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::time::Instant;

use crate::{
    threaded::{Langgraph, Threaded, run_body},
    transport::{Request, Transport},
    wire,
};

/// The most runs in one request for statuses.
const BATCH: usize = 1000;
/// The most bytes that the status stream may send without completing an event.
const MAX_EVENT_BYTES: usize = 1 << 20;
/// How long a server whose `/info` fails is taken for a foreign one.
const ASK_AGAIN: Duration = Duration::from_secs(30);

pub struct Detecting {
    http: Arc<Transport>,
    plain: Threaded<Langgraph>,
    /// What `/info` said and, if it only failed, when to ask again.
    kind: Mutex<Option<(Kind, Option<Instant>)>>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Kind {
    Foreign,
    /// Our release 0.1.0, which can't steer or retry.
    Older,
    Ours,
}

impl Detecting {
    pub fn new(http: Arc<Transport>) -> Self {
        Self { plain: Threaded::new(http.clone(), Langgraph), http, kind: Mutex::default() }
    }

    async fn is_ours(&self) -> Result<bool, ClientError> {
        Ok(self.kind().await? != Kind::Foreign)
    }

    async fn kind(&self) -> Result<Kind, ClientError> {
        if let Some((known, until)) = *self.kind.lock()
            && until.is_none_or(|until| Instant::now() < until)
        {
            return Ok(known);
        }
        // With no lock held, so that callers don't queue up behind a server that is down.
        let ask = async || self.http.optional(self.http.get(&["info"])?).await;
        let info = match ask().await {
            Err(ClientError::Http { status: 500, .. }) => ask().await,
            info => info,
        };
        let has = |info: &Option<Value>, flag: &str| {
            info.as_ref().is_some_and(|info| info["flags"][flag] == true)
        };
        let verdict = match info {
            Ok(info) if !has(&info, "idempotent_runs") || !has(&info, "task_api") => {
                (Kind::Foreign, None)
            }
            Ok(info) if !has(&info, "steer_and_retry") => (Kind::Older, None),
            Ok(_) => (Kind::Ours, None),
            Err(error) if error.is_transient() => return Err(error),
            Err(_) => (Kind::Foreign, Some(Instant::now() + ASK_AGAIN)),
        };
        *self.kind.lock() = Some(verdict);
        Ok(verdict.0)
    }

    /// The request's key is the run's id, so the request can be repeated.
    async fn create(
        &self,
        thread: &ThreadId,
        request: &RunRequest,
        mut body: Value,
    ) -> Result<RunId, ClientError> {
        body["run_id"] = json!(request.key);
        body["keep_settings"] = true.into();
        body["timeout_seconds"] = json!(request.timeout.map(|timeout| timeout.as_secs_f64()));
        let sent = self
            .http
            .repeatable(self.http.post(&["threads", thread.as_str(), "runs"])?.json(&body))
            .await;
        sent.map_err(|fault| fault.of_creation(Some(thread)))?;
        Ok(request.key.into())
    }

    fn part_of(&self, task: &TaskRef, part: &str) -> Result<Request, ClientError> {
        self.http.get(&["tasks", task.thread_id.as_str(), "runs", task.run_id.as_str(), part])
    }

    /// Answers for as many of the runs, from the first on, as fit in one reply.
    async fn check_some(
        &self,
        tasks: &[TaskRef],
    ) -> Result<Vec<Result<Observation, ClientError>>, ClientError> {
        let tasks = &tasks[..tasks.len().min(BATCH)];
        let runs: Vec<_> = tasks
            .iter()
            .map(|task| json!({"thread_id": task.thread_id, "run_id": task.run_id}))
            .collect();
        let reply =
            self.http.repeatable(self.http.post(&["tasks", "check"])?.json(&runs.into())).await?;
        let seen = Vec::<Option<Observation>>::deserialize(reply)
            .map_err(|error| ClientError::BadReply(error.to_string()))?;
        let found = |(seen, task): (Option<_>, &TaskRef)| {
            seen.ok_or_else(|| ClientError::NotFound(format!("run {}", task.run_id)))
        };
        Some(seen.into_iter().zip(tasks).map(found).collect::<Vec<_>>())
            .filter(|seen| !seen.is_empty())
            .ok_or_else(|| wire::missing("status"))
    }
}

#[async_trait]
impl Client for Detecting {
    async fn start(&self, launch: Launch) -> Result<TaskRef, ClientError> {
        if !self.is_ours().await? {
            return self.plain.start(launch).await;
        }
        let mut body = run_body(&launch.run, None);
        body["if_not_exists"] = "create".into();
        (body["thread_metadata"], body["max_tasks"]) =
            (launch.metadata.into(), json!(launch.max_tasks));
        let run_id = self.create(&launch.thread_id, &launch.run, body).await?;
        Ok(TaskRef::new(launch.thread_id, run_id))
    }

    async fn check(&self, task: &TaskRef) -> Result<Observation, ClientError> {
        self.http.get(&[task.thread_id.as_str(), task.run_id.as_str()])?;
        match self.is_ours().await? {
            true => self.check_some(std::slice::from_ref(task)).await?.swap_remove(0),
            false => self.plain.check(task).await,
        }
    }

    async fn update(&self, task: &TaskRef, request: RunRequest) -> Result<RunId, ClientError> {
        match self.is_ours().await? {
            true => self.create(&task.thread_id, &request, run_body(&request, None)).await,
            false => self.plain.update(task, request).await,
        }
    }

    async fn cancel(&self, task: &TaskRef) -> Result<(), ClientError> {
        match self.is_ours().await? {
            true => Ok(self
                .http
                .repeatable(self.http.post(&["tasks", task.thread_id.as_str(), "cancel"])?)
                .await
                .map(drop)?),
            false => self.plain.cancel(task).await,
        }
    }

    async fn answer(
        &self,
        task: &TaskRef,
        answer: Value,
        request: RunRequest,
    ) -> Result<RunId, ClientError> {
        if !self.is_ours().await? {
            return self.plain.answer(task, answer, request).await;
        }
        let question = self.check(task).await?.question;
        let question =
            question.ok_or_else(|| ClientError::Refused("the run has no open question".into()))?;
        self.create(
            &task.thread_id,
            &request,
            run_body(&request, Some(&json!({question.id: answer}))),
        )
        .await
    }

    async fn retry(&self, task: &TaskRef, request: RunRequest) -> Result<RunId, ClientError> {
        match self.kind().await? {
            Kind::Ours => {
                self.create(
                    &task.thread_id,
                    &request,
                    json!({"assistant_id": request.graph_id, "retry": true}),
                )
                .await
            }
            Kind::Older => Err(ClientError::Unsupported("run a task again")),
            Kind::Foreign => self.plain.retry(task, request).await,
        }
    }

    async fn read_file(&self, task: &TaskRef, name: &str) -> Result<Arc<[u8]>, ClientError> {
        if !self.is_ours().await? {
            return self.plain.read_file(task, name).await;
        }
        let request = self.part_of(task, "file")?.param("name", name);
        Ok(self.http.download(request, File::MAX_SIZE).await?.into())
    }

    async fn review(&self, task: &TaskRef, review: Review) -> Result<Vec<u8>, ClientError> {
        if !self.is_ours().await? {
            return self.plain.review(task, review).await;
        }
        let request = self.http.post(&["tasks", task.thread_id.as_str(), "workspace"])?;
        Ok(self.http.download(request.param("action", review.as_str()), File::MAX_SIZE).await?)
    }

    async fn notes(&self, task: &TaskRef, skip: usize) -> Result<Vec<String>, ClientError> {
        let reply = self
            .http
            .repeatable(self.part_of(task, "notes")?.param("offset", &skip.to_string()))
            .await?;
        serde_json::from_value(reply).map_err(|error| ClientError::BadReply(error.to_string()))
    }

    async fn find(&self, thread_id: &ThreadId, key: Uuid) -> Result<Option<RunId>, ClientError> {
        if !self.is_ours().await? {
            return self.plain.find(thread_id, key).await;
        }
        let run_id = RunId::from(key);
        let run = self
            .http
            .optional(self.http.get(&["threads", thread_id.as_str(), "runs", run_id.as_str()])?)
            .await?;
        Ok(run.map(|_| run_id))
    }

    async fn search(&self, metadata: &JsonMap) -> Result<Vec<ThreadId>, ClientError> {
        self.plain.search(metadata).await
    }

    async fn entry(&self, thread_id: &ThreadId) -> Result<Entry, ClientError> {
        self.plain.entry(thread_id).await
    }

    fn check_batch<'a>(
        &'a self,
        tasks: &'a [TaskRef],
    ) -> BoxStream<'a, (usize, Result<Observation, ClientError>)> {
        Box::pin(async_stream::stream! {
            let mut done = 0;
            while done < tasks.len() {
                let more = match self.is_ours().await {
                    Ok(true) => self.check_some(&tasks[done..]).await,
                    Ok(false) => {
                        for await answer in self.plain.check_batch(tasks) {
                            yield answer;
                        }
                        return;
                    }
                    Err(error) => Err(error),
                };
                for answer in more.unwrap_or_else(|error| vec![Err(error); tasks.len() - done]) {
                    yield (done, answer);
                    done += 1;
                }
            }
        })
    }

    async fn watch(&self) -> Result<Option<BoxStream<'static, Hint>>, ClientError> {
        if !self.is_ours().await? {
            return Ok(None);
        }
        // The server's heartbeats keep the read timeout from firing.
        let response =
            self.http.open(&self.http.get(&["tasks", "changes"])?.query("outcomes=true")).await?;
        let unfinished = Arc::new(AtomicUsize::new(0));
        let counter = unfinished.clone();
        let bytes = response.bytes_stream().map(move |chunk| match chunk {
            Ok(chunk) if counter.fetch_add(chunk.len(), Ordering::Relaxed) < MAX_EVENT_BYTES => {
                Ok(chunk)
            }
            _ => Err(io::Error::other("the stream broke off")),
        });
        let events = sse_stream::SseByteStream::new(bytes).take_while(|event| ready(event.is_ok()));
        let hints = events.filter_map(move |event| {
            unfinished.store(0, Ordering::Relaxed);
            let change =
                event.ok().and_then(|event| serde_json::from_str::<Value>(&event.data?).ok());
            ready(change.map(|change| {
                wire::id(&change, &["thread_id"]).map_or(Hint::All, |id| Hint::Task(id.into()))
            }))
        });
        Ok(Some(hints.boxed()))
    }

    async fn features(&self) -> Result<Features, ClientError> {
        let kind = self.kind().await?;
        let mut features =
            if kind == Kind::Foreign { Features::default() } else { Features::NATIVE };
        features.steers = kind == Kind::Ours;
        Ok(features)
    }
}
