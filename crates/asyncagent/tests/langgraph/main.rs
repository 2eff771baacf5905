//! A real LangGraph project, in `interop/project`, on our server.

#[path = "../common/mod.rs"]
mod common;
mod front_ends;
mod projects;
mod workers;

use std::{fs, process::Stdio, time::Duration};

use asyncagent_core::Uuid;
use common::*;
use serde_json::{Value, json};

fn python() -> String {
    std::env::var("INTEROP_PYTHON").unwrap()
}

/// A copy of the project, with the tests' Python as its `.venv`.
fn project() -> Project {
    let project = Project::empty();
    for file in fs::read_dir(interop("project"))
        .unwrap()
        .map(Result::unwrap)
        .filter(|it| it.path().is_file())
    {
        fs::copy(file.path(), project.path(file.file_name().to_str().unwrap())).unwrap();
    }
    std::os::unix::fs::symlink(python().trim_end_matches("/bin/python"), project.path(".venv"))
        .unwrap();
    project
}

async fn serve(project: &Project, store: &str) -> Served {
    let args = ["serve", "--listen", "127.0.0.1:0", "--config", "langgraph.json", "--store", store];
    Served::start(&mut project.command(&args)).await
}

async fn kill(project: &Project, id: &str) {
    assert!(finish(&mut project.program("kill", &["-9", id]), "").await.ok);
}

#[tokio::test]
#[ignore = "needs Python: cargo xtask test"]
async fn it_gives_the_same_results_as_langgraph_dev() {
    let (project, port) = (project(), free_port().to_string());
    let args = [&interop("start_peer.py"), "langgraph", &port, "10", "project"];
    let mut peer = project.program(&python(), &args);
    let _peer = peer.stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();
    let (ours, theirs) = (serve(&project, "store.db").await, format!("http://127.0.0.1:{port}"));
    eventually(async || reqwest::get(format!("{theirs}/ok")).await.ok()).await;
    let tour = [&*interop("project_tour.py"), &theirs, &ours.api.url];
    let toured = finish(&mut project.program(&python(), &tour), "").await;
    assert!(toured.ok, "{}", toured.err);
    assert_says(&toured.out, "the same in");
}

async fn survives_kills(store: &str) {
    const STEPS: usize = 60;
    const KILLS: usize = 4;
    let (project, mut random) = (project(), fastrand::Rng::with_seed(17));
    let (log, mut served) = (project.path("steps"), serve(&project, store).await);
    let file = |step| json!(["write_file", {"file_path": format!("/{step}"), "content": "kept"}]);
    let turns = (0..STEPS).map(|step| json!([["mark", {"log": log, "step": step}], file(step)]));
    let run = served.api.start("deep", &Value::from_iter(turns).to_string()).await;
    let steps = || -> Vec<usize> {
        fs::read_to_string(&log).unwrap_or_default().lines().map(|it| it.parse().unwrap()).collect()
    };
    for round in 0..KILLS {
        let wanted = steps().len() + random.usize(3..12);
        eventually(async || (steps().len() >= wanted).then_some(())).await;
        tokio::time::sleep(Duration::from_millis(random.u64(..80))).await;
        if round % 2 == 0 {
            served.child.kill().await.unwrap();
            served = serve(&project, store).await;
        } else {
            let children =
                async |id: &str| finish(&mut project.program("pgrep", &["-P", id]), "").await.out;
            let keeper = children(&served.child.id().unwrap().to_string()).await;
            kill(&project, children(keeper.trim()).await.trim()).await;
        }
    }
    let values = served.api.get(&format!("{run}/join")).await;
    assert_eq!(values["messages"].as_array().map(Vec::len), Some(3 * STEPS + 2), "{values}");
    assert_eq!(values["files"].as_object().unwrap().len(), STEPS);
    let mut steps = steps();
    assert!(steps.len() <= STEPS + KILLS, "only a step in flight runs again: {steps:?}");
    steps.dedup();
    assert_eq!(steps, Vec::from_iter(0..STEPS));
    let thread = run.split('/').nth(2).unwrap();
    let mirrored = served.api.get(&format!("/tasks/{thread}/messages?limit=1000")).await;
    assert_eq!(mirrored["messages"].as_array().unwrap().len(), 3 * STEPS + 2);
}

#[tokio::test]
#[ignore = "needs Python: cargo xtask test"]
async fn a_deep_agent_survives_kills_on_sqlite() {
    survives_kills("store.db").await;
}

#[tokio::test]
#[ignore = "needs Python and PostgreSQL: cargo xtask test"]
async fn another_node_goes_on_from_a_question() {
    let (project, store) = (project(), new_database().await);
    let (mut first, second) = tokio::join!(serve(&project, &store), serve(&project, &store));
    let write = json!(["write_file", {"file_path": "/a", "content": "kept"}]);
    let plan = json!([[write], [["deploy", {"to": "prod"}]], [["read_file", {"file_path": "/a"}]]]);
    let (path, input) =
        (format!("/threads/{}/runs/wait", Uuid::new_v4()), json!({"messages": [plan.to_string()]}));
    let body = json!({"assistant_id": "deep", "input": input, "if_not_exists": "create"});
    assert!(first.api.try_post(&path, &body).await.unwrap()["__interrupt__"].is_array());
    first.child.kill().await.unwrap();
    let body = json!({"assistant_id": "deep", "command": {"resume": "yes"}});
    let values = second.api.try_post(&path, &body).await.unwrap();
    let reply = values["messages"].as_array().unwrap().last().unwrap()["content"].as_str().unwrap();
    assert_says(reply, "deployed to prod");
    assert_says(reply, "kept");
}

#[tokio::test]
#[ignore = "needs Python: cargo xtask test"]
async fn the_store_grows_with_the_content() {
    let project = project();
    let served = serve(&project, "store.db").await;
    let database = rusqlite::Connection::open(project.path("store.db")).unwrap();
    let mut sizes = Vec::new();
    for steps in [20, 200] {
        let input = json!({"count": 0, "until": steps, "seen": ["x".repeat(100 * steps)]});
        let body = json!({"assistant_id": "counter", "input": input, "on_completion": "keep", "config": {"recursion_limit": 999}});
        assert_eq!(served.api.try_post("/runs/wait", &body).await.unwrap()["count"], steps);
        let sql =
            "SELECT sum(length(value)) FROM state WHERE thread = (SELECT max(n) FROM threads)";
        sizes.push(database.query_row(sql, [], |row| row.get::<_, i64>(0)).unwrap());
    }
    assert!(sizes[1] < 10 * sizes[0] && sizes[1] < 3 * 20_000, "{sizes:?}");
}

#[tokio::test]
#[ignore = "needs Python: cargo xtask test"]
async fn a_graph_is_a_task_with_questions_data_and_files() {
    let project = project();
    let served = serve(&project, "memory").await;
    let task = async |args: &[&str]| -> Value {
        let done =
            project.run(&[&["task", "--json", "--url", &served.api.url], args].concat(), "").await;
        serde_json::from_str(&done.out).unwrap_or_else(|_| panic!("{}{}", done.out, done.err))
    };
    let answer = async |asked: &Value, words: &str| {
        let id = asked["task_id"].as_str().unwrap();
        let sent =
            task(&["answer", id, words, "--question", asked["question_id"].as_str().unwrap()])
                .await;
        assert_eq!(sent["task_id"], id, "{sent}");
        task(&["wait", id]).await[0].take()
    };
    let plan = json!([[["write_file", {"file_path": "/a.md", "content": "é"}]], [["deploy", {"to": "prod"}]]]);
    let given = json!({"files": {"/given": {"content": "", "encoding": "utf-8"}}}).to_string();
    let asked = task(&["start", "deep", &plan.to_string(), "--input", &given, "--wait"]).await;
    assert_eq!(asked["approval"]["calls"][0]["name"], "deploy", "{asked}");
    let done = answer(&asked, "not today").await;
    assert_says(done["result"].as_str().unwrap(), "not today");
    assert_eq!(done["files"], json!([{"name": "/a.md", "size": 2}]));

    let done =
        task(&["start", "structured", r#"[[["Forecast", {"metres": 3.5}]]]"#, "--wait"]).await;
    assert_eq!(done["data"], json!({"metres": 3.5}));

    // Questions that are asked at once come one by one, and each answer goes to its own.
    let mut outcome = task(&["start", "forms", "Fill it in.", "--wait"]).await;
    while outcome["status"] == "waiting" {
        let asked = outcome["question"].get("question").unwrap_or(&outcome["question"]);
        let question = asked.as_str().unwrap().to_lowercase();
        outcome = answer(&outcome, &question).await;
    }
    assert_eq!(
        outcome["data"],
        json!({"name": "name?", "town": "town?", "age": "age?"}),
        "{outcome}"
    );

    let paused = task(&["start", "gated", "secret", "--wait"]).await;
    assert_eq!(answer(&paused, "no").await["error"], "it was not allowed to go on to `forget`");
    let paused = task(&["start", "gated", "secret", "--wait"]).await;
    assert_eq!(answer(&paused, "yes").await["result"], "Forgotten.");
}
