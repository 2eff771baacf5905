#![doc = include_str!("../README.md")]

mod agent;
mod approval;
mod calls;
mod compaction;
mod consult;
mod fit;
mod limits;
mod messaging;
mod model;
mod output;
#[cfg(feature = "providers")]
mod provider;
mod scripted;
mod session;
mod shelves;
mod storage;
mod supervision;
mod tool;
mod unheard;

pub use agent::Agent;
pub use model::{Model, ModelError, ModelRequest};
#[cfg(feature = "providers")]
pub use provider::{Provider, ReasoningEffort};
pub use scripted::ScriptedModel;
pub use storage::{saved_tasks, saving, saving_cancel};
pub use tool::{FnTool, Tool};

/// Compiles and runs the examples in the project's reference pages.
#[cfg(doctest)]
#[doc = include_str!("../../../docs/library.md")]
#[doc = include_str!("../../../docs/testing.md")]
#[cfg_attr(feature = "schemas", doc = include_str!("../../../docs/results.md"))]
#[doc = include_str!("../../../docs/steering.md")]
#[cfg_attr(feature = "providers", doc = include_str!("../../../docs/models.md"))]
struct Manual;
