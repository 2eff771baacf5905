//! Text made fit to show.

/// The start of a text, on one line.
pub fn one_line(text: &str, limit: usize) -> String {
    let mut words =
        text.split_whitespace().flat_map(|word| " ".chars().chain(word.chars())).skip(1);
    let line: String = words.by_ref().take(limit).collect();
    if words.next().is_some() { line + "…" } else { line }
}

/// Replaces credentials in an error's text, since some servers quote them back.
pub fn hide_secrets<'a>(mut text: String, secrets: impl IntoIterator<Item = &'a str>) -> String {
    // The last word is the token of `Bearer TOKEN`. A very short one would match ordinary text.
    let tokens = secrets.into_iter().filter_map(|secret| secret.rsplit(' ').next());
    for token in tokens.filter(|token| token.len() >= 4) {
        text = text.replace(token, "[hidden]");
    }
    text
}

/// The JSON that a model's reply consists of, with or without a code fence around it.
pub fn json_in(reply: &str) -> serde_json::Result<serde_json::Value> {
    let reply = reply.trim();
    let fenced = reply.strip_prefix("```").and_then(|rest| rest.strip_suffix("```"));
    serde_json::from_str(fenced.map_or(reply, |code| code.strip_prefix("json").unwrap_or(code)))
}

/// Cuts the middle out of a text that has more bytes than this. A traceback has its cause at the end.
pub fn keep_ends(text: &str, bytes: usize) -> String {
    if text.len() <= bytes {
        return text.into();
    }
    let (start, end) =
        (text.floor_char_boundary(bytes / 2), text.ceil_char_boundary(text.len() - bytes / 2));
    format!("{}\n[{} bytes are left out]\n{}", &text[..start], end - start, &text[end..])
}
