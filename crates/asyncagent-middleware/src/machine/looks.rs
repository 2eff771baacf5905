//! Looks at a task's runs, and what each answer means in the terms of the task's history.

use std::time::Duration;

use asyncagent_core::{
    ClientError, Location, Observation, Question, RunId, RunRecord, Status, TaskRef, Timestamp,
    Uuid, clock,
};

use super::{Input, Machine, Order, Phase, Run, Stop};
use crate::outcome::Seen;

/// A proxy also says "not found" while its server is being replaced.
const LOST_AFTER: Duration = Duration::from_secs(20);

const LOST_NOTE: &str = "(The server no longer has this note.)";

/// One look at one run, as planned before the request is sent.
pub struct Probe {
    pub task: TaskRef,
    /// Whether it needs a check of its own. A batch may take a busy thread for this run at work.
    pub exact: bool,
    /// How many of its notes needn't be fetched.
    pub notes_from: usize,
    key: Uuid,
    number: u64,
    /// Whether a later run had been sent by then.
    followed: bool,
    /// Whether the server had taken a cancel by then.
    cancelled: bool,
}

/// Looks are numbered as they are planned, since their answers can overtake each other.
#[derive(Clone, Copy, Default)]
pub struct Looks {
    planned: u64,
    answered: u64,
    failed: u64,
    /// The first look that would show what the last hint was about.
    wanted: u64,
    due_before_sending: bool,
}

impl Looks {
    pub fn want(&mut self) {
        self.wanted = self.planned + 1;
    }

    pub fn want_before_sending(&mut self) {
        self.due_before_sending = true;
    }

    pub fn done_before_sending(&mut self) {
        self.due_before_sending = false;
    }
}

impl Machine {
    pub(super) fn has_watched_runs(&self) -> bool {
        self.runs.iter().any(|run| run.phase.is_watched())
    }

    pub(super) fn needs_look(&self) -> bool {
        self.looks.due_before_sending && self.has_watched_runs()
    }

    /// Whether a look should be planned now.
    pub fn wants_look(&self) -> bool {
        self.looks.wanted > self.looks.planned && self.has_watched_runs()
    }

    /// Whether its server may have news that no finished look shows.
    pub fn is_behind(&self) -> bool {
        self.looks.wanted > self.looks.answered.max(self.looks.failed) && self.has_watched_runs()
    }

    /// Whether a look has been planned, and has no answer yet.
    pub fn is_looking(&self) -> bool {
        self.looks.planned > self.looks.answered.max(self.looks.failed)
    }

    /// Whether a server that pushes outcomes would have told of any change. It doesn't tell when
    /// a pending run starts.
    pub fn is_current(&self) -> bool {
        let is_running = self.looks.answered > 0 && *self.record.status() != Status::Pending;
        !self.has_watched_runs() || is_running && self.stale.is_none() && !self.is_behind()
    }

    /// Plans a look. Give each probe's answer to [`Event::Seen`](super::Event::Seen).
    pub fn probes(&mut self, with_progress: bool) -> impl Iterator<Item = Probe> {
        self.looks.planned += u64::from(self.has_watched_runs());
        let this = &*self;
        let last_sent = this.last_sent().map(|(run, _)| run.key);
        // An in-process batch may not know yet of a follow-up that another node took.
        let is_remote = matches!(this.record.location, Location::Remote { .. });
        this.runs.iter().filter(|run| run.phase.is_watched()).filter_map(move |run| {
            let (saved, followed) = (this.record.run(run.key)?, Some(run.key) != last_sent);
            Some(Probe {
                task: this.record.reference(saved.run_id.as_ref()?),
                exact: with_progress || !saved.status.is_working() || followed && !is_remote,
                notes_from: run.notes.end(),
                key: run.key,
                number: this.looks.planned,
                followed,
                cancelled: matches!(this.stop, Stop::Taken(_)),
            })
        })
    }

    pub(super) fn observe(
        &mut self,
        probe: &Probe,
        answer: Result<Observation, ClientError>,
        now: Timestamp,
    ) {
        if probe.number < self.looks.answered {
            return;
        }
        let is_surely_lost = !matches!(self.record.location, Location::Remote { .. })
            || self
                .stale
                .as_ref()
                .is_some_and(|(since, _)| clock::between(*since, now) > LOST_AFTER);
        let seen = match answer {
            Ok(seen) => seen,
            Err(error @ ClientError::NotFound(_)) if is_surely_lost => {
                Observation::failure(format!("The task is lost: {error}."))
            }
            Err(error) => {
                self.looks.failed = self.looks.failed.max(probe.number);
                return self.go_stale(&error, now);
            }
        };
        self.looks.answered = probe.number;
        if self.run(probe.key).is_some_and(|run| run.notes.end() < seen.notes) {
            // Earlier notes have come to be needed since this look was planned.
            return self.looks.want();
        }
        // One run's answer doesn't make up for another's failure in the same look.
        if self.stale.take_if(|_| probe.number > self.looks.failed).is_some() {
            self.revision += 1;
        }
        match probe.followed && seen.next_run.is_none() {
            // This client answers for a task's latest run only.
            true => self.close_unseen(probe.key, now),
            false => self.interpret(probe.key, seen, probe.cancelled, now),
        }
    }

    pub(super) fn take_notes(&mut self, probe: &Probe, texts: Vec<String>) {
        let Some(run) = self.run_mut(probe.key) else { return };
        run.notes.extend(probe.notes_from, texts.into_iter().map(Into::into));
        let count = run.notes.end();
        self.record.edit(probe.key, |run| run.notes = run.notes.max(count));
        self.revision += 1;
    }

    /// The saved record says that the model has heard this many. Any that follow are fetched.
    pub(super) fn hold_notes_from(&mut self, key: Uuid, heard: usize, now: Timestamp) {
        let Some(run) = self.run_mut(key) else { return };
        if run.notes.start_at(heard) {
            return;
        }
        if run.phase == Phase::Ended {
            self.runs.retain(|run| run.key != key);
            self.resume(key, now);
            self.run_mut(key).into_iter().for_each(|run| _ = run.notes.start_at(heard));
        }
        self.looks.want();
    }

    pub(super) fn go_stale(&mut self, why: &ClientError, now: Timestamp) {
        let since = self.stale.take().map_or(now, |(since, _)| since);
        self.stale = Some((since, why.to_string()));
        self.revision += 1;
    }

    /// Ends a run that was followed up, when its server can say no more about it.
    pub(super) fn close_unseen(&mut self, key: Uuid, now: Timestamp) {
        let Some(run) = self.record.run(key) else { return };
        let seen = match &run.status {
            status if status.is_terminal() => {
                unavailable(status, "a later run has replaced it on the server")
            }
            Status::Waiting => Observation::new(Status::Waiting),
            _ => Observation::new(Status::Cancelled),
        };
        self.interpret(key, seen, false, now);
    }

    fn interpret(&mut self, key: Uuid, mut seen: Observation, cancel_taken: bool, now: Timestamp) {
        let Some((run, saved)) =
            self.run(key).filter(|run| run.phase.is_watched()).zip(self.record.run(key))
        else {
            return;
        };
        let is_followed = self.last_sent().is_some_and(|(last, _)| last.key != key);
        let asked = seen.status == Status::Waiting
            || saved.status == Status::Waiting && seen.next_run.is_some();
        // Some servers go on showing a question after a cancel.
        let is_dropped = asked && (is_followed || run.phase == Phase::Stopping && cancel_taken);
        let mut superseded = false;
        match (&saved.status, &seen.status) {
            (known, now) if !known.is_terminal() || known == now => {}
            (Status::Cancelled | Status::Timeout, _) | (_, Status::Waiting) => {
                seen.status = saved.status.clone()
            }
            (known, _) => {
                seen = unavailable(
                    known,
                    seen.error.as_deref().unwrap_or("the server no longer has it"),
                )
            }
        }
        if run.phase == Phase::Unread {
            // How it ended is on record.
        } else if seen.answered || is_dropped {
            superseded = seen.answered;
            seen.question = seen.question.or_else(|| run.seen.as_ref()?.question.clone());
            seen.status = Status::Cancelled;
        } else if seen.status == Status::Cancelled && run.phase == Phase::Overdue {
            (seen.status, seen.error) =
                (Status::Timeout, Some(format!("stopped at its timeout of {:?}", self.timeout())));
        } else if seen.status == Status::Cancelled {
            let is_later = |later: &RunRecord| {
                later.number > saved.number
                    && (later.run_id.is_some() || later.status != Status::Error)
            };
            superseded = seen.next_run.is_some() || self.record.runs().iter().rev().any(is_later);
        }
        self.note(key, seen, now);
        if superseded {
            self.record.edit(key, |run| run.superseded = true);
        }
    }

    /// Records what is now known of a run.
    pub(super) fn note(&mut self, key: Uuid, seen: Observation, now: Timestamp) {
        let has_ended = seen.status.is_terminal();
        if seen.status == Status::Waiting {
            self.step(key, Input::Asked);
        }
        let (mut is_news, mut notes) = (false, 0);
        self.record.edit(key, |run| {
            notes = run.notes;
            is_news = run.status != seen.status;
            run.observe(seen.status.clone(), now);
            run.asks_supervisor |= seen.question.as_ref().is_some_and(Question::is_for_supervisor);
            run.usage = if has_ended { run.usage.max(seen.usage) } else { run.usage };
        });
        let Some(run) = self.run_mut(key) else { return };
        if let Some(lost @ 1..) = notes.checked_sub(run.notes.end()).filter(|_| has_ended) {
            run.notes.extend(run.notes.end(), std::iter::repeat_n(LOST_NOTE.into(), lost));
        }
        is_news |=
            run.seen.as_ref().and_then(|known| known.question.as_ref()) != seen.question.as_ref();
        if run.seen.as_ref().is_none_or(|known| known.observation != seen) {
            run.seen = Some(Seen::new(seen));
        }
        self.revision += u64::from(is_news);
        if has_ended {
            self.step(key, Input::End);
        }
    }

    /// The key for a run that somebody else made. Our engine names a run after its key, so a
    /// replayed request then finds the run's record.
    pub fn key_of(run_id: &RunId) -> Uuid {
        run_id
            .as_str()
            .parse()
            .unwrap_or_else(|_| Uuid::new_v5(&Uuid::nil(), run_id.as_str().as_bytes()))
    }

    /// Follows a run that somebody else started on the task, such as a person's answer.
    pub(super) fn adopt_next_run(&mut self, now: Timestamp) {
        let is_new = |next: &&RunId| {
            !self.record.runs().iter().rev().any(|run| run.run_id.as_ref() == Some(next))
        };
        let revealed = |run: &Run| {
            Some((run.key, run.seen.as_ref()?.next_run.as_ref().filter(is_new)?.clone()))
        };
        // What followed the first run may have been forgotten.
        let is_recent = |run: &&Run| self.record.first_kept() == 0 || !self.is_launch(run.key);
        let Some((before, next)) = self.runs.iter().filter(is_recent).find_map(revealed) else {
            return;
        };
        let seen = self.run(before).and_then(|run| run.seen.as_ref());
        let (is_answer, asked) =
            seen.map_or((false, false), |seen| (seen.answered, seen.status == Status::Waiting));
        let may_be_ours = |run: &Run| {
            matches!(run.phase, Phase::Sending | Phase::InDoubt | Phase::Untraceable)
                && !(is_answer && matches!(run.order, Some(Order::FollowUp(_))))
        };
        if self.runs.iter().any(may_be_ours) {
            return;
        }
        let key = Some(Self::key_of(&next)).filter(|key| self.record.run(*key).is_none());
        let key = key.unwrap_or_else(|| Uuid::new_v5(&Uuid::nil(), next.as_str().as_bytes()));
        self.runs.retain(|run| run.key != key);
        // On its server, every later run that was sent comes after this one.
        self.insert_after(before, key, |run| run.run_id.is_some(), now);
        self.accept(key, next, Status::Running, now);
        self.record.edit(key, |run| run.is_answer = is_answer);
        if asked {
            self.close_unseen(before, now);
        }
    }

    /// Puts a run in the record ahead of the later ones that are still to end, or that `also_follows`.
    pub(super) fn insert_after(
        &mut self,
        before: Uuid,
        key: Uuid,
        also_follows: fn(&RunRecord) -> bool,
        now: Timestamp,
    ) {
        let number = self.record.run(before).map_or(0, |run| run.number);
        let is_void = |run: &RunRecord| {
            run.status.is_terminal() || run.cancel_requested && run.run_id.is_none()
        };
        let later = self
            .record
            .runs()
            .iter()
            .filter(|run| run.number > number && (!is_void(run) || also_follows(run)));
        let later: Vec<_> = later.cloned().collect();
        self.append(key, now);
        let first = self.record.run(key).map_or(number, |run| run.number);
        for (number, mut run) in (first + 1..).zip(later) {
            run.number = number;
            self.record.merge_run(&run);
        }
    }
}

fn unavailable(status: &Status, why: &str) -> Observation {
    let mut seen = Observation::failure(format!("Its output is no longer available: {why}"));
    seen.status = status.clone();
    seen
}
