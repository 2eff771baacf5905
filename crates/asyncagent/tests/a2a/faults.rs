//! Cards that lead elsewhere, and replies that are lost.

use asyncagent_core::{ClientError, Launch, Message, RunRequest};
use wiremock::{
    Mock, MockServer, ResponseTemplate,
    matchers::{body_partial_json, method},
};

use super::*;

async fn with_card(url: impl Fn(&MockServer) -> String) -> MockServer {
    let server = MockServer::start().await;
    let card = json!({"supportedInterfaces": [{"url": url(&server), "protocolBinding": "JSONRPC", "protocolVersion": "1.0"}]});
    Mock::given(method("GET"))
        .respond_with(ResponseTemplate::new(200).set_body_json(card))
        .mount(&server)
        .await;
    server
}

async fn on(server: &MockServer, name: &str, reply: ResponseTemplate) {
    Mock::given(body_partial_json(json!({"method": name}))).respond_with(reply).mount(server).await;
}

fn result(value: Value) -> ResponseTemplate {
    ResponseTemplate::new(200).set_body_json(json!({"jsonrpc": "2.0", "id": 1, "result": value}))
}

fn launch() -> Launch {
    Launch::new(RunRequest::new("", vec![Message::human("Go.")]))
}

#[tokio::test]
async fn credentials_stay_at_the_configured_origin_and_no_link_is_fetched() {
    let elsewhere = MockServer::start().await;
    let parts = json!([{"url": format!("{}/file", elsewhere.uri())}]);
    on(
        &elsewhere,
        "SendMessage",
        result(json!({"message": {"role": "ROLE_AGENT", "parts": parts}})),
    )
    .await;
    let home = with_card(|_| elsewhere.uri()).await;
    let mut spec = spec(&home.uri());
    spec.headers.insert("authorization", "Bearer secret");
    let client = connect(&spec);
    let seen = client.check(&client.start(launch()).await.unwrap()).await.unwrap();
    assert_eq!((seen.result.unwrap().attachments().count(), seen.files.len()), (1, 0));
    let [asked, sent] =
        [home.received_requests().await.unwrap(), elsewhere.received_requests().await.unwrap()];
    assert!(asked[0].headers.contains_key("authorization"));
    assert!(sent.len() == 1 && !sent[0].headers.contains_key("authorization"));
}

#[tokio::test]
async fn a_lost_reply_is_looked_up_or_unknown_and_is_never_sent_again() {
    let server = with_card(MockServer::uri).await;
    on(&server, "SendMessage", ResponseTemplate::new(502)).await;
    let (subagents, mut conversation) = (middleware(&server.uri()), Conversation::new("chat"));
    let tasks = subagents.manage(&mut conversation);
    let said = match tasks.start(NewTask::new("agent", "Go.")).await {
        Ok(task) => tasks.result(task.id().as_str()).await.unwrap_err().to_string(),
        Err(error) => error.to_string(),
    };
    assert_says(&said, "unknown");
    let bodies = server
        .received_requests()
        .await
        .unwrap()
        .into_iter()
        .filter_map(|it| it.body_json::<Value>().ok());
    assert_eq!(bodies.filter(|body| body["method"] == "SendMessage").count(), 1);

    let (client, launch) = (connect(&spec(&server.uri())), launch());
    let (thread, key) = (launch.thread_id.clone(), launch.run.key);
    assert!(matches!(client.start(launch).await, Err(ClientError::OutcomeUnknown { .. })));
    on(
        &server,
        "ListTasks",
        result(json!({"tasks": [{"id": "t1", "history": [{"messageId": key}]}]})),
    )
    .await;
    assert_eq!(client.find(&thread, key).await, Ok(Some("t1".into())));
}

#[tokio::test]
async fn only_a_context_that_is_turned_away_has_its_message_sent_again() {
    for (code, sends) in [(-32602, 2), (-32603, 1)] {
        let server = with_card(MockServer::uri).await;
        let error = json!({"error": {"code": code, "message": "KeyError: 'context_id'"}});
        on(&server, "SendMessage", ResponseTemplate::new(200).set_body_json(error)).await;
        let outcome = connect(&spec(&server.uri())).start(launch()).await;
        assert_eq!(matches!(outcome, Err(ClientError::OutcomeUnknown { .. })), sends == 1);
        assert_eq!(server.received_requests().await.unwrap().len(), 1 + sends);
    }
}
