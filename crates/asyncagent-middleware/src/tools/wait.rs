use std::time::Duration;

use asyncagent_core::{Status, TaskRecord};
use futures::{StreamExt, stream::FuturesUnordered};
use tokio::time::sleep;

use super::{
    Scope,
    args::Args,
    reply::{Failure, Reply},
    report::Report,
    room::{Room, share},
};
use crate::driver::TaskView;

const DEFAULT_SECONDS: f64 = 60.0;
const MAX_SECONDS: f64 = 3600.0;

pub async fn run(
    scope: &Scope<'_>,
    args: &Args<'_>,
    end_wait: impl Future<Output = ()>,
) -> Result<Reply, Failure> {
    let any = args.choice("until", &["all", "any"])? == Some("any");
    let limit = Duration::from_secs_f64(
        args.number("timeout_seconds")?.unwrap_or(DEFAULT_SECONDS).min(MAX_SECONDS),
    );
    let records = chosen(scope, args)?;
    let tasks: Vec<_> = records.iter().map(|record| scope.tasks.task(record)).collect();

    let outcomes: FuturesUnordered<_> =
        records.iter().map(|record| scope.tasks.outcome(record)).collect();
    let call = async {
        let calls = records.iter().map(|record| scope.tasks.called_by(record));
        calls.collect::<FuturesUnordered<_>>().next().await
    };
    let why = tokio::select! {
        biased;
        _ = outcomes.take(if any { 1 } else { records.len() }).count() => None,
        Some(()) = call => Some("A task has sent you a note or a question."),
        () = end_wait => Some("The wait was ended early."),
        () = sleep(limit) => Some("The time is up."),
    };
    if why.is_some() {
        // Watchers don't follow progress, and a poll may be due.
        scope.tasks.glance(&tasks).await;
    }

    let mut views: Vec<_> =
        tasks.iter().zip(&records).map(|(task, record)| task.view(Some(record))).collect();
    let done =
        views.iter().filter(|view| view.has_outcome() || !view.record.latest().is_open()).count();
    let mut remarks = Report::default();
    match (why, tasks.len() - done) {
        _ if tasks.is_empty() => remarks.add("note", "There are no tasks to wait for."),
        (_, 0) => {}
        (why, left) => {
            let text =
                format!("{} {left} still running. Nothing was cancelled.", why.unwrap_or_default());
            remarks.add("note", text.trim_start());
        }
    }
    let show = |view: &mut TaskView, page, notes: &mut usize| {
        let run = view.record.latest().clone();
        let mut report = Report::full(scope.names, view, &run, 0, page);
        report.add_notes(&view.tell_notes(notes));
        let about = report.metadata(&view.record, &run);
        view.mark_told(run.key);
        vec![(report, about)]
    };
    let (mut shown, mut room) = (Vec::new(), Room::of(scope));
    let mut in_order: Vec<_> = tasks.iter().zip(&mut views).collect();
    if scope.tasks.conversation().reply_limit.is_some() {
        in_order.sort_by_key(|(_, view)| !view.has_news());
    }
    for (task, view) in in_order {
        shown.extend(room.fit(view, share(scope, done), show).unwrap_or_default());
        task.hand_over(&view.record, false);
    }
    if shown.len() < tasks.len() {
        let left = tasks.len() - shown.len();
        remarks.add(
            "left_out",
            format!("{left} tasks didn't fit. Call again with no ids for their outcomes."),
        );
    }
    Ok(Reply::several(remarks, shown, views.into_iter().map(|view| view.record).collect()))
}

fn chosen(scope: &Scope<'_>, args: &Args<'_>) -> Result<Vec<TaskRecord>, Failure> {
    let (id, tasks) = (&scope.names.id, &scope.tasks);
    let ids = args.texts(&[&format!("{id}s"), "task_ids", id])?;
    let mut records = ids.iter().map(|id| scope.task_with_id(id)).collect::<Result<Vec<_>, _>>()?;
    if ids.is_empty() {
        records = tasks.with_changes(tasks.conversation().tasks.open());
        records.retain(|record| record.latest().is_open());
        // A question that the model knows of would end every wait for `any` at once.
        let is_old_question = |record: &TaskRecord| {
            let view = Some(record).filter(|record| !record.latest().reported_questions.is_empty());
            let view = view.map(|record| tasks.task(record).view(Some(record)));
            view.is_some_and(|view| *view.status() == Status::Waiting && !view.has_news())
        };
        if !records.iter().all(is_old_question) {
            records.retain(|record| !is_old_question(record));
        }
    }
    records.sort_by(|a, b| (a.created_at, &a.task_id).cmp(&(b.created_at, &b.task_id)));
    records.dedup_by(|a, b| a.task_id == b.task_id);
    Ok(records)
}
