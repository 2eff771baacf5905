//! What one run may spend.

use asyncagent_asgi_local::GraphError;
use asyncagent_core::{Message, Role};
use asyncagent_middleware::is_notice;

use crate::session::Session;

/// How the error of a run that met a limit starts.
pub const LIMIT: &str = "the limit";

/// Acknowledging a notice is free, or a supervisor of many tasks would run out of steps.
fn is_step(before: Option<&Message>, reply: &Message) -> bool {
    !reply.tool_calls.is_empty() || !before.is_some_and(is_notice)
}

/// The model calls among a run's messages that count toward `max_steps`.
pub fn steps_in(output: &[Message]) -> usize {
    let befores = [None].into_iter().chain(output.iter().map(Some));
    let pairs = befores.zip(output);
    pairs.filter(|(before, reply)| reply.role == Role::Ai && is_step(*before, reply)).count()
}

impl Session<'_> {
    /// Whether another model call may be made.
    pub fn check_limits(&self) -> Result<(), GraphError> {
        if let Some(budget) = self.agent.token_budget.filter(|budget| self.tokens >= *budget) {
            let used = self.tokens;
            return Err(format!(
                "{LIMIT} `token_budget` of {budget} is spent: {used} tokens were used"
            )
            .into());
        }
        let may_be_free = self.conversation.messages.last().is_some_and(is_notice);
        if may_be_free { Ok(()) } else { self.check_steps() }
    }

    /// Counts a reply that is about to be added to the conversation.
    pub fn count_step(&mut self, reply: &Message) -> Result<(), GraphError> {
        if is_step(self.conversation.messages.last(), reply) {
            self.check_steps()?;
            self.steps += 1;
        }
        Ok(())
    }

    fn check_steps(&self) -> Result<(), GraphError> {
        if let Some(limit) = self.run.run().settings.recursion_limit
            && self.steps >= limit.div_ceil(2) as usize
        {
            return Err(format!("{LIMIT} `recursion_limit` of {limit} steps is reached").into());
        }
        let limit = self.agent.max_steps;
        match self.steps < limit {
            true => Ok(()),
            false => Err(format!("{LIMIT} `max_steps` of {limit} model calls is reached").into()),
        }
    }
}
