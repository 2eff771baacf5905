use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::JsonMap;

/// What a model is told about a tool.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ToolSpec {
    /// The name that the model calls.
    pub name: String,
    /// When and how to use the tool.
    pub description: String,
    /// The JSON Schema of the arguments.
    pub parameters: Value,
}

impl ToolSpec {
    /// A name that every provider takes: other characters become `_`, and it is cut at 64.
    pub fn portable_name(name: &str) -> String {
        let plain = |c: char| if c.is_ascii_alphanumeric() || c == '-' { c } else { '_' };
        let starts_well = name.starts_with(|c: char| !c.is_ascii_digit() && c != '-');
        let lead = (!starts_well).then_some('_');
        lead.into_iter().chain(name.chars().map(plain)).take(64).collect()
    }
}

/// A model's request to run a tool. It reads LangChain's shape and OpenAI's, and writes the first.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "JsonMap", tag = "type", rename = "tool_call")]
pub struct ToolCall {
    /// Pairs the call with its result.
    pub id: String,
    /// The tool's name.
    pub name: String,
    /// The arguments: an object, unless the model slipped.
    pub args: Value,
    /// Fields that we don't know, kept as written.
    #[serde(flatten)]
    pub extra: JsonMap,
}

impl ToolCall {
    /// A call with the given id.
    pub fn new(id: impl Into<String>, name: impl Into<String>, args: Value) -> Self {
        Self { id: id.into(), name: name.into(), args, extra: JsonMap::new() }
    }
}

impl TryFrom<JsonMap> for ToolCall {
    type Error = &'static str;

    fn try_from(mut fields: JsonMap) -> Result<Self, Self::Error> {
        fields.remove("type");
        let (name, args) = match fields.remove("function") {
            Some(Value::Object(mut function)) => {
                let args = function.remove("arguments").map(|args| match &args {
                    Value::String(text) => serde_json::from_str(text).unwrap_or(args),
                    _ => args,
                });
                (function.remove("name"), args)
            }
            _ => (fields.remove("name"), fields.remove("args")),
        };
        let Some(Value::String(name)) = name else { return Err("a tool call needs a `name`") };
        let id = match fields.remove("id") {
            Some(Value::String(id)) => id,
            None | Some(Value::Null) => String::new(),
            Some(_) => return Err("a tool call's `id` must be text"),
        };
        Ok(Self { id, name, args: args.unwrap_or_else(|| JsonMap::new().into()), extra: fields })
    }
}
