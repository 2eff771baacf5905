//! One reply, however many requests it takes. A passing fault is waited out, and a refusal is
//! met with a shorter or plainer view of the conversation.

use std::{pin::pin, time::Duration};

use asyncagent_asgi_local::open_files;
use asyncagent_core::Message;
use tokio::time::{Instant, sleep, timeout};

use super::{
    Provider,
    exchange::Exchange,
    fault::{self, Fault, Kind},
    gate::{Gate, Pass},
    view::View,
};
use crate::ModelRequest;

/// How often a reply that can't be read is asked for again.
const GARBLED_RETRIES: u32 = 2;

pub async fn reply(provider: &Provider, request: ModelRequest<'_>) -> Result<Message, Fault> {
    let key = provider.key();
    if let Some(variable) = provider.key_variable().filter(|_| key.is_none()) {
        return Err(Fault::new(
            Kind::Lasting,
            format!("it needs a key: set the variable {variable}"),
        ));
    }
    let key = key.unwrap_or_default();
    let gate = Gate::of(&provider.endpoint.url, &key);
    let exchange = Exchange::new(provider, &key, request);
    let mut view = View::new(&provider.endpoint, request);
    let mut patience = Patience { request, failing_since: None };
    let (mut pauses, mut garbled) = (fault::pauses(), 0);
    loop {
        let pass = patience.enter(&gate).await?;
        let socket = match request.attended {
            true => open_files::reserve_for_a_person().await,
            false => open_files::reserve().await,
        };
        let fault = match exchange.once(&view, &pass).await {
            Ok(reply) => return Ok(reply),
            Err(fault) => fault,
        };
        drop(socket);
        let own_pause = match fault.kind {
            Kind::Throttled => {
                pass.refused(&fault);
                // The gate sets the pace.
                Duration::ZERO
            }
            Kind::Passing => {
                drop(pass);
                pauses.next().unwrap_or_default()
            }
            Kind::Garbled if garbled < GARBLED_RETRIES => {
                garbled += 1;
                continue;
            }
            Kind::TooLong | Kind::Refused if view.concede(&fault) => continue,
            _ => return Err(fault),
        };
        metrics::counter!("asyncagent_retries_total", "of" => "model").increment(1);
        let left = patience.bear(&fault)?;
        sleep(fault.retry_after.unwrap_or_default().max(own_pause.min(left))).await;
    }
}

/// How much longer one call waits for its provider.
struct Patience<'a> {
    request: ModelRequest<'a>,
    failing_since: Option<Instant>,
}

impl Patience<'_> {
    /// Returns the time that is left, or the fault once waiting is no use.
    fn bear(&mut self, fault: &Fault) -> Result<Duration, Fault> {
        if self.failing_since.is_none() {
            tracing::warn!(cause = fault.summary, "the model call failed, and is tried again");
        }
        let waited = self.failing_since.get_or_insert_with(Instant::now).elapsed();
        let left = self.request.retry_for.saturating_sub(waited);
        let ending = match fault.retry_after {
            _ if left.is_zero() && waited.as_secs() == 0 => return Err(fault.clone()),
            _ if left.is_zero() => format!("for {} s", waited.as_secs()),
            Some(pause) if pause > left => {
                format!("and asked for a pause of {} s", pause.as_secs())
            }
            _ => {
                (self.request.on_wait)(&fault.summary);
                return Ok(left);
            }
        };
        Err(Fault { summary: format!("{} {ending}", fault.summary), ..fault.clone() })
    }

    /// Time in the queue counts only while the provider accepts no call at all.
    async fn enter<'g>(&mut self, gate: &'g Gate) -> Result<Pass<'g>, Fault> {
        let mut entering = pin!(gate.enter(self.request.attended));
        loop {
            if let Ok(pass) = timeout(Duration::from_secs(1), &mut entering).await {
                return Ok(pass);
            }
            match gate.trouble() {
                // Another call's pause isn't this one's to weigh.
                Some(fault) => _ = self.bear(&Fault { retry_after: None, ..fault })?,
                None if self.failing_since.take().is_some() => {}
                None => (self.request.on_wait)("it is at its rate limit"),
            }
        }
    }
}
