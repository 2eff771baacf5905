//! Tools as every provider takes them.

use asyncagent_core::{JsonMap, ToolSpec};
use rig_core::{completion::ToolDefinition, message::ToolName};
use serde_json::{Value, json};

/// What may not stand at the top of a schema.
const NOT_AT_THE_TOP: [&str; 6] = ["anyOf", "oneOf", "allOf", "enum", "const", "not"];

/// Each tool, with the name that it is sent under.
pub struct Toolbox<'a>(Vec<(String, &'a ToolSpec)>);

impl<'a> Toolbox<'a> {
    pub fn new(tools: &'a [ToolSpec]) -> Self {
        let mut named: Vec<(String, &ToolSpec)> = Vec::with_capacity(tools.len());
        for (place, tool) in tools.iter().enumerate() {
            let mut name = ToolSpec::portable_name(&tool.name);
            let is_taken = |name: &str| {
                tools.iter().any(|other| other.name == name)
                    || named.iter().any(|(other, _)| other == name)
            };
            if name != tool.name && is_taken(&name) {
                name = format!("{name:.58}_{place}");
            }
            named.push((name, tool));
        }
        Self(named)
    }

    pub fn sent_name(&self, name: &str) -> Option<ToolName> {
        let known = self.0.iter().find(|(_, tool)| tool.name == name);
        ToolName::new(known.map_or_else(|| ToolSpec::portable_name(name), |(sent, _)| sent.clone()))
            .ok()
    }

    pub fn own_name<'n>(&'n self, sent: &'n str) -> &'n str {
        self.0.iter().find(|(name, _)| name == sent).map_or(sent, |(_, tool)| &tool.name)
    }

    pub fn definitions(&self) -> Vec<ToolDefinition> {
        let define = |(name, tool): &(String, &ToolSpec)| {
            let (mut description, mut schema) =
                (tool.description.clone(), object(&tool.parameters));
            let rules = flatten(&mut schema);
            if !rules.is_empty() {
                description +=
                    &format!("\n\nThe arguments must also match: {}", Value::Object(rules));
            }
            let mut schema = Value::Object(schema);
            give_arrays_items(&mut schema);
            Some(ToolDefinition::new(ToolName::new(name).ok()?, description, schema))
        };
        self.0.iter().filter_map(define).collect()
    }
}

fn object(value: &Value) -> JsonMap {
    value.as_object().cloned().unwrap_or_default()
}

/// Makes the schema that of one object, with the properties of all its alternatives. Returns the
/// rules that it no longer states.
fn flatten(schema: &mut JsonMap) -> JsonMap {
    let rules: JsonMap =
        NOT_AT_THE_TOP.iter().filter_map(|rule| schema.remove_entry(*rule)).collect();
    let mut properties = schema.get("properties").map(object).unwrap_or_default();
    let reference = schema.remove("$ref").map(|target| json!({"$ref": target}));
    let alternatives = rules.values().filter_map(Value::as_array).flatten().chain(&reference);
    for alternative in alternatives {
        let defined = || {
            let (section, name) =
                alternative["$ref"].as_str()?.strip_prefix("#/")?.split_once('/')?;
            schema.get(section)?.get(name)
        };
        for (name, one) in object(&defined().unwrap_or(alternative)["properties"]) {
            let merged = match properties.remove(&name) {
                Some(other) if other != one => json!({"anyOf": [other, one]}),
                _ => one,
            };
            properties.insert(name, merged);
        }
    }
    schema.insert("type".into(), "object".into());
    schema.insert("properties".into(), properties.into());
    rules
}

/// OpenAI refuses an array that doesn't say what it holds.
fn give_arrays_items(schema: &mut Value) {
    match schema {
        Value::Array(schemas) => schemas.iter_mut().for_each(give_arrays_items),
        Value::Object(fields) => {
            if fields.get("type").is_some_and(|kind| kind == "array") {
                fields.entry("items").or_insert_with(|| json!({}));
            }
            fields.values_mut().for_each(give_arrays_items);
        }
        _ => {}
    }
}
