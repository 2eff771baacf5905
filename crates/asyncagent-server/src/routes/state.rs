//! A thread's state and history. Messages are only ever appended, so a checkpoint is a count of them.

use std::{pin::pin, sync::Arc};

use asyncagent_asgi_local::{Run, RunQuery, ServerError, Thread};
use asyncagent_core::{JsonMap, Question, Status, Uuid};
use axum::response::Response;
use futures::TryStreamExt;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::{
    api::App,
    error::{Refusal, Result},
    extract::{Body, Ids, Query, or_default, page_size, refuse_options},
    wire::{Time, Values, json_body, json_list, to_json},
};

/// The bits that make a count a well-formed UUID.
const VERSION_BITS: (u64, u64) = (0x8000, 1 << 63);

fn checkpoint(thread: &Thread, count: usize) -> Value {
    let id = Uuid::from_u64_pair(VERSION_BITS.0, VERSION_BITS.1 | count as u64);
    if count == 0 {
        Value::Null
    } else {
        json!({"checkpoint_id": id, "thread_id": thread.id, "checkpoint_ns": ""})
    }
}

fn count_of(before: &Value) -> Result<usize> {
    let id = [before, &before["checkpoint_id"], &before["configurable"]["checkpoint_id"]]
        .into_iter()
        .find_map(Value::as_str);
    let halves = id
        .and_then(|id| Uuid::try_parse(id).ok())
        .map(|id| id.as_u64_pair())
        .filter(|(high, _)| *high == VERSION_BITS.0);
    halves
        .map(|(_, low)| (low & !VERSION_BITS.1) as usize)
        .ok_or_else(|| Refusal::invalid("that is not a checkpoint of this thread"))
}

#[derive(Serialize)]
struct Snapshot<'a> {
    values: &'a Values,
    #[serde(flatten)]
    rest: Value,
}

/// The state after this many messages, which `run` wrote the last of.
fn snapshot(thread: &Thread, run: Option<&Arc<Run>>, values: &Values, count: usize) -> Vec<u8> {
    let is_latest = count == thread.message_count;
    let asked = thread.question().filter(|_| is_latest);
    let interrupts = asked.map(Question::for_langchain).unwrap_or_default();
    // A client keeps listening only while there is a next node.
    let next = match run.filter(|_| is_latest).map(|run| &run.status) {
        Some(Status::Success) if thread.standby => vec!["notices".into()],
        None | Some(Status::Success) => Vec::new(),
        Some(_) if values.next.is_empty() => {
            vec![if values.is_own() { "__start__" } else { "model" }.into()]
        }
        Some(_) => values.next.clone(),
    };
    let task = |(place, (name, run)): (usize, (&String, &Arc<Run>))| {
        let interrupts = if place == 0 { &interrupts[..] } else { &[] };
        json!({"id": run.id, "name": name, "path": [], "error": run.error, "interrupts": interrupts, "checkpoint": null, "state": null, "result": null})
    };
    let (own, parent) = (checkpoint(thread, count), checkpoint(thread, count.saturating_sub(1)));
    let rest = json!({
        "next": next,
        "tasks": Vec::from_iter(next.iter().zip(run.into_iter().cycle()).enumerate().map(task)),
        "interrupts": interrupts,
        "metadata": run.map(|run| json!({"run_id": run.id, "thread_id": thread.id, "graph_id": run.graph_id, "source": "loop", "step": count})),
        "created_at": run.map(|run| Time(run.updated_at)),
        "checkpoint_id": own["checkpoint_id"],
        "parent_checkpoint_id": parent["checkpoint_id"],
        "checkpoint": own,
        "parent_checkpoint": parent,
    });
    to_json(&Snapshot { values, rest })
}

pub async fn get(app: App, ids: Ids) -> Result<Response> {
    at(app, ids, Body(At::default())).await
}

#[derive(Default, Deserialize)]
pub struct At {
    #[serde(default, deserialize_with = "or_default")]
    checkpoint: JsonMap,
}

pub async fn at(app: App, ids: Ids, Body(At { checkpoint }): Body<At>) -> Result<Response> {
    let thread = app.server.thread(&ids.thread()).await?;
    if checkpoint.get("checkpoint_ns").and_then(Value::as_str).is_some_and(|it| !it.is_empty()) {
        return Err(Refusal::unsupported("checkpoint_ns"));
    }
    let named = ids.checkpoint_id.map(Value::from).or(checkpoint.get("checkpoint_id").cloned());
    let count = named.filter(|id| !id.is_null()).as_ref().map(count_of).transpose()?;
    let count = count.map_or(thread.message_count, |count| count.min(thread.message_count));
    let values = Values::load(&app.server, &thread, count).await?;
    if values.is_own() && count < thread.message_count {
        return Err(Refusal::invalid("only the latest checkpoint of this graph is kept"));
    }
    Ok(json_body(snapshot(&thread, thread.latest(), &values, count).into()))
}

#[derive(Deserialize)]
pub struct History {
    limit: Option<usize>,
    before: Option<Value>,
    metadata: Option<Value>,
}

pub async fn history_by_query(
    app: App,
    ids: Ids,
    Query(query): Query<History>,
) -> Result<Response> {
    history(app, ids, Body(query)).await
}

pub async fn history(app: App, ids: Ids, Body(query): Body<History>) -> Result<Response> {
    refuse_options(
        &JsonMap::from_iter([("metadata".into(), json!(query.metadata))]),
        "",
        &["metadata"],
    )?;
    let thread = app.server.thread(&ids.thread()).await?;
    let before = query.before.as_ref().map(count_of).transpose()?;
    let newest = before
        .map_or(thread.message_count, |before| before.saturating_sub(1).min(thread.message_count));
    let mut values = Values::load(&app.server, &thread, newest).await?;
    // Only the latest state of a graph that keeps its own is there.
    let oldest = if values.is_own() { thread.message_count } else { 1 };
    let counts = (oldest..=newest).rev().take(page_size(query.limit, 1)?);
    let runs = app.server.find_runs(&RunQuery::on(&thread.id)).await?.read();
    Ok(json_list::<ServerError>(async_stream::try_stream! {
        let (mut runs, mut wrote) = (pin!(runs), None::<Arc<Run>>);
        for count in counts {
            values.messages.truncate(count);
            let began_before = |run: &Arc<Run>| run.messages.as_ref().is_some_and(|own| own.start < count);
            while !wrote.as_ref().is_some_and(began_before) {
                let Some(earlier) = runs.try_next().await? else { break };
                wrote = Some(earlier);
            }
            let run = thread.latest().filter(|_| count == thread.message_count);
            yield snapshot(&thread, run.or(wrote.as_ref().filter(|run| began_before(run))), &values, count);
        }
    }))
}
