//! Tasks as a table for a person, or as JSON for a script.

use std::{
    io::{self, IsTerminal, Write},
    path::PathBuf,
};

use asyncagent_core::{Message, Observation, Question, Review, Role, Status, TaskRef, one_line};
use asyncagent_middleware::{TaskError, TaskView};
use serde_json::{Value, json};

use crate::terminal::{harmless, say, warn};

/// A task, and what was last seen of it.
pub struct Row {
    pub task: TaskRef,
    pub graph_id: String,
    pub description: String,
    pub seen: Observation,
    pub notes: Vec<String>,
}

pub struct Output {
    pub json: bool,
    /// The server, unless it is the default one.
    pub url: Option<String>,
}

impl From<TaskView> for Row {
    fn from(view: TaskView) -> Self {
        let (record, question) = (&view.record, view.question().cloned());
        let mut seen = view.seen.clone().unwrap_or_else(|| Observation::new(Status::Pending));
        seen.question = question;
        Self {
            task: record.reference(record.run_id().unwrap_or(&"".into())),
            graph_id: record.graph_id.to_string(),
            description: record.description.to_string(),
            seen,
            notes: Vec::new(),
        }
    }
}

impl Row {
    fn to_json(&self) -> Value {
        let Self { task, graph_id, description, seen, notes } = self;
        let attachments: Vec<_> =
            seen.result.iter().flat_map(|result| result.attachments()).collect();
        let question = seen.question.as_ref().filter(|_| seen.status == Status::Waiting);
        json!({
            "task_id": task.task_id, "run_id": task.run_id, "graph_id": graph_id, "description": description,
            "status": seen.status, "result": seen.result.as_ref().map(|result| result.text()), "attachments": attachments,
            "result_is_earlier": seen.result_is_earlier,
            "data": seen.data, "files": seen.files, "notes": notes,
            "approval": question.and_then(Question::approval),
            "error": seen.error, "question": question.map(|question| &question.value),
            "question_id": question.map(|question| &question.id),
            "progress": seen.progress, "usage": seen.usage,
        })
    }

    pub fn summary(&self) -> String {
        let activity = self
            .seen
            .progress
            .activity
            .as_ref()
            .map(|activity| format!(" ({})", one_line(activity, 60)));
        format!(
            "{}: {}{}",
            self.task.task_id,
            one_line(self.seen.status.as_str(), 30),
            activity.unwrap_or_default()
        )
    }
}

/// One line of JSON, in which nothing can act on a terminal.
fn print_json(value: &Value) {
    let escape = |c: char| {
        if harmless(c.encode_utf8(&mut [0; 4])).len() == c.len_utf8() {
            c.into()
        } else {
            format!("\\u{:04x}", u32::from(c))
        }
    };
    let text = value.to_string();
    say(&if harmless(&text) == text { text } else { text.chars().map(escape).collect() });
}

impl Output {
    /// The id alone, so that `id=$(asyncagent task start …)` works.
    pub fn accepted(&self, row: &Row) {
        if self.json { print_json(&row.to_json()) } else { say(row.task.task_id.as_str()) }
    }

    /// The status, then the result.
    pub fn detail(&self, row: &Row) {
        if self.json {
            return print_json(&row.to_json());
        }
        say(&row.summary());
        row.notes.iter().for_each(|note| say(&format!("note: {}", note.replace('\n', "\n  "))));
        let Observation { result, data, files, error, .. } = &row.seen;
        if row.seen.result_is_earlier {
            warn(Observation::EARLIER);
        }
        result.iter().for_each(|result| say(&result.text()));
        data.iter().for_each(|data| print_json(data));
        files.iter().for_each(|file| {
            say(&format!("file: {} ({} bytes)", one_line(&file.name, 1_024), file.size))
        });
        error.iter().for_each(|error| say(&format!("error: {error}")));
        self.asks(row).iter().for_each(|question| say(question));
    }

    pub fn saved(&self, files: &[Result<PathBuf, TaskError>]) {
        let paths = files.iter().flatten().map(|path| path.display().to_string());
        let errors = files.iter().filter_map(|file| file.as_ref().err()).map(TaskError::to_string);
        errors.clone().for_each(|error| warn(&format!("error: {error}")));
        if self.json {
            return print_json(
                &json!({"saved": Vec::from_iter(paths), "errors": Vec::from_iter(errors)}),
            );
        }
        if files.is_empty() {
            warn("Its result has no files.");
        }
        paths.for_each(|path| say(&path));
    }

    /// A diff goes to a pipe or a file byte for byte, so that `git apply` takes it.
    pub fn reviewed(&self, review: Review, bytes: &[u8]) {
        let text = || String::from_utf8_lossy(bytes);
        match review {
            _ if self.json => print_json(&json!({review.as_str(): text()})),
            Review::Diff if !io::stdout().is_terminal() => _ = io::stdout().write_all(bytes),
            _ => say(text().trim_end_matches('\n')),
        }
    }

    /// The open question, and the command that answers it.
    pub fn asks(&self, Row { task, seen, .. }: &Row) -> Option<String> {
        let question = seen.question.as_ref().filter(|_| seen.status == Status::Waiting)?;
        let answer = [
            "asyncagent",
            "task",
            "answer",
            task.task_id.as_str(),
            "TEXT",
            "--question",
            &question.id,
        ];
        let server = self.url.iter().flat_map(|url| ["--url", url]);
        let command = shlex::try_join(answer.into_iter().chain(server)).unwrap_or_default();
        Some(format!("It asks: {}\nReply with: {command}", question.text()))
    }

    pub fn details(&self, rows: &[Row]) {
        if self.json {
            print_json(&rows.iter().map(Row::to_json).collect())
        } else {
            rows.iter().for_each(|row| self.detail(row))
        }
    }

    pub fn table(&self, rows: &[Row]) {
        if self.json {
            return self.details(rows);
        }
        let coloured = io::stdout().is_terminal()
            && std::env::var_os("NO_COLOR").is_none_or(|value| value.is_empty());
        let cell = |text: &str, limit| harmless(&one_line(text, limit));
        let width =
            rows.iter().map(|row| cell(&row.graph_id, 24).chars().count()).fold(5, usize::max);
        say(&format!("{:36}  {:9}  {:width$}  DESCRIPTION", "TASK", "STATUS", "GRAPH"));
        for Row { task, graph_id, description, seen, .. } in rows {
            let colour = match seen.status {
                Status::Success => 32,
                Status::Error | Status::Timeout => 31,
                Status::Waiting => 33,
                _ => 39,
            };
            let status = format!("{:9}", cell(seen.status.as_str(), 20));
            let status = if coloured { format!("\x1b[{colour}m{status}\x1b[0m") } else { status };
            let (id, graph_id) = (cell(task.task_id.as_str(), 200), cell(graph_id, 24));
            let _ = writeln!(
                io::stdout(),
                "{id:36}  {status}  {graph_id:width$}  {}",
                cell(description, 60)
            );
        }
    }

    pub fn message(&self, message: &Message) {
        if self.json {
            return print_json(&json!({"message": message}));
        }
        let text = message.text();
        if !text.is_empty() {
            let text = if message.role == Role::Tool {
                one_line(&text, 200)
            } else {
                text.replace('\n', "\n  ")
            };
            say(&format!("{}: {text}", message.role.as_role()));
        }
        message.tool_calls.iter().for_each(|call| {
            say(&format!("calls {} {}", call.name, one_line(&call.args.to_string(), 200)))
        });
    }

    /// Rewrites one line on a terminal. Empty text clears it.
    pub fn progress(&self, text: &str) {
        if !self.json && io::stderr().is_terminal() {
            let _ = write!(io::stderr(), "\r\x1b[K{}", harmless(&one_line(text, 76)));
        }
    }

    pub fn failure(&self, text: &str) {
        self.progress("");
        warn(&format!("error: {text}"));
        if self.json {
            print_json(&json!({"error": text}));
        }
    }
}
