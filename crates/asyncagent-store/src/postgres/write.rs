//! Lock, load, decide, write: the same few statements however large the batch.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    sync::Arc,
};

use asyncagent_asgi_local::{
    Run, ServerError, Thread,
    store::{Change, Delivery, Facts, NodeId, Op, decide},
};
use asyncagent_core::{RunId, ThreadId, Timestamp};
use deadpool_postgres::Object;
use serde_json::to_string;

use super::{
    database::{key, query},
    presence,
};
use crate::rows::{Result, nanoseconds, parse, status_code};

type Key = Vec<u8>;

/// Far under the gigabyte that PostgreSQL takes in one statement.
const STATEMENT_BYTES: usize = 4 << 20;

/// Advisory locks also cover threads that don't exist yet. Every node takes them in one order:
/// threads, then roots, each sorted.
async fn lock(client: &Object, space: i32, keys: &[Key]) -> Result<()> {
    let sql = "SELECT pg_advisory_xact_lock($1, hash) FROM
               (SELECT DISTINCT hashtext(encode(key, 'escape')) AS hash FROM unnest($2::bytea[]) AS key ORDER BY 1) AS hashes";
    query(client, sql, &[&(1634951527 + space), &keys]).await.map(drop)
}

/// What a batch has read, as its own earlier operations have changed it.
#[derive(Default)]
struct Loaded {
    threads: HashMap<ThreadId, Arc<Thread>>,
    runs: HashMap<(ThreadId, RunId), Arc<Run>>,
    live_under_root: HashMap<Key, usize>,
}

async fn load(client: &Object, batch: &[(ThreadId, Op)]) -> Result<Loaded> {
    let ids: Vec<_> = batch.iter().map(|(id, _)| key(id.as_str())).collect();
    // A later statement than the lock, so that it sees what the lock's last holder wrote.
    lock(client, 1, &ids).await?;
    let mut loaded = Loaded::default();
    for row in
        query(client, "SELECT thread FROM asyncagent_threads WHERE id = ANY($1)", &[&ids]).await?
    {
        let thread: Arc<Thread> = parse(row.try_get(0)?)?;
        loaded.threads.insert(thread.id.clone(), thread);
    }

    let (mut run_ids, mut roots) = (Vec::new(), Vec::new());
    for (id, op) in batch {
        let thread = loaded.threads.get(id);
        run_ids
            .extend(op.wants_run().filter(|_| thread.is_some()).map(|run_id| key(run_id.as_str())));
        roots.extend(op.wants_root(thread.map(|thread| &**thread)).map(key));
    }
    if !run_ids.is_empty() {
        for row in
            query(client, "SELECT run FROM asyncagent_runs WHERE id = ANY($1)", &[&run_ids]).await?
        {
            let run: Arc<Run> = parse(row.try_get(0)?)?;
            loaded.runs.insert((run.thread_id.clone(), run.id.clone()), run);
        }
    }
    if !roots.is_empty() {
        lock(client, 2, &roots).await?;
        let sql = "SELECT live_root, count(*) FROM asyncagent_threads WHERE live_root = ANY($1) GROUP BY 1";
        let counts = query(client, sql, &[&roots]).await?;
        loaded
            .live_under_root
            .extend(counts.iter().map(|row| (row.get(0), row.get::<_, i64>(1) as usize)));
    }
    Ok(loaded)
}

impl Loaded {
    fn decide(&mut self, id: &ThreadId, op: Op, now: Timestamp) -> Result<Change, ServerError> {
        let before = self.threads.get(id).cloned();
        let facts = Facts {
            run: op
                .wants_run()
                .and_then(|run_id| self.runs.get(&(id.clone(), run_id.clone())).cloned()),
            live_under_root: op
                .wants_root(before.as_deref())
                .and_then(|root| self.live_under_root.get(&key(root)).copied())
                .unwrap_or(0),
            thread: before.clone(),
        };
        let change = decide(id, facts, op, now)?;
        for (thread, step) in [(&before, -1), (&change.thread, 1)] {
            if let Some(root) = thread.as_ref().and_then(|thread| thread.live_root()) {
                let count = self.live_under_root.entry(key(root)).or_default();
                *count = count.saturating_add_signed(step);
            }
        }
        self.runs.extend(change.runs.iter().map(|run| ((id.clone(), run.id.clone()), run.clone())));
        change
            .deleted_runs
            .iter()
            .for_each(|run| _ = self.runs.remove(&(id.clone(), run.id.clone())));
        match &change.thread {
            Some(thread) => _ = self.threads.insert(id.clone(), thread.clone()),
            None => {
                self.threads.remove(id);
                self.runs.retain(|(thread, _), _| thread != id);
            }
        }
        Ok(change)
    }
}

/// The net effect of a batch: what to delete, and then what to write.
#[derive(Default)]
pub struct Writes {
    touched: BTreeSet<ThreadId>,
    deleted: Vec<Key>,
    /// For each thread, the first position whose stored message goes.
    truncated: BTreeMap<Key, i64>,
    deleted_runs: Vec<(Key, i64)>,
    /// With each thread's place in the batch, which orders those written in one instant.
    threads: BTreeMap<Key, (i64, Arc<Thread>)>,
    messages: BTreeMap<(Key, i64), String>,
    runs: BTreeMap<(Key, i64), Arc<Run>>,
    state: BTreeMap<(Key, Key), String>,
    webhooks: BTreeMap<Key, String>,
    tags: BTreeMap<Key, Vec<i64>>,
}

impl Writes {
    pub fn add(&mut self, id: &ThreadId, change: &Change) -> Result<()> {
        let (thread, first) = (key(id.as_str()), change.first_message as i64);
        self.touched.insert(id.clone());
        for Delivery { id, run, .. } in &change.webhooks {
            self.webhooks.insert(key(id), to_string(&(id, run))?);
        }
        let Some(head) = &change.thread else {
            self.threads.remove(&thread);
            self.messages.retain(|(known, _), _| *known != thread);
            self.runs.retain(|(known, _), _| *known != thread);
            self.state.retain(|(known, _), _| *known != thread);
            self.tags.insert(thread.clone(), Vec::new());
            self.deleted.push(thread);
            return Ok(());
        };
        self.tags.extend(change.tags.clone().map(|tags| (thread.clone(), tags)));
        if change.truncate {
            self.messages.retain(|(known, position), _| *known != thread || *position < first);
            self.truncated
                .entry(thread.clone())
                .and_modify(|from| *from = first.min(*from))
                .or_insert(first);
        }
        for (position, message) in (first..).zip(&change.messages) {
            self.messages.insert((thread.clone(), position), to_string(message)?);
        }
        for write in &change.state {
            let slot = key(&to_string(&(&write.key, &write.entry))?);
            self.state.insert(
                (thread.clone(), slot),
                to_string(&(&write.key, &write.entry, &write.value))?,
            );
        }
        self.runs.extend(
            change.runs.iter().map(|run| ((thread.clone(), run.number as i64), run.clone())),
        );
        for place in change.deleted_runs.iter().map(|run| (thread.clone(), run.number as i64)) {
            self.runs.remove(&place);
            self.deleted_runs.push(place);
        }
        self.threads.insert(thread, (self.touched.len() as i64, head.clone()));
        Ok(())
    }

    async fn delete(&self, client: &Object) -> Result<()> {
        if self.deleted.is_empty() && self.truncated.is_empty() && self.deleted_runs.is_empty() {
            return Ok(());
        }
        let cuts = self
            .truncated
            .iter()
            .map(|(thread, from)| (thread, *from))
            .chain(self.deleted.iter().map(|thread| (thread, 0)));
        let (cut_threads, cut_from): (Vec<_>, Vec<_>) = cuts.unzip();
        let (run_threads, run_numbers): (Vec<_>, Vec<_>) =
            self.deleted_runs.iter().cloned().unzip();
        let sql = "WITH
            a AS (DELETE FROM asyncagent_threads WHERE id = ANY($1)),
            b AS (DELETE FROM asyncagent_state WHERE thread = ANY($1)),
            c AS (DELETE FROM asyncagent_runs WHERE thread = ANY($1)),
            d AS (DELETE FROM asyncagent_messages USING unnest($2::bytea[], $3::bigint[]) AS cut (t, p) WHERE thread = t AND position >= p)
            DELETE FROM asyncagent_runs USING unnest($4::bytea[], $5::bigint[]) AS gone (t, n) WHERE thread = t AND number = n";
        query(client, sql, &[&self.deleted, &cut_threads, &cut_from, &run_threads, &run_numbers])
            .await
            .map(drop)
    }

    async fn store_tags(&self, client: &Object) -> Result<()> {
        if self.tags.is_empty() {
            return Ok(());
        }
        let pairs =
            self.tags.iter().flat_map(|(thread, tags)| tags.iter().map(move |tag| (thread, *tag)));
        let (threads, tags): (Vec<_>, Vec<_>) = pairs.unzip();
        query(
            client,
            "DELETE FROM asyncagent_tags WHERE thread = ANY($1)",
            &[&Vec::from_iter(self.tags.keys())],
        )
        .await?;
        let sql = "INSERT INTO asyncagent_tags SELECT * FROM unnest($1::bytea[], $2::bigint[])";
        query(client, sql, &[&threads, &tags]).await.map(drop)
    }

    /// Stores messages until the rest are few enough for one statement, and returns those.
    async fn store_excess_messages(
        &self,
        client: &Object,
    ) -> Result<(Vec<&Key>, Vec<i64>, Vec<&String>)> {
        let (mut rest, mut bytes) = ((Vec::new(), Vec::new(), Vec::new()), 0);
        for ((thread, position), message) in &self.messages {
            if bytes > STATEMENT_BYTES {
                let sql = "INSERT INTO asyncagent_messages SELECT * FROM unnest($1::bytea[], $2::bigint[], $3::text[])";
                let (threads, positions, messages) = std::mem::take(&mut rest);
                query(client, sql, &[&threads, &positions, &messages]).await?;
                bytes = 0;
            }
            rest.extend([(thread, *position, message)]);
            bytes += message.len();
        }
        Ok(rest)
    }

    pub async fn store(&self, client: &Object, node: NodeId, now: Timestamp) -> Result<()> {
        if self.touched.is_empty() {
            return Ok(());
        }
        self.delete(client).await?;
        self.store_tags(client).await?;
        fn column<'a, T>(writes: &'a Writes, read: impl Fn(i64, &'a Thread) -> T) -> Vec<T> {
            writes.threads.values().map(|(place, thread)| read(*place, thread)).collect()
        }
        let heads = column(self, |_, thread| to_string(thread))
            .into_iter()
            .collect::<Result<Vec<_>, _>>()?;
        let runs = self.runs.values().map(to_string).collect::<Result<Vec<_>, _>>()?;
        let (message_threads, positions, messages) = self.store_excess_messages(client).await?;
        let (run_threads, numbers): (Vec<_>, Vec<_>) = self.runs.keys().cloned().unzip();
        let (state_threads, slots): (Vec<_>, Vec<_>) = self.state.keys().cloned().unzip();
        let sql = "WITH
            a AS (INSERT INTO asyncagent_threads SELECT * FROM unnest($1::bytea[], $2::bytea[], $3::bigint[], $4::bigint[], $5::bigint[],
                      $6::bytea[], $7::bytea[], $8::bigint[], $9::bytea[], $10::text[])
                  ON CONFLICT (id) DO UPDATE SET (parent, updated, status, live_root, unmet_graph, unmet_need, claimed_by, thread) =
                      (excluded.parent, excluded.updated, excluded.status, excluded.live_root, excluded.unmet_graph,
                       excluded.unmet_need, excluded.claimed_by, excluded.thread)),
            b AS (INSERT INTO asyncagent_messages SELECT * FROM unnest($11::bytea[], $12::bigint[], $13::text[])),
            c AS (INSERT INTO asyncagent_runs SELECT * FROM unnest($14::bytea[], $15::bigint[], $16::bytea[], $17::text[])
                  ON CONFLICT (thread, number) DO UPDATE SET run = excluded.run),
            d AS (INSERT INTO asyncagent_state SELECT * FROM unnest($18::bytea[], $19::bytea[], $20::text[])
                  ON CONFLICT (thread, slot) DO UPDATE SET entry = excluded.entry),
            e AS (INSERT INTO asyncagent_webhooks SELECT slot, $23, 0, delivery FROM unnest($21::bytea[], $22::text[]) AS new (slot, delivery)
                  ON CONFLICT DO NOTHING)
            SELECT pg_notify('asyncagent', news) FROM unnest($24::text[]) AS news";
        let params: [&(dyn tokio_postgres::types::ToSql + Sync); 24] = [
            &Vec::from_iter(self.threads.keys()),
            &column(self, |_, thread| thread.parent().map(key)),
            &column(self, |place, thread| nanoseconds(thread.created_at) + place),
            &column(self, |place, thread| nanoseconds(thread.updated_at) + place),
            &column(self, |_, thread| status_code(thread.status())),
            &column(self, |_, thread| thread.live_root().map(key)),
            &column(self, |_, thread| thread.unmet_need().map(|(graph, _)| key(graph))),
            &column(self, |_, thread| thread.unmet_need().map(|(_, need)| need as i64)),
            &column(self, |_, thread| {
                thread.claim.map(|claim| claim.owner.node.as_bytes().to_vec())
            }),
            &heads,
            &message_threads,
            &positions,
            &messages,
            &run_threads,
            &numbers,
            &Vec::from_iter(self.runs.values().map(|run| key(run.id.as_str()))),
            &runs,
            &state_threads,
            &slots,
            &Vec::from_iter(self.state.values()),
            &Vec::from_iter(self.webhooks.keys()),
            &Vec::from_iter(self.webhooks.values()),
            &nanoseconds(now),
            &presence::news(node, &self.touched),
        ];
        query(client, sql, &params).await.map(drop)
    }
}

/// Everything between `BEGIN` and `COMMIT`.
pub async fn apply(
    client: &Object,
    node: NodeId,
    batch: Vec<(ThreadId, Op)>,
    now: Timestamp,
) -> Result<Vec<Result<Change, ServerError>>> {
    let (mut loaded, mut writes, mut outcomes) =
        (load(client, &batch).await?, Writes::default(), Vec::new());
    for (id, op) in batch {
        let outcome = loaded.decide(&id, op, now);
        if let Ok(change @ Change { dirty: true, .. }) = &outcome {
            writes.add(&id, change)?;
        }
        outcomes.push(outcome);
    }
    writes.store(client, node, now).await?;
    Ok(outcomes)
}
