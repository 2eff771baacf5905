//! A program, started with no shell and none of our secrets.

use std::{
    collections::BTreeMap,
    ffi::{OsStr, OsString},
    path::{Path, PathBuf},
};

use asyncagent_asgi_local::RunContext;
use asyncagent_core::Uuid;
use tokio::process::Command;

use crate::{Pipes, Process};

const TASK_ID: &str = "ASYNCAGENT_TASK_ID";

/// Whether a program inherits this variable of ours.
fn is_basic(name: &str) -> bool {
    const BASICS: &str = "PATH HOME USER LOGNAME SHELL TERM TMPDIR TZ LANG LANGUAGE SSL_CERT_FILE SSL_CERT_DIR NO_COLOR";
    const PROXIES: [&str; 4] = ["http_proxy", "https_proxy", "all_proxy", "no_proxy"];
    BASICS.split(' ').any(|basic| basic == name)
        || name.starts_with("LC_")
        || name.starts_with("XDG_")
        || PROXIES.contains(&name.to_lowercase().as_str())
}

/// A program couldn't be run.
#[derive(Clone, Debug, thiserror::Error)]
#[error("`{program}` can't be run: {cause}")]
#[non_exhaustive]
pub struct ProgramError {
    /// The program, as it was named.
    pub program: String,
    /// Why not.
    pub cause: String,
}

/// A program with its arguments, variables and folder.
///
/// It inherits only the basics: `PATH`, `HOME`, user, locale, terminal, proxies and certificates.
#[derive(Clone)]
#[must_use]
pub struct Program {
    path: PathBuf,
    args: Vec<OsString>,
    env: BTreeMap<OsString, OsString>,
    cwd: Option<PathBuf>,
}

impl Program {
    /// The program at this path or, for a bare name, on `PATH`.
    pub fn new(path: impl Into<PathBuf>) -> Self {
        Self { path: path.into(), args: Vec::new(), env: BTreeMap::new(), cwd: None }
    }

    /// Adds arguments.
    pub fn with_args(mut self, args: impl IntoIterator<Item: Into<OsString>>) -> Self {
        self.args.extend(args.into_iter().map(Into::into));
        self
    }

    /// Sets a variable.
    pub fn with_env(mut self, name: impl Into<OsString>, value: impl Into<OsString>) -> Self {
        self.env.insert(name.into(), value.into());
        self
    }

    /// Sets the folder that it runs in. The default is ours.
    pub fn with_cwd(self, cwd: impl Into<PathBuf>) -> Self {
        Self { cwd: Some(cwd.into()), ..self }
    }

    /// The program, as it was named.
    pub fn name(&self) -> impl std::fmt::Display {
        self.path.display()
    }

    /// The folder that it runs in, with no links in its path.
    pub fn folder(&self) -> Result<PathBuf, ProgramError> {
        let folder = self.cwd.as_deref().unwrap_or(Path::new("."));
        let problem = |error| self.error(format!("its folder {}: {error}", folder.display()));
        folder.canonicalize().map_err(problem)
    }

    /// Fails if there is no such executable.
    pub fn check(&self) -> Result<(), ProgramError> {
        let paths = self.env.get(OsStr::new("PATH")).cloned().or_else(|| std::env::var_os("PATH"));
        let is_a_line = self.args.is_empty() && self.name().to_string().contains(' ');
        let problem = match which::which_in(&self.path, paths, self.folder()?) {
            Ok(_) => return Ok(()),
            Err(_) if is_a_line => "it was not found. Give each argument as its own item",
            Err(_) if self.path.is_file() => "it isn't executable, or needs `./` before it",
            Err(_) => "it was not found",
        };
        Err(self.error(problem))
    }

    /// The same program for one task: in that task's workspace if it has one, and with
    /// `ASYNCAGENT_TASK_ID` and `ASYNCAGENT_WORKSPACE` set.
    pub fn for_task(&self, run: &RunContext) -> Result<Self, ProgramError> {
        let mut folder = self.folder()?;
        if let Some(own) = run.workspace().and_then(|workspace| workspace.counterpart(&folder)) {
            // Git keeps no folder that is empty or ignored.
            std::fs::create_dir_all(&own).map_err(|error| self.error(error))?;
            folder = own;
        }
        let mut program = self.clone().with_env(TASK_ID, run.thread_id().as_str());
        // A script may find its files from where it lies.
        let parent = self
            .path
            .parent()
            .filter(|_| self.path.is_absolute())
            .and_then(|it| it.canonicalize().ok());
        let copy = parent
            .and_then(|it| Some(run.workspace()?.counterpart(&it)?.join(self.path.file_name()?)));
        program.path = copy.filter(|copy| copy.is_file()).unwrap_or(program.path);
        Ok(program
            .with_env("ASYNCAGENT_WORKSPACE", &folder)
            .with_env("PWD", &folder)
            .with_cwd(folder))
    }

    /// Starts it. [`init`](crate::init) must have been called.
    pub fn spawn(&self) -> Result<(Process, Pipes), ProgramError> {
        let inherited = std::env::vars_os().filter(|(name, _)| name.to_str().is_some_and(is_basic));
        let mut keeper = self.keeper()?;
        keeper.current_dir(self.folder()?).envs(inherited).envs(&self.env);
        let program = self.name().to_string();
        let error =
            move |cause: &str| ProgramError { program: program.clone(), cause: cause.into() };
        Process::start(keeper, error).map_err(|error| self.error(error))
    }

    #[cfg(unix)]
    fn keeper(&self) -> Result<Command, ProgramError> {
        if !crate::keeper::is_set_up() {
            return Err(self.error("call `asyncagent_programs::init()` first in `main`"));
        }
        // That link still works once an upgrade has replaced our file.
        let mut keeper = Command::new(match cfg!(target_os = "linux") {
            true => "/proc/self/exe".into(),
            false => std::env::current_exe().map_err(|error| self.error(error))?,
        });
        keeper.arg0("keeper").arg(crate::keeper::FLAG).env_clear();
        let orders =
            [self.turn().into(), self.path.clone().into()].into_iter().chain(self.args.clone());
        keeper.envs((0..).map(|n| format!("{}{n}", crate::keeper::ORDER)).zip(orders));
        Ok(keeper)
    }

    #[cfg(not(unix))]
    fn keeper(&self) -> Result<Command, ProgramError> {
        Ok(Command::new(&self.path))
    }

    /// A name that one task's starts of this program share, so that they never overlap.
    fn turn(&self) -> String {
        let name = |task| format!("{:?}", (task, &self.path, &self.args, &self.cwd, &self.env));
        let name = self.env.get(OsStr::new(TASK_ID)).map(name);
        name.map(|name| Uuid::new_v5(&Uuid::nil(), name.as_bytes()).to_string()).unwrap_or_default()
    }

    fn error(&self, cause: impl ToString) -> ProgramError {
        ProgramError { program: self.name().to_string(), cause: cause.to_string() }
    }
}
