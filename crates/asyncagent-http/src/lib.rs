#![doc = include_str!("../README.md")]

mod beamweaver;
mod clients;
mod credentials;
mod native;
mod threaded;
mod transport;
mod webhooks;
mod wire;

pub use clients::Clients;
pub use transport::Limits;
pub use webhooks::Webhooks;
