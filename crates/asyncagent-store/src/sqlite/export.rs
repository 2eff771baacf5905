//! Reading a whole file, to copy it.

use std::sync::Arc;

use asyncagent_asgi_local::{
    Thread,
    store::{Delivery, StoreError},
};

use super::{SqliteStore, rows::json};
use crate::rows::failure;

impl SqliteStore {
    pub(crate) fn is_alone(&self) -> Result<bool, StoreError> {
        let presence = &self.0.presence;
        let nodes = presence.nodes().map_err(|error| failure(error.into()))?;
        Ok(nodes.into_iter().all(|node| node == presence.node || !presence.is_alive(node)))
    }

    /// The next page of threads, each with its place.
    pub(crate) async fn threads_after(
        &self,
        place: i64,
    ) -> Result<Vec<(i64, Arc<Thread>)>, StoreError> {
        self.scan(move |db| {
            let mut page =
                db.prepare("SELECT n, thread FROM threads WHERE n > ? ORDER BY n LIMIT 100")?;
            page.query_and_then([place], |row| Ok((row.get(0)?, json(row, 1)?)))?.collect()
        })
        .await
    }

    pub(crate) async fn webhooks(&self) -> Result<Vec<Delivery>, StoreError> {
        self.scan(|db| {
            let mut all = db.prepare("SELECT id, attempts, run FROM webhooks")?;
            all.query_and_then([], |row| {
                Ok(Delivery { id: row.get(0)?, attempts: row.get(1)?, run: json(row, 2)? })
            })?
            .collect()
        })
        .await
    }
}
