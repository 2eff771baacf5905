//! One machine, and the loop that carries out its requests.

use std::{panic::AssertUnwindSafe, pin::pin, slice, sync::Arc};

use asyncagent_core::{ClientError, TaskId, TaskRecord, Timestamp, Uuid, clock};
use futures::FutureExt;
use parking_lot::Mutex;
use tokio::{sync::Notify, time::timeout};

use super::{Board, CALL_LIMIT, LOOK_LIMIT, Link, TaskView, look, within};
use crate::{
    machine::{Event, Machine, Order, Reply, Request},
    outcome::Pages,
};

pub struct Task {
    /// The key of its launch, which names it before it has an id.
    pub key: Uuid,
    pub link: Arc<Link>,
    pub(super) board: Arc<Board>,
    pub(super) state: Mutex<State>,
    changed: Notify,
}

pub(super) struct State {
    pub machine: Machine,
    /// The host's record, as it was last seen, and as it will be if the host saves what it was handed.
    pub saved: Option<TaskRecord>,
    pub handed: Option<TaskRecord>,
    /// The id and the timer that its link has it under.
    pub kept_as: Option<TaskId>,
    pub timer: Option<Timestamp>,
    /// Whether a reader is part of the way through its result.
    pub is_being_read: bool,
    /// The file that it is part of the way through.
    pub open_file: Option<OpenFile>,
    /// How often the watcher has swept since a conversation last asked about it.
    pub idle_sweeps: u32,
}

/// A text file of a result, which is fetched once for all its pages.
#[derive(Clone)]
pub struct OpenFile {
    pub run: Uuid,
    /// As the reader spelled it.
    pub name: String,
    pub pages: Arc<Pages>,
}

impl State {
    /// Whether there is nothing left to follow for a host that has this record.
    pub fn is_closed_by(&self, record: Option<&TaskRecord>) -> bool {
        let is_told = |(key, _)| {
            let run = record.and_then(|record| record.run(key)).or(self.machine.record().run(key));
            run.is_none_or(|run| !run.is_open())
        };
        !self.machine.is_active() && self.machine.seen().all(is_told)
    }

    pub fn has_news(&self) -> bool {
        self.wakes()
            && TaskView::new(&self.machine, self.handed.as_ref().or(self.saved.as_ref())).has_news()
    }

    fn wakes(&self) -> bool {
        self.machine.spec().is_none_or(|spec| spec.notify_parent)
    }
}

impl Task {
    pub(super) fn new(machine: Machine, link: Arc<Link>, board: Arc<Board>) -> Self {
        let key = machine.record().runs()[0].key;
        let state = State {
            machine,
            saved: None,
            handed: None,
            kept_as: None,
            timer: None,
            is_being_read: false,
            open_file: None,
            idle_sweeps: 0,
        };
        Self { key, link, board, state: state.into(), changed: Notify::new() }
    }

    pub fn read<T>(&self, read: impl FnOnce(&Machine) -> T) -> T {
        read(&self.state.lock().machine)
    }

    pub fn view(&self, saved: Option<&TaskRecord>) -> TaskView {
        self.read(|machine| TaskView::new(machine, saved))
    }

    pub fn wakes(&self) -> bool {
        self.state.lock().wakes()
    }

    /// Waits until `ready` gives a value.
    pub async fn until<T>(&self, mut ready: impl FnMut(&Machine) -> Option<T>) -> T {
        loop {
            let changed = pin!(self.changed.notified());
            if let Some(value) = self.read(&mut ready) {
                return value;
            }
            changed.await;
        }
    }

    /// Takes in the host's record.
    pub fn absorb(self: &Arc<Self>, saved: &TaskRecord) {
        self.update(|state, now| {
            (state.handed, state.idle_sweeps) = (None, 0);
            if state.saved.as_ref() != Some(saved) {
                state.machine.handle(Event::Saved(saved), now);
                state.saved = Some(saved.clone());
                self.board.flag(self, false);
            }
        });
    }

    /// Notes the record that the host is being handed, whose news needn't be announced again.
    pub fn hand_over(self: &Arc<Self>, record: &TaskRecord, is_being_read: bool) {
        self.update(|state, _| {
            (state.handed, state.is_being_read) = (Some(record.clone()), is_being_read);
            // One notice may not have had room for all its notes.
            if state.machine.notes().next().is_some() && self.board.is_followed() {
                self.board.flag(self, state.has_news());
            }
        });
    }

    pub fn open_file(&self) -> Option<OpenFile> {
        self.state.lock().open_file.clone()
    }

    /// Keeps a file, and the task with it, for a reader that will want its next page.
    pub fn keep_open(self: &Arc<Self>, file: Option<OpenFile>) {
        self.update(|state, _| (state.is_being_read, state.open_file) = (file.is_some(), file));
    }

    pub fn handle(self: &Arc<Self>, event: Event<'_>) {
        self.update(|state, now| state.machine.handle(event, now));
    }

    /// Changes the state, then carries out the machine's requests until one has to wait.
    pub(super) fn update(self: &Arc<Self>, change: impl FnOnce(&mut State, Timestamp)) {
        let mut next = self.advance(change);
        while let Some(request) = next {
            let mut work = Box::pin(self.clone().carry_out(request));
            // In-process, most requests are answered at once. Any other runs to its end even if
            // its caller is dropped, so that what it did is known.
            let Some(reply) = (&mut work).now_or_never() else {
                let task = self.clone();
                tokio::spawn(work.map(move |reply| task.handle(Event::Reply(reply))));
                return;
            };
            next = self.advance(|state, now| state.machine.handle(Event::Reply(reply), now));
        }
    }

    fn advance(self: &Arc<Self>, change: impl FnOnce(&mut State, Timestamp)) -> Option<Request> {
        let (mut state, now) = (self.state.lock(), clock::now());
        let (revision, was_behind) = (state.machine.revision(), state.machine.is_behind());
        change(&mut state, now);
        let request = if self.link.is_closed() { None } else { state.machine.poll(now) };
        self.link.keep(self, &mut state);
        if state.machine.revision() != revision || state.machine.is_behind() && !was_behind {
            self.board.flag(self, self.board.is_followed() && state.has_news());
            self.changed.notify_waiters();
        }
        request
    }

    async fn carry_out(self: Arc<Self>, request: Request) -> Reply {
        let client = &self.link.client;
        match request {
            Request::Features => {
                Reply::Features(guarded(within(LOOK_LIMIT, client.features())).await)
            }
            Request::Look => {
                Box::pin(look(slice::from_ref(&self), false, LOOK_LIMIT)).await;
                Reply::Looked
            }
            Request::Find(key, thread_id) => {
                Reply::Find(key, guarded(self.link.find(&thread_id, key)).await)
            }
            Request::Cancel(task) => {
                Reply::Cancel(guarded(within(LOOK_LIMIT, client.cancel(&task))).await)
            }
            Request::Send(key, order, before) => {
                let send = async {
                    match (order, before) {
                        (Order::Launch(launch), _) => client.start(*launch).await,
                        (Order::FollowUp(run), Some(task)) if run.messages.is_empty() => {
                            Ok(task.with_run(client.retry(&task, *run).await?))
                        }
                        (Order::FollowUp(run), Some(task)) => {
                            Ok(task.with_run(client.update(&task, *run).await?))
                        }
                        (Order::Answer(run, value, _), Some(task)) => {
                            Ok(task.with_run(client.answer(&task, value, *run).await?))
                        }
                        (_, None) => {
                            Err(ClientError::Refused("the task has no run to follow".into()))
                        }
                    }
                };
                let late = |_| Err(unknown(format!("no answer in {CALL_LIMIT:?}")));
                Reply::Send(
                    key,
                    guarded(timeout(CALL_LIMIT, send).map(|sent| sent.unwrap_or_else(late))).await,
                )
            }
        }
    }
}

impl Drop for Task {
    fn drop(&mut self) {
        self.board.forget(self.key);
    }
}

fn unknown(cause: String) -> ClientError {
    ClientError::OutcomeUnknown { thread_id: None, cause }
}

/// A client that panics must not leave the machine waiting for its reply.
async fn guarded<T>(call: impl Future<Output = Result<T, ClientError>>) -> Result<T, ClientError> {
    AssertUnwindSafe(call)
        .catch_unwind()
        .await
        .unwrap_or_else(|_| Err(unknown("the client panicked".into())))
}
