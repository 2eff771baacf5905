use std::{io, sync::Arc, time::Duration};

use asyncagent_core::{Command, ToolCall};
use serde_json::Value;
use tokio::runtime::{Builder, Runtime};

use crate::{Conversation, Middleware, TaskError, TaskView, middleware::Shared};

const ASYNC_ONLY: &str = "an in-process subagent can't be used from the blocking entry: \
    use the async entry, or give the subagent a `url`";

/// The same middleware for synchronous callers, and for subagents with a `url`. Each method
/// blocks on the [`Middleware`] method of its name, on a runtime of its own.
pub struct Blocking {
    middleware: Middleware,
    runtime: Option<Runtime>,
}

impl Middleware {
    /// The entry for synchronous callers. It may be made, used and dropped inside a runtime too.
    pub fn blocking(&self) -> io::Result<Blocking> {
        let Shared { subagents, names, tools, guidance, max_depth, max_tasks, .. } = &*self.0;
        let shared = Shared {
            subagents: subagents.without_local(ASYNC_ONLY).map_err(io::Error::other)?,
            names: names.clone(),
            tools: tools.clone(),
            guidance: guidance.clone(),
            launches: Default::default(),
            max_depth: *max_depth,
            max_tasks: *max_tasks,
        };
        // The worker keeps the watchers going between calls.
        let runtime = Builder::new_multi_thread().worker_threads(1).enable_all().build()?;
        Ok(Blocking { middleware: Self(Arc::new(shared)), runtime: Some(runtime) })
    }
}

impl Blocking {
    fn block_on<T: Send>(&self, work: impl Future<Output = T> + Send) -> T {
        let runtime = self.runtime.as_ref().expect("it is taken only on drop");
        if tokio::runtime::Handle::try_current().is_err() {
            return runtime.block_on(work);
        }
        // Tokio refuses to block a thread that is inside a runtime.
        let outcome = std::thread::scope(|scope| scope.spawn(|| runtime.block_on(work)).join());
        outcome.unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    }

    /// See [`Middleware::run_tools`].
    pub fn run_tools(&self, conversation: &Conversation) -> Command {
        self.block_on(self.middleware.run_tools(conversation))
    }

    /// See [`Middleware::call`].
    pub fn call(&self, conversation: &Conversation, call: &ToolCall) -> Command {
        self.block_on(self.middleware.call(conversation, call))
    }

    /// See [`Middleware::notices`].
    pub fn notices(&self, conversation: &Conversation) -> Command {
        self.block_on(self.middleware.notices(conversation))
    }

    /// See [`Middleware::wake`]. Returns false if `limit` passes first.
    pub fn wake(&self, conversation: &Conversation, limit: Duration) -> bool {
        self.block_on(async {
            tokio::time::timeout(limit, self.middleware.wake(conversation)).await.is_ok()
        })
    }

    /// See [`Middleware::wake_or_done`].
    pub fn wake_or_done(&self, conversation: &Conversation) -> bool {
        self.block_on(self.middleware.wake_or_done(conversation))
    }

    /// See [`Middleware::settle`].
    pub fn settle(&self, conversation: &Conversation) -> Command {
        self.block_on(self.middleware.settle(conversation))
    }

    /// See [`Middleware::tasks`].
    pub fn tasks(&self, conversation: &Conversation) -> Vec<TaskView> {
        self.block_on(self.middleware.tasks(conversation))
    }

    /// See [`Middleware::cancel_all`].
    pub fn cancel_all(&self, conversation: &Conversation) -> Command {
        self.block_on(self.middleware.cancel_all(conversation))
    }

    /// See [`Middleware::answer`].
    pub fn answer(
        &self,
        conversation: &Conversation,
        task_id: &str,
        answer: impl Into<Value>,
    ) -> Result<Command, TaskError> {
        self.block_on(self.middleware.answer(conversation, task_id, answer.into()))
    }

    /// See [`Middleware::cancel`].
    pub fn cancel(&self, conversation: &Conversation, task_id: &str) -> Result<Command, TaskError> {
        self.block_on(self.middleware.cancel(conversation, task_id))
    }
}

impl Drop for Blocking {
    fn drop(&mut self) {
        // An ordinary drop would panic inside another runtime.
        self.runtime.take().into_iter().for_each(Runtime::shutdown_background);
    }
}
