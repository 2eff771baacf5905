//! Each graph is one assistant, or in the open specification one agent.

use asyncagent_asgi_local::{Aspect, assistant_id};
use asyncagent_core::{JsonMap, Timestamp, Uuid};
use axum::Json;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::{
    api::App,
    error::{Refusal, Result},
    extract::{Body, Ids, Query, or_default, page_size},
    wire::Time,
};

/// The graph that an assistant's id or a graph's own id stands for.
pub async fn graph_for(api: &App, id: String) -> Result<String> {
    let Ok(wanted) = Uuid::try_parse(&id) else { return Ok(id) };
    let graph = api
        .server
        .all_graph_ids()
        .await?
        .into_iter()
        .find(|graph| assistant_id(graph) == wanted || *graph == id);
    graph.ok_or_else(|| Refusal::not_found(format!("assistant {id} was not found")))
}

fn describe(graph: &str) -> Value {
    json!({
        "assistant_id": assistant_id(graph), "agent_id": graph, "graph_id": graph, "name": graph, "description": "",
        "config": {}, "context": {}, "metadata": {"created_by": "system"}, "version": 1,
        "created_at": Time(Timestamp::UNIX_EPOCH), "updated_at": Time(Timestamp::UNIX_EPOCH),
        "capabilities": {"ap.io.messages": true, "ap.io.streaming": true},
    })
}

pub async fn named(api: &App, ids: Ids) -> Result<String> {
    let graph = graph_for(api, ids.graph.unwrap_or_default()).await?;
    match api.server.graph_ids().contains(&graph)
        || api.server.all_graph_ids().await?.contains(&graph)
    {
        true => Ok(graph),
        false => Err(Refusal::not_found(format!("assistant {graph} was not found"))),
    }
}

pub async fn get(app: App, ids: Ids) -> Result<Json<Value>> {
    Ok(Json(describe(&named(&app, ids).await?)))
}

pub async fn schemas(app: App, ids: Ids) -> Result<Json<Value>> {
    let graph = named(&app, ids).await?;
    let plain = json!({"type": "object", "properties": {"messages": {"type": "array", "items": {"type": "object"}}}});
    let own = app.server.describe(&graph, Aspect::Schemas).await?;
    let mut schemas = own.unwrap_or_else(|| json!({"input_schema": plain, "output_schema": plain}));
    (schemas["agent_id"], schemas["graph_id"]) = (json!(graph), json!(graph));
    schemas["state_schema"] = schemas["output_schema"].clone();
    Ok(Json(schemas))
}

#[derive(Deserialize)]
pub struct Depth {
    xray: Option<String>,
}

pub async fn drawing(
    app: App,
    ids: Ids,
    Query(Depth { xray }): Query<Depth>,
) -> Result<Json<Value>> {
    let depth = xray.map_or(0, |it| {
        it.parse().unwrap_or(if it.eq_ignore_ascii_case("true") { 100 } else { 0 })
    });
    let own = app.server.describe(&named(&app, ids).await?, Aspect::Drawing(depth)).await?;
    let nodes = ["__start__", "model", "__end__"];
    Ok(Json(own.unwrap_or_else(|| {
        json!({
            "nodes": nodes.map(|id| json!({"id": id, "type": "runnable", "data": {"name": id}})),
            "edges": Vec::from_iter(nodes.windows(2).map(|pair| json!({"source": pair[0], "target": pair[1]}))),
        })
    })))
}

#[derive(Deserialize)]
pub struct Search {
    graph_id: Option<String>,
    name: Option<String>,
    #[serde(default, deserialize_with = "or_default")]
    metadata: JsonMap,
    limit: Option<usize>,
    offset: Option<usize>,
}

pub async fn search(app: App, Body(search): Body<Search>) -> Result<Json<Vec<Value>>> {
    let name = search.name.unwrap_or_default().to_lowercase();
    let graphs = app.server.all_graph_ids().await?.into_iter();
    let graphs = graphs.filter(|graph| {
        search.graph_id.as_ref().is_none_or(|id| id == graph)
            && graph.to_lowercase().contains(&name)
    });
    let found = graphs.map(|graph| describe(&graph)).filter(|found| {
        search.metadata.iter().all(|(key, value)| found["metadata"][key] == *value)
    });
    Ok(Json(found.skip(search.offset.unwrap_or(0)).take(page_size(search.limit, 10)?).collect()))
}
