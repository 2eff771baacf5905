use std::{cmp::Reverse, collections::BTreeMap};

use asyncagent_core::{Status, TaskRecord, Timestamp, clock};
use foldhash::HashMap;
use serde_json::json;

use super::{
    Scope,
    args::Args,
    reply::{Failure, Reply},
    report::{Report, TaskMetadata, shorten},
};

/// The most tasks that one reply shows.
pub const ROWS: usize = 100;

pub async fn run(scope: &Scope<'_>, args: &Args<'_>) -> Result<Reply, Failure> {
    let (filter, tasks) = (parse_filter(scope, args)?, &scope.tasks);
    tasks.refresh().await;
    let mut records: Vec<_> = tasks.news().into_iter().map(|(_, view)| view.record).collect();
    let changed: HashMap<_, _> = tasks
        .changes()
        .into_iter()
        .chain(records.clone())
        .map(|record| (record.task_id.clone(), record))
        .collect();
    let saved =
        tasks.conversation().tasks.iter().filter(|record| !changed.contains_key(&record.task_id));
    let is_wanted =
        |record: &&TaskRecord| filter.as_ref().is_none_or(|status| record.status() == status);
    let mut rows: Vec<_> = changed
        .values()
        .chain(saved)
        .filter(is_wanted)
        .map(|record| (rank(record), record))
        .collect();

    let mut remarks = Report::default();
    let mut left_out: BTreeMap<_, _> = tasks
        .conversation()
        .tasks_elsewhere
        .iter()
        .map(|(status, count)| (status, *count))
        .collect();
    left_out.retain(|status, count| {
        *count > 0 && filter.as_ref().is_none_or(|wanted| wanted == *status)
    });
    remarks.add("total", rows.len() + left_out.values().sum::<usize>());
    let most = tasks.conversation().reply_limit.map_or(ROWS, |bytes| ROWS.min(bytes / 700));
    if rows.len() > most {
        rows.select_nth_unstable_by_key(most, |(rank, record)| (*rank, &record.task_id));
        rows.drain(most..)
            .for_each(|(_, record)| *left_out.entry(record.status()).or_default() += 1);
    }
    if !left_out.is_empty() {
        remarks.add("left_out", json!(left_out));
        remarks.add("note", format!("Only {most} are shown: live ones first, then the newest. Narrow it with status_filter."));
    }
    rows.sort_by_key(|(rank, record)| (*rank, &record.task_id));

    let mut shown = Vec::with_capacity(rows.len());
    for (_, saved) in rows {
        let view = saved.is_live().then(|| tasks.task(saved).view(Some(saved)));
        let record = view.as_ref().map_or(saved, |view| &view.record);
        let mut report = match &view {
            Some(view) => Report::brief(scope.names, view, record.latest()),
            None => Report::named(scope.names, record, record.latest()),
        };
        report.add("description", shorten(&record.description, 120));
        shown.push((report, TaskMetadata::new(record, record.latest())));
        // Only these get a new `last_checked_at`, so that a long list is still a small write.
        records.extend(view.filter(|view| view.stale.is_none()).map(|view| checked(view.record)));
    }
    Ok(Reply::several(remarks, shown, records))
}

fn rank(record: &TaskRecord) -> (bool, Reverse<Timestamp>) {
    (record.status().is_terminal(), Reverse(record.created_at))
}

/// A server that pushes outcomes isn't asked, and its silence counts as an answer.
fn checked(mut record: TaskRecord) -> TaskRecord {
    record.edit(record.latest().key, |run| run.observe(run.status.clone(), clock::now()));
    record
}

fn parse_filter(scope: &Scope<'_>, args: &Args<'_>) -> Result<Option<Status>, Failure> {
    let word = args
        .optional_text(&["status_filter"])?
        .filter(|word| !word.trim().eq_ignore_ascii_case("all"));
    let Some(status) = word.map(Status::from_wire) else { return Ok(None) };
    if Status::KNOWN.contains(&status)
        || scope.tasks.conversation().tasks.open().any(|record| *record.status() == status)
    {
        return Ok(Some(status));
    }
    let known: Vec<_> = Status::KNOWN.iter().map(ToString::to_string).collect();
    Err(Failure::new(format!("`status_filter` must be `all` or one of: {}.", known.join(", "))))
}
