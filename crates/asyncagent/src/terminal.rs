//! Writing to a person, and hearing that they want us to stop.

use std::{
    io::{self, Write},
    sync::Mutex,
};

/// Text with nothing in it that a terminal would act on.
pub fn harmless(text: &str) -> String {
    let reorders = |c| matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    let mut safe = String::with_capacity(text.len());
    for c in text.replace("\r\n", "\n").chars() {
        match c {
            '\n' | '\t' => safe.push(c),
            _ if c.is_control() || reorders(c) => safe.extend(c.escape_default()),
            _ => safe.push(c),
        }
    }
    safe
}

/// Prints a line. A reader that has gone away is no reason to stop work.
pub fn say(text: &str) {
    let _ = writeln!(io::stdout(), "{}", harmless(text));
}

pub fn warn(text: &str) {
    let _ = writeln!(io::stderr(), "{}", harmless(text));
}

/// Resolves on Ctrl-C or a request to terminate. The handlers are in place when this returns.
#[cfg(unix)]
pub fn stop_requested() -> io::Result<impl Future<Output = ()>> {
    use tokio::signal::unix::{SignalKind, signal};
    let (mut interrupt, mut terminate) =
        (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    Ok(async move {
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
        }
    })
}

#[cfg(not(unix))]
pub fn stop_requested() -> io::Result<impl Future<Output = ()>> {
    Ok(async { drop(tokio::signal::ctrl_c().await) })
}

type Divert = Box<dyn FnMut(&str) + Send>;
static DIVERTED: Mutex<Option<Divert>> = Mutex::new(None);

/// Sends log lines somewhere else than stderr, such as above a prompt.
pub fn divert_log(to: Option<Divert>) {
    if let Ok(mut diverted) = DIVERTED.lock() {
        *diverted = to;
    }
}

pub fn log(line: &str) {
    match DIVERTED.try_lock().as_deref_mut() {
        Ok(Some(print)) => print(line),
        _ => warn(line),
    }
}

/// Takes one log line.
pub struct Log;

impl Write for Log {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        log(String::from_utf8_lossy(line).trim_end());
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// JSON as people save or pipe it, or what is wrong with it.
pub fn parse_json(bytes: &[u8]) -> Result<serde_json::Value, String> {
    let text = str::from_utf8(bytes).ok().filter(|text| !text.contains('\0'));
    let text = text.ok_or("it isn't UTF-8, as JSON must be: save it as UTF-8")?;
    let json = serde_json::from_str(text.trim_start_matches('\u{feff}'))
        .map_err(|error| format!("it isn't valid JSON: {error}"))?;
    let is_rounded = |word: &&str| {
        let is_whole = word.trim_start_matches('-').bytes().all(|byte| byte.is_ascii_digit());
        let read = word.parse::<serde_json::Number>().ok().filter(|_| is_whole && word.len() > 19);
        read.is_some_and(|number| number.is_f64() && has_number(&json, &number))
    };
    match text.split(|c: char| c.is_whitespace() || ",:[]{}".contains(c)).find(is_rounded) {
        Some(number) => {
            Err(format!("the number {number} needs more than 64 bits: put it in quotes"))
        }
        None => Ok(json),
    }
}

fn has_number(json: &serde_json::Value, wanted: &serde_json::Number) -> bool {
    match json {
        serde_json::Value::Array(all) => all.iter().any(|it| has_number(it, wanted)),
        serde_json::Value::Object(all) => all.values().any(|it| has_number(it, wanted)),
        other => other.as_number() == Some(wanted),
    }
}

/// An answer as a person typed it. A JSON object or list is that, and anything else is text.
pub fn typed_answer(text: &str) -> serde_json::Value {
    let json = parse_json(text.as_bytes()).ok().filter(|json| json.is_object() || json.is_array());
    json.unwrap_or_else(|| text.into())
}
