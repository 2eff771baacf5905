//! A quarter of an hour of tasks that finish, are updated, are cancelled and are streamed.

use std::{
    cell::Cell,
    time::{Duration, Instant},
};

use futures::future::join_all;
use serde_json::{Value, json};

use crate::{
    connection::{Connection, Ids, saying},
    process::{Process, project},
    prose, row, table,
};

const MINUTES: u64 = 15;

async fn one_task(node: &Process, connection: &mut Connection) {
    let (text, kind) = (prose(fastrand::usize(50..2_000)), fastrand::u8(..8));
    let mut run = connection.start(&saying(if kind < 4 { "parked" } else { "echo" }, &text)).await;
    match kind {
        0 => {
            // A reader that goes away.
            node.connect().await.request(&run.path("/stream"), "").await;
            return assert_eq!(connection.status(&run.path("/cancel"), "{}").await, 202);
        }
        1 => return assert_eq!(connection.status(&run.path("/cancel"), "{}").await, 202),
        2 | 3 => {
            let update =
                json!({"assistant_id": "echo", "input": text, "multitask_strategy": "interrupt"});
            run = connection
                .send::<Ids>(&format!("/threads/{}/runs", run.thread_id), &update.to_string())
                .await;
        }
        _ => {}
    }
    assert_eq!(connection.result(&run).await, text);
}

pub async fn run() {
    let folder = project("");
    let (node, began, done) =
        (Process::ours(folder.path(), "store.db").await, Instant::now(), Cell::new(0));
    let clients = join_all((0..32).map(async |_| {
        let (mut connection, mut pace) =
            (node.connect().await, tokio::time::interval(Duration::from_millis(32)));
        while began.elapsed().as_secs() <= MINUTES * 60 {
            pace.tick().await;
            one_task(&node, &mut connection).await;
            done.set(done.get() + 1);
        }
    }));
    let watch = async {
        let megabytes = |name| std::fs::metadata(folder.path().join(name)).unwrap().len() >> 20;
        table("Minute | Tasks | Memory | Open files | Write-ahead log | Store");
        for minute in 1..=MINUTES {
            tokio::time::sleep_until((began + Duration::from_secs(60 * minute)).into()).await;
            let (memory, files) = (node.kilobytes() / 1024.0, node.open_files());
            row!(
                "{minute} | {} | {memory:.0} MB | {files} | {} MB | {} MB",
                done.get(),
                megabytes("store.db-wal"),
                megabytes("store.db")
            );
            node.connect()
                .await
                .send::<Value>("/threads/prune", r#"{"older_than_seconds": 120}"#)
                .await;
        }
    };
    tokio::join!(clients, watch);
}
