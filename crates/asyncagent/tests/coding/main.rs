//! Coding work in the real binary: workspaces, ACP agents, and the real opencode and codex-acp.
#![cfg(unix)]

mod acp;
#[path = "../common/mod.rs"]
mod common;
mod model;
mod real;
mod workspaces;

use std::fs;

use common::*;
use serde_json::Value;

async fn git(project: &Project, args: &str) -> String {
    let script = format!("git -c user.name=t -c user.email=t@example.com {args}");
    let done = finish(&mut project.program("sh", &["-c", &script]), "").await;
    assert!(done.ok, "git {args}: {}", done.err);
    done.out
}

/// It has a staged, an unstaged, an untracked and an ignored file, and `notes.txt` counts to 30.
async fn repository(config: &str) -> Project {
    let project = Project::new(config);
    let write = |name, text: &str| fs::write(project.path(name), text).unwrap();
    write("notes.txt", &(1..=30).map(|n| format!("{n}\n")).collect::<String>());
    write(".gitignore", "secret.env\n");
    write("edited.txt", "committed\n");
    git(&project, "init --quiet && git add .").await;
    git(&project, "commit --quiet -m first").await;
    for name in ["staged.txt", "edited.txt", "untracked.txt", "secret.env"] {
        write(name, "the user's\n");
    }
    git(&project, "add staged.txt").await;
    project
}

fn read(project: &Project, name: &str) -> String {
    fs::read_to_string(project.path(name)).unwrap()
}

impl Served {
    async fn task(&self, args: &[&str]) -> Finished {
        Project::empty().run(&[&["task", "--url", &self.api.url], args].concat(), "").await
    }

    async fn launch(&self, graph: &str, text: &str) -> String {
        self.task(&["start", graph, text]).await.out.trim().into()
    }

    /// The task, once it has ended or asks a person.
    async fn ended(&self, id: &str) -> Value {
        let waited = self.task(&["--json", "wait", id, "--timeout", "3m"]).await;
        serde_json::from_str::<Value>(&waited.out).unwrap()[0].take()
    }

    /// Answers its question, which must show these words.
    async fn answer(&self, id: &str, shown: &str, answer: &str) {
        let task = self.ended(id).await;
        assert_eq!(task["status"], "waiting", "{task:#}");
        assert_says(task["question"]["question"].as_str().unwrap(), shown);
        let question = task["question_id"].as_str().unwrap();
        let answered = self.task(&["answer", id, answer, "--question", question]).await;
        assert!(answered.ok, "{}", answered.err);
    }

    /// The text of its result or its error.
    async fn says(&self, id: &str, status: &str) -> String {
        let task = self.ended(id).await;
        assert_eq!(task["status"], status, "{task:#}");
        task[if status == "success" { "result" } else { "error" }].as_str().unwrap().into()
    }
}
