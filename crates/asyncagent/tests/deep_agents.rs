//! Real deep agents on `langgraph dev` and Aegra, through `asyncagent task`: their approvals, data,
//! files, input and retries.

mod common;

use std::fs;

use asyncagent_core::Uuid;
use common::*;
use serde_json::{Value, json};

struct Tasks {
    project: Project,
    url: String,
}

impl Tasks {
    async fn run(&self, args: &[&str]) -> Value {
        let done =
            self.project.run(&[&["task", "--json", "--url", &self.url], args].concat(), "").await;
        serde_json::from_str(&done.out)
            .unwrap_or_else(|_| panic!("{args:?}: {}{}", done.out, done.err))
    }

    /// The task's id, and its first outcome.
    async fn start(&self, graph: &str, calls: Value, more: &[&str]) -> (String, Value) {
        let outcome =
            self.run(&[&["start", graph, &calls.to_string(), "--wait"], more].concat()).await;
        (outcome["task_id"].as_str().unwrap_or_else(|| panic!("{outcome}")).into(), outcome)
    }

    /// Carries out a command on a task, and gives its next outcome.
    async fn then(&self, command: &str, id: &str, more: &[&str]) -> Value {
        let sent = self.run(&[&[command, id], more].concat()).await;
        assert!(sent["task_id"].is_string(), "{sent}");
        self.run(&["wait", id]).await[0].take()
    }
}

#[track_caller]
fn assert_result(outcome: &Value, words: &str) {
    assert_eq!(outcome["status"], "success", "{outcome}");
    assert_says(outcome["result"].as_str().unwrap(), words);
}

async fn approvals(tasks: &Tasks) {
    let deploy = |to: &str| json!(["deploy", {"to": to}]);
    let edit = json!({"type": "edit", "edited_action": {"name": "deploy", "args": {"to": "test"}}});
    for graph in ["deep", "per_call"] {
        for (answer, words) in [
            ("yes".to_owned(), "deployed to prod"),
            ("no".into(), "User rejected"),
            ("not on a Friday".into(), "with reason: not on a Friday"),
            (json!({"decisions": [edit]}).to_string(), "deployed to test"),
        ] {
            let (id, asked) = tasks.start(graph, json!([deploy("prod")]), &[]).await;
            assert_eq!(asked["approval"]["calls"][0]["args"], json!({"to": "prod"}), "{asked}");
            assert_result(&tasks.then("answer", &id, &[&answer]).await, words);
        }
    }

    let (id, _) = tasks.start("deep", json!([deploy("a"), deploy("b"), deploy("c")]), &[]).await;
    let refusal = tasks.run(&["answer", &id, r#"["yes"]"#]).await;
    assert_says(refusal["error"].as_str().unwrap(), "not sent: it has 1 decisions for 3 calls");
    let outcome = tasks.then("answer", &id, &[&json!(["yes", "no", edit]).to_string()]).await;
    for words in ["deployed to a", "User rejected", "deployed to test"] {
        assert_result(&outcome, words);
    }

    let (id, _) = tasks.start("deep", json!([deploy("prod")]), &[]).await;
    let outcome = tasks.then("update", &id, &["never mind"]).await;
    assert_eq!(
        outcome["result"],
        "The question about this call was dropped with no answer, so the call never ran."
    );
}

async fn data_and_files(tasks: &Tasks) {
    let (_, outcome) = tasks.start("structured", json!([["Forecast", {"metres": 3.5}]]), &[]).await;
    assert_eq!(
        (&outcome["data"], &outcome["result"]),
        (&json!({"metres": 3.5}), &Value::Null),
        "{outcome}"
    );

    let write = |path: &str| json!(["write_file", {"file_path": path, "content": "# Tides é"}]);
    let input =
        json!({"files": {"/brief.md": {"content": "the brief", "encoding": "utf-8"}}}).to_string();
    let calls = json!([write("/out/report.md"), ["read_file", {"file_path": "/brief.md"}]]);
    let (id, outcome) = tasks.start("deep", calls, &["--input", &input]).await;
    assert_result(&outcome, "the brief");
    assert_eq!(outcome["files"], json!([{"name": "/out/report.md", "size": 10}]));
    assert_eq!(tasks.run(&["save", &id, "saved"]).await["saved"], json!(["saved/out/report.md"]));
    assert_eq!(fs::read_to_string(tasks.project.path("saved/out/report.md")).unwrap(), "# Tides é");

    let outcome = tasks.then("update", &id, &[&json!([write("/more.md")]).to_string()]).await;
    assert_eq!(outcome["files"], json!([{"name": "/more.md", "size": 10}]));
}

async fn retries_and_steers(tasks: &Tasks) {
    let (id, failed) =
        tasks.start("deep", json!([["jam_once", {"job": Uuid::new_v4()}]]), &[]).await;
    assert_eq!(failed["status"], "error", "{failed}");
    assert_eq!(tasks.run(&["retry", &id, "--wait"]).await["result"], "printed");
    assert_says(
        tasks.run(&["retry", &id]).await["error"].as_str().unwrap(),
        "its status is success",
    );

    let id =
        tasks.run(&["start", "worker", "sleep: 2"]).await["task_id"].as_str().unwrap().to_owned();
    assert_eq!(tasks.then("update", &id, &["next", "--steer"]).await["result"], "sleep: 2 | next");
}

async fn check_server(variable: &str) {
    let tasks = Tasks { project: Project::empty(), url: std::env::var(variable).unwrap() };
    tokio::join!(approvals(&tasks), data_and_files(&tasks), retries_and_steers(&tasks));
}

#[tokio::test]
#[ignore = "needs the real servers: cargo xtask test"]
async fn on_langgraph_dev() {
    check_server("INTEROP_LANGGRAPH_URL").await;
}

#[tokio::test]
#[ignore = "needs the real servers: cargo xtask test"]
async fn on_aegra() {
    check_server("INTEROP_AEGRA_URL").await;
}
