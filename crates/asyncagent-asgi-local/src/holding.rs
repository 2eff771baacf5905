//! For a graph that holds something which dropping it doesn't end, such as a process.

use std::sync::atomic::Ordering;

use futures::FutureExt;
use serde_json::Value;

use crate::{GraphError, Letter, RunContext, ServerError, Step};

impl RunContext {
    /// Calls `start`, which gives what it has started and a future that ends it. That future is run
    /// when the attempt is over, however it ends. Until it is done, on every node, no outcome
    /// shows, no cancel is confirmed and no follow-up starts.
    pub async fn with_cleanup<T, F: Future<Output = ()> + Send + 'static>(
        &self,
        start: impl FnOnce() -> Result<(T, F), GraphError>,
    ) -> Result<T, GraphError> {
        let worker = &self.shared().worker;
        worker.lingers.store(true, Ordering::Relaxed);
        self.save(Step { lingers: true, ..Step::default() }).await?;
        let (started, cleanup) = start()?;
        worker.cleanups.lock().push(cleanup.boxed().shared());
        Ok(started)
    }

    /// Runs those futures now.
    pub async fn clean_up(&self) {
        self.shared().worker.clean_up().await;
    }

    /// Like [`ask`](Self::ask), but the graph stays alive while the task is `waiting`, with no slot
    /// and no deadline. It must save nothing meanwhile. If its process ends first, the answer starts
    /// the graph again, and the same question returns it. Each answer is given once.
    pub async fn ask_and_wait(&self, question: Value) -> Result<Value, GraphError> {
        let answer = match self.ask(question.clone()) {
            Ok(answer) => answer,
            Err(_) => {
                self.with_cleanup(|| Ok(((), async {}))).await?;
                self.save(Step { question: Some(question.into()), ..Step::default() }).await?;
                self.idle(self.answer()).await?
            }
        };
        self.save(Step::default().spending_answers()).await?;
        self.forget_answers();
        Ok(answer)
    }

    async fn answer(&self) -> Result<Value, ServerError> {
        let mut changes = self.server().subscribe(self.thread_id());
        loop {
            let thread = self.server().thread(self.thread_id()).await.ok();
            let thread = thread.filter(|it| it.owner() == Some(self.shared().worker.owner));
            if let Some(end) = thread.and_then(|it| Some(it.current.as_ref()?.answers.end))
                && let Some(Letter::Answer { value, .. }) =
                    self.read_inbox(end.saturating_sub(1)..end).await?.pop()
            {
                return Ok(value);
            }
            // A read that failed has no change to follow it.
            let _ =
                tokio::time::timeout(std::time::Duration::from_secs(5), changes.changed()).await;
        }
    }
}
