//! Servers as real processes, each in a folder of its own.

use std::{
    env, fs,
    path::Path,
    process::Stdio,
    time::{Duration, Instant},
};

use rustix::{
    process::{Pid, Signal, kill_process_group},
    time::{ClockId, clock_gettime},
};
use tokio::process::{Child, Command};

use crate::connection::Connection;

const CONFIG: &str = "
[agents.echo]
echo = {}
[agents.brief]
echo = { delay = '200ms' }
[agents.parked]
echo = { delay = '1h' }
[subagents]
echo = { description = 'Works.', graph_id = 'echo' }
parked = { description = 'Works.', graph_id = 'parked', max_running = 100000 }
[limits]
max_tasks = 100000
";

pub struct Process {
    child: Child,
    pub address: String,
    /// From its launch until it answered a request.
    pub start_up: Duration,
}

/// On the disk that holds the build, since the usual temporary folder may be in memory. `limits`
/// is added to the configuration.
pub fn project(limits: &str) -> tempfile::TempDir {
    let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    fs::write(folder.path().join("asyncagent.toml"), format!("{CONFIG}{limits}")).unwrap();
    folder
}

pub fn binary(folder: &Path) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_asyncagent"));
    command.current_dir(folder).kill_on_drop(true);
    command
}

pub fn free_port() -> u16 {
    std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port()
}

/// The number on one line of a file under `/proc`.
pub fn figure(file: &str, name: &str) -> f64 {
    let text = fs::read_to_string(file).unwrap();
    let line = text.lines().find(|line| line.starts_with(name)).unwrap();
    line.split_whitespace().nth(1).unwrap().parse().unwrap()
}

/// This process's CPU time so far, on all its threads and in the kernel.
pub fn cpu_time() -> Duration {
    clock_gettime(ClockId::ProcessCPUTime).try_into().unwrap()
}

/// The number that a program prints.
pub async fn printed(command: &mut Command) -> f64 {
    let output = command.stderr(Stdio::inherit()).output().await.unwrap();
    String::from_utf8(output.stdout).unwrap().trim().parse().unwrap()
}

/// These benchmarks again, in this folder.
pub fn ourselves(folder: &Path) -> Command {
    let mut command = Command::new(env::current_exe().unwrap());
    command.current_dir(folder).kill_on_drop(true);
    command
}

pub fn variable(name: &str) -> String {
    env::var(name).expect("the benchmarks need their peers: run `cargo xtask bench`")
}

pub fn interop(script: &str) -> String {
    format!("{}/../../interop/{script}", env!("CARGO_MANIFEST_DIR"))
}

pub fn python(script: &str) -> Command {
    let mut command = Command::new(variable("INTEROP_PYTHON"));
    command.arg(interop(script)).env("LANGSMITH_TRACING", "false").kill_on_drop(true);
    command
}

pub async fn connect_to_database(url: &str) -> tokio_postgres::Client {
    let (client, connection) = tokio_postgres::connect(url, tokio_postgres::NoTls).await.unwrap();
    tokio::spawn(connection);
    client
}

pub async fn new_database() -> String {
    let (url, name) = (variable("INTEROP_POSTGRES_URL"), format!("bench{}", fastrand::u32(..)));
    connect_to_database(&url)
        .await
        .batch_execute(&format!("CREATE DATABASE {name}"))
        .await
        .unwrap();
    format!("{url}/{name}")
}

impl Process {
    pub async fn ours(folder: &Path, store: &str) -> Self {
        Self::start(|port| {
            let mut command = binary(folder);
            command.args(["serve", "--listen", &format!("127.0.0.1:{port}"), "--store", store]);
            command
        })
        .await
    }

    /// Ours on SQLite, with a LangGraph project.
    pub async fn with_python(folder: &Path, config: &str) -> Self {
        Self::start(|port| {
            let (mut command, python) = (binary(folder), variable("INTEROP_PYTHON"));
            command.args([
                "serve",
                "--listen",
                &format!("127.0.0.1:{port}"),
                "--store",
                "store.db",
                "--config",
                config,
            ]);
            command
                .env("VIRTUAL_ENV", python.trim_end_matches("/bin/python"))
                .env("PYTHONDONTWRITEBYTECODE", "1");
            command
        })
        .await
    }

    pub async fn peer(folder: &Path, name: &str, workers: usize, database: &str) -> Self {
        Self::start(|port| {
            let mut command = python("start_peer.py");
            command
                .args([name, &port.to_string(), &workers.to_string()])
                .env("DATABASE_URL", database);
            command.current_dir(folder).stderr(Stdio::null());
            command
        })
        .await
    }

    async fn start(command: impl FnOnce(u16) -> Command) -> Self {
        let port = free_port();
        let mut started = Self::listening(command(port), port).await;
        let began = Instant::now();
        assert_eq!(started.connect().await.status("/info", "").await, 200);
        started.start_up += began.elapsed();
        started
    }

    pub async fn listening(mut command: Command, port: u16) -> Self {
        let (address, began) = (format!("127.0.0.1:{port}"), Instant::now());
        let mut child = command.stdout(Stdio::null()).process_group(0).spawn().unwrap();
        loop {
            if Connection::try_open(&address).await.is_some() {
                return Self { child, address, start_up: began.elapsed() };
            }
            assert!(child.try_wait().unwrap().is_none(), "{command:?} has exited");
            std::thread::sleep(began.elapsed() / 50);
        }
    }

    pub async fn connect(&self) -> Connection {
        Connection::open(&self.address).await
    }

    fn file(&self, name: &str) -> String {
        format!("/proc/{}/{name}", self.child.id().unwrap())
    }

    /// Its resident memory.
    pub fn kilobytes(&self) -> f64 {
        self.status("VmRSS")
    }

    /// The part of that which isn't a copy of a file, such as its program.
    pub fn own_kilobytes(&self) -> f64 {
        self.status("RssAnon")
    }

    fn status(&self, name: &str) -> f64 {
        figure(&self.file("status"), name)
    }

    pub fn open_files(&self) -> usize {
        fs::read_dir(self.file("fd")).unwrap().count()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let group = self.child.id().and_then(|id| Pid::from_raw(id as i32));
        group.into_iter().for_each(|group| _ = kill_process_group(group, Signal::KILL));
    }
}
