//! The tools, one file each. A reply is JSON, so that a subagent's text stays inside its string.

mod args;
pub mod cancel;
pub mod check;
mod limits;
pub mod list;
mod reply;
mod schema;
pub mod start;
pub mod update;
pub mod wait;

pub use args::Args;
use asyncagent_core::TaskRecord;
pub use reply::{Failure, Reply};
pub use schema::{guidance, specs};

use crate::{report::shorten, turn::Turn};

/// The task that the arguments name.
pub fn named_task(turn: &Turn<'_>, args: &Args<'_>) -> Result<TaskRecord, Failure> {
    task_with_id(turn, args.text(&[&turn.shared.names.id, "task_id", "job_id"])?)
}

fn task_with_id(turn: &Turn<'_>, id: &str) -> Result<TaskRecord, Failure> {
    let id = id.trim();
    turn.record(id).or_else(|| turn.record(&id.to_lowercase())).ok_or_else(|| {
        let open: Vec<_> =
            turn.conversation.tasks.open().take(5).map(|record| record.task_id.as_str()).collect();
        let some = if open.is_empty() {
            String::new()
        } else {
            format!(" Open ones include {}.", open.join(", "))
        };
        let (id, list) = (shorten(id, 100), &turn.shared.names.list);
        Failure::new(format!(
            "This conversation has no task `{id}`. Give the whole id; {list} shows them.{some}"
        ))
    })
}
