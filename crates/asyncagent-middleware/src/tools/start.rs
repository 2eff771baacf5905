use asyncagent_core::{ClientError, Uuid};

use super::{
    Scope,
    args::Args,
    failures,
    reply::{Failure, Reply},
    report::{Report, shorten},
};
use crate::{
    api::{Plan, TaskError},
    conversation::Attempt,
};

pub async fn run(
    scope: &Scope<'_>,
    args: &Args<'_>,
    key: Uuid,
    attempt: Attempt,
) -> Result<Reply, Failure> {
    let (mut plan, tasks) = (parse(scope, args, key)?, &scope.tasks);
    plan.failures_before = failures::answered(scope, &plan.subagent.spec.name)?;
    let earlier = match attempt {
        Attempt::First => Ok(None),
        _ => Box::pin(tasks.find_launch(&plan)).await,
    };
    let doubt = |error: ClientError| {
        (tasks.doubt_launch(&plan), Some(format!("the call was cut off, and {error}")))
    };
    let (view, cause) = match earlier {
        Ok(Some(view)) => (view, None),
        Err(ClientError::Unsupported(_)) if attempt == Attempt::Replay => {
            return Err(untraceable("the call was cut off, and its server can't look a run up"));
        }
        Err(ClientError::OutcomeUnknown { thread_id: None, cause }) => {
            return Err(untraceable(&cause));
        }
        Ok(None) | Err(ClientError::Unsupported(_)) => match tasks.launch(&plan).await {
            Ok(view) => (view, None),
            // The first try may still be on its way.
            Err(TaskError::Client(error @ ClientError::Unreachable(_)))
                if attempt == Attempt::Replay =>
            {
                doubt(error)
            }
            Err(TaskError::Client(ClientError::OutcomeUnknown { cause, .. })) => {
                return Err(untraceable(&cause));
            }
            Err(TaskError::Limit(limit)) => return Err(limit.into()),
            Err(error) => return Err(Failure::new(format!("The task was not started: {error}"))),
        },
        Err(error) => doubt(error),
    };
    let note = match (view.record.run_id(), cause.or(view.stale)) {
        (Some(_), _) if tasks.conversation().is_woken => {
            "Started. Its outcome will come to you; don't poll.".into()
        }
        (Some(_), _) => format!(
            "Started. Nothing wakes you when it ends: use {} for its outcome.",
            scope.names.wait
        ),
        (None, cause) => format!(
            "It is unknown whether it started ({}). Don't start it again: {}.",
            shorten(cause.as_deref().unwrap_or("its server has yet to say"), 300),
            scope.how_it_is_told()
        ),
    };
    let mut report = Report::named(scope.names, &view.record, view.record.latest());
    report.add("note", note);
    Ok(Reply::one(report, &view.record, view.record.latest()))
}

fn untraceable(cause: &str) -> Failure {
    Failure::new(format!(
        "The outcome of this launch is unknown ({cause}). The task may be running, and can't be tracked. \
         It was not sent again; start it again only if running it twice does no harm."
    ))
}

/// Notes the task of a launch that was cut off, if it may have reached its server.
pub async fn settle(scope: &Scope<'_>, args: &Args<'_>, key: Uuid) {
    if let Ok(plan) = parse(scope, args, key) {
        settle_plan(scope, &plan).await;
    }
}

pub async fn settle_plan(scope: &Scope<'_>, plan: &Plan<'_>) {
    match scope.tasks.find_launch(plan).await {
        Ok(_)
        | Err(ClientError::Unsupported(_) | ClientError::OutcomeUnknown { thread_id: None, .. }) => {
        }
        Err(_) => drop(scope.tasks.doubt_launch(plan)),
    }
}

fn parse<'a>(scope: &'a Scope<'_>, args: &'a Args<'_>, key: Uuid) -> Result<Plan<'a>, Failure> {
    let (description, subagents) =
        (args.text(&["description"])?, &scope.tasks.supervisor.subagents);
    let all = &subagents.all;
    let name = args.optional_text(&["subagent_type", "subagent_name"])?.map(str::trim);
    let chosen = match (name, &all[..]) {
        (None, [only]) => Some(only),
        (None, _) => None,
        (Some(name), _) => subagents
            .named(name)
            .or_else(|| all.iter().find(|known| known.spec.name.eq_ignore_ascii_case(name))),
    };
    let subagent = chosen.ok_or_else(|| {
        let names: Vec<_> = all.iter().map(|subagent| subagent.spec.name.as_str()).collect();
        let problem = name.map_or("`subagent_type` is needed".into(), |name| {
            format!("There is no subagent `{}`", shorten(name, 100))
        });
        Failure::new(format!("{problem}. Choose one of: {}.", names.join(", ")))
    })?;
    let mut plan = Plan::new(subagent, description, key);
    plan.input = subagent.accept(args.json("input")).map_err(|error| {
        Failure::new(format!("The task was not started: {error}. Correct `input`, and call again."))
    })?;
    Ok(plan)
}
