//! Connections, and the schema. No error here quotes the URL.

use std::{sync::Arc, time::Duration};

use asyncagent_core::Uuid;
use deadpool_postgres::{ClientWrapper, Hook, HookError, Manager, Object, Pool, Runtime};
use percent_encoding::percent_decode_str;
use serde::de::DeserializeOwned;
use tokio_postgres::{Config, Row, error::SqlState, types::ToSql};
use tokio_postgres_rustls::MakeRustlsConnect;

use super::tls;
use crate::damage::{Result, Source};

/// Step `n` takes the schema from version `n` to `n + 1`. A released step is never edited.
const MIGRATIONS: [&str; 2] = [include_str!("1.sql"), include_str!("2.sql")];
const READERS: usize = 7;
const PATIENCE: Duration = Duration::from_secs(5);

pub type Params<'a> = &'a [&'a (dyn ToSql + Sync)];

/// Text as an index key. An index entry has a size limit, so long text is hashed.
pub fn key(text: &str) -> Vec<u8> {
    match text.len() {
        ..=256 => text.into(),
        _ => [&[0xff][..], Uuid::new_v5(&Uuid::nil(), text.as_bytes()).as_bytes()].concat(),
    }
}

pub async fn query(client: &Object, sql: &str, params: Params<'_>) -> Result<Vec<Row>> {
    Ok(client.query(&client.prepare_cached(sql).await?, params).await?)
}

/// Splits a URL at its `?`. As in libpq, one in the password doesn't count.
fn split_options(url: &str) -> (&str, &str) {
    let authority = url.find("://").map_or(0, |scheme| scheme + 3);
    let credentials = url[authority..].split('/').next().and_then(|rest| rest.find('@'));
    let host = authority + credentials.unwrap_or(0);
    url[host..].find('?').map_or((url, ""), |mark| (&url[..host + mark], &url[host + mark + 1..]))
}

pub struct Database {
    readers: Pool,
    /// Its own connection, so that slow searches can't hold up a commit.
    writer: Pool,
    pub config: Config,
    pub tls: MakeRustlsConnect,
}

impl Database {
    pub fn new(url: &str, lease: Duration) -> Result<Self> {
        let (address, options) = split_options(url);
        let (ours, theirs): (Vec<_>, Vec<_>) = options.split('&').partition(|option| {
            option.starts_with("sslmode=") || option.starts_with("sslrootcert=")
        });
        let setting = |name: &str, variable| {
            let given = ours.iter().rev().find_map(|option| option.strip_prefix(name));
            given
                .map(|value| percent_decode_str(value).decode_utf8_lossy().into_owned())
                .or_else(|| std::env::var(variable).ok())
        };
        let (mode, tls) = tls::connector(
            setting("sslmode=", "PGSSLMODE").as_deref(),
            setting("sslrootcert=", "PGSSLROOTCERT").as_deref(),
        )?;

        const BAD_URL: &str = "the URL isn't valid: write it as postgresql://USER:PASSWORD@HOST:PORT/DATABASE, with any of / ? # @ in the password percent-encoded";
        let mut config: Config =
            format!("{address}?{}", theirs.join("&")).parse().map_err(|_| BAD_URL)?;
        // Part of a password would otherwise be taken for a host or a database, and be shown as one.
        if address.matches('@').count() > 1
            || config.get_dbname().is_some_and(|name| name.contains('@'))
        {
            return Err(BAD_URL.into());
        }
        if let Some(password) =
            std::env::var("PGPASSWORD").ok().filter(|_| config.get_password().is_none())
        {
            config.password(password);
        }
        config
            .ssl_mode(mode)
            .keepalives_idle(PATIENCE)
            .keepalives_interval(PATIENCE)
            .tcp_user_timeout(PATIENCE * 3);
        // A node that is paused inside a transaction must let go of its locks before its lease ends,
        // also if it stopped reading a reply. Poolers refuse these as options of the connection.
        // And a plan that was cached while a table was small would go on reading all of it.
        let limit = (lease / 2).as_millis();
        let settings: Arc<str> = format!(
            "SET idle_in_transaction_session_timeout = {limit}; SET tcp_user_timeout = {limit}; SET jit = off; SET enable_seqscan = off"
        ).into();
        let pool = |size| {
            let settings = settings.clone();
            let configure = Hook::async_fn(move |client: &mut ClientWrapper, _| {
                let settings = settings.clone();
                Box::pin(async move {
                    client.batch_execute(&settings).await.map_err(HookError::Backend)
                })
            });
            let builder =
                Pool::builder(Manager::new(config.clone(), tls.clone())).post_create(configure);
            let builder = builder.max_size(size).runtime(Runtime::Tokio1);
            builder.create_timeout(Some(PATIENCE)).wait_timeout(Some(PATIENCE * 2)).build()
        };
        Ok(Self { readers: pool(READERS)?, writer: pool(1)?, config, tls })
    }

    pub async fn client(&self) -> Result<Object> {
        Ok(self.readers.get().await?)
    }

    pub async fn writer(&self) -> Result<Object> {
        Ok(self.writer.get().await?)
    }

    pub async fn query(&self, sql: &str, params: Params<'_>) -> Result<Vec<Row>> {
        query(&self.client().await?, sql, params).await
    }

    /// The JSON in each row's first column.
    pub async fn values<T: DeserializeOwned>(
        &self,
        sql: &str,
        params: Params<'_>,
        source: Source<'_>,
    ) -> Result<Vec<T>> {
        let parse = |row: &Row| source.parse(row.try_get::<_, &str>(0)?.as_bytes());
        self.query(sql, params).await?.iter().map(parse).collect()
    }

    /// Nodes of an older release may be writing, and take their locks in another order.
    pub async fn migrate(&self) -> Result<()> {
        loop {
            let outcome = self.try_to_migrate().await;
            let code = outcome
                .as_ref()
                .err()
                .and_then(|error| error.downcast_ref::<tokio_postgres::Error>()?.code());
            if code != Some(&SqlState::T_R_DEADLOCK_DETECTED) {
                return outcome;
            }
        }
    }

    async fn try_to_migrate(&self) -> Result<()> {
        let mut client = self.client().await?;
        let transaction = client.transaction().await?;
        // Nodes that start together take turns.
        let prepare = "SELECT pg_advisory_xact_lock(1634951527, 0); CREATE TABLE IF NOT EXISTS asyncagent_versions (version integer PRIMARY KEY)";
        transaction.batch_execute(prepare).await?;
        let version: i32 = transaction
            .query_one("SELECT coalesce(max(version), 0) FROM asyncagent_versions", &[])
            .await?
            .get(0);
        let steps = MIGRATIONS.get(version as usize..).ok_or_else(|| {
            format!(
                "it has format {version}, and this release reads up to {}: upgrade asyncagent",
                MIGRATIONS.len()
            )
        })?;
        if version > 0 && !steps.is_empty() {
            tracing::warn!(
                from = version,
                to = MIGRATIONS.len(),
                "the store's format is being upgraded"
            );
        }
        for (next, step) in (version + 1..).zip(steps) {
            transaction
                .batch_execute(&format!("{step} INSERT INTO asyncagent_versions VALUES ({next})"))
                .await?;
        }
        Ok(transaction.commit().await?)
    }

    pub fn close(&self) {
        self.readers.close();
        self.writer.close();
    }
}
