//! Stores that release 0.1.0 wrote.

use std::fs::{self, File};

use asyncagent_asgi_local::{NewRun, RunQuery, Server, ThreadQuery};
use asyncagent_core::{Status, Uuid};
use asyncagent_store::{PostgresStore, SqliteStore, copy};
use serde_json::json;
use tokio::io::{AsyncBufReadExt, BufReader};

use crate::{
    Place,
    common::{Project, assert_says},
    on_both_stores,
    work::{self, *},
};

async fn restore(place: &Place) {
    match place {
        Place::File(path, _) => fs::write(path, include_bytes!("format-1.db")).unwrap(),
        Place::Database(_) => {
            place.execute(include_str!("format-1.sql")).await;
            place.execute("UPDATE asyncagent_nodes SET expires = now(), closed = true").await;
        }
    }
}

async fn texts(server: &Server, thread: &str) -> Vec<String> {
    let messages = server.messages(&thread.into(), 0..usize::MAX).await.unwrap();
    messages.iter().map(|message| format!("{:.40}", message.text().trim_end())).collect()
}

async fn assert_the_work_goes_on(place: &Place) {
    let (sender, mut calls) = tokio::sync::mpsc::unbounded_channel();
    place
        .execute(
            place.pick("UPDATE webhooks SET due = 0", "UPDATE asyncagent_webhooks SET due = 0"),
        )
        .await;
    let server = place.open_with(Server::builder().webhooks(Receiver(sender))).await;
    let runs = server.runs(&RunQuery::default()).await.unwrap();
    assert_eq!(runs.len(), 12);
    assert!(runs.is_sorted_by_key(|run| -run.created_at.as_millisecond()), "newest first");
    work::register(&server, false);

    assert_eq!(
        calls.recv().await.unwrap().body["values"]["messages"][2]["content"],
        "did done for \"context\""
    );
    let idle = ThreadQuery {
        status: Some(asyncagent_asgi_local::ThreadStatus::Busy),
        ..Default::default()
    };
    until(async || notices(&server, "boss").await.len() == 2 && server.count(&idle).await == Ok(0))
        .await;
    let running = texts(&server, "running").await;
    assert_eq!(running[..3], ["hold", "begun", "did hold for \"context\""]);
    assert_eq!(running[5], "did queued queued queued for null");
    for thread in ["waiting", "answered"] {
        assert_eq!(finish(&server, thread, NewRun::answering("asker", "b")).await, Status::Success);
        assert_eq!(texts(&server, thread).await[1], "\"a\" \"b\"");
    }
    assert_says(&notices(&server, "boss").await[1], "did hold on");
    finish(&server, "boss", say("boss", "list")).await;
    let list = server.messages(&"boss".into(), 0..usize::MAX).await.unwrap().pop().unwrap();
    assert_says(&list.text(), "\"total\":2");

    for (id, what) in [("done", "done"), ("running", "hold")] {
        let query = ThreadQuery { metadata: large(what), ..ThreadQuery::default() };
        let thread = server.search(&query).await.unwrap().remove(0);
        assert_eq!((thread.id.as_str(), &*thread.metadata), (id, &large(what)));
        assert_eq!(json!(server.state(&thread).await.unwrap()), json!({"notes": {"first": [1]}}));
        let first = server.runs(&RunQuery::on(&thread.id)).await.unwrap().pop().unwrap();
        assert_eq!(
            (&first.settings.metadata, &*first.settings.context),
            (&large("run"), &large("context"))
        );
    }
    server.shutdown().await;
}

on_both_stores!(format_1_opens_whole_and_its_work_goes_on);
async fn format_1_opens_whole_and_its_work_goes_on(place: Place) {
    restore(&place).await;
    assert_the_work_goes_on(&place).await;
}

async fn begin_and_die(place: &Place) {
    let (nobody, _) = tokio::sync::mpsc::unbounded_channel();
    let server = place.open_with(Server::builder().webhooks(Receiver(nobody))).await;
    work::begin(&server).await;
    server.crash().await;
}

on_both_stores!(the_same_work_goes_on_in_the_present_format);
async fn the_same_work_goes_on_in_the_present_format(place: Place) {
    begin_and_die(&place).await;
    assert_the_work_goes_on(&place).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs PostgreSQL: cargo xtask test"]
async fn a_file_of_either_format_is_copied_whole() {
    let (old, new) = (Place::file(), Place::file());
    tokio::join!(restore(&old), begin_and_die(&new));
    for file in [old, new] {
        let database = Place::database().await;
        let (from, to) =
            (SqliteStore::open(file.name()).await, PostgresStore::open(database.name()).await);
        assert_eq!(copy(&from.unwrap(), &to.unwrap()).await, Ok(7));
        assert_the_work_goes_on(&database).await;
    }
}

on_both_stores!(a_migration_that_is_killed_loses_nothing);
async fn a_migration_that_is_killed_loses_nothing(place: Place) {
    restore(&place).await;
    // Runs of no thread make it long, and damaged ones must not stop it.
    let numbers =
        "WITH RECURSIVE many (n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM many WHERE n < 20000)";
    let (sqlite, postgres) = (
        "INSERT INTO runs SELECT (1 << 40) + n, 'extra', substr(run, 1, 300 + n % 2 * 9999) FROM many, runs WHERE key = 3 << 24",
        "INSERT INTO asyncagent_runs SELECT 'extra', n, 'extra', left(run, 300 + n % 2 * 9999) FROM many, asyncagent_runs WHERE thread = 'answered' AND number = 1",
    );
    place.execute(&format!("{numbers} {}", place.pick(sqlite, postgres))).await;
    let project = Project::empty();
    let mut upgrade = project
        .command(&["prune", "--older-than", "900y", "--store", place.name()])
        .spawn()
        .unwrap();
    let mut log = BufReader::new(upgrade.stderr.take().unwrap()).lines();
    assert_says(&log.next_line().await.unwrap().unwrap(), "is being upgraded");
    tokio::time::sleep(std::time::Duration::from_millis(20)).await;
    upgrade.kill().await.unwrap();

    place.open().await.shutdown().await;
    assert_eq!(place.number("SELECT count(*) FROM @runs WHERE id = 'extra'").await, 20_000);
    place
        .execute(place.pick(
            "DELETE FROM runs WHERE id = 'extra'",
            "DELETE FROM asyncagent_runs WHERE id = 'extra'",
        ))
        .await;
    assert_the_work_goes_on(&place).await;
}

#[tokio::test]
async fn a_file_is_not_upgraded_under_an_older_process() {
    let place = Place::file();
    restore(&place).await;
    let nodes = format!("{}-nodes", place.name());
    fs::create_dir(&nodes).unwrap();
    let older = File::create(format!("{nodes}/{}", Uuid::new_v4())).unwrap();
    older.lock().unwrap();
    assert_says(&SqliteStore::open(place.name()).await.err().unwrap().cause, "stop that first");
    assert_eq!(place.number("PRAGMA user_version").await, 1);
    older.unlock().unwrap();
    SqliteStore::open(place.name()).await.unwrap();
}

#[tokio::test]
#[ignore = "needs PostgreSQL: cargo xtask test"]
async fn nodes_that_start_together_migrate_once_and_an_older_one_is_fenced() {
    let place = Place::database().await;
    restore(&place).await;
    futures::future::try_join_all([(); 6].map(|()| PostgresStore::open(place.name())))
        .await
        .unwrap();
    assert_eq!(place.number("SELECT count(*) FROM @versions").await, 2);
    // What release 0.1.0 does before each write, and to keep its runs.
    for sql in
        ["SELECT thread FROM asyncagent_threads", "UPDATE asyncagent_nodes SET expires = now()"]
    {
        Place::try_execute(place.name(), sql).await.unwrap_err();
    }
}
