//! The process's open files, shared out so that no kind of work can take them all. Half or more
//! are for a server's clients. Calls to models, webhooks and programs wait for the others.

use std::{
    sync::LazyLock,
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use tokio::sync::{Semaphore, SemaphorePermit};

/// For stores, logs and whatever else the program has open.
const SET_ASIDE: usize = 64;

static LIMIT: LazyLock<usize> = LazyLock::new(|| {
    #[cfg(unix)]
    if let Ok(limit) = rlimit::Resource::NOFILE.get_soft() {
        return limit.clamp(2 * SET_ASIDE as u64, 1 << 24) as usize;
    }
    1 << 16
});
static FOR_WORK: LazyLock<Semaphore> = LazyLock::new(|| Semaphore::new(for_ourselves() / 2));
/// Apart, since a program may keep its files for hours.
static FOR_PROGRAMS: LazyLock<Semaphore> = LazyLock::new(|| Semaphore::new(programs_at_once()));
/// So that a person's call needn't queue behind a crowd of tasks.
static FOR_PEOPLE: LazyLock<Semaphore> = LazyLock::new(|| Semaphore::new(for_ourselves() / 8));

/// Half of a few, and a quarter of many: clients come in greater crowds than calls and programs.
fn for_ourselves() -> usize {
    let usable = *LIMIT - SET_ASIDE;
    (usable / 2).min(4096).max(usable / 4)
}

/// How many connections a server may hold, by the limit that the process had when first asked.
pub fn for_clients() -> usize {
    *LIMIT - SET_ASIDE - for_ourselves()
}

/// How many idle connections may be kept to one host.
pub fn idle_per_host() -> usize {
    for_ourselves() / 16
}

/// How many programs may run at once. Each has three pipes, a socket and a handle on its keeper.
pub fn programs_at_once() -> usize {
    for_ourselves() * 5 / 16 / 6
}

/// Room for some open files, until it is dropped.
#[must_use]
pub struct Reservation {
    _permit: Option<SemaphorePermit<'static>>,
}

async fn take(share: &'static Semaphore) -> Reservation {
    if share.available_permits() == 0 {
        warn("work waits");
    }
    Reservation { _permit: share.acquire().await.ok() }
}

/// Waits for room to open a connection.
pub async fn reserve() -> Reservation {
    take(&FOR_WORK).await
}

/// The same, ahead of background work.
pub async fn reserve_for_a_person() -> Reservation {
    tokio::select! {
        biased;
        permit = FOR_PEOPLE.acquire() => Reservation { _permit: permit.ok() },
        reservation = reserve() => reservation,
    }
}

/// Waits for room to run a program.
pub async fn reserve_for_a_program() -> Reservation {
    take(&FOR_PROGRAMS).await
}

/// Logs what follows from the shortage, once a minute at most.
pub fn warn(consequence: &'static str) {
    static WARNED: Mutex<Vec<(&str, Instant)>> = Mutex::new(Vec::new());
    let mut warned = WARNED.lock();
    warned.retain(|(_, at)| at.elapsed() < Duration::from_secs(60));
    if warned.iter().all(|(known, _)| *known != consequence) {
        warned.push((consequence, Instant::now()));
        tracing::warn!(
            limit = *LIMIT,
            "open files have run short, so {consequence}: raise `ulimit -n`"
        );
    }
}
