//! Agents of the A2A protocol. One task of ours is a context there, and each follow-up is an A2A task in it.

mod endpoint;
mod runs;

use std::{
    collections::{HashMap, HashSet},
    pin::pin,
    sync::Arc,
    time::Duration,
};

use asyncagent_core::{
    AsyncSubAgent, Client, ClientError, Content, Hint, Launch, Message, Observation, RunId,
    RunRequest, SpecError, Status, TaskRef, ThreadId, Uuid,
    a2a::{
        self, Method, Version,
        wire::{self, Part, StreamResponse, Task, TaskState},
    },
    async_trait,
};
use endpoint::{Endpoint, refuses_context};
use futures::{StreamExt, stream::BoxStream};
use parking_lot::Mutex;
use runs::Handle;
use serde_json::{Value, json};
use tokio::{
    sync::{OnceCell, SetOnce, broadcast},
    time::{Instant, sleep, timeout},
};

use crate::transport::Transport;

/// A message with no reply after this long is waited for in the background.
const AT_ONCE: Duration = Duration::from_secs(2);
/// How long such a reply is then kept.
const KEPT: Duration = Duration::from_secs(24 * 3600);
/// How many tasks have a stream at once. Others are looked at every `PACE`.
const MAX_STREAMS: usize = 256;
const PACE: Duration = Duration::from_secs(1);
/// A stream can die with no sign, so its task is looked at this often.
const RENEWAL: Duration = Duration::from_secs(30);
const STOP_LIMIT: Duration = Duration::from_secs(10);

type Reply = Arc<SetOnce<Result<Handle, ClientError>>>;

#[derive(Clone)]
pub struct A2a(Arc<Shared>);

struct Shared {
    home: Arc<Transport>,
    endpoint: OnceCell<Endpoint>,
    /// The replies that didn't come at once, by their messages' ids.
    late: Mutex<HashMap<Uuid, (Instant, Reply)>>,
    hints: broadcast::Sender<Hint>,
    followed: Mutex<HashSet<String>>,
}

/// Where a run stands with its agent.
enum Standing {
    Unanswered,
    Failed(String),
    /// With the id of any question that the run has answered.
    Known(Box<Task>, Option<String>),
}

fn bad_reply(error: serde_json::Error) -> ClientError {
    ClientError::BadReply(error.to_string())
}

/// A2A has one message for each request, so a fork's conversation goes ahead of it as text.
fn instruction(messages: &[Message]) -> Vec<Part> {
    let Some((last, earlier)) = messages.split_last() else { return vec![Part::text("")] };
    let mut parts = a2a::parts(&last.content, last.input().cloned().map(Value::Object));
    if !earlier.is_empty() {
        let line = |it: &Message| {
            format!("{}\n", json!({"role": it.role.as_role(), "content": it.text()}))
        };
        let lines = String::from_iter(earlier.iter().map(line));
        parts.insert(
            0,
            Part::text(format!(
                "The conversation so far, one JSON message a line:\n{lines}\nYour task now:\n"
            )),
        );
    }
    parts
}

fn message(key: Uuid, context: &str, parts: Vec<Part>) -> wire::Message {
    let context_id = Some(context.to_owned()).filter(|it| !it.is_empty());
    wire::Message {
        message_id: key.to_string(),
        context_id,
        ..wire::Message::new(wire::Role::User, parts)
    }
}

impl A2a {
    pub fn new(home: Arc<Transport>) -> Self {
        let (late, followed, hints) =
            (Mutex::default(), Mutex::default(), broadcast::Sender::new(4096));
        Self(Arc::new(Shared { home, endpoint: OnceCell::new(), late, hints, followed }))
    }

    async fn endpoint(&self) -> Result<&Endpoint, ClientError> {
        self.0.endpoint.get_or_try_init(|| Endpoint::discover(&self.0.home)).await
    }

    async fn exchange(
        &self,
        thread: &ThreadId,
        message: &wire::Message,
    ) -> Result<wire::SendMessageResponse, ClientError> {
        let endpoint = self.endpoint().await?;
        let configuration = json!({"returnImmediately": true, "acceptedOutputModes": []});
        let params =
            endpoint.version.write(&json!({"message": message, "configuration": configuration}));
        let reply = endpoint
            .call(Method::Send, params)
            .await
            .map_err(|fault| fault.of_creation(Some(thread)))?;
        Version::read_event(reply).map_err(|error| ClientError::OutcomeUnknown {
            thread_id: Some(thread.clone()),
            cause: format!("its reply can't be read: {error}"),
        })
    }

    async fn send(
        &self,
        thread: &ThreadId,
        key: Uuid,
        mut message: wire::Message,
        answered: Option<String>,
    ) -> Result<RunId, ClientError> {
        self.endpoint().await?;
        let (reply, late) = (Reply::default(), Handle::Sent(key, answered.clone()));
        let (this, thread, slot) = (self.clone(), thread.clone(), reply.clone());
        tokio::spawn(async move {
            let mut outcome = this.exchange(&thread, &message).await;
            // An agent may insist on naming a new context itself.
            let is_new = message.task_id.is_none() && message.reference_task_ids.is_none();
            if is_new && outcome.as_ref().is_err_and(refuses_context) {
                message.context_id = None;
                outcome = this.exchange(&thread, &message).await;
            }
            let handle = outcome.map(|reply| Handle::of(reply, answered));
            let _ = slot.set(handle.clone());
            match handle {
                Ok(Handle::Task(task_id, _)) => this.follow(&thread, &task_id),
                _ => this.hint(&thread),
            }
        });
        if let Ok(handle) = timeout(AT_ONCE, reply.wait()).await {
            return handle.clone().map(Handle::into_id);
        }
        let mut all = self.0.late.lock();
        if all.len() == all.capacity() {
            all.retain(|_, (since, reply)| !reply.initialized() || since.elapsed() < KEPT);
        }
        all.insert(key, (Instant::now(), reply));
        Ok(late.into_id())
    }

    fn hint(&self, thread: &ThreadId) {
        let _ = self.0.hints.send(Hint::Task(thread.clone().into()));
    }

    /// Gives a hint once the task may have stopped working. The look that follows calls this again.
    fn follow(&self, thread: &ThreadId, task_id: &str) {
        let mut followed = self.0.followed.lock();
        if self.0.hints.receiver_count() == 0 || !followed.insert(task_id.into()) {
            return;
        }
        let (this, thread, task_id, has_room) =
            (self.clone(), thread.clone(), task_id.to_owned(), followed.len() <= MAX_STREAMS);
        tokio::spawn(async move {
            let stopped = async {
                let endpoint = this.0.endpoint.get().filter(|_| has_room)?;
                let mut events = pin!(endpoint.subscribe(&task_id).await.ok()?);
                loop {
                    let status = match Version::read_event(events.next().await?).ok()? {
                        StreamResponse::Task(task) => task.status,
                        StreamResponse::StatusUpdate(update) => update.status,
                        _ => continue,
                    };
                    if !matches!(status.state, TaskState::Submitted | TaskState::Working) {
                        return Some(());
                    }
                }
            };
            // A task that has just ended can't be subscribed to, so that is worth a look too.
            let _ = timeout(RENEWAL, stopped).await;
            this.hint(&thread);
            sleep(PACE).await;
            this.0.followed.lock().remove(&task_id);
            this.hint(&thread);
        });
    }

    async fn task(&self, method: Method, task_id: &str) -> Result<Task, ClientError> {
        Version::read(self.endpoint().await?.call(method, json!({"id": task_id})).await?)
            .map_err(bad_reply)
    }

    /// The task in this context that has the message with this id, if the agent lists its tasks.
    async fn look_up(&self, context: &ThreadId, key: Uuid) -> Result<Option<String>, ClientError> {
        let params = json!({"contextId": context, "pageSize": 100, "historyLength": 1000});
        let listed = match self
            .endpoint()
            .await?
            .call(Method::List, params)
            .await
            .map_err(ClientError::from)
        {
            Err(error) if error.is_transient() => return Err(error),
            listed => listed.unwrap_or_default(),
        };
        let has_it = |task: &&Value| {
            task["history"]
                .as_array()
                .is_some_and(|all| all.iter().any(|it| it["messageId"] == key.to_string()))
        };
        Ok(listed["tasks"]
            .as_array()
            .into_iter()
            .flatten()
            .find(has_it)
            .and_then(|task| Some(task["id"].as_str()?.into())))
    }

    async fn standing(&self, task: &TaskRef) -> Result<Standing, ClientError> {
        let mut handle = Handle::read(&task.run_id)?;
        if let Handle::Sent(key, answered) = handle.clone() {
            let reply = self.0.late.lock().get(&key).map(|(_, reply)| reply.get().cloned());
            handle = match reply {
                Some(Some(Ok(handle))) => handle,
                Some(Some(Err(error))) if !matches!(error, ClientError::OutcomeUnknown { .. }) => {
                    return Ok(Standing::Failed(error.to_string()));
                }
                reply => match (self.look_up(&task.thread_id, key).await?, reply) {
                    (Some(task_id), _) => Handle::Task(task_id, answered),
                    (None, Some(None)) => return Ok(Standing::Unanswered),
                    (None, _) => {
                        return Ok(Standing::Failed("its outcome is unknown: the agent's reply was lost, and can't be looked up".into()));
                    }
                },
            };
        }
        Ok(match handle {
            Handle::Task(task_id, answered) => {
                Standing::Known(self.task(Method::Get, &task_id).await?.into(), answered)
            }
            Handle::Reply(task) => Standing::Known(task, None),
            Handle::Sent(..) => Standing::Unanswered,
        })
    }

    /// Cancels a run if it is live, and gives its A2A task once that has stopped.
    async fn stop(&self, task: &TaskRef) -> Result<Option<Task>, ClientError> {
        let mut known = match self.standing(task).await? {
            Standing::Unanswered => return Err(ClientError::StillRunning),
            Standing::Failed(_) => return Ok(None),
            Standing::Known(known, _) => *known,
        };
        let (id, began) = (known.id.clone(), Instant::now());
        if !known.status.state.is_terminal() {
            known = match self.task(Method::Cancel, &id).await {
                Ok(cancelled) => cancelled,
                Err(error) => Some(self.task(Method::Get, &id).await?)
                    .filter(|it| it.status.state.is_terminal())
                    .ok_or(error)?,
            };
        }
        while !known.status.state.is_terminal() {
            if began.elapsed() > STOP_LIMIT {
                return Err(ClientError::StillRunning);
            }
            sleep(Duration::from_millis(100)).await;
            known = self.task(Method::Get, &id).await?;
        }
        Ok(Some(known))
    }
}

#[async_trait]
impl Client for A2a {
    async fn start(&self, Launch { thread_id, run, .. }: Launch) -> Result<TaskRef, ClientError> {
        let first = message(run.key, thread_id.as_str(), instruction(&run.messages));
        let run_id = self.send(&thread_id, run.key, first, None).await?;
        Ok(TaskRef::new(thread_id, run_id))
    }

    async fn check(&self, task: &TaskRef) -> Result<Observation, ClientError> {
        let (known, answered) = match self.standing(task).await? {
            Standing::Unanswered => return Ok(Observation::new(Status::Running)),
            Standing::Failed(why) => return Ok(Observation::failure(why)),
            Standing::Known(known, answered) => (known, answered),
        };
        let mut seen = a2a::observe(&known);
        // An agent goes on showing a question until it has read the answer.
        if seen.question.as_ref().is_some_and(|question| Some(&question.id) == answered.as_ref()) {
            seen = Observation::new(Status::Running);
        }
        if seen.status.is_working() {
            self.follow(&task.thread_id, &known.id);
        }
        Ok(seen)
    }

    async fn update(&self, task: &TaskRef, run: RunRequest) -> Result<RunId, ClientError> {
        let before = self.stop(task).await?;
        let context = before.as_ref().map(|it| it.context_id.as_str()).filter(|it| !it.is_empty());
        let mut next = message(
            run.key,
            context.unwrap_or(task.thread_id.as_str()),
            instruction(&run.messages),
        );
        next.reference_task_ids = before.filter(|it| !it.id.is_empty()).map(|it| vec![it.id]);
        self.send(&task.thread_id, run.key, next, None).await
    }

    async fn cancel(&self, task: &TaskRef) -> Result<(), ClientError> {
        self.stop(task).await.map(drop)
    }

    async fn answer(
        &self,
        task: &TaskRef,
        answer: Value,
        run: RunRequest,
    ) -> Result<RunId, ClientError> {
        let closed = || ClientError::Refused("the task has no open question".into());
        let Standing::Known(known, answered) = self.standing(task).await? else {
            return Err(closed());
        };
        let question = a2a::observe(&known)
            .question
            .filter(|it| Some(&it.id) != answered.as_ref())
            .ok_or_else(closed)?;
        let parts = match answer {
            Value::String(text) => a2a::parts(&Content::from(text), None),
            data => vec![Part::data(data)],
        };
        let reply =
            wire::Message { task_id: Some(known.id), ..message(run.key, &known.context_id, parts) };
        self.send(&task.thread_id, run.key, reply, Some(question.id)).await
    }

    async fn read_file(&self, task: &TaskRef, name: &str) -> Result<Arc<[u8]>, ClientError> {
        let missing = || ClientError::NotFound(format!("the file `{name}`"));
        let Standing::Known(known, _) = self.standing(task).await? else { return Err(missing()) };
        a2a::files(&known)
            .into_iter()
            .find(|(own, _)| own == name)
            .map(|(_, bytes)| bytes.into())
            .ok_or_else(missing)
    }

    async fn find(&self, thread_id: &ThreadId, key: Uuid) -> Result<Option<RunId>, ClientError> {
        match self.look_up(thread_id, key).await? {
            Some(task_id) => Ok(Some(Handle::Task(task_id, None).into_id())),
            None if self.endpoint().await?.is_idempotent => Ok(None),
            // The message may still be at work, or may have had a reply that made no task.
            None => Err(ClientError::Unsupported("be sure that a message didn't arrive")),
        }
    }

    async fn watch(&self) -> Result<Option<BoxStream<'static, Hint>>, ClientError> {
        let streams = self.endpoint().await?.streams;
        let next = async |mut hints: broadcast::Receiver<Hint>| match hints.recv().await {
            Err(broadcast::error::RecvError::Closed) => None,
            hint => Some((hint.unwrap_or(Hint::All), hints)),
        };
        Ok(streams.then(|| futures::stream::unfold(self.0.hints.subscribe(), next).boxed()))
    }

    fn accepts(&self, subagent: &AsyncSubAgent) -> Result<(), SpecError> {
        let refusal =
            || subagent.invalid("webhook", "it isn't passed on to an A2A agent: remove it");
        subagent.webhook.as_ref().map_or(Ok(()), |_| Err(refusal()))
    }
}
