use async_trait::async_trait;
use serde_json::Value;

/// One attempt to tell a receiver that a run ended.
#[derive(Clone)]
pub struct WebhookCall {
    /// The same on every attempt, so that the receiver can spot repeats.
    pub id: String,
    /// Where to post.
    pub url: String,
    /// Whether the URL may lead to a private or loopback address.
    pub allow_private: bool,
    /// Headers that the receiver has asked for.
    pub headers: Vec<(&'static str, String)>,
    /// What to post.
    pub body: Value,
}

/// Why a webhook wasn't delivered. The text never quotes the URL, which may hold a token.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum WebhookError {
    /// Worth trying again.
    #[error("{0}")]
    Failed(String),
    /// It will never work.
    #[error("{0}")]
    Refused(String),
}

/// Posts webhooks for a server. `asyncagent-http` has one.
#[async_trait]
pub trait WebhookSender: Send + Sync + 'static {
    /// Makes one attempt, in at most 15 seconds. The server does the retrying.
    async fn send(&self, call: WebhookCall) -> Result<(), WebhookError>;
}
