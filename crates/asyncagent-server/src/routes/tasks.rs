//! Our additions, which `/info` announces as `task_api`.

use asyncagent_asgi_local::ServerError;
use asyncagent_core::{Review, RunId, ThreadId};
use axum::{
    body::Bytes,
    http::{HeaderMap, StatusCode, header},
    response::{IntoResponse, Response, sse::Event},
};
use serde::Deserialize;
use serde_json::json;

use crate::{
    api::App,
    error::{Refusal, Result},
    extract::{Body, Ids, MAX_PAGE, Query, flag},
    stream::sse,
    wire::{json_body, to_json},
};

/// Once a reply is this large, the remaining runs are left for the next request.
const ENOUGH_BYTES: usize = 8 << 20;

#[derive(Deserialize)]
pub struct Named {
    thread_id: ThreadId,
    run_id: RunId,
}

/// An observation of each run in order, or null for one that isn't here.
pub async fn check(app: App, Body(runs): Body<Vec<Named>>) -> Result<Response> {
    if runs.len() > MAX_PAGE {
        return Err(Refusal::invalid(format!("at most {MAX_PAGE} runs can be checked at once")));
    }
    let mut reply = b"[".to_vec();
    for Named { thread_id, run_id } in runs {
        let seen = match app.server.check(&thread_id, &run_id).await {
            Err(ServerError::NoThread(_) | ServerError::NoRun(_)) => None,
            seen => Some(seen?),
        };
        reply.extend((reply.len() > 1).then_some(b','));
        reply.extend(to_json(&seen));
        if reply.len() > ENOUGH_BYTES {
            break;
        }
    }
    reply.push(b']');
    Ok(json_body(reply.into()))
}

#[derive(Deserialize)]
pub struct Reach {
    #[serde(default, deserialize_with = "flag")]
    tree: bool,
}

pub async fn cancel(app: App, ids: Ids, Query(reach): Query<Reach>) -> Result<StatusCode> {
    match reach.tree {
        true => app.server.cancel_tree(&ids.thread()).await?,
        false => app.server.cancel_thread(&ids.thread()).await?,
    }
    Ok(StatusCode::NO_CONTENT)
}

#[derive(Deserialize)]
pub struct FileName {
    name: String,
}

pub async fn file(app: App, ids: Ids, Query(file): Query<FileName>) -> Result<Response> {
    let run = app.server.run(&ids.thread(), &ids.run()).await?;
    Ok(download(Bytes::from_owner(app.server.read_file(&run, &file.name).await?)))
}

#[derive(Deserialize)]
pub struct Action {
    action: Review,
}

pub async fn review(app: App, ids: Ids, Query(asked): Query<Action>) -> Result<Response> {
    Ok(download(app.server.review(&ids.thread(), asked.action).await?.into()))
}

/// A browser must never take a subagent's file for one of our pages.
fn download(bytes: Bytes) -> Response {
    let headers = [
        (header::CONTENT_TYPE, "application/octet-stream"),
        (header::CONTENT_DISPOSITION, "attachment"),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
    ];
    (headers, bytes).into_response()
}

#[derive(Deserialize)]
pub struct Offset {
    #[serde(default)]
    offset: usize,
}

pub async fn notes(app: App, ids: Ids, Query(from): Query<Offset>) -> Result<Response> {
    let run = app.server.run(&ids.thread(), &ids.run()).await?;
    Ok(json_body(to_json(&app.server.notes(&run, from.offset).await?).into()))
}

#[derive(Deserialize)]
pub struct Filter {
    /// Leaves out `pending` and `running`, unless the run has sent notes.
    #[serde(default, deserialize_with = "flag")]
    outcomes: bool,
}

pub async fn changes(app: App, headers: HeaderMap, Query(filter): Query<Filter>) -> Response {
    // An id that isn't from this process leads to a `reset`, like one that is too old.
    let after = headers
        .get("last-event-id")
        .map(|id| id.to_str().ok().and_then(|id| id.parse().ok()).unwrap_or_default());
    let mut changes = app.server.changes(after).with_deletions();
    sse(async_stream::stream! {
        yield Ok(Event::default().id(changes.cursor().to_string()).comment("ready"));
        while !app.server.is_stopping() {
            let event = match changes.next().await {
                Some(change) if filter.outcomes && (change.is_deletion || !change.is_news()) => continue,
                Some(change) if change.is_deletion => {
                    Event::default().event("deleted").data(json!({"thread_id": change.thread_id}).to_string())
                }
                Some(change) => Event::default().event("status").data(json!(change).to_string()),
                None => Event::default().event("reset").data("{}"),
            };
            yield Ok(event.id(changes.cursor().to_string()));
        }
    })
}
