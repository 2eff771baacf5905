//! Reading a whole file, to copy it.

use asyncagent_asgi_local::{
    Run, Shelf, StateWrite, Thread,
    store::{Change, Delivery, StoreError},
};
use rusqlite::Connection;

use super::{
    SqliteStore, read,
    rows::{self, RUN, THREAD, bytes, keys_from},
    write,
};
use crate::{
    damage::{Result, Source, failure},
    parts::Parts,
};

impl SqliteStore {
    pub(crate) fn is_alone(&self) -> Result<bool, StoreError> {
        self.0.presence.is_alone().map_err(|error| failure(error.into()))
    }

    /// The next page of whole threads, each with its place.
    pub(crate) async fn threads_after(&self, place: i64) -> Result<Vec<(i64, Change)>, StoreError> {
        self.scan(move |db, parts| {
            let mut page = db.prepare(&format!(
                "SELECT {THREAD} FROM threads WHERE n > ? ORDER BY n LIMIT 100"
            ))?;
            page.query_and_then([place], |row| Ok((row.get(0)?, whole(db, parts, row)?)))?.collect()
        })
        .await
    }

    pub(crate) async fn webhooks(&self) -> Result<Vec<Delivery>, StoreError> {
        self.scan(|db, _| {
            db.prepare("SELECT id, attempts, run FROM webhooks")?
                .query_and_then([], write::delivery)?
                .collect()
        })
        .await
    }
}

fn whole(db: &Connection, parts: &Parts, found: &rusqlite::Row<'_>) -> Result<Change> {
    let (n, (row, blob)) = (found.get(0)?, rows::record(db, found)?);
    let thread = parts.join::<Thread>(row, blob)?.record;
    let mut runs = db.prepare_cached(&format!(
        "SELECT {RUN} FROM runs CROSS JOIN threads ON n = key >> 24 WHERE key BETWEEN ? AND ?"
    ))?;
    let runs = runs.query_and_then(keys_from(n, 0)?, |row| {
        let (row, blob) = rows::record(db, row)?;
        Ok(parts.join::<Run>(row, blob)?.record)
    })?;
    let mut state =
        db.prepare_cached("SELECT key, entry, value, shelf, place FROM state WHERE thread = ?")?;
    let state = state.query_and_then([n], |entry| {
        let shelf = entry.get::<_, Option<String>>(3)?.zip(entry.get(4)?);
        Ok(StateWrite {
            key: entry.get(0)?,
            entry: entry.get(1)?,
            value: Source(row.thread_id, "an entry of its state").parse(bytes(entry, 2)?)?,
            shelf: shelf.map(|(label, place)| Shelf { label, place }),
        })
    })?;
    let messages = read::log(db, read::MESSAGES, &thread.id, 0..thread.message_count)?;
    let inbox = read::log(db, read::INBOX, &thread.id, 0..thread.inbox_count)?;
    // Parts are split off anew by the store that takes the thread.
    let mut blobs = db.prepare_cached(
        "SELECT name, value FROM blobs WHERE thread = ? AND name NOT GLOB 'part/*'",
    )?;
    let blobs = blobs.query_and_then([n], |blob| Ok((blob.get(0)?, bytes(blob, 1)?.into())))?;
    Ok(Change::whole(
        thread,
        messages,
        runs.collect::<Result<_>>()?,
        inbox,
        state.collect::<Result<_>>()?,
        blobs.collect::<Result<_>>()?,
    ))
}
