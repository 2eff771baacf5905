//! A thread's commands and its stream of events, which LangChain's `useStream` is built on.

use asyncagent_asgi_local::SUBGRAPHS;
use asyncagent_core::JsonMap;
use axum::{Json, http::HeaderMap, response::Response};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::{
    api::App,
    error::{Refusal, Result},
    extract::{Body, Ids, or_default},
    run_body::{Presence, RunBody},
    stream::{Modes, sse, threadwide},
};

pub async fn events(app: App, ids: Ids, Body(filter): Body<threadwide::Filter>) -> Response {
    sse(threadwide::events(app.server.clone(), ids.thread(), filter))
}

#[derive(Deserialize)]
pub struct Command {
    id: Value,
    method: String,
    #[serde(default, deserialize_with = "or_default")]
    params: JsonMap,
}

/// The request to create a run that a command stands for.
async fn as_run(app: &App, ids: &Ids, method: &str, params: JsonMap) -> Result<Value> {
    let mut body = Value::from(params);
    let mut take =
        |key: &str| body.as_object_mut().and_then(|it| it.remove(key)).unwrap_or_default();
    let more = match method {
        "run.start" => {
            let strategies = [take("multitaskStrategy"), take("multitask_strategy")];
            json!({"if_not_exists": "create", "multitask_strategy": strategies.iter().find(|it| !it.is_null())})
        }
        "input.respond" => {
            let one = json!([{"interrupt_id": take("interrupt_id"), "response": take("response")}]);
            let all = Some(take("responses")).filter(Value::is_array).unwrap_or(one);
            let by_id = |it: &Value| {
                Some((it["interrupt_id"].as_str()?.to_owned(), it["response"].clone()))
            };
            let resume: Option<JsonMap> = all.as_array().into_iter().flatten().map(by_id).collect();
            let resume =
                resume.ok_or_else(|| Refusal::invalid("each response needs an `interrupt_id`"))?;
            let thread = app.server.thread(&ids.thread()).await?;
            let command = json!({"resume": resume, "update": take("update"), "goto": take("goto")});
            json!({"assistant_id": thread.latest().map(|run| &run.graph_id), "command": command})
        }
        other => return Err(Refusal::unsupported(other)),
    };
    more.as_object().into_iter().flatten().for_each(|(key, value)| body[key] = value.clone());
    (body["stream_mode"], body[format!("stream_{SUBGRAPHS}")]) = (json!(Modes::KNOWN), true.into());
    Ok(body)
}

pub async fn command(
    app: App,
    ids: Ids,
    headers: HeaderMap,
    Body(Command { id, method, params }): Body<Command>,
) -> Json<Value> {
    let create = async {
        let body = serde_json::from_value::<RunBody>(as_run(&app, &ids, &method, params).await?);
        let body =
            body.map_err(|error| Refusal::invalid(format!("`params` is not valid: {error}")))?;
        body.create(&app, &ids, &headers, Presence::Watching).await
    };
    Json(match create.await {
        Ok(created) => {
            let meta = json!({"applied_through_seq": threadwide::first_number(&created.run)});
            json!({"type": "success", "id": id, "result": {"run_id": created.run.id}, "meta": meta})
        }
        Err(refusal) => {
            json!({"type": "error", "id": id, "error": "invalid_argument", "message": refusal.text})
        }
    })
}
