//! Long conversations and long results.

use std::time::Instant;

use asyncagent_asgi_local::{NewRun, RunContext, Server};
use asyncagent_middleware::{Message, Mode};
use asyncagent_store::SqliteStore;
use serde_json::json;

use crate::{
    connection::saying,
    median,
    process::{Process, project},
    prose, row, table, text, timed,
    tools::{Host, spec, with_graphs},
};

async fn long_thread() {
    let folder = project("");
    let store = SqliteStore::open(folder.path().join("store.db")).await.unwrap();
    let server = with_graphs(Server::builder().store(store).start().await.unwrap());
    server.register("steps", |run: RunContext| async move {
        let mut times = Vec::new();
        for _ in 0..101 {
            timed(&mut times, run.save(text())).await?;
        }
        Ok(format!("{:.0?}", median(times)))
    });
    table("Messages in a thread on SQLite | Save one more step | A new run, which reads them all");
    for length in [10, 10_000] {
        let run = async |graph, messages| {
            let id = length.to_string().into();
            let run = server
                .create_run(&id, NewRun::new(graph, messages).creating_thread())
                .await
                .unwrap();
            server.observe(&server.join(&id, &run.id).await.unwrap()).await.unwrap().result.unwrap()
        };
        let (step, mut runs) =
            (run("steps", vec![Message::human(text()); length]).await, Vec::new());
        for _ in 0..11 {
            assert_eq!(
                timed(&mut runs, run("echo", vec![Message::human("hi")])).await,
                "hi".into()
            );
        }
        row!("{length} | {} | {:.1?}", step.text(), median(runs));
    }
    server.shutdown().await;
}

async fn read_in_pages(host: &mut Host, result: &str) -> std::time::Duration {
    host.conversation.messages.clear();
    let mut args = host.start(result).await;
    host.call("wait_async_tasks", json!({})).await;
    let (began, mut read) = (Instant::now(), String::new());
    while read.is_empty() || !args["offset"].is_null() {
        let mut page = host.call("check_async_task", args.clone()).await;
        read.push_str(page["result"].as_str().unwrap());
        args["offset"] = page["next_offset"].take();
    }
    assert!(read == result);
    began.elapsed()
}

pub async fn run() {
    let (server, folder) = (with_graphs(Server::start().await), project(""));
    let node = Process::ours(folder.path(), "store.db").await;
    table(
        "Size | Fork in-process | Fork to our server | Read a result in pages | Echo it over HTTP",
    );
    for megabytes in [1, 10] {
        let fork = spec("echo").with_mode(Mode::Fork);
        let remote = fork.clone().with_url(format!("http://{}", node.address));
        let (mut hosts, result) =
            ([fork, remote].map(|spec| Host::new(&server, spec)), prose(megabytes * 1_000_000));
        let [mut local, mut remote, mut pages, mut echoes] = [const { Vec::new() }; 4];
        for _ in 0..5 {
            for (host, times) in hosts.iter_mut().zip([&mut local, &mut remote]) {
                host.conversation.messages =
                    (0..megabytes * 1_000).map(|_| Message::human(prose(1_000))).collect();
                assert!(timed(times, host.start("Go on.")).await["task_id"].is_string());
                assert_eq!(
                    host.call("wait_async_tasks", json!({})).await["tasks"][0]["result"],
                    "Go on."
                );
            }
            pages.push(read_in_pages(&mut hosts[0], &result).await);
            let (mut connection, body) = (node.connect().await, saying("echo", &result));
            let echo = async {
                let run = connection.start(&body).await;
                connection.result(&run).await
            };
            assert!(timed(&mut echoes, echo).await == result);
        }
        let [local, remote, pages, echoes] = [local, remote, pages, echoes].map(median);
        row!("{megabytes} MB | {local:.1?} | {remote:.0?} | {pages:.1?} | {echoes:.0?}");
    }
    long_thread().await;
}
