//! Sending a message, and getting, listing and cancelling tasks.

use std::{pin::pin, sync::Arc};

use asyncagent_asgi_local::{
    NewRun, Run, RunQuery, ServerError, Thread,
    a2a::{CONTEXT, state, task_id},
};
use asyncagent_core::{
    JsonMap, Launch, Lineage, ThreadId,
    a2a::{read_answer, read_input, wire::*},
    one_line,
};
use axum::http::HeaderMap;
use futures::TryStreamExt;
use serde_json::json;

use super::{Call, Failure};
use crate::{extract::trace, ids};

type Result<T> = std::result::Result<T, Failure>;

/// The key of the metadata that marks the first run of a task.
const MARK: &str = "a2a";
/// A list is of at most this many of the newest tasks.
const MAX_LISTED: usize = 10_000;

impl Call {
    /// A client names a context as it likes, and each user and graph has its own of that name.
    fn thread_of(&self, context: &str) -> ThreadId {
        ids::for_key(&self.app, json!(["a2a", self.graph, context]).to_string().as_bytes()).into()
    }

    pub(super) async fn find(&self, id: &str) -> Result<(Arc<Thread>, Arc<Run>)> {
        match self.app.server.a2a_run(id).await {
            Ok((thread, run)) if *run.graph_id == self.graph => Ok((thread, run)),
            Ok(_) | Err(ServerError::NoThread(_) | ServerError::NoRun(_)) => {
                Err(A2AError::task_not_found(id).into())
            }
            Err(error) => Err(error.into()),
        }
    }

    /// Stores the run for a message, unless there is one, and gives its task's id.
    pub(super) async fn begin(
        &self,
        request: &SendMessageRequest,
        headers: &HeaderMap,
    ) -> Result<String> {
        let message = &request.message;
        if message.message_id.is_empty() || message.parts.is_empty() {
            return Err(
                A2AError::invalid_params("a message needs a `messageId` and `parts`").into()
            );
        }
        let key = ids::for_key(
            &self.app,
            json!(["a2a message", self.graph, message.message_id]).to_string().as_bytes(),
        );
        let context = message.context_id.clone().filter(|it| !it.is_empty());
        let (thread_id, mut run) = match message.task_id.as_deref().filter(|it| !it.is_empty()) {
            Some(id) => {
                let (thread, asker) = self.find(id).await?;
                if context.is_some_and(|context| {
                    thread.metadata.get(CONTEXT).is_some_and(|own| *own != context)
                }) {
                    return Err(A2AError::invalid_params("the task is in another context").into());
                }
                let question = asker.question.as_ref().map_or("", |question| &question.id);
                (
                    thread.id.clone(),
                    NewRun::answering(&*self.graph, read_answer(message)).for_question(question),
                )
            }
            None => {
                let (context, input) =
                    (context.unwrap_or_else(|| key.to_string()), read_input(message));
                let thread_id = self.thread_of(&context);
                // As a task, a supervisor ends only once its own tasks have.
                let mut metadata = Lineage::of_top_task();
                metadata.insert(Launch::DESCRIPTION.into(), one_line(&input.text(), 200).into());
                metadata.insert(CONTEXT.into(), context.into());
                let mut run = NewRun::new(&*self.graph, [input]);
                run.settings.metadata = request.metadata.clone().into_iter().flatten().collect();
                run.settings.metadata.insert(MARK.into(), true.into());
                run.new_thread = Some(metadata);
                (thread_id, run)
            }
        };
        run.id = Some(key.into());
        run.settings.trace = trace(headers);
        if let Some(config) =
            request.configuration.as_ref().and_then(|it| it.task_push_notification_config.clone())
        {
            let (webhook, push) = self.webhook(config)?;
            (run.settings.webhook, run.settings.push) = (Some(webhook), Some(json!(push).into()));
        }
        match self.app.server.create_run(&thread_id, run).await {
            Err(ServerError::NoQuestion) => {
                let why = "the task isn't waiting for input: leave out `taskId` to follow it up in its context";
                Err(A2AError::unsupported_operation(why).into())
            }
            run => Ok(task_id(&*run?)),
        }
    }

    pub(super) async fn send(
        &self,
        request: SendMessageRequest,
        headers: &HeaderMap,
    ) -> Result<Task> {
        let id = self.begin(&request, headers).await?;
        let (returns, history) = request
            .configuration
            .map(|it| (it.return_immediately, it.history_length))
            .unwrap_or_default();
        loop {
            let (thread, run) = self.find(&id).await?;
            if returns == Some(true) || !run.status.is_working() && !thread.is_stopping() {
                return Ok(self.app.server.a2a_task(&thread, &run, history != Some(0)).await?);
            }
            self.app.server.join(&thread.id, &run.id).await?;
        }
    }

    pub(super) async fn get(&self, request: GetTaskRequest) -> Result<Task> {
        let (thread, run) = self.find(&request.id).await?;
        Ok(self.app.server.a2a_task(&thread, &run, request.history_length != Some(0)).await?)
    }

    pub(super) async fn cancel(
        &self,
        CancelTaskRequest { id, .. }: CancelTaskRequest,
    ) -> Result<Task> {
        let (thread, run) = self.find(&id).await?;
        match state(&run, &run.status) {
            TaskState::Canceled => {}
            state if state.is_terminal() => return Err(A2AError::task_not_cancelable(&id).into()),
            _ => self.app.server.cancel_run(&thread.id, &run.id).await?,
        }
        self.get(GetTaskRequest { id, history_length: None, tenant: None }).await
    }

    pub(super) async fn list(&self, request: ListTasksRequest) -> Result<ListTasksResponse> {
        let unfit = |name| A2AError::invalid_params(format!("`{name}` is not valid"));
        let page_size = Some(request.page_size.unwrap_or(50))
            .filter(|it| (1..=100).contains(it))
            .ok_or_else(|| unfit("pageSize"))?;
        let query = RunQuery {
            thread_id: request
                .context_id
                .filter(|it| !it.is_empty())
                .map(|context| self.thread_of(&context)),
            graph_id: Some(self.graph.clone()),
            metadata: JsonMap::from_iter([(MARK.into(), true.into())]),
            limit: Some(MAX_LISTED),
            ..RunQuery::default()
        };
        let wanted = request.status.filter(|state| *state != TaskState::Unspecified);
        let after = request.status_timestamp_after.map_or(i64::MIN, |it| it.timestamp_millis());
        let (mut runs, mut listed) =
            (pin!(self.app.server.find_runs(&query).await?.read()), Vec::new());
        while let Some(mut run) = runs.try_next().await? {
            let id = task_id(&run);
            if run.next_run.is_some() {
                run = self.find(&id).await?.1;
            }
            let changed = run.updated_at.as_millisecond();
            if changed >= after && wanted.as_ref().is_none_or(|it| *it == state(&run, &run.status))
            {
                listed.push((changed, id));
            }
        }
        listed.sort_unstable_by(|one, other| other.cmp(one));
        let total_size = listed.len() as i32;
        // The token is the place of a page's first task in that order, so that others don't shift it.
        if let Some(token) = request.page_token.filter(|it| !it.is_empty()) {
            let first =
                token.split_once(' ').and_then(|(at, id)| Some((at.parse().ok()?, id.into())));
            let first = first.ok_or_else(|| unfit("pageToken"))?;
            listed.retain(|task| *task <= first);
        }
        let (mut listed, mut tasks) = (listed.into_iter(), Vec::new());
        for (_, id) in listed.by_ref().take(page_size as usize) {
            let history_length = request.history_length;
            let mut task = self.get(GetTaskRequest { id, history_length, tenant: None }).await?;
            task.artifacts.take_if(|_| request.include_artifacts != Some(true));
            tasks.push(task);
        }
        let next_page_token =
            listed.next().map(|(at, id)| format!("{at} {id}")).unwrap_or_default();
        Ok(ListTasksResponse { tasks, next_page_token, page_size, total_size })
    }
}
