//! Tasks from plain Rust, and the stream of news.

mod common;

use std::{collections::HashSet, sync::Arc, time::Duration};

use asyncagent_middleware::{
    core::Usage,
    local::{RunContext, Server, ThreadQuery, store::conformance::behave},
    *,
};
use common::*;
use futures::{FutureExt, StreamExt};
use parking_lot::Mutex;
use serde_json::json;
use tokio::time::timeout;

fn task(text: &str) -> NewTask {
    NewTask::new("worker", text)
}

async fn threads(server: &Server) -> usize {
    server.count(&ThreadQuery::default()).await.unwrap()
}

#[tokio::test(start_paused = true)]
async fn a_task_goes_through_its_whole_life_and_the_model_still_hears_of_it() {
    let server = server().await;
    server.register("worker", |run: RunContext| async move {
        let reply = behave(run).await?;
        Ok(Message::ai(reply).with_usage(Usage::new(3, 4)))
    });
    let mut host = Host::new(&server, worker());
    let tasks = host.subagents.manage(&mut host.conversation);
    let id = tasks.start(task("sleep: 600")).await.unwrap().id().to_string();
    assert_eq!(*tasks.check(&id).await.unwrap().status(), Status::Running);
    tasks.update(&id, "finish").await.unwrap();
    assert_eq!(tasks.result(&id).await.unwrap().text(), "sleep: 600 | finish");
    drop(tasks);

    let notice = host.notices().await;
    assert_says(&notice, "<description>sleep: 600</description>");
    assert_eq!((notice.matches("<result>").count(), host.notices().await), (1, String::new()));
    let mut host = host.restarted(Host::new(&server, worker()));
    let tasks = host.subagents.manage(&mut host.conversation);
    assert_eq!(tasks.list().await[0].usage(), Usage::new(3, 4));
    assert_eq!(tasks.result(&id).await.unwrap().text(), "sleep: 600 | finish");
}

#[tokio::test(start_paused = true)]
async fn errors_are_typed_and_a_dismissed_outcome_is_not_told() {
    let server = server().await;
    let mut host = Host::new(&server, worker().with_max_running(2));
    let tasks = host.subagents.manage(&mut host.conversation);
    assert_eq!(
        tasks.start(NewTask::new("other", "x")).await.unwrap_err(),
        TaskError::NoSubagent("other".into())
    );
    assert_eq!(tasks.start(task(" ")).await.unwrap_err(), TaskError::EmptyText);
    assert_eq!(tasks.check("none").await.unwrap_err(), TaskError::Unknown("none".into()));
    let start = async |text| tasks.start(task(text)).await.map(|task| task.id().to_string());
    let failed = start("fail: no paper").await.unwrap();
    assert_eq!(
        tasks.result(&failed).await,
        Err(TaskError::Failed { status: Status::Error, error: Some("no paper".into()) })
    );
    let (asks, slow) = (start("ask: red?").await.unwrap(), start("sleep: 600").await.unwrap());
    assert!(matches!(
        start("third").await,
        Err(TaskError::Limit(Limit::MaxRunning { limit: 2, .. }))
    ));
    assert_eq!(tasks.wait_any(&[&slow, &asks]).await.unwrap().id().as_str(), asks);
    assert!(
        matches!(tasks.result(&asks).await, Err(TaskError::Waiting(question)) if question.text() == "red?")
    );
    for id in [&asks, &slow] {
        assert_eq!(*tasks.cancel(id).await.unwrap().status(), Status::Cancelled);
    }
    for id in [&failed, &asks, &slow] {
        tasks.dismiss(id).await.unwrap();
    }
    drop(tasks);
    assert_eq!((host.notices().await, host.conversation.tasks.open().len()), (String::new(), 0));
}

#[tokio::test(start_paused = true)]
async fn a_key_makes_a_repeat_harmless_even_if_nothing_was_saved() {
    let server = server().await;
    let mut ids = HashSet::new();
    for _crash in 0..3 {
        let mut host = Host::new(&server, worker());
        let tasks = host.subagents.manage(&mut host.conversation);
        let starts = [(); 2].map(|()| tasks.start(task("first").with_key("order 7")));
        ids.extend(
            futures::future::join_all(starts)
                .await
                .into_iter()
                .map(|task| task.unwrap().id().to_string()),
        );
        let id = ids.iter().next().unwrap();
        tasks.wait(id).await.unwrap();
        for _ in 0..2 {
            tasks.update(id, Instruction::new("second").with_key("more")).await.unwrap();
        }
        assert_eq!(tasks.result(id).await.unwrap().text(), "first | second");
    }
    assert_eq!((ids.len(), threads(&server).await), (1, 1));

    let (subagents, mut other) =
        (Host::new(&server, worker()).subagents, Conversation::new("another"));
    subagents.manage(&mut other).start(task("first").with_key("order 7")).await.unwrap();
    assert_eq!(threads(&server).await, 2);
}

#[tokio::test(start_paused = true)]
async fn an_answer_that_is_sent_twice_never_reaches_the_next_question() {
    let (server, bought) = (server().await, Arc::new(Mutex::new(HashSet::new())));
    let ledger = bought.clone();
    server.register("worker", move |run: RunContext| {
        let ledger = ledger.clone();
        async move {
            for amount in [1, 5000] {
                run.ask(format!("buy({amount})?"))?;
                ledger.lock().insert(amount);
            }
            Ok("done")
        }
    });
    let mut host = Host::new(&server, worker());
    let id = host.start("shop").await;
    let shown = host.question(&id).await;
    let answer = || host.subagents.answer(&host.conversation, &id, &shown, "yes");
    let (one, other) = tokio::join!(answer(), answer());
    assert!(one.is_ok() != other.is_ok());
    pass(1).await;
    assert!(
        matches!(answer().await, Err(TaskError::OtherQuestion(open)) if open.text() == "buy(5000)?")
    );
    assert_eq!(*bought.lock(), HashSet::from([1]));
}

#[tokio::test(start_paused = true)]
async fn a_cancelled_follow_up_never_runs() {
    let server = server().await;
    let mut host = Host::new(&server, worker().with_update_strategy(UpdateStrategy::Enqueue));
    let id = host.start("sleep: 600").await;
    host.update(&id, "delete the old files").await;
    host.on("cancel", &id).await;
    host.update(&id, "hello").await;
    assert_eq!(host.wait(&id).await["result"], "sleep: 600 | hello");
}

#[tokio::test(start_paused = true)]
async fn a_waiting_task_that_is_deleted_is_told_once() {
    let server = server().await;
    let mut host = Host::new(&server, worker());
    let id = host.start("ask: may I?").await;
    host.drain().await;
    server.delete_thread(&id.as_str().into()).await.unwrap();
    timeout(Duration::from_secs(1), host.subagents.wake(&host.conversation)).await.unwrap();
    assert_says(host.notices().await, "The task is lost");
    assert_eq!((host.notices().await, host.conversation.tasks.open().len()), (String::new(), 0));
}

#[tokio::test(flavor = "multi_thread", worker_threads = 4)]
async fn once_the_server_shows_an_end_the_notice_is_there() {
    let server = server().await;
    let mut host = Host::new(&server, worker());
    for round in 0..400 {
        let mut changes = server.changes(None);
        let id = host.start("hello").await;
        if round % 2 == 0 {
            while changes.next().await.is_none_or(|change| change.status.is_working()) {}
        } else {
            let record = host.conversation.tasks.get(&id).unwrap();
            server.join(&record.thread_id, record.run_id().unwrap()).await.unwrap();
        }
        assert_says(host.notices().await, "<result>hello</result>");
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 4)]
async fn a_wake_is_not_orphaned_by_a_list_beside_it_after_a_restart() {
    let server = server().await;
    for _ in 0..200 {
        let mut host = Host::new(&server, worker());
        let id = host.start("sleep: 600").await;
        let host = Arc::new(host.restarted(Host::new(&server, worker())));
        let (waker, lister) = (host.clone(), host.clone());
        let woken = tokio::spawn(async move { waker.subagents.wake(&waker.conversation).await });
        tokio::spawn(async move { lister.subagents.tasks(&lister.conversation).await })
            .await
            .unwrap();
        server.cancel_thread(&id.as_str().into()).await.unwrap();
        timeout(Duration::from_secs(60), woken).await.unwrap().unwrap();
    }
}

#[tokio::test(start_paused = true)]
async fn the_news_names_each_conversation_that_needs_a_turn_across_a_restart() {
    let server = server().await;
    let before = Host::new(&server, worker()).subagents;
    let mut saved = Vec::new();
    for (id, text) in [
        ("ended", "hello"),
        ("later", "sleep: 7200"),
        ("unheard", "hello"),
        ("heard", "hello"),
        ("cut off", ""),
    ] {
        let mut host = Host { subagents: before.clone(), conversation: Conversation::new(id) };
        match text {
            "" => host.decide(&[("start", json!({"description": "sleep: 9000"}))]),
            _ => drop(host.start(text).await),
        }
        if id.ends_with("heard") {
            host.drain().await;
        }
        if id == "heard" {
            host.conversation.push(Message::ai("Here it is."));
        }
        saved.push(serde_json::from_value::<Conversation>(json!(host.conversation)).unwrap());
    }
    drop(before);

    let subagents = Host::new(&server, worker()).subagents;
    let mut news = subagents.news(&saved);
    let mut named: Vec<_> = news.by_ref().take(3).map(|id| id.to_string()).collect().await;
    named.sort();
    assert_eq!(named, ["cut off", "ended", "unheard"]);
    assert_eq!(news.next().await.unwrap().as_str(), "later");
    assert_says(subagents.notices(&saved[1]).await.messages[0].text(), "<result>sleep: 7200");
    assert_eq!(news.next().now_or_never(), None);
    // That notice was never saved.
    subagents.follow(&saved[1]);
    assert_eq!(news.next().await.unwrap().as_str(), "later");
}
