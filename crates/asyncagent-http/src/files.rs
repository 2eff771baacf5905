//! The `files` of a LangGraph state, as deepagents and its predecessors keep them.

use asyncagent_core::File;
use serde_json::Value;

/// The files that differ from how they were in each of these earlier sets.
pub fn written(files: &Value, before: &[&Value]) -> Vec<File> {
    let read = |(name, file): (&String, &Value)| {
        let now = File::bytes_in_state(file)?;
        let is_old = before
            .iter()
            .any(|files| File::bytes_in_state(&files[name]).is_some_and(|then| then == now));
        (!is_old).then(|| File::new(name, now.len() as u64))
    };
    files.as_object().into_iter().flatten().filter_map(read).collect()
}
