//! Users of the binary: keys, tokens from a real JWT library, and their tasks.

mod common;

use common::*;
use serde_json::{Value, json};
use wiremock::{Mock, MockServer, ResponseTemplate, matchers::any};

async fn post(api: &Api, key: &str, path: &str, body: Value) -> (u16, Value) {
    let sent = reqwest::Client::new()
        .post(format!("{}{path}", api.url))
        .bearer_auth(key)
        .json(&body)
        .send()
        .await
        .unwrap();
    (sent.status().as_u16(), sent.json().await.unwrap())
}

#[tokio::test]
#[ignore = "needs PyJWT: cargo xtask test"]
async fn a_tokens_subject_is_the_user_while_its_key_is_published() {
    let (issuer, python) = (MockServer::start().await, std::env::var("INTEROP_PYTHON").unwrap());
    let minted =
        finish(&mut Project::empty().program(&python, &[&interop("mint_tokens.py")]), "").await;
    let minted: Value =
        serde_json::from_str(&minted.out).unwrap_or_else(|_| panic!("{}", minted.err));
    let publish = async |names: &[&str]| {
        let keys = names.iter().map(|name| &minted["keys"][name]);
        issuer.reset().await;
        let reply = ResponseTemplate::new(200).set_body_json(json!({"keys": Vec::from_iter(keys)}));
        Mock::given(any()).respond_with(reply).mount(&issuer).await;
    };
    let jwt = format!(
        "issuer = 'https://id.example.com'\naudience = 'agents'\njwks_url = '{}'",
        issuer.uri()
    );
    let project = Project::new(format!("[agents.echo]\necho = {{}}\n[server.jwt]\n{jwt}"));
    let served = project.serve().await;
    let with = async |token: &str, path| {
        post(&served.api, minted["tokens"][token].as_str().unwrap(), path, json!({})).await
    };

    publish(&["unknown kind", "shared secret", "old"]).await;
    assert_eq!(with("old", "/threads").await.0, 200);
    for (token, why) in [
        ("expired", "Expired"),
        ("early", "Immature"),
        ("other audience", "Audience"),
        ("other issuer", "Issuer"),
        ("no audience", "aud"),
        ("no subject", "sub"),
        ("empty subject", "name"),
        ("forged", "Signature"),
        ("shared secret", "key"),
        ("unsigned", "refused"),
        ("new", "key"),
    ] {
        let (status, refusal) = with(token, "/threads/count").await;
        assert_eq!(status, 401, "{token}");
        assert_says(refusal["detail"].as_str().unwrap(), why);
    }
    publish(&["new"]).await;
    assert_eq!(with("new", "/threads/count").await, (200, json!(1)));
    assert_eq!(with("bob", "/threads/count").await, (200, json!(0)));
    assert_eq!(with("old", "/threads/count").await.0, 401);
}

#[tokio::test]
#[ignore = "needs deepagents: cargo xtask test"]
async fn the_tasks_of_any_supervisor_are_its_users() {
    let ((_model, model), python) =
        (parrot_model().await, std::env::var("INTEROP_PYTHON").unwrap());
    let graph = |name| {
        format!(
            "[agents.{name}]\nlanggraph = 'agents:{name}'\npython = '{python}'\ncwd = '{}'\n",
            interop("project")
        )
    };
    let project = Project::new(format!(
        "{}{}[agents.boss]\n{model}\nsubagents = ['deep']\n[subagents.deep]\ndescription = 'd'\ngraph_id = 'deep'\n\
         [server.keys]\nalice = '${{ALICE}}'\nbob = 'b'",
        graph("deep"),
        graph("supervisor"),
    ));
    let mut serve = project.command(&["serve", "--listen", "127.0.0.1:0"]);
    let served = Served::start(serve.env("ALICE", "a").env("PYTHONDONTWRITEBYTECODE", "1")).await;
    let task = json!({"description": "Tides.", "subagent_type": "deep"});
    let asks = [
        ("boss", format!("call start_async_task {task}")),
        ("supervisor", json!([[["start_async_task", task]]]).to_string()),
    ];
    for (graph, text) in asks {
        let body =
            json!({"assistant_id": graph, "input": {"messages": [text]}, "on_completion": "keep"});
        assert_eq!(post(&served.api, "a", "/runs/wait", body).await.0, 200);
    }
    for (key, count) in [("a", 4), ("b", 0)] {
        assert_eq!(post(&served.api, key, "/threads/count", json!({})).await.1, count);
    }
}

#[tokio::test]
async fn a_key_that_could_never_work_is_refused_at_start_up() {
    for (keys, operators, words) in [
        ("a = 'same'\nb = 'same'", "k", "also another user's"),
        ("a = 'k'", "k", "or the operator's"),
        ("a = ''", "k", "can't be empty"),
        ("a = 'x'", "clé", "printable ASCII"),
        (
            "[server.jwt]\nissuer = 'i'\naudience = 'a'\njwks_url = 'http://id.example.com'",
            "k",
            "must be https",
        ),
    ] {
        let project = Project::new(format!("[agents.e]\necho = {{}}\n[server.keys]\n{keys}"));
        let mut serve = project.command(&["serve", "--listen", "127.0.0.1:0"]);
        assert_says(&finish(serve.env("ASYNCAGENT_API_KEY", operators), "").await.err, words);
    }
}

#[tokio::test]
async fn a_table_with_no_keys_lets_nobody_in_and_the_command_says_why() {
    let project = Project::new("[agents.e]\necho = {}\n[server.keys]");
    let served = project.serve().await;
    let listed = project.run(&["task", "list", "--url", &served.api.url], "").await;
    assert_says(&listed.err, "the API key is missing or wrong");
}

#[tokio::test]
async fn only_serve_needs_the_variables_of_users_keys() {
    let project = Project::new("[agents.supervisor]\necho = {}\n[server.keys]\na = '${UNSET_KEY}'");
    assert_says(&project.run(&["chat"], "Hello\n").await.out, "Hello");
    assert_says(&project.run(&["serve"], "").await.err, ":4: the variable UNSET_KEY is not set");
}
