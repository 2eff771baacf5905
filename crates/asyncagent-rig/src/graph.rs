use asyncagent_asgi_local::{Graph, GraphError, RunContext, Step};
use asyncagent_core::{Message, Usage, async_trait};
use rig_agent::Agent;

use crate::convert::{from_rig, to_rig};

/// A rig agent as a graph, so that it can be a subagent.
///
/// Its steps are saved when it ends. So a run that a restart cuts off fails as interrupted, and
/// its tools aren't run again.
pub struct RigGraph(Agent);

impl RigGraph {
    /// Wraps an agent.
    pub fn new(agent: Agent) -> Self {
        Self(agent)
    }
}

#[async_trait]
impl Graph for RigGraph {
    async fn run(&self, run: RunContext) -> Result<Step, GraphError> {
        if run.attempt() > 1 {
            return Err("the run was interrupted by a restart. It may have had effects, so it was not run again".into());
        }
        let mut given = run.given().to_vec();
        given.iter_mut().for_each(Message::spell_out_input);
        let mut history: Vec<_> = given.iter().filter_map(to_rig).collect();
        let prompt = history.pop().ok_or("there is no message to answer")?;
        let response = self.0.prompt(prompt).history(history).await?;
        // The first is the prompt, which the thread has.
        let mut messages: Vec<_> = response.messages.iter().skip(1).flat_map(from_rig).collect();
        let usage = Usage::new(
            response.usage.input_tokens.unwrap_or(0),
            response.usage.output_tokens.unwrap_or(0),
        );
        let last = messages.pop().map(|last| last.with_usage(usage));
        messages.extend(last);
        Ok(messages.into())
    }
}
