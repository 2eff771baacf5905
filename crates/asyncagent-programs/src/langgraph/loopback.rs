//! The requests that a graph makes to its own server, through an SDK client with no `url`.

use std::{collections::HashMap, sync::Arc};

use asyncagent_asgi_local::User;
use base64::{Engine, prelude::BASE64_STANDARD};
use futures::future::BoxFuture;
use http::{Request, Response, request::Builder};
use http_body_util::{BodyExt, combinators::UnsyncBoxBody};
use serde::Deserialize;
use serde_json::json;
use tokio_util::task::AbortOnDropHandle;

use super::worker::Outbox;

pub type Body = UnsyncBoxBody<bytes::Bytes, String>;
pub type Loopback =
    Arc<dyn Fn(Request<String>) -> BoxFuture<'static, Response<Body>> + Send + Sync>;

#[derive(Deserialize)]
pub struct Call {
    /// Whose run makes it.
    user: Option<User>,
    method: String,
    path: String,
    headers: Vec<(String, String)>,
    body: String,
}

impl Call {
    fn into_request(self) -> http::Result<Request<String>> {
        let request = Request::builder().method(&*self.method).uri(self.path);
        let request = self.user.into_iter().fold(request, Builder::extension);
        self.headers
            .into_iter()
            .fold(request, |it, (name, value)| it.header(name, value))
            .body(self.body)
    }
}

/// One worker's calls that are under way.
pub struct Calls {
    server: Option<Loopback>,
    outbox: Outbox,
    open: HashMap<u64, AbortOnDropHandle<()>>,
}

impl Calls {
    pub fn new(server: Option<Loopback>, outbox: Outbox) -> Self {
        Self { server, outbox, open: HashMap::new() }
    }

    /// Replies with the head, then with each piece of the body, and then with null.
    pub fn begin(&mut self, number: u64, call: Call) {
        let (server, outbox) = (self.server.clone(), self.outbox.clone());
        let reply = move |piece| outbox.send("reply", number, piece);
        let answer = async move {
            let (Some(server), Ok(request)) = (server, call.into_request()) else {
                let why = BASE64_STANDARD.encode("a client with no `url` has no server here");
                return [json!([501, []]), json!(why), json!(null)].into_iter().for_each(reply);
            };
            let (head, mut body) = server(request).await.into_parts();
            let headers = head
                .headers
                .iter()
                .filter_map(|(name, it)| Some((name.as_str(), it.to_str().ok()?)));
            reply(json!([head.status.as_u16(), Vec::from_iter(headers)]));
            while let Some(frame) = body.frame().await {
                match frame.map(|frame| frame.into_data().unwrap_or_default()) {
                    Ok(bytes) if bytes.is_empty() => {}
                    Ok(bytes) => reply(json!(BASE64_STANDARD.encode(bytes))),
                    Err(error) => return reply(json!({"error": error})),
                }
            }
            reply(json!(null));
        };
        self.open.insert(number, AbortOnDropHandle::new(tokio::spawn(answer)));
    }

    pub fn end(&mut self, number: u64) {
        self.open.remove(&number);
    }
}
