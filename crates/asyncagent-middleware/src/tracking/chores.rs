//! What the supervisor does for a task unasked: settling lost launches, repeating cancels, and
//! standing in for a server that has no queue or no deadlines.

use std::{sync::Arc, time::Duration};

use asyncagent_core::{
    ClientError, Message, Observation, RunRecord, Status, Timestamp, UpdateStrategy, Uuid, clock,
};
use tokio::time::{sleep, timeout};

use super::{
    LOOK_LIMIT, Task,
    knowledge::{Fate, Knowledge},
    looking,
    operations::{STOP_LIMIT, is_being_cancelled, is_held, unconfirmed_launch},
};

/// How long a launch of unknown outcome may take to show up on its server.
const ARRIVAL_LIMIT: Duration = Duration::from_secs(60);

impl Task {
    fn deadline(&self) -> Option<(Uuid, Timestamp, Duration)> {
        let limit = self.spec.as_ref()?.timeout?;
        let run = self.find_run(|run| run.run_id.is_some() && run.status.is_working())?;
        Some((run.key, run.requested_at.checked_add(limit).ok()?, limit))
    }

    /// Whether the supervisor has something to do for the task, now or later.
    pub(super) fn has_duties(&self) -> bool {
        self.has_chores() || self.deadline().is_some()
    }

    fn has_chores(&self) -> bool {
        self.find_run(|run| {
            !run.status.is_terminal() && (run.run_id.is_none() || run.cancel_requested)
        })
        .is_some()
    }

    /// Starts whatever is due, in the background. Returns whether to come back soon.
    pub(super) fn tend(self: &Arc<Self>) -> bool {
        let own_deadline = self.deadline().filter(|_| !self.link.keeps_deadlines());
        let overdue = own_deadline.is_some_and(|(_, at, _)| at <= clock::now());
        if let Some((key, at, _)) = own_deadline
            && self.timed.lock().replace(key) != Some(key)
        {
            let (link, id) = (Arc::downgrade(&self.link), self.id.clone());
            tokio::spawn(async move {
                sleep(clock::until(at) + Duration::from_millis(1)).await;
                link.upgrade().inspect(|link| link.look_at(id));
            });
        }
        let due = overdue || self.has_chores();
        if due {
            let task = self.clone();
            tokio::spawn(async move {
                let Ok(_changing) = task.changing.try_lock() else { return };
                let done = Box::pin(task.do_chores()).await;
                // With no run to check, nothing else says whether the server can be reached.
                if task.find_run(|run| run.run_id.is_some() && !run.status.is_terminal()).is_none()
                {
                    task.learn(|knowledge| match &done {
                        Ok(()) => knowledge.snapshot.stale = None,
                        Err(error) => knowledge.go_stale(error),
                    });
                }
            });
        }
        due
    }

    async fn do_chores(self: &Arc<Self>) -> Result<(), ClientError> {
        self.confirm_launch().await?;
        if Arc::strong_count(&self.pauses) > 1 {
            return Ok(());
        }
        if let Some(doomed) = self.find_run(is_being_cancelled) {
            self.confirm_held().await?;
            // A cancel stops every run, so it isn't repeated once a later update has been sent.
            let wanted = |run: &RunRecord| {
                run.number > doomed.number && run.run_id.is_some() && !run.cancel_requested
            };
            if self.find_run(wanted).is_none() {
                return self.stop().await;
            }
            self.learn(Knowledge::cancel_unsent);
        }
        if let Some((key, _, limit)) = self.deadline().filter(|(_, at, _)| *at <= clock::now())
            && !self.link.features().await?.deadlines
        {
            self.time_out(key, limit).await?;
        }
        match self.find_run(is_held).filter(|held| !held.cancel_requested) {
            Some(held) => self.send_held(held).await,
            None => Ok(()),
        }
    }

    /// Settles a launch whose reply was lost.
    pub(super) async fn confirm_launch(self: &Arc<Self>) -> Result<(), ClientError> {
        let unconfirmed =
            |run: &RunRecord| run.number == 0 && run.run_id.is_none() && !run.status.is_terminal();
        let Some(launch) = self.find_run(unconfirmed) else { return Ok(()) };
        let overdue = clock::between(launch.requested_at, clock::now()) > ARRIVAL_LIMIT;
        let failure = match self.find(launch.key).await {
            Ok(Some(run_id)) => {
                self.confirm(launch.key, run_id, Status::Running);
                return Ok(());
            }
            Ok(None) if overdue => "The launch never reached the server. Start the task again.",
            Err(ClientError::Unsupported(_)) => {
                "It is unknown whether the launch reached the server."
            }
            Ok(None) => {
                return Err(unconfirmed_launch());
            }
            Err(error) => return Err(error),
        };
        self.learn(|knowledge| knowledge.set(launch.key, Observation::failure(failure)));
        Ok(())
    }

    async fn time_out(self: &Arc<Self>, key: Uuid, limit: Duration) -> Result<(), ClientError> {
        let text = format!("stopped at its timeout of {limit:?}");
        self.learn(|knowledge| knowledge.overdue = Some((key, text.clone())));
        let (_, run) = self.last_sent()?;
        // While the server can't be reached the run isn't stopped, so this is tried again.
        looking(LOOK_LIMIT, self.link.client.cancel(&run)).await?;
        let ended = timeout(STOP_LIMIT, async {
            loop {
                self.refresh().await;
                if self.find_run(|run| run.key == key && run.status.is_working()).is_none() {
                    return;
                }
                sleep(Duration::from_millis(200)).await;
            }
        });
        if ended.await.is_err() {
            let mut seen = Observation::new(Status::Timeout);
            seen.error = Some(format!(
                "it passed its timeout of {limit:?}, and its server did not confirm the stop"
            ));
            self.learn(|knowledge| knowledge.set(key, seen));
        }
        Ok(())
    }

    /// Whether a follow-up turns out to have been sent.
    pub(super) async fn confirm_if_sent(self: &Arc<Self>, key: Uuid) -> Result<bool, ClientError> {
        if self.knowledge.lock().has_fate(key, Fate::Untried) {
            return Ok(false);
        }
        Ok(self.find(key).await?.map(|run_id| self.confirm(key, run_id, Status::Running)).is_some())
    }

    async fn send_held(self: &Arc<Self>, held: RunRecord) -> Result<(), ClientError> {
        let (Some((strategy, text)), key) = (held.unsent, held.key) else { return Ok(()) };
        let features = self.link.features().await?;
        let busy = self.find_run(|run| run.run_id.is_some() && run.status.is_working()).is_some();
        let waits = busy && strategy == UpdateStrategy::Enqueue && !features.queue;
        let attempt = async {
            match self.confirm_if_sent(key).await {
                Ok(true) => return Ok(()),
                Ok(false) => {}
                Err(ClientError::Unsupported(_)) if waits => {
                    // It is only ever sent after the run before it has ended, so seeing that
                    // run at work is as good as a lookup.
                    if features.reuses_runs || self.peek(|snapshot| snapshot.stale.is_some()) {
                        return Ok(());
                    }
                }
                Err(error) => return Err(error),
            }
            // A later one was sent only because this one had been cancelled.
            if self.find_run(|run| run.number > held.number && run.run_id.is_some()).is_some() {
                self.learn(|knowledge| knowledge.set(key, Observation::new(Status::Cancelled)));
                return Ok(());
            }
            self.knowledge.lock().held.insert(key, Fate::Untried);
            if waits {
                return Ok(());
            }
            let mut request = self.request(key, vec![Message::human(&*text)]);
            request.strategy = strategy;
            self.send(request).await.map(drop)
        };
        let failure = match attempt.await {
            Ok(()) => return Ok(()),
            Err(error @ ClientError::OutcomeUnknown { .. }) => {
                self.learn(|knowledge| knowledge.held.remove(&key));
                return Err(error);
            }
            Err(error) if error.is_transient() => return Err(error),
            Err(ClientError::Unsupported(_)) => {
                "It is unknown whether this follow-up was sent".to_owned()
            }
            Err(error) => format!("This follow-up could not be sent ({error})"),
        };
        self.learn(|knowledge| {
            knowledge.set(key, Observation::failure(format!("{failure}: {text}")))
        });
        Ok(())
    }
}
