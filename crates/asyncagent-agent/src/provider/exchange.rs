//! One request to a provider, and its streamed reply.

use std::time::Duration;

use asyncagent_core::{JsonMap, Message, Uuid};
use futures::StreamExt;
use rig_core::{
    catalog::ModelSpec,
    completion::{CacheRetention, CompletionRequest, CompletionResponse, Effort, Reasoning},
    providers::openai::wire::{OPENAI, OPENROUTER, by_name},
    streaming::{CompletionStream, Item, StreamEvent},
};
use serde_json::json;
use tokio::time::{Instant, timeout_at};
use tracing::Span;

use super::{
    Provider, ReasoningEffort,
    endpoint::Api,
    fault::{Fault, Kind},
    gate::Pass,
    ollama, reply,
    tools::Toolbox,
    transport::Transport,
    view::View,
};
use crate::ModelRequest;

/// A reply that goes on for longer, or grows larger, is a model in a loop.
const LONGEST_REPLY: Duration = Duration::from_secs(3 * 3600);
const LARGEST_REPLY: usize = 16 << 20;

pub struct Exchange<'a> {
    provider: &'a Provider,
    key: &'a str,
    request: ModelRequest<'a>,
    tools: Toolbox<'a>,
}

impl<'a> Exchange<'a> {
    pub fn new(provider: &'a Provider, key: &'a str, request: ModelRequest<'a>) -> Self {
        let (span, endpoint) = (Span::current(), &provider.endpoint);
        if !span.is_disabled() {
            let address = reqwest::Url::parse(&endpoint.url).ok();
            span.record("gen_ai.provider.name", endpoint.vendor())
                .record("gen_ai.request.model", &endpoint.model)
                .record("gen_ai.request.temperature", provider.temperature)
                .record(
                    "gen_ai.request.max_tokens",
                    provider.max_tokens.and_then(|tokens| i64::try_from(tokens).ok()),
                )
                .record("server.address", address.as_ref().and_then(|url| url.host_str()));
        }
        Self { provider, key, request, tools: Toolbox::new(request.tools) }
    }

    pub async fn once(&self, view: &View<'_>, pass: &Pass<'_>) -> Result<Message, Fault> {
        self.ask(view, pass).await.map_err(|fault| {
            if fault.kind == Kind::Passing && fault.mentions(&["certificate"]) {
                self.provider.pool.discard();
            }
            let headers = self.provider.headers.values().filter_map(|value| value.to_str().ok());
            fault.fit_to_show(headers.chain([self.key]))
        })
    }

    async fn ask(&self, view: &View<'_>, pass: &Pass<'_>) -> Result<Message, Fault> {
        let Provider { endpoint, pool, headers, .. } = self.provider;
        let client = pool.client(&endpoint.url)?;
        let model = endpoint.connect(self.key, Transport::new(client.clone(), headers.clone()));
        let id = Uuid::now_v7().to_string();
        let response = self.read(model.stream(self.completion(view))?, &id, pass).await?;
        if endpoint.api == Api::Ollama {
            ollama::check_fit(&client, endpoint, view.tokens()).await?;
        }
        Span::current()
            .record("gen_ai.response.id", response.response_id())
            .record("gen_ai.response.model", response.model());
        if let Some(fault) = Fault::of_ending(&response) {
            return Err(fault);
        }
        let mut reply = reply::message(response, &self.tools);
        reply.id = Some(id);
        view.sign(&mut reply);
        Ok(reply)
    }

    async fn read(
        &self,
        mut stream: CompletionStream,
        id: &str,
        pass: &Pass<'_>,
    ) -> Result<CompletionResponse, Fault> {
        let idle = self.provider.idle_timeout.min(LONGEST_REPLY);
        let (began, mut size) = (Instant::now(), 0);
        let mut last_news = None;
        loop {
            let Ok(item) = timeout_at(last_news.unwrap_or(began) + idle, stream.next()).await
            else {
                return Err(Fault::new(Kind::Passing, format!("it sent nothing new in {idle:?}")));
            };
            // Comments and pings keep a connection open, and say nothing of the model behind it.
            let event = match item.transpose()? {
                Some(Item::Event(event)) => event,
                Some(Item::Unknown(_)) => continue,
                None => return Ok(stream.finish().await?),
            };
            if last_news.replace(Instant::now()).is_none() {
                pass.accepted();
            }
            size += match &event {
                StreamEvent::Text { text, .. } => {
                    (self.request.on_text)(id, text);
                    text.len()
                }
                StreamEvent::Reasoning { text, .. } | StreamEvent::Arguments { json: text, .. } => {
                    text.len()
                }
                _ => 1,
            };
            if size > LARGEST_REPLY || began.elapsed() > LONGEST_REPLY {
                return Err(Fault::new(
                    Kind::Lasting,
                    "its reply went on past 16 MiB or three hours",
                ));
            }
        }
    }

    fn completion(&self, view: &View<'_>) -> CompletionRequest {
        let Provider { endpoint, temperature, max_tokens, reasoning_effort, extra_body, .. } =
            self.provider;
        let mut completion = CompletionRequest::from(view.history(&self.tools));
        completion.tools = self.tools.definitions();
        (completion.temperature, completion.max_tokens) = (*temperature, *max_tokens);

        let mut body = JsonMap::new();
        // Of a compatible server, nothing is known but the usual field.
        let is_generic = endpoint.api == Api::ChatCompletions
            && (endpoint.dialect.name == OPENAI.name || by_name(endpoint.dialect.name).is_none());
        match reasoning_effort {
            Some(effort) if is_generic => {
                drop(body.insert("reasoning_effort".into(), json!(effort)))
            }
            effort => {
                completion.options.reasoning = effort.map(|effort| reasoning(effort, view.spec()))
            }
        }
        match endpoint.api {
            Api::Responses => {
                body.insert("store".into(), false.into());
                let is_openai = endpoint.dialect.name == OPENAI.name && !endpoint.is_custom;
                // It routes a conversation to the machine that has its prefix.
                if let Some(thread_id) = self.request.thread_id.filter(|_| is_openai) {
                    let key = Uuid::new_v5(&Uuid::nil(), thread_id.as_str().as_bytes());
                    body.insert("prompt_cache_key".into(), json!(key));
                }
            }
            // Or it would drop the oldest messages, the task among them, and say nothing.
            Api::Ollama => body.extend(["truncate", "shift"].map(|key| (key.into(), false.into()))),
            // The other models behind it cache without being asked.
            _ if endpoint.dialect.name == OPENROUTER.name
                && endpoint.model.contains("anthropic/") =>
            {
                completion.options.cache = Some(CacheRetention::Short);
            }
            _ => {}
        }
        body.extend(extra_body.clone());
        completion.additional_params = (!body.is_empty()).then(|| body.into());
        completion
    }
}

/// A model that takes a budget of tokens, and no level, gets a budget.
fn reasoning(effort: ReasoningEffort, spec: Option<&ModelSpec>) -> Reasoning {
    let (level, tokens) = match effort {
        ReasoningEffort::None => return Reasoning::Off,
        ReasoningEffort::Minimal => (Effort::Minimal, 1_024),
        ReasoningEffort::Low => (Effort::Low, 2_048),
        ReasoningEffort::Medium => (Effort::Medium, 8_192),
        ReasoningEffort::High => (Effort::High, 16_384),
        ReasoningEffort::XHigh => (Effort::XHigh, 24_576),
        ReasoningEffort::Max => (Effort::Max, 31_744),
    };
    let without_levels = spec.map(|spec| &spec.reasoning).filter(|it| it.levels.is_empty());
    match without_levels.and_then(|support| support.budget.as_ref()) {
        Some(range) => Reasoning::Budget { tokens: tokens.max(*range.start()).min(*range.end()) },
        None => level.into(),
    }
}
