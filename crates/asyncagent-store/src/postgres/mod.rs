mod database;
mod presence;
mod read;
mod tls;
mod write;
mod writes;

use std::{ops::Range, sync::Arc, time::Duration};

use asyncagent_asgi_local::{
    Letter, Run, RunQuery, ServerError, Thread, ThreadQuery,
    store::{
        Abandoned, Change, Delivery, ForeignChanges, Found, FoundRun, Need, NodeId, Op, StateQuery,
        Store, StoreError, set_state,
    },
};
use asyncagent_core::{File, JsonMap, Message, RunId, ThreadId, Timestamp, async_trait, clock};
use database::{Database, key};
use deadpool_postgres::Object;
use presence::Presence;
use read::{RUNS, THREADS, With};
use serde::de::DeserializeOwned;
use serde_json::Value;
use tokio::task::JoinHandle;

use writes::{Writes, slot};

use crate::{
    damage::{Damage, Result, Source, failure, unless_damaged},
    parts::Parts,
    rows::after_all,
    rows::nanoseconds,
};

/// Threads in PostgreSQL, for any number of nodes. Its tables are named `asyncagent_*`.
pub struct PostgresStore {
    database: Arc<Database>,
    parts: Parts,
    node: NodeId,
    lease: Duration,
    presence: Arc<Presence>,
    attending: JoinHandle<()>,
}

/// What [`id_of`] reads. The key of a long id is a hash, so its record is read too.
const ID: &str = "id, CASE WHEN position('\\xff' IN id) = 1 THEN record END";

fn id_of(key: &[u8], record: Option<&str>) -> Option<ThreadId> {
    let Some(record) = record else { return str::from_utf8(key).ok().map(ThreadId::from) };
    Source("(with a long id)", "its record")
        .parse::<Thread>(record.as_bytes())
        .ok()
        .map(|thread| thread.id)
}

/// A connection inside a transaction. Dropped before its commit, it is closed, which rolls back.
struct Transaction(Option<Object>);

impl Drop for Transaction {
    fn drop(&mut self) {
        drop(self.0.take().map(Object::take));
    }
}

impl PostgresStore {
    /// How long a silent node keeps its runs, unless it is given another lease.
    pub const LEASE: Duration = Duration::from_secs(15);

    /// Connects to a `postgresql://` URL, and creates or updates the tables.
    pub async fn open(url: &str) -> Result<Self, StoreError> {
        Self::open_with_lease(url, Self::LEASE).await
    }

    /// The same, with a lease of at least a second.
    pub async fn open_with_lease(url: &str, lease: Duration) -> Result<Self, StoreError> {
        let (node, lease, presence) =
            (NodeId::new_v4(), lease.max(Duration::from_secs(1)), Arc::<Presence>::default());
        let database = Arc::new(Database::new(url, lease).map_err(failure)?);
        let join = async {
            database.migrate().await?;
            database
                .query(
                    "DELETE FROM asyncagent_nodes WHERE lease_end < now() - interval '1 day'",
                    &[],
                )
                .await?;
            database
                .query(presence::RENEW, &[&&node.as_bytes()[..], &lease.as_secs_f64(), &"[]"])
                .await
        };
        join.await.map_err(failure)?;
        presence.renew(lease);
        let attending =
            tokio::spawn(presence::attend_forever(database.clone(), presence.clone(), node, lease));
        Ok(Self { database, parts: Parts::default(), node, lease, presence, attending })
    }

    async fn in_transaction<T>(
        &self,
        work: impl AsyncFnOnce(&Object) -> Result<T>,
    ) -> Result<T, StoreError> {
        let mut transaction = Transaction(None);
        let client = transaction.0.insert(self.database.writer().await.map_err(failure)?);
        client
            .batch_execute("BEGIN ISOLATION LEVEL READ COMMITTED")
            .await
            .map_err(|error| failure(error.into()))?;
        let outcome = work(client).await.map_err(failure)?;
        if let Err(error) = client.batch_execute("COMMIT").await {
            self.presence.doubt();
            return Err(StoreError { in_doubt: true, ..failure(error.into()) });
        }
        transaction.0.take();
        Ok(outcome)
    }

    /// A range of one of the tables that each thread appends to.
    async fn log<T: DeserializeOwned>(
        &self,
        from: &str,
        source: Source<'_>,
        range: Range<usize>,
    ) -> Result<Vec<T>, StoreError> {
        let [start, end] =
            [range.start, range.end].map(|position| i64::try_from(position).unwrap_or(i64::MAX));
        let sql = format!(
            "SELECT {from} WHERE thread = $1 AND position >= $2 AND position < $3 ORDER BY position"
        );
        self.database.values(&sql, &[&key(source.0), &start, &end], source).await.map_err(failure)
    }

    /// Adds whole threads, each as [`Change::whole`] gives it, unless they are here already.
    /// Returns how many it added.
    pub async fn import(&self, threads: &[Change]) -> Result<usize, StoreError> {
        let ids =
            threads.iter().filter_map(|change| Some(change.thread.as_ref()?.id.clone())).collect();
        let present =
            self.search(&ThreadQuery { ids: Some(ids), ..ThreadQuery::default() }).await?;
        let (mut writes, mut added) = (Writes::default(), 0);
        for change in threads {
            let id = change
                .thread
                .as_ref()
                .map(|thread| &thread.id)
                .filter(|id| present.iter().all(|thread| thread.id() != *id));
            if let Some(id) = id {
                writes.add(&self.parts, id, None, change).map_err(failure)?;
                added += 1;
            }
        }
        self.in_transaction(async |client| writes.store(client, self.node, clock::now()).await)
            .await?;
        Ok(added)
    }

    /// Adds webhooks, due at once, unless they are here already.
    pub async fn import_webhooks(&self, deliveries: &[Delivery]) -> Result<(), StoreError> {
        for Delivery { id, run, attempts } in deliveries {
            let delivery =
                serde_json::to_string(&(id, run)).map_err(|error| failure(error.into()))?;
            let sql =
                "INSERT INTO asyncagent_webhooks VALUES ($1, 0, $2, $3) ON CONFLICT DO NOTHING";
            self.database
                .query(sql, &[&key(id), &i64::from(*attempts), &delivery])
                .await
                .map_err(failure)?;
        }
        Ok(())
    }
}

impl Drop for PostgresStore {
    fn drop(&mut self) {
        self.attending.abort();
    }
}

#[async_trait]
impl Store for PostgresStore {
    fn node(&self) -> NodeId {
        self.node
    }

    async fn commit(
        &self,
        batch: Vec<(ThreadId, Op)>,
        now: Timestamp,
    ) -> Result<Vec<Result<Change, ServerError>>, StoreError> {
        let (node, parts) = (self.node, &self.parts);
        self.in_transaction(async move |client| write::apply(client, parts, node, batch, now).await)
            .await
    }

    async fn thread(&self, id: &ThreadId) -> Result<Option<Arc<Thread>>, StoreError> {
        let thread = key(id.as_str());
        read::record(&self.database, &self.parts, THREADS, ("WHERE id = $1", &[&thread]))
            .await
            .map_err(failure)
    }

    async fn run(
        &self,
        thread: Option<&ThreadId>,
        id: &RunId,
    ) -> Result<Option<Arc<Run>>, StoreError> {
        let rest = "WHERE id = $1 AND ($2::bytea IS NULL OR thread = $2) LIMIT 1";
        let (id, thread) = (key(id.as_str()), thread.map(|thread| key(thread.as_str())));
        read::record(&self.database, &self.parts, RUNS, (rest, &[&id, &thread]))
            .await
            .map_err(failure)
    }

    async fn runs(&self, query: &RunQuery) -> Result<Vec<FoundRun>, StoreError> {
        read::runs(&self.database, &self.parts, query).await.map_err(failure)
    }

    async fn messages(
        &self,
        id: &ThreadId,
        range: Range<usize>,
    ) -> Result<Vec<Message>, StoreError> {
        self.log("message FROM asyncagent_messages", Source(id.as_str(), "a message"), range).await
    }

    async fn inbox(&self, id: &ThreadId, range: Range<usize>) -> Result<Vec<Letter>, StoreError> {
        self.log("letter FROM asyncagent_inbox", Source(id.as_str(), "an answer or a note"), range)
            .await
    }

    async fn blob(&self, id: &ThreadId, name: &str) -> Result<Option<Arc<[u8]>>, StoreError> {
        let sql = "SELECT value FROM asyncagent_blobs WHERE thread = $1 AND name = $2";
        let rows = self.database.query(sql, &[&key(id.as_str()), &name]).await.map_err(failure)?;
        Ok(rows.first().map(|row| row.get::<_, &[u8]>(0).into()))
    }

    async fn blobs(&self, id: &ThreadId, prefix: &str) -> Result<Vec<File>, StoreError> {
        let sql = "SELECT name, length(value) FROM asyncagent_blobs WHERE thread = $1 AND name >= $2 AND name < $3 ORDER BY name";
        let rows = self
            .database
            .query(sql, &[&key(id.as_str()), &prefix, &after_all(prefix)])
            .await
            .map_err(failure)?;
        Ok(rows
            .iter()
            .map(|row| File::new(row.get::<_, &str>(0), row.get::<_, i32>(1) as u64))
            .collect())
    }

    async fn state(&self, id: &ThreadId, query: StateQuery) -> Result<JsonMap, StoreError> {
        let (database, id) = (&self.database, id.as_str());
        let entries = match query {
            StateQuery::All => read::entries(database, id, ("", &[])).await,
            StateQuery::Unshelved => read::entries(database, id, ("AND shelf IS NULL", &[])).await,
            StateQuery::Named(key, entries) => {
                let slots: Vec<_> = entries.iter().map(|entry| slot(&key, entry)).collect();
                read::entries(database, id, ("AND slot = ANY($2)", &[&slots])).await
            }
        };
        let mut state = JsonMap::new();
        for (key, entry, value) in entries.map_err(failure)? {
            set_state(&mut state, &key, &entry, value);
        }
        Ok(state)
    }

    async fn shelf(
        &self,
        id: &ThreadId,
        state_key: &str,
        label: &str,
        limit: usize,
    ) -> Result<(Vec<Value>, usize), StoreError> {
        let (shelf, limit) = (slot(state_key, label), i64::try_from(limit).unwrap_or(i64::MAX));
        let rest = "AND shelf = $2 ORDER BY place DESC LIMIT $3";
        let latest = read::entries(&self.database, id.as_str(), (rest, &[&shelf, &limit]))
            .await
            .map_err(failure)?;
        let sql = "SELECT count(*) FROM asyncagent_state WHERE thread = $1 AND shelf = $2";
        let count =
            self.database.query(sql, &[&key(id.as_str()), &shelf]).await.map_err(failure)?;
        Ok((
            latest.into_iter().map(|(.., value)| value).collect(),
            count[0].get::<_, i64>(0) as usize,
        ))
    }

    async fn search(&self, query: &ThreadQuery) -> Result<Vec<Found<Thread>>, StoreError> {
        read::search(&self.database, &self.parts, query).await.map_err(failure)
    }

    async fn count(&self, query: &ThreadQuery) -> Result<usize, StoreError> {
        read::count(&self.database, &self.parts, query).await.map_err(failure)
    }

    async fn unclaimed(
        &self,
        graph_id: &str,
        need: Need,
        after: &str,
        limit: usize,
    ) -> Result<Vec<(ThreadId, String)>, StoreError> {
        let turn = |(place, (need, side)): (usize, (Need, &str))| {
            format!(
            "(SELECT {ID}, owner, updated, {place} AS turn FROM asyncagent_threads WHERE unmet_graph = $1
              AND unmet_need = {} AND owner {side} $2 ORDER BY owner, updated LIMIT $3)",
            need as i64
        )
        };
        let turns = need.each().flat_map(|need| [(need, ">"), (need, "<=")]).enumerate().map(turn);
        let sql =
            Vec::from_iter(turns).join(" UNION ALL ") + " ORDER BY turn, owner, updated LIMIT $3";
        let limit = i64::try_from(limit).unwrap_or(i64::MAX);
        let rows = self.database.query(&sql, &[&key(graph_id), &key(after), &limit]).await;
        let read = |row: &tokio_postgres::Row| {
            Some((id_of(row.get(0), row.get(1))?, String::from_utf8(row.get(2)).ok()?))
        };
        Ok(rows.map_err(failure)?.iter().filter_map(read).collect())
    }

    async fn count_queued(&self, graph_id: &str) -> Result<usize, StoreError> {
        let sql =
            "SELECT count(*) FROM asyncagent_threads WHERE unmet_graph = $1 AND unmet_need <= $2";
        let rows = self.database.query(sql, &[&key(graph_id), &(Need::Run as i64)]).await;
        Ok(rows.map_err(failure)?[0].get::<_, i64>(0) as usize)
    }

    async fn abandoned(&self) -> Result<Vec<Abandoned>, StoreError> {
        if self.attending.is_finished() {
            return Err(failure(Damage("this node's lease is no longer renewed".into()).into()));
        }
        // After an outage every lease looks expired, so nodes get one to renew in. This node
        // knows that there was none from its own renewals.
        let holders = "WITH RECURSIVE holders (node) AS (
                       SELECT (SELECT claimed_by FROM asyncagent_threads WHERE claimed_by IS NOT NULL ORDER BY 1 LIMIT 1)
                       UNION ALL
                       SELECT (SELECT claimed_by FROM asyncagent_threads WHERE claimed_by > node ORDER BY 1 LIMIT 1)
                       FROM holders WHERE node IS NOT NULL)";
        let rest = "WHERE claimed_by = ANY(ARRAY(SELECT node FROM holders WHERE node != $1 AND NOT EXISTS (
                        SELECT FROM asyncagent_nodes WHERE id = node AND NOT closed AND ($2 OR lease_end > clock_timestamp()))))";
        let sql = format!("{holders} {}", THREADS.select(With::Nothing, rest));
        let node = &self.node.as_bytes()[..];
        let lenient = !self.presence.is_steady(self.lease);
        let abandoned = |row| {
            read::with_row(row, |row, blob| {
                let thread: Option<Arc<Thread>> = self.parts.peek(row, false, blob)?;
                let id = thread.as_ref().map_or_else(|| row.thread_id.into(), |it| it.id.clone());
                Ok(Abandoned::new(id, thread.as_deref()))
            })
        };
        let rows = self.database.query(&sql, &[&node, &lenient]).await.map_err(failure)?;
        let threads = rows.iter().map(abandoned).collect::<Result<_>>().map_err(failure)?;
        // The query itself may have sat out the outage.
        Ok(if lenient || self.presence.is_steady(self.lease) { threads } else { Vec::new() })
    }

    async fn take_webhooks(
        &self,
        now: Timestamp,
        until: Timestamp,
        limit: usize,
    ) -> Result<(Vec<Delivery>, Option<Timestamp>), StoreError> {
        let take = async {
            let sql = "UPDATE asyncagent_webhooks SET due = $1, attempts = attempts + 1 WHERE slot = ANY(ARRAY(
                           SELECT slot FROM asyncagent_webhooks WHERE due <= $2 ORDER BY due LIMIT $3 FOR UPDATE SKIP LOCKED))
                       RETURNING delivery, attempts, slot";
            let mut taken = Vec::new();
            for row in self
                .database
                .query(sql, &[&nanoseconds(until), &nanoseconds(now), &i64::try_from(limit)?])
                .await?
            {
                let (json, slot): (&str, &[u8]) = (row.try_get(0)?, row.try_get(2)?);
                match unless_damaged(
                    Source::webhook(&String::from_utf8_lossy(slot)).parse(json.as_bytes()),
                )? {
                    Some((id, run)) => {
                        taken.push(Delivery { id, run, attempts: row.get::<_, i64>(1).try_into()? })
                    }
                    None => {
                        _ = self
                            .database
                            .query("DELETE FROM asyncagent_webhooks WHERE slot = $1", &[&slot])
                            .await?
                    }
                }
            }
            let due: Option<i64> =
                self.database.query("SELECT min(due) FROM asyncagent_webhooks", &[]).await?[0]
                    .get(0);
            Ok((taken, due.map(|due| Timestamp::from_nanosecond(due.into())).transpose()?))
        };
        take.await.map_err(failure)
    }

    async fn settle_webhook(
        &self,
        id: &str,
        retry_at: Option<(Timestamp, u32)>,
    ) -> Result<(), StoreError> {
        let settled = match retry_at {
            Some((due, attempts)) => {
                let sql = "UPDATE asyncagent_webhooks SET due = $2, attempts = $3 WHERE slot = $1";
                self.database.query(sql, &[&key(id), &nanoseconds(due), &i64::from(attempts)]).await
            }
            None => {
                self.database
                    .query("DELETE FROM asyncagent_webhooks WHERE slot = $1", &[&key(id)])
                    .await
            }
        };
        settled.map(drop).map_err(failure)
    }

    fn announce(&self, graph_id: &str) {
        self.presence.graphs.send_if_modified(|graphs| graphs.insert(graph_id.into()));
    }

    async fn announced(&self) -> Result<Vec<String>, StoreError> {
        let sql = "SELECT DISTINCT graphs FROM asyncagent_nodes WHERE lease_end > now() - interval '1 hour'";
        let rows = self.database.query(sql, &[]).await.map_err(failure)?;
        Ok(rows
            .iter()
            .flat_map(|row| serde_json::from_str::<Vec<String>>(row.get(0)))
            .flatten()
            .collect())
    }

    fn sweep_interval(&self) -> Option<Duration> {
        Some((self.lease / 4).min(Duration::from_secs(1)))
    }

    async fn foreign_changes(&self) -> ForeignChanges {
        self.presence.next().await
    }

    async fn close(&self) {
        self.attending.abort();
        // If this fails, the lease runs out by itself.
        let _ = self
            .database
            .query(
                "UPDATE asyncagent_nodes SET lease_end = now(), closed = true WHERE id = $1",
                &[&&self.node.as_bytes()[..]],
            )
            .await;
        self.database.close();
    }
}
