//! What is known of open tasks, kept fresh off the model's path.
//!
//! All of it is a cache of the saved records and of the servers. Losing it loses nothing.

mod chores;
mod deployment;
mod knowledge;
mod operations;
mod snapshot;
mod task;
mod watcher;

use std::time::Duration;

use asyncagent_core::ClientError;
pub use deployment::Deployment;
pub use operations::Sent;
pub use snapshot::Snapshot;
pub use task::{Task, Tracked, Waiter, refresh};

/// How long a look at a server may hold up a tool. After that the status is stale.
pub const LOOK_LIMIT: Duration = Duration::from_secs(10);
/// How long any other call may take. Our clients give up sooner; a custom one might never.
pub const CALL_LIMIT: Duration = Duration::from_secs(120);

/// Bounds a call that changes nothing.
pub async fn looking<T>(
    limit: Duration,
    call: impl Future<Output = Result<T, ClientError>>,
) -> Result<T, ClientError> {
    let late = |_| Err(ClientError::Unreachable(format!("no answer in {limit:?}")));
    tokio::time::timeout(limit, call).await.unwrap_or_else(late)
}

/// Bounds a call that may make a run.
pub async fn sending<T>(
    call: impl Future<Output = Result<T, ClientError>>,
) -> Result<T, ClientError> {
    let late = |_| {
        Err(ClientError::OutcomeUnknown {
            thread_id: None,
            cause: format!("no answer in {CALL_LIMIT:?}"),
        })
    };
    tokio::time::timeout(CALL_LIMIT, call).await.unwrap_or_else(late)
}

/// Runs a call to its end even if its caller is dropped, so that what it did is known.
pub async fn detached<T: Send + 'static>(
    call: impl Future<Output = Result<T, ClientError>> + Send + 'static,
) -> Result<T, ClientError> {
    let failed = |error: tokio::task::JoinError| ClientError::OutcomeUnknown {
        thread_id: None,
        cause: error.to_string(),
    };
    tokio::spawn(call).await.map_err(failed)?
}
