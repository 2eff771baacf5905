//! One task's worktree: making it, reading its changes, and bringing them in.

use std::{
    collections::BTreeMap,
    ffi::OsStr,
    fs, io,
    path::{Path, PathBuf},
};

use asyncagent_asgi_local::Thread;
use asyncagent_core::Uuid;
use serde_json::{Value, json};

use super::git::{Git, GitError, Result, fields};

/// The most paths of one kind that a result lists, and the most places that a conflict names.
const LISTED: usize = 100;

/// A git checkout, whose tasks can each have a worktree.
#[derive(Clone)]
pub struct Repository {
    pub(super) checkout: PathBuf,
    git_dir: PathBuf,
    common_dir: PathBuf,
}

impl Repository {
    /// The checkout that this folder is in. It needs git 2.38 or later.
    pub async fn at(folder: impl AsRef<Path>) -> Result<Self> {
        let folder = folder.as_ref().canonicalize()?;
        if !folder.ancestors().any(|folder| folder.join(".git").exists()) {
            return Err(GitError::NoRepository(folder));
        }
        let git = Git::at(&folder);
        let path = async |which| {
            Result::Ok(git.text(&["rev-parse", "--path-format=absolute", which]).await?.into())
        };
        let (checkout, git_dir, common_dir) =
            tokio::try_join!(path("--show-toplevel"), path("--git-dir"), path("--git-common-dir"))?;
        Ok(Self { checkout, git_dir, common_dir })
    }

    fn git(&self) -> Git {
        Git::of(&self.checkout, &self.git_dir)
    }

    /// Keeps other processes from reading a worktree that is half made, or a checkout that is half changed.
    async fn lock(&self, take: fn(&fs::File) -> io::Result<()>) -> Result<fs::File> {
        let file = fs::File::create(self.common_dir.join("asyncagent.lock"))?;
        let locked = tokio::task::spawn_blocking(move || take(&file).map(|()| file)).await;
        Ok(locked.map_err(io::Error::other)??)
    }
}

pub struct Worktree {
    repository: Repository,
    name: String,
    pub folder: PathBuf,
}

/// What a task has changed since its start, or since its work was last applied.
pub struct Changes {
    git: Git,
    base: String,
    tree: String,
}

impl Worktree {
    /// Named for its task, and apart from any earlier task with that id.
    pub fn of(repository: &Repository, thread: &Thread) -> Self {
        let plain = thread.id.as_str().chars().filter(|c| c.is_ascii_alphanumeric() || *c == '-');
        let mark = format!("{} {}", thread.id, thread.created_at.as_millisecond());
        let mark = Uuid::new_v5(&Uuid::nil(), mark.as_bytes()).as_fields().0;
        let name = format!("{}_{mark:08x}", plain.take(36).collect::<String>());
        let folder = repository.checkout.join(".asyncagent/worktrees").join(&name);
        Self { repository: repository.clone(), name, folder }
    }

    fn git_dir(&self) -> PathBuf {
        self.repository.common_dir.join("worktrees").join(&self.name)
    }

    fn branch(&self) -> String {
        format!("asyncagent/{}", self.name)
    }

    /// It names the commit that changes are counted from. It is written last, so it also says that
    /// the worktree is whole.
    fn base_ref(&self) -> String {
        format!("refs/asyncagent-bases/{}", self.name)
    }

    /// `None` if it isn't there.
    pub async fn base(&self) -> Result<Option<String>> {
        match self.folder.is_dir() {
            true => self.repository.git().resolve(&self.base_ref()).await,
            false => Ok(None),
        }
    }

    pub async fn create(&self) -> Result<()> {
        let (repository, git) = (&self.repository, self.repository.git());
        let all = self.folder.parent().unwrap_or(&self.folder);
        fs::create_dir_all(all)?;
        if let Ok(mut ignore) = fs::File::create_new(all.join(".gitignore")) {
            io::Write::write_all(&mut ignore, b"*\n")?;
        }
        let reading = repository.lock(fs::File::lock_shared).await?;
        let (now, head, head_tree) = tokio::try_join!(
            git.snapshot(&repository.git_dir),
            git.resolve("HEAD"),
            git.resolve("HEAD^{tree}")
        )?;
        drop(reading);
        let start = match head {
            Some(head) if head_tree.as_ref() == Some(&now.tree) => head,
            head => {
                git.commit(&now.tree, head.as_deref(), "What was not committed when the task began")
                    .await?
            }
        };

        let writing = repository.lock(fs::File::lock).await?;
        // A try that was cut off has left no work.
        self.remove_folders()?;
        let branch = self.branch();
        let add = ["worktree", "add", "--quiet", "--no-checkout", "-B", &branch].map(OsStr::new);
        git.bytes(&[&add[..], &[self.folder.as_os_str(), OsStr::new(&start)]].concat()).await?;
        drop(writing);
        Git::of(&self.folder, &self.git_dir())
            .bytes(&["read-tree", "--reset", "-u", &start])
            .await?;
        git.bytes(&["update-ref", &self.base_ref(), &start]).await.map(drop)
    }

    fn remove_folders(&self) -> io::Result<()> {
        let folders = [self.folder.clone(), self.git_dir()];
        folders.iter().filter(|folder| folder.exists()).try_for_each(fs::remove_dir_all)
    }

    pub async fn changes(&self) -> Result<Changes> {
        let base = self.base().await?.ok_or(GitError::Missing)?;
        let git = Git::of(&self.folder, &self.git_dir());
        Ok(Changes { tree: git.snapshot(&self.git_dir()).await?.tree, git, base })
    }

    /// Merges its changes into the checkout's files, and says which those were.
    pub async fn apply(&self) -> Result<String> {
        let (repository, git) = (&self.repository, self.repository.git());
        let _writing = repository.lock(fs::File::lock).await?;
        let (Changes { base, tree, .. }, now) =
            tokio::try_join!(self.changes(), git.snapshot(&repository.git_dir))?;
        let ours = git.commit(&now.tree, Some(&base), "The checkout").await?;
        let theirs = git.commit(&tree, Some(&base), "The task's work").await?;
        let merge =
            ["merge-tree", "--write-tree", "--name-only", "--no-messages", "-z", &ours, &theirs];
        let (output, is_clean) = git.ask(&merge).await?;
        let output: Vec<_> = fields(&output).filter(|field| !field.is_empty()).collect();
        let (merged, conflicts) = output.split_first().ok_or(GitError::Missing)?;
        if !is_clean {
            let mut places = Vec::new();
            for path in conflicts.iter().take(LISTED) {
                places.push(place_of_conflict(&git, merged, path).await);
            }
            return Err(GitError::Conflict(places.join("\n")));
        }

        let paths = Changes { git: git.clone(), base: now.tree.clone(), tree: merged.to_string() }
            .paths()
            .await?;
        let added = paths.iter().filter(|(kind, _)| *kind == "added").map(|(_, path)| path);
        let is_deleted = |path: &Path| {
            paths.iter().any(|(kind, gone)| *kind == "deleted" && Path::new(gone).starts_with(path))
        };
        // Git would write over a file that the checkout ignores.
        let is_in_the_way = |path: &Path, is_last: bool| {
            let there = repository.checkout.join(path).symlink_metadata();
            there.is_ok_and(|there| is_last || !there.is_dir()) && !is_deleted(path)
        };
        let blocked = added.filter(|path| {
            Path::new(path).ancestors().zip(0..).any(|(part, up)| is_in_the_way(part, up == 0))
        });
        let blocked: Vec<_> = blocked
            .take(LISTED)
            .map(|path| format!("{path} (a file that git ignores is there)"))
            .collect();
        if !blocked.is_empty() {
            return Err(GitError::Conflict(blocked.join("\n")));
        }
        now.git.bytes(&["read-tree", "-m", "-u", &now.tree, merged]).await?;
        git.bytes(&["update-ref", &self.base_ref(), &theirs]).await?;
        let lines: String = paths.iter().map(|(kind, path)| format!("{kind} {path}\n")).collect();
        Ok(if lines.is_empty() { "There was nothing to apply.\n".into() } else { lines })
    }

    pub async fn discard(&self) -> Result<()> {
        let git = self.repository.git();
        let _writing = self.repository.lock(fs::File::lock).await?;
        git.resolve(&self.base_ref()).await?.ok_or(GitError::Missing)?;
        self.remove_folders()?;
        git.bytes(&["update-ref", "-d", &format!("refs/heads/{}", self.branch())]).await?;
        git.bytes(&["update-ref", "-d", &self.base_ref()]).await.map(drop)
    }
}

/// The path, with the line of the checkout's file where the first conflict begins.
async fn place_of_conflict(git: &Git, merged: &str, path: &str) -> String {
    let text =
        git.text(&["cat-file", "blob", &format!("{merged}:{path}")]).await.unwrap_or_default();
    match text.lines().position(|line| line.starts_with("<<<<<<< ")) {
        Some(line) => format!("{path}, near line {}", line + 1),
        None => path.into(),
    }
}

impl Changes {
    /// As `git apply` takes it.
    pub async fn diff(&self) -> Result<Vec<u8>> {
        self.git.bytes(&["diff-tree", "--patch", "--binary", "-M", &self.base, &self.tree]).await
    }

    async fn paths(&self) -> Result<Vec<(&'static str, String)>> {
        let list = ["diff-tree", "-r", "--name-status", "-z", &self.base, &self.tree];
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
        Ok(summary)
    }
}
