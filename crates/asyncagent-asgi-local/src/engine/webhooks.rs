//! Delivers the webhooks that were stored with their runs' ends, at least once each.

use std::{
    collections::HashMap,
    sync::{Arc, Weak},
    time::Duration,
};

use asyncagent_core::{WebhookCall, WebhookError, WebhookSender, clock, parse_http_url};
use serde_json::{Value, json};
use tokio::{
    sync::{Notify, Semaphore},
    task::JoinSet,
    time::{sleep, timeout},
};

use super::{Engine, outlast_store};
use crate::{
    Documents, Run, ServerError, assistant_id, langgraph_status, open_files,
    store::{Delivery, StateQuery},
};

/// How many calls may be under way at once.
const IN_FLIGHT: usize = 1024;
/// How many of them may be to one server.
const PER_RECEIVER: usize = 64;
/// With waits that double from a second up to an hour, this spans about a day.
const MAX_ATTEMPTS: u32 = 35;
/// After this long an attempt counts as lost with its process. Senders give up sooner.
const LEASE: Duration = Duration::from_secs(20);

pub async fn deliver_forever(
    engine: Weak<Engine>,
    sender: Arc<dyn WebhookSender>,
    due: Arc<Notify>,
) {
    let (mut calls, mut receivers) = (JoinSet::new(), HashMap::<String, Arc<Semaphore>>::new());
    loop {
        let Some(strong) = engine.upgrade() else { return };
        while calls.try_join_next().is_some() {}
        let room = IN_FLIGHT - calls.len();
        let take = || async {
            Ok(strong.store.take_webhooks(clock::now(), clock::after(LEASE), room).await?)
        };
        let Ok((taken, next_due)) = outlast_store(take).await else { return };
        for delivery in taken {
            let url = delivery
                .run
                .settings
                .webhook
                .as_ref()
                .and_then(|webhook| parse_http_url(&webhook.url).ok());
            let receiver =
                receivers.entry(url.map(|url| url.authority().into()).unwrap_or_default());
            let turns = receiver.or_insert_with(|| Arc::new(Semaphore::new(PER_RECEIVER))).clone();
            calls.spawn(attempt(strong.clone(), sender.clone(), delivery, turns));
        }
        receivers.retain(|_, turns| Arc::strong_count(turns) > 1);
        // Another process may die and leave its webhooks to us.
        let look_again = strong.store.sweep_interval().map(|_| LEASE);
        let wait = next_due.map(clock::until).into_iter().chain(look_again).min();
        drop(strong);
        tokio::select! {
            () = due.notified() => {}
            Some(_) = calls.join_next() => {}
            () = sleep(wait.unwrap_or_default()), if wait.is_some() && calls.len() < IN_FLIGHT => {}
        }
    }
}

async fn attempt(
    engine: Arc<Engine>,
    sender: Arc<dyn WebhookSender>,
    delivery: Delivery,
    turns: Arc<Semaphore>,
) -> Result<(), ServerError> {
    let Delivery { id, run, attempts } = delivery;
    let room = async { (turns.acquire().await, open_files::reserve().await) };
    // Waiting past its lease would have it taken, and sent, a second time.
    let Ok(_room) = timeout(Duration::from_millis(500), room).await else {
        // Its receiver is slow, or files are short. It makes way for others, and this doesn't count as an attempt.
        return Ok(engine
            .store
            .settle_webhook(&id, Some((clock::after(LEASE), attempts - 1)))
            .await?);
    };
    let mut retry_at = None;
    if let Some(webhook) = run.settings.webhook.clone() {
        let (headers, body) = match contents(&engine, &id, &run).await {
            Err(error @ ServerError::Damaged(_)) => {
                tracing::error!(thread_id = %run.thread_id, run_id = %run.id, %error, "a webhook is given up");
                return Ok(engine.store.settle_webhook(&id, None).await?);
            }
            body => body?,
        };
        let call = WebhookCall {
            id: id.clone(),
            url: webhook.url,
            allow_private: webhook.allow_private,
            headers,
            body,
        };
        let sent = sender.send(call).await;
        if sent.is_err() {
            metrics::counter!("asyncagent_webhook_failures_total", "graph" => run.graph_id.clone())
                .increment(1);
        }
        match sent {
            Ok(()) => {}
            Err(WebhookError::Failed(error)) if attempts < MAX_ATTEMPTS => {
                tracing::warn!(thread_id = %run.thread_id, run_id = %run.id, attempts, error, "a webhook failed, and will be retried");
                let seconds = 2_u64.saturating_pow(attempts - 1).min(3600);
                retry_at = Some((clock::after(Duration::from_secs(seconds)), attempts));
            }
            Err(error) => {
                tracing::error!(thread_id = %run.thread_id, run_id = %run.id, attempts, %error, "a webhook is given up")
            }
        }
    }
    Ok(engine.store.settle_webhook(&id, retry_at).await?)
}

async fn contents(
    engine: &Arc<Engine>,
    id: &str,
    run: &Run,
) -> Result<(Vec<(&'static str, String)>, Value), ServerError> {
    #[cfg(feature = "a2a")]
    if let Some(push) = crate::a2a::Push::of(run) {
        return push.notification(&crate::Server::of(engine), run).await;
    }
    Ok((Vec::new(), payload(engine, id, run).await?))
}

/// The fields of LangGraph's payload, without the run's context, which may hold secrets.
async fn payload(engine: &Engine, id: &str, run: &Run) -> Result<Value, ServerError> {
    let end = run.messages.as_ref().map_or(0, |messages| messages.end);
    let asked = run.question.as_ref().map(|question| ("__interrupt__", json!([question])));
    let own = Documents::read(&engine.store.state(&run.thread_id, StateQuery::Unshelved).await?);
    let values = match own {
        Some(own) => serde_json::from_str(own.values(true, asked)?.get()).unwrap_or_default(),
        None => {
            let messages = json!(engine.store.messages(&run.thread_id, 0..end).await?);
            Value::from_iter([("messages", messages)].into_iter().chain(asked))
        }
    };
    Ok(json!({
        "webhook_id": id,
        "run_id": run.id,
        "thread_id": run.thread_id,
        "graph_id": run.graph_id,
        "assistant_id": assistant_id(&run.graph_id),
        "status": langgraph_status(&run.status),
        "task_status": run.status,
        "metadata": run.settings.metadata,
        "error": run.error,
        "values": values,
        "created_at": run.created_at,
        "run_started_at": run.started_at,
        "run_ended_at": run.updated_at,
        "webhook_sent_at": clock::now(),
    }))
}
