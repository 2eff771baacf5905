//! What a graph tells and asks its supervisor while it works.

use std::{
    collections::{HashMap, VecDeque},
    time::Duration,
};

use asyncagent_core::Question;
use parking_lot::Mutex;
use serde_json::Value;
use tokio::time::Instant;

use crate::{GraphError, Letter, RunContext, ServerError, Step};

/// Each note can cost the supervisor a model call.
const NOTES_A_MINUTE: usize = 60;
const NOTE_BYTES: usize = 8_000;

/// A note that is within the limits, for [`Step::with_note`].
#[derive(Clone, Debug)]
#[must_use]
pub struct Note(pub(crate) String);

/// What one attempt knows of the notes of its work.
#[derive(Default)]
pub struct Sent {
    /// When each of the last minute's was made.
    recent: Mutex<VecDeque<Instant>>,
    /// How often earlier attempts sent each text that this one has yet to come to.
    earlier: tokio::sync::OnceCell<Mutex<HashMap<String, usize>>>,
}

impl RunContext {
    /// Sends the supervisor an early finding, and goes on. Its model hears it once, and is woken.
    ///
    /// When the graph starts again, a note that it had sent isn't sent a second time. The limits
    /// are those of [`note`](Self::note).
    pub async fn tell(&self, text: impl Into<String>) -> Result<(), ServerError> {
        let text = text.into();
        let earlier = self.shared().sent.earlier.get_or_try_init(|| self.earlier_notes()).await?;
        if let Some(count @ 1..) = earlier.lock().get_mut(&text) {
            *count -= 1;
            return Ok(());
        }
        self.save(Step::default().with_note(self.note(text)?)).await
    }

    /// A note to send with a step. It may have 8,000 bytes, and a run may make 60 in a minute.
    pub fn note(&self, text: impl Into<String>) -> Result<Note, ServerError> {
        let (text, now) = (text.into(), Instant::now());
        if text.trim().is_empty() || text.len() > NOTE_BYTES {
            let why =
                format!("a note must have 1 to {NOTE_BYTES} bytes: keep the rest for the result");
            return Err(ServerError::Unfit(why));
        }
        let mut recent = self.shared().sent.recent.lock();
        recent.retain(|made| now - *made < Duration::from_secs(60));
        if recent.len() == NOTES_A_MINUTE {
            let why = format!(
                "the limit of {NOTES_A_MINUTE} notes a minute is reached: send fewer, or keep this for the result"
            );
            return Err(ServerError::Unfit(why));
        }
        recent.push_back(now);
        Ok(Note(text))
    }

    /// Like [`ask`](Self::ask), for a question that the supervisor's model may answer.
    pub fn ask_supervisor(&self, question: &str) -> Result<Value, GraphError> {
        self.ask(Question::for_supervisor(question))
    }

    async fn earlier_notes(&self) -> Result<Mutex<HashMap<String, usize>>, ServerError> {
        let mut counts = HashMap::new();
        if let Some(first) = self.run().work.first_note {
            let letters = self.read_inbox(first..self.thread().inbox_count).await?;
            for text in letters.into_iter().filter_map(Letter::into_note) {
                *counts.entry(text).or_default() += 1;
            }
        }
        Ok(counts.into())
    }
}
