//! One A2A task, on us and on the server of the official Python SDK.

use tokio::process::Command;

use crate::{
    http::{Task, drive_with, in_turns},
    process::{Process, free_port, interop, project, variable},
};

async fn rate(is_ours: bool, connections: usize) -> f64 {
    let (folder, port) = (project(""), free_port());
    let (node, path) = if is_ours {
        (Process::ours(folder.path(), "store.db").await, "/a2a/echo")
    } else {
        let mut python = Command::new(variable("INTEROP_A2A_PYTHON"));
        python.args([&interop("a2a/agent.py"), &port.to_string(), "polls"]).kill_on_drop(true);
        (Process::listening(python, port).await, "/")
    };
    let node = [node];
    drive_with(&node, 4, 1, Task::OverA2a(path)).await;
    drive_with(&node, connections, 4, Task::OverA2a(path)).await.0
}

pub async fn run() {
    let mut contestants = Vec::new();
    for (name, trials) in
        [("asyncagent on SQLite", [64, 256]), ("The Python SDK, in memory", [4, 32])]
    {
        let is_ours = contestants.is_empty();
        let is_first_better = rate(is_ours, trials[0]).await > rate(is_ours, trials[1]).await;
        contestants.push((name, trials[usize::from(!is_first_better)]));
    }
    in_turns(&contestants, async |place| rate(place == 0, contestants[place].1).await).await;
}
