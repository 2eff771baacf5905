//! The benchmarks behind `docs/performance.md`. Each checks its answers.

mod http;
mod large;
mod tools;

use std::time::Duration;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// The 200 characters that every task carries.
fn text() -> String {
    "0123456789".repeat(20)
}

fn row(what: impl AsRef<str>, figure: impl std::fmt::Display) {
    println!("| {} | {figure} |", what.as_ref());
}

fn median(mut samples: Vec<Duration>) -> Duration {
    samples.sort();
    samples[samples.len() / 2]
}

#[tokio::main]
async fn main() {
    let filter =
        std::env::args().skip(1).find(|argument| !argument.starts_with('-')).unwrap_or_default();
    let wanted = |group: &str| {
        group.contains(&filter).then(|| println!("\n| {group} | |\n|---|---|")).is_some()
    };
    if wanted("tools") {
        tools::run().await;
    }
    if wanted("http") {
        http::run().await;
    }
    if wanted("large") {
        large::run().await;
    }
    if wanted("postgres") {
        large::on_postgres().await;
    }
}
