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

    /// Leaves in an outcome only what this run made: the thread's state also has the files that the
    /// task was given, and the files and data of earlier results.
    async fn keep_what_is_new(
        &self,
        task: &TaskRef,
        (run, earlier): (&WireRun, &[WireRun]),
        now: &Value,
        seen: &mut Observation,
    ) -> Result<(), ClientError> {
        let has_both = seen.data.is_some() && seen.result.is_some();
        if !has_both && now["files"].as_object().is_none_or(|files| files.is_empty()) {
            return Ok(());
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
        seen.data.take_if(|data| has_both && **data == before["structured_response"]);
        let since = earlier[last.map_or(0, |place| place + 1)..].iter().chain([run]);
        let old: Vec<_> = since.map(WireRun::input_files).chain([&before["files"]]).collect();
        seen.files = files::written(&now["files"], &old);
        Ok(())
    }

    pub(super) async fn file(&self, task: &TaskRef, name: &str) -> Result<Arc<[u8]>, ClientError> {
        let (run, mut earlier) =
            (self.run(task).await?, self.runs(&task.thread_id).await?.unwrap_or_default());
        earlier
            .truncate(earlier.iter().position(|other| other.id == run.id).unwrap_or(earlier.len()));
        let values = self.values_after(task, &run, &earlier).await?;
        let bytes = File::bytes_in_state(&values["files"][name]);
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
            values => self.keep_what_is_new(task, (&run, earlier), &values?, &mut seen).await?,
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
