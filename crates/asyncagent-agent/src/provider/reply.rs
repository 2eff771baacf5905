//! A provider's reply as a message, and back.
//!
//! Reasoning and signatures must return to the model that made them exactly as they came, and go
//! to no other. They are kept in the message's metadata.

use asyncagent_core::{Message, ToolCall, ToolSpec, Usage};
use rig_core::{
    completion::{CompletionResponse, FinishReason},
    message::{self as rig, AssistantContent, AssistantMessage, CallId, Origin, ToolFunction},
};
use serde::Deserialize;
use serde_json::{Value, json};

use super::{endpoint::Endpoint, tools::Toolbox};

pub const TURN: &str = "provider_turn";

/// The fields of a provider's text or call that the message itself holds.
const REBUILT: [&str; 8] =
    ["type", "id", "index", "text", "name", "input", "function", "functionCall"];

fn says_more_than_the_message(block: &AssistantContent) -> bool {
    let fields = block.native_item().and_then(Value::as_object);
    !matches!(block, AssistantContent::Text(_) | AssistantContent::ToolCall(_))
        || fields.is_some_and(|fields| fields.keys().any(|key| !REBUILT.contains(&key.as_str())))
}

fn text_of(turn: &AssistantMessage) -> String {
    let texts = turn.content.iter().filter_map(|block| match block {
        AssistantContent::Text(text) => Some(text.text.as_str()),
        _ => None,
    });
    texts.collect()
}

fn arguments(function: &ToolFunction) -> Value {
    // What could be read of broken arguments must not be run.
    function.invalid_arguments.clone().map_or_else(|| function.arguments_value(), Value::String)
}

pub fn message(response: CompletionResponse, tools: &Toolbox<'_>) -> Message {
    let mut turn = response.head();
    let (usage, finish_reason) = (response.usage, response.finish_reason());
    turn.content = response.choice;
    let mut message = Message::ai(text_of(&turn));
    let call = |call: &rig::ToolCall| {
        ToolCall::new(
            call.id.wire(),
            tools.own_name(&call.function.name),
            arguments(&call.function),
        )
    };
    message.tool_calls = turn.tool_calls().map(call).collect();
    if turn.content.iter().any(says_more_than_the_message) {
        message.set_metadata(TURN, json!(turn));
    }
    let called = matches!(finish_reason, Some(FinishReason::ToolCalls));
    message.set_metadata("finish_reason", if called { "tool_calls" } else { "stop" });
    if !usage.is_reported() {
        return message;
    }
    let count = Option::unwrap_or_default;
    let tokens = Usage::new(count(usage.input_tokens), count(usage.output_tokens));
    message.with_usage(
        tokens.with_cached(
            count(usage.cached_input_tokens),
            count(usage.cache_creation_input_tokens),
        ),
    )
}

/// The turn as its provider gave it, unless the message has been changed since.
pub fn as_given(message: &Message, tools: &Toolbox<'_>) -> Option<AssistantMessage> {
    let turn = AssistantMessage::deserialize(message.metadata(TURN)?).ok()?;
    let given =
        |call: &rig::ToolCall| (Some(call.function.name.clone()), arguments(&call.function));
    let stored =
        message.tool_calls.iter().map(|call| (tools.sent_name(&call.name), call.args.clone()));
    let is_unchanged = text_of(&turn) == message.text() && turn.tool_calls().map(given).eq(stored);
    is_unchanged.then_some(turn)
}

/// The turn from its text and calls alone, as any model can be shown it.
pub fn rebuilt(
    text: String,
    calls: &[ToolCall],
    is_own: bool,
    tools: &Toolbox<'_>,
    endpoint: &Endpoint,
) -> AssistantMessage {
    let text = (!text.trim().is_empty()).then(|| AssistantContent::text(text));
    let calls = calls.iter().filter_map(|call| {
        let args = if call.args.is_object() { call.args.clone() } else { json!({}) };
        // Some models read meaning into their own ids, and refuse another's.
        let id = if is_own {
            call.id.clone()
        } else {
            format!("{:.40}", ToolSpec::portable_name(&call.id))
        };
        let function = ToolFunction::new(tools.sent_name(&call.name)?, args);
        Some(AssistantContent::ToolCall(rig::ToolCall::new(CallId::from_wire(id), function)))
    });
    let mut turn = AssistantMessage::new(text.into_iter().chain(calls).collect());
    if endpoint.is_gemini_by_chat_completions() {
        vouch_for(&mut turn, endpoint);
    }
    turn
}

/// Gemini's compatible address wants a signature on a step's first call, and names this one for
/// calls that it didn't make.
fn vouch_for(turn: &mut AssistantMessage, endpoint: &Endpoint) {
    let signature = json!({"google": {"thought_signature": "skip_thought_signature_validator"}});
    if let Some(call) =
        turn.content.iter_mut().find(|block| matches!(block, AssistantContent::ToolCall(_)))
    {
        *call = call.clone().with_native(json!({"type": "function", "extra_content": signature}));
        turn.origin = Some(Origin::new("openai.chat", endpoint.dialect.name, &endpoint.model));
    }
}
