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
