//! A hook can change one request, and not rig's history. So notices are kept here, and put back
//! into each request at the place where the model first saw them.

use std::{collections::HashMap, sync::Arc};

use asyncagent_core::{Command, Message, ThreadId, ToolCall, Uuid};
use asyncagent_middleware::{Conversation, Middleware, TaskError, TaskView};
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
use tokio::sync::{Mutex, MutexGuard};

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
    /// How many of rig's runs have succeeded.
    #[serde(default)]
    runs: u64,
    #[serde(skip)]
    turn: Option<Turn>,
    /// Whether the servers have been asked for launches that a crash kept from being saved.
    #[serde(skip)]
    is_recovered: bool,
}

/// The run that is under way. Rig doesn't save it before its tools run, so a call's key comes from
/// what a repeat of the run has too.
#[derive(Clone, Debug)]
struct Turn {
    prompt: Uuid,
    calls: HashMap<String, u32>,
}

impl Saved {
    /// The history is rig's to store, so it stays out of the copy.
    fn copy(&mut self) -> Self {
        let messages = std::mem::take(&mut self.conversation.messages);
        let copy = Self { turn: None, is_recovered: false, ..self.clone() };
        self.conversation.messages = messages;
        copy
    }

    fn key_of(&mut self, call: &ToolCall) -> Option<String> {
        let (turn, mut args) = (self.turn.as_mut()?, call.args.clone());
        args.sort_all_objects();
        let call = format!("{} {args}", call.name);
        let count = turn.calls.entry(call.clone()).or_default();
        *count += 1;
        Some(format!("{} {} {count} {call}", self.runs, turn.prompt))
    }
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
            Saved {
                conversation: subagents.conversation(id),
                notices: Vec::new(),
                runs: 0,
                turn: None,
                is_recovered: false,
            },
        )
    }

    /// Goes on from what [`saved`](Self::saved) gave.
    pub fn restore(subagents: &Middleware, saved: Saved) -> Self {
        Self { subagents: subagents.clone(), state: Arc::new(Mutex::new(saved)) }
    }

    /// What to store.
    pub async fn saved(&self) -> Saved {
        self.state.lock().await.copy()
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
        // The lock is fair, so calls act in the order in which rig began them.
        let mut state = self.state.clone().lock_owned().await;
        let reply = if call.name == self.subagents.names().wait {
            // On a copy, so that answers and other calls go on meanwhile.
            let conversation = state.copy().conversation;
            drop(state);
            let Command { mut messages, tasks } = self.subagents.call(&conversation, &call).await;
            self.state.lock().await.conversation.tasks.extend(tasks);
            messages.pop()
        } else {
            // A launch is recorded even if rig's run is dropped meanwhile.
            let run = tokio::spawn(async move {
                let Command { mut messages, tasks } = match state.key_of(&call) {
                    Some(key) => {
                        self.subagents.call_with_key(&state.conversation, &call, &key).await
                    }
                    None => self.subagents.call(&state.conversation, &call).await,
                };
                state.conversation.tasks.extend(tasks);
                messages.pop()
            });
            run.await.ok().flatten()
        };
        let reply = reply.ok_or_else(|| ToolExecutionError::other("the call was cut off"))?;
        ToolOutput::content(parts(&reply, ToolResultContent::text, ToolResultContent::Image))
    }

    /// The state, once it has any task that was started in a turn which a crash cut off.
    async fn recovered(&self) -> MutexGuard<'_, Saved> {
        let mut state = self.state.lock().await;
        if !state.is_recovered {
            let outcome = self.subagents.manage(&mut state.conversation).recover().await;
            state.is_recovered = outcome.is_ok();
        }
        state
    }

    async fn conversation(&self) -> Conversation {
        self.recovered().await.copy().conversation
    }

    /// See [`Middleware::tasks`].
    pub async fn list(&self) -> Vec<TaskView> {
        self.subagents.tasks(&self.conversation().await).await
    }

    /// See [`Middleware::wake`]. Follow it with a turn on [`WAKE`](Self::WAKE).
    pub async fn wake(&self) {
        self.subagents.wake(&self.conversation().await).await;
    }

    /// See [`Middleware::wake_or_done`].
    pub async fn wake_or_done(&self) -> bool {
        self.subagents.wake_or_done(&self.conversation().await).await
    }

    /// See [`Middleware::answer`].
    pub async fn answer(
        &self,
        task_id: &str,
        question_id: &str,
        answer: impl Into<Value>,
    ) -> Result<(), TaskError> {
        let conversation = &mut self.recovered().await.conversation;
        self.subagents.manage(conversation).answer(task_id, question_id, answer).await.map(drop)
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
    async fn on_dispatch(&self, context: &HookContext, event: DispatchEvent<'_>) -> DispatchAction {
        let EffectKind::Completion { request, stream } = event.kind else {
            return DispatchAction::Proceed;
        };
        let (history, Some(last)) = (&request.chat_history, request.chat_history.last()) else {
            return DispatchAction::Proceed;
        };
        let Saved { conversation, notices, turn, .. } = &mut *self.recovered().await;
        if context.turn() <= 1 || turn.is_none() {
            *turn = Some(Turn { prompt: fingerprint(last), calls: HashMap::new() });
        }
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
            let mut state = self.state.lock().await;
            state.notices.iter_mut().for_each(|placed| placed.kept = true);
            (state.runs, state.turn) = (state.runs + 1, None);
        }
    }
}
