//! Real models, through the providers of `rig-core`.

mod attachments;
mod call;
mod endpoint;
mod exchange;
mod fault;
mod gate;
mod ollama;
mod reply;
mod tools;
mod transport;
mod view;

use std::{sync::Arc, time::Duration};

use asyncagent_core::{Headers, JsonMap, Message, async_trait, parse_http_url};
use endpoint::Endpoint;
use reqwest::header::HeaderMap;
use serde::{Deserialize, Serialize};
use transport::Pool;

use crate::{Model, ModelError, ModelRequest};

/// How much a model reasons before it answers. Not every model has every level.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
#[allow(missing_docs, reason = "the names are the providers' own")]
pub enum ReasoningEffort {
    #[serde(alias = "off")]
    None,
    Minimal,
    Low,
    Medium,
    High,
    XHigh,
    Max,
}

/// A model at OpenAI or a compatible server, Anthropic, Gemini, Ollama and others.
///
/// It streams replies, waits out outages and rate limits, and shows the model as much of any
/// history as it takes. Clones share their connections, so one for each user's key is cheap.
#[derive(Clone)]
#[must_use]
pub struct Provider {
    endpoint: Arc<Endpoint>,
    pool: Arc<Pool>,
    api_key: Option<String>,
    headers: HeaderMap,
    temperature: Option<f64>,
    max_tokens: Option<u64>,
    reasoning_effort: Option<ReasoningEffort>,
    extra_body: JsonMap,
    idle_timeout: Duration,
}

impl Provider {
    /// A model named `provider:model`, such as `openai:NAME` or `ollama:NAME:TAG`.
    pub fn new(name: &str) -> Result<Self, ModelError> {
        Ok(Self {
            endpoint: Arc::new(Endpoint::named(name)?),
            pool: Arc::default(),
            api_key: None,
            headers: HeaderMap::new(),
            temperature: None,
            max_tokens: None,
            reasoning_effort: None,
            extra_body: JsonMap::new(),
            idle_timeout: Duration::from_secs(600),
        })
    }

    /// Talks to another server. It gets no key but one from [`with_api_key`](Self::with_api_key).
    pub fn with_base_url(self, url: &str) -> Result<Self, ModelError> {
        let endpoint = self.endpoint.at(parse_http_url(url).map_err(ModelError)?);
        Ok(Self { endpoint: Arc::new(endpoint), pool: Arc::default(), ..self })
    }

    /// Uses this key, and not the provider's usual variable.
    pub fn with_api_key(self, key: impl Into<String>) -> Self {
        Self { api_key: Some(key.into()), ..self }
    }

    /// Sends these with each request, in place of any with the same names.
    pub fn with_headers(mut self, headers: &Headers) -> Result<Self, ModelError> {
        self.headers.extend(asyncagent_http::header_map(headers).map_err(ModelError)?);
        Ok(self)
    }

    /// Adds one of the [headers](Self::with_headers).
    pub fn with_header(
        self,
        name: impl Into<String>,
        value: impl Into<String>,
    ) -> Result<Self, ModelError> {
        let mut headers = Headers::default();
        headers.insert(name, value);
        self.with_headers(&headers)
    }

    /// Sets the sampling temperature.
    pub fn with_temperature(self, temperature: f64) -> Self {
        Self { temperature: Some(temperature), ..self }
    }

    /// Sets the most tokens in one reply.
    pub fn with_max_tokens(self, tokens: u64) -> Self {
        Self { max_tokens: Some(tokens), ..self }
    }

    /// Sets how much the model reasons.
    pub fn with_reasoning_effort(self, effort: ReasoningEffort) -> Self {
        Self { reasoning_effort: Some(effort), ..self }
    }

    /// Merges these fields into each request's body, over ours.
    pub fn with_extra_body(self, extra_body: JsonMap) -> Self {
        Self { extra_body, ..self }
    }

    /// How long a reply may bring nothing new before it is asked for again. The default is ten
    /// minutes, since a model that reasons can be silent for several.
    pub fn with_idle_timeout(self, idle_timeout: Duration) -> Self {
        Self { idle_timeout, ..self }
    }

    /// The environment variable that the key will be read from, if one is needed.
    pub fn key_variable(&self) -> Option<&'static str> {
        self.endpoint.key_variable().filter(|_| self.api_key.is_none() && self.endpoint.needs_key())
    }

    fn key(&self) -> Option<String> {
        let from_variable = || std::env::var(self.endpoint.key_variable()?).ok();
        let key = self.api_key.clone().or_else(from_variable)?;
        Some(key.trim().to_owned()).filter(|key| !key.is_empty())
    }
}

#[async_trait]
impl Model for Provider {
    fn name(&self) -> &str {
        &self.endpoint.model
    }

    async fn reply(&self, request: ModelRequest<'_>) -> Result<Message, ModelError> {
        let Endpoint { provider, model, .. } = &*self.endpoint;
        let reply = call::reply(self, request).await;
        reply.map_err(|fault| ModelError(format!("the model {provider}:{model} failed: {fault}")))
    }
}
