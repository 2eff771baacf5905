//! Real models, through `genai`.

mod convert;
mod fault;
mod ollama;

use std::{
    sync::{Arc, OnceLock},
    time::Duration,
};

use asyncagent_core::{Message, Uuid, async_trait, error_chain, hide_secrets, parse_http_url};
use backon::{ExponentialBuilder, Retryable};
use fault::Fault;
use futures::StreamExt;
use genai::{
    ModelIden, ServiceTarget,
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
    /// Made on first use, since reading the system's certificates is slow.
    clients: Arc<OnceLock<Result<(reqwest::Client, genai::Client), String>>>,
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
        Ok(Self {
            clients: Arc::default(),
            model: ModelIden::new(kind, model),
            base_url: None,
            api_key: None,
        })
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

    fn clients(&self) -> Result<&(reqwest::Client, genai::Client), Fault> {
        let build = || {
            // A key in a provider's own header would follow a redirect to any host.
            let http =
                reqwest::Client::builder().redirect(reqwest::redirect::Policy::none()).build();
            let http = http.map_err(|error| error_chain(&error))?;
            let client = genai::Client::builder().with_reqwest(http.clone()).build();
            Ok((http, client.map_err(|error| error.to_string())?))
        };
        self.clients.get_or_init(build).as_ref().map_err(Fault::lasting)
    }

    async fn attempt(&self, request: ModelRequest<'_>) -> Result<Message, Fault> {
        let mut target = self.clients()?.1.resolve_service_target(self.model.clone()).await?;
        if let Some(url) = &self.base_url {
            (target.endpoint, target.auth) =
                (Endpoint::from_owned(url.as_str()), AuthData::from_single("none"));
        }
        target.auth = self.api_key.clone().unwrap_or(target.auth);
        let key = target
            .auth
            .single_key_value()
            .ok()
            .filter(|_| self.api_key.is_some() || self.key_variable().is_some());
        self.exchange(target, request).await.map_err(|fault| {
            let text = hide_secrets(fault.text, key.as_deref());
            Fault { text: text.chars().take(1_000).collect(), ..fault }
        })
    }

    async fn exchange(
        &self,
        target: ServiceTarget,
        request: ModelRequest<'_>,
    ) -> Result<Message, Fault> {
        let ((http, client), endpoint) = (self.clients()?, target.endpoint.clone());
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

        let mut events = client
            .exec_chat_stream(target, convert::request(request, kind), Some(&options))
            .await?
            .stream;
        let id = Uuid::now_v7().to_string();
        while let Some(event) = events.next().await {
            match event? {
                ChatStreamEvent::Chunk(chunk) => (request.on_text)(&id, &chunk.content),
                ChatStreamEvent::End(end) => {
                    if kind == AdapterKind::Ollama {
                        ollama::check_fit(
                            http,
                            endpoint.base_url(),
                            &self.model.model_name,
                            request,
                        )
                        .await?;
                    }
                    return Fault::of_ending(&end, kind)
                        .map_or_else(|| Ok(convert::reply(end, id, kind)), Err);
                }
                _ => {}
            }
        }
        Err(Fault::broke_off())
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
                metrics::counter!("asyncagent_retries_total", "of" => "model").increment(1);
                // What follows the colon is the provider's, and may quote the conversation.
                let cause = fault.text.split(':').next();
                tracing::warn!(cause, "the model call failed, and is retried in {pause:.1?}");
            })
            .await
            .map_err(|fault| {
                let (provider, name) =
                    (self.model.adapter_kind.as_lower_str(), &self.model.model_name);
                ModelError(format!("the model {provider}:{name} failed: {}", fault.text))
            })
    }
}
