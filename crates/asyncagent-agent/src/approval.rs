//! Asking a person before a tool runs.

use asyncagent_asgi_local::{GraphError, RunContext};
use asyncagent_core::{Approval, Content, Decision, ToolCall};
use serde_json::Value;

/// What a person has decided, unless they refused.
pub enum Verdict {
    Allowed,
    /// With the arguments to use.
    Edited(Value),
    /// The call isn't made, and this is its result.
    Answered(String),
}

/// A refusal is an error for the model. `which` tells the call from an equal one.
pub fn ask(run: &RunContext, call: &ToolCall, which: &str) -> Result<Verdict, GraphError> {
    let question = Approval::question(&call.name, &call.args, which);
    let approval = Approval::read(&question);
    let answer = run.ask(question)?;
    match approval.and_then(|approval| approval.decide(&answer).ok()?.pop()) {
        Some(Decision::Approve {}) => Ok(Verdict::Allowed),
        Some(Decision::Edit { edited_action }) => Ok(Verdict::Edited(edited_action.args.into())),
        Some(Decision::Respond { message }) => Ok(Verdict::Answered(message)),
        refusal => {
            let said = match refusal {
                Some(Decision::Reject { message: Some(reason) }) => reason,
                _ => "no".into(),
            };
            Err(format!("A person refused this call, so it was not made. They said: {said}").into())
        }
    }
}

/// The model's own message still has its arguments, so the result says what really ran.
pub fn after_edit(
    args: &Value,
    output: Result<Content, GraphError>,
) -> Result<Content, GraphError> {
    let edit = format!("A person changed the arguments, and the call was made with: {args}");
    match output {
        Ok(output) => {
            let attachments = output.attachments().cloned().collect();
            Ok(Content::with_attachments(format!("{edit}\n\n{}", output.text()), attachments))
        }
        Err(asked) if asked.is_question() => Err(asked),
        Err(error) => Err(format!("{error}\n\n{edit}").into()),
    }
}
