//! A git worktree for each task of a graph.

mod changes;
mod git;
mod merge;
mod worktree;

use std::sync::Arc;

use asyncagent_asgi_local::{
    Aspect, Graph, GraphError, RunContext, Standby, Step, Thread, Workspace,
};
use asyncagent_core::{JsonMap, Review, ThreadId, async_trait};
use futures::FutureExt;
pub use git::GitError;
use serde_json::{Value, json};
pub use worktree::Repository;
use worktree::Worktree;

const DIFF_FILE: &str = "changes.diff";
/// The entry of a thread's state that says that it has had a worktree, on whichever node.
const MADE: [&str; 2] = ["workspace", "made"];

/// A graph whose tasks each work in a worktree and a branch of their own. A result has what
/// changed as its data, unless the graph gives data itself, and the diff as `changes.diff`.
#[must_use]
pub struct InWorktree<G> {
    graph: G,
    repository: Repository,
}

impl<G: Graph> InWorktree<G> {
    /// Programs that the graph starts in this checkout run in their task's copy of it.
    pub fn new(repository: Repository, graph: G) -> Self {
        Self { graph, repository }
    }
}

async fn open(worktree: &Arc<Worktree>, run: &RunContext) -> Result<(), GraphError> {
    let was_made = run.state().contains_key(MADE[0]);
    if worktree.base().await?.is_none() {
        if was_made {
            return Err(GitError::Missing.into());
        }
        run.progress("making its workspace").await?;
        // A cancel waits for it, so that a follow-up doesn't find it half made.
        let make = || {
            let worktree = worktree.clone();
            let make = async move { worktree.create().await.map_err(|error| error.to_string()) };
            let made = make.boxed().shared();
            Ok((made.clone(), made.map(drop)))
        };
        run.with_cleanup(make).await?.await?;
    }
    if !was_made {
        run.save(
            Step::default().with_state(MADE[0], MADE[1], true.into()).with_activity("starting"),
        )
        .await?;
    }
    Ok(())
}

#[async_trait]
impl<G: Graph> Graph for InWorktree<G> {
    async fn run(&self, run: RunContext) -> Result<Step, GraphError> {
        let worktree = Arc::new(Worktree::of(&self.repository, run.thread()));
        open(&worktree, &run).await?;
        run.set_workspace(Workspace::new(&self.repository.checkout, &worktree.folder));
        let outcome = self.graph.run(run.clone()).await;
        if outcome.as_ref().is_err_and(GraphError::is_question) {
            return outcome;
        }
        // Nothing may write while the changes are read.
        run.clean_up().await;
        let describe = async {
            let changes = worktree.changes().await?;
            let (summary, diff) = tokio::join!(changes.summary(), changes.diff());
            Ok::<_, GitError>((summary?, diff))
        };
        let (data, diff) = match describe.await {
            Ok((summary, Ok(diff))) => (json!({"unapplied_changes": summary}), diff),
            Ok((summary, Err(error))) => {
                (json!({"unapplied_changes": summary, "no_diff": error.to_string()}), Vec::new())
            }
            Err(error) => (json!({"no_diff": error.to_string()}), Vec::new()),
        };
        let add = |mut step: Step| {
            step.data.get_or_insert_with(|| data.into());
            if diff.is_empty() { step } else { step.with_file(DIFF_FILE, &diff) }
        };
        match outcome {
            Ok(step) => Ok(add(step)),
            Err(error) => run.save(add(Step::default())).await.map_err(Into::into).and(Err(error)),
        }
    }

    async fn review(&self, thread: &Thread, review: Review) -> Result<Vec<u8>, GraphError> {
        let worktree = Worktree::of(&self.repository, thread);
        // A caller that goes away mustn't leave the checkout half changed.
        let work = tokio::spawn(async move {
            match review {
                Review::Diff => worktree.changes().await?.diff().await,
                Review::Apply => worktree.apply().await.map(Into::into),
                Review::Discard => worktree.discard().await.map(|()| "Discarded.\n".into()),
            }
        });
        Ok(work.await??)
    }

    async fn stand_by(&self, thread: RunContext) -> Result<Standby, GraphError> {
        self.graph.stand_by(thread).await
    }

    async fn clean_up(&self, thread: &ThreadId, state: JsonMap) {
        self.graph.clean_up(thread, state).await;
    }

    async fn describe(&self, aspect: Aspect) -> Result<Option<Value>, GraphError> {
        self.graph.describe(aspect).await
    }

    fn history_from(&self, thread: &Thread, state: &JsonMap) -> usize {
        self.graph.history_from(thread, state)
    }

    fn keeps_own_state(&self) -> bool {
        self.graph.keeps_own_state()
    }

    fn takes_steers(&self) -> bool {
        self.graph.takes_steers()
    }

    fn max_concurrent(&self) -> Option<usize> {
        self.graph.max_concurrent()
    }
}
