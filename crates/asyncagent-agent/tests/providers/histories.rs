//! Any stored history becomes a request that each provider's rules accept.

use asyncagent_core::{Content, Role, ToolCall};
use fastrand::Rng;

use crate::{mock::*, *};

fn pick<T: Clone>(random: &mut Rng, choices: &[T]) -> T {
    choices[random.usize(..choices.len())].clone()
}

fn attachment(random: &mut Rng) -> Value {
    let pdf = BASE64_STANDARD.encode("%PDF-1.7 a document");
    match random.u8(..11) {
        0 => image("image/png", &png(1, 0)),
        1 => image("image/jpeg", &png(1, 0)),
        2 => image("image/png", &png(9_000, 0)),
        3 => image("image/png", "not base64!"),
        4 => image("image/svg+xml", &BASE64_STANDARD.encode("<svg/>")),
        5 => json!({"type": "image_url", "image_url": {"url": "https://example.com/a.png"}}),
        6 => json!({"type": "file", "mime_type": "application/pdf", "base64": pdf}),
        7 => {
            json!({"type": "resource", "resource": {"uri": "a:b", "mimeType": "application/pdf", "blob": pdf}})
        }
        8 => json!({"type": "audio", "mime_type": "audio/wav", "base64": "UklGRg=="}),
        9 => json!({"type": "thinking", "thinking": "Another model's.", "signature": "FOREIGN"}),
        _ => json!({"type": "chart", "points": [1, 2]}),
    }
}

/// Messages of any role and shape, among them real replies that were made for other histories.
fn history(random: &mut Rng, replies: &[Message]) -> Vec<Message> {
    let ids = ["call_0", "", "call#look#0", "toolu_01", &"x".repeat(90), "é 1"].map(String::from);
    let call = |random: &mut Rng| {
        let name = pick(random, &["look", "rows.find", "no such tool", "", "9lives"]);
        let args =
            pick(random, &[json!({}), json!({"at": 1}), json!("{\"at"), json!(null), json!([1])]);
        ToolCall::new(pick(random, &ids), name, args)
    };
    let mut messages = Vec::<Message>::new();
    for number in 0..random.usize(..14) {
        let text = pick(
            random,
            &[String::new(), " \n".into(), format!("WORDS{number}."), format!("WORDS{number}.")],
        );
        let attached =
            (0..random.usize(..6).saturating_sub(3)).map(|_| attachment(random)).collect();
        let content = Content::with_attachments(text, attached);
        let open = messages
            .iter()
            .rfind(|message| message.role == Role::Ai)
            .map(|it| it.tool_calls.clone());
        messages.push(match random.u8(..10) {
            0 | 1 => Message::human(content),
            2 => Message::new(pick(random, &[Role::System, Role::Other("critic".into())]), content),
            3 | 4 => {
                let mut reply = Message::ai(content);
                reply.tool_calls = (0..random.usize(..4)).map(|_| call(random)).collect();
                reply
            }
            5 if !replies.is_empty() => pick(random, replies),
            6 => Message::tool_error(&call(random), content),
            _ => match open.filter(|calls| !calls.is_empty()) {
                Some(calls) => Message::tool(&pick(random, &calls), content),
                None => Message::human(content),
            },
        });
    }
    messages
}

#[tokio::test]
async fn any_history_is_taken_and_loses_no_text() {
    let tools = [
        tool(
            "look",
            json!({"oneOf": [{"$ref": "#/$defs/at"}], "$defs": {"at": {"properties": {"at": {"type": "array"}}}}}),
        ),
        tool("rows.find", json!(null)),
        tool("rows_find", json!({"type": "object", "additionalProperties": false})),
    ];
    let script = |seen: &Seen| Reply {
        reasoning: Some("Hm.".into()),
        calls: seen
            .tools
            .iter()
            .take(seen.turns.len() % 3)
            .map(|name| (name.clone(), json!({})))
            .collect(),
        text: "ok".into(),
    };
    let mut all = Vec::new();
    for kind in Kind::ALL {
        let mock = Mock::start(kind, Rules::default(), script).await;
        all.push((kind, provider(name(kind), &mock.base_url()), mock));
    }
    let (mut replies, mut refused) = (Vec::new(), Vec::new());
    let seeds = std::env::var("HISTORY_SEEDS").map_or(60, |count| count.parse().unwrap());
    for seed in 0..seeds {
        let random = &mut Rng::with_seed(seed);
        let messages = history(random, &replies);
        let tools = &tools[..if random.u8(..5) == 0 { 0 } else { 3 }];
        for (kind, model, mock) in &all {
            let before = mock.refusals().len();
            let reply = model.reply(ModelRequest::new("Be brief.", &messages, tools)).await;
            let reply = reply.unwrap_or_else(|error| panic!("seed {seed}, {kind:?}: {error}"));
            assert!(
                reply.tool_calls.iter().all(|call| tools.iter().any(|tool| tool.name == call.name))
            );
            replies.push(reply);
            refused.extend(
                mock.refusals()[before..].iter().map(|why| format!("seed {seed}, {kind:?}: {why}")),
            );

            let sent = mock.seen().pop().unwrap().body.to_string();
            for message in messages.iter().filter(|message| message.text().starts_with("WORDS")) {
                assert!(sent.contains(&*message.text()), "seed {seed}, {kind:?}: {message:?}");
            }
        }
    }
    assert_eq!(refused, [""; 0]);
}
