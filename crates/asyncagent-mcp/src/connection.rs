//! One connection to an MCP server, and the process behind it.

use std::io;

use asyncagent_core::{error_chain, mend_surrogates};
use asyncagent_programs::{ProcessGroup, Program};
use bytes::Bytes;
use futures::StreamExt;
use rmcp::{
    Peer, RoleClient,
    model::ProtocolVersion,
    service::{ClientLifecycleMode, ClientServiceExt, RunningService},
    transport::{
        StreamableHttpClientTransport, streamable_http_client::StreamableHttpClientTransportConfig,
    },
};
use tokio::{
    io::{AsyncRead, AsyncReadExt},
    process::Child,
};
use tokio_util::{
    codec::{AnyDelimiterCodec, FramedRead},
    io::StreamReader,
};

use crate::McpError;

/// The longest message from a server on a pipe.
const MAX_LINE: usize = 64 << 20;
/// How much of the end of its standard error is kept.
const LAST_WORDS: usize = 2_000;

pub enum Address {
    Stdio(Program),
    Http(Box<StreamableHttpClientTransportConfig>),
}

pub struct Connection {
    service: RunningService<RoleClient, ()>,
    _process: Option<(Child, ProcessGroup)>,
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
        let program = match address {
            Address::Stdio(program) => program,
            Address::Http(config) => {
                let transport = StreamableHttpClientTransport::from_config((**config).clone());
                let service = ().serve_with_lifecycle(transport, mode).await;
                let service = service.map_err(|error| McpError::Failed(error_chain(&error)))?;
                return Ok(Self { service, _process: None });
            }
        };
        let (mut child, group) = program.spawn()?;
        let (Some(stdin), Some(stdout), Some(stderr)) =
            (child.stdin.take(), child.stdout.take(), child.stderr.take())
        else {
            return Err(McpError::Failed("it has no pipes".into()));
        };
        // Its log would garble a chat. The end is kept, to explain a failed start.
        let last_words = tokio::spawn(last_line(stderr));
        match ().serve_with_lifecycle((mended(stdout), stdin), mode).await {
            Ok(service) => Ok(Self { service, _process: Some((child, group)) }),
            Err(error) => {
                drop(group);
                let said = last_words.await.unwrap_or_default();
                Err(McpError::Failed(format!("{error}. Its last output: {said}")))
            }
        }
    }

    pub fn peer(&self) -> &Peer<RoleClient> {
        self.service.peer()
    }
}

/// The SDK skips a line that it can't read, and its call would then wait in vain.
fn mended(pipe: impl AsyncRead + Unpin) -> impl AsyncRead + Unpin {
    let codec = AnyDelimiterCodec::new_with_max_length(b"\n".into(), Vec::new(), MAX_LINE);
    StreamReader::new(FramedRead::new(pipe, codec).map(|line| {
        let mut line =
            String::from_utf8_lossy(&line.map_err(io::Error::other)?).into_owned().into_bytes();
        mend_surrogates(&mut line);
        line.push(b'\n');
        io::Result::Ok(Bytes::from(line))
    }))
}

async fn last_line(mut pipe: impl AsyncRead + Unpin) -> String {
    let mut end = Vec::with_capacity(8 * LAST_WORDS);
    while let Ok(1..) = pipe.read_buf(&mut end).await {
        end.drain(..end.len().saturating_sub(LAST_WORDS));
    }
    String::from_utf8_lossy(&end).trim_end().lines().last().unwrap_or_default().into()
}
