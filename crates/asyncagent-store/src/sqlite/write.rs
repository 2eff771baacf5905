//! Load, decide, write: one transaction for a whole batch.

use asyncagent_asgi_local::{
    ServerError, Thread, ThreadStatus,
    store::{Change, Delivery, Facts, NodeId, Op, StoreError},
};
use asyncagent_core::{ThreadId, Timestamp};
use rusqlite::{Connection, OptionalExtension, Params, TransactionBehavior, params};
use serde_json::to_string;

use super::{
    recent::Recent,
    rows::{self, key, keys_from},
};
use crate::{
    damage::{Damage, Result, Source, decide, failure, is_lasting, unless_damaged},
    parts::{Columns, Parts, Rows, Stored},
    rows::{nanoseconds, status_code},
};

type Outcome = Result<Change, ServerError>;

fn execute(db: &Connection, sql: &str, params: impl Params) -> Result<usize> {
    Ok(db.prepare_cached(sql)?.execute(params)?)
}

pub fn commit(
    connection: &mut Connection,
    (recent, parts): (&mut Recent, &Parts),
    node: NodeId,
    batch: Vec<(ThreadId, Op)>,
    now: Timestamp,
) -> Result<Vec<Outcome>> {
    let db = connection.transaction_with_behavior(TransactionBehavior::Immediate)?;
    let last: Option<i64> =
        db.prepare_cached("SELECT max(wrote) FROM writers")?.query_row([], |row| row.get(0))?;
    // Until this commit succeeds, they are right as of no revision.
    if recent.revision.take() != Some(last.unwrap_or(0)) {
        *recent = Recent::default();
    }
    let (first, size) = (nanoseconds(now).max(last.unwrap_or(0)), batch.len());
    let mut writer = Writer { db: &db, recent, parts, now, revision: first, deleted: 0 };
    let mut outcomes = Vec::with_capacity(size);
    for (id, op) in batch {
        let is_claim = matches!(op, Op::Claim { .. });
        match writer.apply(&id, op) {
            Ok(outcome) => outcomes.push(outcome),
            // It is half written, so all is rolled back. The others can be tried again without it.
            Err(error) if is_lasting(&error) => {
                let mut failed =
                    vec![Err(StoreError::new("a write beside this one failed").into()); size];
                let error =
                    Source(id.as_str(), "a write to it").damaged(format_args!("failed ({error})"));
                failed[outcomes.len()] = Err(failure(error).into());
                drop(db);
                // Or it would stay at the head of its queue.
                if is_claim {
                    execute(
                        connection,
                        "UPDATE threads SET unmet_graph = NULL WHERE id = ?",
                        [id.as_str()],
                    )?;
                }
                return Ok(failed);
            }
            Err(error) => return Err(error),
        }
    }
    let Writer { revision, deleted, .. } = writer;
    if revision > first {
        let sql = "INSERT INTO writers VALUES (?1, ?2, ?3) ON CONFLICT DO UPDATE SET wrote = ?2, deleted = max(deleted, ?3)";
        execute(&db, sql, params![node.as_bytes(), revision, deleted])?;
    }
    db.commit()?;
    recent.revision = if revision > first { Some(revision) } else { last };
    Ok(outcomes)
}

struct Writer<'a> {
    db: &'a Connection,
    recent: &'a mut Recent,
    parts: &'a Parts,
    now: Timestamp,
    /// The revisions of the last write, and of the last deletion.
    revision: i64,
    deleted: i64,
}

impl Writer<'_> {
    fn apply(&mut self, id: &ThreadId, op: Op) -> Result<Outcome> {
        let (db, mut facts) = (self.db, Facts::default());
        let (n, before) = match self.recent.get(id) {
            Some((n, thread)) => (Some(n), Some(thread)),
            None => match rows::thread(db, self.parts, id)? {
                Some((n, Err(error))) if error.is::<Damage>() => {
                    self.set_aside(n)?;
                    facts.damage = Some(failure(error));
                    (Some(n), None)
                }
                found => found.map(|(n, thread)| thread.map(|it| (n, it))).transpose()?.unzip(),
            },
        };
        facts.thread = before.as_ref().map(|before| before.record.clone());
        self.complete(id, &op, &mut facts)?;
        let outcome = decide(id, facts, op, self.now);
        if let Ok(change @ Change { dirty: true, .. }) = &outcome {
            self.store(id, n, before.as_ref(), change)?;
        }
        Ok(outcome)
    }

    fn complete(&self, id: &ThreadId, op: &Op, facts: &mut Facts) -> Result<()> {
        if let Some(root) = op.wants_root(facts.thread.as_deref()) {
            let mut count =
                self.db.prepare_cached("SELECT count(*) FROM threads WHERE live_root = ?")?;
            facts.live_under_root = count.query_row([root], |row| row.get(0))?;
        }
        if let Some(keys) = op.wants_user(facts.thread.as_deref()).map(Thread::live_roots_of) {
            let mut count = self.db.prepare_cached(
                "SELECT count(*) FROM threads WHERE live_root >= ? AND live_root < ?",
            )?;
            facts.live_of_user = count.query_row([keys.start, keys.end], |row| row.get(0))?;
        }
        if let Some((run_id, thread)) = op.wants_run().zip(facts.thread.as_ref())
            && thread.run(run_id).is_none()
        {
            match rows::run(self.db, self.parts, Some(id), run_id) {
                Err(error) if error.is::<Damage>() => facts.damage = Some(failure(error)),
                run => facts.run = run?,
            }
        }
        Ok(())
    }

    /// Takes a damaged thread out of every queue and count. Its JSON stays, for whoever would mend it.
    fn set_aside(&mut self, n: i64) -> Result<()> {
        let sql = "UPDATE threads SET revision = ?, status = ?, live_root = NULL, unmet_graph = NULL, claimed_by = NULL
                   WHERE n = ? AND coalesce(live_root, unmet_graph, claimed_by) IS NOT NULL";
        self.revision +=
            execute(self.db, sql, [self.revision + 1, status_code(ThreadStatus::Error), n])? as i64;
        Ok(())
    }

    fn store(
        &mut self,
        id: &ThreadId,
        n: Option<i64>,
        before: Option<&Stored<Thread>>,
        change: &Change,
    ) -> Result<()> {
        let db = self.db;
        self.revision += 1;
        match (&change.thread, n) {
            (Some(thread), _) => {
                let rows = self.parts.split(before, thread, change)?;
                let before = n.zip(before.map(|before| &*before.record));
                let n = save_thread(db, before, thread, &rows.thread, self.revision)?;
                write(db, n, change, &rows)?;
                self.recent.keep(n, rows.stored, &rows.thread);
            }
            (None, Some(n)) => {
                self.recent.forget(id);
                self.deleted = delete(db, n).map(|()| self.revision)?;
            }
            (None, None) => {}
        }
        for Delivery { id, run, .. } in &change.webhooks {
            let sql = "INSERT OR REPLACE INTO webhooks VALUES (?, ?, 0, ?)";
            execute(db, sql, params![id, nanoseconds(self.now), to_string(run)?])?;
        }
        Ok(())
    }
}

fn save_thread(
    db: &Connection,
    before: Option<(i64, &Thread)>,
    thread: &Thread,
    (json, parts): &Columns,
    revision: i64,
) -> Result<i64> {
    let (graph, need) = thread.unmet_need().map(|(graph, need)| (&**graph, need as i64)).unzip();
    let node = thread.claim.map(|claim| claim.owner.node.into_bytes());
    let (status, root) = (status_code(thread.status()), thread.live_root());
    let Some((n, before)) = before else {
        let sql = "INSERT INTO threads VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)";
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
                json,
                parts,
                thread.user_key()
            ],
        )?;
        return Ok(db.last_insert_rowid());
    };
    // An index is written whenever its column is set, even to what it was. Most steps change none.
    let is_same_worker =
        thread.claim.zip(before.claim).is_some_and(|(now, was)| now.owner == was.owner);
    if is_same_worker
        && (before.status(), before.parent(), before.live_root())
            == (thread.status(), thread.parent(), root.clone())
    {
        let sql = "UPDATE threads SET revision = ?, thread = ?, parts = ? WHERE n = ?";
        return execute(db, sql, params![revision, json, parts, n]).map(|_| n);
    }
    let sql = "UPDATE threads SET revision = ?, status = ?, live_root = ?, unmet_graph = ?, unmet_need = ?,
               claimed_by = ?, thread = ?, parts = ? WHERE n = ?";
    execute(db, sql, params![revision, status, root, graph, need, node, json, parts, n])?;
    if before.parent() != thread.parent() {
        execute(db, "UPDATE threads SET parent = ? WHERE n = ?", params![thread.parent(), n])?;
    }
    Ok(n)
}

fn write(db: &Connection, n: i64, change: &Change, rows: &Rows) -> Result<()> {
    for (name, json) in &rows.new_parts {
        execute(db, "INSERT INTO blobs VALUES (?, ?, ?)", params![n, name, json.as_bytes()])?;
    }
    for (name, bytes) in &change.blobs {
        execute(db, "INSERT OR REPLACE INTO blobs VALUES (?, ?, ?)", params![n, name, &**bytes])?;
    }
    for name in &rows.spent_parts {
        execute(db, "DELETE FROM blobs WHERE thread = ? AND name = ?", params![n, name])?;
    }
    for (position, letter) in &change.inbox {
        execute(
            db,
            "INSERT OR REPLACE INTO inbox VALUES (?, ?)",
            params![key(n, *position)?, to_string(letter)?],
        )?;
    }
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
        let (label, place) = write.shelf.as_ref().map(|shelf| (&shelf.label, shelf.place)).unzip();
        let sql = "INSERT INTO state VALUES (?1, ?2, ?3, ?4, ?5, ?6) ON CONFLICT DO UPDATE SET value = ?4, shelf = ?5, place = ?6";
        execute(
            db,
            sql,
            params![n, write.key, write.entry, to_string(&write.value)?, label, place],
        )?;
    }
    for (key, entry) in &change.removed_state {
        let sql = "DELETE FROM state WHERE thread = ? AND key = ? AND entry = ?";
        execute(db, sql, params![n, key, entry])?;
    }
    for (run, (json, parts)) in change.runs.iter().zip(&rows.runs) {
        let sql = "INSERT INTO runs VALUES (?1, ?2, ?3, ?4, ?5) ON CONFLICT DO UPDATE SET run = ?3, parts = ?4";
        let key = key(n, run.number.try_into()?)?;
        execute(db, sql, params![key, run.id.as_str(), json, parts, nanoseconds(run.created_at)])?;
    }
    for run in &change.deleted_runs {
        delete_run(db, n, key(n, run.number.try_into()?)?)?;
    }
    Ok(())
}

/// With the parts that no other run of its thread shares.
fn delete_run(db: &Connection, n: i64, key: i64) -> Result<()> {
    let mut delete = db.prepare_cached("DELETE FROM runs WHERE key = ? RETURNING parts")?;
    let parts: Option<String> = delete.query_row([key], |row| row.get(0)).optional()?.flatten();
    let ([first, last], sql) = (
        keys_from(n, 0)?,
        "DELETE FROM blobs WHERE thread = ?1 AND name = ?2
         AND NOT EXISTS (SELECT 1 FROM runs WHERE key BETWEEN ?3 AND ?4 AND instr(parts, ?2))
         AND NOT EXISTS (SELECT 1 FROM threads WHERE n = ?1 AND instr(parts, ?2))",
    );
    parts
        .unwrap_or_default()
        .split(',')
        .try_for_each(|name| execute(db, sql, (n, name, first, last)).map(drop))
}

fn delete(db: &Connection, n: i64) -> Result<()> {
    execute(db, "DELETE FROM messages WHERE key BETWEEN ? AND ?", keys_from(n, 0)?)?;
    execute(db, "DELETE FROM runs WHERE key BETWEEN ? AND ?", keys_from(n, 0)?)?;
    execute(db, "DELETE FROM inbox WHERE key BETWEEN ? AND ?", keys_from(n, 0)?)?;
    execute(db, "DELETE FROM blobs WHERE thread = ?", [n])?;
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
        let read = |row: &rusqlite::Row<'_>| Ok((row.get(0)?, unless_damaged(delivery(row))?));
        let rows =
            take.query_and_then(params![nanoseconds(until), nanoseconds(now), limit], read)?;
        for (id, delivery) in rows.collect::<Result<Vec<(String, _)>>>()? {
            match delivery {
                Some(delivery) => taken.push(delivery),
                None => settle_webhook(db, &id, None)?,
            }
        }
    }
    Ok((taken, next_due()?))
}

/// From the columns `id`, `attempts` and `run`.
pub fn delivery(row: &rusqlite::Row<'_>) -> Result<Delivery> {
    let id: String = row.get(0)?;
    let run = Source::webhook(&id).parse(rows::bytes(row, 2)?)?;
    Ok(Delivery { id, attempts: row.get(1)?, run })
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
