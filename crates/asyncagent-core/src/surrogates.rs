/// Turns each escape of half a surrogate pair in JSON text into that of the replacement character.
///
/// JavaScript and Python write such halves when they cut a string inside an emoji. The grammar
/// allows them, but no Rust string can hold one, so the whole document would be unreadable.
pub fn mend_surrogates(json: &mut [u8]) {
    let unit = |json: &[u8], at: usize| {
        let digits = json.get(at..at + 6)?.strip_prefix(b"\\u")?;
        u16::from_str_radix(str::from_utf8(digits).ok()?, 16).ok()
    };
    let mut at = 0;
    while let Some(ahead) = json.iter().skip(at).position(|byte| *byte == b'\\') {
        at += ahead;
        match (unit(json, at), unit(json, at + 6)) {
            (Some(0xd800..=0xdbff), Some(0xdc00..=0xdfff)) => at += 12,
            (Some(0xd800..=0xdfff), _) => json[at..at + 6].copy_from_slice(br"\ufffd"),
            _ => at += 2,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_lone_halves_change() {
        for (written, read) in [
            (r#""cut \ud83d""#, "cut \u{fffd}"),
            (r#""\uDE00\ud83d\ud83d\ude00""#, "\u{fffd}\u{fffd}😀"),
            (r#""\\ud83d \u00e9\\""#, r"\ud83d é\"),
        ] {
            let mut json = written.as_bytes().to_vec();
            mend_surrogates(&mut json);
            assert_eq!(serde_json::from_slice::<String>(&json).unwrap(), read);
        }
    }
}
