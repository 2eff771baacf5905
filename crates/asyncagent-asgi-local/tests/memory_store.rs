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
