//! The task tools for an MCP host.

use anyhow::{Result, bail};
use asyncagent_core::Mode;
use asyncagent_mcp::TaskTools;

use crate::{agents, config::Config, deployment::Source, sharing, terminal};

#[derive(clap::Args)]
pub struct Options {
    /// The conversation. [default: one for each host and folder]
    #[arg(long, value_name = "ID", value_parser = clap::builder::NonEmptyStringValueParser::new())]
    thread: Option<String>,
    #[command(flatten)]
    source: Source,
}

pub async fn run(Options { thread, source }: Options) -> Result<()> {
    let config = Config::load(source.config_path(), None)?;
    let (forks, names): (Vec<_>, Vec<_>) = config
        .subagents
        .keys()
        .cloned()
        .partition(|name| config.subagents[name].mode == Mode::Fork);
    for name in forks {
        let problem = format!(
            "`{name}` is left out: mode `fork` needs the conversation, which MCP doesn't give. Use `isolated`"
        );
        terminal::warn(&config.mistake(&["subagents", &name, "mode"], problem).to_string());
    }
    if names.is_empty() {
        bail!(
            "there are no subagents to offer: add a `[subagents.NAME]` to {}",
            source.config_path().display()
        );
    }
    let stop = terminal::stop_requested()?;
    let server = source.open(Some(&config)).await?;
    let subagents = agents::middleware(&config, &names, &server)?;
    sharing::leave_work_to_serve(&source, &config, &server);
    agents::register(&config, &server).await?;

    let mut tools = TaskTools::new(server.clone(), subagents);
    if let Some(thread) = thread {
        tools = tools.with_thread(thread);
    }
    if source.is_durable() {
        tools = tools.with_locks_in(source.beside("hosts")?);
    }
    let outcome = tokio::select! {
        outcome = tools.serve_stdio() => outcome,
        () = stop => Ok(()),
    };
    server.shutdown().await;
    Ok(outcome?)
}
