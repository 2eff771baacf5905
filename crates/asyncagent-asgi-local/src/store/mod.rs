//! Where threads are kept. You need this module only to write a store.
//!
//! The thread is the unit of consistency, and every rule is in the pure function [`decide`].
//! A store locks a thread, loads it, calls `decide` and writes the [`Change`].

mod bounds;
#[cfg(feature = "conformance")]
pub mod conformance;
mod decide;
mod edit;
mod memory;
#[cfg(feature = "conformance")]
mod model;
mod op;
mod sequels;
mod state;
mod tags;

use std::{ops::Range, sync::Arc, time::Duration};

use async_trait::async_trait;
use asyncagent_core::{File, JsonMap, Message, RunId, ThreadId, Timestamp};
pub use decide::decide;
pub use memory::MemoryStore;
pub(crate) use op::Hold;
pub use op::{Change, Claim, Delivery, Ending, Exit, Facts, Need, NodeId, Op, Owner};
use serde_json::Value;

pub use state::insert as set_state;
pub use tags::tags;

use crate::{Letter, Run, RunQuery, ServerError, Thread, ThreadQuery};

/// A store couldn't read or write.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("the store failed: {cause}")]
pub struct StoreError {
    /// What went wrong.
    pub cause: String,
    /// Whether a write may have been stored all the same, as when a commit's reply is lost.
    pub in_doubt: bool,
    /// Whether trying again is no use, as for a record that can't be read. `cause` then names its thread.
    pub is_lasting: bool,
}

impl StoreError {
    /// A failure that changed nothing.
    pub fn new(cause: impl Into<String>) -> Self {
        Self { cause: cause.into(), in_doubt: false, is_lasting: false }
    }
}

/// One result of a search. A large one is only named, so that a page takes little memory however
/// large its records are.
#[derive(Clone, Debug, PartialEq)]
pub enum Found<T, Name = ThreadId> {
    /// The record.
    Whole(Arc<T>),
    /// What to look it up by.
    Named(Name),
}

/// A run that a search has found.
pub type FoundRun = Found<Run, (ThreadId, RunId)>;

impl Found<Thread> {
    /// The thread's id.
    pub fn id(&self) -> &ThreadId {
        match self {
            Self::Whole(thread) => &thread.id,
            Self::Named(id) => id,
        }
    }
}

/// A thread whose worker's node is gone.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Abandoned {
    /// Its id.
    pub thread_id: ThreadId,
    pub(crate) owner: Option<Owner>,
    pub(crate) is_suspect: bool,
}

impl Abandoned {
    /// `thread` is `None` if it can't be read.
    pub fn new(thread_id: ThreadId, thread: Option<&Thread>) -> Self {
        let owner = thread.and_then(|thread| Some(thread.claim?.owner));
        Self {
            thread_id,
            owner,
            is_suspect: matches!(thread.and_then(Thread::need), Some((_, Need::Suspect))),
        }
    }
}

/// Which entries of a thread's state to read.
#[derive(Clone, Debug)]
pub enum StateQuery {
    /// Every one.
    All,
    /// Those that aren't on a [shelf](crate::Shelf).
    Unshelved,
    /// Those of this key that have these names.
    Named(String, Vec<String>),
}

/// What other processes have written.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ForeignChanges {
    /// These threads.
    Threads(Vec<ThreadId>),
    /// Possibly anything.
    Unknown,
}

/// A store with no I/O, which no other process shares.
pub trait Immediate {
    /// [`Store::commit`] for one operation.
    fn commit_one(&self, id: ThreadId, op: Op, now: Timestamp) -> Result<Change, ServerError>;
}

/// One process's connection to stored threads.
#[async_trait]
pub trait Store: Send + Sync + 'static {
    /// This connection's identity. Its claims hold until it is closed or its process dies.
    fn node(&self) -> NodeId;

    /// Decides each operation in order, and writes all the changes or none. It returns only once
    /// they are as durable as the store gets. A thread that can't be read gets [`Facts::damage`],
    /// and from then on is neither [`unclaimed`](Self::unclaimed) nor [`abandoned`](Self::abandoned).
    async fn commit(
        &self,
        batch: Vec<(ThreadId, Op)>,
        now: Timestamp,
    ) -> Result<Vec<Result<Change, ServerError>>, StoreError>;

    /// The store as one that commits without waiting, if it is one. Nothing is then batched.
    fn immediate(&self) -> Option<&dyn Immediate> {
        None
    }

    /// A thread.
    async fn thread(&self, id: &ThreadId) -> Result<Option<Arc<Thread>>, StoreError>;

    /// A run as of its last entry in [`Change::runs`], on the given thread or on any.
    async fn run(
        &self,
        thread: Option<&ThreadId>,
        id: &RunId,
    ) -> Result<Option<Arc<Run>>, StoreError>;

    /// The runs that match, newest first, without any that can't be read.
    async fn runs(&self, query: &RunQuery) -> Result<Vec<FoundRun>, StoreError>;

    /// Those of a thread's messages that lie in the range.
    async fn messages(
        &self,
        id: &ThreadId,
        range: Range<usize>,
    ) -> Result<Vec<Message>, StoreError>;

    /// Those entries of a thread's inbox that lie in the range.
    async fn inbox(&self, id: &ThreadId, range: Range<usize>) -> Result<Vec<Letter>, StoreError>;

    /// One of a thread's [blobs](Change::blobs).
    async fn blob(&self, id: &ThreadId, name: &str) -> Result<Option<Arc<[u8]>>, StoreError>;

    /// The whole names and the sizes of a thread's blobs whose names begin with this, by name.
    async fn blobs(&self, id: &ThreadId, prefix: &str) -> Result<Vec<File>, StoreError>;

    /// Entries of a thread's state.
    async fn state(&self, id: &ThreadId, query: StateQuery) -> Result<JsonMap, StoreError>;

    /// The latest values on one of a key's shelves, latest first, and how many it has in all.
    async fn shelf(
        &self,
        id: &ThreadId,
        key: &str,
        label: &str,
        limit: usize,
    ) -> Result<(Vec<Value>, usize), StoreError>;

    /// The threads that match, without any that can't be read.
    async fn search(&self, query: &ThreadQuery) -> Result<Vec<Found<Thread>>, StoreError>;

    /// How many threads match, on all pages.
    async fn count(&self, query: &ThreadQuery) -> Result<usize, StoreError>;

    /// Threads whose [`Thread::unmet_need`] this [covers](Need::covers), each with its
    /// [user](Thread::user_key). They come by need, then by user, from the first `after` this one
    /// and around again, and then longest unchanged first.
    async fn unclaimed(
        &self,
        graph_id: &str,
        need: Need,
        after: &str,
        limit: usize,
    ) -> Result<Vec<(ThreadId, String)>, StoreError>;

    /// How many of a graph's threads are unclaimed for [`Need::Run`].
    async fn count_queued(&self, graph_id: &str) -> Result<usize, StoreError>;

    /// The threads claimed by nodes that are gone.
    async fn abandoned(&self) -> Result<Vec<Abandoned>, StoreError>;

    /// Takes webhooks that are due, counts an attempt on each, and makes them due again at
    /// `until`. Also returns when the next one is due.
    async fn take_webhooks(
        &self,
        now: Timestamp,
        until: Timestamp,
        limit: usize,
    ) -> Result<(Vec<Delivery>, Option<Timestamp>), StoreError>;

    /// Makes a webhook due at another time, with this count of attempts, or, with `None`, forgets it.
    async fn settle_webhook(
        &self,
        id: &str,
        retry_at: Option<(Timestamp, u32)>,
    ) -> Result<(), StoreError>;

    /// Tells other nodes that this one hosts a graph.
    fn announce(&self, _graph_id: &str) {}

    /// The graphs that nodes have announced. One that stopped a while ago still counts, as it may be back.
    async fn announced(&self) -> Result<Vec<String>, StoreError> {
        Ok(Vec::new())
    }

    /// How often to look for abandoned work. `None` if no other process can use the store.
    fn sweep_interval(&self) -> Option<Duration> {
        None
    }

    /// Waits until other processes have written something since the last call.
    async fn foreign_changes(&self) -> ForeignChanges {
        std::future::pending().await
    }

    /// Gives up this node's identity, so that whatever it still claims is abandoned.
    async fn close(&self);
}
