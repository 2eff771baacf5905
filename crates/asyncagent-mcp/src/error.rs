use asyncagent_programs::ProgramError;

/// An MCP server can't be used. The text shows neither its URL nor its headers.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum McpError {
    /// A setting is wrong.
    #[error("`{name}`: {problem}")]
    Setting {
        /// The setting's name.
        name: &'static str,
        /// What is wrong, and what to do.
        problem: String,
    },
    /// Its program couldn't be started.
    #[error(transparent)]
    Start(#[from] ProgramError),
    /// It didn't answer, or answered with an error.
    #[error("{0}")]
    Failed(String),
}
