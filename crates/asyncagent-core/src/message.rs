//! Messages in the LangChain wire shape. Whatever we don't understand is kept as written.

use std::{borrow::Cow, fmt};

use serde::{Deserialize, Deserializer, Serialize, Serializer, de, ser::SerializeMap};
use serde_json::Value;

use crate::{Content, JsonMap, ToolCall, Usage};

const INPUT: &str = "task_input";
const WHOLE_INPUT: &str = "graph_input";

/// Who wrote a message.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Role {
    /// The user, or a notice.
    Human,
    /// A model.
    Ai,
    /// Standing instructions.
    System,
    /// A tool's result.
    Tool,
    /// A type that we don't know, as written.
    Other(Box<str>),
}

impl Role {
    fn from_wire(word: &str) -> Self {
        match word {
            "human" | "user" | "HumanMessageChunk" => Self::Human,
            "ai" | "assistant" | "AIMessageChunk" => Self::Ai,
            "system" | "developer" => Self::System,
            "tool" => Self::Tool,
            other => Self::Other(other.into()),
        }
    }

    /// LangChain's `type`: `human`, `ai`, `system` or `tool`.
    pub fn as_type(&self) -> &str {
        match self {
            Self::Human => "human",
            Self::Ai => "ai",
            Self::System => "system",
            Self::Tool => "tool",
            Self::Other(word) => word,
        }
    }

    /// The chat APIs' `role`: `user`, `assistant`, `system` or `tool`.
    pub fn as_role(&self) -> &str {
        match self {
            Self::Human => "user",
            Self::Ai => "assistant",
            other => other.as_type(),
        }
    }
}

/// One entry of a conversation. It reads `type` or `role`, and writes `type`.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Message {
    /// Who wrote it.
    pub role: Role,
    /// Its text or content blocks.
    pub content: Content,
    /// Its id, if it has one yet.
    pub id: Option<String>,
    /// The tools that a model asks for.
    pub tool_calls: Vec<ToolCall>,
    /// The call that a tool message answers.
    pub tool_call_id: Option<String>,
    /// Every other field, such as `name`, `status`, `usage_metadata` and `response_metadata`.
    pub extra: JsonMap,
}

impl Message {
    /// A message with nothing but a role and content.
    pub fn new(role: Role, content: impl Into<Content>) -> Self {
        Self {
            role,
            content: content.into(),
            id: None,
            tool_calls: Vec::new(),
            tool_call_id: None,
            extra: JsonMap::new(),
        }
    }

    /// A user's message.
    pub fn human(content: impl Into<Content>) -> Self {
        Self::new(Role::Human, content)
    }

    /// A model's message.
    pub fn ai(content: impl Into<Content>) -> Self {
        Self::new(Role::Ai, content)
    }

    /// Standing instructions.
    pub fn system(content: impl Into<Content>) -> Self {
        Self::new(Role::System, content)
    }

    /// The result of a tool call.
    pub fn tool(call: &ToolCall, content: impl Into<Content>) -> Self {
        let mut message = Self::new(Role::Tool, content);
        message.tool_call_id = Some(call.id.clone());
        message.extra.insert("name".into(), call.name.as_str().into());
        message
    }

    /// The result of a tool call that failed.
    pub fn tool_error(call: &ToolCall, content: impl Into<Content>) -> Self {
        let mut message = Self::tool(call, content);
        message.extra.insert("status".into(), "error".into());
        message
    }

    /// Adds a tool call, with an id of its own.
    pub fn with_call(mut self, name: impl Into<String>, args: Value) -> Self {
        let id = format!("call_{}", crate::new_id().simple());
        self.tool_calls.push(ToolCall::new(id, name, args));
        self
    }

    /// Records the tokens that the message took.
    pub fn with_usage(mut self, usage: Usage) -> Self {
        self.extra.insert("usage_metadata".into(), serde_json::json!(usage));
        self
    }

    /// The message's text.
    pub fn text(&self) -> Cow<'_, str> {
        self.content.text()
    }

    /// The name of the tool or speaker.
    pub fn name(&self) -> Option<&str> {
        self.extra.get("name")?.as_str()
    }

    /// Whether this is the result of a tool call that failed.
    pub fn is_error(&self) -> bool {
        self.extra.get("status").is_some_and(|status| status == "error")
    }

    /// Whether this is a model's message with something to read, which can be a run's result.
    pub fn is_reply(&self) -> bool {
        self.role == Role::Ai && !self.content.is_empty()
    }

    /// The tokens that the message took, if its provider told.
    pub fn usage(&self) -> Option<Usage> {
        Usage::deserialize(self.extra.get("usage_metadata")?).ok()
    }

    /// Marks it as the start of a reply that was never finished.
    pub fn into_partial(mut self) -> Self {
        self.set_metadata("partial", true);
        self
    }

    /// Whether it is the start of a reply that was never finished.
    pub fn is_partial(&self) -> bool {
        self.metadata("partial").is_some()
    }

    /// A user-role message that a program wrote for the model, and that is no new instruction.
    pub fn aside(text: impl Into<Content>) -> Self {
        let mut message = Self::human(text);
        message.set_metadata("aside", true);
        message
    }

    /// Whether it is an [`aside`](Self::aside).
    pub fn is_aside(&self) -> bool {
        self.metadata("aside").is_some()
    }

    /// Has it carry a task's structured input, unless that is empty.
    pub fn with_input(mut self, input: JsonMap) -> Self {
        if !input.is_empty() {
            self.set_metadata(INPUT, input);
        }
        self
    }

    /// The structured input that it carries.
    pub fn input(&self) -> Option<&JsonMap> {
        self.metadata(INPUT)?.as_object()
    }

    /// Has it carry a run's whole input, as it was sent, for a graph that keeps its own state.
    pub fn with_whole_input(mut self, input: &Value) -> Self {
        // As text it adds no nesting to the stored message.
        self.set_metadata(WHOLE_INPUT, input.to_string());
        self
    }

    /// The [whole input](Self::with_whole_input) that it carries.
    pub fn whole_input(&self) -> Option<Value> {
        serde_json::from_str(self.metadata(WHOLE_INPUT)?.as_str()?).ok()
    }

    /// Takes its structured input out of it.
    pub fn take_input(&mut self) -> Option<JsonMap> {
        let metadata = self.extra.get_mut("response_metadata")?.as_object_mut()?;
        let input = metadata.remove(INPUT)?;
        if metadata.is_empty() {
            self.extra.remove("response_metadata");
        }
        serde_json::from_value(input).ok()
    }

    /// Moves its structured input to the end of its text, for a reader that gets only that.
    pub fn spell_out_input(&mut self) {
        if let Some(input) = self.take_input() {
            let text = format!("{}\n\nInput:\n{}", self.text(), Value::Object(input));
            let attachments = self.content.attachments().cloned().collect();
            self.content = Content::with_attachments(text.trim_start().into(), attachments);
        }
    }

    /// An entry of `response_metadata`, which is stored with the message and never sent to a model.
    pub fn metadata(&self, key: &str) -> Option<&Value> {
        self.extra.get("response_metadata")?.get(key)
    }

    /// Sets an entry of `response_metadata`.
    pub fn set_metadata(&mut self, key: &str, value: impl Into<Value>) {
        let metadata = self.extra.entry("response_metadata").or_insert(Value::Null);
        if !metadata.is_object() {
            *metadata = JsonMap::new().into();
        }
        metadata[key] = value.into();
    }

    /// The message with `role` in place of `type`, which is how servers take input.
    pub fn with_role_key(&self) -> impl Serialize + '_ {
        Keyed { key: "role", word: self.role.as_role(), message: self }
    }
}

struct Keyed<'a> {
    key: &'static str,
    word: &'a str,
    message: &'a Message,
}

impl Serialize for Keyed<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let Message { content, id, tool_calls, tool_call_id, extra, .. } = self.message;
        let mut map = serializer.serialize_map(None)?;
        map.serialize_entry(self.key, self.word)?;
        map.serialize_entry("content", content)?;
        if let Some(id) = id {
            map.serialize_entry("id", id)?;
        }
        if !tool_calls.is_empty() {
            map.serialize_entry("tool_calls", tool_calls)?;
        }
        if let Some(id) = tool_call_id {
            map.serialize_entry("tool_call_id", id)?;
        }
        for (key, value) in extra.iter().filter(|(key, _)| *key != self.key) {
            map.serialize_entry(key, value)?;
        }
        map.end()
    }
}

impl Serialize for Message {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        Keyed { key: "type", word: self.role.as_type(), message: self }.serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for Message {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(Visitor)
    }
}

struct Visitor;

impl<'de> de::Visitor<'de> for Visitor {
    type Value = Message;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a message: an object with `role` and `content`")
    }

    // LangChain also takes bare text, and `[role, content]` pairs.
    fn visit_str<E>(self, text: &str) -> Result<Message, E> {
        Ok(Message::human(text))
    }

    fn visit_seq<A: de::SeqAccess<'de>>(self, pair: A) -> Result<Message, A::Error> {
        let (role, content) =
            <(String, Content)>::deserialize(de::value::SeqAccessDeserializer::new(pair))?;
        Ok(Message::new(Role::from_wire(&role), content))
    }

    fn visit_map<A: de::MapAccess<'de>>(self, mut map: A) -> Result<Message, A::Error> {
        let mut message = Message::human(Content::default());
        let (mut kind, mut role) = (None::<String>, None::<String>);
        while let Some(key) = map.next_key::<String>()? {
            match key.as_str() {
                "type" => kind = map.next_value()?,
                "role" => role = map.next_value()?,
                "content" => message.content = map.next_value()?,
                "id" => message.id = map.next_value()?,
                "tool_call_id" => message.tool_call_id = map.next_value()?,
                "tool_calls" => {
                    message.tool_calls = map.next_value::<Option<_>>()?.unwrap_or_default();
                }
                _ => drop(message.extra.insert(key, map.next_value()?)),
            }
        }
        let [kind, named] = [&kind, &role].map(|word| word.as_deref().map(Role::from_wire));
        message.role = match (kind, named) {
            // LangChain's `chat` type keeps a speaker of any name in `role`.
            (Some(kind @ Role::Other(_)), Some(Role::Other(speaker))) => {
                message.extra.insert("role".into(), String::from(speaker).into());
                kind
            }
            (None | Some(Role::Other(_)), Some(role)) | (Some(role), _) => role,
            (None, None) => return Err(de::Error::custom("a message needs a `role` or a `type`")),
        };
        Ok(message)
    }
}
