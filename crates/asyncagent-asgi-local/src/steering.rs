//! Messages that reach a graph while it works.

use std::sync::atomic::Ordering;

use asyncagent_core::Message;

use crate::{RunContext, ServerError, Step, Thread};

const STEER: &str = "steer";

pub fn mark_as_steer(mut message: Message) -> Message {
    message.set_metadata(STEER, true);
    message
}

pub fn is_steer(message: &Message) -> bool {
    message.metadata(STEER).is_some()
}

/// How far one attempt has read its inbox.
#[derive(Default)]
pub struct Reading {
    has_begun: bool,
    /// Where the steers of a call begin whose caller was dropped before it had them.
    ungiven_from: Option<usize>,
}

impl RunContext {
    /// The steers that have come since the last call, which join the conversation. With none, it
    /// costs no read or write. It is cancel-safe.
    ///
    /// When the graph starts again, it is given those again that no saved message has followed.
    /// The others are in [`output`](Self::output). A steer that is never read starts the next run.
    pub async fn inbox(&self) -> Result<Vec<Message>, ServerError> {
        let mut reading = self.shared().reading.lock().await;
        let fresh = self.take_steers(&mut reading).await?;
        let unused = self.output().iter().rev().take_while(|message| is_steer(message)).count();
        let again = if std::mem::replace(&mut reading.has_begun, true) { 0 } else { unused };
        Ok([&self.output()[self.output().len() - again..], &fresh].concat())
    }

    /// Like [`inbox`](Self::inbox), for a graph that acts on all of [`messages`](Self::messages):
    /// it gives none that are there.
    pub async fn new_steers(&self) -> Result<Vec<Message>, ServerError> {
        self.take_steers(&mut *self.shared().reading.lock().await).await
    }

    /// Whether a steer waits to be read.
    pub fn has_steer(&self) -> bool {
        self.shared().worker.thread.lock().has_steer()
    }

    /// Resolves once a steer can be read, which none can while a saved tool call lacks its result.
    /// It fits in a `select!` beside a long wait.
    pub async fn steered(&self) {
        self.until(Thread::can_take_steer).await;
    }

    /// Resolves once a steer has come, so that a tool call that only waits can end early.
    pub async fn steer_queued(&self) {
        self.until(Thread::has_steer).await;
    }

    async fn until(&self, is_so: fn(&Thread) -> bool) {
        self.shared().worker.reads_inbox.store(true, Ordering::Relaxed);
        let mut changes = self.server().subscribe(self.thread_id());
        while !is_so(&self.shared().worker.thread.lock()) {
            changes.changed().await;
        }
    }

    async fn take_steers(&self, reading: &mut Reading) -> Result<Vec<Message>, ServerError> {
        self.shared().worker.reads_inbox.store(true, Ordering::Relaxed);
        if reading.ungiven_from.is_none() && !self.shared().worker.thread.lock().can_take_steer() {
            return Ok(Vec::new());
        }
        let from = *reading.ungiven_from.get_or_insert(self.message_count());
        let change = self.write(Step { takes_steers: true, ..Step::default() }).await?;
        let mut messages = match change.dirty && change.first_message == from {
            true => change.messages,
            false => self.read_messages(from..self.message_count()).await?,
        };
        reading.ungiven_from = None;
        messages.retain(is_steer);
        Ok(messages)
    }
}
