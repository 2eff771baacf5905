use serde_json::Value;

use crate::ThreadId;

/// A set of subagents can't be used as written.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum SpecError {
    /// The set is empty.
    #[error("there are no subagents: add at least one")]
    NoSubagents,
    /// One field is wrong.
    #[error("subagent `{subagent}`, field `{field}`: {problem}")]
    Field {
        /// The subagent's name.
        subagent: String,
        /// The field's name.
        field: &'static str,
        /// What is wrong, and what to do. It never quotes a secret.
        problem: String,
    },
}

/// A [`Client`](crate::Client) call failed.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[non_exhaustive]
pub enum ClientError {
    /// The server has no such task or run.
    #[error("the server has no record of {0}")]
    NotFound(String),
    /// The server understood the request and declined it.
    #[error("{0}")]
    Refused(String),
    /// The server replied with a status other than 2xx.
    #[error("the server answered {status}: {message}")]
    Http {
        /// The HTTP status.
        status: u16,
        /// The reason that the body gives.
        message: String,
        /// The body: JSON where it holds JSON, else text.
        body: Box<Value>,
    },
    /// The server couldn't be reached, and nothing was changed.
    #[error("the server can't be reached: {0}")]
    Unreachable(String),
    /// The request may have been carried out. Sending it again could do the work twice.
    #[error("it is unknown whether the server acted: {cause}")]
    OutcomeUnknown {
        /// The thread on which [`Client::find`](crate::Client::find) can settle it later, if any.
        thread_id: Option<ThreadId>,
        /// What went wrong.
        cause: String,
    },
    /// A follow-up wasn't sent, because the run before it would not stop.
    #[error("the current run did not stop when asked to")]
    StillRunning,
    /// This client or its server lacks the feature.
    #[error("this server or client can't {0}")]
    Unsupported(&'static str),
    /// The reply isn't what the protocol says.
    #[error("the server's reply can't be used: {0}")]
    BadReply(String),
    /// An id that can't be put in a URL.
    #[error("`{0}` can't be an id: it must not be empty, `.` or `..`")]
    BadId(String),
}

impl ClientError {
    /// Whether the same call may work later.
    pub fn is_transient(&self) -> bool {
        matches!(
            self,
            Self::Unreachable(_)
                | Self::OutcomeUnknown { .. }
                | Self::StillRunning
                | Self::Http { status: 429 | 502..=504, .. }
        )
    }
}

/// An error with its causes, each said once.
pub fn error_chain(error: &dyn std::error::Error) -> String {
    let causes =
        std::iter::successors(error.source(), |&cause| cause.source()).map(ToString::to_string);
    causes.fold(error.to_string(), |text, cause| {
        if text.contains(&cause) { text } else { format!("{text}: {cause}") }
    })
}
