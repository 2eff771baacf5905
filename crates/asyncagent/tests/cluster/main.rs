//! Real nodes on a PostgreSQL of their own, which these tests restart.
#![cfg(unix)]

#[path = "../common/mod.rs"]
mod common;
mod link;
mod postgres;

use std::{
    sync::atomic::{AtomicBool, Ordering},
    time::Duration,
};

use common::*;
use futures::future::join_all;
use link::{Fault, Link};
use postgres::{Postgres, signal};
use rustix::process::{Pid, Signal};
use serde_json::{Value, json};
use tokio::time::{sleep, timeout};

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

    // The certificate that PostgreSQL's manual makes, which has no extensions.
    std::fs::copy(postgres.folder.path("plain.crt"), postgres.folder.path("data/server.crt"))
        .unwrap();
    postgres.start().await;
    for (options, connects) in
        [("prefer", true), ("require", true), ("verify-ca&sslrootcert=other.crt", false)]
    {
        let url = format!("{}?sslmode={options}", postgres.url("127.0.0.1")).replace('@', ":a?b@");
        let ours = postgres.folder.run(&["prune", "--older-than", "1d", "--store", &url], "").await;
        assert_eq!(ours.ok, connects, "{url}: {}", ours.err);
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

/// A command that runs until there is a file `go`.
const GATED: &str =
    "[agents.job]\ncommand = ['sh', '-c', 'until [ -e go ]; do sleep 0.05; done; echo done']";

#[tokio::test]
#[ignore = "needs PostgreSQL: cargo xtask test"]
async fn an_outage_longer_than_the_lease_takes_no_run_from_a_live_node() {
    let mut postgres = Postgres::new().await;
    let (link, project) =
        (Link::to(&postgres).await, Project::new(format!("[server]\nlease = '4s'\n{GATED}")));
    let nodes = join_all([(); 3].map(|()| link.node(&project))).await;
    let runs = join_all(nodes.iter().map(|node| node.api.start("job", "x"))).await;
    link.frozen.send_replace(true);
    assert_eq!(nodes[0].api.try_get("/ready").await.unwrap_err().status().unwrap(), 503);
    sleep(Duration::from_secs(2)).await;
    link.frozen.send_replace(false);
    sleep(Duration::from_secs(2)).await;
    std::fs::write(project.path("go"), "").unwrap();
    assert_eq!(join_all(runs.iter().map(|run| nodes[0].api.outcome(run))).await, ["done"; 3]);
    postgres.stop().await;
}

#[tokio::test]
#[ignore = "needs PostgreSQL: cargo xtask test"]
async fn a_commit_that_lands_or_replies_late_strands_no_waiter_and_no_cancelled_work() {
    let mut postgres = Postgres::new().await;
    let (link, project) = (Link::to(&postgres).await, Project::new(GATED));
    let node = link.node(&project).await;
    let run = node.api.start("job", "x").await;
    *link.fault.lock().unwrap() = Some(Fault::LandsLate);
    std::fs::write(project.path("go"), "").unwrap();
    assert_eq!(timeout(Duration::from_secs(60), node.api.outcome(&run)).await.unwrap(), "done");

    std::fs::remove_file(project.path("go")).unwrap();
    let other = postgres.node(&Project::new("[agents.echo]\necho = {}")).await;
    *link.fault.lock().unwrap() = Some(Fault::RepliesLate);
    let cancel = async {
        let busy = async || {
            other.api.try_post("/threads/search", &json!({"status": "busy"})).await.unwrap()
        };
        let id = eventually(async || busy().await[0]["thread_id"].as_str().map(String::from)).await;
        let _no_body = other.api.try_post(&format!("/tasks/{id}/cancel"), &json!({})).await;
        sleep(Duration::from_millis(300)).await;
        link.frozen.send_replace(false);
    };
    tokio::join!(node.api.start("job", "x"), cancel);
    let url = format!("{}/metrics", node.api.url);
    let scrape = async || reqwest::get(&url).await.unwrap().text().await.unwrap();
    eventually(async || scrape().await.contains(r#"running{graph="job"} 0"#).then_some(())).await;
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
        let Ok(mut settled) = timeout(Duration::from_secs(60), settled).await else {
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
