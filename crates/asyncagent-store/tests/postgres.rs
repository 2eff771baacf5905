//! The PostgreSQL store, on the real server that `cargo xtask test` starts.

use std::time::Duration;

use asyncagent_asgi_local::{
    store::{StateQuery, Store, conformance},
    *,
};
use asyncagent_core::{Client, ClientError, Launch, Message, RunRequest, Status, Uuid, clock};
use asyncagent_store::{PostgresStore, SqliteStore, copy};
use futures::StreamExt;
use serde_json::json;

async fn execute(url: &str, sql: &str) {
    let (client, connection) = tokio_postgres::connect(url, tokio_postgres::NoTls).await.unwrap();
    tokio::spawn(connection);
    client.batch_execute(sql).await.unwrap();
}

async fn new_database() -> String {
    let (server, name) = (
        std::env::var("INTEROP_POSTGRES_URL").unwrap(),
        format!("test{}", Uuid::new_v4().simple()),
    );
    execute(&server, &format!("CREATE DATABASE {name}")).await;
    format!("{server}/{name}")
}

#[tokio::test]
#[ignore = "needs PostgreSQL: cargo xtask test"]
async fn it_conforms() {
    let url = new_database().await;
    conformance::check_store(async || PostgresStore::open(&url).await.unwrap()).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs PostgreSQL: cargo xtask test"]
async fn it_follows_the_model_through_crashes() {
    for seed in 0..6 {
        let url = new_database().await;
        conformance::check_against_model(seed, async || PostgresStore::open(&url).await.unwrap())
            .await;
    }
}

#[tokio::test]
#[ignore = "needs PostgreSQL: cargo xtask test"]
async fn nodes_start_together_and_a_newer_schema_is_refused() {
    let url = new_database().await;
    assert!(
        futures::future::join_all([(); 6].map(|()| PostgresStore::open(&url)))
            .await
            .iter()
            .all(Result::is_ok)
    );
    execute(&url, "INSERT INTO asyncagent_versions VALUES (99)").await;
    assert!(PostgresStore::open(&url).await.err().unwrap().cause.contains("upgrade asyncagent"));
}

#[tokio::test]
async fn no_error_holds_the_password() {
    for rest in [
        "SECRET@/db?sslmode=odd",
        "SEC@RET@/db",
        "SEC/RET@host/db",
        "SEC?RET@host/db",
        "SECRET@/db?host=%2Fnowhere",
    ] {
        let error = PostgresStore::open(&format!("postgresql://me:{rest}"))
            .await
            .err()
            .unwrap()
            .to_string();
        assert!(!error.contains("SEC") && !error.contains("RET"), "{error}");
    }
}

struct Down;

#[asyncagent_core::async_trait]
impl asyncagent_core::WebhookSender for Down {
    async fn send(
        &self,
        _: asyncagent_core::WebhookCall,
    ) -> Result<(), asyncagent_core::WebhookError> {
        Err(asyncagent_core::WebhookError::Failed("down".into()))
    }
}

#[tokio::test]
#[ignore = "needs PostgreSQL: cargo xtask test"]
async fn a_copy_loses_nothing_and_its_work_goes_on() {
    let (folder, url) = (tempfile::tempdir().unwrap(), new_database().await);
    let open = async || SqliteStore::open(folder.path().join("db")).await.unwrap();
    let old = Server::builder().store(open().await).webhooks(Down).start().await.unwrap();
    old.register("worker", |run: RunContext| async move {
        run.save(
            Step::from("nul \0").with_state("key", "entry", json!([1])).with_file("a", [0, 255]),
        )
        .await?;
        run.tell("early").await?;
        if run.text() == "parks" {
            run.stopped().await
        }
        Ok(())
    });
    let say = |text: &str| NewRun::new("worker", [Message::human(text)]).creating_thread();
    for n in 0..120 {
        let mut run = say("ends");
        run.settings.webhook =
            (n == 0).then(|| Webhook { url: "http://receiver".into(), allow_private: false });
        let run = old.create_run(&n.to_string().into(), run).await.unwrap();
        old.join(&run.thread_id, &run.id).await.unwrap();
    }
    old.create_run(&"live".into(), say("parks")).await.unwrap();
    let queued = old.create_run(&"live".into(), say("queued")).await.unwrap();
    let (from, to) = (open().await, PostgresStore::open(&url).await.unwrap());
    assert!(copy(&from, &to).await.unwrap_err().cause.contains("another process"));
    old.crash().await;
    assert_eq!([copy(&from, &to).await, copy(&from, &to).await], [Ok(121), Ok(0)]);

    for thread in from.search(&ThreadQuery::default()).await.unwrap() {
        let (id, runs) = (thread.id(), RunQuery::on(thread.id()));
        assert_eq!(
            (to.thread(id).await, to.runs(&runs).await),
            (from.thread(id).await, from.runs(&runs).await)
        );
        assert_eq!(
            (to.messages(id, 0..9).await, to.state(id, StateQuery::All).await),
            (from.messages(id, 0..9).await, from.state(id, StateQuery::All).await)
        );
    }
    assert_eq!(*to.blob(&"7".into(), "file/0/a").await.unwrap().unwrap(), [0, 255]);
    assert_eq!(to.inbox(&"7".into(), 0..9).await.unwrap(), [Letter::Note { text: "early".into() }]);
    assert_eq!(to.take_webhooks(clock::now(), clock::now(), 9).await.unwrap().0.len(), 1);
    let new = Server::builder().store(to).start().await.unwrap();
    new.register("worker", conformance::behave);
    assert_eq!(new.join(&queued.thread_id, &queued.id).await.unwrap().status, Status::Success);
}

#[tokio::test]
#[ignore = "needs PostgreSQL: cargo xtask test"]
async fn more_messages_than_one_statement_takes_are_stored_whole() {
    let store = PostgresStore::open(&new_database().await).await.unwrap();
    let server = Server::builder().store(store).start().await.unwrap();
    let messages: Vec<_> = (0..5).map(|n| Message::human(n.to_string().repeat(3 << 20))).collect();
    let id = server.create_thread(Default::default()).await.unwrap().id.clone();
    server.append(&id, messages.clone().into()).await.unwrap();
    assert!(server.messages(&id, 0..5).await.unwrap() == messages);
}

#[tokio::test]
#[ignore = "needs PostgreSQL: cargo xtask test"]
async fn a_node_hears_that_another_deleted_its_running_task() {
    let url = new_database().await;
    let node = async || {
        Server::builder().store(PostgresStore::open(&url).await.unwrap()).start().await.unwrap()
    };
    let (here, there) = (node().await, node().await);
    here.register("worker", conformance::behave);
    let (client, request) =
        (here.client(), RunRequest::new("worker", vec![Message::human("sleep: 600")]));
    let mut hints = client.watch().await.unwrap().unwrap();
    let task = client.start(Launch::new(request)).await.unwrap();
    there.delete_thread(&task.thread_id).await.unwrap();
    loop {
        tokio::time::timeout(Duration::from_secs(60), hints.next()).await.expect("a hint");
        if matches!(
            client.check_many(std::slice::from_ref(&task)).await[0],
            Err(ClientError::NotFound(_))
        ) {
            break;
        }
    }
}
