//! What a turn, an approval, a step and an idle supervisor cost on SQLite as their threads grow.

use std::{path::Path, time::Duration};

use asyncagent_agent::{Agent, FnTool, Model, ModelError, ModelRequest};
use asyncagent_asgi_local::{NewRun, RunContext, Server, ThreadQuery};
use asyncagent_core::{Message, Role, Status, ThreadId, async_trait};
use asyncagent_middleware::is_notice;
use asyncagent_store::SqliteStore;
use futures::{StreamExt, stream};
use serde_json::json;

use crate::{
    process::{cpu_time, figure, ourselves, printed, project},
    prose, row, table, text,
    tools::{spec, unlimited, with_graphs},
};

/// Summarises when it has no tools. Otherwise it makes this call for each instruction or, if it
/// never rests, after each result too.
struct Caller {
    tool: &'static str,
    argument: String,
    rests: bool,
}

#[async_trait]
impl Model for Caller {
    async fn reply(&self, request: ModelRequest<'_>) -> Result<Message, ModelError> {
        let last = request.messages.last().unwrap();
        let is_done = self.rests && (last.role != Role::Human || is_notice(last));
        Ok(match is_done || request.tools.is_empty() {
            true => Message::ai(text()),
            false => Message::ai("").with_call(self.tool, json!({"description": self.argument})),
        })
    }
}

async fn open(folder: &Path) -> Server {
    let store = SqliteStore::open(folder.join("store.db")).await.unwrap();
    with_graphs(Server::builder().store(store).start().await.unwrap())
}

fn supervisor(server: &Server, of: &str) -> Agent {
    let subagents = unlimited(spec(of)).local(server.client()).build().unwrap();
    Agent::new(Caller { tool: "start_async_task", argument: text(), rests: true })
        .with_subagents(subagents)
}

async fn finish(server: &Server, thread: &ThreadId, run: NewRun) -> Status {
    let run = server.create_run(thread, run.creating_thread()).await.unwrap();
    server.join(thread, &run.id).await.unwrap().status.clone()
}

/// The cost of the 300 up to the 500th, and of the 300 up to the 5,000th.
async fn age(name: &str, mut once: impl AsyncFnMut()) {
    let mut costs = Vec::new();
    for (before, measured) in [(200, 300), (4_200, 300)] {
        for _ in 0..before {
            once().await;
        }
        let written = || figure("/proc/self/io", "wchar");
        let (time, bytes) = (cpu_time(), written());
        for _ in 0..measured {
            once().await;
        }
        costs.push((
            (cpu_time() - time) / measured,
            (written() - bytes) / 1e3 / f64::from(measured),
        ));
    }
    let [(young, few), (old, many)] = costs[..] else { unreachable!() };
    row!(
        "{name} | {young:.2?}, {few:.0} kB | {old:.2?}, {many:.0} kB | {:.2}x",
        old.div_duration_f64(young)
    );
}

async fn turns(server: &Server) {
    server.register("boss", supervisor(server, "echo").with_compaction_at(12_500));
    let thread = ThreadId::generate();
    let mut changes = server.subscribe(&thread);
    age("A turn that starts a task and hears its result", async || {
        assert_eq!(
            finish(server, &thread, NewRun::new("boss", [Message::human(text())])).await,
            Status::Success
        );
        while server.thread(&thread).await.unwrap().need().is_some() {
            changes.changed().await;
        }
    })
    .await;
    assert_eq!(server.count(&ThreadQuery::children_of(&thread)).await, Ok(5_000));
}

async fn approvals(server: &Server) {
    let tool =
        FnTool::new("write", "Writes.", json!({"type": "object"}), |_, _| async { Ok("Written.") });
    let agent = Agent::new(Caller { tool: "write", argument: prose(20_000), rests: false });
    server.register("writer", agent.with_tool(tool.needing_approval()).with_max_steps(usize::MAX));
    let thread = ThreadId::generate();
    finish(server, &thread, NewRun::new("writer", [Message::human("Write.")])).await;
    age("An approval of a call with 20 kB of arguments", async || {
        assert_eq!(
            finish(server, &thread, NewRun::answering("writer", "yes")).await,
            Status::Waiting
        );
    })
    .await;
}

async fn steps(server: &Server) {
    let (sender, mut calls) = tokio::sync::mpsc::channel(1);
    let result = prose(4_000);
    let tool = FnTool::new("read", "Reads.", json!({"type": "object"}), move |_, _: RunContext| {
        let (sender, result) = (sender.clone(), result.clone());
        async move { Ok(sender.send(()).await.map(|()| result)?) }
    });
    let agent = Agent::new(Caller { tool: "read", argument: text(), rests: false });
    server.register("reader", agent.with_tool(tool).with_max_steps(usize::MAX));
    let mut run = NewRun::new("reader", [Message::human("Read.")]).creating_thread();
    run.settings.context =
        json!({"document": prose(1_000_000)}).as_object().cloned().unwrap().into();
    let run = server.create_run(&ThreadId::generate(), run).await.unwrap();
    age("A step with a 4 kB result, under a 1 MB context", async || calls.recv().await.unwrap())
        .await;
    server.cancel_thread(&run.thread_id).await.unwrap();
}

/// Prints the kilobytes that each of this many supervisors takes, after its turn, beyond its task.
pub async fn idle_subject(count: usize) {
    let server = open(Path::new(".")).await;
    server.register("boss", supervisor(&server, "parked"));
    let history: Vec<_> =
        (0..50).flat_map(|_| [Message::ai(prose(2_000)), Message::human(prose(2_000))]).collect();
    let each = async |count: usize, graph: &str, input: &[Message]| {
        let before = figure("/proc/self/status", "RssAnon");
        let one = async |_| {
            // Each has text of its own, as it would have.
            let input: Vec<_> = input
                .iter()
                .map(|it| Message::new(it.role.clone(), it.text().into_owned()))
                .collect();
            let run = server
                .create_run(&ThreadId::generate(), NewRun::new(graph, input).creating_thread())
                .await
                .unwrap();
            if graph == "boss" {
                assert_eq!(
                    server.join(&run.thread_id, &run.id).await.unwrap().status,
                    Status::Success
                );
            }
        };
        stream::iter(0..count).for_each_concurrent(8, one).await;
        tokio::time::sleep(Duration::from_secs(2)).await;
        (figure("/proc/self/status", "RssAnon") - before) / count as f64
    };
    // This fills the caches whose size is fixed.
    each(2_000, "boss", &history).await;
    println!(
        "{}",
        each(count, "boss", &history).await
            - each(count, "parked", &[Message::human(text())]).await
    );
}

pub async fn run() {
    let folder = project("");
    let server = open(folder.path()).await;
    table("CPU, and bytes written | Around the 500th | Around the 5,000th | Ratio");
    turns(&server).await;
    approvals(&server).await;
    steps(&server).await;
    server.shutdown().await;
    let idle = printed(ourselves(project("").path()).args(["idle", "4000"])).await;
    println!(
        "\nAn idle supervisor with 200 kB of history and one running task takes {idle:.1} kB."
    );
}
