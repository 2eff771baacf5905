//! Runs the tool calls of the model's last message side by side, saving each result as it comes.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use asyncagent_asgi_local::{GraphError, Note, Step};
use asyncagent_core::{Command, Content, Message, Role, ToolCall, Unanswered};
use futures::{
    FutureExt, StreamExt,
    stream::{self, FuturesUnordered},
};
use tracing::{Instrument, field::Empty};

use crate::{
    approval::{self, Verdict},
    consult::Halt,
    messaging::{self, ASK_PERSON, ASK_SUPERVISOR, TELL_SUPERVISOR},
    session::{Session, THINKING},
};

/// A call's result, with any note that must be saved in the same step.
type Done = (Command, Option<Note>);

/// `cut_off` says that a crash may have caught these calls under way.
pub async fn run(session: &mut Session<'_>, cut_off: bool) -> Result<(), Halt> {
    session.recall().await?;
    let (calls, yielded) = (session.conversation.pending_calls(), AtomicBool::new(false));
    if !calls.is_empty() {
        let done = run_all(session, &calls, cut_off, &yielded).await?;
        session.apply(done);
    }
    if yielded.into_inner() { Err(Halt::YieldToUser) } else { Ok(()) }
}

async fn run_all(
    view: &Session<'_>,
    calls: &[&ToolCall],
    cut_off: bool,
    yielded: &AtomicBool,
) -> Result<Command, GraphError> {
    let subagents = view.agent.subagents.as_ref();
    let own = calls
        .iter()
        .filter(|call| !subagents.is_some_and(|subagents| subagents.handles(&call.name)));
    let own: FuturesUnordered<_> = own.map(|call| one(view, call, cut_off).boxed()).collect();
    let user_wrote = async {
        // A task's queued follow-up is not a person waiting.
        if view.conversation.lineage.is_some() {
            std::future::pending::<()>().await;
        }
        view.run.followed().await;
        yielded.store(true, Ordering::Relaxed);
    };
    let end_wait = async {
        tokio::select! {
            biased;
            () = view.run.steer_queued() => {}
            () = user_wrote => {}
        }
    };
    let theirs = match subagents {
        Some(subagents) => subagents
            .tool_results(&view.conversation, end_wait)
            .map(|command| Ok((command, None)))
            .boxed(),
        None => stream::empty().boxed(),
    };

    let left = AtomicUsize::new(calls.len());
    let left = &left;
    let save = move |result: Result<Done, GraphError>| async move {
        let (command, note) = result?;
        let mut step = note.into_iter().fold(view.step(&command), Step::with_note);
        step.activity = (left.fetch_sub(1, Ordering::Relaxed) == 1).then(|| THINKING.into());
        view.run.save(step).await?;
        Ok::<_, GraphError>(command)
    };
    // The tools are polled while a result is saved, since one of them may be saving too.
    let mut saved = stream::select(own, theirs).map(save).buffer_unordered(calls.len() + 1).boxed();
    let save_all = async {
        let (mut done, mut question) = (Command::default(), None);
        while let Some(result) = saved.next().await {
            match result {
                Ok(command) => done.append(command),
                // The run pauses once the other calls are done, and asks the rest when it resumes.
                Err(asked) if asked.is_question() => question = question.or(Some(asked)),
                Err(error) => return Err(error),
            }
        }
        question.map_or(Ok(done), Err)
    };
    let waits = subagents
        .is_some_and(|subagents| calls.iter().any(|call| call.name == subagents.names().wait));
    if waits { view.run.idle(save_all).await } else { save_all.await }
}

/// Fails only to ask a question.
async fn one(session: &Session<'_>, call: &ToolCall, cut_off: bool) -> Result<Done, GraphError> {
    let (output, note) = match session.agent.messages_supervisor && call.name == TELL_SUPERVISOR {
        true => match messaging::tell(&session.run, call) {
            Ok(note) => (Ok(Some("Sent.".into())), Some(note)),
            Err(error) => (Err(error), None),
        },
        false => (output(session, call, cut_off).await, None),
    };
    let result = match output {
        Ok(Some(content)) => Message::tool(call, content),
        Ok(None) => Unanswered::Interrupted.result_for(call),
        Err(error) if error.is_question() => return Err(error),
        Err(error) => Message::tool_error(call, format!("Error: {error}")),
    };
    Ok((result.into(), note))
}

async fn output(
    session: &Session<'_>,
    call: &ToolCall,
    cut_off: bool,
) -> Result<Option<Content>, GraphError> {
    let (agent, run) = (session.agent, &session.run);
    // One answer is for one call, even if a later one looks the same.
    let caller = session.conversation.messages.iter().rfind(|message| message.role == Role::Ai);
    let which = format!(
        "{}/{}",
        caller.and_then(|message| message.id.as_deref()).unwrap_or_default(),
        call.id
    );

    if agent.asks && call.name == ASK_PERSON
        || agent.messages_supervisor && call.name == ASK_SUPERVISOR
    {
        return messaging::ask(run, call, &which).map(Some);
    }
    let Some(tool) = agent.tools.get(&call.name) else {
        return Err(format!(
            "There is no tool `{}`. Use only the tools that you were given.",
            call.name
        )
        .into());
    };
    if !call.args.is_object() {
        return Err("The arguments must be a JSON object.".into());
    }
    let verdict =
        if tool.needs_approval() { approval::ask(run, call, &which)? } else { Verdict::Allowed };
    let edited = match verdict {
        Verdict::Allowed => None,
        Verdict::Edited(args) => Some(args),
        Verdict::Answered(result) => return Ok(Some(result.into())),
    };
    if cut_off && !tool.is_safe_to_replay() {
        return Ok(None);
    }
    let span = tracing::info_span!(
        "tool",
        otel.name = format_args!("execute_tool {}", call.name),
        otel.status_code = Empty,
        gen_ai.operation.name = "execute_tool",
        gen_ai.tool.name = call.name,
        gen_ai.tool.call.id = call.id,
        "gen_ai.tool.type" = "function",
        "error.type" = Empty,
    );
    let output = tool
        .call(edited.as_ref().unwrap_or(&call.args).clone(), run.clone())
        .instrument(span.clone())
        .await;
    if output.as_ref().is_err_and(|error| !error.is_question()) {
        span.record("otel.status_code", "error").record("error.type", "tool_error");
    }
    match edited {
        Some(args) => approval::after_edit(&args, output).map(Some),
        None => output.map(Some),
    }
}
