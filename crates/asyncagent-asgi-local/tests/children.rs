//! Children of a plain graph, and what becomes of them when it stops.

#[allow(dead_code, reason = "each test file uses its own part")]
mod common;

use std::time::Duration;

use asyncagent_asgi_local::{
    store::{MemoryStore, conformance::behave},
    *,
};
use asyncagent_core::{Client, Launch, Lineage, Message, RunRequest, Status};
use common::*;
use futures::future::try_join_all;

/// Its input is its children's graph, their number and their input, and may end in `!` to fail.
async fn parent(run: RunContext) -> Result<String, GraphError> {
    let text = run.text();
    let [graph, count, input] = text.splitn(3, ' ').collect::<Vec<_>>()[..] else {
        return Ok(text);
    };
    let mut children = Vec::new();
    for key in 0..count.parse::<u8>()? {
        children.push(
            run.spawn(&format!("{key:02}"), graph, input.trim_end_matches('!'))
                .await?
                .into_future(),
        );
    }
    if text.ends_with('!') {
        pass(1).await;
        return Err("broken".into());
    }
    Ok(try_join_all(children)
        .await?
        .iter()
        .map(|result| result.text())
        .collect::<Vec<_>>()
        .join(","))
}

async fn boot(store: &MemoryStore, slots: usize) -> Server {
    let server =
        Server::builder().store(store.reopen()).max_concurrent(slots).start().await.unwrap();
    server.register("parent", parent);
    server.register("worker", behave);
    server
}

fn as_task(mut run: NewRun) -> NewRun {
    run.new_thread = Some(Lineage::under(&"chat".into(), None).to_metadata("parent"));
    run
}

/// How many threads there are, and how many of them are live.
async fn census(server: &Server) -> (usize, usize) {
    let threads = server.search(&ThreadQuery::default()).await.unwrap();
    (threads.len(), threads.iter().filter(|thread| thread.is_live()).count())
}

#[tokio::test(start_paused = true)]
async fn children_are_found_again_after_a_crash_and_need_no_slot_of_their_own() {
    let store = MemoryStore::new();
    let server = boot(&store, 1).await;
    let run = start(&server, say("parent", "worker 3 sleep: 10")).await;
    pass(15).await;
    server.crash().await;
    let server = boot(&store, 1).await;
    ended(&server, &run).await;
    assert_eq!(texts(&server, &run).await[1], "sleep: 10,sleep: 10,sleep: 10");
    assert_eq!(census(&server).await, (4, 0));

    let again =
        server.create_run(&run.thread_id, say("parent", "worker 1 fail: no paper")).await.unwrap();
    assert!(
        ended(&server, &again).await.error.as_ref().unwrap().ends_with("ended as error: no paper")
    );
    assert_eq!(census(&server).await, (5, 0));
}

#[tokio::test(start_paused = true)]
async fn each_childs_question_travels_up_and_its_answer_down() {
    let server = boot(&MemoryStore::new(), 9).await;
    let mut run = start(&server, say("parent", "worker 2 ask: which?")).await;
    for answer in ["red", "blue"] {
        let question = ended(&server, &run).await.open_question().cloned().unwrap();
        assert_eq!(question.text(), "which?");
        run = server
            .create_run(
                &run.thread_id,
                NewRun::answering("parent", answer).for_question(question.id),
            )
            .await
            .unwrap();
    }
    ended(&server, &run).await;
    let mut answers: Vec<_> = texts(&server, &run).await[1].split(',').map(str::to_owned).collect();
    answers.sort();
    assert_eq!(
        (answers.join(","), census(&server).await),
        ("answer: blue,answer: red".into(), (3, 0))
    );
}

#[tokio::test(start_paused = true)]
async fn every_way_that_a_run_is_cut_short_stops_all_under_it() {
    for (way, is_task) in ["cancel", "fail", "timeout", "delete", "interrupt", "rollback"]
        .into_iter()
        .flat_map(|way| [(way, true), (way, false)])
    {
        let server = boot(&MemoryStore::new(), 999).await;
        let mut run = say(
            "parent",
            &format!("parent 4 worker 5 sleep: 600{}", if way == "fail" { "!" } else { "" }),
        );
        run.settings.timeout = (way == "timeout").then_some(Duration::from_secs(1));
        let id = &start(&server, if is_task { as_task(run) } else { run }).await.thread_id;
        tokio::time::sleep(Duration::from_millis(500)).await;
        assert_eq!(census(&server).await, (25, 25));
        let replace = async |strategy| {
            drop(
                server
                    .create_run(id, say("parent", "enough").with_strategy(strategy))
                    .await
                    .unwrap(),
            )
        };
        match way {
            "cancel" => server.cancel_thread(id).await.unwrap(),
            "delete" => server.delete_thread(id).await.unwrap(),
            "interrupt" => replace(Strategy::Interrupt).await,
            "rollback" => replace(Strategy::Rollback).await,
            _ => {}
        }
        if !matches!(way, "cancel" | "delete") {
            pass(2).await;
        }
        assert_eq!(census(&server).await.1, 0, "{way}, {is_task}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_crash_right_after_a_cancel_leaves_no_child_running() {
    let store = MemoryStore::new();
    let server = boot(&store, 99).await;
    let run = start(&server, as_task(say("parent", "worker 20 sleep: 600"))).await;
    pass(1).await;
    assert!(futures::poll!(Box::pin(server.cancel_thread(&run.thread_id))).is_pending());
    store.reopen();
    server.crash().await;
    assert_eq!(census(&server).await, (21, 20));
    let server = boot(&store, 99).await;
    pass(1).await;
    assert_eq!(census(&server).await, (21, 0));
}

#[tokio::test(start_paused = true)]
async fn tasks_that_were_started_by_a_client_stop_with_a_task_and_outlive_a_conversations_turn() {
    for is_task in [true, false] {
        let server = boot(&MemoryStore::new(), 99).await;
        let client = server.client();
        server.register("supervisor", move |run: RunContext| {
            let client = client.clone();
            async move {
                for _ in 0..20 {
                    let mut launch =
                        Launch::new(RunRequest::new("worker", vec![Message::human("sleep: 600")]));
                    launch.metadata = Lineage::under(run.thread_id(), None).to_metadata("worker");
                    client.start(launch).await?;
                }
                std::future::pending::<Result<(), GraphError>>().await
            }
        });
        let run = say("supervisor", "go");
        let run = start(&server, if is_task { as_task(run) } else { run }).await;
        pass(1).await;
        server.cancel_thread(&run.thread_id).await.unwrap();
        assert_eq!(census(&server).await, (21, if is_task { 0 } else { 20 }));
        server.shutdown().await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_graph_that_spawns_itself_for_ever_fails_at_the_depth_limit() {
    let server = Server::start().await;
    server.register("again", |run: RunContext| async move {
        Ok(run.spawn("child", "again", "go").await?.await?.text().into_owned())
    });
    let run = ended(&server, &*start(&server, say("again", "go")).await).await;
    assert!(run.error.as_ref().unwrap().contains("`depth of children` (16)"));
    assert_eq!(census(&server).await, (17, 0));
}

#[tokio::test(start_paused = true)]
async fn a_follow_up_that_was_cancelled_while_it_waited_for_a_slot_leaves_no_input() {
    let server = boot(&MemoryStore::new(), 1).await;
    let run = ended(&server, &*start(&server, say("worker", "first")).await).await;
    start(&server, say("worker", "sleep: 5")).await;
    let queued =
        server.create_run(&run.thread_id, say("worker", "delete the old files")).await.unwrap();
    server.cancel_thread(&run.thread_id).await.unwrap();
    assert_eq!(ended(&server, &queued).await.status, Status::Cancelled);
    ended(&server, &server.create_run(&run.thread_id, say("worker", "hello")).await.unwrap()).await;
    assert_eq!(texts(&server, &run).await, ["first", "first", "hello", "first | hello"]);
}
