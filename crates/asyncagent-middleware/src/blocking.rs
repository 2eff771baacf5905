use std::{io, time::Duration};

use asyncagent_core::{Command, ToolCall};
use serde_json::Value;
use tokio::runtime::{Builder, Runtime};

use crate::{
    api::{Supervisor, TaskError, TaskManager},
    conversation::Conversation,
    driver::{Boards, TaskView},
    middleware::Middleware,
};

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
        let subagents =
            self.0.supervisor.subagents.without_local(ASYNC_ONLY).map_err(io::Error::other)?;
        let supervisor = Supervisor { subagents, boards: Boards::default(), ..self.0.supervisor };
        // The worker keeps the watchers going between calls.
        let runtime = Builder::new_multi_thread().worker_threads(1).enable_all().build()?;
        Ok(Blocking {
            middleware: Self::new(supervisor, self.0.names.clone()),
            runtime: Some(runtime),
        })
    }
}

impl Blocking {
    fn block_on<T: Send>(&self, work: impl AsyncFnOnce(&Middleware) -> T + Send) -> T {
        let runtime = self.runtime.as_ref().expect("it is taken only on drop");
        let run = || runtime.block_on(work(&self.middleware));
        if tokio::runtime::Handle::try_current().is_err() {
            return run();
        }
        // Tokio refuses to block a thread that is inside a runtime.
        let outcome = std::thread::scope(|scope| scope.spawn(run).join());
        outcome.unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    }

    /// Runs `work` on [the typed API](Middleware::manage), such as `async |tasks| tasks.result(id).await`.
    pub fn manage<T: Send>(
        &self,
        conversation: &mut Conversation,
        work: impl AsyncFnOnce(&TaskManager<'_>) -> T + Send,
    ) -> T {
        self.block_on(async |subagents| work(&subagents.manage(conversation)).await)
    }

    /// See [`Middleware::run_tools`].
    pub fn run_tools(&self, conversation: &Conversation) -> Command {
        self.block_on(async |subagents| subagents.run_tools(conversation).await)
    }

    /// See [`Middleware::call`].
    pub fn call(&self, conversation: &Conversation, call: &ToolCall) -> Command {
        self.block_on(async |subagents| subagents.call(conversation, call).await)
    }

    /// See [`Middleware::notices`].
    pub fn notices(&self, conversation: &Conversation) -> Command {
        self.block_on(async |subagents| subagents.notices(conversation).await)
    }

    /// See [`Middleware::wake`]. Returns false if `limit` passes first.
    pub fn wake(&self, conversation: &Conversation, limit: Duration) -> bool {
        self.block_on(async |subagents| {
            tokio::time::timeout(limit, subagents.wake(conversation)).await.is_ok()
        })
    }

    /// See [`Middleware::wake_or_done`].
    pub fn wake_or_done(&self, conversation: &Conversation) -> bool {
        self.block_on(async |subagents| subagents.wake_or_done(conversation).await)
    }

    /// See [`Middleware::settle`].
    pub fn settle(&self, conversation: &Conversation) -> Command {
        self.block_on(async |subagents| subagents.settle(conversation).await)
    }

    /// See [`Middleware::tasks`].
    pub fn tasks(&self, conversation: &Conversation) -> Vec<TaskView> {
        self.block_on(async |subagents| subagents.tasks(conversation).await)
    }

    /// See [`Middleware::cancel_all`].
    pub fn cancel_all(&self, conversation: &Conversation) -> Command {
        self.block_on(async |subagents| subagents.cancel_all(conversation).await)
    }

    /// See [`Middleware::answer`].
    pub fn answer(
        &self,
        conversation: &Conversation,
        task_id: &str,
        question_id: &str,
        answer: impl Into<Value>,
    ) -> Result<Command, TaskError> {
        let answer = answer.into();
        self.block_on(async |subagents| {
            subagents.answer(conversation, task_id, question_id, answer).await
        })
    }

    /// See [`Middleware::cancel`].
    pub fn cancel(&self, conversation: &Conversation, task_id: &str) -> Result<Command, TaskError> {
        self.block_on(async |subagents| subagents.cancel(conversation, task_id).await)
    }
}

impl Drop for Blocking {
    fn drop(&mut self) {
        // An ordinary drop would panic inside another runtime.
        self.runtime.take().into_iter().for_each(Runtime::shutdown_background);
    }
}
