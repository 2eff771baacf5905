//! An agent's request for permission, as a question for a person.

use agent_client_protocol::v1::schema::{
    PermissionOption, PermissionOptionKind, RequestPermissionOutcome, SelectedPermissionOutcome,
    ToolCall, ToolCallContent,
};
use asyncagent_asgi_local::{GraphError, RunContext};
use asyncagent_core::{Approval, Decision};
use serde_json::{Value, json};
use similar::TextDiff;

use super::transcript::name_of;

/// What a person has refused.
pub struct Refusal {
    pub title: String,
    pub reason: Option<String>,
}

/// The edits among a call's content.
pub fn diffs(call: &ToolCall) -> String {
    let diff = |content: &ToolCallContent| {
        let ToolCallContent::Diff(edit) = content else { return None };
        let (old, path) =
            (edit.old_text.as_deref().unwrap_or_default(), edit.path.to_string_lossy());
        let diff = TextDiff::configure()
            .timeout(std::time::Duration::from_secs(1))
            .diff_lines(old, &edit.new_text);
        Some(diff.unified_diff().header(&path, &path).to_string())
    };
    call.content.iter().filter_map(diff).collect()
}

/// It has none of the agent's ids, so that the same request after a restart is the same question.
fn question(call: &ToolCall) -> Value {
    let input = call.raw_input.clone().unwrap_or_default();
    let command = match &input["command"] {
        Value::Array(words) => shlex::try_join(words.iter().filter_map(Value::as_str)).ok(),
        line => line.as_str().map(Into::into),
    };
    let folder = input["cwd"].as_str().or(input["workdir"].as_str());
    let diff = Some(diffs(call)).filter(|diff| !diff.is_empty());
    let (shown, args) = match (command, diff.or(input["diff"].as_str().map(Into::into))) {
        (_, Some(diff)) => (diff.clone(), json!({"diff": diff})),
        (Some(command), None) => {
            let place = folder.map(|folder| format!("\nin {folder}")).unwrap_or_default();
            (format!("$ {command}{place}"), json!({"command": command, "cwd": folder}))
        }
        (None, None) => (input.to_string(), input.clone()),
    };
    let name = name_of(call);
    json!({
        "question": format!("Allow this? (yes, no, or a reason to refuse)\n{}\n{}", call.title, shown.trim_end()),
        "action_requests": [{"name": name, "args": args}],
        "review_configs": [{"action_name": name, "allowed_decisions": ["approve", "reject"]}],
    })
}

/// Asks a person. A yes is for this call alone, wherever the agent offers that.
pub async fn ask(
    run: &RunContext,
    call: &ToolCall,
    options: &[PermissionOption],
) -> Result<(RequestPermissionOutcome, Option<Refusal>), GraphError> {
    use PermissionOptionKind::{AllowAlways, AllowOnce, RejectOnce};
    let offered = |kind| options.iter().find(|option| option.kind == kind);
    let mut question = question(call);
    if let Some(lasting) = offered(AllowAlways).filter(|_| offered(AllowOnce).is_none()) {
        let text = question["question"].as_str().unwrap_or_default();
        question["question"] =
            format!("{text}\nIts only yes is a lasting one: {}", lasting.name).into();
    }
    let approval = Approval::read(&question);
    let answer = run.ask_and_wait(question).await?;
    let refusal = |reason| Some(Refusal { title: call.title.clone(), reason });
    let (option, refusal) = match approval.and_then(|it| it.decide(&answer).ok()?.pop()) {
        Some(Decision::Approve {}) => (offered(AllowOnce).or(offered(AllowAlways)), None),
        Some(Decision::Reject { message }) => (offered(RejectOnce), refusal(message)),
        _ => (offered(RejectOnce), refusal(None)),
    };
    let outcome = option.map_or(RequestPermissionOutcome::Cancelled, |option| {
        RequestPermissionOutcome::Selected(SelectedPermissionOutcome::new(option.option_id.clone()))
    });
    Ok((outcome, refusal))
}
