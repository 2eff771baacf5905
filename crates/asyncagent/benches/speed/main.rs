//! The benchmarks behind `docs/performance.md`. Each checks its answers.

mod a2a;
mod ageing;
mod connection;
mod crowds;
mod exchanges;
mod http;
mod interfaces;
mod large;
mod process;
mod python;
mod restate;
mod soak;
mod steps;
mod stored;
mod tools;
mod workspaces;

use std::time::{Duration, Instant};

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// The 200 characters that every task carries.
fn text() -> String {
    "0123456789".repeat(20)
}

/// Random text of about this many bytes, in several scripts and with characters that JSON escapes.
fn prose(bytes: usize) -> String {
    let words = ["tide ", "Gezeiten ", "прилив ", "潮汐", "🌊 ", "\"ebb\" ", "a\\b ", "<flow>\n"];
    let mut text = String::new();
    while text.len() < bytes {
        text.push_str(words[fastrand::usize(..words.len())]);
    }
    text + "."
}

/// Starts a Markdown table. The names are separated by `|`.
fn table(columns: &str) {
    println!("\n| {columns} |\n|---|{}", "--:|".repeat(columns.matches('|').count()));
}

macro_rules! row {
    ($($cells:tt)*) => { println!("| {} |", format_args!($($cells)*)) };
}
use row;

fn median(mut samples: Vec<Duration>) -> Duration {
    samples.sort();
    samples[samples.len() / 2]
}

/// Does the work, and adds its time to the samples.
async fn timed<T>(samples: &mut Vec<Duration>, work: impl Future<Output = T>) -> T {
    let began = Instant::now();
    let outcome = work.await;
    samples.push(began.elapsed());
    outcome
}

#[tokio::main]
async fn main() {
    let arguments: Vec<_> = std::env::args().skip(1).filter(|it| !it.starts_with("--")).collect();
    // What is measured by its own CPU time or memory runs in a process of its own.
    match &arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["steps", who, url, result, at_once] => {
            return steps::subject(who, url, result, at_once.parse().unwrap()).await;
        }
        ["restate", "alone"] => return restate::run_alone().await,
        ["idle", count] => return ageing::idle_subject(count.parse().unwrap()).await,
        _ => {}
    }
    let chosen = arguments.first();
    let wanted = |group: &str| chosen.map_or(group != "soak", |chosen| chosen == group);
    if wanted("http") {
        http::run().await;
    }
    if wanted("python") {
        http::run_python().await;
        python::run().await;
    }
    if wanted("a2a") {
        a2a::run().await;
    }
    if wanted("restate") {
        restate::run().await;
    }
    if wanted("agents") {
        steps::run().await;
        ageing::run().await;
    }
    if wanted("tools") {
        // On a worker, as an agent would be, and not on the thread that blocks on `main`.
        tokio::spawn(tools::run()).await.unwrap();
    }
    if wanted("interfaces") {
        interfaces::run().await;
    }
    if wanted("large") {
        large::run().await;
    }
    if wanted("exchanges") {
        tokio::spawn(exchanges::run()).await.unwrap();
    }
    if wanted("workspaces") {
        workspaces::run().await;
    }
    if wanted("crowds") {
        crowds::run().await;
    }
    if wanted("stored") {
        stored::run().await;
    }
    if wanted("soak") {
        soak::run().await;
    }
}
