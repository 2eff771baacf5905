use std::sync::Arc;

use asyncagent_core::{Command, ThreadId, ToolCall, ToolSpec};
use futures::{Stream, StreamExt};

use crate::{
    Conversation, MiddlewareBuilder, Names, conversation::Call, subagents::Subagents,
    tools::start::Launches, turn::Turn,
};

/// Gives an agent background subagents. One serves any number of conversations, holds nothing
/// that a restart would lose, and is cheap to clone.
#[derive(Clone)]
pub struct Middleware(pub(crate) Arc<Shared>);

pub(crate) struct Shared {
    pub subagents: Subagents,
    pub names: Names,
    pub tools: Vec<ToolSpec>,
    pub guidance: String,
    pub launches: Launches,
    pub max_depth: u32,
    pub max_tasks: usize,
}

impl Middleware {
    /// Starts setting one up.
    pub fn builder() -> MiddlewareBuilder {
        MiddlewareBuilder::new()
    }

    /// The tools to offer the model.
    pub fn tools(&self) -> &[ToolSpec] {
        &self.0.tools
    }

    /// Text to add to the system prompt.
    pub fn guidance(&self) -> &str {
        &self.0.guidance
    }

    /// What the tools are called.
    pub fn names(&self) -> &Names {
        &self.0.names
    }

    /// Whether a tool of this name is one of ours.
    pub fn handles(&self, tool_name: &str) -> bool {
        self.0.names.tool(tool_name).is_some()
    }

    /// An empty conversation that saves its tasks under this middleware's state key.
    pub fn conversation(&self, id: impl Into<ThreadId>) -> Conversation {
        let mut conversation = Conversation::new(id);
        conversation.state_key.clone_from(&self.0.names.state_key);
        conversation
    }

    /// Runs our tools among the conversation's [pending calls](Conversation::pending_calls), and
    /// leaves yours alone. A failure is a tool message that the model can act on.
    ///
    /// Calls on different tasks run side by side, and calls on one task in the model's order. It
    /// is safe to call again after a crash, or after its future was dropped.
    pub async fn run_tools(&self, conversation: &Conversation) -> Command {
        let turn = Turn::new(self, conversation);
        let mut results: Vec<_> = turn.run(std::future::pending()).collect().await;
        results.sort_by_key(|(place, _)| *place);
        let mut all = Command::default();
        results.into_iter().for_each(|(_, command)| all.append(command));
        all
    }

    /// Like [`run_tools`](Self::run_tools), giving each call's result as soon as it is there. A
    /// wait ends early when `end_wait` resolves, which is how a user's new input gets through.
    pub fn tool_results<'a>(
        &'a self,
        conversation: &'a Conversation,
        end_wait: impl Future<Output = ()> + Send + 'a,
    ) -> impl Stream<Item = Command> + Send + 'a {
        Turn::new(self, conversation).run(end_wait).map(|(_, command)| command)
    }

    /// Runs one call, for a host that dispatches tools one at a time. Apply each command before
    /// the next call. Only a call that is in the conversation is protected against replay.
    pub async fn call(&self, conversation: &Conversation, call: &ToolCall) -> Command {
        let known = conversation
            .last_calls()
            .into_iter()
            .find(|known| known.result.is_none() && known.call == call);
        let call = known.unwrap_or_else(|| Call::loose(call));
        Turn::new(self, conversation).call(&call, &[], std::future::pending()).await
    }
}
