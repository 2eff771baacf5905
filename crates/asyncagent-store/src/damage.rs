//! Failures, and which of them are lasting. A row that can't be read fails only its own thread.

use std::{
    collections::BTreeSet,
    error::Error,
    fmt,
    panic::{AssertUnwindSafe, catch_unwind},
};

use asyncagent_asgi_local::{
    ServerError,
    store::{self, Change, Facts, Op, StoreError},
};
use asyncagent_core::{ThreadId, Timestamp};
use parking_lot::Mutex;
use serde::de::DeserializeOwned;

pub type Failure = Box<dyn Error + Send + Sync>;
pub type Result<T, E = Failure> = std::result::Result<T, E>;

/// How many faults are remembered, so that a search which meets one again doesn't log it again.
const LOGGED: usize = 1_000;

#[derive(Debug)]
pub struct Damage(pub String);

impl fmt::Display for Damage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl Error for Damage {}

pub fn failure(error: Failure) -> StoreError {
    let is_lasting = is_lasting(&error);
    StoreError { is_lasting, ..StoreError::new(asyncagent_core::error_chain(&*error)) }
}

pub fn is_lasting(error: &Failure) -> bool {
    #[cfg(feature = "sqlite")]
    if let Some(error) = error.downcast_ref::<rusqlite::Error>().and_then(|it| it.sqlite_error()) {
        use rusqlite::{ErrorCode, ffi::SQLITE_CONSTRAINT_PRIMARYKEY};
        return matches!(error.code, ErrorCode::DatabaseCorrupt | ErrorCode::TooBig)
            || error.extended_code.get() == SQLITE_CONSTRAINT_PRIMARYKEY;
    }
    error.is::<Damage>()
}

/// For a listing, which passes over what can't be read.
pub fn unless_damaged<T>(read: Result<T>) -> Result<Option<T>> {
    read.map(Some).or_else(|error| if error.is::<Damage>() { Ok(None) } else { Err(error) })
}

/// Where a value is from: its thread's id, and what it is to that thread.
#[derive(Clone, Copy)]
pub struct Source<'a>(pub &'a str, pub &'a str);

impl<'a> Source<'a> {
    /// A delivery's id is its thread's, its run's and a status, with dots between them.
    pub fn webhook(id: &'a str) -> Self {
        Self(id.rsplitn(3, '.').last().unwrap_or(id), "a webhook, which is given up,")
    }

    pub fn damaged(self, fault: impl fmt::Display) -> Failure {
        static KNOWN: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());
        let Self(thread_id, what) = self;
        let text = format!("thread {thread_id} is damaged: {what} {fault}. It can be deleted");
        let mut known = KNOWN.lock();
        if known.len() == LOGGED {
            known.clear();
        }
        if known.insert(text.clone()) {
            tracing::error!(thread_id, "a thread is damaged: {what} {fault}");
        }
        Damage(text).into()
    }

    pub fn parse<T: DeserializeOwned>(self, json: &[u8]) -> Result<T> {
        let json = str::from_utf8(json).map_err(|_| self.damaged("is not UTF-8"))?;
        let mut reader = serde_json::Deserializer::from_str(json);
        // Whatever could be written must be readable, however it is nested.
        reader.disable_recursion_limit();
        let value = T::deserialize(&mut reader).and_then(|value| reader.end().map(|()| value));
        // The parser's own words may quote what a user wrote.
        value.map_err(|error| match error.is_eof() {
            true => self.damaged("is cut short"),
            false => self.damaged(format_args!("is not valid at byte {}", error.column())),
        })
    }
}

/// A record that makes no sense, though it can be read, must not fail its whole batch.
pub fn decide(id: &ThreadId, facts: Facts, op: Op, now: Timestamp) -> Result<Change, ServerError> {
    catch_unwind(AssertUnwindSafe(|| store::decide(id, facts, op, now))).unwrap_or_else(|_| {
        Err(failure(Source(id.as_str(), "its record").damaged("contradicts itself")).into())
    })
}
