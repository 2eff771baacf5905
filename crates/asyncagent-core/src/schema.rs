use std::sync::Arc;

use serde_json::Value;

use crate::one_line;

/// How many of a value's faults are named.
const SHOWN: usize = 8;
/// A schema that is meant to check something has one of these at its top.
const CHECKS: &str = "type properties required items enum const $ref $dynamicRef allOf anyOf oneOf not if \
    additionalProperties patternProperties prefixItems pattern minimum maximum minLength maxLength minItems maxItems";
const NOTES: &str = "title description default examples definitions";

/// A JSON Schema, ready to check values. Clones are cheap.
#[derive(Clone, Debug)]
pub struct Schema(Arc<(Value, jsonschema::Validator)>);

/// A schema that isn't one, or a value that doesn't fit its schema.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct SchemaError(String);

impl Schema {
    /// Compiles a schema. A `$ref` may lead only into the schema itself: nothing is fetched.
    pub fn new(schema: Value) -> Result<Self, SchemaError> {
        let Some(keys) = schema.as_object().map(|fields| fields.keys()) else {
            return Err(SchemaError("a JSON Schema must be an object".into()));
        };
        let is_among = |words: &str, key: &str| words.split(' ').any(|word| word == key);
        if !keys.clone().any(|key| is_among(CHECKS, key))
            && let Some(key) =
                keys.clone().find(|key| !key.starts_with('$') && !is_among(NOTES, key))
        {
            let key = one_line(key, 60);
            return Err(SchemaError(format!(
                "it would check nothing: it has `{key}`, and no keyword such as `type` at its top"
            )));
        }
        match jsonschema::validator_for(&schema) {
            Ok(validator) => Ok(Self(Arc::new((schema, validator)))),
            Err(fault) => Err(SchemaError(format!("it isn't a JSON Schema: {}", describe(&fault)))),
        }
    }

    /// The schema as it was given.
    pub fn json(&self) -> &Value {
        &self.0.0
    }

    /// Says where and how a value doesn't fit, in words that a model can act on.
    pub fn check(&self, value: &Value) -> Result<(), SchemaError> {
        let faults = self.0.1.iter_errors(value).take(SHOWN);
        let faults: Vec<_> = faults.map(|fault| describe(&fault)).collect();
        if faults.is_empty() { Ok(()) } else { Err(SchemaError(faults.join("; "))) }
    }
}

fn describe(fault: &jsonschema::ValidationError<'_>) -> String {
    // The value is cut by itself, since the reason comes after it.
    let value = one_line(&fault.instance().to_string(), 60);
    let words = one_line(&fault.masked_with(value).to_string(), 300);
    match fault.instance_path().as_str() {
        "" => words,
        path => format!("at {}: {words}", one_line(path, 100)),
    }
}
