//! Parsing requests, with errors that name the cause.

use asyncagent_core::{JsonMap, RunId, ThreadId, TraceHeaders, Uuid};
use axum::{
    body::to_bytes,
    extract::{FromRequest, FromRequestParts, Path, Request},
    http::{HeaderMap, request::Parts},
};
use serde::{Deserialize, Deserializer, de::DeserializeOwned};
use serde_json::Value;

use crate::{
    error::{Refusal, Result},
    intake::without_bom,
};

pub const MAX_PAGE: usize = 1000;

/// A JSON body. An empty one counts as `{}`.
pub struct Body<T>(pub T);

impl<S: Send + Sync, T: DeserializeOwned> FromRequest<S> for Body<T> {
    type Rejection = Refusal;

    async fn from_request(request: Request, _: &S) -> Result<Self> {
        // The guard has read it, within the limits.
        let bytes = to_bytes(request.into_body(), usize::MAX).await.unwrap_or_default();
        let bytes = without_bom(&bytes);
        let bytes = if bytes.trim_ascii().is_empty() { b"{}" } else { bytes };
        serde_json::from_slice(bytes).map(Self).map_err(|error| {
            if error.to_string().starts_with("recursion limit") {
                return Refusal::invalid("the body is nested deeper than the limit of 127 levels");
            }
            // Tracking the path costs time, so it is done only to word an error.
            let located = serde_path_to_error::deserialize::<_, T>(
                &mut serde_json::Deserializer::from_slice(bytes),
            )
            .err();
            Refusal::invalid(format!(
                "the body is not valid: {}",
                located.map_or(error.to_string(), |error| error.to_string())
            ))
        })
    }
}

pub struct Query<T>(pub T);

impl<S: Send + Sync, T: DeserializeOwned> FromRequestParts<S> for Query<T> {
    type Rejection = Refusal;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self> {
        let query = axum::extract::Query::try_from_uri(&parts.uri)
            .map_err(|rejection| Refusal::invalid(rejection.body_text()))?;
        Ok(Self(query.0))
    }
}

/// The ids in a path, by name, since a host may mount us under parameters of its own.
#[derive(Deserialize)]
pub struct Ids {
    thread_id: Option<String>,
    run_id: Option<String>,
    pub graph: Option<String>,
    pub checkpoint_id: Option<String>,
}

impl Ids {
    pub fn thread(&self) -> ThreadId {
        canonical(self.thread_id.as_deref().unwrap_or_default())
    }

    pub fn run(&self) -> RunId {
        canonical(self.run_id.as_deref().unwrap_or_default())
    }

    pub fn has_thread(&self) -> bool {
        self.thread_id.is_some()
    }
}

impl<S: Send + Sync> FromRequestParts<S> for Ids {
    type Rejection = Refusal;

    async fn from_request_parts(parts: &mut Parts, state: &S) -> Result<Self> {
        let ids = Path::from_request_parts(parts, state)
            .await
            .map_err(|rejection| Refusal::invalid(rejection.body_text()))?;
        Ok(ids.0)
    }
}

/// A UUID in its usual spelling. Other ids, which threads made in-process may have, are kept.
pub fn canonical<Id: From<Uuid> + for<'a> From<&'a str>>(id: &str) -> Id {
    Uuid::try_parse(id).ok().filter(|_| id.len() == 36).map_or_else(|| id.into(), Id::from)
}

pub fn trace(headers: &HeaderMap) -> TraceHeaders {
    TraceHeaders::pick(
        headers.iter().filter_map(|(name, it)| Some((name.as_str(), it.to_str().ok()?))),
    )
}

pub fn page_size(limit: Option<usize>, default: usize) -> Result<usize> {
    page_size_up_to(MAX_PAGE, limit, default)
}

pub fn page_size_up_to(most: usize, limit: Option<usize>, default: usize) -> Result<usize> {
    let limit = Some(limit.unwrap_or(default)).filter(|limit| *limit <= most);
    limit.ok_or_else(|| Refusal::invalid(format!("`limit` may be at most {most}")))
}

/// Refuses, by name, any of these options that asks for something.
pub fn refuse_options(given: &JsonMap, prefix: &str, unsupported: &[&str]) -> Result<()> {
    let asks = |value: &Value| match value {
        Value::Null | Value::Bool(false) => false,
        Value::Number(number) => number.as_f64() != Some(0.0),
        Value::Array(items) => !items.is_empty(),
        Value::Object(fields) => !fields.is_empty(),
        _ => true,
    };
    match unsupported.iter().find(|name| given.get(**name).is_some_and(asks)) {
        Some(name) => Err(Refusal::unsupported(&format!("{prefix}{name}"))),
        None => Ok(()),
    }
}

/// `null` counts as left out.
pub fn or_default<'de, D: Deserializer<'de>, T: Deserialize<'de> + Default>(
    deserializer: D,
) -> Result<T, D::Error> {
    Ok(Option::deserialize(deserializer)?.unwrap_or_default())
}

/// A query's yes or no, in the spellings that the SDKs use.
pub fn flag<'de, D: Deserializer<'de>>(deserializer: D) -> Result<bool, D::Error> {
    match String::deserialize(deserializer)?.to_lowercase().as_str() {
        "1" | "true" => Ok(true),
        "0" | "false" | "" => Ok(false),
        _ => Err(serde::de::Error::custom("expected true or false")),
    }
}
