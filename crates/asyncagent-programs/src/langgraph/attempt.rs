//! One attempt at a run: what its graph is given, and what is saved of all that it says.

use std::{collections::HashMap, ops::Range, time::Duration};

use asyncagent_asgi_local::{
    Documents, GraphError, Narrator, RunContext, SUBGRAPHS, Step, assistant_id,
};
use asyncagent_core::{Content, JsonMap, Message, Role};
use serde_json::{Value, json};
use tokio::time::{Instant, timeout_at};

use super::{
    checkpoints,
    interrupts::Interrupts,
    mirror,
    worker::{End, Job, Said},
};

/// The document with the position in the thread up to which its graph has had all input.
pub const GIVEN: &str = "given";
/// The one that is there from a run's input until any of the user's code has run on it.
const FRESH: &str = "fresh";
/// The one with the interrupts that the graph last stopped at.
const ASKED: &str = "asked";
/// The one with the positions of the inputs whose runs failed before the graph had them.
const REFUSED: &str = "refused";

/// How long a change that nothing waits for may stay unsaved, so that it can share a write.
const LINGER: Duration = Duration::from_millis(10);

pub fn given(documents: &Documents) -> usize {
    documents.get(GIVEN).and_then(|it| it.parse().ok()).unwrap_or(0)
}

/// How a job left off.
pub enum Parting {
    Finished,
    /// Its process is about to be replaced, and it is at a checkpoint.
    Moving,
    WorkerDied,
}

pub struct Attempt<'a> {
    run: &'a RunContext,
    documents: Documents,
    narrator: Narrator,
    unsaved: Step,
    /// How many messages the thread has, at least.
    message_count: usize,
    /// The answers that no node has taken yet, by interrupt.
    resume: Value,
    /// Those that have had no answer.
    open: Interrupts,
    /// Whether each message of this step is the run's draft, which is one at a time.
    drafts: HashMap<String, bool>,
    /// Whether a checkpoint has been saved since this was last taken.
    pub has_progressed: bool,
}

/// One input for the graph from all that have come, so that none is lost.
fn merge(inputs: impl Iterator<Item = Value>) -> Value {
    let list = |messages: Value| match messages {
        Value::Array(all) => all,
        one => vec![one],
    };
    let add = |all: Value, next: Value| match (all, next) {
        (Value::Object(mut all), Value::Object(mut next)) => {
            if let Some((earlier, later)) =
                all.remove("messages").map(|it| (it, next.remove("messages")))
            {
                next.insert(
                    "messages".into(),
                    list(earlier).into_iter().chain(later.into_iter().flat_map(list)).collect(),
                );
            }
            all.extend(next);
            all.into()
        }
        (_, next) => next,
    };
    inputs.fold(Value::Null, add)
}

fn as_input(message: &Message) -> Value {
    message.whole_input().unwrap_or_else(|| {
        let mut message = message.clone();
        let mut input = message.take_input().unwrap_or_default();
        if input.is_empty() || !message.content.is_empty() {
            input.insert("messages".into(), json!([message.with_role_key()]));
        }
        input.into()
    })
}

impl<'a> Attempt<'a> {
    pub fn new(run: &'a RunContext) -> Result<Self, GraphError> {
        let documents = Documents::read(run.state()).unwrap_or_default();
        let asked: Option<Interrupts> =
            documents.get(ASKED).map(serde_json::from_str).transpose()?;
        let (mut open, mut resume) = (Interrupts::default(), Value::Null);
        if let Some(asked) = asked.filter(|_| given(&documents) >= run.run().input.end) {
            let next = documents.next();
            let answer = run.ask(asked.question(&next));
            open = asked;
            if open.is_pause() {
                if answer? != "yes" {
                    return Err(
                        format!("it was not allowed to go on to `{}`", next.join(", ")).into()
                    );
                }
            } else if let Ok(answer) = answer {
                resume = open.take_answered(&answer);
            }
        }
        Ok(Self {
            run,
            documents,
            narrator: run.narrator(),
            unsaved: Step::default(),
            message_count: run.thread().message_count,
            resume,
            open,
            drafts: HashMap::new(),
            has_progressed: false,
        })
    }

    fn refused(&self) -> Vec<Range<usize>> {
        self.documents.get(REFUSED).and_then(|it| serde_json::from_str(it).ok()).unwrap_or_default()
    }

    fn has_its_input(&self) -> bool {
        given(&self.documents) >= self.run.run().input.end
    }

    /// Null once the graph has it, so that it goes on from its checkpoint.
    fn input(&self) -> Value {
        let (own, first) = (&self.run.run().input, given(&self.documents));
        let positioned = (self.run.first_position()..).zip(self.run.given());
        // An earlier run that was interrupted before it began has left its input too.
        let refused = self.refused();
        let is_left = |position| !refused.iter().any(|input| input.contains(&position));
        let is_new = |(position, message): &(usize, &Message)| {
            *position >= first
                && (own.contains(position) || message.role == Role::Human && is_left(*position))
        };
        merge(positioned.filter(is_new).map(|(_, message)| as_input(message)))
    }

    /// What a worker needs to go on with the run.
    pub fn order(&self, graph: &str) -> Result<Value, GraphError> {
        let (run, wanted) = (self.run.run(), self.narrator.wanted());
        let wants = |mode: &str| wanted.iter().any(|it| it == mode);
        let mut modes = vec!["values", "updates"];
        modes
            .extend((wants("messages-tuple") || self.run.thread().is_task()).then_some("messages"));
        modes.extend(wants("custom").then_some("custom"));
        let ids = [
            ("thread_id", json!(run.thread_id)),
            ("run_id", json!(run.id)),
            ("graph_id", json!(run.graph_id)),
            ("assistant_id", json!(assistant_id(&run.graph_id))),
        ];
        let with_ids = |fields: &JsonMap| -> JsonMap {
            let is_callers = |key: &str| {
                !["__pregel", "checkpoint_", "langgraph_auth"].iter().any(|it| key.starts_with(it))
            };
            let fields = fields.clone().into_iter().filter(|(key, _)| is_callers(key));
            fields.chain(ids.clone().map(|(key, id)| (key.into(), id))).collect()
        };
        let mut metadata = self.run.metadata().clone();
        metadata.extend(run.settings.metadata.clone());
        let mut config = json!({"configurable": with_ids(self.run.context()), "metadata": with_ids(&metadata), "tags": run.settings.tags});
        let user = self.run.user();
        if let Some(user) = &user {
            config["configurable"]["langgraph_auth_user_id"] = user.name().into();
        }
        if let Some(limit) = run.settings.recursion_limit {
            config["recursion_limit"] = limit.into();
        }
        Ok(json!({
            "graph": graph, "user": user, "input": self.input(), "resume": self.resume, "config": config,
            "context": self.run.context(), "stored": checkpoints::get(&self.documents, "")?,
            "modes": modes, "updates": wants("updates"), "subgraphs": wants(SUBGRAPHS),
        }))
    }

    pub fn take_step(&mut self) -> Step {
        if !self.unsaved.messages.is_empty() {
            self.message_count += self.unsaved.messages.len();
            self.documents.set(GIVEN, self.message_count.to_string());
        }
        self.documents.save_with(std::mem::take(&mut self.unsaved))
    }

    async fn save(&mut self) -> Result<(), GraphError> {
        Ok(self.run.save(self.take_step()).await?)
    }

    fn is_fresh(&self) -> bool {
        self.documents.get(FRESH).is_some()
    }

    /// Hears a job out.
    pub async fn follow(&mut self, job: &mut Job) -> Result<Parting, GraphError> {
        let mut save_by = None;
        loop {
            save_by =
                self.documents.is_unsaved().then(|| save_by.unwrap_or(Instant::now() + LINGER));
            let heard = match save_by {
                Some(deadline) => timeout_at(deadline, job.inbox.recv()).await,
                None => Ok(job.inbox.recv().await),
            };
            let (request, said) = match heard {
                Ok(Some(heard)) => heard,
                Ok(None) => return Ok(Parting::WorkerDied),
                Err(_) => {
                    self.save().await?;
                    continue;
                }
            };
            match said {
                Said::Get(space) => {
                    job.worker.outbox.send(
                        "reply",
                        request,
                        checkpoints::get(&self.documents, &space)?,
                    );
                }
                Said::Put(mut put) => {
                    let (is_top, next) = (put.space.is_empty(), std::mem::take(&mut put.next));
                    checkpoints::put(&mut self.documents, put)?;
                    if is_top {
                        self.pass_checkpoint(&next);
                    }
                    // Until a node has run, starting over from the input loses nothing.
                    if !self.is_fresh() {
                        self.save().await?;
                        self.has_progressed = true;
                        self.run.check_budget().await?;
                        if is_top && job.worker.is_retiring() {
                            return Ok(Parting::Moving);
                        }
                    }
                    job.worker.outbox.send("reply", request, ());
                }
                Said::Writes(space, batch) => {
                    checkpoints::add_writes(&mut self.documents, &space, &batch);
                    if batch.is_work() {
                        self.documents.set(FRESH, "");
                    }
                    // A node's next interrupt has the same id, and must not get the same answer.
                    if batch.has_used_an_answer() {
                        (self.resume, self.unsaved.spends_answers) = (Value::Null, true);
                    }
                }
                Said::Values(values, private) => {
                    let changed = self.documents.show(&values, &private);
                    if !self.is_fresh() {
                        mirror::add_news(&mut self.unsaved, &values, &changed);
                    }
                    self.narrator.send(
                        "values".into(),
                        Vec::new(),
                        self.documents.values(true, None)?,
                    );
                }
                Said::Event(mode, space, data) if mode == "messages" => {
                    self.draft(&space, data.get());
                    self.narrator.send("messages-tuple".into(), space, data);
                }
                Said::Event(mode, space, data) => self.narrator.send(mode, space, data),
                // The question of a graph that has paused is made from them.
                Said::Next(nodes) if self.documents.get(ASKED).is_none() => {
                    self.documents.set_next(&nodes)
                }
                Said::End(end) => return self.end(job, end).await.map(|()| Parting::Finished),
                _ => {}
            }
        }
    }

    fn pass_checkpoint(&mut self, next: &[String]) {
        if !self.has_its_input() {
            self.documents.set(REFUSED, "");
            self.documents.set(GIVEN, self.message_count.to_string());
            self.documents.set(FRESH, "yes");
        }
        self.documents.set(ASKED, "");
        self.documents.set_next(next);
        self.open = Interrupts::default();
        self.drafts.clear();
    }

    fn draft(&mut self, space: &[String], event: &str) {
        #[derive(serde::Deserialize)]
        struct Chunk {
            r#type: String,
            id: String,
            content: Content,
            chunk_position: Option<String>,
        }
        if let Ok((chunk, serde::de::IgnoredAny)) = serde_json::from_str::<(Chunk, _)>(event)
            && chunk.r#type == "AIMessageChunk"
            && space.is_empty()
        {
            let is_free = !self.drafts.values().any(|is_draft| *is_draft);
            let is_draft = self.drafts.entry(chunk.id.clone()).or_insert(is_free);
            if *is_draft {
                self.run.stream_text(&chunk.id, &chunk.content.text());
                *is_draft = chunk.chunk_position.is_none();
            }
        }
    }

    async fn end(&mut self, job: &Job, end: End) -> Result<(), GraphError> {
        match end {
            End::Done(_) => {
                job.forget();
                // The whole output of a graph that has no messages is its result.
                if self.documents.value("messages").is_none()
                    && self.documents.value("structured_response").is_none()
                {
                    self.unsaved.data =
                        Some(serde_json::from_str(self.documents.values(true, None)?.get())?);
                }
                Ok(())
            }
            End::Failed(why) => {
                if !self.has_its_input() {
                    let refused = [self.refused(), vec![self.run.run().input.clone()]].concat();
                    self.documents.set(REFUSED, json!(refused).to_string());
                }
                self.save().await.and(Err(why.into()))
            }
            End::Paused { next, asked } => {
                job.forget();
                let asked = self.open.then(&self.run.run().id, asked);
                self.documents.set(ASKED, json!(asked).to_string());
                self.documents.set_next(&next);
                self.unsaved.spends_answers = true;
                self.save().await?;
                Err(GraphError::asking(asked.question(&next)))
            }
        }
    }
}
