//! One attempt's working copy of the conversation, and its writes to the thread.

use std::collections::{BTreeMap, BTreeSet};

use asyncagent_asgi_local::{GraphError, RunContext, Step};
use asyncagent_core::{
    Command, Lineage, Location, Message, Role, Status, TaskId, TaskRecord, Usage,
};
use asyncagent_middleware::Conversation;
use parking_lot::Mutex;
use tokio::time::Instant;

use crate::{Agent, compaction::History, saved_tasks, saving};

pub(crate) const THINKING: &str = "waiting for its model";

const GO_ON: &str =
    "That try failed or was cut short. Go on with the task. This is not from the user.";

pub(crate) struct Session<'a> {
    pub agent: &'a Agent,
    pub run: RunContext,
    /// What the model sees.
    pub conversation: Conversation,
    /// How many of the thread's messages the conversation's first one stands for.
    pub summarised: usize,
    /// The tasks whose records have been written since the model's last reply, or were closed at the start.
    pub unshelved: BTreeSet<TaskId>,
    /// The model calls that count toward `max_steps`.
    pub steps: usize,
    pub tokens: u64,
    /// Tokens spent on a reply that isn't stored, which the next one accounts for.
    pub unbilled: Usage,
    /// The tokens of tasks on other servers that steps have counted, until `conversation` has them.
    counted: Mutex<BTreeMap<TaskId, Usage>>,
    /// How often the model has been asked to make its reply fit the output schema.
    pub corrections: usize,
    /// Whether the run has a message that could stand as its result.
    pub has_replied: bool,
    /// Whether a graph that wraps the agent has asked first, and will ask the same again.
    is_after_a_question: bool,
    /// Whether an empty reply has been asked for again.
    pub asked_again: bool,
    /// Whether a summary has failed, so that the run doesn't pay for one at each step.
    pub summary_failed: bool,
    /// When the model calls that have failed in a row began. They share one `retry_for`.
    pub failing_since: Mutex<Option<Instant>>,
}

impl<'a> Session<'a> {
    pub fn new(agent: &'a Agent, run: RunContext, history: History) -> Result<Self, GraphError> {
        let mut conversation = Conversation::new(run.thread_id().clone());
        conversation.messages = history.messages;
        conversation.messages.iter_mut().for_each(Message::spell_out_input);
        (conversation.context, conversation.trace) = (run.context().clone(), run.trace().clone());
        conversation.lineage = Lineage::of_task(run.thread_id(), run.metadata());
        if let Some(subagents) = &agent.subagents {
            conversation.tasks = saved_tasks(subagents, run.state())?;
        }
        let closed = conversation.tasks.iter().filter(|record| !record.is_open());
        Ok(Self {
            agent,
            unshelved: closed.map(|record| record.task_id.clone()).collect(),
            conversation,
            summarised: history.summarised,
            steps: history.steps,
            tokens: run.run().usage.total_tokens,
            unbilled: Usage::default(),
            counted: Mutex::default(),
            corrections: 0,
            has_replied: run.run().reply.is_some(),
            is_after_a_question: run.has_used_an_answer(),
            asked_again: false,
            summary_failed: false,
            failing_since: Mutex::default(),
            run,
        })
    }

    /// Whether the run began with no input, because of its own tasks.
    pub fn is_wake(&self) -> bool {
        self.run.run().input.is_empty() && !self.run.run().is_answer()
    }

    pub fn has_the_last_word(&self) -> bool {
        let last = self.conversation.messages.last();
        last.is_none_or(|last| last.role == Role::Ai) && self.unheard().next().is_none()
    }

    pub fn step(&self, command: &Command) -> Step {
        let Some(subagents) = &self.agent.subagents else { return command.messages.clone().into() };
        let mut step = saving(subagents, &self.conversation, command);
        // The engine adds up the tasks that it has itself.
        for record in command.tasks.iter().filter(|record| record.location != Location::InProcess) {
            let saved = self.conversation.tasks.get(record.task_id.as_str()).map(TaskRecord::usage);
            let mut counted = self.counted.lock();
            let before = counted.entry(record.task_id.clone()).or_insert(saved.unwrap_or_default());
            step.usage_elsewhere += record.usage().since(*before);
            *before = record.usage().max(*before);
        }
        step
    }

    /// Takes in what has been saved.
    pub fn apply(&mut self, Command { messages, tasks }: Command) {
        self.unshelved.extend(tasks.iter().map(|record| record.task_id.clone()));
        self.counted.get_mut().clear();
        tasks.into_iter().for_each(|record| self.conversation.tasks.merge(record));
        messages.into_iter().for_each(|message| self.conversation.push(message));
    }

    /// Adds the steers that have come to what the model sees. The engine has stored them.
    pub async fn take_steers(&mut self) -> Result<(), GraphError> {
        for mut steer in self.run.new_steers().await? {
            steer.spell_out_input();
            self.conversation.push(steer);
        }
        Ok(())
    }

    /// A retry mustn't take what the failed run said last for its answer.
    pub async fn reopen_after_a_failure(&mut self) -> Result<(), GraphError> {
        match self.run.run().is_retry() && !self.has_replied && self.has_the_last_word() {
            true => self.save(Message::aside(GO_ON).into()).await,
            false => Ok(()),
        }
    }

    pub async fn save(&mut self, command: Command) -> Result<(), GraphError> {
        if !command.is_empty() {
            self.run.save(self.step(&command)).await?;
            let closes_tasks = command.tasks.iter().any(|record| !record.is_open());
            self.apply(command);
            if let Some(subagents) = self.agent.subagents.as_ref().filter(|_| closes_tasks) {
                subagents.follow(&self.conversation);
            }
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
        self.has_replied |= reply.is_reply();
        self.conversation.push(reply);
        let mut step = Step::from(Vec::from_iter(self.conversation.messages.last().cloned()))
            .with_activity(activity);
        // An answer may still be on its way down to a task that asks.
        let is_waiting = |task: &TaskRecord| *task.status() == Status::Waiting;
        let relays = self.run.run().is_answer() && self.conversation.tasks.open().any(is_waiting);
        step.spends_answers = !relays && !self.is_after_a_question;
        self.shelve(&mut step);
        step.standby = launches.then_some(true);
        Ok(self.run.save(step).await?)
    }

    pub fn closing_step(&mut self, reply: Option<Message>) -> Step {
        let has_unheard = reply.is_none() && self.unheard().next().is_some();
        let standby = self.conversation.tasks.open().len() > 0 || has_unheard;
        let mut step = Step::from(Vec::from_iter(reply)).with_standby(standby);
        if !step.messages.is_empty() {
            self.shelve(&mut step);
        }
        step
    }
}
