#![doc = include_str!("../README.md")]

#[cfg(feature = "http")]
mod blocking;
mod builder;
mod conversation;
mod host;
mod middleware;
mod names;
mod notices;
mod pages;
mod report;
mod subagents;
mod tools;
mod tracking;
mod turn;

#[cfg(feature = "local")]
pub use asyncagent_asgi_local as local;
pub use asyncagent_core as core;
pub use asyncagent_core::{
    AsyncSubAgent, Command, Message, Mode, Protocol, Status, ToolCall, UpdateStrategy,
};
#[cfg(feature = "http")]
pub use asyncagent_http as http;
#[cfg(feature = "http")]
pub use blocking::Blocking;
pub use builder::MiddlewareBuilder;
pub use conversation::Conversation;
pub use host::{TaskError, TaskView};
pub use middleware::Middleware;
pub use names::Names;
pub use notices::{is_notice, is_roster};
pub use report::TaskMetadata;
