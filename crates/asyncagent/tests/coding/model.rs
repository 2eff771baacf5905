//! A scripted model, for opencode's Chat Completions and Codex's Responses.
//!
//! A prompt `run: COMMAND` has it run that, and `call: TOOL ARGUMENTS` call that. Told that it was
//! interrupted, it does the last again. Then it says how many prompts it has seen, and the last thing said.

use serde_json::{Value, json};
use wiremock::{Mock, MockServer, Request, ResponseTemplate, matchers::path};

enum Move {
    Call(String, Value),
    Say(String),
}

fn text_of(item: &Value) -> String {
    match item {
        Value::String(text) => text.clone(),
        Value::Array(parts) => parts.iter().map(text_of).collect(),
        Value::Object(_) => ["content", "text", "output"].map(|key| text_of(&item[key])).concat(),
        _ => String::new(),
    }
}

fn decide(body: &Value, history: &str, shell: fn(&str) -> Move) -> Move {
    let history = body[history].as_array().unwrap();
    let said = history.iter().filter(|item| item["role"] == "user").map(text_of);
    let prompts: Vec<_> =
        said.filter(|text| text.starts_with("run: ") || text.starts_with("call: ")).collect();
    let last = text_of(history.last().unwrap());
    let is_due = prompts.last() == Some(&last) || last.starts_with("You were interrupted");
    let has_tools = body["tools"].as_array().is_some_and(|tools| !tools.is_empty());
    match prompts.last().filter(|_| is_due && has_tools).and_then(|it| it.split_once(": ")) {
        Some(("run", command)) => shell(command),
        Some((_, call)) => {
            let (name, args) = call.split_once(' ').unwrap();
            Move::Call(name.into(), serde_json::from_str(args).unwrap())
        }
        None => Move::Say(format!("After {} prompts: {last}", prompts.len())),
    }
}

fn stream(events: impl IntoIterator<Item = Value>, end: &str) -> ResponseTemplate {
    let events: String = events.into_iter().map(|event| format!("data: {event}\n\n")).collect();
    ResponseTemplate::new(200).set_body_raw(events + end, "text/event-stream")
}

fn call_id() -> String {
    format!("call_{}", asyncagent_core::new_id().simple())
}

fn chat(request: &Request) -> ResponseTemplate {
    let bash = |command: &str| {
        Move::Call("bash".into(), json!({"command": command, "description": "work"}))
    };
    let (delta, reason) = match decide(&request.body_json().unwrap(), "messages", bash) {
        Move::Say(text) => (json!({"role": "assistant", "content": text}), "stop"),
        Move::Call(name, args) => {
            let function = json!({"name": name, "arguments": args.to_string()});
            let call =
                json!({"index": 0, "id": call_id(), "type": "function", "function": function});
            (json!({"role": "assistant", "tool_calls": [call]}), "tool_calls")
        }
    };
    let usage = json!({"prompt_tokens": 7, "completion_tokens": 5, "total_tokens": 12});
    let last =
        json!({"choices": [{"index": 0, "delta": {}, "finish_reason": reason}], "usage": usage});
    stream([json!({"choices": [{"index": 0, "delta": delta}]}), last], "data: [DONE]\n\n")
}

fn responses(request: &Request) -> ResponseTemplate {
    let exec = |command: &str| Move::Call("exec_command".into(), json!({"cmd": command}));
    let message =
        |parts| json!({"type": "message", "id": "msg", "role": "assistant", "content": parts});
    let mut events = vec![json!({"type": "response.created", "response": {"id": "resp"}})];
    let item = match decide(&request.body_json().unwrap(), "input", exec) {
        Move::Say(text) => {
            events.push(json!({"type": "response.output_item.added", "item": message(json!([]))}));
            events.push(json!({"type": "response.output_text.delta", "delta": text}));
            message(json!([{"type": "output_text", "text": text}]))
        }
        Move::Call(name, args) => {
            json!({"type": "function_call", "call_id": call_id(), "name": name, "arguments": args.to_string()})
        }
    };
    let usage = json!({"input_tokens": 7, "output_tokens": 5, "total_tokens": 12});
    events.push(json!({"type": "response.output_item.done", "item": item}));
    events.push(json!({"type": "response.completed", "response": {"id": "resp", "usage": usage}}));
    stream(events, "")
}

pub async fn start() -> MockServer {
    let model = MockServer::start().await;
    Mock::given(path("/v1/chat/completions")).respond_with(chat).mount(&model).await;
    Mock::given(path("/v1/responses")).respond_with(responses).mount(&model).await;
    model
}
