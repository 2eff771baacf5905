//! From a subagent's name, or a saved task, to the server that runs it.

use std::{collections::HashMap, sync::Arc};

use asyncagent_core::{
    AsyncSubAgent, Client, ClientError, JsonMap, Launch, Location, Observation, RunId, RunRequest,
    SpecError, TaskRecord, TaskRef, async_trait,
};
use parking_lot::Mutex;
use serde_json::Value;

use super::TaskError;
use crate::driver::{Deployment, Link};

pub struct Subagent {
    pub spec: Arc<AsyncSubAgent>,
    pub location: Location,
    pub deployment: Arc<Deployment>,
    #[cfg(feature = "schemas")]
    input_schema: Option<asyncagent_core::Schema>,
}

impl Subagent {
    #[cfg(feature = "schemas")]
    fn new(
        spec: AsyncSubAgent,
        location: Location,
        deployment: Arc<Deployment>,
    ) -> Result<Self, SpecError> {
        let input_schema = spec.input_schema.clone().map(asyncagent_core::Schema::new).transpose();
        let input_schema =
            input_schema.map_err(|error| spec.invalid("input_schema", error.to_string()))?;
        Ok(Self { spec: spec.into(), location, deployment, input_schema })
    }

    #[cfg(not(feature = "schemas"))]
    fn new(
        spec: AsyncSubAgent,
        location: Location,
        deployment: Arc<Deployment>,
    ) -> Result<Self, SpecError> {
        match spec.input_schema {
            Some(_) => Err(spec.invalid(
                "input_schema",
                "this build can't check input: turn on the feature `schemas`",
            )),
            None => Ok(Self { spec: spec.into(), location, deployment }),
        }
    }

    /// A launch's input as the keys of a graph's input. None is checked as an empty object.
    pub fn accept(&self, input: Option<Value>) -> Result<JsonMap, TaskError> {
        let input = input.unwrap_or_else(|| JsonMap::new().into());
        #[cfg(feature = "schemas")]
        if let Some(Err(faults)) = self.input_schema.as_ref().map(|schema| schema.check(&input)) {
            return Err(TaskError::BadInput(faults.to_string()));
        }
        match input {
            Value::Object(keys) if !keys.contains_key("messages") => Ok(keys),
            Value::Object(_) => Err(TaskError::BadInput(
                "it can't have the key `messages`, which the description goes in".into(),
            )),
            _ => Err(TaskError::BadInput("it must be an object".into())),
        }
    }
}

pub struct Subagents {
    pub all: Vec<Subagent>,
    local: Option<Arc<Deployment>>,
    /// Places that only saved tasks still name.
    former: Mutex<HashMap<Location, Arc<Deployment>>>,
    #[cfg(feature = "http")]
    clients: asyncagent_http::Clients,
}

impl Subagents {
    pub fn new(
        specs: Vec<AsyncSubAgent>,
        local: Option<Arc<dyn Client>>,
    ) -> Result<Self, SpecError> {
        AsyncSubAgent::validate_all(&specs)?;
        let mut this = Self {
            all: Vec::new(),
            local: local.map(|client| Deployment::new(client, true)),
            former: Mutex::default(),
            #[cfg(feature = "http")]
            clients: Default::default(),
        };
        for spec in specs {
            let (location, deployment) = match (&spec.client, spec.base_url()?) {
                (Some(client), _) => (Location::Custom, this.shared(client.clone())),
                (None, Some(url)) => (
                    Location::Remote { url, protocol: spec.protocol },
                    this.shared(this.connect(&spec)?),
                ),
                (None, None) => {
                    let problem = "without one it runs in-process, which needs `.local(server.client())` on the builder";
                    (
                        Location::InProcess,
                        this.local.clone().ok_or_else(|| spec.invalid("url", problem))?,
                    )
                }
            };
            deployment.0.client.accepts(&spec)?;
            this.all.push(Subagent::new(spec, location, deployment)?);
        }
        Ok(this)
    }

    /// Subagents that share a client share its watcher.
    fn shared(&self, client: Arc<dyn Client>) -> Arc<Deployment> {
        let known = self.all.iter().find(|known| Arc::ptr_eq(&known.deployment.0.client, &client));
        known.map_or_else(|| Deployment::new(client, false), |known| known.deployment.clone())
    }

    /// The same subagents, with every in-process call refused for this reason.
    #[cfg(feature = "http")]
    pub fn without_local(&self, reason: &'static str) -> Result<Self, SpecError> {
        let specs = self.all.iter().map(|subagent| (*subagent.spec).clone());
        Self::new(specs.collect(), Some(Arc::new(Refusing(reason))))
    }

    pub fn named(&self, name: &str) -> Option<&Subagent> {
        self.all.iter().find(|subagent| subagent.spec.name == name)
    }

    pub fn local(&self) -> Option<&Arc<Link>> {
        self.local.as_ref().map(|deployment| &deployment.0)
    }

    /// A saved task is reached where it was launched, whatever its subagent says today, and only
    /// with credentials that are configured for that place.
    pub fn link_to(&self, record: &TaskRecord) -> Arc<Link> {
        let subagent = self.named(&record.agent_name);
        let is_there = |subagent: &&Subagent| subagent.location == record.location;
        let neighbour =
            || self.all.iter().filter(|_| record.location != Location::Custom).find(is_there);
        let configured =
            subagent.filter(is_there).or_else(neighbour).map(|subagent| &subagent.deployment);
        match configured.or(self.local.as_ref().filter(|_| record.location == Location::InProcess))
        {
            Some(deployment) => deployment.0.clone(),
            None => self.former(record).0.clone(),
        }
    }

    fn former(&self, record: &TaskRecord) -> Arc<Deployment> {
        let reach = || {
            let Location::Remote { url, protocol } = &record.location else { return None };
            let bare = AsyncSubAgent::new(&*record.agent_name, "", "")
                .with_url(url)
                .with_protocol(*protocol);
            self.connect(&bare.with_platform_key(false)).ok()
        };
        let deployment =
            || Deployment::new(reach().unwrap_or_else(|| Arc::new(Refusing(GONE))), false);
        self.former.lock().entry(record.location.clone()).or_insert_with(deployment).clone()
    }

    #[cfg(feature = "http")]
    fn connect(&self, spec: &AsyncSubAgent) -> Result<Arc<dyn Client>, SpecError> {
        self.clients.connect(spec)
    }

    #[cfg(not(feature = "http"))]
    fn connect(&self, spec: &AsyncSubAgent) -> Result<Arc<dyn Client>, SpecError> {
        Err(spec.invalid("url", "this build has no HTTP client: turn on the feature `http`"))
    }
}

const GONE: &str = "the task's subagent is no longer configured, so it can't be reached";

/// Stands in for a client that can't be had.
struct Refusing(&'static str);

#[async_trait]
impl Client for Refusing {
    async fn start(&self, _: Launch) -> Result<TaskRef, ClientError> {
        Err(ClientError::Refused(self.0.into()))
    }

    async fn check(&self, _: &TaskRef) -> Result<Observation, ClientError> {
        // Nothing will ever tell how such a task ended, so it must not stay open.
        match self.0 {
            GONE => Ok(Observation::failure(GONE)),
            reason => Err(ClientError::Refused(reason.into())),
        }
    }

    async fn update(&self, _: &TaskRef, _: RunRequest) -> Result<RunId, ClientError> {
        Err(ClientError::Refused(self.0.into()))
    }

    async fn cancel(&self, _: &TaskRef) -> Result<(), ClientError> {
        Err(ClientError::Refused(self.0.into()))
    }
}
