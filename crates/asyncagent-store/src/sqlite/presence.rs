//! Which processes are alive. Each holds a lock on a file of its own, which the operating system
//! lets go the moment it dies, so nobody waits out a lease and a paused process keeps its runs.

use std::{
    fs::{self, File, TryLockError},
    io,
    path::{Path, PathBuf},
};

use asyncagent_asgi_local::store::NodeId;
use parking_lot::Mutex;

pub struct Presence {
    pub node: NodeId,
    folder: PathBuf,
    held: Mutex<Option<File>>,
}

impl Presence {
    /// Joins, and runs `setup` while no other process is joining. It is told whether this one is alone.
    pub fn join<T>(database: &Path, setup: impl FnOnce(bool) -> T) -> io::Result<(Self, T)> {
        let mut folder = database.as_os_str().to_owned();
        folder.push("-nodes");
        let this = Self { node: NodeId::new_v4(), folder: folder.into(), held: Mutex::default() };
        fs::create_dir_all(&this.folder)?;
        let gate = File::create(this.folder.join("gate"))?;
        gate.lock()?;
        for node in this.nodes()?.into_iter().filter(|node| !this.is_alive(*node)) {
            let _ = fs::remove_file(this.file(node));
        }
        let file = File::create(this.file(this.node))?;
        file.lock()?;
        *this.held.lock() = Some(file);
        let outcome = setup(this.is_alone()?);
        Ok((this, outcome))
    }

    pub fn is_alone(&self) -> io::Result<bool> {
        Ok(self.nodes()?.into_iter().all(|node| node == self.node || !self.is_alive(node)))
    }

    /// The nodes that have a file, dead or alive.
    fn nodes(&self) -> io::Result<Vec<NodeId>> {
        let node = |entry: fs::DirEntry| entry.file_name().to_str()?.parse().ok();
        fs::read_dir(&self.folder)?.filter_map(|entry| entry.map(node).transpose()).collect()
    }

    fn file(&self, node: NodeId) -> PathBuf {
        self.folder.join(node.to_string())
    }

    /// In doubt it is alive, since taking its runs would start them twice.
    pub fn is_alive(&self, node: NodeId) -> bool {
        match File::open(self.file(node)) {
            Ok(file) => matches!(
                file.try_lock_shared(),
                Err(TryLockError::WouldBlock | TryLockError::Error(_))
            ),
            Err(error) => error.kind() != io::ErrorKind::NotFound,
        }
    }

    pub fn has_left(&self) -> bool {
        self.held.lock().is_none()
    }

    pub fn leave(&self) {
        if self.held.lock().take().is_some() {
            let _ = fs::remove_file(self.file(self.node));
        }
    }
}

impl Drop for Presence {
    fn drop(&mut self) {
        self.leave();
    }
}
