//! A supervisor whose subagents fail, ask and hang, tested on paused time with no network.

use asyncagent_agent::{Agent, ScriptedModel};
use asyncagent_asgi_local::{GraphError, NewRun, RunContext, Server};
use asyncagent_middleware::{AsyncSubAgent, Message, Middleware};
use serde_json::json;
use std::time::Duration;

#[tokio::main(flavor = "current_thread", start_paused = true)]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let server = Server::start().await;
    server.register("worker", |run: RunContext| async move {
        match run.text().as_str() {
            "fail" => Err(GraphError::from("out of paper")),
            "ask" => Ok(run.ask("Which colour?")?.to_string()),
            _ => std::future::pending().await,
        }
    });
    let worker =
        AsyncSubAgent::new("worker", "Works.", "worker").with_timeout(Duration::from_secs(3600));
    let starts = ["fail", "ask", "hang"].iter().fold(Message::ai(""), |reply, task| {
        reply.with_call("start_async_task", json!({"description": task}))
    });
    let model = ScriptedModel::new([
        starts,
        Message::ai("").with_call("wait_async_tasks", json!({})),
        Message::ai("One left."),
        Message::ai("It timed out."),
    ]);
    server.register(
        "boss",
        Agent::new(model.clone())
            .with_subagents(Middleware::builder().subagent(worker).local(server.client()).build()?),
    );

    server
        .create_run(&"chat".into(), NewRun::new("boss", [Message::human("Go.")]).creating_thread())
        .await?;
    tokio::time::sleep(Duration::from_secs(7200)).await;

    let heard: String = model.calls().last().unwrap().iter().map(Message::text).collect();
    assert!(
        ["out of paper", "Which colour?", "<status>timeout"]
            .iter()
            .all(|words| heard.contains(words))
    );
    println!("{heard}");
    Ok(())
}
