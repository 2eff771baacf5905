//! The requests that stay with a run until it ends: waiting, and streaming.

use std::sync::Arc;

use asyncagent_asgi_local::{Listener, Run, Server};
use asyncagent_core::{RunId, ThreadId};
use axum::{body, http::HeaderMap, response::Response};
use futures::StreamExt;
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::time::timeout;

use super::runs::{locate, named, place};
use crate::{
    api::App,
    error::{Refusal, Result},
    extract::{Body, Ids, Query, flag},
    run_body::{Created, Presence, RunBody},
    stream::{self, HEARTBEAT, Mark, Modes},
    wire::{self, RunJson, Values, json_body, to_json},
};

/// Does what the request asked for once its client has gone, for whatever reason.
struct Attendance {
    server: Server,
    thread_id: ThreadId,
    run_id: RunId,
    cancel: bool,
    temporary: bool,
}

impl Attendance {
    fn of(app: &App, created: &Created) -> Self {
        Self {
            server: app.server.clone(),
            thread_id: created.run.thread_id.clone(),
            run_id: created.run.id.clone(),
            cancel: created.cancel_on_disconnect,
            temporary: created.temporary,
        }
    }
}

impl Drop for Attendance {
    fn drop(&mut self) {
        let Self { server, thread_id, run_id, cancel, temporary } = self;
        // When it is we who are leaving, the run resumes after the restart.
        if !(*cancel || *temporary) || server.is_stopping() {
            return;
        }
        let (server, thread_id, run_id) = (server.clone(), thread_id.clone(), run_id.clone());
        let (cancel, temporary) = (*cancel, *temporary);
        let Ok(runtime) = tokio::runtime::Handle::try_current() else { return };
        runtime.spawn(async move {
            let (thread, now) = server.thread_and_run(&thread_id, &run_id).await?;
            // A supervisor's thread is kept for the outcomes of its tasks.
            let (working, temporary) =
                (now.status.is_working(), temporary && !thread.standby && thread.run_count == 1);
            match (working, cancel, temporary) {
                (true, true, false) => server.cancel_run(&thread_id, &run_id).await,
                (true, true, true) | (false, _, true) => server.delete_thread(&thread_id).await,
                // A client that broke off may come back for the outcome.
                _ => Ok(()),
            }
        });
    }
}

async fn outcome(
    attendance: Attendance,
    listener: Option<Listener>,
    open_dialect: bool,
) -> Result<Vec<u8>> {
    let Attendance { server, thread_id, run_id, .. } = &attendance;
    let (thread, run) = server.join_thread(thread_id, run_id).await?;
    if let Some(error) = wire::error(&run).filter(|_| !open_dialect) {
        return Ok(to_json(&json!({"__error__": error})));
    }
    // The thread's own values may be those of a later run by now.
    let heard =
        listener.iter().flat_map(|it| std::iter::from_fn(|| it.take(&run).ok().flatten())).last();
    if let Some(last) =
        heard.filter(|it| it.attempt == run.attempt && run.question.is_none() && !open_dialect)
    {
        return Ok(last.data.get().into());
    }
    let values = Values::after(server, &thread, &run).await?;
    if !open_dialect {
        return Ok(to_json(&values));
    }
    let messages: Vec<_> = values.messages.iter().map(|message| message.with_role_key()).collect();
    Ok(to_json(
        &json!({"run": RunJson::open(&run), "values": values.beside_messages(), "messages": messages}),
    ))
}

/// A quick run gets a plain reply. A slow one gets newlines first, which keep proxies patient.
async fn wait(
    attendance: Attendance,
    listener: Option<Listener>,
    open_dialect: bool,
) -> Result<Response> {
    let (thread_id, run_id) = (attendance.thread_id.clone(), attendance.run_id.clone());
    let mut done = Box::pin(outcome(attendance, listener, open_dialect));
    let body = match timeout(HEARTBEAT / 5, &mut done).await {
        Ok(reply) => body::Body::from(reply?),
        Err(_) => body::Body::from_stream(async_stream::stream! {
            loop {
                yield Ok::<_, Refusal>(b"\n".to_vec());
                if let Ok(reply) = timeout(HEARTBEAT, &mut done).await {
                    yield reply;
                    return;
                }
            }
        }),
    };
    Ok(locate(json_body(body), (&thread_id, &run_id), (!open_dialect).then_some("join")))
}

fn follow(
    attendance: Attendance,
    run: &Arc<Run>,
    modes: (Modes, Option<Listener>),
    sent: Mark,
) -> Response {
    let events = stream::events(attendance.server.clone(), run.clone(), modes, sent);
    // The closure owns it, so it lasts as long as the stream does.
    let events = events.inspect(move |_| {
        let _owned = &attendance;
    });
    locate(stream::sse(events), (&run.thread_id, &run.id), Some("stream"))
}

pub async fn create_and_wait(
    app: App,
    ids: Ids,
    headers: HeaderMap,
    Body(body): Body<RunBody>,
) -> Result<Response> {
    let created = body.create(&app, &ids, &headers, Presence::Waiting).await?;
    wait(Attendance::of(&app, &created), created.listener, created.open_dialect).await
}

pub async fn create_and_stream(
    app: App,
    ids: Ids,
    headers: HeaderMap,
    Body(body): Body<RunBody>,
) -> Result<Response> {
    let created = body.create(&app, &ids, &headers, Presence::Streaming).await?;
    Ok(follow(
        Attendance::of(&app, &created),
        &created.run,
        (Modes::new(&created.run.settings.stream_modes), created.listener),
        Mark::default(),
    ))
}

#[derive(Deserialize)]
pub struct Rejoin {
    #[serde(default, deserialize_with = "flag")]
    cancel_on_disconnect: bool,
}

impl Rejoin {
    fn attend(&self, app: &App, (thread_id, run_id): (ThreadId, RunId)) -> Attendance {
        Attendance {
            server: app.server.clone(),
            thread_id,
            run_id,
            cancel: self.cancel_on_disconnect,
            temporary: false,
        }
    }
}

pub async fn join(app: App, ids: Ids, Query(query): Query<Rejoin>) -> Result<Response> {
    wait(query.attend(&app, place(&app, &ids).await?), None, !ids.has_thread()).await
}

pub async fn rejoin(
    app: App,
    ids: Ids,
    headers: HeaderMap,
    Query(query): Query<Rejoin>,
    Query(pairs): Query<Vec<(String, String)>>,
) -> Result<Response> {
    // Python repeats the parameter, and JavaScript sends a JSON list.
    let given = pairs.into_iter().filter(|(name, mode)| name == "stream_mode" && !mode.is_empty());
    let asked: Vec<Value> = given
        .flat_map(|(_, mode)| serde_json::from_str(&mode).unwrap_or_else(|_| vec![mode.into()]))
        .collect();
    let asked = (!asked.is_empty()).then(|| Modes::names(&asked.into())).transpose()?;
    let last_id = headers
        .get("last-event-id")
        .map(|id| Mark::parse(id.to_str().unwrap_or("?")))
        .transpose()?;

    let run = named(&app, &ids).await?;
    let names = asked.as_ref().unwrap_or(&run.settings.stream_modes);
    let listen = || app.server.listen(&run.thread_id, Modes::or_usual(names));
    let modes = (Modes::new(names), app.server.keeps_own_state(&run.graph_id).then(listen));
    let sent = last_id.unwrap_or_else(|| Mark::now(&run));
    Ok(follow(query.attend(&app, (run.thread_id.clone(), run.id.clone())), &run, modes, sent))
}
