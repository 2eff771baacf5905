//! The HTTP client under `rig-core`, with the user's headers.

use std::time::Duration;

use asyncagent_asgi_local::open_files;
use asyncagent_core::{error_chain, is_loopback};
use bytes::Bytes;
use parking_lot::Mutex;
use reqwest::{
    Url,
    header::{HeaderMap, HeaderValue},
    redirect,
};
use rig_core::http_client::{
    HttpClientExt, LazyBody, MultipartForm, Request, Response, Result, StreamingResponse,
};
use rig_reqwest::ReqwestClient;

use super::fault::Fault;

/// One endpoint's connections. The client is made on first use, since reading the system's
/// certificates is slow.
#[derive(Default)]
pub struct Pool(Mutex<Option<reqwest::Client>>);

impl Pool {
    pub fn client(&self, url: &str) -> std::result::Result<reqwest::Client, Fault> {
        let mut made = self.0.lock();
        if let Some(client) = &*made {
            return Ok(client.clone());
        }
        // A key in a provider's own header would follow a redirect to any host.
        let mut builder = reqwest::Client::builder()
            .redirect(redirect::Policy::none())
            .pool_max_idle_per_host(open_files::idle_per_host())
            .connect_timeout(Duration::from_secs(15));
        if Url::parse(url).is_ok_and(|url| url.host_str().is_some_and(is_loopback)) {
            builder = builder.no_proxy();
        }
        if url.starts_with("http:") {
            builder = builder.tls_certs_only([]);
        }
        let client = builder.build().map_err(|error| Fault::unreachable(error_chain(&error)))?;
        Ok(made.insert(client).clone())
    }

    /// A client that was made while open files ran short may lack some certificates.
    pub fn discard(&self) {
        *self.0.lock() = None;
    }
}

pub struct Transport {
    client: ReqwestClient,
    headers: HeaderMap,
    gemini_url: Option<String>,
}

impl Transport {
    pub fn new(client: reqwest::Client, headers: HeaderMap) -> Self {
        Self { client: client.into(), headers, gemini_url: None }
    }

    /// `rig-core` adds a version to Gemini's address, which has one, and would put the key in the
    /// query, which proxies log.
    pub fn for_gemini(mut self, url: &str, key: &str) -> Self {
        if let Ok(mut key) = HeaderValue::from_str(key) {
            key.set_sensitive(true);
            self.headers.entry("x-goog-api-key").or_insert(key);
        }
        Self { gemini_url: Some(url.into()), ..self }
    }

    fn prepare<T>(&self, mut request: Request<T>) -> Request<T> {
        request.headers_mut().extend(self.headers.clone());
        if let Some(url) = &self.gemini_url {
            let built = request.uri().to_string();
            let route = built.rsplit_once("/v1beta/").map_or("", |(_, route)| route);
            if let Ok(uri) = format!("{url}/{}", route.trim_end_matches("&key=")).parse() {
                *request.uri_mut() = uri;
            }
        }
        request
    }
}

impl HttpClientExt for Transport {
    fn send<T: Into<Bytes> + Send, U: From<Bytes> + Send + 'static>(
        &self,
        request: Request<T>,
    ) -> impl Future<Output = Result<Response<LazyBody<U>>>> + Send + 'static {
        self.client.send(self.prepare(request))
    }

    fn send_multipart<U: From<Bytes> + Send + 'static>(
        &self,
        request: Request<MultipartForm>,
    ) -> impl Future<Output = Result<Response<LazyBody<U>>>> + Send + 'static {
        self.client.send_multipart(self.prepare(request))
    }

    fn send_streaming<T: Into<Bytes> + Send>(
        &self,
        request: Request<T>,
    ) -> impl Future<Output = Result<StreamingResponse>> + Send {
        self.client.send_streaming(self.prepare(request))
    }
}
