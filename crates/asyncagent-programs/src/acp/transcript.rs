//! An agent's updates, as the task's messages and progress.

use std::collections::HashMap;

use agent_client_protocol::v1::schema::{
    ContentBlock, ContentChunk, SessionUpdate, ToolCall, ToolCallContent, ToolCallId,
    ToolCallStatus, ToolCallUpdate,
};
use asyncagent_asgi_local::{GraphError, RunContext, Step};
use asyncagent_core::{Message, new_id, one_line};
use serde_json::json;

use super::permission::diffs;
use crate::{MAX_OUTPUT, plain::Plain};

/// How much of a tool's output is kept. The agent's own session has it all.
const TOOL_OUTPUT: usize = 64 << 10;

pub struct Transcript {
    run: RunContext,
    /// The message that it is writing: our id, its own, and the text so far.
    draft: Option<(String, Option<String>, String)>,
    /// The calls that haven't ended. Each is saved with its result, since they may overlap.
    calls: HashMap<ToolCallId, ToolCall>,
    /// Whether it has said or done anything.
    pub has_acted: bool,
}

pub fn name_of(call: &ToolCall) -> String {
    call.name.clone().or(json!(call.kind).as_str().map(Into::into)).unwrap_or_default()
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
        Self { run, draft: None, calls: HashMap::new(), has_acted: false }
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
        let call = self.merge(update);
        let (title, status) = (call.title.clone(), call.status);
        self.has_acted = true;
        if matches!(status, ToolCallStatus::Completed | ToolCallStatus::Failed) {
            let messages = self
                .take_draft()
                .into_iter()
                .chain(self.calls.remove(&id).into_iter().flat_map(pair));
            let going = self.calls.values().next().map_or("thinking", |call| &call.title);
            self.run
                .save(Step::from(Vec::from_iter(messages)).with_activity(one_line(going, 200)))
                .await?;
        } else if shown.as_ref() != Some(&title) {
            self.flush(one_line(&title, 200)).await?;
        }
        Ok(())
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
        self.calls.drain().flat_map(|(_, call)| pair(call)).collect()
    }
}

/// A call, and its result.
fn pair(call: ToolCall) -> [Message; 2] {
    let texts = call.content.iter().filter_map(|content| match content {
        ToolCallContent::Content(content) => Some(text_of(&content.content)),
        _ => None,
    });
    let mut output = texts.chain([diffs(&call)]).collect::<Vec<_>>().join("\n");
    if let Some(raw) = call.raw_output.as_ref().filter(|_| output.trim().is_empty()) {
        output = raw.as_str().map_or_else(|| raw.to_string(), Into::into);
    }
    let mut plain = Plain::default();
    plain.push(output.trim_end().as_bytes());
    plain.keep_last(TOOL_OUTPUT);

    let args = call.raw_input.clone().filter(|input| input.is_object());
    let asked =
        Message::ai("").with_call(name_of(&call), args.unwrap_or(json!({"title": call.title})));
    let result = match call.status {
        ToolCallStatus::Completed => Message::tool(&asked.tool_calls[0], plain.text()),
        ToolCallStatus::Failed => Message::tool_error(&asked.tool_calls[0], plain.text()),
        _ => Message::tool_error(&asked.tool_calls[0], "The turn ended before this call did."),
    };
    [asked, result]
}
