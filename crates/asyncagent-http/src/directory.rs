use asyncagent_core::{
    AsyncSubAgent, ClientError, Entry, Message, SpecError, Status, TaskRef, ThreadId, check_each,
    in_order,
};
use serde_json::json;

use crate::{
    Limits,
    clients::address,
    threaded::{Dialect, Langgraph},
    transport::Transport,
    wire,
};

/// Lists what is on a `langgraph` server, for a caller with no saved state.
pub struct Directory(Transport);

impl Directory {
    /// The directory of a subagent's server.
    pub fn new(spec: &AsyncSubAgent) -> Result<Self, SpecError> {
        let (url, headers) = address(spec)?;
        Ok(Self(Transport::new(url, headers, Limits::default())))
    }

    /// A task's latest 100 runs, newest first.
    pub async fn runs(&self, id: &ThreadId) -> Result<Vec<TaskRef>, ClientError> {
        let runs = self.0.repeatable(Langgraph.list(&self.0, id)?).await?;
        let ids =
            runs.as_array().into_iter().flatten().filter_map(|run| wire::id(run, &["run_id"]));
        Ok(ids.map(|run_id| TaskRef::new(id.clone(), run_id)).collect())
    }

    /// The tasks among the latest threads, newest first. `limit` is at most 1,000. With a status,
    /// it looks only at threads that may have it.
    pub async fn latest(
        &self,
        limit: usize,
        status: Option<&Status>,
    ) -> Result<Vec<Entry>, ClientError> {
        let mut query = json!({"limit": limit, "sort_by": "created_at", "sort_order": "desc"});
        match status {
            Some(Status::Pending | Status::Running) => query["status"] = "busy".into(),
            Some(Status::Waiting) => query["status"] = "interrupted".into(),
            Some(Status::Error | Status::Timeout) => query["status"] = "error".into(),
            _ => {}
        }
        let mut narrow = query.clone();
        narrow["select"] = json!(["thread_id", "metadata"]);
        let search =
            async |body| self.0.optional(self.0.post(&["threads", "search"])?.json(body)).await;
        let threads = match search(&narrow).await {
            Err(ClientError::Http { status: 400 | 422, .. }) => search(&query).await,
            other => other,
        };
        let Some(serde_json::Value::Array(threads)) = threads? else {
            return Err(ClientError::Unsupported("search for threads"));
        };
        let entries =
            in_order(check_each(threads.into_iter().map(|thread| self.entry(thread)).collect()))
                .await;
        entries.into_iter().filter_map(Result::transpose).collect()
    }

    /// A task's conversation.
    pub async fn messages(&self, id: &ThreadId) -> Result<Vec<Message>, ClientError> {
        Ok(wire::messages(&Langgraph.state(&self.0, id).await?["values"]["messages"]))
    }

    async fn entry(&self, thread: serde_json::Value) -> Result<Option<Entry>, ClientError> {
        let id = wire::id(&thread, &["thread_id"]).ok_or_else(|| wire::missing("thread_id"))?;
        let runs = self.0.optional(self.0.get(&["threads", &id, "runs"])?.query("limit=1")).await?;
        let runs = runs.ok_or(ClientError::Unsupported("list a thread's runs"))?;
        Ok(wire::entry(&thread, &runs[0]))
    }
}
