//! A supervisor and a server on virtual time, through random tool calls, lost and late replies,
//! and crashes on both sides. `SIMULATION_SEEDS=FROM..TO` chooses the seeds.

mod network;

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
    time::Duration,
};

use asyncagent_middleware::{
    core::{Role, TaskId},
    local::RunQuery,
    *,
};
use network::{Kind, MAX_LATENCY, Network, World};
use serde_json::{Value, json};
use tokio::time::{Instant, sleep, sleep_until, timeout};

struct Supervisor {
    world: Arc<World>,
    subagents: Middleware,
    conversation: Conversation,
    /// Tasks in the order of their launches.
    tasks: Vec<TaskId>,
    instructions: u32,
    in_flight_until: Instant,
    /// Tasks whose stop was confirmed, and that have had no update since.
    stopped: HashSet<String>,
}

fn middleware(world: &Arc<World>) -> Middleware {
    let client = Arc::new(Network { world: world.clone(), generation: *world.generation.lock() });
    let spec = |name, strategy| {
        AsyncSubAgent::new(name, "Works.", "worker")
            .with_client(client.clone())
            .with_update_strategy(strategy)
    };
    Middleware::builder()
        .subagents([spec("a", UpdateStrategy::Interrupt), spec("b", UpdateStrategy::Enqueue)])
        .build()
        .unwrap()
}

impl Supervisor {
    /// Everything applied to the conversation counts as saved, and nothing else does.
    async fn crash(&mut self) {
        *self.world.generation.lock() += 1;
        self.conversation = serde_json::from_value(json!(self.conversation)).unwrap();
        self.subagents = middleware(&self.world);
        // Two cases are outside the guarantees: a dead process's request that lands after a later
        // cancel, and one that overtakes the lookup on a server that repeats work.
        let cancels =
            self.conversation.pending_calls().iter().any(|call| call.name == "cancel_async_task");
        self.in_flight_until = Instant::now() + MAX_LATENCY;
        if cancels || self.world.kind != Kind::Native {
            sleep(MAX_LATENCY).await;
        }
        if self.world.chance(30) {
            *self.world.down_until.lock() =
                Instant::now() + self.world.up_to(Duration::from_secs(3));
        }
    }

    fn decide(&mut self) {
        let (mut random, mut message) = (self.world.random.lock(), Message::ai(""));
        for _ in 0..random.u8(1..=4) {
            self.instructions += 1;
            let ending = ["ok", "ok", "ok", "fail", "ask"][random.usize(..5)];
            let text = format!(
                "i{} {} {ending}",
                self.instructions,
                [0, 300, 2_000, 9_000][random.usize(..4)]
            );
            let task = random.choice(self.tasks.iter().rev().take(3)).map(ToString::to_string);
            message = match (random.u8(..12), task) {
                (0..=2, _) | (_, None) => message.with_call(
                    "start_async_task",
                    json!({"description": text, "subagent_type": random.choice(["a", "b"])}),
                ),
                (3..=6, Some(task)) => {
                    self.stopped.remove(&task);
                    message
                        .with_call("update_async_task", json!({"task_id": task, "message": text}))
                }
                (7 | 8, Some(task)) => {
                    message.with_call("cancel_async_task", json!({"task_id": task}))
                }
                (9, Some(task)) => message.with_call("check_async_task", json!({"task_id": task})),
                (10, _) => message.with_call("list_async_tasks", json!({})),
                _ => message
                    .with_call("wait_async_tasks", json!({"until": "any", "timeout_seconds": 1})),
            };
        }
        self.conversation.push(message);
    }

    async fn take_turn(&mut self) {
        sleep_until(self.in_flight_until).await;
        let notices = self.subagents.notices(&self.conversation).await;
        if self.world.chance(10) {
            return self.crash().await;
        }
        self.conversation.apply(notices);
        self.decide();
        let command = loop {
            let tools = self.subagents.run_tools(&self.conversation);
            if !self.world.chance(25) {
                break tools.await;
            }
            let _unsaved = timeout(self.world.up_to(Duration::from_secs(4)), tools).await;
            self.crash().await;
        };
        for (call, reply) in self.conversation.pending_calls().into_iter().zip(&command.messages) {
            let reply: Value = serde_json::from_str(&reply.text()).unwrap_or_default();
            let task = call.args["task_id"].as_str().unwrap_or_default();
            match call.name.as_str() {
                "start_async_task" => {
                    self.tasks.extend(reply["task_id"].as_str().map(TaskId::from))
                }
                "update_async_task" => _ = self.stopped.remove(task),
                "cancel_async_task" if reply["stop_confirmed"] == true => {
                    _ = self.stopped.insert(task.into())
                }
                _ => {}
            }
        }
        self.conversation.apply(command);
    }

    async fn check_stops(&self) -> Result<(), String> {
        for task in &self.stopped {
            if self.world.server().thread(&task.as_str().into()).await.unwrap().is_live() {
                return Err(format!("{task} is live after a confirmed cancel"));
            }
        }
        Ok(())
    }

    async fn check_history(&self) -> Result<(), String> {
        let (server, messages) = (self.world.server(), &self.conversation.messages);
        let mut runs = HashMap::new();
        for run in server.runs(&RunQuery::default()).await.unwrap() {
            let input = server.messages(&run.thread_id, run.input.clone()).await.unwrap();
            let instruction = input.last().unwrap().text().into_owned();
            if runs.insert(instruction.clone(), run).is_some() {
                return Err(format!("`{instruction}` ran twice"));
            }
        }

        let calls: Vec<_> = messages.iter().flat_map(|message| &message.tool_calls).collect();
        for (place, call) in calls.iter().enumerate() {
            let Some(instruction) =
                call.args["description"].as_str().or(call.args["message"].as_str())
            else {
                continue;
            };
            let reply = messages
                .iter()
                .find(|message| message.tool_call_id.as_ref() == Some(&call.id))
                .unwrap();
            let Some(run) = runs.get(instruction) else {
                let task = TaskMetadata::of(reply).pop().map(|task| task.task_id);
                let cancelled = calls[place..].iter().any(|later| {
                    later.name == "cancel_async_task" && later.args["task_id"] == json!(task)
                });
                let told = |words: &str| {
                    messages
                        .iter()
                        .any(|message| message.role != Role::Ai && message.text().contains(words))
                };
                if reply.is_error()
                    || cancelled
                    || told(&format!("was sent: {instruction}"))
                    || told("never reached")
                {
                    continue;
                }
                return Err(format!("`{instruction}` was accepted and never ran"));
            };
            if reply.is_error()
                && !(self.world.kind == Kind::Bare && reply.text().contains("unknown"))
            {
                return Err(format!(
                    "`{instruction}` ran, and the model was told: {}",
                    reply.text()
                ));
            }

            let mark = format!("[{}]", instruction.split(' ').next().unwrap());
            let shown: Vec<_> =
                messages.iter().filter(|message| message.text().contains(&mark)).collect();
            // A question may be told once more, when it is dropped.
            let is_repeat = |message: &&&Message| {
                is_notice(message)
                    && (run.question.is_none()
                        || message.text().contains(&format!("<question>{mark}")))
            };
            let asked = instruction.ends_with("ask");
            if shown.iter().skip(1).filter(is_repeat).count()
                > usize::from(asked && run.question.is_none())
            {
                return Err(format!("the outcome of `{instruction}` was repeated"));
            }
            let has_outcome =
                matches!(run.status, Status::Success | Status::Error | Status::Waiting);
            let died =
                run.error.as_ref().is_some_and(|error| error.starts_with("the process died"));
            let traceable = self.world.kind != Kind::Bare
                || !(reply.is_error()
                    || messages.iter().any(|message| message.text().contains("unknown")));
            let was_cancelled = run.status == Status::Waiting
                && calls[place..].iter().any(|later| later.name == "cancel_async_task");
            if has_outcome && !died && traceable && !was_cancelled && shown.is_empty() {
                return Err(format!("the outcome of `{instruction}` never arrived"));
            }
        }
        Ok(())
    }

    async fn live(&mut self) -> Result<(), String> {
        for _ in 0..8 {
            self.take_turn().await;
            if self.world.chance(10) {
                self.world.crash_server().await;
            }
            let _ = timeout(
                self.world.up_to(Duration::from_secs(3)),
                self.subagents.wake(&self.conversation),
            )
            .await;
            self.check_stops().await?;
        }
        *self.world.faulty.lock() = false;
        // Long enough for every run, and for a launch that was lost to be given up.
        let drain = async {
            for _ in 0..100 {
                self.subagents.wake(&self.conversation).await;
                self.conversation.apply(self.subagents.notices(&self.conversation).await);
            }
        };
        let _ = timeout(Duration::from_secs(150), drain).await;
        self.conversation.apply(self.subagents.notices(&self.conversation).await);
        if let Some(task) =
            self.conversation.tasks.open().find(|task| *task.status() != Status::Waiting)
        {
            return Err(format!("{} is still open", task.task_id));
        }
        self.check_stops().await?;
        self.check_history().await
    }
}

async fn simulate(seed: u64) {
    let kind = [Kind::Native, Kind::Lookup, Kind::Bare][seed as usize % 3];
    let world = World::new(kind, seed).await;
    let (subagents, conversation) = (middleware(&world), Conversation::new("1"));
    let mut supervisor = Supervisor {
        world,
        subagents,
        conversation,
        tasks: Vec::new(),
        instructions: 0,
        in_flight_until: Instant::now(),
        stopped: HashSet::new(),
    };
    if let Err(fault) = supervisor.live().await {
        for message in &supervisor.conversation.messages {
            message.tool_calls.iter().for_each(|call| eprintln!("> {} {}", call.name, call.args));
            eprintln!("{}", message.text().replace('\n', ""));
        }
        eprintln!("{}", json!(supervisor.conversation.tasks));
        panic!("seed {seed}, {kind:?}: {fault}");
    }
    supervisor.world.server().shutdown().await;
}

#[test]
fn one_run_a_launch_one_delivery_an_outcome_and_nothing_live_after_a_cancel() {
    let seeds = std::env::var("SIMULATION_SEEDS").unwrap_or("0..900".into());
    let (from, to) = seeds.split_once("..").unwrap();
    for seed in from.parse().unwrap()..to.parse().unwrap() {
        tokio::runtime::Builder::new_current_thread()
            .enable_time()
            .start_paused(true)
            .build()
            .unwrap()
            .block_on(simulate(seed));
    }
}
