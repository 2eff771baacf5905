//! The life of a run, as its supervisor sees it.
//!
//! ```text
//!   Queued ──► Sending ──► Live ──► Stopping, Overdue ──► Ended ◄── Unread
//!     ▲           │         ▲
//!     └─────── InDoubt ─────┘       A run can end in any phase.
//!                 │
//!            Untraceable
//! ```

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    /// Certainly not sent. It waits for its turn, or for its server to come back.
    Queued,
    /// Its request is out.
    Sending,
    /// Perhaps sent, so it is looked up before anything else is done.
    InDoubt,
    /// Perhaps sent, to a server that can't look it up.
    Untraceable,
    /// Its server has it: pending, at work, or waiting for a person.
    Live,
    /// It was cancelled, and hasn't been seen to stop.
    Stopping,
    /// It passed its timeout, and hasn't been seen to stop.
    Overdue,
    /// Over, with an outcome that is still to be fetched.
    Unread,
    /// Over, with its outcome in hand.
    Ended,
    /// Its first try failed. Its caller has the error, and the task's record doesn't have it.
    Refused,
}

/// What can happen to a run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Input {
    /// Its turn has come.
    Send,
    /// The server has it, by its reply or by a lookup.
    Accepted,
    /// The request had no effect, and may work later.
    Bounced,
    /// The request got no reply.
    Lost,
    /// The first try failed for good.
    Rejected,
    /// It is certain that the server doesn't have it.
    Absent,
    /// The server can't look runs up.
    NoLookup,
    Cancel,
    Deadline,
    /// It waits for an answer, and so was no longer at work at its deadline.
    Asked,
    /// Another copy of the conversation saw it end.
    EndedElsewhere,
    End,
}

impl Phase {
    /// The one table of transitions. Any other input leaves the phase as it is.
    pub fn after(self, input: Input) -> Self {
        use {Input::*, Phase::*};
        match (self, input) {
            (Ended | Refused, _) => self,
            (_, End) => Ended,
            (Queued, Send) => Sending,
            (Sending, Bounced) => Queued,
            (Sending, Lost) => InDoubt,
            (InDoubt, NoLookup) => Untraceable,
            (InDoubt | Untraceable, Absent) => Queued,
            (Queued | Sending | InDoubt | Untraceable, Accepted) => Live,
            (Queued | Sending | InDoubt | Untraceable, Rejected) => Refused,
            (Live, Deadline) => Overdue,
            (Overdue, Asked) => Live,
            (Live | Overdue, Cancel) => Stopping,
            (_, EndedElsewhere) => Unread,
            _ => self,
        }
    }

    /// Whether no server is known to have it.
    pub fn is_unconfirmed(self) -> bool {
        matches!(self, Self::Queued | Self::Sending | Self::InDoubt | Self::Untraceable)
    }

    /// Whether its server has something to tell of it.
    pub fn is_watched(self) -> bool {
        matches!(self, Self::Live | Self::Stopping | Self::Overdue | Self::Unread)
    }

    pub fn is_over(self) -> bool {
        matches!(self, Self::Ended | Self::Refused)
    }
}
