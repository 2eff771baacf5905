//! OpenAI's Chat Completions, and the servers that copy it, each with its own habits.
//!
//! vLLM and llama.cpp run a Qwen-like template: one system message, and results paired by position.

use serde_json::{Value, json};
use wiremock::ResponseTemplate;

use super::Kind::{ChatCompletions, DeepSeek, GeminiCompatible, Groq, LlamaCpp, OpenRouter, Vllm};
use super::media::Media;
use super::prompt::{Prompt, Usage, Waiting};
use super::wire::{
    CREATED, Refusal, Verdict, event_stream, generation, id, joined_text, list, parts, pieces,
    sign, spelled_with, text, unknown_key, verify, with,
};
use super::{Format, Incoming, Kind, Reply, Turn, gemini, openai};

/// Marks a refusal that is OpenRouter's own, rather than one that it passes on.
const ROUTER: &str = "router";
const LLAMA_OVERFLOW: &str = "exceed_context_size_error";

pub fn format() -> Format {
    Format { path: "/chat/completions".to_owned(), read, write }
}

pub fn error(kind: Kind, refusal: &Refusal) -> Value {
    let Refusal { status, message, code } = refusal;
    let error = match kind {
        GeminiCompatible => return json!([gemini::error(refusal)]),
        OpenRouter if *code == Some(ROUTER) || *status == 404 => {
            json!({"message": message, "code": status})
        }
        OpenRouter => json!({
            "message": "Provider returned error", "code": status,
            "metadata": {"raw": json!({"error": {"message": message}}).to_string(), "provider_name": "Upstream"},
        }),
        DeepSeek => with(openai::error(refusal), json!({"code": "invalid_request_error"})),
        Vllm => {
            json!({"message": message, "type": "BadRequestError", "param": null, "code": status})
        }
        LlamaCpp if *status == 500 => {
            json!({"code": status, "message": message, "type": "server_error"})
        }
        LlamaCpp => {
            json!({"code": status, "message": message, "type": code.unwrap_or("invalid_request_error")})
        }
        _ => openai::error(refusal),
    };
    json!({"error": error})
}

pub fn llama_overflow(tokens: usize, limit: usize) -> String {
    format!(
        "request ({tokens} tokens) exceeds the available context size ({limit} tokens), try increasing it"
    )
}

fn overflow(kind: Kind, tokens: usize, limit: usize) -> Refusal {
    match kind {
        OpenRouter => Refusal::coded(ROUTER, format!("This endpoint's maximum context length is {limit} tokens. However, you requested about {tokens} tokens. Please reduce the length of either one.")),
        Groq => Refusal::coded(openai::OVERFLOW, "Please reduce the length of the messages or completion."),
        DeepSeek => format!("This model's maximum context length is {limit} tokens. However, you requested {tokens} tokens. Please reduce the length of the messages or completion.").into(),
        Vllm => format!("This model's maximum context length is {limit} tokens. However, your request has {tokens} input tokens. Please reduce the length of the input messages.").into(),
        LlamaCpp => Refusal::coded(LLAMA_OVERFLOW, llama_overflow(tokens, limit)),
        GeminiCompatible => gemini::overflow(tokens, limit).into(),
        _ => Refusal::coded(openai::OVERFLOW, format!("Input tokens exceed the configured limit of {limit} tokens. Your messages resulted in {tokens} tokens. Please reduce the length of the messages.")),
    }
}

fn text_only(request: &Incoming, i: usize) -> Refusal {
    let model = request.model;
    match request.kind {
        OpenRouter => Refusal::new(404, "No endpoints found that support image input"),
        Groq => format!("messages[{i}].content must be a string").into(),
        DeepSeek => unknown_variant(i, "image_url", "`text`"),
        Vllm => format!("{model} is not a multimodal model").into(),
        LlamaCpp => Refusal::new(
            500,
            "image input is not supported - hint: if this is unexpected, you may need to provide the mmproj",
        ),
        GeminiCompatible => {
            format!("Image input modality is not enabled for models/{model}").into()
        }
        _ => Refusal::new(
            400,
            "Invalid content type. image_url is only supported by certain models.",
        ),
    }
}

fn bad_image(kind: Kind) -> Refusal {
    match kind {
        Groq => Refusal::new(400, "invalid image data"),
        Vllm => Refusal::new(400, "cannot identify image file"),
        LlamaCpp => Refusal::new(500, "Failed to load image or audio file"),
        GeminiCompatible => Refusal::new(400, gemini::BAD_IMAGE),
        _ => Refusal::coded(
            "invalid_image_format",
            "You uploaded an unsupported image. Please make sure your image has of one the following formats: ['png', 'jpeg', 'gif', 'webp'].",
        ),
    }
}

fn unknown_variant(i: usize, variant: &str, expected: &str) -> Refusal {
    format!("Failed to deserialize the JSON body into the target type: messages[{i}]: unknown variant `{variant}`, expected {expected}").into()
}

fn read(request: &Incoming) -> Verdict<Prompt> {
    let Incoming { kind, body, model, .. } = *request;
    check_settings(request)?;
    let mut reader = Reader {
        request,
        prompt: Prompt::default(),
        waiting: Waiting::default(),
        marks: Vec::new(),
    };
    for (i, tool) in list(&body["tools"]).iter().enumerate() {
        reader.tool(i, &tool["function"])?;
    }
    let messages = list(&body["messages"]);
    require!(
        !messages.is_empty(),
        "Invalid 'messages': empty array. Expected an array with minimum length 1, but got an empty array instead."
    );
    let last_speech = messages.iter().rposition(|message| message["role"] == "user");
    for (i, message) in messages.iter().enumerate() {
        check_shape(kind, i, message)?;
        if message["role"] == "assistant" {
            check_reasoning(request, message, Some(i) > last_speech)?;
        }
        reader.message(i, message)?;
    }
    reader.check_answered()?;
    let Reader { mut prompt, mut marks, .. } = reader;
    let prefills =
        messages.iter().rev().take_while(|message| message["role"] == "assistant").count();
    require!(
        kind != LlamaCpp || prefills < 2,
        "Cannot have 2 or more assistant messages at the end of the list."
    );
    require!(prefills == 0 || !gemini::is_third_or_later(model), "{}", gemini::ENDS_WITH_MODEL);
    require!(
        kind != Groq || prompt.attachments() <= 5,
        "Too many images provided.  This model supports up to 5 images"
    );
    if prompt.tokens() > request.rules.context_tokens {
        return Err(overflow(kind, prompt.tokens(), request.rules.context_tokens));
    }
    match kind {
        OpenRouter if model.starts_with("anthropic/") => {
            marks.extend(body["cache_control"].is_object().then_some(prompt.turns.len()));
            require!(
                marks.len() <= 4,
                "A maximum of 4 blocks with cache_control may be provided. Found {}.",
                marks.len()
            );
            prompt.cache_marks = Some(marks);
            prompt.cache_minimum = 1024;
        }
        ChatCompletions | OpenRouter | GeminiCompatible => {
            openai::set_caching(request, &mut prompt, marks)
        }
        Groq | DeepSeek => prompt.cache_minimum = 128,
        _ => {}
    }
    Ok(prompt)
}

fn check_settings(request: &Incoming) -> Verdict {
    let Incoming { kind, body, model, .. } = *request;
    let tools = list(&body["tools"]).len();
    if matches!(kind, ChatCompletions | Groq) {
        require!(
            tools <= 128,
            "Invalid 'tools': array too long. Expected an array with maximum length 128, but got an array with length {tools} instead."
        );
    }
    if kind == GeminiCompatible {
        for key in
            ["store", "prompt_cache_key", "prompt_cache_options", "cache_control", "reasoning"]
        {
            require!(
                body.get(key).is_none(),
                "Invalid JSON payload received. Unknown name \"{key}\": Cannot find field."
            );
        }
    }
    if kind != ChatCompletions {
        return Ok(());
    }
    let effort = &body["reasoning_effort"];
    let generation = generation(model, "gpt-");
    openai::check_settings(request, effort)?;
    let reasons =
        effort != "none" && (generation >= (5, 6) || generation >= (5, 4) && !effort.is_null());
    require!(
        tools == 0 || !reasons,
        "Function tools with reasoning_effort are not supported for {model} in /v1/chat/completions. To use function tools, use /v1/responses or set reasoning_effort to 'none'."
    );
    require!(
        generation < (5, 0) || body["max_tokens"].is_null(),
        "Unsupported parameter: 'max_tokens' is not supported with this model. Use 'max_completion_tokens' instead."
    );
    require!(
        tools > 0 || body["tool_choice"].is_null(),
        "Invalid value for 'tool_choice': 'tool_choice' is only allowed when 'tools' are specified."
    );
    Ok(())
}

fn check_shape(kind: Kind, i: usize, message: &Value) -> Verdict {
    let role = text(&message["role"]);
    if kind == DeepSeek && role == "developer" {
        return Err(unknown_variant(i, role, "one of `system`, `user`, `assistant`, `tool`"));
    }
    require!(
        matches!(role, "system" | "developer" | "user" | "assistant" | "tool"),
        "Invalid value: '{role}'. Supported values are: 'system', 'assistant', 'user', 'function', 'tool', and 'developer'."
    );
    let known = match role {
        "assistant" => "role content name reasoning tool_calls function_call",
        "tool" => "role content name tool_call_id",
        _ => "role content name",
    };
    if kind == Groq
        && let Some(key) = unknown_key(message, known)
    {
        return Err(format!("'messages.{i}' : for 'role:{role}' the following must be satisfied[('messages.{i}' : property '{key}' is unsupported)]").into());
    }
    if matches!(kind, Vllm | LlamaCpp) && role == "system" && i > 0 {
        let status = if kind == LlamaCpp { 500 } else { 400 };
        return Err(Refusal::new(status, "System message must be at the beginning."));
    }
    let has_calls = !list(&message["tool_calls"]).is_empty();
    require!(
        has_calls || !message["content"].is_null(),
        "Invalid value for 'content': expected a string, got null."
    );
    if matches!(kind, ChatCompletions | DeepSeek) {
        for key in ["tool_calls", "content"] {
            require!(
                message[key] != json!([]),
                "Invalid 'messages[{i}].{key}': empty array. Expected an array with minimum length 1, but got an empty array instead."
            );
        }
    }
    Ok(())
}

/// `is_current` says that no user message follows this one.
fn check_reasoning(request: &Incoming, message: &Value, is_current: bool) -> Verdict {
    let Incoming { kind, body, model, .. } = *request;
    let calls = list(&message["tool_calls"]);
    let needs_signature = is_current && !calls.is_empty() && gemini::is_third_or_later(model);
    match kind {
        DeepSeek if body["thinking"]["type"] != "disabled" && !list(&body["tools"]).is_empty() => {
            require!(
                message["reasoning_content"].is_string(),
                "The `reasoning_content` in the thinking mode must be passed back to the API."
            );
        }
        GeminiCompatible => {
            for (j, call) in calls.iter().enumerate() {
                let signature = &call["extra_content"]["google"]["thought_signature"];
                gemini::check_signature(
                    signature,
                    needs_signature && j == 0,
                    text(&call["function"]["name"]),
                )?;
            }
        }
        OpenRouter => {
            let details = list(&message["reasoning_details"]);
            let encrypted =
                details.iter().find_map(|detail| detail.get("data")).unwrap_or(&Value::Null);
            if model.contains("gemini")
                && let Err(refusal) = gemini::check_signature(encrypted, needs_signature, "")
            {
                return Err(format!("Gemini models require OpenRouter reasoning details to be preserved in each request. Upstream error: {}", refusal.message).into());
            }
            for detail in details.iter().filter(|detail| detail["format"] == "anthropic-claude-v1")
            {
                let is_whole = verify("openrouter", text(&detail["signature"]))
                    .is_some_and(|signed| detail["text"] == signed);
                require!(
                    is_whole || !model.starts_with("anthropic/"),
                    "messages.1.content.0: Invalid `signature` in `thinking` block"
                );
            }
        }
        _ => {}
    }
    Ok(())
}

struct Reader<'a> {
    request: &'a Incoming<'a>,
    prompt: Prompt,
    waiting: Waiting,
    marks: Vec<usize>,
}

impl Reader<'_> {
    fn tool(&mut self, i: usize, function: &Value) -> Verdict {
        let name = text(&function["name"]);
        match self.request.kind {
            Vllm | LlamaCpp => {}
            GeminiCompatible => gemini::check_name(i, name, &self.prompt)?,
            _ => openai::check_function(&format!("tools[{i}].function"), function)?,
        }
        require!(
            self.request.kind != DeepSeek || !self.prompt.has_tool(name),
            "Tool names must be unique."
        );
        self.prompt.tools.push(function.clone());
        Ok(())
    }

    fn message(&mut self, i: usize, message: &Value) -> Verdict {
        let role = text(&message["role"]);
        let parts = parts(&message["content"]);
        if role != "tool" {
            self.check_answered()?;
        }
        match role {
            "assistant" => self.assistant(i, message, joined_text(&parts))?,
            "tool" => self.result(text(&message["tool_call_id"]), joined_text(&parts))?,
            "user" => {}
            _ => self.prompt.system.push(joined_text(&parts)),
        }
        let mark = if self.request.model.starts_with("anthropic/") {
            "cache_control"
        } else {
            "prompt_cache_breakpoint"
        };
        for (j, part) in parts.iter().enumerate() {
            if part["type"] != "text" {
                self.attachment(i, j, role, part)?;
            } else if role == "user" {
                self.prompt.turns.push(Turn::User(text(&part["text"]).to_owned()));
            }
            self.marks.extend(part[mark].is_object().then_some(self.prompt.turns.len()));
        }
        Ok(())
    }

    fn check_answered(&mut self) -> Verdict {
        let waiting = std::mem::take(&mut self.waiting);
        match self.request.kind {
            _ if waiting.is_empty() => Ok(()),
            Groq | Vllm | LlamaCpp => Ok(()),
            GeminiCompatible => Err(Refusal::new(400, gemini::UNEVEN_RESULTS)),
            _ => Err(format!("An assistant message with 'tool_calls' must be followed by tool messages responding to each 'tool_call_id'. The following tool_call_ids did not have response messages: {}", waiting.ids()).into()),
        }
    }

    fn assistant(&mut self, i: usize, message: &Value, said: String) -> Verdict {
        let kind = self.request.kind;
        let sent = list(&message["tool_calls"]);
        let mut calls = Vec::new();
        for (j, call) in sent.iter().enumerate() {
            let at = format!("messages[{i}].tool_calls[{j}]");
            let id = text(&call["id"]);
            let name = text(&call["function"]["name"]);
            let raw = call["function"]["arguments"].as_str().ok_or_else(|| {
                format!("Invalid type for '{at}.function.arguments': expected a string.")
            })?;
            let arguments = serde_json::from_str(raw).unwrap_or_else(|_| json!(raw));
            require!(call["type"] == "function", "Missing required parameter: '{at}.type'.");
            match kind {
                ChatCompletions => {
                    openai::check_length(&format!("{at}.id"), id, 40)?;
                    openai::check_name(&format!("{at}.function.name"), name)?;
                }
                OpenRouter if self.request.model.starts_with("anthropic/") => {
                    require!(
                        spelled_with(id, "_-"),
                        "messages.{i}.content.{j}.tool_use.id: String should match pattern '^[a-zA-Z0-9_-]+$'"
                    );
                }
                DeepSeek => {
                    require!(
                        sent[..j].iter().all(|earlier| earlier["id"] != id),
                        "Duplicate value for 'tool_call_id' of {id} in message[{i}]"
                    );
                }
                GeminiCompatible => {
                    require!(arguments.is_object(), "Request contains an invalid argument.");
                    require!(
                        !matches!(self.prompt.turns.last(), None | Some(Turn::Assistant { .. })),
                        "{}",
                        gemini::MISPLACED_CALL
                    );
                }
                Vllm if !arguments.is_object() => {
                    return Err(Refusal::new(400, "Can only get item pairs from a mapping."));
                }
                LlamaCpp if !arguments.is_object() => {
                    return Err(Refusal::new(500, "Failed to parse tool call arguments as JSON"));
                }
                _ => {}
            }
            let call = (name.to_owned(), arguments);
            self.waiting.add(id, &call);
            calls.push(call);
        }
        self.prompt.turns.push(Turn::Assistant { text: said, calls });
        Ok(())
    }

    fn result(&mut self, id: &str, text: String) -> Verdict {
        let call = match self.request.kind {
            Vllm | LlamaCpp => self.waiting.take_first().unwrap_or_default(),
            Groq => self.waiting.take(id).unwrap_or_default(),
            GeminiCompatible => self.waiting.take_first().ok_or_else(|| gemini::UNEVEN_RESULTS.to_owned())?,
            _ => self.waiting.take(id).ok_or_else(|| Refusal::new(400, "Invalid parameter: messages with role 'tool' must be a response to a preceeding message with 'tool_calls'."))?,
        };
        self.prompt.turns.push(Turn::Result { call, text });
        Ok(())
    }

    fn attachment(&mut self, i: usize, j: usize, role: &str, part: &Value) -> Verdict {
        let kind = self.request.kind;
        let allows_role =
            role == "user" || role == "tool" && matches!(kind, OpenRouter | Vllm | LlamaCpp);
        require!(
            allows_role,
            "Invalid 'messages[{i}]'. Image URLs are only allowed for messages with role 'user', but this message with role '{role}' contains an image URL."
        );
        match (kind, text(&part["type"])) {
            (ChatCompletions | OpenRouter, "file") => openai::read_pdf(&format!("messages[{i}].content[{j}].file"), &part["file"], &mut self.prompt),
            (_, "image_url") if kind == DeepSeek || !self.request.rules.takes_images => Err(text_only(self.request, i)),
            (_, "image_url") => {
                let image = Media::from_url(text(&part["image_url"]["url"])).filter(Media::is_image).ok_or_else(|| bad_image(kind))?;
                self.prompt.attach(&image.declared);
                Ok(())
            }
            (DeepSeek, other) => Err(unknown_variant(i, other, "`text`")),
            (LlamaCpp, _) => Err(Refusal::new(400, "unsupported content[].type")),
            (GeminiCompatible, other) => Err(format!("Invalid content part type: {other}").into()),
            _ => Err(format!("Invalid 'messages[{i}]'. Content blocks are expected to be either text or image_url type.").into()),
        }
    }
}

fn reasoning_deltas(request: &Incoming, reasoning: &str) -> Vec<Value> {
    let format =
        if request.model.starts_with("anthropic/") { "anthropic-claude-v1" } else { "unknown" };
    let detail =
        |fields| with(json!({"type": "reasoning.text", "format": format, "index": 0}), fields);
    let delta = |piece: String| match request.kind {
        DeepSeek => Some(json!({"content": null, "reasoning_content": piece})),
        LlamaCpp => Some(json!({"reasoning_content": piece})),
        Groq | Vllm => Some(json!({"reasoning": piece})),
        OpenRouter => Some(
            json!({"content": "", "reasoning": piece, "reasoning_details": [detail(json!({"text": piece}))]}),
        ),
        _ => None,
    };
    let mut deltas: Vec<_> = pieces(reasoning).into_iter().filter_map(delta).collect();
    if request.kind == OpenRouter && format != "unknown" {
        let signed = detail(json!({"signature": sign("openrouter", reasoning)}));
        deltas.push(json!({"content": "", "reasoning": null, "reasoning_details": [signed]}));
    }
    deltas
}

fn call_deltas(request: &Incoming, index: usize, name: &str, arguments: &str) -> Vec<Value> {
    let id = match request.kind {
        DeepSeek => id(&format!("call_{index:02}_"), 24),
        Groq => id("fc_", 36),
        Vllm => id("chatcmpl-tool-", 32),
        LlamaCpp => id("", 32),
        GeminiCompatible => id("function-call-", 19),
        _ => id("call_", 24),
    };
    let whole =
        json!({"id": id, "type": "function", "function": {"name": name, "arguments": arguments}});
    let calls = match request.kind {
        GeminiCompatible if index == 0 => vec![with(
            whole,
            json!({"extra_content": {"google": {"thought_signature": gemini::signature()}}}),
        )],
        GeminiCompatible => vec![whole],
        Groq => vec![with(whole, json!({"index": index}))],
        _ => {
            let start =
                with(whole, json!({"index": index, "function": {"name": name, "arguments": ""}}));
            let rest = pieces(arguments)
                .into_iter()
                .map(|piece| json!({"index": index, "function": {"arguments": piece}}));
            std::iter::once(start).chain(rest).collect()
        }
    };
    let mut deltas: Vec<_> = calls.iter().map(|call| json!({"tool_calls": [call]})).collect();
    if request.kind == OpenRouter && index == 0 && request.model.contains("gemini") {
        deltas[0]["reasoning_details"] = json!([{
            "type": "reasoning.encrypted", "data": gemini::signature(), "id": id, "format": "google-gemini-v1", "index": 0,
        }]);
    }
    deltas
}

fn counts(kind: Kind, usage: Usage) -> Value {
    let counts = json!({
        "prompt_tokens": usage.input, "completion_tokens": usage.output, "total_tokens": usage.input + usage.output,
        "prompt_tokens_details": {"cached_tokens": usage.cached},
    });
    let reasoning = json!({"completion_tokens_details": {"reasoning_tokens": usage.reasoning}});
    let extra = match kind {
        DeepSeek => {
            json!({"prompt_cache_hit_tokens": usage.cached, "prompt_cache_miss_tokens": usage.input - usage.cached})
        }
        Groq => {
            json!({"queue_time": 0.01, "prompt_time": 0.01, "completion_time": 0.01, "total_time": 0.02})
        }
        OpenRouter => json!({"cost": 0.0001, "is_byok": false}),
        ChatCompletions => json!({}),
        _ => return counts,
    };
    with(with(counts, reasoning), extra)
}

fn write(request: &Incoming, _: &Prompt, reply: &Reply, usage: Usage) -> ResponseTemplate {
    let kind = request.kind;
    let mut deltas = vec![json!({"role": "assistant", "content": ""})];
    deltas
        .extend(reply.reasoning.iter().flat_map(|reasoning| reasoning_deltas(request, reasoning)));
    deltas.extend(pieces(&reply.text).iter().map(|piece| json!({"content": piece})));
    for (index, (name, arguments)) in reply.calls.iter().enumerate() {
        deltas.extend(call_deltas(request, index, name, &arguments.to_string()));
    }

    let envelope = json!({"id": id("chatcmpl-", 29), "object": "chat.completion.chunk", "created": CREATED, "model": request.model});
    let envelope = match kind {
        OpenRouter => with(envelope, json!({"provider": "Upstream"})),
        Vllm | GeminiCompatible => envelope,
        _ => with(envelope, json!({"system_fingerprint": "fp_0000000000"})),
    };
    let chunk = |delta: Value, reason: Option<&str>| {
        let choice = json!({"index": 0, "delta": delta, "logprobs": null, "finish_reason": reason});
        with(envelope.clone(), json!({"choices": [choice]}))
    };
    let mut chunks: Vec<_> = deltas.into_iter().map(|delta| chunk(delta, None)).collect();
    // Gemini says "stop" even when it calls tools.
    let reason =
        if reply.calls.is_empty() || kind == GeminiCompatible { "stop" } else { "tool_calls" };
    let finish = chunk(json!({}), Some(reason));
    let counts = counts(kind, usage);
    let wants_usage = request.body["stream_options"]["include_usage"] == true;
    match kind {
        Groq => chunks.push(with(
            finish,
            json!({"x_groq": {"id": id("req_", 26), "usage": counts}, "usage": counts}),
        )),
        DeepSeek => chunks.push(with(finish, json!({"usage": counts}))),
        GeminiCompatible if wants_usage => chunks.push(with(finish, json!({"usage": counts}))),
        OpenRouter => chunks
            .extend([finish, with(chunk(json!({"content": ""}), None), json!({"usage": counts}))]),
        _ if wants_usage => {
            chunks.extend([finish, with(envelope.clone(), json!({"choices": [], "usage": counts}))])
        }
        _ => chunks.push(finish),
    }
    if kind == LlamaCpp
        && let Some(last) = chunks.last_mut()
    {
        last["timings"] = json!({"cache_n": usage.cached, "prompt_n": usage.input - usage.cached, "predicted_n": usage.output});
    }
    let comment = if kind == OpenRouter { ": OPENROUTER PROCESSING\n\n" } else { "" };
    let body: String = chunks.iter().map(|chunk| format!("{comment}data: {chunk}\n\n")).collect();
    event_stream(body + "data: [DONE]\n\n")
}
