//! The inputs and the output of [`decide`](super::decide).

use crate::run::is_default;
use std::{borrow::Cow, ops::RangeInclusive, sync::Arc};

use asyncagent_core::{JsonMap, Lineage, Message, RunId, Timestamp, Usage, Uuid};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::StoreError;
use crate::{Draft, Letter, NewRun, Run, StateWrite, Step, Thread, User, Webhook};

/// One process's connection to a store.
pub type NodeId = Uuid;

/// One worker. Each write carries its owner, so a worker that was replaced can write nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Owner {
    /// The worker's process.
    pub node: NodeId,
    /// Never used twice in that process.
    pub epoch: u64,
}

/// A worker's hold on a thread.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Claim {
    /// The worker.
    pub owner: Owner,
    /// Counts the worker's writes, so that one repeated after a lost reply is stored once.
    pub writes: u64,
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) hold: Hold,
}

/// What becomes of a claim when its run is taken from it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Hold {
    /// It ends at once.
    #[default]
    Plain,
    /// It stays, since its worker has something to clean up.
    Lingering,
    /// That has happened. Its worker can write nothing more, and no other may start.
    Stopping,
}

/// The kind of worker that a thread needs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Need {
    /// One for a run that has been at work before, which goes ahead of those that haven't.
    Resume = 0,
    /// One that runs its graph.
    Run = 1,
    /// The same, for a run that may be what keeps crashing the process.
    Suspect = 2,
    /// One that waits for a reason to run.
    Standby = 3,
}

impl Need {
    /// The needs that a worker of this kind meets.
    pub fn covers(self) -> RangeInclusive<Self> {
        if self == Self::Run { Self::Resume..=self } else { self..=self }
    }

    /// Each of them, in order.
    pub fn each(self) -> impl Iterator<Item = Self> {
        [Self::Resume, Self::Run, Self::Suspect, Self::Standby]
            .into_iter()
            .filter(move |it| self.covers().contains(it))
    }
}

/// How a graph's run ended.
#[derive(Clone, Debug)]
pub enum Ending {
    /// It returned this last step.
    Success(Step),
    /// It failed or panicked.
    Error(String),
    /// It asked a person.
    Question(Value),
    /// Its deadline passed.
    Timeout,
}

/// Why a worker is gone.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Exit {
    /// It never started, because the reply to its claim was lost.
    Unstarted,
    /// Its server was shut down.
    Orderly,
    /// Its run was taken from it, and it has cleaned up.
    CleanedUp,
    /// Its process died.
    Crash {
        /// Whether no other run in that process had crashed as often.
        prime_suspect: bool,
    },
}

/// Something to do to one thread.
#[derive(Clone, Debug)]
#[allow(missing_docs, reason = "the fields are named for the variants' docs")]
pub enum Op {
    /// Creates it. If it exists, that is an error or changes nothing.
    CreateThread { metadata: JsonMap, exists_ok: bool },
    /// Sets keys of its metadata.
    PatchThread { metadata: JsonMap },
    /// Deletes it. With `idle_before`, only if it is at rest and has been since then.
    DeleteThread { idle_before: Option<Timestamp> },
    /// Adds a run, named `fresh_id` unless it has an id. `worker` takes it if it can start at once.
    CreateRun { run: Box<NewRun>, fresh_id: RunId, worker: Option<Owner> },
    /// Cancels one run or all. With `rollback`, deletes what it cancels. `draft` is what a run had
    /// streamed, which is kept as its partial output.
    Cancel { run_id: Option<RunId>, rollback: bool, draft: Option<(RunId, Draft)> },
    /// Gives a run that it holds a webhook as a push notification, or takes that away.
    SetPush { run_id: RunId, push: Option<(Webhook, Box<Value>)> },
    /// Deletes a run that is over.
    DeleteRun { run_id: RunId },
    /// Gives it to a worker, if it has this need and nobody else has.
    Claim { worker: Owner, graph_id: Arc<str>, need: Need },
    /// Saves the worker's write with this number, counted from 1.
    Save { owner: Owner, write: u64, step: Step },
    /// Saves a step on a thread that has no run, for a conversation whose model is elsewhere. A
    /// step of state alone is taken at any time.
    Append { step: Step },
    /// Notes that it is about to get a task of its own.
    Adopt,
    /// Ends its work and its standby, and makes orphans of all its tasks.
    Disown,
    /// Notes that the worker has stopped its orphans.
    Swept { owner: Owner },
    /// Ends the worker's run. `draft` is kept as its partial output.
    Finish { owner: Owner, ending: Ending, draft: Option<(RunId, Draft)> },
    /// Ends the worker's standby with a run that has no input.
    Wake { owner: Owner, fresh_id: RunId, worker: Option<Owner> },
    /// Takes it from a worker that is gone.
    Release { owner: Owner, exit: Exit },
    /// Does `op` for a user, to whom any thread of another is missing, and who may have `max_live` live ones.
    For { user: Arc<User>, max_live: usize, op: Box<Op> },
}

impl Op {
    /// The run that the store must look up for [`Facts::run`], unless [`Thread::run`] has it.
    pub fn wants_run(&self) -> Option<&RunId> {
        match self {
            Self::CreateRun { run, .. } => run.id.as_ref(),
            Self::Cancel { run_id, .. } => run_id.as_ref(),
            Self::DeleteRun { run_id } => Some(run_id),
            Self::For { op, .. } => op.wants_run(),
            _ => None,
        }
    }

    /// The root whose live tasks the store must count for [`Facts::live_under_root`].
    pub fn wants_root<'a>(&'a self, thread: Option<&'a Thread>) -> Option<Cow<'a, str>> {
        let (user, op) = match self {
            Self::For { user, op, .. } => (Some(user.name()), &**op),
            op => (None, op),
        };
        let Self::CreateRun { run, .. } = op else { return None };
        let metadata = match thread {
            Some(thread) => {
                thread.max_tasks.filter(|_| !thread.is_live()).map(|_| &*thread.metadata)
            }
            None => run.max_tasks.and(run.new_thread.as_ref()),
        };
        let metadata = metadata.filter(|it| it.contains_key(Lineage::ROOT))?;
        Thread::root_key(thread.map_or(user, |thread| thread.user.as_deref()), metadata)
    }

    /// The user whose live threads the store must count for [`Facts::live_of_user`].
    pub fn wants_user(&self, thread: Option<&Thread>) -> Option<&str> {
        let Self::For { user, op, .. } = self else { return None };
        let revives =
            matches!(**op, Self::CreateRun { .. }) && thread.is_none_or(|it| !it.is_live());
        revives.then(|| user.name())
    }
}

/// What a store loads for one operation, under its lock.
#[derive(Debug, Default)]
pub struct Facts {
    /// The thread, if it exists.
    pub thread: Option<Arc<Thread>>,
    /// See [`Op::wants_run`].
    pub run: Option<Arc<Run>>,
    /// How many threads have the [`Op::wants_root`] as their [`Thread::live_root`].
    pub live_under_root: usize,
    /// How many have one among those [of](Thread::live_roots_of) the [`Op::wants_user`].
    pub live_of_user: usize,
    /// Why the thread or that run can't be read, if it can't.
    pub damage: Option<StoreError>,
}

/// What a store writes for one operation.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Change {
    /// False if there is nothing to write.
    pub dirty: bool,
    /// The thread from now on. `None` deletes it, with all that it has.
    pub thread: Option<Arc<Thread>>,
    /// Whether to first delete the stored messages from [`first_message`](Self::first_message) on.
    pub truncate: bool,
    /// The position of the first of `messages`.
    pub first_message: usize,
    /// Messages to append.
    pub messages: Vec<Message>,
    /// Entries of the inbox to insert or replace, each with its position.
    pub inbox: Vec<(usize, Letter)>,
    /// Blobs to insert or replace, each with its name.
    pub blobs: Vec<(String, Arc<[u8]>)>,
    /// State to set.
    pub state: Vec<StateWrite>,
    /// Entries of the state to remove, each with its key. None of them is in `state`.
    pub removed_state: Vec<(String, String)>,
    /// The thread's [`tags`](super::tags), in place of any that it had. `None` leaves them.
    pub tags: Option<Vec<i64>>,
    /// Runs to insert or replace, each once.
    pub runs: Vec<Arc<Run>>,
    /// Runs to delete.
    pub deleted_runs: Vec<Arc<Run>>,
    /// Webhooks to queue, due at once.
    pub webhooks: Vec<Delivery>,
    /// The run that the operation was about, for its caller.
    pub subject: Option<Arc<Run>>,
    pub(crate) ended: Vec<Arc<Run>>,
    /// Whose thread it is, or was.
    pub(crate) user: Option<Arc<str>>,
    /// The tokens that a graph's step took.
    pub(crate) spent: Option<(Arc<str>, Usage)>,
}

impl Change {
    /// The change that writes a whole thread into a store that doesn't have it.
    pub fn whole(
        thread: Arc<Thread>,
        messages: Vec<Message>,
        runs: Vec<Arc<Run>>,
        inbox: Vec<Letter>,
        state: Vec<StateWrite>,
        blobs: Vec<(String, Arc<[u8]>)>,
    ) -> Self {
        Self {
            dirty: true,
            tags: Some(super::tags(&thread.metadata)),
            thread: Some(thread),
            messages,
            runs,
            inbox: inbox.into_iter().enumerate().collect(),
            state,
            blobs,
            ..Self::default()
        }
    }
}

/// A webhook that is yet to be delivered.
#[derive(Clone, Debug, PartialEq)]
pub struct Delivery {
    /// Unique, and the same on every attempt.
    pub id: String,
    /// The run as it ended, without its context.
    pub run: Arc<Run>,
    /// How many attempts have begun.
    pub attempts: u32,
}
