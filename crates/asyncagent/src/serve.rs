use std::{io, net::SocketAddr};

use anyhow::{Context, Result, bail};
use asyncagent_server::{Accounts, Api, Jwt, User};
use metrics_exporter_prometheus::PrometheusHandle;
use tokio::{
    net::{TcpListener, TcpSocket, lookup_host},
    task::JoinHandle,
};

use crate::{
    agents,
    config::{Config, variable},
    deployment::Source,
    sharing, telemetry, terminal,
};

pub const KEY_VARIABLE: &str = "ASYNCAGENT_API_KEY";

#[derive(clap::Args)]
pub struct Options {
    #[command(flatten)]
    listen: Listen,
    #[command(flatten)]
    source: Source,
}

#[derive(clap::Args)]
pub struct Listen {
    /// Any address but loopback needs the variable ASYNCAGENT_API_KEY, or users.
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:2024")]
    listen: String,
}

/// An address that is ours, before anything is started for it.
pub struct Door {
    listener: TcpListener,
    api_key: Option<String>,
    metrics: PrometheusHandle,
}

impl Listen {
    pub async fn bind(self, has_users: bool) -> Result<Door> {
        let (listen, api_key) = (self.listen, variable(KEY_VARIABLE));
        let address = lookup_host(&listen).await.ok().and_then(|mut addresses| addresses.next());
        let address = address.with_context(|| {
            format!("`{listen}` is not an address: write it like 127.0.0.1:2024")
        })?;
        if api_key.as_deref().is_some_and(|key| !can_be_sent(key)) {
            bail!("{KEY_VARIABLE} {UNSENDABLE}");
        }
        if api_key.is_none() && !has_users && !address.ip().is_loopback() {
            bail!(
                "other machines can reach {address}: set {KEY_VARIABLE} to a long random key, or listen on 127.0.0.1"
            );
        }
        let listener = bind(address).with_context(|| {
            format!("{address} can't be listened on (choose another with --listen)")
        })?;
        Ok(Door { listener, api_key, metrics: telemetry::metrics()? })
    }
}

impl Door {
    pub fn url(&self) -> Result<String> {
        Ok(format!("http://{}", self.listener.local_addr()?))
    }

    /// Serves, in the background, until the server is shut down.
    pub fn open(self, api: Api) -> JoinHandle<io::Result<()>> {
        let Self { listener, api_key, metrics } = self;
        let api = api.with_page().with_metrics(move || metrics.render());
        tokio::spawn(api_key.into_iter().fold(api, Api::with_api_key).serve(listener))
    }
}

const UNSENDABLE: &str = "must be printable ASCII, since it is sent in a header";

fn can_be_sent(key: &str) -> bool {
    !key.is_empty() && key.bytes().all(|byte| byte.is_ascii_graphic() || byte == b' ')
}

fn accounts(config: &Config) -> Result<Option<Accounts>> {
    let (mut accounts, mut taken) = (Accounts::default(), Vec::from_iter(variable(KEY_VARIABLE)));
    for (name, key) in config.user_keys()? {
        let (mistake, key) = (|problem| config.mistake(&["server", "keys", name], problem), key);
        if !can_be_sent(&key) {
            return Err(mistake(format!("the key of `{name}` can't be empty, and {UNSENDABLE}")));
        }
        if taken.contains(&key) {
            return Err(mistake(format!(
                "the key of `{name}` is also another user's, or the operator's"
            )));
        }
        accounts = accounts.with_key(User::new(name).map_err(mistake)?, &key);
        taken.push(key);
    }
    if let Some(given) = &config.server.jwt {
        let jwt = Jwt::new(&given.issuer, &given.audience, &given.jwks_url);
        accounts = accounts.with_jwt(
            jwt.map_err(|problem| config.mistake(&["server", "jwt", "jwks_url"], problem))?,
        );
    }
    // A table whose last user was taken out lets nobody in.
    Ok((config.server.keys.is_some() || config.server.jwt.is_some()).then_some(accounts))
}

pub async fn run(Options { listen, source }: Options) -> Result<()> {
    let config = Config::load(source.config_path(), None)?;
    let accounts = accounts(&config)?;
    let (door, stop) = (listen.bind(accounts.is_some()).await?, terminal::stop_requested()?);
    let server = source.open(Some(&config)).await?;
    agents::register(&config, &server).await?;
    let served = sharing::announce(&source, &config);

    let api = Api::new(server.clone()).allow_private_webhooks(config.server.allow_private_webhooks);
    let api = accounts.into_iter().fold(api, Api::with_accounts);
    terminal::say(&format!("Serving {} on {}", server.graph_ids().join(", "), door.url()?));
    let serving = door.open(config.server.allow_origins.iter().fold(api, Api::allow_origin));
    tokio::select! {
    () = stop => {}
    () = server.stopping() => {}
    }
    drop(served);
    server.shutdown().await;
    Ok(serving.await??)
}

fn bind(address: SocketAddr) -> io::Result<TcpListener> {
    let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    #[cfg(unix)]
    socket.set_reuseaddr(true)?;
    socket.bind(address)?;
    socket.listen(4096)
}
