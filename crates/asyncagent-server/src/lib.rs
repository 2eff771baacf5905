#![doc = include_str!("../README.md")]

mod api;
mod connections;
mod error;
mod extract;
mod guard;
mod intake;
mod page;
mod routes;
mod run_body;
mod stream;
mod wire;

pub use api::Api;
