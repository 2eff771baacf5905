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
    /// A launch's input doesn't fit its subagent's `input_schema`, or can't be an input at all.
    #[error("the input is not valid: {0}")]
    BadInput(String),
    /// The answer can't be right, and wasn't sent. The question stays open.
    #[error("the answer was not sent: {0}")]
    BadAnswer(String),
    /// The result has no data, or none of the type that was asked for.
    #[error("the result's data can't be read: {0}")]
    BadData(String),
    /// The result has no such file, or the file can't be saved.
    #[error("the file `{name}` {problem}")]
    File {
        /// Its name.
        name: String,
        /// What is wrong.
        problem: String,
    },
    /// The task has nothing to retry.
    #[error(
        "only a task that failed, timed out or was cancelled can be run again, and its status is {0}"
    )]
    NotFailed(Status),
    /// The task must start over, and its record lacks some of its instructions.
    #[error("it has to start over, and not all its instructions are known here: start a new task")]
    InstructionsLost,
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
    /// The middleware's `max_failures`. Only a model's calls meet it.
    #[error(
        "`{subagent}` has failed again after {limit} further tries in a row (the limit `max_failures`)"
    )]
    MaxFailures {
        /// The subagent's name.
        subagent: String,
        /// The limit.
        limit: usize,
    },
}
