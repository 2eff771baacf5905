//! Messages and statuses as servers write them.

use asyncagent_core::*;
use serde_json::{Value, json};

fn read(value: Value) -> Message {
    serde_json::from_value(value).unwrap()
}

#[test]
fn blocks_calls_and_unknown_fields_survive() {
    let wire = json!({
        "type": "ai", "id": "m1", "name": null, "novel": {"a": [1.5, null]},
        "content": [
            {"type": "thinking", "thinking": "hm", "signature": "s"},
            {"type": "text", "text": "Look"},
            {"type": "image", "base64": "AA==", "mime_type": "image/png"},
        ],
        "tool_calls": [{"type": "tool_call", "id": "c", "name": "f", "args": {"x": 1}, "extras": 2}],
        "usage_metadata": {"input_tokens": 3, "output_tokens": 4, "total_tokens": 7, "details": {}},
    });
    let message = read(wire.clone());
    assert_eq!(message.text(), "Look");
    assert_eq!(message.content.attachments().collect::<Vec<_>>(), [&wire["content"][2]]);
    assert_eq!(message.usage(), Some(Usage::new(3, 4)));
    assert_eq!(json!(message), wire);
}

#[test]
fn every_spelling_of_a_user_message_is_read() {
    for wire in [
        json!({"role": "user", "content": "hi"}),
        json!({"type": "human", "content": "hi", "id": null}),
        json!({"type": "message", "role": "user", "content": "hi"}),
        json!(["user", "hi"]),
        json!("hi"),
    ] {
        assert_eq!(read(wire), Message::human("hi"));
    }
    let error = serde_json::from_value::<Message>(json!({"content": "hi"})).unwrap_err();
    assert!(error.to_string().contains("`role`"));
}

#[test]
fn openai_tool_calls_are_read() {
    let message = read(json!({"role": "assistant", "content": null, "tool_calls": [
        {"id": "c", "type": "function", "function": {"name": "f", "arguments": "{\"x\":1}"}},
    ]}));
    assert_eq!(message.tool_calls, [ToolCall::new("c", "f", json!({"x": 1}))]);
}

#[test]
fn statuses_are_normalised_and_unknown_ones_kept() {
    for (word, status) in [
        ("complete", Status::Success),
        ("completed", Status::Success),
        (" RUNNING ", Status::Running),
        ("interrupted", Status::Cancelled),
    ] {
        assert_eq!(Status::from_wire(word), status);
    }
    let odd = Status::from_wire("Warming Up");
    assert_eq!((odd.as_str(), odd.is_terminal()), ("Warming Up", false));
}

#[test]
fn mending_closes_each_call_before_the_next_speaker() {
    let calls = Message::ai("").with_call("a", json!({})).with_call("b", json!({}));
    let [a, b] = [&calls.tool_calls[0], &calls.tool_calls[1]];
    let (done, next) = (Message::tool(b, "ok"), Message::human("next"));
    let mended = mend([calls.clone(), done.clone(), next.clone()], Unanswered::Interrupted);
    assert_eq!(mended, [calls.clone(), done, Unanswered::Interrupted.result_for(a), next]);
    assert_eq!(mend(mended.clone(), Unanswered::Forked), mended);
}

#[test]
fn openais_json_is_written_as_it_is_read() {
    let call = json!({"id": "c", "type": "function", "function": {"name": "look", "arguments": r#"{"at":1}"#}});
    let image = json!({"type": "image_url", "image_url": {"url": "data:image/png;base64,AA=="}});
    for written in [
        json!({"role": "system", "content": "Be brief."}),
        json!({"role": "user", "content": [{"type": "text", "text": "Look."}, image]}),
        json!({"role": "assistant", "content": null, "tool_calls": [call]}),
        json!({"role": "tool", "content": "Seen.", "tool_call_id": "c"}),
    ] {
        let mut message: Message = serde_json::from_value(written.clone()).unwrap();
        message.set_metadata("ours", true);
        assert_eq!(message.to_openai(), written);
    }
}
