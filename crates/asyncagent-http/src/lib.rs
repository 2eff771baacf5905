#![doc = include_str!("../README.md")]

#[cfg(feature = "a2a")]
mod a2a;
mod beamweaver;
mod clients;
mod credentials;
mod directory;
mod files;
mod native;
#[cfg(feature = "simulation")]
#[doc(hidden)]
pub mod simulation;
mod threaded;
mod transport;
mod webhooks;
mod wire;

pub use clients::Clients;
pub use credentials::header_map;
pub use directory::Directory;
pub use transport::{Limits, retry_after};
pub use webhooks::Webhooks;
