//! Closed tasks are put away, and fetched only for a call that is about them. A turn then costs the
//! same after thousands of tasks as after ten.

use asyncagent_asgi_local::{GraphError, Shelf, StateWrite, Step};
use asyncagent_core::{Status, TaskRecord, Uuid};
use serde::Deserialize;
use serde_json::json;

use crate::{saved_tasks, session::Session};

/// How many closed records a long run keeps in memory, beyond as many as it has open ones.
const SPARE: usize = 500;

/// A server that counts its tasks may use an id again, which only a record at hand would show.
fn may_be_shelved(record: &TaskRecord) -> bool {
    !record.is_open() && Uuid::try_parse(record.task_id.as_str()).is_ok()
}

impl Session<'_> {
    /// For the step that saves a reply. No earlier call can be replayed after it.
    pub fn shelve(&mut self, step: &mut Step) {
        let (Some(subagents), tasks) = (&self.agent.subagents, &mut self.conversation.tasks) else {
            return;
        };
        let written = std::mem::take(&mut self.unshelved);
        let closed =
            written.iter().filter_map(|id| tasks.get(id.as_str())).filter(|it| may_be_shelved(it));
        step.state.extend(closed.map(|record| StateWrite {
            key: subagents.names().state_key.clone(),
            entry: record.task_id.to_string(),
            value: json!(record),
            shelf: Some(Shelf {
                label: record.status().to_string(),
                place: record.created_at.as_microsecond(),
            }),
        }));
        if !step.state.is_empty() && tasks.len() > 2 * tasks.open().len() + SPARE {
            *tasks = tasks.iter().filter(|record| !may_be_shelved(record)).cloned().collect();
        }
    }

    /// Fetches the records that the model's last calls may be about.
    pub async fn recall(&mut self) -> Result<(), GraphError> {
        let Some(subagents) = &self.agent.subagents else { return Ok(()) };
        let (wanted, key) = (subagents.wanted(&self.conversation), &subagents.names().state_key);
        let conversation = &mut self.conversation;
        if !wanted.task_ids.is_empty() {
            let state = self.run.shelved(key, wanted.task_ids.into_iter().collect()).await?;
            conversation.tasks.extend(saved_tasks(subagents, &state)?.iter().cloned());
        }
        for status in
            Status::KNOWN.into_iter().filter(|status| wanted.latest > 0 && status.is_terminal())
        {
            let (latest, count) = self.run.shelf(key, status.as_str(), wanted.latest).await?;
            for record in &latest {
                conversation.tasks.merge(TaskRecord::deserialize(record)?);
            }
            let is_from_here = |record: &&TaskRecord| {
                *record.status() == status
                    && may_be_shelved(record)
                    && !self.unshelved.contains(&record.task_id)
            };
            let at_hand = conversation.tasks.iter().filter(is_from_here).count();
            conversation.tasks_elsewhere.insert(status, count.saturating_sub(at_hand));
        }
        Ok(())
    }
}
