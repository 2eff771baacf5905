//! Ids and a time of day that are the same in every run, so that a seed replays exactly.

use std::cell::Cell;

use jiff::Timestamp;
use tokio::time::Instant;
use uuid::{Builder, Uuid};

thread_local! {
    static BEGAN: Cell<Option<Instant>> = const { Cell::new(None) };
    static IDS: Cell<u64> = const { Cell::new(0) };
}

/// From now on, on this thread, ids are counted and the day begins now. Call it on a
/// single-threaded runtime whose time is paused.
pub fn begin() {
    BEGAN.set(Some(Instant::now()));
    IDS.set(0);
}

pub(crate) fn now() -> Option<Timestamp> {
    Timestamp::constant(1_800_000_000, 0).checked_add(BEGAN.get()?.elapsed()).ok()
}

pub(crate) fn next_id() -> Option<Uuid> {
    BEGAN.get()?;
    IDS.set(IDS.get() + 1);
    Some(Builder::from_unix_timestamp_millis(IDS.get(), &[0; 10]).into_uuid())
}
