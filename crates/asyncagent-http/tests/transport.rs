//! Request shapes, limits and errors.

mod common;

use std::{sync::Arc, time::Duration};

use asyncagent_core::*;
use asyncagent_http::{Clients, Limits, Webhooks};
use axum::{Router, body::Body};
use common::*;
use futures::StreamExt;
use serde_json::{Value, json};
use wiremock::{Mock, MockServer, ResponseTemplate, matchers::*};

async fn always(reply: ResponseTemplate) -> MockServer {
    let server = MockServer::start().await;
    Mock::given(any()).respond_with(reply).mount(&server).await;
    server
}

fn ok(body: Value) -> ResponseTemplate {
    ResponseTemplate::new(200).set_body_json(body)
}

async fn paths(server: &MockServer) -> Vec<String> {
    server
        .received_requests()
        .await
        .unwrap()
        .iter()
        .map(|request| request.url.path().into())
        .collect()
}

#[test]
fn clients_are_shared_whatever_the_spelling() {
    let clients = Clients::default();
    let make = |url, headers: [(&str, &str); 2]| {
        clients
            .connect(&headers.iter().fold(spec(url, Protocol::Langgraph), |spec, (name, value)| {
                spec.with_header(*name, *value)
            }))
            .unwrap()
    };
    let first = make("http://localhost/api", [("A", "1"), ("b", "2")]);
    assert!(Arc::ptr_eq(&first, &make("http://LOCALHOST:80/api/", [("B", "2"), ("a", "1")])));
    assert!(!Arc::ptr_eq(&first, &make("http://localhost/api", [("a", "1"), ("b", "3")])));
}

#[tokio::test]
async fn an_id_is_one_segment_under_the_prefix() {
    let server = always(ok(json!({"status": "running"}))).await;
    let client = connect(&format!("{}/pre/fix/", server.uri()), Protocol::Beamweaver);
    for id in ["a/b", "a b?#", "%2e%2e", "\\..\n"] {
        client.check(&TaskRef::new(id, id)).await.unwrap();
    }
    for id in ["", ".", ".."] {
        assert_eq!(client.check(&TaskRef::new(id, id)).await, Err(ClientError::BadId(id.into())));
    }
    assert_eq!(
        paths(&server).await,
        ["a%2Fb", "a%20b%3F%23", "%252e%252e", "%5C..%0A"].map(|id| format!("/pre/fix/runs/{id}"))
    );
}

#[tokio::test]
async fn every_shape_of_error_body_gives_the_status_and_the_reason() {
    for body in [
        json!({"detail": "why"}),
        json!({"error": "conflict", "message": "why"}),
        json!({"detail": [{"msg": "why"}]}),
    ] {
        for sent in [body.to_string(), json!(body.to_string()).to_string()] {
            let server = always(ResponseTemplate::new(409).set_body_string(sent)).await;
            let error =
                connect(&server.uri(), Protocol::Beamweaver).start(Launch::new(request("x"))).await;
            assert_eq!(
                error,
                Err(ClientError::Http {
                    status: 409,
                    message: "why".into(),
                    body: body.clone().into()
                })
            );
        }
    }
}

#[tokio::test]
async fn a_credential_is_not_quoted_back_and_follows_no_redirect() {
    let elsewhere = always(ok(json!({}))).await;
    let quoting = ResponseTemplate::new(401).set_body_string("bad token SECRET");
    for (reply, words) in [
        (quoting, "platform_key"),
        (ResponseTemplate::new(307).insert_header("location", elsewhere.uri()), "redirect"),
    ] {
        let server = always(reply).await;
        let client = Clients::default()
            .connect(
                &spec(&server.uri(), Protocol::Langgraph).with_header("x-token", "Bearer SECRET"),
            )
            .unwrap();
        let error = format!("{:?}", client.start(Launch::new(request("x"))).await);
        assert!(error.contains(words) && !error.contains("SECRET"), "{error}");
        assert_eq!(
            server.received_requests().await.unwrap()[0].headers["x-token"],
            "Bearer SECRET"
        );
    }
    assert_eq!(paths(&elsewhere).await, [""; 0]);
}

#[tokio::test]
async fn an_endless_reply_meets_the_deadline_or_the_size_limit() {
    for (chunk, deadline, words) in
        [(1, 100, "no reply in"), (4096, 20_000, "larger than the limit")]
    {
        let endless = move || async move {
            let ticks =
                futures::stream::repeat(()).then(|()| tokio::time::sleep(Duration::from_millis(5)));
            Body::from_stream(ticks.map(move |()| Ok::<_, std::io::Error>(vec![b'\n'; chunk])))
        };
        let mut limits = Limits::default();
        (limits.deadline, limits.max_reply_bytes) = (Duration::from_millis(deadline), 10_000);
        let client = Clients::with_limits(limits)
            .connect(&spec(&serve(Router::new().fallback(endless)).await, Protocol::Beamweaver))
            .unwrap();
        let error = client.check(&TaskRef::new("t", "r")).await.unwrap_err().to_string();
        assert!(error.contains(words) || error.contains("timed out"), "{error}");
    }
}

#[tokio::test]
async fn without_a_lookup_only_a_certain_failure_is_sent_again() {
    for (status, retry_after, resent) in [
        (429, true, true),
        (503, true, true),
        (503, false, false),
        (502, false, false),
        (504, false, false),
    ] {
        let server = MockServer::start().await;
        let fault = ResponseTemplate::new(status)
            .append_headers(retry_after.then_some(("retry-after", "0")));
        Mock::given(any()).respond_with(fault).up_to_n_times(1).mount(&server).await;
        Mock::given(any()).respond_with(ok(json!({"id": "one"}))).mount(&server).await;
        let outcome =
            connect(&server.uri(), Protocol::Beamweaver).start(Launch::new(request("x"))).await;
        assert_eq!(
            matches!(outcome, Err(ClientError::OutcomeUnknown { thread_id: None, .. })),
            !resent,
            "{status}: {outcome:?}"
        );
        assert_eq!(paths(&server).await.len(), 1 + usize::from(resent));
    }
}

#[tokio::test]
async fn beamweaver_takes_the_first_id_and_the_result_that_it_is_given() {
    for (reply, id) in [
        (json!({"run_id": "r", "thread_id": "t", "id": "i"}), "t"),
        (json!({"run_id": "r", "id": 7}), "7"),
        (json!({}), "async-"),
    ] {
        let server = always(ok(reply)).await;
        let task = connect(&server.uri(), Protocol::Beamweaver)
            .start(Launch::new(request("x")))
            .await
            .unwrap();
        assert!(task.task_id.as_str().starts_with(id));
    }
    let messages = json!({"messages": [{"content": "last"}, {"role": "assistant", "content": ""}]});
    for (result, text) in
        [(json!("given"), "given"), (json!({"a": 1}), "{\"a\":1}"), (Value::Null, "last")]
    {
        let server =
            always(ok(json!({"status": "completed", "result": result, "values": messages}))).await;
        assert_eq!(
            connect(&server.uri(), Protocol::Beamweaver)
                .check(&TaskRef::new("t", "r"))
                .await
                .unwrap()
                .result,
            Some(text.into())
        );
    }
}

#[tokio::test]
async fn a_twin_that_lands_late_is_cancelled_and_the_webhook_is_passed_on() {
    let (server, mut launch) = (MockServer::start().await, Launch::new(request("x")));
    launch.run.webhook = Some("https://example.com/hook".into());
    let twin = |id| json!({"run_id": id, "status": "running", "metadata": {"async_subagent_key": launch.run.key}});
    let create = || {
        Mock::given(path("/threads/t/runs"))
            .and(body_partial_json(json!({"webhook": "https://example.com/hook"})))
    };
    let list = || Mock::given(path("/threads/t/runs")).and(method("GET"));
    for mock in [
        Mock::given(path("/threads")).respond_with(ok(json!({"thread_id": "t"}))),
        create().respond_with(ResponseTemplate::new(504)),
        list().respond_with(ok(json!([]))),
        create().respond_with(ok(json!({"run_id": "second"}))),
        list().respond_with(ok(json!([twin("late"), twin("second")]))),
        Mock::given(path("/threads/t/runs/late/cancel")).respond_with(ResponseTemplate::new(202)),
    ] {
        mock.up_to_n_times(1).expect(1).mount(&server).await;
    }
    assert_eq!(
        connect(&server.uri(), Protocol::Langgraph).start(launch).await,
        Ok(TaskRef::new("t", "second"))
    );
}

#[tokio::test]
async fn a_search_reads_every_page() {
    let server = MockServer::start().await;
    for (offset, count) in [(0, 1000), (1000, 5)] {
        let rows = (offset..offset + count).map(|n| json!({"thread_id": n.to_string()})).collect();
        Mock::given(body_partial_json(json!({"offset": offset})))
            .respond_with(ok(rows))
            .mount(&server)
            .await;
    }
    assert_eq!(
        connect(&server.uri(), Protocol::Langgraph).search(&JsonMap::new()).await.unwrap().len(),
        1005
    );
}

#[tokio::test]
async fn a_webhook_reaches_loopback_only_when_that_is_allowed() {
    let (receiver, sender) = (always(ok(json!({}))).await, Webhooks::default());
    let call = |url: String, allow_private| WebhookCall {
        headers: Vec::new(),
        id: "w1".into(),
        url,
        allow_private,
        body: json!({"n": 1}),
    };
    for url in [
        receiver.uri(),
        receiver.uri().replace("127.0.0.1", "localhost"),
        receiver.uri().replace("127.0.0.1", "0x7f.1"),
    ] {
        assert!(matches!(sender.send(call(url, false)).await, Err(WebhookError::Refused(_))));
    }
    sender.send(call(receiver.uri(), true)).await.unwrap();
    let requests = receiver.received_requests().await.unwrap();
    assert_eq!((requests.len(), requests[0].headers["webhook-id"].to_str().unwrap()), (1, "w1"));
}
