//! Graphs that crash, block or fail beside others in one process.

use super::*;

async fn serve_in_one_process() -> (Project, Served) {
    serve_only("trouble", "").await
}

async fn serve_only(graph: &str, more: &str) -> (Project, Served) {
    let project = project();
    let config = format!("[agents.{graph}]\nlanggraph = './flows.py:{graph}'\nworkers = 1\n{more}");
    fs::write(project.path("asyncagent.toml"), config).unwrap();
    let served = project.serve().await;
    (project, served)
}

async fn process_in(project: &Project, file: &str) -> String {
    eventually(async || fs::read_to_string(project.path(file)).ok().filter(|it| !it.is_empty()))
        .await
}

async fn cancel(api: &Api, run: &str) {
    reqwest::Client::new().post(format!("{}{run}/cancel", api.url)).send().await.unwrap();
}

async fn status(api: &Api, run: &str) -> Value {
    let ids: Vec<_> = run.split('/').collect();
    let named = json!([{"thread_id": ids[2], "run_id": ids[4]}]);
    api.try_post("/tasks/check", &named).await.unwrap()[0]["status"].take()
}

#[tokio::test]
#[ignore = "needs Python: cargo xtask test"]
async fn a_graph_that_crashes_its_process_fails_alone() {
    let (project, Served { api, child: _child }) = serve_in_one_process().await;
    for (word, error) in [
        ("fail", "no such town"),
        ("exit", "SystemExit: 3"),
        ("store", "no key-value store"),
        ("swell", "larger than the limit"),
    ] {
        let outcome = api.outcome(&api.start("trouble", word).await).await;
        assert!(outcome.contains(error) && !outcome.contains("died"), "{outcome}");
    }
    let neighbours =
        [api.start("trouble", "wait gate").await, api.start("trouble", "wait gate").await];
    let error = api.outcome(&api.start("trouble", "crash").await).await;
    assert_says(&error, "died 3 times in one step: exit status: 7");
    assert_says(&error, "about to crash");
    fs::write(project.path("gate"), "").unwrap();
    for run in neighbours {
        assert_says(&api.outcome(&run).await, "wait is done");
    }
}

#[tokio::test]
#[ignore = "needs Python: cargo xtask test"]
async fn a_stop_is_confirmed_once_the_code_has_stopped() {
    let (project, Served { api, child: _child }) = serve_in_one_process().await;
    let polite = api.start("trouble", "wait never").await;
    let first = process_in(&project, "never.began").await;
    let thread = polite.split("/runs").next().unwrap();
    eventually(async || {
        (api.get(&format!("{thread}/state")).await["next"] == json!(["misbehave"])).then_some(())
    })
    .await;
    cancel(&api, &polite).await;
    assert_eq!(status(&api, &polite).await, "cancelled");

    let (neighbour, blocked) =
        (api.start("trouble", "wait gate").await, api.start("trouble", "block spin").await);
    assert_eq!(process_in(&project, "spin").await, first);
    cancel(&api, &blocked).await;
    assert_eq!(status(&api, &blocked).await, "running");
    fs::write(project.path("gate"), "").unwrap();
    let reply = api.outcome(&neighbour).await;
    assert!(reply.starts_with("wait is done in ") && !reply.ends_with(&first), "{reply}");
    assert_eq!(process_in(&project, "gate.began").await, first, "its first step ran once");
    eventually(async || (status(&api, &blocked).await == "cancelled").then_some(())).await;
    assert!(!is_alive(&project, &first).await);

    // Nobody reaches a checkpoint beside one that holds the event loop.
    let neighbour = api.start("trouble", "wait later").await;
    process_in(&project, "later.began").await;
    let body = json!({"assistant_id": "trouble", "input": {"messages": ["hold held"]}, "timeout_seconds": 1});
    assert_eq!(
        api.try_post("/runs/wait", &body).await.unwrap()["__error__"]["error"],
        "TimeoutError"
    );
    assert!(!is_alive(&project, &process_in(&project, "held").await).await);
    fs::write(project.path("later"), "").unwrap();
    assert_says(&api.outcome(&neighbour).await, "wait is done");
}

#[tokio::test]
#[ignore = "needs Python: cargo xtask test"]
async fn the_input_of_a_run_that_failed_before_its_graph_began_is_only_for_its_retry() {
    let (project, Served { api, child: _child }) = serve_only("moody", "").await;
    for next in [json!({"input": {"messages": ["pay"]}}), json!({"retry": true})] {
        let path = format!("/threads/{}/runs/wait", Uuid::new_v4());
        let send = async |mut body: Value| {
            (body["assistant_id"], body["if_not_exists"]) = ("moody".into(), "create".into());
            api.try_post(&path, &body).await.unwrap()
        };
        fs::write(project.path("broken"), "").unwrap();
        for _ in 0..2 {
            assert_says(
                &send(json!({"input": {"messages": ["pay"]}})).await.to_string(),
                "are down",
            );
        }
        fs::remove_file(project.path("broken")).unwrap();
        let values = send(next).await;
        assert_eq!(values["messages"].as_array().map(Vec::len), Some(2), "{values}");
    }
}

#[tokio::test]
#[ignore = "needs Python: cargo xtask test"]
async fn of_two_models_at_once_one_is_streamed_as_the_reply() {
    let (_project, Served { api, child: _child }) = serve_only("duet", "").await;
    let message = json!({"messageId": "1", "role": "ROLE_USER", "parts": [{"text": "Sing."}]});
    let body = json!({"jsonrpc": "2.0", "id": 1, "method": "SendStreamingMessage", "params": {"message": message}});
    let request = reqwest::Client::new().post(format!("{}/a2a/duet", api.url)).json(&body);
    let stream = request.send().await.unwrap().text().await.unwrap();
    assert_says(&stream, "TASK_STATE_COMPLETED");
    let beginnings = stream
        .lines()
        .filter(|it| it.contains("artifactUpdate") && !it.contains(r#""append":true"#));
    assert!(beginnings.count() <= 3, "each message's, and the result's: {stream}");
}

#[tokio::test]
#[ignore = "needs Python: cargo xtask test"]
async fn a_task_that_outlives_its_run_acts_for_no_user() {
    let (_project, served) = serve_only("errands", "[server.keys]\nalice = 'a'\nbob = 'b'").await;
    let run = async |key| {
        let request = reqwest::Client::new().post(format!("{}/runs/wait", served.api.url));
        let body = json!({"assistant_id": "errands", "input": {"messages": ["Go."]}});
        request.bearer_auth(key).json(&body).send().await.unwrap().text().await.unwrap()
    };
    run("a").await;
    assert_says(&run("b").await, "that run is over");
}
