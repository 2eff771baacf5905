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
    middleware(&slow_server().await)
}

async fn slow_server() -> Server {
    let server = Server::start().await;
    server.register("worker", |_: RunContext| async {
        tokio::time::sleep(Duration::from_secs(60)).await;
        Ok("NOTES")
    });
    server
}

fn middleware(server: &Server) -> Middleware {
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

#[tokio::test(start_paused = true)]
async fn a_launch_in_a_turn_that_was_never_saved_is_tracked_and_not_repeated() {
    for repeats_the_turn in [true, false] {
        let server = slow_server().await;
        let tasks = Tasks::new(&middleware(&server), "chat");
        let saved = json!(tasks.saved().await);
        supervisor(&tasks, [start(), MockTurn::text("Started.")]).0.prompt("Go.").await.unwrap();
        drop(tasks);

        let tasks = Tasks::restore(&middleware(&server), serde_json::from_value(saved).unwrap());
        if repeats_the_turn {
            supervisor(&tasks, [start(), MockTurn::text("Started.")])
                .0
                .prompt("Go.")
                .await
                .unwrap();
        }
        assert!(tasks.wake_or_done().await);
        let (agent, model) =
            supervisor(&tasks, [MockTurn::text("Here."), start(), MockTurn::text("Again.")]);
        agent.prompt(Tasks::WAKE).await.unwrap();
        assert_eq!(last_request(&model).concat().matches("NOTES").count(), 1);
        assert_eq!(
            (server.count(&Default::default()).await.unwrap(), tasks.list().await.len()),
            (1, 1)
        );
        agent.prompt("Go.").await.unwrap();
        assert_eq!(tasks.list().await.len(), 2);
    }
}

#[tokio::test(start_paused = true)]
async fn a_wait_holds_up_no_other_call() {
    let tasks = Tasks::new(&slow_worker().await, "chat");
    let wait = MockTurn::tool_call("c2", "wait_async_tasks", json!({}));
    let (agent, _) = supervisor(&tasks, [start(), wait, MockTurn::text("Done.")]);
    let meanwhile = async {
        tokio::time::sleep(Duration::from_secs(1)).await;
        tasks.list().await[0].status().to_string()
    };
    let (turn, status) = tokio::join!(agent.prompt("Go.").into_future(), meanwhile);
    assert_eq!((turn.is_ok(), status.as_str()), (true, "running"));
}
