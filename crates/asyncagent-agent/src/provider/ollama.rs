//! An Ollama that doesn't know the option `truncate` drops the oldest messages of a prompt that
//! doesn't fit its context, and says nothing.

use std::time::Duration;

use serde_json::Value;

use super::{
    endpoint::Endpoint,
    fault::{Fault, Kind},
};

/// No model that Ollama loads has a smaller context.
const SMALLEST_CONTEXT: u64 = 2_048;

/// Fails if a request of about this many tokens, which has just been answered, can't have fitted.
pub async fn check_fit(
    http: &reqwest::Client,
    endpoint: &Endpoint,
    tokens: u64,
) -> Result<(), Fault> {
    // On the low side, so that a prompt that fits isn't refused.
    let tokens = tokens * 4 / 5;
    if tokens <= SMALLEST_CONTEXT {
        return Ok(());
    }
    let request = http.get(format!("{}/api/ps", endpoint.url)).timeout(Duration::from_secs(5));
    let loaded = async { request.send().await?.json::<Value>().await }.await.unwrap_or_default();
    let is_ours = |name: &str| {
        name == endpoint.model || name.strip_suffix(":latest") == Some(&endpoint.model)
    };
    let mut models = loaded["models"].as_array().into_iter().flatten();
    let ours = models.find(|found| found["name"].as_str().is_some_and(is_ours));
    match ours.and_then(|found| found["context_length"].as_u64()) {
        Some(context @ 1..) if context < tokens => Err(Fault::new(
            Kind::TooLong,
            format!(
                "Ollama kept only {context} of over {tokens} tokens: raise OLLAMA_CONTEXT_LENGTH"
            ),
        )),
        _ => Ok(()),
    }
}
