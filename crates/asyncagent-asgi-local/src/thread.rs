use std::{borrow::Cow, ops::Range, sync::Arc};

use asyncagent_core::{
    JsonMap, Lineage, Message, OpenCalls, Question, RunId, Status, ThreadId, Timestamp, Usage, Uuid,
};
use serde::{Deserialize, Serialize};

use crate::{
    Run, Strategy, assistant_id,
    run::is_default,
    store::{Claim, Hold, Need, Owner},
};

/// Where a thread stands, in the protocol's words.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum ThreadStatus {
    /// Nothing is going on.
    Idle,
    /// A run is pending or running.
    Busy,
    /// The last run asked a person, or was cancelled at work.
    Interrupted,
    /// The last run failed or timed out.
    Error,
}

/// The tasks that a thread has left behind, and that its next worker stops first.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Orphans {
    All,
    /// The children that this run spawned.
    Of(RunId),
}

/// A conversation, without its messages and state: its size doesn't grow with its history.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Thread {
    /// Its id.
    pub id: ThreadId,
    /// Whose it is, unless it is the operator's. The engine sets it, and it never changes.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub user: Option<Arc<str>>,
    /// Its creator's notes, which searches match.
    pub metadata: Arc<JsonMap>,
    /// When it was made.
    pub created_at: Timestamp,
    /// When it last changed.
    pub updated_at: Timestamp,
    /// How many messages it has.
    pub message_count: usize,
    /// How many runs it has been given.
    pub run_count: u64,
    /// How many entries its inbox has.
    #[serde(default, skip_serializing_if = "is_default")]
    pub inbox_count: usize,
    /// The tokens that all its runs took, with those of its tasks on other servers.
    #[serde(default, skip_serializing_if = "Usage::is_zero")]
    pub usage: Usage,
    /// Whether a graph has saved state on it.
    #[serde(default, skip_serializing_if = "is_default")]
    pub has_state: bool,
    /// The run whose turn it is.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub current: Option<Arc<Run>>,
    /// The runs behind it, each with its input.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub queue: Vec<(Arc<Run>, Arc<[Message]>)>,
    /// The last run that had its turn and ended.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub last: Option<Arc<Run>>,
    /// Whether its graph stands by between runs: see [`Graph::stand_by`](crate::Graph::stand_by).
    #[serde(default, skip_serializing_if = "is_default")]
    pub standby: bool,
    /// The only worker that may write to it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub claim: Option<Claim>,
    #[serde(default, skip_serializing_if = "OpenCalls::is_empty")]
    pub(crate) open_calls: OpenCalls,
    /// The limit that it was launched under, which also holds when an update revives it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) max_tasks: Option<usize>,
    /// Whether it may have tasks on this store. Only then does a stop cost a search for them.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) has_children: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) orphans: Option<Orphans>,
}

impl Thread {
    /// A run that was going when its process died this many times is restarted apart from others.
    const SUSPECT_AFTER: u32 = 2;

    pub(crate) fn new(id: ThreadId, metadata: JsonMap, now: Timestamp) -> Self {
        Self {
            id,
            user: None,
            metadata: Arc::new(metadata),
            created_at: now,
            updated_at: now,
            message_count: 0,
            run_count: 0,
            inbox_count: 0,
            usage: Usage::default(),
            has_state: false,
            current: None,
            queue: Vec::new(),
            last: None,
            standby: false,
            claim: None,
            open_calls: OpenCalls::default(),
            max_tasks: None,
            has_children: false,
            orphans: None,
        }
    }

    /// Where it stands.
    pub fn status(&self) -> ThreadStatus {
        match (&self.current, &self.last) {
            (Some(_), _) => ThreadStatus::Busy,
            (None, Some(run)) => match run.status {
                Status::Waiting => ThreadStatus::Interrupted,
                Status::Cancelled if run.started_at.is_some() => ThreadStatus::Interrupted,
                Status::Error | Status::Timeout => ThreadStatus::Error,
                _ => ThreadStatus::Idle,
            },
            (None, None) => ThreadStatus::Idle,
        }
    }

    /// The run whose turn it is or, failing that, the last one.
    pub fn latest(&self) -> Option<&Arc<Run>> {
        self.current.as_ref().or(self.last.as_ref())
    }

    /// Its metadata with `graph_id` and `assistant_id` from its latest run, as searches see it.
    pub fn shown_metadata(&self) -> Arc<JsonMap> {
        let mut metadata = self.metadata.clone();
        if let Some(run) = self.latest() {
            let shown = Arc::make_mut(&mut metadata);
            shown.entry("graph_id").or_insert_with(|| (*run.graph_id).into());
            shown
                .entry("assistant_id")
                .or_insert_with(|| assistant_id(&run.graph_id).to_string().into());
        }
        metadata
    }

    /// The question that waits for a person.
    pub fn question(&self) -> Option<&Question> {
        self.latest()?.open_question()
    }

    /// Whether it has a run that is pending, running or waiting for a person.
    pub fn is_live(&self) -> bool {
        self.latest().is_some_and(|run| !run.status.is_terminal())
    }

    /// Whether its last reply has tool calls with no result yet.
    pub fn has_open_calls(&self) -> bool {
        !self.open_calls.is_empty()
    }

    /// Whether the next in its queue is a steer for the run at work.
    pub(crate) fn has_steer(&self) -> bool {
        let next = self.queue.first().map(|(run, _)| run).zip(self.current.as_ref());
        next.is_some_and(|(next, current)| {
            next.settings.strategy == Strategy::Steer && next.graph_id == current.graph_id
        })
    }

    /// Nothing can come between a tool call and its result.
    pub(crate) fn can_take_steer(&self) -> bool {
        self.has_steer() && !self.has_open_calls()
    }

    /// One of the runs that it holds: the live ones and the last.
    pub fn run(&self, id: &RunId) -> Option<&Arc<Run>> {
        let queued = self.queue.iter().map(|(run, _)| run);
        self.current.iter().chain(&self.last).chain(queued).find(|run| run.id == *id)
    }

    /// The conversation that started it, if it is a task.
    pub fn parent(&self) -> Option<&str> {
        self.metadata.get(Lineage::PARENT)?.as_str()
    }

    /// Whether it is a task, and no conversation at the top. Its own tasks then stop with it.
    pub fn is_task(&self) -> bool {
        Lineage::marks_a_task(&self.metadata)
    }

    /// What it is counted under while it is live: the top of its tree, if it is a task. Every live
    /// thread of a user has a key, among those [of that user](Self::live_roots_of).
    pub fn live_root(&self) -> Option<Cow<'_, str>> {
        self.is_live().then(|| Self::root_key(self.user.as_deref(), &self.metadata)).flatten()
    }

    pub(crate) fn root_key<'a>(user: Option<&str>, metadata: &'a JsonMap) -> Option<Cow<'a, str>> {
        let root = metadata.get(Lineage::ROOT).and_then(|root| root.as_str());
        let Some(user) = user else { return root.map(Cow::Borrowed) };
        let digest = root.map(|root| Uuid::new_v5(&Uuid::nil(), root.as_bytes()).to_string());
        Some(format!("{user}\n{}", digest.unwrap_or_default()).into())
    }

    /// The range that a user's [`live_root`](Self::live_root) keys lie in, by their bytes.
    pub fn live_roots_of(user: &str) -> Range<String> {
        format!("{user}\n")..format!("{user}\x0b")
    }

    /// Its user's name or, for the operator, nothing: how stores index it.
    pub fn user_key(&self) -> &str {
        self.user.as_deref().unwrap_or_default()
    }

    /// The graph and the kind of worker that it needs, whether or not it has one.
    pub fn need(&self) -> Option<(&Arc<str>, Need)> {
        match (&self.current, &self.last) {
            (Some(run), _) if run.crashes >= Self::SUSPECT_AFTER => {
                Some((&run.graph_id, Need::Suspect))
            }
            (Some(run), _) if run.attempt > 0 => Some((&run.graph_id, Need::Resume)),
            (Some(run), _) => Some((&run.graph_id, Need::Run)),
            (None, Some(run)) if self.standby || self.orphans.is_some() => {
                Some((&run.graph_id, Need::Standby))
            }
            _ => None,
        }
    }

    /// Whether a worker whose run was taken from it is still cleaning up.
    pub fn is_stopping(&self) -> bool {
        self.claim.is_some_and(|claim| claim.hold == Hold::Stopping)
    }

    /// The worker that may write to it.
    pub(crate) fn owner(&self) -> Option<Owner> {
        self.claim.filter(|_| !self.is_stopping()).map(|claim| claim.owner)
    }

    /// What it needs, if no worker has claimed it.
    pub fn unmet_need(&self) -> Option<(&Arc<str>, Need)> {
        self.need().filter(|_| self.claim.is_none())
    }
}
