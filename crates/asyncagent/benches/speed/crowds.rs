//! Many things at once, and more than the server takes.

use std::time::{Duration, Instant};

use asyncagent_asgi_local::{RunContext, Server};
use asyncagent_middleware::TaskMetadata;
use asyncagent_store::SqliteStore;
use futures::future::join_all;
use http_body_util::BodyExt;
use serde_json::json;
use tokio::sync::watch;

use crate::{
    connection::{Ids, saying},
    median,
    process::{Process, project},
    row, table, text, timed,
    tools::{Host, spec},
};

/// From the instant at which they all end until their supervisor has had every result.
async fn ending_together(tasks: usize) -> Duration {
    let (folder, gate) = (project(""), watch::Sender::new(false));
    let store = SqliteStore::open(folder.path().join("store.db")).await.unwrap();
    let (server, opened) =
        (Server::builder().store(store).start().await.unwrap(), gate.subscribe());
    server.register("gated", move |run: RunContext| {
        let mut opened = opened.clone();
        async move {
            opened.wait_for(|open| *open).await?;
            Ok(run.text())
        }
    });
    let mut host = Host::new(&server, spec("gated"));
    for _ in 0..tasks {
        host.start(&text()).await;
    }
    let (began, mut told) = (Instant::now(), 0);
    gate.send_replace(true);
    while host.subagents.wake_or_done(&host.conversation).await {
        let command = host.subagents.notices(&host.conversation).await;
        told += command.messages.iter().flat_map(TaskMetadata::of).count();
        host.conversation.apply(command);
    }
    let took = began.elapsed();
    assert_eq!(told, tasks);
    server.shutdown().await;
    took
}

/// The memory for each stream, and the time from a run's end until all its readers have seen that.
async fn streams(readers: usize) -> (f64, Duration) {
    let folder = project("");
    let node = Process::ours(folder.path(), "store.db").await;
    let mut connection = node.connect().await;
    let (run, before) = (connection.start(&saying("parked", &text())).await, node.kilobytes());
    let mut open = Vec::new();
    for _ in 0..readers {
        let mut reader = node.connect().await;
        open.push((reader.request(&run.path("/stream"), "").await, reader));
    }
    let (each, began) = ((node.kilobytes() - before) / readers as f64, Instant::now());
    assert_eq!(connection.status(&run.path("/cancel"), "{}").await, 202);
    join_all(open.into_iter().map(async |(stream, _reader)| {
        assert_eq!(stream.status(), 200);
        stream.collect().await.unwrap();
    }))
    .await;
    (each, began.elapsed())
}

/// From a `kill -9` until all the runs that were going are going again.
async fn restart_with(running: usize) -> Duration {
    let (folder, body) = (project(""), saying("parked", &text()));
    let node = Process::ours(folder.path(), "store.db").await;
    join_all((0..100).map(async |_| {
        let mut connection = node.connect().await;
        for _ in 0..running / 100 {
            connection.send::<Ids>("/runs", &body).await;
        }
    }))
    .await;
    drop(node);
    let (began, node) = (Instant::now(), Process::ours(folder.path(), "store.db").await);
    let (url, line) = (
        format!("http://{}/metrics", node.address),
        format!("running{{graph=\"parked\"}} {running}\n"),
    );
    while !reqwest::get(&url).await.unwrap().text().await.unwrap().contains(&line) {
        tokio::time::sleep(began.elapsed() / 10).await;
    }
    began.elapsed()
}

/// 256 clients send runs for five seconds to a server that can finish 500 a second.
async fn overload() {
    let (folder, body) =
        (project("max_concurrent = 100\nmax_queued = 1000"), saying("brief", &text()));
    let node = Process::ours(folder.path(), "store.db").await;
    let began = Instant::now();
    let clients = join_all((0..256).map(async |_| {
        let (mut connection, mut accepted, mut refusals) = (node.connect().await, 0, Vec::new());
        while began.elapsed().as_secs() < 5 {
            let began = Instant::now();
            match connection.status("/runs", &body).await {
                200 => accepted += 1,
                429 => refusals.push(began.elapsed()),
                other => panic!("it answered {other}"),
            }
        }
        (accepted, refusals)
    }));
    let (accepted, refusals): (Vec<usize>, Vec<_>) = clients.await.into_iter().unzip();
    let (accepted, refusals, ended) =
        (accepted.iter().sum::<usize>(), refusals.concat(), Instant::now());
    let (mut connection, mut quick) = (node.connect().await, Vec::new());
    while connection.send::<usize>("/threads/count", r#"{"status": "idle"}"#).await < accepted {
        tokio::time::sleep(Duration::from_millis(50)).await;
    }
    let drained = ended.elapsed();
    let run = connection.start(&body).await;
    assert_eq!(connection.result(&run).await, text());
    let deep = json!({"assistant_id": "echo"})
        .to_string()
        .replace('}', &format!(",\"input\":{}", "[".repeat(1_000_000)));
    assert_eq!(timed(&mut quick, connection.status("/runs", &deep)).await, 422);
    assert_eq!(
        timed(&mut quick, connection.status("/runs", &saying("echo", &"x".repeat(17 << 20)))).await,
        413
    );

    table("Overload |");
    row!("Runs accepted, all of which finished | {accepted}");
    row!("Runs refused, and the time for each | {}, {:.1?}", refusals.len(), median(refusals));
    row!("From the end of the load to an empty queue | {drained:.1?}");
    row!(
        "Refusing a body nested a million deep, and one of 17 MiB | {:.1?}, {:.1?}",
        quick[0],
        quick[1]
    );
}

pub async fn run() {
    // Each stream is a file here too.
    let files = rustix::process::getrlimit(rustix::process::Resource::Nofile);
    rustix::process::setrlimit(
        rustix::process::Resource::Nofile,
        rustix::process::Rlimit { current: files.maximum, ..files },
    )
    .unwrap();
    table("On SQLite | Usual | Ten times that");
    row!(
        "1,000 tasks end at once, until their supervisor has every result | {:.0?} | {:.0?}",
        ending_together(1_000).await,
        ending_together(10_000).await
    );
    let (few, many) = (streams(1_000).await, streams(10_000).await);
    row!("1,000 open streams: memory for each | {:.0} kB | {:.0} kB", few.0, many.0);
    row!("1,000 open streams: until all have seen their run end | {:.0?} | {:.0?}", few.1, many.1);
    row!(
        "10,000 running tasks: from `kill -9` until all run again | {:.1?} | {:.1?}",
        restart_with(10_000).await,
        restart_with(100_000).await
    );
    overload().await;
}
