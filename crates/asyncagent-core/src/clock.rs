//! The time of day, which also moves when a test advances tokio's paused clock.

use std::time::Duration;

use jiff::Timestamp;

/// The present.
pub fn now() -> Timestamp {
    after(Duration::ZERO)
}

/// The moment that is `delay` from now.
pub fn after(delay: Duration) -> Timestamp {
    #[cfg(feature = "simulation")]
    if let Some(now) = crate::simulation::now() {
        return now.checked_add(delay).unwrap_or(Timestamp::MAX);
    }
    // On a running clock the second reading is never the earlier one, so nothing is skipped.
    let virtual_now = tokio::time::Instant::now().into_std();
    let skipped = virtual_now.saturating_duration_since(std::time::Instant::now());
    Timestamp::now().checked_add(skipped.saturating_add(delay)).unwrap_or(Timestamp::MAX)
}

/// How long it is until a moment. Zero if it has passed.
pub fn until(moment: Timestamp) -> Duration {
    between(now(), moment)
}

/// How long it is from one moment to a later one. Zero if it is earlier.
pub fn between(from: Timestamp, to: Timestamp) -> Duration {
    from.duration_until(to).try_into().unwrap_or_default()
}
