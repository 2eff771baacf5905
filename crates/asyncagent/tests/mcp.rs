//! Both sides of MCP, against the official SDK and a real server, which `cargo xtask test` installs.
#![cfg(unix)]

mod common;

use std::env;

use common::*;
use serde_json::json;
use tokio::io::{AsyncBufReadExt, BufReader};

fn from_root(path: &str) -> String {
    format!("{}/../../{path}", env!("CARGO_MANIFEST_DIR"))
}

#[tokio::test]
#[ignore = "needs the real SDKs: cargo xtask test"]
async fn the_official_client_uses_the_tools_across_restarts() {
    const ECHO: &str = "[agents.echo]\necho = { delay = '1s' }\n";
    let elsewhere = Project::new(ECHO);
    let served = elsewhere.serve().await;
    let project = Project::new(format!(
        "{ECHO}[agents.gated]\ncommand = ['sh', '-c', 'read name; until [ -e \"$name\" ]; do sleep 0.05; done; echo $name']
         [subagents]
         echo = {{ description = 'd', graph_id = 'echo' }}
         gated = {{ description = 'd', graph_id = 'gated' }}
         forked = {{ description = 'd', graph_id = 'echo', mode = 'fork' }}
         remote = {{ description = 'd', graph_id = 'echo', url = '{}' }}",
        served.api.url
    ));
    let python = env::var("INTEROP_PYTHON").unwrap();
    let host =
        finish(&mut project.program(&python, &[&from_root("interop/mcp_host.py"), BINARY]), "")
            .await;
    assert_eq!(host.out, "ok\n", "{}", host.err);
    assert_says(&host.err, "`forked` is left out: mode `fork`");
}

/// The shipped example, with the stand-in model and the installed copy of its server.
async fn editor_example() -> (String, wiremock::MockServer) {
    let (model, model_lines) = parrot_model().await;
    let example = std::fs::read_to_string(from_root("examples/editor.toml")).unwrap();
    let installed =
        format!("'{}/node_modules/.bin/mcp-server-filesystem'", env::var("INTEROP_NODE").unwrap());
    let fetched = r#""npx", "--yes", "@modelcontextprotocol/server-filesystem@2026.8.31""#;
    (example.replace(r#"model = "openai:gpt-5""#, &model_lines).replace(fetched, &installed), model)
}

#[tokio::test]
#[ignore = "needs a real MCP server: cargo xtask test"]
async fn the_example_edits_a_file_only_once_a_person_allows_it() {
    let (config, _model) = editor_example().await;
    let project = Project::new(&config);
    let launch = |call: &str, args| {
        format!("call start_async_task {}\n", json!({"description": format!("call {call} {args}")}))
    };
    let write =
        launch("write_file", json!({"path": project.path("note.txt"), "content": "WRITTEN"}));

    let refused = project.run(&["chat"], &format!("{write}/answer no\n")).await;
    assert_says(&refused.out, "Allow `write_file`");
    assert!(!project.path("note.txt").exists());
    assert!(project.run(&["chat"], &format!("{write}/answer yes\n")).await.ok);
    let read = project
        .run(&["chat"], &launch("read_text_file", json!({"path": project.path("note.txt")})))
        .await;
    assert_says(&read.out, "<result>heard: WRITTEN</result>");

    let misspelt =
        Project::new(config.replace("\"write_file\"", "\"write\"")).run(&["chat"], "").await;
    assert_says(&misspelt.err, "has a tool `write`");
}

#[tokio::test]
#[ignore = "needs a real MCP server: cargo xtask test"]
async fn a_server_over_http_gets_its_headers_and_all_of_its_result_arrives() {
    let (scratch, python) = (Project::empty(), env::var("INTEROP_PYTHON").unwrap());
    let mut server =
        scratch.program(&python, &[&from_root("interop/mcp_http_server.py")]).spawn().unwrap();
    let port =
        BufReader::new(server.stdout.take().unwrap()).lines().next_line().await.unwrap().unwrap();
    let (_model, model_lines) = parrot_model().await;
    let project = Project::new(format!(
        "[agents.supervisor]\n{model_lines}\nmcp.web = {{ url = 'http://127.0.0.1:{port}/mcp', headers = {{ x-token = '${{TOKEN}}' }} }}"
    ));
    let chat = finish(
        project.command(&["chat"]).env("TOKEN", "T1"),
        "call whoami {}\ncall rows_find {}\ncall cut {}\n",
    )
    .await;
    assert!(chat.out.contains("heard: token T1\n"), "{}{}", chat.out, chat.err);
    assert_says(&chat.out, r#"heard: Found.EMBEDDED{"rows":[7]}"#);
    assert_says(&chat.out, "heard: Error: the server gave no result that can be read");
}

#[tokio::test]
async fn a_servers_error_shows_neither_its_url_nor_its_headers() {
    let server = wiremock::MockServer::start().await;
    let quote = wiremock::ResponseTemplate::new(400).set_body_string("bad Bearer HEADERKEY");
    wiremock::Mock::given(wiremock::matchers::any()).respond_with(quote).mount(&server).await;
    for base in [server.uri(), "http://127.0.0.1:0".into()] {
        let project = Project::new(format!(
            "[agents.supervisor]\nmodel = 'ollama:m'\nmcp.web = {{ url = '{base}/?key=URLKEY', headers = {{ authorization = 'Bearer HEADERKEY' }} }}"
        ));
        let said = project.run(&["chat"], "").await.err;
        assert!(said.contains("can't be used") && !said.contains("KEY"), "{said}");
    }
}

#[tokio::test]
async fn a_server_that_fails_to_start_is_named_with_its_last_words() {
    let project = Project::new(
        "[agents.supervisor]\nmodel = 'ollama:m'\nmcp.bad.command = ['sh', '-c', 'echo no licence >&2']",
    );
    let chat = project.run(&["chat"], "").await;
    assert_says(&chat.err, "asyncagent.toml:3: the MCP server `bad`");
    assert_says(&chat.err, "no licence");
}

#[tokio::test]
#[ignore = "needs Python: cargo xtask test"]
async fn a_server_of_the_current_revision_offers_the_chosen_tools_and_none_hangs() {
    let (model, model_lines) = parrot_model().await;
    let config = format!(
        "[agents.supervisor]\n{model_lines}\napprove = ['web_search']
         mcp.odd = {{ command = ['{}', '{}'], tools = ['stuck', 'slow', 'web_search'], timeout = '2s' }}",
        env::var("INTEROP_PYTHON").unwrap(),
        from_root("interop/mcp_awkward_server.py"),
    );
    let chat = Project::new(&config)
        .run(&["chat"], "call stuck {}\ncall slow {}\ncall web_search {}\n")
        .await;
    assert!(chat.out.contains("no result within its `timeout` of 2s"), "{}{}", chat.out, chat.err);
    assert_says(&chat.out, "heard: cut \u{fffd}");
    assert_says(&chat.out, "Allow `web_search`");
    let request = model.received_requests().await.unwrap().remove(0);
    assert_eq!(
        request.body_json::<serde_json::Value>().unwrap()["tools"].as_array().unwrap().len(),
        3
    );

    let misspelt = Project::new(config.replace("'slow'", "'sloe'")).run(&["chat"], "").await;
    assert_says(&misspelt.err, "it has no tool `sloe`");
}

/// A host of the protocol's 2025 revisions, on the wire.
struct Host(Talk);

impl Host {
    async fn of(project: &Project) -> Self {
        let mut host = Self(Talk::to(&mut project.command(&["mcp"])));
        let us = json!({"name": "test", "version": "1"});
        let hello = json!({"protocolVersion": "2025-11-25", "capabilities": {}, "clientInfo": us});
        host.request("initialize", hello).await;
        host.0.send("{\"jsonrpc\": \"2.0\", \"method\": \"notifications/initialized\"}\n").await;
        host
    }

    async fn request(&mut self, method: &str, params: serde_json::Value) -> String {
        let request = json!({"jsonrpc": "2.0", "id": 1, "method": method, "params": params});
        self.0.send(&format!("{request}\n")).await;
        self.0.until("\n").await
    }
}

#[tokio::test]
async fn no_reply_is_longer_than_hosts_show_and_each_outcome_still_comes_once() {
    let project = Project::new(
        "[agents.long]\ncommand = ['sh', '-c', 'until [ -e open ]; do sleep 0.05; done; cat; yes 漢字 | head -n 30000']
         [subagents.long]\ndescription = 'd'\ngraph_id = 'long'",
    );
    let mut host = Host::of(&project).await;
    let mut call = async |name: &str, arguments| {
        let reply = host.request("tools/call", json!({"name": name, "arguments": arguments})).await;
        assert!(reply.len() < 60_000, "{name} gave {} bytes", reply.len());
        let content =
            serde_json::from_str::<serde_json::Value>(&reply).unwrap()["result"]["content"].take();
        let text: String =
            content.as_array().unwrap().iter().map(|it| it["text"].as_str().unwrap()).collect();
        assert!(text.len() < 24_000, "{name} gave {} bytes of text", text.len());
        text
    };
    for n in 0..30 {
        assert_says(
            &call("start_async_task", json!({"description": format!("job {n}:")})).await,
            "use wait_async_tasks",
        );
    }
    std::fs::write(project.path("open"), "").unwrap();
    let mut said = String::new();
    while !said.contains("no tasks to wait for") {
        said += &call("wait_async_tasks", json!({})).await;
    }
    (0..30).for_each(|n| assert_eq!(said.matches(&format!("job {n}:漢")).count(), 1, "job {n}"));
    call("list_async_tasks", json!({})).await;
    let id = said.split_once(r#""task_id":""#).unwrap().1;
    assert_says(&call("check_async_task", json!({"task_id": &id[..36]})).await, "next_offset");
}

#[tokio::test]
#[ignore = "needs the real SDKs: cargo xtask test"]
async fn a_person_approves_from_a_host_that_offers_elicitation() {
    let python = env::var("INTEROP_PYTHON").unwrap();
    let project = Project::new(format!(
        "[agents.a]\nacp = ['{python}', '{}']\n[subagents.a]\ndescription = 'd'\ngraph_id = 'a'",
        from_root("interop/acp_agent.py")
    ));
    let script = from_root("interop/mcp_elicitation.py");
    let host = finish(&mut project.program(&python, &[&script, BINARY]), "").await;
    assert_eq!(host.out, "ok\n", "{}", host.err);
}
