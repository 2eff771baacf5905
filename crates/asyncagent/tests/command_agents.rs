//! Programs as agents, in the real binary.
#![cfg(unix)]

mod common;

use common::*;
use serde_json::json;

fn agent(script: &str) -> Project {
    Project::new(format!(
        "[agents.a]\ncommand = ['sh', '-c', '''{script}''']\nenv = {{ GIVEN = 'yes' }}"
    ))
}

#[tokio::test]
async fn the_task_is_text_on_stdin_and_our_secrets_stay_ours() {
    let project = agent("cat; echo \" [$GIVEN$OPENAI_API_KEY]\"");
    let served = Served::start(
        project.command(&["serve", "--listen", "127.0.0.1:0"]).env("OPENAI_API_KEY", "SECRET"),
    )
    .await;
    // Larger than a pipe holds, so writing and reading must overlap.
    let task = "$(touch oops); `id` é ".repeat(20_000);
    assert_eq!(
        served.api.outcome(&served.api.start("a", &task).await).await,
        format!("{task} [yes]")
    );
}

#[tokio::test]
async fn a_follow_up_gets_the_conversation_and_a_terminal_gets_no_control_characters() {
    let chat = agent(r"printf '\033[2J'; cat").run(&["chat", "--agent", "a"], "one\ntwo\n").await;
    assert!(
        chat.out.starts_with("\\u{1b}[2Jone\n") && chat.out.ends_with("Your task now:\ntwo\n"),
        "{}",
        chat.out
    );
    assert_says(&chat.out, r#"{"role":"user","content":"one"}"#);
}

#[tokio::test]
async fn a_failure_carries_the_exit_status_and_the_end_of_stderr() {
    let chat = agent("seq 100000 >&2; echo no paper >&2; exit 3")
        .run(&["chat", "--agent", "a"], "go\n")
        .await;
    assert!(!chat.ok && chat.err.len() < 2_500);
    assert_says(&chat.err, "exit status: 3");
    assert_says(&chat.err, "100000\nno paper");
}

/// It has a child and a grandchild, and writes their ids to the file that its task names.
const FAMILY: &str = "read file; (trap '' TERM; sleep 600 & echo $$ $! > $file.tmp; mv $file.tmp $file; wait) & wait";

async fn family(project: &Project, name: &str) -> Vec<String> {
    eventually(async || std::fs::read_to_string(project.path(name)).ok())
        .await
        .split_whitespace()
        .map(Into::into)
        .collect()
}

async fn until_gone(project: &Project, ids: &[String]) {
    for id in ids {
        let state =
            async || finish(&mut project.program("ps", &["-o", "stat=", "-p", id]), "").await.out;
        eventually(async || {
            matches!(state().await.trim().chars().next(), None | Some('Z')).then_some(())
        })
        .await;
    }
}

#[tokio::test]
async fn cancel_ends_the_whole_group_and_only_four_run_at_once() {
    let project = agent(FAMILY);
    let served = project.serve().await;
    let mut runs = Vec::new();
    for n in 0..5 {
        runs.push(served.api.start("a", &n.to_string()).await);
    }
    let ids = family(&project, "0").await;
    assert_eq!(served.api.get(&runs[4]).await["status"], "pending");
    served.api.try_post(&format!("{}/cancel?wait=1", runs[0]), &json!({})).await.unwrap();
    until_gone(&project, &ids).await;
    family(&project, "4").await;
    assert_eq!(served.api.get(&runs[0]).await["status"], "interrupted");
}

#[tokio::test]
async fn a_command_does_not_outlive_a_kill_and_is_not_run_again() {
    let project = agent(FAMILY);
    let mut served = project.serve().await;
    let run = served.api.start("a", "ids").await;
    let ids = family(&project, "ids").await;
    served.child.kill().await.unwrap();
    until_gone(&project, &ids).await;
    assert_says(&project.serve().await.api.outcome(&run).await, "interrupted by a restart");
}

#[tokio::test]
async fn a_command_that_a_kill_cut_off_fails_before_the_queued_one_takes_its_slot() {
    let project = Project::new(
        "[agents.one]\ncommand = ['sh', '-c', 'echo working >&2; sleep 600']\nmax_concurrent = 1",
    );
    let mut served = project.serve().await;
    let (dead, queued) = (served.api.start("one", "a").await, served.api.start("one", "b").await);
    served.child.kill().await.unwrap();
    let served = project.serve().await;
    assert_says(&served.api.outcome(&dead).await, "interrupted by a restart");
    eventually(async || (served.api.get(&queued).await["status"] == "running").then_some(())).await;
}
