//! A durable task in two requests, on us and on Restate: start it, and collect it.

use std::{fs, path::Path, process::Stdio, time::Duration};

use serde_json::json;
use tokio::{process::Command, time::sleep};

use crate::{
    connection::Connection,
    http::{Task, drive_with},
    process::{Process, free_port, project, variable},
    row, table,
};

/// Restate, and its handler.
async fn start(folder: &Path, partitions: usize) -> (Process, Process) {
    let ([handler, node, admin, ingress], installed) =
        ([(); 4].map(|()| free_port()), variable("INTEROP_RESTATE"));
    let mut command = Command::new(variable("INTEROP_RESTATE_NODE"));
    command
        .arg(format!("{installed}/echo.mjs"))
        .arg(handler.to_string())
        .env("RESTATE_LOGGING", "ERROR")
        .env("NODE_ENV", "production")
        .stderr(Stdio::null());
    let echo = Process::listening(command, handler).await;

    let config = format!(
        "disable-telemetry = true\nlisten-mode = 'tcp'\nlog-filter = 'error'\ndefault-num-partitions = {partitions}
         bind-address = '127.0.0.1:{node}'\nadvertised-address = 'http://127.0.0.1:{node}'
         admin.bind-address = '127.0.0.1:{admin}'\ningress.bind-address = '127.0.0.1:{ingress}'"
    );
    fs::write(folder.join("restate.toml"), config).unwrap();
    let arch = std::env::consts::ARCH.replace("x86_64", "x64").replace("aarch64", "arm64");
    let mut command = Command::new(format!(
        "{installed}/node_modules/@restatedev/restate-server-linux-{arch}/bin/restate-server"
    ));
    command.args(["--config-file", "restate.toml"]).current_dir(folder).stderr(Stdio::null());
    let server = Process::listening(command, ingress).await;
    let deployment = json!({"uri": format!("http://127.0.0.1:{handler}")}).to_string();
    while Connection::open(&format!("127.0.0.1:{admin}"))
        .await
        .status("/deployments", &deployment)
        .await
        >= 300
    {
        sleep(Duration::from_millis(200)).await;
    }
    while server.connect().await.status("/echo/run", "\"\"").await != 200 {
        sleep(Duration::from_millis(200)).await;
    }
    (server, echo)
}

/// On an empty store. With no partitions it is ours.
async fn rate((partitions, connections): (usize, usize)) -> f64 {
    let folder = project("");
    let (server, _handler, task) = match partitions {
        0 => (Process::ours(folder.path(), "store.db").await, None, Task::WithItsThread),
        _ => {
            let (server, handler) = start(folder.path(), partitions).await;
            (server, Some(handler), Task::OnRestate)
        }
    };
    let server = [server];
    drive_with(&server, 64, 2, task).await;
    drive_with(&server, connections, 4, task).await.0
}

async fn best_of(settings: [(usize, usize); 3]) -> (usize, usize) {
    let mut best = (0.0, settings[0]);
    for setting in settings {
        let rate = rate(setting).await;
        best = if rate > best.0 { (rate, setting) } else { best };
    }
    best.1
}

/// Restate asks GitHub for its latest release and can't be told not to, so it gets no network but loopback.
pub async fn run() {
    let mut alone = Command::new("unshare");
    alone.args([
        "--map-root-user",
        "--net",
        "sh",
        "-c",
        "ip link set lo up && exec \"$0\" restate alone",
    ]);
    assert!(alone.arg(std::env::current_exe().unwrap()).status().await.unwrap().success());
}

pub async fn run_alone() {
    let settings = [
        best_of([(0, 128), (0, 256), (0, 512)]).await,
        best_of([(1, 256), (2, 256), (1, 768)]).await,
    ];
    let mut rates = [Vec::new(), Vec::new()];
    for _ in 0..3 {
        for (setting, rates) in settings.into_iter().zip(&mut rates) {
            rates.push(rate(setting).await);
            rates.sort_by(f64::total_cmp);
        }
    }
    table("Server | Tasks a second (range) | Partitions, connections");
    for ((name, rates), setting) in
        ["asyncagent on SQLite", "Restate"].iter().zip(&rates).zip(settings)
    {
        row!("{name} | {:.0} ({:.0} to {:.0}) | {setting:?}", rates[1], rates[0], rates[2]);
    }
    row!("Ratio | {:.1}x | The goal is 8x", rates[0][1] / rates[1][1]);
}
