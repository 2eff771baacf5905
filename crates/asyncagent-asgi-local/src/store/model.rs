//! Drives a whole server with random commands and crashes, beside a model of what it should hold.

use std::{
    collections::{HashMap, VecDeque},
    sync::Arc,
    time::Duration,
};

use asyncagent_core::{Message, RunId, Status, ThreadId};
use parking_lot::Mutex;
use tokio::sync::mpsc;

use super::{Store, edit::DROPPED};
use crate::{GraphError, NewRun, RunContext, RunQuery, Server, ServerError, Strategy};

/// What a running graph is told to do next.
enum Order {
    Save(String),
    End(Status),
}

type Puppets = Arc<Mutex<HashMap<RunId, mpsc::UnboundedSender<Order>>>>;

#[derive(Default)]
struct ThreadModel {
    texts: Vec<String>,
    runs: Vec<(RunId, Status)>,
    /// The live runs, each with its input until that has joined `texts`.
    live: VecDeque<(RunId, Option<String>)>,
    /// How many texts there were before the current run's input.
    start: usize,
    /// The runs whose questions have had an answer, even one that was rolled back.
    answered: Vec<RunId>,
}

impl ThreadModel {
    fn set(&mut self, id: &RunId, status: Status) {
        self.runs
            .iter_mut()
            .filter(|(known, _)| known == id)
            .for_each(|run| run.1 = status.clone());
    }

    fn begin_next(&mut self) {
        if let Some((id, input)) = self.live.front_mut() {
            let id = id.clone();
            self.start = self.texts.len();
            let mut before = self.runs.iter().rev().skip_while(|(known, _)| *known != id).skip(1);
            let drops_a_question = before.next().is_some_and(|(run, status)| {
                *status == Status::Waiting && !self.answered.contains(run)
            });
            self.texts.extend((drops_a_question && input.is_some()).then(|| DROPPED.into()));
            self.texts.extend(input.take());
            self.set(&id, Status::Running);
        }
    }

    fn end(&mut self, status: Status) {
        if let Some((id, _)) = self.live.pop_front() {
            self.set(&id, status);
            self.begin_next();
        }
    }

    fn cancel_all(&mut self) {
        for (id, _) in std::mem::take(&mut self.live) {
            self.set(&id, Status::Cancelled);
        }
    }

    fn interrupt(&mut self) {
        while !self.live.is_empty() {
            self.end(Status::Cancelled);
        }
    }

    fn asks(&self) -> Option<RunId> {
        self.runs.last().filter(|(_, status)| *status == Status::Waiting).map(|(id, _)| id.clone())
    }

    fn add(&mut self, id: RunId, input: Option<String>, strategy: Strategy) {
        match strategy {
            Strategy::Interrupt => self.interrupt(),
            Strategy::Rollback if !self.live.is_empty() => {
                self.texts.truncate(self.start);
                self.runs.retain(|(_, status)| !status.is_working());
                self.live.clear();
            }
            _ => {}
        }
        self.runs.push((id.clone(), Status::Pending));
        self.live.push_back((id, input));
        if self.live.len() == 1 {
            self.begin_next();
        }
    }
}

async fn start(store: impl Store, puppets: &Puppets) -> Server {
    let server = Server::builder().store(store).start().await.unwrap();
    let puppets = puppets.clone();
    server.register("puppet", move |run: RunContext| {
        let (sender, mut orders) = mpsc::unbounded_channel();
        let before = puppets.lock().insert(run.run().id.clone(), sender);
        assert!(before.is_none_or(|before| before.is_closed()), "a run is executing twice");
        async move {
            loop {
                match orders.recv().await {
                    Some(Order::Save(text)) => run.save(text).await?,
                    Some(Order::End(Status::Success)) => return Ok(()),
                    Some(Order::End(Status::Waiting)) => drop(run.ask(run.run().id.as_str())?),
                    _ => return Err(GraphError::from("told to fail")),
                }
            }
        }
    });
    server
}

/// Waits until the server holds what the model says, with a graph on the current run.
async fn agree(
    server: &Server,
    puppets: &Puppets,
    id: &ThreadId,
    model: &ThreadModel,
    context: &str,
) {
    let mut found = Default::default();
    for _ in 0..20_000 {
        let texts = server
            .messages(id, 0..usize::MAX)
            .await
            .unwrap()
            .iter()
            .map(|message| message.text().into_owned())
            .collect();
        let runs = server
            .runs(&RunQuery::on(id))
            .await
            .unwrap()
            .iter()
            .rev()
            .map(|run| (run.id.clone(), run.status.clone()))
            .collect();
        let at_work =
            |run: &RunId| puppets.lock().get(run).is_some_and(|orders| !orders.is_closed());
        let working: Vec<_> =
            model.runs.iter().map(|(run, _)| run).filter(|run| at_work(run)).collect();
        found = (texts, runs);
        if (&found.0, &found.1) == (&model.texts, &model.runs)
            && working == Vec::from_iter(model.live.front().map(|(run, _)| run))
        {
            return;
        }
        tokio::time::sleep(Duration::from_millis(1)).await;
    }
    let (texts, runs): (Vec<String>, Vec<(RunId, Status)>) = found;
    panic!(
        "{context}: the server has {texts:?} {runs:?}, and the model {:?} {:?}",
        model.texts, model.runs
    );
}

/// Checks one seed. `open` is as for [`check_store`](super::conformance::check_store).
pub async fn check_against_model<S: Store>(seed: u64, mut open: impl AsyncFnMut() -> S) {
    let (mut random, puppets) = (fastrand::Rng::with_seed(seed), Puppets::default());
    let mut server = start(open().await, &puppets).await;
    let mut threads = [(); 3].map(|()| (ThreadId::generate(), ThreadModel::default()));
    let mut crashes_left = 2;
    for step in 0..80 {
        let (id, model) = &mut threads[random.usize(..3)];
        let (text, run_id) = (format!("text {step}"), RunId::generate());
        let order = |order| {
            model.live.front().is_some_and(|(run, _)| puppets.lock()[run].send(order).is_ok())
        };
        match random.u8(..16) {
            0..=5 => {
                let strategy = [
                    Strategy::Enqueue,
                    Strategy::Enqueue,
                    Strategy::Reject,
                    Strategy::Interrupt,
                    Strategy::Rollback,
                ][random.usize(..5)];
                let mut run = NewRun::new("puppet", [Message::human(text.clone())])
                    .with_strategy(strategy)
                    .creating_thread();
                run.id = Some(run_id.clone());
                // Sent twice, as after a lost reply.
                let outcomes = [
                    server.create_run(id, run.clone()).await.err(),
                    server.create_run(id, run).await.err(),
                ];
                if strategy == Strategy::Reject && !model.live.is_empty() {
                    assert_eq!(outcomes, [Some(ServerError::Busy), Some(ServerError::Busy)]);
                } else {
                    assert_eq!(outcomes, [None, None]);
                    model.add(run_id, Some(text), strategy);
                }
            }
            6..=8 if order(Order::Save(text.clone())) => model.texts.push(text),
            9..=11 => {
                let status =
                    [Status::Success, Status::Error, Status::Waiting][random.usize(..3)].clone();
                order(Order::End(status.clone()));
                model.end(status);
            }
            12 => {
                let answered = server.create_run(id, NewRun::answering("puppet", "yes")).await;
                assert_eq!(answered.is_ok(), model.asks().is_some(), "seed {seed}, step {step}");
                model.answered.extend(model.asks());
                answered
                    .into_iter()
                    .for_each(|run| model.add(run.id.clone(), None, Strategy::Enqueue));
            }
            13 if !model.runs.is_empty() => {
                server.cancel_thread(id).await.unwrap();
                if let Some(asker) = model.asks() {
                    model.set(&asker, Status::Cancelled);
                    model.texts.extend((!model.answered.contains(&asker)).then(|| DROPPED.into()));
                }
                model.cancel_all();
            }
            14 => {
                // Five would fail a run, which has a test of its own.
                if crashes_left > 0 && random.bool() {
                    crashes_left -= 1;
                    server.crash().await;
                } else {
                    server.shutdown().await;
                }
                server = start(open().await, &puppets).await;
            }
            _ => {}
        }
        for (id, model) in &threads {
            agree(&server, &puppets, id, model, &format!("seed {seed}, step {step}")).await;
        }
    }
    server.shutdown().await;
}
