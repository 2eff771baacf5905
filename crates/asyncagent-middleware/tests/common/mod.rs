#![allow(dead_code, reason = "each test file uses its own part")]

use std::time::Duration;

use asyncagent_middleware::{
    local::{Server, store::conformance::behave},
    *,
};
use serde_json::{Value, json};

/// A host with no model: the test makes the calls.
pub struct Host {
    pub subagents: Middleware,
    pub conversation: Conversation,
}

pub fn worker() -> AsyncSubAgent {
    AsyncSubAgent::new("worker", "Works.", "worker")
}

pub async fn server() -> Server {
    let server = Server::start().await;
    server.register("worker", behave);
    server
}

pub async fn pass(seconds: u64) {
    tokio::time::sleep(Duration::from_secs(seconds)).await;
}

/// A reply as JSON, or an error as a string.
pub fn body(message: &Message) -> Value {
    if message.is_error() {
        message.text().into()
    } else {
        serde_json::from_str(&message.text()).unwrap()
    }
}

pub fn full_name(tool: &str) -> String {
    format!("{tool}_async_task{}", if matches!(tool, "list" | "wait") { "s" } else { "" })
}

impl Host {
    pub fn of(builder: MiddlewareBuilder) -> Self {
        let subagents = builder.build().unwrap();
        Self { conversation: subagents.conversation("parent"), subagents }
    }

    pub fn new(server: &Server, spec: AsyncSubAgent) -> Self {
        Self::of(Middleware::builder().subagent(spec).local(server.client()))
    }

    /// Keeps only what was saved.
    pub fn restarted(&self, fresh: Self) -> Self {
        Self { conversation: serde_json::from_value(json!(self.conversation)).unwrap(), ..fresh }
    }

    pub fn decide(&mut self, calls: &[(&str, Value)]) {
        let message = calls.iter().fold(Message::ai(""), |message, (tool, args)| {
            message.with_call(full_name(tool), args.clone())
        });
        self.conversation.push(message);
    }

    pub async fn run_tools(&mut self) -> Vec<Value> {
        let command = self.subagents.run_tools(&self.conversation).await;
        let replies = command.messages.iter().map(body).collect();
        self.conversation.apply(command);
        replies
    }

    pub async fn turn(&mut self, calls: &[(&str, Value)]) -> Vec<Value> {
        self.decide(calls);
        self.run_tools().await
    }

    pub async fn call(&mut self, tool: &str, args: Value) -> Value {
        self.turn(&[(tool, args)]).await.remove(0)
    }

    pub async fn start(&mut self, description: &str) -> String {
        let reply = self.call("start", json!({"description": description})).await;
        reply["task_id"].as_str().unwrap_or_else(|| panic!("{reply}")).into()
    }

    pub async fn on(&mut self, tool: &str, id: &str) -> Value {
        self.call(tool, json!({"task_id": id})).await
    }

    pub async fn update(&mut self, id: &str, message: &str) -> Value {
        self.call("update", json!({"task_id": id, "message": message})).await
    }

    /// The id of the question that a task asks now.
    pub async fn question(&mut self, id: &str) -> String {
        let task = self.subagents.manage(&mut self.conversation.clone()).wait(id).await.unwrap();
        task.question().unwrap_or_else(|| panic!("{task:?}")).id.clone()
    }

    /// Answers yes to the open question, and applies nothing.
    pub async fn approve(&mut self, id: &str) -> Command {
        let question = self.question(id).await;
        self.subagents.answer(&self.conversation, id, &question, "yes").await.unwrap()
    }

    /// Waits for one task, and returns what is said of it.
    pub async fn wait(&mut self, id: &str) -> Value {
        self.call("wait", json!({"task_ids": [id]})).await["tasks"][0].take()
    }

    /// The text of the notices that are ready.
    pub async fn notices(&mut self) -> String {
        let command = self.subagents.notices(&self.conversation).await;
        assert!(command.messages.iter().all(is_notice));
        let text = command.messages.iter().map(Message::text).collect();
        self.conversation.apply(command);
        text
    }

    /// The text of all the notices from now until no task is at work.
    pub async fn drain(&mut self) -> String {
        let mut text = String::new();
        while self.subagents.outcome_or_done(&self.conversation).await {
            text += &self.notices().await;
        }
        text
    }
}

#[track_caller]
pub fn assert_says(said: impl std::fmt::Display, words: &str) {
    assert!(said.to_string().contains(words), "{words:?} is not in: {said}");
}

/// Serves on loopback, and gives the URL.
pub async fn serve(server: &Server) -> String {
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    tokio::spawn(asyncagent_server::Api::new(server.clone()).serve(listener));
    url
}
