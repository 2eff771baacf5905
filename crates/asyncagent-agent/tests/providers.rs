//! Each provider's request and stream, in the shapes of its API reference.

use asyncagent_agent::*;
use asyncagent_core::*;
use parking_lot::Mutex;
use serde_json::{Value, json};
use wiremock::{Mock, MockServer, ResponseTemplate, matchers::*};

fn sse(events: &[Value]) -> String {
    let name = |event: &Value| {
        event["type"].as_str().map(|name| format!("event: {name}\n")).unwrap_or_default()
    };
    events.iter().map(|event| format!("{}data: {event}\n\n", name(event))).collect()
}

fn openai() -> String {
    let delta =
        |delta: Value| json!({"choices": [{"index": 0, "delta": delta, "finish_reason": null}]});
    let call = |index: u8, part: Value| {
        delta(
            json!({"tool_calls": [{"index": index, "id": format!("c{index}"), "type": "function", "function": part}]}),
        )
    };
    sse(&[
        delta(json!({"content": "Let me "})),
        delta(json!({"content": "look."})),
        call(0, json!({"name": "look", "arguments": "{\"at\":"})),
        delta(json!({"tool_calls": [{"index": 0, "function": {"arguments": "1}"}}]})),
        call(1, json!({"name": "look", "arguments": "{\"at\":2}"})),
        json!({"choices": [{"index": 0, "delta": {}, "finish_reason": "tool_calls"}]}),
        json!({"choices": [], "usage": {"prompt_tokens": 7, "completion_tokens": 5, "total_tokens": 12}}),
    ]) + "data: [DONE]\n\n"
}

fn anthropic() -> String {
    let block = |index: u8, start: Value, deltas: Vec<Value>| {
        let deltas = deltas.into_iter().map(
            move |delta| json!({"type": "content_block_delta", "index": index, "delta": delta}),
        );
        let start = json!({"type": "content_block_start", "index": index, "content_block": start});
        [start]
            .into_iter()
            .chain(deltas)
            .chain([json!({"type": "content_block_stop", "index": index})])
    };
    let call = |index: u8| {
        let input = json!({"type": "input_json_delta", "partial_json": format!("{{\"at\":{}}}", index - 1)});
        block(
            index,
            json!({"type": "tool_use", "id": format!("c{index}"), "name": "look", "input": {}}),
            vec![input],
        )
    };
    let thinking = vec![
        json!({"type": "thinking_delta", "thinking": "Hm."}),
        json!({"type": "signature_delta", "signature": "SIGNED"}),
    ];
    let text =
        ["Let me ", "look."].map(|text| json!({"type": "text_delta", "text": text})).to_vec();
    let mut events = vec![
        json!({"type": "message_start", "message": {"id": "m", "usage": {"input_tokens": 7, "output_tokens": 0}}}),
    ];
    events.extend(block(0, json!({"type": "thinking", "thinking": ""}), thinking));
    events
        .extend(block(1, json!({"type": "text", "text": ""}), text).chain(call(2)).chain(call(3)));
    events.push(json!({"type": "message_delta", "delta": {"stop_reason": "tool_use"}, "usage": {"output_tokens": 5}}));
    events.push(json!({"type": "message_stop"}));
    sse(&events)
}

fn gemini() -> String {
    let parts =
        |parts: Value| json!({"candidates": [{"content": {"role": "model", "parts": parts}}]});
    let call = |at: u8| json!({"functionCall": {"name": "look", "args": {"at": at}}});
    let mut last = parts(json!([call(1), call(2)]));
    last["candidates"][0]["content"]["parts"][0]["thoughtSignature"] = "SIGNED".into();
    last["candidates"][0]["finishReason"] = "STOP".into();
    last["usageMetadata"] =
        json!({"promptTokenCount": 7, "candidatesTokenCount": 5, "totalTokenCount": 12});
    sse(&[parts(json!([{"text": "Let me "}])), parts(json!([{"text": "look."}])), last])
}

fn ollama() -> String {
    let call = |at: u8| json!({"function": {"name": "look", "arguments": {"at": at}}});
    let lines = [
        json!({"message": {"role": "assistant", "content": "Let me "}, "done": false}),
        json!({"message": {"role": "assistant", "content": "look."}, "done": false}),
        json!({"message": {"role": "assistant", "content": "", "tool_calls": [call(1), call(2)]}, "done": false}),
        json!({"message": {"role": "assistant", "content": ""}, "done": true, "done_reason": "stop", "prompt_eval_count": 7, "eval_count": 5}),
    ];
    lines.iter().map(|line| format!("{line}\n")).collect()
}

fn stream(body: String) -> ResponseTemplate {
    ResponseTemplate::new(200).set_body_raw(body, "text/event-stream")
}

#[tokio::test]
async fn each_provider_streams_text_calls_and_usage_and_gets_its_history_back() {
    for (name, route, body, signs) in [
        ("openai:gpt-5", "/v1/chat/completions", openai(), false),
        ("anthropic:m", "/v1/messages", anthropic(), true),
        ("gemini:m", "/v1/models/m:streamGenerateContent", gemini(), true),
        ("ollama:m:8b", "/v1/api/chat", ollama(), false),
    ] {
        let server = MockServer::start().await;
        Mock::given(path(route)).respond_with(stream(body)).mount(&server).await;
        let model =
            Provider::new(name).unwrap().with_base_url(&format!("{}/v1", server.uri())).unwrap();
        let tools = [ToolSpec {
            name: "look".into(),
            description: "Looks.".into(),
            parameters: json!({"type": "object"}),
        }];
        let (mut messages, pieces) = (vec![Message::human("Hello")], Mutex::new(Vec::new()));
        let on_text =
            |_: &str, text: &str| pieces.lock().extend((!text.is_empty()).then(|| text.to_owned()));

        let reply = model
            .reply(ModelRequest::new("Be brief.", &messages, &tools).streaming_to(&on_text))
            .await
            .unwrap();
        assert_eq!(*pieces.lock(), ["Let me ", "look."], "{name}");
        assert_eq!(
            (reply.text().as_ref(), reply.usage()),
            ("Let me look.", Some(Usage::new(7, 5))),
            "{name}"
        );
        assert_eq!(
            reply.tool_calls.iter().map(|call| &call.args).collect::<Vec<_>>(),
            [&json!({"at": 1}), &json!({"at": 2})],
            "{name}"
        );

        let image = Content::with_attachments(
            "SAW".into(),
            vec![json!({"type": "image", "base64": "PIXELS", "mime_type": "image/png"})],
        );
        messages.push(serde_json::from_value(json!(reply)).unwrap());
        messages.extend(reply.tool_calls.iter().map(|call| Message::tool(call, image.clone())));
        model.reply(ModelRequest::new("Be brief.", &messages, &tools)).await.unwrap();
        let sent =
            String::from_utf8(server.received_requests().await.unwrap().remove(1).body).unwrap();
        assert!(
            ["Be brief.", "Looks.", "Let me look.", "SAW", "PIXELS"]
                .iter()
                .all(|part| sent.contains(part)),
            "{name}: {sent}"
        );
        assert_eq!(sent.contains("SIGNED"), signs, "{name}: {sent}");
    }
}

#[tokio::test]
async fn passing_faults_are_retried_and_lasting_ones_are_named() {
    let server = MockServer::start().await;
    let broken_off = stream(openai().split_inclusive("\n\n").next().unwrap().into());
    let refused = ResponseTemplate::new(401).set_body_string("bad key SECRET");
    for reply in [
        ResponseTemplate::new(429).insert_header("retry-after", "0"),
        broken_off,
        stream(openai()),
        refused,
    ] {
        Mock::given(header("authorization", "Bearer SECRET"))
            .respond_with(reply)
            .up_to_n_times(1)
            .expect(1)
            .mount(&server)
            .await;
    }
    let model = Provider::new("openai:m")
        .unwrap()
        .with_base_url(&server.uri())
        .unwrap()
        .with_api_key("SECRET");
    let messages = [Message::human("Hello")];
    assert_eq!(
        model.reply(ModelRequest::new("", &messages, &[])).await.unwrap().text(),
        "Let me look."
    );
    let error = model.reply(ModelRequest::new("", &messages, &[])).await.unwrap_err();
    assert_eq!(
        error.0,
        "the model openai:m failed: it answered 401 Unauthorized: bad key [hidden]"
    );
}

async fn ask(name: &str, server: &MockServer, message: Message) -> Result<Message, ModelError> {
    let model = Provider::new(name).unwrap().with_base_url(&server.uri()).unwrap();
    model.with_api_key("SECRET").reply(ModelRequest::new("", &[message], &[])).await
}

/// A server that gives this reply once, and then refuses.
async fn once(reply: ResponseTemplate) -> MockServer {
    let server = MockServer::start().await;
    Mock::given(method("POST")).respond_with(reply).up_to_n_times(1).mount(&server).await;
    server
}

#[tokio::test]
async fn a_reply_that_is_not_whole_is_an_error_or_is_asked_for_again() {
    let start = |body: String, end: &str| body.split_inclusive(end).next().unwrap().to_owned();
    let no_calls = sse(&[
        json!({"choices": [{"index": 0, "delta": {"content": "I will."}, "finish_reason": "tool_calls"}]}),
    ]);
    let cases = [
        ("openai:m", openai().replace(r#":"tool_calls""#, r#":"length""#), "token limit"),
        ("openai:m", openai().replace(r#":"tool_calls""#, r#":"content_filter""#), "withheld"),
        (
            "anthropic:m",
            anthropic().replace(r#"reason":"tool_use"#, r#"reason":"max_tokens"#),
            "token limit",
        ),
        ("ollama:m", ollama().replace(r#""stop""#, r#""length""#), "token limit"),
        ("openai:m", no_calls + "data: [DONE]\n\n", "404"),
        ("gemini:m", gemini().replace("STOP", "MALFORMED_FUNCTION_CALL"), "404"),
        ("gemini:m", start(gemini(), "\n\n"), "404"),
        ("ollama:m", start(ollama(), "\n"), "404"),
    ];
    futures::future::join_all(cases.map(async |(name, body, words)| {
        let error = ask(name, &once(stream(body)).await, Message::human("Hi")).await.unwrap_err();
        assert!(error.0.contains(words), "{error}");
    }))
    .await;
}

#[tokio::test]
async fn the_key_follows_no_redirect() {
    let elsewhere = MockServer::start().await;
    let server = once(ResponseTemplate::new(307).insert_header("location", elsewhere.uri())).await;
    ask("anthropic:m", &server, Message::human("Hi")).await.unwrap_err();
    assert!(elsewhere.received_requests().await.unwrap().is_empty());
}

#[tokio::test]
async fn an_attachment_that_a_provider_cannot_take_becomes_a_note() {
    let server = once(stream(anthropic())).await;
    let sound = json!({"type": "audio", "base64": "SOUND", "mime_type": "audio/wav"});
    let message = Message::human(Content::with_attachments("Hi".into(), vec![sound]));
    ask("anthropic:m", &server, message).await.unwrap();
    let sent = String::from_utf8(server.received_requests().await.unwrap().remove(0).body).unwrap();
    assert!(sent.contains("left_out") && !sent.contains("SOUND"), "{sent}");
}

#[tokio::test]
async fn a_conversation_that_ollama_has_shortened_is_an_error() {
    for (context, fits) in [(4_096, false), (32_768, true)] {
        let server = once(stream(ollama())).await;
        let loaded = json!({"models": [{"name": "m:latest", "context_length": context}]});
        let loaded = ResponseTemplate::new(200).set_body_json(loaded);
        Mock::given(path("/api/ps")).respond_with(loaded).mount(&server).await;
        let reply = ask("ollama:m", &server, Message::human("word ".repeat(10_000))).await;
        assert_eq!(
            reply.map_err(|error| error.0.contains("OLLAMA_CONTEXT_LENGTH")).err(),
            (!fits).then_some(true)
        );
    }
}
