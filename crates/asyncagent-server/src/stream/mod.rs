//! A run as server-sent events.

mod live;
mod stored;
pub mod threadwide;

use std::{sync::Arc, time::Duration};

use asyncagent_asgi_local::{Listener, Run, Server, Thread};
use axum::response::{
    IntoResponse, Response, Sse,
    sse::{Event, KeepAlive},
};
use futures::{Stream, StreamExt, stream::BoxStream};
use serde::Serialize;
use serde_json::{Value, json};

use crate::{
    error::{Refusal, Result},
    wire::{self, Values},
};

pub const HEARTBEAT: Duration = Duration::from_secs(5);

#[derive(Clone, Copy)]
pub struct Modes {
    values: bool,
    updates: bool,
    messages: bool,
}

impl Modes {
    pub const KNOWN: [&str; 4] = ["values", "updates", "messages-tuple", "custom"];

    /// The modes in a request's `stream_mode`. Empty for the default.
    pub fn names(stream_mode: &Value) -> Result<Vec<String>> {
        let list = stream_mode.as_array().map_or(std::slice::from_ref(stream_mode), Vec::as_slice);
        let names = list.iter().filter(|mode| !mode.is_null() && **mode != "").map(|mode| {
            let name = mode.as_str().unwrap_or("not text");
            match Self::KNOWN.contains(&name) {
                true => Ok(name.to_owned()),
                false => Err(Refusal::invalid(format!(
                    "`stream_mode: {name}` is not supported: use {}",
                    Self::KNOWN.join(", ")
                ))),
            }
        });
        names
            .collect::<Result<Vec<_>>>()
            .map(|names| if names == ["values"] { Vec::new() } else { names })
    }

    pub fn or_usual(names: &[String]) -> Vec<String> {
        if names.is_empty() { vec!["values".into()] } else { names.into() }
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

impl std::fmt::Display for Mark {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}-{}-{}", self.0, self.1, self.2)
    }
}

/// One event of a run.
pub struct Item {
    mark: Mark,
    name: String,
    /// The subgraph that it is from, or nothing.
    namespace: Vec<String>,
    json: String,
}

impl Item {
    fn new(mark: Mark, name: &str, data: &impl Serialize) -> Self {
        let json = serde_json::to_string(data).unwrap_or_default();
        Self { mark, name: name.into(), namespace: Vec::new(), json }
    }

    fn into_event(self) -> Event {
        // A node's name may be any text, and an event's is one line.
        let name = [vec![self.name], self.namespace].concat().join("|").replace(['\r', '\n'], " ");
        Event::default().event(name).data(self.json).id(self.mark.to_string())
    }
}

/// The error or the question of a run that has ended, with marks at this position.
async fn ending(
    server: &Server,
    (thread, run): (&Thread, &Run),
    modes: Modes,
    end: usize,
) -> Result<std::vec::IntoIter<Item>> {
    let mut items =
        Vec::from_iter(wire::error(run).map(|it| Item::new(Mark(end, VALUES, 0), "error", &it)));
    if let Some(question) = run.open_question() {
        let update = json!({"__interrupt__": question.for_langchain()});
        items.extend(modes.updates.then(|| Item::new(Mark(end, UPDATE, 0), "updates", &update)));
        if modes.values {
            items.push(Item::new(
                Mark(end, VALUES, 0),
                "values",
                &Values::after(server, thread, run).await?,
            ));
        }
    }
    Ok(items.into_iter())
}

/// The run's events after `sent`, until it ends. A graph that keeps its own state is listened to.
fn items<'a>(
    server: Server,
    run: Arc<Run>,
    (modes, listener): (Modes, Option<&'a Listener>),
    sent: Mark,
) -> BoxStream<'a, Result<Item>> {
    match listener.filter(|_| server.keeps_own_state(&run.graph_id)) {
        Some(listener) => live::events(server, run, (modes, listener), sent).boxed(),
        None => stored::events(server, run, modes, sent).boxed(),
    }
}

pub fn events(
    server: Server,
    run: Arc<Run>,
    (modes, listener): (Modes, Option<Listener>),
    sent: Mark,
) -> impl Stream<Item = Result<Event>> {
    async_stream::try_stream! {
        if sent == Mark::default() {
            yield Event::default().event("metadata").data(json!({"run_id": run.id, "attempt": run.attempt.max(1)}).to_string());
        }
        for await item in items(server, run, (modes, listener.as_ref()), sent) {
            yield item?.into_event();
        }
    }
}

pub fn sse(events: impl Stream<Item = Result<Event>> + Send + 'static) -> Response {
    let stream =
        Sse::new(events.boxed()).keep_alive(KeepAlive::new().interval(HEARTBEAT).text("heartbeat"));
    ([("x-accel-buffering", "no")], stream).into_response()
}
