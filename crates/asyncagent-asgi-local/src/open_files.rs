//! The process's open files, shared out so that no kind of work can take them all. Half are for a
//! server's clients. Calls to models, webhooks and programs wait for the others.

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
static FOR_WORK: LazyLock<Semaphore> = LazyLock::new(|| Semaphore::new(for_clients() * 3 / 4));
/// So that a person's call needn't queue behind a crowd of tasks.
static FOR_PEOPLE: LazyLock<Semaphore> = LazyLock::new(|| Semaphore::new(for_clients() / 8));

/// How many connections a server may hold, by the limit that the process had when first asked.
pub fn for_clients() -> usize {
    (*LIMIT - SET_ASIDE) / 2
}

/// Room for some open files, until it is dropped.
#[must_use]
pub struct Reservation {
    _permit: Option<SemaphorePermit<'static>>,
}

/// Waits for room to open a few files or sockets.
pub async fn reserve(count: u8) -> Reservation {
    if let Ok(permit) = FOR_WORK.try_acquire_many(count.into()) {
        return Reservation { _permit: Some(permit) };
    }
    warn("work waits");
    Reservation { _permit: FOR_WORK.acquire_many(count.into()).await.ok() }
}

/// Waits for room to open one, ahead of background work.
pub async fn reserve_for_a_person() -> Reservation {
    tokio::select! {
        biased;
        permit = FOR_PEOPLE.acquire() => Reservation { _permit: permit.ok() },
        reservation = reserve(1) => reservation,
    }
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
