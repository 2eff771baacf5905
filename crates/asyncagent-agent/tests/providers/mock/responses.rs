//! OpenAI's Responses API, for an organisation that isn't verified. It keeps no items between calls.

use serde_json::{Value, json};
use wiremock::ResponseTemplate;

use super::media::Media;
use super::prompt::{Prompt, Usage, Waiting};
use super::wire::{
    CREATED, Refusal, Verdict, id, joined_text, list, named_events, parts, pieces, sign, text,
    unknown_key, verify, with,
};
use super::{Format, Incoming, Reply, Turn, openai};

const FIELDS: &str = "background context_management conversation include input instructions max_output_tokens \
    max_tool_calls metadata model moderation parallel_tool_calls previous_response_id prompt prompt_cache_key \
    prompt_cache_options prompt_cache_retention reasoning safety_identifier service_tier store stream \
    stream_options temperature text tool_choice tools top_logprobs top_p truncation user";

pub fn format() -> Format {
    Format { path: "/responses".to_owned(), read, write }
}

fn read(request: &Incoming) -> Verdict<Prompt> {
    let body = request.body;
    if let Some(key) = unknown_key(body, FIELDS) {
        return Err(Refusal::coded("unknown_parameter", format!("Unknown parameter: '{key}'.")));
    }
    if !body["reasoning"]["summary"].is_null() {
        return Err(Refusal::coded(
            "unsupported_value",
            "Your organization must be verified to generate reasoning summaries.",
        ));
    }
    openai::check_settings(request, &body["reasoning"]["effort"])?;
    require!(
        body["max_output_tokens"].as_u64().is_none_or(|limit| limit >= 16),
        "Invalid 'max_output_tokens': integer below minimum value. Expected a value >= 16."
    );

    let mut reader = Reader {
        request,
        prompt: Prompt::default(),
        waiting: Waiting::default(),
        breakpoints: Vec::new(),
    };
    reader.prompt.system.extend(body["instructions"].as_str().map(str::to_owned));
    for (i, tool) in list(&body["tools"]).iter().enumerate() {
        if tool["type"] == "function" {
            openai::check_function(&format!("tools[{i}]"), tool)?;
            reader.prompt.tools.push(tool.clone());
        }
    }
    let items = match &body["input"] {
        Value::String(input) => &[json!({"role": "user", "content": input})],
        other => list(other),
    };
    require!(
        !items.is_empty(),
        "One of \"input\" or \"previous_response_id\" or 'prompt' or 'conversation_id' must be provided."
    );
    for (i, item) in items.iter().enumerate() {
        reader.item(&format!("input[{i}]"), item, items.get(i + 1))?;
    }
    let Reader { mut prompt, waiting, breakpoints, .. } = reader;
    require!(waiting.is_empty(), "No tool output found for function call {}.", waiting.ids());
    if prompt.tokens() > request.rules.context_tokens {
        return Err(Refusal::coded(
            openai::OVERFLOW,
            "Your input exceeds the context window of this model. Please adjust your input and try again.",
        ));
    }
    openai::set_caching(request, &mut prompt, breakpoints);
    Ok(prompt)
}

struct Reader<'a> {
    request: &'a Incoming<'a>,
    prompt: Prompt,
    waiting: Waiting,
    breakpoints: Vec<usize>,
}

impl Reader<'_> {
    fn item(&mut self, at: &str, item: &Value, next: Option<&Value>) -> Verdict {
        let kind = item["type"].as_str().unwrap_or("message");
        let prefix = match kind {
            "message" => "msg",
            "reasoning" => "rs",
            "function_call" => "fc",
            _ => "",
        };
        if let Some(id) = item["id"].as_str() {
            require!(
                id.starts_with(prefix),
                "Invalid '{at}.id': '{id}'. Expected an ID that begins with '{prefix}'."
            );
        }
        let call_id = text(&item["call_id"]);
        match kind {
            "message" => self.message(at, item)?,
            "reasoning" | "item_reference" => self.reasoning(at, item, next)?,
            "function_call" => {
                openai::check_length(&format!("{at}.call_id"), call_id, 64)?;
                openai::check_name(&format!("{at}.name"), text(&item["name"]))?;
                let arguments = &item["arguments"];
                require!(
                    arguments.is_string(),
                    "Invalid type for '{at}.arguments': expected a string."
                );
                let arguments =
                    serde_json::from_str(text(arguments)).unwrap_or_else(|_| arguments.clone());
                let call = (text(&item["name"]).to_owned(), arguments);
                self.waiting.add(call_id, &call);
                match self.prompt.turns.last_mut() {
                    Some(Turn::Assistant { calls, .. }) => calls.push(call),
                    _ => self
                        .prompt
                        .turns
                        .push(Turn::Assistant { text: String::new(), calls: vec![call] }),
                }
            }
            "function_call_output" => {
                let call = self.waiting.take(call_id).ok_or_else(|| {
                    format!("No tool call found for function call output with call_id {call_id}.")
                })?;
                let output = &item["output"];
                require!(
                    output.is_string() || output.is_array(),
                    "Missing required parameter: '{at}.output'."
                );
                self.prompt.turns.push(Turn::Result { call, text: joined_text(&parts(output)) });
                for (i, part) in list(output).iter().enumerate() {
                    self.input_part(&format!("{at}.output[{i}]"), part)?;
                }
            }
            other => return Err(format!("Invalid value: '{other}'.").into()),
        }
        Ok(())
    }

    fn message(&mut self, at: &str, item: &Value) -> Verdict {
        let content = &item["content"];
        require!(
            content.is_string() || content.is_array(),
            "Missing required parameter: '{at}.content'."
        );
        let role = text(&item["role"]);
        require!(
            matches!(role, "assistant" | "system" | "developer" | "user"),
            "Invalid value: '{role}'. Supported values are: 'assistant', 'system', 'developer', and 'user'."
        );
        if role == "assistant" {
            for kind in list(content).iter().map(|part| text(&part["type"])) {
                require!(
                    matches!(kind, "output_text" | "refusal"),
                    "Invalid value: '{kind}'. Supported values are: 'output_text' and 'refusal'."
                );
            }
            self.prompt
                .turns
                .push(Turn::Assistant { text: joined_text(&parts(content)), calls: Vec::new() });
            return Ok(());
        }
        for (i, part) in parts(content).iter().enumerate() {
            match part["text"].as_str() {
                Some(said) if role == "user" => self.prompt.turns.push(Turn::User(said.to_owned())),
                Some(said) => self.prompt.system.push(said.to_owned()),
                None => {}
            }
            if content.is_array() {
                self.input_part(&format!("{at}.content[{i}]"), part)?;
            }
        }
        Ok(())
    }

    fn input_part(&mut self, at: &str, part: &Value) -> Verdict {
        match text(&part["type"]) {
            "input_text" => {}
            "input_file" => openai::read_pdf(at, part, &mut self.prompt)?,
            "input_image" => {
                require!(self.request.rules.takes_images, "Model '{}' does not support image inputs. Try again with a vision model.", self.request.model);
                let image = Media::from_url(text(&part["image_url"])).filter(Media::is_image).ok_or_else(|| {
                    Refusal::coded("invalid_value", "The image data you provided does not represent a valid image. Please check your input and try again.")
                })?;
                self.prompt.attach(&image.declared);
            }
            other => return Err(format!("Invalid value: '{other}'. Supported values are: 'input_text', 'input_image', and 'input_file'.").into()),
        }
        if part["prompt_cache_breakpoint"].is_object() {
            self.breakpoints.push(self.prompt.turns.len());
        }
        Ok(())
    }

    fn reasoning(&self, at: &str, item: &Value, next: Option<&Value>) -> Verdict {
        let id = text(&item["id"]);
        let Some(encrypted) = item["encrypted_content"].as_str() else {
            let advice = match self.request.body["store"].as_bool() {
                Some(false) => {
                    " Items are not persisted when `store` is set to false. Try again with `store` set to true, or remove this item from your input."
                }
                _ => "",
            };
            return Err(Refusal::new(404, format!("Item with id '{id}' not found.{advice}")));
        };
        require!(item["summary"].is_array(), "Missing required parameter: '{at}.summary'.");
        if verify("openai", encrypted).is_none_or(|issued_for| !id.is_empty() && issued_for != id) {
            return Err(Refusal::coded(
                "invalid_encrypted_content",
                format!("The encrypted content {encrypted:.4}... could not be verified."),
            ));
        }
        let is_followed = next.is_some_and(|next| {
            next["role"] == "assistant"
                || next["type"] == "function_call"
                || next["type"] == "reasoning"
        });
        require!(
            is_followed,
            "Item '{id}' of type 'reasoning' was provided without its required following item."
        );
        Ok(())
    }
}

/// An overflow is found only once the stream has begun, so it comes with status 200.
pub fn refuse(refusal: &Refusal) -> ResponseTemplate {
    let error = openai::error(refusal);
    if refusal.code != Some(openai::OVERFLOW) {
        return ResponseTemplate::new(refusal.status).set_body_json(json!({"error": error}));
    }
    let response = response("");
    let failed =
        json!({"status": "failed", "error": {"code": refusal.code, "message": refusal.message}});
    numbered(vec![
        json!({"type": "response.created", "response": response}),
        json!({"type": "error", "error": error}),
        json!({"type": "response.failed", "response": with(response, failed)}),
    ])
}

fn response(model: &str) -> Value {
    json!({
        "id": id("resp_", 48), "object": "response", "created_at": CREATED, "status": "in_progress",
        "background": false, "error": null, "incomplete_details": null, "instructions": null,
        "max_output_tokens": null, "model": model, "output": [], "parallel_tool_calls": true,
        "previous_response_id": null, "reasoning": {"effort": "medium", "summary": null},
        "service_tier": "default", "store": false, "temperature": 1.0, "top_p": 1.0,
        "text": {"format": {"type": "text"}, "verbosity": "medium"}, "tool_choice": "auto", "tools": [],
        "truncation": "disabled", "usage": null, "user": null, "metadata": {},
    })
}

fn numbered(events: Vec<Value>) -> ResponseTemplate {
    named_events(
        events.into_iter().zip(0..).map(|(event, i)| with(event, json!({"sequence_number": i}))),
    )
}

/// The finished items so far, and the events that built them.
#[derive(Default)]
struct Output {
    items: Vec<Value>,
    events: Vec<Value>,
}

impl Output {
    /// `at_first` has the fields in which the item differs when it is announced.
    fn push(&mut self, item: Value, at_first: Value, steps: Vec<Value>) {
        let index = self.items.len();
        let place = json!({"item_id": item["id"], "output_index": index});
        self.events.push(json!({"type": "response.output_item.added", "output_index": index, "item": with(item.clone(), at_first)}));
        self.events.extend(steps.into_iter().map(|step| with(step, place.clone())));
        self.events.push(
            json!({"type": "response.output_item.done", "output_index": index, "item": item}),
        );
        self.items.push(item);
    }
}

fn write(request: &Incoming, _: &Prompt, reply: &Reply, usage: Usage) -> ResponseTemplate {
    let response = response(request.model);
    let mut output = Output::default();
    for kind in ["response.created", "response.in_progress"] {
        output.events.push(json!({"type": kind, "response": response}));
    }
    if reply.reasoning.is_some() {
        let id = id("rs_", 48);
        let encrypted = sign("openai", &id);
        let item =
            json!({"id": id, "type": "reasoning", "summary": [], "encrypted_content": encrypted});
        // The real API warns that the content may be incomplete until the item is done.
        output.push(item, json!({"encrypted_content": encrypted[..16]}), Vec::new());
    }
    if !reply.text.is_empty() {
        let part = |text: &str| json!({"type": "output_text", "annotations": [], "logprobs": [], "text": text});
        let delta = |piece| json!({"type": "response.output_text.delta", "content_index": 0, "delta": piece, "logprobs": []});
        let mut steps = vec![
            json!({"type": "response.content_part.added", "content_index": 0, "part": part("")}),
        ];
        steps.extend(pieces(&reply.text).into_iter().map(delta));
        steps.push(json!({"type": "response.output_text.done", "content_index": 0, "text": reply.text, "logprobs": []}));
        steps.push(json!({"type": "response.content_part.done", "content_index": 0, "part": part(&reply.text)}));
        let item = json!({
            "id": id("msg_", 48), "type": "message", "status": "completed", "role": "assistant",
            "content": [part(&reply.text)],
        });
        output.push(item, json!({"status": "in_progress", "content": []}), steps);
    }
    for (name, arguments) in &reply.calls {
        let arguments = arguments.to_string();
        let delta =
            |piece| json!({"type": "response.function_call_arguments.delta", "delta": piece});
        let mut steps: Vec<_> = pieces(&arguments).into_iter().map(delta).collect();
        steps
            .push(json!({"type": "response.function_call_arguments.done", "arguments": arguments}));
        let item = json!({
            "id": id("fc_", 48), "type": "function_call", "status": "completed",
            "call_id": id("call_", 24), "name": name, "arguments": arguments,
        });
        output.push(item, json!({"status": "in_progress", "arguments": ""}), steps);
    }
    let completed = json!({"status": "completed", "output": output.items, "usage": {
        "input_tokens": usage.input, "output_tokens": usage.output, "total_tokens": usage.input + usage.output,
        "input_tokens_details": {"cached_tokens": usage.cached, "cache_write_tokens": usage.written},
        "output_tokens_details": {"reasoning_tokens": usage.reasoning},
    }});
    output
        .events
        .push(json!({"type": "response.completed", "response": with(response, completed)}));
    numbered(output.events)
}
