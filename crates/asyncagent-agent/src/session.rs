//! One attempt's working copy of the conversation, and its writes to the thread.

use asyncagent_asgi_local::{GraphError, RunContext, Step};
use asyncagent_core::{Command, Lineage, Message, Role, Usage};
use asyncagent_middleware::Conversation;

use crate::{Agent, compaction, saved_tasks, saving};

pub(crate) const THINKING: &str = "waiting for its model";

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
