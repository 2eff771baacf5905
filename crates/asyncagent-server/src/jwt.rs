//! Tokens that an identity provider has signed, and its keys as they rotate.

use std::{sync::Arc, time::Duration};

use asyncagent_core::{is_loopback, parse_http_url};
use jsonwebtoken::{AlgorithmFamily, DecodingKey, Validation, decode, decode_header, jwk::Jwk};
use parking_lot::RwLock;
use serde::Deserialize;
use serde_json::Value;
use tokio::{
    sync::Mutex,
    time::{Instant, sleep_until},
};

/// Keys are fetched again after this long, so that one which was withdrawn stops working.
const FRESH: Duration = Duration::from_secs(300);
/// They are used for this long while that fails.
const STALE: Duration = Duration::from_secs(3600);
/// However many unknown tokens come, the provider is asked no more often than this.
const PACE: Duration = Duration::from_secs(1);

struct Keys {
    fetched: Instant,
    by_id: Vec<(Option<String>, DecodingKey)>,
}

/// Checks JSON Web Tokens against an issuer's published keys.
pub struct Jwt(Arc<Issuer>);

struct Issuer {
    name: String,
    audience: String,
    jwks_url: reqwest::Url,
    http: reqwest::Client,
    keys: RwLock<Option<Arc<Keys>>>,
    /// When the last try at fetching them began.
    tried: Mutex<Option<Instant>>,
}

impl Jwt {
    /// A token must name this issuer and audience, have a subject and an expiry, and be signed with a
    /// public key from `jwks_url`, which is `https` or on loopback.
    pub fn new(
        issuer: impl Into<String>,
        audience: impl Into<String>,
        jwks_url: &str,
    ) -> Result<Self, String> {
        let jwks_url =
            parse_http_url(jwks_url).map_err(|problem| format!("`jwks_url`: {problem}"))?;
        if jwks_url.scheme() != "https" && !jwks_url.host_str().is_some_and(is_loopback) {
            return Err("`jwks_url` must be https, or anyone on the way could sign tokens".into());
        }
        let http = reqwest::Client::builder()
            .timeout(Duration::from_secs(5))
            .https_only(jwks_url.scheme() == "https");
        Ok(Self(Arc::new(Issuer {
            name: issuer.into(),
            audience: audience.into(),
            jwks_url,
            http: http.build().map_err(|error| error.to_string())?,
            keys: RwLock::default(),
            tried: Mutex::default(),
        })))
    }

    /// The subject of a token, or why it is refused.
    pub async fn subject(&self, token: &str) -> Result<String, String> {
        #[derive(Deserialize)]
        struct Claims {
            sub: String,
        }
        let (issuer, refuse) = (&self.0, |error| format!("the token is refused: {error}"));
        let header = decode_header(token).map_err(refuse)?;
        let mut keys = issuer.keys_for(&header.kid);
        if keys.is_empty() {
            issuer.refresh().await;
            keys = issuer.keys_for(&header.kid);
        }
        let mut validation = Validation::new(header.alg);
        validation.set_issuer(&[&issuer.name]);
        validation.set_audience(&[&issuer.audience]);
        validation.set_required_spec_claims(&["exp", "iss", "aud", "sub"]);
        validation.validate_nbf = true;
        let mut outcome = Err(
            "the token is refused: its key isn't among the issuer's, or those can't be fetched"
                .into(),
        );
        for key in &keys {
            outcome =
                outcome.or_else(|_| decode::<Claims>(token, key, &validation).map_err(refuse));
        }
        Ok(outcome?.claims.sub)
    }
}

impl Issuer {
    fn keys_for(self: &Arc<Self>, id: &Option<String>) -> Vec<DecodingKey> {
        let Some(keys) = self.keys.read().clone().filter(|keys| keys.fetched.elapsed() < STALE)
        else {
            return Vec::new();
        };
        if keys.fetched.elapsed() > FRESH && self.tried.try_lock().is_ok() {
            let issuer = self.clone();
            tokio::spawn(async move { issuer.refresh().await });
        }
        keys.by_id
            .iter()
            .filter(|(own, _)| id.is_none() || own == id)
            .map(|(_, key)| key.clone())
            .collect()
    }

    /// Returns once a try that began after this call is over. Calls that wait together share one.
    async fn refresh(&self) {
        let asked = Instant::now();
        let mut tried = self.tried.lock().await;
        if tried.is_some_and(|tried| tried > asked) {
            return;
        }
        sleep_until(tried.map_or(asked, |tried| tried + PACE)).await;
        *tried = Some(Instant::now());
        let fetch = async {
            self.http
                .get(self.jwks_url.clone())
                .send()
                .await?
                .error_for_status()?
                .json::<Value>()
                .await
        };
        match fetch.await.map_err(reqwest::Error::without_url) {
            Ok(set) => {
                // One key of a kind that we don't know mustn't cost us the others.
                let read = |json| {
                    let jwk = Jwk::deserialize(json).ok()?;
                    let key = DecodingKey::from_jwk(&jwk)
                        .ok()
                        .filter(|key| key.family() != AlgorithmFamily::Hmac)?;
                    Some((jwk.common.key_id, key))
                };
                let by_id = set["keys"].as_array().into_iter().flatten().filter_map(read).collect();
                *self.keys.write() = Some(Keys { fetched: Instant::now(), by_id }.into());
            }
            Err(error) => tracing::warn!(%error, "the keys at `jwks_url` can't be fetched"),
        }
    }
}
