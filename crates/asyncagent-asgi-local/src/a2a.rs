//! Runs as A2A tasks. A thread is a context, and a task is a run with those that go on with its work.

use std::sync::Arc;

use asyncagent_core::{
    RunId, Status, ThreadId,
    a2a::{
        Version, parts,
        wire::{
            Artifact, Message, Part, Role, StreamResponse, Task, TaskPushNotificationConfig,
            TaskState, TaskStatus,
        },
    },
};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::{Run, Server, ServerError, Thread, Webhook, store::Op};

type Result<T> = std::result::Result<T, ServerError>;

/// The key of a thread's metadata, and of a task's first run's, that has the client's name for the context.
pub const CONTEXT: &str = "a2a_context_id";
/// The id of the artifact with a task's reply.
pub const REPLY: &str = "reply";
/// Files past this many bytes in all are named, with the route that has them.
const INLINE_FILES: u64 = 32 << 20;

fn query(file_name: &str) -> String {
    url::form_urlencoded::Serializer::new(String::new()).append_pair("name", file_name).finish()
}

/// The id of the task that a run is a part of.
pub fn task_id(run: &Run) -> String {
    format!("{}.{}", run.thread_id, run.origin())
}

/// An artifact with these parts.
pub fn artifact(id: &str, parts: Vec<Part>) -> Artifact {
    Artifact {
        artifact_id: id.into(),
        name: Some(id.into()),
        description: None,
        parts,
        metadata: None,
        extensions: None,
    }
}

/// The state of the task whose latest run this is.
pub fn state(run: &Run, status: &Status) -> TaskState {
    match status {
        Status::Pending => TaskState::Submitted,
        // A later task of the context has dropped its question.
        Status::Waiting if run.next_run.is_some() && !run.answered => TaskState::Canceled,
        Status::Waiting => TaskState::InputRequired,
        Status::Success => TaskState::Completed,
        Status::Cancelled => TaskState::Canceled,
        Status::Error | Status::Timeout => TaskState::Failed,
        Status::Running | Status::Other(_) => TaskState::Working,
    }
}

/// Where a client wants to be told that a task has ended or asks something.
#[derive(Serialize, Deserialize)]
pub struct Push {
    /// As the client gave it.
    pub config: TaskPushNotificationConfig,
    /// The version that it spoke.
    pub version: Version,
}

impl Push {
    /// That of the task whose latest run this is.
    pub fn of(run: &Run) -> Option<Self> {
        Self::deserialize(&**run.settings.push.as_ref()?).ok()
    }

    pub(crate) async fn notification(
        self,
        server: &Server,
        run: &Run,
    ) -> Result<(Vec<(&'static str, String)>, Value)> {
        let thread = match server.thread(&run.thread_id).await {
            Err(error @ ServerError::NoThread(_)) => {
                return Err(ServerError::Damaged(error.to_string()));
            }
            thread => thread?,
        };
        let task = server.a2a_task(&thread, run, false).await?;
        let TaskPushNotificationConfig { token, authentication, .. } = self.config;
        let credentials = authentication
            .and_then(|it| Some(("authorization", format!("{} {}", it.scheme, it.credentials?))));
        let headers =
            token.map(|token| ("x-a2a-notification-token", token)).into_iter().chain(credentials);
        Ok((headers.collect(), self.version.write_event(&StreamResponse::Task(task))))
    }
}

impl Server {
    /// A task's latest run, with its thread.
    pub async fn a2a_run(&self, task_id: &str) -> Result<(Arc<Thread>, Arc<Run>)> {
        let (thread_id, origin) =
            task_id.split_once('.').ok_or(ServerError::NoRun(task_id.into()))?;
        let (thread_id, origin) = (ThreadId::from(thread_id), RunId::from(origin));
        let (thread, mut run) = self.thread_and_run(&thread_id, &origin).await?;
        if let Some(latest) = thread.latest().filter(|latest| *latest.origin() == origin) {
            return Ok((thread.clone(), latest.clone()));
        }
        while let Some(next) = &run.next_run {
            match self.run(&thread_id, next).await {
                Ok(next) if *next.origin() == origin => run = next,
                Ok(_) | Err(ServerError::NoRun(_)) => break,
                Err(error) => return Err(error),
            }
        }
        Ok((thread, run))
    }

    /// The task whose latest run this is. Its history is the message that began it.
    pub async fn a2a_task(&self, thread: &Thread, run: &Run, with_history: bool) -> Result<Task> {
        let (seen, id) = (self.observe_on(thread, run).await?, task_id(run));
        let context_id =
            thread.metadata.get(CONTEXT).and_then(Value::as_str).unwrap_or(thread.id.as_str());
        let message = |message_id: String, role, parts| Message {
            message_id,
            context_id: Some(context_id.into()),
            task_id: Some(id.clone()),
            ..Message::new(role, parts)
        };
        let state = state(run, &seen.status);
        let said = match seen.question.filter(|_| state == TaskState::InputRequired) {
            Some(asked) => {
                Some(parts(&asked.text().into(), Some(asked.value).filter(|it| !it.is_string())))
            }
            None => seen.error.or(seen.progress.activity).map(|text| vec![Part::text(text)]),
        };
        let mut artifacts =
            Vec::from_iter(seen.result.map(|result| artifact(REPLY, parts(&result, None))));
        artifacts.extend(
            seen.data.map(|data| artifact("data", vec![Part::data(Arc::unwrap_or_clone(data))])),
        );
        let mut bytes = 0;
        for file in seen.files {
            bytes += file.size;
            let part = match bytes > INLINE_FILES {
                true => Part::url(format!(
                    "/tasks/{}/runs/{}/file?{}",
                    thread.id,
                    run.id,
                    query(&file.name)
                )),
                false => Part::raw(self.read_file(run, &file.name).await?.to_vec()),
            };
            artifacts.push(artifact(
                &format!("file:{}", file.name),
                vec![part.with_filename(file.name)],
            ));
        }
        let queued =
            thread.queue.iter().find(|(own, _)| own.id == run.id).map(|(_, input)| input.to_vec());
        let input = match queued.filter(|_| with_history) {
            Some(input) => input,
            None => {
                self.messages(&thread.id, if with_history { run.input.clone() } else { 0..0 })
                    .await?
            }
        };
        let history = input.into_iter().map(|given| {
            let parts = parts(&given.content, given.input().cloned().map(Value::Object));
            message(given.id.unwrap_or_else(|| run.origin().to_string()), Role::User, parts)
        });
        let status = TaskStatus {
            message: said.map(|parts| {
                message(format!("{}.{}.{}", run.id, seen.status, run.steps), Role::Agent, parts)
            }),
            timestamp: serde_json::from_value(json!(run.updated_at)).ok(),
            state,
        };
        let (artifacts, history) =
            ((!artifacts.is_empty()).then_some(artifacts), with_history.then(|| history.collect()));
        Ok(Task { id, context_id: context_id.into(), status, artifacts, history, metadata: None })
    }

    /// Has a task's end and its questions posted, or no longer. One that is there already is posted now.
    pub async fn a2a_push(&self, run: &Run, push: Option<(Webhook, &Push)>) -> Result<()> {
        if self.engine.webhooks_due.is_none() {
            return Err(ServerError::NoWebhookSender);
        }
        let push = push.map(|(webhook, push)| (webhook, json!(push).into()));
        self.write(&run.thread_id, Op::SetPush { run_id: run.id.clone(), push }).await.map(drop)
    }
}
