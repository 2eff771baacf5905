use std::time::Duration;

use asyncagent_core::{Status, TaskRecord};
use futures::future::join_all;

use super::{Args, Failure, Reply, task_with_id};
use crate::{
    TaskMetadata,
    report::{Report, share},
    tracking::{LOOK_LIMIT, Snapshot, Waiter, refresh},
    turn::Turn,
};

const DEFAULT_SECONDS: f64 = 60.0;
const MAX_SECONDS: f64 = 3600.0;

pub async fn run(
    turn: &Turn<'_>,
    args: &Args<'_>,
    end_wait: impl Future<Output = ()>,
) -> Result<Reply, Failure> {
    let any = args.choice("until", &["all", "any"])? == Some("any");
    let limit = Duration::from_secs_f64(
        args.number("timeout_seconds")?.unwrap_or(DEFAULT_SECONDS).min(MAX_SECONDS),
    );
    let records = chosen(turn, args)?;
    let tasks: Vec<_> = records.iter().map(|record| turn.track(record)).collect();

    let waiter = Waiter::on(&tasks);
    let ended = async {
        // No watcher fetches a result that the model has had before.
        let closed = tasks.iter().zip(&records).filter(|(_, record)| !record.latest().is_open());
        let fetches: Vec<_> = closed
            .map(|(task, record)| {
                refresh(std::slice::from_ref(task), Some(record.latest().key), LOOK_LIMIT)
            })
            .collect();
        join_all(fetches).await;
        let mut left: Vec<_> = tasks.iter().collect();
        loop {
            left.retain(|task| !task.read(has_outcome));
            if left.is_empty() || (any && left.len() < tasks.len()) {
                return;
            }
            waiter.changed().await;
        }
    };
    let why = tokio::select! {
        biased;
        () = ended => None,
        () = end_wait => Some("The wait was ended early."),
        () = tokio::time::sleep(limit) => Some("The time is up."),
    };
    if why.is_some() {
        // Watchers don't follow progress, and a poll may be due.
        refresh(&tasks, None, Duration::from_secs(1)).await;
    }

    let mut snapshots: Vec<_> = tasks.iter().map(|task| task.snapshot()).collect();
    let done = snapshots.iter().filter(|snapshot| has_outcome(snapshot)).count();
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
    let mut shown = Vec::new();
    for (task, snapshot) in tasks.iter().zip(&mut snapshots) {
        let run = snapshot.record.latest().clone();
        shown.push((
            Report::full(&turn.shared.names, snapshot, &run, 0, share(done)),
            TaskMetadata::new(&snapshot.record, &run),
        ));
        if let Some(outcome) = snapshot.outcome(&run) {
            snapshot.mark_reported(&outcome);
        }
        task.release(&snapshot.record);
    }
    Ok(Reply::several(
        remarks,
        shown,
        snapshots.into_iter().map(|snapshot| snapshot.record).collect(),
    ))
}

fn has_outcome(snapshot: &Snapshot) -> bool {
    let run = snapshot.record.latest();
    snapshot.outcome(run).is_some() || !run.is_open()
}

fn chosen(turn: &Turn<'_>, args: &Args<'_>) -> Result<Vec<TaskRecord>, Failure> {
    let id = &turn.shared.names.id;
    let ids = args.texts(&[&format!("{id}s"), "task_ids", id])?;
    let mut records = ids.iter().map(|id| task_with_id(turn, id)).collect::<Result<Vec<_>, _>>()?;
    if ids.is_empty() {
        records = turn.with_changes(turn.conversation.tasks.open());
        records.retain(|record| record.latest().is_open());
        // A question that the model knows of would end every wait for `any` at once.
        let is_old_question = |record: &TaskRecord| {
            let known = !record.latest().reported_questions.is_empty();
            known
                && turn.track(record).read(|snapshot| {
                    *snapshot.record.status() == Status::Waiting && snapshot.news().next().is_none()
                })
        };
        if !records.iter().all(is_old_question) {
            records.retain(|record| !is_old_question(record));
        }
    }
    records.sort_by(|a, b| (a.created_at, &a.task_id).cmp(&(b.created_at, &b.task_id)));
    records.dedup_by(|a, b| a.task_id == b.task_id);
    Ok(records)
}
