//! Why a model call gave no whole reply, and what might get one.

use std::{error::Error, fmt, time::Duration};

use asyncagent_core::{hide_secrets, one_line};
use backon::{BackoffBuilder, ExponentialBuilder};
use rig_core::{
    ErrorReport, ProviderError,
    completion::{CompletionResponse, FinishReason},
    http_client,
};

const LONGEST_PAUSE: Duration = Duration::from_secs(30);

/// A 429 with one of these is about money, and no wait cures it.
const SPENT: [&str; 4] =
    ["insufficient_quota", "credit_balance_exhausted", "spend_limit", "billing_hard_limit"];
/// No status says that a prompt doesn't fit, so it is told by the words.
const TOO_LONG: [&str; 10] = [
    "context length",
    "context_length",
    "context window",
    "context size",
    "too long",
    "reduce the length",
    "input token count",
    "prompt length",
    "input length",
    "too many tokens",
];
/// Local servers answer 500 to a history that they can't take, in these words.
const BAD_INPUT: [&str; 7] = [
    "image input",
    "failed to load image",
    "multimodal",
    "failed to parse tool call",
    "jinja",
    "image: unknown format",
    "unsupported content",
];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// The provider has too much to do, so every call should slow down.
    Throttled,
    /// The same request may work later.
    Passing,
    /// The model wrote something unreadable. Another try costs tokens, so there are few.
    Garbled,
    /// A shorter request may work.
    TooLong,
    /// A plainer request may work.
    Refused,
    Lasting,
}

#[derive(Clone, Debug)]
pub struct Fault {
    pub kind: Kind,
    /// In our words, so that it can be logged.
    pub summary: String,
    /// In the provider's, which may quote the conversation.
    pub detail: String,
    pub retry_after: Option<Duration>,
}

/// The pauses between tries, when the provider names none.
pub fn pauses() -> impl Iterator<Item = Duration> {
    let backoff = ExponentialBuilder::new().with_min_delay(Duration::from_millis(400));
    let backoff = backoff.with_max_delay(LONGEST_PAUSE * 2 / 3).with_jitter().without_max_times();
    backoff.build().map(|pause| pause.min(LONGEST_PAUSE))
}

impl Fault {
    pub fn new(kind: Kind, summary: impl Into<String>) -> Self {
        Self { kind, summary: summary.into(), detail: String::new(), retry_after: None }
    }

    fn because(self, detail: impl Into<String>) -> Self {
        Self { detail: detail.into(), ..self }
    }

    pub fn unreachable(cause: String) -> Self {
        Self::new(Kind::Passing, "it can't be reached").because(cause)
    }

    pub fn mentions(&self, words: &[&str]) -> bool {
        let detail = self.detail.to_lowercase();
        words.iter().any(|word| detail.contains(word))
    }

    /// One line of bounded length, with none of these secrets.
    pub fn fit_to_show<'a>(self, secrets: impl IntoIterator<Item = &'a str>) -> Self {
        Self { detail: one_line(&hide_secrets(self.detail, secrets), 1_000), ..self }
    }

    /// Half a reply must not pass for a result, nor half a tool call be run.
    pub fn of_ending(response: &CompletionResponse) -> Option<Self> {
        let has_calls = response.tool_calls().next().is_some();
        let (kind, summary) = match response.finish_reason() {
            Some(FinishReason::Length) => (Kind::Lasting, "its reply was cut off at a token limit"),
            Some(FinishReason::ContentFilter) => (Kind::Lasting, "its provider withheld the reply"),
            Some(FinishReason::ToolCalls) if !has_calls => {
                (Kind::Garbled, "it called a tool in a form that can't be read")
            }
            Some(FinishReason::Other(reason)) if response.stop().is_failure() => {
                return Some(Self::new(Kind::Garbled, "its reply ended early").because(reason));
            }
            _ if response.stop().is_failure() => (Kind::Garbled, "its reply ended early"),
            _ => return None,
        };
        Some(Self::new(kind, summary).because(response.error.clone().unwrap_or_default()))
    }

    /// The provider's own account of what is wrong, with a status or inside a stream.
    fn of_answer(report: &ErrorReport) -> Self {
        let body = report.provider_response_body().unwrap_or(&report.message).to_lowercase();
        let says = |words: &[&str]| words.iter().any(|word| body.contains(word));
        let status = report.provider_response_status().filter(|status| !status.is_success());
        let kind = match status.map(|status| status.as_u16()) {
            _ if report.refusal || says(&["blocked the prompt"]) || says(&SPENT) => Kind::Lasting,
            // One request that is larger than a whole minute's allowance never gets through.
            Some(429) if says(&["request too large"]) => Kind::TooLong,
            Some(429 | 503 | 529) => Kind::Throttled,
            Some(401..=403) => Kind::Lasting,
            _ if says(&["tool_use_failed"]) => Kind::Garbled,
            Some(413) => Kind::TooLong,
            Some(400 | 422 | 500) | None if says(&TOO_LONG) => Kind::TooLong,
            Some(404 | 500) if says(&BAD_INPUT) => Kind::Refused,
            Some(400 | 415 | 422) => Kind::Refused,
            None if says(&["overloaded", "rate_limit", "rate limit", "resource_exhausted"]) => {
                Kind::Throttled
            }
            None if says(&["invalid_"]) => Kind::Refused,
            Some(408 | 409 | 425 | 500..) | None => Kind::Passing,
            Some(_) => Kind::Lasting,
        };
        let summary = match status {
            Some(status) => {
                let name = status.canonical_reason().unwrap_or_default();
                format!("it answered {} {name}", status.as_u16()).trim_end().to_owned()
            }
            None => "it answered with an error".to_owned(),
        };
        let in_header = report.provider_response_headers().and_then(asyncagent_http::retry_after);
        let retry_after = in_header.or_else(|| pause_in(&body));
        Self { kind, summary, detail: explanation(report), retry_after }
    }
}

/// Gemini names its pause in the body, as do others once a stream has begun.
fn pause_in(body: &str) -> Option<Duration> {
    let (_, after) = body.split_once("retrydelay").or_else(|| body.split_once("try again in"))?;
    let pause = after.trim_start_matches(['"', ':', ' ', '\\']).split(['"', ' ', '\\']).next()?;
    humantime::parse_duration(pause.trim_end_matches('.')).ok()
}

/// The sentence in an error's body, and what OpenRouter passes on from the provider behind it.
fn explanation(report: &ErrorReport) -> String {
    let json = report.provider_response_json().ok().flatten().unwrap_or_default();
    let places = [
        "/error/message",
        "/0/error/message",
        "/response/error/message",
        "/message",
        "/error",
        "/error/metadata/raw",
    ];
    let said: Vec<_> = places.iter().filter_map(|place| json.pointer(place)?.as_str()).collect();
    match said.is_empty() {
        true => report.provider_response_body().unwrap_or(&report.message).to_owned(),
        false => said.join(": "),
    }
}

/// The outer causes quote the address, which may hold a token.
fn root_cause(error: &http_client::Error) -> String {
    let outer: &dyn Error = match error {
        http_client::Error::Instance(inner) => &**inner,
        other => other,
    };
    std::iter::successors(Some(outer), |&cause| cause.source()).last().unwrap_or(outer).to_string()
}

impl From<ProviderError> for Fault {
    fn from(error: ProviderError) -> Self {
        let report = error.report();
        match error {
            _ if report.provider_response.is_some() => Self::of_answer(&report),
            ProviderError::Http(error) if report.retryable => Self::unreachable(root_cause(&error)),
            ProviderError::Truncated => Self::new(Kind::Passing, "its reply broke off"),
            ProviderError::Json(_) | ProviderError::Response(_) | ProviderError::Provider(_) => {
                Self::new(Kind::Garbled, "its reply can't be read").because(report.message)
            }
            ProviderError::Request(_) => {
                Self::new(Kind::Refused, "the request can't be made").because(report.message)
            }
            _ => Self::new(Kind::Lasting, report.message),
        }
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.summary)?;
        if self.detail.is_empty() { Ok(()) } else { write!(f, ": {}", self.detail) }
    }
}
