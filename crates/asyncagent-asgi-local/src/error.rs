use std::{error::Error, fmt};

use asyncagent_core::{RunId, ThreadId, error_chain};
use serde_json::Value;

use crate::store::StoreError;

/// The server declined a call, or its store failed. Nothing was changed.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum ServerError {
    /// No thread has this id.
    #[error("thread {0} was not found")]
    NoThread(ThreadId),
    /// The thread has no run with this id.
    #[error("run {0} was not found")]
    NoRun(RunId),
    /// No graph has this id.
    #[error("there is no graph `{graph_id}` here; the graphs are: {}", known.join(", "))]
    NoGraph {
        /// The id that was asked for.
        graph_id: String,
        /// The ids that are registered.
        known: Vec<String>,
    },
    /// A thread with this id exists.
    #[error("thread {0} already exists")]
    ThreadExists(ThreadId),
    /// The thread has a live run.
    #[error("the thread has a run that is still going: wait for it, or cancel it")]
    Busy,
    /// An answer was given to a thread that isn't asking, or is asking something else.
    #[error("the thread has no such open question: it was answered or dropped, or never asked")]
    NoQuestion,
    /// A run that was to keep any open question would have dropped one.
    #[error("the task has just asked a question: answer that first, or drop it")]
    OpenQuestion,
    /// An answer can't be right for the open question, which stays open.
    #[error("the answer was not taken: {0}")]
    BadAnswer(String),
    /// A retry was asked of a thread whose last run didn't fail.
    #[error("only a task that failed, timed out or was cancelled can be run again")]
    NothingToRetry,
    /// The run has no file with this name.
    #[error("the result has no file `{0}`")]
    NoFile(String),
    /// A file or a note is past its limit.
    #[error("{0}")]
    Unfit(String),
    /// A tree of tasks has taken all the tokens that it may.
    #[error(
        "the limit `tree_token_budget` of {limit} is spent: this conversation and its tasks have used {used} tokens"
    )]
    BudgetSpent {
        /// The budget.
        limit: u64,
        /// What the tree has taken.
        used: u64,
    },
    /// A user asked for something that is the operator's.
    #[error("only the operator may {0}")]
    Forbidden(&'static str),
    /// A count would pass its limit.
    #[error("the limit `{name}` ({limit}) is reached: wait for some work to end, or cancel it")]
    Limit {
        /// The limit's name.
        name: &'static str,
        /// Its value.
        limit: usize,
    },
    /// A run has a webhook, and the server has nothing to send it with.
    #[error("this server can't call webhooks: give it a sender with `ServerBuilder::webhooks`")]
    NoWebhookSender,
    /// The writer's run was cancelled or replaced.
    #[error("the run was cancelled or replaced, so it can write nothing more")]
    Replaced,
    /// The server was shut down.
    #[error("the server has stopped")]
    Stopped,
    /// Metadata or a run context is past its limit.
    #[error("{what} is larger than the limit of {} KiB, or of {values} JSON values", bytes >> 10)]
    TooLarge {
        /// Which.
        what: &'static str,
        /// The limit on its text.
        bytes: usize,
        /// The limit on its values, at any depth.
        values: usize,
    },
    /// Something that the store has can't be read or written, and trying again won't help.
    #[error("{0}")]
    Damaged(String),
    /// The store failed, and may work again.
    #[error(transparent)]
    Store(StoreError),
}

impl From<StoreError> for ServerError {
    fn from(error: StoreError) -> Self {
        if error.is_lasting { Self::Damaged(error.cause) } else { Self::Store(error) }
    }
}

/// Why a graph returned early. Any error or text converts into it, so `?` works.
#[derive(Debug)]
pub struct GraphError(pub(crate) Interruption);

#[derive(Debug)]
pub(crate) enum Interruption {
    Failed(String),
    Asked(Value),
}

impl GraphError {
    /// Ends the run as `waiting`, even if this question has had an answer before.
    pub fn asking(question: Value) -> Self {
        Self(Interruption::Asked(question))
    }

    /// Whether this is [`RunContext::ask`](crate::RunContext::ask) pausing the run. Pass it on.
    pub fn is_question(&self) -> bool {
        matches!(self.0, Interruption::Asked(_))
    }
}

impl<E: Into<Box<dyn Error + Send + Sync>>> From<E> for GraphError {
    fn from(error: E) -> Self {
        Self(Interruption::Failed(error_chain(&*error.into())))
    }
}

impl fmt::Display for GraphError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.0 {
            Interruption::Failed(text) => f.write_str(text),
            Interruption::Asked(question) => write!(f, "waiting for an answer to {question}"),
        }
    }
}
