//! What the SQL stores share: how values become columns, and rows a page.

use asyncagent_asgi_local::{ThreadQuery, ThreadStatus};
use asyncagent_core::Timestamp;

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

/// Collects matches, after skipping some of them, up to a limit.
pub struct Page<T> {
    pub found: Vec<T>,
    skip: usize,
    limit: Option<usize>,
}

impl<T> Page<T> {
    pub fn new(skip: usize, limit: Option<usize>) -> Self {
        Self { found: Vec::new(), skip, limit }
    }

    /// A page that keeps nothing, for [`count`](Self::count).
    pub fn counting() -> Self {
        Self::new(usize::MAX, None)
    }

    pub fn count(&self) -> usize {
        usize::MAX - self.skip
    }

    /// The clauses by which a statement can do the paging, if this has a limit, and a page for its rows.
    #[cfg(feature = "postgres")]
    pub fn left_to_sql(&self) -> (Option<String>, Self) {
        let Some(limit) = self.limit else { return (None, Self::new(self.skip, None)) };
        let [skip, most] = [self.skip, limit].map(|count| count.min(i64::MAX as usize));
        (Some(format!(" OFFSET {skip} LIMIT {most}")), Self::new(0, self.limit))
    }

    pub fn is_full(&self) -> bool {
        Some(self.found.len()) == self.limit
    }

    pub fn offer(&mut self, row: Option<T>) {
        match (row, self.skip) {
            (Some(row), 0) if !self.is_full() => self.found.push(row),
            (Some(_), 1..) => self.skip -= 1,
            _ => {}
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

/// A name that sorts after all that begin with this.
pub fn after_all(prefix: &str) -> String {
    format!("{prefix}{0}{0}", char::MAX)
}
