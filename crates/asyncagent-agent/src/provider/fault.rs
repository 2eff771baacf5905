//! Why a model call gave no whole reply, and whether another may.

use std::time::Duration;

use asyncagent_core::error_chain;
use genai::{
    adapter::AdapterKind,
    chat::{StopReason, StreamEnd},
};

pub struct Fault {
    pub text: String,
    pub passing: bool,
    pub retry_after: Option<Duration>,
}

impl Fault {
    pub fn passing(text: impl Into<String>) -> Self {
        Self { text: text.into(), passing: true, retry_after: None }
    }

    pub fn lasting(text: impl Into<String>) -> Self {
        Self { passing: false, ..Self::passing(text) }
    }

    pub fn broke_off() -> Self {
        Self::passing("its reply broke off")
    }

    /// Half a reply must not pass for a result, nor half a tool call be run.
    pub fn of_ending(end: &StreamEnd, kind: AdapterKind) -> Option<Self> {
        let has_calls = || end.captured_tool_calls().is_some_and(|calls| !calls.is_empty());
        match &end.captured_stop_reason {
            // For these two, `genai` makes up an end when the connection closes.
            None if matches!(kind, AdapterKind::Gemini | AdapterKind::Ollama) => {
                Some(Self::broke_off())
            }
            Some(StopReason::MaxTokens(reason)) => {
                Some(Self::lasting(format!("its reply was cut off at a token limit ({reason})")))
            }
            Some(StopReason::ContentFilter(reason)) => {
                Some(Self::lasting(format!("its provider withheld the reply ({reason})")))
            }
            Some(StopReason::ToolCall(_)) if !has_calls() => {
                Some(Self::passing("it called a tool in a form that can't be read"))
            }
            // Gemini has a name for each way to fail, and `STOP` for success.
            Some(StopReason::Other(reason)) if kind == AdapterKind::Gemini || reason == "error" => {
                Some(Self::passing(format!("its reply ended early ({reason})")))
            }
            _ => None,
        }
    }
}

impl From<genai::Error> for Fault {
    fn from(error: genai::Error) -> Self {
        let error = match &error {
            genai::Error::WebStream { error: inner, .. } => inner.downcast_ref().unwrap_or(&error),
            _ => &error,
        };
        let passing = match error.status() {
            Some(status) => matches!(status.as_u16(), 408 | 429 | 500..),
            None => {
                matches!(error, genai::Error::WebStream { .. } | genai::Error::ChatResponse { .. })
            }
        };
        let seconds = error
            .headers()
            .and_then(|headers| headers.get("retry-after")?.to_str().ok()?.parse().ok());
        let text = match error {
            genai::Error::HttpError { status, body, .. } => format!("it answered {status}: {body}"),
            genai::Error::WebStream { error, .. } => error_chain(&**error),
            other => other.to_string(),
        };
        Self { text, passing, retry_after: seconds.map(Duration::from_secs) }
    }
}
