//! The `asyncagent` command.

mod agents;
mod chat;
mod config;
mod demo;
mod deployment;
mod mcp;
mod serve;
mod sharing;
mod task;
mod telemetry;
mod terminal;

use std::{fs, io::Write, path::PathBuf, process::ExitCode, time::Duration};

use anyhow::{Context, Result};
use clap::{CommandFactory, Parser};
use deployment::Source;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// Background subagents for LLM agents.
#[derive(Parser)]
#[command(name = "asyncagent", version)]
enum Command {
    /// Shows a supervisor starting, steering, cancelling and collecting tasks. Needs no key.
    Demo(demo::Options),
    /// Talks to a supervisor.
    Chat(chat::Options),
    /// Serves the configured agents to LangGraph and Agent Protocol clients.
    Serve(serve::Options),
    /// Gives an MCP host the task tools, on standard input and output.
    Mcp(mcp::Options),
    /// Starts and follows tasks on a server.
    Task(task::Options),
    /// Prints a shell's completions.
    Completions { shell: clap_complete::Shell },
    /// Writes a commented configuration.
    Init {
        /// Where to write it.
        #[arg(long, value_name = "FILE", default_value = config::DEFAULT_FILE)]
        config: PathBuf,
    },
    /// Works on whole stores.
    #[command(subcommand)]
    Store(StoreCommand),
    /// Deletes the threads that have been at rest for some time.
    Prune {
        /// How long, such as `30d`.
        #[arg(long, value_name = "AGE", value_parser = humantime::parse_duration)]
        older_than: Duration,
        #[command(flatten)]
        source: Source,
    },
}

#[derive(clap::Subcommand)]
enum StoreCommand {
    /// Copies everything from a SQLite file that is not in use to PostgreSQL.
    Copy {
        /// The file.
        from: PathBuf,
        /// The postgresql:// URL.
        to: PathBuf,
    },
}

async fn run(command: Command) -> Result<ExitCode> {
    match command {
        Command::Demo(options) => demo::run(options).await?,
        Command::Chat(options) => return chat::run(options).await,
        Command::Serve(options) => serve::run(options).await?,
        Command::Mcp(options) => mcp::run(options).await?,
        Command::Task(options) => return Ok(task::run(options).await),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Command::command(), "asyncagent", &mut script);
            terminal::say(&String::from_utf8(script)?);
        }
        Command::Init { config } => {
            let name = config.display();
            let mut file =
                fs::File::create_new(&config).with_context(|| format!("{name} was not written"))?;
            file.write_all(config::TEMPLATE.as_bytes())?;
            terminal::say(&format!(
                "Wrote {name}. Choose a model in it, then run `asyncagent chat`."
            ));
        }
        Command::Store(StoreCommand::Copy { from, to }) => {
            terminal::say(&format!(
                "Threads copied: {}",
                deployment::copy_store(&from, &to).await?
            ));
        }
        Command::Prune { older_than, source } => {
            let server = source.open(None).await?;
            let deleted = server.prune(older_than).await;
            server.shutdown().await;
            terminal::say(&format!("Threads deleted: {}", deleted?));
        }
    }
    Ok(ExitCode::SUCCESS)
}

fn main() -> ExitCode {
    asyncagent_programs::init();
    let command = Command::parse();
    // Each model call, and each client that waits or streams, holds a connection.
    let _ = rlimit::increase_nofile_limit(65_536);
    let outcome = telemetry::start(matches!(command, Command::Chat(_))).and_then(|()| {
        let runtime = tokio::runtime::Runtime::new()?;
        let outcome = runtime.block_on(run(command));
        runtime.shutdown_background();
        outcome
    });
    telemetry::finish();
    outcome.unwrap_or_else(|error| {
        terminal::warn(&format!("error: {error:#}"));
        ExitCode::FAILURE
    })
}
