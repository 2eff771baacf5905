//! Wake-ups. They are hints: subscribe, read the store, then wait. Nothing is queued for a
//! reader, so a slow one can't grow memory.

use std::{
    collections::{HashMap, VecDeque},
    fmt,
    future::poll_fn,
    str::FromStr,
    sync::Arc,
    task::Poll,
};

use asyncagent_core::{RunId, Status, ThreadId, Uuid};
use futures::FutureExt;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::watch;

use crate::{Run, Thread};

/// How many status changes are kept for readers that fall behind or reconnect.
const KEPT: usize = 16_384;

/// A run's new status.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct StatusChange {
    /// The run's thread.
    pub thread_id: ThreadId,
    /// The run.
    pub run_id: RunId,
    /// Its status. The same one may be announced twice.
    pub status: Status,
}

/// A place in one server's status changes. As text, it suits an SSE event id.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Cursor {
    feed: Uuid,
    position: u64,
}

impl fmt::Display for Cursor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}-{}", self.feed.simple(), self.position)
    }
}

impl FromStr for Cursor {
    type Err = ();

    fn from_str(text: &str) -> Result<Self, ()> {
        let (feed, position) = text.split_once('-').ok_or(())?;
        Ok(Self { feed: feed.parse().map_err(drop)?, position: position.parse().map_err(drop)? })
    }
}

struct Feed {
    end: Cursor,
    recent: VecDeque<StatusChange>,
}

pub struct Events {
    threads: Mutex<HashMap<ThreadId, watch::Sender<Option<Arc<Thread>>>>>,
    feed: watch::Sender<Feed>,
}

impl Events {
    pub fn new() -> Self {
        let feed =
            Feed { end: Cursor { feed: Uuid::new_v4(), position: 0 }, recent: VecDeque::new() };
        Self { threads: Mutex::default(), feed: watch::Sender::new(feed) }
    }

    pub fn subscribe(self: &Arc<Self>, thread_id: &ThreadId) -> Subscription {
        let changes = self.threads.lock().entry(thread_id.clone()).or_default().subscribe();
        Subscription { events: self.clone(), thread_id: thread_id.clone(), changes: Some(changes) }
    }

    pub fn changes(&self, after: Option<Cursor>) -> Changes {
        let feed = self.feed.subscribe();
        let cursor = after.unwrap_or_else(|| feed.borrow().end);
        Changes { feed, cursor }
    }

    /// `thread` is the thread as it is now, if that is at hand.
    pub fn touch(&self, thread_id: &ThreadId, thread: Option<&Arc<Thread>>) {
        if let Some(subscribers) = self.threads.lock().get(thread_id) {
            subscribers.send_replace(thread.cloned());
        }
    }

    /// Whoever sees what `first` does, and then reads the feed, finds these runs there.
    pub fn publish<'a>(
        &self,
        thread_id: &ThreadId,
        thread: Option<&Arc<Thread>>,
        runs: impl Iterator<Item = &'a Arc<Run>>,
        first: impl FnOnce(),
    ) {
        self.feed.send_if_modified(|feed| {
            first();
            let before = feed.end;
            for run in runs {
                if feed.recent.len() == KEPT {
                    feed.recent.pop_front();
                }
                let (thread_id, run_id) = (thread_id.clone(), run.id.clone());
                feed.recent.push_back(StatusChange {
                    thread_id,
                    run_id,
                    status: run.status.clone(),
                });
                feed.end.position += 1;
            }
            feed.end != before
        });
        self.touch(thread_id, thread);
    }

    /// Tells every reader to look again.
    pub fn publish_gap(&self) {
        self.threads.lock().values().for_each(|subscribers| _ = subscribers.send_replace(None));
        self.feed.send_modify(|feed| {
            feed.recent.clear();
            feed.end.position += 1;
        });
    }
}

/// Tells when one thread may have changed.
pub struct Subscription {
    events: Arc<Events>,
    thread_id: ThreadId,
    changes: Option<watch::Receiver<Option<Arc<Thread>>>>,
}

impl Subscription {
    /// The thread as some change left it. A later change may have followed.
    pub(crate) fn hint(&self) -> Option<Arc<Thread>> {
        self.changes.as_ref()?.borrow().clone()
    }

    /// Waits for a change since the subscription began or this last returned. Cancel-safe.
    pub async fn changed(&mut self) {
        if let Some(changes) = &mut self.changes {
            // The sender lives as long as any receiver does.
            let _ = changes.changed().await;
        }
    }
}

impl Drop for Subscription {
    fn drop(&mut self) {
        let mut threads = self.events.threads.lock();
        self.changes = None;
        if threads.get(&self.thread_id).is_some_and(watch::Sender::is_closed) {
            threads.remove(&self.thread_id);
        }
    }
}

/// Reads the status changes of every run on a server.
pub struct Changes {
    feed: watch::Receiver<Feed>,
    cursor: Cursor,
}

impl Changes {
    /// Where to resume from.
    pub fn cursor(&self) -> Cursor {
        self.cursor
    }

    /// Waits for the next change. `None` means that some were missed, so look at everything
    /// again. Cancel-safe.
    pub async fn next(&mut self) -> Option<StatusChange> {
        let cursor = self.cursor;
        // Readers are woken one after another. One that is polled meanwhile must not lag behind.
        let (latest, mut woken) = (
            self.feed.clone(),
            Box::pin(self.feed.wait_for(|feed| feed.end != cursor).map(drop).fuse()),
        );
        poll_fn(|task| {
            let _ = woken.poll_unpin(task);
            if latest.borrow().end == cursor { Poll::Pending } else { Poll::Ready(()) }
        })
        .await;
        drop(woken);
        let feed = self.feed.borrow();
        let behind =
            feed.end.position.checked_sub(cursor.position).filter(|_| feed.end.feed == cursor.feed);
        let place =
            behind.and_then(|behind| feed.recent.len().checked_sub(behind.try_into().ok()?));
        let (end, change) = (feed.end, place.map(|place| feed.recent[place].clone()));
        self.cursor = match change {
            Some(_) => Cursor { position: cursor.position + 1, ..cursor },
            None => end,
        };
        change
    }
}
