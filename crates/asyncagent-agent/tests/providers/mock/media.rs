//! What an attachment claims to be, and what its bytes are.

use base64::prelude::{BASE64_STANDARD, Engine};

pub const PDF: &str = "application/pdf";

pub struct Media {
    pub declared: String,
    /// The type that the first bytes give away, or nothing.
    pub actual: &'static str,
    /// The longer side in pixels, or 0 if the header doesn't tell.
    pub side: u32,
}

impl Media {
    pub fn from_base64(declared: &str, data: &str) -> Option<Self> {
        let bytes = BASE64_STANDARD.decode(data).ok()?;
        let (actual, side) = match *bytes.as_slice() {
            [0x89, b'P', b'N', b'G', ..] => {
                ("image/png", big_endian(&bytes, 16, 4).max(big_endian(&bytes, 20, 4)))
            }
            [0xff, 0xd8, 0xff, ..] => ("image/jpeg", jpeg_side(&bytes)),
            [b'G', b'I', b'F', b'8', ..] => ("image/gif", 0),
            [b'R', b'I', b'F', b'F', _, _, _, _, b'W', b'E', b'B', b'P', ..] => ("image/webp", 0),
            [b'%', b'P', b'D', b'F', ..] => (PDF, 0),
            _ => ("", 0),
        };
        Some(Self { declared: declared.to_owned(), actual, side })
    }

    /// Reads a `data:` URL. A web address is taken on trust as an image, and never fetched.
    pub fn from_url(url: &str) -> Option<Self> {
        if url.starts_with("https://") || url.starts_with("http://") {
            return Some(Self { declared: "image/*".to_owned(), actual: "image/*", side: 0 });
        }
        let (declared, data) = url.strip_prefix("data:")?.split_once(";base64,")?;
        Self::from_base64(declared, data)
    }

    pub fn is_image(&self) -> bool {
        self.actual.starts_with("image/")
    }
}

fn big_endian(bytes: &[u8], at: usize, width: usize) -> u32 {
    bytes.iter().skip(at).take(width).fold(0, |sum, byte| sum << 8 | u32::from(*byte))
}

/// Walks the segments to the frame header, which has the size.
fn jpeg_side(bytes: &[u8]) -> u32 {
    let mut at = 2;
    while let Some(&[0xff, marker]) = bytes.get(at..at + 2) {
        if (0xc0..=0xc2).contains(&marker) {
            return big_endian(bytes, at + 5, 2).max(big_endian(bytes, at + 7, 2));
        }
        at += 2 + big_endian(bytes, at + 2, 2) as usize;
    }
    0
}
