use std::collections::{HashMap, HashSet};

use asyncagent_asgi_local::{Graph, GraphError, RunContext, Standby, Step};
use asyncagent_core::{JsonMap, Message, Role, ThreadId, ToolSpec, Uuid, async_trait};
use asyncagent_middleware::Middleware;
use tracing::{Instrument, field::Empty};

use crate::{Model, ModelRequest, Tool, calls, saved_tasks, session::Session};

/// Calls a model, runs the tools that it asks for, and repeats until it only talks.
#[must_use]
pub struct Agent {
    pub(crate) model: Box<dyn Model>,
    pub(crate) tools: HashMap<String, Box<dyn Tool>>,
    pub(crate) subagents: Option<Middleware>,
    pub(crate) asks: bool,
    pub(crate) compact_at: u64,
    specs: Vec<ToolSpec>,
    prompt: String,
    max_steps: usize,
    token_budget: Option<u64>,
}

impl Agent {
    /// An agent with no prompt and no tools.
    pub fn new(model: impl Model) -> Self {
        Self {
            model: Box::new(model),
            tools: HashMap::new(),
            subagents: None,
            asks: false,
            compact_at: 100_000,
            specs: Vec::new(),
            prompt: String::new(),
            max_steps: 100,
            token_budget: None,
        }
    }

    /// Sets the system prompt.
    pub fn with_system_prompt(self, prompt: impl Into<String>) -> Self {
        Self { prompt: prompt.into(), ..self }
    }

    /// Adds a tool, in place of any with the same name.
    pub fn with_tool(mut self, tool: impl Tool) -> Self {
        let spec = tool.spec();
        self.tools.insert(spec.name.clone(), Box::new(tool));
        self.offer(spec)
    }

    /// Adds the tool `ask_person`, which pauses the run as `waiting` until a person answers.
    pub fn with_questions(self) -> Self {
        Self { asks: true, ..self }.offer(calls::ask_spec())
    }

    /// Makes it a supervisor, with the middleware's tools, guidance and notices.
    pub fn with_subagents(self, subagents: Middleware) -> Self {
        let agent = subagents.tools().iter().cloned().fold(self, Self::offer);
        Self { subagents: Some(subagents), ..agent }
    }

    /// How many model calls one run may make. The default is 100.
    pub fn with_max_steps(self, max_steps: usize) -> Self {
        Self { max_steps, ..self }
    }

    /// Fails a run that has taken this many tokens, before its next model call. None by default.
    pub fn with_token_budget(self, tokens: u64) -> Self {
        Self { token_budget: Some(tokens), ..self }
    }

    /// Summarises the older part of a conversation that passes this many tokens. The default is
    /// 100,000. The thread keeps every message; only what the model sees is shortened.
    pub fn with_compaction_at(self, tokens: u64) -> Self {
        Self { compact_at: tokens, ..self }
    }

    fn offer(mut self, spec: ToolSpec) -> Self {
        self.specs.retain(|known| known.name != spec.name);
        self.specs.push(spec);
        self
    }

    pub(crate) fn check_limits(&self, session: &Session<'_>) -> Result<(), GraphError> {
        if let Some(budget) = self.token_budget.filter(|budget| session.tokens >= *budget) {
            return Err(format!(
                "the limit `token_budget` of {budget} is spent: {} tokens were used",
                session.tokens
            )
            .into());
        }
        if session.model_calls >= self.max_steps {
            return Err(format!(
                "the limit `max_steps` of {} model calls is reached",
                self.max_steps
            )
            .into());
        }
        Ok(())
    }

    async fn call_model(&self, session: &mut Session<'_>) -> Result<Message, GraphError> {
        self.check_limits(session)?;
        let guidance = self.subagents.as_ref().map_or("", Middleware::guidance);
        let system = format!("{}\n\n{guidance}", self.prompt);
        let run = &session.run;
        let on_text = |id: &str, text: &str| run.stream_text(id, text);
        let request = ModelRequest::new(system.trim(), &session.conversation.messages, &self.specs);
        // At this level, so that a warning has these ids by default.
        let span = tracing::warn_span!("model", thread_id = %run.thread_id(), run_id = %run.run().id, input_tokens = Empty, output_tokens = Empty, otel.status_code = Empty);
        let reply = self.model.reply(request.streaming_to(&on_text)).instrument(span.clone()).await;
        let mut reply = reply.inspect_err(|_| _ = span.record("otel.status_code", "error"))?;
        if let Some(usage) = reply.usage() {
            span.record("input_tokens", usage.input_tokens)
                .record("output_tokens", usage.output_tokens);
        }

        reply.role = Role::Ai;
        reply.id.get_or_insert_with(|| Uuid::now_v7().to_string());
        // Some providers leave ids out, or give all of a message's calls the same one.
        let mut ids = HashSet::new();
        for call in reply
            .tool_calls
            .iter_mut()
            .filter(|call| call.id.is_empty() || !ids.insert(call.id.clone()))
        {
            call.id = format!("call_{}", Uuid::new_v4().simple());
        }
        Ok(session.count(reply))
    }
}

#[async_trait]
impl Graph for Agent {
    async fn run(&self, run: RunContext) -> Result<Step, GraphError> {
        let mut session = Session::open(self, run)?;
        let mut cut_off = session.run.attempt() > 1;
        loop {
            if calls::run(&mut session, std::mem::take(&mut cut_off)).await?
                == calls::Next::YieldToUser
            {
                return Ok(session.closing_step(Vec::new()));
            }
            session.take_notices().await?;
            if session.compact().await? {
                // For the roster.
                session.take_notices().await?;
            }
            if session.has_the_last_word() {
                match session.await_own_tasks().await? {
                    true => continue,
                    false => return Ok(session.closing_step(Vec::new())),
                }
            }
            let reply = self.call_model(&mut session).await?;
            if reply.tool_calls.is_empty() && !session.must_see_tasks_through() {
                return Ok(session.closing_step(vec![reply]));
            }
            session.save_reply(reply).await?;
        }
    }

    async fn stand_by(&self, thread: RunContext) -> Result<Standby, GraphError> {
        Session::open(self, thread)?.stand_by().await
    }

    async fn clean_up(&self, thread: &ThreadId, state: JsonMap) {
        let Some(subagents) = &self.subagents else { return };
        let mut conversation = subagents.conversation(thread.clone());
        conversation.tasks = saved_tasks(subagents, &state).unwrap_or_default();
        let _nowhere_to_save = subagents.cancel_all(&conversation).await;
    }
}
