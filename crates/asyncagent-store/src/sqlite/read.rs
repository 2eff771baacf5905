use std::{ops::Range, sync::Arc};

use asyncagent_asgi_local::{
    Run, RunQuery, SortBy, Thread, ThreadQuery,
    store::{ForeignChanges, Need, NodeId, tags},
};
use asyncagent_core::{JsonMap, Message, ThreadId};
use rusqlite::{Connection, params};

use super::{
    Result,
    presence::Presence,
    rows::{self, all, page},
};

use crate::rows::{COMMON_TAG, narrowing};

/// Past this many changed threads, looking at everything again is cheaper.
const MAX_FOREIGN: usize = 4096;

pub fn messages(db: &Connection, id: &ThreadId, range: Range<usize>) -> Result<Vec<Message>> {
    let sql = "SELECT message FROM threads, messages
               WHERE id = ? AND key >= (n << 24) + ? AND key < (n << 24) + min(?, 1 << 24) ORDER BY key";
    all(db, sql, params![id.as_str(), range.start, range.end.min(u32::MAX as usize)])
}

pub fn state(db: &Connection, id: &ThreadId) -> Result<JsonMap> {
    let mut statement = db.prepare_cached(
        "SELECT key, entry, value FROM threads, state WHERE id = ? AND state.thread = n",
    )?;
    let (mut rows, mut state) = (statement.query([id.as_str()])?, JsonMap::new());
    while let Some(row) = rows.next()? {
        let entries =
            state.entry(row.get_ref(0)?.as_str()?).or_insert_with(|| JsonMap::new().into());
        entries[row.get_ref(1)?.as_str()?] = rows::json(row, 2)?;
    }
    Ok(state)
}

pub fn runs(db: &Connection, query: &RunQuery) -> Result<Vec<Arc<Run>>> {
    let (window, keep) = ((query.offset, query.limit), |run: &Arc<Run>| query.matches(run));
    let Some(id) = &query.thread_id else {
        return page(db, "SELECT run FROM runs ORDER BY key DESC", [], window, keep);
    };
    let sql = "SELECT run FROM threads, runs WHERE threads.id = ? AND key >= n << 24 AND key < (n + 1) << 24 ORDER BY key DESC";
    page(db, sql, [id.as_str()], window, keep)
}

/// The threads that the query names by id, by parent or by a rare tag, if it does.
fn named(db: &Connection, query: &ThreadQuery) -> Result<Option<Vec<Arc<Thread>>>> {
    match (&query.ids, query.parent()) {
        (Some(ids), _) => ids
            .iter()
            .filter_map(|id| rows::thread(db, id).transpose())
            .map(|row| Ok(row?.1))
            .collect::<Result<_>>()
            .map(Some),
        (None, Some(parent)) => {
            all(db, "SELECT thread FROM threads WHERE parent = ?", [parent]).map(Some)
        }
        (None, None) => {
            let mut count = db.prepare_cached(
                "SELECT count(*) FROM (SELECT 1 FROM tags WHERE tag = ? LIMIT ?)",
            )?;
            for tag in tags(&query.metadata) {
                if count.query_row((tag, COMMON_TAG), |row| row.get::<_, usize>(0))? < COMMON_TAG {
                    let sql = "SELECT threads.thread FROM tags, threads WHERE tag = ? AND n = tags.thread";
                    return all(db, sql, [tag]).map(Some);
                }
            }
            Ok(None)
        }
    }
}

pub fn search(db: &Connection, query: &ThreadQuery) -> Result<Vec<Arc<Thread>>> {
    if let Some(threads) = named(db, query)? {
        return Ok(query.page(threads.into_iter()));
    }
    let column = match query.sort_by {
        SortBy::UpdatedAt => "revision",
        SortBy::CreatedAt => "n",
        SortBy::Id => "id",
    };
    let direction = if query.ascending { "ASC" } else { "DESC" };
    let sql = format!(
        "SELECT thread FROM threads WHERE {} ORDER BY {column} {direction}",
        narrowing(query, "revision")
    );
    page(db, &sql, [], (query.offset, query.limit), |thread: &Arc<Thread>| query.matches(thread))
}

pub fn count(db: &Connection, query: &ThreadQuery) -> Result<usize> {
    if let Some(threads) = named(db, query)? {
        return Ok(query.count(threads.into_iter()));
    }
    let from = format!("FROM threads WHERE {}", narrowing(query, "revision"));
    if query.metadata.is_empty() {
        return Ok(db.query_row(&format!("SELECT count(*) {from}"), [], |row| row.get(0))?);
    }
    let mut count = 0;
    page(db, &format!("SELECT thread {from}"), [], (0, None), |thread: &Thread| {
        count += usize::from(query.matches(thread));
        false
    })?;
    Ok(count)
}

pub fn unclaimed(
    db: &Connection,
    graph_id: &str,
    need: Need,
    limit: usize,
) -> Result<Vec<Arc<Thread>>> {
    let sql =
        "SELECT thread FROM threads WHERE unmet_graph = ? AND unmet_need = ? ORDER BY revision";
    page(db, sql, params![graph_id, need as i64], (0, Some(limit)), |_| true)
}

pub fn abandoned(db: &Connection, presence: &Presence) -> Result<Vec<Arc<Thread>>> {
    let (mut threads, mut after) = (Vec::new(), [0; 16]);
    // One step through the index for each node, however many threads it holds.
    let mut next = db.prepare_cached("SELECT min(claimed_by) FROM threads WHERE claimed_by > ?")?;
    while let Some(node) = next.query_row([after], |row| row.get::<_, Option<[u8; 16]>>(0))? {
        if !presence.is_alive(NodeId::from_bytes(node)) {
            threads.extend(all(db, "SELECT thread FROM threads WHERE claimed_by = ?", [node])?);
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
