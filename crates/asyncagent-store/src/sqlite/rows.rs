//! How values become columns.

use std::sync::Arc;

use asyncagent_asgi_local::{Run, Thread};
use asyncagent_core::{RunId, ThreadId};
use rusqlite::{Connection, OptionalExtension};

use crate::{
    damage::{Damage, Result},
    parts::{Blobs, Parts, Row, Stored},
};

const PLACES: usize = 1 << 24;

/// What [`record`] reads. A run's also needs its thread to be joined.
pub const THREAD: &str = "n, threads.id, threads.thread, threads.parts";
pub const RUN: &str = "n, threads.id, run, runs.parts";

/// The key of a thread's message, run or letter.
pub fn key(thread: i64, place: usize) -> Result<i64> {
    match place < PLACES {
        true => Ok(thread << 24 | place as i64),
        false => {
            Err(Damage(format!("a thread can't have more than {PLACES} messages or runs")).into())
        }
    }
}

/// The keys from this place to the thread's last, both included.
pub fn keys_from(thread: i64, place: usize) -> Result<[i64; 2]> {
    Ok([key(thread, place)?, key(thread, PLACES - 1)?])
}

pub fn bytes<'a>(row: &'a rusqlite::Row<'_>, column: usize) -> Result<&'a [u8]> {
    Ok(row.get_ref(column)?.as_bytes()?)
}

/// The row, and a way to read its parts. While its statement is open, they are of the same moment.
pub fn record<'a>(db: &'a Connection, row: &'a rusqlite::Row<'_>) -> Result<(Row<'a>, impl Blobs)> {
    let n: i64 = row.get(0)?;
    let blob = move |name: &str| {
        let mut read =
            db.prepare_cached("SELECT value FROM blobs WHERE thread = ? AND name = ?")?;
        Ok(read.query_row((n, name), |row| row.get(0)).optional()?)
    };
    let (thread_id, parts) = (row.get_ref(1)?.as_str()?, row.get_ref(3)?.as_str_or_null()?);
    Ok((Row { thread_id, json: bytes(row, 2)?, parts }, blob))
}

/// A thread's number, and the thread unless it is damaged.
pub fn thread(
    db: &Connection,
    parts: &Parts,
    id: &ThreadId,
) -> Result<Option<(i64, Result<Stored<Thread>>)>> {
    let mut statement =
        db.prepare_cached("SELECT n, id, thread, parts FROM threads WHERE id = ?")?;
    let mut rows = statement.query([id.as_str()])?;
    let Some(found) = rows.next()? else { return Ok(None) };
    let (row, blob) = record(db, found)?;
    Ok(Some((found.get(0)?, parts.join(row, blob))))
}

pub fn run(
    db: &Connection,
    parts: &Parts,
    thread: Option<&ThreadId>,
    id: &RunId,
) -> Result<Option<Arc<Run>>> {
    let mut statement = db.prepare_cached(
        "SELECT n, threads.id, run, runs.parts FROM runs CROSS JOIN threads ON n = key >> 24
         WHERE runs.id = ?1 AND (?2 IS NULL OR threads.id = ?2)",
    )?;
    let mut rows = statement.query((id.as_str(), thread.map(ThreadId::as_str)))?;
    let Some(found) = rows.next()? else { return Ok(None) };
    let (row, blob) = record(db, found)?;
    Ok(Some(parts.join(row, blob)?.record))
}
