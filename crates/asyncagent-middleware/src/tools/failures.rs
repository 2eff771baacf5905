//! Ends the loop in which a model answers each failure of a subagent by trying it again.
//!
//! Each run's record says how many failures in a row led to it, so the count outlasts compaction,
//! and tasks that fail side by side don't add up.

use asyncagent_core::{Message, Role};

use super::{Scope, is_notice, is_roster, report::raw_metadata};
use crate::api::Limit;

/// How many messages back a failure may have been told, for a call to count as its answer.
const REACH: usize = 32;

/// What one message says of a subagent.
enum Word {
    Nothing,
    /// It has succeeded, or the user has spoken.
    StartOver,
    /// With the fewest failures that led to any of those that it tells of.
    Failed(usize),
}

fn word(scope: &Scope<'_>, message: &Message, subagent: &str) -> Word {
    let tells_outcomes = match message.role {
        Role::Human if !is_notice(message) && !message.is_aside() => return Word::StartOver,
        Role::Human => !is_roster(message),
        Role::Tool => {
            message.name().is_some_and(|name| name == scope.names.check || name == scope.names.wait)
        }
        _ => false,
    };
    if !tells_outcomes {
        return Word::Nothing;
    }
    let mut fewest = None;
    for task in raw_metadata(message).filter(|task| task["subagent"] == subagent) {
        match task["status"].as_str().unwrap_or_default() {
            "success" => return Word::StartOver,
            "error" | "timeout" => {
                let before = task["failures_before"].as_u64().unwrap_or(0) as usize;
                fewest = Some(before.min(fewest.unwrap_or(before)));
            }
            _ => {}
        }
    }
    fewest.map_or(Word::Nothing, Word::Failed)
}

/// How many failures in a row a call on this subagent answers, unless that is too many.
pub fn answered(scope: &Scope<'_>, subagent: &str) -> Result<usize, Limit> {
    let (mut on_record, mut in_view) = (0, 0);
    for (distance, message) in scope.tasks.conversation().messages.iter().rev().enumerate() {
        let ends_a_turn = message.role == Role::Ai && message.tool_calls.is_empty();
        if on_record == 0 && (ends_a_turn || distance > REACH) {
            break;
        }
        match word(scope, message, subagent) {
            Word::Nothing => continue,
            Word::StartOver => on_record = in_view,
            Word::Failed(before) => {
                on_record = if in_view == 0 { before + 1 } else { on_record };
                in_view += 1;
            }
        }
        if in_view == on_record {
            break;
        }
    }
    match scope.tasks.supervisor.max_failures {
        limit if on_record > limit => Err(Limit::MaxFailures { subagent: subagent.into(), limit }),
        _ => Ok(on_record),
    }
}
