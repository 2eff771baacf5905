use std::sync::Arc;

use asyncagent_asgi_local::{Run, RunQuery, SortBy, Thread, ThreadQuery, store::tags};
use futures::{TryStreamExt, pin_mut};
use serde::de::DeserializeOwned;

use super::database::{Database, Params, key};
use crate::rows::{COMMON_TAG, Page, Result, narrowing, parse};

/// A [`Page`] of rows. `exact` says that `keep` keeps all, so SQL can page.
async fn page<T: DeserializeOwned>(
    database: &Database,
    (sql, params): (&str, Params<'_>),
    (skip, limit): (usize, Option<usize>),
    exact: bool,
    keep: impl FnMut(&T) -> bool,
) -> Result<Vec<T>> {
    let mut client = database.client().await?;
    let bound = |count: usize| count.min(i64::MAX as usize);
    if exact {
        let sql =
            format!("{sql} OFFSET {} LIMIT {}", bound(skip), bound(limit.unwrap_or(usize::MAX)));
        return client
            .query(&sql, params)
            .await?
            .iter()
            .map(|row| parse(row.try_get(0)?))
            .collect();
    }
    let transaction = client.transaction().await?;
    let (portal, mut page) = (transaction.bind(sql, params).await?, Page::new((skip, limit), keep));
    loop {
        let (rows, mut count) = (transaction.query_portal_raw(&portal, 1000).await?, 0);
        pin_mut!(rows);
        while let Some(row) = rows.try_next().await? {
            count += 1;
            page.offer(parse(row.try_get(0)?)?);
        }
        if count < 1000 || page.is_full() {
            return Ok(page.found);
        }
    }
}

pub async fn runs(database: &Database, query: &RunQuery) -> Result<Vec<Arc<Run>>> {
    let exact = query.graph_id.is_none() && query.statuses.is_none() && query.metadata.is_empty();
    let (window, keep) = ((query.offset, query.limit), |run: &Arc<Run>| query.matches(run));
    let Some(id) = &query.thread_id else {
        return page(
            database,
            ("SELECT run FROM asyncagent_runs ORDER BY id DESC", &[]),
            window,
            exact,
            keep,
        )
        .await;
    };
    let sql = "SELECT run FROM asyncagent_runs WHERE thread = $1 ORDER BY number DESC";
    page(database, (sql, &[&key(id.as_str())]), window, exact, keep).await
}

/// The threads that the query names by id, by parent or by a rare tag, if it does.
async fn named(database: &Database, query: &ThreadQuery) -> Result<Option<Vec<Arc<Thread>>>> {
    let ids: Option<Vec<_>> = match (&query.ids, query.parent()) {
        (Some(ids), _) => Some(ids.iter().map(|id| key(id.as_str())).collect()),
        (None, Some(parent)) => {
            let sql = "SELECT thread FROM asyncagent_threads WHERE parent = $1";
            return database.values(sql, &[&key(parent)]).await.map(Some);
        }
        (None, None) => with_a_rare_tag(database, query).await?,
    };
    let Some(ids) = ids else { return Ok(None) };
    database
        .values("SELECT thread FROM asyncagent_threads WHERE id = ANY($1)", &[&ids])
        .await
        .map(Some)
}

async fn with_a_rare_tag(database: &Database, query: &ThreadQuery) -> Result<Option<Vec<Vec<u8>>>> {
    for tag in tags(&query.metadata) {
        let sql = "SELECT thread FROM asyncagent_tags WHERE tag = $1 LIMIT $2";
        let rows = database.query(sql, &[&tag, &(COMMON_TAG as i64)]).await?;
        if rows.len() < COMMON_TAG {
            return Ok(Some(rows.iter().map(|row| row.get(0)).collect()));
        }
    }
    Ok(None)
}

pub async fn search(database: &Database, query: &ThreadQuery) -> Result<Vec<Arc<Thread>>> {
    if let Some(threads) = named(database, query).await? {
        return Ok(query.page(threads.into_iter()));
    }
    let column = match query.sort_by {
        SortBy::UpdatedAt => "updated",
        SortBy::CreatedAt => "created",
        SortBy::Id => "id",
    };
    let direction = if query.ascending { "ASC" } else { "DESC" };
    let sql = format!(
        "SELECT thread FROM asyncagent_threads WHERE {} ORDER BY {column} {direction}",
        narrowing(query, "updated")
    );
    page(
        database,
        (&sql, &[]),
        (query.offset, query.limit),
        query.metadata.is_empty(),
        |thread: &Arc<Thread>| query.matches(thread),
    )
    .await
}

pub async fn count(database: &Database, query: &ThreadQuery) -> Result<usize> {
    if let Some(threads) = named(database, query).await? {
        return Ok(query.count(threads.into_iter()));
    }
    let from = format!("FROM asyncagent_threads WHERE {}", narrowing(query, "updated"));
    if query.metadata.is_empty() {
        return Ok(database
            .client()
            .await?
            .query_one(&format!("SELECT count(*) {from}"), &[])
            .await?
            .get::<_, i64>(0) as usize);
    }
    let mut count = 0;
    let tally = |thread: &Thread| {
        count += usize::from(query.matches(thread));
        false
    };
    page(database, (&format!("SELECT thread {from}"), &[]), (0, None), false, tally).await?;
    Ok(count)
}
