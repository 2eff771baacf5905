#![doc = include_str!("../README.md")]

#[cfg(feature = "a2a")]
pub mod a2a;
mod builder;
mod child;
mod client;
mod context;
mod documents;
mod engine;
mod error;
mod graph;
mod holding;
mod inbox;
mod lifecycle;
mod live;
mod notes;
mod observe;
pub mod open_files;
mod query;
mod request;
mod run;
mod search;
mod server;
mod steering;
pub mod store;
mod thread;
mod tree;
mod users;
mod workspace;

pub use builder::ServerBuilder;
pub use child::Child;
pub use client::LocalClient;
pub use context::RunContext;
pub use documents::Documents;
pub use engine::{
    events::{Activity, Changes, Cursor, StatusChange, Subscription},
    worker::Draft,
};
pub use error::{GraphError, ServerError};
pub use graph::{Aspect, Graph, Standby, typed};
pub use inbox::Letter;
pub use live::{Listener, LiveEvent, Narrator, SUBGRAPHS};
pub use notes::Note;
pub use query::{RunQuery, SortBy, ThreadQuery};
pub use request::{Answer, NewRun, Shelf, StateWrite, Step, Strategy};
pub use run::{Run, RunSettings, Webhook, assistant_id, langgraph_status};
pub use search::Results;
pub use server::Server;
pub use thread::{Thread, ThreadStatus};
pub use users::User;
pub use workspace::Workspace;
