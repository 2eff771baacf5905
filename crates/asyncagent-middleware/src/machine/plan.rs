//! What to do next for a task: settle doubts, stop what should stop, then send what is due.

use std::time::Duration;

use asyncagent_core::{
    ClientError, Features, Observation, Status, Timestamp, UpdateStrategy, Uuid, clock,
};

use super::{Input, Machine, Order, Phase, Request, Run, STOP_LIMIT, Stop, queue_if_a_steer};

const FIRST_PAUSE: Duration = Duration::from_millis(20);
const LONGEST_PAUSE: Duration = Duration::from_secs(2);

impl Machine {
    /// The request to carry out now, if there is one.
    pub fn poll(&mut self, now: Timestamp) -> Option<Request> {
        if self.request_is_out {
            return None;
        }
        self.resume_at.take_if(|at| *at <= now);
        let request = if self.resume_at.is_none() { self.next_request(now) } else { None };
        self.request_is_out = request.is_some();
        if request.is_none() {
            self.publish(now);
            self.refuse_waiting_answers();
        }
        request
    }

    /// When to poll again, if no event comes first.
    pub fn timer(&self) -> Option<Timestamp> {
        let timer = self.resume_at.or(self.deadline().map(|(_, at)| at));
        timer.filter(|_| !self.request_is_out)
    }

    pub(super) fn pause(&mut self, now: Timestamp) {
        let pause = (FIRST_PAUSE * (1 << self.pauses.min(8))).min(LONGEST_PAUSE);
        (self.resume_at, self.pauses) = (now.checked_add(pause).ok(), self.pauses + 1);
    }

    /// The run whose timeout is ours to keep, unless its server turns out to keep it.
    pub(super) fn deadline(&self) -> Option<(Uuid, Timestamp)> {
        let limit = self.spec.as_ref()?.timeout?;
        let mut live = self.runs.iter().filter(|run| run.phase == Phase::Live);
        let run =
            live.find_map(|run| self.record.run(run.key).filter(|run| run.status.is_working()))?;
        let is_ours = self.features.is_none_or(|features| !features.deadlines);
        Some((run.key, run.requested_at.checked_add(limit).ok()?)).filter(|_| is_ours)
    }

    fn next_request(&mut self, now: Timestamp) -> Option<Request> {
        if let Some(run) = self.in_phase(Phase::InDoubt) {
            return Some(Request::Find(run.key, self.record.thread_id.clone()));
        }
        if let Some((key, _)) = self.deadline().filter(|(_, at)| *at <= now) {
            if self.features.is_none() {
                return Some(Request::Features);
            }
            self.step(key, Input::Deadline);
            self.stop = Stop::Due;
        }
        match self.stop {
            Stop::Unwanted => self.next_order(now),
            Stop::Saved if self.needs_look() || self.stale.is_some() && self.has_watched_runs() => {
                Some(Request::Look)
            }
            Stop::Taken(at) if clock::between(at, now) < STOP_LIMIT => Some(Request::Look),
            Stop::Taken(_) if self.in_phase(Phase::Overdue).is_some() => {
                self.give_up_on_overdue(now);
                self.next_request(now)
            }
            Stop::Saved | Stop::Due | Stop::Taken(_) => self.cancel(now),
        }
    }

    fn cancel(&mut self, now: Timestamp) -> Option<Request> {
        if let Some((_, last)) = self.last_sent() {
            return Some(Request::Cancel(last));
        }
        // No server has anything of the task's.
        self.stop = Stop::Taken(now);
        self.reconcile(now);
        None
    }

    fn give_up_on_overdue(&mut self, now: Timestamp) {
        let Some(key) = self.in_phase(Phase::Overdue).map(|run| run.key) else { return };
        let mut seen = Observation::new(Status::Timeout);
        seen.error = Some(format!(
            "it passed its timeout of {:?}, and its server did not confirm the stop",
            self.timeout()
        ));
        self.note(key, seen, now);
        self.reconcile(now);
    }

    pub(super) fn timeout(&self) -> Duration {
        self.spec.as_ref().and_then(|spec| spec.timeout).unwrap_or_default()
    }

    fn next_order(&mut self, now: Timestamp) -> Option<Request> {
        let is_answer = |run: &&Run| matches!(run.order, Some(Order::Answer(..)));
        let mut unsent = self.runs.iter().filter(|run| run.phase.is_unconfirmed());
        let run = unsent.clone().find(is_answer).or(unsent.next())?;
        let (key, phase) = (run.key, run.phase);
        if self.record.run(key).is_some_and(|run| run.cancel_requested) {
            return None;
        }
        if let Some(Order::FollowUp(request)) = &run.order {
            let Some(features) = self.features else { return Some(Request::Features) };
            // The run before may have ended, and its outcome may be unreadable afterwards.
            if self.needs_look() {
                return Some(Request::Look);
            }
            let must_wait =
                self.is_busy() && request.strategy != UpdateStrategy::Interrupt && !features.queue;
            if phase == Phase::Untraceable {
                return self.judge_untraceable(key, must_wait, features, now);
            }
            if must_wait {
                return None;
            }
        }
        let (asker, before) = self.last_sent().map(|(run, before)| (run.key, before)).unzip();
        if matches!(run.order, Some(Order::Answer(_, _, meant)) if Some(meant) != asker) {
            self.reject(key, ClientError::Refused("the question has had another answer".into()));
            return self.next_order(now);
        }
        let run = self.run_mut(key)?;
        // A launch can hold a whole conversation, and is never sent again.
        let mut order =
            run.order.take_if(|order| matches!(order, Order::Launch(_))).or(run.order.clone())?;
        if before.is_none() && !matches!(order, Order::Launch(_)) {
            self.fail(
                key,
                ClientError::Refused("the task's launch never reached its server".into()),
                now,
            );
            return self.next_order(now);
        }
        if let Order::FollowUp(request) = &mut order
            && self.features.is_some_and(|features| !features.steers)
        {
            queue_if_a_steer(request);
        }
        self.step(key, Input::Send);
        Some(Request::Send(key, order, before))
    }

    /// Whether a run on the server is at work.
    pub(super) fn is_busy(&self) -> bool {
        let mut watched = self.runs.iter().filter(|run| run.phase.is_watched());
        watched.any(|run| self.record.run(run.key).is_some_and(|run| run.status.is_working()))
    }

    /// A follow-up that must wait is sent only after the run before it has ended, so seeing that
    /// run at work is as good as a lookup.
    fn judge_untraceable(
        &mut self,
        key: Uuid,
        must_wait: bool,
        features: Features,
        now: Timestamp,
    ) -> Option<Request> {
        if !must_wait {
            self.fail(key, ClientError::Unsupported("look a run up"), now);
            self.reconcile(now);
            return self.next_order(now);
        }
        // The saved status may be old, and another run's answer may have come first.
        let is_seen_at_work =
            |run: &Run| run.seen.as_ref().is_some_and(|seen| seen.status.is_working());
        if !features.reuses_runs && self.stale.is_none() && self.runs.iter().any(is_seen_at_work) {
            self.step(key, Input::Absent);
        }
        None
    }

    /// An answer is never kept for later, when another question may be open.
    fn refuse_waiting_answers(&mut self) {
        let is_answer = |run: &&Run| matches!(run.order, Some(Order::Answer(..)));
        while let Some(key) = self.runs.iter().find(is_answer).map(|run| run.key) {
            self.reject(key, self.error.clone().unwrap_or(ClientError::StillRunning));
        }
    }
}
