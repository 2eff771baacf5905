//! Which credentials go to which server.

use asyncagent_core::{AsyncSubAgent, Headers, SpecError, hide_secrets};
use reqwest::header::{HeaderMap, HeaderName, HeaderValue};
use url::Url;

const KEY_VARIABLES: [&str; 3] = ["LANGGRAPH_API_KEY", "LANGSMITH_API_KEY", "LANGCHAIN_API_KEY"];

/// The hosted platform's deployments are under `us.`, `eu.`, `apac.` and `aws.us.` of this.
const PLATFORM: &str = ".langgraph.app";

pub const HOW_TO_AUTHENTICATE: &str = "Give the subagent `headers` to authenticate. The platform key from the \
    environment goes only to https://*.langgraph.app, unless the subagent sets `platform_key = true`.";

/// Headers as they are sent, marked so that `Debug` hides them; or what is wrong with one.
pub fn header_map(headers: &Headers) -> Result<HeaderMap, String> {
    let mut map = HeaderMap::new();
    for (name, value) in headers.expose()? {
        let unusable = || format!("`{name}` can't be sent as a header");
        let mut value = HeaderValue::from_str(value).map_err(|_| unusable())?;
        value.set_sensitive(true);
        map.try_insert(HeaderName::try_from(&name).map_err(|_| unusable())?, value)
            .map_err(|_| unusable())?;
    }
    Ok(map)
}

/// The subagent's own headers and, where it belongs, the platform key.
pub fn headers(
    spec: &AsyncSubAgent,
    url: &Url,
    env: impl Fn(&str) -> Option<String>,
) -> Result<HeaderMap, SpecError> {
    let mut headers =
        header_map(&spec.headers).map_err(|problem| spec.invalid("headers", problem))?;
    let https = url.scheme() == "https";
    let on_platform = https && url.domain().is_some_and(|domain| domain.ends_with(PLATFORM));
    if !spec.platform_key.unwrap_or(on_platform) || headers.contains_key("x-api-key") {
        return Ok(headers);
    }
    if !https && !is_loopback(url) {
        return Err(
            spec.invalid("platform_key", "the key would travel in the clear: use an `https` URL")
        );
    }
    let keys = KEY_VARIABLES
        .iter()
        .filter_map(|name| Some((name, env(name)?.trim().trim_matches(['"', '\'']).to_owned())));
    match keys.into_iter().find(|(_, key)| !key.is_empty()) {
        Some((name, key)) => {
            let unusable = |_| {
                spec.invalid(
                    "platform_key",
                    format!("{name} has a control character: set it again"),
                )
            };
            let mut key = HeaderValue::from_str(&key).map_err(unusable)?;
            key.set_sensitive(true);
            headers.insert("x-api-key", key);
            headers.entry("x-auth-scheme").or_insert(HeaderValue::from_static("langsmith"));
            Ok(headers)
        }
        None if spec.platform_key.is_some() => Err(spec.invalid(
            "platform_key",
            format!("there is no key: set one of {}", KEY_VARIABLES.join(", ")),
        )),
        None => Ok(headers),
    }
}

pub fn is_loopback(url: &Url) -> bool {
    url.host_str().is_some_and(asyncagent_core::is_loopback)
}

/// Removes our credentials from an error body.
pub fn scrub(text: String, headers: &HeaderMap) -> String {
    let secrets = headers.values().filter(|value| value.is_sensitive());
    hide_secrets(text, secrets.filter_map(|value| value.to_str().ok()))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn key_sent(
        url: &str,
        platform_key: Option<bool>,
        set: &[&str],
    ) -> Result<Option<String>, SpecError> {
        let mut spec = AsyncSubAgent::new("a", "b", "c").with_url(url);
        spec.platform_key = platform_key;
        let headers = headers(&spec, &url.parse().unwrap(), |name| {
            set.contains(&name).then(|| name.to_lowercase())
        })?;
        assert_eq!(headers.contains_key("x-api-key"), headers.contains_key("x-auth-scheme"));
        Ok(headers.get("x-api-key").map(|key| key.to_str().unwrap().to_owned()))
    }

    #[test]
    fn the_platform_key_goes_only_to_the_platform_over_https() {
        for (url, sent) in [
            ("https://mine.us.langgraph.app", true),
            ("https://mine.aws.us.langgraph.app/prefix", true),
            ("http://mine.us.langgraph.app", false),
            ("https://notlanggraph.app", false),
            ("https://us.langgraph.app.example.com", false),
            ("https://example.com/.langgraph.app", false),
            ("http://localhost:2024", false),
        ] {
            assert_eq!(key_sent(url, None, &KEY_VARIABLES).unwrap().is_some(), sent, "{url}");
        }
    }

    #[test]
    fn platform_key_overrides_the_domain_but_not_the_scheme() {
        assert_eq!(
            key_sent("https://mine.eu.langgraph.app", Some(false), &KEY_VARIABLES),
            Ok(None)
        );
        assert!(key_sent("http://example.com", Some(true), &KEY_VARIABLES).is_err());
        assert!(key_sent("https://example.com", Some(true), &[]).is_err());
        for first in 0..3 {
            let key = key_sent("https://example.com", Some(true), &KEY_VARIABLES[first..]);
            assert_eq!(key, Ok(Some(KEY_VARIABLES[first].to_lowercase())));
        }
    }
}
