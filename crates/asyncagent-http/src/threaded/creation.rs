//! Making exactly one run, on a server that would make another for each repeated request.

use asyncagent_core::{ClientError, JsonMap, RunId, RunRequest, TaskRef, ThreadId, Uuid};
use parking_lot::Mutex;
use serde_json::Value;

use super::{Dialect, Threaded, run::WireRun};
use crate::{transport::Fault, wire};

pub struct Creation<'a> {
    pub request: &'a RunRequest,
    pub resume: Option<Value>,
    /// Whether it may be sent again. A try that lands late must then not interrupt anything.
    pub repeatable: bool,
}

/// What the earlier tries may have done.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Earlier {
    Nothing,
    /// One may have made the run, so each further try looks first.
    InDoubt,
    /// The same, on a server that can't look it up.
    Untraceable,
}

impl<D: Dialect> Threaded<D> {
    /// The first run with this key. Any twin of it that is still going is cancelled.
    pub(super) async fn with_key(
        &self,
        thread: &ThreadId,
        runs: &[WireRun],
        key: &str,
    ) -> Result<Option<RunId>, ClientError> {
        let mut twins = runs.iter().filter(|run| run.key.as_deref() == Some(key));
        let first = twins.next().map(|run| run.id.clone());
        for twin in twins.filter(|run| run.status.is_working()) {
            self.stop(&TaskRef::new(thread.clone(), twin.id.clone())).await?;
        }
        Ok(first)
    }

    pub(super) async fn look_up(
        &self,
        thread: &ThreadId,
        key: Uuid,
    ) -> Result<Option<RunId>, ClientError> {
        const UNSUPPORTED: ClientError = ClientError::Unsupported("look a run up");
        let runs = self.runs(thread).await?.ok_or(UNSUPPORTED)?;
        // On a server that drops our keys, finding none proves nothing.
        if !runs.is_empty() && runs.iter().all(|run| run.key.is_none()) {
            return Err(UNSUPPORTED);
        }
        self.with_key(thread, &runs, &key.to_string()).await
    }

    pub(super) async fn keeps_ids_and_lists_runs(&self) -> Result<bool, ClientError> {
        // Always the same one, so that a server holds at most one such thread.
        let probe = ThreadId::from(Uuid::new_v5(&Uuid::NAMESPACE_URL, b"asyncagent:probe"));
        Ok(self.create_thread(&probe, &JsonMap::new()).await? == probe
            && self.runs(&probe).await?.is_some())
    }

    /// Creates exactly one run, or says that the outcome is unknown.
    pub(super) async fn create_run(
        &self,
        thread: &ThreadId,
        run: Creation<'_>,
    ) -> Result<RunId, ClientError> {
        let earlier = Mutex::new(Earlier::Nothing);
        let outcome =
            self.http.retry(|| self.try_to_create(thread, &run, &earlier), |_| true).await;
        outcome.map_err(|fault| {
            fault.of_creation((*earlier.lock() != Earlier::Untraceable).then_some(thread))
        })
    }

    async fn try_to_create(
        &self,
        thread: &ThreadId,
        run: &Creation<'_>,
        earlier: &Mutex<Earlier>,
    ) -> Result<RunId, Fault> {
        let look = async || {
            let found = self.look_up(thread, run.request.key).await;
            if matches!(found, Err(ClientError::Unsupported(_))) {
                *earlier.lock() = Earlier::Untraceable;
            }
            found.map_err(|error| Fault::new(error, true))
        };
        let is_resend = *earlier.lock() != Earlier::Nothing;
        if is_resend && let Some(found) = look().await? {
            return Ok(found);
        }
        // A first try that lands after the second would answer the next question.
        if is_resend && run.resume.is_some() {
            return Err(Fault::new(
                ClientError::Unreachable("its reply to the answer was lost".into()),
                true,
            ));
        }
        let made = self.send_once(thread, run).await;
        let is_unclear = |fault: &Fault| {
            fault.ambiguous || matches!(fault.error, ClientError::Http { status: 500.., .. })
        };
        match &made {
            // The first try may have landed just now.
            _ if is_resend => {}
            // No retry follows that would look.
            Err(fault) if !fault.error.is_transient() && is_unclear(fault) => {}
            Err(fault) if fault.ambiguous => {
                return made.inspect_err(|_| *earlier.lock() = Earlier::InDoubt);
            }
            _ => return made,
        }
        look().await.ok().flatten().map_or(made, Ok)
    }

    async fn send_once(&self, thread: &ThreadId, run: &Creation<'_>) -> Result<RunId, Fault> {
        let reply = self.http.once(&self.dialect.create(&self.http, thread, run).await?).await?;
        wire::id(&reply, &["run_id", "id"])
            .map(RunId::from)
            .ok_or(Fault::new(wire::missing("run_id"), true))
    }
}
