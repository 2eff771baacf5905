//! What stores index of a thread's metadata, so that a search by a user's own key needn't read
//! every thread.

use asyncagent_core::{JsonMap, Launch, Lineage, Uuid};

/// Keys that nearly every thread has, or that aren't stored. The parent has an index of its own.
const UNTAGGED: [&str; 7] = [
    Lineage::PARENT,
    Lineage::ROOT,
    Lineage::DEPTH,
    Lineage::SUBAGENT,
    Launch::DESCRIPTION,
    "graph_id",
    "assistant_id",
];

/// A number for each top-level key with a plain value. A thread that matches a search has all of
/// the search's tags. They are stored, so the way to make them never changes.
pub fn tags(metadata: &JsonMap) -> Vec<i64> {
    let tagged = metadata.iter().filter(|(key, value)| {
        !value.is_object() && !value.is_array() && !UNTAGGED.contains(&key.as_str())
    });
    let tag = |(key, value)| {
        Uuid::new_v5(&Uuid::nil(), format!("{key}={value}").as_bytes()).as_u64_pair().0 as i64
    };
    let mut tags: Vec<_> = tagged.map(tag).collect();
    tags.sort_unstable();
    tags.dedup();
    tags
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_stored_tag_stays_the_same() {
        let metadata = serde_json::json!({"user": "ann", "task_depth": 1, "list": [1]});
        assert_eq!(super::tags(metadata.as_object().unwrap()), [2716233491376461924]);
    }
}
