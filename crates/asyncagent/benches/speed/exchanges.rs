//! What passes between a supervisor and its tasks besides text: files, notes and steers.

use std::{sync::Arc, time::Instant};

use asyncagent_asgi_local::{RunContext, Server, Step};
use asyncagent_core::UpdateStrategy;
use asyncagent_middleware::{Instruction, NewTask};
use asyncagent_store::SqliteStore;
use serde_json::json;
use tokio::sync::mpsc;

use crate::{
    median,
    process::project,
    row, table, text, timed,
    tools::{Host, serve, spec},
};

/// Each task sends this many, which is under the limit for a minute.
const NOTES_EACH: usize = 50;

async fn files(server: &Server) {
    table(
        "A file on SQLite | From the launch to its outcome | Read it in-process | Read it over HTTP",
    );
    let (url, _) = serve(server).await;
    for megabytes in [10, 100] {
        let bytes: Arc<Vec<u8>> =
            Arc::new((0..megabytes * 1_000_000).map(|_| fastrand::u8(..)).collect());
        let given = bytes.clone();
        server.register("file", move |_: RunContext| {
            std::future::ready(Ok(Step::from("Here.").with_file("out.bin", &**given)))
        });
        let [mut made, mut near, mut far] = [const { Vec::new() }; 3];
        for (spec, reads) in [(spec("file"), &mut near), (spec("file").with_url(&url), &mut far)] {
            let mut host = Host::new(server, spec);
            let tasks = host.subagents.manage(&mut host.conversation);
            for _ in 0..3 {
                let make = async {
                    tasks.wait(tasks.start(NewTask::new("file", "Go.")).await?.id().as_str()).await
                };
                let task = timed(&mut made, make).await.unwrap();
                assert!(
                    *timed(reads, tasks.file(task.id().as_str(), "out.bin")).await.unwrap()
                        == **bytes
                );
            }
        }
        row!("{megabytes} MB | {:.0?} | {:.0?} | {:.0?}", median(made), median(near), median(far));
    }
}

async fn notes(server: &Server) {
    server.register("teller", |run: RunContext| async move {
        for _ in 0..NOTES_EACH {
            run.tell(text()).await?;
        }
        Ok("Told.")
    });
    table("Notes on SQLite | Until the model has them all | Each");
    for count in [1_000, 10_000] {
        let (mut host, began, mut heard) = (Host::new(server, spec("teller")), Instant::now(), 0);
        for _ in 0..count / NOTES_EACH {
            host.start("Go.").await;
        }
        while host.conversation.tasks.open().len() > 0 {
            host.subagents.wake_or_done(&host.conversation).await;
            let notices = host.subagents.notices(&host.conversation).await;
            heard += notices
                .messages
                .iter()
                .map(|it| it.text().matches("<task_note>").count())
                .sum::<usize>();
            host.conversation.apply(notices);
        }
        assert_eq!(heard, count);
        row!("{count} | {:.0?} | {:.0?}", began.elapsed(), began.elapsed() / count as u32);
    }
}

async fn steer(name: &str, server: &Server, is_remote: bool) {
    let (heard, mut arrivals) = mpsc::unbounded_channel();
    server.register("listener", move |run: RunContext| {
        let heard = heard.clone();
        async move {
            while !run.is_stopped() {
                run.steered().await;
                run.inbox()
                    .await?
                    .into_iter()
                    .for_each(|steer| heard.send((Instant::now(), steer)).unwrap());
            }
            Ok(())
        }
    });
    let spec =
        if is_remote { spec("listener").with_url(serve(server).await.0) } else { spec("listener") };
    let (mut host, mut times) = (Host::new(server, spec), Vec::new());
    let id = host.start("Go.").await["task_id"].as_str().unwrap().to_owned();
    for n in 0..101 {
        let (steer, began) =
            (Instruction::new(n.to_string()).with_strategy(UpdateStrategy::Steer), Instant::now());
        host.subagents.manage(&mut host.conversation).update(&id, steer).await.unwrap();
        let (at, steer) = arrivals.recv().await.unwrap();
        assert_eq!(steer.text(), n.to_string());
        times.push(at - began);
    }
    host.call("cancel_async_task", json!({"task_id": id})).await;
    row!("{name} | {:.2?}", median(times));
}

pub async fn run() {
    let folder = project("");
    let store = SqliteStore::open(folder.path().join("store.db")).await.unwrap();
    let durable = Server::builder().store(store).start().await.unwrap();
    files(&durable).await;
    notes(&durable).await;
    table("A steer | From the call until its graph has it");
    steer("In-process, in memory", &Server::start().await, false).await;
    steer("In-process, on SQLite", &durable, false).await;
    steer("Over HTTP, on SQLite", &durable, true).await;
    durable.shutdown().await;
}
