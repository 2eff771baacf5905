//! What both SQL stores owe their users: old formats, damage that stays local, and flat costs.

#[path = "../common/mod.rs"]
mod common;
mod damage;
mod growth;
mod steering;
mod upgrade;
mod work;

use std::{path::PathBuf, time::Duration};

use asyncagent_asgi_local::{Server, ServerBuilder};
use asyncagent_store::{PostgresStore, SqliteStore};
use tokio_postgres::SimpleQueryMessage;

/// Makes a test of each store from a function that takes a [`Place`].
macro_rules! on_both_stores {
    ($test:ident) => {
        mod $test {
            #[tokio::test(flavor = "multi_thread")]
            async fn on_sqlite() {
                super::$test(crate::Place::file()).await;
            }

            #[tokio::test(flavor = "multi_thread")]
            #[ignore = "needs PostgreSQL: cargo xtask test"]
            async fn on_postgres() {
                super::$test(crate::Place::database().await).await;
            }
        }
    };
}
use on_both_stores;

enum Place {
    File(PathBuf, #[expect(dead_code, reason = "dropping it deletes the file")] tempfile::TempDir),
    Database(String),
}

impl Place {
    fn file() -> Self {
        let folder = tempfile::tempdir().unwrap();
        Self::File(folder.path().join("store.db"), folder)
    }

    async fn database() -> Self {
        Self::Database(common::new_database().await)
    }

    /// As `--store` takes it.
    fn name(&self) -> &str {
        match self {
            Self::File(path, _) => path.to_str().unwrap(),
            Self::Database(url) => url,
        }
    }

    /// The first of two texts for SQLite, and the second for PostgreSQL.
    fn pick<'a>(&self, sqlite: &'a str, postgres: &'a str) -> &'a str {
        if matches!(self, Self::File(..)) { sqlite } else { postgres }
    }

    async fn open_with(&self, builder: ServerBuilder) -> Server {
        let builder = match self {
            Self::File(path, _) => builder.store(SqliteStore::open(path).await.unwrap()),
            Self::Database(url) => builder
                .store(PostgresStore::open_with_lease(url, Duration::from_secs(2)).await.unwrap()),
        };
        builder.start().await.unwrap()
    }

    async fn open(&self) -> Server {
        self.open_with(Server::builder()).await
    }

    async fn try_execute(
        url: &str,
        sql: &str,
    ) -> Result<Vec<SimpleQueryMessage>, tokio_postgres::Error> {
        let (client, connection) = tokio_postgres::connect(url, tokio_postgres::NoTls).await?;
        tokio::spawn(connection);
        client.simple_query(sql).await
    }

    async fn execute(&self, sql: &str) {
        match self {
            Self::File(path, _) => {
                rusqlite::Connection::open(path).unwrap().execute_batch(sql).unwrap()
            }
            Self::Database(url) => drop(Self::try_execute(url, sql).await.unwrap()),
        }
    }

    /// `@` stands for the prefix of our tables' names.
    async fn number(&self, sql: &str) -> i64 {
        let sql = &sql.replace('@', self.pick("", "asyncagent_"));
        match self {
            Self::File(path, _) => rusqlite::Connection::open(path)
                .unwrap()
                .query_row(sql, [], |row| row.get(0))
                .unwrap(),
            Self::Database(url) => {
                let number = |message: &SimpleQueryMessage| match message {
                    SimpleQueryMessage::Row(row) => row.get(0)?.parse().ok(),
                    _ => None,
                };
                Self::try_execute(url, sql).await.unwrap().iter().find_map(number).unwrap()
            }
        }
    }
}
