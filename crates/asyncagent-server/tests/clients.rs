//! Our own clients against the router, and the open specification's schemas against both.

mod common;

use std::sync::{
    Arc, LazyLock,
    atomic::{AtomicUsize, Ordering::SeqCst},
};

use asyncagent_core::{conformance::Suite, *};
use asyncagent_http::Clients;
use axum::{
    Router,
    body::to_bytes,
    extract::{MatchedPath, Request},
    middleware::{Next, from_fn},
    response::Response,
};
use common::*;
use futures::StreamExt;
use serde_json::{Value, json};

fn connect(url: &str, protocol: Protocol) -> Arc<dyn Client> {
    Clients::default()
        .connect(&AsyncSubAgent::new("w", "Works.", "worker").with_url(url).with_protocol(protocol))
        .unwrap()
}

#[tokio::test]
async fn the_langgraph_client_conforms_on_a_router_mounted_under_a_prefix() {
    let served = serve_as(|api| Router::new().nest("/{tenant}/agents", api.router())).await;
    let client = connect(&format!("{}/acme/agents", served.url), Protocol::Langgraph);
    assert_eq!(client.features().await, Ok(Features::NATIVE));
    Suite::new(&*client, "worker").with_answer().with_find().with_search().run().await;
}

fn assert_fits(pointer: &str, instance: &Value) {
    static SPECIFICATION: LazyLock<Value> = LazyLock::new(|| {
        let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../../interop/agent-protocol-0.1.6.json");
        let mut specification: Value =
            serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap();
        // By a slip, the request's schema requires the fields of the reply.
        specification["components"]["schemas"]["RunStream"]["allOf"][1]["required"] = json!([]);
        specification
    });
    let schema = SPECIFICATION
        .pointer(pointer)
        .unwrap_or_else(|| panic!("the specification has no {pointer}"));
    let schema = with(schema.clone(), json!({"components": SPECIFICATION["components"]}));
    let validator = jsonschema::options().should_validate_formats(true).build(&schema).unwrap();
    assert_eq!(
        validator.iter_errors(instance).map(|error| error.to_string()).collect::<Vec<_>>(),
        [""; 0],
        "{pointer}"
    );
}

async fn check_schemas(route: MatchedPath, request: Request, next: Next) -> Response {
    let route = route.as_str().replace("{graph}", "{agent_id}").replace('/', "~1");
    let operation = format!("/paths/{route}/{}", request.method().as_str().to_lowercase());
    let (parts, body) = request.into_parts();
    let body = to_bytes(body, usize::MAX).await.unwrap();
    if !body.is_empty() {
        assert_fits(
            &format!("{operation}/requestBody/content/application~1json/schema"),
            &serde_json::from_slice(&body).unwrap(),
        );
    }
    let (parts, body) = next.run(Request::from_parts(parts, body.into())).await.into_parts();
    let body = to_bytes(body, usize::MAX).await.unwrap();
    if let Ok(mut reply) = serde_json::from_slice::<Value>(&body) {
        // A thread with no values has `null` there, as on LangGraph Server.
        reply
            .as_object_mut()
            .into_iter()
            .for_each(|fields| fields.retain(|key, value| key != "values" || !value.is_null()));
        assert_fits(
            &format!(
                "{operation}/responses/{}/content/application~1json/schema",
                parts.status.as_u16()
            ),
            &reply,
        );
    }
    CHECKED.fetch_add(1, SeqCst);
    Response::from_parts(parts, body.into())
}

static CHECKED: AtomicUsize = AtomicUsize::new(0);

#[tokio::test]
async fn the_agent_protocol_client_conforms_and_both_sides_fit_the_schemas() {
    // A panic in a handler would only look like a fault to retry.
    static FAILED: AtomicUsize = AtomicUsize::new(0);
    let guarded = |route, request, next| async {
        tokio::spawn(check_schemas(route, request, next))
            .await
            .inspect_err(|_| _ = FAILED.fetch_add(1, SeqCst))
            .unwrap()
    };
    let served = serve_as(|api| api.router().route_layer(from_fn(guarded))).await;
    Suite::new(&*connect(&served.url, Protocol::AgentProtocol), "worker")
        .with_find()
        .with_search()
        .run()
        .await;
    assert!(CHECKED.load(SeqCst) > 50 && FAILED.load(SeqCst) == 0);
}

#[tokio::test]
async fn a_thousand_tasks_take_one_request_to_check_and_one_stream_to_watch() {
    static REQUESTS: AtomicUsize = AtomicUsize::new(0);
    let count = |request, next: Next| {
        REQUESTS.fetch_add(1, SeqCst);
        next.run(request)
    };
    let served = serve_as(|api| api.router().layer(from_fn(count))).await;
    let (local, client) = (served.server.client(), connect(&served.url, Protocol::Langgraph));
    let mut tasks = Vec::new();
    for _ in 0..1000 {
        tasks.push(
            local
                .start(Launch::new(RunRequest::new("worker", vec![Message::human("sleep: 600")])))
                .await
                .unwrap(),
        );
    }
    let mut hints = client.watch().await.unwrap().unwrap();
    assert!(
        client
            .check_many(&tasks)
            .await
            .iter()
            .all(|seen| seen.as_ref().unwrap().status == Status::Running)
    );
    local.cancel(&tasks[7]).await.unwrap();
    assert_eq!(hints.next().await, Some(Hint::Task(tasks[7].task_id.clone())));
    // The third is `/info`.
    assert_eq!(REQUESTS.load(SeqCst), 3);
}
