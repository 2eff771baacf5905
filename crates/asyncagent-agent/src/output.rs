//! How a run ends: with its last reply or, under an output schema, with valid data.

use asyncagent_asgi_local::Step;
use asyncagent_core::{Message, Role};
use serde_json::Value;

use crate::{consult::Halt, session::Session};

/// How often a model may correct a reply that doesn't fit.
const CORRECTIONS: usize = 2;

/// What the model is told of the schema, and the check of a reply against it.
pub struct Format {
    pub instruction: String,
    read: Box<Reader>,
}

type Reader = dyn Fn(&str) -> Result<Value, String> + Send + Sync;

#[cfg(feature = "schemas")]
impl From<asyncagent_core::Schema> for Format {
    fn from(schema: asyncagent_core::Schema) -> Self {
        let instruction = format!(
            "When you have finished, reply with JSON alone, which must fit this JSON Schema:\n{}",
            schema.json()
        );
        let read = move |reply: &str| {
            let data = asyncagent_core::json_in(reply)
                .map_err(|error| format!("it isn't JSON alone ({error})"))?;
            schema.check(&data).map(|()| data).map_err(|faults| faults.to_string())
        };
        Self { instruction, read: Box::new(read) }
    }
}

impl Session<'_> {
    /// The run's last step, or `None` if the model has been asked to correct itself. Without
    /// `reply`, the last word is one that has been saved.
    pub async fn conclude(&mut self, reply: Option<Message>) -> Result<Option<Step>, Halt> {
        let Some(format) =
            self.agent.output.as_ref().filter(|_| reply.is_some() || self.has_replied)
        else {
            return Ok(Some(self.closing_step(reply)));
        };
        let saved = self.conversation.messages.last().filter(|last| last.role == Role::Ai);
        let text = reply.as_ref().or(saved).map(Message::text).unwrap_or_default();
        let fault = match (format.read)(&text) {
            Ok(data) => return Ok(Some(self.closing_step(reply).with_data(data))),
            Err(fault) => fault,
        };
        if let Some(reply) = reply {
            self.save_reply(reply).await?;
        }
        if self.corrections == CORRECTIONS {
            let why = format!(
                "the model's reply doesn't fit `output_schema`, after {CORRECTIONS} corrections: {fault}"
            );
            return Err(Halt::Failed(why.into()));
        }
        self.corrections += 1;
        let ask = format!(
            "Your reply doesn't fit the schema: {fault}\nReply again, with the JSON alone. This is not from the user."
        );
        self.save(Message::aside(ask).into()).await?;
        Ok(None)
    }
}
