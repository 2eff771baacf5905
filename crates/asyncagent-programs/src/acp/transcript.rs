//! An agent's updates, as the task's messages and progress.

use std::collections::HashMap;

use agent_client_protocol::v1::schema::{
    ContentBlock, ContentChunk, SessionUpdate, ToolCall, ToolCallContent, ToolCallId,
    ToolCallStatus, ToolCallUpdate, ToolKind,
};
use asyncagent_asgi_local::{GraphError, RunContext, Step};
use asyncagent_core::{Message, new_id, one_line};
use serde_json::{Value, json};

use super::permission::diffs;
use crate::{MAX_OUTPUT, plain::Plain};

/// How much of a tool's output is kept. The agent's own session has it all.
const TOOL_OUTPUT: usize = 64 << 10;

pub struct Transcript {
    run: RunContext,
    /// The message that it is writing: our id, its own, and the text so far.
    draft: Option<(String, Option<String>, String)>,
    /// The calls that haven't ended.
    calls: HashMap<ToolCallId, ToolCall>,
    /// The call that is the last message. A history can't have another message before its result.
    open: Option<(ToolCallId, asyncagent_core::ToolCall)>,
    /// Whether it has said or done anything.
    pub has_acted: bool,
}

pub fn name_of(call: &ToolCall) -> String {
    call.name.clone().or(json!(call.kind).as_str().map(Into::into)).unwrap_or_default()
}

/// Of a command, only the command and its folder. Some agents add their own ids and times.
pub fn args_of(call: &ToolCall) -> Value {
    let input =
        call.raw_input.clone().filter(Value::is_object).unwrap_or(json!({"title": call.title}));
    let command = match &input["command"] {
        Value::Array(words) => shlex::try_join(words.iter().filter_map(Value::as_str)).ok(),
        line => line.as_str().map(Into::into),
    };
    match (
        command.filter(|_| call.kind == ToolKind::Execute),
        input["cwd"].as_str().or(input["workdir"].as_str()),
    ) {
        (Some(command), Some(cwd)) => json!({"command": command, "cwd": cwd}),
        (Some(command), None) => json!({"command": command}),
        (None, _) => input,
    }
}

pub fn text_of(block: &ContentBlock) -> String {
    match block {
        ContentBlock::Text(text) => text.text.clone(),
        ContentBlock::ResourceLink(link) => link.uri.clone(),
        other => format!("({})", json!(other)["type"].as_str().unwrap_or("attachment")),
    }
}

impl Transcript {
    pub fn new(run: RunContext) -> Self {
        Self { run, draft: None, calls: HashMap::new(), open: None, has_acted: false }
    }

    pub async fn add(&mut self, update: SessionUpdate) -> Result<(), GraphError> {
        let update = match update {
            SessionUpdate::AgentMessageChunk(chunk) => return self.write(chunk).await,
            SessionUpdate::ToolCall(call) => call.into(),
            SessionUpdate::ToolCallUpdate(update) => update,
            _ => return Ok(()),
        };
        let id = update.tool_call_id.clone();
        let shown = self.calls.get(&id).map(|call| call.title.clone());
        let was_going =
            self.calls.get(&id).is_some_and(|call| call.status == ToolCallStatus::InProgress);
        let call = self.merge(update).clone();
        self.has_acted = true;
        match call.status {
            ToolCallStatus::Completed | ToolCallStatus::Failed => {
                self.calls.remove(&id);
                let messages = self.ending(&call);
                let going = self.calls.values().next().map_or("thinking", |call| &call.title);
                Ok(self.run.save(Step::from(messages).with_activity(one_line(going, 200))).await?)
            }
            ToolCallStatus::InProgress if !was_going => self.show_start(&call).await,
            _ if shown.as_ref() != Some(&call.title) => {
                self.flush(one_line(&call.title, 200)).await
            }
            _ => Ok(()),
        }
    }

    /// Saves a call as it begins, so that it shows even if it is cut off.
    pub async fn show_start(&mut self, call: &ToolCall) -> Result<(), GraphError> {
        let messages = self.opening(call);
        Ok(self.run.save(Step::from(messages).with_activity(one_line(&call.title, 200))).await?)
    }

    /// The messages that make this call the last one.
    fn opening(&mut self, call: &ToolCall) -> Vec<Message> {
        if self.open.as_ref().is_some_and(|(id, _)| *id == call.tool_call_id) {
            return Vec::new();
        }
        let asked = Message::ai("").with_call(name_of(call), args_of(call));
        let before = self.set_aside().into_iter().chain(self.take_draft());
        self.open = Some((call.tool_call_id.clone(), asked.tool_calls[0].clone()));
        before.chain([asked]).collect()
    }

    fn set_aside(&mut self) -> Option<Message> {
        self.open
            .take()
            .map(|(_, open)| Message::tool(&open, "It goes on, and is shown again when it ends."))
    }

    fn ending(&mut self, call: &ToolCall) -> Vec<Message> {
        let mut messages = self.opening(call);
        messages.extend(self.open.take().map(|(_, asked)| result(call, &asked)));
        messages
    }

    /// All that is known of a call, with this update.
    pub fn merge(
        &mut self,
        ToolCallUpdate { tool_call_id, mut fields, .. }: ToolCallUpdate,
    ) -> &ToolCall {
        fields.raw_input.take_if(|input| *input == json!({}));
        let call = self
            .calls
            .entry(tool_call_id.clone())
            .or_insert_with(|| ToolCall::new(tool_call_id, ""));
        call.update(fields);
        call
    }

    async fn write(&mut self, chunk: ContentChunk) -> Result<(), GraphError> {
        let (text, theirs) = (text_of(&chunk.content), chunk.message_id.map(|id| id.to_string()));
        if let Some(result) = self.set_aside() {
            self.run.save(result).await?;
        }
        if self.draft.as_ref().is_some_and(|(_, known, _)| *known != theirs) {
            self.flush("writing").await?;
        }
        let (id, _, draft) =
            self.draft.get_or_insert_with(|| (new_id().to_string(), theirs, String::new()));
        if draft.len() + text.len() > MAX_OUTPUT {
            return Err("it wrote a message of more than the limit of 32 MiB".into());
        }
        draft.push_str(&text);
        self.run.stream_text(id, &text);
        self.has_acted |= !text.trim().is_empty();
        Ok(())
    }

    pub fn has_draft(&self) -> bool {
        self.draft.as_ref().is_some_and(|(.., text)| !text.trim().is_empty())
    }

    pub fn take_draft(&mut self) -> Option<Message> {
        let (id, _, text) = self.draft.take()?;
        let mut message = Message::ai(text);
        message.id = Some(id);
        Some(message).filter(Message::is_reply)
    }

    pub async fn flush(&mut self, activity: impl Into<String>) -> Result<(), GraphError> {
        let step = Step::from(Vec::from_iter(self.take_draft())).with_activity(activity);
        Ok(self.run.save(step).await?)
    }

    /// The calls that its turn has ended without.
    pub fn take_unfinished(&mut self) -> Vec<Message> {
        let (calls, last) = (std::mem::take(&mut self.calls), self.draft.take());
        let messages = calls.values().flat_map(|call| self.ending(call)).collect();
        self.draft = last;
        messages
    }
}

fn result(call: &ToolCall, asked: &asyncagent_core::ToolCall) -> Message {
    let texts = call.content.iter().filter_map(|content| match content {
        ToolCallContent::Content(content) => Some(text_of(&content.content)),
        _ => None,
    });
    let mut output = texts.chain([diffs(call)]).collect::<Vec<_>>().join("\n");
    if let Some(raw) = call.raw_output.as_ref().filter(|_| output.trim().is_empty()) {
        let text = raw.as_str().or(raw["aggregated_output"].as_str()).or(raw["output"].as_str());
        output = text.map_or_else(|| raw.to_string(), Into::into);
    }
    let mut plain = Plain::default();
    plain.push(output.trim_end().as_bytes());
    plain.keep_last(TOOL_OUTPUT);

    match call.status {
        ToolCallStatus::Completed => Message::tool(asked, plain.text()),
        ToolCallStatus::Failed => Message::tool_error(asked, plain.text()),
        _ => Message::tool_error(asked, "The turn ended before this call did."),
    }
}
