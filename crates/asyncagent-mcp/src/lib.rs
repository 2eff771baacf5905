#![doc = include_str!("../README.md")]

mod client;
mod connection;
mod error;
mod host;
mod tool;

pub use client::McpServer;
pub use error::McpError;
pub use host::{HostError, TaskTools};
pub use tool::McpTool;
