use std::{sync::LazyLock, time::Duration};

use asyncagent_core::{JsonMap, Message, ThreadId, ToolSpec, async_trait};

/// A model couldn't reply, or couldn't be set up.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct ModelError(pub String);

/// How long a person is kept waiting for a model that fails.
pub(crate) const PERSONS_PATIENCE: Duration = Duration::from_secs(60);

static NO_CONTEXT: LazyLock<JsonMap> = LazyLock::new(JsonMap::new);

/// One call to a model.
#[derive(Clone, Copy)]
#[non_exhaustive]
pub struct ModelRequest<'a> {
    /// The system prompt, which may be empty.
    pub system: &'a str,
    /// The conversation.
    pub messages: &'a [Message],
    /// The tools that it may call.
    pub tools: &'a [ToolSpec],
    /// The run context, by which a service can bill a user or choose a key.
    pub context: &'a JsonMap,
    /// The conversation's thread, if it has one.
    pub thread_id: Option<&'a ThreadId>,
    /// How long to wait out a passing fault.
    pub retry_for: Duration,
    /// Whether a person is waiting, so that the call should go ahead of background work.
    pub attended: bool,
    /// Takes the id that the reply will have, and the next piece of its text.
    pub on_text: &'a (dyn Fn(&str, &str) + Send + Sync),
    /// Takes the reason whenever the call has to wait, such as `it answered 429 Too Many Requests`.
    pub on_wait: &'a (dyn Fn(&str) + Send + Sync),
}

impl<'a> ModelRequest<'a> {
    /// A request with no context, whose streamed text goes nowhere. It gives up after a minute.
    pub fn new(system: &'a str, messages: &'a [Message], tools: &'a [ToolSpec]) -> Self {
        Self {
            system,
            messages,
            tools,
            context: &NO_CONTEXT,
            thread_id: None,
            retry_for: PERSONS_PATIENCE,
            attended: false,
            on_text: &|_, _| {},
            on_wait: &|_| {},
        }
    }

    /// Sets [`on_text`](Self::on_text).
    pub fn streaming_to(self, on_text: &'a (dyn Fn(&str, &str) + Send + Sync)) -> Self {
        Self { on_text, ..self }
    }
}

/// A language model.
#[async_trait]
pub trait Model: Send + Sync + 'static {
    /// The next message, with its tool calls and usage. It does its own retrying, for up to
    /// [`ModelRequest::retry_for`].
    async fn reply(&self, request: ModelRequest<'_>) -> Result<Message, ModelError>;

    /// What traces call it.
    fn name(&self) -> &str {
        "model"
    }
}
