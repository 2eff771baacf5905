#![doc = include_str!("../README.md")]

#[cfg(feature = "acp")]
mod acp;
mod command;
mod instructions;
#[cfg(unix)]
mod keeper;
#[cfg(feature = "langgraph")]
mod langgraph;
mod plain;
mod process;
mod program;
mod workspace;

#[cfg(feature = "acp")]
pub use acp::AcpAgent;
use asyncagent_asgi_local::open_files;
pub use command::CommandAgent;
#[cfg(unix)]
pub use keeper::init;
#[cfg(feature = "langgraph")]
pub use langgraph::{Project, ProjectError, PythonGraph};
pub use process::{Output, Pipes, Process, json_lines, last_words, log_tail};
pub use program::{Program, ProgramError};
pub use workspace::{GitError, InWorktree, Repository};

/// Does nothing here, where no program can be started.
#[cfg(not(unix))]
pub fn init() {}

const DEFAULT_CONCURRENCY: usize = 4;
const MAX_OUTPUT: usize = 32 << 20;
/// The file of a result that has the end of its program's standard error.
const STDERR_FILE: &str = "stderr.txt";

/// A run that waits for open files while it is `pending` is known not to have begun.
fn at_once(wanted: usize) -> usize {
    if wanted > open_files::programs_at_once() {
        open_files::warn("fewer programs run at once than `max_concurrent` allows");
    }
    wanted.min(open_files::programs_at_once())
}
