use std::{cmp::Reverse, collections::BTreeMap};

use asyncagent_core::{Status, TaskRecord, Timestamp};
use serde_json::json;

use super::{Args, Failure, Reply};
use crate::{
    TaskMetadata,
    notices::differs,
    report::{Report, shorten},
    tracking::{LOOK_LIMIT, Tracked, refresh},
    turn::Turn,
};

/// The most tasks that one reply shows.
const ROWS: usize = 100;

pub async fn run(turn: &Turn<'_>, args: &Args<'_>) -> Result<Reply, Failure> {
    let filter = parse_filter(turn, args)?;
    let open = turn.with_changes(turn.conversation.tasks.open());
    let tasks: Vec<_> =
        open.iter().filter(|record| record.is_live()).map(|record| turn.track(record)).collect();
    refresh(&tasks, None, LOOK_LIMIT).await;

    let (mut records, mut rows) = (Vec::new(), Vec::with_capacity(turn.conversation.tasks.len()));
    for task in &tasks {
        task.read(|now| {
            records.extend(differs(&task.saved, &now.record).then(|| now.record.clone()));
            rows.push(Row::new(&task.saved, now.record.status(), Some(task)));
        });
    }
    let counted = |record: &TaskRecord| record.is_open() || turn.has_changed(&record.task_id);
    let closed = turn.conversation.tasks.iter().filter(|record| !counted(record));
    let ended = open.iter().filter(|record| !record.is_live()).chain(closed);
    rows.extend(ended.map(|record| Row::new(record, record.status(), None)));
    rows.retain(|row| filter.as_ref().is_none_or(|status| row.status == *status));

    let mut remarks = Report::default();
    remarks.add("total", rows.len());
    if rows.len() > ROWS {
        rows.select_nth_unstable_by_key(ROWS, |row| row.order);
        let mut left_out = BTreeMap::<Status, usize>::new();
        rows.drain(ROWS..).for_each(|row| *left_out.entry(row.status).or_default() += 1);
        remarks.add("left_out", json!(left_out));
        remarks.add("note", format!("Only {ROWS} are shown: live ones first, then the newest. Narrow it with status_filter."));
    }
    rows.sort_by_key(|row| row.order);

    let mut shown = Vec::new();
    for Row { saved, task, .. } in rows {
        let snapshot = task.map(Tracked::snapshot);
        let record = snapshot.as_ref().map_or(saved, |snapshot| &snapshot.record);
        let mut report = match &snapshot {
            Some(snapshot) => Report::brief(&turn.shared.names, snapshot, record.latest()),
            None => Report::named(&turn.shared.names, record, record.latest()),
        };
        report.add("description", shorten(&record.description, 120));
        shown.push((report, TaskMetadata::new(record, record.latest())));
        // Only these get a new `last_checked_at`, so that a long list is still a small write.
        records.extend(task.filter(|_| record.is_live()).map(|_| record.clone()));
    }
    Ok(Reply::several(remarks, shown, records))
}

/// A task, before it is known whether there is room to show it.
struct Row<'a> {
    saved: &'a TaskRecord,
    task: Option<&'a Tracked>,
    status: Status,
    order: (bool, Reverse<Timestamp>),
}

impl<'a> Row<'a> {
    fn new(saved: &'a TaskRecord, status: &Status, task: Option<&'a Tracked>) -> Self {
        Self {
            saved,
            task,
            status: status.clone(),
            order: (status.is_terminal(), Reverse(saved.created_at)),
        }
    }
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
