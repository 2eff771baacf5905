//! The project's chores. `cargo xtask --help` lists them.

mod guards;
mod guides;
mod install;
mod lint;
mod package;
mod peers;

use std::{path::Path, time::Instant};

use anyhow::Result;
use clap::Parser;
use xshell::{Shell, cmd};

#[derive(Parser)]
enum Task {
    /// Runs every test, installing and starting the real servers and SDKs that some need.
    Test {
        /// Only the tests whose names contain this.
        filter: Option<String>,
    },
    /// Checks formatting, lints, docs, feature combinations and the boundaries between crates.
    Lint,
    /// Takes each guard out of a copy of the code, and expects the simulation to fail.
    Guards,
    /// Packages every crate, and installs and imports them from outside the checkout.
    Package,
    /// Builds and runs the manual's whole examples, outside the workspace.
    Guides,
    /// Runs the benchmarks.
    Bench {
        /// Only this group. By default, all but `soak` and `build`.
        #[arg(value_parser = ["http", "python", "a2a", "restate", "agents", "tools", "interfaces", "large", "exchanges", "workspaces", "crowds", "stored", "soak", "build"])]
        group: Option<String>,
    },
    /// Runs a command with the real servers up, and their addresses in its environment.
    WithPeers {
        #[arg(required = true, trailing_var_arg = true)]
        command: Vec<String>,
    },
}

fn main() -> Result<()> {
    let sh = Shell::new()?;
    sh.change_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join(".."));
    match Task::parse() {
        Task::Test { filter } => {
            let is_whole = filter.is_none();
            let test = ["test", "--locked", "--all-features", "--no-fail-fast"];
            cmd!(sh, "cargo {test...} --no-run").run()?;
            let _peers = peers::start(&sh)?;
            cmd!(sh, "cargo {test...} -- --include-ignored {filter...}").run()?;
            if is_whole {
                guides::run(&sh)?;
            }
        }
        Task::Guides => guides::run(&sh)?,
        Task::Package => package::run(&sh)?,
        Task::Guards => guards::run(&sh)?,
        Task::Lint => lint::run(&sh)?,
        Task::Bench { group } if group.as_deref() == Some("build") => time_builds(&sh)?,
        Task::Bench { group } => {
            let bench = ["bench", "--locked", "-p", "asyncagent", "--bench", "speed"];
            cmd!(sh, "cargo {bench...} --no-run").run()?;
            let (_database, (restate, node)) =
                (peers::start_database(&sh)?, install::restate(&sh)?);
            sh.set_var("INTEROP_RESTATE", restate);
            sh.set_var("INTEROP_RESTATE_NODE", node);
            cmd!(sh, "cargo {bench...} -- {group...}").run()?;
        }
        Task::WithPeers { command } => {
            let _peers = peers::start(&sh)?;
            sh.cmd(&command[0]).args(&command[1..]).run()?;
        }
    }
    Ok(())
}

/// Times what a new user waits for, each from an empty target folder.
fn time_builds(sh: &Shell) -> Result<()> {
    let local = "-p asyncagent-middleware --no-default-features --features local";
    for what in ["--bin asyncagent", "-p asyncagent-middleware", local] {
        let (target, began) =
            (tempfile::tempdir_in(sh.current_dir().join("target"))?, Instant::now());
        let build = cmd!(sh, "cargo build --locked --quiet").args(what.split(' '));
        build.env("CARGO_TARGET_DIR", target.path()).quiet().run()?;
        println!("| `cargo build {what}` | {:.0?} |", began.elapsed());
    }
    Ok(())
}
