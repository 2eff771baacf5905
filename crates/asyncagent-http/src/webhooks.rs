use std::{io, sync::Arc, time::Duration};

use asyncagent_core::{
    WebhookCall, WebhookError, WebhookSender, async_trait, has_private_host, is_public_address,
    parse_http_url,
};
use reqwest::{
    dns::{Addrs, Name, Resolve, Resolving},
    redirect,
};
use tokio::sync::OnceCell;

use crate::{credentials::is_loopback, transport::root_cause};

const PRIVATE: &str = "the webhook leads to a private address";

/// Posts a server's webhooks, each with its id in the header `webhook-id`.
#[derive(Default)]
pub struct Webhooks {
    /// By whether they are guarded, and whether they use the system's proxy.
    clients: [OnceCell<reqwest::Client>; 3],
}

/// The check is on the addresses that are connected to, so a name can't change after it.
struct PublicOnly;

impl Resolve for PublicOnly {
    fn resolve(&self, name: Name) -> Resolving {
        Box::pin(async move {
            let addresses: Vec<_> = tokio::net::lookup_host((name.as_str(), 0)).await?.collect();
            match addresses.iter().all(|address| is_public_address(address.ip())) {
                true => Ok(Box::new(addresses.into_iter()) as Addrs),
                false => Err(io::Error::other(PRIVATE).into()),
            }
        })
    }
}

#[async_trait]
impl WebhookSender for Webhooks {
    async fn send(&self, call: WebhookCall) -> Result<(), WebhookError> {
        let url = parse_http_url(&call.url).map_err(WebhookError::Refused)?;
        let guarded = !call.allow_private;
        if guarded && has_private_host(&url) {
            return Err(WebhookError::Refused(PRIVATE.into()));
        }
        // A proxy would resolve the name itself, past the check.
        let direct = guarded || is_loopback(&url);
        let client =
            self.clients[usize::from(guarded) + usize::from(direct)].get_or_try_init(|| async {
                let builder = reqwest::Client::builder()
                    .redirect(redirect::Policy::none())
                    .timeout(Duration::from_secs(15));
                let builder = if direct { builder.no_proxy() } else { builder };
                let builder =
                    if guarded { builder.dns_resolver(Arc::new(PublicOnly)) } else { builder };
                builder.build().map_err(root_cause)
            });
        let client = client.await.map_err(WebhookError::Failed)?;
        let request = client.post(url).header("webhook-id", call.id).json(&call.body);
        let request =
            call.headers.into_iter().fold(request, |it, (name, value)| it.header(name, value));
        let response = request.send().await;
        match response.map(|response| response.status()).map_err(root_cause) {
            Ok(status) if status.is_success() => Ok(()),
            Ok(status) if status.is_redirection() || status == 410 => {
                Err(WebhookError::Refused(format!("it answered {status}")))
            }
            Ok(status) => Err(WebhookError::Failed(format!("it answered {status}"))),
            Err(cause) if cause == PRIVATE => Err(WebhookError::Refused(cause)),
            Err(cause) => Err(WebhookError::Failed(cause)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_name_that_resolves_to_loopback_is_refused() {
        let error = PublicOnly.resolve("localhost".parse().unwrap()).await.err().unwrap();
        assert_eq!(error.to_string(), PRIVATE);
    }
}
