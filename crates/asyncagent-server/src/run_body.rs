//! The request that creates a run, in either dialect.

use std::{collections::HashMap, sync::Arc, time::Duration};

use asyncagent_asgi_local::{
    Answer, Listener, NewRun, Run, RunSettings, SUBGRAPHS, ServerError, Strategy, Webhook,
};
use asyncagent_core::{
    AsyncSubAgent, JsonMap, Message, Question, Role, ThreadId, Uuid, has_private_host, one_line,
    parse_http_url,
};
use axum::http::HeaderMap;
use serde::Deserialize;
use serde_json::Value;

use crate::{
    api::App,
    error::{Refusal, Result},
    extract::{Ids, canonical, or_default, refuse_options, trace},
    ids,
    routes::assistants,
    stream::Modes,
    wire::message_id,
};

#[derive(Deserialize)]
pub struct RunBody {
    assistant_id: Option<String>,
    agent_id: Option<String>,
    pub thread_id: Option<String>,
    input: Option<Value>,
    messages: Option<Vec<Message>>,
    command: Option<JsonMap>,
    #[serde(default, deserialize_with = "or_default")]
    metadata: JsonMap,
    #[serde(default, deserialize_with = "or_default")]
    config: JsonMap,
    #[serde(default, deserialize_with = "or_default")]
    context: JsonMap,
    webhook: Option<String>,
    #[serde(default, deserialize_with = "or_default")]
    multitask_strategy: Strategy,
    if_not_exists: Option<IfNotExists>,
    on_disconnect: Option<OnDisconnect>,
    on_completion: Option<OnCompletion>,
    #[serde(default)]
    stream_mode: Value,
    #[serde(default, deserialize_with = "or_default")]
    stream_subgraphs: bool,
    run_id: Option<Uuid>,
    thread_metadata: Option<JsonMap>,
    timeout_seconds: Option<f64>,
    max_tasks: Option<usize>,
    #[serde(default, deserialize_with = "or_default")]
    keep_settings: bool,
    #[serde(default, deserialize_with = "or_default")]
    keep_question: bool,
    #[serde(default, deserialize_with = "or_default")]
    retry: bool,
    #[serde(flatten)]
    rest: JsonMap,
}

#[derive(Deserialize, PartialEq)]
#[serde(rename_all = "lowercase")]
enum IfNotExists {
    Create,
    Reject,
}

#[derive(Deserialize, PartialEq)]
#[serde(rename_all = "lowercase")]
enum OnDisconnect {
    Cancel,
    Continue,
}

#[derive(Deserialize, PartialEq)]
#[serde(rename_all = "lowercase")]
enum OnCompletion {
    Delete,
    Keep,
}

/// A run, and what its request asked to happen around it.
pub struct Created {
    pub run: Arc<Run>,
    pub open_dialect: bool,
    pub cancel_on_disconnect: bool,
    /// Whether to delete the thread once the outcome has been sent.
    pub temporary: bool,
    /// For a graph that keeps its own state, if the request stays. It has been listening from the start.
    pub listener: Option<Listener>,
}

/// Who is there for a run's outcome.
#[derive(Clone, Copy, PartialEq)]
pub enum Presence {
    Nobody,
    /// A person, through another request.
    Watching,
    /// The request itself, which waits.
    Waiting,
    /// The request itself, which streams.
    Streaming,
}

impl RunBody {
    pub async fn create(
        mut self,
        app: &App,
        path: &Ids,
        headers: &HeaderMap,
        presence: Presence,
    ) -> Result<Created> {
        let attended = matches!(presence, Presence::Waiting | Presence::Streaming);
        let thread = path.has_thread().then(|| path.thread());
        let open_dialect = thread.is_none() && self.assistant_id.is_none();
        let named = thread.or_else(|| self.thread_id.as_deref().map(canonical));
        let key = match headers.get("idempotency-key") {
            Some(key) => Some(ids::for_idempotency_key(app, key.as_bytes()).await?),
            None => None,
        };
        if self.run_id.as_ref().is_some_and(ids::is_for_a_key) {
            return Err(Refusal::invalid(
                "`run_id` has a form that only the server gives: choose another",
            ));
        }
        self.run_id = self.run_id.or(key);
        let temporary = match self.on_completion {
            Some(OnCompletion::Delete) if !attended || named.is_some() => {
                return Err(Refusal::unsupported("on_completion: delete"));
            }
            Some(OnCompletion::Keep) => false,
            // A webhook reads the thread later, and a repeated request must find the run.
            _ => attended && named.is_none() && self.webhook.is_none() && self.run_id.is_none(),
        };
        let cancel_on_disconnect =
            self.on_disconnect.as_ref().map_or(open_dialect, |mode| *mode == OnDisconnect::Cancel);
        let creates = named.is_none() || self.if_not_exists == Some(IfNotExists::Create);
        let thread_id =
            named.unwrap_or_else(|| self.run_id.map_or_else(ThreadId::generate, ThreadId::from));
        if creates && key.is_none_or(|key| thread_id != ThreadId::from(key)) {
            ids::require_choosable(app, &thread_id).await?;
        }

        let mut run = self.into_run(app, &thread_id, open_dialect, creates).await?;
        run.settings.attended = presence != Presence::Nobody;
        run.settings.trace = trace(headers);
        drop_stored_messages(app, &thread_id, &mut run).await?;
        let listener =
            (attended && app.server.keeps_own_state(&run.graph_id)).then(|| match presence {
                Presence::Streaming => {
                    app.server.listen(&thread_id, Modes::or_usual(&run.settings.stream_modes))
                }
                _ => app.server.listen_for_last_states(&thread_id),
            });
        let run = app.server.create_run(&thread_id, run).await?;
        Ok(Created { run, open_dialect, cancel_on_disconnect, temporary, listener })
    }

    async fn into_run(
        mut self,
        app: &App,
        thread_id: &ThreadId,
        open_dialect: bool,
        creates: bool,
    ) -> Result<NewRun> {
        let options = [
            "interrupt_before",
            "interrupt_after",
            "checkpoint",
            "checkpoint_id",
            "after_seconds",
            "feedback_keys",
        ];
        refuse_options(&self.rest, "", &options)?;
        let graph_id = match self.assistant_id.take().or(self.agent_id.take()) {
            Some(id) => assistants::graph_for(app, id).await?,
            None if open_dialect && let [only] = &app.server.graph_ids()[..] => only.clone(),
            None => return Err(Refusal::invalid("`assistant_id` (or `agent_id`) is required")),
        };

        let takes_anything = app.server.keeps_own_state(&graph_id) && self.messages.is_none();
        let input = match self.input.take() {
            Some(input) if takes_anything => vec![whole(&input)],
            input => messages(self.messages.take(), input)?,
        };
        let mut run = NewRun::new(graph_id, input);
        run.is_retry = self.retry;
        if let Some(mut command) = self.command.take() {
            refuse_options(&command, "command.", &["update", "goto"])?;
            run.answer = command.remove("resume").filter(|resume| !resume.is_null()).map(answer);
        }
        let names_a_question = run.answer.as_ref().is_some_and(|it| it.question_id.is_some());
        if takes_anything && run.messages.is_empty() && !names_a_question {
            go_on(&mut run, app.server.thread(thread_id).await?.question())?;
        }
        let given = [!run.messages.is_empty(), run.answer.is_some(), run.is_retry];
        if given.iter().filter(|given| **given).count() != 1 {
            return Err(Refusal::invalid(
                "give one of `input` with `messages`, `command.resume` and `retry`",
            ));
        }

        self.fill(&mut run.settings, app)?;
        (run.id, run.max_tasks) = (self.run_id.map(Into::into), self.max_tasks);
        (run.keeps_settings, run.keeps_question) = (self.keep_settings, self.keep_question);
        run.new_thread = creates.then(|| self.thread_metadata.unwrap_or_default());
        Ok(run)
    }

    fn fill(&mut self, settings: &mut RunSettings, app: &App) -> Result<()> {
        let mut nested = |name| match self.config.remove(name) {
            Some(Value::Object(fields)) => fields,
            _ => JsonMap::new(),
        };
        let (mut context, mut metadata) = (nested("configurable"), nested("metadata"));
        refuse_options(&context, "config.configurable.", &["checkpoint_id"])?;
        context.append(&mut self.context);
        metadata.append(&mut self.metadata);
        (settings.context, settings.metadata) = (Arc::new(context), metadata);
        settings.strategy = self.multitask_strategy;
        settings.stream_modes = Modes::names(&self.stream_mode)?;
        if self.stream_subgraphs {
            settings.stream_modes =
                [Modes::or_usual(&settings.stream_modes), vec![SUBGRAPHS.into()]].concat();
        }
        let Tuning { recursion_limit, tags } =
            Tuning::deserialize(&self.config).map_err(|error| {
                Refusal::invalid(format!(
                    "`config.recursion_limit` or `config.tags` is not valid: {error}"
                ))
            })?;
        (settings.recursion_limit, settings.tags) = (recursion_limit.map(Into::into), tags);
        settings.webhook = self.webhook.take().map(|url| webhook(app, url)).transpose()?;
        settings.timeout = self.timeout_seconds.map(timeout).transpose()?;
        Ok(())
    }
}

/// With no input, LangGraph goes on from where it was. Any answer passes a breakpoint.
fn go_on(run: &mut NewRun, open: Option<&Question>) -> Result<()> {
    match open {
        Some(pause) if pause.is_pause() => {
            run.answer = Some(Answer { question_id: Some(pause.id.clone()), value: true.into() });
        }
        Some(_) if run.answer.is_none() => {
            return Err(Refusal::invalid(
                "the graph waits at an interrupt: give `command.resume`, or new `input`",
            ));
        }
        _ => run.is_retry |= run.answer.is_none(),
    }
    Ok(())
}

#[derive(Deserialize)]
struct Tuning {
    recursion_limit: Option<std::num::NonZeroU32>,
    #[serde(default, deserialize_with = "or_default")]
    tags: Vec<String>,
}

/// The message that carries any input, with text for a person to know it by.
fn whole(input: &Value) -> Message {
    let messages = &input["messages"];
    let last = messages.as_array().and_then(|all| all.last()).unwrap_or(messages);
    let text = Message::deserialize(last)
        .map_or_else(|_| one_line(&input.to_string(), 2_000), |it| it.text().into());
    Message::human(text).with_whole_input(input)
}

/// The input's keys other than `messages` go with the last message, as the task's structured input.
fn messages(beside: Option<Vec<Message>>, input: Option<Value>) -> Result<Vec<Message>> {
    let (within, keys) = match input {
        None => (None, JsonMap::new()),
        Some(text @ Value::String(_)) => (Some(text), JsonMap::new()),
        Some(Value::Object(mut keys)) => (keys.remove("messages").filter(|it| !it.is_null()), keys),
        Some(_) => return Err(Refusal::invalid("`input` must be an object with `messages`")),
    };
    let mut messages = match beside {
        Some(messages) => messages,
        None => within.map_or(Ok(Vec::new()), read_messages)?,
    };
    if !keys.is_empty() {
        let last =
            messages.pop_if(|last| last.role == Role::Human).unwrap_or_else(|| Message::human(""));
        messages.push(last.with_input(keys));
    }
    Ok(messages)
}

fn read_messages(messages: Value) -> Result<Vec<Message>> {
    let list = if messages.is_array() { messages } else { Value::Array(vec![messages]) };
    let messages: Vec<Message> = serde_json::from_value(list)
        .map_err(|error| Refusal::invalid(format!("`input.messages` is not valid: {error}")))?;
    match messages.iter().any(|message| message.role.as_type() == "remove") {
        true => Err(Refusal::unsupported("a message of type remove")),
        false => Ok(messages),
    }
}

/// An object whose one key looks like a question's id answers that question only.
fn answer(resume: Value) -> Answer {
    match resume
        .as_object()
        .filter(|fields| fields.len() == 1)
        .and_then(|fields| fields.iter().find(|(key, _)| Question::is_id(key)))
    {
        Some((id, value)) => Answer { question_id: Some(id.clone()), value: value.clone() },
        None => Answer { question_id: None, value: resume },
    }
}

pub fn webhook(app: &App, url: String) -> Result<Webhook> {
    let parsed = parse_http_url(&url)
        .map_err(|problem| Refusal::invalid(format!("`webhook`: {problem}")))?;
    if has_private_host(&parsed) && !app.settings.private_webhooks {
        return Err(Refusal::invalid(
            "`webhook` leads to a private or loopback address, and `allow_private_webhooks` is off",
        ));
    }
    Ok(Webhook { url, allow_private: app.settings.private_webhooks })
}

fn timeout(seconds: f64) -> Result<Duration> {
    let timeout = Duration::try_from_secs_f64(seconds)
        .ok()
        .filter(|timeout| !timeout.is_zero() && *timeout <= AsyncSubAgent::MAX_TIMEOUT);
    timeout
        .ok_or_else(|| Refusal::invalid("`timeout_seconds` must be above zero and at most a year"))
}

/// Some clients send the whole conversation each time. A message's id tells what is new.
async fn drop_stored_messages(app: &App, thread_id: &ThreadId, run: &mut NewRun) -> Result<()> {
    if run.messages.iter().all(|message| message.id.is_none()) {
        return Ok(());
    }
    let thread = match app.server.thread(thread_id).await {
        Err(ServerError::NoThread(_)) => return Ok(()),
        thread => thread?,
    };
    let rolls_back = run.settings.strategy == Strategy::Rollback;
    let doomed = thread
        .current
        .as_ref()
        .and_then(|current| current.messages.as_ref())
        .filter(|_| rolls_back);
    let stored = app
        .server
        .messages(thread_id, 0..doomed.map_or(thread.message_count, |messages| messages.start))
        .await?;
    let queued = thread.queue.iter().filter(|_| !rolls_back).flat_map(|(_, input)| input.iter());
    let id_at = |(position, message): (usize, &Message)| {
        message.id.clone().unwrap_or_else(|| message_id(thread_id, position))
    };
    let mut known: HashMap<_, _> = stored.iter().enumerate().map(id_at).zip(&stored).collect();
    known.extend(queued.filter_map(|message| Some((message.id.clone()?, message))));

    let stored_as = |message: &Message| known.get(message.id.as_ref()?);
    if run
        .messages
        .iter()
        .any(|message| stored_as(message).is_some_and(|old| old.content != message.content))
    {
        return Err(Refusal::unsupported("replacing a stored message by its id"));
    }
    run.messages.retain(|message| stored_as(message).is_none());
    Ok(())
}
