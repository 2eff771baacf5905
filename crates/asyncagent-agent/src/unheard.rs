//! An outcome counts as told once its notice is saved. If the model call that should answer it
//! fails, the supervisor is woken again until one succeeds.

use std::time::Duration;

use asyncagent_asgi_local::{GraphError, Step};
use asyncagent_core::{Message, Role, Status, clock};
use asyncagent_middleware::is_notice;
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::{limits::LIMIT, session::Session};

const KEY: &str = "unheard";
const ENTRY: &str = "since";
const FIRST_PAUSE: Duration = Duration::from_secs(5);
const LONGEST_PAUSE: Duration = Duration::from_secs(3600);

/// The first of the runs that have failed in a row.
#[derive(Serialize, Deserialize)]
struct Since {
    run: u64,
    /// The id of the model's last whole reply, which a success would have changed.
    reply_id: Option<String>,
}

pub fn is_whole_reply(message: &&Message) -> bool {
    message.role == Role::Ai && !message.is_partial()
}

impl Session<'_> {
    /// The messages since the model's last whole reply that tell of an outcome.
    pub fn unheard(&self) -> impl Iterator<Item = &Message> {
        let subagents = self.agent.subagents.as_ref();
        let unread = self.conversation.messages.iter().rev().take_while(|it| !is_whole_reply(it));
        unread.filter(move |message| subagents.is_some_and(|ours| ours.tells_outcome(message)))
    }

    /// During a standby, how long to wait before the model is asked again, if it has to be.
    pub async fn pause_before_retry(&self) -> Result<Option<Duration>, GraphError> {
        let last = self.run.run();
        // A model that called tools until it met a limit would only go on doing so.
        let met_limit = last.status == Status::Timeout
            || last.error.as_ref().is_some_and(|error| error.starts_with(LIMIT));
        let failed = matches!(last.status, Status::Error | Status::Timeout);
        if !failed || !self.unheard().any(|message| is_notice(message) || !met_limit) {
            return Ok(None);
        }
        if last.updated_at < self.agent.made_at {
            return Ok(Some(Duration::ZERO));
        }

        let reply = self.conversation.messages.iter().rfind(is_whole_reply);
        let now = Since { run: last.number, reply_id: reply.and_then(|reply| reply.id.clone()) };
        let saved = self.run.state().get(KEY).and_then(|it| Since::deserialize(&it[ENTRY]).ok());
        let retries = match saved.filter(|since| since.reply_id == now.reply_id) {
            Some(since) => last.number.saturating_sub(since.run),
            None => {
                self.run.save(Step::default().with_state(KEY, ENTRY, json!(now))).await?;
                0
            }
        };
        let pause = (FIRST_PAUSE * (1 << retries.min(16))).min(LONGEST_PAUSE);
        Ok(Some(pause.saturating_sub(clock::between(last.updated_at, clock::now()))))
    }
}
