//! The spans that asked for runs that haven't started.

use std::collections::HashMap;

use asyncagent_core::{RunId, ThreadId};
use parking_lot::Mutex;
use tracing::Span;

use crate::Thread;

#[derive(Default)]
pub struct Causes(Mutex<HashMap<ThreadId, Vec<(RunId, Span)>>>);

impl Causes {
    pub fn insert(&self, thread_id: &ThreadId, run_id: RunId, cause: Span) {
        self.0.lock().entry(thread_id.clone()).or_default().push((run_id, cause));
    }

    /// Takes out the thread's causes whose runs are chosen, and returns one of them.
    pub fn take(&self, thread_id: &ThreadId, chosen: impl Fn(&RunId) -> bool) -> Option<Span> {
        let mut causes = self.0.lock();
        let own = causes.get_mut(thread_id)?;
        let taken: Vec<_> = own.extract_if(.., |(run_id, _)| chosen(run_id)).collect();
        if own.is_empty() {
            causes.remove(thread_id);
        }
        taken.into_iter().next().map(|(_, cause)| cause)
    }

    /// Drops those whose runs no longer wait in the thread.
    pub fn drop_spent(&self, thread_id: &ThreadId, thread: Option<&Thread>) {
        let waits = |run_id: &RunId| {
            let run = thread.and_then(|thread| thread.run(run_id));
            run.is_some_and(|run| run.started_at.is_none() && !run.status.is_terminal())
        };
        self.take(thread_id, |run_id| !waits(run_id));
    }
}
