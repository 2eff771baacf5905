//! A node's lease, and its ear for the other nodes' writes.

use std::{collections::BTreeSet, future::poll_fn, sync::Arc, time::Duration};

use asyncagent_asgi_local::store::{ForeignChanges, NodeId};
use asyncagent_core::ThreadId;
use parking_lot::Mutex;
use serde_json::json;
use tokio::{
    sync::{Notify, watch},
    time::{Instant, sleep, timeout},
};
use tokio_postgres::AsyncMessage;

use super::database::Database;
use crate::damage::{Result, failure};

/// Past this many changed threads, looking at everything again is cheaper.
const MAX_FOREIGN: usize = 16_384;

/// How long after a commit in doubt a node heeds its own notifications.
const DOUBT: Duration = Duration::from_secs(300);

/// The notifications for a write: `[node, ids]`, each under PostgreSQL's limit of 8,000 bytes.
pub fn news(node: NodeId, threads: &BTreeSet<ThreadId>) -> Vec<String> {
    let ids: Vec<_> = threads.iter().collect();
    let fitting = |ids| Some(json!([node, ids]).to_string()).filter(|news| news.len() < 7_900);
    ids.chunks(100)
        .map(|ids| fitting(ids).unwrap_or_else(|| json!([node, null]).to_string()))
        .collect()
}

#[derive(Default)]
pub struct Presence {
    changes: Mutex<Option<ForeignChanges>>,
    arrived: Notify,
    /// When the lease was last renewed, and when a renewal last came first or late.
    renewed: Mutex<(Option<Instant>, Option<Instant>)>,
    doubted: Mutex<Option<Instant>>,
    /// What this node hosts, which goes out with each renewal.
    pub graphs: watch::Sender<BTreeSet<String>>,
}

impl Presence {
    /// Notes a commit whose reply was lost. It may land later, and only its notification will tell.
    pub fn doubt(&self) {
        *self.doubted.lock() = Some(Instant::now());
        self.push(None);
    }

    fn is_in_doubt(&self) -> bool {
        self.doubted.lock().is_some_and(|at| at.elapsed() < DOUBT)
    }

    pub fn renew(&self, lease: Duration) {
        let (renewed, late) = &mut *self.renewed.lock();
        if renewed.replace(Instant::now()).is_none_or(|before| before.elapsed() > lease / 2) {
            *late = *renewed;
        }
    }

    /// Whether this node's own renewals have all been on time, for a whole lease.
    pub fn is_steady(&self, lease: Duration) -> bool {
        let (renewed, late) = *self.renewed.lock();
        renewed.is_some_and(|at| at.elapsed() <= lease / 2)
            && late.is_none_or(|at| at.elapsed() > lease)
    }

    /// `None` means that anything may have changed.
    pub fn push(&self, ids: Option<Vec<ThreadId>>) {
        let mut changes = self.changes.lock();
        *changes = Some(match (changes.take(), ids) {
            (None, Some(ids)) => ForeignChanges::Threads(ids),
            (Some(ForeignChanges::Threads(mut known)), Some(ids)) if known.len() < MAX_FOREIGN => {
                known.extend(ids);
                ForeignChanges::Threads(known)
            }
            _ => ForeignChanges::Unknown,
        });
        self.arrived.notify_one();
    }

    pub async fn next(&self) -> ForeignChanges {
        loop {
            if let Some(changes) = self.changes.lock().take() {
                return changes;
            }
            self.arrived.notified().await;
        }
    }
}

pub const RENEW: &str = "INSERT INTO asyncagent_nodes VALUES ($1, clock_timestamp() + make_interval(secs => $2), $3)
                         ON CONFLICT (id) DO UPDATE SET lease_end = excluded.lease_end, graphs = excluded.graphs";

/// Listens and renews on one connection, so that a lease that holds also means that no news was missed.
pub async fn attend_forever(
    database: Arc<Database>,
    presence: Arc<Presence>,
    node: NodeId,
    lease: Duration,
) {
    loop {
        let Err(error) = attend(&database, &presence, node, lease).await;
        tracing::warn!(error = failure(error).cause, "the database can't be reached");
        sleep(Duration::from_millis(250)).await;
    }
}

async fn attend(
    database: &Database,
    presence: &Presence,
    node: NodeId,
    lease: Duration,
) -> Result<std::convert::Infallible> {
    let (client, mut connection) =
        timeout(lease, database.config.connect(database.tls.clone())).await??;
    let listen = async {
        loop {
            if let AsyncMessage::Notification(news) =
                poll_fn(|context| connection.poll_message(context))
                    .await
                    .ok_or("it closed the connection")??
            {
                match serde_json::from_str::<(NodeId, Option<Vec<ThreadId>>)>(news.payload()) {
                    Ok((from, ids)) if from != node || presence.is_in_doubt() => presence.push(ids),
                    _ => {}
                }
            }
        }
    };
    let renew = async {
        timeout(lease, client.batch_execute("LISTEN asyncagent")).await??;
        presence.push(None);
        let mut graphs = presence.graphs.subscribe();
        loop {
            let hosted = json!(*graphs.borrow_and_update()).to_string();
            timeout(
                lease / 2,
                client.execute(RENEW, &[&&node.as_bytes()[..], &lease.as_secs_f64(), &hosted]),
            )
            .await??;
            presence.renew(lease);
            let _ = timeout(lease / 4, graphs.changed()).await;
        }
    };
    tokio::select! {
        failed = listen => failed,
        failed = renew => failed,
    }
}
