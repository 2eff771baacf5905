//! The test suite that every [`Client`] passes.
//!
//! Point it at a graph that does what [`Behaviour::of`] says, declare the optional methods that
//! the client has, and call [`Suite::run`]. It panics at the first fault. A method that isn't
//! declared must fail with [`ClientError::Unsupported`], so nothing is skipped silently.

use std::time::Duration;

use serde_json::json;
use tokio::time::{Instant, sleep};

use crate::{
    Client, ClientError, Launch, Lineage, Message, Observation, Role, RunRequest, Status, TaskRef,
    ThreadId, UpdateStrategy, Uuid,
};

/// What the graph under test does, by the last user message.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Behaviour {
    /// `fail: TEXT` fails with an error that holds the text.
    Fail(String),
    /// `ask: TEXT` asks a person, then replies `answer: ` and the answer.
    Ask(String),
    /// Anything else replies with all the user messages, joined by ` | `. `sleep: SECONDS` first
    /// waits that long.
    Reply(Duration, String),
}

impl Behaviour {
    /// What to do for this conversation.
    pub fn of(messages: &[Message]) -> Self {
        let texts: Vec<_> = messages
            .iter()
            .filter(|message| message.role == Role::Human)
            .map(Message::text)
            .collect();
        let reply = |delay| Self::Reply(delay, texts.join(" | "));
        match texts.last().and_then(|text| text.split_once(": ")) {
            Some(("fail", text)) => Self::Fail(text.into()),
            Some(("ask", text)) => Self::Ask(text.into()),
            Some(("sleep", seconds)) => reply(Duration::from_secs(seconds.parse().unwrap_or(0))),
            _ => reply(Duration::ZERO),
        }
    }
}

/// The suite, set up for one client.
pub struct Suite<'a> {
    client: &'a dyn Client,
    graph_id: &'a str,
    answers: bool,
    finds: bool,
    searches: bool,
}

impl<'a> Suite<'a> {
    /// The suite for a client that has the four required methods.
    pub fn new(client: &'a dyn Client, graph_id: &'a str) -> Self {
        Self { client, graph_id, answers: false, finds: false, searches: false }
    }

    /// Declares [`Client::answer`].
    pub fn with_answer(self) -> Self {
        Self { answers: true, ..self }
    }

    /// Declares [`Client::find`].
    pub fn with_find(self) -> Self {
        Self { finds: true, ..self }
    }

    /// Declares [`Client::search`].
    pub fn with_search(self) -> Self {
        Self { searches: true, ..self }
    }

    /// Runs every check, side by side.
    pub async fn run(&self) {
        futures::join!(
            self.text_comes_back_unchanged(),
            self.failure_is_reported_and_can_be_followed_up(),
            self.cancel_stops_a_run_and_spares_a_finished_one(),
            self.interrupt_keeps_every_instruction(),
            self.queue_keeps_both_outcomes(),
            self.question_waits_for_its_answer(),
            self.unknown_task_is_not_found(),
            self.runs_are_found_by_key(),
            self.threads_are_found_by_metadata(),
            self.batch_keeps_its_order(),
        );
    }

    fn request(&self, text: &str) -> RunRequest {
        RunRequest::new(self.graph_id, vec![Message::human(text)])
    }

    async fn start(&self, text: &str) -> TaskRef {
        self.client.start(Launch::new(self.request(text))).await.expect("start")
    }

    async fn update(&self, task: &TaskRef, run: RunRequest) -> TaskRef {
        task.with_run(self.client.update(task, run).await.expect("update"))
    }

    async fn until(&self, task: &TaskRef, done: impl Fn(&Status) -> bool) -> Observation {
        let deadline = Instant::now() + Duration::from_secs(120);
        loop {
            let seen = self.client.check(task).await.expect("check");
            if done(&seen.status) {
                return seen;
            }
            assert!(Instant::now() < deadline, "{task:?} is stuck at {seen:?}");
            sleep(Duration::from_millis(50)).await;
        }
    }

    async fn outcome(&self, task: &TaskRef) -> Observation {
        self.until(task, |status| !status.is_working()).await
    }

    async fn expect_result(&self, task: &TaskRef, text: &str) {
        let seen = self.outcome(task).await;
        assert_eq!(seen.status, Status::Success, "{seen:?}");
        assert_eq!(seen.result.expect("a result").text(), text);
    }

    async fn text_comes_back_unchanged(&self) {
        let text = "naïve 世界 🦀 \"quoted\" \\ <b>&\n\tnext line";
        let task = self.start(text).await;
        self.expect_result(&task, text).await;
        let task = self.update(&task, self.request("more")).await;
        self.expect_result(&task, &format!("{text} | more")).await;
    }

    async fn failure_is_reported_and_can_be_followed_up(&self) {
        let task = self.start("fail: out of paper").await;
        let seen = self.outcome(&task).await;
        assert_eq!(seen.status, Status::Error);
        assert!(seen.error.as_ref().is_some_and(|text| text.contains("out of paper")), "{seen:?}");
        let task = self.update(&task, self.request("retry")).await;
        self.expect_result(&task, "fail: out of paper | retry").await;
    }

    async fn cancel_stops_a_run_and_spares_a_finished_one(&self) {
        let task = self.start("sleep: 600").await;
        assert!(self.client.check(&task).await.expect("check").status.is_working());
        self.client.cancel(&task).await.expect("cancel");
        assert_eq!(self.outcome(&task).await.status, Status::Cancelled);
        self.client.cancel(&task).await.expect("a second cancel");

        let task = self.start("done").await;
        self.expect_result(&task, "done").await;
        self.client.cancel(&task).await.expect("cancel of a finished task");
        self.expect_result(&task, "done").await;
    }

    async fn interrupt_keeps_every_instruction(&self) {
        let first = self.start("sleep: 600").await;
        let second = self.update(&first, self.request("sleep: 601")).await;
        let third = self.update(&second, self.request("finish")).await;
        self.expect_result(&third, "sleep: 600 | sleep: 601 | finish").await;
        for replaced in [first, second].iter().filter(|run| run.run_id != third.run_id) {
            assert_eq!(self.outcome(replaced).await.status, Status::Cancelled);
        }
    }

    async fn queue_keeps_both_outcomes(&self) {
        let first = self.start("sleep: 1").await;
        let queues = self.client.features().await.expect("features").queue;
        if !queues {
            self.expect_result(&first, "sleep: 1").await;
        }
        let mut run = self.request("next");
        run.strategy = UpdateStrategy::Enqueue;
        let second = self.update(&first, run).await;
        self.expect_result(&second, "sleep: 1 | next").await;
        if queues {
            self.expect_result(&first, "sleep: 1").await;
        }
    }

    async fn question_waits_for_its_answer(&self) {
        let resume = RunRequest::new(self.graph_id, Vec::new());
        if !self.answers {
            let task = self.start("no question").await;
            return assert_unsupported(self.client.answer(&task, json!("blue"), resume).await);
        }
        let task = self.start("ask: which colour?").await;
        let seen = self.outcome(&task).await;
        assert_eq!(seen.status, Status::Waiting, "{seen:?}");
        assert_eq!(seen.question.expect("a question").text(), "which colour?");
        let run_id = self.client.answer(&task, json!("blue"), resume).await.expect("answer");
        self.expect_result(&task.with_run(run_id), "answer: blue").await;
    }

    async fn unknown_task_is_not_found(&self) {
        let seen = self.client.check(&TaskRef::new(Uuid::now_v7(), Uuid::now_v7())).await;
        assert!(matches!(seen, Err(ClientError::NotFound(_))), "{seen:?}");
    }

    async fn runs_are_found_by_key(&self) {
        let launch = Launch::new(self.request("find me"));
        let (thread_id, key) = (launch.thread_id.clone(), launch.run.key);
        let before = self.client.find(&thread_id, key).await;
        if !self.finds {
            return assert_unsupported(before);
        }
        assert_eq!(before, Ok(None));
        let first = self.client.start(launch).await.expect("start");
        assert_eq!(first.thread_id, thread_id);
        self.outcome(&first).await;
        let follow_up = self.request("and me");
        let follow_up_key = follow_up.key;
        assert_eq!(self.client.find(&thread_id, follow_up_key).await, Ok(None));
        let second = self.update(&first, follow_up).await;
        assert_eq!(self.client.find(&thread_id, key).await, Ok(Some(first.run_id)));
        assert_eq!(self.client.find(&thread_id, follow_up_key).await, Ok(Some(second.run_id)));
    }

    async fn threads_are_found_by_metadata(&self) {
        let parent = ThreadId::generate();
        let filter = [(Lineage::PARENT.to_owned(), json!(parent))].into_iter().collect();
        if !self.searches {
            return assert_unsupported(self.client.search(&filter).await);
        }
        let mut launch = Launch::new(self.request("child"));
        launch.metadata = Lineage::under(&parent, None).to_metadata("worker");
        let task = self.client.start(launch).await.expect("start");
        assert_eq!(self.client.search(&filter).await, Ok(vec![task.thread_id]));
    }

    async fn batch_keeps_its_order(&self) {
        let tasks = [self.start("quick").await, self.start("sleep: 600").await];
        self.outcome(&tasks[0]).await;
        let seen = self.client.check_many(&tasks).await;
        let working: Vec<_> =
            seen.into_iter().map(|seen| seen.expect("check").status.is_working()).collect();
        assert_eq!(working, [false, true]);
        self.client.cancel(&tasks[1]).await.expect("cancel");
    }
}

fn assert_unsupported<T: std::fmt::Debug>(result: Result<T, ClientError>) {
    assert!(matches!(result, Err(ClientError::Unsupported(_))), "declare this method: {result:?}");
}
