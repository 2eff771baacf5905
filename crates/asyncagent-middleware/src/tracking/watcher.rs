//! One background task a server: push where the server offers it, else polling that backs off.

use std::{
    sync::{Arc, atomic::Ordering},
    time::Duration,
};

use asyncagent_core::Hint;
use futures::{FutureExt, StreamExt, stream::BoxStream};
use tokio::time::{Instant, sleep_until};

use super::{LOOK_LIMIT, Task, deployment::Link, looking, task::look};

const FIRST_POLL: Duration = Duration::from_millis(100);
const SLOWEST_POLL: Duration = Duration::from_secs(2);
/// A background look may take longer than a tool's.
const BATCH_LIMIT: Duration = Duration::from_secs(20);
/// A task that no conversation has asked about for this many sweeps is dropped until one does.
const UNUSED_LIMIT: u32 = 60;
const SWEEP: Duration = Duration::from_secs(60);

enum Push {
    Disconnected,
    Connected(BoxStream<'static, Hint>),
    NotOffered,
}

impl Push {
    async fn next(&mut self) -> Option<Hint> {
        match self {
            Self::Connected(hints) => hints.next().await,
            _ => std::future::pending().await,
        }
    }
}

pub async fn watch(link: Arc<Link>) {
    let mut push = Push::Disconnected;
    let mut interval = FIRST_POLL;
    let mut poll_at = Some(Instant::now());
    let mut sweep_at = Instant::now() + SWEEP;
    loop {
        let mut everything = false;
        tokio::select! {
            biased;
            () = sleep_until(poll_at.unwrap_or(sweep_at)), if poll_at.is_some() => {
                (everything, poll_at) = (true, None);
                interval = (interval * 3 / 2).min(SLOWEST_POLL);
                if matches!(push, Push::Disconnected) {
                    push = match looking(LOOK_LIMIT, link.client.watch()).await {
                        Ok(Some(hints)) => Push::Connected(hints),
                        Ok(None) => Push::NotOffered,
                        Err(_) => Push::Disconnected,
                    };
                }
            }
            () = sleep_until(sweep_at) => {
                if !sweep(&link) {
                    return;
                }
                sweep_at = Instant::now() + SWEEP;
            }
            () = link.attention.notified() => {
                // New work is likeliest to end soon.
                interval = FIRST_POLL;
                poll_at = poll_at.map(|at| at.min(Instant::now() + interval));
            }
            hint = push.next() => take_hints(&link, &mut push, hint, &mut everything),
        }
        if let Some(hint) = push.next().now_or_never() {
            take_hints(&link, &mut push, hint, &mut everything);
        }

        let began = Instant::now();
        let tasks = take_due(&link, everything);
        look(&tasks, None, BATCH_LIMIT).await;
        let mut again = !matches!(push, Push::Connected(_));
        for task in &tasks {
            again |= task.tend() | task.peek(|snapshot| snapshot.stale.is_some());
        }
        if again {
            // However many tasks there are, polling leaves the server alone most of the time.
            poll_at.get_or_insert(
                Instant::now() + interval.max((began.elapsed() * 4).min(BATCH_LIMIT / 4)),
            );
        }
    }
}

/// Takes this hint and those that are ready behind it, so that they share one batch.
fn take_hints(link: &Link, push: &mut Push, first: Option<Hint>, everything: &mut bool) {
    let mut next = Some(first);
    while let Some(hint) = next {
        match hint {
            Some(Hint::Task(id)) => drop(link.roll.lock().due.insert(id)),
            Some(Hint::All) => *everything = true,
            None => *push = Push::Disconnected,
        }
        next = push.next().now_or_never();
    }
}

fn take_due(link: &Link, everything: bool) -> Vec<Arc<Task>> {
    let mut roll = link.roll.lock();
    let due = std::mem::take(&mut roll.due);
    let mut tasks: Vec<_> = match everything {
        true => roll.tasks.values().cloned().collect(),
        false => due.iter().filter_map(|id| roll.tasks.get(id).cloned()).collect(),
    };
    drop(roll);
    tasks.sort_unstable_by(|a, b| a.id.cmp(&b.id));
    tasks
}

/// Drops what nobody uses. Returns false, and signs off, if nothing is left.
fn sweep(link: &Link) -> bool {
    let mut roll = link.roll.lock();
    roll.tasks.retain(|_, task| {
        let limit = if task.peek(|snapshot| snapshot.record.is_open()) { UNUSED_LIMIT } else { 1 };
        Arc::strong_count(task) > 1
            || task.idle_sweeps.fetch_add(1, Ordering::Relaxed) < limit
            || task.has_duties()
    });
    if roll.tasks.is_empty() {
        roll.watcher = None;
    }
    !roll.tasks.is_empty()
}
