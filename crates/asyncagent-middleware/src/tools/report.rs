//! What the model and the UI are shown of a task.

use std::{borrow::Cow, sync::Arc, time::Duration};

use asyncagent_core::{
    File, Message, Observation, RunId, RunRecord, Status, TaskId, TaskRecord, ThreadId, clock,
    keep_ends,
};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::names::Names;
use crate::{
    driver::TaskView,
    outcome::{Pages, prefix},
};

/// The tag around each outcome in a notice.
pub const TAG: &str = "async_task_notice";
/// The characters of a result that one reply shows.
pub const PAGE: usize = 24_000;
/// The bytes of notes that one reply or notice shows. The rest come with the next notice.
pub const NOTES: usize = 2 * PAGE;
/// What `file` is for data that is too long to be shown with its outcome.
pub const DATA_FILE: &str = "(data)";
/// The most files that are listed with an outcome.
const FILES: usize = 100;
/// The characters of an error, a question or an activity that are shown.
const REMARK: usize = 4_000;
const ONE: &str = "async_subagent";
const SEVERAL: &str = "async_subagents";

/// Which task a message is about, for UIs and tracing. It is in the message's
/// `response_metadata`, under `async_subagent`, or `async_subagents` for a list.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct TaskMetadata {
    /// The task.
    pub task_id: TaskId,
    /// Its thread.
    pub thread_id: ThreadId,
    /// The run, once a server has confirmed it.
    pub run_id: Option<RunId>,
    /// The graph.
    pub graph_id: String,
    /// The subagent's name.
    pub subagent: String,
    /// The run's status.
    pub status: Status,
    /// The start of the run's error, in a notice.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub error: Option<String>,
    /// The start of each note from the task that the message has.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub notes: Vec<String>,
    /// How many failures in a row the model answered to get to this run.
    #[serde(default, skip_serializing_if = "is_zero")]
    pub failures_before: usize,
}

fn is_zero(count: &usize) -> bool {
    *count == 0
}

impl TaskMetadata {
    /// The tasks that a tool message or a notice is about.
    pub fn of(message: &Message) -> Vec<Self> {
        raw_metadata(message).filter_map(|task| Self::deserialize(task).ok()).collect()
    }

    pub(crate) fn new(record: &TaskRecord, run: &RunRecord) -> Self {
        Self {
            task_id: record.task_id.clone(),
            thread_id: record.thread_id.clone(),
            run_id: run.run_id.clone(),
            graph_id: record.graph_id.to_string(),
            subagent: record.agent_name.to_string(),
            status: run.status.clone(),
            error: None,
            notes: Vec::new(),
            failures_before: run.failures_before,
        }
    }

    pub(crate) fn attach(&self, message: &mut Message) {
        message.set_metadata(ONE, json!(self));
    }

    pub(crate) fn attach_all(all: &[Self], message: &mut Message) {
        message.set_metadata(SEVERAL, json!(all));
    }
}

pub fn raw_metadata(message: &Message) -> impl Iterator<Item = &Value> {
    let several = message.metadata(SEVERAL).and_then(Value::as_array);
    message.metadata(ONE).into_iter().chain(several.into_iter().flatten())
}

pub fn shorten(text: &str, limit: usize) -> Cow<'_, str> {
    match prefix(text, limit) {
        (start, true) => format!("{start}… (cut)").into(),
        (whole, false) => whole.into(),
    }
}

/// One task or run as named fields, in the order they are shown.
#[derive(Default)]
pub struct Report {
    pub fields: Vec<(Cow<'static, str>, Value)>,
    pub attachments: Vec<Value>,
    /// Whether more of the result remains.
    pub cut: bool,
    notes: Vec<String>,
}

impl Report {
    /// The task's id, subagent and status.
    pub fn named(names: &Names, record: &TaskRecord, run: &RunRecord) -> Self {
        let mut report = Self { fields: Vec::with_capacity(8), ..Self::default() };
        report.add(names.id.clone(), record.task_id.as_str());
        report.add("subagent", &*record.agent_name);
        report.add("status", shorten(run.status.as_str(), 100));
        report
    }

    /// The same, and whether that status is stale.
    pub fn brief(names: &Names, view: &TaskView, run: &RunRecord) -> Self {
        let mut report = Self::named(names, &view.record, run);
        if let Some(why) = view.stale.as_ref().filter(|_| view.outcome(run).is_none()) {
            let age = seconds(clock::between(run.observed_at, clock::now()));
            report.add("stale", format!("This is as of {age} seconds ago: {}", shorten(why, 300)));
        }
        report
    }

    /// Everything known of a run, with `page` characters of its result from `offset`.
    pub fn full(
        names: &Names,
        view: &TaskView,
        run: &RunRecord,
        offset: usize,
        page: usize,
    ) -> Self {
        let mut report = Self::brief(names, view, run);
        let earlier = run.key != view.record.latest().key;
        if let Some(run_id) = run.run_id.as_ref().filter(|_| earlier) {
            report.add("run_id", run_id.as_str());
            report.add(
                "earlier_run",
                "A follow-up to this run was sent, and is reported separately.",
            );
        }
        let Some(seen) = view.seen_of(run) else { return report };
        let remark = |text: &str| shorten(text, REMARK.min(page)).into_owned();
        report.add_progress(run, seen);
        if let Some(error) = &seen.error {
            report.add("error", keep_ends(error, REMARK.min(page)));
        }
        if let Some(question) = &seen.question {
            let open = run.status == Status::Waiting;
            report
                .add(if open { "question" } else { "dropped_question" }, remark(&question.text()));
            match (open, question.is_for_supervisor()) {
                (true, true) => report
                    .add("next", format!("It asks you, and waits. Answer with {}.", names.update)),
                (true, false) => report.add(
                    "next",
                    "Only a person can answer. Tell the user. An update drops the question.",
                ),
                (false, _) => {}
            }
        }
        if offset == 0 {
            report.add_output(names, seen, page);
        }
        if !run.status.is_working()
            && let Some(result) = seen.pages()
        {
            let field = if run.status == Status::Success { "result" } else { "partial_output" };
            if seen.result_is_earlier {
                report.add("result_is_earlier", Observation::EARLIER);
            }
            report.add_page(field, result, offset, page);
            if report.cut {
                let which = run
                    .run_id
                    .as_ref()
                    .map(|run_id| format!("run_id={run_id}, "))
                    .unwrap_or_default();
                report.add(
                    "cut",
                    format!(
                        "The rest is cut. Read on with {}: {which}offset={}.",
                        names.check,
                        offset + page
                    ),
                );
            }
        }
        report
    }

    pub fn add(&mut self, name: impl Into<Cow<'static, str>>, value: impl Into<Value>) {
        self.fields.push((name.into(), value.into()));
    }

    /// Right after the fields that name the task, since they came before anything else it says.
    pub fn add_notes(&mut self, notes: &[Arc<str>]) {
        if !notes.is_empty() {
            self.fields.insert(3, ("task_notes".into(), json!(notes)));
            self.notes = notes.iter().map(|note| shorten(note, 200).into()).collect();
        }
    }

    pub fn metadata(&self, record: &TaskRecord, run: &RunRecord) -> TaskMetadata {
        TaskMetadata { notes: self.notes.clone(), ..TaskMetadata::new(record, run) }
    }

    fn add_output(&mut self, names: &Names, seen: &Observation, page: usize) {
        let check = &names.check;
        if let Some(data) = &seen.data {
            match data.to_string().len() {
                bytes if bytes <= page => self.add("data", (**data).clone()),
                bytes => self.add(
                    "data_is_long",
                    format!("It has {bytes} bytes. Read it with {check}: file={DATA_FILE}."),
                ),
            }
        }
        if !seen.files.is_empty() {
            let shown = &seen.files[..seen.files.len().min(FILES).min(page / 40)];
            let entry =
                |file: &File| json!({"name": shorten(&file.name, 1_024), "bytes": file.size});
            self.add("files", shown.iter().map(entry).collect::<Value>());
            if shown.len() < seen.files.len() {
                self.add("more_files", seen.files.len() - shown.len());
            }
        }
    }

    fn add_progress(&mut self, run: &RunRecord, seen: &Observation) {
        let (progress, now) = (&seen.progress, clock::now());
        let started_at = progress.started_at.unwrap_or(run.requested_at);
        if run.status.is_working() {
            if let Some(activity) = &progress.activity {
                self.add("activity", shorten(activity, 300));
            }
            if let Some(steps) = progress.steps {
                self.add("steps", steps);
            }
            self.add("elapsed_seconds", seconds(clock::between(started_at, now)));
            if let Some(active_at) = progress.active_at {
                self.add("seconds_since_activity", seconds(clock::between(active_at, now)));
            }
        } else {
            let ended_at = progress.active_at.unwrap_or(run.observed_at);
            self.add("duration_seconds", seconds(clock::between(started_at, ended_at)));
        }
        if !seen.usage.is_zero() {
            self.add("usage", json!(seen.usage));
        }
    }

    pub fn add_page(&mut self, field: &'static str, result: &Pages, offset: usize, page: usize) {
        let (shown, cut) = result.read(offset, page);
        self.add(field, shown);
        self.cut = cut;
        if cut || offset > 0 {
            self.add("total_characters", result.characters);
        }
        if cut {
            self.add("next_offset", offset + page);
        }
        if offset == 0 {
            self.attachments.extend(result.media.iter().cloned());
        }
    }
}

impl Serialize for Report {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.fields.iter().map(|(name, value)| (name, value)))
    }
}

/// To a tenth of a second.
fn seconds(duration: Duration) -> f64 {
    (duration.as_secs_f64() * 10.0).round() / 10.0
}
