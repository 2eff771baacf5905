//! The table of routes. The two dialects share the threads, and `POST /runs` tells them apart by
//! whether the body has an `assistant_id`.

pub mod assistants;
mod attend;
mod commands;
mod overview;
mod runs;
mod state;
mod tasks;
mod threads;

use std::time::Duration;

use axum::{
    Json, Router,
    extract::State,
    http::{StatusCode, header},
    response::IntoResponse,
    routing::{any, get, post},
};
use serde_json::{Value, json};
use tokio::time::timeout;

use crate::{api::App, error::Refusal};

pub fn all() -> Router<App> {
    let mut router = Router::new()
        .route("/ok", get(async || Json(json!({"ok": true}))))
        .route("/ready", get(ready))
        .route("/info", get(info))
        .route("/assistants/search", post(assistants::search))
        .route("/assistants/{graph}", get(assistants::get))
        .route("/assistants/{graph}/graph", get(assistants::drawing))
        .route("/assistants/{graph}/schemas", get(assistants::schemas))
        .route("/agents/search", post(assistants::search))
        .route("/agents/{graph}", get(assistants::get))
        .route("/agents/{graph}/schemas", get(assistants::schemas))
        .route("/threads", post(threads::create))
        .route("/threads/search", post(threads::search))
        .route("/threads/count", post(threads::count))
        .route("/threads/prune", post(threads::prune))
        .route(
            "/threads/{thread_id}",
            get(threads::get).patch(threads::patch).delete(threads::delete),
        )
        .route(
            "/threads/{thread_id}/state",
            get(state::get)
                .post(async || Refusal::lacking("changing a thread's state from outside")),
        )
        .route("/threads/{thread_id}/state/checkpoint", post(state::at))
        .route("/threads/{thread_id}/state/{checkpoint_id}", get(state::at))
        .route("/threads/{thread_id}/commands", post(commands::command))
        .route("/threads/{thread_id}/stream/events", post(commands::events))
        .route("/assistants", post(async || Refusal::lacking("creating assistants")))
        .route("/store/{*rest}", any(async || Refusal::lacking("the key-value store")))
        .route("/threads/{thread_id}/history", get(state::history_by_query).post(state::history))
        .route("/threads/{thread_id}/runs", get(runs::list).post(runs::create))
        .route("/threads/{thread_id}/runs/{run_id}/join", get(attend::join))
        .route("/runs", post(runs::create))
        .route("/runs/search", post(runs::search))
        .route("/runs/{run_id}/wait", get(attend::join))
        .route("/tasks/search", post(overview::search))
        .route("/tasks/{thread_id}/messages", get(overview::messages))
        .route("/tasks/{thread_id}/runs/{run_id}/file", get(tasks::file))
        .route("/tasks/{thread_id}/runs/{run_id}/notes", get(tasks::notes))
        .route("/tasks/{thread_id}/workspace", post(tasks::review))
        .route("/tasks/check", post(tasks::check))
        .route("/tasks/changes", get(tasks::changes))
        .route("/tasks/{thread_id}/cancel", post(tasks::cancel));
    for runs in ["/threads/{thread_id}/runs", "/runs"] {
        router = router
            .route(&format!("{runs}/crons"), any(async || Refusal::lacking("crons")))
            .route(&format!("{runs}/crons/{{*rest}}"), any(async || Refusal::lacking("crons")))
            .route(&format!("{runs}/wait"), post(attend::create_and_wait))
            .route(&format!("{runs}/stream"), post(attend::create_and_stream))
            .route(&format!("{runs}/{{run_id}}"), get(runs::get).delete(runs::delete))
            .route(&format!("{runs}/{{run_id}}/stream"), get(attend::rejoin))
            .route(&format!("{runs}/{{run_id}}/cancel"), post(runs::cancel));
    }
    router.method_not_allowed_fallback(async || {
        Refusal::new(StatusCode::METHOD_NOT_ALLOWED, "this route doesn't support that method")
    })
}

async fn info() -> Json<Value> {
    Json(json!({
        "name": "asyncagent",
        "version": env!("CARGO_PKG_VERSION"),
        "flags": {"assistants": true, "crons": false, "langsmith": false, "idempotent_runs": true, "task_api": true, "steer_and_retry": true},
    }))
}

/// It needs no key, so it doesn't say why.
async fn ready(State(app): State<App>) -> Result<Json<Value>, Refusal> {
    let unready = |_| {
        Refusal::new(
            StatusCode::SERVICE_UNAVAILABLE,
            "the store can't be reached, or the server is stopping or has failed",
        )
    };
    app.server.ready().await.map(|()| Json(json!({"ok": true}))).map_err(unready)
}

pub async fn metrics(State(app): State<App>) -> impl IntoResponse {
    // The counters matter most while the store is down, so they don't wait for it.
    let _ = timeout(Duration::from_secs(3), app.server.measure()).await;
    let text = app.metrics.as_ref().map(|render| render()).unwrap_or_default();
    ([(header::CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")], text)
}
