use std::{error::Error, io};

use asyncagent_asgi_local::ServerError;
use asyncagent_core::ThreadId;

/// The task tools can't be served to a host.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum HostError {
    /// Another process has the thread that was named.
    #[error("another host is using this conversation: give each its own thread, or name none")]
    InUse,
    /// The thread that was named has had runs of its own.
    #[error("the conversation `{0}` is a chat: choose another thread")]
    Chat(ThreadId),
    /// The lock file or the working folder can't be had.
    #[error("the conversation can't be locked")]
    Lock(#[from] io::Error),
    /// The thread's tasks are damaged.
    #[error("the conversation's tasks can't be read")]
    Tasks(#[from] serde_json::Error),
    /// The server or its store failed.
    #[error(transparent)]
    Server(#[from] ServerError),
    /// The host didn't speak MCP, or its connection failed.
    #[error("the connection to the host failed")]
    Connection(#[source] Box<dyn Error + Send + Sync>),
}
