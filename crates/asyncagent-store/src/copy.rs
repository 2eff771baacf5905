use asyncagent_asgi_local::store::StoreError;

use crate::{PostgresStore, SqliteStore};

/// Copies every thread, run, message, state entry and undelivered webhook, and returns how many
/// threads it added. Runs that were going resume on PostgreSQL.
///
/// No other process may be using `from`, whose threads are left as they are. A copy that was cut off can be
/// run again: threads that are there already are kept.
pub async fn copy(from: &SqliteStore, to: &PostgresStore) -> Result<usize, StoreError> {
    if !from.is_alone()? {
        return Err(StoreError::new(
            "another process is using the file: stop it, so that nothing runs in both stores",
        ));
    }
    let (mut after, mut added) = (0, 0);
    loop {
        let (places, page): (Vec<_>, Vec<_>) = from.threads_after(after).await?.into_iter().unzip();
        let Some(last) = places.last() else {
            to.import_webhooks(&from.webhooks().await?).await?;
            return Ok(added);
        };
        after = *last;
        added += to.import(&page).await?;
    }
}
