//! The real binary, killed and starved.
#![cfg(unix)]

mod common;

use std::time::Duration;

use common::*;
use futures::future::join_all;
use serde_json::json;

const ECHOES: &str = "[agents.quick]\necho = {}\n[agents.slow]\necho = { delay = '40ms' }\n";

async fn assert_each_ended_once(api: &Api, acknowledged: &[(String, String)]) {
    for (run, text) in acknowledged {
        let values = api.get(&format!("{run}/join")).await;
        assert_eq!(
            values["messages"]
                .as_array()
                .unwrap()
                .iter()
                .map(|message| &message["content"])
                .collect::<Vec<_>>(),
            [text, text]
        );
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn every_acknowledged_run_ends_once_however_the_server_dies() {
    let (project, mut random, mut acknowledged) =
        (Project::new(ECHOES), fastrand::Rng::with_seed(1), Vec::new());
    for round in 0..12 {
        let Served { mut child, api } = project.serve().await;
        let load = join_all((0..8).map(async |client| {
            let mut runs = Vec::new();
            for n in 0..200 {
                let text = format!("{round} {client} {n}");
                let Ok(run) = api.try_start(["quick", "slow"][n % 2], &text).await else { break };
                runs.push((run, text));
            }
            runs
        }));
        let kill = async {
            tokio::time::sleep(Duration::from_millis(random.u64(20..250))).await;
            let signal = if round % 4 == 3 {
                rustix::process::Signal::TERM
            } else {
                rustix::process::Signal::KILL
            };
            rustix::process::kill_process(
                rustix::process::Pid::from_raw(child.id().unwrap() as i32).unwrap(),
                signal,
            )
            .unwrap();
            assert_eq!(child.wait().await.unwrap().success(), round % 4 == 3);
        };
        acknowledged.extend(tokio::join!(load, kill).0.concat());
    }
    let served = project.serve().await;
    assert!(!acknowledged.is_empty());
    assert_each_ended_once(&served.api, &acknowledged).await;
    eventually(async || {
        (served.api.try_post("/threads/count", &json!({"status": "busy"})).await.unwrap() == 0)
            .then_some(())
    })
    .await;
}

#[tokio::test]
async fn a_run_that_kills_the_server_is_failed_after_five_attempts() {
    // The command kills its keeper's parent, which is the server that this test started.
    let project = Project::new(
        "[agents.poison]\ncommand = ['sh', '-c', 'until [ -e armed ]; do sleep 0.02; done; echo >> attempts; kill -9 $(ps -o ppid= -p $PPID)']\nrerun = true
         [agents.neighbour]\necho = { delay = '1h' }",
    );
    let mut served = project.serve().await;
    let (neighbour, poison) =
        (served.api.start("neighbour", "hi").await, served.api.start("poison", "hi").await);
    std::fs::write(project.path("armed"), "").unwrap();
    for _ in 0..5 {
        served.child.wait().await.unwrap();
        served = project.serve().await;
    }
    assert_says(&served.api.outcome(&poison).await, "the process died 5 times");
    assert_eq!(std::fs::read(project.path("attempts")).unwrap().len(), 5);
    eventually(async || (served.api.get(&neighbour).await["status"] == "running").then_some(()))
        .await;
}

#[tokio::test]
async fn a_full_disk_is_an_error_and_loses_nothing_acknowledged() {
    let project = Project::new(ECHOES);
    let limited = "trap '' XFSZ; ulimit -f 2048; exec \"$0\" serve --listen 127.0.0.1:0";
    let mut served = Served::start(&mut project.program("sh", &["-c", limited, BINARY])).await;
    let mut acknowledged = Vec::new();
    let error = loop {
        let text = format!("{} {}", acknowledged.len(), "x".repeat(50_000));
        match served.api.try_start("quick", &text).await {
            Ok(run) => acknowledged.push((run, text)),
            Err(error) => break error,
        }
    };
    assert_eq!(error.status().unwrap(), 503);
    served.child.kill().await.unwrap();

    let served = project.serve().await;
    assert_each_ended_once(&served.api, &acknowledged).await;
    assert_eq!(
        served.api.try_post("/threads/count", &json!({})).await.unwrap(),
        acknowledged.len()
    );
    let pruned = project.run(&["prune", "--older-than", "0s"], "").await;
    assert_eq!(pruned.out, format!("Threads deleted: {}\n", acknowledged.len()));
}
