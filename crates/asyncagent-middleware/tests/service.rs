//! The example service, killed while 500 users are talking to it. This program is the service
//! too, when it is given a folder.

#[path = "../examples/service.rs"]
mod service;

use std::{path::Path, process::Stdio, time::Duration};

use futures::{StreamExt, stream};
use serde_json::Value;
use tokio::{
    io::{AsyncBufReadExt, BufReader},
    process::{Child, Command},
};

const USERS: usize = 500;
const IS_SERVICE: &str = "IS_THE_SERVICE";

async fn start(folder: &Path) -> (Child, String) {
    let mut command = Command::new(std::env::current_exe().unwrap());
    let mut child = command
        .arg(folder)
        .env(IS_SERVICE, "1")
        .stdout(Stdio::piped())
        .kill_on_drop(true)
        .spawn()
        .unwrap();
    let url =
        BufReader::new(child.stdout.take().unwrap()).lines().next_line().await.unwrap().unwrap();
    (child, url)
}

#[tokio::main]
async fn each_launch_has_one_task_and_each_result_is_heard_once() {
    let (folder, http) =
        (tempfile::tempdir().unwrap(), reqwest::Client::builder().no_proxy().build().unwrap());
    for round in 0..5 {
        let (mut service, url) = start(folder.path()).await;
        let users = stream::iter(round * USERS / 5..(round + 1) * USERS / 5);
        let turns = users.map(|user| {
            http.post(format!("{url}/chat/{user}")).body(format!("topic {user}.")).send()
        });
        // The kill comes while the other turns are under way.
        turns
            .buffer_unordered(40)
            .take(80)
            .for_each(async |reply| assert!(reply.unwrap().status().is_success()))
            .await;
        service.kill().await.unwrap();
    }

    let ((_service, url), mut launches) = (start(folder.path()).await, 0);
    for user in 0..USERS {
        let mut history = String::new();
        for _ in 0..6000 {
            let messages: Value =
                http.get(format!("{url}/chat/{user}")).send().await.unwrap().json().await.unwrap();
            history = messages.to_string();
            if !history.contains("tool_calls") || history.contains("The notes have come.") {
                break;
            }
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
        let counts = [&format!("<result>Notes on topic {user}."), "The notes have come."]
            .map(|words| history.matches(words).count());
        assert_eq!(counts, [usize::from(history.contains("tool_calls")); 2], "{history}");
        launches += counts[0];
    }
    assert!(launches >= 400, "only {launches} launches were saved");
}

fn main() {
    if std::env::var_os(IS_SERVICE).is_some() {
        return service::main().unwrap();
    }
    each_launch_has_one_task_and_each_result_is_heard_once();
    println!("test each_launch_has_one_task_and_each_result_is_heard_once ... ok");
}
