//! The memory store, through the suites that every store passes.

use asyncagent_asgi_local::store::{MemoryStore, conformance};

#[tokio::test]
async fn it_conforms() {
    let store = MemoryStore::new();
    conformance::check_store(async || store.reopen()).await;
}

#[tokio::test(start_paused = true)]
async fn it_follows_the_model_through_crashes() {
    for seed in 0..100 {
        let store = MemoryStore::new();
        conformance::check_against_model(seed, async || store.reopen()).await;
    }
}

#[tokio::test(start_paused = true)]
#[should_panic = "the conformance check `question_waits_for_its_answer` failed: it expected `answer` to be unsupported"]
async fn a_client_that_fails_a_check_is_told_which_and_why() {
    let server = asyncagent_asgi_local::Server::start().await;
    server.register("worker", asyncagent_asgi_local::store::conformance::behave);
    asyncagent_core::conformance::Suite::new(&server.client(), "worker")
        .with_find()
        .with_search()
        .run()
        .await;
}
