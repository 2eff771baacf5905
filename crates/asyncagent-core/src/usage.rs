use std::ops::AddAssign;

use serde::{Deserialize, Deserializer, Serialize};
use serde_json::Value;

use crate::Message;

/// Tokens that one or more model calls took.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Usage {
    /// Tokens read.
    pub input_tokens: u64,
    /// Tokens written.
    pub output_tokens: u64,
    /// Both together.
    pub total_tokens: u64,
    /// The part of the input that went through the provider's prompt cache.
    #[serde(deserialize_with = "or_zero")]
    #[serde(skip_serializing_if = "CachedTokens::is_zero")]
    pub input_token_details: CachedTokens,
}

/// Input tokens that a provider bills apart from the rest.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct CachedTokens {
    /// Read from the cache.
    pub cache_read: u64,
    /// Written to it.
    pub cache_creation: u64,
}

impl CachedTokens {
    fn is_zero(&self) -> bool {
        *self == Self::default()
    }
}

/// Other servers write `null` for a count that they lack, which must not cost us the totals.
fn or_zero<'de, D: Deserializer<'de>>(deserializer: D) -> Result<CachedTokens, D::Error> {
    let details = Value::deserialize(deserializer)?;
    let count = |name: &str| details[name].as_u64().unwrap_or(0);
    Ok(CachedTokens { cache_read: count("cache_read"), cache_creation: count("cache_creation") })
}

impl Usage {
    /// The usage of one call.
    pub fn new(input_tokens: u64, output_tokens: u64) -> Self {
        let total_tokens = input_tokens.saturating_add(output_tokens);
        Self { input_tokens, output_tokens, total_tokens, ..Self::default() }
    }

    /// Says how many of the input tokens were read from a cache, and how many written to it.
    pub fn with_cached(self, cache_read: u64, cache_creation: u64) -> Self {
        Self { input_token_details: CachedTokens { cache_read, cache_creation }, ..self }
    }

    /// Whether nothing was counted.
    pub fn is_zero(&self) -> bool {
        *self == Self::default()
    }

    /// What has been added since the count stood at `earlier`.
    pub fn since(self, earlier: Self) -> Self {
        let (cached, then) = (self.input_token_details, earlier.input_token_details);
        Self {
            input_tokens: self.input_tokens.saturating_sub(earlier.input_tokens),
            output_tokens: self.output_tokens.saturating_sub(earlier.output_tokens),
            total_tokens: self.total_tokens.saturating_sub(earlier.total_tokens),
            input_token_details: CachedTokens {
                cache_read: cached.cache_read.saturating_sub(then.cache_read),
                cache_creation: cached.cache_creation.saturating_sub(then.cache_creation),
            },
        }
    }

    /// The usage of all these messages.
    pub fn of<'a>(messages: impl IntoIterator<Item = &'a Message>) -> Self {
        let mut sum = Self::default();
        messages.into_iter().filter_map(Message::usage).for_each(|usage| sum += usage);
        sum
    }
}

impl AddAssign for Usage {
    fn add_assign(&mut self, other: Self) {
        self.input_tokens = self.input_tokens.saturating_add(other.input_tokens);
        self.output_tokens = self.output_tokens.saturating_add(other.output_tokens);
        self.total_tokens = self.total_tokens.saturating_add(other.total_tokens);
        let (cached, more) = (&mut self.input_token_details, other.input_token_details);
        cached.cache_read = cached.cache_read.saturating_add(more.cache_read);
        cached.cache_creation = cached.cache_creation.saturating_add(more.cache_creation);
    }
}
