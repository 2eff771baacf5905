//! Any program as an agent: the task on its stdin, the result on its stdout.

use std::time::Duration;

use asyncagent_asgi_local::{Graph, GraphError, RunContext, Step, open_files};
use asyncagent_core::{Message, async_trait, new_id, one_line};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    sync::watch,
    time::sleep,
};

use crate::{
    DEFAULT_CONCURRENCY, MAX_OUTPUT, Output, Pipes, Program, STDERR_FILE, at_once, instructions,
    last_words, log_tail, plain::Plain,
};

/// A graph that runs a program for each run. A non-zero exit is an error, and lines on its
/// standard error show as progress.
#[must_use]
pub struct CommandAgent {
    program: Program,
    max_concurrent: usize,
    rerun: bool,
}

impl CommandAgent {
    /// Runs this program, four at a time.
    pub fn new(program: Program) -> Self {
        Self { program, max_concurrent: DEFAULT_CONCURRENCY, rerun: false }
    }

    /// How many may run at once. Others are `pending`.
    pub fn with_max_concurrent(self, max_concurrent: usize) -> Self {
        Self { max_concurrent, ..self }
    }

    /// Whether to run it again after a restart cut it off. By default that is an error.
    pub fn with_rerun(self, rerun: bool) -> Self {
        Self { rerun, ..self }
    }

    /// Streams its output as the run's draft, and returns it as a reply.
    async fn read_reply(
        &self,
        mut stdout: Output,
        run: &RunContext,
        news: &watch::Sender<News>,
    ) -> Result<Message, GraphError> {
        let (mut plain, mut chunk) = (Plain::default(), Vec::with_capacity(64 << 10));
        let (id, mut streamed, mut is_as_streamed) = (new_id().to_string(), 0, true);
        while stdout.read_buf(&mut chunk).await? > 0 {
            plain.push(&chunk);
            chunk.clear();
            if plain.text().len() > MAX_OUTPUT {
                let name = self.program.name();
                return Err(format!("`{name}` wrote more than the limit of 32 MiB").into());
            }
            // A draft can't be taken back, so a spinner's first frame stays in it.
            if let Some(start) = plain.take_rewind().filter(|start| *start < streamed) {
                run.stream_text(&id, "\n");
                (streamed, is_as_streamed) = (start, false);
            }
            let (settled, redrawn) = plain.split();
            if settled.len() > streamed {
                run.stream_text(&id, &settled[streamed..]);
                streamed = settled.len();
            }
            if !redrawn.trim().is_empty() {
                news.send_modify(|news| news.activity = Some(one_line(redrawn, 200)));
            }
        }
        let mut reply = Message::ai(plain.text().trim_end_matches(['\r', '\n']));
        reply.id = is_as_streamed.then_some(id);
        Ok(reply)
    }
}

/// What there is to show of a command at work.
#[derive(Default)]
struct News {
    activity: Option<String>,
    log: String,
}

fn with_log(step: Step, log: &str) -> Step {
    if log.trim().is_empty() { step } else { step.with_file(STDERR_FILE, log) }
}

/// Saves the latest news once a second at most, so that a cancel or a crash leaves the log too.
async fn report(run: &RunContext, mut news: watch::Receiver<News>) -> Result<(), GraphError> {
    loop {
        news.changed().await?;
        let step = {
            let news = news.borrow_and_update();
            news.activity.iter().fold(with_log(Step::default(), &news.log), Step::with_activity)
        };
        run.save(step).await?;
        sleep(Duration::from_secs(1)).await;
    }
}

#[async_trait]
impl Graph for CommandAgent {
    async fn run(&self, run: RunContext) -> Result<Step, GraphError> {
        let name = self.program.name();
        if run.attempt() > 1 && !self.rerun {
            return Err(format!("`{name}` was interrupted by a restart. It may have had effects, so it was not run again").into());
        }
        let _files = open_files::reserve_for_a_program().await;
        let start = || {
            let (process, pipes) = self.program.for_task(&run)?.spawn()?;
            Ok(((process.clone(), pipes), process.stop()))
        };
        let (process, Pipes { mut stdin, stdout, stderr }) = run.with_cleanup(start).await?;

        let (news, latest) = watch::channel(News::default());
        let task = instructions::with_history(run.given());
        // A program may exit without reading its task.
        let feed = async move { stdin.write_all(task.as_bytes()).await.or(Ok(())) };
        let read_log = log_tail(stderr, |log| {
            let line = log.lines().rfind(|line| !line.trim().is_empty());
            news.send_replace(News {
                activity: line.map(|line| one_line(line, 200)),
                log: log.into(),
            });
        });
        let read = async {
            tokio::try_join!(self.read_reply(stdout, &run, &news), async { Ok(read_log.await) })
        };
        let (mut reply, log) = tokio::select! {
            read = read => read?,
            Err(error) = async { tokio::try_join!(feed, report(&run, latest)) } => return Err(error),
        };

        let (status, said) = (process.ended().await?, last_words(&log));
        if !status.success() {
            let partial = Vec::from_iter(Some(reply).filter(Message::is_reply));
            run.save(with_log(partial.into(), &log)).await?;
            return Err(format!("`{name}` failed ({status}). {said}").trim_end().into());
        }
        if !reply.is_reply() && !said.is_empty() {
            reply = Message::ai(format!(
                "`{name}` gave no output. Its standard error ends with:\n{said}"
            ));
        }
        Ok(with_log(reply.into(), &log))
    }

    fn max_concurrent(&self) -> Option<usize> {
        Some(at_once(self.max_concurrent))
    }
}
