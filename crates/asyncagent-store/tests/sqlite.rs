//! The SQLite store: the shared suites, files that aren't ours, and two servers on one file.

use std::{fs, path::Path, sync::Arc};

use asyncagent_asgi_local::{store::conformance, *};
use asyncagent_core::{Message, Status, ThreadId};
use asyncagent_store::SqliteStore;
use tokio::sync::mpsc;

#[tokio::test]
async fn it_conforms() {
    let folder = tempfile::tempdir().unwrap();
    conformance::check_store(async || {
        SqliteStore::open(folder.path().join("new folder/é.db")).await.unwrap()
    })
    .await;
}

#[tokio::test(flavor = "multi_thread")]
async fn it_follows_the_model_through_crashes() {
    for seed in 0..8 {
        let folder = tempfile::tempdir().unwrap();
        conformance::check_against_model(seed, async || {
            SqliteStore::open(folder.path().join("db")).await.unwrap()
        })
        .await;
    }
}

async fn refusal(path: &Path) -> String {
    let before = fs::read(path).unwrap();
    let error = SqliteStore::open(path).await.err().unwrap().to_string();
    assert_eq!(fs::read(path).unwrap(), before);
    error
}

#[tokio::test]
async fn a_foreign_or_newer_file_is_refused_untouched() {
    let folder = tempfile::tempdir().unwrap();
    let [text, other, newer] = ["text", "other", "newer"].map(|name| folder.path().join(name));
    fs::write(&text, "Dear diary. ".repeat(100)).unwrap();
    rusqlite::Connection::open(&other).unwrap().execute_batch("CREATE TABLE threads (id)").unwrap();
    for path in [&text, &other] {
        assert!(refusal(path).await.contains("not an asyncagent store"));
    }
    assert_eq!(fs::read_dir(&folder).unwrap().count(), 2);

    drop(SqliteStore::open(&newer).await.unwrap());
    rusqlite::Connection::open(&newer).unwrap().execute_batch("PRAGMA user_version = 99").unwrap();
    assert!(refusal(&newer).await.contains("upgrade asyncagent"));
}

async fn serve(path: &Path) -> Server {
    Server::builder().store(SqliteStore::open(path).await.unwrap()).start().await.unwrap()
}

fn say(text: &str) -> NewRun {
    NewRun::new("worker", [Message::human(text)]).creating_thread()
}

#[tokio::test]
async fn a_failed_commit_is_an_error_and_leaves_nothing() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("db");
    let server = serve(&path).await;
    server.register("worker", conformance::behave);
    let saboteur = rusqlite::Connection::open(&path).unwrap();
    // The run is the last thing written, after the thread and its input.
    saboteur.execute_batch("CREATE TRIGGER full BEFORE INSERT ON runs BEGIN SELECT RAISE(ABORT, 'disk is full'); END").unwrap();

    let error = server.create_run(&"t".into(), say("lost")).await.unwrap_err();
    assert!(
        matches!(&error, ServerError::Store(cause) if cause.cause.contains("disk is full")),
        "{error}"
    );
    assert_eq!(server.count(&ThreadQuery::default()).await, Ok(0));

    saboteur.execute_batch("DROP TRIGGER full").unwrap();
    let run = server.create_run(&"t".into(), say("kept")).await.unwrap();
    assert_eq!(
        server.observe(&server.join(&run.thread_id, &run.id).await.unwrap()).await.unwrap().result,
        Some("kept".into())
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn two_servers_share_a_file_and_run_each_run_once() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("db");
    let (first, second) = tokio::join!(serve(&path), serve(&path));
    let (sender, mut started) = mpsc::unbounded_channel();
    for server in [&first, &second] {
        let sender = sender.clone();
        server.register("worker", move |run: RunContext| {
            sender.send(run.run().id.clone()).unwrap();
            conformance::behave(run)
        });
    }
    let mut runs = Vec::new();
    for n in 0..60 {
        let thread = ThreadId::from(format!("t{}", n % 6));
        runs.push([&first, &second][n % 5 % 2].create_run(&thread, say("hi")).await.unwrap());
    }
    for run in &runs {
        assert_eq!(second.join(&run.thread_id, &run.id).await.unwrap().status, Status::Success);
    }
    assert_eq!(std::iter::from_fn(|| started.try_recv().ok()).count(), runs.len());
}

#[tokio::test(flavor = "multi_thread")]
async fn a_cancel_reaches_the_other_server_and_a_death_hands_its_runs_over() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("db");
    let (first, second) = (serve(&path).await, serve(&path).await);
    let (sender, mut contexts) = mpsc::unbounded_channel();
    let sender = Arc::new(sender);
    first.register("worker", move |run: RunContext| {
        sender.send(run).unwrap();
        async { std::future::pending::<Result<(), GraphError>>().await }
    });
    second.register("worker", conformance::behave);

    let cancelled = first.create_run(&"a".into(), say("hi")).await.unwrap();
    let context = contexts.recv().await.unwrap();
    second.cancel_thread(&cancelled.thread_id).await.unwrap();
    context.stopped().await;

    let orphan = first.create_run(&"b".into(), say("hi")).await.unwrap();
    first.crash().await;
    let orphan = second.join(&orphan.thread_id, &orphan.id).await.unwrap();
    assert_eq!((&orphan.status, orphan.attempt), (&Status::Success, 2));
}

#[tokio::test]
async fn a_run_starts_even_if_its_creator_is_dropped() {
    let folder = tempfile::tempdir().unwrap();
    let store = SqliteStore::open(folder.path().join("store.db")).await.unwrap();
    let server = Server::builder().store(store).start().await.unwrap();
    server.register("worker", conformance::behave);
    let (thread, mut run) =
        ("t".into(), NewRun::new("worker", [Message::human("hi")]).creating_thread());
    let id = run.id.insert("r".into()).clone();
    assert!(futures::poll!(Box::pin(server.create_run(&thread, run))).is_pending());
    // Writes go in order, so after this one the run is there.
    server.create_thread(Default::default()).await.unwrap();
    assert_eq!(server.join(&thread, &id).await.unwrap().status, Status::Success);
}
