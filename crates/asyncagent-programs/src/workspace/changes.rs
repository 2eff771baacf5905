//! What a task has changed in its worktree.

use std::{collections::BTreeMap, fs, path::Path};

use serde_json::{Value, json};

use super::git::{Git, Result, Snapshot, fields};

/// The most paths of one kind that a result lists, and the most places that a conflict names.
pub const LISTED: usize = 100;

/// The difference between two trees.
pub struct Changes {
    git: Git,
    pub base: String,
    pub tree: String,
    /// Submodules and other repositories that have something in them, which no diff can carry.
    pub left_out: Vec<String>,
}

impl Changes {
    pub fn between(git: &Git, base: &str, tree: &str) -> Self {
        Self { git: git.clone(), base: base.into(), tree: tree.into(), left_out: Vec::new() }
    }

    /// From `base` to what is in this folder.
    pub async fn of(git: &Git, folder: &Path, base: &str, now: Snapshot) -> Result<Self> {
        let mut changes = Self::between(git, base, &now.tree);
        let (paths, staged) =
            tokio::try_join!(changes.paths(), now.git.bytes(&["ls-files", "--stage", "-z"]))?;
        // A file that it has only stopped tracking, such as one with secrets, mustn't be deleted.
        let is_there =
            |path: &Path| path.is_file() && path.canonicalize().is_ok_and(|real| real == path);
        let kept =
            paths.iter().filter(|(kind, path)| *kind == "deleted" && is_there(&folder.join(path)));
        let kept: String = kept.map(|(_, path)| format!("{path}\0")).collect();
        if !kept.is_empty() {
            now.git.call(&["update-index", "--add", "-z", "--stdin"], kept.as_bytes()).await?;
            changes.tree = now.git.text(&["write-tree"]).await?;
        }
        let submodules = fields(&staged).filter_map(|entry| {
            Some(entry.strip_prefix("160000 ")?.split_once('\t')?.1.to_owned())
        });
        let has_files = |path: &String| {
            fs::read_dir(folder.join(path)).is_ok_and(|mut all| all.next().is_some())
        };
        changes.left_out = submodules.filter(has_files).chain(now.nested).take(LISTED).collect();
        Ok(changes)
    }

    /// As `git apply` takes it.
    pub async fn diff(&self) -> Result<Vec<u8>> {
        self.git.bytes(&["diff-tree", "--patch", "--binary", "-M", &self.base, &self.tree]).await
    }

    pub async fn paths(&self) -> Result<Vec<(&'static str, String)>> {
        let list = [
            "diff-tree",
            "-r",
            "--name-status",
            "--ignore-submodules",
            "-z",
            &self.base,
            &self.tree,
        ];
        let output = self.git.bytes(&list).await?;
        let kind = |letter: &str| match letter {
            "A" => "added",
            "D" => "deleted",
            _ => "modified",
        };
        let fields: Vec<_> = fields(&output).collect();
        Ok(fields
            .as_chunks()
            .0
            .iter()
            .map(|[letter, path]| (kind(letter), path.to_string()))
            .collect())
    }

    /// The paths by what became of them.
    pub async fn summary(&self) -> Result<Value> {
        let (mut kinds, mut more) = (BTreeMap::<_, Vec<_>>::new(), 0);
        for (kind, path) in self.paths().await? {
            match kinds.entry(kind).or_default() {
                paths if paths.len() < LISTED => paths.push(path),
                _ => more += 1,
            }
        }
        let mut summary = json!(kinds);
        if more > 0 {
            summary["more"] = more.into();
        }
        if !self.left_out.is_empty() {
            summary["repositories_that_apply_leaves_out"] = json!(self.left_out);
        }
        Ok(summary)
    }
}
