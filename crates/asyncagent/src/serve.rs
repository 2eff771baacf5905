use std::net::SocketAddr;

use anyhow::{Context, Result, bail};
use asyncagent_server::Api;
use tokio::net::{TcpListener, TcpSocket, lookup_host};

use crate::{agents, config::Config, deployment::Source, terminal};

pub const KEY_VARIABLE: &str = "ASYNCAGENT_API_KEY";

#[derive(clap::Args)]
pub struct Options {
    /// Any address but loopback needs the variable ASYNCAGENT_API_KEY.
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:2024")]
    listen: String,
    #[command(flatten)]
    source: Source,
}

pub async fn run(Options { listen, source }: Options) -> Result<()> {
    let config = Config::load(source.config_path(), None)?;
    let api_key = std::env::var(KEY_VARIABLE)
        .ok()
        .map(|key| key.trim().to_owned())
        .filter(|key| !key.is_empty());
    let address = lookup_host(&listen).await.ok().and_then(|mut addresses| addresses.next());
    let address = address
        .with_context(|| format!("`{listen}` is not an address: write it like 127.0.0.1:2024"))?;
    if api_key.is_none() && !address.ip().is_loopback() {
        bail!(
            "other machines can reach {address}: set {KEY_VARIABLE} to a long random key, or listen on 127.0.0.1"
        );
    }
    let listener = bind(address).with_context(|| {
        format!("{address} can't be listened on (choose another with --listen)")
    })?;
    let stop = terminal::stop_requested()?;

    let server = source.open(Some(&config)).await?;
    agents::register(&config, &server).await?;
    let mut api =
        Api::new(server.clone()).allow_private_webhooks(config.server.allow_private_webhooks);
    api = config.server.allow_origins.iter().fold(api, Api::allow_origin);
    api = api_key.into_iter().fold(api, Api::with_api_key);
    terminal::say(&format!(
        "Serving {} on http://{}",
        server.graph_ids().join(", "),
        listener.local_addr()?
    ));

    let serving = tokio::spawn(api.serve(listener));
    stop.await;
    server.shutdown().await;
    Ok(serving.await??)
}

/// Each client that waits or streams holds a connection, so the usual limits are too low.
fn bind(address: SocketAddr) -> std::io::Result<TcpListener> {
    let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    #[cfg(unix)]
    {
        use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
        let limit = getrlimit(Resource::Nofile);
        let wanted = limit.maximum.unwrap_or(u64::MAX).min(65_536);
        let _ = setrlimit(
            Resource::Nofile,
            Rlimit { current: limit.current.map(|now| now.max(wanted)), ..limit },
        );
        socket.set_reuseaddr(true)?;
    }
    socket.bind(address)?;
    socket.listen(4096)
}
