//! The whole lifecycle with no key or network. Only the model is scripted.

use std::time::Duration;

use anyhow::{Result, bail};
use asyncagent_agent::{Agent, FnTool, ScriptedModel};
use asyncagent_asgi_local::{GraphError, NewRun, RunContext, Server};
use asyncagent_core::{AsyncSubAgent, Message, Role};
use asyncagent_middleware::{Middleware, is_notice};
use asyncagent_server::Api;
use serde_json::{Value, json};
use tokio::time::sleep;

use crate::{
    chat::View,
    serve::{Door, Listen},
    terminal::{say, stop_requested},
};

const START: &str =
    "Count the primes below a million, list some squares, and look for an odd perfect number.";
const ASK: &str = "How is the search going?";
const STEER: &str = "Make it cubes instead of squares, and give up the search.";
const PUBLISH: &str = "Publish the results.";

/// The pauses stand for a model's thinking, so that there is time to steer.
const STEP: Duration = Duration::from_millis(200);

async fn count_primes(run: RunContext) -> Result<String, GraphError> {
    const LIMIT: usize = 1_000_000;
    let mut composite = vec![false; LIMIT];
    for n in 2..=LIMIT.isqrt() {
        if !composite[n] {
            (n * n..LIMIT).step_by(n).for_each(|multiple| composite[multiple] = true);
        }
        if n % 100 == 0 {
            run.progress(format!("sieved up to {n}")).await?;
            sleep(STEP).await;
        }
    }
    Ok(format!(
        "There are {} primes below a million.",
        composite[2..].iter().filter(|composite| !**composite).count()
    ))
}

async fn list_powers(run: RunContext) -> Result<String, GraphError> {
    let (name, power) = if run.text().contains("cubes") { ("cubes", 3) } else { ("squares", 2) };
    let mut powers = Vec::new();
    for n in 1..=8_u32 {
        sleep(STEP).await;
        powers.push(n.pow(power).to_string());
    }
    Ok(format!("The first {name} are {}.", powers.join(", ")))
}

/// None is known, so this goes on until it is cancelled.
async fn seek_odd_perfect(run: RunContext) -> Result<String, GraphError> {
    let mut n = 1_u64;
    while (1..n).filter(|divisor| n.is_multiple_of(*divisor)).sum::<u64>() != n {
        if n % 500 == 1 {
            run.progress(format!("nothing below {n}")).await?;
            sleep(STEP).await;
        }
        n += 2;
    }
    Ok(format!("{n} is perfect."))
}

/// An agent whose one tool needs a person's approval. The tool does nothing.
fn publisher() -> Agent {
    let model = ScriptedModel::from_fn(|messages| match messages.last() {
        Some(last) if last.is_error() => Message::ai("You refused, so nothing was published."),
        Some(last) if last.role == Role::Tool => Message::ai(last.content.clone()),
        _ => Message::ai("The page is ready.")
            .with_call("publish", json!({"page": "primes-and-cubes"})),
    });
    let publish =
        FnTool::new("publish", "Publishes a page.", json!({"type": "object"}), |_, _| async {
            Ok("You approved. A real tool would have published it.")
        });
    Agent::new(model).with_tool(publish.needing_approval())
}

/// What a model would say next. Results and progress are read from the conversation.
fn script(messages: &[Message]) -> Message {
    let task = ScriptedModel::task;
    let start =
        |subagent, description| json!({"subagent_type": subagent, "description": description});
    let since_reply = || messages.iter().rev().take_while(|message| message.role != Role::Ai);
    let mut sentences = Vec::new();
    for message in since_reply() {
        let text = message.text();
        let sentence = match (&*text, message.name()) {
            (START, _) => {
                return Message::ai("")
                    .with_call(
                        "start_async_task",
                        start("counter", "Count the primes below a million."),
                    )
                    .with_call("start_async_task", start("lister", "List the first squares."))
                    .with_call("start_async_task", start("seeker", "Find an odd perfect number."));
            }
            (ASK, _) => {
                return Message::ai("").with_call("check_async_task", json!({"task_id": task(2)}));
            }
            (STEER, _) => {
                return Message::ai("")
                    .with_call(
                        "update_async_task",
                        json!({"task_id": task(1), "message": "List cubes instead."}),
                    )
                    .with_call("cancel_async_task", json!({"task_id": task(2)}));
            }
            (PUBLISH, _) => {
                return Message::ai("").with_call(
                    "start_async_task",
                    start("publisher", "Publish the primes and the cubes."),
                );
            }
            (_, Some("start_async_task")) => "That is running. We can keep talking.".into(),
            (_, Some("check_async_task")) => {
                let report: Value = serde_json::from_str(&text).unwrap_or_default();
                format!(
                    "Still searching: {}.",
                    report["activity"].as_str().unwrap_or("it has only just begun")
                )
            }
            (_, Some(_)) => "The list is on cubes now, and the search is stopped.".into(),
            _ if text.contains("<question>") => "The publisher needs your approval.".into(),
            _ if is_notice(message) => {
                let results = text
                    .split("<result>")
                    .skip(1)
                    .filter_map(|rest| rest.split("</result>").next());
                format!("A result is in. {}", results.collect::<Vec<_>>().join(" "))
            }
            _ => "I am scripted, and know only the demo's lines.".into(),
        };
        sentences.insert(0, sentence);
    }
    sentences.dedup();
    Message::ai(sentences.join(" "))
}

#[derive(clap::Args)]
pub struct Options {
    /// Also shows the tasks on a page, and leaves it open.
    #[arg(long)]
    serve: bool,
    #[command(flatten)]
    listen: Listen,
}

pub async fn run(Options { serve, listen }: Options) -> Result<()> {
    let door = if serve { Some(listen.bind(false).await?) } else { None };
    say(
        "The model in this demo is scripted. The engine, the tools and the workers are the real ones.",
    );
    let server = Server::start().await;
    server.register("counter", count_primes);
    server.register("lister", list_powers);
    server.register("seeker", seek_odd_perfect);
    server.register("publisher", publisher());
    let specs = [
        ("publisher", "Publishes pages."),
        ("counter", "Counts primes."),
        ("lister", "Lists powers."),
        ("seeker", "Looks for perfect numbers."),
    ];
    let specs = specs.map(|(name, description)| AsyncSubAgent::new(name, description, name));
    let subagents = Middleware::builder().subagents(specs).local(server.client()).build()?;
    server.register(
        "supervisor",
        Agent::new(ScriptedModel::from_fn(script)).with_subagents(subagents),
    );

    let url = door.as_ref().map(Door::url).transpose()?;
    let serving = door.map(|door| door.open(Api::new(server.clone())));
    url.iter().for_each(|url| say(&format!("Watch it at {url}")));

    let thread = server.create_thread(Default::default()).await?;
    let (mut view, mut changes) =
        (View::new(&server, &thread, std::sync::Arc::new(say), None), server.subscribe(&thread.id));
    for line in [START, ASK, STEER] {
        say(&format!("\n> {line}"));
        let run = server
            .create_run(&thread.id, NewRun::new("supervisor", [Message::human(line)]))
            .await?;
        if let Some(error) = &server.join(&thread.id, &run.id).await?.error {
            bail!("{error}");
        }
        view.catch_up().await?;
        sleep(STEP * 2).await;
    }
    say("\n(The user says nothing more. Each result wakes the supervisor.)");
    loop {
        let update = view.catch_up().await?;
        if let Some(error) = update.errors.first() {
            bail!("{error}");
        }
        if update.thread.current.is_none() && !update.thread.standby {
            break;
        }
        changes.activity().await;
    }
    if let Some((url, serving)) = url.zip(serving) {
        let stop = stop_requested()?;
        server.create_run(&thread.id, NewRun::new("supervisor", [Message::human(PUBLISH)])).await?;
        say(&format!("\nOne more task waits for your approval on the page. Ctrl-C leaves. {url}"));
        stop.await;
        server.shutdown().await;
        serving.await??;
    }
    server.shutdown().await;
    say("\nTo do this with a real model: asyncagent chat --model provider:name");
    Ok(())
}
