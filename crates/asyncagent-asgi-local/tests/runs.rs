//! Runs in one process, on paused time.

mod common;

use std::{
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
    time::Duration,
};

use asyncagent_asgi_local::{store::conformance::behave, *};
use asyncagent_core::Status;
use common::*;
use parking_lot::Mutex;
use tracing::{Instrument, span};
use tracing_subscriber::{Layer, layer, prelude::*, registry::LookupSpan};

async fn server_with(builder: ServerBuilder) -> Server {
    let server = builder.start().await.unwrap();
    server.register("worker", behave);
    server
}

#[tokio::test(start_paused = true)]
async fn a_replaced_run_writes_nothing_when_its_work_returns() {
    let server = server_with(Server::builder()).await;
    let (late, mut outcome) = tokio::sync::mpsc::unbounded_channel();
    server.register("slow", move |run: RunContext| {
        let late = late.clone();
        let work = tokio::spawn(async move {
            pass(10).await;
            late.send(run.save("A's answer").await).unwrap();
        });
        async { Ok(work.await?) }
    });
    let a = start(&server, say("slow", "A")).await;
    pass(1).await;
    let b = server
        .create_run(&a.thread_id, say("worker", "B").with_strategy(Strategy::Interrupt))
        .await
        .unwrap();

    assert_eq!(outcome.recv().await, Some(Err(ServerError::Replaced)));
    assert_eq!(texts(&server, &b).await, ["A", "B", "A | B"]);
    assert_eq!(ended(&server, &a).await.status, Status::Cancelled);
}

#[tokio::test(start_paused = true)]
async fn cancel_stops_the_work_for_good() {
    let (server, count) = (Server::start().await, Arc::new(AtomicUsize::new(0)));
    let counter = count.clone();
    server.register("counter", move |_: RunContext| {
        let counter = counter.clone();
        async move {
            while counter.fetch_add(1, SeqCst) < 100 {
                pass(2).await;
            }
            Ok("done")
        }
    });
    let run = start(&server, say("counter", "go")).await;
    pass(5).await;
    server.cancel_thread(&run.thread_id).await.unwrap();
    pass(1000).await;
    assert_eq!((count.load(SeqCst), &ended(&server, &run).await.status), (3, &Status::Cancelled));
}

#[tokio::test(start_paused = true)]
async fn a_panic_fails_only_its_own_run() {
    let server = server_with(Server::builder().max_concurrent(1)).await;
    server.register("broken", |run: RunContext| async move { Ok(run.messages()[7].clone()) });
    let (broken, fine) =
        (start(&server, say("broken", "x")).await, start(&server, say("worker", "y")).await);
    assert!(
        ended(&server, &broken)
            .await
            .error
            .as_ref()
            .unwrap()
            .contains("panicked: index out of bounds")
    );
    assert_eq!(ended(&server, &fine).await.status, Status::Success);
}

#[tokio::test(start_paused = true)]
async fn runs_past_the_limit_wait_in_order_and_a_full_queue_refuses() {
    let server = server_with(Server::builder().max_concurrent(2).max_queued(3)).await;
    let mut runs = Vec::new();
    for _ in 0..5 {
        runs.push(start(&server, say("worker", "sleep: 10")).await);
        tokio::time::advance(Duration::from_millis(1)).await;
    }
    let refused = server.create_run(&"sixth".into(), say("worker", "x")).await;
    assert_eq!(refused, Err(ServerError::Limit { name: "max_queued", limit: 3 }));
    pass(11).await;
    let mut statuses = Vec::new();
    for run in &runs {
        statuses.push(server.run(&run.thread_id, &run.id).await.unwrap().status.to_string());
    }
    assert_eq!(statuses, ["success", "success", "running", "running", "pending"]);
    assert_eq!(ended(&server, &runs[4]).await.status, Status::Success);
}

#[tokio::test(start_paused = true)]
async fn an_interrupt_keeps_the_input_of_runs_that_never_started() {
    let server = server_with(Server::builder().max_concurrent(1)).await;
    start(&server, say("worker", "sleep: 5")).await;
    let first = start(&server, say("worker", "one")).await;
    server.create_run(&first.thread_id, say("worker", "two")).await.unwrap();
    let last = server
        .create_run(&first.thread_id, say("worker", "three").with_strategy(Strategy::Interrupt))
        .await
        .unwrap();
    ended(&server, &last).await;
    assert_eq!(texts(&server, &last).await, ["one", "two", "three", "one | two | three"]);
}

#[tokio::test(start_paused = true)]
async fn a_graph_asks_twice_and_each_answer_is_taken_once() {
    let server = Server::start().await;
    server.register("asks", |run: RunContext| async move {
        Ok(format!("{} {}", run.ask("first?")?, run.ask("second?")?))
    });
    let mut run = start(&server, say("asks", "go")).await;
    for (question, answer) in [("first?", 1), ("second?", 2)] {
        assert_eq!(ended(&server, &run).await.question.as_ref().unwrap().text(), question);
        run = server.create_run(&run.thread_id, NewRun::answering("asks", answer)).await.unwrap();
    }
    ended(&server, &run).await;
    assert_eq!(texts(&server, &run).await, ["go", "1 2"]);
    assert_eq!(
        server.create_run(&run.thread_id, NewRun::answering("asks", 3)).await,
        Err(ServerError::NoQuestion)
    );
}

#[tokio::test(start_paused = true)]
async fn a_timeout_keeps_the_text_that_was_being_streamed() {
    let server = Server::start().await;
    server.register("hangs", |run: RunContext| async move {
        run.stream_text("m", "half a thou");
        std::future::pending::<Result<(), GraphError>>().await
    });
    let mut run = say("hangs", "go");
    run.settings.timeout = Some(Duration::from_secs(2));
    let run = start(&server, run).await;
    let seen = server.observe(&*ended(&server, &run).await).await.unwrap();
    assert_eq!((seen.status, seen.result), (Status::Timeout, Some("half a thou".into())));
}

#[tokio::test(start_paused = true)]
async fn prune_spares_what_is_recent_live_or_still_wanted() {
    let server = server_with(Server::builder()).await;
    let (old, asking) = (
        start(&server, say("worker", "old")).await,
        start(&server, say("worker", "ask: well?")).await,
    );
    let mut child = say("worker", "child");
    child.new_thread = Some(ThreadQuery::children_of(&asking.thread_id).metadata);
    start(&server, child).await;
    pass(100).await;
    start(&server, say("worker", "recent")).await;
    assert_eq!(server.prune(Duration::from_secs(50)).await, Ok(1));
    assert!(server.thread(&old.thread_id).await.is_err());
}

#[derive(Clone, Default)]
struct Links(Arc<Mutex<Vec<[&'static str; 2]>>>);

impl<S: tracing::Subscriber + for<'a> LookupSpan<'a>> Layer<S> for Links {
    fn on_follows_from(&self, span: &span::Id, cause: &span::Id, context: layer::Context<'_, S>) {
        self.0.lock().push([span, cause].map(|id| context.span(id).unwrap().name()));
    }
}

#[tokio::test(start_paused = true)]
async fn a_runs_span_follows_from_its_callers_also_when_it_was_queued() {
    let links = Links::default();
    tracing_subscriber::registry().with(links.clone()).init();
    let server = server_with(Server::builder().max_concurrent(1)).await;
    start(&server, say("worker", "sleep: 1")).await;
    let run = async { start(&server, say("worker", "hi")).await }
        .instrument(tracing::info_span!("supervisor"))
        .await;
    ended(&server, &run).await;
    assert!(links.0.lock().contains(&["run", "supervisor"]));
}

#[tokio::test(start_paused = true)]
async fn a_destructor_that_panics_at_a_timeout_still_ends_the_run() {
    struct Bomb;
    impl Drop for Bomb {
        fn drop(&mut self) {
            panic!("boom");
        }
    }
    let server = Server::start().await;
    server.register("bomb", |_: RunContext| async {
        let _bomb = Bomb;
        std::future::pending::<Result<(), GraphError>>().await
    });
    let mut run = say("bomb", "go");
    run.settings.timeout = Some(Duration::from_secs(1));
    let run = ended(&server, &*start(&server, run).await).await;
    assert_eq!(run.error.as_deref(), Some("the graph panicked: boom"));
}

#[tokio::test(start_paused = true)]
async fn a_follow_up_keeps_the_context_only_when_it_asks_to() {
    let server = Server::start().await;
    server.register("who", |run: RunContext| async move {
        Ok(format!("{:?}", run.context().keys().next()))
    });
    let mut first = say("who", "go");
    Arc::make_mut(&mut first.settings.context).insert("user".into(), 1.into());
    let thread_id = start(&server, first).await.thread_id.clone();
    for (keeps, seen) in [(true, r#"Some("user")"#), (false, "None")] {
        let mut run = say("who", "again");
        run.keeps_settings = keeps;
        let run = ended(&server, &server.create_run(&thread_id, run).await.unwrap()).await;
        assert_eq!(texts(&server, &run).await.last().unwrap(), seen);
    }
}

#[tokio::test(start_paused = true)]
async fn streamed_text_outlasts_a_cancel_and_a_failure_but_not_a_rollback() {
    let server = Server::start().await;
    server.register("talker", |run: RunContext| async move {
        run.stream_text("m", "half");
        pass(5).await;
        Err::<(), _>("broke off".into())
    });
    for (way, kept) in [("run", 2), ("thread", 2), ("failure", 2), ("rollback", 0)] {
        let run = start(&server, say("talker", "go")).await;
        pass(1).await;
        match way {
            "run" => server.cancel_run(&run.thread_id, &run.id).await.unwrap(),
            "thread" => server.cancel_thread(&run.thread_id).await.unwrap(),
            "rollback" => server.roll_back_run(&run.thread_id, &run.id).await.unwrap(),
            _ => pass(5).await,
        }
        assert_eq!(texts(&server, &run).await, ["go", "half"][..kept], "{way}");
    }
}

#[tokio::test(start_paused = true)]
async fn kept_settings_are_those_of_the_run_just_before() {
    let server = server_with(Server::builder()).await;
    let thread_id = start(&server, say("worker", "sleep: 5")).await.thread_id.clone();
    let (mut queued, mut follow_up) = (say("worker", "b"), say("worker", "c"));
    (queued.settings.timeout, follow_up.keeps_settings) = (Some(Duration::from_secs(7)), true);
    server.create_run(&thread_id, queued).await.unwrap();
    let run = server.create_run(&thread_id, follow_up).await.unwrap();
    assert_eq!(run.settings.timeout, Some(Duration::from_secs(7)));
}

#[tokio::test(start_paused = true)]
async fn a_token_wakes_only_those_who_show_it() {
    let server = Server::start().await;
    server.register("talker", |run: RunContext| async move {
        pass(1).await;
        run.stream_text("id", "token");
        std::future::pending::<Result<(), _>>().await
    });
    let run = start(&server, say("talker", "hi")).await;
    let (mut shows, mut waits) =
        (server.subscribe(&run.thread_id), server.subscribe(&run.thread_id));
    assert_eq!(shows.activity().await, Activity::Token);
    tokio::time::timeout(Duration::from_secs(60), waits.changed()).await.unwrap_err();
}

#[tokio::test(start_paused = true)]
async fn an_answer_that_is_rolled_back_is_not_given_later() {
    let server = Server::start().await;
    server.register("asker", |run: RunContext| async move {
        let answers = [run.ask("first")?, run.ask("second")?];
        pass(10).await;
        Ok(format!("{} {}", answers[0], answers[1]))
    });
    let mut run = start(&server, say("asker", "hi")).await;
    for answer in [1, 2, 3] {
        ended(&server, &run).await;
        let next =
            server.create_run(&run.thread_id, NewRun::answering("asker", answer)).await.unwrap();
        match answer {
            2 => server.roll_back_run(&next.thread_id, &next.id).await.unwrap(),
            _ => run = next,
        }
    }
    ended(&server, &run).await;
    assert_eq!(texts(&server, &run).await, ["hi", "1 3"]);
}

#[tokio::test(start_paused = true)]
async fn a_long_error_keeps_its_start_and_its_end() {
    let server = Server::start().await;
    server.register("fails", |_: RunContext| async {
        Err::<(), _>(format!("start {} end", "é".repeat(99_999)).into())
    });
    let error =
        ended(&server, &*start(&server, say("fails", "hi")).await).await.error.clone().unwrap();
    assert!(error.starts_with("start") && error.ends_with("end") && error.len() < 8_100);
}
