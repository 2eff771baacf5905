//! What a program is told of its task.

use std::fmt::Write;

use asyncagent_core::{Message, Role};
use serde_json::json;

/// For a program that remembers nothing: every instruction, after whatever it said before.
pub fn with_history(messages: &[Message]) -> String {
    let is_ours = |message: &Message| message.role != Role::Human;
    let new = messages.iter().rposition(is_ours).map_or(0, |place| place + 1);
    let mut text = String::new();
    if new > 0 {
        text.push_str("The conversation so far, one JSON message a line:\n");
        for message in &messages[..new] {
            let line = json!({"role": message.role.as_role(), "content": spelled_out(message)});
            let _ = writeln!(text, "{line}");
        }
        text.push_str("\nYour task now:\n");
    }
    text + &alone(&messages[new..])
}

/// Only the instructions among these messages.
pub fn alone(messages: &[Message]) -> String {
    let instructions = messages.iter().filter(|message| message.role == Role::Human);
    instructions.map(spelled_out).collect::<Vec<_>>().join("\n\n")
}

fn spelled_out(message: &Message) -> String {
    let mut message = message.clone();
    message.spell_out_input();
    message.text().into_owned()
}
