//! The tools, one file each, and the notices. A reply is JSON, so that a subagent's text stays
//! inside its string.

mod args;
mod cancel;
mod check;
mod failures;
mod list;
mod markup;
mod names;
mod notices;
mod reply;
mod report;
mod room;
mod schema;
mod scope;
mod start;
mod turn;
mod update;
mod wait;

pub use names::Names;
pub use notices::{is_notice, is_roster, notices};
pub use report::TaskMetadata;
pub use schema::{guidance, specs};
pub use scope::Scope;
pub use turn::{Turn, Wanted};
