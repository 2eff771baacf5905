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
    http::{StatusCode, header},
    response::IntoResponse,
    routing::{MethodRouter, any, get, post},
};
use serde_json::{Value, json};
use tokio::time::timeout;

use crate::{
    api::{App, Settings},
    error::Refusal,
};

/// Every route. A test walks this table as one user, with another's ids.
pub fn table(settings: &Settings) -> Vec<(String, MethodRouter)> {
    let fixed = [
        ("/ok", get(async || Json(json!({"ok": true})))),
        ("/ready", get(ready)),
        ("/info", get(info)),
        ("/assistants/search", post(assistants::search)),
        ("/assistants/{graph}", get(assistants::get)),
        ("/assistants/{graph}/graph", get(assistants::drawing)),
        ("/assistants/{graph}/schemas", get(assistants::schemas)),
        ("/agents/search", post(assistants::search)),
        ("/agents/{graph}", get(assistants::get)),
        ("/agents/{graph}/schemas", get(assistants::schemas)),
        ("/threads", post(threads::create)),
        ("/threads/search", post(threads::search)),
        ("/threads/count", post(threads::count)),
        ("/threads/prune", post(threads::prune)),
        ("/threads/{thread_id}", get(threads::get).patch(threads::patch).delete(threads::delete)),
        (
            "/threads/{thread_id}/state",
            get(state::get)
                .post(async || Refusal::lacking("changing a thread's state from outside")),
        ),
        ("/threads/{thread_id}/state/checkpoint", post(state::at)),
        ("/threads/{thread_id}/state/{checkpoint_id}", get(state::at)),
        ("/threads/{thread_id}/commands", post(commands::command)),
        ("/threads/{thread_id}/stream/events", post(commands::events)),
        ("/assistants", post(async || Refusal::lacking("creating assistants"))),
        ("/store/{*rest}", any(async || Refusal::lacking("the key-value store"))),
        ("/threads/{thread_id}/history", get(state::history_by_query).post(state::history)),
        ("/threads/{thread_id}/runs", get(runs::list).post(runs::create)),
        ("/threads/{thread_id}/runs/{run_id}/join", get(attend::join)),
        ("/runs", post(runs::create)),
        ("/runs/search", post(runs::search)),
        ("/runs/{run_id}/wait", get(attend::join)),
        ("/tasks/{thread_id}/runs", get(overview::runs)),
        ("/tasks/search", post(overview::search)),
        ("/tasks/{thread_id}/messages", get(overview::messages)),
        ("/tasks/{thread_id}/runs/{run_id}/file", get(tasks::file)),
        ("/tasks/{thread_id}/runs/{run_id}/notes", get(tasks::notes)),
        ("/tasks/{thread_id}/workspace", post(tasks::review)),
        ("/tasks/check", post(tasks::check)),
        ("/tasks/changes", get(tasks::changes)),
        ("/tasks/{thread_id}/cancel", post(tasks::cancel)),
    ];
    let mut table = Vec::from(fixed.map(|(path, route)| (path.to_owned(), route)));
    for runs in ["/threads/{thread_id}/runs", "/runs"] {
        table.extend([
            (format!("{runs}/crons"), any(async || Refusal::lacking("crons"))),
            (format!("{runs}/crons/{{*rest}}"), any(async || Refusal::lacking("crons"))),
            (format!("{runs}/wait"), post(attend::create_and_wait)),
            (format!("{runs}/stream"), post(attend::create_and_stream)),
            (format!("{runs}/{{run_id}}"), get(runs::get).delete(runs::delete)),
            (format!("{runs}/{{run_id}}/stream"), get(attend::rejoin)),
            (format!("{runs}/{{run_id}}/cancel"), post(runs::cancel)),
        ]);
    }
    #[cfg(feature = "a2a")]
    table.extend([
        ("/a2a/{graph}".into(), post(crate::a2a::call)),
        ("/a2a/{graph}/".into(), post(crate::a2a::call)),
        ("/a2a/{graph}/.well-known/agent-card.json".into(), get(crate::a2a::card)),
    ]);
    table.extend(settings.metrics.as_ref().map(|_| ("/metrics".into(), get(metrics))));
    table
}

pub fn router(settings: &Settings) -> Router {
    let router = table(settings)
        .into_iter()
        .fold(Router::new(), |router, (path, route)| router.route(&path, route));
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
async fn ready(app: App) -> Result<Json<Value>, Refusal> {
    let unready = |_| {
        Refusal::new(
            StatusCode::SERVICE_UNAVAILABLE,
            "the store can't be reached, or the server is stopping or has failed",
        )
    };
    app.server.ready().await.map(|()| Json(json!({"ok": true}))).map_err(unready)
}

async fn metrics(app: App) -> Result<impl IntoResponse, Refusal> {
    app.server.require_operator("read the metrics")?;
    // The counters matter most while the store is down, so they don't wait for it.
    let _ = timeout(Duration::from_secs(3), app.server.measure()).await;
    let text = app.settings.metrics.as_ref().map(|render| render()).unwrap_or_default();
    Ok(([(header::CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")], text))
}
