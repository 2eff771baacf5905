//! A request with its wire format taken off: its size, and how much of it is cached.

use std::collections::HashSet;

use serde_json::Value;

use super::wire::{hash, text};
use super::{Incoming, Reply, Seen, Turn};

const ATTACHMENT_TOKENS: usize = 768;

/// A tool's name and arguments.
pub type Call = (String, Value);

#[derive(Default)]
pub struct Prompt {
    pub system: Vec<String>,
    /// Definitions of function tools, each with a `name`.
    pub tools: Vec<Value>,
    pub turns: Vec<Turn>,
    /// The prefixes that may be cached, as counts of turns. `None` means every prefix.
    pub cache_marks: Option<Vec<usize>>,
    /// How many blocks before a mark the provider looks for a hit, if it sets a limit.
    pub cache_lookback: Option<usize>,
    /// The fewest tokens that the provider caches.
    pub cache_minimum: usize,
    /// What the signature on the reply's reasoning is bound to.
    pub binding: String,
}

impl Prompt {
    pub fn attach(&mut self, media_type: &str) {
        self.turns.push(Turn::Attachment { media_type: media_type.to_owned() });
    }

    pub fn has_tool(&self, name: &str) -> bool {
        self.tools.iter().any(|tool| tool["name"] == name)
    }

    pub fn attachments(&self) -> usize {
        self.turns.iter().filter(|turn| matches!(turn, Turn::Attachment { .. })).count()
    }

    pub fn tokens(&self) -> usize {
        self.preamble_tokens() + self.turns.iter().map(turn_tokens).sum::<usize>()
    }

    fn preamble_tokens(&self) -> usize {
        let tools: usize = self.tools.iter().map(|tool| tokens(&tool.to_string())).sum();
        tools + tokens(&self.system.concat())
    }

    pub fn seen(&self, request: &Incoming) -> Seen {
        Seen {
            model: request.model.to_owned(),
            system: self.system.join("\n\n"),
            tools: self.tools.iter().map(|tool| text(&tool["name"]).to_owned()).collect(),
            turns: self.turns.clone(),
            body: request.body.clone(),
            headers: request.http.headers.clone(),
            path: request.http.url.path().to_owned(),
        }
    }

    /// The tools and system text alone, and then with each further turn.
    fn prefixes(&self, model: &str) -> Vec<Prefix> {
        let key = hash((model, &self.tools, &self.system));
        let mut prefix = Prefix { key, tokens: self.preamble_tokens(), blocks: 0 };
        let mut prefixes = vec![prefix];
        let mut after_result = false;
        for turn in &self.turns {
            // A run of results counts as one block.
            let is_result = matches!(turn, Turn::Result { .. });
            prefix.blocks += usize::from(!(is_result && after_result));
            after_result = is_result;
            prefix.key = hash((prefix.key, turn));
            prefix.tokens += turn_tokens(turn);
            prefixes.push(prefix);
        }
        prefixes
    }
}

#[derive(Clone, Copy)]
struct Prefix {
    key: u64,
    tokens: usize,
    blocks: usize,
}

/// Token counts. `input` includes `cached` and `written`, and `output` includes `reasoning`.
#[derive(Clone, Copy)]
pub struct Usage {
    pub input: usize,
    pub cached: usize,
    pub written: usize,
    pub output: usize,
    pub reasoning: usize,
}

#[derive(Default)]
pub struct Cache(HashSet<u64>);

impl Cache {
    /// Counts a request's tokens, and remembers the prefixes that the provider would.
    pub fn charge(&mut self, model: &str, prompt: &Prompt, reply: &Reply) -> Usage {
        let prefixes = prompt.prefixes(model);
        let mut marked = match &prompt.cache_marks {
            Some(marks) => marks.iter().map(|turns| prefixes[*turns]).collect(),
            None => prefixes.clone(),
        };
        marked.retain(|mark| mark.tokens >= prompt.cache_minimum);
        let reaches = |mark: &Prefix, prefix: &Prefix| {
            prefix.tokens <= mark.tokens
                && prompt.cache_lookback.is_none_or(|limit| mark.blocks <= prefix.blocks + limit)
        };
        let cached = prefixes
            .iter()
            .rfind(|prefix| {
                self.0.contains(&prefix.key) && marked.iter().any(|mark| reaches(mark, prefix))
            })
            .map_or(0, |prefix| prefix.tokens);
        let covered = marked.iter().map(|mark| mark.tokens).max().unwrap_or(0);
        self.0.extend(marked.iter().map(|mark| mark.key));

        let reasoning = reply.reasoning.as_deref().map_or(0, tokens);
        let output = reasoning + tokens(&reply.text) + call_tokens(&reply.calls);
        Usage { input: prompt.tokens(), cached, written: covered - cached, output, reasoning }
    }
}

fn tokens(text: &str) -> usize {
    text.len().div_ceil(4)
}

fn call_tokens(calls: &[Call]) -> usize {
    calls.iter().map(|(name, arguments)| tokens(&format!("{name}{arguments}"))).sum()
}

fn turn_tokens(turn: &Turn) -> usize {
    match turn {
        Turn::User(text) | Turn::Result { text, .. } => tokens(text),
        Turn::Assistant { text, calls } => tokens(text) + call_tokens(calls),
        Turn::Attachment { .. } => ATTACHMENT_TOKENS,
    }
}

/// The calls that still wait for a result, in the order they were made.
#[derive(Default)]
pub struct Waiting(Vec<(String, Call)>);

impl Waiting {
    pub fn add(&mut self, id: &str, call: &Call) {
        self.0.push((id.to_owned(), call.clone()));
    }

    pub fn take(&mut self, id: &str) -> Option<Call> {
        let position = self.0.iter().position(|(known, _)| known == id)?;
        Some(self.0.remove(position).1)
    }

    pub fn take_first(&mut self) -> Option<Call> {
        (!self.0.is_empty()).then(|| self.0.remove(0).1)
    }

    pub fn len(&self) -> usize {
        self.0.len()
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn ids(&self) -> String {
        self.0.iter().map(|(id, _)| id.as_str()).collect::<Vec<_>>().join(", ")
    }
}
