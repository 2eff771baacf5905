//! Graphs that crash, block or fail beside others in one process.

use super::*;

async fn serve_in_one_process() -> (Project, Served) {
    let project = project();
    let config = "[agents.trouble]\nlanggraph = './flows.py:trouble'\nworkers = 1";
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
    for (word, error) in
        [("fail", "no such town"), ("exit", "SystemExit: 3"), ("store", "no key-value store")]
    {
        assert_says(&api.outcome(&api.start("trouble", word).await).await, error);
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
