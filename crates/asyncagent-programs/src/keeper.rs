//! The process that stands between us and a program, and outlives every descendant of the program's.
//!
//! It is our own executable, started again. Its standard input is a socket to us, which closes
//! even if we are killed. It leads a session with no terminal, and on Linux orphans fall to it.

use std::{
    ffi::OsString,
    io::{self, IoSliceMut, Write},
    mem::MaybeUninit,
    os::{
        fd::{AsFd, OwnedFd},
        unix::{net::UnixStream, process::CommandExt},
    },
    process::Command,
    sync::atomic::{AtomicBool, Ordering},
    time::Duration,
};

use rustix::{
    net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, recvmsg},
    process::{Pid, Signal, WaitOptions, kill_process, kill_process_group, setsid, wait},
};
use tokio::{
    io::AsyncReadExt,
    signal::unix::{SignalKind, signal},
    time::{Instant, sleep},
};

pub const FLAG: &str = "--keep-a-program";
/// With a number, the variables that have its orders. As arguments they would let `pkill -f PROGRAM` hit it.
pub const ORDER: &str = "ASYNCAGENT_KEEPER_";
/// How long a program may take to clean up after itself.
const GRACE: Duration = Duration::from_secs(3);
/// The same for what it leaves behind, which holds up its result.
const GRACE_FOR_LEFTOVERS: Duration = Duration::from_millis(300);
const PACE: Duration = Duration::from_millis(5);

static IS_SET_UP: AtomicBool = AtomicBool::new(false);

/// Call this first in `main`. Each program is watched by another process of your executable,
/// and in that process this doesn't return.
pub fn init() {
    if std::env::args_os().nth(1).is_some_and(|first| first == FLAG) {
        let orders = (0..).map_while(|n| std::env::var_os(format!("{ORDER}{n}")));
        std::process::exit(i32::from(serve(orders.collect()).is_err()));
    }
    IS_SET_UP.store(true, Ordering::Relaxed);
}

pub fn is_set_up() -> bool {
    IS_SET_UP.load(Ordering::Relaxed)
}

/// Its last word is `exit` with the program's wait status, or `error` with why it didn't start.
fn serve(args: Vec<OsString>) -> io::Result<()> {
    let mut control = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    match runtime.block_on(keep(control.try_clone()?, &args)) {
        Ok(status) => write!(control, "exit {status}"),
        Err(error) => write!(control, "error {error}"),
    }
}

async fn keep(control: UnixStream, args: &[OsString]) -> io::Result<i32> {
    let [turn, path, args @ ..] = args else { return Err(io::ErrorKind::InvalidInput.into()) };
    setsid()?;
    system::adopt_orphans()?;
    let input = receive_pipe(&control)?;
    control.set_nonblocking(true)?;
    let mut control = tokio::net::UnixStream::from_std(control)?;
    let (mut terminate, mut child_ended) =
        (signal(SignalKind::terminate())?, signal(SignalKind::child())?);
    let mut must_stop = std::pin::pin!(async {
        tokio::select! {
            _ = control.read_u8() => {}
            _ = terminate.recv() => {}
        }
    });
    let _turn = tokio::select! {
        turn = system::wait_for_turn(turn, 2 * GRACE) => turn,
        () = &mut must_stop => return Err(io::ErrorKind::Interrupted.into()),
    };

    let mut command = Command::new(path);
    (0..args.len() + 2).for_each(|n| _ = command.env_remove(format!("{ORDER}{n}")));
    let program = command.args(args).stdin(input).process_group(0).spawn()?;
    drop(command);
    let mut family = Family { program: Pid::from_child(&program), status: None };
    while family.reap() && family.status.is_none() {
        tokio::select! {
            _ = child_ended.recv() => {}
            () = &mut must_stop => break,
        }
    }
    family.end().await;
    family.status.ok_or_else(|| io::Error::other("it runs as another user, and can't be stopped"))
}

/// The program's standard input.
fn receive_pipe(control: &UnixStream) -> io::Result<OwnedFd> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut beside = RecvAncillaryBuffer::new(&mut space);
    recvmsg(control, &mut [IoSliceMut::new(&mut [0])], &mut beside, RecvFlags::empty())?;
    let pipe = beside.drain().find_map(|message| match message {
        RecvAncillaryMessage::ScmRights(mut files) => files.next(),
        _ => None,
    });
    // The copy is closed on `exec`, so that the program has it only once.
    pipe.ok_or(io::ErrorKind::UnexpectedEof)?.try_clone()
}

/// A program and its descendants.
struct Family {
    program: Pid,
    status: Option<i32>,
}

impl Family {
    /// Collects those that have ended, and says whether any is left.
    fn reap(&mut self) -> bool {
        loop {
            match wait(WaitOptions::NOHANG) {
                Ok(Some((pid, status))) if pid == self.program => {
                    self.status = Some(status.as_raw());
                }
                Ok(Some(_)) => {}
                Ok(None) => return true,
                Err(_) => return !cfg!(target_os = "linux") && self.signal_group(Signal::CONT),
            }
        }
    }

    fn signal_group(&self, signal: Signal) -> bool {
        kill_process_group(self.program, signal).is_ok()
    }

    /// Says whether any could be reached.
    fn signal(&self, signal: Signal) -> bool {
        match system::descendants() {
            Some(all) => {
                all.into_iter().filter(|pid| kill_process(*pid, signal).is_ok()).count() > 0
            }
            None => self.signal_group(signal),
        }
    }

    async fn end(&mut self) {
        if !self.reap() {
            return;
        }
        let until =
            Instant::now() + if self.status.is_some() { GRACE_FOR_LEFTOVERS } else { GRACE };
        self.signal(Signal::TERM);
        self.signal(Signal::CONT);
        while self.reap() && Instant::now() < until {
            sleep(PACE).await;
        }
        // One that forks and exits can slip through a search. One of another user's never ends.
        let mut misses = 0;
        while self.reap() && misses < 100 {
            misses = if self.signal(Signal::KILL) { 0 } else { misses + 1 };
            sleep(PACE).await;
        }
    }
}

#[cfg(target_os = "linux")]
mod system {
    use std::{
        collections::HashMap,
        ffi::OsStr,
        fs, io,
        os::{
            linux::net::SocketAddrExt,
            unix::net::{SocketAddr, UnixDatagram},
        },
        time::Duration,
    };

    use rustix::process::{Pid, getpid, set_child_subreaper};
    use tokio::time::{Instant, sleep};

    pub fn adopt_orphans() -> io::Result<()> {
        rustix::thread::set_name(c"keeper")?;
        Ok(set_child_subreaper(Some(getpid()))?)
    }

    /// Waits for the keeper that had this name before, whose server may have just been killed.
    pub async fn wait_for_turn(name: &OsStr, limit: Duration) -> Option<UnixDatagram> {
        let address = SocketAddr::from_abstract_name(name.as_encoded_bytes());
        let (address, until) = (address.ok().filter(|_| !name.is_empty())?, Instant::now() + limit);
        loop {
            match UnixDatagram::bind_addr(&address) {
                Err(error)
                    if error.kind() == io::ErrorKind::AddrInUse && Instant::now() < until =>
                {
                    sleep(super::PACE).await;
                }
                turn => return turn.ok(),
            }
        }
    }

    pub fn descendants() -> Option<Vec<Pid>> {
        let mut children = HashMap::<i32, Vec<i32>>::new();
        for entry in fs::read_dir("/proc").ok()?.flatten() {
            let pid = entry.file_name().to_str().and_then(|name| name.parse().ok());
            if let Some((pid, parent)) = pid.and_then(|pid| Some((pid, parent_of(pid)?))) {
                children.entry(parent).or_default().push(pid);
            }
        }
        let (mut found, mut next) = (Vec::new(), vec![getpid().as_raw_pid()]);
        while let Some(parent) = next.pop() {
            let own = children.remove(&parent).unwrap_or_default();
            found.extend(own.iter().copied().filter_map(Pid::from_raw));
            next.extend(own);
        }
        Some(found)
    }

    fn parent_of(pid: i32) -> Option<i32> {
        let stat = fs::read(format!("/proc/{pid}/stat")).ok()?;
        // The name before it may have any bytes.
        let stat = String::from_utf8_lossy(&stat);
        stat.rsplit_once(')')?.1.split_whitespace().nth(1)?.parse().ok()
    }
}

/// Elsewhere only the program's process group can be found.
#[cfg(not(target_os = "linux"))]
mod system {
    pub fn adopt_orphans() -> std::io::Result<()> {
        Ok(())
    }

    pub async fn wait_for_turn(_: &std::ffi::OsStr, _: std::time::Duration) -> Option<()> {
        None
    }

    pub fn descendants() -> Option<Vec<rustix::process::Pid>> {
        None
    }
}
