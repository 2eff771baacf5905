//! Tasks from a script or a terminal.

mod output;
mod remote;

use std::{process::ExitCode, time::Duration};

use anyhow::{Context, Result, bail};
use asyncagent_core::{
    ClientError, Launch, Message, Observation, RunRequest, Status, UpdateStrategy, check_each,
    in_order,
};
use output::{Output, Row};
use remote::Remote;
use tokio::time::Instant;

const FAILED: u8 = 1;
const UNFINISHED: u8 = 3;
const UNDONE: u8 = 4;

#[derive(clap::Args)]
#[command(
    after_help = "Exit codes: 0 done, 1 a task failed, timed out or was cancelled, 2 wrong usage,\n\
    3 a task is unfinished or waits for a person, 4 the request couldn't be carried out."
)]
pub struct Options {
    #[command(subcommand)]
    action: Action,
    /// Our server, or any other of the LangGraph dialect.
    #[arg(long, global = true, env = remote::URL_VARIABLE, hide_env_values = true, default_value = "http://127.0.0.1:2024")]
    url: String,
    /// A header for each request, as `NAME: VALUE`.
    #[arg(long, global = true)]
    header: Vec<String>,
    /// Prints JSON.
    #[arg(long, global = true)]
    json: bool,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Starts a task, and prints its id.
    Start {
        /// The graph to run.
        graph: String,
        /// The task, or `-` to read it from standard input.
        text: String,
        /// Waits for it, and prints its outcome.
        #[arg(long)]
        wait: bool,
    },
    /// Shows a task's status, and its result if it has one.
    Check { id: String },
    /// Gives a task new instructions, interrupting it.
    Update {
        id: String,
        /// The instructions, or `-` to read them from standard input.
        text: String,
        /// Lets the current run end first. On other servers than ours, this waits for that.
        #[arg(long)]
        enqueue: bool,
    },
    /// Stops a task.
    Cancel { id: String },
    /// Lists the latest tasks.
    List {
        /// Only those with this status.
        #[arg(long, value_parser = ["pending", "running", "waiting", "success", "error", "cancelled", "timeout"], ignore_case = true)]
        status: Option<String>,
        /// How many threads to look at.
        #[arg(long, default_value_t = 50, value_parser = clap::value_parser!(u16).range(1..=1000))]
        limit: u16,
    },
    /// Waits until tasks end or ask a person.
    Wait {
        #[arg(required = true)]
        ids: Vec<String>,
        /// Only until the first does.
        #[arg(long)]
        any: bool,
        /// For at most this long, such as `10m`.
        #[arg(long, value_parser = humantime::parse_duration)]
        timeout: Option<Duration>,
    },
    /// Answers a task that is waiting for a person.
    Answer { id: String, text: String },
    /// Prints a task's messages as they come, until it ends.
    Follow { id: String },
}

pub async fn run(Options { action, url, header, json }: Options) -> ExitCode {
    let output = Output { json };
    let outcome = async { act(&Remote::new(&url, &header)?, &output, action).await };
    ExitCode::from(outcome.await.unwrap_or_else(|error| {
        output.failure(&match error.downcast_ref() {
            Some(ClientError::Unreachable(cause)) => {
                format!("no server answers at {url} ({cause}). Start one with `asyncagent serve`, or pass --url")
            }
            Some(missing @ ClientError::NotFound(_)) => format!("{missing}. Give the whole id, as `asyncagent task list` shows it"),
            Some(ClientError::Http { status: 401, .. }) => "the server wants a key: set ASYNCAGENT_API_KEY and ASYNCAGENT_URL, or pass --header".into(),
            _ => format!("{error:#}"),
        });
        UNDONE
    }))
}

fn exit_code(row: &Row) -> u8 {
    match &row.seen.status {
        Status::Success => 0,
        status if status.is_terminal() => FAILED,
        _ => UNFINISHED,
    }
}

fn instruction(text: String) -> Result<Vec<Message>> {
    let text = if text == "-" {
        std::io::read_to_string(std::io::stdin()).context("standard input can't be read")?
    } else {
        text
    };
    let text = text.trim_start_matches('\u{feff}');
    if text.trim().is_empty() {
        bail!("the text is empty");
    }
    Ok(vec![Message::human(text)])
}

async fn act(remote: &Remote, output: &Output, action: Action) -> Result<u8> {
    let (client, sent) = (&remote.client, || Observation::new(Status::Pending));
    match action {
        Action::Start { graph, text, wait: waits } => {
            let launch =
                Launch::new(RunRequest::new(graph.as_str(), instruction(text)?)).described();
            let description = remote::description(&launch.metadata);
            let mut rows = [Row {
                task: client.start(launch).await?,
                graph_id: graph,
                description,
                seen: sent(),
            }];
            if waits {
                wait(remote, output, &mut rows, false, None)
                    .await
                    .with_context(|| format!("task {} was started", rows[0].task.task_id))?;
                output.detail(&rows[0]);
                return Ok(exit_code(&rows[0]));
            }
            output.accepted(&rows[0]);
        }
        Action::Check { id } => {
            let row = remote.row(&id).await?;
            output.detail(&row);
            return Ok(exit_code(&row));
        }
        Action::Update { id, text, enqueue } => {
            let mut rows = [remote.row(&id).await?];
            let mut request = RunRequest::new(rows[0].graph_id.as_str(), instruction(text)?);
            if enqueue {
                request.strategy = UpdateStrategy::Enqueue;
                if !client.features().await?.queue {
                    wait(remote, output, &mut rows, false, None).await?;
                }
            }
            let [row] = rows;
            output.accepted(&Row {
                task: row.task.with_run(client.update(&row.task, request).await?),
                seen: sent(),
                ..row
            });
        }
        Action::Cancel { id } => {
            let mut rows = [remote.row(&id).await?];
            client.cancel(&rows[0].task).await?;
            rows[0].seen = sent();
            wait(remote, output, &mut rows, false, Some(Duration::from_secs(5))).await?;
            output.detail(&rows[0]);
            return Ok(if rows[0].seen.status.is_terminal() { 0 } else { UNFINISHED });
        }
        Action::List { status, limit } => {
            output.table(
                &remote.latest(limit.into(), status.as_deref().map(Status::from_wire)).await?,
            );
        }
        Action::Wait { ids, any, timeout } => {
            let rows = in_order(check_each(ids.iter().map(|id| remote.row(id)).collect())).await;
            let mut rows = rows.into_iter().collect::<Result<Vec<_>>>()?;
            wait(remote, output, &mut rows, any, timeout).await?;
            output.details(&rows);
            let codes =
                rows.iter().filter(|row| !any || !row.seen.status.is_working()).map(exit_code);
            return Ok(codes.max_by_key(|code| (*code == FAILED, *code)).unwrap_or(UNFINISHED));
        }
        Action::Answer { id, text } => {
            let row = remote.row(&id).await?;
            if row.seen.status != Status::Waiting {
                bail!("the task isn't waiting for an answer: it is {}", row.seen.status);
            }
            let run_id = client
                .answer(&row.task, text.into(), RunRequest::new(row.graph_id.as_str(), Vec::new()))
                .await?;
            output.accepted(&Row { task: row.task.with_run(run_id), seen: sent(), ..row });
        }
        Action::Follow { id } => return follow(remote, output, &id).await,
    }
    Ok(0)
}

async fn wait(
    remote: &Remote,
    output: &Output,
    rows: &mut [Row],
    any: bool,
    limit: Option<Duration>,
) -> Result<()> {
    let (began, mut pacer) = (Instant::now(), remote.pacer().await?);
    loop {
        remote.refresh(rows).await?;
        let working: Vec<_> = rows.iter().filter(|row| row.seen.status.is_working()).collect();
        if working.is_empty()
            || (any && working.len() < rows.len())
            || limit.is_some_and(|limit| began.elapsed() >= limit)
        {
            output.progress("");
            return Ok(());
        }
        output.progress(&format!(
            "{}s, {} to go. {}",
            began.elapsed().as_secs(),
            working.len(),
            working[0].summary()
        ));
        pacer.pause(rows).await;
    }
}

async fn follow(remote: &Remote, output: &Output, id: &str) -> Result<u8> {
    let (mut pacer, mut rows, mut shown) = (remote.pacer().await?, [remote.row(id).await?], 0);
    loop {
        let messages = remote.directory.messages(&rows[0].task.thread_id).await?;
        output.progress("");
        messages.iter().skip(shown).for_each(|message| output.message(message));
        shown = messages.len();
        if !rows[0].seen.status.is_working() {
            // For a person, the result is the last message above.
            rows[0].seen.result.take_if(|_| !output.json);
            output.detail(&rows[0]);
            return Ok(exit_code(&rows[0]));
        }
        let steps = rows[0].seen.progress.steps;
        loop {
            output.progress(&rows[0].summary());
            pacer.pause(&rows).await;
            remote.refresh(&mut rows).await?;
            // Where the server counts steps, the messages are fetched only after another.
            if steps.is_none()
                || rows[0].seen.progress.steps != steps
                || !rows[0].seen.status.is_working()
            {
                break;
            }
        }
    }
}
