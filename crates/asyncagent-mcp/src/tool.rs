//! An MCP server's tool, as an agent's.

use std::sync::Arc;

use asyncagent_agent::Tool;
use asyncagent_asgi_local::{GraphError, RunContext};
use asyncagent_core::{Content, ToolSpec, async_trait};
use rmcp::model::{CallToolRequestParams, CallToolResult};
use serde_json::{Value, json};

use crate::McpServer;

/// The bytes of a tool's text that a model is shown.
const MAX_TEXT: usize = 100_000;

/// One tool of an [`McpServer`]. After a crash, a call is made again only if its server marks the
/// tool read-only.
#[must_use]
pub struct McpTool {
    server: Arc<McpServer>,
    tool: rmcp::model::Tool,
    needs_approval: bool,
}

impl McpTool {
    pub(crate) fn new(server: Arc<McpServer>, tool: rmcp::model::Tool) -> Self {
        Self { server, tool, needs_approval: false }
    }

    /// The name that the model calls. MCP allows characters that providers refuse, such as a dot.
    pub fn name(&self) -> String {
        ToolSpec::portable_name(&self.tool.name)
    }

    /// Has a person allow each call.
    pub fn needing_approval(self) -> Self {
        Self { needs_approval: true, ..self }
    }
}

#[async_trait]
impl Tool for McpTool {
    fn spec(&self) -> ToolSpec {
        let description = self.tool.description.as_deref().unwrap_or_default().into();
        ToolSpec { name: self.name(), description, parameters: json!(self.tool.input_schema) }
    }

    async fn call(&self, args: Value, run: RunContext) -> Result<Content, GraphError> {
        let mut params = CallToolRequestParams::new(self.tool.name.clone());
        params.arguments = args.as_object().cloned();
        let result = self.server.for_run(&run).await?.call(params).await?;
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
