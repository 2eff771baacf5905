//! The tools of MCP servers, for a model agent.

use std::{collections::HashMap, process::Stdio, sync::Arc, time::Duration};

use anyhow::{Context, Result, bail};
use asyncagent_agent::Tool;
use asyncagent_asgi_local::{GraphError, RunContext};
use asyncagent_core::{Content, ToolSpec, async_trait, hide_secrets, parse_http_url};
use futures::future::try_join_all;
use rmcp::{
    Peer, RoleClient, ServiceExt,
    model::{
        CallToolRequest, CallToolRequestParams, CallToolResult, ClientRequest, RequestId,
        ServerResult,
    },
    service::{PeerRequestOptions, RunningService},
    transport::{
        StreamableHttpClientTransport, streamable_http_client::StreamableHttpClientTransportConfig,
    },
};
use serde_json::{Value, json};
use tokio::{
    io::{AsyncBufReadExt, BufReader},
    process::Child,
    sync::Mutex,
};

use super::{process_group::ProcessGroup, program::Program};
use crate::config::{AgentConfig, Config, McpConfig};

/// Long enough for `npx` or `uvx` to fetch a server the first time.
const START_LIMIT: Duration = Duration::from_secs(120);
/// The bytes of a tool's text that a model is shown.
const MAX_TEXT: usize = 100_000;

enum Address {
    Stdio(Program),
    Http(Box<StreamableHttpClientTransportConfig>),
}

struct Connection {
    service: RunningService<RoleClient, ()>,
    _process: Option<(Child, ProcessGroup)>,
}

struct McpServer {
    address: Address,
    /// What errors may quote, and must not show.
    secrets: Vec<String>,
    connection: Mutex<Option<Connection>>,
}

impl McpServer {
    fn new(config: &Config, table: &[&str], server: &McpConfig) -> Result<Self> {
        let address = match (&server.command, &server.url) {
            (Some(words), None) if server.headers.is_empty() => Address::Stdio(Program::new(
                config,
                table,
                words,
                &server.env,
                server.cwd.as_deref(),
            )?),
            (None, Some(url)) if server.env.is_empty() && server.cwd.is_none() => {
                let mistake = |key, problem| {
                    config.mistake(&[table, &[key]].concat(), format!("`{key}`: {problem}"))
                };
                let url = parse_http_url(url).map_err(|problem| mistake("url", problem))?;
                let headers = asyncagent_http::header_map(&server.headers)
                    .map_err(|problem| mistake("headers", problem))?;
                let headers =
                    headers.iter().map(|(name, value)| (name.clone(), value.clone())).collect();
                Address::Http(Box::new(
                    StreamableHttpClientTransportConfig::with_uri(url.as_str())
                        .custom_headers(headers),
                ))
            }
            _ => return Err(config.mistake(
                table,
                "an MCP server has either `command` (with `env`, `cwd`) or `url` (with `headers`)",
            )),
        };
        let url = server.url.as_deref().and_then(|url| parse_http_url(url).ok()).map(String::from);
        let headers = server.headers.expose().unwrap_or_default().into_values().map(String::from);
        Ok(Self {
            address,
            secrets: url.into_iter().chain(headers).collect(),
            connection: Mutex::default(),
        })
    }

    fn describe(&self, error: &anyhow::Error) -> String {
        hide_secrets(format!("{error:#}"), self.secrets.iter().map(String::as_str))
    }

    async fn call(&self, params: CallToolRequestParams) -> Result<CallToolResult> {
        let peer = self.peer().await?;
        let request = ClientRequest::CallToolRequest(CallToolRequest::new(params));
        let pending =
            peer.send_cancellable_request(request, PeerRequestOptions::no_options()).await?;
        let mut guard = CancelOnDrop(Some((peer, pending.id.clone())));
        let response = pending.await_response().await;
        guard.0 = None;
        match response? {
            ServerResult::CallToolResult(result) => Ok(result),
            _ => bail!("the server's reply isn't a tool's result"),
        }
    }

    async fn connect(&self) -> Result<Connection> {
        let program = match &self.address {
            Address::Stdio(program) => program,
            Address::Http(config) => {
                let service =
                    ().serve(StreamableHttpClientTransport::from_config((**config).clone())).await;
                return Ok(Connection { service: service?, _process: None });
            }
        };
        let (mut child, group) = program.spawn(Stdio::piped())?;
        let pipes = child.stdout.take().zip(child.stdin.take()).zip(child.stderr.take());
        let (pipes, stderr) = pipes.context("it has no pipes")?;
        // Its log would garble a chat. The last line is kept, to explain a failed start.
        let last_words = tokio::spawn(async move {
            let (mut lines, mut last) = (BufReader::new(stderr).split(b'\n'), Vec::new());
            while let Ok(Some(line)) = lines.next_segment().await {
                last = if line.trim_ascii().is_empty() { last } else { line };
            }
            String::from_utf8_lossy(&last).into_owned()
        });
        match ().serve(pipes).await {
            Ok(service) => Ok(Connection { service, _process: Some((child, group)) }),
            Err(error) => {
                drop(group);
                bail!("{error}. Its last output: {}", last_words.await?)
            }
        }
    }

    /// A server that has died is started again.
    async fn peer(&self) -> Result<Peer<RoleClient>> {
        let mut connection = self.connection.lock().await;
        let live = match connection
            .take()
            .filter(|connection| !connection.service.peer().is_transport_closed())
        {
            Some(live) => live,
            None => tokio::time::timeout(START_LIMIT, self.connect())
                .await
                .context("it didn't answer in two minutes")??,
        };
        Ok(connection.insert(live).service.peer().clone())
    }
}

pub struct McpTool {
    server: Arc<McpServer>,
    tool: rmcp::model::Tool,
    needs_approval: bool,
}

/// Connects to the agent's servers, and lists their tools.
pub async fn load(config: &Config, name: &str, agent: &AgentConfig) -> Result<Vec<McpTool>> {
    let listings = agent.mcp.iter().map(async |(label, server)| {
        let table = ["agents", name, "mcp", label];
        let server = Arc::new(McpServer::new(config, &table, server)?);
        let tools = async { anyhow::Ok(server.peer().await?.list_all_tools().await?) }.await;
        let tools = tools.map_err(|error| {
            config.mistake(
                &table,
                format!("the MCP server `{label}` can't be used: {}", server.describe(&error)),
            )
        })?;
        anyhow::Ok((label, server, tools))
    });
    let (mut tools, mut owners) = (Vec::new(), HashMap::new());
    for (label, server, listed) in try_join_all(listings).await? {
        for tool in listed {
            if let Some(other) = owners.insert(model_name(&tool.name), label) {
                let problem = format!(
                    "`{other}` and `{label}` both have a tool `{}`: give them to different agents",
                    tool.name
                );
                return Err(config.mistake(&["agents", name, "mcp", label], problem));
            }
            let needs_approval =
                agent.approve.iter().any(|named| model_name(named) == model_name(&tool.name));
            tools.push(McpTool { server: server.clone(), tool, needs_approval });
        }
    }
    // A misspelt name would let the tool run with nobody asked.
    if let Some(unknown) =
        agent.approve.iter().find(|named| !owners.contains_key(&model_name(named)))
    {
        let names: Vec<_> = tools.iter().map(|tool| &*tool.tool.name).collect();
        let problem = format!(
            "no MCP server of this agent has a tool `{unknown}`. Its tools are: {}",
            names.join(", ")
        );
        return Err(config.mistake(&["agents", name, "approve"], problem));
    }
    Ok(tools)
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

#[async_trait]
impl Tool for McpTool {
    fn spec(&self) -> ToolSpec {
        let description = self.tool.description.as_deref().unwrap_or_default().into();
        ToolSpec {
            name: model_name(&self.tool.name),
            description,
            parameters: json!(self.tool.input_schema),
        }
    }

    async fn call(&self, args: Value, _: RunContext) -> Result<Content, GraphError> {
        let mut params = CallToolRequestParams::new(self.tool.name.clone());
        params.arguments = args.as_object().cloned();
        let result =
            self.server.call(params).await.map_err(|error| self.server.describe(&error))?;
        let content = content(&result);
        match result.is_error {
            Some(true) => Err(content.text().into()),
            _ => Ok(content),
        }
    }

    fn needs_approval(&self) -> bool {
        self.needs_approval
    }

    fn is_safe_to_replay(&self) -> bool {
        self.tool.annotations.as_ref().is_some_and(|hints| hints.read_only_hint == Some(true))
    }
}

/// MCP allows names that model providers refuse, such as those with a dot.
fn model_name(name: &str) -> String {
    let plain = |c: char| if c.is_ascii_alphanumeric() || c == '-' { c } else { '_' };
    name.chars().take(64).map(plain).collect()
}

/// All of a result's text in one piece, and its media beside it.
fn content(result: &CallToolResult) -> Content {
    let (mut texts, mut attachments) = (Vec::new(), Vec::new());
    for block in result.content.iter().map(|block| json!(block)) {
        match Content::block_text(&block).or(block["resource"]["text"].as_str()) {
            Some(text) => texts.push(text.to_owned()),
            None => attachments.push(block),
        }
    }
    // Servers are asked to repeat structured content as text, and SDKs wrap plain values in it.
    let repeats = |value: &Value| {
        let values = [value].into_iter().chain(
            value
                .as_object()
                .into_iter()
                .flat_map(|fields| fields.values().filter(|_| fields.len() == 1)),
        );
        let says = |value: &Value, text: &String| {
            *value == *text || serde_json::from_str::<Value>(text).is_ok_and(|said| said == *value)
        };
        values.into_iter().any(|value| texts.iter().any(|text| says(value, text)))
    };
    let structured = result.structured_content.as_ref().filter(|value| !repeats(value));
    texts.extend(structured.map(Value::to_string));
    let mut text = texts.join("\n");
    if text.len() > MAX_TEXT {
        let start = &text[..text.floor_char_boundary(MAX_TEXT)];
        text = format!("{start}\n(Cut at {MAX_TEXT} of {} bytes. Ask for less.)", text.len());
    }
    Content::with_attachments(text, attachments)
}
