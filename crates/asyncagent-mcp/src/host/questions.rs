//! Tasks' questions, put to the person at a host that offers elicitation.

use std::collections::HashSet;

use asyncagent_core::{Decision, Question, Status, TaskId};
use asyncagent_middleware::{Conversation, Middleware};
use parking_lot::Mutex;
use rmcp::{
    RoleServer,
    model::{ElicitRequest, ElicitRequestParams},
    service::RequestContext,
};
use serde_json::{Value, json};

pub fn can_be_put(context: &RequestContext<RoleServer>) -> bool {
    let offered = context.client_capabilities().and_then(|all| all.elicitation);
    offered.is_some_and(|modes| modes.form.is_some() || modes.url.is_none())
}

/// The questions that have been put. One that the person passed over stays open, and isn't put again.
#[derive(Default)]
pub struct Questions(Mutex<HashSet<String>>);

impl Questions {
    /// The next to put, with the key that its answer must come back under.
    pub async fn next(
        &self,
        subagents: &Middleware,
        conversation: &Conversation,
    ) -> Option<(String, ElicitRequest)> {
        let mut open = subagents.conversation(conversation.id.clone());
        open.tasks = conversation.tasks.open().cloned().collect();
        let tasks = subagents.tasks(&open).await;
        tasks.iter().filter(|task| *task.status() == Status::Waiting).find_map(|task| {
            let question = task.question().filter(|question| !question.is_for_supervisor())?;
            let key = json!([task.id(), question.id]).to_string();
            let message = format!(
                "The background task {} ({}) asks:\n\n{}",
                task.id(),
                task.record.agent_name,
                question.text()
            );
            let request = form(message, question)?;
            self.0.lock().insert(key.clone()).then_some((key, request))
        })
    }

    /// For one that the host couldn't show.
    pub fn put_again(&self, key: &str) {
        self.0.lock().remove(key);
    }

    /// Gives a task the person's answer, if the host's reply has one.
    pub async fn answer(
        &self,
        subagents: &Middleware,
        conversation: &Conversation,
        key: &str,
        reply: &Value,
    ) {
        self.0.lock().insert(key.into());
        let (content, ids) = (&reply["content"], serde_json::from_str::<(TaskId, String)>(key));
        let words = |field: &str| content[field].as_str().filter(|text| !text.trim().is_empty());
        let answer = match (words("decision"), words("answer")) {
            _ if reply["action"] != "accept" => return,
            (Some("allow"), _) => Decision::approve().into(),
            (Some(_), _) => Decision::Reject { message: words("reason").map(Into::into) }.into(),
            (None, Some(text)) => Value::from(text),
            (None, None) => return,
        };
        if let Ok((task, question)) = ids {
            // If it fails, the task is still waiting, as the tool's reply then shows.
            let _ = subagents.answer(conversation, task.as_str(), &question, answer).await;
        }
    }
}

/// It has no default, so that a host which fills in forms by itself allows nothing.
fn form(message: String, question: &Question) -> Option<ElicitRequest> {
    let schema = match question.approval() {
        Some(_) => json!({"type": "object", "required": ["decision"], "properties": {
            "decision": {"type": "string", "title": "Decision", "enum": ["refuse", "allow"]},
            "reason": {"type": "string", "title": "Your reason, if you refuse"},
        }}),
        None => json!({"type": "object", "required": ["answer"], "properties": {
            "answer": {"type": "string", "title": "Your answer"},
        }}),
    };
    let requested_schema = serde_json::from_value(schema).ok()?;
    Some(ElicitRequest::new(ElicitRequestParams::FormElicitationParams {
        meta: None,
        message,
        requested_schema,
    }))
}
