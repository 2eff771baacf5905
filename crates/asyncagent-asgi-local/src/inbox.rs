//! What passes between a thread and those it works for, besides its runs' input and results.
//! It is only ever appended to, like its messages.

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
    /// What a run told its supervisor.
    Note {
        /// The note.
        text: String,
    },
}

impl Letter {
    pub(crate) fn answer(question: &Value, value: Value) -> Self {
        Self::Answer { question: digest(question), value }
    }

    pub(crate) fn into_note(self) -> Option<String> {
        match self {
            Self::Note { text } => Some(text),
            Self::Answer { .. } => None,
        }
    }
}

/// The same for equal values. It is stored, so the way to make it never changes.
pub fn digest(question: &Value) -> Uuid {
    let mut question = question.clone();
    // In a relayed question these only repeat its text, and one of format 1 lacks them.
    if let Some(fields) = question.as_object_mut().filter(|it| it.contains_key("asked_by_task")) {
        fields.retain(|key, _| !matches!(key.as_str(), "action_requests" | "review_configs"));
    }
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
