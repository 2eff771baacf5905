//! Ids are opaque text, because servers other than ours choose their own.

use std::{borrow::Borrow, fmt, sync::Arc};

use serde::{Deserialize, Serialize};
use uuid::Uuid;

/// A new UUID. Later ones sort later.
pub fn new_id() -> Uuid {
    #[cfg(feature = "simulation")]
    if let Some(id) = crate::simulation::next_id() {
        return id;
    }
    Uuid::now_v7()
}

macro_rules! id {
    ($(#[$doc:meta])* $name:ident) => {
        $(#[$doc])*
        #[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        #[serde(transparent)]
        pub struct $name(Arc<str>);

        impl $name {
            /// A new UUID. Later ones sort later, which keeps database indexes compact.
            pub fn generate() -> Self {
                new_id().into()
            }

            /// The id as text.
            pub fn as_str(&self) -> &str {
                &self.0
            }
        }

        impl From<Uuid> for $name {
            fn from(id: Uuid) -> Self {
                Self((*id.hyphenated().encode_lower(&mut Uuid::encode_buffer())).into())
            }
        }

        impl From<&str> for $name {
            fn from(id: &str) -> Self {
                Self(id.into())
            }
        }

        impl From<String> for $name {
            fn from(id: String) -> Self {
                Self(id.into())
            }
        }

        impl Borrow<str> for $name {
            fn borrow(&self) -> &str {
                &self.0
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.pad(&self.0)
            }
        }

        impl fmt::Debug for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                fmt::Debug::fmt(&self.0, f)
            }
        }
    };
}

id! {
    /// Names a task to its supervisor. It stays the same across updates.
    TaskId
}
id! {
    /// Names a conversation on a server.
    ThreadId
}
id! {
    /// Names one run of a graph on a thread.
    RunId
}

impl From<ThreadId> for TaskId {
    fn from(id: ThreadId) -> Self {
        Self(id.0)
    }
}

impl From<TaskId> for ThreadId {
    fn from(id: TaskId) -> Self {
        Self(id.0)
    }
}
