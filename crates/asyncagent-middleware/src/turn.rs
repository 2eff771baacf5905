//! The tool calls of one model message, made to act as if they ran in order.

use std::{collections::HashMap, sync::Arc};

use asyncagent_core::{ClientError, Command, Location, RunRequest, TaskId, TaskRecord, Unanswered};
use futures::{FutureExt, Stream, StreamExt, future::join_all, stream::SelectAll};
use parking_lot::Mutex;

use crate::{
    Conversation, Middleware,
    conversation::Call,
    middleware::Shared,
    names::Tool,
    tools::{self, Args, Failure},
    tracking::Tracked,
};

pub struct Turn<'a> {
    pub shared: &'a Shared,
    pub conversation: &'a Conversation,
    /// The records that earlier calls of this turn changed.
    changed: Mutex<HashMap<TaskId, TaskRecord>>,
    /// How many tasks this turn has made live, by subagent. Locked while a call is counted.
    pub admitted: tokio::sync::Mutex<HashMap<Arc<str>, usize>>,
}

impl<'a> Turn<'a> {
    pub fn new(middleware: &'a Middleware, conversation: &'a Conversation) -> Self {
        Self {
            shared: &middleware.0,
            conversation,
            changed: Mutex::default(),
            admitted: Default::default(),
        }
    }

    /// A task of this conversation. Any other conversation's is unknown here.
    pub fn record(&self, id: &str) -> Option<TaskRecord> {
        self.changed.lock().get(id).or(self.conversation.tasks.get(id)).cloned()
    }

    /// The given saved records as of now, and those that this turn added.
    pub fn with_changes<'r>(&self, saved: impl Iterator<Item = &'r TaskRecord>) -> Vec<TaskRecord> {
        let changed = self.changed.lock();
        saved
            .filter(|record| !changed.contains_key(&record.task_id))
            .cloned()
            .chain(changed.values().cloned())
            .collect()
    }

    pub fn has_changed(&self, id: &TaskId) -> bool {
        self.changed.lock().contains_key(id)
    }

    pub fn note(&self, record: &TaskRecord) {
        self.changed.lock().insert(record.task_id.clone(), record.clone());
    }

    pub fn track(&self, record: &TaskRecord) -> Tracked {
        self.shared.subagents.track(record)
    }

    /// Adds what only this deployment may see.
    pub fn with_context(&self, mut request: RunRequest, location: &Location) -> RunRequest {
        if *location == Location::InProcess {
            request.context = self.conversation.context.clone();
            request.trace = self.conversation.trace.clone();
        }
        request
    }

    fn tool(&self, call: &Call<'_>) -> Option<Tool> {
        self.shared.names.tool(&call.call.name)
    }

    /// The one task that a call names.
    fn target(&self, call: &Call<'_>) -> Option<TaskId> {
        let args =
            Args::new(&call.call.args).ok().filter(|_| self.tool(call) != Some(Tool::Start))?;
        Some(tools::named_task(self, &args).ok()?.task_id.clone())
    }

    /// Whether one of these later calls is an update that this task has taken. If so, the call
    /// that is being replayed ran to its end, and must not act again.
    pub async fn overtaken(&self, task: &Tracked, later: &[Call<'_>]) -> Result<bool, ClientError> {
        for call in later.iter().filter(|call| self.tool(call) == Some(Tool::Update)) {
            if self.target(call).as_ref() == Some(&task.id) && task.landed(call.key).await? {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Each pending call's command, with the call's place.
    pub fn run(
        self,
        end_wait: impl Future<Output = ()> + Send + 'a,
    ) -> impl Stream<Item = (usize, Command)> + Send + 'a {
        async_stream::stream! {
            let (turn, end_wait) = (&self, end_wait.boxed().shared());
            let mut calls = turn.conversation.last_calls();
            calls.retain(|call| call.result.is_none() && turn.tool(call).is_some());
            let calls = &calls;
            // A cancel that was never saved may have dropped follow-ups that still look queued.
            let cancels = calls.iter().filter(|call| turn.tool(call) == Some(Tool::Cancel) && turn.conversation.may_have_run(call));
            let mut pauses: Vec<_> = cancels.filter_map(|call| Some(turn.track(&turn.record(turn.target(call)?.as_str())?).pause())).collect();
            // Listing and waiting touch every task, so nothing runs beside them.
            let is_barrier = |place: &usize| matches!(turn.tool(&calls[*place]), Some(Tool::List | Tool::Wait));
            let places: Vec<usize> = (0..calls.len()).collect();
            let stages: Vec<_> = places.chunk_by(|a, b| !is_barrier(a) && !is_barrier(b)).collect();
            for stage in stages {
                if !calls[stage[0]..].iter().any(|call| matches!(turn.tool(call), Some(Tool::Cancel | Tool::Update))) {
                    pauses.clear();
                }
                let mut lanes: Vec<Vec<usize>> = Vec::new();
                let mut lane_of = HashMap::new();
                for &place in stage {
                    let target = (stage.len() > 1).then(|| turn.target(&calls[place])).flatten();
                    let lane = target.map_or(lanes.len(), |id| *lane_of.entry(id).or_insert(lanes.len()));
                    lanes.resize(lanes.len().max(lane + 1), Vec::new());
                    lanes[lane].push(place);
                }
                let mut results = SelectAll::new();
                for lane in lanes {
                    let end_wait = &end_wait;
                    let call = move |place: usize| async move {
                        (place, turn.call(&calls[place], &calls[place + 1..], end_wait.clone()).await)
                    };
                    results.push(futures::stream::iter(lane).then(call).boxed());
                }
                while let Some(result) = results.next().await {
                    yield result;
                }
            }
        }
    }

    pub async fn call(
        &self,
        call: &Call<'_>,
        later: &[Call<'_>],
        end_wait: impl Future<Output = ()>,
    ) -> Command {
        let replay = self.conversation.begin(call);
        let reply = async {
            let args = Args::new(&call.call.args)?;
            match self.tool(call) {
                Some(Tool::Start) => tools::start::run(self, &args, call.key, replay).await,
                Some(Tool::Check) => tools::check::run(self, &args).await,
                Some(Tool::Update) => {
                    Box::pin(tools::update::run(self, &args, call.key, replay.then_some(later)))
                        .await
                }
                Some(Tool::Cancel) => {
                    Box::pin(tools::cancel::run(self, &args, if replay { later } else { &[] }))
                        .await
                }
                Some(Tool::List) => Box::pin(tools::list::run(self, &args)).await,
                Some(Tool::Wait) => Box::pin(tools::wait::run(self, &args, end_wait)).await,
                None => Err(Failure::new(format!("There is no tool `{}`.", call.call.name))),
            }
        };
        let command = match reply.await {
            Ok(reply) => reply.into_command(call.call),
            Err(failure) => failure.into_command(call.call),
        };
        command.tasks.iter().for_each(|record| self.note(record));
        command
    }

    /// Looks up the launches and updates that were cut off, and sends nothing.
    pub async fn settle(&self) -> Command {
        let mut calls = self.conversation.last_calls();
        calls.retain(|call| match call.result {
            Some(result) => Unanswered::Interrupted.marks(result),
            None => self.conversation.may_have_run(call),
        });
        let records = join_all(calls.iter().map(|call| async {
            let args = Args::new(&call.call.args).ok()?;
            match self.tool(call)? {
                Tool::Start => tools::start::settle(self, &args, call.key).await,
                Tool::Update => tools::update::settle(self, &args, call.key).await,
                _ => None,
            }
        }));
        Command { messages: Vec::new(), tasks: records.await.into_iter().flatten().collect() }
    }
}
