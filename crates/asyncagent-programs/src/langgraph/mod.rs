//! Python LangGraph graphs, in long-lived processes of the user's own interpreter.

mod attempt;
mod checkpoints;
mod interrupts;
mod loopback;
mod mirror;
mod pool;
mod worker;

use std::{
    collections::BTreeMap,
    convert::Infallible,
    fmt::Display,
    path::{Path, PathBuf},
    sync::Arc,
};

use asyncagent_asgi_local::{Aspect, Documents, Graph, GraphError, RunContext, Step, Thread};
use asyncagent_core::{JsonMap, async_trait};
use attempt::{Attempt, Parting};
use bytes::Bytes;
use futures::FutureExt;
use http::{Request, Response};
use http_body_util::BodyExt;
use loopback::Loopback;
use pool::Pool;
use serde_json::{Value, json};
use tower_service::Service;
use worker::{Death, End, OnPrint, Said};

use crate::{Program, ProgramError};

/// A run fails once it has been alone in this many processes that died, with no step in between.
const MAX_CRASHES: u32 = 3;

/// A project's graphs couldn't be loaded.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum ProjectError {
    /// Its interpreter can't be run.
    #[error(transparent)]
    Interpreter(#[from] ProgramError),
    /// What Python said, with any traceback.
    #[error("{0}")]
    Import(String),
}

/// Python graphs that share an interpreter, a folder and variables.
#[must_use]
pub struct Project {
    python: Program,
    graphs: BTreeMap<String, (String, String)>,
    paths: Vec<PathBuf>,
    env_file: Option<PathBuf>,
    max_workers: usize,
    loopback: Option<Loopback>,
    on_print: Option<OnPrint>,
}

impl Project {
    /// `python` is the interpreter, in the project's folder.
    pub fn new(python: Program) -> Self {
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        Self {
            python,
            graphs: BTreeMap::new(),
            paths: Vec::new(),
            env_file: None,
            max_workers: cores.min(8),
            loopback: None,
            on_print: None,
        }
    }

    /// The interpreter of the active environment, or else of this folder's `.venv`, or else `python3`.
    pub fn usual_python(folder: &Path) -> PathBuf {
        let active = |name| std::env::var_os(name).filter(|it| !it.is_empty()).map(PathBuf::from);
        let homes = [active("VIRTUAL_ENV"), Some(folder.join(".venv")), active("CONDA_PREFIX")];
        let mut found = homes.into_iter().flatten().map(|home| home.join("bin/python"));
        found.find(|python| python.exists()).unwrap_or("python3".into())
    }

    /// Adds a graph or a graph factory: a variable of a `.py` file, or of a module.
    pub fn with_graph(
        mut self,
        id: impl Into<String>,
        source: impl Into<String>,
        variable: impl Into<String>,
    ) -> Self {
        self.graphs.insert(id.into(), (source.into(), variable.into()));
        self
    }

    /// Adds a folder to import from, besides the project's own.
    pub fn with_path(mut self, folder: impl Into<PathBuf>) -> Self {
        self.paths.push(folder.into());
        self
    }

    /// Has each process read its variables from this file, with `python-dotenv`.
    pub fn with_env_file(self, file: impl Into<PathBuf>) -> Self {
        Self { env_file: Some(file.into()), ..self }
    }

    /// How many processes may share the runs. The default is one for each core, up to 8.
    pub fn with_max_workers(self, max_workers: usize) -> Self {
        Self { max_workers: max_workers.max(1), ..self }
    }

    /// Gets each line that the graphs print, and their tracebacks.
    pub fn on_print(self, print: impl Fn(&str) + Send + Sync + 'static) -> Self {
        Self { on_print: Some(Arc::new(print)), ..self }
    }

    /// Answers the requests of SDK clients that have no `url`. Give it the server's router.
    pub fn with_loopback<S, B>(self, router: S) -> Self
    where
        S: Service<Request<String>, Response = Response<B>, Error = Infallible, Future: Send>,
        S: Clone + Send + Sync + 'static,
        B: BodyExt<Data = Bytes, Error: Display> + Send + 'static,
    {
        let loopback: Loopback = Arc::new(move |request| {
            let mut router = router.clone();
            async move {
                let Ok(()) = std::future::poll_fn(|task| router.poll_ready(task)).await;
                let Ok(response) = router.call(request).await;
                response.map(|body| body.map_err(|error| error.to_string()).boxed_unsync())
            }
            .boxed()
        });
        Self { loopback: Some(loopback), ..self }
    }

    /// Starts a process, and gives each graph with its id once that has imported them all.
    pub async fn load(self) -> Result<Vec<(String, PythonGraph)>, ProjectError> {
        self.python.check()?;
        let ids = Vec::from_iter(self.graphs.keys().cloned());
        let pool = Arc::new(Pool::new(self));
        if let Err(Death::Broken(why) | Death::Crashed { why, .. }) =
            pool.least_busy()?.loaded().await
        {
            return Err(ProjectError::Import(why));
        }
        let graph =
            |id: String| (id.clone(), PythonGraph { id, pool: pool.clone(), max_concurrent: None });
        Ok(ids.into_iter().map(graph).collect())
    }

    fn program(&self) -> Program {
        let start = r#"import os; exec(compile(os.environ.pop("ASYNCAGENT_SHIM"), "<asyncagent>", "exec"))"#;
        self.python
            .clone()
            .with_args(["-u", "-c", start])
            .with_env("ASYNCAGENT_SHIM", include_str!("shim.py"))
    }

    /// The first line that a process reads.
    fn orders(&self) -> Value {
        let folder = self.python.folder().unwrap_or_default();
        let whole =
            |path: &Path| PathBuf::from_iter(folder.join(path).components()).display().to_string();
        let place = |(id, (source, variable)): (&String, &(String, String))| {
            let source =
                if source.ends_with(".py") { whole(source.as_ref()) } else { source.clone() };
            (id.clone(), json!([source, variable]))
        };
        json!({
            "paths": Vec::from_iter(self.paths.iter().chain([&folder]).map(|path| whole(path))),
            "env_file": self.env_file.as_deref().map(whole),
            "graphs": JsonMap::from_iter(self.graphs.iter().map(place)),
        })
    }
}

/// One graph of a [`Project`]. Its checkpoints are in its thread.
#[must_use]
pub struct PythonGraph {
    id: String,
    pool: Arc<Pool>,
    max_concurrent: Option<usize>,
}

impl PythonGraph {
    /// How many of its runs may be at work at once. The default is 1,000.
    pub fn with_max_concurrent(self, limit: usize) -> Self {
        Self { max_concurrent: Some(limit), ..self }
    }
}

#[async_trait]
impl Graph for PythonGraph {
    async fn run(&self, run: RunContext) -> Result<Step, GraphError> {
        let (mut attempt, mut crashes, mut heir) = (Attempt::new(&run)?, 0, None);
        loop {
            let order = attempt.order(&self.id)?;
            let begin = || {
                let job = heir.take().map_or_else(|| self.pool.least_busy(), Ok)?.begin(&order);
                let stopped = job.stopped();
                Ok((job, stopped))
            };
            let mut job = run.with_cleanup(begin).await?;
            drop(order);
            let death = match attempt.follow(&mut job).await? {
                Parting::Finished => return Ok(attempt.take_step()),
                Parting::Moving => continue,
                Parting::WorkerDied => job.worker.death.wait().await,
            };
            match death {
                Death::Broken(why) => return Err(why.as_str().into()),
                Death::Replaced => {}
                Death::Crashed { why, jobs } => {
                    crashes = if std::mem::take(&mut attempt.has_progressed) { 0 } else { crashes };
                    crashes += u32::from(*jobs == 1);
                    if crashes == MAX_CRASHES {
                        return Err(format!(
                            "its Python process died {crashes} times in one step: {why}"
                        )
                        .into());
                    }
                    tracing::warn!(thread_id = %run.thread_id(), "its Python process died, so the run goes on in another");
                    heir = Some(self.pool.heir_of(&job.worker)?);
                }
            }
        }
    }

    fn history_from(&self, _: &Thread, state: &JsonMap) -> usize {
        Documents::read(state).as_ref().map_or(0, attempt::given)
    }

    fn keeps_own_state(&self) -> bool {
        true
    }

    async fn describe(&self, aspect: Aspect) -> Result<Option<Value>, GraphError> {
        let config = json!({"configurable": {"graph_id": self.id}});
        let order = json!({"graph": self.id, "describe": aspect, "config": config});
        match self.pool.least_busy()?.begin(&order).inbox.recv().await {
            Some((_, Said::End(End::Done(description)))) => Ok(description),
            Some((_, Said::End(End::Failed(why)))) => Err(why.into()),
            _ => Err("its Python process has ended".into()),
        }
    }

    fn max_concurrent(&self) -> Option<usize> {
        self.max_concurrent.or(Some(1_000))
    }
}
