//! Events that a graph sends to those who stream its run from this process. None is stored.

use std::{
    collections::{HashMap, VecDeque},
    sync::{Arc, Weak},
};

use asyncagent_core::ThreadId;
use parking_lot::Mutex;
use serde_json::value::RawValue;
use tokio::sync::Notify;

use crate::{Run, RunContext, Server, ServerError};

/// The bytes of a run's latest events that are kept for a reader who comes late.
const BACKLOG: usize = 4 << 20;
/// How far a reader may fall behind.
const UNREAD: usize = 64 << 20;

/// The stream mode that adds the events of subgraphs to the others.
pub const SUBGRAPHS: &str = "subgraphs";

/// One event of a run's stream.
#[derive(Debug)]
#[non_exhaustive]
pub struct LiveEvent {
    /// The attempt that sent it.
    pub attempt: u32,
    /// Its place among that attempt's events.
    pub number: usize,
    /// Its stream mode.
    pub mode: String,
    /// The subgraph that it is from, or nothing.
    pub namespace: Vec<String>,
    /// Its JSON.
    pub data: Box<RawValue>,
    run: u64,
    user: Option<Arc<str>>,
}

impl LiveEvent {
    fn size(&self) -> usize {
        self.data.get().len() + 200
    }
}

#[derive(Default)]
struct Queue {
    modes: Vec<String>,
    /// Only this user's events, if any is named.
    user: Option<Arc<str>>,
    events: VecDeque<Arc<LiveEvent>>,
    bytes: usize,
    has_lost: bool,
    /// Whether an event replaces any earlier one of its run.
    keeps_last: bool,
}

impl Queue {
    fn hears(&self, user: Option<&str>) -> bool {
        self.user.is_none() || self.user.as_deref() == user
    }

    fn offer(&mut self, event: &Arc<LiveEvent>, limit: usize) {
        let has = |mode: &str| self.modes.iter().any(|own| own == mode);
        if self.hears(event.user.as_deref())
            && has(&event.mode)
            && (event.namespace.is_empty() || has(SUBGRAPHS))
        {
            if let Some(earlier) =
                self.events.pop_back_if(|it| self.keeps_last && it.run == event.run)
            {
                self.bytes -= earlier.size();
            }
            while self.bytes > limit
                && let Some(oldest) = self.pop()
            {
                // A later state makes up for an earlier one.
                self.has_lost |= oldest.mode != "values";
            }
            self.bytes += event.size();
            self.events.push_back(event.clone());
        }
    }

    fn pop(&mut self) -> Option<Arc<LiveEvent>> {
        self.events.pop_front().inspect(|event| self.bytes -= event.size())
    }
}

#[derive(Default)]
pub struct Stages(Mutex<HashMap<ThreadId, Weak<Stage>>>);

/// Where one thread's runs and readers meet.
struct Stage {
    place: (Arc<Stages>, ThreadId),
    audience: Mutex<Audience>,
    changed: Notify,
}

#[derive(Default)]
struct Audience {
    backlog: Weak<Mutex<Queue>>,
    readers: Vec<Weak<Mutex<Queue>>>,
}

impl Stages {
    fn of(self: &Arc<Self>, thread_id: &ThreadId) -> Arc<Stage> {
        let mut stages = self.0.lock();
        stages.get(thread_id).and_then(Weak::upgrade).unwrap_or_else(|| {
            let place = (self.clone(), thread_id.clone());
            let stage =
                Arc::new(Stage { place, audience: Mutex::default(), changed: Notify::new() });
            stages.insert(thread_id.clone(), Arc::downgrade(&stage));
            stage
        })
    }
}

impl Drop for Stage {
    fn drop(&mut self) {
        let (mut stages, thread_id) = (self.place.0.0.lock(), &self.place.1);
        if stages.get(thread_id).is_some_and(|stage| stage.strong_count() == 0) {
            stages.remove(thread_id);
        }
    }
}

/// A graph's way to send events.
pub struct Narrator {
    stage: Arc<Stage>,
    backlog: Arc<Mutex<Queue>>,
    run: (u64, u32),
    user: Option<Arc<str>>,
    sent: usize,
}

impl RunContext {
    /// For a graph that [keeps its own state](crate::Graph::keeps_own_state), and so makes its own stream.
    pub fn narrator(&self) -> Narrator {
        let (run, stage) = (self.run(), self.shared().engine.stages.of(self.thread_id()));
        let modes = run.settings.stream_modes.clone();
        let backlog = Arc::new(Mutex::new(Queue { modes, ..Queue::default() }));
        stage.audience.lock().backlog = Arc::downgrade(&backlog);
        Narrator {
            stage,
            backlog,
            run: (run.number, run.attempt),
            user: self.thread().user.clone(),
            sent: 0,
        }
    }
}

impl Narrator {
    fn queues(&self, audience: &mut Audience) -> Vec<(Arc<Mutex<Queue>>, usize)> {
        audience.readers.retain(|reader| reader.strong_count() > 0);
        let readers = audience.readers.iter().filter_map(|it| Some((it.upgrade()?, UNREAD)));
        readers.chain([(self.backlog.clone(), BACKLOG)]).collect()
    }

    /// The stream modes that the run's caller, or anyone who listens now, has asked for.
    pub fn wanted(&self) -> Vec<String> {
        let queues = self.queues(&mut self.stage.audience.lock());
        let queues = queues.iter().map(|(queue, _)| queue.lock());
        queues.filter(|it| it.hears(self.user.as_deref())).flat_map(|it| it.modes.clone()).collect()
    }

    /// Sends an event to whoever wants its mode.
    pub fn send(&mut self, mode: String, namespace: Vec<String>, data: Box<RawValue>) {
        self.sent += 1;
        let ((run, attempt), number) = (self.run, self.sent);
        let event = Arc::new(LiveEvent {
            attempt,
            number,
            mode,
            namespace,
            data,
            run,
            user: self.user.clone(),
        });
        let mut audience = self.stage.audience.lock();
        for (queue, limit) in self.queues(&mut audience) {
            queue.lock().offer(&event, limit);
        }
        self.stage.changed.notify_waiters();
    }
}

/// Hears the events of one thread's runs.
pub struct Listener {
    stage: Arc<Stage>,
    queue: Arc<Mutex<Queue>>,
}

impl Server {
    /// Listens for events in these stream modes, beginning with the latest of any run at work.
    pub fn listen(&self, thread_id: &ThreadId, modes: Vec<String>) -> Listener {
        self.listen_with(thread_id, Queue { modes, ..Queue::default() })
    }

    /// Listens for the state that each run ends with, and holds no other.
    pub fn listen_for_last_states(&self, thread_id: &ThreadId) -> Listener {
        let modes = vec!["values".into()];
        self.listen_with(thread_id, Queue { modes, keeps_last: true, ..Queue::default() })
    }

    fn listen_with(&self, thread_id: &ThreadId, queue: Queue) -> Listener {
        let (stage, mut queue) =
            (self.engine.stages.of(thread_id), Queue { user: self.user_name(), ..queue });
        let mut audience = stage.audience.lock();
        if let Some(backlog) = audience.backlog.upgrade() {
            backlog.lock().events.iter().for_each(|event| queue.offer(event, UNREAD));
        }
        let queue = Arc::new(Mutex::new(queue));
        audience.readers.retain(|reader| reader.strong_count() > 0);
        audience.readers.push(Arc::downgrade(&queue));
        drop(audience);
        Listener { stage, queue }
    }

    /// Whether this process hosts a graph with this id that [keeps its own state](crate::Graph::keeps_own_state).
    pub fn keeps_own_state(&self, graph_id: &str) -> bool {
        self.engine.graphs.read().get(graph_id).is_some_and(|it| it.graph.keeps_own_state())
    }
}

impl Listener {
    /// This run's next event, if one has come. Those of earlier runs are passed over.
    pub fn take(&self, run: &Run) -> Result<Option<Arc<LiveEvent>>, ServerError> {
        let mut queue = self.queue.lock();
        if queue.has_lost {
            return Err(ServerError::Limit { name: "bytes of unread events", limit: UNREAD });
        }
        while queue.events.front().is_some_and(|event| event.run < run.number) {
            queue.pop();
        }
        let is_its_own = queue.events.front().is_some_and(|event| event.run == run.number);
        Ok(is_its_own.then(|| queue.pop()).flatten())
    }

    /// Resolves once there is an event of this run, or of an earlier one. Cancel-safe.
    pub async fn heard(&self, run: &Run) {
        loop {
            let changed = self.stage.changed.notified();
            if self.queue.lock().events.front().is_some_and(|event| event.run <= run.number) {
                return;
            }
            changed.await;
        }
    }
}
