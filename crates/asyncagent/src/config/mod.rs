//! The configuration file.

mod document;
mod langgraph;
mod schemas;

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Error, Result};
use asyncagent_agent::ReasoningEffort;
use asyncagent_core::{AsyncSubAgent, Headers, JsonMap, SpecError};
use document::Document;
use serde::Deserialize;

pub const DEFAULT_FILE: &str = "asyncagent.toml";
pub const TEMPLATE: &str = include_str!("template.toml");

/// What `chat --model` uses when there is no file.
const BUILT_IN: &str = r#"
[agents.supervisor]
system_prompt = "You help the user, and hand long or parallel work to background tasks."
subagents = ["general"]

[agents.general]
system_prompt = "You work on one task in the background. Do it thoroughly, and reply with the result."

[subagents.general]
description = "A general assistant for any self-contained task."
graph_id = "general"
"#;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Config {
    #[serde(default)]
    pub agents: BTreeMap<String, AgentConfig>,
    #[serde(default)]
    pub subagents: BTreeMap<String, AsyncSubAgent>,
    #[serde(default)]
    pub limits: Limits,
    #[serde(default)]
    pub server: ServerConfig,
    #[serde(skip)]
    document: Document,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct AgentConfig {
    pub model: Option<String>,
    pub base_url: Option<String>,
    pub api_key_env: Option<String>,
    #[serde(default)]
    pub headers: Headers,
    pub temperature: Option<f64>,
    pub max_tokens: Option<std::num::NonZeroU64>,
    pub reasoning_effort: Option<ReasoningEffort>,
    #[serde(default)]
    pub extra_body: JsonMap,
    #[serde(default, with = "humantime_serde")]
    pub retry_for: Option<Duration>,
    #[serde(default, deserialize_with = "time_limit")]
    pub idle_timeout: Option<Duration>,
    pub system_prompt: Option<String>,
    #[serde(default)]
    pub subagents: Vec<String>,
    #[serde(default)]
    pub ask_person: bool,
    #[serde(default)]
    pub message_supervisor: bool,
    pub output_schema: Option<serde_json::Value>,
    pub max_steps: Option<std::num::NonZeroUsize>,
    pub token_budget: Option<u64>,
    pub compact_at: Option<u64>,
    #[serde(default)]
    pub mcp: BTreeMap<String, McpConfig>,
    #[serde(default)]
    pub approve: Vec<String>,

    pub acp: Option<Vec<String>>,
    pub acp_mode: Option<String>,
    pub workspace: Option<Workspace>,

    pub command: Option<Vec<String>>,
    #[serde(default)]
    pub env: BTreeMap<String, String>,
    pub cwd: Option<PathBuf>,
    pub max_concurrent: Option<std::num::NonZeroUsize>,
    #[serde(default)]
    pub rerun: bool,

    pub echo: Option<EchoConfig>,
    pub langgraph: Option<String>,
    pub python: Option<PathBuf>,
    pub env_file: Option<PathBuf>,
    #[serde(default)]
    pub python_path: Vec<PathBuf>,
    pub workers: Option<std::num::NonZeroUsize>,
}

/// Where an agent's programs work.
#[derive(Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Workspace {
    Worktree,
    Shared,
}

/// Each kind of agent, with the keys that it can have.
const KINDS: [(&str, &[&str]); 5] = [
    (
        "model",
        &[
            "base_url",
            "api_key_env",
            "headers",
            "temperature",
            "max_tokens",
            "reasoning_effort",
            "extra_body",
            "retry_for",
            "idle_timeout",
            "max_concurrent",
            "system_prompt",
            "subagents",
            "ask_person",
            "message_supervisor",
            "output_schema",
            "max_steps",
            "token_budget",
            "compact_at",
            "mcp",
            "approve",
            "workspace",
        ],
    ),
    ("command", &["env", "cwd", "max_concurrent", "rerun", "workspace"]),
    ("acp", &["env", "cwd", "max_concurrent", "acp_mode", "workspace"]),
    ("echo", &[]),
    (
        "langgraph",
        &["python", "python_path", "env", "env_file", "cwd", "max_concurrent", "workers"],
    ),
];

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct McpConfig {
    pub command: Option<Vec<String>>,
    #[serde(default)]
    pub env: BTreeMap<String, String>,
    pub cwd: Option<PathBuf>,
    pub url: Option<String>,
    #[serde(default)]
    pub headers: Headers,
    pub tools: Option<Vec<String>>,
    #[serde(default, deserialize_with = "time_limit")]
    pub timeout: Option<Duration>,
}

/// Zero often means "no limit" elsewhere, and here would fail every call.
fn time_limit<'de, D: serde::Deserializer<'de>>(text: D) -> Result<Option<Duration>, D::Error> {
    let limit: Duration = humantime_serde::deserialize(text)?;
    match limit.is_zero() || limit > AsyncSubAgent::MAX_TIMEOUT {
        true => Err(serde::de::Error::custom("a time limit must be above zero and at most a year")),
        false => Ok(Some(limit)),
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct EchoConfig {
    #[serde(default, with = "humantime_serde")]
    pub delay: Duration,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Limits {
    pub max_depth: Option<u32>,
    pub max_tasks: Option<usize>,
    pub max_failures: Option<usize>,
    pub tree_token_budget: Option<u64>,
    pub max_concurrent: Option<std::num::NonZeroUsize>,
    pub max_queued: Option<usize>,
    pub max_tasks_per_user: Option<usize>,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ServerConfig {
    #[serde(default)]
    pub allow_private_webhooks: bool,
    #[serde(default)]
    pub allow_origins: Vec<String>,
    #[serde(default)]
    pub other_graphs: Vec<String>,
    #[serde(default, with = "humantime_serde")]
    pub lease: Option<Duration>,
    #[serde(default)]
    /// With their variables not filled in, since only `serve` needs those.
    pub keys: Option<BTreeMap<String, String>>,
    pub jwt: Option<JwtConfig>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct JwtConfig {
    pub issuer: String,
    pub audience: String,
    pub jwks_url: String,
}

impl Config {
    /// `model` replaces the model of the agent that it names.
    pub fn load(path: &Path, model: Option<(&str, &str)>) -> Result<Self> {
        let mut config = match path.extension().is_some_and(|it| it == "json") {
            true => Self::of_langgraph_project(path)?,
            false => Self::parse(Document::read(path)?)?,
        };
        if let Some((agent, model)) =
            model.and_then(|(name, model)| Some((config.agents.get_mut(name)?, model)))
        {
            let provider = |model: &str| model.split(':').next().map(str::to_owned);
            // An address and a key for one provider must not be used with another.
            if agent.model.as_deref().is_some_and(|before| provider(before) != provider(model)) {
                (agent.base_url, agent.api_key_env) = (None, None);
                (agent.headers, agent.extra_body) = Default::default();
            }
            agent.model = Some(model.into());
        }
        config.validate()?;
        config.read_input_schemas()?;
        Ok(config)
    }

    pub fn built_in(model: &str) -> Result<Self> {
        let mut config = Self::parse(Document::unnamed(BUILT_IN))?;
        config.agents.values_mut().for_each(|agent| agent.model = Some(model.into()));
        Ok(config)
    }

    fn parse(document: Document) -> Result<Self> {
        let parsed: Self = document.deserialize()?;
        Ok(Self { document, ..parsed })
    }

    /// Each user's name and key.
    pub fn user_keys(&self) -> Result<Vec<(&str, String)>> {
        let keys = self.server.keys.iter().flatten().map(|(name, key)| {
            let key = document::expand(key)
                .map_err(|problem| self.mistake(&["server", "keys", name], problem))?;
            Ok((name.as_str(), key.trim().to_owned()))
        });
        keys.collect()
    }

    /// The folder that relative paths start from.
    pub fn folder(&self) -> &Path {
        self.document.folder()
    }

    /// An error at a key, with the file and the line.
    pub fn mistake(&self, keys: &[&str], problem: impl std::fmt::Display) -> Error {
        self.document.mistake(keys, problem)
    }

    pub fn spec_mistake(&self, error: SpecError) -> Error {
        match &error {
            SpecError::Field { subagent, field, .. } => {
                self.mistake(&["subagents", subagent, field], &error)
            }
            _ => error.into(),
        }
    }

    fn validate(&self) -> Result<()> {
        if self.agents.is_empty() {
            return Err(self.mistake(
                &[],
                "there are no agents: add an `[agents.NAME]`, or see `asyncagent init`",
            ));
        }
        for (name, agent) in &self.agents {
            let given = [
                agent.model.is_some(),
                agent.command.is_some(),
                agent.acp.is_some(),
                agent.echo.is_some(),
                agent.langgraph.is_some(),
            ];
            if given.iter().filter(|given| **given).count() != 1 {
                return Err(self.mistake(
                    &["agents", name],
                    format!(
                        "agent `{name}` needs exactly one of `model`, `command`, `acp`, `langgraph` and `echo`"
                    ),
                ));
            }
            let own = KINDS[given.iter().position(|given| *given).unwrap_or(0)].1;
            for (kind, keys) in KINDS {
                let mut foreign = keys.iter().filter(|key| !own.contains(key));
                if let Some(key) = foreign.find(|key| self.document.has(&["agents", name, key])) {
                    return Err(self.mistake(
                        &["agents", name, key],
                        format!("`{key}` is only for an agent with `{kind}`: remove it"),
                    ));
                }
            }
            if let Some(missing) =
                agent.subagents.iter().find(|wanted| !self.subagents.contains_key(*wanted))
            {
                let problem = format!(
                    "there is no subagent `{missing}`: add `[subagents.{missing}]`{}",
                    or_use(self.subagents.keys())
                );
                return Err(self.mistake(&["agents", name, "subagents"], problem));
            }
        }
        if let Some(origin) = self.server.allow_origins.iter().find(|it| !is_origin(it)) {
            let problem = format!(
                "`allow_origins` has `{origin}`: name each origin, like \"https://app.example.com\""
            );
            return Err(self.mistake(&["server", "allow_origins"], problem));
        }
        for (name, spec) in &self.subagents {
            spec.validate().map_err(|error| self.spec_mistake(error))?;
            let graph = &spec.graph_id;
            if spec.url.is_none()
                && !self.agents.contains_key(graph)
                && !self.server.other_graphs.contains(graph)
            {
                let problem = format!(
                    "no agent is called `{graph}`: add `[agents.{graph}]` or a `url`{}",
                    or_use(self.agents.keys())
                );
                return Err(self.mistake(&["subagents", name, "graph_id"], problem));
            }
        }
        Ok(())
    }
}

fn is_origin(text: &str) -> bool {
    let host = text.split_once("://").map(|(_, rest)| rest.trim_end_matches('/'));
    host.is_some_and(|host| !host.is_empty() && !host.contains(['/', '*', ' ']))
}

fn or_use<'a>(names: impl Iterator<Item = &'a String>) -> String {
    let names: Vec<_> = names.map(String::as_str).collect();
    if names.is_empty() { String::new() } else { format!(", or use one of: {}", names.join(", ")) }
}

/// An environment variable, unless it is blank.
pub fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().map(|value| value.trim().to_owned()).filter(|value| !value.is_empty())
}
