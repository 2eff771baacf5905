//! Guards, limits and the parts of the protocol that the SDK scripts don't reach.

mod common;

use std::sync::Arc;

use asyncagent_asgi_local::RunContext;
use asyncagent_core::Message;
use common::*;
use futures::{Stream, StreamExt};
use reqwest::RequestBuilder;
use serde_json::{Value, json};
use tokio::sync::Semaphore;
use wiremock::{Mock, MockServer, ResponseTemplate, matchers::any};

#[tokio::test]
async fn another_origin_or_host_is_refused() {
    let served = serve_as(|api| api.allow_origin("https://app.example").router()).await;
    for (header, value, status) in [
        ("origin", "https://evil.example", 403),
        ("origin", "http://127.0.0.1:1", 403),
        ("origin", "null", 403),
        ("origin", &served.url, 200),
        ("origin", "https://app.example", 200),
        ("host", "evil.example:2024", 403),
        ("host", "localhost.evil.example", 403),
        ("host", "localhost:2024", 200),
        ("host", "[::1]:2024", 200),
    ] {
        assert_eq!(
            reply(served.post("/threads", json!({})).header(header, value)).await.0,
            status,
            "{header}: {value}"
        );
    }
}

#[tokio::test]
async fn a_key_is_taken_in_either_header_and_only_ok_is_open() {
    let served = serve_as(|api| api.with_api_key("KEY").router()).await;
    for (request, status) in [
        (served.get("/ok"), 200),
        (served.get("/info"), 401),
        (served.get("/info").header("x-api-key", "KE"), 401),
        (served.get("/info").header("x-api-key", "KEY").header("host", "agents.example"), 200),
        (served.get("/info").bearer_auth("KEY"), 200),
    ] {
        assert_eq!(reply(request).await.0, status);
    }
}

#[tokio::test]
async fn what_is_refused_is_named() {
    let served = serve().await;
    let thread = served.thread().await;
    let runs = format!("{thread}/runs");
    let run_with = |more| served.post(&runs, with(say("hi"), more));
    for (request, status, words) in [
        (run_with(json!({"interrupt_before": ["x"]})), 422, "`interrupt_before`"),
        (run_with(json!({"after_seconds": 5})), 422, "`after_seconds`"),
        (
            run_with(json!({"stream_mode": ["debug"]})),
            422,
            "`stream_mode: debug` is not supported: use values",
        ),
        (run_with(json!({"command": {"goto": "x"}})), 422, "`command.goto`"),
        (run_with(json!({"retry": true})), 422, "`retry`"),
        (run_with(json!({"input": {"messages": [{"content": "x"}]}})), 422, "`role`"),
        (run_with(json!({"input": null})), 422, "`input`"),
        (run_with(json!({"input": null, "command": {"resume": 1}})), 409, "no such open question"),
        (run_with(json!({"multitask_strategy": "x"})), 422, "multitask_strategy"),
        (run_with(json!({"assistant_id": "x"})), 422, "the graphs are: worker"),
        (run_with(json!({"webhook": served.url})), 422, "private or loopback"),
        (served.post("/threads", json!({"thread_id": "mine"})), 422, "UUID"),
        (served.post("/threads/search", json!({"limit": 1001})), 422, "at most 1000"),
        (served.post("/threads", json!({"metadata": {"a": "x".repeat(16 << 20)}})), 413, "16 MiB"),
        (
            served
                .post("/threads", json!({}))
                .body(format!("{{\"metadata\":{{\"a\":{}", "[".repeat(100_000))),
            422,
            "nested",
        ),
        (served.post("/threads", json!({})).body("{"), 422, "EOF"),
        (served.get(&format!("{runs}/nope/join")), 404, "not found"),
    ] {
        let (found, body) = reply(request).await;
        assert!(
            found == status && body["detail"].as_str().unwrap().contains(words),
            "{words}: {found} {body}"
        );
    }
    assert_eq!(reply(served.get(&runs)).await.1, json!([]));

    for _ in 0..101 {
        served.run(&thread, say("sleep: 600")).await;
    }
    assert_eq!(reply(served.post(&runs, say("hi"))).await.0, 429);
}

#[tokio::test]
async fn a_repeated_request_makes_one_run_and_a_resent_history_one_copy() {
    let served = serve().await;
    let thread = served.thread().await;
    let text = "nul \0 \u{ffff} 🦀 \r\n";
    let send = |body| {
        reply(served.post(&format!("{thread}/runs/wait"), body).header("idempotency-key", "k"))
    };
    let (first, second) = (send(say(text)).await.1, send(say(text)).await.1);
    assert_eq!((&first, &first["messages"][1]["content"]), (&second, &json!(text)));

    let mut history = first["messages"].as_array().unwrap().clone();
    history.push(json!({"role": "user", "content": "more"}));
    let run = served.run(&thread, with(say(""), json!({"input": {"messages": history}}))).await;
    assert_eq!(
        reply(served.get(&format!("{run}/join"))).await.1["messages"].as_array().unwrap().len(),
        4
    );
}

#[tokio::test]
async fn an_older_run_keeps_its_own_outcome() {
    let served = serve().await;
    let thread = served.thread().await;
    let [first, failed, last] = [
        served.run(&thread, say("one")).await,
        served.run(&thread, say("fail: oops")).await,
        served.run(&thread, say("two")).await,
    ];
    reply(served.get(&format!("{last}/join"))).await;
    assert_eq!(
        reply(served.get(&format!("{first}/join"))).await.1["messages"].as_array().unwrap().len(),
        2
    );
    assert_eq!(
        reply(served.get(&format!("{failed}/join"))).await.1["__error__"]["message"],
        "oops"
    );
    assert_eq!(reply(served.get(&failed)).await.1["error"], "oops");
}

async fn events(request: RequestBuilder) -> impl Stream<Item = (String, String, Value)> + Unpin {
    let events = sse_stream::SseByteStream::new(request.send().await.unwrap().bytes_stream());
    events.filter_map(|event| {
        let event = event.unwrap();
        std::future::ready(event.data.map(|data| {
            (
                event.id.unwrap_or_default(),
                event.event.unwrap(),
                serde_json::from_str(&data).unwrap(),
            )
        }))
    })
}

#[tokio::test]
async fn tokens_are_streamed_once_across_a_reconnect() {
    let (served, go) = (serve().await, Arc::new(Semaphore::new(1)));
    let gate = go.clone();
    served.server.register("talker", move |run: RunContext| {
        let gate = gate.clone();
        async move {
            for piece in ["Hé", "llo", " wor"] {
                gate.acquire().await?.forget();
                run.stream_text("m1", piece);
            }
            gate.acquire().await?.forget();
            let mut reply = Message::ai("Héllo world");
            reply.id = Some("m1".into());
            Ok(reply)
        }
    });
    let run = served
        .run(
            &served.thread().await,
            with(say("hi"), json!({"assistant_id": "talker", "stream_mode": "messages-tuple"})),
        )
        .await;
    let rejoin =
        |id: &str| events(served.get(&format!("{run}/stream")).header("last-event-id", id));
    let (id, _, first) = rejoin("-1").await.skip(1).next().await.unwrap();
    assert_eq!([&first[0]["content"], &first[0]["type"]], ["Hé", "AIMessageChunk"]);

    go.add_permits(1);
    let mut rest = rejoin(&id).await;
    assert_eq!(rest.next().await.unwrap().2[0]["content"], "llo");
    go.add_permits(2);
    let rest: String =
        rest.map(|event| event.2[0]["content"].as_str().unwrap().to_owned()).collect().await;
    assert_eq!(rest, " world");
}

#[tokio::test]
async fn the_status_stream_resumes_or_says_that_it_cannot() {
    let served = serve().await;
    let mut live = events(served.get("/tasks/changes")).await;
    let run = served.run(&served.thread().await, say("hi")).await;
    let (id, _, first) = live.next().await.unwrap();
    assert_eq!(first["status"], "running");
    reply(served.get(&format!("{run}/join"))).await;
    let after = async |id: &str| {
        events(served.get("/tasks/changes").header("last-event-id", id)).await.next().await.unwrap()
    };
    assert_eq!(after(&id).await.2["status"], "success");
    assert_eq!(after("from another process").await.1, "reset");
}

#[tokio::test]
async fn leaving_a_stream_cancels_its_run_only_on_request() {
    let served = serve().await;
    let mut runs = Vec::new();
    for mode in ["continue", "cancel"] {
        let request = served.post(
            &format!("{}/runs/stream", served.thread().await),
            with(say("sleep: 600"), json!({"on_disconnect": mode})),
        );
        runs.push(
            request.send().await.unwrap().headers()["content-location"]
                .to_str()
                .unwrap()
                .to_owned(),
        );
    }
    reply(served.get(&format!("{}/join", runs[1]))).await;
    assert_eq!(
        [
            &reply(served.get(&runs[0])).await.1["status"],
            &reply(served.get(&runs[1])).await.1["status"]
        ],
        ["running", "interrupted"]
    );
}

#[tokio::test]
async fn an_allowed_webhook_is_called_without_the_runs_context() {
    let (served, receiver) = (
        serve_as(|api| api.allow_private_webhooks(true).router()).await,
        MockServer::start().await,
    );
    let called = Mock::given(any())
        .respond_with(ResponseTemplate::new(200))
        .expect(1)
        .mount_as_scoped(&receiver)
        .await;
    served
        .run(
            &served.thread().await,
            with(say("hi"), json!({"webhook": receiver.uri(), "context": {"token": "SECRET"}})),
        )
        .await;
    called.wait_until_satisfied().await;
    let body: Value = called.received_requests().await[0].body_json().unwrap();
    assert_eq!([&body["status"], &body["values"]["messages"][1]["content"]], ["success", "hi"]);
    assert!(!body.to_string().contains("SECRET"));
}

#[tokio::test]
async fn an_allowed_host_needs_no_key_and_the_page_is_there_only_if_asked_for() {
    let served = serve_as(|api| api.allow_host("app.example.com").router()).await;
    for (host, status) in [("App.example.com:8080", 200), ("other.example.com", 403)] {
        assert_eq!(reply(served.get("/info").header("host", host)).await.0, status);
    }
    assert_eq!(reply(served.get("/")).await.0, 404);

    let served =
        serve_as(|api| api.with_api_key("k").with_page().with_metrics(String::new).router()).await;
    for (path, status) in
        [("/", 200), ("/page/main.js", 200), ("/metrics", 401), ("/tasks/t/messages", 401)]
    {
        assert_eq!(reply(served.get(path)).await.0, status, "{path}");
    }
}

#[tokio::test(start_paused = true)]
async fn idle_and_slow_connections_are_closed() {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap();
    tokio::spawn(
        asyncagent_server::Api::new(asyncagent_asgi_local::Server::start().await).serve(listener),
    );
    for sent in [
        "",
        "GET /ok HTTP/1.1\r\n",
        "GET /ok HTTP/1.1\r\n\r\n",
        "POST /threads HTTP/1.1\r\ncontent-length: 9\r\n\r\n{",
    ] {
        let (mut stream, mut reply) =
            (tokio::net::TcpStream::connect(address).await.unwrap(), String::new());
        stream.write_all(sent.as_bytes()).await.unwrap();
        stream.read_to_string(&mut reply).await.unwrap();
        assert_eq!(
            reply.contains("came slower than the limit"),
            sent.starts_with("POST"),
            "{reply}"
        );
    }
}

#[tokio::test]
async fn a_stream_has_one_state_for_all_the_results_of_a_reply() {
    let served = serve().await;
    served.server.register("caller", |run: RunContext| async move {
        let reply = (0..30).fold(Message::ai(""), |reply, _| reply.with_call("tool", json!({})));
        run.save(reply.clone()).await?;
        for call in &reply.tool_calls {
            run.save(Message::tool(call, "done")).await?;
            tokio::task::yield_now().await;
        }
        run.save(Message::human("a notice")).await?;
        Ok("the end")
    });
    let request = served.post("/runs/stream", with(say("hi"), json!({"assistant_id": "caller"})));
    let events = request.send().await.unwrap().text().await.unwrap();
    let states =
        events.split("event: values\ndata: ").skip(1).map(|event| event.lines().next().unwrap());
    let sizes: Vec<_> = states.map(|state| state.matches("\"content\"").count()).collect();
    assert_eq!(sizes, [1, 2, 32, 34]);
}
