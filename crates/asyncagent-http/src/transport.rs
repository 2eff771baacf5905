//! One server's URL, headers and limits. Each request says whether it may be repeated.

use std::{
    error::Error,
    sync::Arc,
    time::{Duration, SystemTime},
};

use asyncagent_core::{ClientError, ThreadId, mend_surrogates};
use backon::{ExponentialBuilder, Retryable};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use reqwest::{
    Method, Response, StatusCode,
    header::{CONTENT_TYPE, HeaderMap, HeaderValue},
    redirect,
};
use serde_json::Value;
use tokio::{
    sync::OnceCell,
    time::{Instant, timeout},
};
use url::Url;

use crate::{credentials, wire};

const UNRESERVED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.').remove(b'~');

/// The bounds of every call.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Limits {
    /// How long one request may take, to its last byte. The default is 20 seconds. No retry
    /// begins later than one and a half times this after the first try.
    pub deadline: Duration,
    /// The largest reply. The default is 64 MiB.
    pub max_reply_bytes: usize,
    /// How often a passing fault is retried. The default is 5.
    pub retries: usize,
}

impl Default for Limits {
    fn default() -> Self {
        Self { deadline: Duration::from_secs(20), max_reply_bytes: 64 << 20, retries: 5 }
    }
}

/// A failed request.
pub struct Fault {
    pub error: ClientError,
    /// Whether the server may have acted on it.
    pub ambiguous: bool,
    retry_after: Option<Duration>,
}

impl Fault {
    pub fn new(error: ClientError, ambiguous: bool) -> Self {
        Self { error, ambiguous, retry_after: None }
    }

    /// The error of a request that makes a run, which can be looked for on `thread_id`.
    pub fn of_creation(self, thread_id: Option<&ThreadId>) -> ClientError {
        match self.ambiguous {
            true => {
                let cause = match self.error {
                    ClientError::Unreachable(cause) => cause,
                    other => other.to_string(),
                };
                ClientError::OutcomeUnknown { thread_id: thread_id.cloned(), cause }
            }
            false => self.error,
        }
    }
}

impl From<ClientError> for Fault {
    fn from(error: ClientError) -> Self {
        Self::new(error, false)
    }
}

impl From<Fault> for ClientError {
    fn from(fault: Fault) -> Self {
        fault.error
    }
}

impl From<reqwest::Error> for Fault {
    fn from(error: reqwest::Error) -> Self {
        let ambiguous = !error.is_connect() && !error.is_builder();
        Self::new(ClientError::Unreachable(root_cause(error)), ambiguous)
    }
}

pub fn root_cause(error: reqwest::Error) -> String {
    let error = error.without_url();
    let causes = std::iter::successors(Some(&error as &dyn Error), |&cause| cause.source());
    causes.last().map(ToString::to_string).unwrap_or_default()
}

/// The pause that a refusal's headers ask for.
pub fn retry_after(headers: &HeaderMap) -> Option<Duration> {
    let header = |name: &str| headers.get(name)?.to_str().ok().map(str::trim);
    let seconds = |text: &str| Duration::try_from_secs_f64(text.parse().ok()?).ok();
    let until = |date| {
        let moment = httpdate::parse_http_date(date).ok()?;
        Some(moment.duration_since(SystemTime::now()).unwrap_or_default())
    };
    let exact = header("retry-after-ms").and_then(seconds).map(|pause| pause / 1000);
    exact.or_else(|| header("retry-after").and_then(|text| seconds(text).or_else(|| until(text))))
}

#[derive(Clone)]
pub struct Request {
    method: Method,
    url: Url,
    body: Option<Arc<[u8]>>,
    headers: HeaderMap,
}

impl Request {
    /// A request to exactly this URL.
    #[cfg(feature = "a2a")]
    pub fn new(method: Method, url: Url, headers: HeaderMap) -> Self {
        Self { method, url, body: None, headers }
    }

    pub fn query(mut self, query: &str) -> Self {
        self.url.set_query(Some(query));
        self
    }

    pub fn param(mut self, name: &str, value: &str) -> Self {
        self.url.query_pairs_mut().append_pair(name, value);
        self
    }

    pub fn json(mut self, body: &Value) -> Self {
        self.body = Some(body.to_string().into_bytes().into());
        self
    }
}

pub struct Transport {
    pub base: Url,
    pub headers: HeaderMap,
    pub limits: Limits,
    http: OnceCell<reqwest::Client>,
    #[cfg(feature = "simulation")]
    pub network: Option<Arc<dyn crate::simulation::Network>>,
}

impl Transport {
    pub fn new(base: Url, headers: HeaderMap, limits: Limits) -> Self {
        Self {
            base,
            headers,
            limits,
            http: OnceCell::new(),
            #[cfg(feature = "simulation")]
            network: None,
        }
    }

    pub fn get(&self, segments: &[&str]) -> Result<Request, ClientError> {
        let mut path = self.base.path().trim_end_matches('/').to_owned();
        for segment in segments {
            if matches!(*segment, "" | "." | "..") {
                return Err(ClientError::BadId((*segment).into()));
            }
            path.push('/');
            path.extend(utf8_percent_encode(segment, UNRESERVED));
        }
        let mut url = self.base.clone();
        url.set_path(&path);
        Ok(Request { method: Method::GET, url, body: None, headers: HeaderMap::new() })
    }

    pub fn post(&self, segments: &[&str]) -> Result<Request, ClientError> {
        Ok(Request { method: Method::POST, ..self.get(segments)? })
    }

    /// A failure isn't kept, since a shortage of open files is enough to cause one.
    async fn http(&self) -> Result<&reqwest::Client, ClientError> {
        let build = || async {
            let origin = self.base.origin();
            // Our headers would follow any redirect, and most kinds turn a POST into a GET.
            let policy = redirect::Policy::custom(move |attempt| {
                let keeps_request = matches!(attempt.status().as_u16(), 307 | 308);
                match keeps_request
                    && attempt.url().origin() == origin
                    && attempt.previous().len() < 5
                {
                    true => attempt.follow(),
                    false => attempt.stop(),
                }
            });
            let mut builder = reqwest::Client::builder()
                .default_headers(self.headers.clone())
                .redirect(policy)
                .connect_timeout((self.limits.deadline / 2).min(Duration::from_secs(60)))
                .read_timeout(self.limits.deadline)
                // Under the five seconds after which uvicorn closes an idle connection.
                .pool_idle_timeout(Duration::from_secs(4));
            if credentials::is_loopback(&self.base) {
                builder = builder.no_proxy();
            }
            if self.base.scheme() == "http" {
                // Reading the system's certificates is slow, and fails where it has none.
                builder = builder.tls_certs_only([]);
            }
            builder.build().map_err(root_cause)
        };
        self.http.get_or_try_init(build).await.map_err(ClientError::Unreachable)
    }

    /// Sends a request, and returns a 2xx response before its body is read.
    pub async fn open(&self, request: &Request) -> Result<Response, Fault> {
        let response = self.send(request).await?;
        match response.status().is_success() {
            true => Ok(response),
            false => Err(self.refusal(response).await),
        }
    }

    async fn send(&self, request: &Request) -> Result<Response, Fault> {
        let mut sent = reqwest::Request::new(request.method.clone(), request.url.clone());
        sent.headers_mut().clone_from(&request.headers);
        if let Some(body) = &request.body {
            sent.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
            *sent.body_mut() = Some(body.to_vec().into());
        }
        #[cfg(feature = "simulation")]
        if let Some(network) = &self.network {
            return network.send(sent).await.map_err(crate::simulation::fault);
        }
        Ok(self.http().await?.execute(sent).await?)
    }

    async fn refusal(&self, response: Response) -> Fault {
        let status = response.status();
        let retry_after = retry_after(response.headers());
        let mut bytes = read(response, 1 << 20).await.unwrap_or_default();
        mend_surrogates(&mut bytes);
        let text = credentials::scrub(String::from_utf8_lossy(&bytes).into_owned(), &self.headers);
        let body = wire::parse_body(text.as_bytes()).unwrap_or(Value::String(text));
        let mut message = wire::error_text(&body)
            .unwrap_or_else(|| status.canonical_reason().unwrap_or_default().into());
        message = message.chars().take(500).collect();
        if matches!(status, StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN) {
            message =
                format!("{}. {}", message.trim_end_matches('.'), credentials::HOW_TO_AUTHENTICATE);
        } else if status.is_redirection() {
            message =
                "a redirect, which isn't followed. Set `url` to the server's final address".into();
        }
        // A proxy also says 503 when its server dies mid-request. With `Retry-After` it is a refusal.
        let ambiguous = matches!(status.as_u16(), 502 | 504)
            || (status.as_u16() == 503 && retry_after.is_none());
        Fault {
            error: ClientError::Http { status: status.as_u16(), message, body: Box::new(body) },
            ambiguous,
            retry_after,
        }
    }

    /// One try.
    pub async fn once(&self, request: &Request) -> Result<Value, Fault> {
        let exchange = async {
            let mut bytes = read(self.open(request).await?, self.limits.max_reply_bytes).await?;
            mend_surrogates(&mut bytes);
            wire::parse_body(&bytes).map_err(|error| {
                Fault::new(ClientError::BadReply(format!("it isn't JSON: {error}")), true)
            })
        };
        let late = |_| {
            Err(Fault::new(
                ClientError::Unreachable(format!("no reply in {:?}", self.limits.deadline)),
                true,
            ))
        };
        timeout(self.limits.deadline, exchange).await.unwrap_or_else(late)
    }

    /// The body of a reply, of up to `limit` bytes. It may take any time, if it doesn't stall.
    pub async fn download(&self, request: Request, limit: usize) -> Result<Vec<u8>, Fault> {
        self.retry(|| async { read(self.open(&request).await?, limit).await }, |_| true).await
    }

    /// Repeats `attempt` while it meets passing faults that `allows` lets it repeat.
    pub async fn retry<T, F: Future<Output = Result<T, Fault>>>(
        &self,
        attempt: impl FnMut() -> F,
        allows: impl Fn(&Fault) -> bool,
    ) -> Result<T, Fault> {
        let backoff =
            ExponentialBuilder::new().with_min_delay(Duration::from_millis(50)).with_jitter();
        let (began, mut ambiguous) = (Instant::now(), false);
        let outcome = attempt
            .retry(backoff.with_max_times(self.limits.retries))
            .when(|fault| fault.error.is_transient() && allows(fault))
            .adjust(|fault, pause| {
                let pause = pause?.max(fault.retry_after.unwrap_or_default());
                // A request that ran into its deadline still gets one more try.
                (began.elapsed().saturating_add(pause) < self.limits.deadline * 3 / 2)
                    .then_some(pause)
            })
            .notify(|fault, pause| {
                tracing::debug!(error = %fault.error, ?pause, "a request is sent again");
                metrics::counter!("asyncagent_retries_total", "of" => "request").increment(1);
                ambiguous |= fault.ambiguous;
            })
            .await;
        outcome.map_err(|fault| Fault { ambiguous: fault.ambiguous || ambiguous, ..fault })
    }

    /// For a request that does no harm when repeated.
    pub async fn repeatable(&self, request: Request) -> Result<Value, Fault> {
        self.retry(|| self.once(&request), |_| true).await
    }

    /// For a request that is repeated only if it certainly had no effect.
    pub async fn at_most_once(&self, request: Request) -> Result<Value, Fault> {
        self.retry(|| self.once(&request), |fault| !fault.ambiguous).await
    }

    /// The same as [`repeatable`](Self::repeatable), with `None` if the server has no such thing.
    pub async fn optional(&self, request: Request) -> Result<Option<Value>, ClientError> {
        match self.repeatable(request).await.map_err(ClientError::from) {
            Err(ClientError::Http { status: 404 | 405 | 501, .. }) => Ok(None),
            other => other.map(Some),
        }
    }
}

async fn read(mut response: Response, limit: usize) -> Result<Vec<u8>, Fault> {
    let mut bytes = Vec::new();
    while let Some(chunk) = response.chunk().await? {
        if bytes.len() + chunk.len() > limit {
            return Err(Fault::new(
                ClientError::BadReply(format!("it is larger than the limit of {limit} bytes")),
                true,
            ));
        }
        bytes.extend_from_slice(&chunk);
    }
    Ok(bytes)
}
