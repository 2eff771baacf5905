#![doc = include_str!("../README.md")]

// Each layer uses only those above it in this list.
mod notes;
mod outcome;

mod machine;

mod driver;

mod conversation;

mod api;

mod tools;

#[cfg(feature = "http")]
mod blocking;
mod builder;
mod middleware;

pub use api::{Instruction, Limit, NewTask, TaskError, TaskManager};
#[cfg(feature = "local")]
pub use asyncagent_asgi_local as local;
pub use asyncagent_core as core;
pub use asyncagent_core::{
    AsyncSubAgent, Command, Decision, Message, Mode, Protocol, Review, Status, ToolCall,
    UpdateStrategy,
};
#[cfg(feature = "http")]
pub use asyncagent_http as http;
#[cfg(feature = "http")]
pub use blocking::Blocking;
pub use builder::MiddlewareBuilder;
pub use conversation::Conversation;
pub use driver::TaskView;
pub use middleware::Middleware;
pub use tools::{Names, TaskMetadata, Wanted, is_notice, is_roster};
