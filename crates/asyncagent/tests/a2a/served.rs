//! Our graphs as A2A agents.

use asyncagent_asgi_local::{GraphError, RunContext, Server, Step, store::conformance::behave};
use asyncagent_core::Attachment;
use wiremock::{Mock, MockServer, ResponseTemplate, matchers::any};

use super::*;

/// The suite's graph. To `parts` it also gives back its input as data, and an image as a file.
async fn work(run: RunContext) -> Result<Step, GraphError> {
    let mut step = Step::from(behave(run.clone()).await?);
    if run.text() == "parts" {
        let image = run.messages()[0].content.attachments().next().map(Attachment::read);
        let Some(Attachment::Base64 { media_type, data: "AP8=" }) = image else {
            return Err("no image".into());
        };
        step = step.with_data(run.input()?).with_file(media_type, [0, 255]);
    }
    Ok(step)
}

pub async fn serve() -> String {
    let server =
        Server::builder().webhooks(asyncagent_http::Webhooks::default()).start().await.unwrap();
    server.register("worker", work);
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}/agents/a2a/worker", listener.local_addr().unwrap());
    let api = asyncagent_server::Api::new(server).allow_private_webhooks(true).router();
    tokio::spawn(async { axum::serve(listener, axum::Router::new().nest("/agents", api)).await });
    url
}

#[tokio::test]
async fn our_client_passes_the_suite_on_our_server() {
    Suite::new(&*connect(&spec(&serve().await)), "").with_answer().with_find().run().await;
}

/// The push notification that a tour ends with.
async fn tour(variable: &str, script: &str) -> wiremock::Request {
    let (url, receiver, project) = (serve().await, MockServer::start().await, Project::empty());
    Mock::given(any()).respond_with(ResponseTemplate::new(200)).mount(&receiver).await;
    let mut python = project
        .program(&std::env::var(variable).unwrap(), &[&interop(script), &url, &receiver.uri()]);
    let toured = finish(&mut python, "").await;
    assert!(toured.ok, "{}", toured.err);
    eventually(async || receiver.received_requests().await?.pop()).await
}

#[tokio::test]
#[ignore = "needs the A2A SDK: cargo xtask test"]
async fn the_python_sdk_is_a_client() {
    let pushed = tour("INTEROP_A2A_PYTHON", "a2a/tour.py").await;
    assert_eq!(pushed.headers["x-a2a-notification-token"], "t0ken");
    assert_eq!(
        pushed.body_json::<Value>().unwrap()["task"]["status"]["state"],
        "TASK_STATE_CANCELED"
    );

    let pushed = tour("INTEROP_A2A_OLDER_PYTHON", "a2a/older_tour.py").await;
    assert_eq!(pushed.headers["authorization"], "Bearer s3cret");
    assert_eq!(pushed.body_json::<Value>().unwrap()["status"]["state"], "canceled");
}

#[tokio::test]
#[ignore = "needs the A2A SDK: cargo xtask test"]
async fn the_javascript_sdk_is_a_client() {
    let project = Project::empty();
    project.with_node_files(&["a2a/tour.mjs"]);
    project.node(&["tour.mjs", &serve().await]).await;
}

#[tokio::test]
async fn a_task_survives_a_kill_and_is_its_users() {
    let project = Project::new(
        "[agents.slow]\necho = { delay = '1s' }\n[server.keys]\nalice = 'a'\nbob = 'b'",
    );
    let call = async |served: &Served, key: &str, method: &str, params: Value| -> Value {
        let request =
            reqwest::Client::new().post(format!("{}/a2a/slow", served.api.url)).bearer_auth(key);
        let body = json!({"jsonrpc": "2.0", "id": 1, "method": method, "params": params});
        request.json(&body).send().await.unwrap().json().await.unwrap()
    };
    let saying = |text: &str, more: Value| json!({"message": {"messageId": "1", "contextId": "c", "role": "ROLE_USER", "parts": [{"text": text}]}, "configuration": more});
    let mut served = project.serve().await;
    let begun =
        call(&served, "a", "SendMessage", saying("hers", json!({"returnImmediately": true}))).await;
    served.child.kill().await.unwrap();

    let (served, id) = (project.serve().await, &begun["result"]["task"]["id"]);
    assert_eq!(call(&served, "b", "GetTask", json!({"id": id})).await["error"]["code"], -32001);
    for (key, text) in [("a", "hers"), ("b", "again")] {
        let task =
            call(&served, key, "SendMessage", saying("again", json!({}))).await["result"]["task"]
                .take();
        assert_eq!(
            (task["id"] == *id, &task["artifacts"][0]["parts"][0]["text"]),
            (key == "a", &json!(text))
        );
        assert_eq!(call(&served, key, "ListTasks", json!({})).await["result"]["totalSize"], 1);
    }
    let card = reqwest::Client::new()
        .get(format!("{}/a2a/slow/.well-known/agent-card.json", served.api.url));
    let card: Value = card.bearer_auth("a").send().await.unwrap().json().await.unwrap();
    assert_eq!(card["securitySchemes"]["bearer"]["scheme"], "Bearer");
    let push = json!({"taskPushNotificationConfig": {"url": served.api.url}});
    let refused = call(&served, "a", "SendMessage", saying("", push)).await;
    assert_says(refused["error"]["message"].as_str().unwrap(), "private or loopback");
}
