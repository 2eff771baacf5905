#![doc = include_str!("../README.md")]

mod convert;
mod graph;
mod tasks;

pub use graph::RigGraph;
pub use tasks::{Saved, Tasks};
