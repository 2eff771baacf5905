//! An agent's request for permission, as a question for a person.

use std::path::Path;

use agent_client_protocol::v1::schema::{
    PermissionOption, PermissionOptionKind, RequestPermissionOutcome, SelectedPermissionOutcome,
    ToolCall, ToolCallContent,
};
use asyncagent_asgi_local::{GraphError, RunContext};
use asyncagent_core::{Approval, Decision};
use serde_json::{Value, json};
use similar::TextDiff;

use super::transcript::{args_of, name_of};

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
fn question(call: &ToolCall, folder: &Path) -> Value {
    let (mut args, diff) = (args_of(call), Some(diffs(call)).filter(|diff| !diff.is_empty()));
    let diff = diff.or_else(|| Some(call.raw_input.as_ref()?["diff"].as_str()?.into()));
    let shown = match (args["command"].as_str(), &diff) {
        (_, Some(diff)) => diff.clone(),
        (Some(command), None) => {
            let elsewhere = args["cwd"].as_str().filter(|cwd| Path::new(cwd) != folder);
            format!("$ {command}{}", elsewhere.map(|cwd| format!("\nin {cwd}")).unwrap_or_default())
        }
        (None, None) => args.to_string(),
    };
    diff.into_iter().for_each(|diff| args = json!({"diff": diff}));
    let title =
        if shown.contains(&call.title) { String::new() } else { format!("{}\n", call.title) };
    let name = name_of(call);
    json!({
        "question": format!("Allow this? (yes, no, or a reason to refuse)\n{title}{}", shown.trim_end()),
        "action_requests": [{"name": name, "args": args}],
        "review_configs": [{"action_name": name, "allowed_decisions": ["approve", "reject"]}],
    })
}

/// Asks a person. A yes is for this call alone, wherever the agent offers that.
pub async fn ask(
    run: &RunContext,
    folder: &Path,
    call: &ToolCall,
    options: &[PermissionOption],
) -> Result<(RequestPermissionOutcome, Option<Refusal>), GraphError> {
    use PermissionOptionKind::{AllowAlways, AllowOnce, RejectOnce};
    let offered = |kind| options.iter().find(|option| option.kind == kind);
    let mut question = question(call, folder);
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
