//! Subagents with a `url`: on our own server, on the real peers, and on servers that misbehave.

mod common;

use std::{sync::Arc, time::Duration};

use asyncagent_middleware::{core::JsonMap, local::*, *};
use asyncagent_server::Api;
use common::*;
use serde_json::json;
use wiremock::{Mock, MockServer, ResponseTemplate, matchers::*};

async fn serve(server: &Server) -> String {
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    tokio::spawn(Api::new(server.clone()).serve(listener));
    url
}

fn host_for(spec: AsyncSubAgent) -> Host {
    Host::of(Middleware::builder().subagent(spec))
}

/// Result, error, question, cancel, timeout, both updates and a restart, all without polling by the model.
async fn whole_lifecycle(url: String) {
    let spec = || worker().with_url(&url);
    let outcomes = async {
        let mut host = host_for(spec());
        host.start("hello").await;
        host.start("fail: no paper").await;
        let asks = host.start("ask: red?").await;
        let notices = host.drain().await;
        for words in ["<result>hello</result>", "no paper", "<question>red?</question>"] {
            assert_eq!(notices.matches(words).count(), 1, "{notices}");
        }
        let answered = host.approve(&asks).await;
        host.conversation.apply(answered);
        let notices = host.drain().await;
        assert_eq!(
            (notices.matches("<status>").count(), notices.contains("answer: yes")),
            (1, true),
            "{notices}"
        );
    };
    let questions = async {
        let mut host = host_for(spec());
        let [dropped, cancelled, answered] = [
            host.start("ask: one?").await,
            host.start("ask: two?").await,
            host.start("ask: three?").await,
        ];
        host.drain().await;
        assert_eq!(host.update(&dropped, "move on").await["dropped_question"], "one?");
        assert_eq!(host.on("cancel", &cancelled).await["status"], "cancelled");
        let _unsaved = host.approve(&answered).await;
        let notices = host.restarted(host_for(spec())).drain().await;
        assert_eq!(notices.matches("<status>").count(), 2, "{notices}");
        assert!(
            notices.contains("ask: one? | move on") && notices.contains("answer: yes"),
            "{notices}"
        );
    };
    let steering = async {
        let mut host = host_for(spec());
        let id = host.start("sleep: 600").await;
        let update = |message| ("update", json!({"task_id": id, "message": message}));
        let replies = host.turn(&[update("sleep: 601"), ("cancel", json!({"task_id": id}))]).await;
        assert_eq!(replies[1]["stop_confirmed"], true, "{replies:?}");
        host.update(&id, "finish").await;
        let notices = host.drain().await;
        assert_eq!(
            (
                notices.matches("<status>").count(),
                notices.contains("sleep: 600 | sleep: 601 | finish")
            ),
            (1, true),
            "{notices}"
        );
        assert_says(&host.on("cancel", &id).await["note"], "already ended");
    };
    let queue = async {
        let spec = || spec().with_update_strategy(UpdateStrategy::Enqueue);
        let mut host = host_for(spec());
        let (id, stopped) = (host.start("sleep: 3").await, host.start("sleep: 600").await);
        assert_eq!(host.update(&id, "fail: second").await["status"], "pending");
        host.update(&id, "third").await;
        host.update(&stopped, "never").await;
        assert_eq!(host.on("cancel", &stopped).await["stop_confirmed"], true);
        // This one sends the follow-ups, and dies before it has saved a thing.
        host.decide(&[("wait", json!({"task_ids": [id]}))]);
        let saved = host.restarted(host_for(spec()));
        host.run_tools().await;
        let mut host = Host { conversation: saved.conversation, ..host_for(spec()) };
        host.conversation.messages.pop();
        let notices = host.drain().await;
        assert_eq!(notices.matches("<status>").count(), 3, "{notices}");
        for words in [
            "<result>sleep: 3</result>",
            "second",
            "<result>sleep: 3 | fail: second | third</result>",
        ] {
            assert_says(&notices, words);
        }
        assert_eq!(notices.matches("<error>").count(), 1, "{notices}");
    };
    let deadline_and_replay = async {
        let spec = || spec().with_timeout(Duration::from_secs(2)).with_mode(Mode::Fork);
        let mut host = host_for(spec());
        host.conversation.push(Message::human("context"));
        host.decide(&[("start", json!({"description": "sleep: 600"}))]);
        let unsaved = host.subagents.run_tools(&host.conversation).await;
        let mut host = { host }.restarted(host_for(spec()));
        host.run_tools().await;
        assert_eq!(
            host.conversation.tasks.iter().next().unwrap().run_id(),
            unsaved.tasks[0].run_id()
        );
        assert_says(host.drain().await, "<status>timeout</status>");
    };
    tokio::join!(
        Box::pin(outcomes),
        Box::pin(questions),
        Box::pin(steering),
        Box::pin(queue),
        Box::pin(deadline_and_replay)
    );
}

#[tokio::test]
async fn the_lifecycle_on_our_server() {
    whole_lifecycle(serve(&server().await).await).await;
}

#[tokio::test]
#[ignore = "needs the real servers: cargo xtask test"]
async fn the_lifecycle_on_langgraph_dev() {
    whole_lifecycle(std::env::var("INTEROP_LANGGRAPH_URL").unwrap()).await;
}

#[tokio::test]
#[ignore = "needs the real servers: cargo xtask test"]
async fn the_lifecycle_on_aegra() {
    whole_lifecycle(std::env::var("INTEROP_AEGRA_URL").unwrap()).await;
}

#[tokio::test]
async fn one_supervisor_mixes_deployments_and_only_its_own_sees_its_context() {
    let (here, there) = (Server::start().await, Server::start().await);
    for server in [&here, &there] {
        server.register(
            "worker",
            |run: RunContext| async move { Ok(json!(run.context()).to_string()) },
        );
    }
    let remote = AsyncSubAgent::new("remote", "Far.", "worker")
        .with_url(serve(&there).await)
        .with_header("x-token", "SECRET");
    let mut host =
        Host::of(Middleware::builder().subagents([worker(), remote]).local(here.client()));
    host.conversation.context = Arc::new(JsonMap::from_iter([("user".into(), 1.into())]));
    for (subagent, sees) in [("worker", r#"{"user":1}"#), ("remote", "{}")] {
        let reply =
            host.call("start", json!({"description": "x", "subagent_type": subagent})).await;
        assert_eq!(host.wait(reply["task_id"].as_str().unwrap()).await["result"], sees);
    }
    assert!(!json!(host.conversation).to_string().contains("SECRET"));
}

#[tokio::test]
async fn an_edited_url_sends_nothing_to_the_new_server() {
    let (old, new) = (server().await, MockServer::start().await);
    let mut host = host_for(worker().with_url(serve(&old).await));
    let id = host.start("sleep: 600").await;
    let mut host = host.restarted(host_for(worker().with_url(new.uri())));
    assert_eq!(host.on("cancel", &id).await["stop_confirmed"], true);
    assert_eq!(new.received_requests().await.unwrap().len(), 0);
}

#[tokio::test]
async fn a_server_that_ignores_cancel_leaves_the_stop_unconfirmed_and_gets_no_second_run() {
    let mock = MockServer::start().await;
    let ok = |body| ResponseTemplate::new(200).set_body_json(body);
    Mock::given(path("/threads")).respond_with(ok(json!({"thread_id": "t"}))).mount(&mock).await;
    Mock::given(method("POST"))
        .and(path("/threads/t/runs"))
        .respond_with(ok(json!({"run_id": "r"})))
        .expect(2)
        .mount(&mock)
        .await;
    Mock::given(path_regex("^/threads/t/runs/r"))
        .respond_with(ok(json!({"status": "running"})))
        .mount(&mock)
        .await;

    let cancel = async {
        let mut host = host_for(worker().with_url(mock.uri()));
        let id = host.start("go").await;
        let reply = host.on("cancel", &id).await;
        assert_eq!(
            (&reply["stop_confirmed"], &reply["status"]),
            (&json!(false), &json!("running"))
        );
        assert_eq!(host.conversation.tasks.live(), 1);
    };
    let update = async {
        let mut host = host_for(worker().with_url(mock.uri()));
        let id = host.start("go").await;
        assert_eq!(host.update(&id, "steer").await["status"], "pending");
        assert_says(json!(host.conversation.tasks), "steer");
    };
    tokio::join!(cancel, update);
}

#[tokio::test]
async fn an_unreachable_server_makes_a_status_stale_and_holds_up_no_model_call() {
    let server = server().await;
    let mut host = host_for(worker().with_url(serve(&server).await));
    let id = host.start("sleep: 600").await;
    let mut saved = json!(host.conversation);
    let down = MockServer::start().await;
    Mock::given(any())
        .respond_with(ResponseTemplate::new(503).insert_header("retry-after", "3600"))
        .mount(&down)
        .await;
    saved["async_tasks"][&id]["location"]["url"] = down.uri().into();

    let mut host = Host {
        conversation: serde_json::from_value(saved).unwrap(),
        ..host_for(worker().with_url(down.uri()))
    };
    assert!(futures::FutureExt::now_or_never(host.subagents.notices(&host.conversation)).is_some());
    let reply = host.on("check", &id).await;
    assert_eq!(reply["status"], "running");
    assert_says(&reply["stale"], "503");
}

fn use_blocking(url: &str, server: &Server) {
    let remote = AsyncSubAgent::new("remote", "Far.", "worker").with_url(url);
    let subagents = Middleware::builder()
        .subagents([worker(), remote])
        .local(server.client())
        .build()
        .unwrap()
        .blocking()
        .unwrap();
    let mut conversation = Conversation::new("sync");
    let start = |message: Message, name| {
        message.with_call("start_async_task", json!({"description": "hi", "subagent_type": name}))
    };
    conversation.push(["worker", "remote"].into_iter().fold(Message::ai(""), start));
    conversation.apply(subagents.run_tools(&conversation));
    assert_says(
        conversation.messages[1].text(),
        "use the async entry, or give the subagent a `url`",
    );
    assert!(subagents.wake_or_done(&conversation));
    assert_says(subagents.notices(&conversation).messages[0].text(), "<result>hi</result>");
}

#[test]
fn the_blocking_entry_works_outside_and_inside_a_runtime() {
    let runtime = tokio::runtime::Runtime::new().unwrap();
    let server = runtime.block_on(server());
    let url = runtime.block_on(serve(&server));
    use_blocking(&url, &server);
    tokio::runtime::Builder::new_current_thread()
        .build()
        .unwrap()
        .block_on(async { use_blocking(&url, &server) });
}

#[tokio::test]
async fn one_failure_of_info_does_not_make_our_server_a_foreign_one() {
    let mock = MockServer::start().await;
    let ours = json!({"flags": {"idempotent_runs": true, "task_api": true}});
    Mock::given(path("/info"))
        .respond_with(ResponseTemplate::new(500))
        .up_to_n_times(1)
        .mount(&mock)
        .await;
    Mock::given(path("/info"))
        .respond_with(ResponseTemplate::new(200).set_body_json(ours))
        .mount(&mock)
        .await;
    let client = http::Clients::default().connect(&worker().with_url(mock.uri())).unwrap();
    assert!(client.features().await.unwrap().queue);
}
