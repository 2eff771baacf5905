//! One task over HTTP: create a thread, create a run on an echo graph, join it. The peers are
//! measured too when `cargo xtask bench` has started them.

use std::{
    path::Path,
    process::Stdio,
    time::{Duration, Instant},
};

use futures::future::join_all;
use http_body_util::BodyExt;
use hyper::{Request, client::conn::http1};
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::{Value, json};
use tokio::{
    io::{AsyncBufReadExt, BufReader},
    net::TcpStream,
    process::{Child, Command},
};

use crate::{median, row, text};

/// A bare connection, since the driver shares the server's cores.
pub struct Connection(http1::SendRequest<String>);

impl Connection {
    pub async fn open(address: &str) -> Self {
        let stream = TcpStream::connect(address).await.unwrap();
        stream.set_nodelay(true).unwrap();
        let (sender, connection) =
            http1::handshake(hyper_util::rt::TokioIo::new(stream)).await.unwrap();
        tokio::spawn(connection);
        Self(sender)
    }

    /// A POST, or a GET if the body is empty.
    pub async fn send<T: DeserializeOwned>(&mut self, path: &str, body: &str) -> T {
        let request =
            Request::builder().method(if body.is_empty() { "GET" } else { "POST" }).uri(path);
        let request = request
            .header("host", "127.0.0.1")
            .header("content-type", "application/json")
            .body(body.into())
            .unwrap();
        self.0.ready().await.unwrap();
        let bytes = self.0.send_request(request).await.unwrap().collect().await.unwrap().to_bytes();
        serde_json::from_slice(&bytes).unwrap_or_else(|_| panic!("{path}: {bytes:?}"))
    }

    async fn task(&mut self, body: &str, text: &str) {
        #[derive(Deserialize)]
        struct Ids {
            thread_id: String,
            run_id: Option<String>,
        }
        #[derive(Deserialize)]
        struct Values {
            messages: [Said; 2],
        }
        #[derive(Deserialize)]
        struct Said {
            content: String,
        }

        let runs = format!("/threads/{}/runs", self.send::<Ids>("/threads", "{}").await.thread_id);
        let run_id = self.send::<Ids>(&runs, body).await.run_id.unwrap();
        assert_eq!(
            self.send::<Values>(&format!("{runs}/{run_id}/join"), "").await.messages[1].content,
            text
        );
    }
}

/// Tasks a second, and the median time of one.
async fn drive(addresses: &[String], connections: usize, seconds: u64) -> (f64, Duration) {
    let connections =
        join_all((0..connections).map(|n| Connection::open(&addresses[n % addresses.len()]))).await;
    let began = Instant::now();
    let clients = connections.into_iter().map(|mut connection| {
        tokio::spawn(async move {
            let (text, mut times) = (text(), Vec::new());
            let body = json!({"assistant_id": "echo", "input": {"messages": [{"role": "user", "content": text}]}}).to_string();
            while began.elapsed().as_secs() < seconds {
                let began = Instant::now();
                connection.task(&body, &text).await;
                times.push(began.elapsed());
            }
            times
        })
    });
    let times: Vec<_> = join_all(clients).await.into_iter().flat_map(Result::unwrap).collect();
    (times.len() as f64 / began.elapsed().as_secs_f64(), median(times))
}

/// The best rate among these numbers of connections.
async fn measure(name: &str, address: &[String], connections: &[usize]) -> f64 {
    let (_, alone) = drive(address, 1, 2).await;
    let mut best = (0.0, 0);
    for &connections in connections {
        let (rate, _) = drive(address, connections, 5).await;
        best = if rate > best.0 { (rate, connections) } else { best };
    }
    row(
        format!("{name}: tasks a second (connections), one task alone"),
        format!("{:.0} ({}), {alone:.2?}", best.0, best.1),
    );
    best.0
}

/// From a cancel at one node until the node that has the run tells a caller who was waiting.
async fn cancel_across(owner: &str, other: &str) {
    let (mut owner, mut other) = (Connection::open(owner).await, Connection::open(other).await);
    let mut times = Vec::new();
    for _ in 0..51 {
        let run: Value = owner.send("/runs", r#"{"assistant_id": "parked", "input": "hi"}"#).await;
        let [thread, run] = ["thread_id", "run_id"].map(|id| run[id].as_str().unwrap());
        let [join, cancel] =
            ["join", "cancel"].map(|verb| format!("/threads/{thread}/runs/{run}/{verb}"));
        let cancelling = async {
            tokio::time::sleep(Duration::from_millis(20)).await;
            let began = Instant::now();
            other.send::<Value>(&format!("{cancel}?wait=1"), "{}").await;
            began
        };
        let (_, began) = tokio::join!(owner.send::<Value>(&join, ""), cancelling);
        times.push(began.elapsed());
    }
    row("A cancel from another node", format!("{:.1?}", median(times)));
}

/// Starts the real binary with its defaults, and returns its address.
pub async fn serve(folder: &Path, store: &str) -> (Child, String) {
    std::fs::write(
        folder.join("asyncagent.toml"),
        "[agents.echo]\necho = {}\n[agents.parked]\necho = { delay = '1h' }",
    )
    .unwrap();
    let mut command = Command::new(env!("CARGO_BIN_EXE_asyncagent"));
    command.args(["serve", "--listen", "127.0.0.1:0", "--store", store]).current_dir(folder);
    let mut child = command.stdout(Stdio::piped()).kill_on_drop(true).spawn().unwrap();
    let line =
        BufReader::new(child.stdout.take().unwrap()).lines().next_line().await.unwrap().unwrap();
    (child, line.rsplit('/').next().unwrap().into())
}

/// On the disk that holds the build, since the usual temporary folder may be in memory.
pub fn scratch() -> tempfile::TempDir {
    tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap()
}

/// A new database on the PostgreSQL that Aegra uses.
pub async fn new_database() -> Option<String> {
    let (url, name) =
        (std::env::var("INTEROP_POSTGRES_URL").ok()?, format!("bench{}", fastrand::u32(..)));
    let (client, connection) = tokio_postgres::connect(&url, tokio_postgres::NoTls).await.unwrap();
    tokio::spawn(connection);
    client.batch_execute(&format!("CREATE DATABASE {name}")).await.unwrap();
    Some(format!("{url}/{name}"))
}

pub async fn run() {
    let mut ours = Vec::new();
    for (name, store) in [("In memory", "memory"), ("On SQLite", "store.db")] {
        let folder = scratch();
        let (mut child, address) = serve(folder.path(), store).await;
        ours.push((name, measure(name, &[address], &[64, 256]).await));
        child.kill().await.unwrap();
    }
    if let Some(url) = new_database().await {
        let (folder, mut nodes) = (scratch(), (Vec::new(), Vec::new()));
        for name in
            ["On PostgreSQL, one node", "On PostgreSQL, two nodes", "On PostgreSQL, three nodes"]
        {
            nodes.extend([serve(folder.path(), &url).await]);
            let (_, addresses): &(Vec<Child>, Vec<String>) = &nodes;
            ours.push((name, measure(name, addresses, &[256]).await));
        }
        cancel_across(&nodes.1[0], &nodes.1[1]).await;
    }
    let mut best_peer = 0.0_f64;
    for (name, variable, connections) in [
        ("Aegra", "INTEROP_AEGRA_URL", &[4, 16, 64]),
        ("langgraph dev", "INTEROP_LANGGRAPH_URL", &[64, 200, 400]),
    ] {
        match std::env::var(variable) {
            Ok(url) => {
                best_peer =
                    best_peer.max(measure(name, &[url.replace("http://", "")], connections).await)
            }
            Err(_) => row(name, "not running: use `cargo xtask bench`"),
        }
    }
    for (name, rate) in ours.into_iter().filter(|_| best_peer > 0.0) {
        row(format!("{name}, against the best peer"), format!("{:.0}x", rate / best_peer));
    }
}
