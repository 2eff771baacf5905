//! Changes to a task on its server.

use std::{sync::Arc, time::Duration};

use asyncagent_core::{
    ClientError, Location, Message, RunId, RunRecord, RunRequest, Status, TaskRecord, TaskRef,
    UpdateStrategy, Uuid, clock,
};
use serde_json::Value;
use tokio::time::{sleep, timeout};

use super::{LOOK_LIMIT, Task, detached, knowledge::Fate, looking, sending, task::look};

/// How long a cancel waits to see the task stop.
pub(super) const STOP_LIMIT: Duration = Duration::from_secs(5);

/// What became of a follow-up.
pub enum Sent {
    /// The server has it.
    Delivered,
    /// It is in the task's record, to be sent in its turn. The error is what held it up.
    Held(Option<ClientError>),
}

impl Task {
    /// A request for one of this task's runs, with its subagent's settings.
    pub fn request(&self, key: Uuid, messages: Vec<Message>) -> RunRequest {
        let mut request = RunRequest::with_key(
            key,
            self.peek(|snapshot| snapshot.record.graph_id.clone()),
            messages,
        );
        if let Some(spec) = &self.spec {
            (request.strategy, request.timeout) = (spec.update_strategy, spec.timeout);
            request.webhook.clone_from(&spec.webhook);
        }
        request
    }

    pub(super) async fn refresh(self: &Arc<Self>) {
        look(std::slice::from_ref(self), None, LOOK_LIMIT).await;
    }

    pub(super) fn find_run(&self, wanted: impl Fn(&RunRecord) -> bool) -> Option<RunRecord> {
        self.peek(|snapshot| snapshot.record.runs().iter().find(|run| wanted(run)).cloned())
    }

    /// The last run that the server confirmed.
    pub(super) fn last_sent(&self) -> Result<(Uuid, TaskRef), ClientError> {
        self.peek(|snapshot| {
            let runs = snapshot.record.runs();
            let sent = runs
                .iter()
                .rev()
                .find_map(|run| Some((run.key, snapshot.record.reference(run.run_id.as_ref()?))));
            sent.ok_or_else(|| match runs[0].status.is_terminal() {
                true => ClientError::Refused("the task's launch never reached its server".into()),
                false => unconfirmed_launch(),
            })
        })
    }

    /// The run that the server made for this key, if it made one.
    pub(super) async fn find(&self, key: Uuid) -> Result<Option<RunId>, ClientError> {
        let thread_id = self.peek(|snapshot| snapshot.record.thread_id.clone());
        looking(LOOK_LIMIT, self.link.client.find(&thread_id, key)).await
    }

    /// Whether an earlier try of this follow-up was taken. If so, it is in the record afterwards.
    pub async fn landed(self: &Arc<Self>, key: Uuid) -> Result<bool, ClientError> {
        let _changing = self.changing.lock().await;
        if self.find_run(|run| run.key == key).is_some() {
            return Ok(true);
        }
        self.confirm_if_sent(key).await
    }

    pub(super) fn confirm(self: &Arc<Self>, key: Uuid, run_id: RunId, status: Status) {
        self.learn(|knowledge| {
            // It may have been seen already, and taken for somebody else's run.
            let same = |run: &RunRecord| run.key != key && run.run_id.as_ref() == Some(&run_id);
            let adopted = !knowledge.sending && knowledge.record().runs().iter().any(same);
            match (knowledge.record().run(key).is_some(), adopted) {
                _ if knowledge.record().run(key).is_some_and(|run| run.run_id.is_some()) => {}
                (true, false) => knowledge.edit(key, |run| {
                    (run.run_id, run.requested_at) = (Some(run_id), clock::now());
                    run.observe(status, clock::now());
                }),
                (true, true) => knowledge.edit(key, |run| {
                    run.superseded = true;
                    run.observe(Status::Cancelled, clock::now());
                }),
                (false, false) => {
                    knowledge.push_run(key, |run| (run.run_id, run.status) = (Some(run_id), status))
                }
                (false, true) => {}
            }
        });
        self.watch();
    }

    /// Gives the task a follow-up, now or in its turn.
    pub async fn update(self: &Arc<Self>, mut request: RunRequest) -> Result<Sent, ClientError> {
        // It must not wait behind a run that should have stopped.
        if self.find_run(is_being_cancelled).is_some() {
            request.strategy = UpdateStrategy::Interrupt;
        }
        let task = self.clone();
        detached(async move {
            let _changing = task.changing.lock().await;
            let in_process = task.peek(|snapshot| snapshot.record.location == Location::InProcess);
            let held = match task.send(request.clone()).await {
                Ok(true) => return Ok(Sent::Delivered),
                Ok(false) => None,
                // Without a thread to look in, trying again could run it twice.
                Err(error @ ClientError::OutcomeUnknown { thread_id: None, .. }) => {
                    return Err(error);
                }
                Err(error) if error.is_transient() && !in_process => Some(error),
                Err(error) => return Err(error),
            };
            Ok(task.hold(&request, held))
        })
        .await
    }

    /// Puts a follow-up in the record, for the watcher to send.
    pub fn hold(self: &Arc<Self>, request: &RunRequest, why: Option<ClientError>) -> Sent {
        self.learn(|knowledge| {
            knowledge.push_run(request.key, |run| {
                run.unsent = Some((request.strategy, request.text().into()))
            });
            if !matches!(why, Some(ClientError::OutcomeUnknown { .. })) {
                knowledge.held.insert(request.key, Fate::Untried);
            }
        });
        self.watch();
        Sent::Held(why)
    }

    /// Sends a follow-up. Returns false if it isn't its turn yet.
    pub(super) async fn send(self: &Arc<Self>, request: RunRequest) -> Result<bool, ClientError> {
        let features = self.link.features().await?;
        let key = request.key;
        // The run before may have ended, and its outcome may be unreadable afterwards.
        self.refresh().await;
        if self.find_run(|run| run.key == key && run.run_id.is_some()).is_some() {
            return Ok(true);
        }
        let earlier_held = self.find_run(is_held).is_some_and(|held| held.key != key);
        let busy = self.find_run(|run| run.run_id.is_some() && run.status.is_working()).is_some();
        let queues = busy && request.strategy == UpdateStrategy::Enqueue;
        if earlier_held || (queues && !features.queue) {
            return Ok(false);
        }
        let (_, before) = self.last_sent()?;
        let status = if queues { Status::Pending } else { Status::Running };
        self.follow(key, status, self.link.client.update(&before, request)).await.map(|()| true)
    }

    /// Records the run that `call` makes, and what that did to the run before it.
    async fn follow(
        self: &Arc<Self>,
        key: Uuid,
        status: Status,
        call: impl Future<Output = Result<RunId, ClientError>>,
    ) -> Result<(), ClientError> {
        let (before_key, before) = self.last_sent()?;
        self.learn(|knowledge| knowledge.sending = true);
        let sent = sending(call).await;
        if let Ok(run_id) = &sent {
            self.confirm(key, run_id.clone(), status);
        }
        self.learn(|knowledge| {
            knowledge.sending = false;
            let asked = knowledge
                .snapshot
                .seen(before_key)
                .is_some_and(|seen| seen.status == Status::Waiting);
            if sent.as_ref().is_ok_and(|run_id| asked || *run_id == before.run_id) {
                knowledge.close_unseen(before_key);
            }
            let replaced = knowledge
                .snapshot
                .seen(before_key)
                .is_some_and(|seen| seen.status == Status::Cancelled && seen.question.is_none());
            knowledge.edit(before_key, |run| run.superseded |= replaced && sent.is_ok());
        });
        sent.map(|_| self.watch())
    }

    /// Passes on a person's answer to the open question.
    pub async fn answer(
        self: &Arc<Self>,
        answer: Value,
        request: RunRequest,
    ) -> Result<(), ClientError> {
        let task = self.clone();
        detached(async move {
            let _changing = task.changing.lock().await;
            let (asker_key, asker) = task.last_sent()?;
            task.watch();
            task.follow(
                request.key,
                Status::Running,
                task.link.client.answer(&asker, answer, request),
            )
            .await?;
            task.learn(|knowledge| knowledge.edit(asker_key, |run| run.superseded = true));
            Ok(())
        })
        .await
    }

    /// Notes that the runs in `record` are to stop, which the watcher then sees to.
    pub fn cancel_later(self: &Arc<Self>, record: &TaskRecord) {
        self.learn(|knowledge| knowledge.request_cancel(record));
        self.watch();
    }

    /// Stops every run. An error says why the stop is unconfirmed.
    pub async fn cancel(self: &Arc<Self>) -> Result<(), ClientError> {
        self.learn(|knowledge| knowledge.request_cancel(&knowledge.record().clone()));
        let task = self.clone();
        let stop = detached(async move {
            let _changing = task.changing.lock().await;
            let stopped = task.stop().await;
            task.watch();
            stopped
        });
        // A change that is under way goes first, and may be slow.
        looking(STOP_LIMIT + Duration::from_secs(1), stop).await
    }

    /// A follow-up of unknown fate may be running, or may have an outcome already.
    pub(super) async fn confirm_held(self: &Arc<Self>) -> Result<(), ClientError> {
        let held: Vec<_> = self.peek(|snapshot| {
            snapshot.record.runs().iter().filter(|run| is_held(run)).map(|run| run.key).collect()
        });
        for key in held {
            match self.confirm_if_sent(key).await {
                Ok(_) => {}
                Err(ClientError::Unsupported(_)) => {
                    self.knowledge.lock().held.insert(key, Fate::Untraceable);
                }
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }

    pub(super) async fn stop(self: &Arc<Self>) -> Result<(), ClientError> {
        self.confirm_launch().await?;
        self.confirm_held().await?;
        let mut asked = Ok(());
        let stopped = timeout(STOP_LIMIT, async {
            if let Ok((_, run)) = self.last_sent() {
                asked = match self.link.client.cancel(&run).await {
                    Err(ClientError::NotFound(_) | ClientError::Http { status: 404, .. }) => Ok(()),
                    asked => asked,
                };
            }
            self.learn(|knowledge| knowledge.cancel_taken = asked.is_ok());
            for pause in (0..).map(|round: u32| Duration::from_millis(20 << round.min(4))) {
                self.refresh().await;
                let live = self.learn(|knowledge| {
                    // A follow-up of unknown fate ends here only if the server took the cancel.
                    if asked.is_ok() {
                        knowledge.cancel_unsent();
                    }
                    knowledge.record().is_live()
                });
                if !live || asked.is_err() {
                    return !live;
                }
                sleep(pause).await;
            }
            false
        });
        match stopped.await {
            Ok(true) => asked,
            _ => asked.and(Err(ClientError::StillRunning)),
        }
    }
}

pub(super) fn is_held(run: &RunRecord) -> bool {
    run.unsent.is_some() && !run.status.is_terminal()
}

pub(super) fn unconfirmed_launch() -> ClientError {
    ClientError::Unreachable("it has not confirmed the task's launch yet".into())
}

pub(super) fn is_being_cancelled(run: &RunRecord) -> bool {
    run.cancel_requested && !run.status.is_terminal()
}
