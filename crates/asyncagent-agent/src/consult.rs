//! One call to the agent's model: how long it may wait, what it shows meanwhile, and its reply.

use std::{collections::HashSet, convert::Infallible, time::Duration};

use asyncagent_asgi_local::GraphError;
use asyncagent_core::{Message, Role, Uuid};
use asyncagent_middleware::Middleware;
use tokio::{sync::watch, time::Instant};
use tracing::{Instrument, Span, field::Empty};

use crate::{
    ModelError, ModelRequest, compaction, fit,
    model::PERSONS_PATIENCE,
    session::{Session, THINKING},
};

const ASK_AGAIN: &str = "Your reply was empty. Give your answer now. This is not from the user.";

/// Why a run ends before the model has had its say.
pub enum Halt {
    /// The user's new input ended a wait, and has its own run queued.
    YieldToUser,
    Failed(GraphError),
}

impl From<GraphError> for Halt {
    fn from(error: GraphError) -> Self {
        Self::Failed(error)
    }
}

impl Session<'_> {
    /// The model's next message, ready to be saved.
    pub async fn next_reply(&mut self) -> Result<Message, Halt> {
        self.check_limits()?;
        let mut reply = self.ask_model(None).await?;
        let is_empty = !reply.is_reply() && reply.tool_calls.is_empty();
        if is_empty && !self.asked_again && !self.must_see_tasks_through() {
            self.asked_again = true;
            self.spend_unseen(&reply);
            reply = self.ask_model(Some(Message::human(ASK_AGAIN))).await?;
        }
        reply.role = Role::Ai;
        reply.id.get_or_insert_with(|| Uuid::now_v7().to_string());
        // Some providers leave ids out, or give all of a message's calls the same one.
        let mut ids = HashSet::new();
        for call in &mut reply.tool_calls {
            if call.id.is_empty() || !ids.insert(call.id.clone()) {
                call.id = format!("call_{}", Uuid::new_v4().simple());
            }
        }
        self.count_step(&reply)?;
        Ok(self.bill(reply))
    }

    /// `aside` is shown after the conversation, and isn't stored.
    async fn ask_model(&mut self, aside: Option<Message>) -> Result<Message, Halt> {
        let (agent, run) = (self.agent, self.run.clone());
        let guidance = agent.subagents.as_ref().map_or("", Middleware::guidance);
        let format = agent.output.as_ref().map_or("", |format| &format.instruction);
        let parts =
            [agent.prompt.as_str(), guidance, format].into_iter().filter(|part| !part.is_empty());
        let system = parts.collect::<Vec<_>>().join("\n\n");
        let on_text = |id: &str, text: &str| run.stream_text(id, text);
        let with_aside = aside.map(|aside| [&self.conversation.messages[..], &[aside]].concat());
        let messages = with_aside.as_ref().unwrap_or(&self.conversation.messages);
        let request = ModelRequest::new(system.trim(), messages, &agent.specs);
        let mut request = request.streaming_to(&on_text);

        let mut reply = self.consult(request).await?;
        // A model that doesn't say why it failed may have been given too much.
        if reply.is_err() && fit::tokens(messages) > agent.compact_at {
            let shorter = fit::fit(messages, agent.compact_at);
            request.messages = &shorter;
            reply = self.consult(request).await?;
        }
        Ok(reply.map_err(GraphError::from)?)
    }

    /// Calls the model, and shows what the call waits for as the run's progress.
    pub async fn consult(
        &self,
        request: ModelRequest<'_>,
    ) -> Result<Result<Message, ModelError>, Halt> {
        self.run.check_budget().await.map_err(GraphError::from)?;
        let (waits, reasons) = watch::channel(String::new());
        let on_wait = |reason: &str| {
            if *waits.borrow() != reason {
                waits.send_replace(reason.to_owned());
            }
        };
        let attended = self.is_attended();
        let patience = if attended { PERSONS_PATIENCE } else { Duration::MAX };
        let waited = self.failing_since.lock().map_or(Duration::ZERO, |since| since.elapsed());
        let request = ModelRequest {
            context: self.run.context(),
            thread_id: Some(self.run.thread_id()),
            retry_for: self.agent.retry_for.min(patience).saturating_sub(waited),
            attended,
            on_wait: &on_wait,
            ..request
        };
        let (began, span) = (Instant::now(), self.model_span());
        let reply = tokio::select! {
            biased;
            reply = self.agent.model.reply(request).instrument(span.clone()) => reply,
            Err(halt) = self.show_waits(reasons) => return Err(halt),
        };
        record(&span, &reply);
        let mut failing_since = self.failing_since.lock();
        *failing_since = reply.is_err().then(|| failing_since.unwrap_or(began));
        Ok(reply)
    }

    async fn show_waits(&self, mut reasons: watch::Receiver<String>) -> Result<Infallible, Halt> {
        let mut is_waiting = false;
        loop {
            // The user's turn must not queue for an hour behind a wake. It has the notices too.
            let gives_way = is_waiting && self.is_wake() && self.conversation.lineage.is_none();
            tokio::select! {
                _ = reasons.changed() => is_waiting = true,
                () = self.run.followed(), if gives_way => return Err(Halt::YieldToUser),
            }
            let activity = format!("{THINKING}: {}", *reasons.borrow_and_update());
            self.run.progress(activity).await.map_err(GraphError::from)?;
        }
    }

    /// A caller can say so. A supervisor that is nobody's task is there to talk with a person.
    fn is_attended(&self) -> bool {
        let is_task = self.conversation.lineage.is_some();
        let converses = self.agent.subagents.is_some() && !is_task && !self.is_wake();
        self.run.run().settings.attended || converses
    }

    /// The model fills in what only it knows.
    fn model_span(&self) -> Span {
        // At this level, so that a warning has these ids by default.
        tracing::warn_span!(
            "model",
            thread_id = %self.run.thread_id(),
            run_id = %self.run.run().id,
            otel.name = format_args!("chat {}", self.agent.model.name()),
            otel.kind = "client",
            otel.status_code = Empty,
            gen_ai.operation.name = "chat",
            gen_ai.conversation.id = %self.run.thread_id(),
            gen_ai.provider.name = Empty,
            gen_ai.request.model = Empty,
            gen_ai.request.temperature = Empty,
            gen_ai.request.max_tokens = Empty,
            gen_ai.response.id = Empty,
            gen_ai.response.model = Empty,
            gen_ai.usage.input_tokens = Empty,
            gen_ai.usage.output_tokens = Empty,
            gen_ai.usage.cache_read.input_tokens = Empty,
            gen_ai.usage.cache_creation.input_tokens = Empty,
            server.address = Empty,
            "error.type" = Empty,
        )
    }

    /// Counts the tokens of a reply that isn't stored. The next one that is accounts for them.
    pub fn spend_unseen(&mut self, reply: &Message) {
        let usage = reply.usage().unwrap_or_default();
        self.unbilled += usage;
        self.tokens = self.tokens.saturating_add(usage.total_tokens);
    }

    fn bill(&mut self, mut reply: Message) -> Message {
        let mut usage = reply.usage().unwrap_or_default();
        self.tokens = self.tokens.saturating_add(usage.total_tokens);
        if self.unbilled.is_zero() {
            return reply;
        }
        reply.set_metadata(compaction::OWN_TOKENS, usage.total_tokens);
        usage += std::mem::take(&mut self.unbilled);
        reply.with_usage(usage)
    }
}

fn record(span: &Span, reply: &Result<Message, ModelError>) {
    let Ok(reply) = reply else {
        span.record("otel.status_code", "error").record("error.type", "model_error");
        return;
    };
    let Some(usage) = reply.usage() else { return };
    let cached = usage.input_token_details;
    for (field, tokens) in [
        ("gen_ai.usage.input_tokens", usage.input_tokens),
        ("gen_ai.usage.output_tokens", usage.output_tokens),
        ("gen_ai.usage.cache_read.input_tokens", cached.cache_read),
        ("gen_ai.usage.cache_creation.input_tokens", cached.cache_creation),
    ] {
        // OpenTelemetry has no unsigned numbers, and would export one as text.
        span.record(field, i64::try_from(tokens).unwrap_or(i64::MAX));
    }
}
