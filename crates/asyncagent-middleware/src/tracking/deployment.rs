//! The tasks that are tracked on one server.

use std::sync::{Arc, atomic::Ordering};

use asyncagent_core::{AsyncSubAgent, Client, ClientError, Features, TaskId, TaskRecord};
use foldhash::{HashMap, HashSet};
use parking_lot::Mutex;
use tokio::{
    sync::{Notify, OnceCell},
    task::AbortHandle,
};

use super::{LOOK_LIMIT, Task, Tracked, looking, watcher};

/// Owns a server's watcher, which stops when this is dropped.
pub struct Deployment(Arc<Link>);

/// What the watcher and the tasks share.
pub struct Link {
    pub client: Arc<dyn Client>,
    features: OnceCell<Features>,
    pub roll: Mutex<Roll>,
    pub attention: Notify,
}

#[derive(Default)]
pub struct Roll {
    pub tasks: HashMap<TaskId, Arc<Task>>,
    /// The tasks to look at next.
    pub due: HashSet<TaskId>,
    pub watcher: Option<AbortHandle>,
    closed: bool,
}

impl Deployment {
    pub fn new(client: Arc<dyn Client>) -> Arc<Self> {
        let link = Link {
            client,
            features: OnceCell::new(),
            roll: Mutex::default(),
            attention: Notify::new(),
        };
        Arc::new(Self(Arc::new(link)))
    }

    pub fn client(&self) -> &Arc<dyn Client> {
        &self.0.client
    }

    /// The task for this record, which is watched from now on if it is open.
    pub fn track(&self, record: &TaskRecord, spec: Option<&Arc<AsyncSubAgent>>) -> Tracked {
        Tracked { task: self.task(record, spec), saved: record.clone() }
    }

    fn task(&self, record: &TaskRecord, spec: Option<&Arc<AsyncSubAgent>>) -> Arc<Task> {
        let mut roll = self.0.roll.lock();
        if let Some(task) = roll.tasks.get(&record.task_id).cloned() {
            self.0.ensure_watcher(&mut roll);
            drop(roll);
            task.knowledge.lock().absorb(record);
            task.idle_sweeps.store(0, Ordering::Relaxed);
            return task;
        }
        drop(roll);
        let task = Arc::new(Task::new(record, spec, self.0.clone()));
        if record.is_open() {
            task.watch();
        }
        task
    }
}

impl Drop for Deployment {
    fn drop(&mut self) {
        let roll =
            std::mem::replace(&mut *self.0.roll.lock(), Roll { closed: true, ..Roll::default() });
        roll.watcher.iter().for_each(AbortHandle::abort);
    }
}

impl Link {
    pub async fn features(&self) -> Result<Features, ClientError> {
        self.features.get_or_try_init(|| looking(LOOK_LIMIT, self.client.features())).await.copied()
    }

    /// Whether the server is known to stop runs at their timeouts.
    pub fn keeps_deadlines(&self) -> bool {
        self.features.get().is_some_and(|features| features.deadlines)
    }

    pub fn forget(&self, id: &TaskId) {
        self.roll.lock().tasks.remove(id);
    }

    /// Has the watcher look at a task, if it is tracked.
    pub fn look_at(&self, id: TaskId) {
        let mut roll = self.roll.lock();
        if roll.tasks.contains_key(&id) {
            roll.due.insert(id);
            self.attention.notify_one();
        }
    }

    fn ensure_watcher(self: &Arc<Self>, roll: &mut Roll) {
        // A watcher also ends with the runtime that it was spawned on.
        if roll.watcher.as_ref().is_none_or(AbortHandle::is_finished) {
            roll.watcher = Some(tokio::spawn(watcher::watch(self.clone())).abort_handle());
        }
    }
}

impl Task {
    /// Keeps the task tracked, and has the watcher look at it.
    pub fn watch(self: &Arc<Self>) {
        let mut roll = self.link.roll.lock();
        if !roll.closed {
            roll.tasks.insert(self.id.clone(), self.clone());
            roll.due.insert(self.id.clone());
            self.link.ensure_watcher(&mut roll);
            self.link.attention.notify_one();
        }
    }
}
