//! From a configuration to a running server.

use std::{
    fs,
    path::{Path, PathBuf},
};

use anyhow::{Result, bail};
use asyncagent_asgi_local::Server;
use asyncagent_core::Uuid;
use asyncagent_http::Webhooks;
use asyncagent_store::{PostgresStore, SqliteStore};

use crate::{
    config::{Config, DEFAULT_FILE},
    telemetry,
};

#[derive(clap::Args)]
pub struct Source {
    /// The configuration, or a langgraph.json. [default: asyncagent.toml]
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Where threads are kept. [default: SQLite, under .asyncagent/ beside the configuration]
    #[arg(
        long,
        value_name = "memory|FILE|postgresql://…",
        env = "ASYNCAGENT_STORE",
        hide_env_values = true
    )]
    store: Option<PathBuf>,
}

impl Source {
    pub fn config_path(&self) -> &Path {
        self.config.as_deref().unwrap_or(Path::new(DEFAULT_FILE))
    }

    /// Whether a file was named, or the default one exists.
    pub fn has_config(&self) -> bool {
        self.config.is_some() || self.config_path().exists()
    }

    pub fn is_durable(&self) -> bool {
        self.store.as_deref() != Some(Path::new("memory"))
    }

    /// Where this machine's processes keep something about the store.
    pub fn beside(&self, what: &str) -> Result<PathBuf> {
        let mut name = match self.store.as_deref().map(Place::of).transpose()? {
            Some(Place::File(path)) => path.canonicalize()?.into_os_string(),
            _ => self.default_file()?.into_os_string(),
        };
        name.push(format!("-{what}"));
        Ok(name.into())
    }

    /// A file name that stands for `name` on this store. Databases share one folder.
    pub fn mark(&self, name: &str) -> String {
        let url = match self.store.as_deref().map(Place::of) {
            Some(Ok(Place::Postgres(url))) => url.rsplit('@').next(),
            _ => None,
        };
        Uuid::new_v5(&Uuid::nil(), format!("{url:?} {name}").as_bytes()).to_string()
    }

    fn default_file(&self) -> Result<PathBuf> {
        let folder = self.config_path().with_file_name(".asyncagent");
        if !folder.exists() {
            fs::create_dir_all(&folder)?;
            fs::write(folder.join(".gitignore"), "*\n")?;
        }
        Ok(folder.canonicalize()?.join("store.db"))
    }

    /// A server that hosts no graphs yet. Without a configuration it sends no webhooks either.
    pub async fn open(&self, config: Option<&Config>) -> Result<Server> {
        let mut builder = Server::builder();
        if telemetry::is_tracing() {
            builder = builder.on_run_span(telemetry::continue_trace);
        }
        if let Some(config) = config {
            builder = builder.webhooks(Webhooks::default());
            if let Some(limit) = config.limits.max_concurrent {
                builder = builder.max_concurrent(limit.get());
            }
            if let Some(tokens) = config.limits.tree_token_budget {
                builder = builder.tree_token_budget(tokens);
            }
            if let Some(limit) = config.limits.max_tasks_per_user {
                builder = builder.max_tasks_per_user(limit);
            }
            if let Some(limit) = config.limits.max_queued {
                builder = builder.max_queued(limit);
            }
        }
        let lease = config.and_then(|config| config.server.lease).unwrap_or(PostgresStore::LEASE);
        builder = match self.store.as_deref().map(Place::of).transpose()? {
            Some(Place::Memory) => builder,
            Some(Place::Postgres(url)) => {
                builder.store(PostgresStore::open_with_lease(url, lease).await?)
            }
            Some(Place::File(path)) => builder.store(SqliteStore::open(path).await?),
            None => builder.store(SqliteStore::open(self.default_file()?).await?),
        };
        Ok(builder.start().await?)
    }
}

enum Place<'a> {
    Memory,
    File(&'a Path),
    Postgres(&'a str),
}

impl<'a> Place<'a> {
    fn of(store: &'a Path) -> Result<Self> {
        Ok(match store.to_str().unwrap_or_default() {
            "memory" => Self::Memory,
            url if url.starts_with("postgresql://") || url.starts_with("postgres://") => {
                Self::Postgres(url)
            }
            // The value isn't repeated, since it may hold a password.
            url if url.contains("://") || url.contains("password=") => {
                bail!("a store is `memory`, a file or a `postgresql://` URL")
            }
            _ => Self::File(store),
        })
    }
}

pub async fn copy_store(from: &Path, to: &Path) -> Result<usize> {
    let (Place::File(file), Place::Postgres(url)) = (Place::of(from)?, Place::of(to)?) else {
        bail!("this copies a SQLite file to a `postgresql://` URL");
    };
    if !file.exists() {
        bail!("there is no file {}", file.display());
    }
    Ok(asyncagent_store::copy(&SqliteStore::open(file).await?, &PostgresStore::open(url).await?)
        .await?)
}
