use std::{io, sync::Arc};

use asyncagent_asgi_local::{Server, User};
use axum::{
    Router,
    extract::FromRequestParts,
    http::{StatusCode, request::Parts},
    middleware,
};
use futures::FutureExt;
use tokio::net::TcpListener;

use crate::{
    Accounts, connections,
    error::Refusal,
    guard::{self, Guard},
    page, routes,
};

/// The HTTP interface of a [`Server`].
#[must_use]
pub struct Api {
    server: Server,
    guard: Guard,
    settings: Settings,
    page: bool,
}

#[derive(Default)]
pub(crate) struct Settings {
    pub private_webhooks: bool,

    pub is_open: bool,
    pub metrics: Option<Box<dyn Fn() -> String + Send + Sync>>,
}

/// All that a route is given. Only the guard makes one, so no route can reach past its caller.
#[derive(Clone)]
pub(crate) struct App {
    /// As the caller sees it.
    pub server: Server,
    pub settings: Arc<Settings>,
}

impl<S: Sync> FromRequestParts<S> for App {
    type Rejection = StatusCode;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self, StatusCode> {
        parts.extensions.remove().ok_or(StatusCode::INTERNAL_SERVER_ERROR)
    }
}

impl Api {
    /// The safe defaults: loopback only, no other origins, and no private webhooks.
    pub fn new(server: Server) -> Self {
        Self { server, guard: Guard::default(), settings: Settings::default(), page: false }
    }

    /// Requires this key, as `x-api-key` or a bearer token, and answers under any host name. With
    /// [users](Self::with_users), it is the operator's.
    pub fn with_api_key(mut self, key: impl Into<String>) -> Self {
        self.guard.api_key = Some(key.into().into());
        self
    }

    /// Has `identify` say who each request is from, or why it is refused with a 401. Every route then
    /// shows only that user's threads. It answers under any host name.
    pub fn with_users<F>(mut self, identify: impl Fn(Parts) -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output = Result<User, String>> + Send + 'static,
    {
        self.guard.identify = Some(Box::new(move |parts| identify(parts).boxed()));
        self
    }

    /// Knows [users](Self::with_users) by their keys and tokens.
    pub fn with_accounts(self, accounts: Accounts) -> Self {
        let accounts = Arc::new(accounts);
        self.with_users(move |parts| accounts.clone().identify(parts))
    }

    /// Answers under this host name with no key. Whoever gets through is the operator.
    pub fn allow_host(mut self, name: impl Into<String>) -> Self {
        self.guard.hosts.push(name.into());
        self
    }

    /// Answers pages from this origin, such as `https://app.example.com`, with the headers of CORS.
    /// There is no wildcard.
    pub fn allow_origin(mut self, origin: impl Into<String>) -> Self {
        self.guard.origins.push(origin.into().trim_end_matches('/').to_lowercase());
        self
    }

    /// Lets the webhook of a run that is created over HTTP lead to a private or loopback address.
    pub fn allow_private_webhooks(mut self, allow: bool) -> Self {
        self.settings.private_webhooks = allow;
        self
    }

    /// Adds the page that shows and steers tasks, at `/`.
    pub fn with_page(self) -> Self {
        Self { page: true, ..self }
    }

    /// Adds `/metrics`. `render` gives what your `metrics` recorder has, in Prometheus' format.
    pub fn with_metrics(mut self, render: impl Fn() -> String + Send + Sync + 'static) -> Self {
        self.settings.metrics = Some(Box::new(render));
        self
    }

    /// The path of every route but the page's files, with its parameters in braces.
    #[doc(hidden)]
    pub fn paths(&self) -> Vec<String> {
        routes::table(&self.settings).into_iter().map(|(path, _)| path).collect()
    }

    /// Every route, with its guards and limits.
    pub fn router(self) -> Router {
        let Self { server, guard, mut settings, page } = self;
        settings.is_open = guard.is_open();
        let cors = (!guard.origins.is_empty()).then(|| guard::cors(&guard.origins));
        let api = routes::router(&settings);
        let state = Arc::new((guard, App { server, settings: settings.into() }));
        let api = api.layer(middleware::from_fn_with_state(state, guard::check));
        cors.into_iter().fold(api, Router::layer).merge(if page {
            page::routes()
        } else {
            Router::new()
        })
    }

    /// Serves until the [`Server`] is shut down or fails. Without a key or users, the listener must be on loopback.
    pub async fn serve(self, listener: TcpListener) -> io::Result<()> {
        let address = listener.local_addr()?;
        if self.guard.is_open() && !address.ip().is_loopback() {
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
