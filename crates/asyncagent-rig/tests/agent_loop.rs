//! Through rig's own agent loop, with rig's mock model, on paused time.

use std::time::Duration;

use asyncagent_asgi_local::{RunContext, Server};
use asyncagent_middleware::{AsyncSubAgent, Middleware, Mode};
use asyncagent_rig::{RigGraph, Tasks};
use rig_agent::{
    Agent, AgentBuilder,
    core::test_utils::{MockCompletionModel, MockTurn},
};
use serde_json::json;

fn start() -> MockTurn {
    MockTurn::tool_call("c1", "start_async_task", json!({"description": "tides"}))
}

fn supervisor(
    tasks: &Tasks,
    turns: impl IntoIterator<Item = MockTurn>,
) -> (Agent, MockCompletionModel) {
    let model = MockCompletionModel::from_turns(turns);
    (
        AgentBuilder::new(model.clone())
            .dynamic_tools(tasks.tools())
            .add_hook(tasks.clone())
            .default_max_turns(9)
            .build(),
        model,
    )
}

fn last_request(model: &MockCompletionModel) -> Vec<String> {
    model
        .requests()
        .pop()
        .unwrap()
        .chat_history
        .iter()
        .map(|message| json!(message).to_string())
        .collect()
}

async fn slow_worker() -> Middleware {
    let server = Server::start().await;
    server.register("worker", |_: RunContext| async {
        tokio::time::sleep(Duration::from_secs(60)).await;
        Ok("NOTES")
    });
    Middleware::builder()
        .subagent(AsyncSubAgent::new("worker", "Works.", "worker"))
        .local(server.client())
        .build()
        .unwrap()
}

#[tokio::test(start_paused = true)]
async fn an_outcome_wakes_the_agent_survives_a_failed_turn_and_then_stays_in_place() {
    let (subagents, mut history) = (slow_worker().await, Vec::new());
    let tasks = Tasks::new(&subagents, "chat");
    let (agent, model) = supervisor(
        &tasks,
        [start(), MockTurn::text("Started."), MockTurn::error("down"), MockTurn::text("Here.")],
    );
    agent.chat("Go.", &mut history).await.unwrap();
    assert_eq!(last_request(&model).len(), 3);
    tasks.wake().await;
    agent.chat(Tasks::WAKE, &mut history).await.unwrap_err();
    agent.chat("Any news?", &mut history).await.unwrap();
    let told = last_request(&model);
    assert!(told.last().unwrap().contains("NOTES"));

    let tasks =
        Tasks::restore(&subagents, serde_json::from_value(json!(tasks.saved().await)).unwrap());
    assert!(!tasks.wake_or_done().await);
    let (agent, model) = supervisor(&tasks, [MockTurn::text("Bye.")]);
    agent.chat("Thanks.", &mut history).await.unwrap();
    let later = last_request(&model);
    assert_eq!((&later[..told.len()], later.len()), (&told[..], told.len() + 2));
}

#[tokio::test(start_paused = true)]
async fn a_history_that_was_dropped_gets_a_roster() {
    let tasks = Tasks::new(&slow_worker().await, "chat");
    let (agent, model) =
        supervisor(&tasks, [start(), MockTurn::text("Started."), MockTurn::text("Yes.")]);
    agent.prompt("Go.").await.unwrap();
    agent.prompt("Is anything running?").await.unwrap();
    assert!(last_request(&model).concat().contains("(worker, running): tides"));
}

#[tokio::test(start_paused = true)]
async fn a_rig_subagent_gets_a_fork_and_its_result_comes_back() {
    let (server, worker) = (Server::start().await, MockCompletionModel::text("NOTES"));
    server.register("worker", RigGraph::new(AgentBuilder::new(worker.clone()).build()));
    let spec = AsyncSubAgent::new("worker", "Works.", "worker").with_mode(Mode::Fork);
    let tasks = Tasks::new(
        &Middleware::builder().subagent(spec).local(server.client()).build().unwrap(),
        "chat",
    );
    let list = MockTurn::tool_call("c0", "list_async_tasks", json!({}));
    let wait = MockTurn::tool_call("c2", "wait_async_tasks", json!({}));
    let (agent, model) = supervisor(&tasks, [list, start(), wait, MockTurn::text("Done.")]);
    agent.prompt("BACKGROUND").await.unwrap();

    let forked = last_request(&worker);
    let [first, call, rest] = &forked[..] else { panic!("{forked:?}") };
    assert!(
        first.contains("BACKGROUND") && call.contains("list_async_tasks") && rest.contains("tides")
    );
    assert_eq!(last_request(&model).concat().matches("NOTES").count(), 1);
}
