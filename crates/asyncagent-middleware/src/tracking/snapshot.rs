//! What is known of one task at one moment, and what of that is news to the model.

use std::{
    sync::{Arc, OnceLock},
    time::Duration,
};

use asyncagent_core::{Observation, RunRecord, Status, TaskRecord, Timestamp, Uuid, clock};

use crate::pages::Pages;

/// A task's record, with what the server last said of its runs.
#[derive(Clone)]
pub struct Snapshot {
    pub record: TaskRecord,
    /// Since when its server hasn't answered, and why.
    pub stale: Option<(Timestamp, Arc<str>)>,
    pub(super) seen: Vec<(Uuid, Arc<Seen>)>,
}

/// An observation, which it dereferences to.
pub struct Seen {
    pub observation: Observation,
    pages: OnceLock<Pages>,
}

impl Seen {
    pub(super) fn new(observation: Observation) -> Arc<Self> {
        Arc::new(Self { observation, pages: OnceLock::new() })
    }

    pub fn pages(&self) -> Option<&Pages> {
        self.result.as_ref().map(|result| self.pages.get_or_init(|| Pages::new(result)))
    }
}

impl std::ops::Deref for Seen {
    type Target = Observation;

    fn deref(&self) -> &Observation {
        &self.observation
    }
}

/// How a run ended, or what it asks.
pub struct Outcome {
    pub key: Uuid,
    pub seen: Arc<Seen>,
}

impl Snapshot {
    pub fn seen(&self, key: Uuid) -> Option<&Arc<Seen>> {
        self.seen.iter().rfind(|(known, _)| *known == key).map(|(_, seen)| seen)
    }

    /// The run's outcome, if it has one and it has been fetched.
    pub fn outcome(&self, run: &RunRecord) -> Option<Outcome> {
        let seen = self
            .seen(run.key)
            .filter(|seen| seen.status == run.status && !seen.status.is_working())?;
        Some(Outcome { key: run.key, seen: seen.clone() })
    }

    /// The outcomes that the model hasn't been told of.
    pub fn news(&self) -> impl Iterator<Item = Outcome> {
        self.record.runs().iter().filter(|run| run.is_open()).filter_map(|run| {
            let outcome = self.outcome(run)?;
            // A question with a follow-up behind it is about to be dropped, and is told as that.
            let asks_anew = || {
                run.key == self.record.latest().key
                    && !run.reported_questions.contains(question_id(&outcome))
            };
            (run.status.is_terminal() || asks_anew()).then_some(outcome)
        })
    }

    /// Notes that the model is being told of this outcome.
    pub fn mark_reported(&mut self, outcome: &Outcome) {
        self.record.edit(outcome.key, |run| match run.status {
            Status::Waiting => drop(run.reported_questions.insert(question_id(outcome).into())),
            _ => run.reported = true,
        });
    }

    /// Whether an outcome may still come without a person's help.
    pub fn is_working(&self) -> bool {
        let unfetched = |run: &RunRecord| run.is_open() && self.outcome(run).is_none();
        self.record.runs().iter().any(|run| run.status.is_working() || unfetched(run))
    }

    pub fn stale_for(&self) -> Duration {
        self.stale
            .as_ref()
            .map_or(Duration::ZERO, |(since, _)| clock::between(*since, clock::now()))
    }
}

fn question_id(outcome: &Outcome) -> &str {
    outcome.seen.question.as_ref().map_or("", |question| &question.id)
}
