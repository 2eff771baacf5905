//! Starts `langgraph dev`, and Aegra on PostgreSQL, on loopback.

use std::{
    fs::{self, File},
    net::{TcpListener, TcpStream},
    os::unix::{fs::PermissionsExt, process::CommandExt},
    process::{Child, Command, Stdio},
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail};
use rustix::process::{Pid, Signal, geteuid, kill_process};
use tempfile::TempDir;
use xshell::{Shell, cmd};

use crate::install;

/// The servers, which stop when this is dropped.
pub struct Peers {
    children: Vec<Child>,
    folder: TempDir,
}

/// Starts PostgreSQL alone. Also puts in the shell's environment where it and the tools are.
pub fn start_database(sh: &Shell) -> Result<Peers> {
    let (python, node, postgres) =
        (install::python(sh)?, install::node(sh)?, install::postgres(sh)?);
    let mut peers = Peers { children: Vec::new(), folder: TempDir::new()? };
    let folder = peers.folder.path().to_owned();
    fs::set_permissions(&folder, fs::Permissions::from_mode(0o755))?;
    let database = &free_port()?;

    let data = sh.create_dir(folder.join("postgres"))?;
    // PostgreSQL refuses to run as root.
    let user: Option<u32> = geteuid()
        .is_root()
        .then(|| anyhow::Ok(cmd!(sh, "id -u nobody").read()?.parse()?))
        .transpose()?;
    std::os::unix::fs::chown(&data, user, None)?;
    let as_user = |program: &str| {
        let mut command = Command::new(postgres.join(program));
        command.arg("-D").arg(&data).current_dir(&folder);
        user.iter().for_each(|&user| _ = command.uid(user));
        command
    };
    let init = as_user("initdb")
        .args(["-U", "postgres", "-A", "trust", "-E", "UTF8", "--no-sync", "--no-locale"])
        .output()?;
    if !init.status.success() {
        bail!("initdb failed: {}", String::from_utf8_lossy(&init.stderr));
    }
    peers.spawn(
        "postgres",
        database,
        as_user("postgres").args(["-h", "127.0.0.1", "-k", "", "-p", database]),
    )?;

    sh.set_var("INTEROP_PYTHON", python.join("python"));
    sh.set_var("INTEROP_POSTGRES_URL", format!("postgresql://postgres@127.0.0.1:{database}"));
    sh.set_var("INTEROP_POSTGRES_BIN", &postgres);
    sh.set_var("INTEROP_NODE", node);
    for (name, folder) in
        ["INTEROP_A2A_PYTHON", "INTEROP_A2A_OLDER_PYTHON"].into_iter().zip(install::a2a(sh)?)
    {
        sh.set_var(name, folder.join("python"));
    }
    sh.set_var("INTEROP_CODERS", install::coders(sh)?);
    sh.set_var("INTEROP_CHROMIUM", install::chromium(sh)?);
    Ok(peers)
}

/// Starts all the servers, and puts their addresses in the shell's environment.
pub fn start(sh: &Shell) -> Result<Peers> {
    let mut peers = start_database(sh)?;
    for (name, workers) in [("langgraph", "200"), ("aegra", "1")] {
        let (port, mut command) = (free_port()?, Command::new(sh.var("INTEROP_PYTHON")?));
        command
            .arg(sh.current_dir().join("interop/start_peer.py"))
            .args([name, &port, workers, "deep"]);
        command.env("DATABASE_URL", sh.var("INTEROP_POSTGRES_URL")? + "/postgres");
        peers.spawn(name, &port, &mut command)?;
        sh.set_var(
            format!("INTEROP_{}_URL", name.to_uppercase()),
            format!("http://127.0.0.1:{port}"),
        );
    }
    Ok(peers)
}

pub fn free_port() -> Result<String> {
    Ok(TcpListener::bind("127.0.0.1:0")?.local_addr()?.port().to_string())
}

impl Peers {
    /// Starts a server, and waits until it listens.
    fn spawn(&mut self, name: &str, port: &str, command: &mut Command) -> Result<()> {
        let log_path = self.folder.path().join(format!("{name}.log"));
        let log = File::create(&log_path)?;
        command
            .current_dir(self.folder.path())
            .stdin(Stdio::null())
            .stdout(log.try_clone()?)
            .stderr(log);
        self.children.push(command.spawn().with_context(|| format!("{name} can't be started"))?);
        let deadline = Instant::now() + Duration::from_secs(120);
        while TcpStream::connect(format!("127.0.0.1:{port}")).is_err() {
            let exited = self.children.last_mut().and_then(|child| child.try_wait().ok().flatten());
            if exited.is_some() || Instant::now() > deadline {
                bail!("{name} didn't start:\n{}", fs::read_to_string(log_path)?);
            }
            std::thread::sleep(Duration::from_millis(100));
        }
        eprintln!("{name} is on port {port}");
        Ok(())
    }
}

impl Drop for Peers {
    fn drop(&mut self) {
        for child in self.children.iter_mut().rev() {
            let _ = kill_process(Pid::from_child(child), Signal::INT);
            let deadline = Instant::now() + Duration::from_secs(5);
            while matches!(child.try_wait(), Ok(None)) && Instant::now() < deadline {
                std::thread::sleep(Duration::from_millis(50));
            }
            let _ = child.kill();
            let _ = child.wait();
        }
    }
}
