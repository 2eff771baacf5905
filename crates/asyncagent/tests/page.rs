//! The page in a real browser, which `cargo xtask test` installs. The tests are in `interop/page`.

mod common;

use common::*;

async fn run(file: &str) {
    let project = Project::empty();
    let tests = format!("page/{file}");
    project.with_node_files(&["page/mocks.mjs", "page/scene.mjs", "page/server.mjs", &tests]);
    project.node(&[file, BINARY]).await;
}

#[tokio::test]
#[ignore = "needs a browser: cargo xtask test"]
async fn an_answer_is_for_the_question_that_the_person_saw() {
    run("questions.mjs").await;
}

#[tokio::test]
#[ignore = "needs a browser: cargo xtask test"]
async fn an_action_is_done_once_and_does_what_its_button_says() {
    run("actions.mjs").await;
}

#[tokio::test]
#[ignore = "needs a browser: cargo xtask test"]
async fn stale_data_is_never_shown_as_live() {
    run("liveness.mjs").await;
}

#[tokio::test]
#[ignore = "needs a browser: cargo xtask test"]
async fn live_tasks_stay_listed_among_twenty_thousand_threads() {
    run("many.mjs").await;
}

#[tokio::test]
#[ignore = "needs a browser: cargo xtask test"]
async fn work_can_be_read_and_found() {
    run("reading.mjs").await;
}
