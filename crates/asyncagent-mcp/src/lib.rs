#![doc = include_str!("../README.md")]

mod client;
mod connection;
mod error;
mod tool;

pub use client::McpServer;
pub use error::McpError;
pub use tool::McpTool;
