use asyncagent_core::{ClientError, Question, Status};

/// Something that was asked of a task couldn't be done.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[non_exhaustive]
pub enum TaskError {
    /// The conversation has no such task.
    #[error("this conversation has no task `{0}`")]
    Unknown(String),
    /// The middleware has no subagent of this name.
    #[error("there is no subagent `{0}`")]
    NoSubagent(String),
    /// A task's or an update's text is blank.
    #[error("the text is empty")]
    EmptyText,
    /// A limit forbids one more live task.
    #[error(transparent)]
    Limit(#[from] Limit),
    /// The task has no open question.
    #[error("the task isn't waiting for an answer: it is {0}")]
    NotWaiting(Status),
    /// The answer is for a question that is closed. This one is open.
    #[error("that is not the open question, and the task now asks: {}", .0.text())]
    OtherQuestion(Box<Question>),
    /// The task has no result until a person answers this.
    #[error("the task is waiting for an answer to: {}", .0.text())]
    Waiting(Box<Question>),
    /// The task ended without a result.
    #[error("the task ended as {status}{}", .error.as_ref().map(|error| format!(": {error}")).unwrap_or_default())]
    Failed {
        /// How it ended.
        status: Status,
        /// Why, if its server says.
        error: Option<String>,
    },
    /// The task may still be running. It stays tracked, and the cancel is sent again.
    #[error("the stop is unconfirmed: {0}")]
    Unconfirmed(#[source] ClientError),
    /// Its server failed or refused.
    #[error(transparent)]
    Client(#[from] ClientError),
}

/// A limit on tasks that has been reached.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Limit {
    /// A subagent's `max_running`.
    #[error("`{subagent}` is at its limit `max_running` of {limit} live tasks")]
    MaxRunning {
        /// The subagent's name.
        subagent: String,
        /// Its limit.
        limit: usize,
    },
    /// The middleware's `max_tasks`.
    #[error("the limit `max_tasks` of {0} live tasks is reached")]
    MaxTasks(usize),
    /// The middleware's `max_depth`.
    #[error("tasks may nest only {0} deep (the limit `max_depth`)")]
    MaxDepth(u32),
}
