//! Calls to `git`, none of which touches a checkout's own index or runs its hooks.

use std::{
    ffi::OsStr,
    fs, io,
    path::{Path, PathBuf},
};

use tempfile::TempDir;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::{Program, ProgramError, last_words, log_tail};

const SETTINGS: [&str; 7] = [
    "core.hooksPath=/dev/null",
    "core.fsmonitor=false",
    "core.quotePath=false",
    "core.safecrlf=false",
    "core.splitIndex=false",
    "checkout.workers=0",
    "submodule.recurse=false",
];
/// The most that a call may print, which is also the largest diff.
const MAX_OUTPUT: u64 = asyncagent_core::File::MAX_SIZE as u64;

/// Why a workspace couldn't be made, read or applied.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum GitError {
    /// The folder is in no checkout.
    #[error("{} is not in a git repository", .0.display())]
    NoRepository(PathBuf),
    /// The checkout has changed where the task has. Each line names a place.
    #[error("nothing was applied, since your checkout has other changes here:\n{0}")]
    Conflict(String),
    /// The task's worktree isn't here.
    #[error(
        "its workspace is not on this machine: it was discarded or never made, or is on another node"
    )]
    Missing,
    /// A diff is too large.
    #[error("the diff is larger than the limit of 256 MiB")]
    TooLarge,
    /// Git refused.
    #[error("git failed: {0}")]
    Git(String),
    /// Git couldn't be run.
    #[error(transparent)]
    Program(#[from] ProgramError),
    /// A file couldn't be read or written.
    #[error(transparent)]
    Io(#[from] io::Error),
}

pub type Result<T> = std::result::Result<T, GitError>;

/// Git, in one folder.
#[derive(Clone)]
pub struct Git(Program);

/// What a checkout holds now, staged in an index of its own.
pub struct Snapshot {
    pub tree: String,
    /// Git with that index.
    pub git: Git,
    /// The untracked repositories inside it, which are left out.
    pub nested: Vec<String>,
    _folder: TempDir,
}

impl Git {
    pub fn at(folder: &Path) -> Self {
        let settings = SETTINGS.iter().flat_map(|setting| ["-c", setting]);
        let mut git = Program::new("git").with_args(settings).with_cwd(folder);
        for role in ["AUTHOR", "COMMITTER"] {
            git = git.with_env(format!("GIT_{role}_NAME"), "asyncagent");
            git = git.with_env(format!("GIT_{role}_EMAIL"), "asyncagent@localhost");
        }
        Self(git.with_env("LC_ALL", "C"))
    }

    /// In a checkout whose git folder is known, whatever its `.git` has come to say.
    pub fn of(checkout: &Path, git_dir: &Path) -> Self {
        Self(Self::at(checkout).0.with_env("GIT_DIR", git_dir).with_env("GIT_WORK_TREE", checkout))
    }

    /// Its output, and whether it said yes. Exit code 1 with no complaint means no.
    pub async fn ask(&self, args: &[impl AsRef<OsStr>]) -> Result<(Vec<u8>, bool)> {
        self.call(args, &[]).await
    }

    pub async fn call(&self, args: &[impl AsRef<OsStr>], input: &[u8]) -> Result<(Vec<u8>, bool)> {
        let (process, pipes) = self.0.clone().with_args(args.iter().map(AsRef::as_ref)).spawn()?;
        let mut stdin = pipes.stdin;
        let feed = async move { stdin.write_all(input).await };
        let mut output = Vec::new();
        let read = async { pipes.stdout.take(MAX_OUTPUT + 1).read_to_end(&mut output).await };
        let (_, read, log) = tokio::join!(feed, read, log_tail(pipes.stderr, |_| {}));
        if read? as u64 > MAX_OUTPUT {
            return Err(GitError::TooLarge);
        }
        match process.ended().await?.code() {
            Some(0) => Ok((output, true)),
            Some(1) if !log.contains("error: ") => Ok((output, false)),
            _ => Err(GitError::Git(last_words(&log).into())),
        }
    }

    pub async fn bytes(&self, args: &[impl AsRef<OsStr>]) -> Result<Vec<u8>> {
        let (output, is_done) = self.ask(args).await?;
        let name = || args.first().map(|name| name.as_ref().display().to_string());
        is_done.then_some(output).ok_or_else(|| GitError::Git(name().unwrap_or_default()))
    }

    pub async fn text(&self, args: &[&str]) -> Result<String> {
        Ok(String::from_utf8_lossy(&self.bytes(args).await?).trim_end_matches('\n').into())
    }

    /// The object that a name stands for, if there is one.
    pub async fn resolve(&self, name: &str) -> Result<Option<String>> {
        let (id, exists) = self.ask(&["rev-parse", "--quiet", "--verify", name]).await?;
        Ok(exists.then(|| String::from_utf8_lossy(&id).trim().into()))
    }

    pub async fn commit(&self, tree: &str, parent: Option<&str>, message: &str) -> Result<String> {
        let mut args = vec!["commit-tree", "--no-gpg-sign", "-m", message, tree];
        args.extend(parent.into_iter().flat_map(|parent| ["-p", parent]));
        self.text(&args).await
    }

    /// With uncommitted and untracked files, but no ignored ones.
    pub async fn snapshot(&self, git_dir: &Path) -> Result<Snapshot> {
        let folder = tempfile::tempdir()?;
        let index = folder.path().join("index");
        match fs::File::open(git_dir.join("index")) {
            // A copy spares reading every file. Its time tells git which entries to distrust.
            Ok(mut own) => {
                let mut copy = fs::File::create(&index)?;
                io::copy(&mut own, &mut copy)?;
                copy.set_modified(own.metadata()?.modified()?)?;
            }
            Err(error) if error.kind() == io::ErrorKind::NotFound => {}
            Err(error) => return Err(error.into()),
        }
        let git = Self(self.0.clone().with_env("GIT_INDEX_FILE", index));
        let untracked = git.bytes(&["ls-files", "--others", "--exclude-standard", "-z"]).await?;
        let nested: Vec<String> =
            fields(&untracked).filter_map(|path| Some(path.strip_suffix('/')?.into())).collect();
        let left_out = nested.iter().map(|path| format!(":(exclude,literal){path}"));
        git.bytes(&Vec::from_iter(
            ["add", "--all", "."].map(String::from).into_iter().chain(left_out),
        ))
        .await?;
        Ok(Snapshot { tree: git.text(&["write-tree"]).await?, git, nested, _folder: folder })
    }
}

/// The fields of output that `-z` asked for.
pub fn fields(output: &[u8]) -> impl Iterator<Item = std::borrow::Cow<'_, str>> {
    output.split(|byte| *byte == 0).map(String::from_utf8_lossy)
}
