//! Threads at a glance, and their messages a page at a time: what a view of many tasks needs.

use std::sync::Arc;

use asyncagent_asgi_local::{Run, RunQuery, Server, ServerError, Thread};
use asyncagent_core::{Launch, Lineage, Message, Question, keep_ends};
use axum::response::Response;
use futures::TryStreamExt;
use serde::Deserialize;
use serde_json::{Value, json};

use super::threads::Search;
use crate::{
    api::App,
    error::Result,
    extract::{Body, Ids, Query, page_size},
    wire::{Full, json_body, json_list, to_json},
};

/// The most summaries in one reply.
const MAX_SUMMARIES: usize = 20_000;

/// The bytes of an activity, an error or a queued message that are given.
const EXCERPT: usize = 2_000;

fn excerpt(text: &str, bytes: usize) -> &str {
    &text[..text.floor_char_boundary(bytes)]
}

fn run_summary(run: &Run) -> Value {
    json!({
        "run_id": run.id,
        "graph_id": run.graph_id,
        "status": run.status,
        "created_at": run.created_at,
        "started_at": run.started_at,
        "updated_at": run.updated_at,
        "steps": run.steps,
        "activity": run.activity.as_deref().map(|text| excerpt(text, EXCERPT)),
        "error": run.error.as_deref().map(|text| keep_ends(text, EXCERPT)),
        "question": run.open_question(),
        "question_text": run.open_question().map(Question::text),
        "approval": run.open_question().and_then(Question::approval),
        "for_supervisor": run.open_question().is_some_and(Question::is_for_supervisor),
    })
}

async fn summary(server: &Server, thread: &Thread) -> Result<Vec<u8>, ServerError> {
    let text = |key| thread.metadata.get(key).and_then(Value::as_str);
    let first = match text(Launch::DESCRIPTION) {
        Some(_) => None,
        None => match server.messages(&thread.id, 0..thread.message_count.min(1)).await {
            Err(ServerError::Damaged(_)) => None,
            first => first?.pop(),
        },
    };
    let first = first.as_ref().map(Message::text).unwrap_or_default();
    Ok(to_json(&json!({
        "thread_id": thread.id,
        "owner": thread.user,
        "parent_thread_id": thread.parent(),
        "subagent_name": text(Lineage::SUBAGENT),
        "description": text(Launch::DESCRIPTION).unwrap_or(excerpt(&first, 200)),
        "created_at": thread.created_at,
        "message_count": thread.message_count,
        "standby": thread.standby,
        "usage": thread.usage,
        "run": thread.latest().map(|run| run_summary(run)),
    })))
}

pub async fn search(app: App, Body(body): Body<Search>) -> Result<Response> {
    let threads = app.server.find(&body.into_query(MAX_SUMMARIES)?).await?;
    let summarise = move |thread: Arc<Thread>| {
        let server = app.server.clone();
        async move { summary(&server, &thread).await }
    };
    Ok(json_list(threads.read().map_ok(summarise).try_buffered(4)))
}

#[derive(Deserialize)]
pub struct Window {
    #[serde(default)]
    offset: usize,
    limit: Option<usize>,
}

pub async fn messages(app: App, ids: Ids, Query(window): Query<Window>) -> Result<Response> {
    let thread = app.server.thread(&ids.thread()).await?;
    let end = window.offset.saturating_add(page_size(window.limit, 100)?).min(thread.message_count);
    let messages = app.server.messages(&thread.id, window.offset..end).await?;
    let full = |(position, message)| Full { thread_id: &thread.id, position, message };
    let messages: Vec<_> = (window.offset..end).zip(&messages).map(full).collect();
    let draft = thread.current.as_ref().and_then(|run| {
        app.server.draft(run, |draft| (draft.position == end).then(|| draft.text.clone()))?
    });
    let queued = thread.queue.iter().filter_map(|(_, input)| input.last());
    let queued: Vec<_> =
        queued.map(|message| excerpt(&message.text(), EXCERPT).to_owned()).collect();
    let queued_runs =
        thread.queue.iter().filter(|(_, input)| !input.is_empty()).map(|(run, _)| &run.id);
    let page = json!({"messages": messages, "draft": draft, "queued": queued, "queued_runs": Vec::from_iter(queued_runs)});
    Ok(json_body(to_json(&page).into()))
}

pub async fn runs(app: App, ids: Ids, Query(window): Query<Window>) -> Result<Response> {
    let thread = app.server.thread(&ids.thread()).await?;
    let (offset, limit) = (window.offset, Some(page_size(window.limit, 100)?));
    let runs = app.server.runs(&RunQuery { offset, limit, ..RunQuery::on(&thread.id) }).await?;
    let show = |(place, run): (usize, &Arc<Run>)| {
        let mut shown = run_summary(run);
        (shown["messages"], shown["notes"]) = (json!(run.messages), run.note_count().into());
        shown["goes_on"] = runs[..place].iter().any(|later| run.is_taken_over_by(later)).into();
        shown
    };
    Ok(json_body(to_json(&Vec::from_iter(runs.iter().enumerate().map(show))).into()))
}
