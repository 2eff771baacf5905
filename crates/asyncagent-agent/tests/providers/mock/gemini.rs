//! Gemini's `streamGenerateContent`, and the rules that also hold at its compatible address.

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};
use wiremock::ResponseTemplate;

use super::media::{Media, PDF};
use super::prompt::{Prompt, Usage, Waiting};
use super::wire::{
    Refusal, Verdict, event_stream, generation, id, list, pieces, sign, spelled_with, text,
    unknown_key, verify,
};
use super::{Format, Incoming, Reply, Turn};

pub const UNEVEN_RESULTS: &str = "Please ensure that the number of function response parts is equal to the number of function call parts of the function call turn.";
pub const MISPLACED_CALL: &str = "Please ensure that function call turn comes immediately after a user turn or after a function response turn.";
pub const ENDS_WITH_MODEL: &str = "Requests ending with a model turn are not supported.";
pub const BAD_IMAGE: &str = "Unable to process input image. Please retry or report in https://developers.generativeai.google/guide/troubleshooting";

/// What `parameters` may hold. `parametersJsonSchema` takes any JSON Schema.
const OPENAPI_KEYS: &str = "anyOf default description enum example format items maxItems maxLength maxProperties \
    maximum minItems minLength minProperties minimum nullable pattern properties propertyOrdering required title type";

pub fn format(model: &str) -> Format {
    Format { path: format!("/models/{model}:streamGenerateContent"), read, write }
}

pub fn model(path: &str) -> &str {
    path.trim_start_matches("/v1beta/models/").rsplit_once(':').map_or("", |(model, _)| model)
}

pub fn error(refusal: &Refusal) -> Value {
    let status = if refusal.status == 404 { "NOT_FOUND" } else { "INVALID_ARGUMENT" };
    json!({"error": {"code": refusal.status, "message": refusal.message, "status": status}})
}

pub fn is_third_or_later(model: &str) -> bool {
    generation(model, "gemini-") >= (3, 0)
}

pub fn signature() -> String {
    sign("gemini", &id("", 1))
}

/// Only the first call of each step since the user last spoke `needs` a signature.
pub fn check_signature(signature: &Value, needs: bool, name: &str) -> Verdict {
    let signature = text(signature);
    if signature.is_empty() {
        require!(
            !needs,
            "Function call is missing a thought_signature in functionCall parts. This is required for tools to work correctly, and missing thought_signature may lead to degraded model performance. Additional data, function call `default_api:{name}`."
        );
        return Ok(());
    }
    let is_dummy = ["skip_thought_signature_validator", "context_engineering_is_the_way_to_go"]
        .iter()
        .any(|dummy| signature == *dummy || signature == BASE64_STANDARD.encode(dummy));
    require!(is_dummy || verify("gemini", signature).is_some(), "Corrupted thought signature.");
    Ok(())
}

pub fn check_name(i: usize, name: &str, prompt: &Prompt) -> Verdict {
    let starts_well = name.starts_with(|c: char| c.is_ascii_alphabetic() || c == '_');
    require!(
        starts_well && spelled_with(name, "_.:-") && name.len() <= 128,
        "* GenerateContentRequest.tools[0].function_declarations[{i}].name: Invalid function name. Must start with a letter or an underscore. Must be alphameric (a-z, A-Z, 0-9), underscores (_), dots (.), colons (:), or dashes (-), with a maximum length of 128."
    );
    require!(!prompt.has_tool(name), "Duplicate function declaration found: {name}");
    Ok(())
}

pub fn overflow(tokens: usize, limit: usize) -> String {
    format!(
        "The input token count ({tokens}) exceeds the maximum number of tokens allowed ({limit})."
    )
}

/// Google's JSON takes every field in camel case or in snake case.
fn field<'a>(object: &'a Value, snake_case: &str) -> &'a Value {
    let is_named =
        |key: &str| key.replace('_', "").eq_ignore_ascii_case(&snake_case.replace('_', ""));
    let mut fields = object.as_object().into_iter().flatten();
    fields.find(|(key, _)| is_named(key)).map_or(&Value::Null, |(_, value)| value)
}

fn thinking_config(body: &Value) -> &Value {
    field(field(body, "generation_config"), "thinking_config")
}

fn read(request: &Incoming) -> Verdict<Prompt> {
    let body = request.body;
    let thinking = thinking_config(body);
    if !field(thinking, "thinking_level").is_null() {
        require!(
            is_third_or_later(request.model),
            "Thinking level is not supported for this model."
        );
        require!(
            field(thinking, "thinking_budget").is_null(),
            "You can only set only one of thinking budget and thinking level."
        );
    }
    let mut prompt = Prompt { cache_minimum: 1024, ..Prompt::default() };
    let system = list(&field(body, "system_instruction")["parts"]);
    prompt.system.extend(system.iter().map(|part| text(&part["text"]).to_owned()));
    let declarations =
        list(&body["tools"]).iter().flat_map(|tool| list(field(tool, "function_declarations")));
    for (i, function) in declarations.enumerate() {
        check_name(i, text(&function["name"]), &prompt)?;
        check_openapi(
            &format!("tools[0].function_declarations[{i}].parameters"),
            &function["parameters"],
        )?;
        prompt.tools.push(function.clone());
    }

    let contents = list(&body["contents"]);
    require!(!contents.is_empty(), "* GenerateContentRequest.contents: contents is not specified");
    let is_speech = |content: &Value| content["role"] != "model" && results(content) == 0;
    let last_speech = contents.iter().rposition(is_speech);
    let mut waiting = Waiting::default();
    for (i, content) in contents.iter().enumerate() {
        let parts = list(&content["parts"]);
        require!(
            matches!(text(&content["role"]), "user" | "model" | ""),
            "Please use a valid role: user, model."
        );
        require!(
            parts.iter().any(|part| *part != json!({"text": ""})),
            "* GenerateContentRequest.contents[{i}].parts: contents.parts must not be empty."
        );
        require!(
            !waiting.is_empty() || results(content) == 0,
            "Please ensure that function response turn comes immediately after a function call turn."
        );
        require!(waiting.len() == results(content), "{UNEVEN_RESULTS}");
        if content["role"] == "model" {
            let needs_signature = is_third_or_later(request.model) && Some(i) > last_speech;
            prompt.turns.push(model_turn(parts, needs_signature, &mut waiting)?);
            require!(
                waiting.is_empty() || i > 0 && contents[i - 1]["role"] != "model",
                "{MISPLACED_CALL}"
            );
        } else {
            for part in parts {
                user_part(request, part, &mut waiting, &mut prompt)?;
            }
        }
    }
    // Anything after the results in the last content draws the same refusal as a prefill.
    let last = &contents[contents.len() - 1];
    let ends_well = is_speech(last) || list(&last["parts"]).last().is_some_and(is_result);
    require!(ends_well || !is_third_or_later(request.model), "{ENDS_WITH_MODEL}");
    let limit = request.rules.context_tokens;
    require!(prompt.tokens() <= limit, "{}", overflow(prompt.tokens(), limit));
    Ok(prompt)
}

fn is_result(part: &Value) -> bool {
    field(part, "function_response").is_object()
}

fn results(content: &Value) -> usize {
    list(&content["parts"]).iter().filter(|part| is_result(part)).count()
}

fn check_openapi(at: &str, schema: &Value) -> Verdict {
    if let Some(key) = unknown_key(schema, OPENAPI_KEYS) {
        return Err(format!(
            "Invalid JSON payload received. Unknown name \"{key}\" at '{at}': Cannot find field."
        )
        .into());
    }
    require!(
        !schema["type"].is_array(),
        "Invalid JSON payload received. Unknown name \"type\" at '{at}': Proto field is not repeating, cannot start list."
    );
    require!(
        !text(&schema["type"]).eq_ignore_ascii_case("array") || schema["items"].is_object(),
        "* GenerateContentRequest.{at}.items: missing field."
    );
    let properties =
        schema["properties"].as_object().into_iter().flat_map(|properties| properties.values());
    properties
        .chain(schema.get("items"))
        .chain(list(&schema["anyOf"]))
        .try_for_each(|child| check_openapi(at, child))
}

fn model_turn(parts: &[Value], needs_signature: bool, waiting: &mut Waiting) -> Verdict<Turn> {
    let mut said = String::new();
    let mut calls = Vec::new();
    for part in parts {
        let function = field(part, "function_call");
        let name = text(&function["name"]);
        let needs = needs_signature && function.is_object() && calls.is_empty();
        check_signature(field(part, "thought_signature"), needs, name)?;
        if function.is_object() {
            let arguments = function.get("args").cloned().unwrap_or(json!({}));
            require!(
                arguments.is_object(),
                "Invalid value at 'contents.parts.function_call.args' (type.googleapis.com/google.protobuf.Struct)"
            );
            let call = (name.to_owned(), arguments);
            waiting.add(text(&function["id"]), &call);
            calls.push(call);
        } else if part["thought"] != true {
            said += text(&part["text"]);
        }
    }
    Ok(Turn::Assistant { text: said, calls })
}

fn user_part(
    request: &Incoming,
    part: &Value,
    waiting: &mut Waiting,
    prompt: &mut Prompt,
) -> Verdict {
    if let Some(said) = part["text"].as_str() {
        prompt.turns.push(Turn::User(said.to_owned()));
        return Ok(());
    }
    if !is_result(part) {
        return attachment(request, part, prompt);
    }
    let result = field(part, "function_response");
    let response = &result["response"];
    require!(
        !text(&result["name"]).is_empty(),
        "* GenerateContentRequest.contents.parts.function_response.name: Name cannot be empty."
    );
    require!(
        response.is_object(),
        "Invalid value at 'contents.parts.function_response.response' (type.googleapis.com/google.protobuf.Struct)"
    );
    let id = result["id"].as_str().filter(|_| is_third_or_later(request.model));
    let call =
        id.and_then(|id| waiting.take(id)).or_else(|| waiting.take_first()).unwrap_or_default();
    // Text has to be wrapped in an object, and clients differ in the key.
    let output = ["output", "result", "content", "error"]
        .iter()
        .find_map(|key| response.get(key))
        .unwrap_or(response);
    prompt.turns.push(Turn::Result {
        call,
        text: output.as_str().map_or_else(|| output.to_string(), str::to_owned),
    });
    for inner in list(&result["parts"]) {
        require!(
            is_third_or_later(request.model),
            "Multimodal function responses are not supported for this model."
        );
        attachment(request, inner, prompt)?;
    }
    Ok(())
}

fn attachment(request: &Incoming, part: &Value, prompt: &mut Prompt) -> Verdict {
    let inline = field(part, "inline_data");
    let source = if inline.is_null() { field(part, "file_data") } else { inline };
    require!(
        source.is_object(),
        "* GenerateContentRequest.contents.parts.data: required oneof field 'data' must have one initialized field"
    );
    let declared = field(source, "mime_type").as_str().unwrap_or("image/*");
    let is_image = declared.starts_with("image/");
    require!(
        !is_image || request.rules.takes_images,
        "Image input modality is not enabled for models/{}",
        request.model
    );
    require!(
        !matches!(declared, "image/svg+xml" | "application/octet-stream" | "application/zip"),
        "Unsupported MIME type: {declared}"
    );
    if inline.is_object() {
        let media = Media::from_base64(declared, text(&inline["data"])).ok_or_else(|| "Invalid value at 'contents.parts.inline_data.data' (TYPE_BYTES), Base64 decoding failed".to_owned())?;
        require!(!is_image || media.is_image(), "{BAD_IMAGE}");
        require!(declared != PDF || media.actual == PDF, "The document has no pages.");
    }
    prompt.attach(declared);
    Ok(())
}

fn write(request: &Incoming, _: &Prompt, reply: &Reply, usage: Usage) -> ResponseTemplate {
    let mut parts = Vec::new();
    if let Some(reasoning) = &reply.reasoning
        && field(thinking_config(request.body), "include_thoughts") == true
    {
        parts.extend(pieces(reasoning).iter().map(|piece| json!({"text": piece, "thought": true})));
    }
    parts.extend(pieces(&reply.text).iter().map(|piece| json!({"text": piece})));
    let signed = parts.len();
    for (name, arguments) in &reply.calls {
        let mut call = json!({"name": name, "args": arguments});
        if is_third_or_later(request.model) {
            call["id"] = id("", 8).into();
        }
        parts.push(json!({"functionCall": call}));
    }
    // The signature rides on the first call, or else on the empty part that ends the stream.
    parts.push(json!({"text": ""}));
    parts[signed]["thoughtSignature"] = signature().into();

    let response_id = id("", 22);
    let mut body = String::new();
    for (i, part) in parts.iter().enumerate() {
        let mut candidate = json!({"content": {"parts": [part], "role": "model"}, "index": 0});
        let mut counts = json!({"promptTokenCount": usage.input, "totalTokenCount": usage.input});
        if i + 1 == parts.len() {
            candidate["finishReason"] = "STOP".into();
            counts["candidatesTokenCount"] = (usage.output - usage.reasoning).into();
            counts["thoughtsTokenCount"] = usage.reasoning.into();
            counts["totalTokenCount"] = (usage.input + usage.output).into();
            if usage.cached > 0 {
                counts["cachedContentTokenCount"] = usage.cached.into();
            }
        }
        let chunk = json!({"candidates": [candidate], "usageMetadata": counts, "modelVersion": request.model, "responseId": response_id});
        body += &format!("data: {chunk}\r\n\r\n");
    }
    event_stream(body)
}
