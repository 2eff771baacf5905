//! An attachment as a part of a request, or a note in its place.

use asyncagent_core::Attachment;
use base64::{Engine, prelude::BASE64_STANDARD};
use imagesize::ImageType;
use rig_core::{
    catalog::ModelSpec,
    message::{
        Document, DocumentMediaType, DocumentSourceKind, ImageMediaType, MediaType, MimeType,
        UserContent,
    },
};
use serde_json::Value;

use super::endpoint::{Api, Endpoint};

/// The least that any of the large providers allows: an image's base64, and its longer side.
const LARGEST_IMAGE: usize = 5 << 20;
const LONGEST_SIDE: usize = 8_000;
/// Past this many, Anthropic takes only small images. Requests are limited to 20 MB and more.
const MOST_IN_A_REQUEST: usize = 20;
const MOST_FOR_GROQ: usize = 5;
const LARGEST_REQUEST: usize = 18 << 20;
/// The base64 in which an image's header is looked for. A camera's notes can come first.
const HEADER: usize = 256 << 10;

/// What one request still has room for. Ask for the newest attachments first.
pub struct Allowance {
    api: Api,
    reads_pdfs: bool,
    count: usize,
    bytes: usize,
}

pub fn note(block: &Value, why: &str) -> UserContent {
    UserContent::text(format!("{} (It isn't shown: {why}.)", Attachment::read(block)))
}

impl Allowance {
    pub fn new(endpoint: &Endpoint, spec: Option<&ModelSpec>) -> Self {
        let reads_pdfs = endpoint.may_read_pdfs() && spec.is_none_or(|spec| spec.input.pdf);
        let count = if endpoint.dialect.name == "groq" { MOST_FOR_GROQ } else { MOST_IN_A_REQUEST };
        Self { api: endpoint.api, reads_pdfs, count, bytes: LARGEST_REQUEST }
    }

    pub fn part(&mut self, block: &Value) -> UserContent {
        let attachment = Attachment::read(block);
        let (part, size) = match attachment {
            Attachment::Base64 { media_type, data } => (self.inline(media_type, data), data.len()),
            Attachment::Url { media_type, url } => (self.linked(media_type, url), 0),
            Attachment::Other(_) => return UserContent::text(attachment.to_string()),
        };
        match part {
            Ok(text @ UserContent::Text(_)) => text,
            Ok(_) if self.count == 0 || size > self.bytes => {
                note(block, "the request has no room for it")
            }
            Ok(part) => {
                (self.count, self.bytes) = (self.count - 1, self.bytes - size);
                part
            }
            Err(why) => note(block, why),
        }
    }

    fn inline(&self, media_type: &str, data: &str) -> Result<UserContent, &'static str> {
        const UNREAD: &str = "the model can't take this kind";
        let media_type = media_type.split(';').next().unwrap_or_default().trim().to_lowercase();
        if media_type.starts_with("text/")
            || media_type.ends_with("json")
            || media_type.ends_with("xml")
        {
            let text = BASE64_STANDARD
                .decode(data)
                .map_or_else(|_| data.into(), |bytes| String::from_utf8_lossy(&bytes).into_owned());
            // As JSON, so that it can't pose as the message that it is attached to.
            return Ok(UserContent::text(format!(
                "Attachment: {}",
                Value::from(text).to_string().replace('<', "\\u003c")
            )));
        }
        let start = BASE64_STANDARD
            .decode(&data.as_bytes()[..data.len().min(HEADER)])
            .map_err(|_| "it is damaged")?;
        // The bytes say what it is. Labels are often wrong, and providers check.
        if let Ok(format) = imagesize::image_type(&start) {
            return self.image(format, &start, data);
        }

        match MediaType::from_mime_type(&media_type) {
            _ if start.starts_with(b"%PDF") && self.reads_pdfs => {
                Ok(pdf(DocumentSourceKind::base64(data)))
            }
            Some(MediaType::Audio(kind)) if self.api == Api::Gemini => {
                Ok(UserContent::audio_base64(data, Some(kind)))
            }
            Some(MediaType::Video(kind)) if self.api == Api::Gemini => {
                Ok(UserContent::video_base64(data, Some(kind)))
            }
            Some(MediaType::Image(_)) => Err("it isn't a PNG, JPEG, GIF or WebP image"),
            _ => Err(UNREAD),
        }
    }

    fn image(
        &self,
        format: ImageType,
        start: &[u8],
        data: &str,
    ) -> Result<UserContent, &'static str> {
        let kind = match format {
            ImageType::Png => ImageMediaType::PNG,
            ImageType::Jpeg => ImageMediaType::JPEG,
            ImageType::Webp => ImageMediaType::WEBP,
            ImageType::Gif if self.api != Api::Gemini => ImageMediaType::GIF,
            _ => return Err("the model can't take this kind"),
        };
        let side = imagesize::blob_size(start).map_or(0, |size| size.width.max(size.height));
        match data.len() > LARGEST_IMAGE || side > LONGEST_SIDE {
            true => Err("it is larger than 3.75 MB or 8,000 pixels"),
            false => Ok(UserContent::image_base64(data, Some(kind), None)),
        }
    }

    /// Gemini and Ollama fetch no address on the web, so their models are given the address.
    fn linked(&self, media_type: &str, url: &str) -> Result<UserContent, &'static str> {
        let fetches = url.starts_with("https://") && !matches!(self.api, Api::Gemini | Api::Ollama);
        match ImageMediaType::from_mime_type(media_type) {
            Some(kind) if fetches => Ok(UserContent::image_url(url, Some(kind), None)),
            None if fetches
                && media_type == "application/pdf"
                && self.api != Api::ChatCompletions =>
            {
                Ok(pdf(DocumentSourceKind::url(url)))
            }
            _ => Err("the model can't fetch it"),
        }
    }
}

fn pdf(source: DocumentSourceKind) -> UserContent {
    let media_type = Some(DocumentMediaType::PDF);
    UserContent::Document(Document { data: source, media_type, additional_params: None })
}
