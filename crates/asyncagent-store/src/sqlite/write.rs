//! Load, decide, write: one transaction for a whole batch.

use asyncagent_asgi_local::{
    ServerError, Thread,
    store::{Change, Delivery, Facts, NodeId, Op, decide},
};
use asyncagent_core::{ThreadId, Timestamp};
use rusqlite::{Connection, Params, TransactionBehavior, params};
use serde_json::to_string;

use super::{
    Result, failure,
    recent::Recent,
    rows::{self, key, keys_from},
};

use crate::rows::{nanoseconds, status_code};

fn execute(db: &Connection, sql: &str, params: impl Params) -> Result<usize> {
    Ok(db.prepare_cached(sql)?.execute(params)?)
}

pub fn commit(
    connection: &mut Connection,
    recent: &mut Recent,
    node: NodeId,
    batch: Vec<(ThreadId, Op)>,
    now: Timestamp,
) -> Result<Vec<std::result::Result<Change, ServerError>>> {
    let db = connection.transaction_with_behavior(TransactionBehavior::Immediate)?;
    let last: Option<i64> =
        db.prepare_cached("SELECT max(wrote) FROM writers")?.query_row([], |row| row.get(0))?;
    // Until this commit succeeds, they are right as of no revision.
    if recent.revision.take() != Some(last.unwrap_or(0)) {
        *recent = Recent::default();
    }
    let first = nanoseconds(now).max(last.unwrap_or(0));
    let (mut revision, mut deleted) = (first, 0);
    let mut outcomes = Vec::with_capacity(batch.len());
    for (id, op) in batch {
        // A row that can't be read fails its own operation, and not its neighbours'.
        let (n, facts) = match load(&db, recent, &id, &op) {
            Ok(loaded) => loaded,
            Err(error) if error.is::<serde_json::Error>() => {
                outcomes.push(Err(failure(error).into()));
                continue;
            }
            Err(error) => return Err(error),
        };
        let before = facts.thread.clone();
        let outcome = decide(&id, facts, op, now);
        if let Ok(change @ Change { dirty: true, .. }) = &outcome {
            revision += 1;
            match (&change.thread, n) {
                (Some(thread), _) => {
                    let json = to_string(thread)?;
                    let n = save_thread(&db, n.zip(before.as_deref()), thread, &json, revision)?;
                    write(&db, n, change)?;
                    recent.keep(n, thread, json.len());
                }
                (None, Some(n)) => {
                    recent.forget(&id);
                    deleted = delete(&db, n).map(|()| revision)?;
                }
                (None, None) => {}
            }
            for Delivery { id, run, .. } in &change.webhooks {
                execute(
                    &db,
                    "INSERT OR REPLACE INTO webhooks VALUES (?, ?, 0, ?)",
                    params![id, nanoseconds(now), to_string(run)?],
                )?;
            }
        }
        outcomes.push(outcome);
    }
    if revision > first {
        let sql = "INSERT INTO writers VALUES (?1, ?2, ?3) ON CONFLICT DO UPDATE SET wrote = ?2, deleted = max(deleted, ?3)";
        execute(&db, sql, params![node.as_bytes(), revision, deleted])?;
    }
    db.commit()?;
    recent.revision = if revision > first { Some(revision) } else { last };
    Ok(outcomes)
}

fn load(db: &Connection, recent: &Recent, id: &ThreadId, op: &Op) -> Result<(Option<i64>, Facts)> {
    let (n, thread) =
        recent.get(id).map_or_else(|| rows::thread(db, id), |known| Ok(Some(known)))?.unzip();
    let mut facts = Facts::default();
    if let Some(root) = op.wants_root(thread.as_deref()) {
        let mut count = db.prepare_cached("SELECT count(*) FROM threads WHERE live_root = ?")?;
        facts.live_under_root = count.query_row([root], |row| row.get(0))?;
    }
    if let Some(run_id) = op
        .wants_run()
        .filter(|run_id| thread.as_ref().is_some_and(|thread| thread.run(run_id).is_none()))
    {
        facts.run = rows::run(db, Some(id), run_id)?;
    }
    facts.thread = thread;
    Ok((n, facts))
}

fn save_thread(
    db: &Connection,
    before: Option<(i64, &Thread)>,
    thread: &Thread,
    json: &str,
    revision: i64,
) -> Result<i64> {
    let (graph, need) = thread.unmet_need().map(|(graph, need)| (&**graph, need as i64)).unzip();
    let node = thread.claim.map(|claim| claim.owner.node.into_bytes());
    let (status, root) = (status_code(thread.status()), thread.live_root());
    let Some((n, before)) = before else {
        let sql = "INSERT INTO threads VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, ?, ?)";
        execute(
            db,
            sql,
            params![
                thread.id.as_str(),
                thread.parent(),
                revision,
                status,
                root,
                graph,
                need,
                node,
                json
            ],
        )?;
        return Ok(db.last_insert_rowid());
    };
    let sql = "UPDATE threads SET revision = ?, status = ?, live_root = ?, unmet_graph = ?, unmet_need = ?,
               claimed_by = ?, thread = ? WHERE n = ?";
    execute(db, sql, params![revision, status, root, graph, need, node, json, n])?;
    if before.parent() != thread.parent() {
        execute(db, "UPDATE threads SET parent = ? WHERE n = ?", params![thread.parent(), n])?;
    }
    Ok(n)
}

fn write(db: &Connection, n: i64, change: &Change) -> Result<()> {
    if change.truncate {
        execute(
            db,
            "DELETE FROM messages WHERE key BETWEEN ? AND ?",
            keys_from(n, change.first_message)?,
        )?;
    }
    for (position, message) in (change.first_message..).zip(&change.messages) {
        execute(
            db,
            "INSERT INTO messages VALUES (?, ?)",
            params![key(n, position)?, to_string(message)?],
        )?;
    }
    if let Some(tags) = &change.tags {
        execute(db, "DELETE FROM tags WHERE thread = ?", [n])?;
        tags.iter().try_for_each(|tag| {
            execute(db, "INSERT INTO tags VALUES (?, ?)", [n, *tag]).map(drop)
        })?;
    }
    for write in &change.state {
        let sql = "INSERT INTO state VALUES (?1, ?2, ?3, ?4) ON CONFLICT DO UPDATE SET value = ?4";
        execute(db, sql, params![n, write.key, write.entry, to_string(&write.value)?])?;
    }
    for run in &change.runs {
        let sql = "INSERT INTO runs VALUES (?1, ?2, ?3) ON CONFLICT DO UPDATE SET run = ?3";
        execute(
            db,
            sql,
            params![key(n, run.number.try_into()?)?, run.id.as_str(), to_string(run)?],
        )?;
    }
    for run in &change.deleted_runs {
        execute(db, "DELETE FROM runs WHERE key = ?", [key(n, run.number.try_into()?)?])?;
    }
    Ok(())
}

fn delete(db: &Connection, n: i64) -> Result<()> {
    execute(db, "DELETE FROM messages WHERE key BETWEEN ? AND ?", keys_from(n, 0)?)?;
    execute(db, "DELETE FROM runs WHERE key BETWEEN ? AND ?", keys_from(n, 0)?)?;
    execute(db, "DELETE FROM tags WHERE thread = ?", [n])?;
    execute(db, "DELETE FROM state WHERE thread = ?", [n])?;
    execute(db, "DELETE FROM threads WHERE n = ?", [n]).map(drop)
}

pub fn take_webhooks(
    db: &Connection,
    now: Timestamp,
    until: Timestamp,
    limit: usize,
) -> Result<(Vec<Delivery>, Option<Timestamp>)> {
    let next_due = || -> Result<Option<Timestamp>> {
        let due: Option<i64> =
            db.prepare_cached("SELECT min(due) FROM webhooks")?.query_row([], |row| row.get(0))?;
        Ok(due.map(|due| Timestamp::from_nanosecond(due.into())).transpose()?)
    };
    let mut taken = Vec::new();
    if next_due()?.is_some_and(|due| due <= now) {
        let mut take = db.prepare_cached(
            "UPDATE webhooks SET due = ?1, attempts = attempts + 1
             WHERE id IN (SELECT id FROM webhooks WHERE due <= ?2 ORDER BY due LIMIT ?3) RETURNING id, attempts, run",
        )?;
        let mut rows = take.query(params![nanoseconds(until), nanoseconds(now), limit])?;
        while let Some(row) = rows.next()? {
            taken.push(Delivery {
                id: row.get(0)?,
                attempts: row.get(1)?,
                run: rows::json(row, 2)?,
            });
        }
    }
    Ok((taken, next_due()?))
}

pub fn settle_webhook(db: &Connection, id: &str, retry_at: Option<(Timestamp, u32)>) -> Result<()> {
    match retry_at {
        Some((due, attempts)) => execute(
            db,
            "UPDATE webhooks SET due = ?, attempts = ? WHERE id = ?",
            params![nanoseconds(due), attempts, id],
        ),
        None => execute(db, "DELETE FROM webhooks WHERE id = ?", [id]),
    }
    .map(drop)
}

/// Forgets the processes that last wrote over a day before the latest one did.
pub fn forget_old_writers(db: &Connection) -> Result<()> {
    execute(
        db,
        "DELETE FROM writers WHERE wrote < (SELECT max(wrote) FROM writers) - 86400000000000",
        [],
    )
    .map(drop)
}
