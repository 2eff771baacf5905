//! All of a thread's runs as one stream, in the protocol of LangChain's `useStream`.
//!
//! Each connection begins with the latest run, from its start. A client knows a repeated event by
//! its id. A message's events have none: they begin it anew, as they may be cut otherwise.

use std::{
    collections::{BTreeSet, HashMap},
    sync::Arc,
};

use asyncagent_asgi_local::{Run, SUBGRAPHS, Server, ServerError};
use asyncagent_core::{Message, Role, Status, ThreadId, clock};
use axum::response::sse::Event;
use futures::Stream;
use serde::Deserialize;
use serde_json::{Value, json};

use super::{Item, Mark, Modes, items};
use crate::error::Result;

/// How many sequence numbers each run has.
const NUMBERS: u64 = 1 << 28;

/// The sequence number that all of a run's events come after.
pub fn first_number(run: &Run) -> u64 {
    run.number * NUMBERS
}

#[derive(Deserialize)]
pub struct Filter {
    channels: Vec<String>,
    namespaces: Option<Vec<Vec<String>>>,
    depth: Option<usize>,
    since: Option<u64>,
}

impl Filter {
    fn has(&self, channel: &str) -> bool {
        self.channels.iter().any(|own| own.split(':').next() == Some(channel))
    }

    fn covers(&self, namespace: &[String]) -> bool {
        let is_under = |prefix: &Vec<String>| {
            let same = |(wanted, own): (&String, &String)| {
                wanted == own || own.split(':').next() == Some(wanted)
            };
            let depth = namespace.len().checked_sub(prefix.len());
            depth.is_some_and(|depth| self.depth.is_none_or(|most| depth <= most))
                && prefix.iter().zip(namespace).all(same)
        };
        self.namespaces.as_ref().is_none_or(|all| all.is_empty() || all.iter().any(is_under))
    }

    /// The run stream's modes that its channels are made from. Any event tells of a subgraph.
    fn modes(&self) -> Vec<String> {
        let sources = [
            ("values", self.has("values")),
            ("updates", self.has("updates") || self.has("tools") || self.has("lifecycle")),
            ("messages-tuple", self.has("messages")),
            ("custom", self.has("custom")),
            (SUBGRAPHS, true),
        ];
        sources
            .into_iter()
            .filter(|(_, is_wanted)| *is_wanted)
            .map(|(mode, _)| mode.into())
            .collect()
    }
}

/// Turns one run's items into events.
struct Translator<'a> {
    filter: &'a Filter,
    run: &'a Run,
    number: u64,
    /// The text so far of each message that has begun, by its subgraph and id.
    texts: HashMap<(Vec<String>, String), String>,
    subgraphs: BTreeSet<Vec<String>>,
    events: Vec<Event>,
}

impl Translator<'_> {
    fn add(&mut self, method: &str, namespace: &[String], id: Option<String>, data: Value) {
        self.number += 1;
        let channel = method.split('.').next().unwrap_or(method);
        let is_new = self.filter.since.is_none_or(|since| self.number > since);
        if is_new && self.filter.has(channel) && self.filter.covers(namespace) {
            let params = json!({"namespace": namespace, "timestamp": clock::now().as_millisecond(), "data": data});
            let mut event =
                json!({"type": "event", "seq": self.number, "method": method, "params": params});
            if let Some(id) = id {
                event["event_id"] = format!("{}:{method}:{id}", self.run.id).into();
            }
            self.events.push(Event::default().event(method).data(event.to_string()));
        }
    }

    fn lifecycle(&mut self, namespace: &[String], state: &str, error: Option<&str>) {
        let name =
            namespace.last().and_then(|it| it.split(':').next()).unwrap_or(&self.run.graph_id);
        let mut data = json!({"event": state, "graph_name": name});
        error.into_iter().for_each(|error| data["error"] = error.into());
        self.add("lifecycle", namespace, Some(format!("{state}{namespace:?}")), data);
    }

    fn item(&mut self, Item { mark, name, namespace, json }: Item) {
        if !namespace.is_empty() && self.subgraphs.insert(namespace.clone()) {
            self.lifecycle(&namespace, "started", None);
        }
        let (mut data, id) =
            (serde_json::from_str::<Value>(&json).unwrap_or_default(), Some(mark.to_string()));
        data.as_object_mut().and_then(|fields| fields.remove("__interrupt__"));
        match name.as_str() {
            "values" => self.add("values", &namespace, id, data),
            "custom" => self.add("custom", &namespace, id, json!({"payload": data})),
            "messages" => self.tokens(&namespace, &data[0]),
            "updates" => {
                for (node, update) in data.as_object().into_iter().flatten() {
                    let messages =
                        Vec::<Message>::deserialize(&update["messages"]).unwrap_or_default();
                    messages.iter().for_each(|message| self.send_whole(&namespace, message));
                    self.add(
                        "updates",
                        &namespace,
                        Some(format!("{mark}{node}")),
                        json!({"node": node, "values": update}),
                    );
                }
            }
            _ => {}
        }
    }

    fn tokens(&mut self, namespace: &[String], piece: &Value) {
        let Ok(Message { role: Role::Ai, id: Some(id), content, .. }) = Message::deserialize(piece)
        else {
            return;
        };
        let (key, text) = ((namespace.to_vec(), id), content.text());
        if text.is_empty() {
            return;
        }
        if !self.texts.contains_key(&key) {
            self.add(
                "messages",
                namespace,
                None,
                json!({"event": "message-start", "role": "ai", "id": key.1}),
            );
            let block = json!({"event": "content-block-start", "index": 0, "content": {"type": "text", "text": ""}});
            self.add("messages", namespace, None, block);
        }
        self.texts.entry(key).or_default().push_str(&text);
        let delta = json!({"event": "content-block-delta", "index": 0, "delta": {"type": "text-delta", "text": text}});
        self.add("messages", namespace, None, delta);
    }

    /// For a message that is whole.
    fn send_whole(&mut self, namespace: &[String], message: &Message) {
        if let Some(id) = message
            .id
            .clone()
            .filter(|id| self.texts.contains_key(&(namespace.to_vec(), id.clone())))
        {
            self.texts.insert((namespace.to_vec(), id.clone()), message.text().into());
            self.finish_message((namespace.to_vec(), id));
        }
        for call in &message.tool_calls {
            let data = json!({"event": "tool-started", "tool_call_id": call.id, "tool_name": call.name, "input": call.args});
            self.add("tools", namespace, Some(format!("call{namespace:?}{}", call.id)), data);
        }
        if let Some(id) = &message.tool_call_id {
            let data = match message.is_error() {
                true => {
                    json!({"event": "tool-error", "tool_call_id": id, "message": message.text()})
                }
                false => {
                    json!({"event": "tool-finished", "tool_call_id": id, "output": message.content})
                }
            };
            self.add("tools", namespace, Some(format!("result{namespace:?}{id}")), data);
        }
    }

    fn finish_message(&mut self, key: (Vec<String>, String)) {
        let content = json!({"type": "text", "text": self.texts.remove(&key)});
        self.add(
            "messages",
            &key.0,
            None,
            json!({"event": "content-block-finish", "index": 0, "content": content}),
        );
        self.add("messages", &key.0, None, json!({"event": "message-finish"}));
    }

    /// `run` is as it ended.
    fn end(&mut self, run: &Run) {
        Vec::from_iter(self.texts.keys().cloned())
            .into_iter()
            .for_each(|key| self.finish_message(key));
        let state = match run.status {
            Status::Success => "completed",
            Status::Error | Status::Timeout => "failed",
            _ => "interrupted",
        };
        std::mem::take(&mut self.subgraphs)
            .iter()
            .rev()
            .for_each(|it| self.lifecycle(it, state, None));
        self.number = first_number(run) + NUMBERS / 2;
        let asked = run.open_question().filter(|_| run.next_run.is_none());
        for question in asked.into_iter().flat_map(|it| it.for_langchain()) {
            let data = json!({"interrupt_id": question.id, "payload": question.value});
            self.add("input.requested", &[], Some(question.id), data);
        }
        self.lifecycle(&[], state, run.error.as_deref());
    }
}

/// The run after this one, or the latest, once there is one.
async fn next_run(server: &Server, thread_id: &ThreadId, last: Option<&Run>) -> Result<Arc<Run>> {
    let mut changes = server.subscribe(thread_id);
    loop {
        let next = match (server.thread(thread_id).await, last) {
            (Err(ServerError::NoThread(_)), _) => None,
            (thread, None) => thread?.latest().cloned(),
            (thread, Some(last)) => {
                let thread = thread?;
                thread
                    .last
                    .iter()
                    .chain(&thread.current)
                    .find(|run| run.number > last.number)
                    .cloned()
            }
        };
        if let Some(run) = next {
            return Ok(run);
        }
        if server.is_stopping() {
            return Err(ServerError::Stopped.into());
        }
        changes.changed().await;
    }
}

pub fn events(
    server: Server,
    thread_id: ThreadId,
    filter: Filter,
) -> impl Stream<Item = Result<Event>> {
    let names = filter.modes();
    let (modes, listener) = (Modes::new(&names), server.listen(&thread_id, names));
    async_stream::try_stream! {
        yield Event::default().comment("ready");
        let mut last = None;
        loop {
            let run = next_run(&server, &thread_id, last.as_deref()).await?;
            let mut translator = Translator {
                filter: &filter, run: &run, number: first_number(&run),
                texts: HashMap::new(), subgraphs: BTreeSet::new(), events: Vec::new(),
            };
            translator.lifecycle(&[], "running", None);
            for event in std::mem::take(&mut translator.events) { yield event; }
            for await item in items(server.clone(), run.clone(), (modes, Some(&listener)), Mark::default()) {
                translator.item(item?);
                for event in std::mem::take(&mut translator.events) { yield event; }
            }
            let ended = match server.run(&thread_id, &run.id).await {
                Err(ServerError::NoRun(_) | ServerError::NoThread(_)) => run.clone(),
                ended => ended?,
            };
            translator.end(&ended);
            for event in translator.events { yield event; }
            last = Some(run);
        }
    }
}
