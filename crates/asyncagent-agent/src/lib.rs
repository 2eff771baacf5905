#![doc = include_str!("../README.md")]

mod agent;
mod calls;
mod compaction;
mod model;
#[cfg(feature = "providers")]
mod provider;
mod scripted;
mod session;
mod supervision;
mod tool;

pub use agent::Agent;
pub use model::{Model, ModelError, ModelRequest};
#[cfg(feature = "providers")]
pub use provider::Provider;
pub use scripted::ScriptedModel;
pub use session::saved_tasks;
pub use tool::{FnTool, Tool};
