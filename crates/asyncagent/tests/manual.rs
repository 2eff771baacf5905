//! The manual's examples in languages other than Rust, whose own are doctests.
#![cfg(unix)]

mod common;

use std::{fs, path::Path};

use common::*;
use serde_json::Value;

fn examples(language: &str) -> Vec<String> {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("../..");
    let folders = ["docs", "docs/guides"].map(|folder| fs::read_dir(root.join(folder)).unwrap());
    let pages = folders.into_iter().flatten().map(|entry| entry.unwrap().path());
    let pages = pages
        .filter(|path| path.extension().is_some_and(|it| it == "md"))
        .chain([root.join("README.md")]);
    let manual: String = pages.map(|path| fs::read_to_string(path).unwrap()).collect();
    let fenced =
        manual.split(&format!("```{language}\n")).skip(1).map(String::from).collect::<Vec<_>>();
    assert!(!fenced.is_empty());
    fenced.iter().map(|rest| rest.split("```").next().unwrap().into()).collect()
}

#[tokio::test]
async fn each_configuration_loads() {
    for mut example in examples("toml") {
        if !example.contains("[agents.supervisor]") {
            example += "[agents.supervisor]\necho = {}";
        }
        let variables = ["OPENAI_API_KEY", "CODER_KEY", "AGENT_TOKEN"].map(|name| (name, "x"));
        let project = Project::new(example.replace("\"opencode\"", "\"true\""));
        assert!(finish(&mut project.program("git", &["init"]), "").await.ok);
        let chat = finish(project.command(&["chat"]).envs(variables), "").await;
        assert!(chat.ok, "{}", chat.err);
    }
}

/// Those that would need a model or a database, or never end, have only their arguments checked.
#[tokio::test]
async fn each_command_runs_against_the_configuration_that_init_writes() {
    let project = Project::empty();
    assert!(project.run(&["init"], "").await.ok);
    let served = project.serve().await;
    let preamble = r#"set -e; cargo() { :; }
        asyncagent() { case $1 in task) "$BINARY" "$@";; *) "$BINARY" "$@" --help;; esac; }"#;
    for example in examples("sh") {
        let script = format!("{preamble}\n{}", example.replace("127.0.0.1:2024", &served.api.url));
        let mut shell = project.program("bash", &["-c", &script]);
        let ran = finish(
            shell
                .env("BINARY", BINARY)
                .env("ASYNCAGENT_STORE", "memory")
                .env("ASYNCAGENT_URL", &served.api.url),
            "",
        )
        .await;
        assert!(ran.ok, "{example}{}", ran.err);
    }
}

#[tokio::test]
async fn the_mcp_hosts_configuration_starts_the_server() {
    let project =
        Project::new("[agents.e]\necho = {}\n[subagents.e]\ndescription = 'd'\ngraph_id = 'e'");
    let example: Value =
        serde_json::from_str(&examples("json")[0].replace("/path/to/", "")).unwrap();
    let args = example["mcpServers"]["asyncagent"]["args"].as_array().unwrap();
    let args: Vec<_> = args.iter().map(|word| word.as_str().unwrap()).collect();
    let mut server = project.command(&args).spawn().unwrap();
    let pipes = (server.stdout.take().unwrap(), server.stdin.take().unwrap());
    let host = rmcp::ServiceExt::serve((), pipes).await.unwrap();
    assert_eq!(host.list_all_tools().await.unwrap().len(), 6);
}

#[tokio::test]
#[ignore = "needs deepagents: cargo xtask test"]
async fn the_python_runs() {
    for example in examples("python") {
        let python = std::env::var("INTEROP_PYTHON").unwrap();
        let project = Project::empty();
        let ran = finish(&mut project.program(&python, &["-"]), &example).await;
        assert!(ran.ok, "{}", ran.err);
    }
}

#[tokio::test]
#[ignore = "needs LangGraph: cargo xtask test"]
async fn the_langgraph_guide_works() {
    let (project, python) = (Project::empty(), std::env::var("INTEROP_PYTHON").unwrap());
    for label in
        ["python agent.py", "json langgraph.json", "python client.py", "toml asyncagent.toml"]
    {
        fs::write(project.path(label.split(' ').nth(1).unwrap()), guide("langgraph", label))
            .unwrap();
    }
    for config in ["langgraph.json", "asyncagent.toml"] {
        let mut serve = project.command(&["serve", "--listen", "127.0.0.1:0", "--config", config]);
        serve.env("VIRTUAL_ENV", python.trim_end_matches("/bin/python")).env("OPENAI_API_KEY", "x");
        let served = Served::start(&mut serve).await;
        let client = guide("langgraph", "python client.py")
            .replace("http://127.0.0.1:2024", &served.api.url);
        let ran = finish(&mut project.program(&python, &["-"]), &client).await;
        assert!(ran.ok, "{}", ran.err);
    }
}

#[test]
fn each_link_leads_to_a_page_and_a_heading() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("../..");
    let folders =
        ["", "docs", "docs/guides"].map(|folder| fs::read_dir(root.join(folder)).unwrap());
    let pages = folders.into_iter().flatten().map(|entry| entry.unwrap().path());
    for page in pages.filter(|path| path.extension().is_some_and(|it| it == "md")) {
        let text = fs::read_to_string(&page).unwrap();
        let links = text.split("](").skip(1).filter_map(|rest| Some(rest.split_once(')')?.0));
        for link in links.filter(|link| !link.contains("://")) {
            let (file, anchor) = link.split_once('#').unwrap_or((link, ""));
            let target =
                fs::read(if file.is_empty() { page.clone() } else { page.with_file_name(file) });
            let target =
                String::from_utf8_lossy(&target.unwrap_or_else(|_| panic!("{page:?}: {link}")))
                    .to_lowercase();
            let slug = |line: &str| {
                line.replace(|c: char| !c.is_alphanumeric() && !" -_".contains(c), "")
                    .trim()
                    .replace(' ', "-")
            };
            let mut headings = target.lines().filter(|line| line.starts_with('#'));
            assert!(
                anchor.is_empty() || headings.any(|line| slug(line) == anchor),
                "{page:?}: {link}"
            );
        }
    }
}
