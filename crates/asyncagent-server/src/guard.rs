//! Who may call.

use asyncagent_core::is_loopback;
use axum::{
    extract::{Request, State},
    http::{StatusCode, header, uri::Authority},
    middleware::Next,
    response::Response,
};
use constant_time_eq::constant_time_eq;
use secrecy::ExposeSecret;
use tower_http::cors::{AllowOrigin, CorsLayer};

use crate::{
    Api,
    api::App,
    error::{Refusal, Result},
};

pub async fn check(State(app): State<App>, mut request: Request, next: Next) -> Result<Response> {
    admit(&app, &request)?;
    let _room = app.intake.read(&mut request).await?;
    Ok(next.run(request).await)
}

/// It goes outside the guard, since a browser's first question carries no key.
pub fn cors(origins: &[String]) -> CorsLayer {
    let shown = ["content-location", "location", "retry-after", "x-pagination-next"];
    CorsLayer::very_permissive()
        .allow_origin(AllowOrigin::list(
            origins.iter().filter(|it| *it != "*").filter_map(|it| it.parse().ok()),
        ))
        .expose_headers(shown.map(header::HeaderName::from_static))
        .max_age(std::time::Duration::from_secs(600))
}

fn admit(api: &Api, request: &Request) -> Result<()> {
    let header =
        |name: &str| request.headers().get(name).map(|value| value.to_str().unwrap_or("?"));
    let host = header(header::HOST.as_str()).or(request.uri().authority().map(Authority::as_str));

    if let Some(origin) = header("origin") {
        let same = origin
            .split_once("://")
            .zip(host)
            .is_some_and(|((_, origin), host)| origin.eq_ignore_ascii_case(host));
        if !same && !api.origins.iter().any(|allowed| allowed.eq_ignore_ascii_case(origin)) {
            return Err(Refusal::new(
                StatusCode::FORBIDDEN,
                "a page from another origin may not call this server",
            ));
        }
    }

    let Some(key) = &api.api_key else {
        // A hostile page can point its own name at loopback, but can't hide that name.
        return match host.is_none_or(|host| is_allowed(api, host)) {
            true => Ok(()),
            false => Err(Refusal::new(
                StatusCode::FORBIDDEN,
                "without an API key, this server answers only to a loopback `Host`",
            )),
        };
    };
    let bearer = header("authorization")
        .and_then(|value| value.split_once(' '))
        .filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"));
    let mut offered = header("x-api-key").into_iter().chain(bearer.map(|(_, token)| token.trim()));
    let is_key = |offered: &str| {
        !offered.is_empty() && constant_time_eq(offered.as_bytes(), key.expose_secret().as_bytes())
    };
    match offered.any(is_key) || matches!(request.uri().path(), "/ok" | "/ready") {
        true => Ok(()),
        false => Err(Refusal::new(
            StatusCode::UNAUTHORIZED,
            "the API key is missing or wrong: send it as `x-api-key` or a bearer token",
        )),
    }
}

fn is_allowed(api: &Api, host: &str) -> bool {
    let Ok(authority) = host.parse::<Authority>() else { return false };
    let name = authority.host();
    is_loopback(name) || api.hosts.iter().any(|allowed| allowed.eq_ignore_ascii_case(name))
}
