use std::{
    collections::{BTreeMap, HashMap, VecDeque, hash_map::Entry},
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
};

use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::{Message, TaskId, TaskRecord};

/// A conversation's tasks: the value saved under `async_tasks`, a map from task id to record.
///
/// It indexes the open tasks, so that no tool call pays for the finished ones.
#[derive(Clone, Debug, Default)]
pub struct TaskState {
    records: HashMap<TaskId, TaskRecord>,
    open: BTreeMap<TaskId, TaskRecord>,
    live: BTreeMap<Arc<str>, usize>,
    stamp: Stamp,
    /// The latest merges, each with the stamp from before it.
    journal: VecDeque<(Stamp, TaskId)>,
}

/// Names one value of a [`TaskState`] within this process. Copies share it until one changes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Stamp(u64);

impl Default for Stamp {
    /// One that no state has had.
    fn default() -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        Self(NEXT.fetch_add(1, Ordering::Relaxed))
    }
}

const JOURNAL: usize = 256;

impl TaskState {
    /// The reducer. Any order, grouping or repetition of the same records gives the same state.
    pub fn merge(&mut self, update: TaskRecord) {
        if self.journal.len() == JOURNAL {
            self.journal.pop_front();
        }
        self.journal.push_back((std::mem::take(&mut self.stamp), update.task_id.clone()));
        let record = match self.records.entry(update.task_id.clone()) {
            Entry::Vacant(entry) => entry.insert(update),
            Entry::Occupied(entry) => {
                let record = entry.into_mut();
                self.open.remove(&record.task_id);
                if record.is_live() {
                    self.live.entry(record.agent_name.clone()).and_modify(|count| *count -= 1);
                }
                record.merge(&update);
                record
            }
        };
        if record.is_live() {
            *self.live.entry(record.agent_name.clone()).or_default() += 1;
        }
        if record.is_open() {
            self.open.insert(record.task_id.clone(), record.clone());
        }
    }

    /// Its present stamp.
    pub fn stamp(&self) -> Stamp {
        self.stamp
    }

    /// The tasks that have changed since it had this stamp. `None` if it never had, or long ago.
    pub fn changed_since(&self, stamp: Stamp) -> Option<impl Iterator<Item = &TaskRecord>> {
        let first = match stamp == self.stamp {
            true => self.journal.len(),
            false => self.journal.iter().rposition(|(before, _)| *before == stamp)?,
        };
        Some(self.journal.range(first..).map(|(_, id)| &self.records[id]))
    }

    /// The task with this id.
    pub fn get(&self, task_id: &str) -> Option<&TaskRecord> {
        self.records.get(task_id)
    }

    /// Every task, in no particular order.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = &TaskRecord> {
        self.records.values()
    }

    /// The tasks that are live, or ended without the model knowing.
    pub fn open(&self) -> impl ExactSizeIterator<Item = &TaskRecord> {
        self.open.values()
    }

    /// How many tasks were live when last seen.
    pub fn live(&self) -> usize {
        self.live.values().sum()
    }

    /// How many of one subagent's tasks were live when last seen.
    pub fn live_on(&self, agent_name: &str) -> usize {
        self.live.get(agent_name).copied().unwrap_or(0)
    }

    /// How many tasks there are.
    pub fn len(&self) -> usize {
        self.records.len()
    }

    /// Whether there are none.
    pub fn is_empty(&self) -> bool {
        self.records.is_empty()
    }
}

impl PartialEq for TaskState {
    fn eq(&self, other: &Self) -> bool {
        self.records == other.records
    }
}

impl Extend<TaskRecord> for TaskState {
    fn extend<I: IntoIterator<Item = TaskRecord>>(&mut self, records: I) {
        records.into_iter().for_each(|record| self.merge(record));
    }
}

impl FromIterator<TaskRecord> for TaskState {
    fn from_iter<I: IntoIterator<Item = TaskRecord>>(records: I) -> Self {
        let mut state = Self::default();
        state.extend(records);
        state.journal = VecDeque::new();
        state
    }
}

impl Serialize for TaskState {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.records.iter().collect::<BTreeMap<_, _>>().serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for TaskState {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Ok(BTreeMap::<TaskId, TaskRecord>::deserialize(deserializer)?.into_values().collect())
    }
}

/// What the middleware hands back: messages to append, and records to merge into the state.
///
/// Save both in one write. That is what makes each outcome arrive once.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[must_use = "apply the command to the conversation, or its tasks are forgotten"]
pub struct Command {
    /// Tool messages or notices.
    pub messages: Vec<Message>,
    /// Input for [`TaskState::merge`].
    pub tasks: Vec<TaskRecord>,
}

impl Command {
    /// Whether it changes nothing.
    pub fn is_empty(&self) -> bool {
        self.messages.is_empty() && self.tasks.is_empty()
    }

    /// Adds another command after this one.
    pub fn append(&mut self, other: Self) {
        self.messages.extend(other.messages);
        self.tasks.extend(other.tasks);
    }
}

impl From<Message> for Command {
    fn from(message: Message) -> Self {
        Self { messages: vec![message], tasks: Vec::new() }
    }
}
