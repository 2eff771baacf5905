//! The test suite that every [`Client`] passes.
//!
//! Point it at a graph that does what [`Behaviour::of`] says, declare the optional methods that
//! the client has, and call [`Suite::run`]. It panics at the first fault, and names it. A method that isn't
//! declared must fail with [`ClientError::Unsupported`], so nothing is skipped silently.

use std::{fmt::Debug, time::Duration};

use serde_json::json;
use tokio::time::{Instant, sleep};

use crate::{
    Client, ClientError, Content, Launch, Lineage, Message, Observation, Role, RunRequest, Status,
    TaskRef, ThreadId, UpdateStrategy, Uuid,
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
        macro_rules! side_by_side {
    ($($check:ident),*) => { futures::join!($(named(stringify!($check), self.$check())),*) };
}
        side_by_side!(
            text_comes_back_unchanged,
            failure_is_reported_and_can_be_followed_up,
            cancel_stops_a_run_and_spares_a_finished_one,
            interrupt_keeps_every_instruction,
            queue_keeps_both_outcomes,
            question_waits_for_its_answer,
            unknown_task_is_not_found,
            runs_are_found_by_key,
            threads_are_found_by_metadata,
            batch_keeps_its_order
        );
    }

    fn request(&self, text: &str) -> RunRequest {
        RunRequest::new(self.graph_id, vec![Message::human(text)])
    }

    async fn start(&self, text: &str) -> Checked<TaskRef> {
        ok("start", self.client.start(Launch::new(self.request(text))).await)
    }

    async fn update(&self, task: &TaskRef, run: RunRequest) -> Checked<TaskRef> {
        Ok(task.with_run(ok("update", self.client.update(task, run).await)?))
    }

    async fn cancel(&self, task: &TaskRef) -> Checked {
        ok("cancel", self.client.cancel(task).await)
    }

    /// Waits until the run has ended or asks, which must leave it with this status.
    async fn outcome(&self, task: &TaskRef, status: Status) -> Checked<Observation> {
        let deadline = Instant::now() + Duration::from_secs(120);
        loop {
            let seen = ok("check", self.client.check(task).await)?;
            if !seen.status.is_working() || Instant::now() > deadline {
                expect(&format!("the status `{status}`"), seen.status == status, &seen)?;
                return Ok(seen);
            }
            sleep(Duration::from_millis(50)).await;
        }
    }

    async fn result(&self, task: &TaskRef, text: &str) -> Checked {
        let result = self.outcome(task, Status::Success).await?.result;
        same("the result", result.as_ref().map(Content::text).as_deref(), Some(text))
    }

    async fn text_comes_back_unchanged(&self) -> Checked {
        let text = "naïve 世界 🦀 \"quoted\" \\ <b>&\n\tnext line";
        let task = self.start(text).await?;
        self.result(&task, text).await?;
        let task = self.update(&task, self.request("more")).await?;
        self.result(&task, &format!("{text} | more")).await
    }

    async fn failure_is_reported_and_can_be_followed_up(&self) -> Checked {
        let task = self.start("fail: out of paper").await?;
        let error = self.outcome(&task, Status::Error).await?.error;
        let tells_why = error.as_ref().is_some_and(|text| text.contains("out of paper"));
        expect("an error with the words `out of paper`", tells_why, &error)?;
        let task = self.update(&task, self.request("retry")).await?;
        self.result(&task, "fail: out of paper | retry").await
    }

    async fn cancel_stops_a_run_and_spares_a_finished_one(&self) -> Checked {
        let task = self.start("sleep: 600").await?;
        let seen = ok("check", self.client.check(&task).await)?;
        expect("`sleep: 600` to be pending or running", seen.status.is_working(), &seen)?;
        self.cancel(&task).await?;
        self.outcome(&task, Status::Cancelled).await?;
        self.cancel(&task).await?;

        let task = self.start("done").await?;
        self.result(&task, "done").await?;
        self.cancel(&task).await?;
        self.result(&task, "done").await
    }

    async fn interrupt_keeps_every_instruction(&self) -> Checked {
        let first = self.start("sleep: 600").await?;
        let second = self.update(&first, self.request("sleep: 601")).await?;
        let third = self.update(&second, self.request("finish")).await?;
        self.result(&third, "sleep: 600 | sleep: 601 | finish").await?;
        for replaced in [first, second].iter().filter(|run| run.run_id != third.run_id) {
            self.outcome(replaced, Status::Cancelled).await?;
        }
        Ok(())
    }

    async fn queue_keeps_both_outcomes(&self) -> Checked {
        let first = self.start("sleep: 1").await?;
        let queues = ok("features", self.client.features().await)?.queue;
        if !queues {
            self.result(&first, "sleep: 1").await?;
        }
        let mut run = self.request("next");
        run.strategy = UpdateStrategy::Enqueue;
        self.result(&self.update(&first, run).await?, "sleep: 1 | next").await?;
        if queues { self.result(&first, "sleep: 1").await } else { Ok(()) }
    }

    async fn question_waits_for_its_answer(&self) -> Checked {
        let resume = RunRequest::new(self.graph_id, Vec::new());
        if !self.answers {
            let task = self.start("no question").await?;
            return unsupported("answer", self.client.answer(&task, json!("blue"), resume).await);
        }
        let task = self.start("ask: which colour?").await?;
        let question = self.outcome(&task, Status::Waiting).await?.question;
        same("the question", question.map(|it| it.text()).as_deref(), Some("which colour?"))?;
        let run_id = ok("answer", self.client.answer(&task, json!("blue"), resume).await)?;
        self.result(&task.with_run(run_id), "answer: blue").await
    }

    async fn unknown_task_is_not_found(&self) -> Checked {
        let seen = self.client.check(&TaskRef::new(Uuid::now_v7(), Uuid::now_v7())).await;
        expect(
            "`check` to fail with `NotFound`",
            matches!(seen, Err(ClientError::NotFound(_))),
            &seen,
        )
    }

    async fn runs_are_found_by_key(&self) -> Checked {
        let launch = Launch::new(self.request("find me"));
        let (thread_id, key) = (launch.thread_id.clone(), launch.run.key);
        let find = |key| self.client.find(&thread_id, key);
        if !self.finds {
            return unsupported("find", find(key).await);
        }
        same("`find`, before the launch,", find(key).await, Ok(None))?;
        let first = ok("start", self.client.start(launch).await)?;
        same("the task's thread", &first.thread_id, &thread_id)?;
        self.outcome(&first, Status::Success).await?;

        let follow_up = self.request("and me");
        let follow_up_key = follow_up.key;
        same("`find`, before the follow-up,", find(follow_up_key).await, Ok(None))?;
        let second = self.update(&first, follow_up).await?;
        same("`find` of the launch", find(key).await, Ok(Some(first.run_id)))?;
        same("`find` of the follow-up", find(follow_up_key).await, Ok(Some(second.run_id)))
    }

    async fn threads_are_found_by_metadata(&self) -> Checked {
        let parent = ThreadId::generate();
        let filter = [(Lineage::PARENT.to_owned(), json!(parent))].into_iter().collect();
        if !self.searches {
            return unsupported("search", self.client.search(&filter).await);
        }
        let mut launch = Launch::new(self.request("child"));
        launch.metadata = Lineage::under(&parent, None).to_metadata("worker");
        let task = ok("start", self.client.start(launch).await)?;
        same("`search` by the parent", self.client.search(&filter).await, Ok(vec![task.thread_id]))
    }

    async fn batch_keeps_its_order(&self) -> Checked {
        let tasks = [self.start("quick").await?, self.start("sleep: 600").await?];
        self.outcome(&tasks[0], Status::Success).await?;
        let seen = self.client.check_many(&tasks).await.into_iter();
        let working = Vec::from_iter(seen.map(|seen| seen.map(|seen| seen.status.is_working())));
        same("which of `quick` and `sleep: 600` are at work", working, vec![Ok(false), Ok(true)])?;
        self.cancel(&tasks[1]).await
    }
}

/// An error says what was expected, and what came.
type Checked<T = ()> = Result<T, String>;

async fn named(name: &str, check: impl Future<Output = Checked>) {
    if let Err(fault) = check.await {
        panic!("the conformance check `{name}` failed: {fault}");
    }
}

fn expect(expected: &str, holds: bool, got: &impl Debug) -> Checked {
    holds.then_some(()).ok_or_else(|| format!("it expected {expected}, and got {got:?}"))
}

fn same<T: Debug + PartialEq>(what: &str, got: T, expected: T) -> Checked {
    expect(&format!("{what} to be {expected:?}"), got == expected, &got)
}

fn ok<T>(method: &str, outcome: Result<T, ClientError>) -> Checked<T> {
    outcome.map_err(|error| format!("it expected `{method}` to succeed, and got {error:?}"))
}

fn unsupported(method: &str, outcome: Result<impl Debug, ClientError>) -> Checked {
    let expected =
        format!("`{method}` to be unsupported, since `with_{method}` doesn't declare it");
    expect(&expected, matches!(outcome, Err(ClientError::Unsupported(_))), &outcome)
}
