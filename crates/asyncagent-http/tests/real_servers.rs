//! `langgraph dev` and Aegra, which `cargo xtask test` starts.

mod common;

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::SeqCst},
};

use asyncagent_core::{conformance::Suite, *};
use axum::{
    Router,
    body::{Body, to_bytes},
    extract::Request,
    http::{Method, StatusCode},
    response::{IntoResponse, Response},
};
use common::*;
use futures::future::join_all;
use serde_json::Value;

#[derive(Clone, Copy, Debug)]
enum Fault {
    None,
    Refuse(StatusCode),
    ReplaceReply(StatusCode),
    BreakReply,
}

/// A proxy that counts requests, and spoils the first try of each run's creation.
async fn proxy(upstream: &str, fault: Fault) -> (String, Arc<AtomicUsize>) {
    let (upstream, requests, spoiled) = (
        upstream.to_owned(),
        Arc::new(AtomicUsize::new(0)),
        Arc::new(parking_lot::Mutex::new(Vec::new())),
    );
    let (counter, http) = (requests.clone(), reqwest::Client::new());
    let forward = move |request: Request| async move {
        counter.fetch_add(1, SeqCst);
        let (parts, body) = request.into_parts();
        let body = to_bytes(body, usize::MAX).await.unwrap();
        let mut now = Fault::None;
        if parts.method == Method::POST && parts.uri.path().ends_with("/runs") {
            let key = serde_json::from_slice::<Value>(&body).unwrap()["metadata"].take();
            if !spoiled.lock().contains(&key) {
                spoiled.lock().push(key);
                now = fault;
            }
        }
        if let Fault::Refuse(status) = now {
            return status.into_response();
        }
        let sent = http
            .request(parts.method, format!("{upstream}{}", parts.uri))
            .header("content-type", "application/json")
            .body(body);
        let reply = sent.send().await.unwrap();
        match now {
            Fault::ReplaceReply(status) => status.into_response(),
            Fault::BreakReply => {
                Response::new(Body::from_stream(futures::stream::iter([Err::<&str, _>(
                    std::io::Error::other("reset"),
                )])))
            }
            _ => (reply.status(), reply.bytes().await.unwrap()).into_response(),
        }
    };
    (serve(Router::new().fallback(forward)).await, requests)
}

async fn one_run_whatever_the_fault(url: &str, fault: Fault) {
    let client = connect(&proxy(url, fault).await.0, Protocol::Langgraph);
    let task = client.start(Launch::new(request("sleep: 600"))).await.unwrap();
    let task = task.with_run(client.update(&task, request("finish")).await.unwrap());
    assert_eq!(
        outcome(&*client, &task).await.result,
        Some("sleep: 600 | finish".into()),
        "{fault:?}"
    );
    let runs: Vec<Value> = reqwest::get(format!("{url}/threads/{}/runs", task.thread_id))
        .await
        .unwrap()
        .json()
        .await
        .unwrap();
    assert_eq!(runs.len(), 2, "{fault:?}");
}

async fn live_tasks_cost_one_request(url: &str) {
    let (proxied, requests) = proxy(url, Fault::None).await;
    let client = connect(&proxied, Protocol::Langgraph);
    let tasks = join_all(
        (0..12).map(|_| async { client.start(Launch::new(request("sleep: 600"))).await.unwrap() }),
    )
    .await;
    // The first batch finds out which options the server takes.
    client.check_many(&tasks).await;
    requests.store(0, SeqCst);
    assert!(
        client
            .check_many(&tasks)
            .await
            .iter()
            .all(|seen| seen.as_ref().unwrap().status == Status::Running)
    );
    assert_eq!(requests.load(SeqCst), 1);
    assert!(join_all(tasks.iter().map(|task| client.cancel(task))).await.iter().all(Result::is_ok));
}

async fn check_server(variable: &str) {
    let url = std::env::var(variable).unwrap();
    Suite::new(&*connect(&url, Protocol::Langgraph), "worker")
        .with_answer()
        .with_find()
        .with_search()
        .run()
        .await;
    let faults = [
        Fault::Refuse(StatusCode::TOO_MANY_REQUESTS),
        Fault::Refuse(StatusCode::BAD_GATEWAY),
        Fault::Refuse(StatusCode::SERVICE_UNAVAILABLE),
        Fault::ReplaceReply(StatusCode::SERVICE_UNAVAILABLE),
        Fault::ReplaceReply(StatusCode::GATEWAY_TIMEOUT),
        Fault::BreakReply,
    ];
    join_all(faults.map(|fault| one_run_whatever_the_fault(&url, fault))).await;
    live_tasks_cost_one_request(&url).await;
}

#[tokio::test]
#[ignore = "needs the real servers: cargo xtask test"]
async fn langgraph_dev() {
    check_server("INTEROP_LANGGRAPH_URL").await;
}

#[tokio::test]
#[ignore = "needs the real servers: cargo xtask test"]
async fn aegra() {
    check_server("INTEROP_AEGRA_URL").await;
}
