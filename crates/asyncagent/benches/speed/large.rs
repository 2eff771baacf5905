//! Each job at its usual size and at many times that.

use std::time::Instant;

use asyncagent_asgi_local::{NewRun, RunContext, Server};
use asyncagent_core::{Lineage, ThreadId};
use asyncagent_middleware::{Conversation, Message, Mode};
use asyncagent_store::{PostgresStore, SqliteStore};
use futures::future::join_all;
use serde_json::{Value, json};

use crate::{
    http::{Connection, new_database, scratch, serve},
    median, row, text,
    tools::{call, middleware, server, spec, start},
};

async fn on_sqlite(folder: &std::path::Path) -> Server {
    Server::builder()
        .store(SqliteStore::open(folder.join("store.db")).await.unwrap())
        .start()
        .await
        .unwrap()
}

async fn stored_tasks(postgres: Option<String>) {
    const EACH: usize = 100;
    let (folder, mut parents) = (scratch(), 0);
    let (kind, store) =
        postgres.as_deref().map_or(("SQLite", "store.db"), |url| ("PostgreSQL", url));
    for total in [10_000, 1_000_000] {
        let server = match &postgres {
            Some(url) => Server::builder()
                .store(PostgresStore::open(url).await.unwrap())
                .start()
                .await
                .unwrap(),
            None => on_sqlite(folder.path()).await,
        };
        server.register("echo", |run: RunContext| async move { Ok(run.text()) });
        while parents * EACH < total {
            let tasks = (0..10 * EACH).map(async |n| {
                let (thread, mut run) =
                    (ThreadId::generate(), NewRun::new("echo", [Message::human(text())]));
                run.new_thread = Some(
                    Lineage::under(&(parents + n / EACH).to_string().into(), None)
                        .to_metadata("echo"),
                );
                server
                    .join(&thread, &server.create_run(&thread, run).await.unwrap().id)
                    .await
                    .unwrap();
            });
            join_all(tasks).await;
            parents += 10;
        }
        server.shutdown().await;

        let (mut restarts, mut searches, mut claims) = (Vec::new(), Vec::new(), Vec::new());
        for round in 0..11 {
            let began = Instant::now();
            let (mut child, address) = serve(folder.path(), store).await;
            let mut connection = Connection::open(&address).await;
            connection.send::<Value>("/ok", "").await;
            restarts.push(began.elapsed());
            let query = json!({"metadata": {Lineage::PARENT: (round * parents / 11).to_string()}, "limit": 1000}).to_string();
            let began = Instant::now();
            assert_eq!(connection.send::<Vec<Value>>("/threads/search", &query).await.len(), EACH);
            searches.push(began.elapsed());
            // The second run is queued behind the first, and found and claimed when that is cancelled.
            let thread = connection.send::<Value>("/threads", "{}").await["thread_id"].take();
            let runs = format!("/threads/{}/runs", thread.as_str().unwrap());
            let mut paths = Vec::new();
            for graph in ["parked", "echo"] {
                let run = connection
                    .send::<Value>(
                        &runs,
                        &json!({"assistant_id": graph, "input": "hi"}).to_string(),
                    )
                    .await;
                paths.push(format!("{runs}/{}", run["run_id"].as_str().unwrap()));
            }
            let began = Instant::now();
            connection.send::<Value>(&format!("{}/cancel?wait=1", paths[0]), "{}").await;
            assert_eq!(
                connection.send::<Value>(&format!("{}/join", paths[1]), "").await["messages"][2]["content"],
                "hi"
            );
            claims.push(began.elapsed());
            child.kill().await.unwrap();
        }
        let [restart, search, claim] = [restarts, searches, claims].map(median);
        row(
            format!(
                "{kind} with {total} tasks: restart, find a supervisor's 100, run a queued run"
            ),
            format!("{restart:.1?}, {search:.1?}, {claim:.1?}"),
        );
    }
}

async fn long_thread() {
    let folder = scratch();
    let server = on_sqlite(folder.path()).await;
    server.register("long", |run: RunContext| async move {
        let mut times = Vec::new();
        for _ in 0..10_100 {
            let began = Instant::now();
            run.save(text()).await?;
            times.push(began.elapsed());
        }
        Ok(format!(
            "{:.0?}, {:.0?}",
            median(times[10..110].to_vec()),
            median(times[10_000..].to_vec())
        ))
    });
    let run = server
        .create_run(&"t".into(), NewRun::new("long", [Message::human("go")]).creating_thread())
        .await
        .unwrap();
    let seen = server.observe(&server.join(&run.thread_id, &run.id).await.unwrap()).await.unwrap();
    row("Saving a step on SQLite after 10 messages, after 10,000", seen.result.unwrap().text());
    server.shutdown().await;
}

async fn forks_and_results() {
    let server = server().await;
    for megabytes in [1, 10] {
        let (subagents, mut conversation) =
            (middleware(&server, spec("echo").with_mode(Mode::Fork)), Conversation::new("one"));
        conversation.messages = vec![Message::human("x".repeat(1_000)); megabytes * 1_000];
        let began = Instant::now();
        start(&subagents, &mut conversation).await;
        let fork = began.elapsed();

        conversation.messages.clear();
        let description = "é".repeat(megabytes * 500_000);
        let id = call(
            &subagents,
            &mut conversation,
            "start_async_task",
            json!({"description": description}),
        )
        .await["task_id"]
            .take();
        call(&subagents, &mut conversation, "wait_async_tasks", json!({})).await;
        let (began, mut offset, mut read) = (Instant::now(), json!(0), 0);
        while !offset.is_null() {
            let mut page = call(
                &subagents,
                &mut conversation,
                "check_async_task",
                json!({"task_id": id, "offset": offset}),
            )
            .await;
            (read, offset) =
                (read + page["result"].as_str().unwrap().len(), page["next_offset"].take());
        }
        assert_eq!(read, description.len());
        row(
            format!("{megabytes} MB: fork a conversation, read a result in pages"),
            format!("{fork:.1?}, {:.1?}", began.elapsed()),
        );
    }
}

async fn running_tasks() {
    const TASKS: usize = 100_000;
    let folder = scratch();
    let (child, address) = serve(folder.path(), "store.db").await;
    let kilobytes = async || {
        let ps = tokio::process::Command::new("ps")
            .args(["-o", "rss=", "-p", &child.id().unwrap().to_string()])
            .output()
            .await;
        String::from_utf8(ps.unwrap().stdout).unwrap().trim().parse::<f64>().unwrap()
    };
    let idle = kilobytes().await;
    let body = json!({"assistant_id": "parked", "input": {"messages": [text()]}}).to_string();
    join_all((0..100).map(async |_| {
        let mut connection = Connection::open(&address).await;
        for _ in 0..TASKS / 100 {
            connection.send::<Value>("/runs", &body).await;
        }
    }))
    .await;
    assert_eq!(
        Connection::open(&address)
            .await
            .send::<usize>("/threads/count", r#"{"status": "busy"}"#)
            .await,
        TASKS
    );
    let each = (kilobytes().await - idle) / TASKS as f64;
    row(
        "Memory when idle, and for each of 100,000 running tasks",
        format!("{:.0} MB, {each:.1} kB", idle / 1024.0),
    );
}

pub async fn run() {
    forks_and_results().await;
    long_thread().await;
    running_tasks().await;
    stored_tasks(None).await;
}

pub async fn on_postgres() {
    match new_database().await {
        Some(url) => stored_tasks(Some(url)).await,
        None => row("PostgreSQL", "not running: use `cargo xtask bench`"),
    }
}
