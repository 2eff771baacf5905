#![allow(dead_code, reason = "each test file uses its own part")]

use std::{
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
    time::Duration,
};

use asyncagent_agent::*;
use asyncagent_asgi_local::*;
use asyncagent_core::*;
use asyncagent_middleware::{Middleware, MiddlewareBuilder, is_notice};
use serde_json::{Value, json};

pub async fn pass(seconds: u64) {
    tokio::time::sleep(Duration::from_secs(seconds)).await;
}

pub fn on(server: &Server, graph: &str) -> MiddlewareBuilder {
    Middleware::builder()
        .subagent(AsyncSubAgent::new(graph, "Works.", graph))
        .local(server.client())
}

pub fn host(server: &Server, name: &str, model: &ScriptedModel, subagents: MiddlewareBuilder) {
    server.register(name, Agent::new(model.clone()).with_subagents(subagents.build().unwrap()));
}

pub fn starts(count: usize, description: &str) -> Message {
    (0..count).fold(Message::ai(""), |message, _| {
        message.with_call("start_async_task", json!({"description": description}))
    })
}

/// Starts tasks when it is given work, and otherwise repeats what it last heard.
pub fn delegator(count: usize, description: &'static str) -> ScriptedModel {
    ScriptedModel::from_fn(move |messages| match messages.last().unwrap() {
        last if last.role == Role::Human && !is_notice(last) => starts(count, description),
        last => Message::ai(format!("heard {}", last.text())),
    })
}

pub const TOP: &str = "top";

pub async fn send(server: &Server, graph: &str, text: &str, strategy: Strategy) -> Arc<Run> {
    let run = NewRun::new(graph, [Message::human(text)]).with_strategy(strategy).creating_thread();
    server.create_run(&TOP.into(), run).await.unwrap()
}

pub async fn say(server: &Server, graph: &str, text: &str) -> Arc<Run> {
    let run = send(server, graph, text, Strategy::Enqueue).await;
    server.join(&run.thread_id, &run.id).await.unwrap()
}

pub async fn history(server: &Server) -> Vec<Message> {
    server.messages(&TOP.into(), 0..usize::MAX).await.unwrap()
}

pub async fn notices(server: &Server) -> Vec<String> {
    history(server)
        .await
        .iter()
        .filter(|message| is_notice(message))
        .map(|message| message.text().into_owned())
        .collect()
}

pub async fn threads(server: &Server) -> Vec<Arc<Thread>> {
    server.search(&ThreadQuery::default()).await.unwrap()
}

pub async fn child(server: &Server) -> Arc<Thread> {
    server.search(&ThreadQuery::children_of(&TOP.into())).await.unwrap().remove(0)
}

/// A tool that counts its calls, and then takes as many seconds as it is told.
pub fn counting(name: &str) -> (FnTool, Arc<AtomicUsize>) {
    let count = Arc::new(AtomicUsize::new(0));
    let counter = count.clone();
    let tool = FnTool::new(name, "Counts.", json!({"type": "object"}), move |args: Value, _| {
        counter.fetch_add(1, SeqCst);
        async move {
            pass(args["seconds"].as_u64().unwrap_or(0)).await;
            Ok("counted")
        }
    });
    (tool, count)
}
