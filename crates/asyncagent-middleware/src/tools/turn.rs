//! The tool calls of one model message, made to act as if they ran in order.

use std::collections::BTreeSet;

use asyncagent_core::{Command, TaskId, Unanswered, Uuid};
use foldhash::HashMap;
use futures::{FutureExt, Stream, StreamExt, future::join_all, stream};

use super::{
    Scope, args::Args, cancel, check, list, names::Tool, reply::Failure, start, update, wait,
};
use crate::conversation::{Attempt, Call};

pub struct Turn<'a> {
    pub scope: Scope<'a>,
    /// Our own calls of the model's last message.
    calls: Vec<(Tool, Call<'a>)>,
}

/// The closed tasks that a model's calls may be about.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Wanted {
    /// Those that they name, and that the conversation lacks.
    pub task_ids: BTreeSet<String>,
    /// For a list, how many of the latest with each status.
    pub latest: usize,
}

/// What follows a call that may have run before, on its task.
#[derive(Default)]
pub struct Later {
    /// If one of these has landed, the call ran to its end, and must not act again.
    pub updates: Vec<Uuid>,
    pub cancels: bool,
}

/// Calls that run one after the other, by their places.
type Lane = Vec<usize>;

impl<'a> Turn<'a> {
    pub fn new(scope: Scope<'a>, calls: Vec<Call<'a>>) -> Self {
        let ours =
            calls.into_iter().filter_map(|call| Some((scope.names.tool(&call.call.name)?, call)));
        let turn = Self { calls: ours.collect(), scope };
        turn.hold_doomed_follow_ups();
        turn
    }

    /// A cancel that was never saved may have dropped follow-ups that still look queued.
    fn hold_doomed_follow_ups(&self) {
        let tasks = &self.scope.tasks;
        let cancels = self.pending().filter(|&place| self.calls[place].0 == Tool::Cancel);
        let cut_off = cancels
            .filter(|&place| tasks.conversation().attempt(&self.calls[place].1) != Attempt::First);
        for mut record in cut_off.filter_map(|place| tasks.record(self.target(place)?.as_str())) {
            record.request_cancel(|run| run.unsent.is_some());
            tasks.note(&record);
        }
    }

    fn pending(&self) -> impl Iterator<Item = usize> {
        (0..self.calls.len()).filter(|&place| self.calls[place].1.result.is_none())
    }

    pub fn has_pending_calls(&self) -> bool {
        self.pending().next().is_some()
    }

    pub fn wanted(&self) -> Wanted {
        let (id, mut wanted) = (&self.scope.names.id, Wanted::default());
        let is_undone =
            |call: &Call<'_>| call.result.is_none_or(|it| Unanswered::Interrupted.marks(it));
        for (tool, call) in self.calls.iter().filter(|(_, call)| is_undone(call)) {
            wanted.latest = wanted.latest.max(if *tool == Tool::List { list::ROWS } else { 0 });
            let Ok(args) = Args::new(&call.call.args) else { continue };
            for key in [id, &format!("{id}s"), "task_id", "task_ids", "job_id"] {
                let ids = args.texts(&[key]).unwrap_or_default();
                let spellings =
                    ids.iter().flat_map(|id| [id.trim().to_owned(), id.trim().to_lowercase()]);
                wanted
                    .task_ids
                    .extend(spellings.filter(|id| self.scope.tasks.record(id).is_none()));
            }
        }
        wanted
    }

    /// The one task that a call names.
    fn target(&self, place: usize) -> Option<TaskId> {
        let (_, call) = Some(&self.calls[place]).filter(|(tool, _)| *tool != Tool::Start)?;
        Some(self.scope.named_task(&Args::new(&call.call.args).ok()?).ok()?.task_id.clone())
    }

    /// Listing and waiting touch every task, so each is a stage of its own.
    fn stages(&self) -> Vec<Vec<usize>> {
        let is_alone = |place: &usize| matches!(self.calls[*place].0, Tool::List | Tool::Wait);
        let pending: Vec<_> = self.pending().collect();
        pending.chunk_by(|a, b| !is_alone(a) && !is_alone(b)).map(Vec::from).collect()
    }

    /// A stage's calls on one task share a lane.
    fn lanes(&self, stage: Vec<usize>) -> Vec<Lane> {
        if stage.len() == 1 {
            return vec![stage];
        }
        let (mut lanes, mut lane_of) = (Vec::<Lane>::new(), HashMap::default());
        for place in stage {
            let lane = self
                .target(place)
                .map_or(lanes.len(), |id| *lane_of.entry(id).or_insert(lanes.len()));
            lanes.resize(lanes.len().max(lane + 1), Lane::new());
            lanes[lane].push(place);
        }
        lanes
    }

    /// Each pending call's command, with the call's place.
    pub fn run(
        self,
        end_wait: impl Future<Output = ()> + Send + 'a,
    ) -> impl Stream<Item = (usize, Command)> + Send + 'a {
        async_stream::stream! {
            let (turn, end_wait) = (&self, &end_wait.boxed().shared());
            let call = move |place: usize| async move {
                (place, turn.call(&turn.calls[place].1, Some(place), end_wait.clone()).await)
            };
            for stage in turn.stages() {
                let lanes = turn.lanes(stage).into_iter().map(|lane| stream::iter(lane).then(call).boxed());
                for await result in stream::select_all(lanes.collect::<Vec<_>>()) {
                    yield result;
                }
            }
        }
    }

    fn later(&self, place: usize) -> Later {
        let calls = |tool| {
            let later =
                self.pending().filter(move |&later| later > place && self.calls[later].0 == tool);
            later.filter(|&later| self.target(later) == self.target(place))
        };
        let key = |later: usize| self.scope.tasks.conversation().key(&self.calls[later].1);
        Later {
            updates: calls(Tool::Update).map(key).collect(),
            cancels: calls(Tool::Cancel).next().is_some(),
        }
    }

    pub async fn call(
        &self,
        call: &Call<'_>,
        place: Option<usize>,
        end_wait: impl Future<Output = ()>,
    ) -> Command {
        let (scope, conversation) = (&self.scope, self.scope.tasks.conversation());
        let attempt = conversation.begin(call);
        let later = || {
            place
                .filter(|_| attempt != Attempt::First)
                .map(|place| self.later(place))
                .unwrap_or_default()
        };
        let reply = async {
            let args = Args::new(&call.call.args)?;
            match scope.names.tool(&call.call.name) {
                Some(Tool::Start) => {
                    start::run(scope, &args, conversation.key(call), attempt).await
                }
                Some(Tool::Check) => Box::pin(check::run(scope, &args)).await,
                Some(Tool::Update) => {
                    Box::pin(update::run(scope, &args, conversation.key(call), attempt, &later()))
                        .await
                }
                Some(Tool::Cancel) => Box::pin(cancel::run(scope, &args, &later())).await,
                Some(Tool::List) => Box::pin(list::run(scope, &args)).await,
                Some(Tool::Wait) => Box::pin(wait::run(scope, &args, end_wait)).await,
                None => Err(Failure::new(format!("There is no tool `{}`.", call.call.name))),
            }
        };
        let command = match reply.await {
            Ok(reply) => reply.into_command(call.call),
            Err(failure) => failure.into_command(call.call),
        };
        command.tasks.iter().for_each(|record| scope.tasks.note(record));
        command
    }

    /// Looks up the launches and updates that were cut off, and notes those that it finds.
    pub async fn settle(&self) {
        let (scope, conversation) = (&self.scope, self.scope.tasks.conversation());
        let was_cut_off = |call: &Call<'_>| match call.result {
            Some(result) => Unanswered::Interrupted.marks(result),
            None => conversation.attempt(call) != Attempt::First,
        };
        let settle =
            async |(tool, call): &(Tool, Call<'_>)| match (tool, Args::new(&call.call.args)) {
                (Tool::Start, Ok(args)) => {
                    start::settle(scope, &args, conversation.key(call)).await
                }
                (Tool::Update, Ok(args)) => {
                    update::settle(scope, &args, conversation.key(call)).await
                }
                _ => {}
            };
        let cut_off: Vec<_> =
            self.calls.iter().filter(|(_, call)| was_cut_off(call)).map(settle).collect();
        join_all(cut_off).await;
    }
}
