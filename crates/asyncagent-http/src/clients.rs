use std::{collections::HashMap, sync::Arc};

use asyncagent_core::{AsyncSubAgent, Client, Protocol, SpecError};
use parking_lot::Mutex;
use reqwest::header::{HeaderMap, HeaderValue};
use url::Url;

use crate::{
    Limits,
    beamweaver::Beamweaver,
    credentials,
    native::Detecting,
    threaded::{AgentProtocol, Threaded},
    transport::Transport,
};

type Key = (Url, Protocol, Vec<(String, HeaderValue)>);

/// Makes clients, and shares them: one for each URL, dialect and set of headers.
#[derive(Default)]
pub struct Clients {
    limits: Limits,
    made: Mutex<HashMap<Key, Arc<dyn Client>>>,
}

impl Clients {
    /// Clients with other limits than the default ones.
    pub fn with_limits(limits: Limits) -> Self {
        Self { limits, ..Self::default() }
    }

    /// The client for a subagent's `url`. Nothing is opened or sent until it is first used.
    pub fn connect(&self, spec: &AsyncSubAgent) -> Result<Arc<dyn Client>, SpecError> {
        let (url, headers) = address(spec)?;
        let mut sorted: Vec<_> =
            headers.iter().map(|(name, value)| (name.to_string(), value.clone())).collect();
        sorted.sort();

        let mut made = self.made.lock();
        let key = (url.clone(), spec.protocol, sorted);
        if let Some(client) = made.get(&key) {
            return Ok(client.clone());
        }
        let transport = Arc::new(Transport::new(url, headers, self.limits));
        let client: Arc<dyn Client> = match spec.protocol {
            Protocol::Langgraph => Arc::new(Detecting::new(transport)),
            Protocol::AgentProtocol => Arc::new(Threaded::new(transport, AgentProtocol::default())),
            Protocol::Beamweaver => Arc::new(Beamweaver(transport)),
            #[cfg(feature = "a2a")]
            Protocol::A2a => Arc::new(crate::a2a::A2a::new(transport)),
            _ => {
                return Err(
                    spec.invalid("protocol", "asyncagent-http was built without the feature `a2a`")
                );
            }
        };
        made.insert(key, client.clone());
        Ok(client)
    }
}

pub fn address(spec: &AsyncSubAgent) -> Result<(Url, HeaderMap), SpecError> {
    let url = spec.base_url()?.and_then(|url| url.parse::<Url>().ok());
    let url = url.ok_or_else(|| spec.invalid("url", "an HTTP client needs one"))?;
    let headers = credentials::headers(spec, &url, |name| std::env::var(name).ok())?;
    Ok((url, headers))
}
