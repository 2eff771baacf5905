//! Runs that go on with the work of the run before: after an answer, a steer or a failure.

use std::sync::Arc;

use asyncagent_core::{Question, Status, Usage};

use serde_json::json;

use super::edit::Edit;
use crate::{Answer, Letter, Run, ServerError, run::Sequel, steering::mark_as_steer};

fn go_on_from(before: &Run, run: &mut Run, sequel: Sequel) {
    (run.input, run.reply, run.usage) = (before.input.clone(), before.reply, before.usage);
    (run.steps, run.work) = (before.steps, before.work);
    (run.answers, run.inline_answers) = (before.answers.clone(), before.inline_answers.clone());
    (run.continues, run.sequel) = (Some(before.origin().clone()), sequel);
    // Only an answer can be taken back, since that opens its question again.
    run.irreversible = sequel != Sequel::Answer;
}

impl Edit {
    pub(super) fn answer(&mut self, run: &mut Run, answer: Answer) -> Result<(), ServerError> {
        let meant =
            |open: &&Question| answer.question_id.as_ref().is_none_or(|id| open.is_named(id));
        let asker = self.thread.latest().cloned().ok_or(ServerError::NoQuestion)?;
        let question = asker.open_question().filter(meant).ok_or(ServerError::NoQuestion)?;
        if answer.question_id.is_none() && question.finds_unclear(&answer.value) {
            return Err(ServerError::BadAnswer(
                "several interrupts are open: give each answer under its id".into(),
            ));
        }
        let value = match answer.question_id.filter(|id| *id != question.id) {
            Some(part) => json!({part: answer.value}),
            None => answer.value,
        };
        let value = question.accept(value).map_err(ServerError::BadAnswer)?;
        go_on_from(&asker, run, Sequel::Answer);
        let earlier =
            run.inline_answers.drain(..).map(|(asked, value)| Letter::answer(&asked, value));
        let posted = self.post(earlier.chain([Letter::answer(&question.value, value)]));
        run.answers =
            if asker.answers.is_empty() { posted } else { asker.answers.start..posted.end };
        Ok(())
    }

    pub(super) fn retry(&mut self, run: &mut Run) -> Result<(), ServerError> {
        let has_failed =
            |last: &&Arc<Run>| last.status.is_terminal() && last.status != Status::Success;
        // A follow-up that was cancelled before it began has left nothing to go on from.
        let has_work = |last: &&Arc<Run>| last.started_at.is_some() || !last.input.is_empty();
        let failed = self.thread.latest().filter(has_failed).filter(has_work);
        let failed = failed.ok_or(ServerError::NothingToRetry)?;
        go_on_from(failed, run, Sequel::Retry);
        if failed.status == Status::Cancelled {
            // Whoever said yes may be the one who cancelled.
            (run.answers.start, run.inline_answers) = (run.answers.end, Vec::new());
        }
        (run.reply, run.usage) = (None, Usage::default());
        (run.work.retried_at, run.work.retries) = (Some(self.position()), run.work.retries + 1);
        Ok(())
    }

    /// Hands the work, with its worker, to each steer that is next in the queue.
    pub(super) fn take_steers(&mut self) {
        while self.thread.can_take_steer() {
            let Some(mut before) = self.thread.current.take() else { return };
            let (mut steer, input) = self.thread.queue.remove(0);
            let (run, start) = (Arc::make_mut(&mut steer), self.position());
            self.append(input.iter().cloned().map(mark_as_steer));
            go_on_from(&before, run, Sequel::Steer);
            run.messages = Some(start..self.position());
            (run.status, run.activity) = (Status::Running, before.activity.clone());
            (run.started_at, run.updated_at) = (before.started_at, self.now);
            (run.attempt, run.crashes) = (before.attempt, before.crashes);
            // The graph goes on under what it began with, so it must after a restart too.
            let (own, kept) = (Arc::make_mut(&mut run.settings), &before.settings);
            (own.context, own.timeout, own.attended) =
                (kept.context.clone(), kept.timeout, kept.attended);

            // Its work isn't over, so it has no outcome for a webhook or a metric.
            let ended = Arc::make_mut(&mut before);
            (ended.status, ended.activity, ended.updated_at) = (Status::Cancelled, None, self.now);
            self.record(&before);
            self.record(&steer);
            (self.thread.last, self.thread.current) = (Some(before), Some(steer));
        }
    }
}
