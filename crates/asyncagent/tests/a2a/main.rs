//! A2A in both directions, with its official SDKs and a real ADK agent.

#[path = "../common/mod.rs"]
mod common;
mod faults;
mod served;

use std::{process::Stdio, sync::Arc};

use asyncagent_core::{AsyncSubAgent, Client, Protocol, conformance::Suite};
use asyncagent_middleware::{Conversation, Middleware, NewTask};
use common::*;
use serde_json::{Value, json};

fn spec(url: &str) -> AsyncSubAgent {
    AsyncSubAgent::new("agent", "Works.", "").with_url(url).with_protocol(Protocol::A2a)
}

fn connect(spec: &AsyncSubAgent) -> Arc<dyn Client> {
    asyncagent_http::Clients::default().connect(spec).unwrap()
}

fn middleware(url: &str) -> Middleware {
    Middleware::builder().subagent(spec(url)).build().unwrap()
}

struct Agent {
    url: String,
    _running: (tokio::process::Child, Project),
}

impl Agent {
    async fn start(project: Project, program: &str, script: &str, mode: &str) -> Self {
        let port = free_port().to_string();
        let mut command = project.program(program, &[script, &port, mode]);
        let (mut child, url) =
            (command.stderr(Stdio::null()).spawn().unwrap(), format!("http://127.0.0.1:{port}"));
        eventually(async || {
            assert!(child.try_wait().unwrap().is_none(), "{script} has exited");
            reqwest::get(&url).await.ok()
        })
        .await;
        Self { url, _running: (child, project) }
    }

    async fn in_python(variable: &str, script: &str, mode: &str) -> Self {
        Self::start(Project::empty(), &std::env::var(variable).unwrap(), &interop(script), mode)
            .await
    }
}

/// Results, follow-ups and replies that make no task, through a supervisor that restarts.
async fn supervise(url: &str) {
    let (subagents, mut conversation) = (middleware(url), Conversation::new("chat"));
    let tasks = subagents.manage(&mut conversation);
    let start =
        async |text| tasks.start(NewTask::new("agent", text)).await.unwrap().id().to_string();
    let [parts, at_once, slow, long] = [
        start("parts").await,
        start("reply: 0").await,
        start("reply: 3").await,
        start("sleep: 3").await,
    ];
    assert_eq!(tasks.result(&slow).await.unwrap().text(), "reply: 3");
    assert_eq!(tasks.result(&long).await.unwrap().text(), "sleep: 3");
    let link = json!({"type": "file", "mime_type": "text/csv", "url": format!("{url}/never")});
    assert_eq!(Vec::from_iter(tasks.result(&parts).await.unwrap().attachments()), [&link]);
    assert_eq!(tasks.data::<Value>(&parts).await.unwrap(), json!({"metres": 3.5}));
    assert_eq!(*tasks.file(&parts, "a.bin").await.unwrap(), [0, 255]);
    drop(tasks);

    let mut conversation: Conversation = serde_json::from_value(json!(conversation)).unwrap();
    let subagents = middleware(url);
    let tasks = subagents.manage(&mut conversation);
    assert_eq!(tasks.result(&at_once).await.unwrap().text(), "reply: 0");
    tasks.update(&at_once, "ask: Which?").await.unwrap();
    let asked = tasks.wait(&at_once).await.unwrap();
    tasks.answer(&at_once, &asked.question().unwrap().id, "this").await.unwrap();
    assert_eq!(tasks.result(&at_once).await.unwrap().text(), "answer: this");
    tasks.update(&at_once, "more").await.unwrap();
    assert_eq!(tasks.result(&at_once).await.unwrap().text(), "reply: 0 | ask: Which? | more");
}

async fn check_python_agent(variable: &str, mode: &str) {
    let agent = Agent::in_python(variable, "a2a/agent.py", mode).await;
    let client = connect(&spec(&agent.url));
    assert_eq!(client.watch().await.unwrap().is_some(), mode == "streams");
    let suite = Suite::new(&*client, "").with_answer();
    tokio::join!(suite.run(), supervise(&agent.url));
}

#[tokio::test]
#[ignore = "needs the A2A SDK: cargo xtask test"]
async fn an_agent_of_the_python_sdk_is_a_subagent() {
    tokio::join!(
        check_python_agent("INTEROP_A2A_PYTHON", "streams"),
        check_python_agent("INTEROP_A2A_PYTHON", "polls")
    );
}

#[tokio::test]
#[ignore = "needs the A2A SDK: cargo xtask test"]
async fn so_is_one_of_version_0_3() {
    check_python_agent("INTEROP_A2A_OLDER_PYTHON", "streams").await;
}

#[tokio::test]
#[ignore = "needs the A2A SDK: cargo xtask test"]
async fn so_is_one_of_the_javascript_sdk() {
    let project = Project::empty();
    project.with_node_files(&["a2a/agent.mjs"]);
    let agent = Agent::start(project, "node", "agent.mjs", "").await;
    Suite::new(&*connect(&spec(&agent.url)), "").with_answer().run().await;
}

#[tokio::test]
#[ignore = "needs ADK: cargo xtask test"]
async fn an_adk_agent_works_for_a_configured_supervisor() {
    let (agent, (_model, model)) = tokio::join!(
        Agent::in_python("INTEROP_A2A_PYTHON", "a2a/adk_agent.py", ""),
        parrot_model()
    );
    let project = Project::new(format!(
        "[agents.supervisor]\n{model}\nsubagents = ['tides']\n\
         [subagents.tides]\ndescription = 'd'\nprotocol = 'a2a'\nurl = '{}'",
        agent.url
    ));
    let chat = project.run(&["chat"], "call start_async_task {\"description\": \"Oslo\"}\n").await;
    assert_says(&(chat.out + &chat.err), "<result>3.5 m at Oslo</result>");

    let (subagents, mut conversation) = (middleware(&agent.url), Conversation::new("chat"));
    let tasks = subagents.manage(&mut conversation);
    let id = tasks.start(NewTask::new("agent", "Oslo")).await.unwrap().id().to_string();
    tasks.wait(&id).await.unwrap();
    tasks.update(&id, "Bergen").await.unwrap();
    assert_eq!(tasks.result(&id).await.unwrap().text(), "3.5 m at Oslo, 3.5 m at Bergen");
}
