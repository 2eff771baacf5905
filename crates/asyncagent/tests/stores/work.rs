//! Work of every kind that a store holds. `format-1.db` and `format-1.sql` are what commit 89879b9
//! wrote for [`begin`] before its process died, so this file also compiles against that commit.

use std::{sync::Arc, time::Duration};

use asyncagent_agent::{Agent, ScriptedModel};
use asyncagent_asgi_local::{NewRun, RunContext, Server, Step, Thread, ThreadQuery, Webhook};
use asyncagent_core::{
    AsyncSubAgent, JsonMap, Message, Role, Status, WebhookCall, WebhookError, WebhookSender,
    async_trait,
};
use asyncagent_middleware::{Middleware, is_notice};
use serde_json::json;
use tokio::sync::mpsc::UnboundedSender;

/// Passes each call on. With nobody listening, the call fails.
pub struct Receiver(pub UnboundedSender<WebhookCall>);

#[async_trait]
impl WebhookSender for Receiver {
    async fn send(&self, call: WebhookCall) -> Result<(), WebhookError> {
        self.0.send(call).map_err(|_| WebhookError::Failed("down".into()))
    }
}

pub fn large(what: &str) -> JsonMap {
    JsonMap::from_iter([
        ("what".into(), what.into()),
        ("padding".into(), "é\0".repeat(1_000).into()),
    ])
}

/// With `holds`, a run whose text begins with "hold" never ends.
pub fn register(server: &Server, holds: bool) {
    server.register("worker", move |run: RunContext| async move {
        if run.output().is_empty() {
            run.save(Step::from("begun").with_state("notes", "first", json!([1]))).await?;
        }
        if holds && run.text().starts_with("hold") {
            run.stopped().await;
        }
        Ok(format!("did {:.20} for {}", run.text(), json!(run.context().get("what"))))
    });
    server.register("asker", move |run: RunContext| async move {
        let first = run.ask(json!({"question": "first?", "more": large("question")}))?;
        if holds && run.text().starts_with("hold") {
            run.stopped().await;
        }
        Ok(format!("{first} {}", run.ask("second?")?))
    });
    let model = ScriptedModel::from_fn(|messages| match messages.last() {
        Some(last) if last.role != Role::Human || is_notice(last) => {
            Message::ai(last.text().into_owned())
        }
        Some(last) if last.text() == "list" => {
            Message::ai("").with_call("list_async_tasks", json!({}))
        }
        last => Message::ai("")
            .with_call("start_async_task", json!({"description": last.map(Message::text)})),
    });
    let worker = AsyncSubAgent::new("worker", "Works.", "worker");
    let subagents = Middleware::builder().subagent(worker).local(server.client()).build().unwrap();
    server.register("boss", Agent::new(model).with_subagents(subagents));
}

pub fn say(graph: &str, text: &str) -> NewRun {
    NewRun::new(graph, [Message::human(text)]).creating_thread()
}

pub async fn finish(server: &Server, thread: &str, run: NewRun) -> Status {
    let run = server.create_run(&thread.into(), run).await.unwrap();
    server.join(&run.thread_id, &run.id).await.unwrap().status.clone()
}

pub async fn until(mut is_done: impl AsyncFnMut() -> bool) {
    for _ in 0..6_000 {
        if is_done().await {
            return;
        }
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
    panic!("it didn't happen within a minute");
}

pub async fn notices(server: &Server, thread: &str) -> Vec<String> {
    let messages = server.messages(&thread.into(), 0..usize::MAX).await.unwrap();
    messages
        .iter()
        .filter(|message| is_notice(message))
        .map(|notice| notice.text().into())
        .collect()
}

pub async fn begin(server: &Server) {
    register(server, true);
    let with_large_values = |text| {
        let mut run = say("worker", text);
        (run.new_thread, run.settings.metadata) = (Some(large(text)), large("run"));
        run.settings.context = large("context").into();
        run
    };
    let mut done = with_large_values("done");
    done.settings.webhook = Some(Webhook { url: "http://receiver".into(), allow_private: false });
    finish(server, "done", done).await;

    server.create_run(&"running".into(), with_large_values("hold")).await.unwrap();
    server.create_run(&"running".into(), say("worker", &"queued ".repeat(500))).await.unwrap();

    finish(server, "waiting", say("asker", "ask")).await;
    finish(server, "waiting", NewRun::answering("asker", "a")).await;
    finish(server, "answered", say("asker", "hold")).await;
    server.create_run(&"answered".into(), NewRun::answering("asker", "a")).await.unwrap();

    finish(server, "boss", say("boss", "quick")).await;
    until(async || notices(server, "boss").await.len() == 1).await;
    finish(server, "boss", say("boss", "hold on")).await;
    let has_begun = |thread: &Arc<Thread>| {
        thread.has_state || thread.latest().is_some_and(|run| *run.graph_id == *"asker")
    };
    until(async || server.search(&ThreadQuery::default()).await.unwrap().iter().all(has_begun))
        .await;
}
