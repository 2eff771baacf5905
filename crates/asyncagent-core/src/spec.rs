use std::{collections::BTreeMap, fmt, sync::Arc, time::Duration};

use secrecy::{ExposeSecret, SecretString};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use url::Url;

use crate::{Client, SpecError};

/// The dialect that a remote server speaks.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Protocol {
    /// LangGraph Server, Aegra and `asyncagent serve`.
    #[default]
    Langgraph,
    /// The open Agent Protocol specification.
    AgentProtocol,
    /// BeamWeaver's run API.
    Beamweaver,
    /// The Agent2Agent protocol, 1.0 or 0.3. `url` is where the agent's card is found.
    #[serde(rename = "a2a")]
    A2a,
}

/// What a new task knows.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Mode {
    /// The description alone.
    #[default]
    Isolated,
    /// The supervisor's conversation at launch, then the description.
    Fork,
}

/// What an update does to a run that is still going.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum UpdateStrategy {
    /// Stops it and starts the follow-up.
    #[default]
    Interrupt,
    /// Lets it end first.
    Enqueue,
    /// Gives it the message at its next step, and loses nothing that is in flight. If it ends
    /// first, or can't be steered, the message starts the next run.
    Steer,
}

/// Request headers. `Debug` hides their values, and they can't be serialised.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(transparent)]
pub struct Headers(BTreeMap<String, SecretString>);

impl Headers {
    /// Adds or replaces a header.
    pub fn insert(&mut self, name: impl Into<String>, value: impl Into<String>) {
        self.0.insert(name.into(), value.into().into());
    }

    /// Whether there are none.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Each name in lower case with its secret value, sorted; or what is wrong with one.
    pub fn expose(&self) -> Result<BTreeMap<String, &str>, String> {
        let is_token = |c: char| c.is_ascii_alphanumeric() || "!#$%&'*+-.^_`|~".contains(c);
        let mut headers = BTreeMap::new();
        for (name, value) in &self.0 {
            let (name, value) = (name.trim(), value.expose_secret().trim());
            if name.is_empty() || name.len() > 1024 || !name.chars().all(is_token) {
                // A whole `name: value` line typed as the name must not put its value in the error.
                let shown = name.split([':', '=']).next().unwrap_or_default();
                return Err(format!(
                    "the name that starts {shown:?} isn't valid: use letters, digits and `-`"
                ));
            }
            if value.contains(|c: char| c.is_control() && c != '\t') {
                return Err(format!(
                    "the value of `{name}` has a line break or control character: remove it"
                ));
            }
            if headers.insert(name.to_ascii_lowercase(), value).is_some() {
                return Err(format!("`{name}` is given twice, as names ignore case: keep one"));
            }
        }
        Ok(headers)
    }
}

/// Parses an `http` or `https` URL, or says what is wrong without quoting it.
pub fn parse_http_url(text: &str) -> Result<Url, String> {
    const EXAMPLE: &str = "write it like `https://agents.example.com`";
    match Url::parse(text) {
        Ok(url) if matches!(url.scheme(), "http" | "https") => Ok(url),
        Ok(_) => Err(format!("it must start with `http://` or `https://`: {EXAMPLE}")),
        Err(error) => Err(format!("it isn't a URL ({error}): {EXAMPLE}")),
    }
}

/// A kind of worker that a supervisor can start tasks on.
#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct AsyncSubAgent {
    /// The name that the model uses. Unique among a supervisor's subagents.
    pub name: String,
    /// What it is good for. The model chooses by this.
    pub description: String,
    /// The graph that does the work.
    #[serde(default)]
    pub graph_id: String,
    /// An Agent Protocol server. Without it, tasks run in-process.
    pub url: Option<String>,
    /// Sent with each request to `url`. Never logged, stored or shown to a model.
    #[serde(default)]
    pub headers: Headers,
    /// The dialect of the server at `url`.
    #[serde(default)]
    pub protocol: Protocol,
    /// Your own transport, in place of `url`.
    #[serde(skip)]
    pub client: Option<Arc<dyn Client>>,
    /// What a new task knows.
    #[serde(default)]
    pub mode: Mode,
    /// What an update does to a run that is still going.
    #[serde(default)]
    pub update_strategy: UpdateStrategy,
    /// The JSON Schema that a launch's `input` must fit. It needs the middleware's feature `schemas`.
    pub input_schema: Option<Value>,
    /// Whether an outcome wakes an idle supervisor. A busy one gets its notices either way.
    #[serde(default = "notify_by_default")]
    pub notify_parent: bool,
    /// A URL that the server calls whenever a run of this subagent ends.
    pub webhook: Option<String>,
    /// How long each run may take.
    #[serde(default, with = "humantime_serde")]
    pub timeout: Option<Duration>,
    /// How many live tasks one conversation may have on this subagent.
    #[serde(default = "default_max_running")]
    pub max_running: usize,
    /// Whether the platform key from the environment goes to `url`. Unset, it goes only to the
    /// platform's own domains.
    pub platform_key: Option<bool>,
}

fn notify_by_default() -> bool {
    true
}

fn default_max_running() -> usize {
    128
}

macro_rules! setters {
    ($($method:ident($field:ident: $kind:ty) = $value:expr;)*) => {$(
        #[doc = concat!("Sets [`", stringify!($field), "`](Self::", stringify!($field), ").")]
        pub fn $method(mut self, $field: $kind) -> Self {
            self.$field = $value;
            self
        }
    )*};
}

impl AsyncSubAgent {
    /// The longest `timeout`: a year.
    pub const MAX_TIMEOUT: Duration = Duration::from_secs(365 * 24 * 3600);

    /// An in-process subagent with every default.
    pub fn new(
        name: impl Into<String>,
        description: impl Into<String>,
        graph_id: impl Into<String>,
    ) -> Self {
        Self {
            name: name.into(),
            description: description.into(),
            graph_id: graph_id.into(),
            url: None,
            headers: Headers::default(),
            protocol: Protocol::default(),
            client: None,
            mode: Mode::default(),
            update_strategy: UpdateStrategy::default(),
            input_schema: None,
            notify_parent: notify_by_default(),
            webhook: None,
            timeout: None,
            max_running: default_max_running(),
            platform_key: None,
        }
    }

    setters! {
        with_url(url: impl Into<String>) = Some(url.into());
        with_protocol(protocol: Protocol) = protocol;
        with_client(client: Arc<dyn Client>) = Some(client);
        with_mode(mode: Mode) = mode;
        with_update_strategy(update_strategy: UpdateStrategy) = update_strategy;
        with_input_schema(input_schema: Value) = Some(input_schema);
        with_notify_parent(notify_parent: bool) = notify_parent;
        with_webhook(webhook: impl Into<String>) = Some(webhook.into());
        with_timeout(timeout: Duration) = Some(timeout);
        with_max_running(max_running: usize) = max_running;
        with_platform_key(platform_key: bool) = Some(platform_key);
    }

    /// Adds one of the [`headers`](Self::headers).
    pub fn with_header(mut self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.headers.insert(name, value);
        self
    }

    /// An error about one of this subagent's fields.
    pub fn invalid(&self, field: &'static str, problem: impl Into<String>) -> SpecError {
        SpecError::Field { subagent: self.name.clone(), field, problem: problem.into() }
    }

    /// The server's URL in one spelling, with no trailing slash. `None` without a `url`.
    pub fn base_url(&self) -> Result<Option<String>, SpecError> {
        let Some(text) = &self.url else { return Ok(None) };
        let url = parse_http_url(text).map_err(|problem| self.invalid("url", problem))?;
        // The URL is saved with each task, so it must hold no secret.
        if !url.username().is_empty() || url.password().is_some() || url.query().is_some() {
            let problem = "it may not hold a user, password or query: put credentials in `headers`";
            return Err(self.invalid("url", problem));
        }
        Ok(Some(url[..url::Position::AfterPath].trim_end_matches('/').to_owned()))
    }

    /// Checks every field.
    pub fn validate(&self) -> Result<(), SpecError> {
        let require = |holds: bool, field, problem: &str| {
            if holds { Ok(()) } else { Err(self.invalid(field, problem)) }
        };
        for (field, text) in
            [("name", &self.name), ("description", &self.description), ("graph_id", &self.graph_id)]
        {
            let is_needless = (field, self.protocol) == ("graph_id", Protocol::A2a);
            require(
                is_needless || !text.trim().is_empty(),
                field,
                "it is missing or empty: give it a value",
            )?;
        }
        let plain = self.name.trim() == self.name && !self.name.contains(char::is_control);
        require(plain, "name", "remove the control characters, and spaces at either end")?;

        let remote = self.base_url()?.is_some();
        self.headers.expose().map_err(|problem| self.invalid("headers", problem))?;
        require(!remote || self.client.is_none(), "client", "give `client` or `url`, not both")?;
        for (field, set) in [
            ("headers", !self.headers.is_empty()),
            ("protocol", self.protocol != Protocol::default()),
            ("platform_key", self.platform_key == Some(true)),
        ] {
            require(
                remote || !set,
                field,
                "it has no effect without `url`: add one, or remove it",
            )?;
        }

        if let Some(webhook) = &self.webhook {
            parse_http_url(webhook).map_err(|problem| self.invalid("webhook", problem))?;
        }
        let usable = |timeout: Duration| !timeout.is_zero() && timeout <= Self::MAX_TIMEOUT;
        require(
            self.timeout.is_none_or(usable),
            "timeout",
            "it must be above zero and at most a year",
        )?;
        require(self.max_running > 0, "max_running", "it must be at least 1")
    }

    /// Checks a supervisor's whole set of subagents.
    pub fn validate_all(subagents: &[Self]) -> Result<(), SpecError> {
        if subagents.is_empty() {
            return Err(SpecError::NoSubagents);
        }
        let mut names = std::collections::HashSet::new();
        subagents.iter().try_for_each(|subagent| {
            subagent.validate()?;
            match names.insert(&subagent.name) {
                true => Ok(()),
                false => Err(subagent.invalid("name", "two subagents have it: rename one")),
            }
        })
    }
}

// `webhook` often holds a token, and `url` may until it is validated.
impl fmt::Debug for AsyncSubAgent {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("AsyncSubAgent")
            .field("name", &self.name)
            .field("graph_id", &self.graph_id)
            .field("url", &self.base_url())
            .field("protocol", &self.protocol)
            .field("mode", &self.mode)
            .field("update_strategy", &self.update_strategy)
            .finish_non_exhaustive()
    }
}
