use std::{ops::Range, sync::Arc};

use asyncagent_asgi_local::{
    RunQuery, SortBy, Thread, ThreadQuery,
    store::{
        Abandoned, ForeignChanges, Found, FoundRun, Need, NodeId, StateQuery, set_state, tags,
    },
};
use asyncagent_core::{File, JsonMap, ThreadId};
use rusqlite::{Connection, OptionalExtension, Params, params};
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::{
    presence::Presence,
    rows::{self, RUN, THREAD, bytes},
};
use crate::{
    damage::{Result, Source},
    parts::{Parts, Query},
    rows::{COMMON_TAG, Page, after_all, narrowing},
};

/// Past this many changed threads, looking at everything again is cheaper.
const MAX_FOREIGN: usize = 4096;

/// Left to itself, the planner may scan everyone's threads to save a sort.
const OF_USER: &str = "threads INDEXED BY threads_by_owner";
const IS_USERS: &str = "owner != '' AND owner = ?";

/// What follows `FROM` to select a query's candidates, and its parameter if it has one.
fn candidates(query: &ThreadQuery) -> (String, impl Params) {
    let narrowed = narrowing(query, "revision");
    let rest = match query.user.as_deref() {
        None => format!("threads WHERE {narrowed}"),
        Some("") => format!("threads WHERE owner = ? AND {narrowed}"),
        Some(_) => format!("{OF_USER} WHERE {IS_USERS} AND {narrowed}"),
    };
    (rest, rusqlite::params_from_iter(query.user.clone()))
}

/// A table that each thread appends to: the statement that reads a range, and what a row is.
pub type Log = (&'static str, &'static str);

pub const MESSAGES: Log = (
    "SELECT message FROM threads, messages WHERE id = ? AND key >= (n << 24) + ? AND key < (n << 24) + ? ORDER BY key",
    "a message",
);
pub const INBOX: Log = (
    "SELECT letter FROM threads, inbox WHERE id = ? AND key >= (n << 24) + ? AND key < (n << 24) + ? ORDER BY key",
    "an answer or a note",
);

pub fn log<T: DeserializeOwned>(
    db: &Connection,
    (sql, what): Log,
    id: &ThreadId,
    range: Range<usize>,
) -> Result<Vec<T>> {
    let [from, to] = [range.start, range.end].map(|place| place.min(1 << 24));
    values(db, sql, (id.as_str(), from, to), Source(id.as_str(), what))
}

fn values<T: DeserializeOwned>(
    db: &Connection,
    sql: &str,
    params: impl Params,
    source: Source<'_>,
) -> Result<Vec<T>> {
    db.prepare_cached(sql)?.query_and_then(params, |row| source.parse(bytes(row, 0)?))?.collect()
}

pub fn blob(db: &Connection, id: &ThreadId, name: &str) -> Result<Option<Arc<[u8]>>> {
    let mut read = db.prepare_cached(
        "SELECT value FROM threads, blobs WHERE id = ? AND blobs.thread = n AND name = ?",
    )?;
    read.query_and_then([id.as_str(), name], |row| Ok(bytes(row, 0)?.into()))?.next().transpose()
}

pub fn blobs(db: &Connection, id: &ThreadId, prefix: &str) -> Result<Vec<File>> {
    let mut read = db.prepare_cached(
        "SELECT name, length(value) FROM threads, blobs
         WHERE id = ? AND blobs.thread = n AND name >= ? AND name < ? ORDER BY name",
    )?;
    let range = [id.as_str(), prefix, &after_all(prefix)];
    read.query_and_then(range, |row| {
        Ok(File::new(row.get::<_, String>(0)?, row.get::<_, i64>(1)? as u64))
    })?
    .collect()
}

pub fn state(db: &Connection, id: &ThreadId, query: StateQuery) -> Result<JsonMap> {
    let mut state = JsonMap::new();
    let mut read = |condition: &str, params: &[&str]| -> Result<()> {
        let sql = format!(
            "SELECT key, entry, value FROM threads, state WHERE id = ? AND state.thread = n {condition}"
        );
        let mut statement = db.prepare_cached(&sql)?;
        let mut rows = statement.query(rusqlite::params_from_iter(params))?;
        while let Some(row) = rows.next()? {
            let value = Source(id.as_str(), "an entry of its state").parse(bytes(row, 2)?)?;
            set_state(&mut state, row.get_ref(0)?.as_str()?, row.get_ref(1)?.as_str()?, value);
        }
        Ok(())
    };
    match query {
        StateQuery::All => read("", &[id.as_str()])?,
        StateQuery::Unshelved => read("AND shelf IS NULL", &[id.as_str()])?,
        StateQuery::Named(key, entries) => entries
            .iter()
            .try_for_each(|entry| read("AND key = ? AND entry = ?", &[id.as_str(), &key, entry]))?,
    }
    Ok(state)
}

pub fn shelf(
    db: &Connection,
    id: &ThreadId,
    key: &str,
    label: &str,
    limit: usize,
) -> Result<(Vec<Value>, usize)> {
    const FROM: &str =
        "FROM threads, state WHERE id = ? AND state.thread = n AND key = ? AND shelf = ?";
    let sql = format!("SELECT value {FROM} ORDER BY place DESC LIMIT ?");
    let source = Source(id.as_str(), "an entry of its state");
    let latest = values(db, &sql, (id.as_str(), key, label, limit.min(u32::MAX as usize)), source)?;
    let mut count = db.prepare_cached(&format!("SELECT count(*) {FROM}"))?;
    Ok((latest, count.query_row((id.as_str(), key, label), |row| row.get(0))?))
}

/// Tries the rows against the query, until the page is full.
fn fill<Q: Query>(
    db: &Connection,
    parts: &Parts,
    (sql, params): (&str, impl Params),
    query: &Q,
    page: &mut Page<Q::Found>,
) -> Result<()> {
    let mut statement = db.prepare_cached(sql)?;
    let mut rows = statement.query(params)?;
    while !page.is_full()
        && let Some(row) = rows.next()?
    {
        let (row, blob) = rows::record(db, row)?;
        page.offer(query.try_row(parts, row, blob)?);
    }
    Ok(())
}

pub fn runs(db: &Connection, parts: &Parts, query: &RunQuery) -> Result<Vec<FoundRun>> {
    let mut page = Page::new(query.offset, query.limit);
    match (&query.thread_id, &query.user) {
        (Some(id), _) => {
            let sql = format!(
                "SELECT {RUN} FROM threads, runs WHERE threads.id = ? AND key >= n << 24 AND key < (n + 1) << 24 ORDER BY key DESC"
            );
            fill(db, parts, (&sql, [id.as_str()]), query, &mut page)?;
        }
        (None, Some(user)) => {
            let sql = format!(
                "SELECT {RUN} FROM {OF_USER} CROSS JOIN runs WHERE {IS_USERS}
         AND key >= n << 24 AND key < (n + 1) << 24 ORDER BY created DESC, key DESC"
            );
            fill(db, parts, (&sql, [&**user]), query, &mut page)?;
        }
        (None, None) => {
            let sql = format!(
                "SELECT {RUN} FROM runs CROSS JOIN threads ON n = key >> 24 ORDER BY created DESC, key DESC"
            );
            fill(db, parts, (&sql, []), query, &mut page)?;
        }
    }
    Ok(page.found)
}

/// A thread's revision, number and id, by any of which a search can be ordered.
type Place = (i64, i64, String);

/// The threads that the query names by id, by parent or by a rare tag, if it does.
fn named(db: &Connection, query: &ThreadQuery) -> Result<Option<Vec<Place>>> {
    let place = |row: &rusqlite::Row<'_>| Place::try_from(row);
    let select = |rest: &str| db.prepare_cached(&format!("SELECT revision, n, id FROM {rest}"));
    let places: rusqlite::Result<_> = match (&query.ids, query.parent()) {
        (Some(ids), _) => {
            let mut find = select("threads WHERE id = ?")?;
            ids.iter()
                .filter_map(|id| find.query_row([id.as_str()], place).optional().transpose())
                .collect()
        }
        (None, Some(parent)) => {
            select("threads WHERE parent = ?")?.query_map([parent], place)?.collect()
        }
        (None, None) => {
            let Some(tag) = rare_tag(db, query)? else { return Ok(None) };
            select("tags, threads WHERE tag = ? AND n = tags.thread")?
                .query_map([tag], place)?
                .collect()
        }
    };
    Ok(Some(places?))
}

fn rare_tag(db: &Connection, query: &ThreadQuery) -> Result<Option<i64>> {
    let mut count =
        db.prepare_cached("SELECT count(*) FROM (SELECT 1 FROM tags WHERE tag = ? LIMIT ?)")?;
    for tag in tags(&query.metadata) {
        if count.query_row((tag, COMMON_TAG), |row| row.get::<_, usize>(0))? < COMMON_TAG {
            return Ok(Some(tag));
        }
    }
    Ok(None)
}

fn fill_with_threads(
    db: &Connection,
    parts: &Parts,
    query: &ThreadQuery,
    page: &mut Page<Found<Thread>>,
) -> Result<()> {
    let Some(mut places) = named(db, query)? else {
        let column = match query.sort_by {
            SortBy::UpdatedAt => "revision",
            SortBy::CreatedAt => "n",
            SortBy::Id => "id",
        };
        let ((rest, user), direction) =
            (candidates(query), if query.ascending { "ASC" } else { "DESC" });
        let sql = format!("SELECT {THREAD} FROM {rest} ORDER BY {column} {direction}");
        return fill(db, parts, (&sql, user), query, page);
    };
    places.sort_unstable_by(|a, b| match query.sort_by {
        SortBy::UpdatedAt => a.cmp(b),
        SortBy::CreatedAt => a.1.cmp(&b.1),
        SortBy::Id => a.2.cmp(&b.2),
    });
    places.dedup();
    if !query.ascending {
        places.reverse();
    }
    let sql = format!("SELECT {THREAD} FROM threads WHERE n = ?");
    places.iter().try_for_each(|(_, n, _)| fill(db, parts, (&sql, [n]), query, page))
}

pub fn search(db: &Connection, parts: &Parts, query: &ThreadQuery) -> Result<Vec<Found<Thread>>> {
    let (snapshot, mut page) = (db.unchecked_transaction()?, Page::new(query.offset, query.limit));
    fill_with_threads(&snapshot, parts, query, &mut page).map(|()| page.found)
}

pub fn count(db: &Connection, parts: &Parts, query: &ThreadQuery) -> Result<usize> {
    if query.metadata.is_empty() && query.ids.is_none() {
        let (rest, user) = candidates(query);
        return Ok(db.query_row(&format!("SELECT count(*) FROM {rest}"), user, |row| row.get(0))?);
    }
    let (snapshot, mut page) = (db.unchecked_transaction()?, Page::counting());
    fill_with_threads(&snapshot, parts, query, &mut page).map(|()| page.count())
}

pub fn unclaimed(
    db: &Connection,
    graph_id: &str,
    need: Need,
    after: &str,
    limit: usize,
) -> Result<Vec<(ThreadId, String)>> {
    let mut found = Vec::new();
    for (need, side) in need.each().flat_map(|need| [(need, ">"), (need, "<=")]) {
        let mut statement = db.prepare_cached(&format!(
            "SELECT id, owner FROM threads WHERE unmet_graph = ? AND unmet_need = ? AND owner {side} ? ORDER BY owner, revision"
        ))?;
        let read = |row: &rusqlite::Row<'_>| Ok((row.get::<_, String>(0)?.into(), row.get(1)?));
        for row in
            statement.query_map((graph_id, need as i64, after), read)?.take(limit - found.len())
        {
            found.push(row?);
        }
    }
    Ok(found)
}

pub fn abandoned(db: &Connection, parts: &Parts, presence: &Presence) -> Result<Vec<Abandoned>> {
    let (mut threads, mut after) = (Vec::new(), [0; 16]);
    // One step through the index for each node, however many threads it holds.
    let mut next = db.prepare_cached("SELECT min(claimed_by) FROM threads WHERE claimed_by > ?")?;
    while let Some(node) = next.query_row([after], |row| row.get::<_, Option<[u8; 16]>>(0))? {
        if !presence.is_alive(NodeId::from_bytes(node)) {
            let mut statement =
                db.prepare_cached(&format!("SELECT {THREAD} FROM threads WHERE claimed_by = ?"))?;
            let mut rows = statement.query([node])?;
            while let Some(row) = rows.next()? {
                let (row, blob) = rows::record(db, row)?;
                threads.push(Abandoned::new(
                    row.thread_id.into(),
                    parts.peek(row, false, blob)?.as_deref(),
                ));
            }
        }
        after = node;
    }
    Ok(threads)
}

pub fn revision(db: &Connection) -> Result<i64> {
    Ok(db.query_row("SELECT ifnull(max(wrote), 0) FROM writers", [], |row| row.get(0))?)
}

/// What other nodes wrote after the revision `seen`, which it moves on.
pub fn foreign_changes(
    db: &Connection,
    node: NodeId,
    seen: &mut i64,
) -> Result<Option<ForeignChanges>> {
    let sql = "SELECT ifnull(max(wrote), 0), ifnull(max(wrote) FILTER (WHERE node != ?1), 0),
                      ifnull(max(deleted) FILTER (WHERE node != ?1), 0) FROM writers";
    let (latest, wrote, deleted) = db
        .prepare_cached(sql)?
        .query_row([node.as_bytes()], |row| <(i64, i64, i64)>::try_from(row))?;
    let mut changes = None;
    if wrote > *seen {
        // Our own writes are among them, since one of ours may have followed one of theirs.
        let mut statement = db.prepare_cached(
            "SELECT id FROM threads WHERE revision > ? ORDER BY revision LIMIT ?",
        )?;
        let ids = statement.query_map(params![*seen, MAX_FOREIGN], |row| {
            row.get::<_, String>(0).map(ThreadId::from)
        })?;
        let ids = ids.collect::<rusqlite::Result<Vec<_>>>()?;
        let complete = deleted <= *seen && ids.len() < MAX_FOREIGN;
        changes =
            Some(if complete { ForeignChanges::Threads(ids) } else { ForeignChanges::Unknown });
    }
    *seen = latest;
    Ok(changes)
}
