//! The typed API. Everything that is done to a task, by a tool or by a program, goes through it.

mod error;
mod files;
mod launch;
mod limits;
mod manager;
mod retry;
mod steer;
mod subagents;
mod waits;

pub use error::{Limit, TaskError};
pub use launch::{NewTask, Plan};
pub use manager::{Held, TaskManager};
pub use steer::{Instruction, Sent};
pub use subagents::{Subagent, Subagents};

use crate::driver::Boards;

/// What all conversations share.
pub struct Supervisor {
    pub subagents: Subagents,
    pub boards: Boards,
    pub max_depth: u32,
    pub max_tasks: usize,
    pub max_failures: usize,
}
