//! JSON Schemas in the configuration: a table, JSON text, or the name of a file.

use anyhow::Result;
use asyncagent_core::Schema;
use serde_json::Value;

use super::Config;
use crate::terminal::parse_json;

impl Config {
    /// The schema that is given at these keys.
    pub fn schema(&self, keys: [&str; 3], given: &Value) -> Result<Schema> {
        let mistake = |problem: String| self.mistake(&keys, format!("`{}`: {problem}", keys[2]));
        let json = match given.as_str() {
            None => given.clone(),
            Some(text) if text.trim_start().starts_with('{') => {
                parse_json(text.as_bytes()).map_err(mistake)?
            }
            Some(name) => {
                let path = self.folder().join(name);
                let bytes =
                    std::fs::read(&path).map_err(|error| format!("it can't be read ({error})"));
                let json = bytes.and_then(|bytes| parse_json(&bytes));
                json.map_err(|problem| mistake(format!("{}: {problem}", path.display())))?
            }
        };
        Schema::new(json).map_err(|error| mistake(error.to_string()))
    }

    /// Puts each subagent's schema in place of any text or name that stands for it.
    pub(super) fn read_input_schemas(&mut self) -> Result<()> {
        let mut subagents = self.subagents.clone();
        for (name, spec) in &mut subagents {
            if let Some(given) = &mut spec.input_schema {
                *given = self.schema(["subagents", name, "input_schema"], given)?.json().clone();
            }
        }
        self.subagents = subagents;
        Ok(())
    }
}
