//! Which tasks a history shows, kept up to date at the cost of its new messages alone.

use asyncagent_core::{Message, Stamp, TaskId, TaskRecord, TaskState};
use foldhash::HashSet;

/// A host may edit its messages. So each call checks that the first and the last which showed a
/// task still do, and this many of the others in turn.
const SAMPLE: usize = 8;

#[derive(Debug, Default)]
pub struct Shown {
    ids: HashSet<TaskId>,
    scanned: usize,
    /// The places of the messages that show tasks, each with the first task there.
    witnesses: Vec<(usize, TaskId)>,
    next_sample: usize,
    /// The task state in which every live task was shown.
    all_shown: Option<Stamp>,
}

impl Shown {
    /// Takes in the history. `ids_in` gives up to that many of the tasks that a message shows.
    pub fn scan(&mut self, messages: &[Message], ids_in: &impl Fn(&Message, usize) -> Vec<TaskId>) {
        let (count, from) = (self.witnesses.len(), self.next_sample);
        self.next_sample = (from + SAMPLE) % count.max(1);
        let sample =
            self.witnesses[from.min(count)..].iter().chain(&self.witnesses).take(SAMPLE.min(count));
        let mut sample = sample.chain(self.witnesses.first()).chain(self.witnesses.last());
        if messages.len() < self.scanned
            || sample.any(|(place, id)| ids_in(&messages[*place], 1).first() != Some(id))
        {
            *self = Self::default();
        }
        for (place, message) in messages.iter().enumerate().skip(self.scanned) {
            let ids = ids_in(message, usize::MAX);
            self.witnesses.extend(ids.first().map(|id| (place, id.clone())));
            self.ids.extend(ids);
        }
        self.scanned = messages.len();
    }

    pub fn contains(&self, id: &TaskId) -> bool {
        self.ids.contains(id)
    }

    /// The live tasks that the scanned history doesn't show.
    pub fn hidden<'a>(&mut self, tasks: &'a TaskState) -> Vec<&'a TaskRecord> {
        let is_hidden = |record: &&TaskRecord| record.is_live() && !self.contains(&record.task_id);
        let changed = self.all_shown.and_then(|stamp| tasks.changed_since(stamp));
        if changed.is_some_and(|mut changed| !changed.any(|record| is_hidden(&record))) {
            self.all_shown = Some(tasks.stamp());
            return Vec::new();
        }
        let hidden: Vec<_> = tasks.open().filter(is_hidden).collect();
        self.all_shown = hidden.is_empty().then(|| tasks.stamp());
        hidden
    }
}
