//! Who may call, and as whom.

use std::{collections::HashMap, sync::Arc, time::Duration};

use asyncagent_asgi_local::{User, open_files};
use asyncagent_core::is_loopback;
use axum::{
    body::Body,
    extract::{Request, State},
    http::{HeaderMap, StatusCode, header, request::Parts, uri::Authority},
    middleware::Next,
    response::Response,
};
use constant_time_eq::constant_time_eq;
use futures::{StreamExt, future::BoxFuture};
use http_body_util::BodyExt;
use parking_lot::Mutex;
use secrecy::{ExposeSecret, SecretString};
use tower_http::cors::{AllowOrigin, CorsLayer};

use crate::{
    api::App,
    connections::stays,
    error::{Refusal, Result},
    intake::Intake,
};

type Identify = dyn Fn(Parts) -> BoxFuture<'static, Result<User, String>> + Send + Sync;

/// How long a feed may outlast its user's token.
const ASK_AGAIN: Duration = Duration::from_secs(60);

pub const NO_KEY: &str =
    "the API key is missing or wrong: send it as `x-api-key` or a bearer token";

#[derive(Default)]
pub struct Guard {
    pub api_key: Option<SecretString>,
    pub identify: Option<Box<Identify>>,
    pub hosts: Vec<String>,
    pub origins: Vec<String>,
    intake: Intake,
    /// For each user, something that each of their open streams and waits holds a clone of.
    staying: Mutex<HashMap<String, Arc<()>>>,
}

pub async fn check(
    State(state): State<Arc<(Guard, App)>>,
    request: Request,
    next: Next,
) -> Result<Response> {
    let (guard, app) = &*state;
    let (mut parts, body) = request.into_parts();
    let user = guard.admit(&parts).await?;
    let place = user
        .as_ref()
        .filter(|_| stays(parts.uri.path()))
        .map(|it| guard.place_for(it))
        .transpose()?;
    let of_feed = (user.is_some() && is_a_feed(parts.uri.path())).then(|| parts.clone());
    let server = user.map_or_else(|| app.server.clone(), |user| app.server.as_user(user));
    parts.extensions.insert(App { server, settings: app.settings.clone() });
    let mut request = Request::from_parts(parts, body);
    let _room = guard.intake.read(&mut request).await?;
    let mut response = next.run(request).await;
    if let Some(request) = of_feed.filter(|_| response.status().is_success()) {
        let barred = until_refused(state.clone(), request);
        response =
            response.map(|body| Body::from_stream(body.into_data_stream().take_until(barred)));
    }
    let Some(place) = place else { return Ok(response) };
    // The closure owns the place, so that lasts as long as the body does.
    Ok(response.map(|body| Body::new(body.map_err(move |error| (&place, error).1))))
}

/// Whether a request follows runs that are yet to be made, and so has no end of its own.
fn is_a_feed(path: &str) -> bool {
    matches!(path.trim_end_matches('/').rsplit('/').next(), Some("changes" | "events"))
}

async fn until_refused(state: Arc<(Guard, App)>, request: Parts) {
    loop {
        tokio::time::sleep(ASK_AGAIN).await;
        if state.0.admit(&request).await.is_err() {
            return;
        }
    }
}

/// It goes outside the guard, since a browser's first question carries no key.
pub fn cors(origins: &[String]) -> CorsLayer {
    let shown = ["content-location", "location", "retry-after", "x-pagination-next"];
    CorsLayer::very_permissive()
        .allow_origin(AllowOrigin::list(
            origins.iter().filter(|it| *it != "*").filter_map(|it| it.parse().ok()),
        ))
        .expose_headers(shown.map(header::HeaderName::from_static))
        .max_age(Duration::from_secs(600))
}

/// What a request has as `x-api-key`, and as a bearer token.
pub fn credentials(headers: &HeaderMap) -> impl Iterator<Item = &str> {
    let header = |name| headers.get(name)?.to_str().ok();
    let bearer = header("authorization").and_then(|value| value.split_once(' '));
    let token =
        bearer.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer")).map(|(_, it)| it.trim());
    header("x-api-key").into_iter().chain(token).filter(|it| !it.is_empty())
}

pub fn has_key(headers: &HeaderMap, key: &SecretString) -> bool {
    credentials(headers)
        .any(|offered| constant_time_eq(offered.as_bytes(), key.expose_secret().as_bytes()))
}

impl Guard {
    pub fn is_open(&self) -> bool {
        self.api_key.is_none() && self.identify.is_none()
    }

    /// `None` is the operator.
    async fn admit(&self, request: &Parts) -> Result<Option<User>> {
        let header =
            |name: &str| request.headers.get(name).map(|value| value.to_str().unwrap_or("?"));
        let host = header(header::HOST.as_str()).or(request.uri.authority().map(Authority::as_str));
        let forbid = |why| Err(Refusal::new(StatusCode::FORBIDDEN, why));
        if let Some(origin) = header("origin") {
            let same = origin
                .split_once("://")
                .zip(host)
                .is_some_and(|((_, origin), host)| origin.eq_ignore_ascii_case(host));
            if !same && !self.origins.iter().any(|allowed| allowed.eq_ignore_ascii_case(origin)) {
                return forbid("a page from another origin may not call this server");
            }
        }
        // Only this process can have put it there, as it does for a hosted graph's own calls.
        if let Some(user) = request.extensions.get::<User>() {
            return Ok(Some(user.clone()));
        }
        if self.is_open() {
            // A hostile page can point its own name at loopback, but can't hide that name.
            return match host.is_none_or(|host| self.is_allowed(host)) {
                true => Ok(None),
                false => {
                    forbid("without an API key, this server answers only to a loopback `Host`")
                }
            };
        }
        let is_operator = self.api_key.as_ref().is_some_and(|key| has_key(&request.headers, key));
        if is_operator || matches!(request.uri.path(), "/ok" | "/ready") {
            return Ok(None);
        }
        let user = match &self.identify {
            Some(identify) => identify(request.clone()).await,
            None => Err(NO_KEY.into()),
        };
        user.map(Some).map_err(|why| Refusal::new(StatusCode::UNAUTHORIZED, why))
    }

    fn is_allowed(&self, host: &str) -> bool {
        let Ok(authority) = host.parse::<Authority>() else { return false };
        let name = authority.host();
        is_loopback(name) || self.hosts.iter().any(|allowed| allowed.eq_ignore_ascii_case(name))
    }

    /// One user's streams must leave room for everyone else's.
    fn place_for(&self, user: &User) -> Result<Arc<()>> {
        let (mut staying, most) = (self.staying.lock(), open_files::for_clients() / 4);
        if staying.len() == staying.capacity() {
            staying.retain(|_, places| Arc::strong_count(places) > 1);
            let kept = staying.len();
            staying.reserve(kept);
        }
        let places = staying.entry(user.name().into()).or_default();
        let why = || format!("a user may have {most} streams and waits open at once: close some");
        (Arc::strong_count(places) <= most)
            .then(|| places.clone())
            .ok_or_else(|| Refusal::new(StatusCode::TOO_MANY_REQUESTS, why()))
    }
}
