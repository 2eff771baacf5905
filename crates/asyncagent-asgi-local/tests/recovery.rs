//! What a restart does, on paused time.

mod common;

use std::{
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
    time::Duration,
};

use asyncagent_asgi_local::{
    store::{MemoryStore, conformance::behave},
    *,
};
use asyncagent_core::{
    Client, ClientError, Launch, Message, RunRequest, Status, WebhookCall, WebhookError,
    WebhookSender, async_trait,
};
use common::*;
use parking_lot::Mutex;
use tokio::sync::Notify;

async fn restart(store: &MemoryStore) -> Server {
    let server = Server::builder().store(store.reopen()).start().await.unwrap();
    server.register("worker", behave);
    server.register("steps", |run: RunContext| async move {
        for step in run.output().len()..4 {
            pass(2).await;
            run.save(format!("step {step}")).await?;
        }
        Ok(())
    });
    server
}

#[tokio::test(start_paused = true)]
async fn a_run_resumes_from_its_last_step_after_a_kill_and_after_a_stop() {
    let store = MemoryStore::new();
    let server = restart(&store).await;
    let run = start(&server, say("steps", "go")).await;
    let queued = server.create_run(&run.thread_id, say("worker", "next")).await.unwrap();
    pass(3).await;
    server.crash().await;
    let server = restart(&store).await;
    pass(3).await;
    server.shutdown().await;

    let server = restart(&store).await;
    ended(&server, &queued).await;
    assert_eq!(
        texts(&server, &run).await,
        ["go", "step 0", "step 1", "step 2", "step 3", "next", "go | next"]
    );
    assert_eq!(ended(&server, &run).await.attempt, 3);
}

#[tokio::test(start_paused = true)]
async fn orderly_stops_never_fail_a_run() {
    let store = MemoryStore::new();
    let mut server = restart(&store).await;
    let run = start(&server, say("worker", "sleep: 100")).await;
    for _ in 0..20 {
        pass(1).await;
        server.shutdown().await;
        server = restart(&store).await;
    }
    assert_eq!(ended(&server, &run).await.status, Status::Success);
}

#[tokio::test(start_paused = true)]
async fn a_graph_that_returns_because_of_a_shutdown_resumes() {
    let store = MemoryStore::new();
    let boot = async || {
        let server = restart(&store).await;
        server.register("polite", |run: RunContext| async move {
            if run.attempt() == 1 {
                run.stopped().await;
                let _refused = run.save("gave up").await;
            }
            Ok(format!("attempt {}", run.attempt()))
        });
        server
    };
    let server = boot().await;
    let run = start(&server, say("polite", "go")).await;
    pass(1).await;
    server.shutdown().await;

    let server = boot().await;
    ended(&server, &run).await;
    assert_eq!(texts(&server, &run).await, ["go", "attempt 2"]);
}

#[tokio::test(start_paused = true)]
async fn a_launch_and_an_update_wait_for_a_store_that_is_down_but_not_for_ever() {
    let store = MemoryStore::new();
    let client = restart(&store).await.client();
    let request = |text: &str| RunRequest::new("worker", vec![Message::human(text)]);
    let outage = async || {
        store.refuse_writes(true);
        pass(30).await;
        store.refuse_writes(false);
    };
    let task = tokio::join!(biased; outage(), client.start(Launch::new(request("a")))).1.unwrap();
    let run_id = tokio::join!(biased; outage(), client.update(&task, request("b"))).1.unwrap();
    pass(1).await;
    assert_eq!(client.check(&task.with_run(run_id)).await.unwrap().result, Some("a | b".into()));

    store.refuse_writes(true);
    let refused = client.start(Launch::new(request("c"))).await;
    assert!(matches!(refused, Err(ClientError::Unreachable(_))), "{refused:?}");
}

/// Returns how many times the process died.
async fn crashes_until_the_culprit_is_failed(fuse: Duration) -> usize {
    let (store, fatal) = (MemoryStore::new(), Arc::new(Notify::new()));
    let boot = async || {
        let (server, fatal) = (restart(&store).await, fatal.clone());
        server.register("poison", move |_: RunContext| {
            let fatal = fatal.clone();
            async move {
                tokio::time::sleep(fuse).await;
                fatal.notify_one();
                std::future::pending::<Result<(), GraphError>>().await
            }
        });
        server
    };
    let mut server = boot().await;
    let mut runs = Vec::new();
    for graph in ["worker", "poison", "worker", "worker"] {
        runs.push(start(&server, say(graph, "sleep: 100000")).await);
    }
    let (culprit, mut crashes) = (runs.remove(1), 0);
    let culprit = loop {
        tokio::select! {
            () = fatal.notified() => server.crash().await,
            culprit = ended(&server, &culprit) => break culprit,
        }
        crashes += 1;
        server = boot().await;
    };
    assert!(culprit.error.as_ref().unwrap().starts_with("the process died"));
    for neighbour in &runs {
        assert_eq!(ended(&server, neighbour).await.status, Status::Success);
    }
    crashes
}

#[tokio::test(start_paused = true)]
async fn a_run_that_crashes_the_process_is_failed_and_its_neighbours_finish() {
    assert_eq!(crashes_until_the_culprit_is_failed(Duration::from_millis(50)).await, 5);
    assert!(crashes_until_the_culprit_is_failed(Duration::from_secs(60)).await < 15);
}

#[tokio::test(start_paused = true)]
async fn a_run_found_past_its_deadline_times_out_without_running() {
    let store = MemoryStore::new();
    let server = restart(&store).await;
    let mut run = say("steps", "go");
    run.settings.timeout = Some(Duration::from_secs(60));
    let run = start(&server, run).await;
    pass(3).await;
    server.crash().await;
    pass(100).await;

    let server = restart(&store).await;
    let run = ended(&server, &run).await;
    assert_eq!((&run.status, run.attempt), (&Status::Timeout, 1));
    assert_eq!(server.observe(&run).await.unwrap().result, Some("step 0".into()));
}

#[derive(Clone, Default)]
struct Receiver {
    calls: Arc<Mutex<Vec<WebhookCall>>>,
    failures_left: Arc<AtomicUsize>,
}

#[async_trait]
impl WebhookSender for Receiver {
    async fn send(&self, call: WebhookCall) -> Result<(), WebhookError> {
        if call.url == "http://slow" {
            std::future::pending::<()>().await;
        }
        self.calls.lock().push(call);
        let failed = self.failures_left.fetch_update(SeqCst, SeqCst, |left| left.checked_sub(1));
        failed.map_or(Ok(()), |_| Err(WebhookError::Failed("down".into())))
    }
}

#[tokio::test(start_paused = true)]
async fn a_webhook_is_retried_across_a_restart_and_a_slow_one_holds_nothing_up() {
    let (store, receiver) =
        (MemoryStore::new(), Receiver { failures_left: Arc::new(3.into()), ..Receiver::default() });
    let boot = async || {
        Server::builder().store(store.reopen()).webhooks(receiver.clone()).start().await.unwrap()
    };
    let server = boot().await;
    server.register("worker", behave);
    for url in ["http://slow"; 2000].into_iter().chain(["http://quick"]) {
        let mut run = say("worker", "fail: no paper");
        run.settings.webhook = Some(Webhook { url: url.into(), allow_private: true });
        start(&server, run).await;
    }
    pass(3).await;
    assert!(!receiver.calls.lock().is_empty());
    server.crash().await;
    let _server = boot().await;
    pass(60).await;

    let calls = receiver.calls.lock();
    assert_eq!(calls.len(), 4);
    assert!(calls.iter().all(|call| call.id == calls[0].id));
    assert_eq!([&calls[3].body["status"], &calls[3].body["error"]], ["error", "no paper"]);
}
