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
    let chat =
        agent(r"printf '\033[2J\007'; cat").run(&["chat", "--agent", "a"], "one\ntwo\n").await;
    assert!(
        chat.out.starts_with("\\u{7}one\n") && chat.out.ends_with("Your task now:\ntwo\n"),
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

/// It has a child, and a grandchild in a session of its own. Neither heeds `SIGTERM`. It writes their ids to the file that its task names.
const FAMILY: &str = "read file; (trap '' TERM; (setsid sleep 600 & echo $$ $! > $file.tmp); mv $file.tmp $file; sleep 600) & trap 'touch $file.polite; exit' TERM; wait";

async fn family(project: &Project, name: &str) -> Vec<String> {
    eventually(async || std::fs::read_to_string(project.path(name)).ok())
        .await
        .split_whitespace()
        .map(Into::into)
        .collect()
}

async fn until_gone(project: &Project, ids: &[String]) {
    for id in ids {
        eventually(async || (!is_alive(project, id).await).then_some(())).await;
    }
}
#[tokio::test]
async fn a_cancel_asks_first_and_is_confirmed_once_no_descendant_is_left_and_only_four_run_at_once()
{
    let project = agent(FAMILY);
    let served = project.serve().await;
    let mut runs = Vec::new();
    for n in 0..5 {
        runs.push(served.api.start("a", &n.to_string()).await);
    }
    let ids = family(&project, "0").await;
    assert_eq!(served.api.get(&runs[4]).await["status"], "pending");
    served.api.try_post(&format!("{}/cancel?wait=1", runs[0]), &json!({})).await.unwrap();
    for id in &ids {
        assert!(!is_alive(&project, id).await);
    }
    assert!(project.path("0.polite").exists());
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

/// Takes a second to stop, and fails if an earlier start of it is still there.
const SLOW_TO_STOP: &str =
    "[ -e busy ] && exit 9; case $(tail -n 1) in next) echo alone; exit;; esac
    trap 'sleep 1; rm busy; exit' TERM; touch busy; sleep 600 & wait";

#[tokio::test]
async fn a_follow_up_starts_only_once_the_run_before_is_gone_on_any_node_and_after_a_kill() {
    for (on_another_node, is_killed) in [(false, false), (true, false), (true, true)] {
        let project = agent(SLOW_TO_STOP);
        let mut served = project.serve().await;
        let run = served.api.start("a", "first").await;
        eventually(async || project.path("busy").exists().then_some(())).await;
        let other = project.serve().await;
        if is_killed {
            served.child.kill().await.unwrap();
        }
        let (api, id) = (
            if on_another_node { &other.api } else { &served.api },
            run.split('/').nth(2).unwrap(),
        );
        project.run(&["task", "--url", &api.url, "update", id, "next"], "").await;
        assert_says(
            &project.run(&["task", "--url", &api.url, "wait", id], "").await.out,
            "success\nalone",
        );
    }
}

#[tokio::test]
async fn what_a_command_leaves_behind_is_ended_and_does_not_hold_up_its_result() {
    let project = agent("(trap '' TERM; setsid sleep 600 & printf %s $!)");
    let id = project.run(&["chat", "--agent", "a"], "go\n").await.out;
    assert!(id.trim().parse::<u32>().is_ok() && !is_alive(&project, id.trim()).await, "{id}");
}

#[tokio::test]
async fn a_command_has_no_terminal_and_knows_its_task_and_folder() {
    let project = agent(
        "read x < /dev/tty || echo \"no tty for $ASYNCAGENT_TASK_ID in $ASYNCAGENT_WORKSPACE.\"",
    );
    let mut chat = Talk::to(&mut in_a_terminal(&project, "chat --agent a --thread mine"));
    chat.until("> ").await;
    chat.send("go\r").await;
    chat.until(&format!(
        "no tty for mine in {}.",
        project.path("").canonicalize().unwrap().display()
    ))
    .await;
}

#[tokio::test]
async fn a_command_that_says_nothing_but_on_stderr_has_that_as_its_result() {
    let chat = agent("echo 'Not logged in' >&2").run(&["chat", "--agent", "a"], "go\n").await;
    assert_says(&chat.out, "gave no output. Its standard error ends with:\nNot logged in");
}

#[tokio::test]
async fn a_spinner_leaves_nothing_in_the_result() {
    let script =
        r"for n in $(seq 1200); do printf '\r\033[36m/ %s\033[0m' $n; done; printf '\r\033[K42'";
    assert_eq!(agent(script).run(&["chat", "--agent", "a"], "go\n").await.out, "42\n");
}

#[tokio::test]
async fn the_latest_line_is_the_progress_and_a_cancel_keeps_the_log_and_half_a_line() {
    let project = agent("printf half; echo starting >&2; sleep 0.2; echo testing >&2; sleep 600");
    let served = project.serve().await;
    let task = async |args: &[&str]| {
        project.run(&[&["task", "--url", &served.api.url], args].concat(), "").await.out
    };
    let id = task(&["start", "a", "go"]).await;
    eventually(async || task(&["check", id.trim()]).await.contains("(testing)").then_some(()))
        .await;
    assert_says(&task(&["cancel", id.trim()]).await, "cancelled\nhalf\n");
    task(&["save", id.trim(), "out"]).await;
    assert_eq!(
        std::fs::read_to_string(project.path("out/stderr.txt")).unwrap(),
        "starting\ntesting\n"
    );
}

#[tokio::test]
async fn the_page_has_the_last_line_of_a_long_traceback() {
    let project = agent("seq 5000 >&2; echo KeyError >&2; exit 1");
    let served = project.serve().await;
    served.api.outcome(&served.api.start("a", "go").await).await;
    assert_says(
        &served.api.try_post("/tasks/search", &json!({})).await.unwrap().to_string(),
        "KeyError",
    );
}

#[tokio::test]
async fn a_program_that_is_not_there_is_an_error_at_the_start() {
    for kind in ["command", "acp"] {
        let project = Project::new(format!("[agents.a]\n{kind} = ['no-such-program']"));
        let said = project.run(&["serve", "--listen", "127.0.0.1:0"], "").await.err;
        assert_says(&said, "`no-such-program` can't be run: it was not found");
    }
}
