use std::time::Duration;

use asyncagent_asgi_local::{SortBy, ThreadQuery, ThreadStatus};
use asyncagent_core::{JsonMap, ThreadId};
use axum::{Json, http::StatusCode, response::Response};
use futures::TryStreamExt;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::{
    api::App,
    error::{Refusal, Result},
    extract::{Body, Ids, MAX_PAGE, canonical, or_default, page_size_up_to, refuse_options},
    ids::require_choosable,
    wire::{ThreadJson, json_list, to_json},
};

#[derive(Deserialize)]
pub struct Write {
    thread_id: Option<String>,
    #[serde(default, deserialize_with = "or_default")]
    metadata: JsonMap,
    if_exists: Option<IfExists>,
    #[serde(flatten)]
    rest: JsonMap,
}

#[derive(Deserialize, PartialEq)]
#[serde(rename_all = "snake_case")]
enum IfExists {
    Raise,
    DoNothing,
}

const UNSUPPORTED_WRITES: [&str; 5] = ["ttl", "supersteps", "values", "messages", "checkpoint"];

pub async fn create(app: App, Body(body): Body<Write>) -> Result<Json<ThreadJson>> {
    refuse_options(&body.rest, "", &UNSUPPORTED_WRITES)?;
    let id = body.thread_id.as_deref().map_or_else(ThreadId::generate, canonical);
    require_choosable(&app, &id).await?;
    let thread = app
        .server
        .create_thread_as(&id, body.metadata, body.if_exists == Some(IfExists::DoNothing))
        .await?;
    Ok(Json(ThreadJson::load(&app.server, &thread).await?))
}

pub async fn get(app: App, ids: Ids) -> Result<Json<ThreadJson>> {
    Ok(Json(ThreadJson::load(&app.server, &*app.server.thread(&ids.thread()).await?).await?))
}

pub async fn patch(app: App, ids: Ids, Body(body): Body<Write>) -> Result<Json<ThreadJson>> {
    refuse_options(&body.rest, "", &UNSUPPORTED_WRITES)?;
    let thread = app.server.patch_thread(&ids.thread(), body.metadata).await?;
    Ok(Json(ThreadJson::load(&app.server, &thread).await?))
}

pub async fn delete(app: App, ids: Ids) -> Result<StatusCode> {
    app.server.delete_thread(&ids.thread()).await?;
    Ok(StatusCode::NO_CONTENT)
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Prune {
    older_than_seconds: u64,
}

pub async fn prune(app: App, Body(body): Body<Prune>) -> Result<Json<Value>> {
    Ok(Json(
        json!({"pruned_count": app.server.prune(Duration::from_secs(body.older_than_seconds)).await?}),
    ))
}

#[derive(Deserialize)]
pub struct Search {
    #[serde(default, deserialize_with = "or_default")]
    metadata: JsonMap,
    ids: Option<Vec<String>>,
    status: Option<ThreadStatus>,
    limit: Option<usize>,
    offset: Option<usize>,
    sort_by: Option<String>,
    sort_order: Option<Order>,
    select: Option<Vec<String>>,
    #[serde(flatten)]
    rest: JsonMap,
}

#[derive(Deserialize, PartialEq)]
#[serde(rename_all = "lowercase")]
enum Order {
    Asc,
    Desc,
}

impl Search {
    pub fn into_query(self, most: usize) -> Result<ThreadQuery> {
        refuse_options(&self.rest, "", &["values", "extract"])?;
        Ok(ThreadQuery {
            metadata: self.metadata,
            ids: self
                .ids
                .filter(|ids| !ids.is_empty())
                .map(|ids| ids.iter().map(|id| canonical(id)).collect()),
            status: self.status,
            updated_before: None,
            user: None,
            sort_by: match self.sort_by.as_deref() {
                None | Some("updated_at" | "state_updated_at") => SortBy::UpdatedAt,
                Some("created_at") => SortBy::CreatedAt,
                Some("thread_id") => SortBy::Id,
                Some(other) => return Err(Refusal::unsupported(&format!("sort_by: {other}"))),
            },
            ascending: self.sort_order == Some(Order::Asc),
            offset: self.offset.unwrap_or(0),
            limit: Some(page_size_up_to(most, self.limit, 10)?),
        })
    }
}

pub async fn search(app: App, Body(mut body): Body<Search>) -> Result<Response> {
    let select = body.select.take();
    let query = body.into_query(MAX_PAGE)?;
    let threads = app.server.find(&query).await?;
    let next = (Some(threads.count()) == query.limit)
        .then(|| query.offset.saturating_add(threads.count()));
    let rows = threads.read().map_ok(move |thread| {
        let (app, select) = (app.clone(), select.clone());
        async move {
            let Some(select) = select else {
                return Ok(to_json(&ThreadJson::listed(&app.server, &thread).await?));
            };
            let mut row = match select.iter().any(|field| field == "values") {
                true => serde_json::to_value(ThreadJson::listed(&app.server, &thread).await?)
                    .unwrap_or_default(),
                false => json!(ThreadJson::without_values(&thread)),
            };
            Ok(to_json(
                &select
                    .into_iter()
                    .map(|field| (field.clone(), row[field].take()))
                    .collect::<JsonMap>(),
            ))
        }
    });
    let mut response = json_list(rows.try_buffered(4));
    response.headers_mut().extend(
        next.map(|next| (axum::http::HeaderName::from_static("x-pagination-next"), next.into())),
    );
    Ok(response)
}

pub async fn count(app: App, Body(body): Body<Search>) -> Result<Json<usize>> {
    Ok(Json(app.server.count(&body.into_query(MAX_PAGE)?).await?))
}
