//! From a configuration to a running server.

use std::{
    fs,
    path::{Path, PathBuf},
};

use anyhow::{Result, bail};
use asyncagent_asgi_local::Server;
use asyncagent_http::Webhooks;
use asyncagent_store::SqliteStore;

use crate::config::{Config, DEFAULT_FILE};

#[derive(clap::Args)]
pub struct Source {
    /// The configuration. [default: asyncagent.toml]
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Where threads are kept. [default: SQLite, under .asyncagent/ beside the configuration]
    #[arg(long, value_name = "memory|FILE")]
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

    pub fn store_path(&self) -> Result<PathBuf> {
        match &self.store {
            // The value isn't repeated, since a URL may hold a password.
            Some(store) if store.to_string_lossy().contains("://") => {
                bail!("`--store` takes `memory` or a file, not a URL")
            }
            Some(path) => Ok(path.clone()),
            None => {
                let folder = self.config_path().with_file_name(".asyncagent");
                if !folder.exists() {
                    fs::create_dir_all(&folder)?;
                    fs::write(folder.join(".gitignore"), "*\n")?;
                }
                Ok(folder.join("store.db"))
            }
        }
    }

    /// A server that hosts no graphs yet. Without a configuration it sends no webhooks either.
    pub async fn open(&self, config: Option<&Config>) -> Result<Server> {
        let mut builder = Server::builder();
        if let Some(config) = config {
            builder = builder.webhooks(Webhooks::default());
            if let Some(limit) = config.limits.max_running {
                builder = builder.max_running(limit.get());
            }
            if let Some(limit) = config.limits.max_queued {
                builder = builder.max_queued(limit);
            }
        }
        if self.is_durable() {
            builder = builder.store(SqliteStore::open(self.store_path()?).await?);
        }
        Ok(builder.start().await?)
    }
}
