//! One connection to an MCP server, and the process behind it.

use asyncagent_core::error_chain;
use asyncagent_programs::{Pipes, Process, Program, json_lines, log_tail};
use parking_lot::Mutex;
use rmcp::{
    Peer, RoleClient,
    model::ProtocolVersion,
    service::{ClientLifecycleMode, ClientServiceExt, RunningService},
    transport::{
        StreamableHttpClientTransport, streamable_http_client::StreamableHttpClientTransportConfig,
    },
};

use crate::McpError;

pub enum Address {
    /// With its latest process, from the moment that it is started.
    Stdio(Program, Mutex<Option<Process>>),
    Http(Box<StreamableHttpClientTransportConfig>),
}

pub struct Connection {
    service: RunningService<RoleClient, ()>,
}

impl Address {
    /// Resolves once its process, if it has one, is gone with all that it started.
    pub async fn stop(&self) {
        let Self::Stdio(_, latest) = self else { return };
        let process = latest.lock().take();
        if let Some(process) = process {
            process.stop().await;
        }
    }
}

impl Connection {
    /// The handshake comes first, since some older servers die of a request that precedes it.
    /// A server of the current revision alone refuses it, and is then asked in its own way.
    pub async fn open(address: &Address) -> Result<Self, McpError> {
        let refusal = match Self::open_as(address, ClientLifecycleMode::Initialize).await {
            Err(refusal @ McpError::Failed(_)) => refusal,
            other => return other,
        };
        let preferred_versions = vec![ProtocolVersion::LATEST];
        let current = Self::open_as(address, ClientLifecycleMode::Discover { preferred_versions });
        current.await.map_err(|_| refusal)
    }

    async fn open_as(address: &Address, mode: ClientLifecycleMode) -> Result<Self, McpError> {
        let (program, latest) = match address {
            Address::Stdio(program, latest) => (program, latest),
            Address::Http(config) => {
                let transport = StreamableHttpClientTransport::from_config((**config).clone());
                let service = ().serve_with_lifecycle(transport, mode).await;
                let service = service.map_err(|error| McpError::Failed(error_chain(&error)))?;
                return Ok(Self { service });
            }
        };
        let (process, Pipes { stdin, stdout, stderr, .. }) = program.spawn()?;
        *latest.lock() = Some(process.clone());
        // Its log would garble a chat. The end is kept, to explain a failed start.
        let log = tokio::spawn(log_tail(stderr, |_| {}));
        match ().serve_with_lifecycle((json_lines(stdout), stdin), mode).await {
            Ok(service) => Ok(Self { service }),
            Err(error) => {
                process.stop().await;
                let log = log.await.unwrap_or_default();
                let said = log.trim_end().lines().last().unwrap_or_default();
                Err(McpError::Failed(format!("{error}. Its last output: {said}")))
            }
        }
    }

    pub fn peer(&self) -> &Peer<RoleClient> {
        self.service.peer()
    }
}
