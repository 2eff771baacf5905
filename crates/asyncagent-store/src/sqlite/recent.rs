//! The threads that this process wrote last. A task's writes come close together, and each would
//! otherwise begin by reading and parsing what the one before it wrote.

use std::collections::HashMap;

use asyncagent_asgi_local::Thread;
use asyncagent_core::ThreadId;

use crate::parts::{Columns, Stored};

/// Each of two generations has at most this many threads, of at most this many bytes.
const GENERATION: usize = 1_024;
const LARGEST: usize = 4_096;

#[derive(Default)]
pub struct Recent {
    /// The file's revision as of which they are right.
    pub revision: Option<i64>,
    generations: [HashMap<ThreadId, (i64, Stored<Thread>)>; 2],
}

impl Recent {
    /// The thread with its row's number.
    pub fn get(&self, id: &ThreadId) -> Option<(i64, Stored<Thread>)> {
        self.generations.iter().find_map(|threads| threads.get(id)).cloned()
    }

    pub fn forget(&mut self, id: &ThreadId) {
        self.generations.iter_mut().for_each(|threads| _ = threads.remove(id));
    }

    pub fn keep(&mut self, n: i64, thread: Stored<Thread>, (json, parts): &Columns) {
        if json.len() > LARGEST || parts.is_some() {
            return self.forget(&thread.record.id);
        }
        if self.generations[0].len() == GENERATION {
            self.generations.swap(0, 1);
            self.generations[0].clear();
        }
        self.generations[0].insert(thread.record.id.clone(), (n, thread));
    }
}
