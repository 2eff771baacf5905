//! What every tool works with.

use asyncagent_core::TaskRecord;

use super::{args::Args, names::Names, reply::Failure, report::shorten};
use crate::api::TaskManager;

pub struct Scope<'a> {
    pub tasks: TaskManager<'a>,
    pub names: &'a Names,
}

impl Scope<'_> {
    pub fn how_it_is_told(&self) -> String {
        match self.tasks.conversation().is_woken {
            true => "you will be told".into(),
            false => format!("{} will say", self.names.wait),
        }
    }

    /// The task that the arguments name.
    pub fn named_task(&self, args: &Args<'_>) -> Result<TaskRecord, Failure> {
        self.task_with_id(args.text(&[&self.names.id, "task_id", "job_id"])?)
    }

    pub fn task_with_id(&self, id: &str) -> Result<TaskRecord, Failure> {
        let id = id.trim();
        self.tasks.record(id).or_else(|| self.tasks.record(&id.to_lowercase())).ok_or_else(|| {
            let open = self.tasks.conversation().tasks.open().take(5);
            let open: Vec<_> = open.map(|record| record.task_id.as_str()).collect();
            let some = if open.is_empty() {
                String::new()
            } else {
                format!(" Open ones include {}.", open.join(", "))
            };
            let (id, list) = (shorten(id, 100), &self.names.list);
            Failure::new(format!(
                "This conversation has no task `{id}`. Give the whole id; {list} shows them.{some}"
            ))
        })
    }
}
