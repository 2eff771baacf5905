//! An MCP server whose tools an agent uses.

use asyncagent_asgi_local::{GraphError, RunContext};
use std::{collections::HashMap, sync::Arc, time::Duration};

use asyncagent_core::{Headers, ThreadId, ToolSpec, hide_secrets, parse_http_url};
use asyncagent_programs::Program;
use rmcp::{
    Peer, RoleClient, ServiceError,
    model::{
        CallToolRequest, CallToolRequestParams, CallToolResult, ClientRequest, RequestId,
        ServerResult,
    },
    service::PeerRequestOptions,
    transport::streamable_http_client::StreamableHttpClientTransportConfig,
};
use serde_json::json;
use tokio::{sync::Mutex, time::timeout};

use crate::{
    McpError, McpTool,
    connection::{Address, Connection},
};

/// Long enough for `npx` or `uvx` to fetch a server the first time.
const START_LIMIT: Duration = Duration::from_secs(120);
/// A call that reports progress for longer than this is stuck all the same.
const LONGEST_CALL: Duration = Duration::from_secs(24 * 3600);

/// An MCP server, of any revision of the protocol. It is started again if it dies.
#[must_use]
pub struct McpServer {
    address: Address,
    /// What errors may quote, and must not show.
    secrets: Vec<String>,
    offered: Option<Vec<String>>,
    timeout: Duration,
    connection: Mutex<Option<Connection>>,
    /// Its copies for the tasks that have a workspace of their own.
    per_task: parking_lot::Mutex<HashMap<ThreadId, Arc<Self>>>,
}

impl McpServer {
    /// A server on a program's standard input and output.
    pub fn stdio(program: Program) -> Self {
        Self::at(Address::Stdio(program, None.into()), Vec::new())
    }

    /// A server on streamable HTTP.
    pub fn http(url: &str, headers: &Headers) -> Result<Self, McpError> {
        let wrong = |name| move |problem| McpError::Setting { name, problem };
        let url = parse_http_url(url).map_err(wrong("url"))?;
        let sent = asyncagent_http::header_map(headers).map_err(wrong("headers"))?;
        let sent = sent.iter().map(|(name, value)| (name.clone(), value.clone())).collect();
        let config =
            StreamableHttpClientTransportConfig::with_uri(url.as_str()).custom_headers(sent);
        let secrets = headers.expose().unwrap_or_default().into_values().map(String::from);
        Ok(Self::at(Address::Http(Box::new(config)), secrets.chain([url.into()]).collect()))
    }

    fn at(address: Address, secrets: Vec<String>) -> Self {
        let timeout = Duration::from_secs(600);
        Self {
            address,
            secrets,
            offered: None,
            timeout,
            connection: Mutex::default(),
            per_task: Default::default(),
        }
    }

    /// Offers only these of its tools. The default is all.
    pub fn with_tools(self, names: impl IntoIterator<Item: Into<String>>) -> Self {
        Self { offered: Some(names.into_iter().map(Into::into).collect()), ..self }
    }

    /// How long a call may go without a result or progress. The default is ten minutes.
    pub fn with_timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// Connects, and returns the tools to give an agent.
    pub async fn connect(self) -> Result<Vec<McpTool>, McpError> {
        if let Address::Stdio(program, _) = &self.address {
            program.check()?;
        }
        let peer = self.peer().await?;
        let listing = timeout(START_LIMIT, peer.list_all_tools()).await;
        let listing =
            listing.map_err(|_| self.failure("it didn't list its tools in two minutes"))?;
        let mut tools = listing.map_err(|error| self.failure(error))?;
        if let Some(offered) = &self.offered {
            let same = |a: &str, b: &str| ToolSpec::portable_name(a) == ToolSpec::portable_name(b);
            let is_listed = |name: &&String| tools.iter().any(|tool| same(&tool.name, name));
            if let Some(unknown) = offered.iter().find(|name| !is_listed(name)) {
                let names: Vec<_> = tools.iter().map(|tool| &*tool.name).collect();
                let problem =
                    format!("it has no tool `{unknown}`. Its tools are: {}", names.join(", "));
                return Err(McpError::Setting { name: "tools", problem });
            }
            tools.retain(|tool| offered.iter().any(|name| same(&tool.name, name)));
        }
        let server = Arc::new(self);
        Ok(tools.into_iter().map(|tool| McpTool::new(server.clone(), tool)).collect())
    }

    fn failure(&self, error: impl ToString) -> McpError {
        McpError::Failed(hide_secrets(error.to_string(), self.secrets.iter().map(String::as_str)))
    }

    /// In a workspace, a program is started for that run alone, and ends with it.
    pub(crate) async fn for_run(
        self: &Arc<Self>,
        run: &RunContext,
    ) -> Result<Arc<Self>, GraphError> {
        let Address::Stdio(program, _) = &self.address else { return Ok(self.clone()) };
        let Some(workspace) = run.workspace() else { return Ok(self.clone()) };
        if workspace.counterpart(&program.folder()?).is_none() {
            return Ok(self.clone());
        }
        if let Some(own) = self.per_task.lock().get(run.thread_id()) {
            return Ok(own.clone());
        }
        run.with_cleanup(|| {
            let (shared, task) = (self.clone(), run.thread_id().clone());
            let fresh = Self::stdio(program.for_task(run)?).with_timeout(self.timeout);
            let own = self.per_task.lock().entry(task.clone()).or_insert(fresh.into()).clone();
            let close = async move {
                let own = shared.per_task.lock().remove(&task);
                if let Some(own) = own {
                    own.address.stop().await;
                }
            };
            Ok((own, close))
        })
        .await
    }

    pub(crate) async fn call(
        &self,
        params: CallToolRequestParams,
    ) -> Result<CallToolResult, McpError> {
        let peer = self.peer().await?;
        let request = ClientRequest::CallToolRequest(CallToolRequest::new(params));
        let options = PeerRequestOptions::with_timeout(self.timeout)
            .reset_timeout_on_progress()
            .with_max_total_timeout(LONGEST_CALL.max(self.timeout));
        let pending = peer.send_cancellable_request(request, options).await;
        let pending = pending.map_err(|error| self.failure(error))?;
        let mut guard = CancelOnDrop(Some((peer, pending.id.clone())));
        let response = pending.await_response().await;
        guard.0 = None;
        match response {
            Ok(ServerResult::CallToolResult(result)) => Ok(result),
            Ok(_) => Err(self.failure("the server's reply isn't a tool's result")),
            Err(ServiceError::Timeout { timeout }) => Err(self.failure(format!(
                "the tool gave no result within its `timeout` of {timeout:?}, and was told to stop. \
                 It may have had effects"
            ))),
            Err(ServiceError::TransportClosed) => Err(self.failure(
                "the server gave no result that can be read. The call may have had effects",
            )),
            Err(error) => Err(self.failure(error)),
        }
    }

    async fn peer(&self) -> Result<Peer<RoleClient>, McpError> {
        let mut connection = self.connection.lock().await;
        let live = match connection.take().filter(|known| !known.peer().is_transport_closed()) {
            Some(live) => live,
            None => match timeout(START_LIMIT, Connection::open(&self.address)).await {
                Ok(Err(McpError::Failed(text))) => return Err(self.failure(text)),
                Ok(opened) => opened?,
                Err(_) => return Err(self.failure("it didn't answer in two minutes")),
            },
        };
        Ok(connection.insert(live).peer().clone())
    }
}

/// Tells the server to stop, if the run is cancelled while it works.
struct CancelOnDrop(Option<(Peer<RoleClient>, RequestId)>);

impl Drop for CancelOnDrop {
    fn drop(&mut self) {
        if let Some((peer, id)) = self.0.take()
            && let Ok(notice) = serde_json::from_value(json!({"requestId": id}))
            && let Ok(runtime) = tokio::runtime::Handle::try_current()
        {
            runtime.spawn(async move { peer.notify_cancelled(notice).await });
        }
    }
}
