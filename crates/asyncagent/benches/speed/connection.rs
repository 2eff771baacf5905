//! A bare HTTP connection, since the driver shares the server's cores.

use http_body_util::BodyExt;
use hyper::{Request, Response, body::Incoming, client::conn::http1};
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::json;
use tokio::net::TcpStream;

pub struct Connection(http1::SendRequest<String>);

#[derive(Deserialize)]
pub struct Ids {
    pub thread_id: String,
    #[serde(default)]
    pub run_id: String,
}

impl Ids {
    pub fn path(&self, rest: &str) -> String {
        format!("/threads/{}/runs/{}{rest}", self.thread_id, self.run_id)
    }
}

/// The body that creates a run.
pub fn saying(graph: &str, text: &str) -> String {
    json!({"assistant_id": graph, "input": {"messages": [{"role": "user", "content": text}]}})
        .to_string()
}

impl Connection {
    pub async fn try_open(address: &str) -> Option<Self> {
        let stream = TcpStream::connect(address).await.ok()?;
        stream.set_nodelay(true).unwrap();
        let (sender, connection) =
            http1::handshake(hyper_util::rt::TokioIo::new(stream)).await.unwrap();
        tokio::spawn(connection);
        Some(Self(sender))
    }

    pub async fn open(address: &str) -> Self {
        Self::try_open(address).await.unwrap()
    }

    /// A POST, or a GET if the body is empty.
    pub async fn request(&mut self, path: &str, body: &str) -> Response<Incoming> {
        let request =
            Request::builder().method(if body.is_empty() { "GET" } else { "POST" }).uri(path);
        let request =
            request.header("host", "127.0.0.1").header("content-type", "application/json");
        let request = if body.starts_with(r#"{"jsonrpc""#) {
            request.header("a2a-version", "1.0")
        } else {
            request
        };
        self.0.ready().await.unwrap();
        self.0.send_request(request.body(body.into()).unwrap()).await.unwrap()
    }

    /// The reply's status, once all of it is read.
    pub async fn status(&mut self, path: &str, body: &str) -> u16 {
        let (head, body) = self.request(path, body).await.into_parts();
        body.collect().await.unwrap();
        head.status.as_u16()
    }

    pub async fn send<T: DeserializeOwned>(&mut self, path: &str, body: &str) -> T {
        let (head, body) = self.request(path, body).await.into_parts();
        let bytes = body.collect().await.unwrap().to_bytes();
        let reply = serde_json::from_slice(&bytes).ok().filter(|_| head.status.is_success());
        reply.unwrap_or_else(|| panic!("{path}: {bytes:?}"))
    }

    /// Creates a thread, and a run on it.
    pub async fn start(&mut self, body: &str) -> Ids {
        let thread: Ids = self.send("/threads", "{}").await;
        self.send(&format!("/threads/{}/runs", thread.thread_id), body).await
    }

    /// Joins a run, and returns its thread's last message.
    pub async fn result(&mut self, run: &Ids) -> String {
        #[derive(Deserialize)]
        struct Values {
            messages: Vec<Said>,
        }
        #[derive(Deserialize)]
        struct Said {
            r#type: String,
            content: String,
        }
        let last = self.send::<Values>(&run.path("/join"), "").await.messages.pop().unwrap();
        assert_eq!(last.r#type, "ai");
        last.content
    }
}
