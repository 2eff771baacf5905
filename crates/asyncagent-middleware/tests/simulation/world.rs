//! A server that crashes, and the chances that the rest of the simulation draws on.

use std::{collections::HashMap, sync::Arc, time::Duration};

use asyncagent_middleware::{
    core::*,
    local::{
        store::{MemoryStore, Store},
        *,
    },
};
use axum::Router;
use parking_lot::Mutex;
use serde_json::Value;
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
    /// The runs of deleted threads.
    deleted: Mutex<Vec<Part>>,
}

/// An instruction is `NAME MILLISECONDS ENDING`. Each thing that it makes the task say has a mark.
async fn work(run: RunContext) -> Result<String, GraphError> {
    let text = run.text();
    let [name, delay, ending] = text.split(' ').collect::<Vec<_>>()[..] else { panic!("{text}") };
    let delay = Duration::from_millis(if run.run().is_answer() { 0 } else { delay.parse()? });
    let mut marks = format!("[{name}]");
    for quarter in 0..4 {
        match ending {
            "tell" | "consult" if quarter < 3 => {
                run.tell(format!("[{name}-note{quarter}]")).await?
            }
            "listen" => marks.extend(run.inbox().await?.iter().map(|steer| mark(&steer.text()))),
            _ => {}
        }
        sleep(delay / 4).await;
    }
    match ending {
        "fail" => Err(marks.into()),
        "ask" => {
            for question in [marks, format!("[{name}b]")] {
                let answer = run.ask(question.as_str())?;
                if answer != question {
                    return Err(format!("{MISDIRECTED} {answer} was given to {question}").into());
                }
            }
            Ok(format!("[{name}c]"))
        }
        "consult" => {
            let answer = run.ask_supervisor(&marks)?;
            Ok(format!("[{name}b]{}", instruction_in(&answer).map(mark).unwrap_or_default()))
        }
        _ => Ok(marks),
    }
}

pub fn mark(instruction: &str) -> String {
    format!("[{}]", instruction.split(' ').next().unwrap())
}

/// The model answers with an instruction, and the person with the question's own text.
fn instruction_in(answer: &Value) -> Option<&str> {
    answer.as_str().filter(|text| text.starts_with('i'))
}

/// A run, as what came of an instruction.
#[derive(Clone)]
pub struct Part {
    pub instruction: String,
    /// How many answers came between the two.
    pub answers: usize,
    pub run: Arc<Run>,
}

async fn boot(store: &MemoryStore) -> Server {
    let server = Server::builder().store(store.reopen()).start().await.unwrap();
    server.register("worker", work);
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

    async fn stored_runs(&self, query: &RunQuery) -> Vec<Part> {
        let (server, mut parts) = (self.server(), Vec::new());
        let runs = server.runs(query).await.unwrap();
        // Its work went on in the run of a steer.
        let handed_over = |run: &Run| {
            let next = runs.iter().find(|next| run.next_run.as_ref() == Some(&next.id));
            next.is_some_and(|next| next.input == run.input && !next.is_answer())
        };
        for run in runs.iter().filter(|run| !run.input.is_empty() && !handed_over(run)) {
            let part = |instruction: &str, answers| Part {
                instruction: instruction.into(),
                answers,
                run: run.clone(),
            };
            let own = run.input.end - 1..run.messages.as_ref().unwrap().end;
            let messages = server.messages(&run.thread_id, own).await.unwrap();
            let given = messages.iter().filter(|message| message.role == Role::Human);
            parts.extend(given.map(|message| part(&message.text(), run.answers.len())));
            let letters = self.store.inbox(&run.thread_id, run.answers.clone()).await.unwrap();
            if let Some(Letter::Answer { value, .. }) = letters.last() {
                parts.extend(instruction_in(value).map(|instruction| part(instruction, 0)));
            }
        }
        parts
    }

    /// Every run that had its turn, with its instruction.
    pub async fn runs(&self) -> Vec<Part> {
        let stored = self.stored_runs(&RunQuery::default()).await;
        [stored, self.deleted.lock().clone()].concat()
    }

    /// The notes of each run that is still stored, in order.
    pub async fn notes(&self) -> Vec<(Arc<Run>, Vec<String>)> {
        let (server, mut all) = (self.server(), Vec::new());
        for run in server.runs(&RunQuery::default()).await.unwrap() {
            all.push((run.clone(), server.notes(&run, 0).await.unwrap()));
        }
        all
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
