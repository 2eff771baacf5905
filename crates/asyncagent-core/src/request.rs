//! What a client is asked to send.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::{JsonMap, Message, ThreadId, UpdateStrategy};

/// The headers that tie a run to its caller's trace.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct TraceHeaders(BTreeMap<String, String>);

impl TraceHeaders {
    /// The names that are carried.
    pub const NAMES: [&str; 3] = ["langsmith-trace", "baggage", "traceparent"];

    /// Picks the trace headers out of any set of headers.
    pub fn pick<'a>(headers: impl IntoIterator<Item = (&'a str, &'a str)>) -> Self {
        let known = headers.into_iter().filter_map(|(name, value)| {
            let name = Self::NAMES.iter().find(|known| known.eq_ignore_ascii_case(name))?;
            Some((name.to_string(), value.to_owned()))
        });
        Self(known.collect())
    }

    /// The value of one of the [`NAMES`](Self::NAMES).
    pub fn get(&self, name: &str) -> Option<&str> {
        self.0.get(name).map(String::as_str)
    }

    /// Each name with its value.
    pub fn iter(&self) -> impl Iterator<Item = (&str, &str)> {
        self.0.iter().map(|(name, value)| (name.as_str(), value.as_str()))
    }

    /// Whether tracing is off.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

/// One run to create: a task's first, a follow-up, or the one that takes a person's answer.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct RunRequest {
    /// The same whenever this request is repeated, and different for any other.
    pub key: Uuid,
    /// The graph to run.
    pub graph_id: Arc<str>,
    /// The input. The last may carry [structured input](Message::input).
    pub messages: Vec<Message>,
    /// What to do about a run that is still going. A client without
    /// [`Features::queue`](crate::Features::queue) gets `Enqueue` only once that run has ended.
    /// One without [`Features::steers`](crate::Features::steers) gets that in place of `Steer`.
    pub strategy: UpdateStrategy,
    /// The supervisor's run context. Empty for any task that isn't in-process.
    pub context: Arc<JsonMap>,
    /// The supervisor's trace headers. Empty for any task that isn't in-process.
    pub trace: TraceHeaders,
    /// A URL to call when the run ends.
    pub webhook: Option<String>,
    /// How long the run may take.
    pub timeout: Option<Duration>,
    /// The span that asked for the run.
    pub cause: tracing::Span,
}

impl RunRequest {
    /// A request with a new key, caused by the current span.
    pub fn new(graph_id: impl Into<Arc<str>>, messages: Vec<Message>) -> Self {
        Self::with_key(crate::new_id(), graph_id, messages)
    }

    /// A request that can be repeated under the same key.
    pub fn with_key(key: Uuid, graph_id: impl Into<Arc<str>>, messages: Vec<Message>) -> Self {
        Self {
            key,
            graph_id: graph_id.into(),
            messages,
            strategy: UpdateStrategy::default(),
            context: Arc::default(),
            trace: TraceHeaders::default(),
            webhook: None,
            timeout: None,
            cause: tracing::Span::current(),
        }
    }

    /// The text of the last message: a launch's description, or an update's instruction.
    pub fn text(&self) -> String {
        self.messages.last().map(|message| message.text().into_owned()).unwrap_or_default()
    }
}

/// A new task.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Launch {
    /// The id to give the thread, if the server lets us choose. It repeats with the run's key.
    pub thread_id: ThreadId,
    /// The thread's metadata: see [`Lineage`].
    pub metadata: JsonMap,
    /// How many live tasks may share this one's root. Our own servers enforce it.
    pub max_tasks: Option<usize>,
    /// The first run.
    pub run: RunRequest,
}

impl Launch {
    /// The metadata key that [`described`](Self::described) sets.
    pub const DESCRIPTION: &str = "description";

    /// A launch on a new thread, with no metadata.
    pub fn new(run: RunRequest) -> Self {
        Self::on(ThreadId::generate(), run)
    }

    /// A launch on a thread with the given id.
    pub fn on(thread_id: ThreadId, run: RunRequest) -> Self {
        Self { thread_id, metadata: JsonMap::new(), max_tasks: None, run }
    }

    /// Puts the start of the task's text in the metadata, so that a person can tell threads apart.
    pub fn described(mut self) -> Self {
        let text = self.run.messages.last().map(Message::text).unwrap_or_default();
        let start = &text[..text.floor_char_boundary(200)];
        let shown = if start.len() < text.len() { format!("{start}…") } else { start.into() };
        self.metadata.insert(Self::DESCRIPTION.into(), shown.into());
        self
    }
}

/// A task's place in its tree, as kept in its thread's metadata.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Lineage {
    /// The conversation that started the task.
    pub parent_thread_id: ThreadId,
    /// The conversation at the top of the tree.
    pub root_thread_id: ThreadId,
    /// 1 for a task that the root started.
    pub task_depth: u32,
}

impl Lineage {
    /// The metadata key of the subagent's name.
    pub const SUBAGENT: &str = "subagent_name";
    /// The metadata key of [`parent_thread_id`](Self::parent_thread_id).
    pub const PARENT: &str = "parent_thread_id";
    /// The metadata key of [`root_thread_id`](Self::root_thread_id).
    pub const ROOT: &str = "root_thread_id";
    /// The metadata key of [`task_depth`](Self::task_depth).
    pub const DEPTH: &str = "task_depth";

    /// The place of a task started by `parent`, whose own place is `above`.
    pub fn under(parent: &ThreadId, above: Option<&Self>) -> Self {
        Self {
            parent_thread_id: parent.clone(),
            root_thread_id: above.map_or(parent, |above| &above.root_thread_id).clone(),
            task_depth: above.map_or(0, |above| above.task_depth).saturating_add(1),
        }
    }

    /// The metadata of a task that no conversation has started. It is the top of its own tree.
    pub fn of_top_task() -> JsonMap {
        JsonMap::from_iter([(Self::DEPTH.into(), 0.into())])
    }

    /// Whether a thread with this metadata is a task, which ends only with its own tasks.
    pub fn marks_a_task(metadata: &JsonMap) -> bool {
        metadata.get(Self::PARENT).is_some_and(|it| it.is_string())
            || metadata.get(Self::DEPTH).is_some_and(|it| it == 0)
    }

    /// That of the thread with this id and metadata, if it is a task. One at the top is its own parent.
    pub fn of_task(id: &ThreadId, metadata: &JsonMap) -> Option<Self> {
        let top =
            || Self { parent_thread_id: id.clone(), root_thread_id: id.clone(), task_depth: 0 };
        Self::marks_a_task(metadata).then(|| Self::read(metadata).unwrap_or_else(top))
    }

    /// Reads a thread's metadata. `None` for a thread that isn't a task.
    pub fn read(metadata: &JsonMap) -> Option<Self> {
        let parent = metadata.get(Self::PARENT)?.as_str()?;
        let root = metadata.get(Self::ROOT).and_then(|root| root.as_str()).unwrap_or(parent);
        let depth = metadata.get(Self::DEPTH).and_then(|depth| depth.as_u64()).unwrap_or(1);
        Some(Self {
            parent_thread_id: parent.into(),
            root_thread_id: root.into(),
            task_depth: depth.try_into().unwrap_or(u32::MAX),
        })
    }

    /// The metadata of a task at this place.
    pub fn to_metadata(&self, subagent: &str) -> JsonMap {
        JsonMap::from_iter([
            (Self::SUBAGENT.into(), subagent.into()),
            (Self::PARENT.into(), self.parent_thread_id.as_str().into()),
            (Self::ROOT.into(), self.root_thread_id.as_str().into()),
            (Self::DEPTH.into(), self.task_depth.into()),
        ])
    }
}
