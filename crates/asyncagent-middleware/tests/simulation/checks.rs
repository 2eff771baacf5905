//! What must hold of a supervisor's history. An excuse covers only the instruction that it names.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
};

use asyncagent_middleware::{
    core::{Role, TaskId, TaskRecord},
    local::{Run, Thread},
    *,
};
use serde_json::json;

use crate::{
    Supervisor,
    world::{Kind, MISDIRECTED, Part},
};

/// A launch's or an update's text, and what came of its call.
struct Instruction<'a> {
    text: &'a str,
    is_launch: bool,
    reply: &'a Message,
    task: Option<TaskId>,
    is_cancelled_later: bool,
}

impl Supervisor {
    pub async fn check_stops(&self) -> Result<(), String> {
        for task in &self.stopped {
            // LangGraph has no way to drop a question, and goes on showing it.
            let is_live = |thread: Arc<Thread>| {
                thread.current.is_some() || thread.is_live() && self.world.kind != Kind::Langgraph
            };
            if self.world.server().thread(&task.as_str().into()).await.is_ok_and(is_live) {
                return Err(format!("{task} is live after a confirmed cancel"));
            }
        }
        Ok(())
    }

    pub async fn check_history(&self) -> Result<(), String> {
        let mut runs = HashMap::new();
        for Part { instruction, answers, run } in self.world.runs().await {
            if let Some(error) = run.error.as_ref().filter(|error| error.starts_with(MISDIRECTED)) {
                return Err(error.clone());
            }
            if runs.insert((instruction.clone(), answers), run).is_some() {
                return Err(format!("`{instruction}` ran twice"));
            }
        }
        for instruction in self.instructions() {
            // A run that asks goes on in the run that takes each answer.
            let parts: Vec<_> = (0..3)
                .map_while(|answers| runs.get(&(instruction.text.to_owned(), answers)))
                .collect();
            match parts.is_empty() {
                true => self.check_excuse(&instruction),
                false => self.check_outcomes(&instruction, &parts),
            }
            .map_err(|fault| format!("`{}` {fault}", instruction.text))?;
        }
        self.check_notes().await
    }

    async fn check_notes(&self) -> Result<(), String> {
        let said = self.conversation.messages.iter().filter(|message| message.role != Role::Ai);
        let (said, mut sent) = (said.map(Message::text).collect::<String>(), HashSet::new());
        for (run, notes) in self.world.notes().await {
            // LangGraph has no notes, and with four methods a run can stay unknown.
            let is_tracked = |task: &TaskRecord| {
                task.runs().iter().any(|it| it.run_id.as_ref() == Some(&run.id))
            };
            let must_arrive = match self.world.kind {
                Kind::Langgraph => false,
                Kind::Bare => self.conversation.tasks.iter().any(is_tracked),
                _ => true,
            };
            for note in &notes {
                match (sent.insert(note.clone()), said.matches(note).count()) {
                    (false, _) => return Err(format!("the note {note} was sent twice")),
                    (_, 0) if must_arrive => return Err(format!("the note {note} never arrived")),
                    (_, 2..) => return Err(format!("the note {note} was repeated")),
                    _ => {}
                }
            }
            if !notes.iter().filter_map(|note| said.find(note)).is_sorted() {
                return Err(format!("the notes {notes:?} arrived out of order"));
            }
        }
        Ok(())
    }

    fn instructions(&self) -> Vec<Instruction<'_>> {
        let messages = &self.conversation.messages;
        let calls: Vec<_> = messages.iter().flat_map(|message| &message.tool_calls).collect();
        let instructions = calls.iter().enumerate().filter_map(|(place, call)| {
            let text = call.args["description"].as_str().or(call.args["message"].as_str())?;
            let reply = messages
                .iter()
                .find(|message| message.tool_call_id.as_ref() == Some(&call.id))
                .unwrap();
            let task = TaskMetadata::of(reply).pop().map(|task| task.task_id);
            let cancels = |later: &&ToolCall| {
                later.name == "cancel_async_task" && later.args["task_id"] == json!(task)
            };
            let is_cancelled_later = calls[place..].iter().any(cancels);
            Some(Instruction {
                text,
                is_launch: call.name == "start_async_task",
                reply,
                task,
                is_cancelled_later,
            })
        });
        instructions.collect()
    }

    /// Whether the model was told, of this very instruction, that it wasn't or may not have been sent.
    fn is_excused(&self, instruction: &Instruction<'_>) -> bool {
        let said = self
            .conversation
            .messages
            .iter()
            .filter(|message| message.role != Role::Ai)
            .map(Message::text);
        let task = instruction.task.as_ref().map_or("no task", TaskId::as_str);
        said.into_iter().any(|text| {
            // Each part is about the one task whose id it begins with.
            let text = text.replace("</task_id>", "");
            let mut parts = text
                .split("task_id")
                .filter(|part| part.get(..45).is_some_and(|start| start.contains(task)));
            parts.any(|part| {
                let is_about_its_launch = instruction.is_launch
                    && (part.contains("launch never reached the server")
                        || part.contains("whether the launch reached"));
                is_about_its_launch
                    || ["sent: ", "): ", "already run: "]
                        .iter()
                        .any(|words| part.contains(&format!("{words}{}", instruction.text)))
            })
        })
    }

    fn is_deleted(&self, instruction: &Instruction<'_>) -> bool {
        instruction.task.as_ref().is_some_and(|task| self.deleted.contains(task))
    }

    fn check_excuse(&self, instruction: &Instruction<'_>) -> Result<(), String> {
        let has_reason = instruction.reply.is_error()
            || instruction.is_cancelled_later
            || self.is_deleted(instruction)
            || self.is_excused(instruction);
        if has_reason { Ok(()) } else { Err("was accepted and never ran".into()) }
    }

    fn check_outcomes(
        &self,
        instruction: &Instruction<'_>,
        parts: &[&Arc<Run>],
    ) -> Result<(), String> {
        let (reply, is_bare) = (instruction.reply, self.world.kind == Kind::Bare);
        // An answer is never kept for later, so one whose reply is lost has an unknown outcome.
        let may_be_unknown =
            is_bare || parts[0].is_answer() || reply.text().contains("may have answered");
        if reply.is_error() && !(may_be_unknown && reply.text().contains("unknown")) {
            return Err(format!("ran, and the model was told: {}", reply.text()));
        }
        let is_untraceable = is_bare && (reply.is_error() || self.is_excused(instruction));
        let name = instruction.text.split(' ').next().unwrap();
        for (run, suffix) in parts.iter().zip(["", "b", "c"]) {
            let mark = format!("[{name}{suffix}]");
            let shown: Vec<_> = self
                .conversation
                .messages
                .iter()
                .filter(|message| message.text().contains(&mark))
                .collect();
            // A question may be told once more, when it is dropped.
            let is_news = |message: &&&Message| {
                is_notice(message) && !message.text().contains(&format!("<dropped_question>{mark}"))
            };
            if shown.iter().skip(1).any(|message| is_news(&message)) {
                return Err(format!("had its outcome {mark} repeated"));
            }
            let has_outcome = match run.status {
                Status::Success => true,
                Status::Error => {
                    !run.error.as_ref().is_some_and(|error| error.starts_with("the process died"))
                }
                Status::Waiting => !run.answered && !instruction.is_cancelled_later,
                _ => false,
            };
            if has_outcome && shown.is_empty() && !is_untraceable && !self.is_deleted(instruction) {
                return Err(format!("had an outcome {mark} that never arrived"));
            }
        }
        Ok(())
    }
}
