use std::sync::Arc;

use asyncagent_asgi_local::{
    RunQuery, SortBy, Thread, ThreadQuery,
    store::{Found, FoundRun, tags},
};
use deadpool_postgres::Object;
use futures::{TryStreamExt, pin_mut};

use super::database::{Database, Params, key, query};
use crate::{
    damage::{Result, Source},
    parts::{Blobs, Parts, Query, Record, Row, Stored},
    rows::{COMMON_TAG, Page, narrowing},
};

/// How many rows a search that can't be paged in SQL asks for at a time.
const FETCH: usize = 500;

/// A table of records, and its columns for their threads' keys and their JSON.
#[derive(Clone, Copy)]
pub struct Table(&'static str, &'static str, &'static str);

pub const THREADS: Table = Table("asyncagent_threads", "id", "record");
pub const RUNS: Table = Table("asyncagent_runs", "thread", "run");

/// The blobs to read with each row, and so as of the same moment.
#[derive(Clone, Copy)]
pub enum With {
    Nothing,
    Metadata,
    AllParts,
}

impl Table {
    /// Selects what [`with_row`] reads.
    pub fn select(self, with: With, rest: &str) -> String {
        let Self(table, thread, json) = self;
        let names = match with {
            With::Nothing => return format!("SELECT {thread}, {json}, parts FROM {table} {rest}"),
            With::Metadata => "ARRAY[split_part(parts, ',', 1)]",
            With::AllParts => "string_to_array(parts, ',')",
        };
        let blobs = format!(
            "FROM asyncagent_blobs b WHERE b.thread = t.{thread} AND name = ANY({names} COLLATE \"C\") ORDER BY name"
        );
        let [names, values] = ["name", "value"].map(|column| {
            format!("CASE WHEN parts IS NOT NULL THEN ARRAY(SELECT {column} {blobs}) END")
        });
        format!("SELECT {thread}, {json}, parts, {names}, {values} FROM {table} t {rest}")
    }
}

/// Gives `read` the row, and a way to get at the blobs that came with it.
pub fn with_row<T>(
    found: &tokio_postgres::Row,
    read: impl FnOnce(Row<'_>, &mut dyn Blobs) -> Result<T>,
) -> Result<T> {
    let thread_id = &String::from_utf8_lossy(found.try_get(0)?);
    let row =
        Row { thread_id, json: found.try_get::<_, &str>(1)?.as_bytes(), parts: found.try_get(2)? };
    read(row, &mut |name: &str| {
        if found.len() == 3 {
            return Err(Unread.into());
        }
        let (names, values): (Vec<&str>, Vec<&[u8]>) = (found.try_get(3)?, found.try_get(4)?);
        Ok(names.iter().position(|known| *known == name).map(|place| values[place].into()))
    })
}

/// A part was wanted of a row that came without its blobs.
#[derive(Debug)]
struct Unread;

impl std::fmt::Display for Unread {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("a part of a row was not read")
    }
}

impl std::error::Error for Unread {}

/// Whole records, each with its thread's key, unless it is damaged. Most have no parts, or only
/// those that are in memory, so blobs are read on a second try.
pub async fn records<T: Record>(
    client: &Object,
    parts: &Parts,
    table: Table,
    (rest, params): (&str, Params<'_>),
) -> Result<Vec<(Vec<u8>, Result<Stored<T>>)>> {
    let mut records = Vec::new();
    for with in [With::Nothing, With::AllParts] {
        let rows = query(client, &table.select(with, rest), params).await?;
        let join = |row: &tokio_postgres::Row| {
            (row.get(0), with_row(row, |row, blob| parts.join(row, blob)))
        };
        records = rows.iter().map(join).collect::<Vec<_>>();
        if !records
            .iter()
            .any(|(_, record)| record.as_ref().is_err_and(|error| error.is::<Unread>()))
        {
            break;
        }
    }
    Ok(records)
}

pub async fn record<T: Record>(
    database: &Database,
    parts: &Parts,
    table: Table,
    statement: (&str, Params<'_>),
) -> Result<Option<Arc<T>>> {
    let found = records(&database.client().await?, parts, table, statement).await?.pop();
    found.map(|(_, stored)| Ok(stored?.record)).transpose()
}

/// The rows that a search is tried against.
struct Candidates<'a> {
    table: Table,
    rest: String,
    params: Params<'a>,
    /// Whether all of them match, so that SQL can page.
    is_exact: bool,
}

async fn page<Q: Query>(
    database: &Database,
    parts: &Parts,
    candidates: Candidates<'_>,
    search: &Q,
    mut page: Page<Q::Found>,
) -> Result<Page<Q::Found>> {
    let Candidates { table, rest, params, is_exact } = candidates;
    let sql =
        table.select(if search.wants_metadata() { With::Metadata } else { With::Nothing }, &rest);
    let offer = |page: &mut Page<_>, row| -> Result<()> {
        if !page.is_full() {
            page.offer(with_row(&row, |row, blob| search.try_row(parts, row, blob))?);
        }
        Ok(())
    };
    let mut client = database.client().await?;
    if is_exact {
        let (window, mut whole) = page.left_to_sql();
        let statement = match &window {
            None if !params.is_empty() => client.prepare_cached(&sql).await?,
            window => {
                client.prepare(&format!("{sql}{}", window.as_deref().unwrap_or_default())).await?
            }
        };
        let (rows, mut count) = (client.query_raw(&statement, params.iter().copied()).await?, 0);
        pin_mut!(rows);
        while let Some(row) = rows.try_next().await? {
            count += 1;
            offer(&mut whole, row)?;
        }
        // A page that a damaged row has left short would pass for the last.
        if window.is_none() || count == whole.found.len() {
            return Ok(whole);
        }
    }
    let transaction = client.transaction().await?;
    let portal = transaction.bind(&sql, params).await?;
    loop {
        let (rows, mut count) = (transaction.query_portal_raw(&portal, FETCH as i32).await?, 0);
        pin_mut!(rows);
        while let Some(row) = rows.try_next().await? {
            count += 1;
            offer(&mut page, row)?;
        }
        if count < FETCH || page.is_full() {
            return Ok(page);
        }
    }
}

pub async fn runs(database: &Database, parts: &Parts, query: &RunQuery) -> Result<Vec<FoundRun>> {
    let is_exact =
        query.graph_id.is_none() && query.statuses.is_none() && query.metadata.is_empty();
    let thread = query.thread_id.as_ref().map(|id| key(id.as_str()));
    let user = query.user.as_deref().map(key);
    let (rest, params): (_, Params<'_>) = match (&thread, &user) {
        (Some(thread), _) => ("WHERE thread = $1 ORDER BY number DESC", &[thread]),
        (None, Some(user)) => (
            "WHERE thread = ANY(ARRAY(SELECT id FROM asyncagent_threads WHERE owner != '' AND owner = $1)) ORDER BY created + 0 DESC, number DESC",
            &[user],
        ),
        (None, None) => ("ORDER BY created DESC, number DESC", &[]),
    };
    let candidates = Candidates { table: RUNS, rest: rest.into(), params, is_exact };
    Ok(page(database, parts, candidates, query, Page::new(query.offset, query.limit)).await?.found)
}

/// The user is spelled out in hexadecimal digits, so that the plan is made for that user.
fn narrowed(query: &ThreadQuery) -> String {
    let digits = |user: &str| String::from_iter(user.bytes().map(|byte| format!("{byte:02x}")));
    let of_user =
        query.user.as_deref().map(|user| format!(" AND owner = decode('{}', 'hex')", digits(user)));
    narrowing(query, "updated") + &of_user.unwrap_or_default()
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

async fn threads(
    database: &Database,
    parts: &Parts,
    query: &ThreadQuery,
    empty: Page<Found<Thread>>,
) -> Result<Page<Found<Thread>>> {
    let (column, keys) = match (&query.ids, query.parent()) {
        (Some(ids), _) => ("id", Some(ids.iter().map(|id| key(id.as_str())).collect())),
        (None, Some(parent)) => ("parent", Some(vec![key(parent)])),
        (None, None) => ("id", with_a_rare_tag(database, query).await?),
    };
    // An order that no index has keeps the planner to the index of the few that are named.
    let (order, unindexed) = match query.sort_by {
        SortBy::UpdatedAt => ("updated", "updated + 0"),
        SortBy::CreatedAt => ("created", "created + 0"),
        SortBy::Id => ("id", "id || ''"),
    };
    let direction = if query.ascending { "ASC" } else { "DESC" };
    let (rest, params): (_, Params<'_>) = match &keys {
        Some(keys) => {
            (format!("WHERE {column} = ANY($1) ORDER BY {unindexed} {direction}"), &[keys])
        }
        None => {
            let order = if query.user.is_some() && query.sort_by != SortBy::UpdatedAt {
                unindexed
            } else {
                order
            };
            (format!("WHERE {} ORDER BY {order} {direction}", narrowed(query)), &[])
        }
    };
    let is_narrowed = keys.is_none()
        || query.status.is_none() && query.updated_before.is_none() && query.user.is_none();
    let is_exact = query.metadata.is_empty() && is_narrowed;
    page(database, parts, Candidates { table: THREADS, rest, params, is_exact }, query, empty).await
}

pub async fn search(
    database: &Database,
    parts: &Parts,
    query: &ThreadQuery,
) -> Result<Vec<Found<Thread>>> {
    Ok(threads(database, parts, query, Page::new(query.offset, query.limit)).await?.found)
}

pub async fn count(database: &Database, parts: &Parts, query: &ThreadQuery) -> Result<usize> {
    if query.metadata.is_empty() && query.ids.is_none() {
        let sql = format!("SELECT count(*) FROM asyncagent_threads WHERE {}", narrowed(query));
        return Ok(database.client().await?.query_one(&sql, &[]).await?.get::<_, i64>(0) as usize);
    }
    Ok(threads(database, parts, query, Page::counting()).await?.count())
}

/// The entries of a thread's state that meet the condition, in which `$1` is the thread.
pub async fn entries(
    database: &Database,
    thread_id: &str,
    (rest, params): (&str, Params<'_>),
) -> Result<Vec<(String, String, serde_json::Value)>> {
    let (sql, thread) =
        (format!("SELECT entry FROM asyncagent_state WHERE thread = $1 {rest}"), key(thread_id));
    let params = [&[&thread as _], params].concat();
    database.values(&sql, &params, Source(thread_id, "an entry of its state")).await
}
