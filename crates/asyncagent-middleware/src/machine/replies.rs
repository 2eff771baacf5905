//! What each reply to a request means.

use std::time::Duration;

use asyncagent_core::{
    ClientError, Location, Observation, Origin, RunId, Status, TaskRecord, TaskRef, Timestamp,
    UpdateStrategy, Uuid, clock,
};

use super::{Input, Machine, Order, Phase, Reply, Run, Stop};

/// How long a launch of unknown outcome may take to show up on its server.
const ARRIVAL_LIMIT: Duration = Duration::from_secs(60);

impl Machine {
    pub(super) fn take_reply(&mut self, reply: Reply, now: Timestamp) {
        self.request_is_out = false;
        let outcome = match reply {
            Reply::Features(features) => features.map(|features| self.features = Some(features)),
            Reply::Looked => return self.looked(now),
            Reply::Find(key, found) => self.looked_up(key, found, now),
            Reply::Send(key, sent) => self.sent(key, sent, now),
            Reply::Cancel(taken) => self.cancelled(taken, now),
        };
        // With no run to look at, nothing else says whether the server can be reached.
        if !self.has_watched_runs() {
            match &outcome {
                Ok(()) => self.stale = None,
                Err(error) => self.go_stale(error, now),
            }
        }
        self.error = outcome.err();
        if self.error.is_some() {
            self.revision += 1;
            self.pause(now);
        }
    }

    fn looked(&mut self, now: Timestamp) {
        self.looks.done_before_sending();
        let is_unstopped = matches!(self.stop, Stop::Taken(_));
        if is_unstopped || self.stop == Stop::Saved && self.stale.is_some() {
            self.pause(now);
        }
    }

    fn cancelled(
        &mut self,
        taken: Result<(), ClientError>,
        now: Timestamp,
    ) -> Result<(), ClientError> {
        match taken {
            Ok(()) | Err(ClientError::NotFound(_) | ClientError::Http { status: 404, .. }) => {
                self.stop = Stop::Taken(now);
                Ok(())
            }
            Err(error) => {
                let is_live = self
                    .runs
                    .iter()
                    .any(|run| !run.phase.is_over() && self.record.run(run.key).is_some());
                self.stop =
                    if is_live && self.stop != Stop::Unwanted { Stop::Due } else { Stop::Unwanted };
                Err(error)
            }
        }
    }

    fn looked_up(
        &mut self,
        key: Uuid,
        found: Result<Option<RunId>, ClientError>,
        now: Timestamp,
    ) -> Result<(), ClientError> {
        let Some(run) = self.run(key).filter(|run| run.phase == Phase::InDoubt) else {
            return Ok(());
        };
        let can_send = run.order.is_some();
        let waited = self.record.run(key).map(|run| clock::between(run.requested_at, now));
        match found {
            Ok(Some(run_id)) => self.found(key, run_id, now),
            Ok(None) if can_send => self.step(key, Input::Absent),
            Ok(None) if waited > Some(ARRIVAL_LIMIT) => {
                self.note(
                    key,
                    Observation::failure(
                        "The launch never reached the server. Start the task again.",
                    ),
                    now,
                );
            }
            Ok(None) => {
                return Err(ClientError::Unreachable(
                    "it has not confirmed the task's launch yet".into(),
                ));
            }
            Err(ClientError::Unsupported(_)) if can_send => self.step(key, Input::NoLookup),
            Err(ClientError::Unsupported(_)) => {
                self.note(
                    key,
                    Observation::failure("It is unknown whether the launch reached the server."),
                    now,
                );
            }
            Err(error) => return Err(error),
        }
        Ok(())
    }

    pub(super) fn found(&mut self, key: Uuid, run_id: RunId, now: Timestamp) {
        let is_adopted = self.record.runs().iter().any(|run| run.run_id.as_ref() == Some(&run_id));
        if self.record.run(key).is_some_and(|run| run.run_id.is_some() || run.status.is_terminal())
        {
            return;
        }
        if !is_adopted {
            return self.accept(key, run_id, Status::Running, now);
        }
        // It was seen before it was looked up, and is followed as somebody else's run.
        self.runs.retain(|run| run.key != key || self.record.run(key).is_some());
        self.note(key, Observation::new(Status::Cancelled), now);
        self.record.edit(key, |run| run.superseded = true);
        self.revision += 1;
    }

    pub(super) fn accept(&mut self, key: Uuid, run_id: RunId, status: Status, now: Timestamp) {
        self.append(key, now);
        self.record.edit(key, |run| {
            (run.run_id, run.requested_at) = (Some(run_id), now);
            run.observe(status, now);
        });
        if self.run(key).is_none() {
            self.runs.push(Run::new(key, Phase::InDoubt, None));
        }
        self.sort_runs();
        self.step(key, Input::Accepted);
        self.looks.want();
    }

    fn sent(
        &mut self,
        key: Uuid,
        sent: Result<TaskRef, ClientError>,
        now: Timestamp,
    ) -> Result<(), ClientError> {
        let Some(run) = self.run(key) else { return Ok(()) };
        let error = match sent {
            Ok(task) if self.is_launch(key) => {
                self.launched(key, task, now);
                return Ok(());
            }
            Ok(task) => {
                self.followed(key, task.run_id, now);
                return Ok(());
            }
            Err(error) => error,
        };
        let is_first_try = self.is_on_first_try(run);
        let is_kept = match run.order {
            // A restart would lose the run context that it carries.
            Some(Order::FollowUp(_)) => {
                !is_first_try || self.record.location != Location::InProcess
            }
            _ => false,
        };
        let input = match &error {
            // Without a thread to look in, trying again could run it twice.
            ClientError::OutcomeUnknown { thread_id: None, .. } if is_first_try => None,
            ClientError::OutcomeUnknown { .. } if is_kept || self.is_launch(key) => {
                Some(Input::Lost)
            }
            error if error.is_transient() && is_kept => Some(Input::Bounced),
            _ => None,
        };
        self.looks.want_before_sending();
        let Some(input) = input else {
            // It may have landed all the same, which the run before it would show.
            self.looks.want();
            self.fail(key, error, now);
            return Ok(());
        };
        if let ClientError::OutcomeUnknown { thread_id: Some(thread_id), .. } = &error
            && self.is_launch(key)
        {
            self.rename(TaskRef::new(thread_id.clone(), ""));
        }
        self.step(key, input);
        self.run_mut(key).into_iter().for_each(|run| run.error = Some(error.clone()));
        Err(error)
    }

    /// Some servers choose a task's ids themselves.
    pub(super) fn rename(&mut self, task: TaskRef) {
        if (&task.task_id, &task.thread_id) != (&self.record.task_id, &self.record.thread_id) {
            let origin = Origin {
                task_id: task.task_id,
                thread_id: task.thread_id,
                ..(*self.record).clone()
            };
            let inherited = self.record.follow_ups().unwrap_or_default();
            self.record = TaskRecord::new(origin, self.record.runs()[0].clone());
            self.record.inherit(&inherited);
            self.looks.want();
        }
    }

    fn launched(&mut self, key: Uuid, task: TaskRef, now: Timestamp) {
        let looks = self.looks;
        self.accept(key, task.run_id.clone(), Status::Running, now);
        // The task has been listened for since before it was sent, so no news was missed.
        self.looks = looks;
        self.rename(task);
    }

    /// Records a follow-up or an answer, and what it did to the run before it.
    fn followed(&mut self, key: Uuid, run_id: RunId, now: Timestamp) {
        let Some((before, reference)) = self.last_sent().map(|(run, task)| (run.key, task)) else {
            return;
        };
        let (is_answer, queues) = match self.run(key).and_then(|run| run.order.as_ref()) {
            Some(Order::FollowUp(request)) => {
                (false, request.strategy != UpdateStrategy::Interrupt && self.is_busy())
            }
            _ => (true, false),
        };
        let reuses_its_id = run_id == reference.run_id;
        if is_answer {
            self.insert_after(before, key, |_| false, now);
        }
        self.accept(key, run_id, if queues { Status::Pending } else { Status::Running }, now);
        self.record.edit(key, |run| run.is_answer = is_answer);

        let seen = self.run(before).and_then(|run| run.seen.as_ref());
        let asked = seen.is_some_and(|seen| seen.status == Status::Waiting);
        let was_replaced =
            seen.is_some_and(|seen| seen.status == Status::Cancelled && seen.question.is_none());
        // If the last look failed, the question may have been answered since, which a later look shows.
        if asked && (is_answer || self.stale.is_none()) || reuses_its_id {
            self.close_unseen(before, now);
        }
        self.record.edit(before, |run| run.superseded |= is_answer || was_replaced);
    }

    /// A first try's error is its caller's. A later one is an outcome, for the model.
    pub(super) fn fail(&mut self, key: Uuid, error: ClientError, now: Timestamp) {
        let is_kept = self.run(key).is_some_and(|run| !self.is_on_first_try(run));
        let Some(text) = self.record.run(key).filter(|_| is_kept).map(|run| self.text_of(run))
        else {
            return self.reject(key, error);
        };
        let failure = match error {
            ClientError::Unsupported(_) => {
                format!("It is unknown whether this follow-up was sent: {text}")
            }
            error => format!("This follow-up could not be sent ({error}): {text}"),
        };
        self.note(key, Observation::failure(failure), now);
    }

    pub(super) fn reject(&mut self, key: Uuid, error: ClientError) {
        self.run_mut(key).into_iter().for_each(|run| run.error = Some(error.clone()));
        self.step(key, Input::Rejected);
    }
}
