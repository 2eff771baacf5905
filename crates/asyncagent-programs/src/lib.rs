#![doc = include_str!("../README.md")]

mod command;
mod process_group;
mod program;

pub use command::CommandAgent;
pub use process_group::ProcessGroup;
pub use program::{Program, ProgramError};
