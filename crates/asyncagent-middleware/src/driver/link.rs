//! One server: its client, the tasks that are followed there, and its stream of hints.

use std::{
    collections::BTreeMap,
    sync::{
        Arc, Weak,
        atomic::{AtomicBool, Ordering},
    },
    task::{Context, Poll, Wake, Waker},
};

use asyncagent_core::{Client, ClientError, Hint, RunId, TaskId, ThreadId, Timestamp, Uuid};
use futures::{FutureExt, StreamExt, stream::BoxStream};
use parking_lot::Mutex;
use tokio::{
    sync::Notify,
    task::{AbortHandle, coop::unconstrained},
};

use super::{CALL_LIMIT, LOOK_LIMIT, Task, task::State, watcher, within};
use crate::machine::Event;

/// Owns a link, whose work stops when this is dropped.
pub struct Deployment(pub Arc<Link>);

pub struct Link {
    pub client: Arc<dyn Client>,
    is_in_process: bool,
    pub(super) roll: Mutex<Roll>,
    /// Held while hints are handed out, so that whoever finds none left has seen them all.
    hints: Mutex<Option<BoxStream<'static, Hint>>>,
    is_pushed: AtomicBool,
    is_closed: AtomicBool,
    pub(super) attention: Arc<Attention>,
}

/// Conversations can share a task, so a task is also told by its address.
type Address = usize;

#[derive(Default)]
pub(super) struct Roll {
    pub tasks: BTreeMap<(TaskId, Address), Arc<Task>>,
    pub timers: BTreeMap<(Timestamp, Address), Weak<Task>>,
    /// The tasks to look at next.
    pub due: Vec<Arc<Task>>,
    /// Whether polling should start over at its quickest, and whether it is going on.
    pub has_new_work: bool,
    pub is_polling: bool,
    pub watcher: Option<AbortHandle>,
}

/// Wakes the watcher.
#[derive(Default)]
pub(super) struct Attention(pub Notify);

impl Wake for Attention {
    fn wake(self: Arc<Self>) {
        self.0.notify_one();
    }
}

impl Deployment {
    pub fn new(client: Arc<dyn Client>, is_in_process: bool) -> Arc<Self> {
        Arc::new(Self(Arc::new(Link {
            client,
            is_in_process,
            roll: Mutex::default(),
            hints: Mutex::default(),
            is_pushed: false.into(),
            is_closed: false.into(),
            attention: Arc::default(),
        })))
    }
}

impl Drop for Deployment {
    fn drop(&mut self) {
        self.0.is_closed.store(true, Ordering::SeqCst);
        let roll = std::mem::take(&mut *self.0.roll.lock());
        roll.watcher.iter().for_each(AbortHandle::abort);
        self.0.listen(None);
    }
}

impl Link {
    pub(super) fn is_closed(&self) -> bool {
        self.is_closed.load(Ordering::SeqCst)
    }

    /// Whether the server is telling us of outcomes as they come.
    pub fn is_pushed(&self) -> bool {
        self.is_pushed.load(Ordering::SeqCst)
    }

    /// The run that the server made for this key, if it made one.
    pub async fn find(
        &self,
        thread_id: &ThreadId,
        key: Uuid,
    ) -> Result<Option<RunId>, ClientError> {
        // With its own store down a supervisor can do nothing else, so it waits for that.
        let limit = if self.is_in_process { CALL_LIMIT } else { LOOK_LIMIT };
        within(limit, self.client.find(thread_id, key)).await
    }

    pub(super) fn listen(&self, hints: Option<BoxStream<'static, Hint>>) {
        let mut known = self.hints.lock();
        self.is_pushed.store(hints.is_some(), Ordering::SeqCst);
        *known = hints;
    }

    /// Hands the hints that have come to their tasks. Whoever calls it, the next wakes the watcher.
    pub fn take_hints(&self) {
        let mut hints = self.hints.lock();
        // In-process, a caller mustn't miss an outcome because the watcher has yet to connect.
        if hints.is_none()
            && self.is_in_process
            && self.roll.lock().watcher.is_some()
            && let Some(Ok(Some(stream))) = self.client.watch().now_or_never()
        {
            self.is_pushed.store(true, Ordering::SeqCst);
            *hints = Some(futures::stream::iter([Hint::All]).chain(stream).boxed());
        }
        let waker = Waker::from(self.attention.clone());
        while let Some(stream) = &mut *hints
            && let Poll::Ready(hint) =
                unconstrained(stream.next()).poll_unpin(&mut Context::from_waker(&waker))
        {
            let roll = self.roll.lock();
            let tasks: Vec<_> = match hint {
                Some(Hint::Task(id)) => roll
                    .tasks
                    .range((id.clone(), 0)..=(id, Address::MAX))
                    .map(|(_, task)| task.clone())
                    .collect(),
                Some(_) => roll.tasks.values().cloned().collect(),
                None => {
                    *hints = None;
                    self.is_pushed.store(false, Ordering::SeqCst);
                    return waker.wake();
                }
            };
            drop(roll);
            tasks.iter().for_each(|task| task.handle(Event::Hint));
        }
    }

    /// Brings the roll in line with a task's state: whether it is followed, due, or has a timer.
    pub(super) fn keep(self: &Arc<Self>, task: &Arc<Task>, state: &mut State) {
        let is_open = state.is_being_read || !state.is_closed_by(state.saved.as_ref());
        let id = Some(&state.machine.record().task_id)
            .filter(|_| is_open && state.idle_sweeps != u32::MAX);
        let (timer, is_due) = (state.machine.timer(), state.machine.wants_look());
        let is_stale = state.machine.stale().is_some();
        if state.kept_as.as_ref() == id && state.timer == timer && !is_due && !is_stale {
            return;
        }
        let (mut roll, address) = (self.roll.lock(), Arc::as_ptr(task).addr());
        if self.is_closed() {
            return;
        }
        let mut needs_watcher = is_stale && !roll.is_polling;
        if state.kept_as.as_ref() != id {
            state.kept_as.take().map(|before| roll.tasks.remove(&(before, address)));
            state.kept_as = id.cloned();
            roll.tasks.extend(id.map(|id| ((id.clone(), address), task.clone())));
        }
        if state.timer != timer {
            state.timer.map(|before| roll.timers.remove(&(before, address)));
            state.timer = timer;
            roll.timers.extend(timer.map(|at| ((at, address), Arc::downgrade(task))));
            needs_watcher |=
                timer.is_some() && roll.timers.keys().next().map(|(at, _)| *at) == timer;
        }
        if is_due {
            needs_watcher |= roll.due.is_empty();
            roll.due.push(task.clone());
        }
        if id.is_some() && !is_stale && !self.is_pushed() {
            needs_watcher |= !std::mem::replace(&mut roll.has_new_work, true);
        }
        roll.is_polling |= is_stale;
        // A watcher also ends with the runtime that it was spawned on.
        if id.is_some() && roll.watcher.as_ref().is_none_or(AbortHandle::is_finished) {
            roll.watcher = Some(tokio::spawn(watcher::watch(self.clone())).abort_handle());
        }
        drop(roll);
        if needs_watcher {
            self.attention.0.notify_one();
        }
    }
}
