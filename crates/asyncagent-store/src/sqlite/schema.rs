//! Opening a file: making sure that it is ours, and bringing its schema up to date.

use std::{path::Path, time::Duration};

use rusqlite::{Connection, ErrorCode, OpenFlags, TransactionBehavior, config::DbConfig};

use crate::damage::Result;

/// "asag", in the file's header.
const APPLICATION_ID: i32 = 0x6173_6167;
/// Step `n` takes the schema from version `n` to `n + 1`. A released step is never edited.
const MIGRATIONS: [&str; 2] = [include_str!("1.sql"), include_str!("2.sql")];

pub fn connect(path: &Path) -> Result<Connection> {
    let connection = Connection::open_with_flags(
        path,
        OpenFlags::SQLITE_OPEN_READ_WRITE | OpenFlags::SQLITE_OPEN_NO_MUTEX,
    )?;
    connection.busy_timeout(Duration::from_secs(10))?;
    connection.set_prepared_statement_cache_capacity(48);
    Ok(connection)
}

pub fn connect_reader(path: &Path) -> Result<Connection> {
    let connection = connect(path)?;
    // Every write empties its cache anyway.
    connection.pragma_update(None, "cache_size", -256)?;
    Ok(connection)
}

/// The schema's version, or why the file must be left alone. It changes nothing.
pub fn inspect(connection: &Connection) -> Result<usize> {
    const FOREIGN: &str =
        "it is not an asyncagent store, and was left untouched: choose another file";
    connection.set_db_config(DbConfig::SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, true)?;
    let header = connection.query_row(
        "SELECT application_id, user_version, (SELECT count(*) FROM sqlite_schema)
         FROM pragma_application_id, pragma_user_version",
        [],
        |row| <(i32, i64, i64)>::try_from(row),
    );
    let version = match header {
        Ok((0, 0, 0)) => 0,
        Ok((APPLICATION_ID, version, _)) => usize::try_from(version).map_err(|_| FOREIGN)?,
        Err(error) if error.sqlite_error_code() != Some(ErrorCode::NotADatabase) => {
            return Err(error.into());
        }
        _ => return Err(FOREIGN.into()),
    };
    if version > MIGRATIONS.len() {
        let newest = MIGRATIONS.len();
        return Err(format!(
            "it has format {version}, and this release reads up to {newest}: upgrade asyncagent"
        )
        .into());
    }
    Ok(version)
}

/// `is_alone` says that no other process has the file open, or can open it meanwhile.
pub fn prepare(connection: &mut Connection, is_alone: bool) -> Result<()> {
    let version = inspect(connection)?;
    if (1..MIGRATIONS.len()).contains(&version) {
        if !is_alone {
            return Err(format!("it has format {version}, and an older asyncagent is using it: stop that first, so that the file can be upgraded").into());
        }
        tracing::warn!(
            from = version,
            to = MIGRATIONS.len(),
            "the store's format is being upgraded"
        );
    }
    if version < MIGRATIONS.len() {
        migrate(connection, &MIGRATIONS)?;
    }
    connection.set_db_config(DbConfig::SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, false)?;
    connection.execute_batch(
        "PRAGMA journal_mode = WAL;
         PRAGMA synchronous = FULL;
         PRAGMA fullfsync = ON;
         PRAGMA temp_store = MEMORY;
         PRAGMA wal_autocheckpoint = 4000; PRAGMA journal_size_limit = 33554432;",
    )?;
    Ok(())
}

fn migrate(connection: &mut Connection, steps: &[&str]) -> Result<()> {
    let transaction = connection.transaction_with_behavior(TransactionBehavior::Immediate)?;
    let version: usize = transaction.pragma_query_value(None, "user_version", |row| row.get(0))?;
    steps.iter().skip(version).try_for_each(|step| transaction.execute_batch(step))?;
    transaction.pragma_update(None, "application_id", APPLICATION_ID)?;
    transaction.pragma_update(None, "user_version", steps.len())?;
    Ok(transaction.commit()?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn migrations_keep_rows_and_apply_whole_or_not_at_all() {
        let mut connection = Connection::open_in_memory().unwrap();
        migrate(&mut connection, &MIGRATIONS).unwrap();
        connection.execute("INSERT INTO messages VALUES (1, 'kept')", []).unwrap();

        let add = "ALTER TABLE messages ADD COLUMN later TEXT DEFAULT 'new'";
        migrate(&mut connection, &[&MIGRATIONS[..], &[add, "nonsense"]].concat()).unwrap_err();
        assert_eq!(inspect(&connection).unwrap(), MIGRATIONS.len());

        migrate(&mut connection, &[&MIGRATIONS[..], &[add]].concat()).unwrap();
        let row = connection
            .query_row("SELECT message || later FROM messages", [], |row| row.get::<_, String>(0));
        assert_eq!(row.unwrap(), "keptnew");
    }
}
