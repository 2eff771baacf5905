use std::{collections::HashMap, time::Duration};

use asyncagent_core::{
    ClientError, Launch, Lineage, Location, Message, Mode, Origin, RunRecord, RunRequest, Status,
    TaskRecord, TaskRef, ThreadId, Unanswered, Uuid, clock, mend,
};
use futures::{
    FutureExt,
    future::{BoxFuture, Shared},
};
use parking_lot::Mutex;
use tokio::time::Instant;

use super::{Args, Failure, Reply, limits};
use crate::{
    conversation::derive,
    report::{Report, shorten},
    subagents::Subagent,
    tracking::{CALL_LIMIT, LOOK_LIMIT, detached, looking, sending},
    turn::Turn,
};

type Launched = Result<TaskRef, ClientError>;
type UnderWay = Shared<BoxFuture<'static, Launched>>;

/// Launches over a network whose tool call hasn't taken their outcome yet. One that is cut off
/// goes on, so that a replay or a clean-up in this process learns what came of it.
#[derive(Default)]
pub struct Launches(Mutex<HashMap<Uuid, (Instant, UnderWay)>>);

impl Launches {
    const KEPT_FOR: Duration = Duration::from_secs(3600);

    async fn send(&self, subagent: &Subagent, launch: Launch) -> Launched {
        let (client, key) = (subagent.deployment.client().clone(), launch.run.key);
        if subagent.location == Location::InProcess {
            return client.start(launch).await;
        }
        let outcome = detached(async move { sending(client.start(launch)).await }).boxed().shared();
        {
            let mut launches = self.0.lock();
            if launches.len() == launches.capacity() {
                launches.retain(|_, (sent_at, _)| sent_at.elapsed() < Self::KEPT_FOR);
            }
            launches.insert(key, (Instant::now(), outcome.clone()));
        }
        let outcome = outcome.await;
        self.0.lock().remove(&key);
        outcome
    }

    /// Whether this process sent the launch, and can't tell that it failed. It may yet land.
    fn was_sent(&self, key: Uuid) -> bool {
        let outcome = self.0.lock().get(&key).and_then(|(_, outcome)| outcome.peek().cloned());
        matches!(outcome, Some(Err(ClientError::OutcomeUnknown { .. })))
    }

    /// The task that an earlier try of this launch made, or `None` if it certainly made none.
    async fn find(&self, subagent: &Subagent, key: Uuid) -> Result<Option<TaskRef>, ClientError> {
        let under_way = self.0.lock().get(&key).map(|(_, outcome)| outcome.clone());
        if let Some(outcome) = under_way {
            match outcome.await {
                Ok(task) => return Ok(Some(task)),
                Err(ClientError::OutcomeUnknown { .. }) => {}
                Err(_) => return Ok(None),
            }
        }
        let thread_id = thread_for(key);
        // With its own store down a supervisor can do nothing else, so it waits for that.
        let limit = if subagent.location == Location::InProcess { CALL_LIMIT } else { LOOK_LIMIT };
        match looking(limit, subagent.deployment.client().find(&thread_id, key)).await {
            Ok(run_id) => Ok(run_id.map(|run_id| TaskRef::new(thread_id, run_id))),
            Err(error) => Err(ClientError::OutcomeUnknown {
                thread_id: (!matches!(error, ClientError::Unsupported(_))).then_some(thread_id),
                cause: format!("the call was cut off, and {error}"),
            }),
        }
    }
}

fn thread_for(key: Uuid) -> ThreadId {
    derive(key, b"thread").into()
}

pub async fn run(
    turn: &Turn<'_>,
    args: &Args<'_>,
    key: Uuid,
    replay: bool,
) -> Result<Reply, Failure> {
    let (subagent, description) = parse(turn, args)?;
    let earlier = match replay {
        true => Box::pin(turn.shared.launches.find(subagent, key)).await.transpose(),
        false => None,
    };
    let outcome = match earlier {
        Some(outcome) => outcome,
        None => {
            let launch = prepare(turn, subagent, description, key)?;
            limits::admit(turn, &subagent.spec).await?;
            let thread_id = Some(launch.thread_id.clone());
            turn.shared.launches.send(subagent, launch).await.map_err(|error| match error {
                // The first try may still be on its way.
                ClientError::Unreachable(cause) if replay => {
                    ClientError::OutcomeUnknown { thread_id, cause }
                }
                error => error,
            })
        }
    };
    let (record, note) = match outcome {
        Ok(task) => (
            record(turn, subagent, description, key, Ok(task)),
            "Started. Its outcome will come to you; don't poll.".into(),
        ),
        Err(ClientError::OutcomeUnknown { thread_id: Some(thread_id), cause }) => (
            record(turn, subagent, description, key, Err(thread_id)),
            format!(
                "It is unknown whether it started ({}). Don't start it again: you will be told.",
                shorten(&cause, 300)
            ),
        ),
        Err(ClientError::OutcomeUnknown { cause, .. }) => {
            return Err(Failure::new(format!(
                "The outcome of this launch is unknown ({cause}). The task may be running, and can't be tracked. \
                 It was not sent again; start it again only if running it twice does no harm."
            )));
        }
        Err(error) => return Err(Failure::new(format!("The task was not started: {error}"))),
    };
    turn.track(&record);
    let mut report = Report::named(&turn.shared.names, &record, record.latest());
    report.add("note", note);
    Ok(Reply::one(report, &record, record.latest()))
}

/// The record of a launch that was cut off, if it may have reached its server.
pub async fn settle(turn: &Turn<'_>, args: &Args<'_>, key: Uuid) -> Option<TaskRecord> {
    let (subagent, description) = parse(turn, args).ok()?;
    if turn.conversation.tasks.iter().any(|record| record.runs()[0].key == key) {
        return None;
    }
    let task = match turn.shared.launches.find(subagent, key).await {
        Ok(None) if turn.shared.launches.was_sent(key) => Err(thread_for(key)),
        Ok(task) => Ok(task?),
        Err(ClientError::OutcomeUnknown { thread_id, .. }) => Err(thread_id?),
        Err(_) => return None,
    };
    Some(record(turn, subagent, description, key, task))
}

fn parse<'t, 'a>(
    turn: &'t Turn<'_>,
    args: &'a Args<'_>,
) -> Result<(&'t Subagent, &'a str), Failure> {
    let description = args.text(&["description"])?;
    let all = &turn.shared.subagents.all;
    let name = args.optional_text(&["subagent_type", "subagent_name"])?.map(str::trim);
    let chosen = match (name, &all[..]) {
        (None, [only]) => Some(only),
        (None, _) => None,
        (Some(name), _) => turn
            .shared
            .subagents
            .named(name)
            .or_else(|| all.iter().find(|known| known.spec.name.eq_ignore_ascii_case(name))),
    };
    chosen.map(|subagent| (subagent, description)).ok_or_else(|| {
        let names: Vec<_> = all.iter().map(|subagent| subagent.spec.name.as_str()).collect();
        let problem = name.map_or("`subagent_type` is needed".into(), |name| {
            format!("There is no subagent `{}`", shorten(name, 100))
        });
        Failure::new(format!("{problem}. Choose one of: {}.", names.join(", ")))
    })
}

fn prepare(
    turn: &Turn<'_>,
    subagent: &Subagent,
    description: &str,
    key: Uuid,
) -> Result<Launch, Failure> {
    let (conversation, spec) = (turn.conversation, &subagent.spec);
    let lineage = Lineage::under(&conversation.id, conversation.lineage.as_ref());
    if lineage.task_depth > turn.shared.max_depth {
        let limit = turn.shared.max_depth;
        return Err(Failure::new(format!(
            "Tasks may nest only {limit} deep (the limit `max_depth`). Do this work yourself."
        )));
    }
    let mut messages = match spec.mode {
        Mode::Isolated => Vec::new(),
        Mode::Fork => mend(conversation.messages.iter().cloned(), Unanswered::Forked),
    };
    messages.push(Message::human(description));
    let mut run = RunRequest::with_key(key, spec.graph_id.as_str(), messages);
    (run.webhook, run.timeout) = (spec.webhook.clone(), spec.timeout);
    let mut launch = Launch::on(thread_for(key), turn.with_context(run, &subagent.location));
    (launch.metadata, launch.max_tasks) =
        (lineage.to_metadata(&spec.name), Some(turn.shared.max_tasks));
    Ok(launch.described())
}

/// `task` is the confirmed run or, failing that, the thread where it may turn up.
fn record(
    turn: &Turn<'_>,
    subagent: &Subagent,
    description: &str,
    key: Uuid,
    task: Result<TaskRef, ThreadId>,
) -> TaskRecord {
    let now = clock::now();
    let mut run = RunRecord::new(0, key, now);
    let (mut task_id, thread_id) = match task {
        Ok(task) => {
            (run.run_id, run.status) = (Some(task.run_id), Status::Running);
            (task.task_id, task.thread_id)
        }
        Err(thread_id) => (thread_id.clone().into(), thread_id),
    };
    // Two servers that count their tasks from 1 must not share a record.
    if turn.record(task_id.as_str()).is_some_and(|other| other.run(key).is_none()) {
        task_id = format!("{task_id}-{}", key.simple()).into();
    }
    let origin = Origin {
        created_at: now,
        task_id,
        thread_id,
        agent_name: subagent.spec.name.as_str().into(),
        graph_id: subagent.spec.graph_id.as_str().into(),
        description: description.into(),
        location: subagent.location.clone(),
    };
    TaskRecord::new(origin, run)
}
