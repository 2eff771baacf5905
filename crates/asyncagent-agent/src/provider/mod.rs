//! Real models, through `genai`.

mod convert;

use std::time::Duration;

use asyncagent_core::{Message, Uuid, async_trait, error_chain, parse_http_url};
use backon::{ExponentialBuilder, Retryable};
use futures::StreamExt;
use genai::{
    ModelIden,
    adapter::AdapterKind,
    chat::{CacheControl, ChatOptions, ChatStreamEvent},
    resolver::{AuthData, Endpoint},
};

use crate::{Model, ModelError, ModelRequest};

/// A reasoning model can be silent for minutes. Past this, the connection counts as dead.
const SILENCE_LIMIT: Duration = Duration::from_secs(600);
const LONGEST_PAUSE: Duration = Duration::from_secs(60);

/// A model at OpenAI or a compatible server, Anthropic, Gemini, Ollama or another provider that
/// `genai` knows. Replies are streamed, and passing faults are retried up to five times.
#[derive(Clone)]
pub struct Provider {
    client: genai::Client,
    model: ModelIden,
    base_url: Option<String>,
    api_key: Option<AuthData>,
}

impl Provider {
    /// A model named `provider:model`, such as `openai:NAME` or `ollama:NAME:TAG`.
    pub fn new(name: &str) -> Result<Self, ModelError> {
        const USUAL: &str = "openai, anthropic, gemini or ollama";
        let parts =
            name.trim().split_once(':').map(|(provider, model)| (provider.trim(), model.trim()));
        let Some((provider, model)) = parts.filter(|(_, model)| !model.is_empty()) else {
            return Err(ModelError(format!(
                "`{name}` isn't `provider:model`: put {USUAL} and a colon before the name"
            )));
        };
        let kind = AdapterKind::from_lower_str(&provider.to_lowercase()).ok_or_else(|| {
            ModelError(format!("there is no provider `{provider}`: use one such as {USUAL}"))
        })?;
        let client =
            genai::Client::builder().build().map_err(|error| ModelError(error.to_string()))?;
        Ok(Self { client, model: ModelIden::new(kind, model), base_url: None, api_key: None })
    }

    /// Talks to another server. It gets no key but one from [`with_api_key`](Self::with_api_key).
    pub fn with_base_url(self, url: &str) -> Result<Self, ModelError> {
        let mut url = parse_http_url(url).map_err(ModelError)?;
        url.set_path(&format!("{}/", url.path().trim_end_matches('/')));
        Ok(Self { base_url: Some(url.into()), ..self })
    }

    /// Uses this key, and not the provider's usual variable.
    pub fn with_api_key(self, key: impl Into<String>) -> Self {
        Self { api_key: Some(AuthData::from_single(key)), ..self }
    }

    /// The environment variable that the key will be read from, if one is needed.
    pub fn key_variable(&self) -> Option<&'static str> {
        let needed = self.base_url.is_none() && self.api_key.is_none();
        self.model.adapter_kind.default_key_env_name().filter(|_| needed)
    }

    async fn attempt(&self, request: ModelRequest<'_>) -> Result<Message, Fault> {
        let mut target = self.client.resolve_service_target(self.model.clone()).await?;
        if let Some(url) = &self.base_url {
            (target.endpoint, target.auth) =
                (Endpoint::from_owned(url.as_str()), AuthData::from_single("none"));
        }
        target.auth = self.api_key.clone().unwrap_or(target.auth);
        let mut options = ChatOptions::default()
            .with_capture_content(true)
            .with_capture_tool_calls(true)
            .with_capture_reasoning_content(true)
            .with_capture_usage(true)
            .with_stream_header_timeout(SILENCE_LIMIT)
            .with_stream_read_timeout(SILENCE_LIMIT);
        let kind = self.model.adapter_kind;
        // The others cache a repeated prefix without being asked.
        if kind == AdapterKind::Anthropic {
            options = options.with_cache_control(CacheControl::Ephemeral);
        }

        let mut events = self
            .client
            .exec_chat_stream(target, convert::request(request, kind), Some(&options))
            .await?
            .stream;
        let id = Uuid::now_v7().to_string();
        while let Some(event) = events.next().await {
            match event? {
                ChatStreamEvent::Chunk(chunk) => (request.on_text)(&id, &chunk.content),
                ChatStreamEvent::End(end) => return Ok(convert::reply(end, id, kind)),
                _ => {}
            }
        }
        Err(Fault { text: "its reply broke off".into(), passing: true, retry_after: None })
    }
}

struct Fault {
    text: String,
    passing: bool,
    retry_after: Option<Duration>,
}

impl From<genai::Error> for Fault {
    fn from(error: genai::Error) -> Self {
        let error = match &error {
            genai::Error::WebStream { error: inner, .. } => inner.downcast_ref().unwrap_or(&error),
            _ => &error,
        };
        let passing = match error.status() {
            Some(status) => matches!(status.as_u16(), 408 | 429 | 500..),
            None => {
                matches!(error, genai::Error::WebStream { .. } | genai::Error::ChatResponse { .. })
            }
        };
        let seconds = error
            .headers()
            .and_then(|headers| headers.get("retry-after")?.to_str().ok()?.parse().ok());
        let text = match error {
            genai::Error::HttpError { status, body, .. } => format!("it answered {status}: {body}"),
            genai::Error::WebStream { error, .. } => error_chain(&**error),
            other => other.to_string(),
        };
        Self {
            text: text.chars().take(1_000).collect(),
            passing,
            retry_after: seconds.map(Duration::from_secs),
        }
    }
}

#[async_trait]
impl Model for Provider {
    async fn reply(&self, request: ModelRequest<'_>) -> Result<Message, ModelError> {
        let backoff = ExponentialBuilder::new()
            .with_min_delay(Duration::from_millis(500))
            .with_max_times(5)
            .with_jitter();
        (|| self.attempt(request))
            .retry(backoff)
            .when(|fault| fault.passing)
            .adjust(|fault, pause| {
                pause.map(|pause| fault.retry_after.unwrap_or(pause).min(LONGEST_PAUSE))
            })
            .notify(|fault, pause| {
                tracing::warn!(
                    "the model call failed, and is retried in {pause:.1?}: {}",
                    fault.text
                )
            })
            .await
            .map_err(|fault| {
                let (provider, name) =
                    (self.model.adapter_kind.as_lower_str(), &self.model.model_name);
                ModelError(format!("the model {provider}:{name} failed: {}", fault.text))
            })
    }
}
