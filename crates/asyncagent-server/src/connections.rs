//! Accepts connections, and keeps them within the process's open files. Slow and idle ones are
//! closed, sooner if their place is needed, so that a health check always gets through.

use std::{
    collections::HashMap,
    convert::Infallible,
    pin::pin,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
    time::Duration,
};

use asyncagent_asgi_local::open_files;
use axum::{
    Router,
    body::Body,
    http::{HeaderValue, Request, StatusCode, header},
    response::{IntoResponse, Response},
};
use http_body_util::BodyExt;
use hyper::{
    body::{Body as _, Incoming},
    server::conn::http1,
    service::service_fn,
};
use hyper_util::{
    rt::{TokioIo, TokioTimer},
    server::graceful::GracefulShutdown,
};
use parking_lot::Mutex;
use tokio::{
    net::{TcpListener, TcpStream},
    task::AbortHandle,
    time::{Instant, sleep, timeout},
};
use tower_service::Service;

use crate::{error::Refusal, intake::SLOWEST};

/// How long a connection may take to send the head of its next request.
const IDLE_LIMIT: Duration = Duration::from_secs(30);
/// The same, when its place is needed.
const IDLE_WHEN_FULL: Duration = Duration::from_millis(250);

/// One connection, and since when we have been waiting for it to say something.
pub struct Client(Mutex<Option<Instant>>);

impl Client {
    pub fn set_awaited(&self, is_awaited: bool) {
        *self.0.lock() = is_awaited.then(Instant::now);
    }
}

struct Clients {
    open: Mutex<HashMap<tokio::task::Id, (Arc<Client>, AbortHandle)>>,
    /// How many requests are staying with a run or a feed.
    staying: AtomicUsize,
    limit: usize,
}

/// A request, until its reply has been written.
struct Visit {
    clients: Arc<Clients>,
    client: Arc<Client>,
    stays: bool,
    /// The body is let go before it has all been sent, which may take this much longer.
    sending: Duration,
}

impl Drop for Visit {
    fn drop(&mut self) {
        *self.client.0.lock() = Some(Instant::now() + self.sending);
        if self.stays {
            self.clients.staying.fetch_sub(1, Ordering::Relaxed);
        }
    }
}

/// A connection's place, until its task ends.
struct Place(Arc<Clients>, tokio::task::Id);

impl Drop for Place {
    fn drop(&mut self) {
        self.0.open.lock().remove(&self.1);
    }
}

/// Whether a request may stay with a run or a feed.
pub fn stays(path: &str) -> bool {
    let mut segments = path.trim_end_matches('/').rsplit('/');
    matches!(segments.next(), Some("stream" | "join" | "wait" | "changes" | "events"))
        || segments.next() == Some("a2a")
}

pub async fn serve(listener: TcpListener, router: Router, stopping: impl Future<Output = ()>) {
    let clients = Arc::new(Clients {
        open: Mutex::default(),
        staying: 0.into(),
        limit: open_files::for_clients(),
    });
    let (graceful, mut stopping) = (GracefulShutdown::new(), pin!(stopping));
    let mut http = http1::Builder::new();
    http.timer(TokioTimer::new()).header_read_timeout(IDLE_LIMIT);
    loop {
        let stream = tokio::select! {
            stream = clients.accept(&listener) => stream,
            () = &mut stopping => break,
        };
        let client = Arc::new(Client(Some(Instant::now()).into()));
        let (shared, visitor, router) = (clients.clone(), client.clone(), router.clone());
        let service = service_fn(move |request| shared.answer(&visitor, router.clone(), request));
        let connection = graceful.watch(http.serve_connection(TokioIo::new(stream), service));
        // Under the lock, so that the task can't end before it is listed.
        let (mut open, shared) = (clients.open.lock(), clients.clone());
        let task = tokio::spawn(async move {
            let _place = Place(shared, tokio::task::id());
            connection.await
        });
        open.insert(task.id(), (client, task.abort_handle()));
    }
    drop(listener);
    // A client that has stopped reading must not hold the process.
    let _ = timeout(Duration::from_secs(2), graceful.shutdown()).await;
}

impl Clients {
    async fn accept(&self, listener: &TcpListener) -> TcpStream {
        loop {
            if self.open.lock().len() < self.limit {
                match listener.accept().await {
                    Ok((stream, _)) => return tuned(stream),
                    Err(error) if error.kind() == std::io::ErrorKind::ConnectionAborted => continue,
                    Err(_) => {}
                }
            }
            open_files::warn("new connections wait, and idle ones are closed early");
            self.close_the_longest_idle();
            sleep(Duration::from_millis(10)).await;
        }
    }

    fn close_the_longest_idle(&self) {
        let mut open = self.open.lock();
        let mut idle: Vec<_> =
            open.iter().filter_map(|(id, (client, _))| Some(((*client.0.lock())?, *id))).collect();
        idle.retain(|(since, _)| since.elapsed() > IDLE_WHEN_FULL);
        idle.sort_by_key(|(since, _)| *since);
        let closed: Vec<_> =
            idle.iter().take(self.limit / 16).filter_map(|(_, id)| open.remove(id)).collect();
        drop(open);
        closed.iter().for_each(|(_, task)| task.abort());
    }

    fn answer(
        self: &Arc<Self>,
        client: &Arc<Client>,
        mut router: Router,
        mut request: Request<Incoming>,
    ) -> impl Future<Output = Result<Response, Infallible>> + use<> {
        client.set_awaited(false);
        if !request.body().is_end_stream() {
            request.extensions_mut().insert(client.clone());
        }
        let stays = stays(request.uri().path());
        // The rest are for requests that end at once, such as a cancel.
        let most = self.limit * 7 / 8;
        let is_refused = stays && self.staying.fetch_add(1, Ordering::Relaxed) >= most;
        let mut visit =
            Visit { clients: self.clone(), client: client.clone(), stays, sending: Duration::ZERO };
        async move {
            let response = if is_refused { too_many(most) } else { router.call(request).await? };
            visit.sending = Duration::from_secs(response.size_hint().lower() / SLOWEST as u64);
            // The closure owns the visit, so that lasts as long as the body does.
            Ok(response.map(|body| Body::new(body.map_err(move |error| (&visit, error).1))))
        }
    }
}

fn too_many(most: usize) -> Response {
    open_files::warn("further streams and waits are refused");
    let text = format!(
        "the limit of {most} open streams and waits is reached, which follows from the server's limit on open files"
    );
    let mut response = Refusal::new(StatusCode::TOO_MANY_REQUESTS, text).into_response();
    response.headers_mut().insert(header::CONNECTION, HeaderValue::from_static("close"));
    response
}

fn tuned(stream: TcpStream) -> TcpStream {
    let _ = stream.set_nodelay(true);
    // This ends a connection whose client has gone silently, or has stopped reading.
    #[cfg(target_os = "linux")]
    let _ = socket2::SockRef::from(&stream).set_tcp_user_timeout(Some(2 * IDLE_LIMIT));
    stream
}
