//! One task at one moment, and what of that is news to the model.

use std::sync::Arc;

use asyncagent_core::{Observation, Question, RunRecord, Status, TaskId, TaskRecord, Usage, Uuid};

use crate::{machine::Machine, notes::Notes, outcome::Seen};

/// What a note takes in a notice, besides its text.
const NOTE_OVERHEAD: usize = 24;

/// A task, as far as it is known.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct TaskView {
    /// Its record, brought up to date.
    pub record: TaskRecord,
    /// What its server last said of its latest run. A list leaves this out for a task whose end
    /// the model has been told of.
    pub seen: Option<Observation>,
    /// Why its server can't be reached, if it can't.
    pub stale: Option<String>,
    runs: Vec<(Uuid, Arc<Seen>)>,
    notes: Vec<(Uuid, Notes)>,
}

impl TaskView {
    /// As one copy of its conversation sees it. Copies differ in what they have been told.
    pub(crate) fn new(machine: &Machine, saved: Option<&TaskRecord>) -> Self {
        let mut record = machine.record().clone();
        saved.into_iter().for_each(|saved| record.merge(saved));
        let mut view = Self::of(record);
        view.runs = machine.seen().map(|(key, seen)| (key, seen.clone())).collect();
        view.notes = machine.notes().map(|(key, notes)| (key, notes.clone())).collect();
        view.seen = view.seen_of(view.record.latest()).map(|seen| seen.observation.clone());
        view.stale = machine.stale().map(|(_, why)| why.clone());
        view
    }

    pub(crate) fn of(record: TaskRecord) -> Self {
        Self { record, seen: None, stale: None, runs: Vec::new(), notes: Vec::new() }
    }

    /// Its id.
    pub fn id(&self) -> &TaskId {
        &self.record.task_id
    }

    /// Its latest run's status.
    pub fn status(&self) -> &Status {
        self.record.status()
    }

    /// What it asks, if it is waiting. An answer names this question's id.
    pub fn question(&self) -> Option<&Question> {
        self.seen.as_ref()?.question.as_ref().filter(|_| *self.status() == Status::Waiting)
    }

    /// The tokens that it has taken, in all its runs and with its own tasks.
    pub fn usage(&self) -> Usage {
        let seen = self.seen.as_ref().map(|seen| seen.usage).unwrap_or_default();
        seen.max(self.record.usage())
    }

    /// Whether a run of its is at work and reads its inbox. If not, a steer waits for that run's end.
    pub fn takes_steers(&self) -> bool {
        self.runs.iter().any(|(_, seen)| seen.progress.takes_steers)
    }

    /// Its open question, if that is for the supervisor's model and the model has been told of it.
    pub(crate) fn question_put_to_the_model(&self) -> Option<&Question> {
        self.question()
            .filter(|it| it.is_for_supervisor() && has_heard(self.record.latest(), &it.id))
    }

    /// Whether it has sent a note or a question that the model could act on while others work.
    pub(crate) fn calls_on_the_model(&self) -> bool {
        let asks = self.question().is_some_and(Question::is_for_supervisor);
        self.has_notes() || asks && self.question_put_to_the_model().is_none()
    }

    fn unheard_notes(&self) -> impl Iterator<Item = (Uuid, &Arc<str>)> {
        self.notes.iter().flat_map(|(key, notes)| {
            let heard = self.record.run(*key).map_or(usize::MAX, |run| run.reported_notes);
            notes.after(heard).map(|text| (*key, text))
        })
    }

    pub(crate) fn has_notes(&self) -> bool {
        self.unheard_notes().next().is_some()
    }

    /// Takes notes in order until `room` bytes are spent, and notes that the model is told of them.
    pub(crate) fn tell_notes(&mut self, room: &mut usize) -> Vec<Arc<str>> {
        let fits = |(_, text): &(Uuid, &Arc<str>)| {
            let has_room = *room > 0;
            *room = room.saturating_sub(text.len() + NOTE_OVERHEAD);
            has_room
        };
        let told: Vec<_> =
            self.unheard_notes().take_while(fits).map(|(key, text)| (key, text.clone())).collect();
        told.iter().for_each(|(key, _)| self.record.edit(*key, |run| run.reported_notes += 1));
        told.into_iter().map(|(_, text)| text).collect()
    }

    pub(crate) fn seen_of(&self, run: &RunRecord) -> Option<&Arc<Seen>> {
        self.runs.iter().find(|(key, _)| *key == run.key).map(|(_, seen)| seen)
    }

    /// How the run ended or what it asks, once that has been fetched.
    pub(crate) fn outcome(&self, run: &RunRecord) -> Option<&Arc<Seen>> {
        self.seen_of(run).filter(|seen| seen.status == run.status && !seen.status.is_working())
    }

    /// The runs whose outcomes the model hasn't been told of.
    pub(crate) fn news(&self) -> impl Iterator<Item = (&RunRecord, &Arc<Seen>)> {
        let open = self
            .runs
            .iter()
            .filter_map(|(key, _)| self.record.run(*key))
            .filter(|run| run.owes_outcome());
        open.filter_map(|run| {
            let seen = self.outcome(run)?;
            // A question with a follow-up behind it is about to be dropped, and is told as that.
            let asks_anew =
                || run.key == self.record.latest().key && !has_heard(run, question_id(seen));
            (run.status.is_terminal() || asks_anew()).then_some((run, seen))
        })
    }

    pub(crate) fn has_news(&self) -> bool {
        self.has_notes() || self.news().next().is_some()
    }

    /// Notes that the model is being told of this run's outcome, if it has one.
    pub(crate) fn mark_told(&mut self, key: Uuid) {
        let Some(seen) = self.record.run(key).and_then(|run| self.outcome(run)).cloned() else {
            return;
        };
        self.record.edit(key, |run| match run.status {
            Status::Waiting => drop(run.reported_questions.insert(question_id(&seen).into())),
            _ => run.reported = true,
        });
    }

    /// Notes that the model is being told of the news that `is_told` picks, and returns that.
    pub(crate) fn tell(
        &mut self,
        is_told: impl Fn(&Observation) -> bool,
    ) -> Vec<(RunRecord, Arc<Seen>)> {
        let told = self.news().filter(|(_, seen)| is_told(seen));
        let told: Vec<_> = told.map(|(run, seen)| (run.clone(), seen.clone())).collect();
        told.iter().for_each(|(run, _)| self.mark_told(run.key));
        told
    }

    /// Whether its latest run has ended or asks a person, and what it left has been fetched.
    pub(crate) fn has_outcome(&self) -> bool {
        self.outcome(self.record.latest()).is_some()
    }

    /// Whether an outcome may still come without a person's help.
    pub(crate) fn is_working(&self) -> bool {
        let is_unfetched = |run: &RunRecord| run.is_open() && self.outcome(run).is_none();
        self.record.runs().iter().rev().any(|run| run.status.is_working() || is_unfetched(run))
    }
}

fn question_id(seen: &Observation) -> &str {
    seen.question.as_ref().map_or("", |question| &question.id)
}

/// Records of format 1 have a remote question's id without the run's, which follows an `@`.
fn has_heard(run: &RunRecord, id: &str) -> bool {
    let bare =
        run.run_id.as_ref().and_then(|run_id| id.strip_suffix(run_id.as_str())?.strip_suffix('@'));
    [Some(id), bare].into_iter().flatten().any(|id| run.reported_questions.contains(id))
}
