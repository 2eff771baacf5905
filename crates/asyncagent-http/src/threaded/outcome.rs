//! What a run has come to.

use std::sync::Arc;

use asyncagent_core::{ClientError, File, Observation, Status, TaskRef};
use serde_json::Value;

use super::{Dialect, Threaded, run::WireRun};
use crate::{files, wire};

impl<D: Dialect> Threaded<D> {
    /// The values that a run left its thread with.
    async fn values_after(
        &self,
        task: &TaskRef,
        run: &WireRun,
        earlier: &[WireRun],
    ) -> Result<Value, ClientError> {
        let (task, mut seen) =
            (task.with_run(run.id.clone()), Observation::new(run.status.clone()));
        self.dialect.outcome(&self.http, &task, run, earlier, &mut seen).await
    }

    /// Of a run's `files`, those that no earlier result has had and that the task wasn't given.
    async fn written(
        &self,
        task: &TaskRef,
        run: &WireRun,
        earlier: &[WireRun],
        now: &Value,
    ) -> Result<Vec<File>, ClientError> {
        if now.as_object().is_none_or(|files| files.is_empty()) {
            return Ok(Vec::new());
        }
        let gave_a_result = |place: &usize| {
            earlier[*place].status == Status::Success
                && !earlier.get(place + 1).unwrap_or(run).is_answer()
        };
        let last = (0..earlier.len()).rfind(gave_a_result);
        let before = match last {
            Some(place) => self.values_after(task, &earlier[place], &earlier[..place]).await?,
            None => Value::Null,
        };
        let since = earlier[last.map_or(0, |place| place + 1)..].iter().chain([run]);
        let old: Vec<_> = since.map(WireRun::input_files).chain([&before["files"]]).collect();
        Ok(files::written(now, &old))
    }

    pub(super) async fn file(&self, task: &TaskRef, name: &str) -> Result<Arc<[u8]>, ClientError> {
        let (run, mut earlier) =
            (self.run(task).await?, self.runs(&task.thread_id).await?.unwrap_or_default());
        earlier
            .truncate(earlier.iter().position(|other| other.id == run.id).unwrap_or(earlier.len()));
        let values = self.values_after(task, &run, &earlier).await?;
        let bytes = files::bytes(&values["files"][name]);
        bytes.map(Arc::from).ok_or_else(|| ClientError::NotFound(format!("the file `{name}`")))
    }

    pub(super) async fn observe(&self, task: &TaskRef) -> Result<Observation, ClientError> {
        let run = self.run(task).await?;
        let mut seen = Observation::new(if run.status == self.dialect.working() {
            Status::Running
        } else {
            run.status.clone()
        });
        seen.progress.started_at = run.created_at;
        if seen.status.is_working() {
            return Ok(seen);
        }
        seen.progress.active_at = wire::time(&run.body["updated_at"]);
        seen.error =
            ["error", "error_message"].iter().find_map(|field| wire::error_text(&run.body[field]));

        let runs = self.runs(&task.thread_id).await?.unwrap_or_default();
        if let Some(key) = &run.key {
            self.with_key(&task.thread_id, &runs, key).await?;
        }
        let (earlier, later) =
            runs.split_at(runs.iter().position(|other| other.id == run.id).unwrap_or(runs.len()));
        match self.dialect.outcome(&self.http, task, &run, earlier, &mut seen).await {
            // Asking again wouldn't help, and the run has ended all the same.
            Err(error @ ClientError::BadReply(_)) => {
                seen.error = Some(format!("Its output can't be read: {error}"))
            }
            values => seen.files = self.written(task, &run, earlier, &values?["files"]).await?,
        }
        // LangGraph gives every question of one step the same id.
        seen.question
            .iter_mut()
            .for_each(|question| question.id = format!("{}@{}", question.id, run.id));
        let mut later = later.iter().skip(1);
        if let Some(next) = later.find(|other| other.key.is_none() || other.key != run.key) {
            (seen.next_run, seen.answered) = (Some(next.id.clone()), next.is_answer());
        }
        Ok(seen)
    }
}
