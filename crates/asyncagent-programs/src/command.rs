//! Any program as an agent: the task on its stdin, the result on its stdout.

use std::{fmt::Write, process::ExitStatus, time::Duration};

use asyncagent_asgi_local::{Graph, GraphError, RunContext, Step, open_files};
use asyncagent_core::{Message, Role, Uuid, async_trait, one_line};
use serde_json::json;
use tokio::{
    io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, AsyncWriteExt, BufReader},
    sync::SetOnce,
    time::{Instant, sleep},
};

use crate::Program;

const DEFAULT_CONCURRENCY: usize = 4;
const MAX_OUTPUT: usize = 32 << 20;
/// How much of the end of stderr an error shows.
const STDERR_TAIL: usize = 2_000;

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
}

/// A program remembers nothing, so it gets every instruction, after whatever it said before.
fn task_text(messages: &[Message]) -> String {
    let new = messages
        .iter()
        .rposition(|message| message.role != Role::Human)
        .map_or(0, |place| place + 1);
    let mut text = String::new();
    if new > 0 {
        text.push_str("The conversation so far, one JSON message a line:\n");
        for message in &messages[..new] {
            let _ = writeln!(
                text,
                "{}",
                json!({"role": message.role.as_role(), "content": spelled_out(message)})
            );
        }
        text.push_str("\nYour task now:\n");
    }
    text + &messages[new..].iter().map(spelled_out).collect::<Vec<_>>().join("\n\n")
}

fn spelled_out(message: &Message) -> String {
    let mut message = message.clone();
    message.spell_out_input();
    message.text().into_owned()
}

/// The lines of one of a command's pipes, whatever bytes are in them.
struct Lines<'a, R> {
    reader: BufReader<R>,
    exited: &'a SetOnce<ExitStatus>,
}

impl<'a, R: AsyncRead + Unpin> Lines<'a, R> {
    fn new(pipe: Option<R>, exited: &'a SetOnce<ExitStatus>) -> Result<Self, GraphError> {
        Ok(Self { reader: BufReader::new(pipe.ok_or("the command has no pipe")?), exited })
    }

    async fn next(&mut self) -> Result<Option<String>, GraphError> {
        let (mut line, mut bounded) = (Vec::new(), (&mut self.reader).take(MAX_OUTPUT as u64 + 1));
        tokio::select! {
            biased;
            read = bounded.read_until(b'\n', &mut line) => drop(read?),
            // A daemon that left the group may hold the pipe open for ever.
            () = async { self.exited.wait().await; sleep(Duration::from_secs(1)).await } => {}
        }
        Ok((!line.is_empty()).then(|| String::from_utf8_lossy(&line).into_owned()))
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
        let (mut child, group) = self.program.spawn()?;
        let (stdin, stdout, stderr) =
            (child.stdin.take(), child.stdout.take(), child.stderr.take());
        let (id, mut output, mut complaints) =
            (Uuid::now_v7().to_string(), String::new(), String::new());
        let exited = SetOnce::new();
        let feed = async {
            if let Some(mut stdin) = stdin {
                // A program may exit without reading its task.
                let _ = stdin.write_all(task_text(run.given()).as_bytes()).await;
            }
            std::future::pending().await
        };
        let read_output = async {
            let mut lines = Lines::new(stdout, &exited)?;
            while let Some(line) = lines.next().await? {
                if output.len() + line.len() > MAX_OUTPUT {
                    return Err(format!("`{name}` wrote more than the limit of 32 MiB").into());
                }
                output.push_str(&line);
                run.stream_text(&id, &line);
            }
            Ok::<_, GraphError>(())
        };
        let read_complaints = async {
            let (mut lines, mut next_report) = (Lines::new(stderr, &exited)?, Instant::now());
            while let Some(line) = lines.next().await? {
                complaints.push_str(&line);
                complaints.drain(
                    ..complaints.floor_char_boundary(complaints.len().saturating_sub(STDERR_TAIL)),
                );
                if Instant::now() >= next_report && !line.trim().is_empty() {
                    next_report = Instant::now() + Duration::from_secs(1);
                    run.progress(one_line(&line, 200)).await?;
                }
            }
            Ok(())
        };
        let exit = async {
            exited.set(child.wait().await?)?;
            // What it left running would hold the pipes open.
            drop(group);
            Ok::<_, GraphError>(())
        };
        tokio::select! {
            () = feed => {}
            done = async { tokio::try_join!(read_output, read_complaints, exit) } => drop(done?),
        }

        let mut reply = Message::ai(output.trim_end_matches(['\r', '\n']));
        reply.id = Some(id);
        match exited.get().ok_or("the command has no exit status")? {
            status if status.success() => Ok(reply.into()),
            status => {
                if reply.is_reply() {
                    run.save(reply).await?;
                }
                Err(format!("`{name}` failed ({status}). {}", complaints.trim()).trim_end().into())
            }
        }
    }

    fn max_concurrent(&self) -> Option<usize> {
        if self.max_concurrent > open_files::programs_at_once() {
            open_files::warn("fewer commands run at once than `max_concurrent` allows");
        }
        // A run that waits for files while `pending` is known not to have begun.
        Some(self.max_concurrent.min(open_files::programs_at_once()))
    }
}
