//! The tags of a notice, and keeping a subagent's text from writing one.

use std::borrow::Cow;

/// How every tag of a notice begins, but for the id's, and those that could pass for a speaker.
/// Underscores are left out.
const RESERVED: &str = "asynctasknotice taskid jobid subagent status description stale runid earlierrun \
    activity steps elapsedseconds secondssinceactivity durationseconds usage error question \
    droppedquestion next result partialoutput totalcharacters cut attachments data files morefiles \
    tasknote system user human assistant";
/// How far from a `<` its tag's name is looked for.
const REACH: usize = 200;
/// The letters of the longest name.
const LONGEST: usize = 20;

fn letters(text: &str) -> String {
    let name = text.chars().take(REACH).take_while(|c| !matches!(c, '<' | '>'));
    name.filter(|c| c.is_alphanumeric()).flat_map(char::to_lowercase).collect()
}

/// Whether a reader could take what follows a `<` for one of the reserved tags, however it is
/// spaced, padded or spelled.
pub fn is_reserved(after: &str, id_tag: &str) -> bool {
    let end = after.chars().take(REACH).find(|c| matches!(c, '<' | '>'));
    let name = letters(after);
    let is_padded = end.is_none() && name.len() < LONGEST && after.chars().nth(REACH).is_some();
    // As in `n < steps`.
    let is_a_sign =
        after.starts_with(' ') && !after.trim_start().starts_with('/') && end != Some('>');
    // Any letter of another script may look like the one that it stands in for.
    let begins = |tag: &str| {
        let alike =
            name.chars().zip(tag.chars()).take_while(|(c, ours)| c == ours || !c.is_ascii());
        alike.count() == tag.chars().count()
    };
    is_padded || !is_a_sign && RESERVED.split(' ').chain([&*letters(id_tag)]).any(begins)
}

/// Writes `with` for each `<` that begins a reserved tag. All else stays as it is, so that a model
/// can copy a URL or code.
pub fn escape<'a>(text: &'a str, id_tag: &str, with: &str) -> Cow<'a, str> {
    let (mut escaped, mut copied) = (String::new(), 0);
    for (at, _) in text.match_indices('<').filter(|(at, _)| is_reserved(&text[at + 1..], id_tag)) {
        escaped.extend([&text[copied..at], with]);
        copied = at + 1;
    }
    if copied == 0 { text.into() } else { (escaped + &text[copied..]).into() }
}
