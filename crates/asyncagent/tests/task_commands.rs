//! `asyncagent task`, on our server and on the real others.

mod common;

use asyncagent_asgi_local::{Server, store::conformance::behave};
use common::*;
use serde_json::{Value, json};

async fn script(url: &str) {
    let project = Project::empty();
    let task = async |args: &[&str], code| {
        let done = finish(
            project.command(&[&["task"], args].concat()).env("ASYNCAGENT_URL", url),
            "from stdin",
        )
        .await;
        assert_eq!(done.code, Some(code), "{args:?}: {}{}", done.out, done.err);
        done.out.trim_end().to_owned()
    };
    let json = async |args: &[&str], code| {
        serde_json::from_str::<Value>(&task(&[args, &["--json"]].concat(), code).await).unwrap()
    };

    let odd = "red \u{1b}[31m \u{9b}2J \u{202e}";
    let done = json(&["start", "worker", odd, "--wait"], 0).await;
    let done_id = done["task_id"].as_str().unwrap();
    assert_eq!(done["result"], odd);
    for args in
        [&["check", done_id][..], &["follow", done_id], &["list"], &["check", done_id, "--json"]]
    {
        assert!(!task(args, 0).await.contains(['\u{1b}', '\u{9b}', '\u{202e}']), "{args:?}");
    }

    let [slow, failing, asking] = [
        task(&["start", "worker", "sleep: 600"], 0).await,
        task(&["start", "worker", "fail: no paper"], 0).await,
        task(&["start", "worker", "ask: which?"], 0).await,
    ];
    assert_says(&task(&["wait", &slow, &failing, "--any"], 1).await, "no paper");
    assert_eq!(json(&["wait", &slow, "--timeout", "10ms"], 3).await[0]["result"], Value::Null);
    assert_says(&task(&["wait", &asking], 3).await, "It asks: which?");
    assert_says(&task(&["list", "--status", "WAITING", "--limit", "1000"], 0).await, &asking);
    let first = json(&["check", &asking], 3).await["question_id"].as_str().unwrap().to_owned();
    task(&["answer", &asking, "this"], 0).await;
    assert_says(&task(&["follow", &asking], 0).await, "assistant: answer: this");
    task(&["answer", &asking, "again"], 4).await;

    task(&["update", &asking, "ask: buy(5000)?"], 0).await;
    let second = json(&["wait", &asking], 3).await[0]["question_id"].as_str().unwrap().to_owned();
    for stale in [&[][..], &["--question", &first]] {
        let refusal =
            json(&[&["answer", &asking, "yes"], stale].concat(), 4).await["error"].to_string();
        assert_says(&refusal, "It asks: buy(5000)?");
        assert_says(&refusal, &format!("asyncagent task answer {asking} TEXT --question"));
    }
    task(&["answer", &asking, "no", "--question", &second], 0).await;
    assert_eq!(json(&["wait", &asking], 0).await[0]["result"], "answer: no");

    task(&["update", &slow, "sleep: 1"], 0).await;
    task(&["update", &slow, "-", "--enqueue"], 0).await;
    assert_eq!(json(&["wait", &slow], 0).await[0]["result"], "sleep: 600 | sleep: 1 | from stdin");
    task(&["update", &slow, "sleep: 600"], 0).await;
    assert_eq!(json(&["cancel", &slow], 0).await["status"], "cancelled");
    task(&["check", &slow], 1).await;
    assert_says(
        json(&["check", "00000000-0000-7000-8000-000000000000"], 4).await["error"]
            .as_str()
            .unwrap(),
        "no record",
    );
}

#[tokio::test]
async fn on_our_server_until_it_stops() {
    let (server, listener) =
        (Server::start().await, tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap());
    server.register("worker", behave);
    let url = format!("http://{}", listener.local_addr().unwrap());
    let serving = tokio::spawn(asyncagent_server::Api::new(server.clone()).serve(listener));
    script(&url).await;

    server.shutdown().await;
    serving.await.unwrap().unwrap();
    assert_says(
        &Project::empty().run(&["task", "list", "--url", &url], "").await.err,
        "Start one with `asyncagent serve`",
    );
}

#[tokio::test]
#[ignore = "needs the real servers: cargo xtask test"]
async fn on_langgraph_dev() {
    script(&std::env::var("INTEROP_LANGGRAPH_URL").unwrap()).await;
}

#[tokio::test]
#[ignore = "needs the real servers: cargo xtask test"]
async fn on_aegra() {
    script(&std::env::var("INTEROP_AEGRA_URL").unwrap()).await;
}

#[tokio::test]
async fn completions_know_the_commands() {
    assert_says(&Project::empty().run(&["completions", "bash"], "").await.out, "follow");
}

#[tokio::test]
async fn a_supervisor_that_is_a_task_ends_and_stops_with_its_own_tasks() {
    let (_model, model) = parrot_model().await;
    let project = Project::new(format!(
        "[agents.boss]\n{model}\nsubagents = ['quick', 'slow']\n[limits]\nmax_depth = 1\n\
         [agents.quick]\necho = {{ delay = '300ms' }}\n[agents.slow]\necho = {{ delay = '1h' }}\n\
         [subagents.quick]\ndescription = 'd'\ngraph_id = 'quick'\n\
         [subagents.slow]\ndescription = 'd'\ngraph_id = 'slow'"
    ));
    let served = project.serve().await;
    let task = async |args: &[&str]| {
        project.run(&[&["task", "--url", &served.api.url], args].concat(), "").await.out
    };
    let order = |name| {
        format!("call start_async_task {}", json!({"description": "Tides.", "subagent_type": name}))
    };
    assert_says(
        &task(&["start", "boss", &order("quick"), "--wait"]).await,
        "<result>Tides.</result>",
    );

    let id = task(&["start", "boss", &order("slow")]).await;
    let busy =
        async || served.api.try_post("/threads/count", &json!({"status": "busy"})).await.unwrap();
    eventually(async || (busy().await == 2).then_some(())).await;
    task(&["cancel", id.trim()]).await;
    eventually(async || (busy().await == 0).then_some(())).await;
}
