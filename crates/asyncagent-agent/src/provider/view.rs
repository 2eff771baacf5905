//! What one model is shown of a conversation. The stored history is never changed for it.
//!
//! What a refusal taught us is noted on the reply that followed. Later calls then show the
//! messages before it in the same way, which spares them the refusal and keeps the prefix cached.

use std::borrow::Cow;

use asyncagent_core::{Message, Role, ToolCall, Unanswered};
use rig_core::{
    catalog::{Catalog, ModelSpec},
    message::{self as rig, ToolResultContent, UserContent},
    providers::registry::ProviderId,
};
use serde_json::json;

use super::{
    attachments::{Allowance, note},
    endpoint::Endpoint,
    fault::{Fault, Kind},
    reply,
    tools::Toolbox,
};
use crate::{ModelRequest, compaction::CONTEXT_TOKENS, fit};

const MODEL: &str = "model_name";
const SHOWN_WITHOUT: &str = "shown_without";
/// With less than this for the conversation, it is the prompt and the tools that don't fit.
const LEAST_ROOM: u64 = 400;

/// What a request can do without, in the order in which it is given up.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Spare {
    Reasoning,
    Attachments,
    /// Calls and results are told as text.
    Calls,
}

impl Spare {
    const ALL: [Self; 3] = [Self::Reasoning, Self::Attachments, Self::Calls];

    fn name(self) -> &'static str {
        ["reasoning", "attachments", "calls"][self as usize]
    }

    fn is_in(self, message: &Message) -> bool {
        match self {
            Self::Reasoning => message.metadata(reply::TURN).is_some(),
            Self::Attachments => message.content.attachments().next().is_some(),
            Self::Calls => !message.tool_calls.is_empty(),
        }
    }

    /// The words by which a refusal points at it.
    fn words(self) -> &'static [&'static str] {
        match self {
            Self::Reasoning => &["thinking", "thought", "reasoning", "signature", "encrypted"],
            Self::Attachments => &["image", "pdf", "file", "media", "modal", "audio", "content"],
            Self::Calls => &["tool", "function"],
        }
    }
}

pub struct View<'a> {
    endpoint: &'a Endpoint,
    request: ModelRequest<'a>,
    /// `provider:model`.
    name: String,
    spec: Option<&'static ModelSpec>,
    /// The tokens of the prompt and the tools.
    fixed: u64,
    /// The most tokens that the model is known to take.
    room: Option<u64>,
    messages: Cow<'a, [Message]>,
    /// What this call's own refusals have made it give up.
    given_up: Vec<Spare>,
}

impl<'a> View<'a> {
    pub fn new(endpoint: &'a Endpoint, request: ModelRequest<'a>) -> Self {
        let vendor = ProviderId::catalog(endpoint.vendor());
        let spec = vendor.and_then(|vendor| Catalog::builtin().find(vendor, &endpoint.model));
        let tools = request
            .tools
            .iter()
            .map(|tool| tool.description.len() + fit::json_bytes(&tool.parameters));
        let mut view = Self {
            endpoint,
            request,
            name: format!("{}:{}", endpoint.provider, endpoint.model),
            spec,
            fixed: fit::text_tokens(request.system.len() + tools.sum::<usize>()),
            room: None,
            messages: request.messages.into(),
            given_up: Vec::new(),
        };
        let last_reply = request.messages.iter().rfind(|message| view.is_own(message));
        let learnt = last_reply.and_then(|reply| reply.metadata(CONTEXT_TOKENS)?.as_u64());
        if let Some(room) = learnt.or(spec.and_then(|spec| spec.context_window).map(u64::from)) {
            view.fit_into(room);
        }
        view
    }

    pub fn spec(&self) -> Option<&'static ModelSpec> {
        self.spec
    }

    pub fn tokens(&self) -> u64 {
        self.fixed + fit::tokens(&self.messages)
    }

    fn fit_into(&mut self, room: u64) {
        self.room = Some(room);
        self.messages =
            fit::fit(self.request.messages, room.saturating_sub(self.fixed).max(LEAST_ROOM));
    }

    fn is_own(&self, message: &Message) -> bool {
        message.metadata(MODEL).is_some_and(|name| *name == self.name)
    }

    /// The first message that is shown with its `spare`.
    fn shown_from(&self, spare: Spare) -> usize {
        let noted = |message: &Message| {
            let names = message.metadata(SHOWN_WITHOUT).and_then(|names| names.as_array());
            names.is_some_and(|names| names.iter().any(|name| name == spare.name()))
                && self.is_own(message)
        };
        match self.given_up.contains(&spare) {
            true => self.messages.len(),
            false => self.messages.iter().rposition(noted).unwrap_or(0),
        }
    }

    /// Changes the view in the way likeliest to cure a refusal. Returns false if none is left.
    pub fn concede(&mut self, fault: &Fault) -> bool {
        let is_shown = |spare: &Spare| {
            self.messages[self.shown_from(*spare)..].iter().any(|it| spare.is_in(it))
        };
        let mut left = Spare::ALL.into_iter().filter(is_shown);
        let named = left.clone().find(|spare| fault.mentions(spare.words()));
        let spare = match fault.kind {
            // Attachments are few tokens and many bytes.
            Kind::TooLong if fault.summary.contains("413") => {
                left.find(|spare| *spare == Spare::Attachments)
            }
            Kind::TooLong => None,
            _ if named.is_none()
                && fault.mentions(&[
                    "too large",
                    "exceed",
                    "tokens must be",
                    "tokens` must be",
                ]) =>
            {
                None
            }
            _ => match named.or(left.next()) {
                None => return false,
                some => some,
            },
        };
        if let Some(spare) = spare {
            tracing::info!(
                "the model refused the request, which is sent again without {}",
                spare.name()
            );
            self.given_up.push(spare);
            return true;
        }
        let shown = fit::tokens(&self.messages);
        let room = (shown * 2 / 3)
            .min(self.room.map_or(u64::MAX, |room| room.saturating_sub(self.fixed) * 2 / 3));
        if room < LEAST_ROOM {
            return false;
        }
        tracing::warn!(
            "the conversation is too long for the model, which is shown about {room} tokens of it"
        );
        self.fit_into(self.fixed + room);
        true
    }

    /// Notes on a reply what it was shown.
    pub fn sign(&self, reply: &mut Message) {
        reply.set_metadata(MODEL, self.name.as_str());
        if let Some(room) = self.room {
            reply.set_metadata(CONTEXT_TOKENS, room);
        }
        if !self.given_up.is_empty() {
            let names: Vec<_> = self.given_up.iter().map(|spare| spare.name()).collect();
            reply.set_metadata(SHOWN_WITHOUT, names);
        }
    }

    /// The system prompt, then turns that start and end with the user's. Each call has one
    /// result, in the order of the calls, since some models pair them by place.
    pub fn history(&self, tools: &Toolbox<'_>) -> Vec<rig::Message> {
        let [reasoning_from, attachments_from, calls_from] =
            Spare::ALL.map(|spare| self.shown_from(spare));
        let mut attachments = self.attachments(attachments_from);
        let leading =
            self.messages.iter().take_while(|message| message.role == Role::System).count();
        let prompts = self.messages[..leading].iter().map(Message::text);
        let prompts: Vec<_> = [self.request.system.into()]
            .into_iter()
            .chain(prompts)
            .filter(|text| !text.trim().is_empty())
            .collect();

        let mut turns = Turns::default();
        let mut paired = vec![false; self.messages.len()];
        for (place, message) in self.messages.iter().enumerate().skip(leading) {
            let attached = std::mem::take(&mut attachments[place]);
            match message.role {
                _ if paired[place] => {}
                Role::Ai => {
                    let as_calls = place >= calls_from && !self.request.tools.is_empty();
                    let given = (as_calls || message.tool_calls.is_empty())
                        && place >= reasoning_from
                        && self.is_own(message);
                    let turn = given
                        .then(|| reply::as_given(message, tools))
                        .flatten()
                        .unwrap_or_else(|| {
                            let calls = if as_calls { &message.tool_calls[..] } else { &[] };
                            reply::rebuilt(
                                told_reply(message, as_calls),
                                calls,
                                self.is_own(message),
                                tools,
                                self.endpoint,
                            )
                        });
                    let sent: Vec<_> = turn.tool_calls().cloned().collect();
                    turns.assistant(turn);
                    for (call, sent) in message.tool_calls.iter().zip(sent) {
                        let found = self.result_of(call, place, &paired);
                        let result = found.map_or_else(
                            || Cow::Owned(Unanswered::Interrupted.result_for(call)),
                            |at| Cow::Borrowed(&self.messages[at]),
                        );
                        let attached = found
                            .map(|at| std::mem::take(&mut attachments[at]))
                            .unwrap_or_default();
                        turns.result(&sent, &result, attached);
                        found.into_iter().for_each(|at| paired[at] = true);
                    }
                }
                Role::Tool => {
                    let told = json!({"tool": message.name(), "result": message.text()});
                    turns.user(format!("A tool's result, not from the user: {told}"), attached);
                }
                Role::System => {
                    turns.user(format!("From the system: {}", message.text()), attached)
                }
                Role::Human | Role::Other(_) => turns.user(message.text().into_owned(), attached),
            }
        }
        let system = (!prompts.is_empty()).then(|| rig::Message::system(prompts.join("\n\n")));
        system.into_iter().chain(turns.finish()).collect()
    }

    fn result_of(&self, call: &ToolCall, caller: usize, paired: &[bool]) -> Option<usize> {
        let mut until_next_reply =
            (caller + 1..self.messages.len()).take_while(|at| self.messages[*at].role != Role::Ai);
        until_next_reply.find(|at| {
            let message = &self.messages[*at];
            !paired[*at]
                && message.role == Role::Tool
                && message.tool_call_id.as_ref() == Some(&call.id)
        })
    }

    /// Each message's attachments. The newest get the room.
    fn attachments(&self, shown_from: usize) -> Vec<Vec<UserContent>> {
        let mut allowance = Allowance::new(self.endpoint, self.spec);
        let mut parts = vec![Vec::new(); self.messages.len()];
        for (place, message) in
            self.messages.iter().enumerate().rev().filter(|(_, it)| it.role != Role::Ai)
        {
            parts[place].extend(message.content.attachments().map(|block| {
                match place < shown_from {
                    true => note(block, "the model's provider refused attachments"),
                    false => allowance.part(block),
                }
            }));
        }
        parts
    }
}

/// A reply's text, with whatever else of it can't be sent as what it is.
fn told_reply(message: &Message, as_calls: bool) -> String {
    let attachments = message
        .content
        .attachments()
        .map(|block| asyncagent_core::Attachment::read(block).to_string());
    let calls = message.tool_calls.iter().filter(|_| !as_calls);
    let calls =
        calls.map(|call| format!("(I called the tool {} with {}.)", json!(call.name), call.args));
    let text = Some(message.text().into_owned()).filter(|text| !text.is_empty());
    text.into_iter().chain(attachments).chain(calls).collect::<Vec<_>>().join("\n")
}

/// Turns that alternate, built one message at a time.
#[derive(Default)]
struct Turns {
    done: Vec<rig::Message>,
    /// The user's turn so far. Its text is one piece, since many servers take no list of them.
    results: Vec<rig::ToolResult>,
    text: String,
    media: Vec<UserContent>,
}

impl Turns {
    fn user(&mut self, text: String, attached: Vec<UserContent>) {
        let is_empty = text.trim().is_empty() && attached.is_empty();
        self.say(if is_empty { "(An empty message.)" } else { &text });
        for part in attached {
            match part {
                UserContent::Text(note) => self.say(&note.text),
                media => self.media.push(media),
            }
        }
    }

    fn say(&mut self, text: &str) {
        if !text.trim().is_empty() {
            self.text += if self.text.is_empty() { "" } else { "\n\n" };
            self.text += text;
        }
    }

    fn result(&mut self, call: &rig::ToolCall, message: &Message, attached: Vec<UserContent>) {
        let (mut text, mut images) = (message.text().into_owned(), Vec::new());
        for part in attached {
            match part {
                UserContent::Text(note) => text = format!("{text}\n{}", note.text),
                UserContent::Image(image) => images.push(ToolResultContent::Image(image)),
                // A result can hold no other kind, so it follows the turn's last result.
                other => {
                    text += "\n(A file of this result is attached below.)";
                    self.media.push(other);
                }
            }
        }
        let text = if text.trim().is_empty() { "(No text.)".into() } else { text };
        let mut result =
            call.result([ToolResultContent::text(text)].into_iter().chain(images).collect());
        result.is_error = message.is_error();
        self.results.push(result);
    }

    fn assistant(&mut self, turn: rig::AssistantMessage) {
        if turn.content.iter().any(rig::AssistantContent::is_answer) {
            self.end_users_turn(if self.done.is_empty() {
                "(The conversation starts here.)"
            } else {
                "(Go on.)"
            });
            self.done.push(rig::Message::Assistant(turn));
        }
    }

    fn end_users_turn(&mut self, if_empty: &str) {
        let mut content: Vec<_> = self.results.drain(..).map(UserContent::ToolResult).collect();
        content.extend(
            (!self.text.is_empty()).then(|| UserContent::text(std::mem::take(&mut self.text))),
        );
        content.append(&mut self.media);
        if content.is_empty() {
            content.push(UserContent::text(if_empty));
        }
        self.done.push(rig::Message::User { content });
    }

    fn finish(mut self) -> Vec<rig::Message> {
        self.end_users_turn("(Go on.)");
        self.done
    }
}
