//! What a server said of a run, with its result as text that can be read from any character, at the cost of that page alone.

use std::sync::{Arc, OnceLock};

use asyncagent_core::{Attachment, Content, Observation};
use serde_json::Value;

/// The characters between two marks.
const STRIDE: usize = 4_096;

/// An observation, which it dereferences to.
#[derive(Debug)]
pub struct Seen {
    pub observation: Observation,
    pages: OnceLock<Pages>,
}

impl Seen {
    pub fn new(observation: Observation) -> Arc<Self> {
        Arc::new(Self { observation, pages: OnceLock::new() })
    }

    pub fn pages(&self) -> Option<&Pages> {
        self.result.as_ref().map(|result| self.pages.get_or_init(|| Pages::new(result)))
    }
}

impl std::ops::Deref for Seen {
    type Target = Observation;

    fn deref(&self) -> &Observation {
        &self.observation
    }
}

#[derive(Debug)]
pub struct Pages {
    text: Arc<str>,
    /// The byte at which each stride after the first begins.
    marks: Vec<usize>,
    pub characters: usize,
    pub media: Vec<Value>,
}

/// At most `limit` characters, and whether that cut anything.
pub fn prefix(text: &str, limit: usize) -> (&str, bool) {
    let mut rest = text.chars();
    if text.len() > limit
        && (limit == 0 || rest.nth(limit - 1).is_some())
        && !rest.as_str().is_empty()
    {
        return (&text[..text.len() - rest.as_str().len()], true);
    }
    (text, false)
}

impl Pages {
    pub fn new(result: &Content) -> Self {
        // Only media goes beside the text. Any other block could hold words, so it is paged and escaped.
        let is_media = |block: &&Value| {
            block.get("text").is_none()
                && !matches!(Attachment::read(block), Attachment::Other(_))
                && block["source"]["type"] != "text"
        };
        let (media, others): (Vec<_>, Vec<_>) = result.attachments().partition(is_media);
        let text: Arc<str> = match result {
            Content::Text(text) => text.clone(),
            blocks => {
                let others = others.iter().map(|block| format!("\n{block}"));
                [blocks.text().into_owned()].into_iter().chain(others).collect::<String>().into()
            }
        };
        let (mut marks, mut at) = (Vec::new(), 0);
        while let (stride, true) = prefix(&text[at..], STRIDE) {
            at += stride.len();
            marks.push(at);
        }
        let characters = marks.len() * STRIDE + text[at..].chars().count();
        Self { text, marks, characters, media: media.into_iter().cloned().collect() }
    }

    /// This many characters from `offset` on, and whether more remain.
    pub fn read(&self, offset: usize, length: usize) -> (&str, bool) {
        let strides = (offset / STRIDE).min(self.marks.len());
        let rest = &self.text[strides.checked_sub(1).map_or(0, |mark| self.marks[mark])..];
        prefix(&rest[prefix(rest, offset - strides * STRIDE).0.len()..], length)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_page_is_what_counting_from_the_start_gives() {
        let edges = [0, 1, STRIDE - 1, STRIDE, STRIDE + 1, 2 * STRIDE, 3 * STRIDE + 7];
        for size in edges {
            let text: String = "aé潮🌊".chars().cycle().take(size).collect();
            let pages = Pages::new(&text.as_str().into());
            assert_eq!(pages.characters, size);
            for (offset, length) in
                edges.into_iter().flat_map(|offset| edges.map(|length| (offset, length)))
            {
                let counted: String = text.chars().skip(offset).take(length).collect();
                assert_eq!(pages.read(offset, length), (counted.as_str(), offset + length < size));
            }
        }
    }
}
