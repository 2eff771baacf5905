use asyncagent_core::{Command, Content, Message, RunRecord, TaskRecord, ToolCall};
use serde::Serialize;
use serde_json::Value;

use super::report::{Report, TAG, TaskMetadata, shorten};
use crate::api::Limit;

/// A tool's answer.
pub struct Reply {
    text: String,
    attachments: Vec<Value>,
    about: About,
    records: Vec<TaskRecord>,
}

enum About {
    One(TaskMetadata),
    Several(Vec<TaskMetadata>),
}

impl Reply {
    /// About one run of one task.
    pub fn one(report: Report, record: &TaskRecord, run: &RunRecord) -> Self {
        let about = About::One(report.metadata(record, run));
        Self {
            text: to_json(&report),
            attachments: report.attachments,
            about,
            records: vec![record.clone()],
        }
    }

    /// About several tasks, with remarks on them all.
    pub fn several(
        remarks: Report,
        tasks: Vec<(Report, TaskMetadata)>,
        records: Vec<TaskRecord>,
    ) -> Self {
        #[derive(Serialize)]
        struct Body<'a> {
            #[serde(flatten)]
            remarks: Report,
            tasks: &'a [Report],
        }

        let (reports, about): (Vec<_>, Vec<_>) = tasks.into_iter().unzip();
        let text = to_json(&Body { remarks, tasks: &reports });
        let attachments = reports.into_iter().flat_map(|report| report.attachments).collect();
        Self { text, attachments, about: About::Several(about), records }
    }

    pub fn into_command(self, call: &ToolCall) -> Command {
        let mut message =
            Message::tool(call, Content::with_attachments(self.text, self.attachments));
        match &self.about {
            About::One(task) => task.attach(&mut message),
            About::Several(tasks) => TaskMetadata::attach_all(tasks, &mut message),
        }
        Command { messages: vec![message], tasks: self.records }
    }
}

fn to_json(body: &impl Serialize) -> String {
    let json = serde_json::to_string(body).unwrap_or_default();
    // The same JSON, in which a subagent's text can't be taken for a notice.
    match json.contains(TAG) {
        true => json.replace(TAG, &TAG.replace('_', "\\u005f")),
        false => json,
    }
}

/// A call that failed, in words that the model can act on.
pub struct Failure {
    text: String,
    record: Option<Box<TaskRecord>>,
}

impl Failure {
    pub fn new(text: impl Into<String>) -> Self {
        Self { text: text.into(), record: None }
    }

    pub fn about(self, record: TaskRecord) -> Self {
        Self { record: Some(Box::new(record)), ..self }
    }

    pub fn into_command(self, call: &ToolCall) -> Command {
        // A server's words may be in it.
        let text = shorten(&self.text, 2_000).replace(TAG, "notice");
        let mut message = Message::tool_error(call, format!("Error: {text}"));
        if let Some(record) = &self.record {
            TaskMetadata::new(record, record.latest()).attach(&mut message);
        }
        Command {
            messages: vec![message],
            tasks: self.record.into_iter().map(|record| *record).collect(),
        }
    }
}

impl From<Limit> for Failure {
    fn from(limit: Limit) -> Self {
        let mut text = limit.to_string();
        text[..1].make_ascii_uppercase();
        Self::new(match limit {
            Limit::MaxDepth(_) => format!("{text}. Do this work yourself."),
            Limit::MaxFailures { .. } => {
                format!("{text}. Don't try it again: tell the user what went wrong.")
            }
            _ => format!("{text}. Wait for one to end, or cancel one."),
        })
    }
}
