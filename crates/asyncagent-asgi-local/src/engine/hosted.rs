//! A registered graph, and the slots that bound how much of it runs.

use std::sync::{
    Arc,
    atomic::{AtomicBool, AtomicUsize, Ordering},
};

use parking_lot::Mutex;
use tokio::sync::{Notify, OwnedSemaphorePermit, Semaphore};

use super::Engine;
use crate::{
    Graph,
    store::{Need, Owner},
};

pub struct Hosted {
    pub id: Arc<str>,
    pub graph: Box<dyn Graph>,
    slots: Option<Arc<Semaphore>>,
    /// Whether the store may hold unclaimed runs, and unclaimed standbys.
    backlog: [AtomicBool; 2],
    /// About how many runs wait for a slot.
    pub queued: AtomicUsize,
    /// The user whose queued run was the last to start. The next user has the next turn.
    pub last_served: Mutex<String>,
    /// Whether its work is left to other nodes.
    is_left: AtomicBool,
}

impl Hosted {
    pub fn new(id: Arc<str>, graph: Box<dyn Graph>) -> Self {
        let slots = graph.max_concurrent().map(|limit| Arc::new(semaphore(limit)));
        Self {
            id,
            graph,
            slots,
            backlog: Default::default(),
            queued: 0.into(),
            last_served: Mutex::default(),
            is_left: false.into(),
        }
    }

    pub fn is_left(&self) -> bool {
        self.is_left.load(Ordering::Relaxed)
    }

    /// Says whether it was left before.
    pub fn set_left(&self, is_left: bool) -> bool {
        self.is_left.swap(is_left, Ordering::Relaxed)
    }

    pub fn backlog(&self, need: Need) -> &AtomicBool {
        &self.backlog[usize::from(need == Need::Standby)]
    }

    /// Has the store searched for threads with this need.
    pub fn look_for(&self, engine: &Engine, need: Need) {
        if need == Need::Suspect {
            return engine.suspects.notify_one();
        }
        self.backlog(need).store(true, Ordering::SeqCst);
        engine.dispatch.notify_one();
    }

    pub fn look_for_work(&self, engine: &Engine) {
        for need in [Need::Run, Need::Suspect, Need::Standby] {
            self.look_for(engine, need);
        }
    }

    /// How many more of its runs could start now.
    pub fn room(&self, engine: &Engine) -> usize {
        let own = self.slots.as_ref().map_or(usize::MAX, |slots| slots.available_permits());
        own.min(engine.slots.available_permits())
    }

    /// A worker for a run, if there is room.
    pub fn try_offer(self: &Arc<Self>, engine: &Engine) -> Option<Offer> {
        let own = self.slots.clone().map(Semaphore::try_acquire_owned).transpose().ok()?;
        let shared = engine.slots.clone().try_acquire_owned().ok()?;
        Some(self.offer(engine, Some(Slot::new(engine, shared, own))))
    }

    /// The same, unless earlier runs are waiting for that room.
    pub fn try_offer_in_turn(self: &Arc<Self>, engine: &Engine) -> Option<Offer> {
        (self.queued.load(Ordering::Relaxed) == 0 && !self.is_left())
            .then(|| self.try_offer(engine))
            .flatten()
    }

    pub fn offer(self: &Arc<Self>, engine: &Engine, slot: Option<Slot>) -> Offer {
        Offer { owner: engine.new_owner(), hosted: self.clone(), slot }
    }

    /// Waits for room.
    pub async fn slot(&self, engine: &Engine) -> Option<Slot> {
        let own = match self.slots.clone() {
            Some(slots) => Some(slots.acquire_owned().await.ok()?),
            None => None,
        };
        Some(Slot::new(engine, engine.slots.clone().acquire_owned().await.ok()?, own))
    }
}

pub fn semaphore(limit: usize) -> Semaphore {
    Semaphore::new(limit.clamp(1, Semaphore::MAX_PERMITS))
}

/// A worker that starts if the operation it rides on gives it the thread.
pub struct Offer {
    pub owner: Owner,
    pub hosted: Arc<Hosted>,
    pub slot: Option<Slot>,
}

/// Room for one running graph.
pub struct Slot {
    permits: Option<(OwnedSemaphorePermit, Option<OwnedSemaphorePermit>)>,
    dispatch: Arc<Notify>,
}

impl Slot {
    fn new(
        engine: &Engine,
        shared: OwnedSemaphorePermit,
        own: Option<OwnedSemaphorePermit>,
    ) -> Self {
        Self { permits: Some((shared, own)), dispatch: engine.dispatch.clone() }
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        self.permits = None;
        self.dispatch.notify_one();
    }
}
