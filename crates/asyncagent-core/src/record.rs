//! What a supervisor remembers of one task.
//!
//! The tools of one turn run side by side on the same old state, so the last write can't win.
//! Every field only moves up some order, and merging takes the greater of each. That makes
//! merging commutative, associative and idempotent.

use std::{cmp, collections::BTreeSet, num::NonZeroU32, sync::Arc};

use jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::{
    Protocol, RunId, Status, TaskId, TaskRef, ThreadId, UpdateStrategy, Usage,
    follow_ups::FollowUps,
};

/// Where a task runs. It is saved so that an edited spec can't send a call to another server.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum Location {
    /// On the supervisor's own deployment.
    InProcess,
    /// On a server.
    Remote {
        /// The server's base URL.
        url: String,
        /// Its dialect.
        protocol: Protocol,
    },
    /// Behind the subagent's own client.
    Custom,
}

/// The facts about a task that are fixed at its launch.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Origin {
    /// When it was launched.
    pub created_at: Timestamp,
    /// Its id.
    pub task_id: TaskId,
    /// Its thread.
    pub thread_id: ThreadId,
    /// The subagent's name.
    pub agent_name: Arc<str>,
    /// The graph that does the work.
    pub graph_id: Arc<str>,
    /// What it was asked to do.
    pub description: Arc<str>,
    /// The JSON of the structured input that it was given.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub input: Option<Arc<str>>,
    /// Where it runs.
    pub location: Location,
    /// Whether it was found on its server, which gives only the start of its description.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_adopted: bool,
}

/// What a supervisor remembers of one run.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct RunRecord {
    /// Its place among the task's runs, from 0.
    pub number: u32,
    /// The key of the request that makes it.
    pub key: Uuid,
    /// Its id, once a server has confirmed it.
    pub run_id: Option<RunId>,
    /// Its last known status.
    pub status: Status,
    /// When the supervisor asked for it or, if it was queued here, sent it.
    pub requested_at: Timestamp,
    /// When that status was seen.
    pub observed_at: Timestamp,
    /// A follow-up that is still to be sent, and what to do about the run before it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub unsent: Option<(UpdateStrategy, Arc<str>)>,
    /// Whether the supervisor asked for it to stop.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub cancel_requested: bool,
    /// Whether a later run took over, leaving nothing to tell.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub superseded: bool,
    /// Whether the model has been told how it ended.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub reported: bool,
    /// Whether it took the answer to a question, and no instruction.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_answer: bool,
    /// Whether it has put a question to the model, which an update would answer.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub asks_supervisor: bool,
    /// The ids of its questions that the model has been told of.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub reported_questions: BTreeSet<String>,
    /// How many notes it has sent.
    #[serde(default, skip_serializing_if = "is_zero")]
    pub notes: usize,
    /// How many of them the model has been told.
    #[serde(default, skip_serializing_if = "is_zero")]
    pub reported_notes: usize,
    /// How many failures in a row the model answered to get to this run.
    #[serde(default, skip_serializing_if = "is_zero")]
    pub failures_before: usize,
    /// The tokens that its task had taken when it ended.
    #[serde(default, skip_serializing_if = "Usage::is_zero")]
    pub usage: Usage,
}

fn is_zero(count: &usize) -> bool {
    *count == 0
}

impl RunRecord {
    /// A pending run that no server has confirmed.
    pub fn new(number: u32, key: Uuid, now: Timestamp) -> Self {
        Self {
            number,
            key,
            run_id: None,
            status: Status::Pending,
            requested_at: now,
            observed_at: now,
            unsent: None,
            cancel_requested: false,
            superseded: false,
            reported: false,
            is_answer: false,
            asks_supervisor: false,
            reported_questions: BTreeSet::new(),
            notes: 0,
            reported_notes: 0,
            failures_before: 0,
            usage: Usage::default(),
        }
    }

    /// Notes a newly seen status. A terminal one is final.
    pub fn observe(&mut self, status: Status, now: Timestamp) {
        if !self.status.is_terminal() {
            // A newer look must win the merge even if the clock stepped back.
            let next = self.observed_at.checked_add(SignedDuration::from_nanos(1));
            self.observed_at = now.max(next.unwrap_or(now));
            self.status = status;
            self.drop_spent_input();
        }
    }

    /// Whether the run is live, or has an end or a note that the model doesn't know of.
    pub fn is_open(&self) -> bool {
        self.owes_outcome() || self.reported_notes < self.notes
    }

    /// Whether the model is still to be told how it ends.
    pub fn owes_outcome(&self) -> bool {
        !(self.status.is_terminal() && (self.reported || self.superseded))
    }

    fn came_to_nothing(&self) -> bool {
        match self.status {
            Status::Cancelled => self.cancel_requested,
            Status::Error => self.run_id.is_none(),
            _ => false,
        }
    }

    fn drop_spent_input(&mut self) {
        if self.run_id.is_some() || !self.owes_outcome() {
            self.unsent = None;
        }
    }

    fn merge(&mut self, other: &Self) {
        let rank = |run: &Self| (run.status.is_terminal(), run.observed_at, run.status.clone());
        if rank(other) > rank(self) {
            self.status = other.status.clone();
            self.observed_at = other.observed_at;
        }
        self.number = self.number.max(other.number);
        self.is_answer |= other.is_answer;
        self.asks_supervisor |= other.asks_supervisor;
        self.requested_at = self.requested_at.max(other.requested_at);
        self.run_id = cmp::max(&self.run_id, &other.run_id).clone();
        self.unsent = cmp::max(&self.unsent, &other.unsent).clone();
        self.usage = self.usage.max(other.usage);
        self.notes = self.notes.max(other.notes);
        self.reported_notes = self.reported_notes.max(other.reported_notes);
        self.failures_before = self.failures_before.max(other.failures_before);
        self.cancel_requested |= other.cancel_requested;
        self.superseded |= other.superseded;
        self.reported |= other.reported;
        self.reported_questions.extend(other.reported_questions.iter().cloned());
        self.drop_spent_input();
    }
}

/// One task: its [`Origin`], which it dereferences to, and its runs.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(into = "Saved", try_from = "Saved")]
pub struct TaskRecord {
    origin: Arc<Origin>,
    /// Never empty, and ordered by number, then key. Clones share it until one changes.
    runs: Arc<Vec<RunRecord>>,
    /// The runs between the first and this number were closed, and are forgotten.
    first_kept: u32,
    follow_ups: FollowUps,
}

/// How many of its latest runs a record keeps at least. Each answer or update is a run.
const KEPT_RUNS: usize = 16;

impl TaskRecord {
    /// A task with its first run.
    pub fn new(origin: Origin, mut run: RunRecord) -> Self {
        run.drop_spent_input();
        Self {
            origin: Arc::new(origin),
            runs: Arc::new(vec![run]),
            first_kept: 0,
            follow_ups: FollowUps::default(),
        }
    }

    /// Its runs, oldest first. Of many, it keeps the first, the open ones and the latest 16.
    pub fn runs(&self) -> &[RunRecord] {
        &self.runs
    }

    /// The number of the first run after those that it has forgotten, or 0 if it has them all.
    pub fn first_kept(&self) -> u32 {
        self.first_kept
    }

    /// The run made for this key.
    pub fn run(&self, key: Uuid) -> Option<&RunRecord> {
        self.runs.iter().rfind(|run| run.key == key)
    }

    /// The newest run, leaving aside follow-ups that came to nothing and are dealt with.
    pub fn latest(&self) -> &RunRecord {
        let void = |run: &RunRecord| {
            run.run_id.is_none()
                && (run.superseded || (run.reported && run.status == Status::Error))
        };
        self.runs.iter().rfind(|run| !void(run)).unwrap_or(&self.runs[0])
    }

    /// The newest run's status.
    pub fn status(&self) -> &Status {
        &self.latest().status
    }

    /// The newest run that a server has confirmed.
    pub fn run_id(&self) -> Option<&RunId> {
        self.runs.iter().rev().find_map(|run| run.run_id.as_ref())
    }

    /// What a client needs to reach one of its runs.
    pub fn reference(&self, run_id: &RunId) -> TaskRef {
        TaskRef {
            task_id: self.task_id.clone(),
            thread_id: self.thread_id.clone(),
            run_id: run_id.clone(),
        }
    }

    /// The tokens that it had taken, with its own tasks, when its last run ended.
    pub fn usage(&self) -> Usage {
        self.runs.iter().map(|run| run.usage).max().unwrap_or_default()
    }

    /// Keeps the text of the follow-up with this key, in case its server forgets the task.
    pub fn remember(&mut self, key: Uuid, text: &str) {
        let is_known = self.follow_ups.iter().any(|(_, known, _)| *known == key);
        if let Some(number) = self.run(key).filter(|_| !is_known).map(|run| run.number) {
            self.follow_ups.extend([(number, key, text.into())]);
        }
    }

    /// Has its first run carry instructions that an earlier task got as follow-ups.
    pub fn inherit(&mut self, follow_ups: &[Arc<str>]) {
        let keys = (0..).map(Uuid::from_u128);
        self.follow_ups.extend(keys.zip(follow_ups).map(|(key, text)| (0, key, text.clone())));
    }

    /// What it was told after its description, in order, but for what was cancelled or never sent.
    /// `None` if not all is known: it came to over 128 KiB, or somebody else gave some of it.
    pub fn follow_ups(&self) -> Option<Vec<Arc<str>>> {
        let mut follow_ups = self.follow_ups.clone();
        follow_ups.strike(|key| self.run(key).is_some_and(RunRecord::came_to_nothing));
        let is_known = |run: &RunRecord| {
            run.is_answer
                || run.came_to_nothing()
                || follow_ups.iter().any(|(_, key, _)| *key == run.key)
        };
        let are_known = !self.is_adopted && self.runs[1..].iter().all(is_known);
        (follow_ups.is_whole() && are_known).then(|| follow_ups.standing())
    }

    /// When its status was last seen.
    pub fn last_checked_at(&self) -> Timestamp {
        self.runs.iter().map(|run| run.observed_at).fold(self.created_at, cmp::max)
    }

    /// When it was last given an instruction.
    pub fn last_updated_at(&self) -> Timestamp {
        self.latest().requested_at
    }

    /// Whether any run has yet to end.
    pub fn is_live(&self) -> bool {
        self.runs.iter().rev().any(|run| !run.status.is_terminal())
    }

    /// Whether any run is live, or ended without the model knowing.
    pub fn is_open(&self) -> bool {
        self.runs.iter().rev().any(RunRecord::is_open)
    }

    /// Changes the run with this key, if there is one.
    pub fn edit(&mut self, key: Uuid, change: impl FnOnce(&mut RunRecord)) {
        if let Some(run) = Arc::make_mut(&mut self.runs).iter_mut().rfind(|run| run.key == key) {
            change(run);
            run.drop_spent_input();
        }
    }

    /// Marks the live runs that `doomed` picks as ones to stop.
    pub fn request_cancel(&mut self, doomed: impl Fn(&RunRecord) -> bool) {
        for run in Arc::make_mut(&mut self.runs) {
            run.cancel_requested |= !run.status.is_terminal() && doomed(run);
        }
    }

    /// Whether they say the same, but for when the runs were last seen.
    pub fn agrees_with(&self, other: &Self) -> bool {
        let agree = |(ours, theirs): (&RunRecord, &RunRecord)| {
            RunRecord { observed_at: theirs.observed_at, ..ours.clone() } == *theirs
        };
        self.follow_ups == other.follow_ups
            && self.runs.len() == other.runs.len()
            && self.runs.iter().zip(&*other.runs).all(agree)
    }

    /// Forgets what the model has been told, keeping what the server said.
    pub fn clear_reports(&mut self) {
        let is_untold = |run: &RunRecord| {
            !run.reported && run.reported_notes == 0 && run.reported_questions.is_empty()
        };
        if self.runs.iter().all(is_untold) {
            return;
        }
        for run in Arc::make_mut(&mut self.runs) {
            (run.reported, run.reported_notes) = (false, 0);
            run.reported_questions.clear();
        }
    }

    /// Adds a run, or what this says of a known one.
    pub fn merge_run(&mut self, run: &RunRecord) {
        let place = |run: &RunRecord| (run.number, run.key);
        let runs = Arc::make_mut(&mut self.runs);
        if let Ok(known) = runs.binary_search_by_key(&place(run), place) {
            return runs[known].merge(run);
        }
        match runs.iter_mut().find(|known| known.key == run.key) {
            Some(known) => known.merge(run),
            None if (1..self.first_kept).contains(&run.number) => {}
            None => {
                let mut run = run.clone();
                run.drop_spent_input();
                runs.push(run);
            }
        }
        runs.sort_by_key(place);
    }

    /// Takes in all that another record of the same task knows.
    pub fn merge(&mut self, other: &Self) {
        if !Arc::ptr_eq(&self.origin, &other.origin) && other.origin < self.origin {
            self.origin = other.origin.clone();
        }
        if self.runs != other.runs {
            other.runs.iter().for_each(|run| self.merge_run(run));
        }
        if self.follow_ups != other.follow_ups {
            self.follow_ups.extend(other.follow_ups.iter().cloned());
        }
        self.forget_before(other.first_kept);
        if self.runs.len() > 2 * KEPT_RUNS {
            let closed = self.runs.iter().take_while(|run| !run.is_open()).count();
            let last_sent = self.runs.iter().rposition(|run| run.run_id.is_some()).unwrap_or(0);
            self.forget_before(
                self.runs[closed.min(last_sent).min(self.runs.len() - KEPT_RUNS)].number,
            );
        }
    }

    fn forget_before(&mut self, number: u32) {
        if number > self.first_kept.max(1) {
            self.first_kept = number;
            let is_void = |key| self.runs.iter().any(|run| run.key == key && run.came_to_nothing());
            self.follow_ups.strike(is_void);
            Arc::make_mut(&mut self.runs).retain(|run| !(1..number).contains(&run.number));
        }
    }
}

impl std::ops::Deref for TaskRecord {
    type Target = Origin;

    fn deref(&self) -> &Origin {
        &self.origin
    }
}

/// The saved form. The fields between `origin` and `runs` are there for readers of the JSON.
#[derive(Serialize, Deserialize)]
struct Saved {
    #[serde(flatten)]
    origin: Arc<Origin>,
    run_id: Option<RunId>,
    status: Status,
    last_checked_at: Timestamp,
    last_updated_at: Timestamp,
    runs: Vec<RunRecord>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    first_kept_run: Option<NonZeroU32>,
    #[serde(default, skip_serializing_if = "FollowUps::is_empty")]
    follow_ups: FollowUps,
}

impl From<TaskRecord> for Saved {
    fn from(record: TaskRecord) -> Self {
        Self {
            run_id: record.run_id().cloned(),
            status: record.status().clone(),
            last_checked_at: record.last_checked_at(),
            last_updated_at: record.last_updated_at(),
            first_kept_run: NonZeroU32::new(record.first_kept),
            follow_ups: record.follow_ups,
            origin: record.origin,
            runs: Arc::unwrap_or_clone(record.runs),
        }
    }
}

impl TryFrom<Saved> for TaskRecord {
    type Error = String;

    fn try_from(
        Saved { origin, mut runs, first_kept_run, follow_ups, .. }: Saved,
    ) -> Result<Self, String> {
        if runs.is_empty() {
            return Err(format!("the record of task {} has no runs", origin.task_id));
        }
        runs.sort_by_key(|run| (run.number, run.key));
        Ok(Self {
            origin,
            runs: Arc::new(runs),
            first_kept: first_kept_run.map_or(0, u32::from),
            follow_ups,
        })
    }
}
