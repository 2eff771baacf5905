use std::{borrow::Cow, fmt, sync::Arc};

use serde::{Deserialize, Deserializer, Serialize, de};
use serde_json::{Value, json};

/// The body of a message. Clones share it, so forking a long conversation copies no text.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(untagged)]
pub enum Content {
    /// Plain text.
    Text(Arc<str>),
    /// Content blocks (text, images, files, reasoning), each kept as it was written.
    Blocks(Arc<[Value]>),
}

impl Content {
    /// Text followed by other blocks. With no other blocks it is plain text.
    pub fn with_attachments(text: String, attachments: Vec<Value>) -> Self {
        if attachments.is_empty() {
            return text.into();
        }
        let text = json!({"type": "text", "text": text});
        Self::Blocks(std::iter::once(text).chain(attachments).collect())
    }

    /// All the text, with text blocks joined in order.
    pub fn text(&self) -> Cow<'_, str> {
        match self {
            Self::Text(text) => Cow::Borrowed(text),
            Self::Blocks(blocks) => blocks.iter().filter_map(Self::block_text).collect(),
        }
    }

    /// The text of a block, if it is a text block.
    pub fn block_text(block: &Value) -> Option<&str> {
        match block["type"].as_str() {
            Some("text" | "input_text" | "output_text") => block["text"].as_str(),
            _ => block.as_str(),
        }
    }

    /// The blocks that a reader should get beside the text: not a model's own reasoning or calls.
    pub fn attachments(&self) -> impl Iterator<Item = &Value> {
        const PRIVATE: [&str; 6] = [
            "reasoning",
            "thinking",
            "redacted_thinking",
            "tool_use",
            "tool_call",
            "function_call",
        ];
        let blocks: &[Value] = match self {
            Self::Text(_) => &[],
            Self::Blocks(blocks) => blocks,
        };
        blocks.iter().filter(|block| {
            Self::block_text(block).is_none()
                && block["type"].as_str().is_some_and(|kind| !PRIVATE.contains(&kind))
        })
    }

    /// Whether a reader would see nothing.
    pub fn is_empty(&self) -> bool {
        self.text().trim().is_empty() && self.attachments().next().is_none()
    }
}

/// A block that isn't text, read from LangChain's, OpenAI's, Anthropic's or MCP's shape.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "the fields are named for the variants' docs")]
pub enum Attachment<'a> {
    /// Bytes in base64.
    Base64 { media_type: &'a str, data: &'a str },
    /// A link to them.
    Url { media_type: &'a str, url: &'a str },
    /// Any other block.
    Other(&'a Value),
}

impl<'a> Attachment<'a> {
    /// Reads a block.
    pub fn read(block: &'a Value) -> Self {
        let first = |pointers: &[&str]| {
            pointers.iter().find_map(|pointer| block.pointer(pointer)?.as_str())
        };
        let is_image = first(&["/type"]).is_some_and(|kind| kind.starts_with("image"));
        let media_type =
            first(&["/mime_type", "/mimeType", "/source/media_type", "/resource/mimeType"])
                .or(is_image.then_some("image/png"))
                .or(first(&["/resource/blob"]).map(|_| "application/octet-stream"));
        let url = first(&[
            "/url",
            "/image_url/url",
            "/image_url",
            "/source/url",
            "/file/file_data",
            "/file_data",
        ]);
        let inline = url.and_then(|url| url.strip_prefix("data:")?.split_once(";base64,"));
        match (
            inline.or(media_type.zip(first(&[
                "/base64",
                "/data",
                "/source/data",
                "/resource/blob",
            ]))),
            media_type.zip(url),
        ) {
            (Some((media_type, data)), _) => Self::Base64 { media_type, data },
            (None, Some((media_type, url))) => Self::Url { media_type, url },
            (None, None) => Self::Other(block),
        }
    }
}

/// A short stand-in, for a reader that can't take the attachment itself. It can't open a tag.
impl fmt::Display for Attachment<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let shown = match self {
            Self::Base64 { media_type, .. } => json!({"left_out": media_type}),
            Self::Url { url, .. } => json!({"url": url}),
            Self::Other(block) => (*block).clone(),
        };
        let text = shown.to_string().replace('<', "\\u003c");
        write!(f, "Attachment: {}", &text[..text.floor_char_boundary(24_000)])
    }
}

impl Default for Content {
    fn default() -> Self {
        Self::Text(Arc::default())
    }
}

impl From<&str> for Content {
    fn from(text: &str) -> Self {
        Self::Text(text.into())
    }
}

impl From<String> for Content {
    fn from(text: String) -> Self {
        Self::Text(text.into())
    }
}

impl From<Vec<Value>> for Content {
    fn from(blocks: Vec<Value>) -> Self {
        Self::Blocks(blocks.into())
    }
}

impl<'de> Deserialize<'de> for Content {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct Visitor;

        impl<'de> de::Visitor<'de> for Visitor {
            type Value = Content;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str("text or a list of content blocks")
            }

            fn visit_str<E>(self, text: &str) -> Result<Content, E> {
                Ok(text.into())
            }

            fn visit_unit<E>(self) -> Result<Content, E> {
                Ok(Content::default())
            }

            fn visit_seq<A: de::SeqAccess<'de>>(self, blocks: A) -> Result<Content, A::Error> {
                Vec::<Value>::deserialize(de::value::SeqAccessDeserializer::new(blocks))
                    .map(Content::from)
            }
        }

        deserializer.deserialize_any(Visitor)
    }
}
