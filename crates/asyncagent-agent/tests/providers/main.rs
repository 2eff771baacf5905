//! Real providers' rules, as mocks that refuse what the real ones are documented to refuse.

mod conversation;
mod histories;
mod mock;
mod outages;
mod refusals;
mod settings;

use asyncagent_agent::{Model, ModelError, ModelRequest, Provider};
use asyncagent_core::{Message, ToolSpec};
use base64::{Engine, prelude::BASE64_STANDARD};
use mock::{Kind, Mock, Reply, Rules};
use serde_json::{Value, json};

/// A model with the strictest rules that each provider has.
fn name(kind: Kind) -> &'static str {
    match kind {
        Kind::Responses => "openai-responses:gpt-5.6",
        Kind::ChatCompletions => "openai:gpt-5",
        Kind::Anthropic => "anthropic:claude-opus-5-5",
        Kind::Gemini => "gemini:gemini-3-pro-preview",
        Kind::Ollama => "ollama:qwen3:8b",
        Kind::OpenRouter => "openrouter:anthropic/claude-opus-5.5",
        Kind::Groq => "groq:meta-llama/llama-4-scout-17b-16e-instruct",
        Kind::DeepSeek => "deepseek:deepseek-v4-pro",
        Kind::Vllm => "vllm:Qwen/Qwen3-32B",
        Kind::LlamaCpp => "llama.cpp:local",
        Kind::GeminiCompatible => "openai:gemini-3-pro-preview",
    }
}

fn provider(name: &str, url: &str) -> Provider {
    Provider::new(name).unwrap().with_base_url(url).unwrap().with_api_key("SECRET")
}

fn says(text: &str) -> Reply {
    Reply { text: text.into(), ..Reply::default() }
}

/// A provider whose model thinks, and then says "ok".
async fn agreeable(kind: Kind, rules: Rules) -> (Mock, Provider) {
    let mock =
        Mock::start(kind, rules, |_| Reply { reasoning: Some("Hm.".into()), ..says("ok") }).await;
    let provider = provider(name(kind), &mock.base_url());
    (mock, provider)
}

fn tool(name: &str, parameters: Value) -> ToolSpec {
    ToolSpec { name: name.into(), description: "A tool.".into(), parameters }
}

async fn ask(model: &Provider, messages: &[Message]) -> Result<Message, ModelError> {
    model.reply(ModelRequest::new("Be brief.", messages, &[tool("look", json!({}))])).await
}

/// The start of a PNG of this width, padded to this many bytes.
fn png(width: u32, bytes: usize) -> String {
    let mut file = b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR".to_vec();
    file.extend(width.to_be_bytes().into_iter().chain([0, 0, 0, 1, 8, 2, 0, 0, 0]));
    file.resize(bytes.max(64), 0);
    BASE64_STANDARD.encode(file)
}

fn image(media_type: &str, base64: &str) -> Value {
    json!({"type": "image", "mime_type": media_type, "base64": base64})
}

#[track_caller]
fn assert_says(said: &str, words: &str) {
    assert!(said.contains(words), "{words:?} is not in: {said:.3000}");
}
