//! What only a refusal can teach: a model's context, what it can't see, and what it won't take back.

use asyncagent_core::Content;
use wiremock::ResponseTemplate;

use crate::{mock::*, *};

fn sent(mock: &Mock) -> String {
    format!("{:?}", mock.seen().pop().unwrap().turns)
}

/// Asks twice, as a conversation would, and returns what the model saw the first time.
async fn goes_on(mock: &Mock, model: &Provider, mut messages: Vec<Message>) -> String {
    let reply = ask(model, &messages).await.unwrap();
    let (first, refusals) = (sent(mock), mock.refusals().len());
    messages.extend([reply, Message::human("And now?")]);
    ask(model, &messages).await.unwrap();
    assert_eq!(mock.refusals().len(), refusals, "the lesson wasn't kept: {:?}", mock.refusals());
    first
}

#[tokio::test]
async fn an_oversized_turn_is_cut_and_the_model_is_told() {
    for kind in Kind::ALL {
        println!("{kind:?}");
        let (mock, model) =
            agreeable(kind, Rules { context_tokens: 30_000, ..Rules::default() }).await;
        let calls = (0..6).fold(Message::ai(""), |reply, _| reply.with_call("look", json!({})));
        let page = format!("START {} END", "long ".repeat(20_000));
        let results: Vec<_> =
            calls.tool_calls.iter().map(|call| Message::tool(call, &*page)).collect();
        let seen =
            goes_on(&mock, &model, [vec![Message::human("THE TASK"), calls], results].concat())
                .await;
        assert_says(&seen, "THE TASK");
        for words in ["START", "bytes are cut here", "END"] {
            assert_eq!(seen.matches(words).count(), 6, "{words}");
        }
    }
}

#[tokio::test]
async fn of_many_small_messages_the_first_and_the_latest_stay() {
    let (mock, model) =
        agreeable(Kind::LlamaCpp, Rules { context_tokens: 2_000, ..Rules::default() }).await;
    let turn =
        |n| [Message::human(format!("question {n}.")), Message::ai("An answer of a few words.")];
    let seen = goes_on(&mock, &model, (0..3_000).flat_map(turn).collect()).await;
    ["question 0.", "messages are left out here", "question 2999."]
        .iter()
        .for_each(|words| assert_says(&seen, words));
}

#[tokio::test]
async fn a_model_that_takes_only_text_gets_a_note() {
    for kind in Kind::ALL {
        println!("{kind:?}");
        let (mock, model) =
            agreeable(kind, Rules { takes_images: false, ..Rules::default() }).await;
        let shown = Content::with_attachments("Look.".into(), vec![image("image/png", &png(1, 0))]);
        let seen = goes_on(&mock, &model, vec![Message::human(shown)]).await;
        assert!(seen.contains("isn't shown") || seen.contains("image omitted"), "{seen}");
    }
}

#[tokio::test]
async fn files_arrive_as_what_they_are_or_as_a_note() {
    let pdf = BASE64_STANDARD.encode("%PDF-1.7");
    let blob = |kind: &str, blob: &str| json!({"type": "resource", "resource": {"mimeType": kind, "blob": blob}});
    let linked = json!({"type": "image_url", "image_url": {"url": "https://example.com/a.png"}});
    for (kind, block, expected) in [
        (Kind::Anthropic, image("image/png", &png(1, 12 << 20)), "larger than"),
        (Kind::Anthropic, linked.clone(), "image/*"),
        (Kind::Gemini, linked, "https://example.com/a.png"),
        (Kind::Responses, blob("application/pdf", &pdf), r#"media_type: "application/pdf""#),
        (Kind::Ollama, blob("application/pdf", &pdf), "can't take this kind"),
        (Kind::Groq, blob("text/csv", &BASE64_STANDARD.encode("a,b")), "a,b"),
    ] {
        let (mock, model) = agreeable(kind, Rules::default()).await;
        ask(&model, &[Message::human(Content::with_attachments("Look.".into(), vec![block]))])
            .await
            .unwrap();
        assert_says(&sent(&mock), expected);
        assert_eq!(mock.refusals(), [""; 0]);
    }
}

#[tokio::test]
async fn reasoning_that_its_provider_refuses_is_left_out() {
    for kind in [Kind::Anthropic, Kind::Responses, Kind::Gemini] {
        let (mock, model) = agreeable(kind, Rules::default()).await;
        let stored = json!(ask(&model, &[Message::human("Hi")]).await.unwrap());
        let mut damaged = stored.clone();
        for block in
            damaged["response_metadata"]["provider_turn"]["content"].as_array_mut().unwrap()
        {
            for field in ["signature", "encrypted_content", "thoughtSignature"] {
                if let Some(value) = block.pointer_mut(&format!("/native/item/{field}")) {
                    *value = "Zm9yZWlnbg==".into();
                }
            }
        }
        assert_ne!(damaged, stored, "{kind:?}");
        let damaged = serde_json::from_value(damaged).unwrap();
        goes_on(&mock, &model, vec![Message::human("Hi"), damaged, Message::human("More")]).await;
        assert_eq!(mock.refusals().len(), 1, "{kind:?}");
    }
}

fn stream(events: &[Value]) -> ResponseTemplate {
    let body: String = events.iter().map(|event| format!("data: {event}\n\n")).collect();
    ResponseTemplate::new(200).set_body_raw(body, "text/event-stream")
}

fn chat_reply(delta: Value, finish_reason: &str) -> ResponseTemplate {
    stream(&[json!({"choices": [{"index": 0, "delta": delta, "finish_reason": finish_reason}]})])
}

#[tokio::test]
async fn a_lasting_fault_fails_once_with_its_reason_and_no_secret() {
    let error =
        |status, error: Value| ResponseTemplate::new(status).set_body_json(json!({"error": error}));
    let half = json!({"content": "Half"});
    for (kind, reply, words) in [
        (
            Kind::Gemini,
            stream(&[json!({"promptFeedback": {"blockReason": "OTHER"}})]),
            "block_reason=OTHER",
        ),
        (
            Kind::Gemini,
            error(403, json!({"message": "bad key SECRET"})),
            "403 Forbidden: bad key [hidden]",
        ),
        (
            Kind::Responses,
            error(429, json!({"message": "Pay.", "code": "insufficient_quota"})),
            "Pay.",
        ),
        (
            Kind::Vllm,
            error(400, json!({"message": "Unknown\nfield."})),
            "400 Bad Request: Unknown field.",
        ),
        (Kind::Vllm, chat_reply(half.clone(), "length"), "token limit"),
        (Kind::Vllm, chat_reply(half, "content_filter"), "withheld"),
    ] {
        let (mock, model) = agreeable(kind, Rules::default()).await;
        mock.fail_next(reply);
        assert_says(&ask(&model, &[Message::human("Hi")]).await.unwrap_err().0, words);
    }
}

#[tokio::test]
async fn a_reply_that_is_not_whole_is_asked_for_again() {
    let half = |reason: Value| json!({"candidates": [{"content": {"parts": [{"text": "Half"}]}, "finishReason": reason}]});
    let unreadable = r#"data: {"choices": [{"delta": {"content": "\ud83d"}}]}"#.to_owned() + "\n\n";
    for (kind, reply) in [
        (Kind::Vllm, stream(&[json!({"choices": [{"delta": {"content": "Half"}}]})])),
        (Kind::Vllm, chat_reply(json!({"content": "I will."}), "tool_calls")),
        (Kind::Vllm, ResponseTemplate::new(200).set_body_raw(unreadable, "text/event-stream")),
        (
            Kind::OpenRouter,
            stream(&[json!({"error": {"code": 502, "message": "Provider failed"}})]),
        ),
        (Kind::Gemini, stream(&[half("MALFORMED_FUNCTION_CALL".into())])),
        (Kind::Gemini, stream(&[half(Value::Null)])),
        (
            Kind::Ollama,
            ResponseTemplate::new(200)
                .set_body_string(r#"{"message": {"content": "Half"}, "done": false}"#),
        ),
    ] {
        let (mock, model) = agreeable(kind, Rules::default()).await;
        mock.fail_next(reply);
        assert_eq!(ask(&model, &[Message::human("Hi")]).await.unwrap().text(), "ok", "{kind:?}");
    }
}

#[tokio::test]
async fn broken_arguments_are_not_run_as_the_part_that_can_be_read() {
    let (mock, model) = agreeable(Kind::Vllm, Rules::default()).await;
    let function = json!({"name": "look", "arguments": r#"{"delete": "/home/a"#});
    mock.fail_next(chat_reply(
        json!({"tool_calls": [{"index": 0, "id": "c", "function": function}]}),
        "tool_calls",
    ));
    let reply = ask(&model, &[Message::human("Hi")]).await.unwrap();
    assert_eq!(reply.tool_calls[0].args, function["arguments"]);
}

#[tokio::test]
async fn the_key_follows_no_redirect() {
    let elsewhere = wiremock::MockServer::start().await;
    let (mock, model) = agreeable(Kind::Anthropic, Rules::default()).await;
    mock.fail_next(ResponseTemplate::new(307).insert_header("location", elsewhere.uri()));
    ask(&model, &[Message::human("Hi")]).await.unwrap_err();
    assert!(elsewhere.received_requests().await.unwrap().is_empty());
}
