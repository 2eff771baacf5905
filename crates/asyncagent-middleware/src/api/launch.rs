//! How a task comes to be in a conversation: it is started, or found on its server.

use std::sync::Arc;

use asyncagent_core::{
    ClientError, Entry, JsonMap, Launch, Lineage, Location, Message, Mode, Origin, RunRecord,
    Status, TaskRecord, TaskRef, ThreadId, Unanswered, Uuid, clock, mend, new_id,
};
use futures::future::{join_all, try_join_all};
use serde::Serialize;
use serde_json::{Value, json};

use super::{Limit, Subagent, TaskError, TaskManager};
use crate::{
    conversation::derive,
    driver::{LOOK_LIMIT, Task, TaskView, within},
    machine::{Event, Machine, Order},
};

/// A task to start.
#[derive(Clone, Debug)]
#[must_use]
pub struct NewTask {
    subagent: String,
    description: String,
    input: Option<Result<Value, String>>,
    key: Option<String>,
    has_parent: bool,
}

impl NewTask {
    /// The work for the subagent of this name.
    pub fn new(subagent: impl Into<String>, description: impl Into<String>) -> Self {
        Self {
            subagent: subagent.into(),
            description: description.into(),
            input: None,
            key: None,
            has_parent: true,
        }
    }

    /// Gives it a struct or a JSON object beside its description. In-process that is the graph's
    /// `run.input()`, and on a LangGraph server its input keys.
    pub fn with_input(self, input: impl Serialize) -> Self {
        Self { input: Some(serde_json::to_value(input).map_err(|error| error.to_string())), ..self }
    }

    /// Makes a repeat harmless, even after a crash that lost the conversation's last changes: in
    /// one conversation, each key starts one task.
    pub fn with_key(self, key: impl Into<String>) -> Self {
        Self { key: Some(key.into()), ..self }
    }

    /// Leaves the conversation out of the task's metadata, so that its server takes it for the
    /// top of a tree of its own.
    pub fn without_parent(self) -> Self {
        Self { has_parent: false, ..self }
    }
}

/// A launch with its ids.
pub struct Plan<'a> {
    pub subagent: &'a Subagent,
    description: &'a str,
    key: Uuid,
    thread_id: ThreadId,
    has_parent: bool,
    pub input: JsonMap,
    /// What a task that starts over had been told after its description.
    pub follow_ups: Vec<Arc<str>>,
    pub failures_before: usize,
}

impl<'a> Plan<'a> {
    pub fn new(subagent: &'a Subagent, description: &'a str, key: Uuid) -> Self {
        Self {
            subagent,
            description,
            key,
            thread_id: derive(key, b"thread").into(),
            has_parent: true,
            input: JsonMap::new(),
            follow_ups: Vec::new(),
            failures_before: 0,
        }
    }

    /// One message has it all, since a graph or a command acts on the last alone.
    fn text(&self) -> String {
        let later = self.follow_ups.iter().map(|text| format!("\n\nA later instruction:\n{text}"));
        later.fold(self.description.into(), |text: String, later| text + &later)
    }

    /// With no run, the record says only where the task may turn up.
    fn record(&self, task: Option<TaskRef>) -> TaskRecord {
        let (spec, now) = (&self.subagent.spec, clock::now());
        let mut run = RunRecord::new(0, self.key, now);
        run.failures_before = self.failures_before;
        let (task_id, thread_id) = match task {
            Some(task) => {
                (run.run_id, run.status) = (Some(task.run_id), Status::Running);
                (task.task_id, task.thread_id)
            }
            None => (self.thread_id.clone().into(), self.thread_id.clone()),
        };
        let origin = Origin {
            created_at: now,
            task_id,
            thread_id,
            agent_name: spec.name.as_str().into(),
            graph_id: spec.graph_id.as_str().into(),
            description: self.description.into(),
            input: (!self.input.is_empty()).then(|| json!(self.input).to_string().into()),
            location: self.subagent.location.clone(),
            is_adopted: false,
        };
        let mut record = TaskRecord::new(origin, run);
        record.inherit(&self.follow_ups);
        record
    }
}

impl TaskManager<'_> {
    /// Starts a task, and returns without waiting for it. If its server's reply is lost, the task
    /// is `pending` and stale until the server can be asked.
    pub async fn start(&self, task: NewTask) -> Result<TaskView, TaskError> {
        if task.description.trim().is_empty() {
            return Err(TaskError::EmptyText);
        }
        let key =
            task.key.as_ref().map(|key| self.conversation().key_named(&format!("start {key}")));
        let plan = Plan::new(
            self.subagent(&task.subagent)?,
            &task.description,
            key.unwrap_or_else(new_id),
        );
        let input = plan.subagent.accept(task.input.transpose().map_err(TaskError::BadInput)?)?;
        self.launch_once(&Plan { has_parent: task.has_parent, input, ..plan }, key.is_some()).await
    }

    /// Launches, unless `may_have_run` and an earlier try turns out to have.
    pub(super) async fn launch_once(
        &self,
        plan: &Plan<'_>,
        may_have_run: bool,
    ) -> Result<TaskView, TaskError> {
        if may_have_run {
            match self.find_launch(plan).await {
                Ok(Some(view)) => return Ok(view),
                // Such a client is given the key, and may know it.
                Ok(None) | Err(ClientError::Unsupported(_)) => {}
                Err(error) => return Err(error.into()),
            }
        }
        self.launch(plan).await
    }

    /// Takes up a task that is on this subagent's server already, whoever started it.
    pub async fn attach(&self, subagent: &str, task_id: &str) -> Result<TaskView, TaskError> {
        if self.known(task_id).is_err() {
            self.adopt(self.subagent(subagent)?, &task_id.trim().into()).await?;
        }
        self.check(task_id).await
    }

    /// Takes up the tasks that were started for this conversation, and that it has no record of.
    /// It is for a host that can't save a model's calls before they run.
    pub async fn recover(&self) -> Result<(), TaskError> {
        let recover = async |subagent: &Subagent| {
            let parent = (Lineage::PARENT.into(), self.conversation().id.as_str().into());
            let wanted = JsonMap::from_iter([
                parent,
                (Lineage::SUBAGENT.into(), subagent.spec.name.as_str().into()),
            ]);
            let threads = within(LOOK_LIMIT, subagent.deployment.0.client.search(&wanted)).await?;
            let lost = threads.iter().filter(|id| self.record(id.as_str()).is_none());
            try_join_all(lost.map(async |id| match self.adopt(subagent, id).await {
                // Its launch never got as far as a run.
                Err(ClientError::NotFound(_)) => Ok(()),
                adopted => adopted,
            }))
            .await
        };
        let outcomes = join_all(self.supervisor.subagents.all.iter().map(recover)).await;
        let mut errors = outcomes.into_iter().filter_map(Result::err);
        errors
            .find(|error| !matches!(error, ClientError::Unsupported(_)))
            .map_or(Ok(()), |error| Err(error.into()))
    }

    pub(super) fn subagent(&self, name: &str) -> Result<&Subagent, TaskError> {
        self.supervisor.subagents.named(name).ok_or_else(|| TaskError::NoSubagent(name.into()))
    }

    async fn adopt(&self, subagent: &Subagent, id: &ThreadId) -> Result<(), ClientError> {
        let entry: Entry = within(LOOK_LIMIT, subagent.deployment.0.client.entry(id)).await?;
        let key = Machine::key_of(&entry.task.run_id);
        let record = Plan::new(subagent, entry.description(), key).record(Some(entry.task.clone()));
        let origin =
            Origin { graph_id: entry.graph_id.into(), is_adopted: true, ..(*record).clone() };
        self.follow(&TaskRecord::new(origin, record.runs()[0].clone()));
        Ok(())
    }

    fn follow(&self, record: &TaskRecord) -> TaskView {
        self.noted(self.task(record).view(Some(record)))
    }

    /// The task that an earlier try of this launch made, or `None` if it certainly made none.
    pub(crate) async fn find_launch(
        &self,
        plan: &Plan<'_>,
    ) -> Result<Option<TaskView>, ClientError> {
        // Our own engine keeps the id that it is given.
        let mut elsewhere = self
            .conversation()
            .tasks
            .iter()
            .take_while(|_| plan.subagent.location != Location::InProcess);
        let saved = self
            .record(plan.thread_id.as_str())
            .or_else(|| elsewhere.find(|record| record.runs()[0].key == plan.key).cloned());
        if let Some(saved) = saved {
            return Ok(Some(self.follow(&saved)));
        }
        if let Some(task) = self.board().get(plan.key) {
            return match self.launched(&task).await {
                Err(error @ ClientError::OutcomeUnknown { .. }) => Err(error),
                outcome => Ok(outcome.ok()),
            };
        }
        let found = plan.subagent.deployment.0.find(&plan.thread_id, plan.key).await?;
        Ok(found.map(|run_id| {
            self.follow(&plan.record(Some(TaskRef::new(plan.thread_id.clone(), run_id))))
        }))
    }

    /// Records a launch that may have reached its server, which is asked until it says.
    pub(crate) fn doubt_launch(&self, plan: &Plan<'_>) -> TaskView {
        let record = plan.record(None);
        self.task(&record).absorb(&record);
        self.follow(&record)
    }

    pub(crate) async fn launch(&self, plan: &Plan<'_>) -> Result<TaskView, TaskError> {
        let (conversation, Plan { subagent, key, .. }) = (self.conversation(), plan);
        let lineage = Lineage::under(&conversation.id, conversation.lineage.as_ref());
        if lineage.task_depth > self.supervisor.max_depth {
            return Err(Limit::MaxDepth(self.supervisor.max_depth).into());
        }
        let _admitted = self.admit(&subagent.spec).await?;
        let mut messages = match subagent.spec.mode {
            Mode::Isolated => Vec::new(),
            Mode::Fork => mend(conversation.messages.iter().cloned(), Unanswered::Forked),
        };
        messages.push(Message::human(plan.text()).with_input(plan.input.clone()));
        let machine = || {
            (
                Machine::new(plan.record(None), Some(subagent.spec.clone())),
                subagent.deployment.0.clone(),
            )
        };
        let task = self.board().get_or_add(*key, machine);
        let request = task.read(|machine| machine.request(*key, messages));
        let mut launch =
            Launch::on(plan.thread_id.clone(), self.with_context(request, &subagent.location));
        if plan.has_parent {
            (launch.metadata, launch.max_tasks) =
                (lineage.to_metadata(&subagent.spec.name), Some(self.supervisor.max_tasks));
        } else {
            launch.metadata = Lineage::of_top_task();
        }
        task.handle(Event::Order {
            key: *key,
            order: Order::Launch(launch.described().into()),
            in_doubt: false,
        });
        Ok(self.launched(&task).await?)
    }

    async fn launched(&self, task: &Arc<Task>) -> Result<TaskView, ClientError> {
        task.until(|machine| machine.first_try(task.key)).await?;
        let view = task.view(None);
        // Two servers that count their tasks from 1 must not share a record.
        if self.record(view.id().as_str()).is_some_and(|other| other.run(task.key).is_none()) {
            let task_id = format!("{}-{}", view.id(), task.key.simple()).into();
            task.handle(Event::Renamed(TaskRef { task_id, ..view.record.reference(&"".into()) }));
            return Ok(self.noted(task.view(None)));
        }
        Ok(self.noted(view))
    }
}
