use std::{io, sync::Arc};

use asyncagent_asgi_local::Server;
use axum::{Router, middleware, routing::get};
use secrecy::SecretString;
use tokio::net::TcpListener;

use crate::{connections, error::Refusal, guard, intake::Intake, page, routes};

/// The HTTP interface of a [`Server`].
#[must_use]
pub struct Api {
    pub(crate) server: Server,
    pub(crate) api_key: Option<SecretString>,
    pub(crate) hosts: Vec<String>,
    pub(crate) origins: Vec<String>,
    pub(crate) private_webhooks: bool,
    pub(crate) metrics: Option<Box<dyn Fn() -> String + Send + Sync>>,
    pub(crate) intake: Intake,
    page: bool,
}

pub(crate) type App = Arc<Api>;

impl Api {
    /// The safe defaults: loopback only, no other origins, and no private webhooks.
    pub fn new(server: Server) -> Self {
        Self {
            server,
            api_key: None,
            hosts: Vec::new(),
            origins: Vec::new(),
            private_webhooks: false,
            metrics: None,
            intake: Intake::default(),
            page: false,
        }
    }

    /// Requires this key, as `x-api-key` or a bearer token, and answers under any host name.
    pub fn with_api_key(self, key: impl Into<String>) -> Self {
        Self { api_key: Some(key.into().into()), ..self }
    }

    /// Answers under this host name with no key, for an app that does its own authentication.
    pub fn allow_host(mut self, name: impl Into<String>) -> Self {
        self.hosts.push(name.into());
        self
    }

    /// Answers pages from this origin, such as `https://app.example.com`, with the headers of CORS.
    pub fn allow_origin(mut self, origin: impl Into<String>) -> Self {
        self.origins.push(origin.into().trim_end_matches('/').to_lowercase());
        self
    }

    /// Lets the webhook of a run that is created over HTTP lead to a private or loopback address.
    pub fn allow_private_webhooks(self, allow: bool) -> Self {
        Self { private_webhooks: allow, ..self }
    }

    /// Adds the page that shows and steers tasks, at `/`.
    pub fn with_page(self) -> Self {
        Self { page: true, ..self }
    }

    /// Adds `/metrics`. `render` gives what your `metrics` recorder has, in Prometheus' format.
    pub fn with_metrics(self, render: impl Fn() -> String + Send + Sync + 'static) -> Self {
        Self { metrics: Some(Box::new(render)), ..self }
    }

    /// Every route, with its guards and limits.
    pub fn router(self) -> Router {
        let (app, mut api) = (Arc::new(self), routes::all());
        if app.metrics.is_some() {
            api = api.route("/metrics", get(routes::metrics));
        }
        let page = if app.page { page::routes() } else { Router::new() };
        api = api.layer(middleware::from_fn_with_state(app.clone(), guard::check));
        if !app.origins.is_empty() {
            api = api.layer(guard::cors(&app.origins));
        }
        api.with_state(app).merge(page)
    }

    /// Serves until the [`Server`] is shut down or fails. Without a key, the listener must be on loopback.
    pub async fn serve(self, listener: TcpListener) -> io::Result<()> {
        let address = listener.local_addr()?;
        if self.api_key.is_none() && !address.ip().is_loopback() {
            return Err(io::Error::other(format!(
                "{address} can be reached from other machines, which needs an API key"
            )));
        }
        let server = self.server.clone();
        // Only here, since a router with a fallback can't be merged into an app that has one.
        let router =
            self.router().fallback(async || Refusal::not_found("this server has no such route"));
        // Giving it its state has each route made once, and not for each request.
        connections::serve(listener, router.with_state(()), server.stopping()).await;
        server
            .failure()
            .map_or(Ok(()), |task| Err(io::Error::other(format!("the engine's {task} has died"))))
    }
}
