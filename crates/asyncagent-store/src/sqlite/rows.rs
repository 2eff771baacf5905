//! How values become columns.

use std::sync::Arc;

use asyncagent_asgi_local::{Run, Thread};
use asyncagent_core::{RunId, ThreadId};
use rusqlite::{Connection, Params, Row};
use serde::de::DeserializeOwned;

use crate::rows::{Page, Result, parse};

const PLACES: usize = 1 << 24;

/// The key of a thread's message or run.
pub fn key(thread: i64, place: usize) -> Result<i64> {
    match place < PLACES {
        true => Ok(thread << 24 | place as i64),
        false => Err(format!("a thread can't have more than {PLACES} messages or runs").into()),
    }
}

/// The keys from this place to the thread's last, both included.
pub fn keys_from(thread: i64, place: usize) -> Result<[i64; 2]> {
    Ok([key(thread, place)?, key(thread, PLACES - 1)?])
}

pub fn json<T: DeserializeOwned>(row: &Row<'_>, column: usize) -> Result<T> {
    parse(row.get_ref(column)?.as_str()?)
}

/// A [`Page`] of the JSON in each row's first column.
pub fn page<T: DeserializeOwned>(
    db: &Connection,
    sql: &str,
    params: impl Params,
    window: (usize, Option<usize>),
    keep: impl FnMut(&T) -> bool,
) -> Result<Vec<T>> {
    let mut statement = db.prepare_cached(sql)?;
    let (mut rows, mut page) = (statement.query(params)?, Page::new(window, keep));
    while !page.is_full()
        && let Some(row) = rows.next()?
    {
        page.offer(json(row, 0)?);
    }
    Ok(page.found)
}

pub fn all<T: DeserializeOwned>(db: &Connection, sql: &str, params: impl Params) -> Result<Vec<T>> {
    page(db, sql, params, (0, None), |_| true)
}

pub fn thread(db: &Connection, id: &ThreadId) -> Result<Option<(i64, Arc<Thread>)>> {
    let mut statement = db.prepare_cached("SELECT n, thread FROM threads WHERE id = ?")?;
    let mut rows = statement.query([id.as_str()])?;
    rows.next()?.map(|row| Ok((row.get(0)?, json(row, 1)?))).transpose()
}

pub fn run(db: &Connection, thread: Option<&ThreadId>, id: &RunId) -> Result<Option<Arc<Run>>> {
    let on_thread = |run: &Arc<Run>| thread.is_none_or(|thread| run.thread_id == *thread);
    Ok(page(db, "SELECT run FROM runs WHERE id = ?", [id.as_str()], (0, Some(1)), on_thread)?.pop())
}
