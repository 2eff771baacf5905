#![doc = include_str!("../README.md")]

#[cfg(feature = "a2a")]
mod a2a;
mod accounts;
mod api;
mod connections;
mod error;
mod extract;
mod guard;
mod ids;
mod intake;
#[cfg(feature = "jwt")]
mod jwt;
mod page;
mod routes;
mod run_body;
mod stream;
mod wire;

pub use accounts::Accounts;
pub use api::Api;
pub use asyncagent_asgi_local::User;
#[cfg(feature = "jwt")]
pub use jwt::Jwt;
