//! A task as a stream: itself, each change of its status, and its reply as that is written.

use asyncagent_asgi_local::{
    Activity, ServerError,
    a2a::{REPLY, artifact, state},
};
use asyncagent_core::a2a::wire::*;
use futures::Stream;

use super::{Call, Failure};

fn piece(task: &Task, artifact: Artifact, append: bool, is_last: bool) -> StreamResponse {
    StreamResponse::ArtifactUpdate(TaskArtifactUpdateEvent {
        task_id: task.id.clone(),
        context_id: task.context_id.clone(),
        artifact,
        append: Some(append),
        last_chunk: Some(is_last),
        metadata: None,
    })
}

impl Call {
    pub(super) async fn subscribe(
        self,
        SubscribeToTaskRequest { id, .. }: SubscribeToTaskRequest,
    ) -> Result<impl Stream<Item = Result<StreamResponse, Failure>>, Failure> {
        let (_, run) = self.find(&id).await?;
        match state(&run, &run.status).is_terminal() {
            true => Err(A2AError::unsupported_operation("the task has ended: get it").into()),
            false => Ok(self.updates(id)),
        }
    }

    /// It ends once the task has ended or asks something.
    pub(super) fn updates(self, id: String) -> impl Stream<Item = Result<StreamResponse, Failure>> {
        async_stream::try_stream! {
            let server = &self.app.server;
            let mut changes = server.subscribe(&self.find(&id).await?.0.id);
            // The id of the reply that is being written, and how much of it has been sent.
            let (mut told, mut streamed) = (None, (String::new(), 0));
            loop {
                let (thread, run) = self.find(&id).await?;
                let mut task = server.a2a_task(&thread, &run, told.is_none()).await?;
                let is_over = !matches!(task.status.state, TaskState::Submitted | TaskState::Working);
                let artifacts = task.artifacts.take();
                let news = (task.status.state.clone(), task.status.message.as_ref().map(|it| it.parts.clone()));
                if told.is_none() {
                    // Clients read a result and an end from updates, however soon those came.
                    let working = TaskStatus { state: TaskState::Working, message: None, timestamp: None };
                    yield StreamResponse::Task(Task { status: if is_over { working } else { task.status.clone() }, ..task.clone() });
                }
                for whole in artifacts.into_iter().flatten() {
                    yield piece(&task, whole, false, true);
                }
                if told.replace(news.clone()).is_some_and(|told| told != news) || is_over {
                    let Task { id: task_id, context_id, status, .. } = task.clone();
                    yield StreamResponse::StatusUpdate(TaskStatusUpdateEvent { task_id, context_id, status, metadata: None });
                }
                if is_over {
                    return;
                }
                if server.is_stopping() {
                    Err(ServerError::Stopped)?;
                }
                while changes.activity().await == Activity::Token {
                    let more = server.draft(&run, |draft| {
                        let rest = draft.text.get(streamed.1..).filter(|_| draft.message_id == streamed.0 && streamed.1 > 0);
                        streamed = (draft.message_id.clone(), draft.text.len());
                        (rest.unwrap_or(&draft.text).to_owned(), rest.is_some())
                    });
                    if let Some((text, append)) = more.filter(|(text, _)| !text.is_empty()) {
                        yield piece(&task, artifact(REPLY, vec![Part::text(text)]), append, false);
                    }
                }
            }
        }
    }
}
