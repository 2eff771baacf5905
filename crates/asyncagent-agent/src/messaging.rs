//! The tools by which an agent tells and asks those it works for.

use asyncagent_asgi_local::{GraphError, Note, RunContext};
use asyncagent_core::{Content, Question, ToolCall, ToolSpec};
use serde_json::{Value, json};

pub const ASK_PERSON: &str = "ask_person";
pub const ASK_SUPERVISOR: &str = "ask_supervisor";
pub const TELL_SUPERVISOR: &str = "tell_supervisor";

fn spec(name: &str, argument: &str, description: &str) -> ToolSpec {
    ToolSpec {
        name: name.into(),
        description: description.into(),
        parameters: json!({"type": "object", "properties": {argument: {"type": "string"}}, "required": [argument]}),
    }
}

pub fn person_spec() -> ToolSpec {
    spec(
        ASK_PERSON,
        "question",
        "Ask a person a question, and wait for the answer. Use it only when you can't go on without one.",
    )
}

pub fn supervisor_specs() -> [ToolSpec; 2] {
    [
        spec(
            TELL_SUPERVISOR,
            "message",
            "Send your supervisor a finding that it needs before you finish, and go on.",
        ),
        spec(
            ASK_SUPERVISOR,
            "question",
            "Ask your supervisor a question, and wait for the answer. Use it only when you can't go on without one.",
        ),
    ]
}

fn argument<'a>(call: &'a ToolCall, name: &str) -> Result<&'a str, GraphError> {
    let text = call.args[name].as_str().filter(|text| !text.trim().is_empty());
    Ok(text.ok_or_else(|| format!("`{name}` is required, as a string."))?)
}

/// `which` tells the call from an equal one.
pub fn ask(run: &RunContext, call: &ToolCall, which: &str) -> Result<Content, GraphError> {
    let text = argument(call, "question")?;
    let mut question = if call.name == ASK_SUPERVISOR {
        Question::for_supervisor(text)
    } else {
        json!({"question": text})
    };
    question["call"] = which.into();
    Ok(match run.ask(question)? {
        Value::String(text) => text.into(),
        json => json.to_string().into(),
    })
}

/// The note, to be saved in one step with the call's result, so that a crash can't repeat it.
pub fn tell(run: &RunContext, call: &ToolCall) -> Result<Note, GraphError> {
    Ok(run.note(argument(call, "message")?)?)
}
