//! A supervisor, a person and a server on virtual time, through random tool calls, steers, notes,
//! answers, timeouts, deletions, lost and late replies, and crashes on both sides. A seed replays exactly.
//! `SIMULATION_SEEDS=FROM..TO` chooses the seeds.

mod checks;
mod network;
mod world;

use std::{collections::HashSet, sync::Arc, time::Duration};

use asyncagent_middleware::{
    core::{TaskId, simulation},
    *,
};
use network::Network;
use serde_json::{Value, json};
use tokio::time::{Instant, sleep, sleep_until, timeout};
use world::{Kind, MAX_LATENCY, Part, World};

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
    deleted: HashSet<TaskId>,
    /// The last question that the person was shown: its task, its id and its text.
    shown: Option<(String, String, String)>,
}

fn middleware(world: &Arc<World>) -> Middleware {
    let client = Network::client(world);
    let spec = |name, strategy| {
        AsyncSubAgent::new(name, "Works.", "worker")
            .with_client(client.clone())
            .with_update_strategy(strategy)
    };
    Middleware::builder()
        .subagents([
            spec("a", UpdateStrategy::Interrupt),
            spec("b", UpdateStrategy::Enqueue),
            spec("c", UpdateStrategy::Steer),
        ])
        .subagent(spec("timed", UpdateStrategy::Interrupt).with_timeout(Duration::from_secs(3)))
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
        if cancels || !matches!(self.world.kind, Kind::Native | Kind::OurHttp) {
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
            let ending = random
                .choice(["ok", "ok", "fail", "ask", "tell", "consult", "listen", "listen"])
                .unwrap();
            let text = format!(
                "i{} {} {ending}",
                self.instructions,
                [0, 300, 2_000, 9_000][random.usize(..4)]
            );
            let task = random.choice(self.tasks.iter().rev().take(3)).map(ToString::to_string);
            message = match (random.u8(..12), task) {
                // Only its timeout can end it.
                (0, _) => message.with_call("start_async_task", json!({"description": format!("i{} 9000000 ok", self.instructions), "subagent_type": "timed"})),
                (1 | 2, _) | (_, None) => message.with_call(
                    "start_async_task",
                    json!({"description": text, "subagent_type": random.choice(["a", "b", "c"])}),
                ),
                (3..=6, Some(task)) => {
                    self.stopped.remove(&task);
                    message
                        .with_call("update_async_task", json!({"task_id": task, "message": text, "strategy": random.choice([None, None, Some("steer")])}))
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

    /// The person answers with the question's own text, and may do so again when it has closed.
    async fn answer(&mut self) {
        if self.shown.is_none() || self.world.chance(60) {
            let tasks = self.subagents.tasks(&self.conversation).await;
            let open = tasks.iter().find_map(|task| Some((task.id(), task.question()?)));
            self.shown = open
                .map(|(task, open)| (task.to_string(), open.id.clone(), open.text()))
                .or(self.shown.take());
        }
        let Some((task, question, text)) = self.shown.clone() else { return };
        for _ in 0..2 {
            let answer = self.subagents.answer(&self.conversation, &task, &question, text.as_str());
            match timeout(self.world.up_to(Duration::from_secs(6)), answer).await {
                Ok(Ok(command)) => self.conversation.apply(command),
                Ok(Err(_)) => {}
                Err(_) => self.crash().await,
            }
        }
    }

    async fn delete(&mut self) {
        let confirmed = self.conversation.tasks.open().filter(|task| task.run_id().is_some());
        let Some(task) = self.world.random.lock().choice(confirmed.cloned().collect::<Vec<_>>())
        else {
            return;
        };
        // A launch that is still on its way would make the thread again.
        sleep_until(self.in_flight_until).await;
        self.world.delete(&task.thread_id).await;
        self.deleted.insert(task.task_id.clone());
    }

    async fn live(&mut self) -> Result<(), String> {
        for _ in 0..8 {
            self.take_turn().await;
            if self.world.chance(40) {
                self.answer().await;
            }
            if self.world.chance(5) {
                self.delete().await;
            }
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
            self.conversation.tasks.open().find(|task| {
                *task.status() != Status::Waiting || self.deleted.contains(&task.task_id)
            })
        {
            return Err(format!("{} is still open", task.task_id));
        }
        self.check_stops().await?;
        self.check_history().await
    }
}

async fn simulate(seed: u64) -> Value {
    simulation::begin();
    fastrand::seed(seed);
    let kind =
        [Kind::Native, Kind::Lookup, Kind::Bare, Kind::OurHttp, Kind::Langgraph][seed as usize % 5];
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
        deleted: HashSet::new(),
        shown: None,
    };
    if let Err(fault) = supervisor.live().await {
        for message in &supervisor.conversation.messages {
            message.tool_calls.iter().for_each(|call| eprintln!("> {} {}", call.name, call.args));
            eprintln!("{}", message.text().replace('\n', ""));
        }
        for task in supervisor.conversation.tasks.iter() {
            task.runs().iter().for_each(|run| eprintln!("{} {}", task.task_id, json!(run)));
        }
        for Part { instruction, run, .. } in supervisor.world.runs().await {
            eprintln!(
                "{} {} {instruction}: {} at {}",
                run.thread_id, run.id, run.status, run.updated_at
            );
        }
        panic!("seed {seed}, {kind:?}: {fault}");
    }
    supervisor.world.server().shutdown().await;
    json!(supervisor.conversation)
}

/// The conversation that a seed ends with.
fn play(seed: u64) -> Value {
    let (sender, ending) = std::sync::mpsc::channel();
    std::thread::spawn(move || {
        let runtime =
            tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build();
        sender.send(runtime.unwrap().block_on(simulate(seed)))
    });
    // Virtual time stands still for as long as any task spins.
    ending
        .recv_timeout(Duration::from_secs(60))
        .unwrap_or_else(|_| panic!("seed {seed} came to no end"))
}

#[test]
fn one_run_a_launch_one_delivery_an_outcome_and_nothing_live_after_a_cancel() {
    let seeds = std::env::var("SIMULATION_SEEDS").unwrap_or("0..1000".into());
    let (from, to) = seeds.split_once("..").unwrap();
    (from.parse().unwrap()..to.parse().unwrap()).for_each(|seed| drop(play(seed)));
}

#[test]
fn the_seeds_of_rare_faults_pass() {
    [1336, 6211, 6862, 7498, 7850, 13732, 15980, 29736]
        .into_iter()
        .for_each(|seed| drop(play(seed)));
}

#[test]
fn a_seed_replays_exactly() {
    for seed in 0..100 {
        let [first, second] = [(); 2].map(|()| format!("{:#}", play(seed)));
        let difference = first.lines().zip(second.lines()).find(|(first, second)| first != second);
        assert!(first == second, "seed {seed} ended in two ways: {difference:?}");
    }
}
