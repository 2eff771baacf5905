use std::sync::Arc;

use asyncagent_core::{AsyncSubAgent, Client, SpecError};

use crate::{
    api::{Subagents, Supervisor},
    driver::Boards,
    middleware::Middleware,
    tools::Names,
};

/// Sets up a [`Middleware`].
#[must_use]
pub struct MiddlewareBuilder {
    specs: Vec<AsyncSubAgent>,
    local: Option<Arc<dyn Client>>,
    names: Names,
    max_depth: u32,
    max_tasks: usize,
    max_failures: usize,
}

impl Middleware {
    /// Starts setting one up.
    pub fn builder() -> MiddlewareBuilder {
        MiddlewareBuilder {
            specs: Vec::new(),
            local: None,
            names: Names::default(),
            max_depth: 3,
            max_tasks: 256,
            max_failures: 10,
        }
    }
}

impl MiddlewareBuilder {
    /// Adds a subagent.
    pub fn subagent(self, spec: AsyncSubAgent) -> Self {
        self.subagents([spec])
    }

    /// Adds several.
    pub fn subagents(mut self, specs: impl IntoIterator<Item = AsyncSubAgent>) -> Self {
        self.specs.extend(specs);
        self
    }

    /// Where subagents with no `url` run: the `client()` of an in-process server.
    pub fn local(self, client: impl Client) -> Self {
        Self { local: Some(Arc::new(client)), ..self }
    }

    /// What the tools are called.
    pub fn names(self, names: Names) -> Self {
        Self { names, ..self }
    }

    /// How deep tasks may nest. The default, 3, lets a task's task start tasks that start none.
    pub fn max_depth(self, max_depth: u32) -> Self {
        Self { max_depth, ..self }
    }

    /// How many live tasks there may be under one top-level conversation. The default is 256.
    pub fn max_tasks(self, max_tasks: usize) -> Self {
        Self { max_tasks, ..self }
    }

    /// How many times in a row a model may answer a subagent's failure by starting or updating it
    /// again. The default is 10. A success or a new instruction starts the count over.
    pub fn max_failures(self, max_failures: usize) -> Self {
        Self { max_failures, ..self }
    }

    /// Checks the subagents. No server is contacted.
    pub fn build(self) -> Result<Middleware, SpecError> {
        let Self { specs, local, names, max_depth, max_tasks, max_failures } = self;
        let subagents = Subagents::new(specs, local)?;
        Ok(Middleware::new(
            Supervisor { subagents, boards: Boards::default(), max_depth, max_tasks, max_failures },
            names,
        ))
    }
}
