//! The middleware, as a library user calls it.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use asyncagent_asgi_local::{RunContext, Server};
use asyncagent_middleware::{AsyncSubAgent, Conversation, Message, Middleware};
use asyncagent_server::Api;
use futures::future::join_all;
use serde_json::{Value, json};
use tokio::sync::mpsc;

use crate::{median, row, text};

pub async fn server() -> Server {
    let server = Server::start().await;
    server.register("echo", |run: RunContext| async move { Ok(run.text()) });
    server.register("parked", |run: RunContext| async move {
        run.stopped().await;
        Ok(())
    });
    server
}

pub fn spec(graph: &str) -> AsyncSubAgent {
    AsyncSubAgent::new(graph, "Works.", graph).with_max_running(usize::MAX)
}

pub fn middleware(server: &Server, spec: AsyncSubAgent) -> Middleware {
    Middleware::builder()
        .subagent(spec)
        .local(server.client())
        .max_tasks(usize::MAX)
        .build()
        .unwrap()
}

/// One turn with one call, as a host makes it.
pub async fn call(
    subagents: &Middleware,
    conversation: &mut Conversation,
    tool: &str,
    args: Value,
) -> Value {
    conversation.push(Message::ai("").with_call(tool, args));
    let command = subagents.run_tools(conversation).await;
    let reply =
        serde_json::from_str(&command.messages[0].text()).unwrap_or_else(|_| panic!("{command:?}"));
    conversation.apply(command);
    reply
}

pub async fn start(subagents: &Middleware, conversation: &mut Conversation) -> Value {
    call(subagents, conversation, "start_async_task", json!({"description": text()})).await["task_id"].take()
}

async fn lifecycles() {
    const CONVERSATIONS: usize = 64;
    const EACH: usize = 3_000;
    let subagents = middleware(&server().await, spec("echo"));
    let began = Instant::now();
    let supervisors = (0..CONVERSATIONS).map(|n| {
        let subagents = subagents.clone();
        tokio::spawn(async move {
            let mut conversation = Conversation::new(n.to_string());
            for _ in 0..EACH {
                let id = start(&subagents, &mut conversation).await;
                subagents.wake(&conversation).await;
                assert_eq!(
                    call(&subagents, &mut conversation, "check_async_task", json!({"task_id": id}))
                        .await["result"],
                    text()
                );
                conversation.messages.clear();
            }
            (conversation, Instant::now())
        })
    });
    let ended = join_all(supervisors)
        .await
        .into_iter()
        .map(|supervisor| supervisor.unwrap().1)
        .max()
        .unwrap();
    row(
        "Start, finish and check in-process, tasks a second",
        format!("{:.0}", (CONVERSATIONS * EACH) as f64 / (ended - began).as_secs_f64()),
    );
}

async fn with_tracked_tasks(tracked: usize) {
    let server = server().await;
    let (subagents, mut conversation) =
        (middleware(&server, spec("parked")), Conversation::new("one"));
    for _ in 0..tracked {
        start(&subagents, &mut conversation).await;
    }
    let (mut starts, mut checks, mut lists, mut notices) =
        (Vec::new(), Vec::new(), Vec::new(), Vec::new());
    for round in 0..1_000 {
        let began = Instant::now();
        let id = json!({"task_id": start(&subagents, &mut conversation).await});
        starts.push(began.elapsed());
        let began = Instant::now();
        assert_eq!(
            call(&subagents, &mut conversation, "check_async_task", id.clone()).await["status"],
            "running"
        );
        checks.push(began.elapsed());
        call(&subagents, &mut conversation, "cancel_async_task", id).await;
        if round < 11 {
            let began = Instant::now();
            assert_eq!(
                call(
                    &subagents,
                    &mut conversation,
                    "list_async_tasks",
                    json!({"status_filter": "running"})
                )
                .await["total"],
                tracked
            );
            lists.push(began.elapsed());
            let began = Instant::now();
            assert!(subagents.notices(&conversation).await.messages.is_empty());
            notices.push(began.elapsed());
        }
    }
    let [start, check, list, notices] = [starts, checks, lists, notices].map(median);
    row(
        format!("With {tracked} live tasks: start, check, list, notices"),
        format!("{start:.0?}, {check:.0?}, {list:.1?}, {notices:.1?}"),
    );
    server.shutdown().await;
}

async fn wake(remote: bool) {
    let (server, (sender, mut ends)) = (server().await, mpsc::unbounded_channel());
    let sender = Arc::new(sender);
    server.register("timed", move |_: RunContext| {
        let sender = sender.clone();
        async move {
            tokio::time::sleep(Duration::from_millis(5)).await;
            Ok(sender.send(Instant::now())?)
        }
    });
    let mut spec = spec("timed");
    if remote {
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        spec = spec.with_url(format!("http://{}", listener.local_addr().unwrap()));
        tokio::spawn(Api::new(server.clone()).serve(listener));
    }
    let (subagents, mut conversation, mut samples) =
        (middleware(&server, spec), Conversation::new("one"), Vec::new());
    for _ in 0..300 {
        start(&subagents, &mut conversation).await;
        subagents.wake(&conversation).await;
        samples.push(ends.recv().await.unwrap().elapsed());
        conversation.apply(subagents.notices(&conversation).await);
    }
    row(
        format!(
            "From a task's end to the wake, {}",
            if remote { "on our server" } else { "in-process" }
        ),
        format!("{:.0?}", median(samples)),
    );
    server.shutdown().await;
}

pub async fn run() {
    lifecycles().await;
    for tracked in [10, 1_000, 10_000] {
        // On a worker, as an agent would be, and not on the thread that blocks on `main`.
        tokio::spawn(with_tracked_tasks(tracked)).await.unwrap();
    }
    for remote in [false, true] {
        tokio::spawn(wake(remote)).await.unwrap();
    }
}
