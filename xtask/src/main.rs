//! The project's chores. `cargo xtask --help` lists them.

mod install;
mod lint;
mod package;
mod peers;

use std::path::Path;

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
    /// Packages every crate, and installs and imports them from outside the checkout.
    Package,
    /// Runs the benchmarks.
    Bench {
        /// Only the groups whose names contain this.
        filter: Option<String>,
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
            let test = ["test", "--locked", "--all-features", "--no-fail-fast"];
            cmd!(sh, "cargo {test...} --no-run").run()?;
            let _peers = peers::start(&sh)?;
            cmd!(sh, "cargo {test...} -- --include-ignored {filter...}").run()?;
        }
        Task::Package => package::run(&sh)?,
        Task::Lint => lint::run(&sh)?,
        Task::Bench { filter } => {
            let bench = ["bench", "--locked", "-p", "asyncagent", "--bench", "speed"];
            cmd!(sh, "cargo {bench...} --no-run").run()?;
            let needs_peers = filter.as_ref().is_none_or(|filter| "http postgres".contains(filter));
            let _peers = needs_peers.then(|| peers::start(&sh)).transpose()?;
            cmd!(sh, "cargo {bench...} -- {filter...}").run()?;
        }
        Task::WithPeers { command } => {
            let _peers = peers::start(&sh)?;
            sh.cmd(&command[0]).args(&command[1..]).run()?;
        }
    }
    Ok(())
}
