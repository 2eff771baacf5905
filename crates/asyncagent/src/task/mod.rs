//! Tasks from a script or a terminal.

mod output;
mod remote;

use std::{collections::HashMap, path::PathBuf, process::ExitCode, time::Duration};

use anyhow::{Context, Result, bail};
use asyncagent_core::{
    ClientError, Decision, Question, Review, Status, UpdateStrategy, check_each, in_order,
};
use asyncagent_middleware::{Conversation, Instruction, NewTask, TaskError, TaskManager, TaskView};
use futures::future::try_join_all;
use output::{Output, Row};
use remote::{Remote, SERVER};
use serde_json::Value;
use tokio::time::{Instant, timeout};

use crate::terminal::{parse_json, typed_answer, warn};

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
        /// A JSON object to give it beside the text, or `@FILE` to read one.
        #[arg(long, value_name = "JSON")]
        input: Option<String>,
        /// Waits for it, and prints its outcome.
        #[arg(long)]
        wait: bool,
    },
    /// Shows a task's status and notes, and its result if it has one.
    Check { id: String },
    /// Saves the files of a task's result, and prints their paths. It replaces no file.
    Save {
        id: String,
        /// Where to put them.
        folder: PathBuf,
    },
    /// Prints what a task has changed in its workspace, and that hasn't been applied.
    Diff { id: String },
    /// Brings those changes into the checkout's files. A conflict changes nothing.
    Apply { id: String },
    /// Deletes a task's workspace and branch, with any work in them.
    Discard { id: String },
    /// Runs a task that failed, timed out or was cancelled again, from its last saved step.
    Retry {
        id: String,
        /// Waits for it, and prints its outcome.
        #[arg(long)]
        wait: bool,
    },
    /// Gives a task new instructions, interrupting it.
    Update {
        id: String,
        /// The instructions, or `-` to read them from standard input.
        text: String,
        /// Lets the current run end first. On other servers than ours, this waits for that.
        #[arg(long)]
        enqueue: bool,
        /// Gives them to the current run at its next step. Where that can't be done, they are queued.
        #[arg(long, conflicts_with = "enqueue")]
        steer: bool,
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
    /// Answers a task that is waiting.
    Answer {
        id: String,
        /// Words, or a JSON object or list. For an approval: yes, a reason to refuse, or a decision's JSON.
        text: String,
        /// Takes the answer for this, whatever it looks like.
        #[arg(long = "as", value_name = "KIND")]
        kind: Option<AnswerKind>,
        /// The question that this is for. Needed from a task's second question on.
        #[arg(long, value_name = "ID")]
        question: Option<String>,
    },
    /// Prints a task's messages as they come, until it ends.
    Follow { id: String },
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum AnswerKind {
    Text,
    Json,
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
            Some(ClientError::Http { status: status @ (401 | 403), body, .. }) => refusal(*status, body),
            Some(ClientError::Http { status: 409, message, .. }) => message.clone(),
            _ => format!("{error:#}"),
        });
        UNDONE
    }))
}

/// The client's own advice is about a subagent's configuration.
fn refusal(status: u16, body: &serde_json::Value) -> String {
    let why = body["detail"].as_str().unwrap_or("the server refused");
    match status {
        401 => {
            format!("{why}. For a key, set ASYNCAGENT_API_KEY and ASYNCAGENT_URL, or pass --header")
        }
        _ => why.into(),
    }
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

fn read_input(given: &str) -> Result<Value> {
    let Some(path) = given.strip_prefix('@') else {
        return parse_json(given.as_bytes()).map_err(anyhow::Error::msg).context("--input");
    };
    let bytes = std::fs::read(path).with_context(|| format!("--input: {path} can't be read"))?;
    parse_json(&bytes).map_err(anyhow::Error::msg).with_context(|| format!("--input: {path}"))
}

async fn row_with_notes(tasks: &TaskManager<'_>, task: TaskView) -> Result<Row> {
    let has_notes = task.record.runs().iter().any(|run| run.notes > 0);
    let notes = if has_notes { tasks.notes(task.id().as_str()).await? } else { Vec::new() };
    Ok(Row { notes, ..task.into() })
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
    let show = async |task: TaskView| {
        let row = row_with_notes(&tasks, task).await?;
        output.detail(&row);
        anyhow::Ok(exit_code(&row))
    };
    let review = async |id: String, review| {
        attach(&id).await?;
        output.reviewed(review, &tasks.review(&id, review).await?);
        Ok(0)
    };
    let is_sent =
        |task: &TaskView| task.record.latest().run_id.is_some() || task.status().is_terminal();
    let has_stopped = |task: &TaskView| !task.status().is_working();
    let waits =
        matches!(action, Action::Start { wait: true, .. } | Action::Retry { wait: true, .. });
    let sent = match action {
        Action::Start { text, input, .. } => {
            let task = NewTask::new(SERVER, instruction(text)?).without_parent();
            let input = input.map(|given| read_input(&given)).transpose()?;
            tasks.start(input.into_iter().fold(task, NewTask::with_input)).await?
        }
        Action::Retry { id, .. } => {
            attach(&id).await?;
            tasks.retry(&id).await?
        }
        Action::Check { id } => return show(attach(&id).await?).await,
        Action::Diff { id } => return review(id, Review::Diff).await,
        Action::Apply { id } => return review(id, Review::Apply).await,
        Action::Discard { id } => return review(id, Review::Discard).await,
        Action::Save { id, folder } => {
            let task = attach(&id).await?;
            if task.status().is_working() {
                output.failure(&format!("it has no result yet: it is {}", task.status()));
                return Ok(UNFINISHED);
            }
            let saved = tasks.save_files(&id, folder).await?;
            output.saved(&saved);
            return Ok(if saved.iter().all(Result::is_ok) { 0 } else { UNDONE });
        }
        Action::Update { id, text, enqueue, steer } => {
            let task = attach(&id).await?;
            if steer && task.status().is_working() && !task.takes_steers() {
                warn("This task can't be steered, so the message is queued until its run ends.");
            }
            let strategy = match (steer, enqueue) {
                (true, _) => UpdateStrategy::Steer,
                (_, true) => UpdateStrategy::Enqueue,
                _ => UpdateStrategy::Interrupt,
            };
            tasks.update(&id, Instruction::new(instruction(text)?).with_strategy(strategy)).await?
        }
        Action::Cancel { id } => {
            attach(&id).await?;
            let task = match tasks.cancel(&id).await {
                Err(TaskError::Unconfirmed(ClientError::StillRunning)) => tasks.check(&id).await?,
                stopped => stopped?,
            };
            return Ok(if show(task).await? == UNFINISHED { UNFINISHED } else { 0 });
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
            let named = ids.iter().filter_map(|id| ended.get(id.trim()).cloned());
            let rows = try_join_all(named.map(|task| row_with_notes(&tasks, task))).await?;
            output.details(&rows);
            let codes =
                rows.iter().filter(|row| !any || !row.seen.status.is_working()).map(exit_code);
            return Ok(codes.max_by_key(|code| (*code == FAILED, *code)).unwrap_or(UNFINISHED));
        }
        Action::Answer { id, text, kind, question } => {
            let value = match kind {
                Some(AnswerKind::Text) => text.into(),
                Some(AnswerKind::Json) => {
                    parse_json(text.as_bytes()).map_err(anyhow::Error::msg)?
                }
                None => typed_answer(&text),
            };
            answer(remote, output, &tasks, attach(&id).await?, question, value).await?
        }
        Action::Follow { id } => return follow(remote, &tasks, output, attach(&id).await?).await,
    };
    if waits {
        let ended = until(&tasks, output, None, |tasks| tasks.iter().all(has_stopped)).await;
        return show(ended.with_context(|| format!("task {} was started", sent.id()))?.remove(0))
            .await;
    }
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
    value: Value,
) -> Result<TaskView> {
    let open =
        task.question().ok_or_else(|| TaskError::NotWaiting(task.status().clone()))?.id.clone();
    let approval = task.question().and_then(Question::approval);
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
    let decisions = approval.and_then(|approval| approval.decide(&value).ok()).unwrap_or_default();
    let answered = tasks.answer(row.task.task_id.as_str(), &open, value).await?;
    if decisions.iter().any(|decision| matches!(decision, Decision::Reject { message: Some(_) })) {
        warn("That refused the call, with your words as the reason. Only a plain yes allows one.");
    }
    Ok(answered)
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
            let mut row = row_with_notes(tasks, task).await?;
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
