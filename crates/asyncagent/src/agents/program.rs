//! A configured program, started with no shell and none of our secrets.

use std::{
    collections::BTreeMap,
    io,
    path::{Path, PathBuf},
    process::Stdio,
};

use anyhow::Result;
use tokio::process::{Child, Command};

use super::process_group::ProcessGroup;
use crate::config::Config;

/// Whether a program inherits this variable of ours.
fn is_basic(name: &str) -> bool {
    const BASICS: &str = "PATH HOME USER LOGNAME SHELL TERM TMPDIR TZ LANG LANGUAGE SSL_CERT_FILE SSL_CERT_DIR NO_COLOR";
    const PROXIES: [&str; 4] = ["http_proxy", "https_proxy", "all_proxy", "no_proxy"];
    BASICS.split(' ').any(|basic| basic == name)
        || name.starts_with("LC_")
        || name.starts_with("XDG_")
        || PROXIES.contains(&name.to_lowercase().as_str())
}

pub struct Program {
    path: PathBuf,
    args: Vec<String>,
    env: BTreeMap<String, String>,
    cwd: PathBuf,
}

impl Program {
    /// `table` is where in the configuration it is given.
    pub fn new(
        config: &Config,
        table: &[&str],
        words: &[String],
        env: &BTreeMap<String, String>,
        cwd: Option<&Path>,
    ) -> Result<Self> {
        let mistake = |key, problem: &str| config.mistake(&[table, &[key]].concat(), problem);
        let Some((path, args)) = words.split_first().filter(|(path, _)| !path.is_empty()) else {
            return Err(mistake(
                "command",
                "`command` is empty: give the program, then its arguments",
            ));
        };
        let folder = std::path::absolute(config.folder())?;
        let cwd = folder.join(cwd.unwrap_or(Path::new("")));
        if !cwd.is_dir() {
            return Err(mistake("cwd", &format!("there is no folder {}", cwd.display())));
        }
        let path = if path.contains('/') { folder.join(path) } else { path.into() };
        Ok(Self { path, args: args.to_vec(), env: env.clone(), cwd })
    }

    pub fn name(&self) -> impl std::fmt::Display {
        self.path.display()
    }

    /// It runs, with all that it starts, until the group is dropped.
    pub fn spawn(&self, stderr: Stdio) -> io::Result<(Child, ProcessGroup)> {
        let mut command = Command::new(&self.path);
        let inherited = std::env::vars_os().filter(|(name, _)| name.to_str().is_some_and(is_basic));
        command.args(&self.args).current_dir(&self.cwd).env_clear().envs(inherited).envs(&self.env);
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(stderr).kill_on_drop(true);
        let group = ProcessGroup::around(&mut command)?;
        let child = command.spawn().map_err(|error| {
            io::Error::other({
                let split = if self.args.is_empty() && self.name().to_string().contains(' ') {
                    ". Give each argument as its own item of `command`"
                } else {
                    ""
                };
                format!("`{}` can't be started: {error}{split}", self.name())
            })
        })?;
        Ok((child, group))
    }
}
