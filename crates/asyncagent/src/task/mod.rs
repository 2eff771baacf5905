//! Tasks from a script or a terminal.

mod output;
mod remote;

use std::{collections::HashMap, process::ExitCode, time::Duration};

use anyhow::{Context, Result, bail};
use asyncagent_core::{ClientError, Status, UpdateStrategy, check_each, in_order};
use asyncagent_middleware::{Conversation, Instruction, NewTask, TaskError, TaskManager, TaskView};
use output::{Output, Row};
use remote::{Remote, SERVER};
use tokio::time::{Instant, timeout};

/// How often progress is read. An outcome shows at once.
const PACE: Duration = Duration::from_millis(500);
/// How long a wait outlasts its server, which may be restarting.
const PATIENCE: Duration = Duration::from_secs(30);

const FAILED: u8 = 1;
const UNFINISHED: u8 = 3;
const UNDONE: u8 = 4;

const DEFAULT_URL: &str = "http://127.0.0.1:2024";

#[derive(clap::Args)]
#[command(
    after_help = "Exit codes: 0 done, 1 a task failed, timed out or was cancelled, 2 wrong usage,\n\
    3 a task is unfinished or waits for a person, 4 the request couldn't be carried out."
)]
pub struct Options {
    #[command(subcommand)]
    action: Action,
    /// Our server, or any other of the LangGraph dialect.
    #[arg(long, global = true, env = remote::URL_VARIABLE, hide_env_values = true, default_value = DEFAULT_URL)]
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
    Answer {
        id: String,
        text: String,
        /// The question that this is for. Needed from a task's second question on.
        #[arg(long, value_name = "ID")]
        question: Option<String>,
    },
    /// Prints a task's messages as they come, until it ends.
    Follow { id: String },
}

pub async fn run(Options { action, url, header, json }: Options) -> ExitCode {
    let output = Output { json, url: Some(url.clone()).filter(|url| url != DEFAULT_URL) };
    let outcome = async { act(&Remote::new(&url, &header)?, &output, action).await };
    ExitCode::from(outcome.await.unwrap_or_else(|error| {
        let cause = match error.downcast_ref() {
            Some(TaskError::Client(cause) | TaskError::Unconfirmed(cause)) => Some(cause),
            _ => error.downcast_ref(),
        };
        output.failure(&match cause {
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

fn instruction(text: String) -> Result<String> {
    let text = if text == "-" {
        std::io::read_to_string(std::io::stdin()).context("standard input can't be read")?
    } else {
        text
    };
    Ok(text.trim_start_matches('\u{feff}').into())
}

async fn act(remote: &Remote, output: &Output, action: Action) -> Result<u8> {
    let subagents = remote.middleware(if let Action::Start { graph, .. } = &action {
        graph
    } else {
        SERVER
    })?;
    let mut conversation = Conversation::new("");
    let tasks = subagents.manage(&mut conversation);
    let attach = async |id: &String| {
        let task = tasks.attach(SERVER, id).await?;
        task.stale
            .clone()
            .map_or(Ok(task), |why| Err(TaskError::from(ClientError::Unreachable(why))))
    };
    let show = |task: TaskView| {
        let row = task.into();
        output.detail(&row);
        exit_code(&row)
    };
    let is_sent =
        |task: &TaskView| task.record.latest().run_id.is_some() || task.status().is_terminal();
    let has_stopped = |task: &TaskView| !task.status().is_working();
    let sent = match action {
        Action::Start { graph: _, text, wait } => {
            let task =
                tasks.start(NewTask::new(SERVER, instruction(text)?).without_parent()).await?;
            if wait {
                let ended =
                    until(&tasks, output, None, |tasks| tasks.iter().all(has_stopped)).await;
                return Ok(show(
                    ended.with_context(|| format!("task {} was started", task.id()))?.remove(0),
                ));
            }
            task
        }
        Action::Check { id } => return Ok(show(attach(&id).await?)),
        Action::Update { id, text, enqueue } => {
            attach(&id).await?;
            let strategy =
                if enqueue { UpdateStrategy::Enqueue } else { UpdateStrategy::Interrupt };
            tasks.update(&id, Instruction::new(instruction(text)?).with_strategy(strategy)).await?
        }
        Action::Cancel { id } => {
            attach(&id).await?;
            let task = match tasks.cancel(&id).await {
                Err(TaskError::Unconfirmed(ClientError::StillRunning)) => tasks.check(&id).await?,
                stopped => stopped?,
            };
            return Ok(if show(task) == UNFINISHED { UNFINISHED } else { 0 });
        }
        Action::List { status, limit } => {
            output.table(
                &remote.latest(limit.into(), status.as_deref().map(Status::from_wire)).await?,
            );
            return Ok(0);
        }
        Action::Wait { ids, any, timeout } => {
            in_order(check_each(ids.iter().map(attach).collect()))
                .await
                .into_iter()
                .try_for_each(|task| task.map(drop))?;
            let is_over = |tasks: &[TaskView]| {
                if any { tasks.iter().any(has_stopped) } else { tasks.iter().all(has_stopped) }
            };
            let ended: HashMap<_, _> = until(&tasks, output, timeout, is_over)
                .await?
                .into_iter()
                .map(|task| (task.id().clone(), task))
                .collect();
            let rows: Vec<Row> =
                ids.iter().filter_map(|id| Some(ended.get(id.trim())?.clone().into())).collect();
            output.details(&rows);
            let codes =
                rows.iter().filter(|row| !any || !row.seen.status.is_working()).map(exit_code);
            return Ok(codes.max_by_key(|code| (*code == FAILED, *code)).unwrap_or(UNFINISHED));
        }
        Action::Answer { id, text, question } => {
            answer(remote, output, &tasks, attach(&id).await?, question, text).await?
        }
        Action::Follow { id } => return follow(remote, &tasks, output, attach(&id).await?).await,
    };
    // Nobody would send it once this process has ended.
    let sent = if is_sent(&sent) {
        sent
    } else {
        until(&tasks, output, None, |tasks| tasks.iter().all(is_sent)).await?.remove(0)
    };
    if sent.record.latest().run_id.is_none() {
        bail!(sent.seen.and_then(|seen| seen.error).unwrap_or_default());
    }
    output.accepted(&sent.into());
    Ok(0)
}

async fn answer(
    remote: &Remote,
    output: &Output,
    tasks: &TaskManager<'_>,
    task: TaskView,
    meant: Option<String>,
    text: String,
) -> Result<TaskView> {
    let open =
        task.question().ok_or_else(|| TaskError::NotWaiting(task.status().clone()))?.id.clone();
    let row = Row::from(task);
    let refusal = match meant {
        Some(meant) => (meant != open).then_some("that is not the open question"),
        None => remote
            .has_asked_before(&row.task)
            .await?
            .then_some("this isn't the task's first question, so name it"),
    };
    if let Some(why) = refusal {
        bail!("nothing was answered: {why}.\n{}", output.asks(&row).unwrap_or_default());
    }
    Ok(tasks.answer(row.task.task_id.as_str(), &open, text).await?)
}

/// Shows the tasks' progress until `is_over` says so, or the limit passes.
async fn until(
    tasks: &TaskManager<'_>,
    output: &Output,
    limit: Option<Duration>,
    mut is_over: impl FnMut(&[TaskView]) -> bool,
) -> Result<Vec<TaskView>> {
    let (began, mut answered_at) = (Instant::now(), Instant::now());
    loop {
        let all = tasks.list().await;
        let is_late = limit.is_some_and(|limit| began.elapsed() >= limit);
        match all.iter().find_map(|task| task.stale.clone()) {
            Some(why) if is_late || answered_at.elapsed() > PATIENCE => {
                bail!(ClientError::Unreachable(why))
            }
            Some(_) => {}
            None => answered_at = Instant::now(),
        }
        let working: Vec<_> = all.iter().filter(|task| task.status().is_working()).collect();
        if is_late || is_over(&all) || working.is_empty() {
            output.progress("");
            return Ok(all);
        }
        output.progress(&format!(
            "{}s, {} to go. {}",
            began.elapsed().as_secs(),
            working.len(),
            Row::from(working[0].clone()).summary()
        ));
        let ids: Vec<_> = working.iter().map(|task| task.id().as_str()).collect();
        let _ = timeout(PACE, tasks.wait_any(&ids)).await;
    }
}

async fn follow(
    remote: &Remote,
    tasks: &TaskManager<'_>,
    output: &Output,
    mut task: TaskView,
) -> Result<u8> {
    let (steps, mut shown) = (|task: &TaskView| task.seen.as_ref()?.progress.steps, 0);
    loop {
        let messages = remote.directory.messages(&task.record.thread_id).await?;
        messages.iter().skip(shown).for_each(|message| output.message(message));
        shown = messages.len();
        if !task.status().is_working() {
            let mut row = Row::from(task);
            // For a person, the result is the last message above.
            row.seen.result.take_if(|_| !output.json);
            output.detail(&row);
            return Ok(exit_code(&row));
        }
        // Where the server counts steps, the messages are fetched only after another.
        let (before, began) = (steps(&task), Instant::now());
        let has_more = |now: &[TaskView]| {
            steps(&now[0]) != before || before.is_none() && began.elapsed() >= PACE
        };
        task = until(tasks, output, None, has_more).await?.remove(0);
    }
}
