//! The real `langgraph` client over a network that a test makes up. It isn't a stable API.

use std::{io, sync::Arc};

use asyncagent_core::{Client, ClientError, async_trait};
pub use reqwest::{Request, Response, Url};

use crate::{
    Limits,
    native::Detecting,
    transport::{Fault, Transport},
};

/// Carries requests. `ConnectionRefused` means that the server never had one.
#[async_trait]
pub trait Network: Send + Sync {
    /// One exchange.
    async fn send(&self, request: Request) -> io::Result<Response>;
}

/// A client that opens no socket.
pub fn client(url: Url, network: Arc<dyn Network>) -> Arc<dyn Client> {
    let mut transport = Transport::new(url, Default::default(), Limits::default());
    transport.network = Some(network);
    Arc::new(Detecting::new(transport.into()))
}

pub(crate) fn fault(error: io::Error) -> Fault {
    Fault::new(
        ClientError::Unreachable(error.to_string()),
        error.kind() != io::ErrorKind::ConnectionRefused,
    )
}
