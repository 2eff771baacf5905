use asyncagent_core::{Message, ToolSpec, async_trait};

/// A model couldn't reply, or couldn't be set up.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct ModelError(pub String);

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
    /// Takes the id that the reply will have, and the next piece of its text.
    pub on_text: &'a (dyn Fn(&str, &str) + Send + Sync),
}

impl<'a> ModelRequest<'a> {
    /// A request whose streamed text goes nowhere.
    pub fn new(system: &'a str, messages: &'a [Message], tools: &'a [ToolSpec]) -> Self {
        Self { system, messages, tools, on_text: &|_, _| {} }
    }

    /// Sets [`on_text`](Self::on_text).
    pub fn streaming_to(self, on_text: &'a (dyn Fn(&str, &str) + Send + Sync)) -> Self {
        Self { on_text, ..self }
    }
}

/// A language model.
#[async_trait]
pub trait Model: Send + Sync + 'static {
    /// The next message, with its tool calls and usage. It does its own retrying.
    async fn reply(&self, request: ModelRequest<'_>) -> Result<Message, ModelError>;
}
