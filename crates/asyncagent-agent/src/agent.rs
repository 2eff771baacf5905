use std::{collections::HashMap, time::Duration};

use asyncagent_asgi_local::{Graph, GraphError, RunContext, Standby, Step, Thread};
use asyncagent_core::{JsonMap, ThreadId, Timestamp, ToolSpec, async_trait, clock};
use asyncagent_middleware::Middleware;
use tracing::Span;

use crate::{
    Model, Tool, calls,
    compaction::{self, History},
    consult::Halt,
    messaging,
    output::Format,
    saved_tasks,
    session::Session,
};

/// Calls a model, runs the tools that it asks for, and repeats until it only talks.
#[must_use]
pub struct Agent {
    pub(crate) model: Box<dyn Model>,
    pub(crate) tools: HashMap<String, Box<dyn Tool>>,
    pub(crate) subagents: Option<Middleware>,
    pub(crate) asks: bool,
    pub(crate) messages_supervisor: bool,
    pub(crate) output: Option<Format>,
    pub(crate) compact_at: u64,
    pub(crate) specs: Vec<ToolSpec>,
    pub(crate) prompt: String,
    pub(crate) max_steps: usize,
    pub(crate) token_budget: Option<u64>,
    pub(crate) retry_for: Duration,
    /// A failure from before this may have been another configuration's.
    pub(crate) made_at: Timestamp,
    max_concurrent: Option<usize>,
}

impl Agent {
    /// An agent with no prompt and no tools.
    pub fn new(model: impl Model) -> Self {
        Self {
            model: Box::new(model),
            tools: HashMap::new(),
            subagents: None,
            asks: false,
            messages_supervisor: false,
            output: None,
            compact_at: 100_000,
            specs: Vec::new(),
            prompt: String::new(),
            max_steps: 100,
            token_budget: None,
            retry_for: Duration::from_secs(3600),
            made_at: clock::now(),
            max_concurrent: None,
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
        Self { asks: true, ..self }.offer(messaging::person_spec())
    }

    /// Adds the tools `tell_supervisor`, which sends a note and goes on, and `ask_supervisor`,
    /// which pauses the run as `waiting` until the supervisor answers.
    pub fn with_supervisor_messages(self) -> Self {
        messaging::supervisor_specs()
            .into_iter()
            .fold(Self { messages_supervisor: true, ..self }, Self::offer)
    }

    /// Has each run end with data that fits the schema. The model may correct a reply twice, and
    /// then the run fails with the reason.
    #[cfg(feature = "schemas")]
    pub fn with_output_schema(self, schema: asyncagent_core::Schema) -> Self {
        Self { output: Some(schema.into()), ..self }
    }

    /// Makes it a supervisor, with the middleware's tools, guidance and notices.
    pub fn with_subagents(self, subagents: Middleware) -> Self {
        let agent = subagents.tools().iter().cloned().fold(self, Self::offer);
        Self { subagents: Some(subagents), ..agent }
    }

    /// How many model calls one run may make. The default is 100. A call that answers a notice
    /// and calls no tool is free.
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

    /// How long a task waits out an outage or a rate limit of its model. The default is an hour.
    /// A turn that a person is waiting on gives up after a minute at most.
    pub fn with_retry_for(self, retry_for: Duration) -> Self {
        Self { retry_for, ..self }
    }

    /// How many of its runs may be at work at once. Others are `pending`. No limit by default.
    pub fn with_max_concurrent(self, runs: usize) -> Self {
        Self { max_concurrent: Some(runs), ..self }
    }

    fn offer(mut self, spec: ToolSpec) -> Self {
        self.specs.retain(|known| known.name != spec.name);
        self.specs.push(spec);
        self
    }
}

/// Takes steps until the model has nothing more to do, and returns the last.
async fn converse(session: &mut Session<'_>) -> Result<Step, Halt> {
    let mut cut_off = session.run.attempt() > 1;
    session.reopen_after_a_failure().await?;
    loop {
        calls::run(session, std::mem::take(&mut cut_off)).await?;
        session.take_steers().await?;
        session.take_notices().await?;
        if session.compact().await? {
            // For the roster.
            session.take_notices().await?;
        }
        if session.has_the_last_word() {
            if !session.await_own_tasks().await?
                && let Some(last) = session.conclude(None).await?
            {
                return Ok(last);
            }
            continue;
        }
        let reply = session.next_reply().await?;
        let is_last = reply.tool_calls.is_empty()
            && !session.must_see_tasks_through()
            && !session.run.has_steer();
        if is_last && (reply.is_reply() || session.has_replied) {
            match session.conclude(Some(reply)).await? {
                Some(last) => return Ok(last),
                None => continue,
            }
        }
        session.save_reply(reply).await?;
        if is_last {
            return Err(Halt::Failed("the model gave an empty reply, twice".into()));
        }
    }
}

#[async_trait]
impl Graph for Agent {
    async fn run(&self, run: RunContext) -> Result<Step, GraphError> {
        Span::current()
            .record("gen_ai.operation.name", "invoke_agent")
            .record("gen_ai.agent.name", &*run.run().graph_id)
            .record("gen_ai.conversation.id", run.thread_id().as_str());
        let history = History::for_the_model(&run).await?;
        let mut session = Session::new(self, run, history)?;
        match converse(&mut session).await {
            Ok(step) => Ok(step),
            Err(Halt::YieldToUser) => Ok(session.closing_step(None)),
            Err(Halt::Failed(error)) => Err(error),
        }
    }

    fn takes_steers(&self) -> bool {
        true
    }

    fn max_concurrent(&self) -> Option<usize> {
        self.max_concurrent
    }

    async fn stand_by(&self, thread: RunContext) -> Result<Standby, GraphError> {
        let history = Box::pin(History::since_the_last_reply(&thread)).await?;
        let mut session = Session::new(self, thread, history)?;
        session.stand_by().await
    }

    fn history_from(&self, thread: &Thread, state: &JsonMap) -> usize {
        if thread.current.is_some() { compaction::summarised(state) } else { thread.message_count }
    }

    async fn clean_up(&self, thread: &ThreadId, state: JsonMap) {
        let Some(subagents) = &self.subagents else { return };
        let mut conversation = subagents.conversation(thread.clone());
        conversation.tasks = saved_tasks(subagents, &state).unwrap_or_default();
        let _nowhere_to_save = subagents.cancel_all(&conversation).await;
    }
}
