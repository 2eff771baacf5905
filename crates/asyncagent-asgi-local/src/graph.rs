use async_trait::async_trait;
use asyncagent_core::{JsonMap, Review, ThreadId};
use serde::{Serialize, de::DeserializeOwned};
use serde_json::Value;

use crate::{GraphError, RunContext, Step, Thread};

/// How [`Graph::stand_by`] ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Standby {
    /// Start a run with no input, and with the context of the last one.
    Wake,
    /// There is nothing more to wait for.
    Done,
}

/// Something that a graph can be asked to [describe](Graph::describe).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Aspect {
    /// Its `nodes` and `edges`, with those of subgraphs down to this depth.
    Drawing(u32),
    /// The JSON Schemas of its input, output, state and context.
    Schemas,
}

/// The work behind a run. Any async closure that takes a [`RunContext`] is one.
///
/// Cancelling a run drops its future. Work spawned elsewhere should watch
/// [`RunContext::stopped`]; it can write nothing afterwards either way.
#[async_trait]
pub trait Graph: Send + Sync + 'static {
    /// Does the work, and returns its last step. After a crash it is called again, with what it
    /// had saved in [`RunContext::output`].
    async fn run(&self, run: RunContext) -> Result<Step, GraphError>;

    /// Waits, between runs, for a reason to run again. It is called on a thread whose last step
    /// asked for it, also after a restart, and is dropped when a run arrives. It takes no slot.
    async fn stand_by(&self, _thread: RunContext) -> Result<Standby, GraphError> {
        Ok(Standby::Done)
    }

    /// Stops what a thread that was standing by, or had tasks, had going on other servers. It is
    /// called once the thread has been deleted, or its tree cancelled, with its last state.
    async fn clean_up(&self, _thread: &ThreadId, _state: JsonMap) {}

    /// Carries out a person's [review](crate::Server::review) of a task's workspace.
    async fn review(&self, _thread: &Thread, _review: Review) -> Result<Vec<u8>, GraphError> {
        Err("this task has no workspace of its own".into())
    }

    /// The position of the first message that the thread's next run or standby must be given. A graph
    /// that summarises long histories says here where its last summary ends.
    fn history_from(&self, _thread: &Thread, _state: &JsonMap) -> usize {
        0
    }

    /// Whether every run reads its [inbox](RunContext::inbox). A supervisor is then told that a
    /// steer will get through, even before the run has looked for one.
    fn takes_steers(&self) -> bool {
        false
    }

    /// Whether its state is in [`Documents`](crate::Documents), and the thread's messages only mirror
    /// it. A server then hands it [any input](asyncagent_core::Message::whole_input), and streams
    /// what it [narrates](RunContext::narrator).
    fn keeps_own_state(&self) -> bool {
        false
    }

    /// Says what it is like, in LangGraph's shapes, unless it is a plain exchange of messages.
    async fn describe(&self, _aspect: Aspect) -> Result<Option<Value>, GraphError> {
        Ok(None)
    }

    /// How many of its runs may be going at once, besides the server's own limit.
    fn max_concurrent(&self) -> Option<usize> {
        None
    }
}

#[async_trait]
impl<F, Fut, Reply> Graph for F
where
    F: Fn(RunContext) -> Fut + Send + Sync + 'static,
    Fut: Future<Output = Result<Reply, GraphError>> + Send,
    Reply: Into<Step>,
{
    async fn run(&self, run: RunContext) -> Result<Step, GraphError> {
        self(run).await.map(Into::into)
    }
}

/// A graph that takes its task's [input](RunContext::input) as a struct, and returns its result's
/// data as one. Input that doesn't fit fails the run, with the reason.
pub fn typed<Input, Output, Fut>(
    work: impl Fn(Input, RunContext) -> Fut + Send + Sync + 'static,
) -> impl Graph
where
    Input: DeserializeOwned,
    Output: Serialize,
    Fut: Future<Output = Result<Output, GraphError>> + Send,
{
    move |run: RunContext| {
        let output = run.input().map(|input| work(input, run));
        async move { Ok(Step::default().with_data(serde_json::to_value(output?.await?)?)) }
    }
}
