//! The same operations through each interface that users call, all on SQLite.

use std::{path::Path, process::Stdio};

use asyncagent_asgi_local::Server;
use asyncagent_core::Message;
use asyncagent_middleware::{Blocking, Conversation};
use asyncagent_store::SqliteStore;
use rmcp::{RoleClient, ServiceExt, model::CallToolRequestParams, service::RunningService};
use serde_json::{Value, json};
use tokio::process::Child;

use crate::{
    connection::{Connection, saying},
    median,
    process::{Process, binary, project},
    prose, row, table, timed,
    tools::{Host, spec, unlimited, with_graphs},
};

enum Interface {
    Library(Box<Host>),
    Blocking(Blocking, Box<Conversation>),
    Http(Connection),
    Cli(String),
    Mcp(
        Box<RunningService<RoleClient, ()>>,
        #[expect(dead_code, reason = "it is killed on drop")] Child,
    ),
}

#[derive(Clone, Copy)]
enum Operation<'a> {
    Start(&'a str, &'a str),
    Check(&'a str),
    Update(&'a str, &'a str),
    Cancel(&'a str),
    List,
    Wait(&'a str),
    /// Only a tool's reply is ever cut.
    ReadOn(&'a str, &'a Value),
}

impl Operation<'_> {
    fn as_tool(self) -> (&'static str, Value) {
        match self {
            Self::Start(graph, text) => {
                ("start_async_task", json!({"subagent_type": graph, "description": text}))
            }
            Self::Check(id) => ("check_async_task", json!({"task_id": id})),
            Self::ReadOn(id, offset) => {
                ("check_async_task", json!({"task_id": id, "offset": offset}))
            }
            Self::Update(id, text) => {
                ("update_async_task", json!({"task_id": id, "message": text}))
            }
            Self::Cancel(id) => ("cancel_async_task", json!({"task_id": id})),
            Self::List => ("list_async_tasks", json!({})),
            Self::Wait(id) => ("wait_async_tasks", json!({"task_ids": [id]})),
        }
    }
}

async fn over_http(connection: &mut Connection, operation: Operation<'_>) -> Value {
    let (path, body) = match operation {
        Operation::Start(graph, text) => ("/runs".into(), saying(graph, text)),
        Operation::Check(id) | Operation::ReadOn(id, _) => {
            ("/tasks/search".into(), json!({"ids": [id]}).to_string())
        }
        Operation::Update(id, text) => {
            let body =
                json!({"assistant_id": "parked", "input": text, "multitask_strategy": "interrupt"});
            (format!("/threads/{id}/runs"), body.to_string())
        }
        Operation::Cancel(id) => {
            assert_eq!(connection.status(&format!("/tasks/{id}/cancel"), "{}").await, 204);
            return "cancelled".into();
        }
        Operation::List => ("/tasks/search".into(), json!({"limit": 100}).to_string()),
        Operation::Wait(id) => {
            let runs: Value = connection.send(&format!("/threads/{id}/runs"), "").await;
            (
                format!("/threads/{id}/runs/{}/join", runs[0]["run_id"].as_str().unwrap()),
                String::new(),
            )
        }
    };
    connection.send(&path, &body).await
}

impl Interface {
    async fn call(&mut self, operation: Operation<'_>) -> Value {
        let (tool, args) = operation.as_tool();
        match self {
            Self::Library(host) => host.call(tool, args).await,
            Self::Blocking(subagents, conversation) => {
                conversation.push(Message::ai("").with_call(tool, args));
                conversation.apply(subagents.run_tools(conversation));
                serde_json::from_str(&conversation.messages.last().unwrap().text()).unwrap()
            }
            Self::Http(connection) => over_http(connection, operation).await,
            Self::Cli(url) => {
                let words = match operation {
                    Operation::Start(graph, text) => vec!["start", graph, text],
                    Operation::Check(id) | Operation::ReadOn(id, _) => vec!["check", id],
                    Operation::Update(id, text) => vec!["update", id, text],
                    Operation::Cancel(id) => vec!["cancel", id],
                    Operation::List => vec!["list", "--limit", "100"],
                    Operation::Wait(id) => vec!["wait", id],
                };
                let output = binary(Path::new("."))
                    .args(["task", "--json", "--url", url])
                    .args(words)
                    .output()
                    .await;
                serde_json::from_slice(&output.unwrap().stdout).unwrap()
            }
            Self::Mcp(client, _) => {
                let mut params = CallToolRequestParams::new(tool);
                params.arguments = args.as_object().cloned();
                client.call_tool(params).await.unwrap().structured_content.unwrap()
            }
        }
    }

    async fn start(&mut self, graph: &str, text: &str) -> String {
        let reply = self.call(Operation::Start(graph, text)).await;
        reply["task_id"].as_str().or(reply["thread_id"].as_str()).unwrap().into()
    }

    async fn open(name: &str, folder: &Path, node: &Process) -> Self {
        let url = format!("http://{}", node.address);
        match name {
            "Library" => {
                let store = SqliteStore::open(folder.join("library.db")).await.unwrap();
                let server = with_graphs(Server::builder().store(store).start().await.unwrap());
                Self::Library(Box::new(Host::of(
                    unlimited(spec("parked")).subagent(spec("echo")).local(server.client()),
                )))
            }
            "Blocking" => {
                let [parked, echo] = ["parked", "echo"].map(|graph| spec(graph).with_url(&url));
                let Host { subagents, conversation } = Host::of(unlimited(parked).subagent(echo));
                Self::Blocking(subagents.blocking().unwrap(), Box::new(conversation))
            }
            "HTTP" => Self::Http(node.connect().await),
            "CLI" => Self::Cli(url),
            _ => {
                let mut child = binary(folder)
                    .arg("mcp")
                    .stdin(Stdio::piped())
                    .stdout(Stdio::piped())
                    .spawn()
                    .unwrap();
                let pipes = (child.stdout.take().unwrap(), child.stdin.take().unwrap());
                Self::Mcp(Box::new(().serve(pipes).await.unwrap()), child)
            }
        }
    }
}

pub async fn run() {
    table(
        "Interface | Running tasks, text | Start | Check | Update | Cancel | List | Start and wait",
    );
    for name in ["Library", "Blocking", "HTTP", "CLI", "MCP"] {
        for (running, kilobytes) in [(100, 2), (1_000, 20)] {
            let folder = project("");
            let node = Process::ours(folder.path(), "store.db").await;
            let mut interface = Interface::open(name, folder.path(), &node).await;
            for _ in 0..running {
                interface.start("parked", &prose(kilobytes * 1_000)).await;
            }
            let mut times = [const { Vec::new() }; 6];
            for _ in 0..31 {
                let text = prose(kilobytes * 1_000);
                let id = timed(&mut times[0], interface.start("parked", &text)).await;
                let operations = [
                    (Operation::Check(&id), "running"),
                    (Operation::Update(&id, &text), &id),
                    (Operation::Cancel(&id), "cancelled"),
                    (Operation::List, "running"),
                ];
                for (times, (operation, expected)) in times[1..].iter_mut().zip(operations) {
                    let reply = timed(times, interface.call(operation)).await.to_string();
                    assert!(reply.contains(expected), "{name}: {reply}");
                }
                let round_trip = async {
                    let id = interface.start("echo", &text).await;
                    let mut reply = interface.call(Operation::Wait(&id)).await;
                    let mut offset = reply["tasks"][0]["next_offset"].clone();
                    while !offset.is_null() {
                        let page = interface.call(Operation::ReadOn(&id, &offset)).await;
                        let read = &mut reply["tasks"][0]["result"];
                        *read = [&*read, &page["result"]]
                            .map(|part| part.as_str().unwrap())
                            .concat()
                            .into();
                        offset = page["next_offset"].clone();
                    }
                    reply
                };
                assert!(
                    timed(&mut times[5], round_trip)
                        .await
                        .to_string()
                        .contains(&json!(text).to_string())
                );
            }
            let times = times.map(|times| format!("{:.2}", median(times).as_secs_f64() * 1e3));
            row!("{name} | {running}, {kilobytes} kB | {}", times.join(" | "));
        }
    }
}
