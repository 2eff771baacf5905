//! Tasks on a server, known by their ids alone.

use std::sync::Arc;

use anyhow::{Context, Result};
use asyncagent_core::{
    AsyncSubAgent, Client, ClientError, Status, TaskRef, is_loopback, parse_http_url,
};
use asyncagent_http::{Clients, Directory};
use asyncagent_middleware::Middleware;

use super::output::Row;
use crate::{config::variable, serve::KEY_VARIABLE};

pub const URL_VARIABLE: &str = "ASYNCAGENT_URL";

/// The one subagent that stands for the server.
pub const SERVER: &str = "server";

pub struct Remote {
    client: Arc<dyn Client>,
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

    /// `graph` is the one that new tasks run.
    pub fn middleware(&self, graph: &str) -> Result<Middleware> {
        let server = AsyncSubAgent::new(SERVER, "The server at --url.", graph)
            .with_client(self.client.clone());
        Ok(Middleware::builder().subagent(server).build()?)
    }

    pub async fn latest(&self, limit: usize, status: Option<Status>) -> Result<Vec<Row>> {
        let entries = self.directory.latest(limit, status.as_ref()).await?;
        let tasks: Vec<_> = entries.iter().map(|entry| entry.task.clone()).collect();
        let rows =
            entries.into_iter().zip(self.client.check_many(&tasks).await).map(|(entry, seen)| {
                Ok(Row {
                    description: entry.description().into(),
                    task: entry.task,
                    graph_id: entry.graph_id,
                    seen: seen?,
                    notes: Vec::new(),
                })
            });
        let mut rows = rows.collect::<Result<Vec<_>>>()?;
        rows.retain(|row| status.as_ref().is_none_or(|status| row.seen.status == *status));
        Ok(rows)
    }

    /// Whether any other run of this run's task has asked a person.
    pub async fn has_asked_before(&self, asker: &TaskRef) -> Result<bool, ClientError> {
        let mut others = self.directory.runs(&asker.thread_id).await?;
        others.retain(|run| run.run_id != asker.run_id);
        let seen =
            self.client.check_many(&others).await.into_iter().collect::<Result<Vec<_>, _>>()?;
        Ok(seen.iter().any(|seen| seen.answered || seen.question.is_some()))
    }
}
