//! Finding a conversation again.

use std::time::Duration;

use anyhow::{Result, bail};
use asyncagent_asgi_local::{Server, Thread, ThreadQuery};
use asyncagent_core::{JsonMap, Launch, ThreadId, Uuid, clock, one_line};
use futures::{StreamExt, TryStreamExt};

use crate::terminal::say;

const LISTED: usize = 30;

/// The latest conversations with this agent. Its tasks are no conversations.
async fn latest(server: &Server, agent: &str, count: usize) -> Result<Vec<std::sync::Arc<Thread>>> {
    let metadata = JsonMap::from_iter([("graph_id".into(), agent.into())]);
    let found = server.find(&ThreadQuery { metadata, ..ThreadQuery::default() }).await?;
    // In format 1, a task at the top has only its description to show for it.
    let is_task =
        |thread: &Thread| thread.is_task() || thread.metadata.contains_key(Launch::DESCRIPTION);
    Ok(found
        .read()
        .try_filter(|thread| std::future::ready(!is_task(thread)))
        .take(count)
        .try_collect()
        .await?)
}

pub async fn list(server: &Server, agent: &str) -> Result<()> {
    let threads = latest(server, agent, LISTED).await?;
    if threads.is_empty() {
        say(&format!("There are no conversations with {agent} yet."));
    }
    for thread in threads {
        let first = server.messages(&thread.id, 0..1).await?.pop();
        let first = first.map(|message| one_line(&message.text(), 60)).unwrap_or_default();
        let seconds = clock::between(thread.updated_at, clock::now()).as_secs();
        let unit = [86_400, 3_600, 60].into_iter().find(|unit| seconds >= *unit).unwrap_or(1);
        let age =
            humantime::format_duration(Duration::from_secs(seconds / unit * unit)).to_string();
        let busy = if thread.standby || thread.is_live() { " (has work under way)" } else { "" };
        say(&format!("{}  {age:>7} ago  {first}{busy}", thread.id));
    }
    Ok(())
}

pub async fn last(server: &Server, agent: &str) -> Result<ThreadId> {
    match latest(server, agent, 1).await?.pop() {
        Some(thread) => Ok(thread.id.clone()),
        None => bail!("there is no conversation with {agent} to continue"),
    }
}

/// The one with this id or, if ours is one that we made, with an id that begins so. `None` if it is new.
pub async fn named(server: &Server, agent: &str, given: &str) -> Result<Option<ThreadId>> {
    if server.thread(&given.into()).await.is_ok() {
        return Ok(Some(given.into()));
    }
    if given.len() < 4 || !given.chars().all(|c| c.is_ascii_hexdigit() || c == '-') {
        return Ok(None);
    }
    let fits =
        |id: &ThreadId| id.as_str().starts_with(given) && id.as_str().parse::<Uuid>().is_ok();
    let all = latest(server, agent, usize::MAX).await?;
    let mut fitting: Vec<_> = all.iter().map(|thread| thread.id.clone()).filter(fits).collect();
    if fitting.len() > 1 {
        bail!(
            "{} conversations begin with `{given}`: give more of the id, from `chat --list`",
            fitting.len()
        );
    }
    Ok(fitting.pop())
}
