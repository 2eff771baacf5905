use std::{cmp::Reverse, collections::BTreeMap};

use asyncagent_core::{Status, TaskRecord};
use serde_json::json;

use super::{Args, Failure, Reply};
use crate::{
    TaskMetadata,
    notices::differs,
    report::{Report, shorten},
    tracking::{LOOK_LIMIT, Snapshot, refresh},
    turn::Turn,
};

/// The most tasks that one reply shows.
const ROWS: usize = 100;

pub async fn run(turn: &Turn<'_>, args: &Args<'_>) -> Result<Reply, Failure> {
    let filter = parse_filter(turn, args)?;
    let open = turn.with_changes(turn.conversation.tasks.open());
    let (saved, settled): (Vec<_>, Vec<_>) = open.into_iter().partition(TaskRecord::is_live);
    let tasks: Vec<_> = saved.iter().map(|record| turn.track(record)).collect();
    refresh(&tasks, None, LOOK_LIMIT).await;
    let snapshots: Vec<_> = tasks.iter().map(|task| task.snapshot()).collect();
    let changed =
        saved.iter().zip(&snapshots).filter(|(saved, snapshot)| differs(saved, &snapshot.record));
    let mut records: Vec<_> = changed.map(|(_, snapshot)| snapshot.record.clone()).collect();

    let counted = |record: &TaskRecord| record.is_open() || turn.has_changed(&record.task_id);
    let closed = turn.conversation.tasks.iter().filter(|record| !counted(record));
    let mut rows: Vec<(&TaskRecord, Option<&Snapshot>)> = snapshots
        .iter()
        .map(|snapshot| (&snapshot.record, Some(snapshot)))
        .chain(settled.iter().chain(closed).map(|record| (record, None)))
        .filter(|(record, _)| filter.as_ref().is_none_or(|status| record.status() == status))
        .collect();

    let mut remarks = Report::default();
    remarks.add("total", rows.len());
    let order = |(record, _): &(&TaskRecord, _)| {
        (record.status().is_terminal(), Reverse(record.created_at))
    };
    if rows.len() > ROWS {
        rows.select_nth_unstable_by_key(ROWS, order);
        let mut left_out = BTreeMap::<&str, usize>::new();
        rows.drain(ROWS..)
            .for_each(|(record, _)| *left_out.entry(record.status().as_str()).or_default() += 1);
        remarks.add("left_out", json!(left_out));
        remarks.add("note", format!("Only {ROWS} are shown: live ones first, then the newest. Narrow it with status_filter."));
    }
    rows.sort_by_key(order);

    let mut shown = Vec::new();
    for (record, snapshot) in rows {
        let mut report = match snapshot {
            Some(snapshot) => Report::brief(&turn.shared.names, snapshot, record.latest()),
            None => Report::named(&turn.shared.names, record, record.latest()),
        };
        report.add("description", shorten(&record.description, 120));
        shown.push((report, TaskMetadata::new(record, record.latest())));
        // Only these get a new `last_checked_at`, so that a long list is still a small write.
        records.extend(snapshot.filter(|_| record.is_live()).map(|_| record.clone()));
    }
    Ok(Reply::several(remarks, shown, records))
}

fn parse_filter(turn: &Turn<'_>, args: &Args<'_>) -> Result<Option<Status>, Failure> {
    let word = args
        .optional_text(&["status_filter"])?
        .filter(|word| !word.trim().eq_ignore_ascii_case("all"));
    let Some(status) = word.map(Status::from_wire) else { return Ok(None) };
    if Status::KNOWN.contains(&status)
        || turn.conversation.tasks.open().any(|record| *record.status() == status)
    {
        return Ok(Some(status));
    }
    let known: Vec<_> = Status::KNOWN.iter().map(ToString::to_string).collect();
    Err(Failure::new(format!("`status_filter` must be `all` or one of: {}.", known.join(", "))))
}
