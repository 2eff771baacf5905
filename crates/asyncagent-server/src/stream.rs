//! A run as server-sent events.
//!
//! Events are worked out from the stored messages as the client reads. So nothing is buffered for
//! a slow reader, and any process can resume any stream, also after a restart.

use std::{option, sync::Arc, time::Duration};

use asyncagent_asgi_local::{Activity, Run, Server, ServerError, Thread};
use asyncagent_core::{Message, Question, Role};
use axum::response::{
    IntoResponse, Response, Sse,
    sse::{Event, KeepAlive},
};
use futures::{Stream, StreamExt};
use serde::Serialize;
use serde_json::{Value, json};

use crate::{
    error::{Refusal, Result},
    wire::{self, Full, Values},
};

pub const HEARTBEAT: Duration = Duration::from_secs(5);

#[derive(Clone, Copy)]
pub struct Modes {
    values: bool,
    updates: bool,
    messages: bool,
}

impl Modes {
    /// The modes in a request's `stream_mode`. Empty for the default.
    pub fn names(stream_mode: &Value) -> Result<Vec<String>> {
        let list = stream_mode.as_array().map_or(std::slice::from_ref(stream_mode), Vec::as_slice);
        let names = list.iter().filter(|mode| !mode.is_null() && **mode != "").map(|mode| {
            match mode.as_str() {
                // No graph here writes custom events, so that mode is simply empty.
                Some(name @ ("values" | "updates" | "messages-tuple" | "custom")) => {
                    Ok(name.to_owned())
                }
                name => Err(Refusal::unsupported(&format!(
                    "stream_mode: {}",
                    name.unwrap_or("not text")
                ))),
            }
        });
        names
            .collect::<Result<Vec<_>>>()
            .map(|names| if names == ["values"] { Vec::new() } else { names })
    }

    pub fn new(names: &[String]) -> Self {
        let has = |mode| names.iter().any(|name| name == mode);
        Self {
            values: names.is_empty() || has("values"),
            updates: has("updates"),
            messages: has("messages-tuple"),
        }
    }
}

/// An event's id: the position of the message that it is about, its kind, and for a token the
/// bytes of text sent so far. Events come in the order of their marks.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Mark(usize, u8, usize);

const INPUT: u8 = 1;
const TOKEN: u8 = 2;
const MESSAGE: u8 = 3;
const UPDATE: u8 = 4;
const VALUES: u8 = 5;

impl Mark {
    /// Where a `Last-Event-ID` leaves off. `-1` is the start.
    pub fn parse(id: &str) -> Result<Self> {
        let parse = || {
            let mut parts = id.splitn(3, '-');
            Some(Self(
                parts.next()?.parse().ok()?,
                parts.next()?.parse().ok()?,
                parts.next()?.parse().ok()?,
            ))
        };
        let start = matches!(id, "-1" | "-" | "").then(Self::default);
        start
            .or_else(parse)
            .ok_or_else(|| Refusal::invalid("`Last-Event-ID` is not an id from this stream, or -1"))
    }

    /// The mark after all that a run has done so far.
    pub fn now(run: &Run) -> Self {
        let end = run.messages.as_ref().map_or(0, |messages| messages.end);
        if run.status.is_working() { Self(end, INPUT, 0) } else { Self(usize::MAX, 0, 0) }
    }
}

struct Reader {
    server: Server,
    modes: Modes,
    sent: Mark,
    /// The id of the message whose tokens were sent, unless that was before a reconnect.
    streaming: Option<String>,
}

impl Reader {
    fn event(
        &mut self,
        wanted: bool,
        mark: Mark,
        name: &str,
        data: &impl Serialize,
    ) -> Option<Event> {
        (wanted && mark > self.sent).then(|| {
            self.sent = mark;
            let event =
                Event::default().event(name).data(String::from_utf8_lossy(&wire::to_json(data)));
            event.id(format!("{}-{}-{}", mark.0, mark.1, mark.2))
        })
    }

    /// How much of this message's text has gone out as tokens.
    fn streamed(&self, position: usize, id: Option<&str>) -> usize {
        let same = self.streaming.as_deref().is_none_or(|streaming| Some(streaming) == id);
        if (self.sent.0, self.sent.1) == (position, TOKEN) && same { self.sent.2 } else { 0 }
    }

    fn token(&mut self, run: &Run, position: usize) -> Option<Event> {
        let new = self.server.draft(run, |draft| {
            let rest = draft.text.get(self.streamed(position, Some(&draft.message_id))..)?;
            (draft.position == position && !rest.is_empty())
                .then(|| (draft.message_id.clone(), rest.to_owned(), draft.text.len()))
        });
        let (id, text, length) = new.flatten()?;
        // A model call that is retried starts over, under a new id.
        self.sent = self.sent.min(Mark(position, TOKEN, 0));
        let chunk = chunk(
            json!({"id": id, "tool_calls": [], "additional_kwargs": {}, "response_metadata": {}}),
            &text,
        );
        self.streaming = Some(id);
        self.event(true, Mark(position, TOKEN, length), "messages", &(chunk, origin(run, "model")))
    }

    fn message(
        &mut self,
        run: &Run,
        position: usize,
        message: &Message,
    ) -> impl Iterator<Item = Event> + use<> {
        let node = match message.role {
            Role::Ai => "model",
            Role::Tool => "tools",
            _ => "notices",
        };
        let full = json!(Full { thread_id: &run.thread_id, position, message });
        let rest = match self.streamed(position, message.id.as_deref()) {
            0 => full.clone(),
            streamed => chunk(full.clone(), message.text().get(streamed..).unwrap_or_default()),
        };
        let whole = self.event(
            self.modes.messages,
            Mark(position, MESSAGE, 0),
            "messages",
            &(rest, origin(run, node)),
        );
        let update = self.event(
            self.modes.updates,
            Mark(position, UPDATE, 0),
            "updates",
            &json!({node: {"messages": [full]}}),
        );
        whole.into_iter().chain(update)
    }

    async fn values(
        &mut self,
        thread: &Thread,
        mark: Mark,
        message_count: usize,
    ) -> Result<option::IntoIter<Event>> {
        if !self.modes.values || mark <= self.sent {
            return Ok(None.into_iter());
        }
        let values = Values::load(&self.server, thread, message_count).await?;
        Ok(self.event(true, mark, "values", &values).into_iter())
    }

    async fn ending(&mut self, thread: &Thread, run: &Run, end: usize) -> Result<Vec<Event>> {
        if let Some(error) = wire::error(run) {
            return Ok(self
                .event(true, Mark(end, VALUES, 0), "error", &error)
                .into_iter()
                .collect());
        }
        let Some(question) = run.open_question().map(Question::for_langchain) else {
            return Ok(Vec::new());
        };
        let update = self.event(
            self.modes.updates,
            Mark(end, UPDATE, 0),
            "updates",
            &json!({"__interrupt__": [question]}),
        );
        let values = Values::after(&self.server, thread, run).await?;
        Ok(update
            .into_iter()
            .chain(self.event(self.modes.values, Mark(end, VALUES, 0), "values", &values))
            .collect())
    }
}

/// A piece of a message, which LangChain adds to the pieces before it.
fn chunk(mut message: Value, text: &str) -> Value {
    let calls = message["tool_calls"].as_array().into_iter().flatten().enumerate().map(|(index, call)| {
        json!({"type": "tool_call_chunk", "index": index, "id": call["id"], "name": call["name"], "args": call["args"].to_string()})
    });
    message["tool_call_chunks"] = calls.collect();
    (message["type"], message["content"]) = ("AIMessageChunk".into(), text.into());
    message
}

fn origin(run: &Run, node: &str) -> Value {
    json!({"run_id": run.id, "thread_id": run.thread_id, "graph_id": run.graph_id, "langgraph_node": node})
}

/// A state is the whole thread, so one is sent only where LangGraph has a step: after a reply, and
/// after all the results of its calls. A notice goes with the reply to it.
fn ends_a_step(thread: &Thread, message: &Message, next: Option<&Message>) -> bool {
    match (&message.role, next) {
        (Role::Tool, None) => !thread.has_open_calls(),
        (Role::Tool | Role::Ai, next) => next.is_none_or(|next| next.role != message.role),
        _ => false,
    }
}

/// The run's events after `sent`, until it ends.
pub fn events(
    server: Server,
    run: Arc<Run>,
    modes: Modes,
    sent: Mark,
) -> impl Stream<Item = Result<Event>> {
    async_stream::try_stream! {
        let mut changes = server.subscribe(&run.thread_id);
        let mut reader = Reader { server: server.clone(), modes, sent, streaming: None };
        if sent == Mark::default() {
            yield Event::default().event("metadata").data(json!({"run_id": run.id, "attempt": run.attempt.max(1)}).to_string());
        }
        let mut next = sent.0;
        loop {
            let (thread, run) = match server.thread_and_run(&run.thread_id, &run.id).await {
                Err(ServerError::NoRun(_) | ServerError::NoThread(_)) => return,
                found => found?,
            };
            let (first, end) = run.messages.as_ref().map_or((0, 0), |own| (own.start.max(run.input.end), own.end));
            if run.messages.is_none() && run.status.is_working() && !server.is_stopping() {
                changes.changed().await;
                continue;
            }
            let input = reader.values(&thread, Mark(first, INPUT, 0), first).await?;
            for event in input.filter(|_| run.messages.is_some()) {
                yield event;
            }
            next = next.max(first);
            while next < end {
                // With the one after it, which tells whether a step ends here.
                let messages = server.messages(&thread.id, next..(next + 2).min(end)).await?;
                let Some(message) = messages.first() else { break };
                for event in reader.message(&run, next, message) {
                    yield event;
                }
                if ends_a_step(&thread, message, messages.get(1)) {
                    for event in reader.values(&thread, Mark(next, VALUES, 0), next + 1).await? {
                        yield event;
                    }
                }
                next += 1;
            }
            if !run.status.is_working() {
                // The last state is always sent.
                if end > first {
                    for event in reader.values(&thread, Mark(end - 1, VALUES, 0), end).await? {
                        yield event;
                    }
                }
                for event in reader.ending(&thread, &run, end).await? {
                    yield event;
                }
                return;
            }
            // A stream that breaks off is resumed by the SDKs; one that ends would pass for complete.
            if server.is_stopping() {
                Err(ServerError::Stopped)?;
            }
            if !modes.messages {
                changes.changed().await;
                continue;
            }
            loop {
                if let Some(event) = reader.token(&run, end) {
                    yield event;
                }
                if changes.activity().await == Activity::Write {
                    break;
                }
            }
        }
    }
}

pub fn sse(events: impl Stream<Item = Result<Event>> + Send + 'static) -> Response {
    let stream =
        Sse::new(events.boxed()).keep_alive(KeepAlive::new().interval(HEARTBEAT).text("heartbeat"));
    ([("x-accel-buffering", "no")], stream).into_response()
}
