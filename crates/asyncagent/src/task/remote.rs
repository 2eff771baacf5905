//! Tasks on a server, known by their ids alone.

use std::{sync::Arc, time::Duration};

use anyhow::{Context, Result};
use asyncagent_core::{
    AsyncSubAgent, Client, Hint, JsonMap, Launch, Observation, Status, is_loopback, parse_http_url,
};
use asyncagent_http::{Clients, Directory, Entry};
use futures::{StreamExt, stream::BoxStream};
use tokio::time::{Instant, timeout_at};

use super::output::Row;
use crate::{config::variable, serve::KEY_VARIABLE};

pub const URL_VARIABLE: &str = "ASYNCAGENT_URL";

pub struct Remote {
    pub client: Arc<dyn Client>,
    pub directory: Directory,
}

impl Remote {
    pub fn new(url: &str, headers: &[String]) -> Result<Self> {
        let host = parse_http_url(url)
            .map_err(anyhow::Error::msg)
            .context("--url")?
            .host_str()
            .map(str::to_owned);
        let mut spec = AsyncSubAgent::new("--url", "", "").with_url(url);
        for header in headers {
            let (name, value) =
                header.split_once(':').context("write --header as `NAME: VALUE`")?;
            spec.headers.insert(name, value);
        }
        // Our key is for our server, and not for any that a command line names.
        let is_ours = match std::env::var(URL_VARIABLE) {
            Ok(ours) => ours == url,
            Err(_) => host.as_deref().is_some_and(is_loopback),
        };
        if let Some(key) = variable(KEY_VARIABLE).filter(|_| is_ours && headers.is_empty()) {
            spec.headers.insert("x-api-key", key);
        }
        Ok(Self { client: Clients::default().connect(&spec)?, directory: Directory::new(&spec)? })
    }

    pub async fn row(&self, id: &str) -> Result<Row> {
        let mut row = unseen(self.directory.get(&id.trim().into()).await?);
        row.seen = self.client.check(&row.task).await?;
        Ok(row)
    }

    pub async fn latest(&self, limit: usize, status: Option<Status>) -> Result<Vec<Row>> {
        let mut rows: Vec<_> =
            self.directory.latest(limit, status.as_ref()).await?.into_iter().map(unseen).collect();
        self.refresh(&mut rows).await?;
        rows.retain(|row| status.as_ref().is_none_or(|status| row.seen.status == *status));
        Ok(rows)
    }

    /// Looks again at the tasks that are at work, following each to its newest run.
    pub async fn refresh(&self, rows: &mut [Row]) -> Result<()> {
        loop {
            let mut working: Vec<_> =
                rows.iter_mut().filter(|row| row.seen.status.is_working()).collect();
            let tasks: Vec<_> = working.iter().map(|row| row.task.clone()).collect();
            let mut moved = false;
            for (row, seen) in working.iter_mut().zip(self.client.check_many(&tasks).await) {
                match seen? {
                    Observation { next_run: Some(next), .. } => {
                        (row.task.run_id, moved) = (next, true)
                    }
                    seen => row.seen = seen,
                }
            }
            if !moved {
                return Ok(());
            }
        }
    }

    pub async fn pacer(&self) -> Result<Pacer> {
        Ok(Pacer(self.client.watch().await?))
    }
}

pub fn description(metadata: &JsonMap) -> String {
    metadata.get(Launch::DESCRIPTION).and_then(|text| text.as_str()).unwrap_or_default().into()
}

fn unseen(Entry { task, graph_id, metadata, .. }: Entry) -> Row {
    let description = description(&metadata);
    Row { task, graph_id, description, seen: Observation::new(Status::Pending) }
}

/// Says when to look again: twice a second for progress, and at once for a pushed outcome.
pub struct Pacer(Option<BoxStream<'static, Hint>>);

impl Pacer {
    pub async fn pause(&mut self, rows: &[Row]) {
        let until = Instant::now() + Duration::from_millis(500);
        while let Some(hints) = &mut self.0 {
            match timeout_at(until, hints.next()).await {
                Ok(Some(Hint::Task(id))) if rows.iter().all(|row| row.task.task_id != id) => {}
                Ok(None) => self.0 = None,
                _ => return,
            }
        }
        tokio::time::sleep_until(until).await;
    }
}
