//! Worktrees and commands, through `asyncagent task` and a `serve` on SQLite.

use std::{fs, path::Path};

use tokio::process::Command;

use crate::{
    median,
    process::{Process, binary, project},
    prose, row, table, timed,
};

const AGENTS: &str =
    "[agents.shared]\ncommand = ['sh']\n[agents.own]\ncommand = ['sh']\nworkspace = 'worktree'";

async fn output(command: &mut Command) -> String {
    let output = command.output().await.unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

/// Files of 4 kB, fifty to a folder. One in a hundred has an edit that isn't committed.
async fn fill(folder: &Path, files: usize) {
    let write = |n: usize| {
        let path = folder.join(format!("src/{}/{n}.txt", n / 50));
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, prose(4_000)).unwrap();
    };
    (0..files).for_each(write);
    fs::write(folder.join(".gitignore"), "store.db*\n").unwrap();
    let commit = "git init -q && git add . && git -c user.name=t -c user.email=t@example.com -c gc.auto=0 commit -qm first";
    output(Command::new("sh").args(["-c", commit]).current_dir(folder)).await;
    (0..files).step_by(100).for_each(write);
}

pub async fn run() {
    table(
        "Files | A command with no worktree | Until it runs in its worktree | The whole task | `diff` | `apply`",
    );
    for files in [1_000, 10_000] {
        let folder = project(AGENTS);
        fill(folder.path(), files).await;
        let node = Process::ours(folder.path(), "store.db").await;
        let url = format!("http://{}", node.address);
        let task = async |args: &[&str]| {
            output(binary(folder.path()).args(["task", "--url", &url]).args(args)).await
        };
        let [mut plain, mut ready, mut whole, mut diffs, mut applies] = [const { Vec::new() }; 5];
        for n in 0..5 {
            assert!(
                timed(&mut plain, task(&["start", "shared", "echo ran", "--wait"]))
                    .await
                    .ends_with("ran\n")
            );
            let (script, began) = (
                format!("date +%s%N; echo {n} > new{n}"),
                std::time::UNIX_EPOCH.elapsed().unwrap(),
            );
            let said = timed(&mut whole, task(&["start", "own", &script, "--wait"])).await;
            let ran_at =
                std::time::Duration::from_nanos(said.lines().nth(1).unwrap().parse().unwrap());
            ready.push(ran_at - began);
            assert!(
                timed(&mut diffs, task(&["diff", &said[..36]])).await.ends_with(&format!("+{n}\n"))
            );
            assert_eq!(
                timed(&mut applies, task(&["apply", &said[..36]])).await,
                format!("added new{n}\n")
            );
        }
        let [plain, ready, whole, diff, apply] = [plain, ready, whole, diffs, applies].map(median);
        row!("{files} | {plain:.0?} | {ready:.0?} | {whole:.0?} | {diff:.0?} | {apply:.0?}");
    }
}
