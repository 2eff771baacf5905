use std::net::{IpAddr, Ipv4Addr};

use async_trait::async_trait;
use serde_json::Value;
use url::{Host, Url};

/// One attempt to tell a receiver that a run ended.
#[derive(Clone)]
pub struct WebhookCall {
    /// The same on every attempt, so that the receiver can spot repeats.
    pub id: String,
    /// Where to post.
    pub url: String,
    /// Whether the URL may lead to a private or loopback address.
    pub allow_private: bool,
    /// What to post.
    pub body: Value,
}

/// Why a webhook wasn't delivered. The text never quotes the URL, which may hold a token.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum WebhookError {
    /// Worth trying again.
    #[error("{0}")]
    Failed(String),
    /// It will never work.
    #[error("{0}")]
    Refused(String),
}

/// Posts webhooks for a server. `asyncagent-http` has one.
#[async_trait]
pub trait WebhookSender: Send + Sync + 'static {
    /// Makes one attempt, in at most 15 seconds. The server does the retrying.
    async fn send(&self, call: WebhookCall) -> Result<(), WebhookError>;
}

/// Whether an address is on the public internet, by IANA's special-purpose registries.
pub fn is_public_address(address: IpAddr) -> bool {
    match address {
        IpAddr::V4(address) => !matches!(
            address.octets(),
            [0 | 10 | 127 | 224.., ..]
                | [100, 64..=127, ..]
                | [169, 254, ..]
                | [172, 16..=31, ..]
                | [192, 0, 0 | 2, _]
                | [192, 88, 99, _]
                | [192, 168, ..]
                | [198, 18 | 19, ..]
                | [198, 51, 100, _]
                | [203, 0, 113, _]
        ),
        IpAddr::V6(address) => match address.segments() {
            // IPv4 inside IPv6: mapped, NAT64 and 6to4.
            [0, 0, 0, 0, 0, 0xffff, high, low]
            | [0x64, 0xff9b, 0, 0, 0, 0, high, low]
            | [0x2002, high, low, ..] => {
                is_public_address(Ipv4Addr::from(u32::from(high) << 16 | u32::from(low)).into())
            }
            [0x2001, 0..=0x1ff | 0xdb8, ..] | [0x3fff, ..] => false,
            [first, ..] => (0x2000..=0x3fff).contains(&first),
        },
    }
}

/// Whether a URL's host is private on its face. Any other name must still resolve to
/// [public addresses](is_public_address) only.
pub fn has_private_host(url: &Url) -> bool {
    match url.host() {
        Some(Host::Ipv4(address)) => !is_public_address(address.into()),
        Some(Host::Ipv6(address)) => !is_public_address(address.into()),
        Some(Host::Domain(name)) => {
            name.trim_end_matches('.').rsplit('.').next() == Some("localhost")
        }
        None => true,
    }
}
