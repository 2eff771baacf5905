//! A server behind a network that loses and delays requests and replies.

use std::{collections::HashMap, sync::Arc, time::Duration};

use asyncagent_middleware::{
    core::*,
    local::{store::MemoryStore, *},
};
use futures::{StreamExt, stream::BoxStream};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep};

pub const MAX_LATENCY: Duration = Duration::from_millis(400);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    /// Our server: repeatable requests, a queue, and push.
    Native,
    /// Like LangGraph Server: a repeated request runs again, but runs can be looked up.
    Lookup,
    /// Four methods.
    Bare,
}

pub struct World {
    pub kind: Kind,
    pub random: Mutex<fastrand::Rng>,
    pub faulty: Mutex<bool>,
    /// Which supervisor process is alive.
    pub generation: Mutex<u32>,
    /// Every request fails until then.
    pub down_until: Mutex<Instant>,
    store: MemoryStore,
    server: Mutex<Server>,
    by_key: Mutex<HashMap<Uuid, RunId>>,
}

async fn boot(store: &MemoryStore) -> Server {
    let server = Server::builder().store(store.reopen()).start().await.unwrap();
    // An instruction is `NAME MILLISECONDS ENDING`.
    server.register("worker", |run: RunContext| async move {
        let text = run.text();
        let [name, delay, ending] = text.split(' ').collect::<Vec<_>>()[..] else {
            panic!("{text}")
        };
        sleep(Duration::from_millis(delay.parse()?)).await;
        match ending {
            "fail" => Err(format!("[{name}]").into()),
            "ask" => Ok(run.ask(format!("[{name}]"))?.to_string()),
            _ => Ok(format!("[{name}]")),
        }
    });
    server
}

impl World {
    pub async fn new(kind: Kind, seed: u64) -> Arc<Self> {
        let store = MemoryStore::new();
        let (random, server) = (fastrand::Rng::with_seed(seed).into(), boot(&store).await.into());
        Arc::new(Self {
            kind,
            random,
            faulty: true.into(),
            generation: 0.into(),
            down_until: Instant::now().into(),
            store,
            server,
            by_key: Mutex::default(),
        })
    }

    pub fn server(&self) -> Server {
        self.server.lock().clone()
    }

    pub fn chance(&self, percent: u8) -> bool {
        self.random.lock().u8(..100) < percent
    }

    pub fn up_to(&self, limit: Duration) -> Duration {
        limit.mul_f64(self.random.lock().f64())
    }

    pub async fn crash_server(&self) {
        self.server().crash().await;
        sleep(self.up_to(Duration::from_secs(2))).await;
        let server = boot(&self.store).await;
        *self.server.lock() = server;
    }

    fn fault(&self) -> bool {
        *self.faulty.lock() && (self.chance(10) || Instant::now() < *self.down_until.lock())
    }
}

pub struct Network {
    pub world: Arc<World>,
    pub generation: u32,
}

impl Network {
    /// `thread` is given for a request that makes a run.
    async fn send<T>(
        &self,
        thread: Option<&ThreadId>,
        call: impl AsyncFnOnce(LocalClient) -> Result<T, ClientError>,
    ) -> Result<T, ClientError> {
        let world = &self.world;
        if *world.generation.lock() != self.generation {
            std::future::pending::<()>().await;
        }
        let lost = || match thread {
            Some(thread) => ClientError::OutcomeUnknown {
                thread_id: (world.kind != Kind::Bare).then(|| thread.clone()),
                cause: "lost".into(),
            },
            None => ClientError::Unreachable("lost".into()),
        };
        sleep(world.up_to(MAX_LATENCY)).await;
        let server = world.server();
        if server.is_stopping() || world.fault() {
            return Err(if world.chance(50) {
                lost()
            } else {
                ClientError::Unreachable("refused".into())
            });
        }
        let outcome = call(server.client()).await;
        sleep(world.up_to(MAX_LATENCY)).await;
        if world.fault() { Err(lost()) } else { outcome }
    }

    /// Makes a repeated request run again, as it would on other servers.
    fn rekey(&self, run: &mut RunRequest) -> Uuid {
        let key = run.key;
        if self.world.kind != Kind::Native {
            (run.key, run.strategy) = (Uuid::new_v4(), UpdateStrategy::Interrupt);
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
