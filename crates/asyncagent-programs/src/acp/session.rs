//! One run's conversation with an agent.

use std::{path::PathBuf, time::Duration};

use agent_client_protocol::{
    Error, ErrorCode,
    schema::ProtocolVersion,
    v1::schema::{
        Implementation, InitializeRequest, LoadSessionRequest, NewSessionRequest, PromptRequest,
        PromptResponse, RequestPermissionOutcome, SessionId, SessionUpdate, SetSessionModeRequest,
        StopReason,
    },
};
use asyncagent_asgi_local::{GraphError, RunContext, Step};
use asyncagent_core::{Message, Usage, one_line};
use tokio::time::timeout;

use super::{
    link::{Event, Link},
    permission::{self, Refusal},
    transcript::{Transcript, text_of},
};
use crate::{instructions, last_words};

/// Long enough for `npx` to fetch an agent the first time.
const START_LIMIT: Duration = Duration::from_secs(120);
/// The thread's state: the agent's session, and how many of the thread's messages it has been given.
const STATE: &str = "acp";
const SESSION: &str = "session";
const GIVEN: &str = "given";

const GO_ON: &str = "You were interrupted. Go on with the task from where you were, and don't repeat what is \
    done. If you were waiting for permission, ask for it again.";

pub struct Session {
    run: RunContext,
    pub link: Link,
    folder: PathBuf,
    transcript: Transcript,
    /// Set once what the agent sends is news, and no longer a replay.
    id: Option<SessionId>,
    /// The user's words in a replay.
    replayed: String,
    refusals: Vec<Refusal>,
}

impl Session {
    pub fn new(run: RunContext, link: Link, folder: PathBuf) -> Self {
        let transcript = Transcript::new(run.clone());
        Self {
            run,
            link,
            folder,
            transcript,
            id: None,
            replayed: String::new(),
            refusals: Vec::new(),
        }
    }

    /// Opens the task's session, and says what to send it.
    pub async fn open(&mut self, mode: Option<&str>) -> Result<(SessionId, String), GraphError> {
        let begun = timeout(START_LIMIT, self.begin(self.folder.clone(), mode)).await;
        begun.map_err(|_| "it didn't start a session in two minutes")?
    }

    pub async fn work(&mut self, id: SessionId, prompt: String) -> Result<Step, GraphError> {
        let outcome = self.converse(id, prompt).await;
        if outcome.is_err() && !self.transcript.has_acted {
            // It may have refused the prompt, for want of a login, so the next run sends that too.
            let before = self.run.state().get(STATE).map(|saved| saved[GIVEN].clone());
            self.run
                .save(Step::default().with_state(STATE, GIVEN, before.unwrap_or_default()))
                .await?;
        }
        outcome
    }

    async fn converse(&mut self, id: SessionId, mut prompt: String) -> Result<Step, GraphError> {
        self.id = Some(id.clone());
        let mut usage = Usage::default();
        let reason = loop {
            let end = self.prompt(&id, prompt).await?;
            usage += end.usage.as_ref().map(usage_of).unwrap_or_default();
            // A refusal ends some agents' turns, and the protocol has no place for its reason.
            let is_cut_short =
                end.stop_reason == StopReason::Cancelled || !self.transcript.has_draft();
            let refusals = std::mem::take(&mut self.refusals);
            let untold: Vec<_> = refusals
                .iter()
                .filter(|it| is_cut_short || it.reason.is_some())
                .map(told)
                .collect();
            if untold.is_empty()
                || !matches!(end.stop_reason, StopReason::EndTurn | StopReason::Cancelled)
            {
                break end.stop_reason;
            }
            prompt = format!("{}\nGo on without it, or say why you can't.", untold.join("\n"));
            let mut messages = self.transcript.take_unfinished();
            messages.extend(
                self.transcript.take_draft().into_iter().chain([Message::system(&*prompt)]),
            );
            self.run.save(messages).await?;
        };

        let mut messages = self.transcript.take_unfinished();
        let last = self.transcript.take_draft().unwrap_or_else(|| Message::ai(""));
        messages.push(if usage.is_zero() { last } else { last.with_usage(usage) });
        let failure = match reason {
            StopReason::EndTurn if self.transcript.has_acted => return Ok(messages.into()),
            StopReason::EndTurn => {
                format!("it ended its turn with no reply. {}", last_words(&self.link.log.borrow()))
            }
            StopReason::Refusal => "its model refused the task".into(),
            StopReason::MaxTokens => "it reached its model's token limit".into(),
            StopReason::MaxTurnRequests => "it reached its limit of model calls".into(),
            other => format!("it stopped before it was done ({other:?})"),
        };
        self.run.save(messages).await?;
        Err(failure.trim_end().into())
    }

    async fn begin(
        &mut self,
        folder: PathBuf,
        mode: Option<&str>,
    ) -> Result<(SessionId, String), GraphError> {
        let (run, agent) = (self.run.clone(), self.link.agent.clone());
        let us = Implementation::new("asyncagent", env!("CARGO_PKG_VERSION"));
        let hello = agent.send_request(InitializeRequest::new(ProtocolVersion::V1).client_info(us));
        let hello = self.reply(hello.block_task()).await?.map_err(explain)?;
        if hello.protocol_version != ProtocolVersion::V1 {
            return Err(
                format!("it speaks version {} of ACP, and not 1", hello.protocol_version).into()
            );
        }

        let saved = run.state().get(STATE).cloned().unwrap_or_default();
        let given = saved[GIVEN].as_u64().unwrap_or(0) as usize;
        let mut loaded = Err("it can't load a session".to_owned());
        if let Some(id) = saved[SESSION].as_str().filter(|_| hello.agent_capabilities.load_session)
        {
            let load = agent.send_request(LoadSessionRequest::new(id.to_owned(), folder.clone()));
            loaded =
                self.reply(load.block_task()).await?.map(|_| SessionId::new(id)).map_err(explain);
        }
        let is_resumed = given >= run.given().len() && given > 0;
        let is_asked_for = run.run().is_retry() && run.attempt() == 1;
        let mut step = Step::default().with_activity("thinking");
        let (id, prompt) = match loaded {
            Ok(id) if is_resumed => (id, self.words_to_go_on()),
            Ok(id) => (id, instructions::alone(&run.given()[given..])),
            Err(why) if is_resumed && !is_asked_for => {
                return Err(format!("it was interrupted, and its session can't be loaded ({why}). Its work so far is kept").into());
            }
            Err(why) => {
                let new = agent.send_request(NewSessionRequest::new(folder));
                let id = self.reply(new.block_task()).await?.map_err(explain)?.session_id;
                if given > 0 {
                    let note = format!(
                        "Its session can't be loaded ({why}), so a new one is given this conversation."
                    );
                    step.messages.push(Message::system(note));
                }
                (id, instructions::with_history(run.given()))
            }
        };
        if let Some(mode) = mode {
            let set = agent.send_request(SetSessionModeRequest::new(id.clone(), mode.to_owned()));
            let refused = |error| format!("it has no mode `{mode}`: {}", explain(error));
            self.reply(set.block_task()).await?.map_err(refused)?;
        }
        // Saved first, so that no restart sends it again.
        let step = step.with_state(STATE, SESSION, id.to_string().into());
        run.save(step.with_state(STATE, GIVEN, run.given().len().into())).await?;
        Ok((id, prompt))
    }

    /// The restart may have come between saving that the prompt was sent, and sending it.
    fn words_to_go_on(&self) -> String {
        let input = self.run.given().get(self.run.run().input.start..).unwrap_or_default();
        let prompt = instructions::alone(input);
        let has_begun = !self.run.output().is_empty() || self.run.run().is_answer();
        if has_begun || self.replayed.contains(prompt.trim()) { GO_ON.into() } else { prompt }
    }

    async fn prompt(&mut self, id: &SessionId, text: String) -> Result<PromptResponse, GraphError> {
        let sent = self.link.agent.send_request(PromptRequest::new(id.clone(), vec![text.into()]));
        let turn = self.link.turn.clone();
        turn.send_replace(Some(id.clone()));
        // A cancel drops this future, and then waits for the turn's end.
        let end = tokio::spawn(async move {
            let end = sent.block_task().await;
            turn.send_replace(None);
            end
        });
        Ok(self.reply(end).await??.map_err(explain)?)
    }

    /// Takes in what the agent sends until a request has its reply.
    async fn reply<T>(&mut self, reply: impl Future<Output = T>) -> Result<T, GraphError> {
        let (mut reply, process) = (std::pin::pin!(reply), self.link.process.clone());
        loop {
            tokio::select! {
                biased;
                Some(event) = self.link.events.recv() => self.take(event).await?,
                reply = &mut reply => {
                    while let Ok(event) = self.link.events.try_recv() {
                        self.take(event).await?;
                    }
                    return Ok(reply);
                }
                _ = process.ended() => return Err("it gave no reply".into()),
            }
        }
    }

    async fn take(&mut self, event: Event) -> Result<(), GraphError> {
        match (event, &self.id) {
            (Event::Update(news), Some(id)) if news.session_id == *id => {
                self.transcript.add(news.update).await?
            }
            (Event::Update(replay), None) => {
                if let SessionUpdate::UserMessageChunk(chunk) = replay.update {
                    self.replayed += &text_of(&chunk.content);
                }
            }
            (Event::Update(_), _) => {}
            (Event::Permission(_, decide), None) => {
                drop(decide.send(RequestPermissionOutcome::Cancelled))
            }
            (Event::Permission(request, decide), Some(_)) => {
                let call = self.transcript.merge(request.tool_call).clone();
                self.transcript.flush(one_line(&call.title, 200)).await?;
                let (outcome, refusal) = tokio::select! {
                    decided = permission::ask(&self.run, &self.folder, &call, &request.options) => decided?,
                    // The question stays open, and its answer starts the agent again.
                    _ = self.link.process.ended() => return Err("it gave up waiting".into()),
                };
                match refusal {
                    Some(refusal) => self.refusals.push(refusal),
                    None => self.transcript.show_start(&call).await?,
                }
                let _ = decide.send(outcome);
            }
        }
        Ok(())
    }
}

fn told(Refusal { title, reason }: &Refusal) -> String {
    let said = reason.as_ref().map(|reason| format!(" They said: {reason}")).unwrap_or_default();
    format!("A person refused this, so it was not done: {}.{said}", one_line(title, 200))
}

fn usage_of(usage: &agent_client_protocol::v1::schema::Usage) -> Usage {
    let (read, written) =
        (usage.cached_read_tokens.unwrap_or(0), usage.cached_write_tokens.unwrap_or(0));
    let output = usage.output_tokens.saturating_add(usage.thought_tokens.unwrap_or(0));
    Usage::new(usage.total_tokens.saturating_sub(output).max(usage.input_tokens), output)
        .with_cached(read, written)
}

fn explain(error: Error) -> String {
    let details = error.data.map(|data| format!(" ({})", one_line(&data.to_string(), 1_000)));
    let said = format!("{}{}", error.message, details.unwrap_or_default());
    match error.code {
        ErrorCode::AUTH_REQUIRED => format!(
            "it needs a login: log in with its own command, or give it its key in `env`. It said: {said}"
        ),
        _ => said,
    }
}
