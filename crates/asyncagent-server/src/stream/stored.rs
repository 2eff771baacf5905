//! A run's events, worked out from its stored messages as the client reads. So nothing is buffered
//! for a slow reader, and any process can resume any stream, also after a restart.

use std::{option, sync::Arc};

use asyncagent_asgi_local::{Activity, Run, Server, ServerError, Thread};
use asyncagent_core::{Message, Role};
use futures::Stream;
use serde::Serialize;
use serde_json::{Value, json};

use super::{INPUT, Item, MESSAGE, Mark, Modes, TOKEN, UPDATE, VALUES, ending};
use crate::{
    error::Result,
    wire::{Full, Values},
};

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
    ) -> Option<Item> {
        (wanted && mark > self.sent).then(|| {
            self.sent = mark;
            Item::new(mark, name, data)
        })
    }

    /// How much of this message's text has gone out as tokens.
    fn streamed(&self, position: usize, id: Option<&str>) -> usize {
        let same = self.streaming.as_deref().is_none_or(|streaming| Some(streaming) == id);
        if (self.sent.0, self.sent.1) == (position, TOKEN) && same { self.sent.2 } else { 0 }
    }

    fn token(&mut self, run: &Run, position: usize) -> Option<Item> {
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
    ) -> impl Iterator<Item = Item> + use<> {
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
    ) -> Result<option::IntoIter<Item>> {
        if !self.modes.values || mark <= self.sent {
            return Ok(None.into_iter());
        }
        let values = Values::load(&self.server, thread, message_count).await?;
        Ok(self.event(true, mark, "values", &values).into_iter())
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
) -> impl Stream<Item = Result<Item>> {
    async_stream::try_stream! {
        let mut changes = server.subscribe(&run.thread_id);
        let mut reader = Reader { server: server.clone(), modes, sent, streaming: None };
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
                for event in ending(&server, (&thread, &run), modes, end).await?.filter(|it| it.mark > sent) {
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
