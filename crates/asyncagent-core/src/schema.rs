use std::sync::Arc;

use serde_json::Value;

use crate::one_line;

/// How many of a value's faults are named.
const SHOWN: usize = 8;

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
        if !schema.is_object() {
            return Err(SchemaError("a JSON Schema must be an object".into()));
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
