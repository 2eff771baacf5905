//! Users who are known by a key of their own, or by a token.

use std::sync::Arc;

use asyncagent_asgi_local::User;
use axum::http::request::Parts;
use secrecy::SecretString;

use crate::guard::{NO_KEY, has_key};

/// The users of an [`Api`](crate::Api).
#[derive(Default)]
#[must_use]
pub struct Accounts {
    keys: Vec<(User, SecretString)>,
    #[cfg(feature = "jwt")]
    jwt: Option<crate::Jwt>,
}

impl Accounts {
    /// Whoever sends this key, as `x-api-key` or a bearer token, is this user.
    pub fn with_key(mut self, user: User, key: impl Into<String>) -> Self {
        self.keys.push((user, key.into().into()));
        self
    }

    /// Whoever sends one of these tokens is its subject.
    #[cfg(feature = "jwt")]
    pub fn with_jwt(self, jwt: crate::Jwt) -> Self {
        Self { jwt: Some(jwt), ..self }
    }

    pub(crate) async fn identify(self: Arc<Self>, request: Parts) -> Result<User, String> {
        if let Some((user, _)) = self.keys.iter().find(|(_, key)| has_key(&request.headers, key)) {
            return Ok(user.clone());
        }
        #[cfg(feature = "jwt")]
        if let Some(jwt) = &self.jwt
            && let Some(token) =
                crate::guard::credentials(&request.headers).find(|it| it.split('.').count() == 3)
        {
            return User::new(jwt.subject(token).await?);
        }
        Err(NO_KEY.into())
    }
}
