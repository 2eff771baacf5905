//! A rate limit belongs to an address and a key, so all calls with both pass one gate.
//!
//! It starts wide open. A refusal closes it for a while, and narrows it to the calls that the
//! provider is still serving. Successes widen it fast up to that number, and slowly past it.

use std::{
    collections::HashMap,
    hash::{BuildHasher, RandomState},
    sync::{Arc, LazyLock, Weak},
    time::Duration,
};

use parking_lot::Mutex;
use tokio::{
    sync::Notify,
    time::{Instant, sleep_until},
};

use super::fault::{Fault, pauses};

/// A longer pause may be for one model only, so the call that was told of it waits alone.
const LONGEST_CLOSURE: Duration = Duration::from_secs(60);

pub struct Gate {
    /// Held by the call at the front, so that calls get in in the order they came.
    queue: tokio::sync::Mutex<()>,
    state: Mutex<State>,
    has_room: Notify,
}

struct State {
    in_flight: usize,
    width: usize,
    /// The width at which the provider last refused, if it was serving any call then.
    tolerated: usize,
    /// The successes since it was last widened past that.
    credit: usize,
    closed_until: Instant,
    /// How often it has closed with no success in between, and why it last did.
    closures: usize,
    trouble: Option<Fault>,
}

/// One call's place among those in flight.
pub struct Pass<'a> {
    gate: &'a Gate,
    entered_at: Instant,
}

impl Gate {
    pub fn of(url: &str, key: &str) -> Arc<Self> {
        static GATES: LazyLock<Mutex<HashMap<u64, Weak<Gate>>>> = LazyLock::new(Mutex::default);
        static HASHER: LazyLock<RandomState> = LazyLock::new(RandomState::new);
        let (name, mut gates) = (HASHER.hash_one((url, key)), GATES.lock());
        if let Some(gate) = gates.get(&name).and_then(Weak::upgrade) {
            return gate;
        }
        if gates.len() == gates.capacity() {
            gates.retain(|_, gate| gate.strong_count() > 0);
        }
        let state = State {
            in_flight: 0,
            width: usize::MAX,
            tolerated: usize::MAX,
            credit: 0,
            closed_until: Instant::now(),
            closures: 0,
            trouble: None,
        };
        let gate = Arc::new(Self {
            queue: Default::default(),
            state: state.into(),
            has_room: Notify::new(),
        });
        gates.insert(name, Arc::downgrade(&gate));
        gate
    }

    /// An `urgent` call waits while the gate is closed, but not for other calls.
    pub async fn enter(&self, urgent: bool) -> Pass<'_> {
        let _front = if urgent { None } else { Some(self.queue.lock().await) };
        loop {
            let closed_until = {
                let (mut state, now) = (self.state.lock(), Instant::now());
                if state.closed_until <= now && (urgent || state.in_flight < state.width) {
                    state.in_flight += 1;
                    return Pass { gate: self, entered_at: now };
                }
                Some(state.closed_until).filter(|until| *until > now)
            };
            match closed_until {
                Some(until) => sleep_until(until).await,
                None => self.has_room.notified().await,
            }
        }
    }

    /// The last refusal, unless a call has been accepted since.
    pub fn trouble(&self) -> Option<Fault> {
        self.state.lock().trouble.clone()
    }
}

impl Pass<'_> {
    /// The provider has begun to answer.
    pub fn accepted(&self) {
        let mut state = self.gate.state.lock();
        (state.closures, state.trouble) = (0, None);
        state.credit += 1;
        if state.width < state.tolerated {
            state.width = state.width.saturating_add(2).min(state.tolerated);
        } else if state.credit / 2 >= state.width {
            (state.width, state.credit) = (state.width + 1, 0);
        }
        self.gate.has_room.notify_one();
    }

    /// The provider has too much to do.
    pub fn refused(self, fault: &Fault) {
        let mut state = self.gate.state.lock();
        let others = state.in_flight - 1;
        state.width = others.clamp(1, state.width);
        state.tolerated = if others == 0 { usize::MAX } else { state.width };
        (state.credit, state.trouble) = (0, Some(fault.clone()));
        // Calls that went out together are refused together, which counts once.
        let is_news = self.entered_at >= state.closed_until;
        let own_pause = is_news.then(|| pauses().nth(state.closures.min(16))).flatten();
        state.closures += usize::from(is_news);
        let named = fault.retry_after.map(|pause| pause.min(LONGEST_CLOSURE));
        // A provider that keeps saying "now" isn't believed.
        let pause = named.filter(|pause| !pause.is_zero()).or(own_pause).unwrap_or_default();
        state.closed_until = state.closed_until.max(Instant::now() + pause);
    }
}

impl Drop for Pass<'_> {
    fn drop(&mut self) {
        self.gate.state.lock().in_flight -= 1;
        self.gate.has_room.notify_one();
    }
}
