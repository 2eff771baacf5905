//! Any agent of the Agent Client Protocol, as a graph.

mod link;
mod permission;
mod session;
mod transcript;

use std::time::Duration;

use asyncagent_asgi_local::{Graph, GraphError, RunContext, Step, open_files};
use asyncagent_core::async_trait;
use link::Link;
use session::Session;
use tokio::{sync::Mutex, time::timeout};

use crate::{DEFAULT_CONCURRENCY, Program, STDERR_FILE, at_once, last_words};

/// A graph that gives each task a session of a coding agent's. The agent's messages and tool calls
/// are the task's transcript, and its requests for permission are questions for a person.
#[must_use]
pub struct AcpAgent {
    program: Program,
    mode: Option<String>,
    max_concurrent: usize,
    /// Whether it has started once. An agent's first start sets up its files, and two at once can break them.
    has_started: Mutex<bool>,
}

impl AcpAgent {
    /// Starts this program for each run, four at a time.
    pub fn new(program: Program) -> Self {
        Self { program, mode: None, max_concurrent: DEFAULT_CONCURRENCY, has_started: false.into() }
    }

    /// Puts each session in the agent's mode with this id. The default is the agent's own.
    pub fn with_mode(self, mode: impl Into<String>) -> Self {
        Self { mode: Some(mode.into()), ..self }
    }

    /// How many may be at work at once. One that waits for a person doesn't count.
    pub fn with_max_concurrent(self, max_concurrent: usize) -> Self {
        Self { max_concurrent, ..self }
    }
}

#[async_trait]
impl Graph for AcpAgent {
    async fn run(&self, run: RunContext) -> Result<Step, GraphError> {
        // The agents that have the files may need this slot, to go on after a question.
        let _files = match futures::FutureExt::now_or_never(open_files::reserve_for_a_program()) {
            Some(files) => files,
            None => run.idle(open_files::reserve_for_a_program()).await,
        };
        let program = self.program.for_task(&run)?;
        let first = Some(self.has_started.lock().await).filter(|has_started| !**has_started);
        let mut session =
            Session::new(run.clone(), Link::open(&program, &run).await?, program.folder()?);
        let work = async {
            let (id, prompt) = session.open(self.mode.as_deref()).await?;
            first.into_iter().for_each(|mut has_started| *has_started = true);
            session.work(id, prompt).await
        };
        let error = match work.await {
            Ok(step) => return Ok(step),
            Err(error) => error,
        };

        // A broken connection shows before the exit that explains it.
        let Link { process, mut log, .. } = session.link;
        let exit = timeout(Duration::from_millis(500), process.ended()).await.ok().transpose()?;
        while exit.is_some() && log.changed().await.is_ok() {}
        let (name, log) = (program.name(), log.borrow().clone());
        if !log.trim().is_empty() {
            run.save(Step::default().with_file(STDERR_FILE, &log)).await?;
        }
        Err(match exit {
            Some(status) => format!("`{name}` exited ({status}): {error}. {}", last_words(&log))
                .trim_end()
                .into(),
            None => format!("`{name}` failed: {error}").into(),
        })
    }

    fn max_concurrent(&self) -> Option<usize> {
        Some(at_once(self.max_concurrent))
    }
}
