//! Each graph as an A2A agent: its card, and JSON-RPC in versions 1.0 and 0.3.

mod push;
mod tasks;
mod updates;

use asyncagent_asgi_local::ServerError;
use asyncagent_core::a2a::{
    IDEMPOTENT, Method, Version,
    wire::{A2AError, StreamResponse},
};
use axum::{
    Json,
    body::Bytes,
    extract::OriginalUri,
    http::{HeaderMap, StatusCode},
    response::{IntoResponse, Response, sse::Event},
};
use futures::{StreamExt, stream::BoxStream};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::{
    api::App,
    error::{Refusal, Result},
    extract::Ids,
    intake::without_bom,
    routes::assistants,
    stream::sse,
};

const CARD: &str = "/.well-known/agent-card.json";

pub async fn card(
    app: App,
    ids: Ids,
    headers: HeaderMap,
    OriginalUri(uri): OriginalUri,
) -> Result<Json<Value>> {
    let graph = assistants::named(&app, ids).await?;
    let header = |name| headers.get(name).and_then(|value| value.to_str().ok()?.split(',').next());
    let scheme = header("x-forwarded-proto").unwrap_or("http");
    let host =
        header("x-forwarded-host").or(header("host")).or(uri.authority().map(|it| it.as_str()));
    let url =
        format!("{scheme}://{}{}", host.unwrap_or("localhost"), uri.path().trim_end_matches(CARD));
    let (about, modes) =
        (format!("Runs the graph `{graph}`."), ["text/plain", "application/json", "*/*"]);
    let repeats = json!({"uri": IDEMPOTENT, "description": "A message id that is repeated in its context makes no second run."});
    let mut card = json!({
        "name": graph, "description": about, "version": env!("CARGO_PKG_VERSION"),
        "supportedInterfaces": (["1.0", "0.3"].map(|it| json!({"url": url, "protocolBinding": "JSONRPC", "protocolVersion": it}))),
        "url": url, "protocolVersion": "0.3.0", "preferredTransport": "JSONRPC",
        "capabilities": {"streaming": true, "pushNotifications": true, "extensions": [repeats]},
        "defaultInputModes": modes, "defaultOutputModes": modes,
        "skills": [{"id": graph, "name": graph, "description": about, "tags": [graph]}],
    });
    if !app.settings.is_open {
        // Each version reads its own keys.
        card["securitySchemes"]["bearer"] = json!({"httpAuthSecurityScheme": {"scheme": "Bearer"}, "type": "http", "scheme": "Bearer"});
        card["securityRequirements"] = json!([{"schemes": {"bearer": {"list": []}}}]);
        card["security"] = json!([{"bearer": []}]);
    }
    Ok(Json(card))
}

enum Failure {
    Protocol(A2AError),
    /// One that passes, which a client or a proxy knows by its status.
    Http(Refusal),
}

impl From<A2AError> for Failure {
    fn from(error: A2AError) -> Self {
        Self::Protocol(error)
    }
}

impl From<Refusal> for Failure {
    fn from(refusal: Refusal) -> Self {
        match refusal.status {
            StatusCode::SERVICE_UNAVAILABLE | StatusCode::TOO_MANY_REQUESTS => Self::Http(refusal),
            StatusCode::CONFLICT => A2AError::unsupported_operation(refusal.text).into(),
            status if status.is_server_error() => A2AError::internal(refusal.text).into(),
            _ => A2AError::invalid_params(refusal.text).into(),
        }
    }
}

impl From<ServerError> for Failure {
    fn from(error: ServerError) -> Self {
        match error {
            ServerError::NoWebhookSender => A2AError::push_notification_not_supported().into(),
            error => Refusal::from(error).into(),
        }
    }
}

/// One request to one graph's agent.
#[derive(Clone)]
struct Call {
    app: App,
    graph: String,
    version: Version,
}

enum Reply {
    One(Value),
    Many(BoxStream<'static, Result<StreamResponse, Failure>>),
}

fn read<T: DeserializeOwned>(params: Value) -> Result<T, A2AError> {
    Version::read(params).map_err(|error| A2AError::invalid_params(error.to_string()))
}

fn envelope(id: &Value, outcome: Result<Value, Failure>) -> Result<Value> {
    let mut reply = json!({"jsonrpc": "2.0", "id": id});
    match outcome {
        Ok(result) => reply["result"] = result,
        Err(Failure::Protocol(error)) => reply["error"] = json!(error.to_jsonrpc_error()),
        Err(Failure::Http(refusal)) => return Err(refusal),
    }
    Ok(reply)
}

pub async fn call(
    app: App,
    ids: Ids,
    headers: HeaderMap,
    request: axum::extract::Request,
) -> Result<Response> {
    let graph = assistants::named(&app, ids).await?;
    // The guard has read it, within the limits.
    let body: Bytes =
        axum::body::to_bytes(request.into_body(), usize::MAX).await.unwrap_or_default();
    let request = serde_json::from_slice::<Value>(without_bom(&body));
    let id = request.as_ref().map(|it| it["id"].clone()).unwrap_or_default();
    let carry_out = async {
        let mut request = request.map_err(|error| A2AError::parse_error(error.to_string()))?;
        let name = request["method"].as_str().filter(|_| request["jsonrpc"] == "2.0");
        let name = name.ok_or_else(|| {
            A2AError::invalid_request("it needs `\"jsonrpc\": \"2.0\"` and a `method`")
        })?;
        let (method, version) =
            Method::named(name).ok_or_else(|| A2AError::method_not_found(name))?;
        if let Some(asked) = headers.get("a2a-version").and_then(|it| it.to_str().ok())
            && !(asked.is_empty() || asked.starts_with("1.") || asked.starts_with("0.3"))
        {
            return Err(A2AError::version_not_supported(asked).into());
        }
        let params = Some(request["params"].take()).filter(|it| !it.is_null()).unwrap_or(json!({}));
        Ok((Call { app, graph, version }.carry_out(method, params, &headers).await?, version))
    };
    Ok(match carry_out.await {
        Ok((Reply::Many(events), version)) => sse(events.map(move |event| {
            let reply = envelope(&id, event.map(|event| version.write_event(&event)))?;
            Ok(Event::default().data(reply.to_string()))
        })),
        Ok((Reply::One(result), _)) => Json(envelope(&id, Ok(result))?).into_response(),
        Err(failure) => Json(envelope(&id, Err(failure))?).into_response(),
    })
}

impl Call {
    async fn carry_out(
        self,
        method: Method,
        params: Value,
        headers: &HeaderMap,
    ) -> Result<Reply, Failure> {
        Ok(Reply::One(match method {
            Method::Send => self
                .version
                .write_event(&StreamResponse::Task(self.send(read(params)?, headers).await?)),
            Method::Stream => {
                let task_id = self.begin(&read(params)?, headers).await?;
                return Ok(Reply::Many(self.updates(task_id).boxed()));
            }
            Method::Subscribe => {
                return Ok(Reply::Many(self.subscribe(read(params)?).await?.boxed()));
            }
            Method::Get => self.version.write(&self.get(read(params)?).await?),
            Method::List => self.version.write(&self.list(read(params)?).await?),
            Method::Cancel => self.version.write(&self.cancel(read(params)?).await?),
            push => self.push(push, params).await?,
        }))
    }
}
