//! One task's worktree: where it is, and how it is made, read, applied and deleted.

use std::{
    ffi::OsStr,
    fs, io,
    path::{Path, PathBuf},
};

use asyncagent_asgi_local::Thread;
use asyncagent_core::Uuid;

use super::{
    changes::Changes,
    git::{Git, GitError, Result},
    merge,
};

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

    /// It names the commit of the worktree's own history that the base goes with.
    fn start_ref(&self) -> String {
        format!("refs/asyncagent-starts/{}", self.name)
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
        self.count_from(&start, &start).await
    }

    async fn count_from(&self, start: &str, base: &str) -> Result<()> {
        let orders =
            format!("update {} {start}\nupdate {} {base}\n", self.start_ref(), self.base_ref());
        self.repository.git().call(&["update-ref", "--stdin"], orders.as_bytes()).await.map(drop)
    }

    fn remove_folders(&self) -> io::Result<()> {
        let folders = [self.folder.clone(), self.git_dir()];
        folders.iter().filter(|folder| folder.exists()).try_for_each(fs::remove_dir_all)
    }

    /// What it has changed since its start, or since its work was last applied.
    pub async fn changes(&self) -> Result<Changes> {
        Ok(self.read().await?.0)
    }

    /// With the commit that its history has in common with its start.
    async fn read(&self) -> Result<(Changes, String)> {
        let base = self.base().await?.ok_or(GitError::Missing)?;
        let (git_dir, start_ref) = (self.git_dir(), self.start_ref());
        let git = Git::of(&self.folder, &git_dir);
        let fork = async { git.text(&["merge-base", "HEAD", &start_ref]).await.ok() };
        let (now, start, fork) =
            tokio::join!(git.snapshot(&git_dir), git.resolve(&start_ref), fork);
        let start = start?.ok_or(GitError::Missing)?;
        // On another branch it lacks the person's uncommitted work, which it hasn't deleted.
        let (base, start) =
            fork.filter(|fork| *fork != start).map_or((base, start), |fork| (fork.clone(), fork));
        Ok((Changes::of(&git, &self.folder, &base, now?).await?, start))
    }

    /// Merges its changes into the checkout's files, and says which those were.
    pub async fn apply(&self) -> Result<String> {
        let (repository, git) = (&self.repository, self.repository.git());
        let _writing = repository.lock(fs::File::lock).await?;
        let ((changes, start), now) =
            tokio::try_join!(self.read(), git.snapshot(&repository.git_dir))?;
        let theirs = git.commit(&changes.tree, Some(&changes.base), "The task's work").await?;
        let paths = merge::bring_in(&repository.checkout, now, &changes.base, &theirs).await?;
        self.count_from(&start, &theirs).await?;
        let applied =
            paths.iter().map(|(kind, path)| format!("{kind} {}\n", path.replace('\n', "\\n")));
        let left_out = changes.left_out.iter().map(|path| {
            format!(
                "NOT APPLIED: {path} is a repository of its own. It is only in {}\n",
                self.folder.join(path).display()
            )
        });
        let lines: String = applied.chain(left_out).collect();
        Ok(if lines.is_empty() { "There was nothing to apply.\n".into() } else { lines })
    }

    pub async fn discard(&self) -> Result<()> {
        let git = self.repository.git();
        let _writing = self.repository.lock(fs::File::lock).await?;
        git.resolve(&self.base_ref()).await?.ok_or(GitError::Missing)?;
        self.remove_folders()?;
        git.bytes(&["update-ref", "-d", &format!("refs/heads/{}", self.branch())]).await?;
        git.bytes(&["update-ref", "-d", &self.start_ref()]).await?;
        git.bytes(&["update-ref", "-d", &self.base_ref()]).await.map(drop)
    }
}
