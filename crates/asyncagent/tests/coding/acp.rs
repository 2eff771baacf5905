//! Faults of ACP agents, from a stand-in that can't load a session.

use crate::*;

fn config(args: &str) -> String {
    let agent = concat!(env!("CARGO_MANIFEST_DIR"), "/../../interop/acp_agent.py");
    format!("[agents.a]\nacp = ['python3', '{agent}', {args}]\nmax_concurrent = 1\n")
}

#[tokio::test]
async fn a_turn_that_did_not_do_the_work_is_an_error_that_says_why() {
    let project = Project::new(config(""));
    let served = project.serve().await;
    for (prompt, why) in [
        ("refusal", "refused the task"),
        ("max_tokens", "token limit"),
        ("max_turn_requests", "limit of model calls"),
        ("cancelled", "stopped before it was done"),
        ("nothing", "no reply"),
        ("crash", "out of memory"),
    ] {
        assert_says(&served.says(&served.launch("a", prompt).await, "error").await, why);
    }
    let project = Project::new(config("'logged-out'"));
    let served = project.serve().await;
    assert_says(&served.says(&served.launch("a", "go").await, "error").await, "needs a login");
}

#[tokio::test]
async fn each_request_needs_its_own_yes_and_a_waiting_agent_holds_no_slot() {
    let project = Project::new(config(""));
    let served = project.serve().await;
    let id = served.launch("a", "ask twice").await;
    served.answer(&id, "$ deploy", "yes").await;
    assert_says(
        &served.says(&served.launch("a", "other").await, "success").await,
        "heard \u{fffd} other",
    );
    served.answer(&id, "$ deploy", "no").await;
    let said = served.task(&["follow", &id]).await.out;
    assert!(said.contains("allow_once") && said.contains("reject_once"), "{said}");
}

#[tokio::test]
async fn a_question_is_answered_and_a_task_stopped_through_another_node() {
    let project = repository(&config("")).await;
    let (served, id) = {
        let served = project.serve().await;
        let id = served.launch("a", "ask twice").await;
        assert_eq!(served.ended(&id).await["status"], "waiting");
        (served, id)
    };
    let other = project.serve().await;
    other.answer(&id, "$ deploy", "yes").await;
    other.answer(&id, "$ deploy", "yes").await;
    assert_says(&other.says(&id, "success").await, "allow_once heard");

    let id = served.launch("a", "ask twice").await;
    assert_eq!(other.ended(&id).await["status"], "waiting");
    other.task(&["update", &id, "never mind"]).await;
    assert_says(&other.says(&id, "success").await, "Your task now:\nnever mind");
}

#[tokio::test]
async fn a_session_that_cannot_be_loaded_fails_as_interrupted_and_its_work_is_kept() {
    let project = repository(&config("")).await;
    let mut served = project.serve().await;
    let id = served.launch("a", "hang").await;
    eventually(async || served.task(&["diff", &id]).await.out.contains("+half").then_some(()))
        .await;
    served.child.kill().await.unwrap();
    let served = project.serve().await;
    assert_says(&served.says(&id, "error").await, "interrupted, and its session can't be loaded");
    assert_eq!(served.task(&["apply", &id]).await.out, "added work.txt\n");
}
