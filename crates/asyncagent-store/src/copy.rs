use asyncagent_asgi_local::{
    RunQuery,
    store::{Change, Store, StoreError},
};

use crate::{PostgresStore, SqliteStore};

/// Copies every thread, run, message, state entry and undelivered webhook, and returns how many
/// threads it added. Runs that were going resume on PostgreSQL.
///
/// No other process may be using `from`, which is left as it is. A copy that was cut off can be
/// run again: threads that are there already are kept.
pub async fn copy(from: &SqliteStore, to: &PostgresStore) -> Result<usize, StoreError> {
    if !from.is_alone()? {
        return Err(StoreError::new(
            "another process is using the file: stop it, so that nothing runs in both stores",
        ));
    }
    let (mut after, mut added) = (0, 0);
    loop {
        let (mut page, threads) = (Vec::new(), from.threads_after(after).await?);
        for (place, thread) in threads {
            let messages = from.messages(&thread.id, 0..thread.message_count).await?;
            let (runs, state) =
                (from.runs(&RunQuery::on(&thread.id)).await?, from.state(&thread.id).await?);
            page.push(Change::whole(thread, messages, runs, state));
            after = place;
        }
        if page.is_empty() {
            to.import_webhooks(&from.webhooks().await?).await?;
            return Ok(added);
        }
        added += to.import(&page).await?;
    }
}
