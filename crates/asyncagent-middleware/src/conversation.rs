use std::{
    collections::{BTreeMap, HashSet},
    sync::Arc,
};

use asyncagent_core::{
    Command, JsonMap, Lineage, Message, Role, TaskState, ThreadId, ToolCall, TraceHeaders,
    Unanswered, Uuid, mend,
};
use parking_lot::Mutex;
use serde::{Deserialize, Deserializer, Serialize, Serializer, de, ser::SerializeMap};

use crate::Names;

/// The metadata key of the random value from which a message's launches take their ids.
const SEED: &str = "async_subagent_seed";

/// One supervisor's conversation: everything that the middleware needs, and that you save.
///
/// It serialises as `id`, `messages` and the task state. `context` and `trace` belong to the
/// present turn, and aren't saved.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Conversation {
    /// Its tasks carry this as `parent_thread_id`. Give each conversation its own.
    pub id: ThreadId,
    /// What the model sees. Add to it with [`push`](Self::push); shorten it as you like.
    pub messages: Vec<Message>,
    /// Its tasks.
    pub tasks: TaskState,
    /// The run context that in-process launches and updates carry.
    pub context: Arc<JsonMap>,
    /// The trace headers that they carry.
    pub trace: TraceHeaders,
    /// Its own place in a tree of tasks, if it is a task.
    pub lineage: Option<Lineage>,
    pub(crate) state_key: String,
    /// The keys of calls that certainly haven't run. After a restart nothing is that certain.
    untried: Arc<Mutex<HashSet<Uuid>>>,
}

/// A tool call of the model's last message.
pub(crate) struct Call<'a> {
    pub call: &'a ToolCall,
    /// The same for a replay of this call, and different for any other.
    pub key: Uuid,
    pub result: Option<&'a Message>,
    seeded: bool,
}

impl<'a> Call<'a> {
    /// A call that isn't in the conversation, so it can't be a replay.
    pub fn loose(call: &'a ToolCall) -> Self {
        Self { call, key: Uuid::now_v7(), result: None, seeded: false }
    }
}

impl Conversation {
    /// An empty conversation. With the job vocabulary, use
    /// [`Middleware::conversation`](crate::Middleware::conversation).
    pub fn new(id: impl Into<ThreadId>) -> Self {
        Self {
            id: id.into(),
            messages: Vec::new(),
            tasks: TaskState::default(),
            context: Arc::default(),
            trace: TraceHeaders::default(),
            lineage: None,
            state_key: Names::TASKS_KEY.into(),
            untried: Arc::default(),
        }
    }

    /// Appends a message, first closing any tool calls that it would leave without a result.
    ///
    /// A message that calls tools gets a random mark. Save it before the tools run: a call that
    /// is replayed after a crash then finds its task, and starts no second one.
    pub fn push(&mut self, mut message: Message) {
        if message.role != Role::Tool {
            let tail = self.messages.iter().rposition(|message| message.role != Role::Tool);
            if let Some(tail) = tail.filter(|&tail| !self.messages[tail].tool_calls.is_empty()) {
                let mended = mend(self.messages.split_off(tail), Unanswered::Interrupted);
                self.messages.extend(mended);
            }
        }
        if !message.tool_calls.is_empty() && seed(&message).is_none() {
            let seed = Uuid::now_v7();
            message.set_metadata(SEED, seed.to_string());
            *self.untried.lock() =
                (0..message.tool_calls.len()).map(|place| self.key(seed, place)).collect();
        }
        self.messages.push(message);
    }

    /// Appends the command's messages and merges its records.
    pub fn apply(&mut self, command: Command) {
        command.messages.into_iter().for_each(|message| self.push(message));
        self.tasks.extend(command.tasks);
    }

    /// The calls of the model's last message that have no result yet.
    pub fn pending_calls(&self) -> Vec<&ToolCall> {
        let spoke_last = self.messages.iter().rfind(|message| message.role != Role::Tool);
        let calls =
            spoke_last.filter(|message| message.role == Role::Ai).map(|_| self.last_calls());
        calls
            .into_iter()
            .flatten()
            .filter(|call| call.result.is_none())
            .map(|call| call.call)
            .collect()
    }

    pub(crate) fn last_calls(&self) -> Vec<Call<'_>> {
        let Some(place) = self.messages.iter().rposition(|message| message.role == Role::Ai) else {
            return Vec::new();
        };
        let (message, seed) = (&self.messages[place], seed(&self.messages[place]));
        if message.tool_calls.is_empty() {
            return Vec::new();
        }
        // Some providers give several calls one id. Their results are then in the same order.
        let mut results = BTreeMap::<&str, Vec<&Message>>::new();
        for result in self.messages[place + 1..].iter().rev() {
            results.entry(result.tool_call_id.as_deref().unwrap_or("\0")).or_default().push(result);
        }
        let calls = message.tool_calls.iter().enumerate().map(|(place, call)| Call {
            call,
            key: seed.map_or_else(Uuid::now_v7, |seed| self.key(seed, place)),
            result: results.get_mut(call.id.as_str()).and_then(Vec::pop),
            seeded: seed.is_some(),
        });
        calls.collect()
    }

    pub(crate) fn may_have_run(&self, call: &Call<'_>) -> bool {
        call.seeded && !self.untried.lock().contains(&call.key)
    }

    /// Whether the call may have run before. From now on it may have.
    pub(crate) fn begin(&self, call: &Call<'_>) -> bool {
        call.seeded && !self.untried.lock().remove(&call.key)
    }

    fn key(&self, seed: Uuid, place: usize) -> Uuid {
        derive(seed, format!("{place} {}", self.id).as_bytes())
    }
}

fn seed(message: &Message) -> Option<Uuid> {
    message.metadata(SEED)?.as_str()?.parse().ok()
}

/// A UUID made from another. It keeps the other's time, so that a store's index stays compact.
pub(crate) fn derive(from: Uuid, name: &[u8]) -> Uuid {
    let mut bytes = Uuid::new_v5(&from, name).into_bytes();
    bytes[..6].copy_from_slice(&from.as_bytes()[..6]);
    uuid::Builder::from_bytes(bytes).with_version(uuid::Version::SortRand).into_uuid()
}

impl Serialize for Conversation {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut map = serializer.serialize_map(None)?;
        map.serialize_entry("id", &self.id)?;
        map.serialize_entry("messages", &self.messages)?;
        map.serialize_entry(&self.state_key, &self.tasks)?;
        if let Some(lineage) = &self.lineage {
            map.serialize_entry("lineage", lineage)?;
        }
        map.end()
    }
}

impl<'de> Deserialize<'de> for Conversation {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        #[derive(Deserialize)]
        struct Saved {
            id: ThreadId,
            messages: Vec<Message>,
            lineage: Option<Lineage>,
            #[serde(flatten)]
            state: BTreeMap<String, TaskState>,
        }

        let Saved { id, messages, lineage, mut state } = Saved::deserialize(deserializer)?;
        let Some((state_key, tasks)) = state.pop_first().filter(|_| state.is_empty()) else {
            return Err(de::Error::custom(
                "a conversation has exactly one task state, such as `async_tasks`",
            ));
        };
        Ok(Self { messages, tasks, lineage, state_key, ..Self::new(id) })
    }
}
