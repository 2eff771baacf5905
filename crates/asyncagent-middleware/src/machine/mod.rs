//! One task's rules. Nothing here does I/O or reads a clock.
//!
//! A driver gives [`Machine::handle`] each event, then calls [`Machine::poll`] and carries out the
//! request that it returns, whose reply is the next event. It polls again at [`Machine::timer`].
//! One request is out at a time, so changes land in order. Looks are apart from that, since they
//! change nothing and are batched: see [`Machine::probes`].
//!
//! All of it is a cache of the saved record and of the server. What the model has been told is
//! only in the saved record.

mod looks;
mod phase;
mod plan;
mod replies;
#[cfg(test)]
mod tests;

use std::{sync::Arc, time::Duration};

use asyncagent_core::{
    AsyncSubAgent, ClientError, Features, Launch, Message, Observation, RunId, RunRecord,
    RunRequest, Status, TaskRecord, TaskRef, ThreadId, Timestamp, UpdateStrategy, Uuid,
};
use looks::Looks;
pub use looks::Probe;
use phase::Input;
pub use phase::Phase;
use serde_json::Value;

use crate::{notes::Notes, outcome::Seen};

/// How long a stop may take to show.
pub const STOP_LIMIT: Duration = Duration::from_secs(5);

/// What makes a run.
#[derive(Clone)]
pub enum Order {
    Launch(Box<Launch>),
    /// With no messages, it is a retry.
    FollowUp(Box<RunRequest>),
    /// With the key of the run that asks.
    Answer(Box<RunRequest>, Value, Uuid),
}

#[expect(clippy::large_enum_variant, reason = "an event is passed once, and never stored")]
pub enum Event<'a> {
    /// The host's record, as it is saved.
    Saved(&'a TaskRecord),
    /// A new run. With `in_doubt`, an earlier try may have sent it.
    Order {
        key: Uuid,
        order: Order,
        in_doubt: bool,
    },
    /// One that an earlier try may have sent and then cancelled. It is looked up, and never sent.
    DoomedOrder {
        key: Uuid,
        order: Order,
    },
    /// Stop every run.
    Cancel,
    /// The task may have changed on its server.
    Hint,
    /// Fetch this run's outcome, though the model has had it.
    Reread(Uuid),
    /// A caller has looked this key up, and found its run.
    Found(Uuid, RunId),
    /// Another task of its conversation has the id that its server gave it.
    Renamed(TaskRef),
    Reply(Reply),
    /// The notes that a probe's run has sent, from its `notes_from` on. They come before its answer.
    Notes(&'a Probe, Vec<String>),
    Seen(&'a Probe, Result<Observation, ClientError>),
}

pub enum Request {
    Features,
    Look,
    Find(Uuid, ThreadId),
    /// With the run that it follows, unless it is a launch.
    Send(Uuid, Order, Option<TaskRef>),
    Cancel(TaskRef),
}

pub enum Reply {
    Features(Result<Features, ClientError>),
    Looked,
    Find(Uuid, Result<Option<RunId>, ClientError>),
    Send(Uuid, Result<TaskRef, ClientError>),
    Cancel(Result<(), ClientError>),
}

struct Run {
    key: Uuid,
    phase: Phase,
    /// Kept while it may still have to be sent.
    order: Option<Order>,
    seen: Option<Arc<Seen>>,
    notes: Notes,
    /// Why its last try failed.
    error: Option<ClientError>,
}

impl Run {
    fn new(key: Uuid, phase: Phase, order: Option<Order>) -> Self {
        Self { key, phase, order, seen: None, notes: Notes::starting_at(0), error: None }
    }
}

/// Where the request to stop the task stands.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Stop {
    Unwanted,
    /// A saved record asks for it. It is sent once a look shows that no later run would be hit.
    Saved,
    Due,
    Taken(Timestamp),
}

/// The messages of a follow-up with this text. A retry has none.
pub fn follow_up(text: &str) -> Vec<Message> {
    Vec::from_iter((!text.is_empty()).then(|| Message::human(text)))
}

fn queue_if_a_steer(request: &mut RunRequest) {
    if request.strategy == UpdateStrategy::Steer {
        request.strategy = UpdateStrategy::Enqueue;
    }
}

pub struct Machine {
    /// It holds no reports, and a run only once its first try is over.
    record: TaskRecord,
    /// `None` if its subagent is no longer configured.
    spec: Option<Arc<AsyncSubAgent>>,
    /// In order. Those that the model has been told of are dropped, but for the last.
    runs: Vec<Run>,
    features: Option<Features>,
    stop: Stop,
    looks: Looks,
    request_is_out: bool,
    /// When the next request may go, and how many pauses there have been in a row.
    resume_at: Option<Timestamp>,
    pauses: u32,
    /// Why the last request failed.
    error: Option<ClientError>,
    /// Since when its server hasn't answered, and why.
    stale: Option<(Timestamp, String)>,
    revision: u64,
}

impl Machine {
    /// For a saved task, which [`Event::Saved`] then fills in, or one whose launch is its first order.
    pub fn new(record: TaskRecord, spec: Option<Arc<AsyncSubAgent>>) -> Self {
        Self {
            record,
            spec,
            runs: Vec::with_capacity(1),
            features: None,
            stop: Stop::Unwanted,
            looks: Looks::default(),
            request_is_out: false,
            resume_at: None,
            pauses: 0,
            error: None,
            stale: None,
            revision: 0,
        }
    }

    pub fn handle(&mut self, event: Event<'_>, now: Timestamp) {
        match event {
            Event::Saved(saved) => self.absorb(saved, now),
            Event::Order { key, order, in_doubt } => {
                self.order(key, order, if in_doubt { Phase::InDoubt } else { Phase::Queued });
            }
            Event::DoomedOrder { key, order } => {
                self.order(key, order, Phase::InDoubt);
                self.publish(now);
                self.record.request_cancel(|run| run.key == key);
            }
            Event::Cancel => {
                self.publish(now);
                self.record.request_cancel(|_| true);
                // Even a task that looks finished may have a run that we haven't heard of.
                self.stop = Stop::Due;
                self.hurry();
            }
            Event::Hint => self.looks.want(),
            Event::Reread(key) if self.run(key).is_none() => self.resume(key, now),
            Event::Reread(_) => {}
            Event::Found(key, run_id) => self.found(key, run_id, now),
            Event::Renamed(task) => self.rename(task),
            Event::Reply(reply) => self.take_reply(reply, now),
            Event::Notes(probe, texts) => self.take_notes(probe, texts),
            Event::Seen(probe, answer) => self.observe(probe, answer, now),
        }
        self.reconcile(now);
    }

    fn order(&mut self, key: Uuid, order: Order, phase: Phase) {
        self.runs.retain(|run| run.key != key || run.phase != Phase::Refused);
        if !self.knows(key) || matches!(order, Order::Launch(_)) && self.runs.is_empty() {
            self.runs.push(Run::new(key, phase, Some(order)));
            self.looks.want_before_sending();
            self.hurry();
        }
    }

    pub fn record(&self) -> &TaskRecord {
        &self.record
    }

    pub fn spec(&self) -> Option<&Arc<AsyncSubAgent>> {
        self.spec.as_ref()
    }

    /// Rises whenever there may be something new to save, tell or wait for.
    pub fn revision(&self) -> u64 {
        self.revision
    }

    pub fn stale(&self) -> Option<&(Timestamp, String)> {
        self.stale.as_ref()
    }

    /// What its server last said of each run.
    pub fn seen(&self) -> impl Iterator<Item = (Uuid, &Arc<Seen>)> {
        self.runs.iter().filter_map(|run| Some((run.key, run.seen.as_ref()?)))
    }

    /// The notes that it holds of each run.
    pub fn notes(&self) -> impl Iterator<Item = (Uuid, &Notes)> {
        self.runs.iter().filter(|run| !run.notes.is_empty()).map(|run| (run.key, &run.notes))
    }

    /// Whether this run has been ordered, and not refused.
    pub fn knows(&self, key: Uuid) -> bool {
        match self.run(key) {
            Some(run) => run.phase != Phase::Refused,
            None => self.record.run(key).is_some(),
        }
    }

    /// Once an order's first try is over: its error, or what holds it up if it is kept for later.
    pub fn first_try(&self, key: Uuid) -> Option<Result<Option<ClientError>, ClientError>> {
        let Some(run) = self.run(key) else { return Some(Ok(None)) };
        match run.phase {
            Phase::Refused => run.error.clone().map(Err),
            _ if self.is_on_first_try(run) => None,
            phase if phase.is_unconfirmed() => Some(Ok(run.error.clone().or(self.error.clone()))),
            _ => Some(Ok(None)),
        }
    }

    /// Once a cancel has been carried out, or has met an error.
    pub fn stopped(&self) -> Option<Result<(), ClientError>> {
        let is_stopped = self.stop == Stop::Unwanted && self.doomed().next().is_none();
        self.error.clone().map(Err).or(is_stopped.then_some(Ok(())))
    }

    /// Whether it has anything left to do or to hear.
    pub fn is_active(&self) -> bool {
        self.stop != Stop::Unwanted || self.runs.iter().any(|run| !run.phase.is_over())
    }

    /// Whether it must be driven even if no conversation asks about it.
    pub fn has_duties(&self) -> bool {
        self.stop != Stop::Unwanted
            || self.deadline().is_some()
            || self.runs.iter().any(|run| run.phase.is_unconfirmed())
    }

    /// A request for one of its runs, with its subagent's settings. Only an instruction may steer.
    pub fn request(&self, key: Uuid, messages: Vec<Message>) -> RunRequest {
        let mut request = RunRequest::with_key(key, self.record.graph_id.clone(), messages);
        if let Some(spec) = &self.spec {
            (request.strategy, request.timeout) = (spec.update_strategy, spec.timeout);
            request.webhook.clone_from(&spec.webhook);
        }
        queue_if_a_steer(&mut request);
        request
    }

    fn run(&self, key: Uuid) -> Option<&Run> {
        self.runs.iter().find(|run| run.key == key)
    }

    fn run_mut(&mut self, key: Uuid) -> Option<&mut Run> {
        self.runs.iter_mut().find(|run| run.key == key)
    }

    fn in_phase(&self, phase: Phase) -> Option<&Run> {
        self.runs.iter().find(|run| run.phase == phase)
    }

    /// The last run that the server confirmed.
    fn last_sent(&self) -> Option<(&RunRecord, TaskRef)> {
        let mut runs = self.record.runs().iter().rev();
        runs.find_map(|run| Some((run, self.record.reference(run.run_id.as_ref()?))))
    }

    /// The cancelled runs that have yet to end.
    fn doomed(&self) -> impl Iterator<Item = &Run> {
        let is_doomed = |run: &RunRecord| run.cancel_requested && !run.status.is_terminal();
        self.runs.iter().filter(move |run| self.record.run(run.key).is_some_and(is_doomed))
    }

    fn is_launch(&self, key: Uuid) -> bool {
        self.record.runs()[0].key == key
    }

    fn is_on_first_try(&self, run: &Run) -> bool {
        match self.is_launch(run.key) {
            true => matches!(run.phase, Phase::Queued | Phase::Sending),
            false => run.phase.is_unconfirmed() && self.record.run(run.key).is_none(),
        }
    }

    /// Every change of phase goes through here.
    fn step(&mut self, key: Uuid, input: Input) {
        let Some(run) = self.run_mut(key) else { return };
        let phase = run.phase.after(input);
        if !phase.is_unconfirmed() {
            run.order = None;
        }
        if std::mem::replace(&mut run.phase, phase) != phase {
            self.revision += 1;
        }
    }

    /// A caller is waiting, so the next request goes at once.
    fn hurry(&mut self) {
        (self.resume_at, self.pauses, self.error) = (None, 0, None);
        self.revision += 1;
    }

    /// Adds a run to the record, after the others.
    fn append(&mut self, key: Uuid, now: Timestamp) {
        if self.record.run(key).is_none() {
            let number = self.record.runs().last().map_or(0, |last| last.number.saturating_add(1));
            self.record.merge_run(&RunRecord::new(number, key, now));
            self.revision += 1;
        }
    }

    /// Puts the follow-ups that can't be sent yet in the record, where a restart finds them.
    fn publish(&mut self, now: Timestamp) {
        for place in 0..self.runs.len() {
            let run = &self.runs[place];
            if let Some(Order::FollowUp(request)) =
                run.order.as_ref().filter(|_| self.is_on_first_try(run))
            {
                let (key, unsent) = (run.key, (request.strategy, request.text().into()));
                self.append(key, now);
                self.record.edit(key, |run| run.unsent = Some(unsent));
            }
        }
    }

    fn absorb(&mut self, saved: &TaskRecord, now: Timestamp) {
        self.record.merge(saved);
        self.record.clear_reports();
        let is_forgotten = |run: &Run| {
            (run.phase.is_watched() || run.phase == Phase::Ended)
                && self.record.run(run.key).is_none()
        };
        self.runs.retain(|run| !is_forgotten(run));
        let last_sent = self.last_sent().map(|(run, _)| run.key);
        let is_told = |run: &Run| saved.run(run.key).is_some_and(|run| !run.is_open());
        self.runs.retain(|run| run.phase != Phase::Refused || saved.run(run.key).is_none());
        self.runs
            .retain(|run| !is_told(run) || run.phase == Phase::Ended && Some(run.key) == last_sent);
        for run in saved.runs().iter().filter(|run| run.is_open()) {
            match self.run(run.key).map(|known| known.phase) {
                None => self.resume(run.key, now),
                Some(Phase::Sending | Phase::Ended | Phase::Refused) => {}
                Some(_) if run.status.is_terminal() => {
                    self.runs.retain(|known| known.key != run.key || run.run_id.is_some());
                    self.step(run.key, Input::EndedElsewhere);
                    self.resume(run.key, now);
                }
                Some(_) if run.run_id.is_some() => self.step(run.key, Input::Accepted),
                Some(_) => {}
            }
            self.hold_notes_from(run.key, run.reported_notes, now);
        }
    }

    /// Takes up a run of the record in the phase that its saved form implies.
    fn resume(&mut self, key: Uuid, now: Timestamp) {
        self.looks.want();
        self.revision += 1;
        let Some(saved) = self.record.run(key).filter(|_| self.run(key).is_none()).cloned() else {
            return;
        };
        let phase = match (&saved.run_id, saved.status.is_terminal()) {
            (Some(_), false) => Phase::Live,
            (None, false) => Phase::InDoubt,
            (_, true) => Phase::Unread,
        };
        let order = saved.unsent.as_ref().map(|(strategy, text)| {
            let mut request = self.request(key, follow_up(text));
            request.strategy = *strategy;
            Order::FollowUp(request.into())
        });
        self.runs
            .push(Run { notes: Notes::starting_at(saved.notes), ..Run::new(key, phase, order) });
        self.sort_runs();
        self.looks.want_before_sending();
        // No server can be asked about a run that ended without reaching one.
        if saved.run_id.is_none() && saved.status.is_terminal() {
            let mut seen = Observation::failure(format!(
                "It is unknown whether this was sent: {}",
                self.text_of(&saved)
            ));
            seen.status = saved.status;
            self.note(key, seen, now);
        }
    }

    fn sort_runs(&mut self) {
        let Self { runs, record, .. } = self;
        runs.sort_by_key(|run| record.run(run.key).map_or(u32::MAX, |run| run.number));
    }

    fn text_of<'a>(&'a self, run: &'a RunRecord) -> &'a str {
        match &run.unsent {
            Some((_, text)) if text.is_empty() => "a retry",
            Some((_, text)) => text,
            None if run.number == 0 => &self.record.description,
            None => "a follow-up",
        }
    }

    /// Draws the conclusions that follow from several facts, in whichever order they came.
    fn reconcile(&mut self, now: Timestamp) {
        self.adopt_next_run(now);
        for place in 0..self.runs.len() {
            let (key, phase) = (self.runs[place].key, self.runs[place].phase);
            let Some(run) = self.record.run(key).filter(|_| !phase.is_over()) else { continue };
            let is_overtaken = self.last_sent().is_some_and(|(last, _)| last.number > run.number);
            let is_first = self.runs[..place]
                .iter()
                .all(|run| run.phase.is_over() || run.phase == Phase::Unread);
            let is_taken = matches!(self.stop, Stop::Taken(_));
            match phase {
                Phase::Live | Phase::Overdue if run.cancel_requested => {
                    self.step(key, Input::Cancel);
                    self.stop = if self.stop == Stop::Due { Stop::Due } else { Stop::Saved };
                    self.looks.want_before_sending();
                }
                // A later one was sent only because this one had been cancelled.
                Phase::Queued if is_overtaken || run.cancel_requested && is_first => {
                    self.note(key, Observation::new(Status::Cancelled), now);
                }
                Phase::Untraceable if run.cancel_requested && is_first && is_taken => {
                    let mut seen = Observation::new(Status::Cancelled);
                    seen.error = Some(format!(
                        "It is unknown whether this follow-up had already run: {}",
                        self.text_of(run)
                    ));
                    self.note(key, seen, now);
                }
                Phase::Untraceable if run.cancel_requested && self.stop == Stop::Unwanted => {
                    self.stop = Stop::Due
                }
                _ => {}
            }
        }
        // A cancel stops every run, so it isn't repeated once a later one has been sent.
        let spares_the_last = self.last_sent().is_some_and(|(last, _)| !last.cancel_requested);
        let is_stopping = self.doomed().next().is_some() || self.in_phase(Phase::Overdue).is_some();
        let is_moot = match self.stop {
            Stop::Saved => !is_stopping || spares_the_last,
            Stop::Taken(_) => !is_stopping,
            Stop::Due | Stop::Unwanted => false,
        };
        if is_moot {
            self.stop = Stop::Unwanted;
            self.hurry();
        }
    }
}
