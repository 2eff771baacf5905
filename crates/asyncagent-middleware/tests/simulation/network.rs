//! A network that loses and delays requests and replies, under a client of each kind.

use std::{io, sync::Arc};

use asyncagent_middleware::{core::*, http::simulation, local::*};
use asyncagent_server::Api;
use axum::{body::Body, http};
use futures::{StreamExt, stream::BoxStream};
use serde_json::{Value, json};
use tokio::time::sleep;
use tower::ServiceExt;

use crate::world::{Kind, MAX_LATENCY, World};

pub struct Network {
    world: Arc<World>,
    generation: u32,
}

enum Fault {
    Refused,
    Lost,
}

impl Network {
    pub fn client(world: &Arc<World>) -> Arc<dyn Client> {
        let network = Arc::new(Self { world: world.clone(), generation: *world.generation.lock() });
        match world.kind {
            Kind::OurHttp | Kind::Langgraph => {
                simulation::client("http://localhost".parse().unwrap(), network)
            }
            _ => network,
        }
    }

    async fn carry<T>(&self, call: impl AsyncFnOnce(Server) -> T) -> Result<T, Fault> {
        let world = &self.world;
        if *world.generation.lock() != self.generation {
            std::future::pending::<()>().await;
        }
        sleep(world.latency(MAX_LATENCY)).await;
        let server = world.server();
        if server.is_stopping() || world.fault() {
            return Err(if world.chance(50) { Fault::Lost } else { Fault::Refused });
        }
        let outcome = call(server).await;
        sleep(world.latency(MAX_LATENCY)).await;
        if world.fault() { Err(Fault::Lost) } else { Ok(outcome) }
    }

    /// `thread` is given for a request that makes a run.
    async fn send<T>(
        &self,
        thread: Option<&ThreadId>,
        call: impl AsyncFnOnce(LocalClient) -> Result<T, ClientError>,
    ) -> Result<T, ClientError> {
        match (self.carry(async |server| call(server.client()).await).await, thread) {
            (Ok(outcome), _) => outcome,
            (Err(Fault::Lost), Some(thread)) => Err(ClientError::OutcomeUnknown {
                thread_id: (self.world.kind != Kind::Bare).then(|| thread.clone()),
                cause: "lost".into(),
            }),
            (Err(_), _) => Err(ClientError::Unreachable("refused".into())),
        }
    }

    /// Makes a repeated request run again, as it would on other servers.
    fn rekey(&self, run: &mut RunRequest) -> Uuid {
        let key = run.key;
        if self.world.kind != Kind::Native {
            (run.key, run.strategy, run.timeout) = (new_id(), UpdateStrategy::Interrupt, None);
        }
        key
    }
}

#[async_trait]
impl Client for Network {
    async fn start(&self, mut launch: Launch) -> Result<TaskRef, ClientError> {
        let (key, thread) = (self.rekey(&mut launch.run), launch.thread_id.clone());
        let remember =
            |task: &TaskRef| drop(self.world.by_key.lock().insert(key, task.run_id.clone()));
        self.send(Some(&thread), async |client| client.start(launch).await.inspect(remember)).await
    }

    async fn check(&self, task: &TaskRef) -> Result<Observation, ClientError> {
        self.send(None, async |client| client.check(task).await).await
    }

    async fn update(&self, task: &TaskRef, mut run: RunRequest) -> Result<RunId, ClientError> {
        let key = self.rekey(&mut run);
        let remember = |run_id: &RunId| drop(self.world.by_key.lock().insert(key, run_id.clone()));
        self.send(Some(&task.thread_id), async |client| {
            client.update(task, run).await.inspect(remember)
        })
        .await
    }

    async fn cancel(&self, task: &TaskRef) -> Result<(), ClientError> {
        self.send(None, async |client| client.cancel(task).await).await
    }

    async fn answer(
        &self,
        task: &TaskRef,
        answer: Value,
        mut run: RunRequest,
    ) -> Result<RunId, ClientError> {
        let key = self.rekey(&mut run);
        let remember = |run_id: &RunId| drop(self.world.by_key.lock().insert(key, run_id.clone()));
        self.send(Some(&task.thread_id), async |client| {
            client.answer(task, answer, run).await.inspect(remember)
        })
        .await
    }

    async fn notes(&self, task: &TaskRef, skip: usize) -> Result<Vec<String>, ClientError> {
        self.send(None, async |client| client.notes(task, skip).await).await
    }

    async fn find(&self, _: &ThreadId, key: Uuid) -> Result<Option<RunId>, ClientError> {
        match self.world.kind {
            Kind::Bare => Err(ClientError::Unsupported("look a run up")),
            _ => self.send(None, async |_| Ok(self.world.by_key.lock().get(&key).cloned())).await,
        }
    }

    async fn watch(&self) -> Result<Option<BoxStream<'static, Hint>>, ClientError> {
        if self.world.kind != Kind::Native {
            return Ok(None);
        }
        let connect = async |client: LocalClient| {
            let stopping = self.world.server().stopping();
            Ok(client.watch().await?.map(|hints| hints.take_until(stopping).boxed()))
        };
        self.send(None, connect).await
    }

    async fn features(&self) -> Result<Features, ClientError> {
        Ok(if self.world.kind == Kind::Native { Features::NATIVE } else { Features::default() })
    }
}

#[async_trait]
impl simulation::Network for Network {
    async fn send(&self, request: simulation::Request) -> io::Result<simulation::Response> {
        let exchange = async |server: Server| match self.world.kind {
            Kind::Langgraph => self.as_langgraph(server, request).await,
            _ => self.serve(server, request).await,
        };
        match self.carry(exchange).await {
            Ok(reply) => Ok(reply),
            Err(Fault::Refused) => Err(io::ErrorKind::ConnectionRefused.into()),
            Err(Fault::Lost) => Err(io::ErrorKind::ConnectionReset.into()),
        }
    }
}

impl Network {
    async fn serve(&self, server: Server, request: simulation::Request) -> simulation::Response {
        let body = request.body().and_then(|body| body.as_bytes()).unwrap_or_default().to_vec();
        let request = http::Request::builder().method(request.method()).uri(request.url().as_str());
        let request = request
            .header("host", "localhost")
            .header("content-type", "application/json")
            .body(Body::from(body))
            .unwrap();
        let stopping = server.stopping();
        let reply = self.world.routes(|| Api::new(server).router()).oneshot(request).await.unwrap();
        let (head, body) = reply.into_parts();
        // A crash ends a stream. A reply that it cuts off is `Fault::Lost`.
        let body = match head
            .headers
            .get("content-type")
            .is_some_and(|kind| kind == "text/event-stream")
        {
            true => reqwest::Body::wrap_stream(body.into_data_stream().take_until(stopping)),
            false => axum::body::to_bytes(body, usize::MAX).await.unwrap().into(),
        };
        http::Response::from_parts(head, body).into()
    }

    /// Our routes, but for the ways in which LangGraph Server differs.
    async fn as_langgraph(
        &self,
        server: Server,
        mut request: simulation::Request,
    ) -> simulation::Response {
        let body = request.body().and_then(|body| body.as_bytes()).unwrap_or_default();
        let mut body: Value = serde_json::from_slice(body).unwrap_or_default();
        let reply = |body: Value| http::Response::new(body.to_string()).into();
        match request.url().path().split('/').collect::<Vec<_>>()[1..] {
            ["info"] => return reply(json!({})),
            ["threads", thread, "history"] => {
                let Ok(run) = server
                    .run(&thread.into(), &body["metadata"]["run_id"].as_str().unwrap().into())
                    .await
                else {
                    return reply(json!([]));
                };
                let messages = server
                    .messages(&run.thread_id, 0..run.messages.as_ref().map_or(0, |own| own.end))
                    .await
                    .unwrap();
                let interrupts = Vec::from_iter(run.open_question());
                return reply(
                    json!([{"values": {"messages": messages}, "interrupts": interrupts, "error": run.error, "metadata": body["metadata"]}]),
                );
            }
            _ => {}
        }
        // It gives every question of a step one id, so an answer goes to whichever is open.
        if let Some(by_id) = body.pointer("/command/resume").and_then(Value::as_object) {
            body["command"]["resume"] = by_id.values().next().cloned().unwrap();
            *request.body_mut() = Some(body.to_string().into());
        }
        self.serve(server, request).await
    }
}
