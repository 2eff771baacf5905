//! Ollama drops the oldest messages of a prompt that doesn't fit its context, and says nothing.
//! The first to go is the task itself.

use serde_json::Value;

use super::fault::Fault;
use crate::ModelRequest;

/// No model that Ollama loads has a smaller context.
const SMALLEST_CONTEXT: u64 = 2_048;

/// Fails if the request, which the model has just answered, can't have fitted.
pub async fn check_fit(
    http: &reqwest::Client,
    base_url: &str,
    model: &str,
    request: ModelRequest<'_>,
) -> Result<(), Fault> {
    // Five bytes a token is on the low side, so that a prompt that fits isn't refused.
    let said = request.messages.iter().map(|message| message.text().len());
    let tools = request.tools.iter().map(|tool| tool.description.len());
    let tokens = (request.system.len() + said.chain(tools).sum::<usize>()) as u64 / 5;
    if tokens <= SMALLEST_CONTEXT {
        return Ok(());
    }
    let loaded =
        async { http.get(format!("{base_url}api/ps")).send().await?.json::<Value>().await };
    let loaded = loaded.await.unwrap_or_default();
    let is_ours = |name: &str| name == model || name.strip_suffix(":latest") == Some(model);
    let mut models = loaded["models"].as_array().into_iter().flatten();
    let ours = models.find(|found| found["name"].as_str().is_some_and(is_ours));
    match ours.and_then(|found| found["context_length"].as_u64()) {
        Some(context @ 1..) if context < tokens => Err(Fault::lasting(format!(
            "the conversation has over {tokens} tokens, and Ollama kept only {context}: \
             raise OLLAMA_CONTEXT_LENGTH, or lower `compact_at`"
        ))),
        _ => Ok(()),
    }
}
