//! What a host saves, and what follows from its messages alone.

mod calls;
mod saved;
mod shown;

use std::{
    collections::{BTreeMap, HashSet},
    sync::Arc,
};

use asyncagent_core::{
    Command, JsonMap, Lineage, Message, Role, Status, TaskState, ThreadId, TraceHeaders,
    Unanswered, Uuid, mend,
};
pub use calls::{Attempt, Call, derive};
use parking_lot::Mutex;
pub use shown::Shown;

/// The keys that tasks are saved under, in the task and in the job vocabulary.
pub const TASKS_KEY: &str = "async_tasks";
pub const JOBS_KEY: &str = "async_subagent_jobs";

/// One supervisor's conversation: everything that the middleware needs, and that you save.
///
/// It serialises as `format_version`, `id`, `messages` and the task state. Loading ignores other
/// keys. `context` and `trace` belong to the present turn, and aren't saved.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Conversation {
    /// Its tasks carry this as `parent_thread_id`. Give each conversation its own.
    pub id: ThreadId,
    /// What the model sees. Add to it with [`push`](Self::push); shorten it as you like.
    pub messages: Vec<Message>,
    /// Its tasks.
    pub tasks: TaskState,
    /// By status, how many closed tasks you keep elsewhere: see [`Middleware::wanted`](crate::Middleware::wanted).
    pub tasks_elsewhere: BTreeMap<Status, usize>,
    /// The run context that in-process launches and updates carry.
    pub context: Arc<JsonMap>,
    /// The trace headers that they carry.
    pub trace: TraceHeaders,
    /// Its own place in a tree of tasks, if it is a task.
    pub lineage: Option<Lineage>,
    /// About the most bytes that the next reply or notice may have, for a host that cuts longer ones.
    /// What doesn't fit isn't marked as told, and comes later. Under 12,000, some may never fit.
    pub reply_limit: Option<usize>,
    /// Whether a notice starts a turn. If not, replies tell the model to wait for outcomes.
    pub is_woken: bool,
    pub(crate) state_key: String,
    pub(crate) shown: Arc<Mutex<Shown>>,
    /// The keys of calls that certainly haven't run. After a restart nothing is that certain.
    untried: Arc<Mutex<HashSet<Uuid>>>,
}

impl Conversation {
    /// An empty conversation. With the job vocabulary, use
    /// [`Middleware::conversation`](crate::Middleware::conversation).
    pub fn new(id: impl Into<ThreadId>) -> Self {
        Self {
            id: id.into(),
            messages: Vec::new(),
            tasks: TaskState::default(),
            tasks_elsewhere: BTreeMap::new(),
            context: Arc::default(),
            trace: TraceHeaders::default(),
            lineage: None,
            reply_limit: None,
            is_woken: true,
            state_key: TASKS_KEY.into(),
            shown: Arc::default(),
            untried: Arc::default(),
        }
    }

    /// Appends a message, and keeps the history valid: a tool call that it would leave without a
    /// result gets a stand-in, and a result that comes late takes its stand-in's place.
    ///
    /// Save a message that calls tools before they run: a call that is replayed after a crash then
    /// finds its task, and starts no second one.
    pub fn push(&mut self, mut message: Message) {
        let spoke_last = self.messages.iter().rposition(|message| message.role != Role::Tool);
        let caller = spoke_last.filter(|&place| !self.messages[place].tool_calls.is_empty());
        if message.role == Role::Tool {
            let is_its_call =
                |call: &asyncagent_core::ToolCall| message.tool_call_id.as_ref() == Some(&call.id);
            let is_on_time =
                caller.is_some_and(|place| self.messages[place].tool_calls.iter().any(is_its_call));
            let is_its_stand_in = |known: &&mut Message| {
                known.tool_call_id == message.tool_call_id && Unanswered::Interrupted.marks(known)
            };
            if !is_on_time && let Some(stand_in) = self.messages.iter_mut().rfind(is_its_stand_in) {
                return *stand_in = message;
            }
        } else if let Some(place) = caller {
            let mended = mend(self.messages.split_off(place), Unanswered::Interrupted);
            self.messages.extend(mended);
        }
        self.mark(&mut message);
        self.messages.push(message);
    }

    /// Appends the command's messages and merges its records.
    pub fn apply(&mut self, command: Command) {
        command.messages.into_iter().for_each(|message| self.push(message));
        self.tasks.extend(command.tasks);
    }
}
