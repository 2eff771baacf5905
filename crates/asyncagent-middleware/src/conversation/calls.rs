//! The tool calls of the model's last message, each with a key that a replay finds again.

use std::collections::BTreeMap;

use asyncagent_core::{Message, Role, ToolCall, Uuid, new_id};

use super::Conversation;

/// The metadata key of the random value from which a message's calls take their keys.
const SEED: &str = "async_subagent_seed";

pub struct Call<'a> {
    pub call: &'a ToolCall,
    pub result: Option<&'a Message>,
    source: Source,
}

/// Where a call's key comes from.
#[derive(Clone, Copy)]
enum Source {
    Seed(Uuid),
    /// Its message was added without [`Conversation::push`]. With its place in that message.
    Content(usize),
    Host(Uuid),
    /// It isn't in the conversation, so it can't be a replay.
    Nowhere,
}

/// Whether a call has run before.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Attempt {
    First,
    /// It was loaded without a result, or was cut off.
    Replay,
    /// Nothing tells, and most such calls are first tries.
    Unknown,
}

impl<'a> Call<'a> {
    pub fn loose(call: &'a ToolCall, key: Option<Uuid>) -> Self {
        Self { call, result: None, source: key.map_or(Source::Nowhere, Source::Host) }
    }
}

impl Conversation {
    /// The calls of the model's last message that have no result yet.
    pub fn pending_calls(&self) -> Vec<&ToolCall> {
        let spoke_last = self.messages.iter().rfind(|message| message.role != Role::Tool);
        let calls =
            spoke_last.filter(|message| message.role == Role::Ai).map(|_| self.last_calls());
        calls
            .into_iter()
            .flatten()
            .filter(|call| call.result.is_none())
            .map(|call| call.call)
            .collect()
    }

    pub(crate) fn last_reply(&self) -> Option<usize> {
        self.messages.iter().rposition(|message| message.role == Role::Ai)
    }

    pub(crate) fn last_calls(&self) -> Vec<Call<'_>> {
        let Some(place) =
            self.last_reply().filter(|&place| !self.messages[place].tool_calls.is_empty())
        else {
            return Vec::new();
        };
        let (message, seed) = (&self.messages[place], seed(&self.messages[place]));
        // Some providers give several calls one id. Their results are then in the same order.
        let mut results = BTreeMap::<&str, Vec<&Message>>::new();
        for result in self.messages[place + 1..].iter().rev() {
            results.entry(result.tool_call_id.as_deref().unwrap_or("\0")).or_default().push(result);
        }
        let calls = message.tool_calls.iter().enumerate().map(|(place, call)| Call {
            call,
            result: results.get_mut(call.id.as_str()).and_then(Vec::pop),
            source: seed
                .map_or(Source::Content(place), |seed| Source::Seed(self.key_at(seed, place))),
        });
        calls.collect()
    }

    /// The same for a replay of this call, and different for any other.
    pub(crate) fn key(&self, call: &Call<'_>) -> Uuid {
        match call.source {
            Source::Seed(key) | Source::Host(key) => key,
            Source::Content(place) => self.key_from_content(call.call, place),
            Source::Nowhere => new_id(),
        }
    }

    pub(crate) fn attempt(&self, call: &Call<'_>) -> Attempt {
        match call.source {
            Source::Seed(key) if !self.untried.lock().contains(&key) => Attempt::Replay,
            Source::Seed(_) | Source::Nowhere => Attempt::First,
            Source::Content(_) | Source::Host(_) => Attempt::Unknown,
        }
    }

    /// Like `attempt`, but from now on the call may have run.
    pub(crate) fn begin(&self, call: &Call<'_>) -> Attempt {
        match call.source {
            Source::Seed(key) if self.untried.lock().remove(&key) => Attempt::First,
            _ => self.attempt(call),
        }
    }

    /// A key of this conversation's own for a name that its host chose.
    pub(crate) fn key_named(&self, name: &str) -> Uuid {
        Uuid::new_v5(
            &Uuid::new_v5(&Uuid::NAMESPACE_OID, self.id.as_str().as_bytes()),
            name.as_bytes(),
        )
    }

    pub(super) fn mark(&self, message: &mut Message) {
        if !message.tool_calls.is_empty() && seed(message).is_none() {
            let seed = new_id();
            message.set_metadata(SEED, seed.to_string());
            *self.untried.lock() =
                (0..message.tool_calls.len()).map(|place| self.key_at(seed, place)).collect();
        }
    }

    fn key_at(&self, seed: Uuid, place: usize) -> Uuid {
        derive(seed, format!("{place} {}", self.id).as_bytes())
    }

    /// Some providers repeat their call ids, so equal calls are counted. One that compaction has
    /// dropped still counts, by the run that it made.
    fn key_from_content(&self, call: &ToolCall, place: usize) -> Uuid {
        let made_it = |message: &&Message| message.tool_calls.get(place) == Some(call);
        let first = self.messages.iter().filter(made_it).count();
        let mut args = call.args.clone();
        args.sort_all_objects();
        let keys = (first..).map(|count| {
            self.key_named(&format!("{count} {place} {:?} {} {args}", call.id, call.name))
        });
        let is_spent = |key: &Uuid| {
            self.tasks.iter().any(|task| task.run(*key).is_some_and(|run| !run.is_open()))
        };
        keys.into_iter().find(|key| !is_spent(key)).unwrap_or_else(new_id)
    }
}

fn seed(message: &Message) -> Option<Uuid> {
    message.metadata(SEED)?.as_str()?.parse().ok()
}

/// A UUID made from another. It keeps the other's time, so that a store's index stays compact.
pub fn derive(from: Uuid, name: &[u8]) -> Uuid {
    let mut bytes = Uuid::new_v5(&from, name).into_bytes();
    bytes[..6].copy_from_slice(&from.as_bytes()[..6]);
    uuid::Builder::from_bytes(bytes).with_version(uuid::Version::SortRand).into_uuid()
}
