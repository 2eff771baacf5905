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
    Letter, Run, RunQuery, ServerError, Thread, ThreadQuery,
    store::{
        Abandoned, Change, Delivery, ForeignChanges, Found, FoundRun, Need, NodeId, Op, StateQuery,
        Store, StoreError,
    },
};
use asyncagent_core::{File, JsonMap, Message, RunId, ThreadId, Timestamp, async_trait};
use parking_lot::Mutex;
use presence::Presence;
use recent::Recent;
use rusqlite::Connection;
use serde::de::DeserializeOwned;
use serde_json::Value;
use tokio::sync::Semaphore;

use crate::{
    damage::{Failure, Result, failure},
    parts::Parts,
};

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
    parts: Parts,
    readers: Mutex<Vec<Connection>>,
    /// Each scan holds a connection, and so two open files.
    scans: Semaphore,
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
        read: impl FnOnce(&Connection, &Parts) -> Result<T> + Send + 'static,
    ) -> Result<T, StoreError> {
        let (shared, _turn) = (self.0.clone(), self.0.scans.acquire().await);
        blocking(move || shared.read(|db| read(db, &shared.parts))).await
    }

    async fn log<T: DeserializeOwned + Send + 'static>(
        &self,
        log: read::Log,
        id: &ThreadId,
        range: Range<usize>,
    ) -> Result<Vec<T>, StoreError> {
        let (id, quick) = (id.clone(), range.len() <= QUICK_READ);
        let read = move |db: &Connection| read::log(db, log, &id, range);
        if quick { self.0.read(read).map_err(failure) } else { self.scan(|db, _| read(db)).await }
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
        let (presence, prepared) =
            Presence::join(&path, |is_alone| schema::prepare(&mut writer, is_alone))?;
        prepared?;
        write::forget_old_writers(&writer)?;
        let foreign = Mutex::new((read::revision(&writer)?, None));
        Ok(Self {
            path,
            presence,
            writer: Mutex::new(Some(writer)),
            recent: Mutex::default(),
            parts: Parts::default(),
            readers: Mutex::default(),
            scans: Semaphore::new(SPARE_READERS),
            foreign,
        })
    }

    /// A read by key takes microseconds and never waits for the writer, so it is done in place.
    fn read<T>(&self, read: impl FnOnce(&Connection) -> Result<T>) -> Result<T> {
        let spare = self.readers.lock().pop();
        let connection = spare.map_or_else(|| schema::connect_reader(&self.path), Ok)?;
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
        self.write(move |db| {
            write::commit(db, (&mut shared.recent.lock(), &shared.parts), node, batch, now)
        })
        .await
    }

    async fn thread(&self, id: &ThreadId) -> Result<Option<Arc<Thread>>, StoreError> {
        let read = |db: &Connection| {
            rows::thread(db, &self.0.parts, id)?.map(|(_, thread)| thread).transpose()
        };
        Ok(self.0.read(read).map_err(failure)?.map(|thread| thread.record))
    }

    async fn run(
        &self,
        thread: Option<&ThreadId>,
        id: &RunId,
    ) -> Result<Option<Arc<Run>>, StoreError> {
        self.0.read(|db| rows::run(db, &self.0.parts, thread, id)).map_err(failure)
    }

    async fn runs(&self, query: &RunQuery) -> Result<Vec<FoundRun>, StoreError> {
        let query = query.clone();
        self.scan(move |db, parts| read::runs(db, parts, &query)).await
    }

    async fn messages(
        &self,
        id: &ThreadId,
        range: Range<usize>,
    ) -> Result<Vec<Message>, StoreError> {
        self.log(read::MESSAGES, id, range).await
    }

    async fn inbox(&self, id: &ThreadId, range: Range<usize>) -> Result<Vec<Letter>, StoreError> {
        self.log(read::INBOX, id, range).await
    }

    async fn blob(&self, id: &ThreadId, name: &str) -> Result<Option<Arc<[u8]>>, StoreError> {
        let (id, name) = (id.clone(), name.to_owned());
        self.scan(move |db, _| read::blob(db, &id, &name)).await
    }

    async fn blobs(&self, id: &ThreadId, prefix: &str) -> Result<Vec<File>, StoreError> {
        let (id, prefix) = (id.clone(), prefix.to_owned());
        self.scan(move |db, _| read::blobs(db, &id, &prefix)).await
    }

    async fn state(&self, id: &ThreadId, query: StateQuery) -> Result<JsonMap, StoreError> {
        let id = id.clone();
        self.scan(move |db, _| read::state(db, &id, query)).await
    }

    async fn shelf(
        &self,
        id: &ThreadId,
        key: &str,
        label: &str,
        limit: usize,
    ) -> Result<(Vec<Value>, usize), StoreError> {
        let (id, key, label) = (id.clone(), key.to_owned(), label.to_owned());
        self.scan(move |db, _| read::shelf(db, &id, &key, &label, limit)).await
    }

    async fn search(&self, query: &ThreadQuery) -> Result<Vec<Found<Thread>>, StoreError> {
        let query = query.clone();
        self.scan(move |db, parts| read::search(db, parts, &query)).await
    }

    async fn count(&self, query: &ThreadQuery) -> Result<usize, StoreError> {
        let query = query.clone();
        self.scan(move |db, parts| read::count(db, parts, &query)).await
    }

    async fn unclaimed(
        &self,
        graph_id: &str,
        need: Need,
        after: &str,
        limit: usize,
    ) -> Result<Vec<(ThreadId, String)>, StoreError> {
        let (graph_id, after) = (graph_id.to_owned(), after.to_owned());
        self.scan(move |db, _| read::unclaimed(db, &graph_id, need, &after, limit)).await
    }

    async fn count_queued(&self, graph_id: &str) -> Result<usize, StoreError> {
        let sql = "SELECT count(*) FROM threads WHERE unmet_graph = ? AND unmet_need <= ?";
        let params = (graph_id.to_owned(), Need::Run as i64);
        self.scan(move |db, _| Ok(db.query_row(sql, params, |row| row.get(0))?)).await
    }

    async fn abandoned(&self) -> Result<Vec<Abandoned>, StoreError> {
        let shared = self.0.clone();
        self.scan(move |db, parts| read::abandoned(db, parts, &shared.presence)).await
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
