//! Ollama's own API. It refuses little: results pair by position, and old messages vanish.

use serde_json::{Value, json};
use wiremock::ResponseTemplate;

use super::media::Media;
use super::prompt::{Prompt, Usage, Waiting};
use super::wire::{Verdict, id, list, pieces, text, with};
use super::{Format, Incoming, Reply, Rules, Turn, chat_completions};

pub fn format() -> Format {
    Format { path: "/api/chat".to_owned(), read, write }
}

/// Answers the paths that tell a client about the model.
pub fn describe(path: &str, rules: Rules, loaded: Option<String>) -> Option<Value> {
    let mut capabilities = vec!["completion", "tools", "thinking"];
    capabilities.extend(rules.takes_images.then_some("vision"));
    let running = loaded.map(
        |model| json!({"name": model, "model": model, "context_length": rules.context_tokens}),
    );
    match path {
        "/api/ps" => Some(json!({"models": running.as_slice()})),
        "/api/show" => Some(json!({
            "capabilities": capabilities,
            "model_info": {"general.architecture": "qwen3", "qwen3.context_length": rules.context_tokens},
        })),
        _ => None,
    }
}

fn read(request: &Incoming) -> Verdict<Prompt> {
    let body = request.body;
    if let Some(level) = body["think"].as_str() {
        require!(
            matches!(level, "high" | "medium" | "low" | "max"),
            "invalid think value: {level:?} (must be \"high\", \"medium\", \"low\", \"max\", true, or false)"
        );
    }
    let mut prompt = Prompt::default();
    for function in list(&body["tools"]).iter().map(|tool| &tool["function"]) {
        require!(
            !function["parameters"]["type"].is_array(),
            "json: cannot unmarshal array into Go struct field ToolFunctionParameters.tools.function.parameters.type of type string"
        );
        prompt.tools.push(function.clone());
    }
    let mut waiting = Waiting::default();
    for message in list(&body["messages"]) {
        require!(
            !message["content"].is_array(),
            "json: cannot unmarshal array into Go struct field ChatRequest.messages.content of type string"
        );
        let said = text(&message["content"]).to_owned();
        match text(&message["role"]) {
            "system" => prompt.system.push(said),
            "tool" => prompt
                .turns
                .push(Turn::Result { call: waiting.take_first().unwrap_or_default(), text: said }),
            "assistant" => {
                waiting = Waiting::default();
                let mut calls = Vec::new();
                for function in list(&message["tool_calls"]).iter().map(|call| &call["function"]) {
                    let arguments = &function["arguments"];
                    require!(
                        arguments.is_object() || arguments.is_null(),
                        "Value looks like object, but can't find closing '}}' symbol"
                    );
                    let call = (text(&function["name"]).to_owned(), arguments.clone());
                    waiting.add("", &call);
                    calls.push(call);
                }
                prompt.turns.push(Turn::Assistant { text: said, calls });
            }
            _ if said.is_empty() => {}
            _ => prompt.turns.push(Turn::User(said)),
        }
        for image in list(&message["images"]) {
            let image = Media::from_base64("", text(image))
                .ok_or_else(|| "illegal base64 data at input byte 4".to_owned())?;
            require!(
                request.rules.takes_images,
                "{}",
                relayed(
                    "Multimodal data provided, but model does not support multimodal requests."
                )
            );
            require!(image.is_image(), "{}", relayed("Failed to load image or audio file"));
            prompt.attach(image.actual);
        }
    }
    fit(request, &mut prompt)?;
    Ok(prompt)
}

/// Ollama runs llama.cpp's server, and passes its error on as a string of JSON.
fn relayed(message: &str) -> Value {
    json!({"error": {"code": 400, "message": message, "type": "invalid_request_error"}})
}

fn fit(request: &Incoming, prompt: &mut Prompt) -> Verdict {
    let body = request.body;
    let asked = body["options"]["num_ctx"].as_u64().map_or(usize::MAX, |tokens| tokens as usize);
    let limit = asked.min(request.rules.context_tokens);
    if body["truncate"] == false {
        require!(
            prompt.tokens() <= limit,
            "{}",
            relayed(&chat_completions::llama_overflow(prompt.tokens(), limit))
        );
    }
    while prompt.tokens() > limit && prompt.turns.len() > 1 {
        prompt.turns.remove(0);
    }
    let excess = prompt.tokens().saturating_sub(limit);
    require!(
        excess == 0 || body["shift"] != false,
        "the prompt is longer than the context length currently available to the model; shorten the prompt, adjust the context length in settings, or use a model with a longer context length"
    );
    // The last message is never dropped, but it loses its beginning.
    if let Some(Turn::User(text) | Turn::Result { text, .. }) = prompt.turns.last_mut() {
        text.drain(..text.ceil_char_boundary(excess * 4));
    }
    Ok(())
}

fn write(request: &Incoming, _: &Prompt, reply: &Reply, usage: Usage) -> ResponseTemplate {
    let line = |message: Value| {
        let message = with(json!({"role": "assistant", "content": ""}), message);
        json!({"model": request.model, "created_at": "2027-01-01T00:00:00.000000Z", "message": message, "done": false})
    };
    let mut lines = Vec::new();
    if let Some(reasoning) = &reply.reasoning
        && request.body["think"] != false
    {
        lines.extend(pieces(reasoning).iter().map(|piece| line(json!({"thinking": piece}))));
    }
    lines.extend(pieces(&reply.text).iter().map(|piece| line(json!({"content": piece}))));
    for (index, (name, arguments)) in reply.calls.iter().enumerate() {
        let function = json!({"index": index, "name": name, "arguments": arguments});
        lines.push(line(json!({"tool_calls": [{"id": id("call_", 8), "function": function}]})));
    }
    let done = json!({
        "done": true, "done_reason": "stop", "total_duration": 3000, "load_duration": 1000,
        "prompt_eval_count": usage.input, "prompt_eval_cached_count": usage.cached, "prompt_eval_duration": 1000,
        "eval_count": usage.output, "eval_duration": 1000,
    });
    lines.push(with(line(json!({})), done));
    let body: String = lines.iter().map(|line| format!("{line}\n")).collect();
    ResponseTemplate::new(200).set_body_raw(body, "application/x-ndjson")
}
