//! Runs the machines: their requests, their timers, and one watcher for each server.

mod board;
mod link;
mod look;
mod task;
mod view;
mod watcher;

use std::time::Duration;

use asyncagent_core::ClientError;
pub use board::{Board, Boards};
pub use link::{Deployment, Link};
pub use look::{look, notes};
pub use task::{OpenFile, Task};
pub use view::TaskView;

/// How long a look at a server may hold up a caller. After that the status is stale.
pub const LOOK_LIMIT: Duration = Duration::from_secs(10);
/// How long any other call may take. Our clients give up sooner; a custom one might never.
pub const CALL_LIMIT: Duration = Duration::from_secs(120);

/// Bounds a call that makes no run.
pub async fn within<T>(
    limit: Duration,
    call: impl Future<Output = Result<T, ClientError>>,
) -> Result<T, ClientError> {
    let late = |_| Err(ClientError::Unreachable(format!("no answer in {limit:?}")));
    tokio::time::timeout(limit, call).await.unwrap_or_else(late)
}
