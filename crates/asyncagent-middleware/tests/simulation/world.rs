//! A server that crashes, and the chances that the rest of the simulation draws on.

use std::{collections::HashMap, sync::Arc, time::Duration};

use asyncagent_middleware::{
    core::*,
    local::{store::MemoryStore, *},
};
use axum::Router;
use parking_lot::Mutex;
use tokio::time::{Instant, sleep};

pub const MISDIRECTED: &str = "the answer for";
pub const MAX_LATENCY: Duration = Duration::from_millis(400);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    /// Our server: repeatable requests, a queue, and push.
    Native,
    /// Like LangGraph Server: a repeated request runs again, but runs can be looked up.
    Lookup,
    /// Four methods.
    Bare,
    /// The real HTTP client, on our server.
    OurHttp,
    /// The real `langgraph` client, on a server that has only LangGraph's routes.
    Langgraph,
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
    routes: Mutex<Option<Router>>,
    pub by_key: Mutex<HashMap<Uuid, RunId>>,
    /// The runs of deleted threads, each with its instruction.
    deleted: Mutex<Vec<(String, Arc<Run>)>>,
}

async fn boot(store: &MemoryStore) -> Server {
    let server = Server::builder().store(store.reopen()).start().await.unwrap();
    // An instruction is `NAME MILLISECONDS ENDING`.
    server.register("worker", |run: RunContext| async move {
        let text = run.text();
        let [name, delay, ending] = text.split(' ').collect::<Vec<_>>()[..] else {
            panic!("{text}")
        };
        if !run.run().is_answer() {
            sleep(Duration::from_millis(delay.parse()?)).await;
        }
        match ending {
            "fail" => Err(format!("[{name}]").into()),
            "ask" => {
                for question in [format!("[{name}]"), format!("[{name}b]")] {
                    let answer = run.ask(question.as_str())?;
                    if answer != question {
                        return Err(
                            format!("{MISDIRECTED} {answer} was given to {question}").into()
                        );
                    }
                }
                Ok(format!("[{name}c]"))
            }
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
            routes: Mutex::default(),
            deleted: Mutex::default(),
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
        (*self.server.lock(), *self.routes.lock()) = (server, None);
    }

    pub fn latency(&self, limit: Duration) -> Duration {
        // A call of the real client's is several requests.
        self.up_to(if self.kind == Kind::Langgraph { limit / 4 } else { limit })
    }

    pub fn routes(&self, make: impl FnOnce() -> Router) -> Router {
        self.routes.lock().get_or_insert_with(make).clone()
    }

    async fn stored_runs(&self, query: &RunQuery) -> Vec<(String, Arc<Run>)> {
        let (server, mut runs) = (self.server(), Vec::new());
        for run in server.runs(query).await.unwrap() {
            let input = server.messages(&run.thread_id, run.input.clone()).await.unwrap();
            runs.extend(input.last().map(|instruction| (instruction.text().into_owned(), run)));
        }
        runs
    }

    /// Every run that had its turn, with its instruction.
    pub async fn runs(&self) -> Vec<(String, Arc<Run>)> {
        let stored = self.stored_runs(&RunQuery::default()).await;
        [stored, self.deleted.lock().clone()].concat()
    }

    pub async fn delete(&self, thread: &ThreadId) {
        let runs = self.stored_runs(&RunQuery::on(thread)).await;
        self.deleted.lock().extend(runs);
        let _ = self.server().delete_thread(thread).await;
    }

    pub fn fault(&self) -> bool {
        *self.faulty.lock() && (self.chance(10) || Instant::now() < *self.down_until.lock())
    }
}
