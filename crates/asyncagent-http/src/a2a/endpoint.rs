//! Where an agent's card says that it is, and JSON-RPC calls to there.

use std::time::Duration;

use asyncagent_core::{
    ClientError,
    a2a::{IDEMPOTENT, Method, Version, wire::error_code},
    has_private_host, parse_http_url,
};
use futures::{Stream, StreamExt};
use reqwest::header::{ACCEPT, HeaderMap, HeaderValue};
use serde_json::{Value, json};
use sse_stream::SseStream;
use url::Url;

use crate::{
    credentials,
    transport::{Fault, Request, Transport},
};

/// How long an agent may take to say anything to a message, since some reply only at the end.
const PATIENCE: Duration = Duration::from_secs(24 * 3600);

const INVALID: &str = "the agent found the request invalid";

/// Whether a message was turned away, before any work, for the context that it names.
pub fn refuses_context(error: &ClientError) -> bool {
    let names_it = |why: &str| why.to_lowercase().replace(['_', ' '], "").contains("contextid");
    matches!(error, ClientError::Refused(why) if why.strip_prefix(INVALID).is_some_and(names_it))
}

pub struct Endpoint {
    quick: Transport,
    patient: Transport,
    pub version: Version,
    tenant: Option<Value>,
    pub streams: bool,
    pub is_idempotent: bool,
}

async fn card(home: &Transport) -> Result<Value, ClientError> {
    let is_a_file = home.base.path().ends_with(".json");
    let places: &[&[&str]] = match is_a_file {
        true => &[&[]],
        false => &[&[".well-known", "agent-card.json"], &[".well-known", "agent.json"]],
    };
    for place in places {
        if let Some(card) = home.optional(home.get(place)?).await? {
            return Ok(card);
        }
    }
    Err(ClientError::Refused(
        "there is no agent card at `url`, or at `/.well-known/agent-card.json` under it".into(),
    ))
}

/// Its JSON-RPC interface of the latest version that we speak.
fn interface(card: &Value) -> Option<(&Value, Version)> {
    let listed = ["supportedInterfaces", "additionalInterfaces"].map(|key| card[key].as_array());
    let offered = listed.into_iter().flatten().flatten().chain([card]).filter_map(|it| {
        let binding = ["protocolBinding", "transport", "preferredTransport"]
            .iter()
            .find_map(|key| it[key].as_str());
        let version = match it["protocolVersion"].as_str().or(card["protocolVersion"].as_str()) {
            Some(version) if version.starts_with('1') => Version::Current,
            None if it.get("protocolBinding").is_some() => Version::Current,
            version => version.is_none_or(|it| it.starts_with("0.")).then_some(Version::Older)?,
        };
        (it["url"].is_string() && binding.is_none_or(|it| it.eq_ignore_ascii_case("JSONRPC")))
            .then_some((it, version))
    });
    offered.min_by_key(|(_, version)| *version == Version::Older)
}

/// A card often has the address that its server listens on behind a proxy. That, and any that is
/// less public or less safe than the configured one, stands for the same path there.
fn locate(home: &Url, named: Url) -> Url {
    let is_inner =
        has_private_host(&named) && (!has_private_host(home) || named.port() == home.port());
    if !is_inner
        && named.host_str() != Some("0.0.0.0")
        && (named.scheme(), home.scheme()) != ("http", "https")
    {
        return named;
    }
    let mut url = home.clone();
    url.set_path(named.path());
    url.set_query(named.query());
    url
}

impl Endpoint {
    pub async fn discover(home: &Transport) -> Result<Self, ClientError> {
        let card = card(home).await?;
        let unfit = |why: &str| ClientError::Refused(format!("the agent's card {why}"));
        let (interface, version) = interface(&card)
            .ok_or_else(|| unfit("offers no JSON-RPC interface of version 1.0 or 0.3"))?;
        let named = home.base.join(interface["url"].as_str().unwrap_or_default()).ok();
        let named = named
            .and_then(|url| parse_http_url(url.as_str()).ok())
            .ok_or_else(|| unfit("has no usable URL"))?;
        let url = locate(&home.base, named);
        let headers = if url.origin() == home.base.origin() {
            home.headers.clone()
        } else {
            HeaderMap::new()
        };
        let mut patient = home.limits;
        patient.deadline = PATIENCE;
        let mut extensions = card["capabilities"]["extensions"].as_array().into_iter().flatten();
        Ok(Self {
            quick: Transport::new(url.clone(), headers.clone(), home.limits),
            patient: Transport::new(url, headers, patient),
            version,
            tenant: interface.get("tenant").cloned(),
            streams: card["capabilities"]["streaming"] == true,
            is_idempotent: extensions.any(|it| it["uri"] == IDEMPOTENT),
        })
    }

    fn request(&self, method: Method, mut params: Value) -> Request {
        let mut headers = HeaderMap::new();
        let version = if self.version == Version::Current { "1.0" } else { "0.3" };
        headers.insert("a2a-version", HeaderValue::from_static(version));
        if method == Method::Subscribe {
            headers.insert(ACCEPT, HeaderValue::from_static("text/event-stream"));
        }
        self.tenant.iter().for_each(|tenant| params["tenant"] = tenant.clone());
        let body = json!({"jsonrpc": "2.0", "id": 1, "method": method.name(self.version), "params": params});
        Request::new(reqwest::Method::POST, self.quick.base.clone(), headers).json(&body)
    }

    pub async fn call(&self, method: Method, params: Value) -> Result<Value, Fault> {
        let (id, request) = (params["id"].clone(), self.request(method, params));
        let mut reply = match method {
            Method::Send if self.is_idempotent => self.quick.repeatable(request).await?,
            Method::Send => self.patient.at_most_once(request).await?,
            _ => self.quick.repeatable(request).await?,
        };
        let error = reply.get_mut("error").map(Value::take).unwrap_or_default();
        let message = credentials::scrub(
            error["message"].as_str().unwrap_or("no reason").into(),
            &self.quick.headers,
        );
        match reply.get_mut("result") {
            _ if error["code"] == error_code::TASK_NOT_FOUND => {
                Err(ClientError::NotFound(format!("task {id}")).into())
            }
            // It may have failed after it began the work.
            _ if error["code"] == error_code::INTERNAL_ERROR => Err(Fault::new(
                ClientError::Refused(format!("the agent failed: {message:.500}")),
                true,
            )),
            _ if error["code"] == error_code::INVALID_PARAMS => {
                Err(ClientError::Refused(format!("{INVALID}: {message:.500}")).into())
            }
            _ if !error.is_null() => {
                Err(ClientError::Refused(format!("the agent refused: {message:.500}")).into())
            }
            Some(result) => Ok(result.take()),
            None => Err(Fault::new(ClientError::BadReply("it has no `result`".into()), true)),
        }
    }

    /// Each result in a task's stream, until that ends or breaks.
    pub async fn subscribe(
        &self,
        task_id: &str,
    ) -> Result<impl Stream<Item = Value> + use<>, Fault> {
        let response =
            self.patient.open(&self.request(Method::Subscribe, json!({"id": task_id}))).await?;
        let events = SseStream::from_bytes_stream(response.bytes_stream());
        let events = events.take_while(|event| std::future::ready(event.is_ok()));
        Ok(events.filter_map(async |event| {
            serde_json::from_str::<Value>(&event.ok()?.data?)
                .ok()?
                .get_mut("result")
                .map(Value::take)
        }))
    }
}
