//! What a run has come to: its status, result, files, notes and usage.

use std::sync::{Arc, atomic::Ordering};

use asyncagent_core::{File, Observation, Role, RunId, Status, ThreadId, Usage};
use serde_json::Value;

use crate::{Letter, Run, RunQuery, Server, ServerError, Thread};

type Result<T> = std::result::Result<T, ServerError>;

/// The most notes that one read gives.
const NOTES_PAGE: usize = 1_000;

impl Server {
    /// A run's status, result and progress.
    pub async fn observe(&self, run: &Run) -> Result<Observation> {
        self.observe_on(&*self.thread(&run.thread_id).await?, run).await
    }

    /// Like [`observe`](Self::observe), by its ids. A run that can't be read has failed.
    pub async fn check(&self, thread_id: &ThreadId, id: &RunId) -> Result<Observation> {
        let observe = async {
            let (thread, run) = self.thread_and_run(thread_id, id).await?;
            self.observe_on(&thread, &run).await
        };
        match observe.await {
            Err(ServerError::Damaged(why)) => Ok(Observation::failure(why)),
            seen => seen,
        }
    }

    /// Observes a run that is watched among many, leaving out its tasks' usage while it works.
    /// Another process's cancel of a run that is at work here shows a moment later than in
    /// [`run`](Self::run).
    pub(crate) async fn glance(&self, thread_id: &ThreadId, id: &RunId) -> Result<Observation> {
        match self.running_here(thread_id, id) {
            Some(run) => Ok(self.progress_of(&run, run.usage)),
            None => self.check(thread_id, id).await,
        }
    }

    pub(crate) async fn observe_on(&self, thread: &Thread, run: &Run) -> Result<Observation> {
        let mut seen = self.progress_of(run, thread.usage.max(run.usage));
        if thread.has_children {
            seen.usage += Box::pin(self.usage_below(&thread.id)).await?;
        }
        if thread.is_stopping() && thread.last.as_ref().is_some_and(|last| last.id == run.id) {
            (seen.status, seen.question) = (Status::Running, None);
            seen.progress.activity = Some("stopping".into());
        }
        if seen.status.is_working() {
            return Ok(seen);
        }
        if run.started_at.is_none() && run.next_run.is_none() && run.number + 1 < thread.run_count {
            seen.next_run = Box::pin(self.run_after(thread, run)).await?;
        }
        if let Some(reply) = run.reply {
            let message = self.messages(&run.thread_id, reply..reply + 1).await?.pop();
            seen.result = message.map(|message| message.content);
            let end = run.messages.as_ref().map_or(0, |messages| messages.end);
            if run.status == Status::Success && end > reply + 1 {
                let last = self.messages(&run.thread_id, end - 1..end).await?.pop();
                seen.result_is_earlier = last.is_some_and(|last| last.role == Role::Ai);
            }
        }
        if run.work.data.is_some() || run.work.files.is_some() {
            seen.data = Box::pin(self.data(run)).await?.map(Arc::new);
            seen.files = Box::pin(self.files(run)).await?;
            seen.drop_text_that_repeats_data();
        }
        Ok(seen)
    }

    /// A run that was cancelled in the queue isn't at hand when the next is made, so it has no link.
    async fn run_after(&self, thread: &Thread, run: &Run) -> Result<Option<RunId>> {
        // The margin is for runs that were made after the thread was read.
        let limit = Some((thread.run_count - run.number) as usize + 100);
        let latest_first = self.runs(&RunQuery { limit, ..RunQuery::on(&thread.id) }).await?;
        Ok(latest_first.iter().rfind(|later| later.number > run.number).map(|next| next.id.clone()))
    }

    fn progress_of(&self, run: &Run, usage: Usage) -> Observation {
        let mut seen = Observation::new(run.status.clone());
        (seen.error, seen.question) = (run.error.clone(), run.question.as_deref().cloned());
        (seen.usage, seen.notes) = (usage, run.notes.len());
        (seen.next_run, seen.answered) = (run.next_run.clone(), run.answered);
        let progress = &mut seen.progress;
        (progress.activity, progress.steps) = (run.activity.clone(), Some(run.steps));
        (progress.started_at, progress.active_at) = (run.started_at, Some(run.updated_at));
        progress.takes_steers = run.status.is_working() && self.takes_steers(run);
        seen
    }

    fn takes_steers(&self, run: &Run) -> bool {
        match self.engine.worker(&run.thread_id) {
            Some(worker) => {
                worker.reads_inbox.load(Ordering::Relaxed) || worker.hosted.graph.takes_steers()
            }
            None => self
                .engine
                .graphs
                .read()
                .get(&run.graph_id)
                .is_some_and(|it| it.graph.takes_steers()),
        }
    }

    /// The structured part of a run's result.
    pub async fn data(&self, run: &Run) -> Result<Option<Value>> {
        let Some(name) = run.work.data_blob() else { return Ok(None) };
        let json = self.engine.store.blob(&run.thread_id, &name).await?.unwrap_or_default();
        serde_json::from_slice(&json).map(Some).map_err(|error| {
            ServerError::Damaged(format!(
                "the data of thread {} can't be read: {error}",
                run.thread_id
            ))
        })
    }

    async fn files(&self, run: &Run) -> Result<Vec<File>> {
        let Some(prefix) = run.work.files_prefix() else { return Ok(Vec::new()) };
        let blobs = self.engine.store.blobs(&run.thread_id, &prefix).await?;
        Ok(blobs.into_iter().map(|blob| File::new(&blob.name[prefix.len()..], blob.size)).collect())
    }

    /// The bytes of one of a run's files.
    pub async fn read_file(&self, run: &Run, name: &str) -> Result<Arc<[u8]>> {
        let missing = || ServerError::NoFile(name.into());
        // No stored name has one, and a database may refuse to look for it.
        let prefix =
            run.work.files_prefix().filter(|_| !name.contains('\0')).ok_or_else(missing)?;
        self.engine.store.blob(&run.thread_id, &(prefix + name)).await?.ok_or_else(missing)
    }

    /// Up to 1,000 of a run's notes, after the first `skip`.
    pub async fn notes(&self, run: &Run, skip: usize) -> Result<Vec<String>> {
        let start = run.notes.start.saturating_add(skip).min(run.notes.end);
        let range = start..run.notes.end.min(start + NOTES_PAGE);
        let letters = self.engine.store.inbox(&run.thread_id, range).await?;
        Ok(letters.into_iter().filter_map(Letter::into_note).collect())
    }
}
