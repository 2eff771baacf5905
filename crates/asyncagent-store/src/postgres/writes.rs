//! The net effect of a batch, in the same few statements however large it is.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use asyncagent_asgi_local::{
    Run, Thread,
    store::{Change, Delivery, NodeId},
};
use asyncagent_core::{ThreadId, Timestamp};
use deadpool_postgres::Object;
use futures::future::try_join_all;
use serde_json::to_string;

use super::{
    database::{key, query},
    presence,
    write::Key,
};
use crate::{
    damage::Result,
    parts::{Columns, Parts, Stored},
    rows::{nanoseconds, status_code},
};

/// Far under the gigabyte that PostgreSQL takes in one statement.
const STATEMENT_BYTES: usize = 4 << 20;

/// The key of a state entry, or of a shelf.
pub fn slot(state_key: &str, name: &str) -> Key {
    key(&serde_json::json!([state_key, name]).to_string())
}

/// A state entry's JSON, its shelf and its place there.
type Entry = (String, Option<Key>, Option<i64>);

/// What to delete, and then what to write.
#[derive(Default)]
pub struct Writes {
    touched: BTreeSet<ThreadId>,
    deleted: Vec<Key>,
    /// For each thread, the first position whose stored message goes.
    truncated: BTreeMap<Key, i64>,
    deleted_runs: Vec<(Key, i64)>,
    /// With each thread's place in the batch, which orders those written in one instant.
    threads: BTreeMap<Key, (i64, Arc<Thread>, Columns)>,
    messages: BTreeMap<(Key, i64), String>,
    runs: BTreeMap<(Key, i64), (i64, Arc<Run>, Columns)>,
    state: BTreeMap<(Key, Key), Entry>,
    removed_state: Vec<(Key, Key)>,
    inbox: BTreeMap<(Key, i64), String>,
    blobs: BTreeMap<(Key, String), Arc<[u8]>>,
    spent_parts: Vec<(Key, String)>,
    webhooks: BTreeMap<Key, String>,
    tags: BTreeMap<Key, Vec<i64>>,
}

impl Writes {
    /// Returns the thread as it will be stored.
    pub fn add(
        &mut self,
        parts: &Parts,
        id: &ThreadId,
        before: Option<&Stored<Thread>>,
        change: &Change,
    ) -> Result<Option<Stored<Thread>>> {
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
            self.inbox.retain(|(known, _), _| *known != thread);
            self.blobs.retain(|(known, _), _| *known != thread);
            self.tags.insert(thread.clone(), Vec::new());
            self.deleted.push(thread);
            return Ok(None);
        };
        let (rows, place) = (parts.split(before, head, change)?, self.touched.len() as i64);
        let new_parts =
            rows.new_parts.into_iter().map(|(name, json)| (name, json.into_bytes().into()));
        for (name, bytes) in new_parts.chain(change.blobs.iter().cloned()) {
            self.blobs.insert((thread.clone(), name), bytes);
        }
        for part in rows.spent_parts.into_iter().map(|name| (thread.clone(), name)) {
            self.blobs.remove(&part);
            self.spent_parts.push(part);
        }
        for (position, letter) in &change.inbox {
            self.inbox.insert((thread.clone(), *position as i64), to_string(letter)?);
        }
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
            let shelf =
                write.shelf.as_ref().map(|shelf| (slot(&write.key, &shelf.label), shelf.place));
            let (entry, (shelf, place)) =
                (to_string(&(&write.key, &write.entry, &write.value))?, shelf.unzip());
            self.state
                .insert((thread.clone(), slot(&write.key, &write.entry)), (entry, shelf, place));
        }
        for (key, entry) in &change.removed_state {
            let place = (thread.clone(), slot(key, entry));
            self.state.remove(&place);
            self.removed_state.push(place);
        }
        for (run, columns) in change.runs.iter().zip(rows.runs) {
            self.runs.insert((thread.clone(), run.number as i64), (place, run.clone(), columns));
        }
        for place in change.deleted_runs.iter().map(|run| (thread.clone(), run.number as i64)) {
            self.runs.remove(&place);
            self.deleted_runs.push(place);
        }
        self.threads.insert(thread, (place, head.clone(), rows.thread));
        Ok(Some(rows.stored))
    }

    /// Has other nodes look at a thread, though nothing of it is written here.
    pub fn touch(&mut self, id: &ThreadId) {
        self.touched.insert(id.clone());
    }

    /// Returns each deleted run's thread, and the names of its parts.
    async fn delete(&self, client: &Object) -> Result<Vec<(Key, Option<String>)>> {
        if self.deleted.is_empty() && self.truncated.is_empty() && self.deleted_runs.is_empty() {
            return Ok(Vec::new());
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
            e AS (DELETE FROM asyncagent_inbox WHERE thread = ANY($1)),
            f AS (DELETE FROM asyncagent_blobs WHERE thread = ANY($1)),
            d AS (DELETE FROM asyncagent_messages USING unnest($2::bytea[], $3::bigint[]) AS cut (t, p) WHERE thread = t AND position >= p)
            DELETE FROM asyncagent_runs USING unnest($4::bytea[], $5::bigint[]) AS gone (t, n) WHERE thread = t AND number = n
            RETURNING thread, parts";
        let runs = query(
            client,
            sql,
            &[&self.deleted, &cut_threads, &cut_from, &run_threads, &run_numbers],
        )
        .await?;
        Ok(runs.iter().map(|run| (run.get(0), run.get(1))).collect())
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

    async fn remove_state(&self, client: &Object) -> Result<()> {
        if self.removed_state.is_empty() {
            return Ok(());
        }
        let (threads, slots): (Vec<_>, Vec<_>) = self.removed_state.iter().cloned().unzip();
        let sql = "DELETE FROM asyncagent_state USING unnest($1::bytea[], $2::bytea[]) AS gone (t, s) WHERE thread = t AND slot = s";
        query(client, sql, &[&threads, &slots]).await.map(drop)
    }

    /// Few changes have any of these, and each may be large.
    async fn store_blobs_and_letters(&self, client: &Object) -> Result<()> {
        for (thread, name) in &self.spent_parts {
            query(
                client,
                "DELETE FROM asyncagent_blobs WHERE thread = $1 AND name = $2",
                &[thread, name],
            )
            .await?;
        }
        let blobs = self.blobs.iter().map(async |((thread, name), bytes)| {
            let sql = "INSERT INTO asyncagent_blobs VALUES ($1, $2, $3) ON CONFLICT (thread, name) DO UPDATE SET value = excluded.value";
            query(client, sql, &[thread, name, &&**bytes]).await
        });
        try_join_all(blobs).await?;
        let letters = self.inbox.iter().map(async |((thread, position), letter)| {
            let sql = "INSERT INTO asyncagent_inbox VALUES ($1, $2, $3) ON CONFLICT (thread, position) DO UPDATE SET letter = $3";
            query(client, sql, &[thread, position, letter]).await
        });
        try_join_all(letters).await.map(drop)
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
        let deleted_runs = self.delete(client).await?;
        self.store_tags(client).await?;
        self.remove_state(client).await?;
        self.store_blobs_and_letters(client).await?;
        fn column<'a, T>(writes: &'a Writes, read: impl Fn(i64, &'a Thread) -> T) -> Vec<T> {
            writes.threads.values().map(|(place, thread, _)| read(*place, thread)).collect()
        }
        let (heads, head_parts): (Vec<_>, Vec<_>) =
            self.threads.values().map(|(.., (json, parts))| (json, parts)).unzip();
        let (runs, run_parts): (Vec<_>, Vec<_>) =
            self.runs.values().map(|(.., (json, parts))| (json, parts)).unzip();

        let (message_threads, positions, messages) = self.store_excess_messages(client).await?;
        let (run_threads, numbers): (Vec<_>, Vec<_>) = self.runs.keys().cloned().unzip();
        let (state_threads, slots): (Vec<_>, Vec<_>) = self.state.keys().cloned().unzip();
        let sql = "WITH
            a AS (INSERT INTO asyncagent_threads SELECT * FROM unnest($1::bytea[], $2::bytea[], $3::bigint[], $4::bigint[], $5::bigint[],
                      $6::bytea[], $7::bytea[], $8::bigint[], $9::bytea[], $10::text[], $25::text[], $30::bytea[])
                  ON CONFLICT (id) DO UPDATE SET (parent, updated, status, live_root, unmet_graph, unmet_need, claimed_by, record, parts) =
                      (excluded.parent, excluded.updated, excluded.status, excluded.live_root, excluded.unmet_graph,
                       excluded.unmet_need, excluded.claimed_by, excluded.record, excluded.parts)),
            b AS (INSERT INTO asyncagent_messages SELECT * FROM unnest($11::bytea[], $12::bigint[], $13::text[])),
            c AS (INSERT INTO asyncagent_runs SELECT * FROM unnest($14::bytea[], $15::bigint[], $16::bytea[], $17::text[], $26::text[], $27::bigint[])
                  ON CONFLICT (thread, number) DO UPDATE SET run = excluded.run, parts = excluded.parts),
            d AS (INSERT INTO asyncagent_state SELECT * FROM unnest($18::bytea[], $19::bytea[], $20::text[], $28::bytea[], $29::bigint[])
                  ON CONFLICT (thread, slot) DO UPDATE SET (entry, shelf, place) = (excluded.entry, excluded.shelf, excluded.place)),
            e AS (INSERT INTO asyncagent_webhooks SELECT slot, $23, 0, delivery FROM unnest($21::bytea[], $22::text[]) AS new (slot, delivery)
                  ON CONFLICT DO NOTHING)
            SELECT pg_notify('asyncagent', news) FROM unnest($24::text[]) AS news";
        let params: [&(dyn tokio_postgres::types::ToSql + Sync); 30] = [
            &Vec::from_iter(self.threads.keys()),
            &column(self, |_, thread| thread.parent().map(key)),
            &column(self, |place, thread| nanoseconds(thread.created_at) + place),
            &column(self, |place, thread| nanoseconds(thread.updated_at) + place),
            &column(self, |_, thread| status_code(thread.status())),
            &column(self, |_, thread| thread.live_root().map(|root| key(&root))),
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
            &Vec::from_iter(self.runs.values().map(|(_, run, _)| key(run.id.as_str()))),
            &runs,
            &state_threads,
            &slots,
            &Vec::from_iter(self.state.values().map(|(entry, ..)| entry)),
            &Vec::from_iter(self.webhooks.keys()),
            &Vec::from_iter(self.webhooks.values()),
            &nanoseconds(now),
            &presence::news(node, &self.touched),
            &head_parts,
            &run_parts,
            &Vec::from_iter(
                self.runs.values().map(|(place, run, _)| nanoseconds(run.created_at) + place),
            ),
            &Vec::from_iter(self.state.values().map(|(_, shelf, _)| shelf)),
            &Vec::from_iter(self.state.values().map(|(.., place)| place)),
            &column(self, |_, thread| key(thread.user_key())),
        ];
        query(client, sql, &params).await?;
        for (thread, parts) in deleted_runs.iter().filter(|(_, parts)| parts.is_some()) {
            let unshared = "DELETE FROM asyncagent_blobs WHERE thread = $1 AND name = ANY(string_to_array($2, ','))
                AND NOT EXISTS (SELECT FROM asyncagent_runs WHERE thread = $1 AND strpos(parts, name) > 0)
                AND NOT EXISTS (SELECT FROM asyncagent_threads WHERE id = $1 AND strpos(parts, name) > 0)";
            query(client, unshared, &[thread, parts]).await?;
        }
        Ok(())
    }
}
