//! One stored row is cut short.

use asyncagent_asgi_local::{RunQuery, Server, ServerError, ThreadQuery, Webhook};
use asyncagent_core::{Status, ThreadId};
use serde_json::json;

use crate::{
    Place,
    common::{Project, assert_says},
    on_both_stores,
    work::*,
};

#[derive(Clone, Copy, Debug, PartialEq)]
enum Row {
    Thread,
    Part,
    Message,
    State,
    Run,
}

async fn cut(place: &Place, row: Row, id: &ThreadId) {
    let n = format!("(SELECT n FROM threads WHERE id = '{id}')");
    let (table, [sqlite, postgres], own) = match row {
        Row::Thread => ("threads", ["thread", "record"], format!("id = '{id}'")),
        Row::Part => ("blobs", ["value", "value"], format!("thread = {n}")),
        Row::Message => ("messages", ["message", "message"], format!("key >> 24 = {n}")),
        Row::State => ("state", ["value", "entry"], format!("thread = {n}")),
        Row::Run => ("runs", ["run", "run"], format!("key >> 24 = {n}")),
    };
    let key = if row == Row::Thread { "id" } else { "thread" };
    let sqlite = format!("UPDATE {table} SET {sqlite} = substr({sqlite}, 1, 2) WHERE {own}");
    let postgres = format!(
        "UPDATE asyncagent_{table} SET {postgres} = substr({postgres}, 1, 2) WHERE {key} = '{id}'"
    );
    place.execute(place.pick(&sqlite, &postgres)).await;
}

async fn task_of(server: &Server, boss: &str) -> ThreadId {
    let task = server.search(&ThreadQuery::children_of(&boss.into())).await.unwrap().remove(0);
    until(async || server.thread(&task.id).await.unwrap().has_state).await;
    task.id.clone()
}

on_both_stores!(only_the_damaged_task_fails_and_its_supervisor_is_told);
async fn only_the_damaged_task_fails_and_its_supervisor_is_told(place: Place) {
    let (server, mut tasks) = (place.open().await, Vec::new());
    register(&server, true);
    let rows = [Row::Thread, Row::Part, Row::Message, Row::State];
    for boss in (0..10).map(|n| n.to_string()) {
        let mut run = say("boss", "hold");
        run.settings.context = [large("context"), large("more")]
            .into_iter()
            .enumerate()
            .map(|(n, it)| (n.to_string(), it.into()))
            .collect::<asyncagent_core::JsonMap>()
            .into();
        finish(&server, &boss, run).await;
        tasks.push(task_of(&server, &boss).await);
    }
    server.crash().await;
    for (row, task) in rows.into_iter().zip(&tasks) {
        cut(&place, row, task).await;
    }

    let server = place.open().await;
    register(&server, false);
    for (n, task) in tasks.iter().enumerate() {
        until(async || !notices(&server, &n.to_string()).await.is_empty()).await;
        let expected =
            if n < rows.len() { format!("thread {task} is damaged") } else { "did hold".into() };
        assert_says(&notices(&server, &n.to_string()).await.concat(), &expected);
    }
    server.ready().await.unwrap();
    assert_eq!(server.search(&ThreadQuery::default()).await.unwrap().len(), 18);
    for task in &tasks[..rows.len()] {
        server.delete_thread(task).await.unwrap();
        assert_eq!(server.thread(task).await, Err(ServerError::NoThread(task.clone())));
    }
    server.shutdown().await;
}

on_both_stores!(a_damaged_supervisor_is_not_woken_for_ever);
async fn a_damaged_supervisor_is_not_woken_for_ever(place: Place) {
    let server = place.open().await;
    register(&server, true);
    finish(&server, "boss", say("boss", "hold")).await;
    let task = task_of(&server, "boss").await;
    let (sqlite, postgres) = (
        "UPDATE messages SET message = '{' WHERE key = 1 << 24",
        "UPDATE asyncagent_messages SET message = '{' WHERE thread = 'boss' AND position = 0",
    );
    place.execute(place.pick(sqlite, postgres)).await;
    server.cancel_thread(&task).await.unwrap();
    let boss = async || server.thread(&"boss".into()).await.unwrap();
    until(async || boss().await.last.as_ref().is_some_and(|run| run.status == Status::Error)).await;
    assert!(!boss().await.standby);
    assert_says(
        boss().await.last.as_ref().unwrap().error.as_ref().unwrap(),
        "thread boss is damaged: a message",
    );
    server.shutdown().await;
}

on_both_stores!(the_server_lists_around_damage_names_it_and_deletes_it);
async fn the_server_lists_around_damage_names_it_and_deletes_it(place: Place) {
    let (nobody, _) = tokio::sync::mpsc::unbounded_channel();
    let server = place.open_with(Server::builder().webhooks(Receiver(nobody))).await;
    register(&server, false);
    let rows = [Row::Thread, Row::Message, Row::State, Row::Run];
    for id in rows.map(|row| format!("{row:?}")).iter().map(String::as_str).chain(["sound"]) {
        let mut run = say("worker", "hi");
        run.settings.webhook =
            (id == "Run").then(|| Webhook { url: "http://receiver".into(), allow_private: false });
        finish(&server, id, run).await;
    }
    server.shutdown().await;
    for row in rows {
        cut(&place, row, &format!("{row:?}").into()).await;
    }
    place
        .execute(place.pick(
            "UPDATE webhooks SET run = '{', due = 0",
            "UPDATE asyncagent_webhooks SET delivery = '{', due = 0",
        ))
        .await;

    let project = Project::new("[agents.worker]\necho = {}");
    let served = project.serve_on(place.name()).await;
    let (api, http) = (&served.api, reqwest::Client::new());
    for (route, count) in [("/threads/search", 4), ("/tasks/search", 4), ("/runs/search", 4)] {
        assert_eq!(
            api.try_post(route, &json!({"limit": 4, "sort_order": "asc"}))
                .await
                .unwrap()
                .as_array()
                .unwrap()
                .len(),
            count,
            "{route}"
        );
    }
    until(async || place.number("SELECT count(*) FROM @webhooks").await == 0).await;
    for id in ["Thread", "Message", "State"] {
        let url = format!("{}/threads/{id}", api.url);
        let reply = http.get(&url).send().await.unwrap();
        assert_eq!(reply.status(), 409);
        assert_says(&reply.text().await.unwrap(), &format!("thread {id} is damaged"));
        assert_eq!(http.delete(&url).send().await.unwrap().status(), 204);
    }
    assert_eq!(
        api.try_post("/threads/prune", &json!({"older_than_seconds": 0})).await.unwrap()["pruned_count"],
        2
    );
    assert_eq!(place.open().await.runs(&RunQuery::default()).await.unwrap(), []);
}

on_both_stores!(a_server_whose_writer_has_died_is_not_ready);
async fn a_server_whose_writer_has_died_is_not_ready(place: Place) {
    let server = place.open_with(Server::builder().on_run_span(|_, _| panic!("on purpose"))).await;
    register(&server, false);
    assert_eq!(
        server.create_run(&"t".into(), say("worker", "hi")).await,
        Err(ServerError::Stopped)
    );
    server.stopping().await;
    assert_eq!(
        (server.ready().await, server.failure()),
        (Err(ServerError::Stopped), Some("writer"))
    );
}
