//! Model providers that refuse what the real ones refuse, and stream as the real ones do.
//!
//! They share no code with the client, so that a mistake in one isn't repeated in the other. Where
//! a rule came with a generation of models, it follows the model's name, as the real rule does.

/// Refuses the request with status 400 and the formatted text, unless the condition holds.
macro_rules! require {
    ($holds:expr, $($text:tt)+) => {
        let holds: bool = $holds;
        if !holds {
            return Err(format!($($text)+).into());
        }
    };
}

mod anthropic;
mod chat_completions;
mod gemini;
mod media;
mod ollama;
mod openai;
mod prompt;
mod responses;
mod wire;

use std::collections::VecDeque;
use std::sync::Arc;

use parking_lot::Mutex;
use serde_json::{Value, json};
use wiremock::http::HeaderMap;
use wiremock::{MockServer, Request, ResponseTemplate};

use prompt::{Cache, Prompt, Usage};
use wire::{Refusal, Verdict, text};

/// Which provider a mock stands for.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    Responses,
    ChatCompletions,
    Anthropic,
    Gemini,
    Ollama,
    OpenRouter,
    Groq,
    DeepSeek,
    Vllm,
    LlamaCpp,
    GeminiCompatible,
}

impl Kind {
    pub const ALL: [Self; 11] = [
        Self::Responses,
        Self::ChatCompletions,
        Self::Anthropic,
        Self::Gemini,
        Self::Ollama,
        Self::OpenRouter,
        Self::Groq,
        Self::DeepSeek,
        Self::Vllm,
        Self::LlamaCpp,
        Self::GeminiCompatible,
    ];

    fn base_path(self) -> &'static str {
        match self {
            Self::Ollama => "",
            Self::Gemini => "/v1beta",
            Self::GeminiCompatible => "/v1beta/openai",
            Self::OpenRouter => "/api/v1",
            Self::Groq => "/openai/v1",
            _ => "/v1",
        }
    }
}

/// What the pretend model says.
#[derive(Clone, Debug, Default)]
pub struct Reply {
    /// Reaches the client as text only where the provider would show it.
    pub reasoning: Option<String>,
    pub text: String,
    pub calls: Vec<(String, Value)>,
}

/// An accepted request, as the model would understand it.
#[derive(Clone, Debug)]
pub struct Seen {
    pub model: String,
    /// All system text, wherever it stood, with blank lines between.
    pub system: String,
    /// The names of the function tools. The provider's own tools are left out.
    pub tools: Vec<String>,
    pub turns: Vec<Turn>,
    pub body: Value,
    pub headers: HeaderMap,
    pub path: String,
}

/// One step of the history.
#[derive(Clone, Debug, PartialEq, Hash)]
pub enum Turn {
    /// One text part, so that merging neighbouring messages makes no difference.
    User(String),
    Assistant {
        text: String,
        calls: Vec<(String, Value)>,
    },
    /// `call` is the one that the provider pairs it with. It has no name if a lenient server finds none.
    Result {
        call: (String, Value),
        text: String,
    },
    /// Follows the result that held it, if one did. An image given by URL is `image/*`.
    Attachment {
        media_type: String,
    },
}

/// What the pretend model can take.
#[derive(Clone, Copy, Debug)]
pub struct Rules {
    pub context_tokens: usize,
    pub takes_images: bool,
}

impl Default for Rules {
    fn default() -> Self {
        Self { context_tokens: 128_000, takes_images: true }
    }
}

/// A provider on a loopback port.
pub struct Mock {
    server: MockServer,
    provider: Arc<Provider>,
}

impl Mock {
    pub async fn start(
        kind: Kind,
        rules: Rules,
        script: impl Fn(&Seen) -> Reply + Send + Sync + 'static,
    ) -> Self {
        let provider =
            Arc::new(Provider { kind, rules, script: Box::new(script), state: Mutex::default() });
        let server = MockServer::builder().disable_request_recording().start().await;
        let responder = Arc::clone(&provider);
        wiremock::Mock::given(wiremock::matchers::any())
            .respond_with(move |request: &Request| responder.respond(request))
            .mount(&server)
            .await;
        Self { server, provider }
    }

    pub fn base_url(&self) -> String {
        format!("{}{}", self.server.uri(), self.provider.kind.base_path())
    }

    /// The requests that were accepted, oldest first.
    pub fn seen(&self) -> Vec<Seen> {
        self.provider.state.lock().seen.clone()
    }

    /// The text of each refusal, oldest first.
    pub fn refusals(&self) -> Vec<String> {
        self.provider.state.lock().refusals.clone()
    }

    /// Queues an answer for one model call, which then counts as neither seen nor refused.
    pub fn fail_next(&self, response: ResponseTemplate) {
        self.provider.state.lock().faults.push_back(response);
    }
}

struct Provider {
    kind: Kind,
    rules: Rules,
    script: Box<dyn Fn(&Seen) -> Reply + Send + Sync>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    seen: Vec<Seen>,
    refusals: Vec<String>,
    faults: VecDeque<ResponseTemplate>,
    cache: Cache,
}

/// A request that is yet to be judged.
struct Incoming<'a> {
    kind: Kind,
    rules: Rules,
    model: &'a str,
    body: &'a Value,
    http: &'a Request,
}

/// One wire format: the path after the base URL, its rules, and its stream.
struct Format {
    path: String,
    read: fn(&Incoming) -> Verdict<Prompt>,
    write: fn(&Incoming, &Prompt, &Reply, Usage) -> ResponseTemplate,
}

impl Provider {
    fn respond(&self, http: &Request) -> ResponseTemplate {
        if self.kind == Kind::Ollama {
            let loaded = self.state.lock().seen.last().map(|seen| seen.model.clone());
            if let Some(description) = ollama::describe(http.url.path(), self.rules, loaded) {
                return ResponseTemplate::new(200).set_body_json(description);
            }
        }
        if let Some(fault) = self.state.lock().faults.pop_front() {
            return fault;
        }
        self.answer(http).unwrap_or_else(|refusal| {
            self.state.lock().refusals.push(refusal.message.clone());
            self.refuse(&refusal)
        })
    }

    fn answer(&self, http: &Request) -> Verdict<ResponseTemplate> {
        let path = http.url.path();
        let body: Value = http
            .body_json()
            .map_err(|error| format!("The request body is not valid JSON: {error}"))?;
        let model = match self.kind {
            Kind::Gemini => gemini::model(path),
            _ => text(&body["model"]),
        };
        let format = match self.kind {
            Kind::Responses => responses::format(),
            Kind::Anthropic => anthropic::format(),
            Kind::Gemini => gemini::format(model),
            Kind::Ollama => ollama::format(),
            _ => chat_completions::format(),
        };
        if path.strip_prefix(self.kind.base_path()) != Some(&format.path) {
            return Err(Refusal::new(404, format!("Invalid URL ({} {path})", http.method)));
        }
        let streams = match self.kind {
            Kind::Gemini => {
                http.url.query_pairs().any(|(key, value)| key == "alt" && value == "sse")
            }
            Kind::Ollama => body["stream"] != false,
            _ => body["stream"] == true,
        };
        require!(
            streams,
            "This mock only streams, though the real provider would take the request."
        );
        require!(!model.is_empty(), "model is required");

        let request = Incoming { kind: self.kind, rules: self.rules, model, body: &body, http };
        let prompt = (format.read)(&request)?;
        let seen = prompt.seen(&request);
        self.state.lock().seen.push(seen.clone());
        let reply = (self.script)(&seen);
        let usage = self.state.lock().cache.charge(model, &prompt, &reply);
        Ok((format.write)(&request, &prompt, &reply, usage))
    }

    fn refuse(&self, refusal: &Refusal) -> ResponseTemplate {
        let body = match self.kind {
            Kind::Responses => return responses::refuse(refusal),
            Kind::Anthropic => anthropic::error(refusal),
            Kind::Gemini => gemini::error(refusal),
            Kind::Ollama => json!({"error": refusal.message}),
            kind => chat_completions::error(kind, refusal),
        };
        ResponseTemplate::new(refusal.status).set_body_json(body)
    }
}
