use std::sync::Arc;

use asyncagent_asgi_local::{Run, RunQuery, langgraph_status};
use asyncagent_core::{JsonMap, RunId, Status, ThreadId};
use axum::{
    Json,
    http::{HeaderMap, HeaderValue, StatusCode, header},
    response::{IntoResponse, Response},
};
use futures::TryStreamExt;
use serde::Deserialize;
use serde_json::json;

use super::assistants;
use crate::{
    api::App,
    error::{Refusal, Result},
    extract::{Body, Ids, Query, canonical, flag, or_default, page_size},
    run_body::{Presence, RunBody},
    wire::{RunJson, json_list, open_status, to_json},
};

/// The ids of the run that a path names, with or without its thread.
pub async fn place(app: &App, ids: &Ids) -> Result<(ThreadId, RunId)> {
    let run_id = ids.run();
    Ok((if ids.has_thread() { ids.thread() } else { app.server.thread_of(&run_id).await? }, run_id))
}

pub async fn named(app: &App, ids: &Ids) -> Result<Arc<Run>> {
    let (thread_id, run_id) = place(app, ids).await?;
    Ok(app.server.run(&thread_id, &run_id).await?)
}

/// Adds the headers by which the SDKs learn a run's id, and where to reconnect.
pub fn locate(
    mut response: Response,
    (thread_id, run_id): (&ThreadId, &RunId),
    reconnect: Option<&str>,
) -> Response {
    let path = format!("/threads/{thread_id}/runs/{run_id}");
    let again = reconnect.map(|route| (header::LOCATION, format!("{path}/{route}")));
    for (name, value) in again.into_iter().chain([(header::CONTENT_LOCATION, path)]) {
        response.headers_mut().extend(HeaderValue::try_from(value).ok().map(|value| (name, value)));
    }
    response
}

pub async fn create(
    app: App,
    ids: Ids,
    headers: HeaderMap,
    Body(body): Body<RunBody>,
) -> Result<Response> {
    let created = body.create(&app, &ids, &headers, Presence::Nobody).await?;
    let run = &created.run;
    let mut json = if created.open_dialect { RunJson::open(run) } else { RunJson::langgraph(run) };
    // Clients expect the status at acceptance, though a run here starts in the same write.
    if run.status == Status::Running && run.started_at == Some(run.updated_at) {
        json.status = "pending";
    }
    Ok(locate(Json(json).into_response(), (&run.thread_id, &run.id), None))
}

pub async fn get(app: App, ids: Ids) -> Result<Response> {
    let run = named(&app, &ids).await?;
    Ok(Json(if ids.has_thread() { RunJson::langgraph(&run) } else { RunJson::open(&run) })
        .into_response())
}

pub async fn delete(app: App, ids: Ids) -> Result<StatusCode> {
    let run = named(&app, &ids).await?;
    app.server.delete_run(&run.thread_id, &run.id).await?;
    Ok(StatusCode::NO_CONTENT)
}

#[derive(Deserialize)]
pub struct Cancel {
    #[serde(default, deserialize_with = "flag")]
    wait: bool,
    action: Option<Action>,
}

#[derive(Deserialize, PartialEq)]
#[serde(rename_all = "lowercase")]
enum Action {
    Interrupt,
    Rollback,
}

pub async fn cancel(app: App, ids: Ids, Query(query): Query<Cancel>) -> Result<Response> {
    let run = named(&app, &ids).await?;
    if ids.has_thread() && run.status.is_terminal() {
        return Err(Refusal::not_found(format!(
            "run {} has ended, so there is nothing to cancel",
            run.id
        )));
    }
    match query.action {
        Some(Action::Rollback) => app.server.roll_back_run(&run.thread_id, &run.id).await?,
        _ => app.server.cancel_run(&run.thread_id, &run.id).await?,
    }
    Ok(match (ids.has_thread(), query.wait) {
        (true, true) => Json(json!({})).into_response(),
        (true, false) => StatusCode::ACCEPTED.into_response(),
        (false, _) => StatusCode::NO_CONTENT.into_response(),
    })
}

#[derive(Deserialize)]
pub struct Search {
    thread_id: Option<String>,
    agent_id: Option<String>,
    status: Option<String>,
    #[serde(default, deserialize_with = "or_default")]
    metadata: JsonMap,
    limit: Option<usize>,
    offset: Option<usize>,
}

impl Search {
    /// `word` gives a status in the caller's dialect, and `show` a run.
    async fn find(
        self,
        app: &App,
        word: fn(&Status) -> &str,
        show: fn(&Run) -> Vec<u8>,
    ) -> Result<Response> {
        let query = RunQuery {
            thread_id: self.thread_id.as_deref().map(canonical),
            graph_id: match self.agent_id {
                Some(id) => Some(assistants::graph_for(app, id).await?),
                None => None,
            },
            statuses: self.status.map(|wanted| {
                Status::KNOWN.into_iter().filter(|status| word(status) == wanted).collect()
            }),
            metadata: self.metadata,
            user: None,
            offset: self.offset.unwrap_or(0),
            limit: Some(page_size(self.limit, 10)?),
        };
        Ok(json_list(app.server.find_runs(&query).await?.read().map_ok(move |run| show(&run))))
    }
}

pub async fn list(app: App, ids: Ids, Query(mut search): Query<Search>) -> Result<Response> {
    search.thread_id = Some(app.server.thread(&ids.thread()).await?.id.to_string());
    search.find(&app, langgraph_status, |run| to_json(&RunJson::langgraph(run))).await
}

pub async fn search(app: App, Body(search): Body<Search>) -> Result<Response> {
    search.find(&app, open_status, |run| to_json(&RunJson::open(run))).await
}
