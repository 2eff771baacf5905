use std::{fmt, sync::Arc};

use serde::{Deserialize, Deserializer, Serialize, Serializer};

/// Where a run, or a task's latest run, stands.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Status {
    /// Accepted, and not started yet.
    Pending,
    /// At work.
    Running,
    /// Paused for an answer.
    Waiting,
    /// A status that we don't know, as the server wrote it. It is not terminal.
    Other(Arc<str>),
    /// Stopped on request.
    Cancelled,
    /// Stopped at its deadline.
    Timeout,
    /// Failed.
    Error,
    /// Finished.
    Success,
}

impl Status {
    /// Every status but [`Status::Other`].
    pub const KNOWN: [Self; 7] = [
        Self::Pending,
        Self::Running,
        Self::Waiting,
        Self::Success,
        Self::Error,
        Self::Cancelled,
        Self::Timeout,
    ];

    /// Reads a server's word for a status.
    ///
    /// `interrupted` is read as cancelled. A client that then finds an open question or a newer
    /// run says so in its [`Observation`](crate::Observation).
    pub fn from_wire(word: &str) -> Self {
        let is = |known: &str| word.trim().eq_ignore_ascii_case(known);
        if let Some(status) = Self::KNOWN.into_iter().find(|status| is(status.as_str())) {
            status
        } else if is("complete") || is("completed") {
            Self::Success
        } else if is("interrupted") || is("canceled") {
            Self::Cancelled
        } else {
            Self::Other(word.into())
        }
    }

    /// The word that models and saved state see.
    pub fn as_str(&self) -> &str {
        match self {
            Self::Pending => "pending",
            Self::Running => "running",
            Self::Waiting => "waiting",
            Self::Success => "success",
            Self::Error => "error",
            Self::Cancelled => "cancelled",
            Self::Timeout => "timeout",
            Self::Other(word) => word,
        }
    }

    /// Whether the run is over. Its task can still be given another run.
    pub fn is_terminal(&self) -> bool {
        matches!(self, Self::Success | Self::Error | Self::Cancelled | Self::Timeout)
    }

    /// Whether the run may still do something without a person's help.
    pub fn is_working(&self) -> bool {
        !self.is_terminal() && *self != Self::Waiting
    }
}

impl fmt::Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.as_str())
    }
}

impl Serialize for Status {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(self.as_str())
    }
}

impl<'de> Deserialize<'de> for Status {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        String::deserialize(deserializer).map(|word| Self::from_wire(&word))
    }
}
