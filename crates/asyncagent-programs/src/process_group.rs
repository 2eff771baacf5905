//! A process group that ends when its owner is dropped, and when we die.

use std::io;

use tokio::process::Command;

/// All of a program's processes, which end when this is dropped.
#[cfg(unix)]
pub struct ProcessGroup {
    id: rustix::process::Pid,
    _keeper: tokio::process::Child,
}

#[cfg(unix)]
impl ProcessGroup {
    /// Has `command` start in a new group.
    pub(crate) fn around(command: &mut Command) -> io::Result<Self> {
        use std::process::Stdio;
        // The group's leader waits on a pipe that only we hold, which closes even on `kill -9`.
        let keeper = Command::new("/bin/sh")
            .args(["-c", "trap '' HUP INT TERM; read _; kill -s KILL 0"])
            .env_clear()
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .process_group(0)
            .spawn()?;
        let id = keeper.id().and_then(|id| rustix::process::Pid::from_raw(id.try_into().ok()?));
        let id = id.ok_or_else(|| io::Error::other("its process group has no id"))?;
        command.process_group(id.as_raw_pid());
        Ok(Self { id, _keeper: keeper })
    }
}

#[cfg(unix)]
impl Drop for ProcessGroup {
    fn drop(&mut self) {
        // The keeper hasn't been waited for, so the id can't be anyone else's yet.
        let _ = rustix::process::kill_process_group(self.id, rustix::process::Signal::KILL);
    }
}

/// All of a program's processes.
#[cfg(not(unix))]
pub struct ProcessGroup;

#[cfg(not(unix))]
impl ProcessGroup {
    pub(crate) fn around(_: &mut Command) -> io::Result<Self> {
        Err(io::Error::other(
            "command agents need Linux or macOS, where all of a command's processes can be stopped",
        ))
    }
}
