#[cfg(feature = "postgres")]
mod export;
mod presence;
mod read;
mod recent;
mod rows;
mod schema;
mod write;

use std::{
    fs,
    ops::Range,
    path::{Path, PathBuf},
    sync::Arc,
    time::{Duration, Instant},
};

use asyncagent_asgi_local::{
    Run, RunQuery, ServerError, Thread, ThreadQuery,
    store::{Change, Delivery, ForeignChanges, Need, NodeId, Op, Store, StoreError},
};
use asyncagent_core::{JsonMap, Message, RunId, ThreadId, Timestamp, async_trait};
use parking_lot::Mutex;
use presence::Presence;
use recent::Recent;
use rusqlite::Connection;

use crate::rows::{Failure, Result, failure};

/// How many messages are read in place. More are read on a thread that may block.
const QUICK_READ: usize = 32;
const SPARE_READERS: usize = 8;

/// Threads in one SQLite file, in WAL mode with full synchronisation. The file must be on a
/// local disk. Beside it are SQLite's `-wal` and `-shm` files, and a `-nodes` folder of locks.
pub struct SqliteStore(Arc<Shared>);

struct Shared {
    path: PathBuf,
    presence: Presence,
    /// `None` once closed.
    writer: Mutex<Option<Connection>>,
    /// Used only while `writer` is held.
    recent: Mutex<Recent>,
    readers: Mutex<Vec<Connection>>,
    /// The revision up to which other processes' writes are known, and when one last wrote.
    foreign: Mutex<(i64, Option<Instant>)>,
}

impl SqliteStore {
    /// Opens a file, creating it and its folder if need be. A file that isn't ours, or is from a
    /// newer release, is refused untouched.
    pub async fn open(path: impl AsRef<Path>) -> Result<Self, StoreError> {
        let path = path.as_ref().to_owned();
        let opened = blocking(move || {
            Shared::open(&path)
                .map_err(|error| format!("{} can't be opened: {error}", path.display()).into())
        });
        Ok(Self(Arc::new(opened.await?)))
    }

    /// For a read that may take long.
    async fn scan<T: Send + 'static>(
        &self,
        read: impl FnOnce(&Connection) -> Result<T> + Send + 'static,
    ) -> Result<T, StoreError> {
        let shared = self.0.clone();
        blocking(move || shared.read(read)).await
    }

    async fn write<T: Send + 'static>(
        &self,
        write: impl FnOnce(&mut Connection) -> Result<T> + Send + 'static,
    ) -> Result<T, StoreError> {
        let shared = self.0.clone();
        blocking(move || write(shared.writer.lock().as_mut().ok_or("it was closed")?)).await
    }
}

async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T, StoreError> {
    tokio::task::spawn_blocking(work).await.map_err(Failure::from).flatten().map_err(failure)
}

impl Shared {
    fn open(path: &Path) -> Result<Self> {
        if path.is_dir() {
            return Err("it is a folder: name a file".into());
        }
        if !path.exists() {
            path.parent().map(fs::create_dir_all).transpose()?;
            let mut options = fs::OpenOptions::new();
            // Conversations and run contexts are private.
            #[cfg(unix)]
            std::os::unix::fs::OpenOptionsExt::mode(&mut options, 0o600);
            match options.write(true).create_new(true).open(path) {
                Err(error) if !path.exists() => return Err(error.into()),
                _ => {}
            }
        }
        // Every name for the file must lead to the same locks.
        let path = path.canonicalize()?;
        let mut writer = schema::connect(&path)?;
        schema::inspect(&writer)?;
        let (presence, prepared) = Presence::join(&path, || schema::prepare(&mut writer))?;
        prepared?;
        write::forget_old_writers(&writer)?;
        let foreign = Mutex::new((read::revision(&writer)?, None));
        Ok(Self {
            path,
            presence,
            writer: Mutex::new(Some(writer)),
            recent: Mutex::default(),
            readers: Mutex::default(),
            foreign,
        })
    }

    /// A read by key takes microseconds and never waits for the writer, so it is done in place.
    fn read<T>(&self, read: impl FnOnce(&Connection) -> Result<T>) -> Result<T> {
        let spare = self.readers.lock().pop();
        let connection = spare.map_or_else(|| schema::connect(&self.path), Ok)?;
        let result = read(&connection);
        let mut readers = self.readers.lock();
        if readers.len() < SPARE_READERS && !self.presence.has_left() {
            readers.push(connection);
        }
        result
    }
}

#[async_trait]
impl Store for SqliteStore {
    fn node(&self) -> NodeId {
        self.0.presence.node
    }

    async fn commit(
        &self,
        batch: Vec<(ThreadId, Op)>,
        now: Timestamp,
    ) -> Result<Vec<Result<Change, ServerError>>, StoreError> {
        let (node, shared) = (self.node(), self.0.clone());
        self.write(move |db| write::commit(db, &mut shared.recent.lock(), node, batch, now)).await
    }

    async fn thread(&self, id: &ThreadId) -> Result<Option<Arc<Thread>>, StoreError> {
        Ok(self.0.read(|db| rows::thread(db, id)).map_err(failure)?.map(|(_, thread)| thread))
    }

    async fn run(
        &self,
        thread: Option<&ThreadId>,
        id: &RunId,
    ) -> Result<Option<Arc<Run>>, StoreError> {
        self.0.read(|db| rows::run(db, thread, id)).map_err(failure)
    }

    async fn runs(&self, query: &RunQuery) -> Result<Vec<Arc<Run>>, StoreError> {
        let query = query.clone();
        self.scan(move |db| read::runs(db, &query)).await
    }

    async fn messages(
        &self,
        id: &ThreadId,
        range: Range<usize>,
    ) -> Result<Vec<Message>, StoreError> {
        let (id, quick) = (id.clone(), range.len() <= QUICK_READ);
        let read = move |db: &Connection| read::messages(db, &id, range);
        if quick { self.0.read(read).map_err(failure) } else { self.scan(read).await }
    }

    async fn state(&self, id: &ThreadId) -> Result<JsonMap, StoreError> {
        let id = id.clone();
        self.scan(move |db| read::state(db, &id)).await
    }

    async fn search(&self, query: &ThreadQuery) -> Result<Vec<Arc<Thread>>, StoreError> {
        let query = query.clone();
        self.scan(move |db| read::search(db, &query)).await
    }

    async fn count(&self, query: &ThreadQuery) -> Result<usize, StoreError> {
        let query = query.clone();
        self.scan(move |db| read::count(db, &query)).await
    }

    async fn unclaimed(
        &self,
        graph_id: &str,
        need: Need,
        limit: usize,
    ) -> Result<Vec<Arc<Thread>>, StoreError> {
        let graph_id = graph_id.to_owned();
        self.scan(move |db| read::unclaimed(db, &graph_id, need, limit)).await
    }

    async fn count_queued(&self, graph_id: &str) -> Result<usize, StoreError> {
        let (sql, graph_id) = (
            "SELECT count(*) FROM threads WHERE unmet_graph = ? AND unmet_need = ?",
            graph_id.to_owned(),
        );
        self.scan(move |db| Ok(db.query_row(sql, (graph_id, Need::Run as i64), |row| row.get(0))?))
            .await
    }

    async fn abandoned(&self) -> Result<Vec<Arc<Thread>>, StoreError> {
        let shared = self.0.clone();
        self.scan(move |db| read::abandoned(db, &shared.presence)).await
    }

    async fn take_webhooks(
        &self,
        now: Timestamp,
        until: Timestamp,
        limit: usize,
    ) -> Result<(Vec<Delivery>, Option<Timestamp>), StoreError> {
        self.write(move |db| write::take_webhooks(db, now, until, limit)).await
    }

    async fn settle_webhook(
        &self,
        id: &str,
        retry_at: Option<(Timestamp, u32)>,
    ) -> Result<(), StoreError> {
        let id = id.to_owned();
        self.write(move |db| write::settle_webhook(db, &id, retry_at)).await
    }

    fn sweep_interval(&self) -> Option<Duration> {
        Some(Duration::from_millis(500))
    }

    async fn foreign_changes(&self) -> ForeignChanges {
        // SQLite can't notify, so this polls: quickly while another process is active.
        loop {
            let active =
                self.0.foreign.lock().1.is_some_and(|at| at.elapsed() < Duration::from_secs(60));
            tokio::time::sleep(Duration::from_millis(if active { 10 } else { 100 })).await;
            let (seen, active_at) = &mut *self.0.foreign.lock();
            if let Ok(Some(changes)) =
                self.0.read(|db| read::foreign_changes(db, self.node(), seen))
            {
                *active_at = Some(Instant::now());
                return changes;
            }
        }
    }

    async fn close(&self) {
        let shared = self.0.clone();
        let close = move || {
            // The writer goes first, so that nothing is written by a node that has left.
            let writer = shared.writer.lock().take();
            shared.presence.leave();
            shared.readers.lock().clear();
            drop(writer);
            Ok(())
        };
        let _ = blocking(close).await;
    }
}
