//! Every rule about threads and runs. Nothing here does I/O or reads a clock.

use std::sync::Arc;

use asyncagent_core::{Message, Question, RunId, Status, ThreadId, Timestamp, Unanswered, Usage};

use super::{Change, Claim, Delivery, Ending, Exit, Facts, Op, Owner, tags};
use crate::{
    Draft, NewRun, Run, RunSettings, ServerError, StateWrite, Step, Strategy, Thread,
    thread::Orphans,
};

/// How many runs may wait behind a thread's current one.
const MAX_QUEUE: usize = 100;
/// How much input they may hold together, since it is rewritten with the thread.
const MAX_QUEUE_BYTES: usize = 16 << 20;
/// A run is failed once it has crashed its process this often without saving a step.
const MAX_CRASHES: u32 = 5;

/// What an operation does to a thread.
pub fn decide(id: &ThreadId, facts: Facts, op: Op, now: Timestamp) -> Result<Change, ServerError> {
    let Facts { thread, run: wanted, live_under_root } = facts;
    let Some(thread) = thread else { return create(id, op, live_under_root, now) };
    let wanted = op.wants_run().and_then(|id| thread.run(id).cloned()).or(wanted);
    let unchanged =
        |subject| Ok(Change { thread: Some(thread.clone()), subject, ..Change::default() });
    let held_by =
        |owner| thread.claim.filter(|claim| claim.owner == owner).ok_or(ServerError::Replaced);

    let mut edit = Edit::new((*thread).clone(), now);
    match op {
        Op::CreateThread { exists_ok: true, .. } => return unchanged(None),
        Op::CreateThread { .. } => return Err(ServerError::ThreadExists(id.clone())),
        Op::PatchThread { metadata } => {
            Arc::make_mut(&mut edit.thread.metadata).extend(metadata);
            edit.change.tags = Some(tags(&edit.thread.metadata));
        }
        Op::DeleteThread { idle_before } => {
            let in_use = |since| {
                thread.is_live()
                    || thread.standby
                    || thread.orphans.is_some()
                    || thread.updated_at >= since
            };
            if idle_before.is_some_and(in_use) {
                return unchanged(None);
            }
            edit.drop_question();
            edit.roll_back();
            return Ok(Change { thread: None, ..edit.done() });
        }
        Op::CreateRun { .. } if wanted.is_some() => return unchanged(wanted),
        Op::CreateRun { run, fresh_id, worker } => {
            check_room(thread.max_tasks.filter(|_| !thread.is_live()), live_under_root)?;
            edit.add_run(*run, fresh_id, worker)?;
        }
        Op::Cancel { run_id: Some(run_id), rollback, draft } => {
            let run = wanted.ok_or(ServerError::NoRun(run_id))?;
            edit.keep_draft(draft.filter(|(writer, _)| !rollback && *writer == run.id));
            if !edit.cancel_one(&run.id, rollback) {
                return unchanged(Some(run));
            }
        }
        Op::Cancel { .. } if !thread.is_live() => {
            match thread.has_children && thread.parent().is_some() {
                true => edit.leave(Orphans::All),
                false => return unchanged(None),
            }
        }
        Op::Cancel { rollback: true, .. } => edit.roll_back(),
        Op::Cancel { draft, .. } => {
            edit.keep_draft(draft);
            edit.cancel_all();
        }
        Op::Adopt if thread.has_children => return unchanged(None),
        Op::Adopt => edit.thread.has_children = true,
        Op::Disown => {
            edit.cancel_all();
            edit.thread.standby = false;
            edit.leave(Orphans::All);
        }
        Op::Swept { owner } => {
            held_by(owner)?;
            edit.thread.orphans = None;
        }
        Op::DeleteRun { run_id } => edit.delete_run(wanted.ok_or(ServerError::NoRun(run_id))?)?,
        Op::Claim { worker, graph_id, need } if thread.unmet_need() == Some((&graph_id, need)) => {
            edit.claim(worker);
        }
        Op::Claim { .. } => return unchanged(None),
        Op::Save { owner, write, .. } if write <= held_by(owner)?.writes => return unchanged(None),
        Op::Save { owner, write, step } => {
            edit.thread.claim = Some(Claim { owner, writes: write });
            edit.save(step);
        }
        Op::Append { step } if step.messages.is_empty() && step.standby.is_none() => {
            edit.set_state(step.state)
        }
        Op::Append { .. } if thread.need().is_some() => return Err(ServerError::Busy),
        Op::Append { step } => edit.save(step),
        Op::Finish { owner, ending, draft } => {
            held_by(owner)?;
            edit.keep_draft(draft);
            edit.finish(ending);
        }
        Op::Wake { owner, fresh_id, worker } => {
            held_by(owner)?;
            let last = thread.last.as_ref().ok_or(ServerError::Replaced)?;
            let mut run = NewRun::new(last.graph_id.clone(), []);
            run.settings = RunSettings {
                strategy: Strategy::Enqueue,
                attended: false,
                ..(*last.settings).clone()
            };
            edit.add_run(run, fresh_id, worker)?;
        }
        Op::Release { owner, exit } => {
            held_by(owner)?;
            edit.release(exit);
        }
    }
    Ok(edit.done())
}

/// The operations that make sense for a thread that doesn't exist.
fn create(
    id: &ThreadId,
    op: Op,
    live_under_root: usize,
    now: Timestamp,
) -> Result<Change, ServerError> {
    let missing = || ServerError::NoThread(id.clone());
    let new_thread = |metadata| {
        let mut edit = Edit::new(Thread::new(id.clone(), metadata, now), now);
        edit.change.tags = Some(tags(&edit.thread.metadata)).filter(|tags| !tags.is_empty());
        edit
    };
    match op {
        Op::CreateThread { metadata, .. } => Ok(new_thread(metadata).done()),
        Op::CreateRun { mut run, fresh_id, worker } => {
            let mut edit = new_thread(run.new_thread.take().ok_or_else(missing)?);
            check_room(run.max_tasks, live_under_root)?;
            edit.thread.max_tasks = run.max_tasks;
            edit.add_run(*run, fresh_id, worker)?;
            Ok(edit.done())
        }
        Op::Save { .. } | Op::Swept { .. } | Op::Finish { .. } | Op::Wake { .. } => {
            Err(ServerError::Replaced)
        }
        _ => Err(missing()),
    }
}

fn check_room(max_tasks: Option<usize>, live_under_root: usize) -> Result<(), ServerError> {
    let reached = max_tasks.filter(|limit| live_under_root >= *limit);
    reached.map_or(Ok(()), |limit| Err(ServerError::Limit { name: "max_tasks", limit }))
}

/// A thread being changed, and the writes that go with it.
struct Edit {
    thread: Thread,
    change: Change,
    /// The origin of the first run that this change cuts short.
    cut_short: Option<RunId>,
    now: Timestamp,
}

impl Edit {
    fn new(thread: Thread, now: Timestamp) -> Self {
        let change =
            Change { dirty: true, first_message: thread.message_count, ..Change::default() };
        Self { thread, change, cut_short: None, now }
    }

    fn done(mut self) -> Change {
        if let Some(origin) = self.cut_short.take().filter(|_| self.thread.has_children) {
            // A conversation at the top outlives its runs, and so does a task that is given another.
            let is_over = self.thread.parent().is_some() && self.thread.current.is_none();
            self.leave(if is_over { Orphans::All } else { Orphans::Of(origin) });
        }
        self.thread.updated_at = self.now.max(self.thread.updated_at);
        self.thread.message_count = self.position();
        if self.thread.need().is_none() {
            self.thread.claim = None;
        }
        Change { thread: Some(Arc::new(self.thread)), ..self.change }
    }

    /// No graph runs until the orphans are stopped, so no later run can have left any of its own.
    fn leave(&mut self, orphans: Orphans) {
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
    fn position(&self) -> usize {
        self.change.first_message + self.change.messages.len()
    }

    fn append(&mut self, messages: impl IntoIterator<Item = Message>) {
        for message in messages {
            self.thread.open_calls.append(
                &mut self.change.messages,
                message,
                Unanswered::Interrupted,
            );
        }
    }

    fn record(&mut self, run: &Arc<Run>) {
        match self.change.runs.iter_mut().find(|known| known.id == run.id) {
            Some(known) => *known = run.clone(),
            None => self.change.runs.push(run.clone()),
        }
    }

    fn add_run(
        &mut self,
        new: NewRun,
        fresh_id: RunId,
        worker: Option<Owner>,
    ) -> Result<(), ServerError> {
        let mut run = Run {
            id: new.id.unwrap_or(fresh_id),
            thread_id: self.thread.id.clone(),
            number: self.thread.run_count,
            graph_id: new.graph_id,
            status: Status::Pending,
            settings: Arc::new(new.settings),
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
            answers: Vec::new(),
            next_run: None,
            answered: false,
            open_before: Default::default(),
            irreversible: false,
            continues: None,
        };
        let newest = self.thread.queue.last().map(|(run, _)| run).or(self.thread.latest());
        if let Some(before) = newest.filter(|_| new.keeps_settings || new.answer.is_some()) {
            keep_settings(Arc::make_mut(&mut run.settings), &before.settings);
        }
        if let Some(answer) = new.answer {
            let meant =
                |open: &&Question| answer.question_id.as_ref().is_none_or(|id| *id == open.id);
            let question = self.thread.question().filter(meant).ok_or(ServerError::NoQuestion)?;
            let asker = self.thread.latest().ok_or(ServerError::NoQuestion)?;
            continue_from(&mut run, asker);
            run.answers.push((question.value.clone(), answer.value));
        } else if self.thread.question().is_some() {
            self.cut(self.thread.last.clone());
        }
        match run.settings.strategy {
            Strategy::Reject if self.thread.current.is_some() => return Err(ServerError::Busy),
            Strategy::Enqueue if self.thread.queue.len() >= MAX_QUEUE => {
                return Err(ServerError::Limit {
                    name: "queued runs on one thread",
                    limit: MAX_QUEUE,
                });
            }
            Strategy::Enqueue
                if !self.thread.queue.is_empty()
                    && self.queued_bytes(&new.messages) > MAX_QUEUE_BYTES =>
            {
                return Err(ServerError::Limit {
                    name: "bytes queued on one thread",
                    limit: MAX_QUEUE_BYTES,
                });
            }
            Strategy::Reject | Strategy::Enqueue => {}
            Strategy::Interrupt => self.interrupt(),
            Strategy::Rollback => self.roll_back(),
        }

        let Thread { queue, current, last, .. } = &mut self.thread;
        if let Some(before) =
            queue.last_mut().map(|(run, _)| run).or(current.as_mut()).or(last.as_mut())
        {
            let linked = Arc::make_mut(before);
            (linked.next_run, linked.answered) = (Some(run.id.clone()), !run.answers.is_empty());
            let before = before.clone();
            self.record(&before);
        }
        self.thread.run_count += 1;
        let run_id = run.id.clone();
        if self.thread.current.is_some() {
            let run = Arc::new(run);
            self.record(&run);
            self.thread.queue.push((run, new.messages.into()));
        } else {
            self.give_turn(run, new.messages);
            if let Some(worker) = worker {
                self.claim(worker);
            }
        }
        self.change.subject = self.thread.run(&run_id).cloned();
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
        self.append(input);
        run.messages = Some(start..self.position());
        if run.answers.is_empty() {
            run.input = start..self.position();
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

    fn claim(&mut self, worker: Owner) {
        let now = self.now;
        let deadline = self.thread.current.as_ref().and_then(|run| run.deadline());
        if deadline.is_some_and(|deadline| deadline <= now) {
            return self.finish(Ending::Timeout);
        }
        self.thread.claim = Some(Claim { owner: worker, writes: 0 });
        self.edit_current(|run| {
            run.status = Status::Running;
            run.attempt += 1;
            run.started_at.get_or_insert(now);
            run.updated_at = now;
        });
    }

    fn set_state(&mut self, state: Vec<StateWrite>) {
        self.thread.has_state |= !state.is_empty();
        self.change.state.extend(state);
    }

    fn save(&mut self, step: Step) {
        let progressed = !step.messages.is_empty() || !step.state.is_empty();
        let irreversible = !step.state.is_empty() || step.standby == Some(true);
        let (usage, first) = (Usage::of(&step.messages), self.change.messages.len());
        self.append(step.messages);
        self.set_state(step.state);
        self.thread.standby = step.standby.unwrap_or(self.thread.standby);

        let end = self.position();
        let Some(run) = self.thread.current.as_mut().map(Arc::make_mut) else { return };
        let reply = self.change.messages[first..].iter().rposition(Message::is_reply);
        run.reply = reply.map(|at| self.change.first_message + first + at).or(run.reply);
        run.messages = run.messages.take().map(|messages| messages.start..end);
        run.usage += usage;
        self.thread.usage += usage;
        self.change.spent = (!usage.is_zero()).then(|| (run.graph_id.clone(), usage));
        run.irreversible |= irreversible;
        run.activity = step.activity.or(run.activity.take());
        run.updated_at = self.now;
        if progressed {
            run.steps += 1;
            run.crashes = 0;
        }
    }

    fn keep_draft(&mut self, draft: Option<(RunId, Draft)>) {
        let is_current = |id: &RunId| self.thread.current.as_ref().is_some_and(|run| run.id == *id);
        let draft = draft.filter(|(writer, _)| is_current(writer));
        if let Some(message) = draft.and_then(|(_, draft)| draft.into_message(self.position())) {
            self.save(message.into());
        }
    }

    fn finish(&mut self, ending: Ending) {
        match ending {
            Ending::Success(step) => {
                self.save(step);
                self.end_current(Status::Success, |_| {});
            }
            Ending::Error(text) => self.end_current(Status::Error, |run| run.error = Some(text)),
            Ending::Timeout => self.end_current(Status::Timeout, |run| {
                let timeout = run.settings.timeout.unwrap_or_default();
                run.error = Some(format!("stopped at its timeout of {timeout:?}"));
            }),
            Ending::Question(value) => self.end_current(Status::Waiting, |run| {
                run.question = Some(Question { id: run.id.as_str().replace('-', ""), value });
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
        if run.settings.webhook.is_some() {
            let id = format!("{}.{}.{}", run.thread_id, run.id, run.status);
            self.change.webhooks.push(Delivery { id, run: run.clone(), attempts: 0 });
        }
        run
    }

    /// Cancels every live run. A follow-up that hasn't begun leaves nothing for a later run to act on.
    fn cancel_all(&mut self) {
        self.drop_question();
        self.cancel_current();
        for (run, _) in std::mem::take(&mut self.thread.queue) {
            self.end(Arc::unwrap_or_clone(run), Status::Cancelled);
        }
    }

    fn cancel_current(&mut self) {
        let is_unbegun =
            |run: &&Arc<Run>| run.number > 0 && run.started_at.is_none() && run.answers.is_empty();
        if let Some(run) = self.thread.current.as_ref().filter(is_unbegun).cloned() {
            self.take_back_messages(&run);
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
    fn drop_question(&mut self) {
        if self.thread.question().is_some() {
            self.thread.current = self.thread.last.take();
            self.end_current(Status::Cancelled, |_| {});
        }
    }

    /// Returns false if the run is over.
    fn cancel_one(&mut self, id: &RunId, rollback: bool) -> bool {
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
        self.cut(Some(run.clone()));
        self.thread.claim = None;
        self.delete(run);
    }

    fn roll_back(&mut self) {
        self.roll_back_current();
        for (run, _) in std::mem::take(&mut self.thread.queue) {
            self.delete(run);
        }
    }

    fn delete_run(&mut self, run: Arc<Run>) -> Result<(), ServerError> {
        let is_last = self.thread.last.as_ref().is_some_and(|last| last.id == run.id);
        // A wake is made from the last run.
        if run.status.is_working()
            || (is_last && (self.thread.standby || self.thread.orphans.is_some()))
        {
            return Err(ServerError::Busy);
        }
        self.thread.last.take_if(|_| is_last);
        self.change.deleted_runs.push(run);
        Ok(())
    }

    fn release(&mut self, exit: Exit) {
        self.thread.claim = None;
        self.edit_current(|run| {
            run.status = Status::Pending;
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

/// An answer continues the work of the run that asked.
fn continue_from(run: &mut Run, asker: &Run) {
    (run.input, run.reply, run.usage) = (asker.input.clone(), asker.reply, asker.usage);
    (run.steps, run.answers) = (asker.steps, asker.answers.clone());
    run.continues = Some(asker.origin().clone());
}

fn keep_settings(settings: &mut RunSettings, before: &RunSettings) {
    if settings.context.is_empty() {
        settings.context = before.context.clone();
    }
    settings.timeout = settings.timeout.or(before.timeout);
    settings.webhook = settings.webhook.take().or_else(|| before.webhook.clone());
}
