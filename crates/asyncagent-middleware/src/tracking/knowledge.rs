//! How observations change one task's record. Nothing here does I/O.

use std::{collections::BTreeMap, time::Duration};

use asyncagent_core::{
    ClientError, Location, Observation, RunId, RunRecord, Status, TaskRecord, TaskRef, Uuid, clock,
};

use super::snapshot::{Seen, Snapshot};

/// One look at one run, as planned before the request is sent.
pub struct Probe {
    pub task: TaskRef,
    /// Whether it needs a check of its own. A batch may take a busy thread for this run at work.
    pub exact: bool,
    key: Uuid,
    order: u64,
    /// Whether a later run had been sent by then.
    followed: bool,
}

/// Whether a held follow-up has been sent.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Fate {
    /// Certainly not.
    Untried,
    /// Perhaps, by a client that can't look it up.
    Untraceable,
}

/// A snapshot, and what only this process knows about the task.
pub struct Knowledge {
    pub snapshot: Snapshot,
    /// The host's record, as it was last taken in.
    absorbed: TaskRecord,
    /// Whether a follow-up is on its way, which must not be taken for somebody else's run.
    pub sending: bool,
    /// What is known of held follow-ups. One that isn't here has to be looked up.
    pub held: BTreeMap<Uuid, Fate>,
    /// The run that is being stopped for passing its deadline, and the text that says so.
    pub overdue: Option<(Uuid, String)>,
    /// Whether the server took the last cancel. Some go on showing a question afterwards.
    pub cancel_taken: bool,
    /// The number of the last look that was planned, that was answered, and that failed.
    planned: u64,
    applied: u64,
    failed: u64,
}

impl Knowledge {
    pub fn new(record: TaskRecord) -> Self {
        // No server can be asked about a run that ended without reaching one.
        let never_sent =
            record.runs().iter().filter(|run| run.run_id.is_none() && run.status.is_terminal());
        let seen = never_sent.map(|run| {
            let what = match &run.unsent {
                Some((_, text)) => text,
                None if run.number == 0 => &*record.description,
                None => "a follow-up",
            };
            let failure =
                Observation::failure(format!("It is unknown whether this was sent: {what}"));
            (run.key, Seen::new(with_status(failure, &run.status)))
        });
        let snapshot = Snapshot { seen: seen.collect(), record: record.clone(), stale: None };
        Self {
            snapshot,
            absorbed: record,
            sending: false,
            held: BTreeMap::new(),
            overdue: None,
            cancel_taken: false,
            planned: 0,
            applied: 0,
            failed: 0,
        }
    }

    pub fn record(&self) -> &TaskRecord {
        &self.snapshot.record
    }

    pub fn never_seen(&self) -> bool {
        self.applied == 0
    }

    pub fn has_fate(&self, key: Uuid, fate: Fate) -> bool {
        self.held.get(&key) == Some(&fate)
    }

    /// Marks those of `record`'s runs that are live as ones to stop.
    pub fn request_cancel(&mut self, record: &TaskRecord) {
        self.cancel_taken = false;
        for run in record.runs() {
            self.edit(run.key, |run| run.cancel_requested |= !run.status.is_terminal());
        }
    }

    /// Takes in the host's record. It alone says what the model has been told.
    pub fn absorb(&mut self, saved: &TaskRecord) {
        if self.absorbed != *saved {
            self.snapshot.record.clear_reports();
            self.snapshot.record.merge(saved);
            self.absorbed = saved.clone();
        }
    }

    /// The runs worth a request: the open ones whose end isn't in hand, and `also`.
    pub fn probes(&mut self, also: Option<Uuid>) -> impl Iterator<Item = Probe> {
        self.planned += 1;
        let (snapshot, order) = (&self.snapshot, self.planned);
        let last_sent = snapshot.record.runs().iter().rposition(|run| run.run_id.is_some());
        let runs = snapshot.record.runs().iter().enumerate().filter(move |(_, run)| {
            let in_hand = run.status.is_terminal() && snapshot.outcome(run).is_some();
            !in_hand && (run.is_open() || also == Some(run.key))
        });
        let probe = move |(place, run): (usize, &RunRecord)| {
            let task = snapshot.record.reference(run.run_id.as_ref()?);
            let followed = Some(place) != last_sent;
            // An in-process batch may not know yet of a follow-up that another node took.
            let is_remote = matches!(snapshot.record.location, Location::Remote { .. });
            Some(Probe {
                task,
                exact: also == Some(run.key)
                    || !run.status.is_working()
                    || (followed && !is_remote),
                key: run.key,
                order,
                followed,
            })
        };
        runs.filter_map(probe)
    }

    /// Takes in an answer. Returns whether it revealed a run that needs a look of its own.
    pub fn observe(&mut self, probe: &Probe, answer: Result<Observation, ClientError>) -> bool {
        // Answers can overtake each other, and the later question has the fresher one.
        if probe.order < self.applied {
            return false;
        }
        let seen = match answer {
            Ok(seen) => seen,
            Err(error @ ClientError::NotFound(_)) if self.is_surely_lost() => {
                Observation::failure(format!("The task is lost: {error}."))
            }
            Err(error) => {
                self.go_stale(&error);
                self.failed = self.failed.max(probe.order);
                return false;
            }
        };
        self.applied = probe.order;
        // One run's answer doesn't make up for another's failure in the same look.
        self.snapshot.stale.take_if(|_| probe.order > self.failed);
        let adopted = seen.next_run.as_ref().is_some_and(|next| self.adopt(probe.key, next));
        if probe.followed && seen.next_run.is_none() {
            // This client answers for a task's latest run only.
            self.close_unseen(probe.key);
        } else {
            self.set(probe.key, seen);
        }
        adopted
    }

    /// A proxy also says "not found" while its server is being replaced.
    fn is_surely_lost(&self) -> bool {
        !matches!(self.record().location, Location::Remote { .. })
            || self.snapshot.stale_for() > Duration::from_secs(20)
    }

    pub fn go_stale(&mut self, why: &ClientError) {
        let since = self.snapshot.stale.take().map_or_else(clock::now, |(since, _)| since);
        self.snapshot.stale = Some((since, why.to_string().into()));
    }

    /// Follows a run that somebody else started on the task, such as a person's answer.
    fn adopt(&mut self, after: Uuid, next: &RunId) -> bool {
        let record = &mut self.snapshot.record;
        let known = record.runs().iter().any(|run| run.run_id.as_ref() == Some(next));
        if self.sending || known || record.latest().key != after {
            return false;
        }
        // Our engine names a run after its key, so a replayed update then finds this record.
        let key = next
            .as_str()
            .parse()
            .unwrap_or_else(|_| Uuid::new_v5(&Uuid::nil(), next.as_str().as_bytes()));
        self.push_run(key, |run| (run.run_id, run.status) = (Some(next.clone()), Status::Running));
        true
    }

    /// A run that was adopted meanwhile keeps its place.
    pub fn push_run(&mut self, key: Uuid, fill: impl FnOnce(&mut RunRecord)) {
        if self.record().run(key).is_some() {
            return;
        }
        let mut run = RunRecord::new(
            self.record().runs().last().map_or(0, |last| last.number.saturating_add(1)),
            key,
            clock::now(),
        );
        fill(&mut run);
        self.snapshot.record.merge_run(&run);
    }

    pub fn edit(&mut self, key: Uuid, change: impl FnOnce(&mut RunRecord)) {
        self.snapshot.record.edit(key, change);
    }

    /// Ends a run that was followed up, when its server can say no more about it.
    pub fn close_unseen(&mut self, key: Uuid) {
        let Some(run) = self.record().run(key) else { return };
        let seen = match &run.status {
            Status::Waiting => self
                .snapshot
                .seen(key)
                .map_or(Observation::new(Status::Waiting), |seen| seen.observation.clone()),
            status if status.is_terminal() => {
                unavailable(status, "a later run has replaced it on the server")
            }
            _ => Observation::new(Status::Cancelled),
        };
        self.set(key, seen);
    }

    /// Records what was seen of a run, in the terms of this task's history.
    pub fn set(&mut self, key: Uuid, mut seen: Observation) {
        let is_final =
            |run: &&RunRecord| run.status.is_terminal() && self.snapshot.outcome(run).is_some();
        let Some(run) = self.record().run(key).filter(|run| !is_final(run)) else { return };
        let later = self.record().runs().iter().filter(|later| later.number > run.number);
        let followed = later.clone().any(|later| later.run_id.is_some());
        let asked = seen.status == Status::Waiting
            || (run.status == Status::Waiting && seen.next_run.is_some());
        let mut superseded = false;

        if run.status.is_terminal() && run.status != seen.status {
            seen = match (&run.status, seen.status == Status::Waiting) {
                (Status::Cancelled | Status::Timeout, _) | (_, true) => {
                    with_status(seen, &run.status)
                }
                _ => unavailable(
                    &run.status,
                    seen.error.as_deref().unwrap_or("the server no longer has it"),
                ),
            };
        } else if seen.answered
            || (asked && (followed || (run.cancel_requested && self.cancel_taken)))
        {
            superseded = seen.answered;
            seen.question = seen.question.or_else(|| self.snapshot.seen(key)?.question.clone());
            seen.status = Status::Cancelled;
        } else if seen.status == Status::Cancelled {
            match self.overdue.as_ref().filter(|(overdue, _)| *overdue == key) {
                Some((_, text)) => {
                    (seen.status, seen.error) = (Status::Timeout, Some(text.clone()))
                }
                None => superseded = later.count() > 0 && !self.has_fate(key, Fate::Untraceable),
            }
        }

        let status = seen.status.clone();
        self.edit(key, |run| {
            run.observe(status, clock::now());
            run.superseded |= superseded;
        });
        if self.snapshot.seen(key).is_none_or(|known| known.observation != seen) {
            self.snapshot.seen.retain(|(known, _)| *known != key);
            self.snapshot.seen.push((key, Seen::new(seen)));
        }
    }

    /// Cancelled follow-ups that were never sent end once the runs before them have.
    pub fn cancel_unsent(&mut self) {
        while let Some(run) = self.record().runs().iter().find(|run| !run.status.is_terminal())
            && let Some((_, text)) = &run.unsent
            && run.cancel_requested
        {
            let mut seen = Observation::new(Status::Cancelled);
            seen.error = self
                .has_fate(run.key, Fate::Untraceable)
                .then(|| format!("It is unknown whether this follow-up had already run: {text}"));
            self.set(run.key, seen);
        }
    }
}

fn with_status(mut seen: Observation, status: &Status) -> Observation {
    seen.status = status.clone();
    seen
}

fn unavailable(status: &Status, why: &str) -> Observation {
    with_status(Observation::failure(format!("Its output is no longer available: {why}")), status)
}
