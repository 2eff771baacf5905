//! The one table from refusals to HTTP.

use asyncagent_asgi_local::ServerError;
use axum::{
    Json,
    http::{StatusCode, header},
    response::{IntoResponse, Response},
};
use serde_json::json;

pub type Result<T, E = Refusal> = std::result::Result<T, E>;

#[derive(Debug)]
pub struct Refusal {
    pub status: StatusCode,
    pub text: String,
}

impl Refusal {
    pub fn new(status: StatusCode, text: impl Into<String>) -> Self {
        Self { status, text: text.into() }
    }

    pub fn invalid(text: impl Into<String>) -> Self {
        Self::new(StatusCode::UNPROCESSABLE_ENTITY, text)
    }

    pub fn unsupported(option: &str) -> Self {
        Self::invalid(format!("`{option}` is not supported by this server: leave it out"))
    }

    pub fn lacking(feature: &str) -> Self {
        Self::invalid(format!("this server doesn't support {feature}"))
    }

    pub fn not_found(text: impl Into<String>) -> Self {
        Self::new(StatusCode::NOT_FOUND, text)
    }
}

impl From<ServerError> for Refusal {
    fn from(error: ServerError) -> Self {
        let status = match &error {
            ServerError::NoThread(_) | ServerError::NoRun(_) | ServerError::NoFile(_) => {
                StatusCode::NOT_FOUND
            }
            ServerError::NoGraph { .. }
            | ServerError::NoWebhookSender
            | ServerError::BadAnswer(_) => StatusCode::UNPROCESSABLE_ENTITY,
            // Asking again soon won't help while those tasks live.
            ServerError::Limit { name: "max_tasks" | "max_tasks_per_user", .. } => {
                StatusCode::CONFLICT
            }
            ServerError::Forbidden(_) => StatusCode::FORBIDDEN,
            ServerError::TooLarge { .. } => StatusCode::PAYLOAD_TOO_LARGE,
            ServerError::Limit { .. } => StatusCode::TOO_MANY_REQUESTS,
            ServerError::Stopped | ServerError::Store(_) => StatusCode::SERVICE_UNAVAILABLE,
            _ => StatusCode::CONFLICT,
        };
        if matches!(error, ServerError::Store(_)) {
            tracing::error!(%error, "a request failed");
        }
        Self::new(status, error.to_string())
    }
}

impl std::fmt::Display for Refusal {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.text)
    }
}

impl std::error::Error for Refusal {}

impl IntoResponse for Refusal {
    fn into_response(self) -> Response {
        // LangGraph's clients read `detail`, and the open specification has `message`.
        let mut response =
            (self.status, Json(json!({"detail": self.text, "message": self.text}))).into_response();
        if self.status == StatusCode::TOO_MANY_REQUESTS {
            response.headers_mut().insert(header::RETRY_AFTER, 1.into());
        }
        response
    }
}
