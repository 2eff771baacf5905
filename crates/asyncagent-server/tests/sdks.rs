//! The real SDKs and deepagents, which `cargo xtask test` installs.

mod common;

use std::{env, path::Path, process::Command};

use serde_json::Value;

fn script(name: &str) -> std::path::PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../interop").join(name)
}

fn output(command: &mut Command) -> String {
    let output = command.env("LANGSMITH_TRACING", "false").output().unwrap();
    assert!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

fn python(name: &str, url: &str) -> String {
    output(Command::new(env::var("INTEROP_PYTHON").unwrap()).arg(script(name)).arg(url))
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs the real SDKs: cargo xtask test"]
async fn the_python_sdk_sees_the_same_as_on_langgraph_dev() {
    let urls = [common::serve().await.url, env::var("INTEROP_LANGGRAPH_URL").unwrap()];
    let [ours, theirs] = urls.map(|url| {
        serde_json::from_str::<serde_json::Map<String, Value>>(&python("sdk_tour.py", &url))
            .unwrap()
    });
    let differences = theirs.iter().filter(|(step, seen)| ours[*step] != **seen);
    let differences: Vec<_> = differences
        .map(|(step, seen)| format!("{step}: ours {}, theirs {seen}", ours[step]))
        .collect();
    assert!(theirs.len() > 30 && differences.is_empty(), "{}", differences.join("\n"));
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs the real SDKs: cargo xtask test"]
async fn the_javascript_sdk_works() {
    // Node looks for packages beside the script.
    let beside_packages = Path::new(&env::var("INTEROP_NODE").unwrap()).join("sdk_tour.mjs");
    std::fs::copy(script("sdk_tour.mjs"), &beside_packages).unwrap();
    assert_eq!(
        output(Command::new("node").arg(beside_packages).arg(common::serve().await.url)),
        "ok\n"
    );
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs the real SDKs: cargo xtask test"]
async fn deepagents_runs_its_async_subagents_here() {
    assert_eq!(python("deepagents_tour.py", &common::serve().await.url), "ok\n");
}
