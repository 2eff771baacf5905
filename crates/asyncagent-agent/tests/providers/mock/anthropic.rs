//! Anthropic's Messages API, for an account new enough that thinking blocks are bound.

use std::collections::HashSet;

use serde_json::{Value, json};
use wiremock::ResponseTemplate;

use super::media::{Media, PDF};
use super::prompt::{Prompt, Usage, Waiting};
use super::wire::{
    Refusal, Verdict, generation, hash, id, joined_text, list, named_events, parts, pieces, sign,
    spelled_with, text, unknown_key, verify, with,
};
use super::{Format, Incoming, Reply, Turn};

const FIELDS: &str = "cache_control container context_management inference_geo max_tokens messages metadata model \
    output_config service_tier stop_sequences stream system temperature thinking tool_choice tools top_k top_p";
const BINDING_BETA: &str = "thinking-binding-controls-2026-08-01";
const IMAGE_BYTES: usize = 10 << 20;

pub fn format() -> Format {
    Format { path: "/messages".to_owned(), read, write }
}

pub fn error(refusal: &Refusal) -> Value {
    let kind = match refusal.status {
        404 => "not_found_error",
        413 => "request_too_large",
        _ => "invalid_request_error",
    };
    json!({"type": "error", "error": {"type": kind, "message": refusal.message}, "request_id": id("req_", 24)})
}

fn read(request: &Incoming) -> Verdict<Prompt> {
    let body = request.body;
    check_settings(request)?;
    let mut reader = Reader::default();
    for (i, tool) in list(&body["tools"]).iter().enumerate() {
        reader.tool(i, tool)?;
    }
    for block in parts(&body["system"]) {
        require!(
            body["system"].is_string() || !text(&block["text"]).trim().is_empty(),
            "system: text content blocks must contain non-whitespace text"
        );
        reader.prompt.system.push(text(&block["text"]).to_owned());
        reader.bind("system", &block);
    }
    let messages = merged(request)?;
    for (i, (role, blocks)) in messages.iter().enumerate() {
        if *role == "system" {
            let is_placed = i > 0
                && messages[i - 1].0 == "user"
                && messages.get(i + 1).is_none_or(|next| next.0 == "assistant");
            require!(
                is_placed,
                "messages.{i}: role 'system' must follow a 'user' message and precede an 'assistant' message or end the array"
            );
        }
        reader.message(request, i, role, blocks)?;
    }
    reader.check_answered(messages.len())?;
    let is_prefill = messages.last().is_some_and(|last| last.0 == "assistant");
    require!(
        !is_prefill || generation(request.model, "claude") < (4, 6),
        "This model does not support assistant message prefill. The conversation must end with a user message."
    );
    reader.finish(request)
}

fn check_settings(request: &Incoming) -> Verdict {
    let Incoming { body, http, model, .. } = request;
    let generation = generation(model, "claude");
    if http.body.len() > 32_000_000 {
        return Err(Refusal::new(413, "Request exceeds the maximum size"));
    }
    require!(
        http.headers.contains_key("anthropic-version"),
        "anthropic-version: header is required"
    );
    if let Some(key) = unknown_key(body, FIELDS) {
        return Err(format!("{key}: Extra inputs are not permitted").into());
    }
    require!(body["max_tokens"].is_u64(), "max_tokens: Field required");
    require!(
        generation < (4, 7) || body["temperature"].as_f64().is_none_or(|value| value == 1.0),
        "`temperature` is deprecated for this model."
    );
    let takes_effort = generation >= (4, 6) || model.contains("opus-4-5");
    require!(
        takes_effort || body["output_config"]["effort"].is_null(),
        "This model does not support the effort parameter."
    );

    let thinking = &body["thinking"];
    let mode = text(&thinking["type"]);
    let is_supported = match mode {
        "adaptive" => generation >= (4, 6),
        "enabled" => generation < (4, 7),
        "disabled" => generation < (5, 1) && !model.contains("fable") || model.contains("haiku"),
        _ => thinking.is_null(),
    };
    require!(is_supported, "\"thinking.type.{mode}\" is not supported for this model.");
    if mode == "enabled" {
        let budget = thinking["budget_tokens"].as_u64();
        require!(
            budget >= Some(1024),
            "thinking.enabled.budget_tokens: Input should be greater than or equal to 1024"
        );
        require!(
            budget < body["max_tokens"].as_u64(),
            "`max_tokens` must be greater than `thinking.budget_tokens`."
        );
    }
    let has_beta = http
        .headers
        .get_all("anthropic-beta")
        .iter()
        .any(|betas| betas.to_str().is_ok_and(|betas| betas.contains(BINDING_BETA)));
    require!(
        has_beta || thinking["block_binding"].is_null(),
        "thinking.{mode}.block_binding: Extra inputs are not permitted"
    );
    let is_forced = matches!(text(&body["tool_choice"]["type"]), "any" | "tool");
    require!(
        !is_forced || generation < (5, 1) || model.contains("haiku"),
        "tool_choice: type \"tool\" and \"any\" are not supported for this model."
    );
    Ok(())
}

/// Neighbouring messages of one role count as one, as they do for the real API.
fn merged<'a>(request: &Incoming<'a>) -> Verdict<Vec<(&'a str, Vec<Value>)>> {
    let generation = generation(request.model, "claude");
    let takes_system =
        generation >= (5, 5) || generation >= (4, 8) && !request.model.contains("sonnet");
    let mut messages: Vec<(&str, Vec<Value>)> = Vec::new();
    for (i, message) in list(&request.body["messages"]).iter().enumerate() {
        let role = text(&message["role"]);
        require!(
            matches!(role, "user" | "assistant") || role == "system" && takes_system,
            "messages.{i}: role '{role}' is not supported on this model"
        );
        if let Some(key) = unknown_key(message, "role content") {
            return Err(format!("messages.{i}.{key}: Extra inputs are not permitted").into());
        }
        let blocks = parts(&message["content"]);
        require!(
            !blocks.is_empty() && message["content"] != "",
            "messages.{i}: all messages must have non-empty content except for the optional final assistant message"
        );
        match messages.last_mut() {
            Some((last_role, earlier)) if *last_role == role => earlier.extend(blocks),
            _ => messages.push((role, blocks)),
        }
    }
    require!(!messages.is_empty(), "messages: at least one message is required");
    Ok(messages)
}

#[derive(Default)]
struct Reader {
    prompt: Prompt,
    waiting: Waiting,
    call_ids: HashSet<String>,
    marks: Vec<usize>,
    longest_side: u32,
    /// A hash of all that was read so far, apart from thinking blocks and cache marks.
    prefix: u64,
    /// A hash of the last thinking block's signature.
    last_thinking: Option<u64>,
}

impl Reader {
    fn tool(&mut self, i: usize, tool: &Value) -> Verdict {
        let unmarked = self.take_marks(tool);
        // A sum, because the order of the tools isn't bound.
        self.prefix = self.prefix.wrapping_add(hash(&unmarked));
        if tool["type"].as_str().is_some_and(|kind| kind != "custom") {
            return Ok(());
        }
        let name = text(&tool["name"]);
        let schema = &tool["input_schema"];
        require!(
            spelled_with(name, "_-") && name.len() <= 128,
            "tools.{i}.custom.name: String should match pattern '^[a-zA-Z0-9_-]{{1,128}}$'"
        );
        require!(!self.prompt.has_tool(name), "tools: Tool names must be unique.");
        require!(
            schema["type"] == "object",
            "tools.{i}.custom.input_schema.type: Input should be 'object'"
        );
        require!(
            ["oneOf", "allOf", "anyOf"].iter().all(|key| schema.get(key).is_none()),
            "tools.{i}.custom.input_schema: input_schema does not support oneOf, allOf, or anyOf at the top level"
        );
        self.prompt.tools.push(unmarked);
        Ok(())
    }

    fn message(&mut self, request: &Incoming, i: usize, role: &str, blocks: &[Value]) -> Verdict {
        let is_thinking = |block: &Value| text(&block["type"]).ends_with("thinking");
        if role == "assistant" {
            self.check_answered(i)?;
            require!(
                is_thinking(&blocks[0]) || !blocks.iter().any(is_thinking),
                "messages.{i}.content.0: If an assistant message contains any thinking blocks, the first block must be `thinking` or `redacted_thinking`."
            );
            require!(
                !blocks.last().is_some_and(is_thinking),
                "messages.{i}: The final block in an assistant message cannot be `thinking`."
            );
            self.prompt
                .turns
                .push(Turn::Assistant { text: joined_text(blocks), calls: Vec::new() });
        }
        for (j, block) in blocks.iter().enumerate() {
            let at = format!("messages.{i}.content.{j}");
            if role != "assistant" && block["type"] != "tool_result" {
                self.check_answered(i)?;
            }
            match (role, text(&block["type"])) {
                ("assistant", "thinking" | "redacted_thinking") => {
                    self.thinking(request, &at, block)?;
                    continue;
                }
                ("assistant", "tool_use") => self.call(&at, block)?,
                ("user", "tool_result") => self.result(request, &at, block)?,
                ("user", "text") => self.prompt.turns.push(Turn::User(checked_text(block)?)),
                ("system", "text") => self.prompt.system.push(checked_text(block)?),
                (_, "text") => drop(checked_text(block)?),
                ("user", _) => self.attachment(request, &at, block)?,
                (_, other) => {
                    return Err(format!(
                        "{at}: `{other}` blocks are not permitted within {role} turns"
                    )
                    .into());
                }
            }
            self.bind(role, block);
        }
        Ok(())
    }

    fn check_answered(&self, i: usize) -> Verdict {
        require!(
            self.waiting.is_empty(),
            "messages.{}: `tool_use` ids were found without `tool_result` blocks immediately after: {}. Each `tool_use` block must have a corresponding `tool_result` block in the next message.",
            i - 1,
            self.waiting.ids()
        );
        Ok(())
    }

    fn call(&mut self, at: &str, block: &Value) -> Verdict {
        let id = text(&block["id"]);
        require!(
            spelled_with(id, "_-"),
            "{at}.tool_use.id: String should match pattern '^[a-zA-Z0-9_-]+$'"
        );
        require!(self.call_ids.insert(id.to_owned()), "{at}: `tool_use` ids must be unique");
        require!(
            block["input"].is_object(),
            "{at}.tool_use.input: Input should be a valid dictionary"
        );
        let call = (text(&block["name"]).to_owned(), block["input"].clone());
        require!(!call.0.is_empty(), "{at}.tool_use.name: String should have at least 1 character");
        self.waiting.add(id, &call);
        if let Some(Turn::Assistant { calls, .. }) = self.prompt.turns.last_mut() {
            calls.push(call);
        }
        Ok(())
    }

    fn result(&mut self, request: &Incoming, at: &str, block: &Value) -> Verdict {
        let id = text(&block["tool_use_id"]);
        let call = self.waiting.take(id).ok_or_else(|| format!("{at}: unexpected `tool_use_id` found in `tool_result` blocks: {id}. Each `tool_result` block must have a corresponding `tool_use` block in the previous message."))?;
        let content = &block["content"];
        let is_empty = text(content).is_empty() && list(content).is_empty();
        require!(
            !is_empty || block["is_error"] != true,
            "{at}.tool_result: content cannot be empty if `is_error` is true"
        );
        self.prompt.turns.push(Turn::Result { call, text: joined_text(&parts(content)) });
        for (k, inner) in list(content).iter().enumerate() {
            match text(&inner["type"]) {
                "text" => drop(checked_text(inner)?),
                _ => self.attachment(request, &format!("{at}.tool_result.content.{k}"), inner)?,
            }
        }
        Ok(())
    }

    fn attachment(&mut self, request: &Incoming, at: &str, block: &Value) -> Verdict {
        let source = &block["source"];
        let kind = text(&block["type"]);
        let mut declared = text(&source["media_type"]);
        let data = text(&source["data"]);
        require!(
            kind != "image" || request.rules.takes_images,
            "'{}' does not support image input.",
            request.model
        );
        match (kind, text(&source["type"])) {
            ("image" | "document", "url") => {
                require!(text(&source["url"]).starts_with("https://"), "Only HTTPS URLs are supported.");
                declared = if kind == "image" { "image/*" } else { PDF };
            }
            ("document", "text") => {}
            ("document", "base64") => {
                require!(declared == PDF, "{at}.document.source.base64.media_type: Input should be 'application/pdf'");
                require!(Media::from_base64(declared, data).is_some_and(|media| media.actual == PDF), "{at}.pdf.source.base64.data: The PDF specified was not valid.");
            }
            ("image", "base64") => {
                let at = format!("{at}.image.source.base64");
                require!(matches!(declared, "image/jpeg" | "image/png" | "image/gif" | "image/webp"), "{at}.media_type: Input should be 'image/jpeg', 'image/png', 'image/gif' or 'image/webp'");
                require!(data.len() <= IMAGE_BYTES, "{at}: image exceeds 10 MB maximum: {} bytes > {IMAGE_BYTES} bytes", data.len());
                let image = Media::from_base64(declared, data).ok_or_else(|| format!("{at}: invalid base64 data"))?;
                require!(image.is_image(), "Could not process image");
                require!(image.actual == declared, "{at}: The image was specified using the {declared} media type, but the image appears to be a {} image", image.actual);
                require!(image.side <= 8000, "{at}.data: At least one of the image dimensions exceed max allowed size: 8000 pixels");
                self.longest_side = self.longest_side.max(image.side);
            }
            _ => return Err(format!("{at}: Input tag '{kind}' found using 'type' does not match any of the expected tags").into()),
        }
        self.prompt.attach(declared);
        Ok(())
    }

    fn thinking(&mut self, request: &Incoming, at: &str, block: &Value) -> Verdict {
        require!(
            block.get("cache_control").is_none(),
            "{at}.thinking.cache_control: Extra inputs are not permitted"
        );
        require!(block["type"] == "thinking", "{at}: Invalid `data` in `redacted_thinking` block");
        let thinking = block["thinking"]
            .as_str()
            .ok_or_else(|| format!("{at}.thinking.thinking: Field required"))?;
        let signature = text(&block["signature"]);
        let invalid = format!("{at}: Invalid `signature` in `thinking` block");
        let claim = verify(&issuer(thinking), signature).ok_or_else(|| invalid.clone())?;
        // Another Claude model's block is dropped without an error.
        let Some(binding) = claim.strip_prefix(&format!("{} ", request.model)) else {
            return Ok(());
        };
        // Blocks may be left out from the front, so the first one needn't follow any other.
        let is_intact = match self.last_thinking {
            Some(_) => binding == self.binding(),
            None => binding.starts_with(&format!("{} ", self.prefix)),
        };
        let is_checked =
            generation(request.model, "claude") >= (5, 1) && !request.model.contains("mythos");
        let may_drop =
            request.body["thinking"]["block_binding"]["prefix_mismatch_behavior"] == "drop_block";
        require!(
            is_intact || !is_checked || may_drop,
            "{invalid}. The block is bound to a different conversation. Remove the block, or set `thinking.block_binding.prefix_mismatch_behavior` to \"drop_block\". That setting requires the `{BINDING_BETA}` value in the `anthropic-beta` header."
        );
        self.last_thinking = Some(hash(signature));
        Ok(())
    }

    fn binding(&self) -> String {
        format!("{} {}", self.prefix, self.last_thinking.unwrap_or(0))
    }

    fn bind(&mut self, role: &str, block: &Value) {
        let unmarked = self.take_marks(block);
        self.prefix = hash((self.prefix, role, unmarked));
    }

    /// Notes the block's cache marks, and gives it back without them, since they may move freely.
    fn take_marks(&mut self, block: &Value) -> Value {
        let mut block = block.clone();
        let mark = block.as_object_mut().and_then(|block| block.remove("cache_control"));
        if mark.is_some_and(|mark| mark.is_object()) {
            self.marks.push(self.prompt.turns.len());
        }
        if block["type"] == "tool_result" {
            block["content"] =
                parts(&block["content"]).iter().map(|inner| self.take_marks(inner)).collect();
        }
        block
    }

    fn finish(mut self, request: &Incoming) -> Verdict<Prompt> {
        if request.body["cache_control"].is_object() {
            self.marks.push(self.prompt.turns.len());
        }
        require!(
            self.marks.len() <= 4,
            "A maximum of 4 blocks with cache_control may be provided. Found {}.",
            self.marks.len()
        );
        let images = self.prompt.attachments();
        require!(images <= 100, "too much media: 0 document pages + {images} images > 100");
        require!(
            images <= 20 || self.longest_side <= 2000,
            "At least one of the image dimensions exceed max allowed size for many-image requests: 2000 pixels"
        );
        let tokens = self.prompt.tokens();
        let limit = request.rules.context_tokens;
        require!(tokens <= limit, "prompt is too long: {tokens} tokens > {limit} maximum");
        Ok(Prompt {
            binding: self.binding(),
            cache_marks: Some(self.marks),
            cache_lookback: Some(20),
            cache_minimum: 1024,
            ..self.prompt
        })
    }
}

fn checked_text(block: &Value) -> Verdict<String> {
    let said = text(&block["text"]);
    require!(!said.is_empty(), "messages: text content blocks must be non-empty");
    require!(
        !said.trim().is_empty(),
        "messages: text content blocks must contain non-whitespace text"
    );
    Ok(said.to_owned())
}

/// The text is part of the key, so that an edit to it voids the signature.
fn issuer(thinking: &str) -> String {
    format!("anthropic {thinking}")
}

/// The thinking block's text, if there is a block. Later models send only its signature unless asked.
fn shown_thinking<'a>(request: &Incoming, reply: &'a Reply) -> Option<&'a str> {
    let generation = generation(request.model, "claude");
    let settings = &request.body["thinking"];
    let thinks = settings["type"].as_str().map_or(generation >= (5, 0), |mode| mode != "disabled");
    let shows =
        settings["display"].as_str().map_or(generation < (4, 7), |mode| mode == "summarized");
    let reasoning = reply.reasoning.as_deref().filter(|_| thinks)?;
    Some(if shows { reasoning } else { "" })
}

fn write(request: &Incoming, prompt: &Prompt, reply: &Reply, usage: Usage) -> ResponseTemplate {
    let deltas = |kind: &str, key: &str, whole: &str| -> Vec<Value> {
        pieces(whole).into_iter().map(|piece| json!({"type": kind, key: piece})).collect()
    };
    let mut blocks = Vec::new();
    if let Some(thinking) = shown_thinking(request, reply) {
        let signature = sign(&issuer(thinking), &format!("{} {}", request.model, prompt.binding));
        let mut steps = deltas("thinking_delta", "thinking", thinking);
        steps.push(json!({"type": "signature_delta", "signature": signature}));
        blocks.push((json!({"type": "thinking", "thinking": "", "signature": ""}), steps));
    }
    if !reply.text.is_empty() {
        blocks
            .push((json!({"type": "text", "text": ""}), deltas("text_delta", "text", &reply.text)));
    }
    for (name, arguments) in &reply.calls {
        let mut steps = vec![json!({"type": "input_json_delta", "partial_json": ""})];
        // A call without arguments streams nothing but that empty piece.
        if *arguments != json!({}) {
            steps.extend(deltas("input_json_delta", "partial_json", &arguments.to_string()));
        }
        let start = json!({"type": "tool_use", "id": id("toolu_", 24), "name": name, "input": {}, "caller": {"type": "direct"}});
        blocks.push((start, steps));
    }

    let counts = json!({
        "input_tokens": usage.input - usage.cached - usage.written, "output_tokens": usage.output,
        "cache_creation_input_tokens": usage.written, "cache_read_input_tokens": usage.cached,
    });
    let at_first = json!({
        "output_tokens": 1, "service_tier": "standard",
        "cache_creation": {"ephemeral_5m_input_tokens": usage.written, "ephemeral_1h_input_tokens": 0},
    });
    let mut events = vec![json!({"type": "message_start", "message": {
        "id": id("msg_", 24), "type": "message", "role": "assistant", "model": request.model, "content": [],
        "stop_reason": null, "stop_sequence": null, "usage": with(counts.clone(), at_first),
    }})];
    for (index, (start, steps)) in blocks.iter().enumerate() {
        events.push(json!({"type": "content_block_start", "index": index, "content_block": start}));
        events.push(json!({"type": "ping"}));
        events.extend(
            steps.iter().map(
                |delta| json!({"type": "content_block_delta", "index": index, "delta": delta}),
            ),
        );
        events.push(json!({"type": "content_block_stop", "index": index}));
    }
    let reason = if reply.calls.is_empty() { "end_turn" } else { "tool_use" };
    events.push(json!({"type": "message_delta", "delta": {"stop_reason": reason, "stop_sequence": null}, "usage": counts}));
    events.push(json!({"type": "message_stop"}));
    named_events(events)
}
