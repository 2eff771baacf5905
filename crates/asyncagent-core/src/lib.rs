#![doc = include_str!("../README.md")]

#[cfg(feature = "a2a")]
pub mod a2a;
mod address;
mod approval;
mod client;
#[cfg(feature = "clock")]
pub mod clock;
#[cfg(feature = "conformance")]
pub mod conformance;
mod content;
mod error;
mod follow_ups;
mod history;
mod id;
mod message;
mod observation;
mod openai;
mod question;
mod record;
mod request;
#[cfg(feature = "schemas")]
mod schema;
#[cfg(feature = "simulation")]
pub mod simulation;
mod spec;
mod state;
mod status;
mod surrogates;
mod text;
mod tool;
mod usage;
mod webhook;

pub use address::{has_private_host, is_loopback, is_public_address};
pub use approval::{Approval, Decision, EditedCall, ProposedCall};
pub use async_trait::async_trait;
pub use client::{Client, Entry, Features, Hint, Review, TaskRef, check_each, in_order};
pub use content::{Attachment, Content};
pub use error::{ClientError, SpecError, error_chain};
pub use history::{OpenCalls, Unanswered, mend};
pub use id::{RunId, TaskId, ThreadId, new_id};
pub use jiff::Timestamp;
pub use message::{Message, Role};
pub use observation::{File, Observation, Progress};
pub use question::Question;
pub use record::{Location, Origin, RunRecord, TaskRecord};
pub use request::{Launch, Lineage, RunRequest, TraceHeaders};
#[cfg(feature = "schemas")]
pub use schema::{Schema, SchemaError};
pub use spec::{AsyncSubAgent, Headers, Mode, Protocol, UpdateStrategy, parse_http_url};
pub use state::{Command, Stamp, TaskState};
pub use status::Status;
pub use surrogates::mend_surrogates;
pub use text::{hide_secrets, json_in, keep_ends, one_line};
pub use tool::{ToolCall, ToolSpec};
pub use usage::{CachedTokens, Usage};
pub use uuid::Uuid;
pub use webhook::{WebhookCall, WebhookError, WebhookSender};

/// A JSON object.
pub type JsonMap = serde_json::Map<String, serde_json::Value>;
