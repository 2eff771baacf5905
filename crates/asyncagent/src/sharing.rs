//! How `chat` and `mcp` find a `serve` of this machine on their store, and leave the work to it.
//!
//! A `serve` holds a lock on one file for each of its agents, which the system frees if it dies.

use std::{
    fs::{self, File, TryLockError},
    path::PathBuf,
    time::Duration,
};

use anyhow::Result;
use asyncagent_asgi_local::Server;

use crate::{config::Config, deployment::Source};

const PACE: Duration = Duration::from_millis(500);

fn lock_files(source: &Source, config: &Config) -> Result<Vec<(String, PathBuf)>> {
    let mut files = Vec::new();
    for name in config.agents.keys().filter(|_| source.is_durable()) {
        files.push((name.clone(), source.beside("served")?.join(source.mark(name))));
    }
    Ok(files)
}

/// Says that these agents are served, until what it returns is dropped.
pub fn announce(source: &Source, config: &Config) -> Vec<File> {
    let lock = |(_, path): (_, PathBuf)| {
        fs::create_dir_all(path.parent()?).ok()?;
        File::create(path).ok().filter(|file| file.lock_shared().is_ok())
    };
    // In a folder that can't be written, a chat does its own work.
    lock_files(source, config).into_iter().flatten().filter_map(lock).collect()
}

/// Has the server take only the work that no `serve` does, as they come and go.
pub fn leave_work_to_serve(source: &Source, config: &Config, server: &Server) {
    let (files, server) = (lock_files(source, config).unwrap_or_default(), server.clone());
    let is_held = |path| {
        File::open(path).is_ok_and(|file| matches!(file.try_lock(), Err(TryLockError::WouldBlock)))
    };
    let served = move || -> Vec<_> {
        files
            .iter()
            .filter(|(_, path)| is_held(path.clone()))
            .map(|(name, _)| name.clone())
            .collect()
    };
    server.leave_to_others(served());
    tokio::spawn(async move {
        while !server.is_stopping() {
            tokio::time::sleep(PACE).await;
            server.leave_to_others(served());
        }
    });
}
