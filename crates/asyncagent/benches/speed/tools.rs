//! The middleware as a library user calls it, beside deepagents.

use std::{
    process::Stdio,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
    time::{Duration, Instant},
};

use asyncagent_agent::{Agent, Model, ModelError, ModelRequest};
use asyncagent_asgi_local::{NewRun, RunContext, Server};
use asyncagent_core::*;
use asyncagent_middleware::{Conversation, Middleware, MiddlewareBuilder};
use asyncagent_server::Api;
use axum::{extract::Request, middleware::map_request};
use futures::{StreamExt, future::join_all, stream::BoxStream};
use serde_json::{Value, json};
use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader},
    sync::mpsc,
};

use crate::{median, process::python, row, table, text, timed};

pub fn with_graphs(server: Server) -> Server {
    server.register("echo", |run: RunContext| async move { Ok(run.text()) });
    server.register("parked", |_: RunContext| std::future::pending::<Result<(), _>>());
    server
}

pub fn spec(graph: &str) -> AsyncSubAgent {
    AsyncSubAgent::new(graph, "Works.", graph).with_max_running(usize::MAX)
}

pub fn unlimited(spec: AsyncSubAgent) -> MiddlewareBuilder {
    Middleware::builder().subagent(spec).max_tasks(usize::MAX)
}

/// A supervisor whose calls the benchmark chooses.
pub struct Host {
    pub subagents: Middleware,
    pub conversation: Conversation,
}

impl Host {
    pub fn of(builder: MiddlewareBuilder) -> Self {
        Self {
            subagents: builder.build().unwrap(),
            conversation: Conversation::new(ThreadId::generate()),
        }
    }

    pub fn new(server: &Server, spec: AsyncSubAgent) -> Self {
        Self::of(unlimited(spec).local(server.client()))
    }

    /// One turn with one call. Only the tool is timed.
    async fn timed_call(&mut self, samples: &mut Vec<Duration>, tool: &str, args: Value) -> Value {
        self.conversation.push(Message::ai("").with_call(tool, args));
        let command = timed(samples, self.subagents.run_tools(&self.conversation)).await;
        let reply = serde_json::from_str(&command.messages[0].text());
        self.conversation.apply(command);
        reply.unwrap()
    }

    pub async fn call(&mut self, tool: &str, args: Value) -> Value {
        self.timed_call(&mut Vec::new(), tool, args).await
    }

    pub async fn start(&mut self, description: &str) -> Value {
        json!({"task_id": self.call("start_async_task", json!({"description": description})).await["task_id"]})
    }
}

/// Serves on loopback, and counts the requests.
pub async fn serve(server: &Server) -> (String, Arc<AtomicUsize>) {
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let (url, requests) =
        (format!("http://{}", listener.local_addr().unwrap()), Arc::<AtomicUsize>::default());
    let counter = requests.clone();
    let count = map_request(move |request: Request| {
        counter.fetch_add(1, Ordering::Relaxed);
        async { request }
    });
    let listener =
        axum::serve::ListenerExt::tap_io(listener, |stream| stream.set_nodelay(true).unwrap());
    tokio::spawn(
        axum::serve(listener, Api::new(server.clone()).router().layer(count)).into_future(),
    );
    (url, requests)
}

/// A server that takes no time, like the one that deepagents is given.
struct Instantaneous;

#[async_trait]
impl Client for Instantaneous {
    async fn start(&self, launch: Launch) -> Result<TaskRef, ClientError> {
        Ok(TaskRef::new(launch.thread_id, launch.run.key))
    }

    async fn check(&self, _: &TaskRef) -> Result<Observation, ClientError> {
        Ok(Observation::new(Status::Running))
    }

    async fn update(&self, _: &TaskRef, run: RunRequest) -> Result<RunId, ClientError> {
        Ok(run.key.into())
    }

    async fn cancel(&self, _: &TaskRef) -> Result<(), ClientError> {
        Ok(())
    }

    async fn watch(&self) -> Result<Option<BoxStream<'static, Hint>>, ClientError> {
        Ok(Some(futures::stream::pending().boxed()))
    }
}

/// The times of start, check, list and notices.
async fn with_running_tasks(mut host: Host, running: usize) -> [Duration; 4] {
    let mut id = Value::Null;
    for _ in 0..running {
        id = host.start(&text()).await;
    }
    let [mut starts, mut checks, mut lists, mut notices] = [const { Vec::new() }; 4];
    for _ in 0..101 {
        assert_eq!(
            host.timed_call(&mut lists, "list_async_tasks", json!({})).await["total"],
            running
        );
    }
    for _ in 0..1_000 {
        assert_eq!(
            host.timed_call(&mut checks, "check_async_task", id.clone()).await["status"],
            "running"
        );
        assert!(
            timed(&mut notices, host.subagents.notices(&host.conversation))
                .await
                .messages
                .is_empty()
        );
    }
    for _ in 0..1_000 {
        let started =
            host.timed_call(&mut starts, "start_async_task", json!({"description": text()})).await;
        assert_eq!(started["status"], "running");
    }
    [starts, checks, lists, notices].map(median)
}

fn seconds<const N: usize>(json: &[u8]) -> [Duration; N] {
    let times: Vec<f64> = serde_json::from_slice(json).unwrap();
    std::array::from_fn(|place| Duration::from_secs_f64(times[place]))
}

async fn beside_deepagents() {
    table("Running tasks | Middleware | Start | Check | List | Notices");
    for running in [10, 1_000, 10_000] {
        let mut script = python("deepagents_speed.py");
        let theirs: [_; 3] = seconds(
            &script
                .args(["tools", &running.to_string()])
                .stderr(Stdio::inherit())
                .output()
                .await
                .unwrap()
                .stdout,
        );
        row!(
            "{running} | deepagents | {:.1?} | {:.1?} | {:.1?} |",
            theirs[0],
            theirs[1],
            theirs[2]
        );
        let alone = Host::of(unlimited(spec("parked").with_client(Arc::new(Instantaneous))));
        let ours = with_running_tasks(alone, running).await;
        let [start, check, list] = [0, 1, 2]
            .map(|n| format!("{:.1?} ({:.1}x)", ours[n], theirs[n].div_duration_f64(ours[n])));
        row!("| ours | {start} | {check} | {list} | {:.1?}", ours[3]);
        let server = with_graphs(Server::start().await);
        let [start, check, list, notices] =
            with_running_tasks(Host::new(&server, spec("parked")), running).await;
        row!(
            "| ours, with the in-process server | {start:.1?} | {check:.1?} | {list:.1?} | {notices:.1?}"
        );
        server.shutdown().await;
    }
}

/// Starts this many tasks, and after that only talks.
struct Launcher(usize);

#[async_trait]
impl Model for Launcher {
    async fn reply(&self, request: ModelRequest<'_>) -> Result<Message, ModelError> {
        let launches = if request.messages.len() == 1 { self.0 } else { 0 };
        let launch =
            |reply: Message, _| reply.with_call("start_async_task", json!({"description": text()}));
        Ok((0..launches).fold(Message::ai("Fine."), launch))
    }
}

const TURNS: usize = 11;

/// The time of a turn, and its requests.
async fn their_turn(running: usize) -> (Duration, usize) {
    let remote = with_graphs(Server::start().await);
    let (url, requests) = serve(&remote).await;
    let mut script = python("deepagents_speed.py");
    script.args(["turn", &url, &running.to_string()]).stdin(Stdio::piped()).stdout(Stdio::piped());
    let mut child = script.spawn().unwrap();
    let mut lines = BufReader::new(child.stdout.take().unwrap()).lines();
    lines.next_line().await.unwrap();
    requests.store(0, Ordering::Relaxed);
    child.stdin.take().unwrap().write_all(b"\n").await.unwrap();
    let [time] = seconds(lines.next_line().await.unwrap().unwrap().as_bytes());
    remote.shutdown().await;
    (time, requests.load(Ordering::Relaxed).div_ceil(TURNS))
}

async fn our_turn(running: usize) -> (Duration, usize) {
    let remote = with_graphs(Server::start().await);
    let (url, requests) = serve(&remote).await;
    let (server, thread) = (Server::start().await, ThreadId::generate());
    let subagents = unlimited(spec("parked").with_url(url)).build().unwrap();
    server.register(
        "boss",
        Agent::new(Launcher(running)).with_subagents(subagents).with_compaction_at(u64::MAX),
    );
    let turn = async || {
        let run = server
            .create_run(&thread, NewRun::new("boss", [Message::human("Hello")]).creating_thread())
            .await;
        assert_eq!(server.join(&thread, &run.unwrap().id).await.unwrap().status, Status::Success);
    };
    turn().await;
    tokio::time::sleep(Duration::from_secs(1)).await;
    let (before, mut times) = (requests.load(Ordering::Relaxed), Vec::new());
    for _ in 0..TURNS {
        timed(&mut times, turn()).await;
    }
    let our_requests = (requests.load(Ordering::Relaxed) - before).div_ceil(TURNS);
    assert_eq!(remote.count(&Default::default()).await.unwrap(), running);
    server.shutdown().await;
    remote.shutdown().await;
    (median(times), our_requests)
}

async fn lifecycles() {
    const CONVERSATIONS: usize = 64;
    const EACH: usize = 3_000;
    let subagents = Host::new(&with_graphs(Server::start().await), spec("echo")).subagents;
    let began = Instant::now();
    let supervisors = (0..CONVERSATIONS).map(|n| {
        let mut host =
            Host { subagents: subagents.clone(), conversation: Conversation::new(n.to_string()) };
        tokio::spawn(async move {
            for _ in 0..EACH {
                let id = host.start(&text()).await;
                host.subagents.wake(&host.conversation).await;
                assert_eq!(host.call("check_async_task", id).await["result"], text());
                host.conversation.messages.clear();
            }
            (host, Instant::now())
        })
    });
    let ended = join_all(supervisors)
        .await
        .into_iter()
        .map(|supervisor| supervisor.unwrap().1)
        .max()
        .unwrap();
    row!(
        "Tasks started, awaited and checked a second, by 64 conversations | {:.0}",
        (CONVERSATIONS * EACH) as f64 / (ended - began).as_secs_f64()
    );
}

async fn wake(remote: bool, running: usize) {
    let (server, (sender, mut ends)) = (Server::start().await, mpsc::unbounded_channel());
    server.register("timed", move |run: RunContext| {
        let sender = sender.clone();
        async move {
            if run.text() == "Stay." {
                run.stopped().await;
            }
            tokio::time::sleep(Duration::from_millis(5)).await;
            Ok(sender.send(Instant::now())?)
        }
    });
    let spec = if remote { spec("timed").with_url(serve(&server).await.0) } else { spec("timed") };
    let (mut host, mut samples) = (Host::new(&server, spec), Vec::new());
    for _ in 0..running {
        host.start("Stay.").await;
    }
    for _ in 0..300 {
        host.start(&text()).await;
        host.subagents.wake(&host.conversation).await;
        samples.push(ends.recv().await.unwrap().elapsed());
        host.conversation.apply(host.subagents.notices(&host.conversation).await);
    }
    let place = if remote { "on our server" } else { "in-process" };
    row!(
        "From a task's end to its supervisor's wake, {place}, among {running} | {:.0?}",
        median(samples)
    );
    server.shutdown().await;
}

pub async fn run() {
    beside_deepagents().await;
    table("A supervisor's turn | Running remote tasks | Time | Requests");
    let turns = [
        ("deepagents", 100, their_turn(100).await),
        ("ours", 100, our_turn(100).await),
        ("ours", 1_000, our_turn(1_000).await),
    ];
    for (name, running, (time, requests)) in turns {
        row!("{name} | {running} | {time:.1?} | {requests}");
    }
    table("Through the library |");
    lifecycles().await;
    for (remote, running) in [(false, 10), (false, 10_000), (true, 10)] {
        wake(remote, running).await;
    }
}
