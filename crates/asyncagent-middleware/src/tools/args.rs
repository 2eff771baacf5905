//! A model's arguments, small slips and all.

use std::borrow::Cow;

use serde_json::Value;

use super::reply::Failure;

pub struct Args<'a>(Cow<'a, Value>);

impl<'a> Args<'a> {
    pub fn new(args: &'a Value) -> Result<Self, Failure> {
        let args = match args {
            Value::String(text) if text.trim().is_empty() => Cow::Owned(Value::Null),
            Value::String(text) => Cow::Owned(serde_json::from_str(text).map_err(|error| {
                Failure::new(format!(
                    "The arguments aren't valid JSON ({error}). Send them again as an object."
                ))
            })?),
            _ => Cow::Borrowed(args),
        };
        match *args {
            Value::Object(_) | Value::Null => Ok(Self(args)),
            _ => Err(Failure::new("The arguments must be a JSON object.")),
        }
    }

    /// The value under the first of these names that has one. Null and blank text count as none.
    fn get(&self, names: &[&str]) -> Option<&Value> {
        let given = |value: &&Value| {
            !value.is_null() && value.as_str().is_none_or(|text| !text.trim().is_empty())
        };
        names.iter().filter_map(|name| self.0.get(name)).find(given)
    }

    pub fn optional_text(&self, names: &[&str]) -> Result<Option<&str>, Failure> {
        let not_text = || Failure::new(format!("`{}` must be a string.", names[0]));
        self.get(names).map(|value| value.as_str().ok_or_else(not_text)).transpose()
    }

    pub fn text(&self, names: &[&str]) -> Result<&str, Failure> {
        let missing =
            || Failure::new(format!("`{}` is required, and must not be empty.", names[0]));
        self.optional_text(names)?.ok_or_else(missing)
    }

    /// One of a few words, in any case.
    pub fn choice<'w>(&self, name: &str, words: &[&'w str]) -> Result<Option<&'w str>, Failure> {
        let Some(given) = self.optional_text(&[name])? else { return Ok(None) };
        let word = words.iter().find(|word| word.eq_ignore_ascii_case(given.trim()));
        word.map(|word| Some(*word))
            .ok_or_else(|| Failure::new(format!("`{name}` must be one of: {}.", words.join(", "))))
    }

    /// JSON, which some models send as text.
    pub fn json(&self, name: &str) -> Option<Value> {
        let value = self.get(&[name])?;
        let parsed = value.as_str().and_then(|text| serde_json::from_str(text).ok());
        Some(parsed.unwrap_or_else(|| value.clone()))
    }

    pub fn flag(&self, name: &str) -> Result<bool, Failure> {
        match self.get(&[name]) {
            Some(Value::Bool(flag)) => Ok(*flag),
            _ => Ok(self.choice(name, &["true", "false"])? == Some("true")),
        }
    }

    pub fn number(&self, name: &str) -> Result<Option<f64>, Failure> {
        let Some(value) = self.get(&[name]) else { return Ok(None) };
        let number = value.as_f64().or_else(|| value.as_str()?.trim().parse().ok());
        let number = number.filter(|number: &f64| number.is_finite() && *number >= 0.0);
        number
            .map(Some)
            .ok_or_else(|| Failure::new(format!("`{name}` must be a number, 0 or more.")))
    }

    /// A list of strings, or one by itself.
    pub fn texts(&self, names: &[&str]) -> Result<Vec<&str>, Failure> {
        let texts = match self.get(names) {
            None => Some(Vec::new()),
            Some(Value::Array(items)) => items.iter().map(Value::as_str).collect(),
            Some(one) => one.as_str().map(|text| vec![text]),
        };
        texts.ok_or_else(|| Failure::new(format!("`{}` must be a list of strings.", names[0])))
    }
}
