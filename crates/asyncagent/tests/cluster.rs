//! Real nodes on a PostgreSQL of their own, which these tests restart.
#![cfg(unix)]

mod common;

use std::{
    os::unix::fs::PermissionsExt,
    sync::atomic::{AtomicBool, Ordering},
    time::Duration,
};

use common::*;
use futures::future::join_all;
use rustix::process::{Pid, Signal, geteuid, kill_process};
use serde_json::{Value, json};
use tokio::{process::Child, time::sleep};

fn signal(child: &Child, signal: Signal) {
    kill_process(Pid::from_raw(child.id().unwrap() as i32).unwrap(), signal).unwrap();
}

struct Postgres {
    folder: Project,
    port: String,
    child: Option<Child>,
}

impl Postgres {
    fn command(&self, program: &str, args: &[&str]) -> tokio::process::Command {
        let mut command = self.folder.program(program, args);
        command.env(
            "PATH",
            format!(
                "{}:{}",
                std::env::var("INTEROP_POSTGRES_BIN").unwrap(),
                std::env::var("PATH").unwrap()
            ),
        );
        // PostgreSQL refuses to run as root.
        if geteuid().is_root() {
            command.uid(65534);
        }
        command
    }

    /// With a certificate for `localhost`, signed by `ca.crt`.
    async fn new() -> Self {
        let port = std::net::TcpListener::bind("127.0.0.1:0")
            .unwrap()
            .local_addr()
            .unwrap()
            .port()
            .to_string();
        let mut this = Self { folder: Project::empty(), port, child: None };
        std::fs::set_permissions(this.folder.path(""), std::fs::Permissions::from_mode(0o777))
            .unwrap();
        let script = "set -e; initdb -D data -U postgres -A trust --no-sync --no-locale
            new='openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes'
            for name in ca other; do $new -subj /CN=$name -keyout $name.key -out $name.crt; done
            $new -subj /CN=localhost -CA ca.crt -CAkey ca.key -keyout data/server.key -out data/server.crt \
                -addext subjectAltName=DNS:localhost -addext basicConstraints=CA:FALSE";
        let made = finish(&mut this.command("sh", &["-c", script]), "").await;
        assert!(made.ok, "{}", made.err);
        this.start().await;
        this
    }

    async fn start(&mut self) {
        let mut command = self.command(
            "postgres",
            &["-D", "data", "-h", "127.0.0.1", "-k", "", "-p", &self.port, "-l"],
        );
        self.child = Some(command.stderr(std::process::Stdio::null()).spawn().unwrap());
        eventually(async || {
            tokio_postgres::connect(&self.url("127.0.0.1"), tokio_postgres::NoTls)
                .await
                .ok()
                .map(drop)
        })
        .await;
    }

    /// At once, as in a crash.
    async fn stop(&mut self) {
        let mut child = self.child.take().unwrap();
        signal(&child, Signal::QUIT);
        child.wait().await.unwrap();
    }

    fn url(&self, host: &str) -> String {
        format!("postgresql://postgres@{host}:{}/postgres", self.port)
    }

    async fn node(&self, project: &Project) -> Served {
        Served::start(&mut project.command(&[
            "serve",
            "--listen",
            "127.0.0.1:0",
            "--store",
            &self.url("127.0.0.1"),
        ]))
        .await
    }
}

#[tokio::test]
#[ignore = "needs PostgreSQL: cargo xtask test"]
async fn certificates_are_checked_as_libpq_checks_them() {
    let mut postgres = Postgres::new().await;
    for (host, options, connects) in [
        ("127.0.0.1", "require", true),
        ("127.0.0.1", "require&sslrootcert=other.crt", false),
        ("127.0.0.1", "verify-ca", false),
        ("127.0.0.1", "verify-ca&sslrootcert=ca.crt", true),
        ("127.0.0.1", "verify-ca&sslrootcert=other.crt", false),
        ("127.0.0.1", "verify-full&sslrootcert=ca.crt", false),
        ("localhost", "verify-full&sslrootcert=ca.crt", true),
        ("localhost", "verify-full&sslrootcert=system", false),
    ] {
        let url = format!("{}?sslmode={options}", postgres.url(host));
        let ours = postgres.folder.run(&["prune", "--older-than", "1d", "--store", &url], "").await;
        let libpq = finish(&mut postgres.command("psql", &[&url, "-c", "SELECT 1"]), "").await;
        assert_eq!((ours.ok, libpq.ok), (connects, connects), "{url}: {}", ours.err);
    }
    postgres.stop().await;
}

const LEASE: &str = "[server]\nlease = '2s'\n";

#[tokio::test]
#[ignore = "needs PostgreSQL: cargo xtask test"]
async fn any_node_answers_for_work_that_only_another_hosts() {
    let mut postgres = Postgres::new().await;
    let worker = Project::new(format!(
        "{LEASE}[agents.job]\ncommand = ['sh', '-c', 'read f; echo $$ > $f.tmp; mv $f.tmp $f; until [ -e go ]; do sleep 0.05; done; echo done']"
    ));
    let front = Project::new(format!("{LEASE}[agents.echo]\necho = {{}}"));
    let (_worker, front) = (postgres.node(&worker).await, postgres.node(&front).await);

    eventually(async || front.api.try_get("/assistants/job").await.ok()).await;
    let (stopped, finished) =
        (front.api.start("job", "one").await, front.api.start("job", "two").await);
    let pid: i32 = eventually(async || std::fs::read_to_string(worker.path("one")).ok())
        .await
        .trim()
        .parse()
        .unwrap();
    front.api.try_post(&format!("{stopped}/cancel?wait=1"), &json!({})).await.unwrap();
    eventually(async || rustix::process::test_kill_process(Pid::from_raw(pid).unwrap()).err())
        .await;
    // Longer than the lease, which is renewed meanwhile. A second start would fail the command.
    sleep(Duration::from_secs(3)).await;
    std::fs::write(worker.path("go"), "").unwrap();
    assert_eq!(front.api.outcome(&finished).await, "done");
    assert_eq!(front.api.try_start("nobodys", "x").await.unwrap_err().status().unwrap(), 422);
    postgres.stop().await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs PostgreSQL: cargo xtask test"]
async fn three_nodes_lose_and_repeat_nothing_through_a_kill_a_pause_and_a_database_restart() {
    let (mut postgres, (_model, model_lines)) = (Postgres::new().await, parrot_model().await);
    let project = Project::new(format!(
        "{LEASE}[agents.boss]\n{model_lines}\nsubagents = ['slow']\n[agents.slow]\necho = {{ delay = '300ms' }}
         [subagents.slow]\ndescription = 'd'\ngraph_id = 'slow'"
    ));
    let mut nodes = join_all([(); 3].map(|()| postgres.node(&project))).await;
    let (apis, over) =
        (nodes.iter().map(|node| node.api.clone()).collect::<Vec<_>>(), AtomicBool::new(false));

    let load = join_all((0..6).map(async |client| {
        let mut acknowledged = Vec::new();
        for n in (0..2_000).take_while(|_| !over.load(Ordering::Relaxed)) {
            let text = format!("task-{client}-{n}");
            let call = format!("call start_async_task {}", json!({"description": text}));
            acknowledged.extend(
                apis[(client + n) % 3].try_start("boss", &call).await.map(|run| (run, text)),
            );
            sleep(Duration::from_millis(100)).await;
        }
        acknowledged
    }));
    let faults = async {
        sleep(Duration::from_secs(1)).await;
        signal(&nodes[1].child, Signal::STOP);
        sleep(Duration::from_secs(4)).await;
        signal(&nodes[1].child, Signal::CONT);
        sleep(Duration::from_secs(1)).await;
        postgres.stop().await;
        assert_eq!(apis[0].try_get("/ready").await.unwrap_err().status().unwrap(), 503);
        assert_eq!(apis[0].try_start("slow", "x").await.unwrap_err().status().unwrap(), 503);
        postgres.start().await;
        eventually(async || apis[0].try_get("/ready").await.ok()).await;
        sleep(Duration::from_secs(1)).await;
        nodes[2].child.kill().await.unwrap();
        sleep(Duration::from_secs(1)).await;
        over.store(true, Ordering::Relaxed);
    };
    let acknowledged = tokio::join!(load, faults).0.concat();

    assert!(acknowledged.len() > 20);
    for (run, text) in acknowledged {
        let thread = run.split("/runs/").next().unwrap();
        let is_done = |found: &Value| {
            found["status"] == "idle" && found.to_string().contains("heard: Background")
        };
        let settled = eventually(async || Some(apis[1].get(thread).await).filter(is_done));
        let Ok(mut settled) = tokio::time::timeout(Duration::from_secs(20), settled).await else {
            let tasks =
                json!({"metadata": {"parent_thread_id": thread.trim_start_matches("/threads/")}});
            let tasks = apis[1].try_post("/threads/search", &tasks).await.unwrap();
            let runs = apis[1].get(&format!("{thread}/runs")).await;
            panic!("no outcome: {}\nruns: {runs}\ntasks: {tasks}", apis[1].get(thread).await);
        };
        let messages = settled["values"]["messages"].take();
        let count = |kind: &str, words: &str| {
            messages
                .as_array()
                .unwrap()
                .iter()
                .filter(|message| {
                    message["type"] == kind && message["content"].as_str().unwrap().contains(words)
                })
                .count()
        };
        assert_eq!(
            [
                count("tool", ""),
                count("human", &format!("<result>{text}</result>")),
                count("ai", "heard: Background")
            ],
            [1; 3],
            "{messages}"
        );
        let parent = thread.trim_start_matches("/threads/");
        let tasks = apis[0]
            .try_post("/threads/search", &json!({"metadata": {"parent_thread_id": parent}}))
            .await
            .unwrap();
        assert_eq!(
            (
                tasks.as_array().unwrap().len(),
                tasks[0]["values"]["messages"].as_array().unwrap().len()
            ),
            (1, 2)
        );
    }
    postgres.stop().await;
}
