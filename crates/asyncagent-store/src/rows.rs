//! What the SQL stores share: how values become columns, and errors become text.

use std::error::Error;

use asyncagent_asgi_local::{ThreadQuery, ThreadStatus, store::StoreError};
use asyncagent_core::Timestamp;
use serde::de::DeserializeOwned;

pub type Failure = Box<dyn Error + Send + Sync>;
pub type Result<T, E = Failure> = std::result::Result<T, E>;

pub fn failure(error: Failure) -> StoreError {
    StoreError::new(asyncagent_core::error_chain(&*error))
}

pub fn nanoseconds(time: Timestamp) -> i64 {
    time.as_nanosecond().clamp(i64::MIN.into(), i64::MAX.into()) as i64
}

pub fn status_code(status: ThreadStatus) -> i64 {
    match status {
        ThreadStatus::Idle => 0,
        ThreadStatus::Busy => 1,
        ThreadStatus::Interrupted => 2,
        ThreadStatus::Error => 3,
    }
}

pub fn parse<T: DeserializeOwned>(json: &str) -> Result<T> {
    let mut reader = serde_json::Deserializer::from_str(json);
    // Whatever could be written must be readable, however it is nested.
    reader.disable_recursion_limit();
    Ok(T::deserialize(&mut reader)?)
}

/// Collects the rows that `keep` keeps, after skipping some of them, up to a limit.
pub struct Page<T, Keep> {
    pub found: Vec<T>,
    skip: usize,
    limit: Option<usize>,
    keep: Keep,
}

impl<T, Keep: FnMut(&T) -> bool> Page<T, Keep> {
    pub fn new((skip, limit): (usize, Option<usize>), keep: Keep) -> Self {
        Self { found: Vec::new(), skip, limit, keep }
    }

    pub fn is_full(&self) -> bool {
        Some(self.found.len()) == self.limit
    }

    pub fn offer(&mut self, row: T) {
        if self.is_full() || !(self.keep)(&row) {
            return;
        }
        match self.skip {
            0 => self.found.push(row),
            _ => self.skip -= 1,
        }
    }
}

/// The part of a query that columns can answer. It is built from numbers only.
pub fn narrowing(query: &ThreadQuery, time_column: &str) -> String {
    let status = match query.status {
        None => "true".into(),
        Some(ThreadStatus::Idle) => "status = 0".into(),
        Some(status) => format!("status != 0 AND status = {}", status_code(status)),
    };
    let age =
        query.updated_before.map(|before| format!(" AND {time_column} < {}", nanoseconds(before)));
    status + &age.unwrap_or_default()
}

/// A tag with this many threads is no help: a scan in the search's order soon fills its page.
pub const COMMON_TAG: usize = 5_000;
