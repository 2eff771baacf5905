//! Threads, runs and messages in the shapes that LangGraph Server gives them.

use std::sync::Arc;

use asyncagent_asgi_local::{
    Documents, Run, Server, ServerError, Strategy, Thread, ThreadStatus, assistant_id,
    langgraph_status,
};
use asyncagent_core::{JsonMap, Message, Role, Status, ThreadId, Timestamp, Uuid};
use axum::{
    body::Body,
    http::header,
    response::{IntoResponse, Response},
};
use futures::{Stream, StreamExt};
use serde::{Serialize, Serializer, ser::SerializeMap};
use serde_json::{Value, json, value::RawValue};

use crate::error::{Refusal, Result};

/// Python before 3.11 reads neither `Z` nor nanoseconds.
pub struct Time(pub Timestamp);

impl Serialize for Time {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut text = format!("{:.6}", self.0);
        text.pop();
        serializer.serialize_str(&(text + "+00:00"))
    }
}

/// The id of a message that was stored without one.
pub fn message_id(thread_id: &ThreadId, position: usize) -> String {
    format!("{thread_id}-{position}")
}

/// A stored message with every field that LangChain writes.
pub struct Full<'a> {
    pub thread_id: &'a ThreadId,
    pub position: usize,
    pub message: &'a Message,
}

impl Serialize for Full<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let Message { role, content, id, tool_calls, tool_call_id, extra, .. } = self.message;
        let (null, object, list) = (Value::Null, json!({}), json!([]));
        let mut map = serializer.serialize_map(None)?;
        map.serialize_entry("type", role.as_type())?;
        map.serialize_entry("content", content)?;
        match id {
            Some(id) => map.serialize_entry("id", id)?,
            None => map.serialize_entry("id", &message_id(self.thread_id, self.position))?,
        }
        if *role == Role::Ai || !tool_calls.is_empty() {
            map.serialize_entry("tool_calls", tool_calls)?;
        }
        if let Some(id) = tool_call_id {
            map.serialize_entry("tool_call_id", id)?;
        }
        let by_role: &[(&str, &Value)] = match role {
            Role::Ai => &[("invalid_tool_calls", &list), ("usage_metadata", &null)],
            Role::Tool => &[("artifact", &null), ("status", &json!("success"))],
            _ => &[],
        };
        let always =
            [("name", &null), ("additional_kwargs", &object), ("response_metadata", &object)];
        for (key, default) in
            always.iter().chain(by_role).filter(|(key, _)| !extra.contains_key(*key))
        {
            map.serialize_entry(key, default)?;
        }
        extra.iter().try_for_each(|(key, value)| map.serialize_entry(key, value))?;
        map.end()
    }
}

/// A thread's first messages, and its state.
pub struct Values {
    pub thread_id: ThreadId,
    pub messages: Vec<Message>,
    state: JsonMap,
    /// What stands for both, where a graph keeps its own state.
    own: Option<Box<RawValue>>,
    /// The nodes that such a graph has stopped before.
    pub next: Vec<String>,
}

impl Values {
    pub async fn load(
        server: &Server,
        thread: &Thread,
        message_count: usize,
    ) -> Result<Self, ServerError> {
        let is_whole = message_count == thread.message_count;
        let run = thread.latest().filter(|_| is_whole).map(|run| &**run);
        Self::read(server, (thread, run), message_count, false).await
    }

    /// As a run that has ended left them, with its question.
    pub async fn after(server: &Server, thread: &Thread, run: &Run) -> Result<Self> {
        let count = run.messages.as_ref().map_or(thread.message_count, |messages| messages.end);
        Ok(Self::read(server, (thread, Some(run)), count, true).await?)
    }

    async fn read(
        server: &Server,
        (thread, run): (&Thread, Option<&Run>),
        message_count: usize,
        is_outcome: bool,
    ) -> Result<Self, ServerError> {
        let asked = run.and_then(Run::open_question).filter(|_| is_outcome);
        let asked = asked.map(|question| ("__interrupt__", json!(question.for_langchain())));
        let (thread_id, mut state) = (thread.id.clone(), server.state(thread).await?);
        if let Some(documents) = Documents::read(&state) {
            let (own, next) = (Some(documents.values(is_outcome, asked)?), documents.next());
            return Ok(Self { thread_id, messages: Vec::new(), state: JsonMap::new(), own, next });
        }
        if let Some(run) = run
            && let Some(data) = server.data(run).await?
        {
            state.insert("structured_response".into(), data);
        }
        state.extend(asked.map(|(key, value)| (key.into(), value)));
        let messages = server.messages(&thread.id, 0..message_count).await?;
        Ok(Self { thread_id, messages, state, own: None, next: Vec::new() })
    }

    pub fn is_own(&self) -> bool {
        self.own.is_some()
    }

    pub fn beside_messages(&self) -> Value {
        self.own
            .as_ref()
            .map_or_else(|| json!(self.state), |own| serde_json::to_value(own).unwrap_or_default())
    }

    fn is_empty(&self) -> bool {
        self.messages.is_empty() && self.state.is_empty() && self.own.is_none()
    }
}

impl Serialize for Values {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        if let Some(own) = &self.own {
            return own.serialize(serializer);
        }
        let mut map = serializer.serialize_map(None)?;
        if !self.is_empty() {
            let full = |(position, message)| Full { thread_id: &self.thread_id, position, message };
            map.serialize_entry(
                "messages",
                &self.messages.iter().enumerate().map(full).collect::<Vec<_>>(),
            )?;
        }
        self.state.iter().try_for_each(|(key, value)| map.serialize_entry(key, value))?;
        map.end()
    }
}

pub fn error(run: &Run) -> Option<Value> {
    let kind = if run.status == Status::Timeout { "TimeoutError" } else { "Error" };
    let text = run.error.as_deref()?;
    // That is how a Python exception is stored.
    let is_class = |name: &str| {
        (name.ends_with("Error") || name.ends_with("Exception")) && !name.contains(' ')
    };
    let (kind, message) =
        text.split_once(": ").filter(|(name, _)| is_class(name)).unwrap_or((kind, text));
    Some(json!({"error": kind, "message": message}))
}

#[derive(Serialize)]
pub struct ThreadJson {
    thread_id: ThreadId,
    created_at: Time,
    updated_at: Time,
    state_updated_at: Time,
    metadata: Arc<JsonMap>,
    status: ThreadStatus,
    config: JsonMap,
    values: Option<Values>,
    error: Option<Value>,
    interrupts: JsonMap,
}

impl ThreadJson {
    pub fn without_values(thread: &Thread) -> Self {
        let latest = thread.latest();
        Self {
            thread_id: thread.id.clone(),
            created_at: Time(thread.created_at),
            updated_at: Time(thread.updated_at),
            state_updated_at: Time(latest.map_or(thread.created_at, |run| run.updated_at)),
            metadata: thread.shown_metadata(),
            status: thread.status(),
            config: JsonMap::new(),
            values: None,
            error: latest.and_then(|run| error(run)),
            interrupts: latest
                .zip(thread.question())
                .map(|(run, question)| (run.id.to_string(), json!(question.for_langchain())))
                .into_iter()
                .collect(),
        }
    }

    pub async fn load(server: &Server, thread: &Thread) -> Result<Self, ServerError> {
        let values = Values::load(server, thread, thread.message_count).await?;
        Ok(Self {
            values: Some(values).filter(|values| !values.is_empty()),
            ..Self::without_values(thread)
        })
    }

    /// For a list, which one thread's damage must not break off.
    pub async fn listed(server: &Server, thread: &Thread) -> Result<Self, ServerError> {
        match Self::load(server, thread).await {
            Err(ServerError::Damaged(why)) => {
                let error = Some(json!({"error": "Error", "message": why}));
                Ok(Self { status: ThreadStatus::Error, error, ..Self::without_values(thread) })
            }
            loaded => loaded,
        }
    }
}

/// Both dialects' fields for a run. Its input and context aren't repeated.
#[derive(Serialize)]
pub struct RunJson<'a> {
    run_id: &'a str,
    thread_id: &'a str,
    assistant_id: Uuid,
    agent_id: &'a str,
    pub status: &'a str,
    metadata: &'a JsonMap,
    multitask_strategy: Strategy,
    kwargs: JsonMap,
    created_at: Time,
    updated_at: Time,
    error: Option<&'a str>,
}

impl<'a> RunJson<'a> {
    pub fn langgraph(run: &'a Run) -> Self {
        Self {
            run_id: run.id.as_str(),
            thread_id: run.thread_id.as_str(),
            assistant_id: assistant_id(&run.graph_id),
            agent_id: &run.graph_id,
            status: langgraph_status(&run.status),
            metadata: &run.settings.metadata,
            multitask_strategy: run.settings.strategy,
            kwargs: JsonMap::new(),
            created_at: Time(run.created_at),
            updated_at: Time(run.updated_at),
            error: run.error.as_deref(),
        }
    }

    pub fn open(run: &'a Run) -> Self {
        Self { status: open_status(&run.status), ..Self::langgraph(run) }
    }
}

/// The open specification has no `running`, and no word for a question.
pub fn open_status(status: &Status) -> &str {
    match status {
        Status::Running => "pending",
        Status::Waiting | Status::Cancelled => "interrupted",
        status => status.as_str(),
    }
}

pub fn json_body(body: Body) -> Response {
    ([(header::CONTENT_TYPE, "application/json")], body).into_response()
}

pub fn to_json(value: &impl Serialize) -> Vec<u8> {
    let mut bytes = Vec::with_capacity(1024);
    // Nothing here has keys that aren't text, and a vector takes any write.
    let _ = serde_json::to_writer(&mut bytes, value);
    bytes
}

/// A list that is written as its client reads it, so that only one large item is in memory.
pub fn json_list<E: Into<Refusal> + Send>(
    items: impl Stream<Item = Result<Vec<u8>, E>> + Send + 'static,
) -> Response {
    /// A write for each small item would cost more than the item.
    const CHUNK: usize = 64 << 10;
    json_body(Body::from_stream(async_stream::stream! {
        let mut chunk = b"[".to_vec();
        for await (place, item) in items.enumerate() {
            let item = match item {
                Ok(item) => item,
                Err(error) => return yield Err(error.into()),
            };
            chunk.extend((place > 0).then_some(b','));
            chunk.extend(item);
            if chunk.len() > CHUNK {
                yield Ok(std::mem::take(&mut chunk));
            }
        }
        chunk.push(b']');
        yield Ok::<_, Refusal>(chunk);
    }))
}
