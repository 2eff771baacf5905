//! One task over HTTP, on us and on the peers: create a thread, create a run, join it.

use std::{
    path::Path,
    time::{Duration, Instant},
};

use futures::future::join_all;
use serde_json::{Value, json};
use tokio::time::sleep;

use crate::{
    connection::{Connection, saying},
    median,
    process::{Process, interop, new_database, project},
    row, table, text, timed,
};

/// Tasks a second, and the median time of one.
pub async fn drive_with(
    nodes: &[Process],
    connections: usize,
    seconds: u64,
    task: Task,
) -> (f64, Duration) {
    let connections = join_all((0..connections).map(|n| nodes[n % nodes.len()].connect())).await;
    let began = Instant::now();
    let clients = connections.into_iter().map(|mut connection| {
        tokio::spawn(async move {
            let (text, body, mut times) = (text(), saying("echo", &text()), Vec::new());
            while began.elapsed().as_secs() < seconds {
                assert_eq!(
                    timed(&mut times, task.carry_out(&mut connection, &text, &body)).await,
                    text
                );
            }
            times
        })
    });
    let times: Vec<_> = join_all(clients).await.into_iter().flat_map(Result::unwrap).collect();
    (times.len() as f64 / began.elapsed().as_secs_f64(), median(times))
}

async fn drive(nodes: &[Process], connections: usize, seconds: u64) -> (f64, Duration) {
    drive_with(nodes, connections, seconds, Task::OnANewThread).await
}

/// The requests that start a task and collect its result.
#[derive(Clone, Copy)]
pub enum Task {
    OnANewThread,
    WithItsThread,
    OnRestate,
    /// One message of A2A to this path, which waits for its task.
    OverA2a(&'static str),
}

impl Task {
    async fn carry_out(self, connection: &mut Connection, text: &str, body: &str) -> String {
        let run = match self {
            Self::OnANewThread => connection.start(body).await,
            Self::WithItsThread => connection.send("/runs", body).await,
            Self::OverA2a(path) => {
                let message = json!({"messageId": fastrand::u128(..).to_string(), "role": "ROLE_USER", "parts": [{"text": text}]});
                let call = format!(
                    r#"{{"jsonrpc":"2.0","id":1,"method":"SendMessage","params":{{"message":{message}}}}}"#
                );
                let reply: Value = connection.send(path, &call).await;
                return reply["result"]["task"]["artifacts"][0]["parts"][0]["text"]
                    .as_str()
                    .unwrap()
                    .into();
            }
            Self::OnRestate => {
                let sent: Value = connection.send("/echo/run/send", &format!("\"{text}\"")).await;
                let id = sent["invocationId"].as_str().unwrap();
                return connection.send(&format!("/restate/invocation/{id}/attach"), "").await;
            }
        };
        connection.result(&run).await
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Server {
    Memory,
    Sqlite,
    Postgres,
    Aegra,
    Langgraph,
    /// Ours on SQLite, with the peers' own graph.
    Python,
}

struct Figures {
    /// The best numbers of workers and of connections.
    setting: (usize, usize),
    rates: Vec<f64>,
    alone: Duration,
    idle_kilobytes: f64,
    own_kilobytes: f64,
    task_kilobytes: f64,
    start_up: Duration,
}

impl Figures {
    fn rate(&self) -> f64 {
        self.rates[self.rates.len() / 2]
    }

    fn print(&self, name: &str) {
        let Self {
            setting: (workers, connections), rates, alone, task_kilobytes, start_up, ..
        } = self;
        let workers = if *workers > 0 { format!(" ({workers} workers)") } else { String::new() };
        let [idle, own] =
            [self.idle_kilobytes, self.own_kilobytes].map(|kilobytes| kilobytes / 1024.0);
        row!(
            "{name} | {:.0} ({:.0} to {:.0}) | {connections}{workers} | {alone:.2?} | {idle:.1} MB ({own:.1}) | {task_kilobytes:.1} kB | {start_up:.1?}",
            self.rate(),
            rates[0],
            rates[rates.len() - 1],
        );
    }
}

impl Server {
    fn name(self) -> &'static str {
        match self {
            Self::Memory => "asyncagent in memory",
            Self::Sqlite => "asyncagent on SQLite",
            Self::Postgres => "asyncagent on PostgreSQL",
            Self::Aegra => "Aegra",
            Self::Python => "asyncagent on SQLite",
            Self::Langgraph => "`langgraph dev`",
        }
    }

    /// The numbers of workers and of connections to try. Our server has no such setting.
    fn trials(self) -> &'static [(usize, usize)] {
        match self {
            Self::Aegra => &[(1, 4), (1, 16), (2, 8), (2, 32)],
            Self::Langgraph => &[(50, 200), (100, 200), (100, 300), (200, 400)],
            Self::Python => &[(0, 32), (0, 128)],
            _ => &[(0, 64), (0, 256), (0, 512)],
        }
    }

    async fn start(self, folder: &Path, database: &str, workers: usize) -> [Process; 1] {
        [match self {
            Self::Memory => Process::ours(folder, "memory").await,
            Self::Sqlite => Process::ours(folder, "store.db").await,
            Self::Postgres => Process::ours(folder, database).await,
            Self::Python => Process::with_python(folder, &interop("graphs.json")).await,
            Self::Aegra => Process::peer(folder, "aegra", workers, database).await,
            Self::Langgraph => Process::peer(folder, "langgraph", workers, database).await,
        }]
    }

    async fn measure(self) -> Figures {
        let (folder, database) = (project(""), new_database().await);
        let (workers, running, body) = match self {
            Self::Aegra => (1, 1_000, saying("worker", "sleep: 600")),
            Self::Langgraph => (1_000, 1_000, saying("worker", "sleep: 600")),
            _ => (0, 100_000, saying("parked", &text())),
        };
        // The first start creates the tables.
        let mut start_ups = Vec::new();
        for _ in 0..4 {
            start_ups.push(self.start(folder.path(), &database, workers).await[0].start_up);
        }
        let node = self.start(folder.path(), &database, workers).await;
        sleep(Duration::from_secs(2)).await;
        let (idle_kilobytes, own_kilobytes) = (node[0].kilobytes(), node[0].own_kilobytes());
        let (_, alone) = drive(&node, 1, 2).await;
        let task_kilobytes = memory_for_each(&node[0], running, &body).await;
        drop(node);

        let (setting, start_up) = (self.best_setting().await, median(start_ups.split_off(1)));
        Figures {
            setting,
            rates: Vec::new(),
            alone,
            idle_kilobytes,
            own_kilobytes,
            task_kilobytes,
            start_up,
        }
    }

    async fn best_setting(self) -> (usize, usize) {
        let mut best = (0.0, (0, 0));
        for &setting in self.trials() {
            let rate = self.rate(setting).await;
            best = if rate > best.0 { (rate, setting) } else { best };
        }
        best.1
    }

    /// The peers slow down as they fill, so each trial has an empty store.
    async fn rate(self, (workers, connections): (usize, usize)) -> f64 {
        let (folder, database) = (project(""), new_database().await);
        if self == Self::Aegra {
            self.start(folder.path(), &database, 1).await;
        }
        let node = self.start(folder.path(), &database, workers).await;
        // Ours starts its second Python process under load.
        drive(&node, 8, if self == Self::Python { 3 } else { 1 }).await;
        drive(&node, connections, 5).await.0
    }
}

async fn memory_for_each(node: &Process, tasks: usize, body: &str) -> f64 {
    let (before, lanes) = (node.kilobytes(), tasks / 250);
    let lasts = join_all((0..lanes.min(100)).map(async |_| {
        let (mut connection, mut last) = (node.connect().await, None);
        for _ in 0..tasks / lanes.min(100) {
            last = Some(connection.start(body).await);
        }
        last.unwrap()
    }));
    for last in lasts.await {
        while node.connect().await.send::<Value>(&last.path(""), "").await["status"] != "running" {
            sleep(Duration::from_millis(100)).await;
        }
    }
    sleep(Duration::from_secs(2)).await;
    (node.kilobytes() - before) / tasks as f64
}

/// From a cancel at one node until the node that has the run tells a caller who was waiting.
async fn cancel_across(mut owner: Connection, mut other: Connection) -> Duration {
    let mut times = Vec::new();
    for _ in 0..51 {
        let run = owner.start(&saying("parked", "hi")).await;
        let cancelling = async {
            sleep(Duration::from_millis(20)).await;
            let began = Instant::now();
            other.send::<Value>(&run.path("/cancel?wait=1"), "{}").await;
            began
        };
        let join = run.path("/join");
        times.push(tokio::join!(owner.send::<Value>(&join, ""), cancelling).1.elapsed());
    }
    median(times)
}

/// The peers' Python echo graph, on them and on us.
pub async fn run_python() {
    let mut servers = Vec::new();
    for server in [Server::Python, Server::Aegra, Server::Langgraph] {
        servers.push((server, server.best_setting().await));
    }
    let contestants =
        Vec::from_iter(servers.iter().map(|(server, setting)| (server.name(), setting.1)));
    in_turns(&contestants, async |place| servers[place].0.rate(servers[place].1).await).await;
}

/// Prints the rates of three turns each, and the ratio of the first to the best of the others.
pub async fn in_turns(contestants: &[(&str, usize)], rate: impl AsyncFn(usize) -> f64) {
    let mut all = vec![Vec::new(); contestants.len()];
    for place in (0..all.len()).cycle().take(3 * all.len()) {
        all[place].push(rate(place).await);
        all[place].sort_by(f64::total_cmp);
    }
    table("Server | Tasks a second (range) | Connections");
    for ((name, connections), rates) in contestants.iter().zip(&all) {
        row!("{name} | {:.0} ({:.0} to {:.0}) | {connections}", rates[1], rates[0], rates[2]);
    }
    println!(
        "\nThat is {:.1}x.",
        all[0][1] / all[1..].iter().map(|rates| rates[1]).fold(0.0, f64::max)
    );
}

pub async fn run() {
    table(
        "Server | Tasks a second | Connections | One task alone | Idle memory (its own) | Each running task | Start-up",
    );
    let servers =
        [Server::Memory, Server::Sqlite, Server::Postgres, Server::Aegra, Server::Langgraph];
    let mut all = Vec::new();
    for server in servers {
        all.push(server.measure().await);
    }
    // In turns, since a shared machine has its fast and its slow minutes.
    for _ in 0..5 {
        for (server, figures) in servers.iter().zip(&mut all) {
            figures.rates.push(server.rate(figures.setting).await);
            figures.rates.sort_by(f64::total_cmp);
        }
    }
    servers.iter().zip(&all).for_each(|(server, figures)| figures.print(server.name()));
    let [memory, sqlite, postgres, aegra, langgraph] = &all[..] else { unreachable!() };
    let best_peer = langgraph.rate().max(aegra.rate());

    table("Ratio | Reached | Target");
    row!("Tasks a second in memory, to the best peer | {:.0}x | 150x", memory.rate() / best_peer);
    row!("On SQLite, to the best peer | {:.0}x | 75x", sqlite.rate() / best_peer);
    row!("On PostgreSQL, to Aegra | {:.0}x | 40x", postgres.rate() / aegra.rate());
    row!(
        "One task alone on SQLite, to Aegra | 1/{:.0} | 1/20",
        aegra.alone.div_duration_f64(sqlite.alone)
    );
    row!(
        "Idle memory on SQLite, to Aegra | 1/{:.1} | 1/10",
        aegra.idle_kilobytes / sqlite.idle_kilobytes
    );
    row!(
        "Each running task on SQLite, to Aegra | 1/{:.0} | 1/10",
        aegra.task_kilobytes / sqlite.task_kilobytes
    );

    table("Nodes on one PostgreSQL | Tasks a second | A cancel from another node");
    let (folder, database) = (project(""), new_database().await);
    let mut nodes = vec![Process::ours(folder.path(), &database).await];
    for count in 2..=3 {
        nodes.push(Process::ours(folder.path(), &database).await);
        let (rate, _) = drive(&nodes, 256, 6).await;
        let cancel = cancel_across(nodes[0].connect().await, nodes[1].connect().await).await;
        row!("{count} | {rate:.0} | {cancel:.1?}");
    }
}
