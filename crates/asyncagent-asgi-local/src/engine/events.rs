//! Wake-ups. They are hints: subscribe, read the store, then wait. Nothing is queued for a
//! reader, so a slow one can't grow memory.

use std::{
    collections::{BTreeMap, HashMap, VecDeque},
    fmt,
    future::poll_fn,
    pin::pin,
    str::FromStr,
    sync::Arc,
    task::Poll,
};

use asyncagent_core::{RunId, Status, ThreadId, Uuid};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::Notify;

use crate::{Run, Thread, run::is_default};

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
    /// How many notes it has sent. Each new one is announced.
    #[serde(default, skip_serializing_if = "is_default")]
    pub notes: usize,
    /// Whether this tells only that the thread is gone, to a reader [who has asked](Changes::with_deletions).
    #[serde(skip)]
    pub is_deletion: bool,
    #[serde(skip)]
    user: Option<Arc<str>>,
}

impl StatusChange {
    /// Whether a supervisor may have something to hear: an outcome, a question or a note.
    pub fn is_news(&self) -> bool {
        !self.status.is_working() || self.notes > 0
    }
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

#[derive(Default)]
struct Feed {
    end: Cursor,
    recent: VecDeque<StatusChange>,
}

impl Feed {
    /// Once there is anything after the cursor: the next cursor, with its change unless some were missed.
    fn after(&self, cursor: Cursor) -> Option<(Cursor, Option<StatusChange>)> {
        let behind =
            self.end.position.checked_sub(cursor.position).filter(|_| self.end.feed == cursor.feed);
        let place =
            behind.and_then(|behind| self.recent.len().checked_sub(behind.try_into().ok()?));
        let Some(place) = place else { return Some((self.end, None)) };
        let change = self.recent.get(place)?.clone();
        Some((Cursor { position: cursor.position + 1, ..cursor }, Some(change)))
    }
}

/// A value, and whoever waits for it to change. They are woken in the order they came.
#[derive(Default)]
struct Watched<T> {
    value: Mutex<T>,
    changed: Notify,
}

impl<T> Watched<T> {
    /// `change` says whether there is anything to wake for.
    fn change(&self, change: impl FnOnce(&mut T) -> bool) {
        let mut value = self.value.lock();
        if change(&mut value) {
            self.changed.notify_waiters();
        }
    }

    /// It looks at every poll, so a waiter that is polled before it has been woken doesn't lag.
    async fn until<R>(&self, mut ready: impl FnMut(&T) -> Option<R>) -> R {
        let mut woken = pin!(self.changed.notified());
        poll_fn(|task| {
            while woken.as_mut().poll(task).is_ready() {
                woken.set(self.changed.notified());
            }
            ready(&self.value.lock()).map_or(Poll::Pending, Poll::Ready)
        })
        .await
    }
}

#[derive(Default)]
struct Topic {
    writes: u64,
    /// The thread as its last write left it, if that is at hand.
    thread: Option<Arc<Thread>>,
    /// Apart, so that a streamed token wakes only those who show it.
    tokens: Arc<Watched<u64>>,
}

pub struct Events {
    threads: Mutex<HashMap<ThreadId, Arc<Watched<Topic>>>>,
    feed: Arc<Watched<Feed>>,
}

impl Events {
    pub fn new() -> Self {
        let feed = Arc::<Watched<Feed>>::default();
        feed.value.lock().end.feed = Uuid::new_v4();
        Self { threads: Mutex::default(), feed }
    }

    pub fn subscribe(self: &Arc<Self>, thread_id: &ThreadId) -> Subscription {
        let topic = self.threads.lock().entry(thread_id.clone()).or_default().clone();
        let writes = topic.value.lock().writes;
        let (events, thread_id) = (self.clone(), thread_id.clone());
        Subscription { events, thread_id, topic: Some(topic), writes, tokens: 0 }
    }

    pub fn changes(&self, after: Option<Cursor>, user: Option<Arc<str>>) -> Changes {
        let cursor = after.unwrap_or_else(|| self.feed.value.lock().end);
        Changes { feed: self.feed.clone(), cursor, user, wants_deletions: false }
    }

    /// `thread` is the thread as it is now, if that is at hand.
    pub fn touch(&self, thread_id: &ThreadId, thread: Option<&Arc<Thread>>) {
        if let Some(topic) = self.threads.lock().get(thread_id) {
            touch(topic, thread);
        }
    }

    pub fn touch_draft(&self, thread_id: &ThreadId) {
        if let Some(topic) = self.threads.lock().get(thread_id) {
            topic.value.lock().tokens.change(|tokens| {
                *tokens += 1;
                true
            });
        }
    }

    /// Whoever sees what `first` does, and then reads the feed, finds these runs there.
    pub fn publish<'a>(
        &self,
        (thread_id, user): (&ThreadId, Option<&Arc<str>>),
        thread: Option<&Arc<Thread>>,
        runs: impl Iterator<Item = &'a Arc<Run>>,
        first: impl FnOnce(),
    ) {
        self.feed.change(|feed| {
            first();
            let before = feed.end;
            let of_runs =
                runs.map(|run| (run.id.clone(), run.status.clone(), run.notes.len(), false));
            let deletion = thread.is_none().then(|| ("".into(), Status::Cancelled, 0, true));
            for (run_id, status, notes, is_deletion) in of_runs.chain(deletion) {
                if feed.recent.len() == KEPT {
                    feed.recent.pop_front();
                }
                let (thread_id, user) = (thread_id.clone(), user.cloned());
                feed.recent.push_back(StatusChange {
                    thread_id,
                    run_id,
                    status,
                    notes,
                    is_deletion,
                    user,
                });
                feed.end.position += 1;
            }
            feed.end != before
        });
        self.touch(thread_id, thread);
    }

    /// Tells every reader to look again.
    pub fn publish_gap(&self) {
        let threads = self.threads.lock();
        // In one order, so that a simulation replays.
        BTreeMap::from_iter(&*threads).into_values().for_each(|topic| touch(topic, None));
        drop(threads);
        self.feed.change(|feed| {
            feed.recent.clear();
            feed.end.position += 1;
            true
        });
    }
}

fn touch(topic: &Watched<Topic>, thread: Option<&Arc<Thread>>) {
    topic.change(|topic| {
        (topic.writes, topic.thread) = (topic.writes + 1, thread.cloned());
        true
    });
}

/// Tells when one thread may have changed.
pub struct Subscription {
    events: Arc<Events>,
    thread_id: ThreadId,
    /// `None` only while it is dropped.
    topic: Option<Arc<Watched<Topic>>>,
    writes: u64,
    tokens: u64,
}

/// What a [`Subscription`] has heard of.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Activity {
    /// The stored thread may have changed, and so may its draft.
    Write,
    /// Only its [`draft`](crate::Server::draft) has grown.
    Token,
}

impl Subscription {
    /// The thread as some change left it. A later change may have followed.
    pub(crate) fn hint(&self) -> Option<Arc<Thread>> {
        self.topic.as_ref()?.value.lock().thread.clone()
    }

    /// Waits for a write since the subscription began or this last returned. Cancel-safe.
    pub async fn changed(&mut self) {
        let Self { topic: Some(topic), writes, .. } = self else { return };
        *writes = topic.until(|topic| Some(topic.writes).filter(|now| now != writes)).await;
    }

    /// Like [`changed`](Self::changed), or for a streamed token.
    pub async fn activity(&mut self) -> Activity {
        let (Some(topic), seen) = (&self.topic, self.tokens) else { return Activity::Write };
        let tokens = topic.value.lock().tokens.clone();
        tokio::select! {
            biased;
            () = self.changed() => Activity::Write,
            now = tokens.until(|now| Some(*now).filter(|now| *now != seen)) => {
                self.tokens = now;
                Activity::Token
            }
        }
    }
}

impl Drop for Subscription {
    fn drop(&mut self) {
        let mut threads = self.events.threads.lock();
        // The map holds the other.
        if self.topic.take().is_some_and(|topic| Arc::strong_count(&topic) == 2) {
            threads.remove(&self.thread_id);
        }
    }
}

/// Reads the status changes of every run on a server.
pub struct Changes {
    feed: Arc<Watched<Feed>>,
    cursor: Cursor,
    user: Option<Arc<str>>,
    wants_deletions: bool,
}

impl Changes {
    /// Also tells of each thread that is deleted.
    #[must_use]
    pub fn with_deletions(self) -> Self {
        Self { wants_deletions: true, ..self }
    }

    /// Where to resume from.
    pub fn cursor(&self) -> Cursor {
        self.cursor
    }

    /// Waits for the next change. `None` means that some were missed, so look at everything
    /// again. Cancel-safe.
    pub async fn next(&mut self) -> Option<StatusChange> {
        loop {
            let (cursor, change) = self.feed.until(|feed| feed.after(self.cursor)).await;
            self.cursor = cursor;
            let change = change?;
            if (self.user.is_none() || self.user == change.user)
                && (self.wants_deletions || !change.is_deletion)
            {
                return Some(change);
            }
        }
    }
}
