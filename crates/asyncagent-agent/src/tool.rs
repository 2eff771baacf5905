use asyncagent_asgi_local::{GraphError, RunContext};
use asyncagent_core::{Content, ToolSpec, async_trait};
use futures::{FutureExt, future::BoxFuture};
use serde_json::Value;

/// Something that an agent's model can call.
#[async_trait]
pub trait Tool: Send + Sync + 'static {
    /// What the model is told about it.
    fn spec(&self) -> ToolSpec;

    /// Does the work. An error goes to the model, which can try something else.
    async fn call(&self, args: Value, run: RunContext) -> Result<Content, GraphError>;

    /// Whether a person must allow each call.
    fn needs_approval(&self) -> bool {
        false
    }

    /// Whether a call that a crash cut off may be made again. If not, the model is told that it
    /// was interrupted.
    fn is_safe_to_replay(&self) -> bool {
        false
    }
}

type Body =
    dyn Fn(Value, RunContext) -> BoxFuture<'static, Result<Content, GraphError>> + Send + Sync;

/// A tool made from an async closure.
pub struct FnTool {
    spec: ToolSpec,
    body: Box<Body>,
    needs_approval: bool,
    safe_to_replay: bool,
}

impl FnTool {
    /// `parameters` is the JSON Schema of the arguments.
    pub fn new<F, Output>(
        name: impl Into<String>,
        description: impl Into<String>,
        parameters: Value,
        body: impl Fn(Value, RunContext) -> F + Send + Sync + 'static,
    ) -> Self
    where
        F: Future<Output = Result<Output, GraphError>> + Send + 'static,
        Output: Into<Content>,
    {
        Self {
            spec: ToolSpec { name: name.into(), description: description.into(), parameters },
            body: Box::new(move |args, run| {
                body(args, run).map(|output| output.map(Into::into)).boxed()
            }),
            needs_approval: false,
            safe_to_replay: false,
        }
    }

    /// See [`Tool::needs_approval`].
    pub fn needing_approval(self) -> Self {
        Self { needs_approval: true, ..self }
    }

    /// See [`Tool::is_safe_to_replay`].
    pub fn safe_to_replay(self) -> Self {
        Self { safe_to_replay: true, ..self }
    }
}

#[async_trait]
impl Tool for FnTool {
    fn spec(&self) -> ToolSpec {
        self.spec.clone()
    }

    async fn call(&self, args: Value, run: RunContext) -> Result<Content, GraphError> {
        (self.body)(args, run).await
    }

    fn needs_approval(&self) -> bool {
        self.needs_approval
    }

    fn is_safe_to_replay(&self) -> bool {
        self.safe_to_replay
    }
}
