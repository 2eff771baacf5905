//! How large what callers and graphs put on a thread or a run may be.

use asyncagent_core::{File, JsonMap, keep_ends};
use serde_json::Value;

use crate::{ServerError, Step};

/// Values are counted too, since a small one takes a hundred times its text in memory.
#[derive(Clone, Copy)]
pub struct Bound {
    what: &'static str,
    bytes: usize,
    values: usize,
}

pub const METADATA: Bound = Bound { what: "the metadata", bytes: 256 << 10, values: 10_000 };
pub const CONTEXT: Bound = Bound { what: "the run context", bytes: 4 << 20, values: 50_000 };

/// These two are on the record that each step rewrites.
const ACTIVITY: usize = 2_000;
const ERROR: usize = 8_000;

const FILE_NAME: usize = 1_024;

impl Bound {
    pub fn check(self, map: &JsonMap) -> Result<(), ServerError> {
        let Self { what, bytes, values } = self;
        { self }.spend_on_map(map).ok_or(ServerError::TooLarge { what, bytes, values })
    }

    fn spend_on_map(&mut self, map: &JsonMap) -> Option<()> {
        map.iter().try_for_each(|(key, value)| {
            self.bytes = self.bytes.checked_sub(key.len())?;
            self.spend(value)
        })
    }

    fn spend(&mut self, value: &Value) -> Option<()> {
        self.values = self.values.checked_sub(1)?;
        match value {
            Value::Object(map) => self.spend_on_map(map)?,
            Value::Array(items) => items.iter().try_for_each(|item| self.spend(item))?,
            Value::String(text) => self.bytes = self.bytes.checked_sub(text.len())?,
            _ => {}
        }
        Some(())
    }
}

pub fn check_files(step: &Step) -> Result<(), ServerError> {
    for (name, bytes) in &step.files {
        if !(1..=FILE_NAME).contains(&name.len()) || name.contains(char::is_control) {
            let why = format!(
                "a file's name must have 1 to {FILE_NAME} bytes, and no control characters"
            );
            return Err(ServerError::Unfit(why));
        }
        if bytes.len() > File::MAX_SIZE {
            let limit = File::MAX_SIZE >> 20;
            return Err(ServerError::Unfit(format!(
                "the file `{name}` is larger than the limit of {limit} MiB"
            )));
        }
    }
    Ok(())
}

pub fn activity(text: String) -> String {
    if text.len() > ACTIVITY { text[..text.floor_char_boundary(ACTIVITY)].into() } else { text }
}

pub fn error(text: String) -> String {
    keep_ends(&text, ERROR)
}
