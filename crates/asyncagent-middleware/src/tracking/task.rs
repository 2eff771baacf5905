use std::{
    borrow::Borrow,
    sync::{Arc, Weak, atomic::AtomicU32},
    time::Duration,
};

use asyncagent_core::{AsyncSubAgent, ClientError, TaskId, TaskRecord, Uuid, check_each};
use futures::{FutureExt, StreamExt, future::join_all, stream};
use parking_lot::Mutex;
use tokio::{
    sync::Notify,
    time::{Instant, timeout_at},
};

use super::{Snapshot, deployment::Link, knowledge::Knowledge};

/// One tracked task.
pub struct Task {
    pub id: TaskId,
    /// `None` if its subagent is no longer configured.
    pub spec: Option<Arc<AsyncSubAgent>>,
    pub(super) link: Arc<Link>,
    /// Held by whatever changes the task on its server, so that changes land in order.
    pub(super) changing: tokio::sync::Mutex<()>,
    pub(super) knowledge: Mutex<Knowledge>,
    /// How often the watcher has swept since a conversation last asked about it.
    pub(super) idle_sweeps: AtomicU32,
    /// The run whose deadline has a timer.
    pub(super) timed: Mutex<Option<Uuid>>,
    pub(super) pauses: Arc<()>,
    waiters: Mutex<Vec<Weak<Notify>>>,
}

impl Task {
    pub(super) fn new(
        record: &TaskRecord,
        spec: Option<&Arc<AsyncSubAgent>>,
        link: Arc<Link>,
    ) -> Self {
        Self {
            id: record.task_id.clone(),
            spec: spec.cloned(),
            link,
            changing: Default::default(),
            knowledge: Mutex::new(Knowledge::new(record.clone())),
            idle_sweeps: 0.into(),
            timed: Mutex::default(),
            pauses: Arc::default(),
            waiters: Mutex::default(),
        }
    }

    pub(super) fn peek<T>(&self, read: impl FnOnce(&Snapshot) -> T) -> T {
        read(&self.knowledge.lock().snapshot)
    }

    /// The watcher sends no follow-up and repeats no cancel while the returned value lives.
    pub fn pause(&self) -> Arc<()> {
        self.pauses.clone()
    }

    pub fn never_seen(&self) -> bool {
        self.knowledge.lock().never_seen()
    }

    pub fn wakes(&self) -> bool {
        self.spec.as_ref().is_none_or(|spec| spec.notify_parent)
    }

    pub(super) fn learn<T>(&self, change: impl FnOnce(&mut Knowledge) -> T) -> T {
        let result = change(&mut self.knowledge.lock());
        self.waiters
            .lock()
            .retain(|waiter| waiter.upgrade().inspect(|waiter| waiter.notify_one()).is_some());
        result
    }

    /// Stops tracking the task if `record` leaves nothing to follow. Should the host never save
    /// that record, the task is simply tracked again.
    pub fn release(&self, record: &TaskRecord) {
        if !record.is_open() {
            self.link.forget(&self.id);
        }
    }
}

/// A task as one copy of its conversation sees it. Copies differ in what they have been told.
#[derive(Clone)]
pub struct Tracked {
    pub(super) task: Arc<Task>,
    pub saved: TaskRecord,
}

impl Tracked {
    pub fn snapshot(&self) -> Snapshot {
        self.read(Snapshot::clone)
    }

    pub fn read<T>(&self, read: impl FnOnce(&Snapshot) -> T) -> T {
        let mut knowledge = self.task.knowledge.lock();
        knowledge.absorb(&self.saved);
        read(&knowledge.snapshot)
    }
}

impl std::ops::Deref for Tracked {
    type Target = Arc<Task>;

    fn deref(&self) -> &Arc<Task> {
        &self.task
    }
}

impl Borrow<Arc<Task>> for Tracked {
    fn borrow(&self) -> &Arc<Task> {
        &self.task
    }
}

/// Waits for news of any of a set of tasks.
pub struct Waiter(Arc<Notify>);

impl Waiter {
    pub fn on(tasks: &[Tracked]) -> Self {
        let signal = Arc::new(Notify::new());
        for task in tasks {
            let mut waiters = task.waiters.lock();
            waiters.retain(|waiter| waiter.strong_count() > 0);
            waiters.push(Arc::downgrade(&signal));
        }
        Self(signal)
    }

    pub async fn changed(&self) {
        self.0.notified().await;
    }
}

/// Asks the servers about these tasks' open runs, and the run `also`, in one batch a server.
pub async fn refresh(tasks: &[impl Borrow<Arc<Task>>], also: Option<Uuid>, limit: Duration) {
    look(tasks, also, limit).await;
    for task in tasks
        .iter()
        .map(Borrow::borrow)
        .filter(|task| task.peek(|snapshot| snapshot.stale.is_some()))
    {
        task.link.look_at(task.id.clone());
    }
}

/// The same for the watcher, which tries again by itself.
pub(super) async fn look(tasks: &[impl Borrow<Arc<Task>>], also: Option<Uuid>, limit: Duration) {
    let mut servers: Vec<Vec<&Arc<Task>>> = Vec::new();
    for task in tasks {
        let task: &Arc<Task> = task.borrow();
        match servers.iter_mut().find(|batch| Arc::ptr_eq(&batch[0].link, &task.link)) {
            Some(batch) => batch.push(task),
            None => servers.push(vec![task]),
        }
    }
    join_all(servers.into_iter().map(|batch| refresh_on_one_server(batch, also, limit))).await;
}

async fn refresh_on_one_server(mut tasks: Vec<&Arc<Task>>, also: Option<Uuid>, limit: Duration) {
    let deadline = Instant::now() + limit;
    while let Some(link) = tasks.first().map(|task| task.link.clone()) {
        let mut probes = Vec::with_capacity(tasks.len());
        for task in tasks.drain(..) {
            probes.extend(task.knowledge.lock().probes(also).map(|probe| (task, probe)));
        }
        if probes.is_empty() {
            return;
        }
        let (exact, rough): (Vec<_>, Vec<_>) = probes.iter().partition(|(_, probe)| probe.exact);
        let [exact_runs, rough_runs] = [&exact, &rough]
            .map(|probes| probes.iter().map(|(_, probe)| probe.task.clone()).collect::<Vec<_>>());
        let mut unanswered: Vec<_> = exact.iter().chain(&rough).map(|probe| Some(*probe)).collect();
        let one_by_one = match &exact_runs[..] {
            [] => stream::empty().boxed(),
            [run] => link.client.check(run).map(|answer| (0, answer)).into_stream().boxed(),
            runs => check_each(runs.iter().map(|run| link.client.check(run)).collect()),
        };
        let together = if rough.is_empty() {
            stream::empty().boxed()
        } else {
            link.client.check_batch(&rough_runs)
        };
        let mut answers = stream::select(
            one_by_one,
            together.map(|(place, answer)| (exact_runs.len() + place, answer)),
        );

        // Each answer counts as it comes, so that a slow one costs only itself.
        let take_answers = async {
            while let Some((place, answer)) = answers.next().await {
                if let Some((task, probe)) = unanswered.get_mut(place).and_then(Option::take)
                    && task.learn(|knowledge| knowledge.observe(probe, answer))
                {
                    tasks.push(task);
                }
            }
        };
        let _ = timeout_at(deadline, take_answers).await;
        for (task, probe) in unanswered.into_iter().flatten() {
            let late = ClientError::Unreachable(format!("no answer in {limit:?}"));
            task.learn(|knowledge| knowledge.observe(probe, Err(late)));
        }
    }
}
