//! A program, started with no shell and none of our secrets.

use std::{collections::BTreeMap, ffi::OsString, io, path::PathBuf, process::Stdio};

use tokio::process::{Child, Command};

use crate::ProcessGroup;

/// Whether a program inherits this variable of ours.
fn is_basic(name: &str) -> bool {
    const BASICS: &str = "PATH HOME USER LOGNAME SHELL TERM TMPDIR TZ LANG LANGUAGE SSL_CERT_FILE SSL_CERT_DIR NO_COLOR";
    const PROXIES: [&str; 4] = ["http_proxy", "https_proxy", "all_proxy", "no_proxy"];
    BASICS.split(' ').any(|basic| basic == name)
        || name.starts_with("LC_")
        || name.starts_with("XDG_")
        || PROXIES.contains(&name.to_lowercase().as_str())
}

/// A program couldn't be started.
#[derive(Debug, thiserror::Error)]
#[error("`{program}` can't be started: {source}{hint}")]
#[non_exhaustive]
pub struct ProgramError {
    /// The program, as it was named.
    pub program: String,
    /// What the system said.
    pub source: io::Error,
    hint: &'static str,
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

    /// Starts it with three pipes. It runs, with all that it starts, until the group is dropped.
    pub fn spawn(&self) -> Result<(Child, ProcessGroup), ProgramError> {
        let mut command = Command::new(&self.path);
        let inherited = std::env::vars_os().filter(|(name, _)| name.to_str().is_some_and(is_basic));
        command.args(&self.args).env_clear().envs(inherited).envs(&self.env);
        if let Some(cwd) = &self.cwd {
            command.current_dir(cwd);
        }
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let group = ProcessGroup::around(&mut command).map_err(|error| self.error(error))?;
        let child = command.kill_on_drop(true).spawn().map_err(|error| self.error(error))?;
        Ok((child, group))
    }

    fn error(&self, source: io::Error) -> ProgramError {
        let program = self.name().to_string();
        let is_a_line = self.args.is_empty() && program.contains(' ');
        let hint = if is_a_line { ". Give each argument as its own item of `command`" } else { "" };
        ProgramError { program, source, hint }
    }
}
