//! The rules that OpenAI's two formats share.

use serde_json::{Value, json};

use super::Incoming;
use super::media::{Media, PDF};
use super::prompt::Prompt;
use super::wire::{Refusal, Verdict, generation, list, spelled_with, text};

pub const OVERFLOW: &str = "context_length_exceeded";

pub fn error(refusal: &Refusal) -> Value {
    json!({"message": refusal.message, "type": "invalid_request_error", "param": null, "code": refusal.code})
}

pub fn check_name(at: &str, name: &str) -> Verdict {
    require!(
        spelled_with(name, "_-"),
        "Invalid '{at}': string does not match pattern. Expected a string that matches the pattern '^[a-zA-Z0-9_-]+$'."
    );
    check_length(at, name, 64)
}

pub fn check_length(at: &str, value: &str, limit: usize) -> Verdict {
    let length = value.chars().count();
    require!(
        length > 0,
        "Invalid '{at}': empty string. Expected a string with minimum length 1, but got an empty string instead."
    );
    require!(
        length <= limit,
        "Invalid '{at}': string too long. Expected a string with maximum length {limit}, but got a string with length {length} instead."
    );
    Ok(())
}

pub fn check_function(at: &str, function: &Value) -> Verdict {
    let name = text(&function["name"]);
    check_name(&format!("{at}.name"), name)?;
    let schema = &function["parameters"];
    if schema.is_null() {
        return Ok(());
    }
    let is_plain = ["oneOf", "anyOf", "allOf", "enum", "const", "not"]
        .iter()
        .all(|key| schema.get(key).is_none());
    let fault = if schema["type"] == "object" && is_plain {
        schema_fault(schema, function["strict"] == true)
    } else {
        Some(
            "schema must have type 'object' and not have 'oneOf'/'anyOf'/'allOf'/'enum'/'const'/'not' at the top level.",
        )
    };
    fault.map_or(Ok(()), |fault| {
        Err(Refusal::coded(
            "invalid_function_parameters",
            format!("Invalid schema for function '{name}': {fault}"),
        ))
    })
}

fn schema_fault(schema: &Value, strict: bool) -> Option<&'static str> {
    if schema["type"] == "array" && schema.get("items").is_none() {
        return Some("array schema missing items.");
    }
    let properties = || schema["properties"].as_object().into_iter().flatten();
    if strict && schema["type"] == "object" {
        if schema["additionalProperties"] != false {
            return Some("'additionalProperties' is required to be supplied and to be false.");
        }
        if !properties().all(|(key, _)| list(&schema["required"]).contains(&json!(key))) {
            return Some(
                "'required' is required to be supplied and to be an array including every key in properties.",
            );
        }
    }
    let mut children = properties()
        .map(|(_, child)| child)
        .chain(schema.get("items"))
        .chain(list(&schema["anyOf"]));
    children.find_map(|child| schema_fault(child, strict))
}

pub fn check_settings(request: &Incoming, effort: &Value) -> Verdict {
    let generation = generation(request.model, "gpt-");
    let reasons =
        effort != "none" && (generation >= (5, 6) || generation >= (5, 0) && !effort.is_null());
    let temperature = request.body["temperature"].as_f64().unwrap_or(1.0);
    require!(
        !reasons || temperature == 1.0,
        "Unsupported parameter: 'temperature' is not supported with this model."
    );
    require!(
        generation < (5, 6) || effort != "minimal",
        "Unsupported value: 'reasoning_effort' does not support 'minimal' with this model. Supported values are: 'none', 'low', 'medium', 'high', 'xhigh'."
    );
    require!(
        generation >= (5, 6) || request.body["prompt_cache_options"].is_null(),
        "prompt_cache_options is not supported on this model"
    );
    Ok(())
}

/// Later models cache only at breakpoints, and explicit mode takes away the one at the end.
pub fn set_caching(request: &Incoming, prompt: &mut Prompt, mut breakpoints: Vec<usize>) {
    prompt.cache_minimum = 1024;
    if generation(request.model, "gpt-") >= (5, 6) {
        if request.body["prompt_cache_options"]["mode"] != "explicit" {
            breakpoints.push(prompt.turns.len());
        }
        prompt.cache_marks = Some(breakpoints);
    }
}

pub fn read_pdf(at: &str, file: &Value, prompt: &mut Prompt) -> Verdict {
    if let Some(data) = file["file_data"].as_str() {
        require!(file["filename"].is_string(), "Missing required parameter: '{at}.filename'.");
        let media = Media::from_url(data).filter(|media| media.declared == PDF);
        let media = media.ok_or_else(|| format!("Invalid file data: '{at}.file_data'. Expected a base64-encoded data URL with an application/pdf MIME type."))?;
        require!(
            media.actual == PDF,
            "The file type you uploaded is not supported. Please try again with a pdf"
        );
    }
    prompt.attach(PDF);
    Ok(())
}
