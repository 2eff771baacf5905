//! The notes of one run that its supervisor's model may not have heard.

use std::{collections::VecDeque, sync::Arc};

/// Clones share the texts.
#[derive(Clone, Debug)]
pub struct Notes {
    /// The number of the first that is held.
    first: usize,
    texts: Option<Arc<VecDeque<Arc<str>>>>,
}

impl Notes {
    pub fn starting_at(first: usize) -> Self {
        Self { first, texts: None }
    }

    pub fn is_empty(&self) -> bool {
        self.end() == self.first
    }

    /// The number of the next one to fetch.
    pub fn end(&self) -> usize {
        self.first + self.texts.as_ref().map_or(0, |texts| texts.len())
    }

    /// Takes those of the notes from number `from` on that follow the ones it holds.
    pub fn extend(&mut self, from: usize, texts: impl IntoIterator<Item = Arc<str>>) {
        if let Some(known) = self.end().checked_sub(from) {
            Arc::make_mut(self.texts.get_or_insert_default()).extend(texts.into_iter().skip(known));
        }
    }

    /// Lets go of those before number `heard`. Returns false if it lacks the ones that follow.
    pub fn start_at(&mut self, heard: usize) -> bool {
        let is_held = heard >= self.first;
        if !is_held || heard >= self.end() {
            self.texts = None;
        } else if let Some(texts) = self.texts.as_mut().filter(|_| heard > self.first) {
            Arc::make_mut(texts).drain(..heard - self.first);
        }
        self.first = heard;
        is_held
    }

    /// The notes from number `heard` on, if it holds that one.
    pub fn after(&self, heard: usize) -> impl Iterator<Item = &Arc<str>> {
        let held = self.texts.as_ref().zip(heard.checked_sub(self.first));
        held.into_iter().flat_map(|(texts, skip)| texts.range(skip.min(texts.len())..))
    }
}
