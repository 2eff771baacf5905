//! A hook can change one request, and not rig's history. So notices are kept here, and put back
//! into each request at the place where the model first saw them.

use std::sync::Arc;

use asyncagent_core::{Command, Message, ThreadId, ToolCall, Uuid};
use asyncagent_middleware::{Conversation, Middleware, TaskError};
use rig_agent::{
    agent::hook::{
        AgentHook, DispatchAction, DispatchEvent, HookContext, RunSettled, SettledOutcome,
    },
    core::{
        effect::EffectKind,
        message::{self as rig, ToolName, ToolResultContent},
    },
    tool::{DynamicTool, ToolExecutionError, ToolOutput},
};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokio::sync::Mutex;

use crate::convert::{from_rig, parts, to_rig};

/// One conversation's background tasks: the tools for a rig agent, and the hook that brings it
/// their outcomes. Clones share everything.
#[derive(Clone)]
pub struct Tasks {
    subagents: Middleware,
    state: Arc<Mutex<Saved>>,
}

/// What to store beside rig's history.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Saved {
    conversation: Conversation,
    notices: Vec<Placed>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
struct Placed {
    notice: Message,
    /// The position and fingerprint of the message that it follows.
    after: (usize, Uuid),
    /// Whether it was in a run that succeeded, and so became history.
    kept: bool,
}

fn fingerprint(message: &rig::Message) -> Uuid {
    Uuid::new_v5(&Uuid::nil(), json!(from_rig(message)).to_string().as_bytes())
}

impl Placed {
    /// Finds its place again, which may have moved up. False if that part of the history is gone.
    fn anchor(&mut self, history: &[rig::Message]) -> bool {
        let (before, print) = self.after;
        let place = match self.kept {
            true => {
                history.iter().take(before + 1).rposition(|message| fingerprint(message) == print)
            }
            false => history
                .get(before)
                .filter(|message| fingerprint(message) == print)
                .map(|_| before)
                .or(history.len().checked_sub(1)),
        };
        place.map(|place| self.after = (place, fingerprint(&history[place]))).is_some()
    }
}

impl Tasks {
    /// A prompt for the turn that follows a wake. The hook adds the outcomes after it.
    pub const WAKE: &str = "(A background task has news. This is not from the user.)";

    /// A new conversation's tasks.
    pub fn new(subagents: &Middleware, id: impl Into<ThreadId>) -> Self {
        Self::restore(
            subagents,
            Saved { conversation: subagents.conversation(id), notices: Vec::new() },
        )
    }

    /// Goes on from what [`saved`](Self::saved) gave.
    pub fn restore(subagents: &Middleware, saved: Saved) -> Self {
        Self { subagents: subagents.clone(), state: Arc::new(Mutex::new(saved)) }
    }

    /// What to store.
    pub async fn saved(&self) -> Saved {
        let mut state = self.state.lock().await;
        // The history is rig's to store, so it stays out of the copy.
        let messages = std::mem::take(&mut state.conversation.messages);
        let saved = state.clone();
        state.conversation.messages = messages;
        saved
    }

    /// Reads or changes the conversation, such as its tasks or its run context.
    pub async fn with_conversation<T>(&self, access: impl FnOnce(&mut Conversation) -> T) -> T {
        access(&mut self.state.lock().await.conversation)
    }

    /// The tools, for `AgentBuilder::dynamic_tools`.
    pub fn tools(&self) -> Vec<DynamicTool> {
        let tools = self.subagents.tools().iter().filter_map(|spec| {
            let (tasks, name) = (self.clone(), spec.name.clone());
            let call =
                move |args| Box::pin(tasks.clone().call(ToolCall::new("", &name, args))) as _;
            Some(DynamicTool::new(
                ToolName::new(&spec.name).ok()?,
                &spec.description,
                spec.parameters.clone(),
                call,
            ))
        });
        tools.collect()
    }

    async fn call(self, call: ToolCall) -> Result<ToolOutput, ToolExecutionError> {
        let waits = call.name == self.subagents.names().wait;
        // The lock is fair, so calls act in the order in which rig began them.
        let mut state = self.state.clone().lock_owned().await;
        let run = async move {
            let Command { mut messages, tasks } =
                self.subagents.call(&state.conversation, &call).await;
            state.conversation.tasks.extend(tasks);
            messages.pop()
        };
        // A launch is recorded even if rig's run is dropped meanwhile.
        let reply = if waits { run.await } else { tokio::spawn(run).await.ok().flatten() };
        let reply = reply.ok_or_else(|| ToolExecutionError::other("the call was cut off"))?;
        ToolOutput::content(parts(&reply, ToolResultContent::text, ToolResultContent::Image))
    }

    /// See [`Middleware::wake`]. Follow it with a turn on [`WAKE`](Self::WAKE).
    pub async fn wake(&self) {
        self.subagents.wake(&self.saved().await.conversation).await;
    }

    /// See [`Middleware::wake_or_done`].
    pub async fn wake_or_done(&self) -> bool {
        self.subagents.wake_or_done(&self.saved().await.conversation).await
    }

    /// See [`Middleware::answer`].
    pub async fn answer(&self, task_id: &str, answer: impl Into<Value>) -> Result<(), TaskError> {
        let conversation = &mut self.state.lock().await.conversation;
        conversation.apply(self.subagents.answer(conversation, task_id, answer).await?);
        Ok(())
    }
}

/// The history with each notice after the message that it follows.
fn weave<T>(
    history: &[rig::Message],
    notices: &[Placed],
    own: impl Fn(&rig::Message) -> Vec<T>,
    notice: impl Fn(&Message) -> Option<T>,
) -> Vec<T> {
    let (mut woven, mut notices) = (Vec::new(), notices.iter().peekable());
    for (place, message) in history.iter().enumerate() {
        woven.extend(own(message));
        while let Some(placed) = notices.next_if(|placed| placed.after.0 <= place) {
            woven.extend(notice(&placed.notice));
        }
    }
    woven
}

impl AgentHook for Tasks {
    async fn on_dispatch(&self, _: &HookContext, event: DispatchEvent<'_>) -> DispatchAction {
        let EffectKind::Completion { request, stream } = event.kind else {
            return DispatchAction::Proceed;
        };
        let (history, Some(last)) = (&request.chat_history, request.chat_history.last()) else {
            return DispatchAction::Proceed;
        };
        let Saved { conversation, notices } = &mut *self.state.lock().await;
        notices.retain_mut(|placed| placed.anchor(history));
        notices.sort_by_key(|placed| placed.after.0);
        // This is what a fork copies, and what tells whether a roster is needed.
        conversation.messages = weave(history, notices, from_rig, |notice| Some(notice.clone()));

        let command = self.subagents.notices(conversation).await;
        let after = (history.len() - 1, fingerprint(last));
        notices.extend(command.messages.iter().map(|notice| Placed {
            notice: notice.clone(),
            after,
            kept: false,
        }));
        conversation.apply(command);

        let mut request = request.clone();
        request.chat_history = weave(history, notices, |message| vec![message.clone()], to_rig);
        DispatchAction::Patch(EffectKind::Completion { request, stream: *stream })
    }

    async fn on_run_settled(&self, _: &HookContext, event: RunSettled<'_>) {
        if matches!(event.outcome, SettledOutcome::Response(_)) {
            self.state.lock().await.notices.iter_mut().for_each(|placed| placed.kept = true);
        }
    }
}
