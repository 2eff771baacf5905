//! One attempt's working copy of the conversation, and its writes to the thread.

use asyncagent_asgi_local::{GraphError, RunContext, Step};
use asyncagent_core::{Command, JsonMap, Lineage, Message, Role, TaskState, Usage};
use asyncagent_middleware::{Conversation, Middleware};
use serde::Deserialize;
use serde_json::json;

use crate::{Agent, compaction};

pub(crate) const THINKING: &str = "waiting for its model";

/// The tasks in the state of a thread that a supervisor [`Agent`] has run on.
pub fn saved_tasks(
    subagents: &Middleware,
    state: &JsonMap,
) -> Result<TaskState, serde_json::Error> {
    state
        .get(&subagents.names().state_key)
        .map_or_else(|| Ok(TaskState::default()), TaskState::deserialize)
}

/// The one write that stores a command on a thread, in the form that [`saved_tasks`] reads.
pub fn saving(subagents: &Middleware, conversation: &Conversation, command: &Command) -> Step {
    let mut step = Step::from(command.messages.clone());
    for update in &command.tasks {
        let mut record = update.clone();
        if let Some(saved) = conversation.tasks.get(record.task_id.as_str()) {
            record.merge(saved);
        }
        step.standby = step.standby.or(record.is_open().then_some(true));
        step =
            step.with_state(&subagents.names().state_key, record.task_id.as_str(), json!(record));
    }
    step
}

pub(crate) struct Session<'a> {
    pub agent: &'a Agent,
    pub run: RunContext,
    /// What the model sees.
    pub conversation: Conversation,
    /// How many of the thread's messages the conversation's first one stands for.
    pub summarised: usize,
    pub model_calls: usize,
    pub tokens: u64,
    /// Tokens spent on a summary, which the next reply accounts for.
    pub unbilled: Usage,
}

impl<'a> Session<'a> {
    pub fn open(agent: &'a Agent, run: RunContext) -> Result<Self, GraphError> {
        let mut conversation = Conversation::new(run.thread_id().clone());
        let summarised;
        (summarised, conversation.messages) = compaction::view(&run);
        (conversation.context, conversation.trace) = (run.context().clone(), run.trace().clone());
        conversation.lineage = Lineage::read(run.metadata());
        if let Some(subagents) = &agent.subagents {
            conversation.tasks = saved_tasks(subagents, run.state())?;
        }
        let model_calls = run.output().iter().filter(|message| message.role == Role::Ai).count();
        let tokens = run.run().usage.total_tokens;
        Ok(Self {
            agent,
            run,
            conversation,
            summarised,
            model_calls,
            tokens,
            unbilled: Usage::default(),
        })
    }

    pub fn has_the_last_word(&self) -> bool {
        self.conversation.messages.last().is_none_or(|message| message.role == Role::Ai)
    }

    /// Counts a reply against the run's limits.
    pub fn count(&mut self, mut reply: Message) -> Message {
        let mut usage = reply.usage().unwrap_or_default();
        self.model_calls += 1;
        self.tokens = self.tokens.saturating_add(usage.total_tokens);
        if !self.unbilled.is_zero() {
            reply.set_metadata(compaction::OWN_TOKENS, usage.total_tokens);
            usage += std::mem::take(&mut self.unbilled);
            reply = reply.with_usage(usage);
        }
        reply
    }

    pub fn step(&self, command: &Command) -> Step {
        match &self.agent.subagents {
            Some(subagents) => saving(subagents, &self.conversation, command),
            None => command.messages.clone().into(),
        }
    }

    pub async fn save(&mut self, command: Command) -> Result<(), GraphError> {
        if !command.is_empty() {
            self.run.save(self.step(&command)).await?;
            self.conversation.apply(command);
        }
        Ok(())
    }

    /// Stores the model's message before any of its tools run.
    pub async fn save_reply(&mut self, reply: Message) -> Result<(), GraphError> {
        let names: Vec<_> = reply.tool_calls.iter().map(|call| call.name.as_str()).collect();
        let activity = match names.is_empty() {
            true => "waiting for its own tasks".to_owned(),
            false => format!("calling {}", names.join(", ")),
        };
        // If the run is stopped from here on, somebody has to find out what these calls did.
        let launches = self
            .agent
            .subagents
            .as_ref()
            .is_some_and(|ours| names.iter().any(|name| ours.handles(name)));
        self.conversation.push(reply);
        let mut step = Step::from(Vec::from_iter(self.conversation.messages.last().cloned()))
            .with_activity(activity);
        step.standby = launches.then_some(true);
        Ok(self.run.save(step).await?)
    }

    pub fn closing_step(&self, messages: Vec<Message>) -> Step {
        Step::from(messages).with_standby(self.conversation.tasks.open().len() > 0)
    }
}
