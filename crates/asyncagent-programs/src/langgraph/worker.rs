//! One Python process, which works on many jobs at once.

use std::{
    collections::{BTreeMap, HashMap},
    sync::{
        Arc, Weak,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use asyncagent_core::Question;
use futures::StreamExt;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use serde_json::{Value, value::RawValue};
use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader},
    sync::{Notify, SetOnce, mpsc},
    time::{sleep, timeout},
};
use tokio_util::{
    codec::{AnyDelimiterCodec, FramedRead},
    sync::{CancellationToken, DropGuard},
};

use super::{
    Project,
    checkpoints::{Batch, Put},
    loopback::{Call, Calls},
};
use crate::{Output, Pipes, Process, ProgramError, json_lines, last_words, plain::Plain};

/// How long a job has to stop before its process is replaced.
const STOP_WITHIN: Duration = Duration::from_secs(2);
/// No other job can reach a checkpoint in a process whose event loop has been held this long.
const HELD_FOR: Duration = Duration::from_secs(5);

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Said {
    Ready(()),
    Broken(String),
    Pong(()),
    Call(Call),
    HangUp(()),
    Get(String),
    Put(Put),
    Writes(String, Batch),
    /// The graph's state, and the keys of it that are no output.
    Values(BTreeMap<String, Box<RawValue>>, Vec<String>),
    /// Its mode, its subgraph and its data.
    Event(String, Vec<String>, Box<RawValue>),
    /// The nodes that a graph which has failed would go on with.
    Next(Vec<String>),
    End(End),
    /// None of the job's code is running any more.
    Gone(()),
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum End {
    Done(Option<Value>),
    Paused { next: Vec<String>, asked: Vec<Question> },
    Failed(String),
}

/// Why a worker has ended.
#[derive(Clone)]
pub enum Death {
    /// The project can't be loaded.
    Broken(String),
    /// We ended it.
    Replaced,
    Crashed {
        why: String,
        jobs: usize,
    },
}

/// The way to write to a worker. It never waits.
#[derive(Clone)]
pub struct Outbox(mpsc::UnboundedSender<Vec<u8>>);

impl Outbox {
    pub fn send(&self, kind: &str, number: u64, body: impl Serialize) {
        self.write(&(kind, number, body));
    }

    fn write(&self, message: &impl Serialize) {
        let mut line = serde_json::to_vec(message).unwrap_or_default();
        line.push(b'\n');
        // A worker that has died tells its jobs by itself.
        let _ = self.0.send(line);
    }
}

struct Entry {
    /// `None` once the job is no longer wanted.
    inbox: Option<mpsc::UnboundedSender<(u64, Said)>>,
    _present: DropGuard,
}

/// The process stops when this is dropped.
pub struct Worker {
    process: Process,
    pub outbox: Outbox,
    jobs: Mutex<HashMap<u64, Entry>>,
    numbers: AtomicU64,
    ready: SetOnce<()>,
    pong: Notify,
    is_retiring: AtomicBool,
    pub death: SetOnce<Death>,
    /// Where its jobs go on after a crash, and how many have.
    pub heirs: Mutex<([Weak<Worker>; 2], usize)>,
}

impl Worker {
    pub fn start(project: &Project) -> Result<Arc<Self>, ProgramError> {
        let (process, Pipes { mut stdin, stdout, stderr }) = project.program().spawn()?;
        let (outbox, mut lines) = mpsc::unbounded_channel::<Vec<u8>>();
        tokio::spawn(async move {
            let mut batch = Vec::new();
            while lines.recv_many(&mut batch, 256).await > 0 {
                stdin.write_all(&std::mem::take(&mut batch).concat()).await?;
            }
            std::io::Result::Ok(())
        });
        let worker = Arc::new(Self {
            process,
            outbox: Outbox(outbox),
            jobs: Mutex::default(),
            numbers: 1.into(),
            ready: SetOnce::new(),
            pong: Notify::new(),
            is_retiring: false.into(),
            death: SetOnce::new(),
            heirs: Mutex::default(),
        });
        worker.outbox.write(&project.orders());
        let calls = Calls::new(project.loopback.clone(), worker.outbox.clone());
        let (weak, log) =
            (Arc::downgrade(&worker), tokio::spawn(log(stderr, project.on_print.clone())));
        tokio::spawn(async move {
            let trouble = listen(&weak, stdout, calls).await;
            let Some(worker) = weak.upgrade() else { return };
            worker.process.clone().stop().await;
            let status =
                worker.process.ended().await.map_or_else(|it| it.to_string(), |it| it.to_string());
            let log = log.await.unwrap_or_default();
            let mut jobs = worker.jobs.lock();
            let why = trouble.unwrap_or_else(|| format!("{status}. {}", last_words(&log)));
            let _ = worker.death.set(Death::Crashed { why, jobs: jobs.len() });
            jobs.clear();
        });
        Ok(worker)
    }

    /// Waits until it has loaded the project, or has ended.
    pub async fn loaded(&self) -> Result<(), Death> {
        tokio::select! {
            biased;
            _ = self.ready.wait() => Ok(()),
            death = self.death.wait() => Err(death.clone()),
        }
    }

    pub fn is_ready(&self) -> bool {
        self.ready.initialized()
    }

    pub fn is_retiring(&self) -> bool {
        self.is_retiring.load(Relaxed)
    }

    pub fn takes_jobs(&self) -> bool {
        !self.is_retiring() && !self.death.initialized()
    }

    pub fn load(&self) -> usize {
        self.jobs.lock().len()
    }

    pub fn begin(self: Arc<Self>, order: &Value) -> Job {
        let (number, gone) = (self.numbers.fetch_add(1, Relaxed), CancellationToken::new());
        let (sender, inbox) = mpsc::unbounded_channel();
        let entry = Entry { inbox: Some(sender), _present: gone.clone().drop_guard() };
        let mut jobs = self.jobs.lock();
        jobs.extend((!self.death.initialized()).then_some((number, entry)));
        drop(jobs);
        self.outbox.send("start", number, order);
        Job { worker: self, number, inbox, gone }
    }

    /// Ends the process once the jobs that are still wanted have left it, or can't.
    async fn retire(self: Arc<Self>) {
        tracing::warn!("a stopped Python graph is still running, so its process is being replaced");
        while self.jobs.lock().values().any(|job| job.inbox.is_some()) {
            let pong = self.pong.notified();
            self.outbox.send("ping", 0, ());
            if timeout(HELD_FOR, pong).await.is_err() {
                break;
            }
            sleep(Duration::from_millis(50)).await;
        }
        let _ = self.death.set(Death::Replaced);
        self.process.clone().stop().await;
    }
}

/// Hands each line to its job, until the last. It gives any fault of the worker's.
async fn listen(worker: &Weak<Worker>, stdout: Output, mut calls: Calls) -> Option<String> {
    let mut lines = BufReader::new(json_lines(stdout)).lines();
    loop {
        let line = match lines.next_line().await {
            Ok(line) => line?,
            Err(_) => return Some("a state or an event is larger than the limit of 64 MiB".into()),
        };
        let worker = worker.upgrade()?;
        let (job, request, said) = match serde_json::from_str(&line) {
            Ok(message) => message,
            Err(error) => match line.get(1..).and_then(|it| it.split_once(',')?.0.parse().ok()) {
                Some(job) => {
                    (job, 0, Said::End(End::Failed(format!("its output can't be read: {error}"))))
                }
                // The interpreter's own start-up may print.
                None => continue,
            },
        };
        match said {
            Said::Ready(()) => drop(worker.ready.set(())),
            Said::Broken(why) => drop(worker.death.set(Death::Broken(why))),
            Said::Pong(()) => worker.pong.notify_waiters(),
            Said::Call(call) => calls.begin(request, call),
            Said::HangUp(()) => calls.end(request),
            Said::Gone(()) => drop(worker.jobs.lock().remove(&job)),
            said => {
                let jobs = worker.jobs.lock();
                jobs.get(&job).and_then(|it| it.inbox.as_ref()?.send((request, said)).ok());
            }
        }
    }
}

pub type OnPrint = Arc<dyn Fn(&str) + Send + Sync>;

/// Passes on each line that a worker prints, and gives the last ones.
async fn log(stderr: Output, on_print: Option<OnPrint>) -> String {
    let mut lines = FramedRead::new(stderr, AnyDelimiterCodec::new(b"\n".into(), Vec::new()));
    let mut tail = String::new();
    while let Some(Ok(line)) = lines.next().await {
        let mut plain = Plain::default();
        plain.push(&line);
        on_print.iter().for_each(|print| print(plain.text()));
        tail = format!("{}\n{}", last_words(&tail), plain.text());
    }
    tail
}

/// One job in one worker. Dropping it tells the job to stop.
pub struct Job {
    pub worker: Arc<Worker>,
    number: u64,
    /// What it says, each with the number of any reply. It closes if the worker dies.
    pub inbox: mpsc::UnboundedReceiver<(u64, Said)>,
    gone: CancellationToken,
}

impl Job {
    /// To be run after this is dropped. It resolves once none of the job's code is running.
    pub fn stopped(&self) -> impl Future<Output = ()> + use<> {
        let (worker, gone) = (self.worker.clone(), self.gone.clone());
        async move {
            let _ = worker.loaded().await;
            if timeout(STOP_WITHIN, gone.cancelled()).await.is_err()
                && !worker.is_retiring.swap(true, Relaxed)
            {
                tokio::spawn(worker.clone().retire());
            }
            gone.cancelled().await;
        }
    }

    /// For a job that has ended by itself. A thread that it has left behind is its own business.
    pub fn forget(&self) {
        self.worker.jobs.lock().remove(&self.number);
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        if let Some(entry) = self.worker.jobs.lock().get_mut(&self.number) {
            entry.inbox = None;
            self.worker.outbox.send("stop", self.number, ());
        }
    }
}
