//! The ids that a client may choose, and those that are made from its keys.

use asyncagent_asgi_local::ServerError;
use asyncagent_core::{ThreadId, Uuid};

use crate::{
    api::App,
    error::{Refusal, Result},
};

/// In the middle of an id that is made from a key. Anybody can work such an id out, so nobody may
/// choose one. It begins with the version and variant of a custom UUID.
const MARK: [u8; 5] = [0x8a, 0x5c, 0xa9, 0xe7, 0x1d];
const MARKED: std::ops::Range<usize> = 6..11;

/// Each user has their own id for a key, and so has the operator.
pub fn for_key(app: &App, key: &[u8]) -> Uuid {
    let space = app.server.user().map(|user| Uuid::new_v5(&Uuid::nil(), user.name().as_bytes()));
    let mut bytes = Uuid::new_v5(&space.unwrap_or(Uuid::NAMESPACE_OID), key).into_bytes();
    bytes[MARKED].copy_from_slice(&MARK);
    Uuid::from_bytes(bytes)
}

/// In a store of format 1, the operator's runs have ids with no mark.
pub async fn for_idempotency_key(app: &App, key: &[u8]) -> Result<Uuid> {
    let (unmarked, server) = (Uuid::new_v5(&Uuid::NAMESPACE_OID, key), &app.server);
    let earlier = async { server.thread(&server.thread_of(&unmarked.into()).await?).await };
    match earlier.await {
        Ok(thread) if thread.user.is_none() => Ok(unmarked),
        Ok(_) | Err(ServerError::NoRun(_) | ServerError::NoThread(_)) => Ok(for_key(app, key)),
        Err(error) => Err(error.into()),
    }
}

pub fn is_for_a_key(id: &Uuid) -> bool {
    id.as_bytes()[MARKED] == MARK
}

/// Fails unless a client may make a thread with this id, or has one already.
pub async fn require_choosable(app: &App, id: &ThreadId) -> Result<()> {
    let problem = match Uuid::try_parse(id.as_str()) {
        Ok(id) if !is_for_a_key(&id) => return Ok(()),
        Ok(_) => "`thread_id` has a form that only the server gives: choose another",
        Err(_) => "`thread_id` must be a UUID",
    };
    app.server.thread(id).await.map(drop).map_err(|_| Refusal::invalid(problem))
}
