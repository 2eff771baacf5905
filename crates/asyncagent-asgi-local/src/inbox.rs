//! What a thread is sent besides its runs' input. It is only ever appended to, like its messages.

use asyncagent_core::Uuid;
use serde::{Deserialize, Serialize};
use serde_json::Value;

/// An entry of a thread's inbox.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
#[non_exhaustive]
pub enum Letter {
    /// The answer to a question.
    Answer {
        /// A digest of the question, which the run that asked has whole.
        question: Uuid,
        /// The answer.
        value: Value,
    },
}

impl Letter {
    pub(crate) fn answer(question: &Value, value: Value) -> Self {
        Self::Answer { question: digest(question), value }
    }
}

/// The same for equal values. It is stored, so the way to make it never changes.
pub fn digest(question: &Value) -> Uuid {
    let mut question = question.clone();
    question.sort_all_objects();
    Uuid::new_v5(&Uuid::nil(), question.to_string().as_bytes())
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_stored_digest_stays_the_same() {
        let digest = super::digest(&serde_json::json!({"b": [1], "a": "é"}));
        assert_eq!(digest.to_string(), "2f7f0df9-0fef-504a-b025-f4c1c1d45194");
    }
}
