//! One conversation's records, joined to their machines.

use std::{
    collections::BTreeMap,
    slice,
    sync::{Arc, OnceLock},
};

use asyncagent_core::{Location, RunRequest, TaskId, TaskRecord, Uuid};
use foldhash::HashMap;
use parking_lot::Mutex;

use super::{Supervisor, TaskError};
use crate::{
    conversation::Conversation,
    driver::{Board, LOOK_LIMIT, Task, TaskView, look},
    machine::{Event, Machine},
};

/// One conversation's tasks, for plain Rust: see [`Middleware::manage`](crate::Middleware::manage).
///
/// Its calls can run side by side. What they changed is in the conversation once this is dropped,
/// even after an error. None uses up an outcome: the conversation's model still hears of each.
pub struct TaskManager<'a> {
    pub(crate) supervisor: &'a Supervisor,
    conversation: Held<'a>,
    board: OnceLock<Arc<Board>>,
    changed: Mutex<BTreeMap<TaskId, TaskRecord>>,
    /// How many tasks it has ever made live. Locked while one is counted.
    pub(super) admitted: tokio::sync::Mutex<usize>,
    /// By subagent, how many of those have no live record yet.
    pub(super) under_way: Mutex<HashMap<String, usize>>,
}

pub enum Held<'a> {
    /// The caller takes the changes, as commands.
    Shared(&'a Conversation),
    Exclusive(&'a mut Conversation),
}

impl<'a> TaskManager<'a> {
    pub(crate) fn new(supervisor: &'a Supervisor, conversation: Held<'a>) -> Self {
        Self {
            supervisor,
            conversation,
            board: OnceLock::new(),
            changed: Mutex::default(),
            admitted: 0.into(),
            under_way: Mutex::default(),
        }
    }

    /// Asks the task's server how it is doing. One that can't be reached makes the view stale.
    pub async fn check(&self, task_id: &str) -> Result<TaskView, TaskError> {
        Ok(self.noted(self.inspect(&self.known(task_id)?, None).await.1))
    }

    /// Every task, oldest first, with the open ones refreshed.
    pub async fn list(&self) -> Vec<TaskView> {
        let mut records = self.with_changes(self.conversation().tasks.iter());
        records.sort_by(|a, b| a.task_id.cmp(&b.task_id));
        let (open, closed): (Vec<_>, Vec<_>) = records.into_iter().partition(TaskRecord::is_open);
        let tasks: Vec<_> = open.iter().map(|record| self.task(record)).collect();
        look(&tasks, false, LOOK_LIMIT).await;
        let open = tasks.iter().zip(&open).map(|(task, record)| task.view(Some(record)));
        let mut views: Vec<_> = open.chain(closed.into_iter().map(TaskView::of)).collect();
        views.sort_by(|a, b| (a.record.created_at, a.id()).cmp(&(b.record.created_at, b.id())));
        views
    }

    /// Keeps what is known of a task's outcomes and notes from the model. Its result stays readable.
    ///
    /// A program with no model calls this for each task that it is done with, which frees the
    /// task's memory.
    pub async fn dismiss(&self, task_id: &str) -> Result<(), TaskError> {
        let (task, mut view) = self.inspect(&self.known(task_id)?, None).await;
        view.tell_notes(&mut { usize::MAX });
        view.tell(|_| true);
        task.hand_over(&self.noted(view).record, false);
        Ok(())
    }

    pub(crate) fn conversation(&self) -> &Conversation {
        match &self.conversation {
            Held::Shared(conversation) => conversation,
            Held::Exclusive(conversation) => conversation,
        }
    }

    /// A task of this conversation, as of now. Any other conversation's is unknown here.
    pub(crate) fn record(&self, id: &str) -> Option<TaskRecord> {
        self.changed.lock().get(id).or(self.conversation().tasks.get(id)).cloned()
    }

    pub(super) fn known(&self, id: &str) -> Result<TaskRecord, TaskError> {
        self.record(id.trim()).ok_or_else(|| TaskError::Unknown(id.into()))
    }

    /// The given saved records as of now, and any others that have changed.
    pub(crate) fn with_changes<'r>(
        &self,
        saved: impl Iterator<Item = &'r TaskRecord>,
    ) -> Vec<TaskRecord> {
        let changed = self.changed.lock();
        let mut records: Vec<_> = changed.values().cloned().collect();
        records.extend(saved.filter(|record| !changed.contains_key(&record.task_id)).cloned());
        records
    }

    pub(crate) fn changes(&self) -> Vec<TaskRecord> {
        self.with_changes(std::iter::empty())
    }

    /// The changed records, but for those that differ only in when they were last seen.
    pub(crate) fn unsaved(&self) -> Vec<TaskRecord> {
        let (mut changes, saved) = (self.changes(), &self.conversation().tasks);
        changes.retain(|record| {
            saved.get(record.task_id.as_str()).is_none_or(|saved| !record.agrees_with(saved))
        });
        changes
    }

    pub(crate) fn note(&self, record: &TaskRecord) {
        let mut changed = self.changed.lock();
        changed
            .entry(record.task_id.clone())
            .and_modify(|known| known.merge(record))
            .or_insert_with(|| record.clone());
    }

    pub(super) fn noted(&self, view: TaskView) -> TaskView {
        self.note(&view.record);
        view
    }

    /// The conversation's machines, once they have taken in its records.
    pub(crate) fn board(&self) -> &Arc<Board> {
        self.board.get_or_init(|| {
            let board = self.supervisor.boards.of(&self.conversation().id);
            board.sync(&self.conversation().tasks, |saved| {
                let record = self.record(saved.task_id.as_str());
                self.machine_for(&board, saved).absorb(record.as_ref().unwrap_or(saved));
            });
            board
        })
    }

    fn machine_for(&self, board: &Arc<Board>, record: &TaskRecord) -> Arc<Task> {
        let subagents = &self.supervisor.subagents;
        board.get_or_add(record.runs()[0].key, || {
            let spec = subagents.named(&record.agent_name).map(|subagent| subagent.spec.clone());
            (Machine::new(record.clone(), spec), subagents.link_to(record))
        })
    }

    pub(crate) fn task(&self, record: &TaskRecord) -> Arc<Task> {
        self.board().get(record.runs()[0].key).unwrap_or_else(|| {
            let task = self.machine_for(self.board(), record);
            // What the model is told in this turn counts only once it is saved.
            task.absorb(self.conversation().tasks.get(record.task_id.as_str()).unwrap_or(record));
            task
        })
    }

    /// Looks at a task closely, and fetches the outcome of this run, or else of its latest.
    pub(crate) async fn inspect(
        &self,
        record: &TaskRecord,
        run: Option<Uuid>,
    ) -> (Arc<Task>, TaskView) {
        let task = self.task(record);
        task.handle(Event::Reread(run.unwrap_or(record.latest().key)));
        look(slice::from_ref(&task), true, LOOK_LIMIT).await;
        let view = task.view(Some(record));
        (task, view)
    }

    /// Adds what only this deployment may see.
    pub(super) fn with_context(&self, mut request: RunRequest, location: &Location) -> RunRequest {
        if *location == Location::InProcess {
            request.context = self.conversation().context.clone();
            request.trace = self.conversation().trace.clone();
        }
        request
    }
}

impl Drop for TaskManager<'_> {
    fn drop(&mut self) {
        if let Held::Exclusive(conversation) = &mut self.conversation {
            conversation.tasks.extend(std::mem::take(self.changed.get_mut()).into_values());
        }
    }
}
