//! One background task a server. It listens where the server pushes, polls where it doesn't, and
//! keeps the machines' timers. It waits for no look, so one that hangs holds up no other.

use std::{sync::Arc, time::Duration};

use asyncagent_core::clock;
use futures::{FutureExt, StreamExt, future::BoxFuture, stream::FuturesUnordered};
use tokio::time::{Instant, sleep_until};

use super::{LOOK_LIMIT, Link, Task, look, within};
use crate::machine::Event;

const FIRST_POLL: Duration = Duration::from_millis(100);
const SLOWEST_POLL: Duration = Duration::from_secs(2);
/// A background look may take longer than a caller's.
const BATCH_LIMIT: Duration = Duration::from_secs(20);
const SWEEP: Duration = Duration::from_secs(60);
/// A task that no conversation has asked about for this many sweeps is dropped until one does.
const UNUSED_LIMIT: u32 = 60;

/// How a piece of the watcher's work ended.
enum Done {
    Look,
    Poll { took: Duration },
    Connect { is_offered: bool },
}

struct Watcher {
    link: Arc<Link>,
    work: FuturesUnordered<BoxFuture<'static, Done>>,
    interval: Duration,
    poll_at: Option<Instant>,
    sweep_at: Instant,
    /// False while it is connecting, and until the next sweep if the server has no stream.
    may_connect: bool,
}

pub async fn watch(link: Arc<Link>) {
    let (work, now) = (FuturesUnordered::new(), Instant::now());
    let mut watcher = Watcher {
        link,
        work,
        interval: FIRST_POLL,
        poll_at: None,
        sweep_at: now + SWEEP,
        may_connect: true,
    };
    watcher.link.take_hints();
    watcher.connect();
    while watcher.tend() {
        let timer = watcher.link.roll.lock().timers.keys().next().map(|(at, _)| *at);
        let timer = timer.map(|at| Instant::now() + clock::until(at).min(SWEEP));
        let next = watcher.poll_at.into_iter().chain(timer).fold(watcher.sweep_at, Instant::min);
        tokio::select! {
            biased;
            Some(done) = watcher.work.next() => watcher.finish(done),
            () = watcher.link.attention.0.notified() => {}
            () = sleep_until(next) => {}
        }
    }
}

impl Watcher {
    /// Starts whatever is due. Returns false, having signed off, if no task is left.
    fn tend(&mut self) -> bool {
        self.link.take_hints();
        let (now, time) = (Instant::now(), clock::now());
        let mut roll = self.link.roll.lock();
        let later = roll.timers.split_off(&(time, usize::MAX));
        let timers = std::mem::replace(&mut roll.timers, later);
        let mut due = std::mem::take(&mut roll.due);
        if std::mem::take(&mut roll.has_new_work) {
            // New work is likeliest to end soon.
            self.interval = FIRST_POLL;
            self.poll_at = self.poll_at.map(|at| at.min(now + FIRST_POLL));
        }
        if roll.is_polling || !self.link.is_pushed() {
            self.poll_at.get_or_insert(now + self.interval);
        }
        drop(roll);

        let mut timed: Vec<_> =
            timers.into_iter().filter_map(|((at, _), task)| Some((at, task.upgrade()?))).collect();
        timed.sort_by_key(|(at, task)| (*at, task.key));
        timed.iter().for_each(|(_, task)| task.update(|state, _| state.timer = None));
        due.sort_by_key(|task| task.key);
        due.dedup_by(|a, b| Arc::ptr_eq(a, b));
        due.retain(|task| task.read(|machine| machine.wants_look()));
        if !due.is_empty() {
            self.work.push(
                async move { look(&due, false, BATCH_LIMIT).map(|()| Done::Look).await }.boxed(),
            );
        }
        if self.poll_at.take_if(|at| *at <= now).is_some() {
            self.poll();
        }
        self.sweep_at > now || self.sweep()
    }

    fn tasks(&self) -> Vec<Arc<Task>> {
        self.link.roll.lock().tasks.values().cloned().collect()
    }

    fn poll(&mut self) {
        self.link.roll.lock().is_polling = false;
        let (mut tasks, is_pushed) = (self.tasks(), self.link.is_pushed());
        tasks.retain(|task| {
            task.read(|machine| !machine.is_looking() && (!is_pushed || machine.stale().is_some()))
        });
        self.interval = (self.interval * 3 / 2).min(SLOWEST_POLL);
        let began = Instant::now();
        self.poll_at = (!is_pushed).then_some(began + self.interval);
        let round = async move {
            look(&tasks, false, BATCH_LIMIT).await;
            Done::Poll { took: began.elapsed() }
        };
        self.work.push(round.boxed());
        self.connect();
    }

    fn connect(&mut self) {
        if self.link.is_pushed() || !std::mem::take(&mut self.may_connect) {
            return;
        }
        let link = self.link.clone();
        let connect = async move {
            let connected = within(LOOK_LIMIT, link.client.watch()).await;
            let is_offered = !matches!(connected, Ok(None));
            if let Ok(Some(hints)) = connected {
                link.listen(Some(hints));
            }
            Done::Connect { is_offered }
        };
        self.work.push(connect.boxed());
    }

    fn finish(&mut self, done: Done) {
        match done {
            // However many tasks there are, polling leaves the server alone most of the time.
            Done::Poll { took } if took < BATCH_LIMIT => {
                let rested = Instant::now() + (took * 4).min(BATCH_LIMIT / 4);
                self.poll_at = self.poll_at.map(|at| at.max(rested));
            }
            Done::Connect { is_offered } => {
                self.may_connect = is_offered;
                if self.link.is_pushed() {
                    self.tasks().iter().for_each(|task| task.handle(Event::Hint));
                }
            }
            Done::Poll { .. } | Done::Look => {}
        }
    }

    /// Drops the tasks that nobody uses.
    fn sweep(&mut self) -> bool {
        (self.sweep_at, self.may_connect) = (Instant::now() + SWEEP, true);
        for task in self.tasks() {
            // The roll and this loop hold one each.
            let is_held = Arc::strong_count(&task) > 2;
            task.update(|state, _| {
                let is_closed = state.is_closed_by(state.handed.as_ref().or(state.saved.as_ref()));
                let is_needed =
                    is_held || state.machine.has_duties() || !is_closed && task.board.is_awaited();
                state.idle_sweeps = if is_needed { 0 } else { state.idle_sweeps.saturating_add(1) };
                if state.idle_sweeps > if is_closed { 1 } else { UNUSED_LIMIT } {
                    state.idle_sweeps = u32::MAX;
                    task.board.resync();
                }
            });
        }
        let mut roll = self.link.roll.lock();
        if !roll.tasks.is_empty() || !roll.due.is_empty() {
            return true;
        }
        roll.watcher = None;
        drop(roll);
        self.link.listen(None);
        false
    }
}
