//! The life of a thread's runs, in the steps that [`decide`](super::decide) puts together.

use std::{ops::Range, sync::Arc};

use asyncagent_core::{Message, Question, RunId, Status, Timestamp, Unanswered, Usage};
use serde_json::Value;

use super::{Change, Claim, Delivery, Ending, Exit, Hold, Owner, bounds};
use crate::{
    Draft, Letter, NewRun, Run, RunSettings, ServerError, StateWrite, Step, Strategy, Thread, User,
    Webhook,
    run::{Sequel, Work},
    thread::Orphans,
};

/// How many runs may wait behind a thread's current one.
const MAX_QUEUE: usize = 100;
/// How much input they may hold together, since it is loaded with the thread.
const MAX_QUEUE_BYTES: usize = 16 << 20;
/// A run is failed once it has crashed its process this often without saving a step.
const MAX_CRASHES: u32 = 5;

pub const DROPPED: &str =
    "The last question was dropped with no answer, so what it asked about never ran.";

/// A thread being changed, and the writes that go with it.
pub struct Edit {
    pub thread: Thread,
    pub change: Change,
    /// The origin of the first run that this change cuts short.
    cut_short: Option<RunId>,
    /// A claim that only its own worker can end, or that worker's death.
    held: Option<Claim>,
    /// Whether that worker waits for the answer to a question.
    is_paused: bool,
    pub(super) now: Timestamp,
}

impl Edit {
    pub fn new(thread: Thread, now: Timestamp) -> Self {
        let change =
            Change { dirty: true, first_message: thread.message_count, ..Change::default() };
        let held = thread.claim.filter(|claim| claim.hold != Hold::Plain);
        let is_paused = held.is_some() && !thread.is_stopping() && thread.question().is_some();
        Self { thread, change, cut_short: None, held, is_paused, now }
    }

    pub fn done(mut self) -> Change {
        if let Some(origin) = self.cut_short.take().filter(|_| self.thread.has_children) {
            // A conversation at the top outlives its runs, and so does a task that is given another.
            let is_over = self.thread.is_task() && self.thread.current.is_none();
            self.leave(if is_over { Orphans::All } else { Orphans::Of(origin) });
        }
        self.thread.updated_at = self.now.max(self.thread.updated_at);
        self.thread.message_count = self.position();
        if self.thread.need().is_none() {
            self.thread.claim = None;
        }
        if let Some(held) = self.held.filter(|_| self.thread.claim.is_none()) {
            let waits = self.is_paused && self.thread.question().is_some();
            self.thread.claim =
                Some(if waits { held } else { Claim { hold: Hold::Stopping, ..held } });
        }
        Change {
            user: self.thread.user.clone(),
            thread: Some(Arc::new(self.thread)),
            ..self.change
        }
    }

    /// No graph runs until the orphans are stopped, so no later run can have left any of its own.
    pub fn leave(&mut self, orphans: Orphans) {
        if self.thread.last.is_some() && (orphans == Orphans::All || self.thread.orphans.is_none())
        {
            self.thread.orphans = Some(orphans);
        }
        // A standby that is under way wouldn't notice.
        self.thread.claim.take_if(|_| self.thread.current.is_none());
    }

    fn cut(&mut self, run: Option<Arc<Run>>) {
        self.cut_short = self.cut_short.take().or(run.map(|run| run.origin().clone()));
    }

    /// The position of the next message.
    pub(super) fn position(&self) -> usize {
        self.change.first_message + self.change.messages.len()
    }

    pub(super) fn append(&mut self, messages: impl IntoIterator<Item = Message>) {
        for message in messages {
            self.thread.open_calls.append(
                &mut self.change.messages,
                message,
                Unanswered::Interrupted,
            );
        }
    }

    pub(super) fn record(&mut self, run: &Arc<Run>) {
        match self.change.runs.iter_mut().find(|known| known.id == run.id) {
            Some(known) => *known = run.clone(),
            None => self.change.runs.push(run.clone()),
        }
    }

    pub fn add_run(
        &mut self,
        new: NewRun,
        user: Option<&User>,
        fresh_id: RunId,
        worker: Option<Owner>,
    ) -> Result<(), ServerError> {
        let goes_on =
            new.answer.is_some() || new.is_retry || new.settings.strategy == Strategy::Steer;
        let mut run = self.pending_run(new.id.unwrap_or(fresh_id), new.graph_id, new.settings);
        self.complete_settings(&mut run, new.keeps_settings || goes_on, user);
        if let Some(answer) = new.answer {
            self.answer(&mut run, answer)?;
        } else if new.is_retry {
            self.retry(&mut run)?;
        } else if self.thread.question().is_some() {
            if new.keeps_question {
                return Err(ServerError::OpenQuestion);
            }
            self.cut(self.thread.last.clone());
        }
        self.make_room(run.settings.strategy, &new.messages)?;

        let Thread { queue, current, last, .. } = &mut self.thread;
        let before = queue.last_mut().map(|(run, _)| run).or(current.as_mut()).or(last.as_mut());
        // What follows it may have been cancelled in the queue, and keeps its place.
        if let Some(before) = before.filter(|before| before.next_run.is_none()) {
            let linked = Arc::make_mut(before);
            (linked.next_run, linked.answered) = (Some(run.id.clone()), run.is_answer());
            let before = before.clone();
            self.record(&before);
        }
        self.thread.run_count += 1;
        let (run_id, is_answer) = (run.id.clone(), run.is_answer());
        if self.thread.current.is_some() {
            let run = Arc::new(run);
            self.record(&run);
            self.thread.queue.push((run, new.messages.into()));
        } else {
            self.give_turn(run, new.messages);
            match (self.held, worker) {
                (Some(paused), _) if self.is_paused && is_answer => self.start(paused),
                (None, Some(worker)) => self.claim(worker),
                _ => {}
            }
        }
        self.change.subject = self.thread.run(&run_id).cloned();
        Ok(())
    }

    fn pending_run(&self, id: RunId, graph_id: Arc<str>, settings: RunSettings) -> Run {
        Run {
            id,
            thread_id: self.thread.id.clone(),
            number: self.thread.run_count,
            graph_id,
            status: Status::Pending,
            settings: Arc::new(settings),
            created_at: self.now,
            started_at: None,
            updated_at: self.now,
            attempt: 0,
            crashes: 0,
            messages: None,
            input: 0..0,
            reply: None,
            steps: 0,
            activity: None,
            usage: Usage::default(),
            error: None,
            question: None,
            answers: 0..0,
            inline_answers: Vec::new(),
            next_run: None,
            answered: false,
            open_before: Default::default(),
            irreversible: false,
            continues: None,
            was_answered_once: false,
            sequel: Sequel::default(),
            notes: 0..0,
            work: Work::default(),
        }
    }

    /// Adds what its user fixes and, if it `keeps` them, those of the run before.
    fn complete_settings(&self, run: &mut Run, keeps: bool, user: Option<&User>) {
        let newest = self.thread.queue.last().map(|(run, _)| run).or(self.thread.latest());

        if let Some(before) = newest.filter(|_| keeps) {
            keep_settings(Arc::make_mut(&mut run.settings), &before.settings);
        }
        if let Some(user) = user.filter(|user| !user.context.is_empty()) {
            let settings = Arc::make_mut(&mut run.settings);
            if user.context.iter().any(|(key, value)| settings.context.get(key) != Some(value)) {
                Arc::make_mut(&mut settings.context).extend(user.context.clone());
            }
            settings.fixed = user.context.keys().cloned().collect();
        }
        // A store writes large settings once for all the runs that share them.
        if let Some(before) = newest.filter(|before| before.settings == run.settings) {
            run.settings = before.settings.clone();
        }
    }

    fn make_room(&mut self, strategy: Strategy, input: &[Message]) -> Result<(), ServerError> {
        match strategy {
            Strategy::Reject if self.thread.current.is_some() => return Err(ServerError::Busy),
            Strategy::Enqueue | Strategy::Steer if self.thread.queue.len() >= MAX_QUEUE => {
                return Err(ServerError::Limit {
                    name: "queued runs on one thread",
                    limit: MAX_QUEUE,
                });
            }
            Strategy::Enqueue | Strategy::Steer
                if !self.thread.queue.is_empty() && self.queued_bytes(input) > MAX_QUEUE_BYTES =>
            {
                return Err(ServerError::Limit {
                    name: "bytes queued on one thread",
                    limit: MAX_QUEUE_BYTES,
                });
            }
            Strategy::Reject | Strategy::Enqueue | Strategy::Steer => {}
            Strategy::Interrupt => self.interrupt(),
            Strategy::Rollback => self.roll_back(),
        }
        Ok(())
    }

    fn queued_bytes(&self, more: &[Message]) -> usize {
        let inputs = self.thread.queue.iter().map(|(_, input)| &**input).chain([more]);
        inputs.map(|input| serde_json::to_vec(input).map_or(0, |json| json.len())).sum()
    }

    /// Makes the run current and stores its input, so that nothing later can lose it.
    fn give_turn(&mut self, mut run: Run, input: impl IntoIterator<Item = Message>) {
        let start = self.position();
        run.open_before = self.thread.open_calls.clone();
        if !run.is_sequel() {
            if self.thread.question().is_some() {
                self.note_dropped();
            }
            let last = self.thread.last.as_ref();
            // Files that no result has shown yet are the next one's.
            run.work.files =
                last.filter(|last| last.status != Status::Success).and_then(|last| last.work.files);
        }
        let first_input = self.position();
        self.append(input);
        run.messages = Some(start..self.position());
        if !run.is_sequel() {
            run.input = first_input..self.position();
        }
        let run = Arc::new(run);
        self.record(&run);
        self.thread.current = Some(run);
        self.thread.claim = None;
    }

    fn next_turn(&mut self) {
        if self.thread.current.is_none() && !self.thread.queue.is_empty() {
            let (run, input) = self.thread.queue.remove(0);
            self.give_turn(Arc::unwrap_or_clone(run), input.iter().cloned());
        }
    }

    fn edit_current(&mut self, change: impl FnOnce(&mut Run)) {
        if let Some(mut run) = self.thread.current.take() {
            change(Arc::make_mut(&mut run));
            self.record(&run);
            self.thread.current = Some(run);
        }
    }

    pub fn claim(&mut self, worker: Owner) {
        self.start(Claim { owner: worker, writes: 0, hold: Hold::Plain });
    }

    fn start(&mut self, claim: Claim) {
        let now = self.now;
        let deadline = self.thread.current.as_ref().and_then(|run| run.deadline());
        if deadline.is_some_and(|deadline| deadline <= now) {
            return self.finish(Ending::Timeout);
        }
        self.thread.claim = Some(claim);
        self.edit_current(|run| {
            run.status = Status::Running;
            run.attempt += 1;
            run.started_at.get_or_insert(now);
            run.updated_at = now;
        });
    }

    /// Returns false if the thread no longer holds the run.
    pub fn set_webhook(&mut self, id: &RunId, webhook: Option<(Webhook, Box<Value>)>) -> bool {
        let Thread { queue, current, last, .. } = &mut self.thread;
        let mut held = queue.iter_mut().map(|(run, _)| run).chain(current).chain(last);
        let Some(run) = held.find(|run| run.id == *id) else { return false };
        let settings = Arc::make_mut(&mut Arc::make_mut(run).settings);
        (settings.webhook, settings.push) = webhook.unzip();
        let run = run.clone();
        self.record(&run);
        // Its end may have come just before this.
        self.queue_webhook(&run);
        true
    }

    pub fn set_state(&mut self, state: Vec<StateWrite>, removed: Vec<(String, String)>) {
        self.thread.has_state |= !state.is_empty();
        self.change.state.extend(state);
        self.change.removed_state.extend(removed);
    }

    pub fn save(&mut self, step: Step) {
        if step.takes_steers {
            self.take_steers();
        }
        let has_effects =
            !(step.state.is_empty() && step.files.is_empty() && step.notes.is_empty());
        let progressed = !step.messages.is_empty() || has_effects;
        let irreversible = has_effects || step.standby == Some(true);
        let (usage, first) = (Usage::of(&step.messages), self.change.messages.len());
        self.append(step.messages);
        self.set_state(step.state, step.removed_state);
        self.thread.standby = step.standby.unwrap_or(self.thread.standby);
        self.thread.usage += step.usage_elsewhere;
        self.keep_output(step.data, step.files);
        self.post_notes(step.notes);

        let end = self.position();
        let Some(run) = self.thread.current.as_mut().map(Arc::make_mut) else { return };
        let reply = self.change.messages[first..].iter().rposition(Message::is_reply);
        run.reply = reply.map(|at| self.change.first_message + first + at).or(run.reply);
        run.messages = run.messages.take().map(|messages| messages.start..end);
        run.usage += usage;
        self.thread.usage += usage;
        self.change.spent = (!usage.is_zero()).then(|| (run.graph_id.clone(), usage));
        run.irreversible |= irreversible;
        run.activity = step.activity.map(bounds::activity).or(run.activity.take());
        if step.spends_answers {
            (run.answers.start, run.inline_answers) = (run.answers.end, Vec::new());
        }
        run.updated_at = self.now;
        if progressed {
            run.steps += 1;
            run.crashes = 0;
        }
    }

    fn keep_output(&mut self, data: Option<Arc<Value>>, files: Vec<(String, Arc<[u8]>)>) {
        let Some(Run { number, work, .. }) = self.thread.current.as_mut().map(Arc::make_mut) else {
            return;
        };
        if let Some(data) = data {
            work.data = Some(*number);
            self.change
                .blobs
                .extend(work.data_blob().map(|name| (name, data.to_string().into_bytes().into())));
        }
        for (name, bytes) in files {
            work.files.get_or_insert(*number);
            self.change.blobs.extend(work.files_prefix().map(|prefix| (prefix + &name, bytes)));
        }
    }

    /// Nothing else joins the inbox while a run is at work, so its notes lie together.
    fn post_notes(&mut self, notes: Vec<String>) {
        if notes.is_empty() || self.thread.current.is_none() {
            return;
        }
        let posted = self.post(notes.into_iter().map(|text| Letter::Note { text }));
        self.edit_current(|run| {
            run.work.first_note.get_or_insert(posted.start);
            run.notes = if run.notes.is_empty() { posted } else { run.notes.start..posted.end };
        });
    }

    /// Appends to the inbox, and says where.
    pub(super) fn post(&mut self, letters: impl IntoIterator<Item = Letter>) -> Range<usize> {
        let first = self.thread.inbox_count;
        for letter in letters {
            self.change.inbox.push((self.thread.inbox_count, letter));
            self.thread.inbox_count += 1;
        }
        first..self.thread.inbox_count
    }

    pub fn keep_draft(&mut self, draft: Option<(RunId, Draft)>) {
        let is_current = |id: &RunId| self.thread.current.as_ref().is_some_and(|run| run.id == *id);
        let draft = draft.filter(|(writer, _)| is_current(writer));
        if let Some(message) = draft.and_then(|(_, draft)| draft.into_message(self.position())) {
            self.save(message.into());
        }
    }

    /// Has the run wait for a person, with its worker alive.
    pub fn pause(&mut self, question: Value) {
        let held = self.thread.claim;
        self.finish(Ending::Question(question));
        (self.held, self.is_paused) = (held, true);
    }

    pub fn finish(&mut self, ending: Ending) {
        self.held = None;
        match ending {
            Ending::Success(step) => {
                self.save(step);
                self.end_current(Status::Success, |_| {});
            }
            Ending::Error(text) => {
                self.end_current(Status::Error, |run| run.error = Some(bounds::error(text)))
            }
            Ending::Timeout => self.end_current(Status::Timeout, |run| {
                let timeout = run.settings.timeout.unwrap_or_default();
                run.error = Some(format!("stopped at its timeout of {timeout:?}"));
            }),
            Ending::Question(value) => self.end_current(Status::Waiting, |run| {
                run.question =
                    Some(Question { id: run.id.as_str().replace('-', ""), value }.into());
            }),
        }
        self.next_turn();
    }

    fn end_current(&mut self, status: Status, detail: impl FnOnce(&mut Run)) {
        let Some(mut run) = self.thread.current.take().map(Arc::unwrap_or_clone) else { return };
        if !matches!(status, Status::Success | Status::Waiting) {
            self.cut_short.get_or_insert_with(|| run.origin().clone());
            self.thread.open_calls.close(&mut self.change.messages, Unanswered::Interrupted);
        }
        run.messages = run.messages.map(|messages| messages.start..self.position());
        detail(&mut run);
        self.thread.last = Some(self.end(run, status));
        self.thread.claim = None;
    }

    fn end(&mut self, run: Run, status: Status) -> Arc<Run> {
        let run = Arc::new(Run { status, updated_at: self.now, activity: None, ..run });
        self.record(&run);
        self.change.ended.push(run.clone());
        self.queue_webhook(&run);
        run
    }

    fn queue_webhook(&mut self, run: &Run) {
        if run.settings.webhook.is_some() && !run.status.is_working() {
            let id = format!("{}.{}.{}", run.thread_id, run.id, run.status);
            let mut shown = run.clone();
            Arc::make_mut(&mut shown.settings).context = Arc::default();
            self.change.webhooks.push(Delivery { id, run: shown.into(), attempts: 0 });
        }
    }

    /// Cancels every live run. A follow-up that hasn't begun leaves nothing for a later run to act on.
    pub fn cancel_all(&mut self) {
        self.drop_question();
        self.cancel_current();
        for (run, _) in std::mem::take(&mut self.thread.queue) {
            self.end(Arc::unwrap_or_clone(run), Status::Cancelled);
        }
    }

    fn cancel_current(&mut self) {
        let is_unbegun =
            |run: &&Arc<Run>| run.number > 0 && run.started_at.is_none() && !run.is_sequel();
        if let Some(run) = self.thread.current.as_ref().filter(is_unbegun).cloned() {
            // What precedes its input tells of a question that it dropped, which stays dropped.
            (self.change.truncate, self.change.first_message) = (true, run.input.start);
            let dropped_a_question =
                run.messages.as_ref().is_some_and(|own| own.start < run.input.start);
            self.thread.open_calls =
                if dropped_a_question { Default::default() } else { run.open_before.clone() };
            self.edit_current(|run| run.input.end = run.input.start);
        }
        self.end_current(Status::Cancelled, |_| {});
    }

    fn take_back_messages(&mut self, run: &Run) {
        if let Some(messages) = &run.messages {
            (self.change.truncate, self.change.first_message) = (true, messages.start);
            self.thread.open_calls = run.open_before.clone();
        }
    }

    /// Cancels every live run for a new one. The input of each joins the conversation.
    fn interrupt(&mut self) {
        while self.thread.current.is_some() {
            self.end_current(Status::Cancelled, |_| {});
            self.next_turn();
        }
    }

    /// Cancels the run that waits for a person, if there is one.
    pub fn drop_question(&mut self) {
        if self.thread.question().is_some() {
            self.note_dropped();
            self.thread.current = self.thread.last.take();
            self.end_current(Status::Cancelled, |_| {});
        }
    }

    /// Has the transcript say that a question will get no answer.
    fn note_dropped(&mut self) {
        if self.thread.last.as_ref().is_some_and(|asker| asker.was_answered_once) {
            return self
                .thread
                .open_calls
                .close(&mut self.change.messages, Unanswered::Interrupted);
        }
        match self.thread.question().filter(|_| self.thread.has_open_calls()).cloned() {
            Some(asked) => self.thread.open_calls.close_for(&mut self.change.messages, &asked),
            None => self.append([Unanswered::Dropped.mark(Message::system(DROPPED))]),
        }
    }

    /// Returns false if the run is over.
    pub fn cancel_one(&mut self, id: &RunId, rollback: bool) -> bool {
        if let Some(place) = self.thread.queue.iter().position(|(run, _)| run.id == *id) {
            let (run, _) = self.thread.queue.remove(place);
            match rollback {
                true => self.delete(run),
                false => drop(self.end(Arc::unwrap_or_clone(run), Status::Cancelled)),
            }
        } else if self.thread.is_live() && self.thread.latest().is_some_and(|run| run.id == *id) {
            self.drop_question();
            match rollback {
                true => self.roll_back_current(),
                false => self.cancel_current(),
            }
            self.next_turn();
        } else {
            return false;
        }
        true
    }

    /// Deletes a run that was live. Its webhook and its watchers hear that it was cancelled.
    fn delete(&mut self, run: Arc<Run>) {
        let run = self.end(Arc::unwrap_or_clone(run), Status::Cancelled);
        self.change.runs.retain(|known| known.id != run.id);
        self.forget(run);
    }

    /// The next run takes its place after the one before it.
    fn forget(&mut self, run: Arc<Run>) {
        let Thread { queue, current, last, .. } = &mut self.thread;
        let mut held = queue.iter_mut().map(|(run, _)| run).chain(current).chain(last);
        if let Some(before) = held.find(|before| before.next_run.as_ref() == Some(&run.id)) {
            let unlinked = Arc::make_mut(before);
            unlinked.next_run.clone_from(&run.next_run);
            unlinked.answered &= !run.is_answer() || run.status != Status::Cancelled;
            let before = before.clone();
            self.record(&before);
        }
        self.change.deleted_runs.push(run);
    }

    fn roll_back_current(&mut self) {
        // Orphans are stopped by a worker of the last run's graph.
        let must_stay = self.thread.has_children && self.thread.last.is_none();
        if self.thread.current.as_ref().is_some_and(|run| run.irreversible || must_stay) {
            return self.end_current(Status::Cancelled, |_| {});
        }
        let Some(run) = self.thread.current.take() else { return };
        self.take_back_messages(&run);
        // Its question is open again, and must not find this answer.
        self.thread.inbox_count -= usize::from(run.answers.end > 0);
        if let Some(asker) = self.thread.last.as_mut().filter(|_| run.is_answer()) {
            Arc::make_mut(asker).was_answered_once = true;
        }
        self.cut(Some(run.clone()));
        self.thread.claim = None;
        self.delete(run);
    }

    pub fn roll_back(&mut self) {
        self.roll_back_current();
        for (run, _) in std::mem::take(&mut self.thread.queue) {
            self.delete(run);
        }
    }

    pub fn delete_run(&mut self, run: Arc<Run>) -> Result<(), ServerError> {
        let is_last = self.thread.last.as_ref().is_some_and(|last| last.id == run.id);
        // A wake is made from the last run.
        if run.status.is_working()
            || (is_last && (self.thread.standby || self.thread.orphans.is_some()))
        {
            return Err(ServerError::Busy);
        }
        self.thread.last.take_if(|_| is_last);
        self.forget(run);
        Ok(())
    }

    pub fn release(&mut self, exit: Exit) {
        let was_stopping = self.thread.is_stopping();
        (self.thread.claim, self.held) = (None, None);
        if was_stopping {
            // Its end shows only now.
            return self.thread.last.clone().iter().for_each(|last| self.record(last));
        }
        self.edit_current(|run| {
            (run.status, run.activity) = (Status::Pending, None);
            run.crashes += u32::from(matches!(exit, Exit::Crash { .. }));
            run.attempt -= u32::from(exit == Exit::Unstarted);
        });
        let crashes = self.thread.current.as_ref().map_or(0, |run| run.crashes);
        if crashes >= MAX_CRASHES && exit == (Exit::Crash { prime_suspect: true }) {
            self.finish(Ending::Error(format!(
                "the process died {crashes} times while this run was going, with no step saved in between"
            )));
        }
    }
}

fn keep_settings(settings: &mut RunSettings, before: &RunSettings) {
    if settings.context.is_empty() {
        (settings.context, settings.fixed) = (before.context.clone(), before.fixed.clone());
    }
    settings.timeout = settings.timeout.or(before.timeout);
    settings.recursion_limit = settings.recursion_limit.or(before.recursion_limit);
    if settings.webhook.is_none() {
        (settings.webhook, settings.push) = (before.webhook.clone(), before.push.clone());
    }
}
