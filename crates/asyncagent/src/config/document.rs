//! The file's text: variables filled in, and mistakes given their line. An error never quotes a
//! value, which may be a secret.

use std::{
    fmt::Display,
    path::{Path, PathBuf},
};

use anyhow::{Context, Error, Result, anyhow};
use serde::de::DeserializeOwned;
use toml::{
    Spanned,
    de::{DeTable, DeValue},
};

/// The keys in whose values `${NAME}` is a variable. In a prompt or a command it is just text.
const WITH_VARIABLES: [&str; 8] =
    ["model", "base_url", "env", "cwd", "python", "url", "headers", "webhook"];

#[derive(Default)]
pub struct Document {
    /// `None` for text that isn't the user's.
    path: Option<PathBuf>,
    text: String,
}

impl Document {
    pub fn read(path: &Path) -> Result<Self> {
        let bytes = std::fs::read(path).with_context(|| {
            format!("{} can't be read (`asyncagent init` writes one)", path.display())
        })?;
        let text = String::from_utf8(bytes).map_err(|error| {
            let line = error.as_bytes()[..error.utf8_error().valid_up_to()]
                .split(|byte| *byte == b'\n')
                .count();
            anyhow!(
                "{}:{line}: the file isn't UTF-8, as TOML must be: save it as UTF-8",
                path.display()
            )
        })?;
        // The parser keeps line ends inside a multi-line string, where a script would choke on them.
        Ok(Self { path: Some(path.into()), text: text.replace("\r\n", "\n") })
    }

    /// For a file that isn't TOML, whose mistakes have no line.
    pub fn only_named(path: &Path) -> Self {
        Self { path: Some(path.into()), text: String::new() }
    }

    pub fn unnamed(text: &str) -> Self {
        Self { path: None, text: text.into() }
    }

    pub fn folder(&self) -> &Path {
        self.path
            .as_deref()
            .and_then(Path::parent)
            .filter(|folder| *folder != "")
            .unwrap_or(Path::new("."))
    }

    fn at(&self, offset: usize, problem: impl Display) -> Error {
        let line = self.text.as_bytes()[..offset.min(self.text.len())]
            .split(|byte| *byte == b'\n')
            .count();
        match &self.path {
            Some(path) if self.text.is_empty() => anyhow!("{}: {problem}", path.display()),
            Some(path) => anyhow!("{}:{line}: {problem}", path.display()),
            None => anyhow!("{problem}"),
        }
    }

    /// The offsets of these keys, each inside the one before, for as far as they are there.
    fn find(&self, keys: &[&str]) -> Vec<usize> {
        let Ok(root) = DeTable::parse(&self.text) else { return Vec::new() };
        let mut table = Some(root.get_ref());
        let step = |wanted: &&str| {
            let (key, value) = table?.iter().find(|(key, _)| key.get_ref() == wanted)?;
            table = value.get_ref().as_table();
            Some(key.span().start)
        };
        keys.iter().map_while(step).collect()
    }

    pub fn has(&self, keys: &[&str]) -> bool {
        self.find(keys).len() == keys.len()
    }

    pub fn mistake(&self, keys: &[&str], problem: impl Display) -> Error {
        self.at(self.find(keys).pop().unwrap_or(0), problem)
    }

    pub fn deserialize<T: DeserializeOwned>(&self) -> Result<T> {
        let located = |error: toml::de::Error| {
            let offset = error.span().map_or(0, |span| span.start);
            let line = self.text[..self.text.floor_char_boundary(offset)]
                .rfind('\n')
                .map_or(0, |end| end + 1);
            let odd = self.text[line..]
                .lines()
                .next()
                .is_some_and(|line| line.contains(['\u{a0}', '“', '”', '‘', '’']));
            let hint = if odd {
                ". The line has a no-break space or a curly quote: retype it"
            } else {
                ""
            };
            self.at(offset, reword(error.message()) + hint)
        };
        let (mut root, errors) = DeTable::parse_recoverable(&self.text);
        // The later ones tend to follow from the earliest.
        if let Some(first) =
            errors.into_iter().min_by_key(|error| error.span().map(|span| span.start))
        {
            return Err(located(first));
        }
        for (section, entries) in root.get_mut().iter_mut() {
            let DeValue::Table(entries) = entries.get_mut() else { continue };
            for (name, entry) in entries.iter_mut() {
                let DeValue::Table(entry) = entry.get_mut() else { continue };
                self.fill_in(entry, section.get_ref() == "server" && name.get_ref() != "keys")?;
                if section.get_ref() == "subagents" {
                    let own = Spanned::new(name.span(), DeValue::String(name.get_ref().clone()));
                    if let Some(given) = entry.insert(Spanned::new(name.span(), "name".into()), own)
                        && given.get_ref().as_str() != Some(name.get_ref())
                    {
                        return Err(self.at(
                            given.span().start,
                            "a subagent's name is that of its table: remove `name`",
                        ));
                    }
                }
            }
        }
        T::deserialize(toml::de::Deserializer::from(root)).map_err(located)
    }

    /// `all` says that the table is itself under one of the keys that take variables.
    fn fill_in(&self, table: &mut DeTable<'_>, all: bool) -> Result<()> {
        for (key, value) in table.iter_mut() {
            let (offset, wanted) =
                (value.span().start, all || WITH_VARIABLES.contains(&&**key.get_ref()));
            match value.get_mut() {
                DeValue::String(text) if wanted => {
                    *text = expand(text).map_err(|problem| self.at(offset, problem))?.into()
                }
                DeValue::Table(inner) => self.fill_in(inner, wanted)?,
                _ => {}
            }
        }
        Ok(())
    }
}

/// Fills in each `${NAME}`. `$${` is a plain `${`.
pub fn expand(mut text: &str) -> Result<String, String> {
    let mut filled = String::new();
    while let Some((before, after)) = text.split_once("${") {
        if let Some(before) = before.strip_suffix('$') {
            (filled, text) = (filled + before + "${", after);
            continue;
        }
        let is_name = |name: &str| {
            !name.is_empty() && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
        };
        let (name, rest) = after
            .split_once('}')
            .filter(|(name, _)| is_name(name))
            .ok_or("write a variable as `${NAME}`, and a plain `${` as `$${`")?;
        let value = std::env::var(name).map_err(|_| {
            format!("the variable {name} is not set: set it, or take it out of this line")
        })?;
        (filled, text) = (filled + before + &value, rest);
    }
    Ok(filled + text)
}

/// Takes values out of one of serde's messages, and puts a suggestion in.
fn reword(message: &str) -> String {
    let plain_words = [
        ("a sequence", "a list, such as [\"one\", \"two\"]"),
        ("a map", "a table, such as { name = \"value\" }"),
        ("struct EchoConfig", "a table, such as {}"),
        ("a duration", "a duration with a unit, such as \"10m\""),
        ("a nonzero usize", "a whole number, 1 or more"),
        ("a nonzero u64", "a whole number, 1 or more"),
        ("f64", "a number, without quotes"),
        ("usize", "a whole number, without quotes"),
        ("u32", "a whole number, without quotes"),
        ("u64", "a whole number, without quotes"),
    ];
    let plainly = |(theirs, ours): &(&str, &str)| {
        Some(format!("{}expected {ours}", message.strip_suffix(theirs)?.strip_suffix("expected ")?))
    };
    let message = plain_words.iter().find_map(plainly).unwrap_or(message.into());
    if let Some((start, rest)) = message.split_once(" string \"")
        && let Some((_, expected)) = rest.rsplit_once("\", expected ")
    {
        return format!("{start} a string, expected {expected}");
    }
    let message = message
        .replace("unknown field", "unknown key")
        .replace("missing field", "this table needs the key");
    let mut quoted = message.split('`').skip(1).step_by(2);
    let given = quoted
        .next()
        .filter(|_| message.starts_with("unknown"))
        .map(str::to_lowercase)
        .unwrap_or_default();
    let likeness = quoted.map(|known| (strsim::jaro_winkler(&given, known), known));
    match likeness.max_by(|a, b| a.0.total_cmp(&b.0)).filter(|(likeness, _)| *likeness > 0.8) {
        Some((_, known)) => format!("{message}. Did you mean `{known}`?"),
        None => message,
    }
}
