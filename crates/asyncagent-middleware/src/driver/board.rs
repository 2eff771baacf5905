//! The tasks of one conversation, and which of them have changed. A conversation with many tasks
//! then pays only for those.

use std::{
    collections::{BTreeMap, VecDeque},
    pin::pin,
    sync::{
        Arc, Weak,
        atomic::{AtomicUsize, Ordering},
    },
};

use asyncagent_core::{Stamp, TaskRecord, TaskState, ThreadId, Uuid};
use foldhash::HashMap;
use futures::Stream;
use parking_lot::Mutex;
use tokio::sync::Notify;

use super::{Link, Task, TaskView};
use crate::machine::Machine;

pub struct Board {
    id: ThreadId,
    state: Mutex<State>,
    changed: Notify,
    waiters: AtomicUsize,
    feed: Arc<Feed>,
}

#[derive(Default)]
struct State {
    /// A task is here for as long as anyone holds it, so that it never has two machines.
    tasks: BTreeMap<Uuid, Weak<Task>>,
    /// Those that may differ from their saved records.
    flagged: BTreeMap<Uuid, Weak<Task>>,
    /// The task state that has been taken in.
    synced: Option<Stamp>,
    is_in_feed: bool,
}

/// The conversations with news.
#[derive(Default)]
struct Feed {
    queue: Mutex<VecDeque<Weak<Board>>>,
    filled: Notify,
    readers: AtomicUsize,
}

/// Counts itself for as long as it lives.
struct Counted<'a>(&'a AtomicUsize);

impl<'a> Counted<'a> {
    fn new(count: &'a AtomicUsize) -> Self {
        count.fetch_add(1, Ordering::SeqCst);
        Self(count)
    }
}

impl Drop for Counted<'_> {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Ordering::SeqCst);
    }
}

struct Reader(Arc<Feed>);

impl Drop for Reader {
    fn drop(&mut self) {
        self.0.readers.fetch_sub(1, Ordering::SeqCst);
    }
}

#[derive(Default)]
pub struct Boards {
    boards: Mutex<HashMap<ThreadId, Weak<Board>>>,
    feed: Arc<Feed>,
}

impl Boards {
    pub fn of(&self, id: &ThreadId) -> Arc<Board> {
        let mut boards = self.boards.lock();
        if let Some(board) = boards.get(id).and_then(Weak::upgrade) {
            return board;
        }
        if boards.len() == boards.capacity() {
            boards.retain(|_, board| board.strong_count() > 0);
            let kept = boards.len();
            boards.reserve(kept);
        }
        let feed = self.feed.clone();
        let board = Arc::new(Board {
            id: id.clone(),
            state: Mutex::default(),
            changed: Notify::new(),
            waiters: 0.into(),
            feed,
        });
        boards.insert(id.clone(), Arc::downgrade(&board));
        board
    }

    /// Names each conversation that has news, now and from now on.
    pub fn news(&self) -> impl Stream<Item = ThreadId> + Send + use<> {
        self.feed.readers.fetch_add(1, Ordering::SeqCst);
        let reader = Reader(self.feed.clone());
        let boards: Vec<_> = self.boards.lock().values().filter_map(Weak::upgrade).collect();
        boards.iter().for_each(|board| board.announce(&mut board.state.lock()));
        futures::stream::unfold(reader, async |reader| {
            loop {
                let next = reader.0.queue.lock().pop_front();
                match next.map(|board| board.upgrade()) {
                    None => reader.0.filled.notified().await,
                    Some(Some(board)) if board.leaves_feed_with_news() => {
                        return Some((board.id.clone(), reader));
                    }
                    Some(_) => {}
                }
            }
        })
    }
}

impl Board {
    pub fn get(&self, key: Uuid) -> Option<Arc<Task>> {
        self.state.lock().tasks.get(&key)?.upgrade()
    }

    pub fn get_or_add(
        self: &Arc<Self>,
        key: Uuid,
        make: impl FnOnce() -> (Machine, Arc<Link>),
    ) -> Arc<Task> {
        let mut state = self.state.lock();
        state.tasks.get(&key).and_then(Weak::upgrade).unwrap_or_else(|| {
            let (machine, link) = make();
            let task = Arc::new(Task::new(machine, link, self.clone()));
            state.tasks.insert(key, Arc::downgrade(&task));
            task
        })
    }

    fn tasks(&self) -> Vec<Arc<Task>> {
        self.state.lock().tasks.values().filter_map(Weak::upgrade).collect()
    }

    /// Those whose servers may not have told of a change.
    pub fn unsure(&self) -> Vec<Arc<Task>> {
        let mut tasks = self.tasks();
        tasks.retain(|task| !(task.link.is_pushed() && task.read(Machine::is_current)));
        tasks
    }

    pub fn flagged(&self) -> Vec<Arc<Task>> {
        self.state.lock().flagged.values().filter_map(Weak::upgrade).collect()
    }

    /// Has `track` take in each record that the machines may not have yet.
    pub fn sync(&self, tasks: &TaskState, track: impl Fn(&TaskRecord)) {
        let synced = self.state.lock().synced.replace(tasks.stamp());
        let is_relevant =
            |record: &&TaskRecord| record.is_open() || self.get(record.runs()[0].key).is_some();
        if let Some(changed) = synced.and_then(|stamp| tasks.changed_since(stamp)) {
            return changed.filter(is_relevant).for_each(track);
        }
        let saved =
            |task: &Arc<Task>| task.read(|machine| tasks.get(machine.record().task_id.as_str()));
        self.tasks().iter().filter_map(saved).filter(|record| !record.is_open()).for_each(&track);
        tasks.open().for_each(track);
    }

    /// The flagged tasks that differ from these records or have news for them. Any other of
    /// theirs is unflagged.
    pub fn changes(
        &self,
        saved: impl Fn(&str) -> Option<TaskRecord>,
    ) -> Vec<(Arc<Task>, TaskView)> {
        let change = |task: Arc<Task>| {
            // Under the task's lock, so that no change falls between the look and the unflagging.
            let state = task.state.lock();
            let saved = saved(state.machine.record().task_id.as_str())
                .filter(|saved| saved.runs()[0].key == task.key)?;
            let view = TaskView::new(&state.machine, Some(&saved));
            let has_changed = view.has_news() || !view.record.agrees_with(&saved);
            if !has_changed && !state.machine.is_behind() {
                self.state.lock().flagged.remove(&task.key);
            }
            drop(state);
            has_changed.then_some((task, view))
        };
        self.flagged().into_iter().filter_map(change).collect()
    }

    /// Waits until `ready` gives a value. It is asked again whenever a task changes.
    pub async fn until<T>(&self, mut ready: impl FnMut() -> Option<T>) -> T {
        let _waiting = Counted::new(&self.waiters);
        loop {
            let changed = pin!(self.changed.notified());
            if let Some(value) = ready() {
                return value;
            }
            changed.await;
        }
    }

    pub(super) fn flag(self: &Arc<Self>, task: &Arc<Task>, has_news: bool) {
        let mut state = self.state.lock();
        state.flagged.entry(task.key).or_insert_with(|| Arc::downgrade(task));
        if has_news {
            self.announce(&mut state);
        }
        drop(state);
        if self.waiters.load(Ordering::SeqCst) > 0 {
            self.changed.notify_waiters();
        }
    }

    /// Has the feed name this conversation again for any news that was handed over, and not saved.
    pub fn remind(self: &Arc<Self>) {
        self.flagged().iter().for_each(|task| task.update(|state, _| state.handed = None));
        if self.is_followed() {
            self.announce(&mut self.state.lock());
        }
    }

    fn announce(self: &Arc<Self>, state: &mut State) {
        if !std::mem::replace(&mut state.is_in_feed, true) {
            self.feed.queue.lock().push_back(Arc::downgrade(self));
            self.feed.filled.notify_one();
        }
    }

    fn leaves_feed_with_news(&self) -> bool {
        self.state.lock().is_in_feed = false;
        self.flagged().iter().any(|task| task.state.lock().has_news())
    }

    pub(super) fn is_followed(&self) -> bool {
        self.feed.readers.load(Ordering::SeqCst) > 0
    }

    pub(super) fn is_awaited(&self) -> bool {
        self.is_followed() || self.waiters.load(Ordering::SeqCst) > 0
    }

    /// Has the next sync take in every record.
    pub(super) fn resync(&self) {
        self.state.lock().synced = None;
    }

    pub(super) fn forget(&self, key: Uuid) {
        let mut state = self.state.lock();
        // Another machine may have taken its place already.
        if state.tasks.get(&key).is_some_and(|task| task.strong_count() == 0) {
            state.tasks.remove(&key);
            state.flagged.remove(&key);
        }
    }
}
