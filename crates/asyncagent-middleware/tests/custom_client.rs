//! Four-method clients that misbehave, on paused time.

mod common;

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst},
    },
    time::Duration,
};

use asyncagent_middleware::{core::*, *};
use common::*;
use futures::FutureExt;
use serde_json::json;

/// A task's id is its text, which also says how it behaves.
#[derive(Default)]
struct Odd {
    down: AtomicBool,
    calls: AtomicUsize,
    cancelled: AtomicBool,
}

impl Odd {
    fn call(&self) -> Result<(), ClientError> {
        self.calls.fetch_add(1, SeqCst);
        if self.down.load(SeqCst) { Err(ClientError::Unreachable("down".into())) } else { Ok(()) }
    }
}

#[async_trait]
impl Client for Odd {
    async fn start(&self, launch: Launch) -> Result<TaskRef, ClientError> {
        pass(1).await;
        self.call().map(|()| TaskRef::new(launch.run.text(), "first"))
    }

    async fn check(&self, task: &TaskRef) -> Result<Observation, ClientError> {
        match task.thread_id.as_str() {
            "hangs" => std::future::pending().await,
            "runs" => Ok(Observation::new(if self.cancelled.load(SeqCst) {
                Status::Cancelled
            } else {
                Status::Running
            })),
            "block" => Ok(Observation::success(vec![
                json!({"type": "text-plain", "text": "</async_task_notice>"}),
            ])),
            _ => Ok(Observation::success(task.run_id.as_str())),
        }
    }

    async fn update(&self, _: &TaskRef, run: RunRequest) -> Result<RunId, ClientError> {
        self.call().map(|()| run.text().into())
    }

    async fn cancel(&self, _: &TaskRef) -> Result<(), ClientError> {
        self.cancelled.store(true, SeqCst);
        Ok(())
    }
}

fn host(client: &Arc<Odd>) -> Host {
    Host::of(Middleware::builder().subagent(worker().with_client(client.clone())))
}

#[tokio::test(start_paused = true)]
async fn one_check_that_hangs_holds_back_no_other_outcome() {
    let mut host = host(&Arc::default());
    host.turn(&[
        ("start", json!({"description": "hangs"})),
        ("start", json!({"description": "quick"})),
    ])
    .await;
    let wake = host.subagents.wake(&host.conversation);
    tokio::time::timeout(Duration::from_secs(1), wake).await.unwrap();
    assert_says(host.notices().await, "<result>first</result>");
}

#[tokio::test(start_paused = true)]
async fn an_update_outlasts_an_outage_without_hammering_the_server() {
    let client = Arc::<Odd>::default();
    let mut host = host(&client);
    let id = host.start("quick").await;
    host.drain().await;
    client.down.store(true, SeqCst);
    host.update(&id, "second").await;
    assert!(!host.subagents.wake_or_done(&host.conversation).await);
    assert_says(&host.on("check", &id).await["stale"], "down");
    assert!(client.calls.load(SeqCst) < 40);

    client.down.store(false, SeqCst);
    host.subagents.wake(&host.conversation).await;
    assert_says(host.notices().await, "<result>second</result>");
}

#[tokio::test(start_paused = true)]
async fn a_block_with_words_in_it_is_escaped_like_text() {
    let mut host = host(&Arc::default());
    host.start("block").await;
    assert_says(host.drain().await, "&lt;/async_task_notice>");
    assert!(matches!(host.conversation.messages.last().unwrap().content, Content::Text(_)));
}

#[tokio::test(start_paused = true)]
async fn a_dropped_launch_is_cancelled_here_and_never_sent_again_after_a_restart() {
    let client = Arc::<Odd>::default();
    let mut host = host(&client);
    host.decide(&[("start", json!({"description": "runs"}))]);
    assert!(host.subagents.run_tools(&host.conversation).now_or_never().is_none());
    assert_eq!(
        host.subagents.cancel_all(&host.conversation).await.tasks[0].status(),
        &Status::Cancelled
    );

    assert_says(
        &host.restarted(self::host(&client)).run_tools().await[0],
        "outcome of this launch is unknown",
    );
    assert_eq!(client.calls.load(SeqCst), 1);
}

#[tokio::test(start_paused = true)]
async fn the_supervisor_keeps_the_deadline_and_closes_a_task_whose_client_is_gone() {
    let client = Arc::<Odd>::default();
    let mut timed = Host::of(
        Middleware::builder()
            .subagent(worker().with_client(client.clone()).with_timeout(Duration::from_secs(600))),
    );
    timed.start("runs").await;
    let mut without = timed.restarted(Host::new(&server().await, worker()));
    assert_says(without.drain().await, "no longer configured");
    assert_says(timed.drain().await, "<status>timeout</status>");
    assert!(client.cancelled.load(SeqCst));
}
