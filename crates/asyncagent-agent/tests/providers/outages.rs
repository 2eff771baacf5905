//! Outages and rate limits, on paused time, against a server on the test's own runtime.

use std::{convert::Infallible, sync::Arc, time::Duration};

use asyncagent_agent::Agent;
use asyncagent_asgi_local::{NewRun, Run, RunContext, Server, store::MemoryStore};
use asyncagent_core::{AsyncSubAgent, Status, ThreadId};
use asyncagent_middleware::Middleware;
use axum::{
    Json, Router,
    body::Body,
    http::StatusCode,
    response::{IntoResponse, Response},
};
use futures::{StreamExt, future::join_all};
use parking_lot::Mutex;
use tokio::{sync::Semaphore, time::Instant};

use crate::*;

async fn pass(seconds: u64) {
    tokio::time::sleep(Duration::from_secs(seconds)).await;
}

struct Endpoint {
    model: Provider,
    /// The second at which each request came.
    requests: Arc<Mutex<Vec<u64>>>,
}

/// Serves what `answer` makes of the second and the last message's text.
async fn serve<F: Future<Output = Response> + Send + 'static>(
    answer: impl Fn(u64, String) -> F + Clone + Send + Sync + 'static,
) -> Endpoint {
    let (began, requests) = (Instant::now(), Arc::new(Mutex::new(Vec::new())));
    let log = requests.clone();
    let handler = move |Json(body): Json<Value>| {
        let second = began.elapsed().as_secs();
        log.lock().push(second);
        let last = &body["messages"].as_array().unwrap().last().unwrap()["content"];
        answer(second, last.as_str().unwrap().into())
    };
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let model = provider("openai:m", &format!("http://{}", listener.local_addr().unwrap()));
    tokio::spawn(async { axum::serve(listener, Router::new().fallback(handler)).await });
    // Paused time jumps to the next timer whenever a socket is waited on. This keeps jumps short.
    tokio::spawn(async {
        loop {
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
    });
    Endpoint { model, requests }
}

fn events(body: Body) -> Response {
    ([("content-type", "text/event-stream")], body).into_response()
}

fn reply(last: &str) -> Response {
    let call = json!({"name": "start_async_task", "arguments": r#"{"description": "job"}"#});
    let delta = match last {
        "delegate" => json!({"tool_calls": [{"index": 0, "id": "c", "function": call}]}),
        _ => json!({"content": format!("heard {last}")}),
    };
    events(
        format!(
            "data: {}\n\ndata: [DONE]\n\n",
            json!({"choices": [{"delta": delta, "finish_reason": "stop"}]})
        )
        .into(),
    )
}

fn status(code: u16) -> Response {
    (StatusCode::from_u16(code).unwrap(), "no").into_response()
}

async fn finish(server: &Server, thread: &ThreadId, run: NewRun) -> Arc<Run> {
    let run = server.create_run(thread, run.creating_thread()).await.unwrap();
    server.join(thread, &run.id).await.unwrap()
}

async fn run_tasks(agent: Agent, count: usize) -> Vec<Arc<Run>> {
    let server = Server::start().await;
    server.register("agent", agent);
    let task = async |_| {
        finish(&server, &ThreadId::generate(), NewRun::new("agent", [Message::human("Hi")])).await
    };
    join_all((0..count).map(task)).await
}

#[tokio::test(start_paused = true)]
async fn two_hundred_tasks_outlast_a_rate_limit_without_hammering() {
    let endpoint =
        serve(async |second, last| if second < 95 { status(429) } else { reply(&last) }).await;
    let runs = run_tasks(Agent::new(endpoint.model), 200).await;
    assert!(runs.iter().all(|run| run.status == Status::Success));
    let requests = endpoint.requests.lock();
    assert!(requests.len() < 420, "{} requests", requests.len());
    assert!(requests.iter().all(|second| *second < 95 + 30 + 10));
}

#[tokio::test(start_paused = true)]
async fn tasks_settle_at_the_number_of_calls_that_the_provider_serves() {
    let slots = Arc::new(Semaphore::new(4));
    let endpoint = serve(move |_, last| {
        let slot = slots.clone().try_acquire_owned();
        async move {
            let Ok(_slot) = slot else {
                return ([("retry-after", "1")], status(429)).into_response();
            };
            pass(5).await;
            reply(&last)
        }
    })
    .await;
    let began = Instant::now();
    let runs = run_tasks(Agent::new(endpoint.model), 64).await;
    assert!(runs.iter().all(|run| run.status == Status::Success));
    // The first 60 refusals are of calls that went out together. At best it takes 80 seconds.
    assert!(endpoint.requests.lock().len() <= 64 + 60 + 10, "{:?}", endpoint.requests);
    assert!(began.elapsed() < Duration::from_secs(100));
}

#[tokio::test(start_paused = true)]
async fn a_pause_that_the_provider_names_in_its_body_is_kept() {
    let named = r#"{"error": {"details": [{"retryDelay": "45.5s"}]}}"#;
    let refusal = move || (StatusCode::TOO_MANY_REQUESTS, named).into_response();
    let endpoint =
        serve(
            move |second, last| async move { if second < 45 { refusal() } else { reply(&last) } },
        )
        .await;
    assert_eq!(run_tasks(Agent::new(endpoint.model), 1).await[0].status, Status::Success);
    assert_eq!(*endpoint.requests.lock(), [0, 45]);
}

#[tokio::test(start_paused = true)]
async fn a_task_says_what_it_waits_for_until_retry_for_is_over() {
    for code in [429, 500] {
        let endpoint = serve(move |_, _| async move { status(code) }).await;
        let (server, began) = (Server::start().await, Instant::now());
        server
            .register("agent", Agent::new(endpoint.model).with_retry_for(Duration::from_secs(300)));
        let threads = ["a", "b", "c"].map(ThreadId::from);
        let run = |thread| finish(&server, thread, NewRun::new("agent", [Message::human("Hi")]));
        let (runs, ()) = tokio::join!(join_all(threads.iter().map(run)), async {
            pass(100).await;
            let activity =
                server.thread(&threads[2]).await.unwrap().latest().unwrap().activity.clone();
            assert_says(&activity.unwrap(), &format!("waiting for its model: it answered {code}"));
        });
        assert!(runs.iter().all(|run| run.error.as_ref().unwrap().contains(&code.to_string())));
        assert!((300..305).contains(&began.elapsed().as_secs()));
        assert!(endpoint.requests.lock().windows(2).all(|pair| pair[1] - pair[0] <= 31));
    }
}

#[tokio::test(start_paused = true)]
async fn a_stream_of_comments_times_out_and_is_asked_for_again() {
    let endpoint = serve(async |second, last| {
        let comments = futures::stream::repeat(()).then(async |()| {
            pass(10).await;
            Ok::<_, Infallible>(": still here\n\n")
        });
        if second == 0 { events(Body::from_stream(comments)) } else { reply(&last) }
    })
    .await;
    assert_eq!(run_tasks(Agent::new(endpoint.model), 1).await[0].status, Status::Success);
    assert!((600..603).contains(&endpoint.requests.lock()[1]));
}

/// A supervisor, whose one task takes ten seconds.
async fn boot(store: &MemoryStore, model: &Provider) -> Server {
    let server = Server::builder().store(store.reopen()).start().await.unwrap();
    server.register("worker", async |_: RunContext| {
        pass(10).await;
        Ok("THE RESULT")
    });
    let subagents =
        Middleware::builder().subagent(AsyncSubAgent::new("worker", "Works.", "worker"));
    server.register(
        "boss",
        Agent::new(model.clone()).with_subagents(subagents.local(server.client()).build().unwrap()),
    );
    server
}

async fn say(server: &Server, text: &str) -> Arc<Run> {
    finish(server, &"chat".into(), NewRun::new("boss", [Message::human(text)])).await
}

async fn times_heard(server: &Server) -> usize {
    let messages = server.messages(&"chat".into(), 0..usize::MAX).await.unwrap();
    messages
        .iter()
        .filter(|message| message.is_reply() && message.text().contains("THE RESULT"))
        .count()
}

#[tokio::test(start_paused = true)]
async fn a_wake_outlasts_an_outage_and_a_restart_and_never_holds_up_the_person() {
    let endpoint = serve(
        async |second, last| if (5..200).contains(&second) { status(529) } else { reply(&last) },
    )
    .await;
    let store = MemoryStore::new();
    let server = boot(&store, &endpoint.model).await;
    say(&server, "delegate").await;
    pass(20).await;

    let began = Instant::now();
    let error = say(&server, "anything new?").await.error.clone().unwrap();
    assert_eq!(
        error.replace("61 s", "60 s"),
        "the model openai:m failed: it answered 529 for 60 s: no"
    );
    assert!(began.elapsed() < Duration::from_secs(65));
    pass(30).await;
    server.crash().await;
    let server = boot(&store, &endpoint.model).await;
    pass(150).await;
    assert_eq!(times_heard(&server).await, 1);
    assert!(!server.thread(&"chat".into()).await.unwrap().standby);
}

#[tokio::test(start_paused = true)]
async fn a_wake_with_a_bad_key_costs_little_and_is_heard_after_a_restart() {
    let endpoint = serve(
        async |second, last| if (5..1_500).contains(&second) { status(401) } else { reply(&last) },
    )
    .await;
    let store = MemoryStore::new();
    let server = boot(&store, &endpoint.model).await;
    say(&server, "delegate").await;
    pass(1_500).await;
    assert_eq!(endpoint.requests.lock().len(), 2 + 9);
    assert_eq!(times_heard(&server).await, 0);
    server.shutdown().await;
    let server = boot(&store, &endpoint.model).await;
    pass(5).await;
    assert_eq!(times_heard(&server).await, 1);
}
