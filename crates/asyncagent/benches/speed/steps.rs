//! The CPU time of one step of a model agent, whose model is on loopback in another process.

use asyncagent_agent::{Agent, FnTool, Provider};
use asyncagent_asgi_local::{NewRun, Server};
use asyncagent_core::{Message, ThreadId};
use asyncagent_store::SqliteStore;
use axum::{Router, routing::post, serve::ListenerExt};
use futures::future::join_all;
use rig_agent::{
    AgentBuilder,
    core::{
        message::ToolName,
        providers::openai::wire::{OPENAI, OpenAIConfig, Route},
    },
    tool::{DynamicTool, ToolOutput},
};
use serde_json::{Value, json};

use crate::{
    process::{cpu_time, ourselves, printed, project, python},
    row, table,
};

const STEPS: usize = 20;
const TASK: &str = "Read the files.";

/// Chat Completions, streamed or not as it is asked. It calls the tool until the last step.
async fn model(request: String) -> ([(&'static str, &'static str); 1], String) {
    let step = request.matches("\"tool_call_id\"").count() + 1;
    let call = json!({"index": 0, "id": format!("call_{step}"), "type": "function", "function": {"name": "read", "arguments": format!("{{\"path\":\"src/{step}.rs\"}}")}});
    let (message, reason) = match step {
        STEPS => (json!({"role": "assistant", "content": "Done."}), "stop"),
        _ => (json!({"role": "assistant", "content": null, "tool_calls": [call]}), "tool_calls"),
    };
    let usage = json!({"prompt_tokens": request.len() / 4, "completion_tokens": 20, "total_tokens": request.len() / 4 + 20});
    let reply = |object: &str, choices: Value, usage: &Value| json!({"id": format!("reply_{step}"), "object": object, "created": 1, "model": "loopback", "choices": choices, "usage": usage});
    if !request.contains("\"stream\":true") {
        let whole = reply(
            "chat.completion",
            json!([{"index": 0, "message": message, "finish_reason": reason}]),
            &usage,
        );
        return ([("content-type", "application/json")], whole.to_string());
    }
    let chunks = [
        (json!([{"index": 0, "delta": message}]), &Value::Null),
        (json!([{"index": 0, "delta": {}, "finish_reason": reason}]), &Value::Null),
        (json!([]), &usage),
    ];
    let events = chunks.map(|(choices, usage)| {
        format!("data: {}\n\n", reply("chat.completion.chunk", choices, usage))
    });
    ([("content-type", "text/event-stream")], events.concat() + "data: [DONE]\n\n")
}

/// Prints the CPU seconds of a step.
async fn measure(at_once: usize, run: impl AsyncFn()) {
    join_all((0..at_once).map(|_| run())).await;
    let (began, rounds) = (cpu_time(), 256 / at_once);
    join_all((0..at_once).map(async |_| {
        for _ in 0..rounds {
            run().await;
        }
    }))
    .await;
    println!("{}", (cpu_time() - began).as_secs_f64() / (rounds * at_once * STEPS) as f64);
}

pub async fn subject(who: &str, url: &str, result: &str, at_once: usize) {
    let (result, schema) = (
        result.to_owned(),
        json!({"type": "object", "properties": {"path": {"type": "string"}}, "required": ["path"]}),
    );
    if who == "rig" {
        let config =
            OpenAIConfig::with_key(&OPENAI, "none").with_base_url(url).with_route(Route::Chat);
        let model = config
            .connect(rig_reqwest::ReqwestClient::from(reqwest::Client::new()))
            .completion("loopback");
        let tool =
            DynamicTool::new(ToolName::new("read").unwrap(), "Reads a file.", schema, move |_| {
                let result = result.clone();
                Box::pin(async move { Ok(ToolOutput::text(result)) })
            });
        let agent =
            AgentBuilder::new(model).dynamic_tools(vec![tool]).default_max_turns(STEPS + 1).build();
        return measure(at_once, async || {
            let mut history = Vec::new();
            agent.chat(TASK, &mut history).await.unwrap();
            assert_eq!(history.len(), 2 * STEPS);
        })
        .await;
    }
    let server = Server::builder()
        .store(SqliteStore::open("store.db").await.unwrap())
        .start()
        .await
        .unwrap();
    let tool = FnTool::new("read", "Reads a file.", schema, move |_, _| {
        std::future::ready(Ok(result.clone()))
    });
    server.register(
        "reader",
        Agent::new(Provider::new("openai:loopback").and_then(|it| it.with_base_url(url)).unwrap())
            .with_tool(tool),
    );
    measure(at_once, async || {
        let run = NewRun::new("reader", [Message::human(TASK)]).creating_thread();
        let run = server.create_run(&ThreadId::generate(), run).await.unwrap();
        let run = server.join(&run.thread_id, &run.id).await.unwrap();
        assert_eq!((&run.error, run.reply), (&None, Some(2 * STEPS - 1)));
    })
    .await;
}

pub async fn run() {
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}/v1", listener.local_addr().unwrap());
    let listener = listener.tap_io(|stream| stream.set_nodelay(true).unwrap());
    tokio::spawn(
        axum::serve(listener, Router::new().route("/v1/chat/completions", post(model)))
            .into_future(),
    );
    // Source code, which is what tools most often return.
    let result = &include_str!("tools.rs")[..4_000];

    table(
        "Agents at once | LangChain on SQLite | asyncagent on SQLite | rig's loop, which saves nothing",
    );
    for at_once in ["1", "32"] {
        let mut times = [const { Vec::new() }; 3];
        for _ in 0..3 {
            let folder = project("");
            let mut langchain = python("langchain_steps.py");
            times[0].push(
                printed(
                    langchain
                        .args([&url, result, &STEPS.to_string(), at_once])
                        .current_dir(&folder),
                )
                .await,
            );
            for (who, times) in ["ours", "rig"].into_iter().zip(&mut times[1..]) {
                times.push(
                    printed(ourselves(folder.path()).args(["steps", who, &url, result, at_once]))
                        .await,
                );
            }
        }
        let [theirs, ours, rig] = times.map(|mut times| {
            times.sort_by(f64::total_cmp);
            times[1] * 1e6
        });
        row!(
            "{at_once} | {theirs:.0} µs | {ours:.0} µs (1/{:.0}) | {rig:.0} µs (1/{:.0})",
            theirs / ours,
            theirs / rig
        );
    }
}
