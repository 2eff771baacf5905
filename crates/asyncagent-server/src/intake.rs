//! Reads request bodies, within limits on the size of each and on the memory that all take.

use std::{fmt, sync::Arc, time::Duration};

use axum::{
    body::{Body, Bytes, HttpBody},
    extract::Request,
    http::StatusCode,
};
use http_body_util::BodyExt;
use serde::de::{self, DeserializeSeed};
use tokio::{
    sync::{Semaphore, SemaphorePermit},
    time::{Instant, timeout, timeout_at},
};

use crate::{
    connections::Client,
    error::{Refusal, Result},
};

const MAX_BODY: usize = 16 << 20;
/// A body of up to this size takes no room, and one of up to `MEDIUM` takes none for its text.
const SMALL: usize = 4 << 10;
const MEDIUM: usize = 64 << 10;

/// The bytes of larger bodies that may be in hand at once. Each is copied about four times.
const TEXT_ROOM: usize = 64 << 20;
/// About what a parsed object and any other value take in memory, however short their text is.
const OBJECT: usize = 600;
const VALUE: usize = 100;
/// The room for those, in one body or in all. Medium bodies have their own, which large ones can't fill.
const VALUE_ROOM: usize = 160 << 20;
const MEDIUM_VALUE_ROOM: usize = 32 << 20;
/// How long a request waits for room.
const PATIENCE: Duration = Duration::from_secs(3);

/// A body may take this long, and a second more for each `SLOWEST` bytes that have come.
const FIRST_BYTES: Duration = Duration::from_secs(15);
pub const SLOWEST: usize = 32 << 10;

pub struct Intake {
    text: Semaphore,
    values: Semaphore,
    medium_values: Semaphore,
}

/// The room that a request takes until it is answered.
pub type Room<'a> = [Option<SemaphorePermit<'a>>; 2];

impl Default for Intake {
    fn default() -> Self {
        let [text, values, medium_values] =
            [TEXT_ROOM, VALUE_ROOM, MEDIUM_VALUE_ROOM].map(Semaphore::new);
        Self { text, values, medium_values }
    }
}

impl Intake {
    /// Leaves the request with its whole body in memory.
    pub async fn read(&self, request: &mut Request) -> Result<Room<'_>> {
        if request.body().is_end_stream() {
            return Ok([None, None]);
        }
        let client = request.extensions_mut().remove();
        let body = std::mem::take(request.body_mut());
        let declared =
            body.size_hint().exact().map(|length| length.try_into().unwrap_or(usize::MAX));
        let mut upload = Upload { body, client, began: Instant::now(), received: 0 };
        let (bytes, text) = match self.collect(&mut upload, declared).await {
            Ok(collected) => collected,
            Err(refusal) => {
                // The rest is read and dropped, so that its sender gets to see the refusal.
                while declared.unwrap_or(0).max(upload.received) <= 2 * MAX_BODY
                    && let Ok(Some(_)) = upload.next().await
                {}
                return Err(refusal);
            }
        };
        let values = self.room_for_values(&bytes).await?;
        *request.body_mut() = bytes.into();
        Ok([text, values])
    }

    async fn collect(
        &self,
        upload: &mut Upload,
        declared: Option<usize>,
    ) -> Result<(Bytes, Option<SemaphorePermit<'_>>)> {
        let (mut bytes, mut room) = (Vec::new(), None);
        loop {
            let size = declared.unwrap_or(upload.received);
            if size > MAX_BODY {
                return Err(Refusal::new(
                    StatusCode::PAYLOAD_TOO_LARGE,
                    "the body is larger than the limit of 16 MiB",
                ));
            }
            if size > MEDIUM && room.is_none() {
                room = Some(take(&self.text, declared.unwrap_or(MAX_BODY)).await?);
                bytes.reserve(size - bytes.len());
            }
            match upload.next().await? {
                Some(chunk) if declared == Some(chunk.len()) => return Ok((chunk, room)),
                Some(chunk) => bytes.extend_from_slice(&chunk),
                None => return Ok((bytes.into(), room)),
            }
        }
    }

    async fn room_for_values(&self, json: &[u8]) -> Result<Option<SemaphorePermit<'_>>> {
        if json.len() <= SMALL {
            return Ok(None);
        }
        let mut weight = 0;
        // What comes before a fault is parsed too, so it counts. The fault is reported then.
        let _ = Scale(&mut weight)
            .deserialize(&mut serde_json::Deserializer::from_slice(without_bom(json)));
        if weight > VALUE_ROOM {
            let text = "the body has more JSON values than the limit of about 200,000 objects, or 1,600,000 other values";
            return Err(Refusal::new(StatusCode::PAYLOAD_TOO_LARGE, text));
        }
        take(if json.len() > MEDIUM { &self.values } else { &self.medium_values }, weight)
            .await
            .map(Some)
    }
}

pub fn without_bom(json: &[u8]) -> &[u8] {
    json.strip_prefix("\u{feff}".as_bytes()).unwrap_or(json)
}

async fn take(room: &Semaphore, bytes: usize) -> Result<SemaphorePermit<'_>> {
    let taken = timeout(PATIENCE, room.acquire_many(bytes as u32)).await.ok().and_then(Result::ok);
    let text = "the limit on the size of the requests in flight is reached: try again in a moment";
    taken.ok_or_else(|| Refusal::new(StatusCode::TOO_MANY_REQUESTS, text))
}

struct Upload {
    body: Body,
    client: Option<Arc<Client>>,
    began: Instant,
    received: usize,
}

impl Upload {
    async fn next(&mut self) -> Result<Option<Bytes>> {
        let deadline =
            self.began + FIRST_BYTES + Duration::from_secs((self.received / SLOWEST) as u64);
        self.client.iter().for_each(|client| client.set_awaited(true));
        let frame = timeout_at(deadline, self.body.frame()).await;
        self.client.iter().for_each(|client| client.set_awaited(false));
        let late = |_| {
            Refusal::new(
                StatusCode::REQUEST_TIMEOUT,
                "the body came slower than the limit of 32 KiB a second",
            )
        };
        let broken = |_| Refusal::new(StatusCode::BAD_REQUEST, "the body was cut off");
        let chunk = frame
            .map_err(late)?
            .transpose()
            .map_err(broken)?
            .map(|frame| frame.into_data().unwrap_or_default());
        self.received += chunk.as_ref().map_or(0, Bytes::len);
        Ok(chunk)
    }
}

/// Adds up what JSON would take in memory, apart from its text. It stops once that is too much.
struct Scale<'a>(&'a mut usize);

impl<'de> DeserializeSeed<'de> for Scale<'_> {
    type Value = ();

    fn deserialize<D: de::Deserializer<'de>>(self, deserializer: D) -> Result<(), D::Error> {
        *self.0 += VALUE;
        if *self.0 > VALUE_ROOM {
            Err(de::Error::custom("too much"))
        } else {
            deserializer.deserialize_any(self)
        }
    }
}

macro_rules! weigh_nothing_more {
    ($($visit:ident($($kind:ty)?)),*) => {$(
        fn $visit<E>(self $(, _: $kind)?) -> Result<(), E> {
            Ok(())
        }
    )*};
}

impl<'de> de::Visitor<'de> for Scale<'_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("JSON")
    }

    weigh_nothing_more!(
        visit_unit(),
        visit_bool(bool),
        visit_i64(i64),
        visit_u64(u64),
        visit_f64(f64),
        visit_str(&str)
    );

    fn visit_seq<A: de::SeqAccess<'de>>(self, mut items: A) -> Result<(), A::Error> {
        *self.0 += 2 * VALUE;
        while items.next_element_seed(Scale(self.0))?.is_some() {}
        Ok(())
    }

    fn visit_map<A: de::MapAccess<'de>>(self, mut fields: A) -> Result<(), A::Error> {
        *self.0 += OBJECT;
        while fields.next_key::<de::IgnoredAny>()?.is_some() {
            fields.next_value_seed(Scale(self.0))?;
        }
        Ok(())
    }
}
