//! A task's own copy of a folder.

use std::path::{Path, PathBuf};

use asyncagent_core::{Review, ThreadId};

use crate::{RunContext, Server, ServerError};

/// Where a task works, in place of a folder that others use.
#[derive(Clone, Debug)]
pub struct Workspace {
    original: PathBuf,
    copy: PathBuf,
}

impl Workspace {
    /// `copy` stands in for `original`.
    pub fn new(original: impl Into<PathBuf>, copy: impl Into<PathBuf>) -> Self {
        Self { original: original.into(), copy: copy.into() }
    }

    /// The task's own path for one that lies in the original.
    pub fn counterpart(&self, path: &Path) -> Option<PathBuf> {
        Some(self.copy.iter().chain(path.strip_prefix(&self.original).ok()?).collect())
    }
}

impl RunContext {
    /// Gives this attempt a workspace, for the tools and graphs that it goes on to call. It has one at most.
    pub fn set_workspace(&self, workspace: Workspace) {
        let _ = self.shared().workspace.set(workspace.into());
    }

    /// Its workspace, if it has been given one.
    pub fn workspace(&self) -> Option<&Workspace> {
        self.shared().workspace.get().map(|workspace| &**workspace)
    }
}

impl Server {
    /// Shows, applies or discards what a task has changed in its workspace. It gives the diff, or
    /// words for a person. A live task can only be shown.
    pub async fn review(&self, id: &ThreadId, review: Review) -> Result<Vec<u8>, ServerError> {
        let thread = self.thread(id).await?;
        let run = thread.latest().ok_or_else(|| ServerError::Unfit("it has had no run".into()))?;
        if review == Review::Apply {
            self.require_operator("apply a diff")?;
        }
        if review != Review::Diff && (thread.is_live() || thread.is_stopping()) {
            return Err(ServerError::Busy);
        }
        let outcome = self.engine.graph(&run.graph_id)?.graph.review(&thread, review).await;
        outcome.map_err(|error| ServerError::Unfit(error.to_string()))
    }
}
