//! The real agents, which `cargo xtask test` installs. Each has a scratch home, and fetches and reports nothing.

use std::{collections::BTreeMap, env, fs};

use serde_json::{Value, json};

use crate::*;

struct Coder {
    words: Vec<String>,
    env: BTreeMap<String, String>,
    _home: Project,
}

/// The program in its maker's package for this platform.
fn installed(package: &str, program: &str) -> String {
    let system = if cfg!(target_os = "macos") { "darwin" } else { "linux" };
    let chip = if cfg!(target_arch = "aarch64") { "arm64" } else { "x64" };
    let folder = env::var("INTEROP_CODERS").unwrap();
    format!("{folder}/node_modules/{package}-{system}-{chip}/bin/{program}")
}

fn opencode(model: &str, mcp: Value) -> Coder {
    let home = Project::empty();
    let config = json!({
        "autoupdate": false, "share": "disabled", "lsp": false, "formatter": false,
        "model": "mock/coder", "small_model": "mock/coder", "enabled_providers": ["mock"],
        "provider": {"mock": {
            "npm": "@ai-sdk/openai-compatible",
            "options": {"baseURL": format!("{model}/v1"), "apiKey": "unused"},
            "models": {"coder": {"tool_call": true, "limit": {"context": 128_000, "output": 4096}}},
        }},
        "permission": {"bash": "ask", "edit": "ask"}, "mcp": mcp,
    });
    fs::create_dir_all(home.path(".config/opencode")).unwrap();
    fs::write(home.path(".config/opencode/opencode.json"), config.to_string()).unwrap();
    let off =
        ["AUTOUPDATE", "MODELS_FETCH", "SHARE", "DEFAULT_PLUGINS", "LSP_DOWNLOAD", "CLAUDE_CODE"];
    let mut env = BTreeMap::from(off.map(|what| (format!("OPENCODE_DISABLE_{what}"), "1".into())));
    env.insert("npm_config_offline".into(), "true".into());
    env.insert("HOME".into(), home.path("").display().to_string());
    let words =
        [&installed("opencode", "opencode"), "acp", "--hostname", "127.0.0.1", "--port", "0"];
    Coder { words: words.map(Into::into).into(), env, _home: home }
}

fn codex(model: &str) -> Coder {
    let home = Project::empty();
    let config = format!(
        "model = 'coder'
         model_provider = 'mock'
         approval_policy = 'untrusted'
         sandbox_mode = 'danger-full-access'
         check_for_update_on_startup = false
         web_search = 'disabled'
         analytics.enabled = false
         feedback.enabled = false
         otel = {{ exporter = 'none', metrics_exporter = 'none' }}
         features = {{ plugins = false, apps = false, remote_models = false }}
         model_providers.mock = {{ name = 'mock', base_url = '{model}/v1', wire_api = 'responses' }}"
    );
    fs::write(home.path("config.toml"), config).unwrap();
    let env = ["HOME", "CODEX_HOME"].map(|name| (name.into(), home.path("").display().to_string()));
    Coder {
        words: vec![installed("@zed-industries/codex-acp", "codex-acp")],
        env: env.into(),
        _home: home,
    }
}

impl Coder {
    fn config(&self) -> String {
        let env: String =
            self.env.iter().map(|(name, value)| format!("{name} = '{value}'\n")).collect();
        format!("[agents.coder]\nacp = {}\n[agents.coder.env]\n{env}", json!(self.words))
    }
}

fn edit(line: u32, text: &str) -> String {
    format!("run: sed -i.old s/^{line}$/{text}/ notes.txt && rm notes.txt.old")
}

async fn three_jobs_edit_one_file(coder: Coder) {
    let (project, outside) = (repository(&coder.config()).await, Project::empty());
    let (before, mut served) = (git(&project, "status --short").await, project.serve().await);
    let busy = "run: setsid sh -c 'echo $$ > pid; exec sleep 600' & sleep 600";
    let allowed = served.launch("coder", &edit(1, "first")).await;
    let refused = served.launch("coder", "run: rm notes.txt").await;
    let stopped = served.launch("coder", busy).await;

    served.answer(&allowed, "s/^1$/first/", "yes").await;
    assert_says(&served.says(&allowed, "success").await, "After 1 prompts");
    assert_eq!(
        served.ended(&allowed).await["data"],
        json!({"unapplied_changes": {"modified": ["notes.txt"]}})
    );
    assert_says(&served.task(&["follow", &allowed]).await.out, "calls ");

    served.answer(&refused, "rm notes.txt", "We need that file.").await;
    assert_says(&served.says(&refused, "success").await, "They said: We need that file.");
    served.task(&["update", &refused, &edit(30, "last")]).await;
    served.answer(&refused, "s/^30$/last/", "yes").await;
    assert_says(&served.says(&refused, "success").await, "After 2 prompts");

    served.answer(&stopped, "sleep 600", "yes").await;
    let pid = eventually(async || {
        let diff = served.task(&["diff", &stopped]).await.out;
        diff.lines().find_map(|line| line.strip_prefix('+')?.parse::<u32>().ok())
    })
    .await;
    assert!(served.task(&["cancel", &stopped]).await.ok);
    let transcript = served.task(&["follow", &stopped]).await.out;
    assert_says(transcript.split_once("calls ").unwrap().1, "sleep 600");
    assert!(!is_alive(&outside, &pid.to_string()).await);

    served.task(&["update", &stopped, &edit(1, "other")]).await;
    assert_eq!(served.ended(&stopped).await["status"], "waiting");
    served.child.kill().await.unwrap();
    let served = project.serve().await;
    served.answer(&stopped, "s/^1$/other/", "yes").await;
    assert_says(&served.says(&stopped, "success").await, "After 2 prompts");

    assert_eq!(git(&project, "status --short").await, before);
    for id in [&allowed, &refused] {
        assert_eq!(served.task(&["apply", id]).await.out, "modified notes.txt\n");
    }
    assert_says(&served.task(&["apply", &stopped]).await.err, "notes.txt, near line 1");
    let notes = read(&project, "notes.txt");
    assert!(notes.starts_with("first\n2\n") && notes.ends_with("29\nlast\n"), "{notes}");
    assert!(!project.path("pid").exists());
}

#[tokio::test]
#[ignore = "needs the real opencode: cargo xtask test"]
async fn three_jobs_of_opencode_edit_one_file() {
    let model = model::start().await;
    three_jobs_edit_one_file(opencode(&model.uri(), json!({}))).await;
}

#[tokio::test]
#[ignore = "needs the real codex-acp: cargo xtask test"]
async fn three_jobs_of_codex_edit_one_file() {
    let model = model::start().await;
    three_jobs_edit_one_file(codex(&model.uri())).await;
}

#[tokio::test]
#[ignore = "needs the real opencode: cargo xtask test"]
async fn an_edit_is_asked_about_with_its_diff() {
    let model = model::start().await;
    let coder = opencode(&model.uri(), json!({}));
    let project = repository(&coder.config()).await;
    let served = project.serve().await;
    let id = served
        .launch("coder", r#"call: write {"filePath": "new.txt", "content": "fresh\n"}"#)
        .await;
    served.answer(&id, "\n+fresh", "yes").await;
    assert_eq!(served.ended(&id).await["data"]["unapplied_changes"], json!({"added": ["new.txt"]}));
}

#[tokio::test]
#[ignore = "needs the real opencode: cargo xtask test"]
async fn opencode_as_a_host_gets_a_long_result_uncut_from_a_server_that_outlives_it() {
    let model = model::start().await;
    let project = Project::new(
        "[agents.long]\ncommand = ['sh', '-c', 'until [ -e open ]; do sleep 0.05; done; seq 100000']
         [subagents.long]\ndescription = 'd'\ngraph_id = 'long'",
    );
    let _served = project.serve().await;
    let host =
        opencode(&model.uri(), json!({"jobs": {"type": "local", "command": [BINARY, "mcp"]}}));
    let call = async |call: &str| {
        let mut command = project.program(&host.words[0], &["run"]);
        let said = finish(command.envs(&host.env), &format!("call: jobs_{call}")).await;
        said.out + &said.err
    };
    assert_says(&call(r#"start_async_task {"description": "go"}"#).await, "use wait_async_tasks");
    fs::write(project.path("open"), "").unwrap();
    let said = call("wait_async_tasks {}").await;
    assert_says(&said, r#""result":"1\n2\n"#);
    assert_says(&said, "Read on with check_async_task");
    assert!(!said.contains("truncated"), "{said}");
}

#[tokio::test]
#[ignore = "needs opencode: cargo xtask test"]
async fn the_guide_works() {
    let model = model::start().await;
    let coder = opencode(&model.uri(), json!({}));
    assert_says(
        &guide("coding-agents", "toml asyncagent.toml"),
        "[agents.coder]\nacp = [\"opencode\", \"acp\"]",
    );
    let project = repository(&coder.config()).await;
    let served = project.serve().await;
    let commands = guide("coding-agents", "sh try")
        .replace("Add a file", "run: echo test > NOTES.md # Add a file");
    let script = format!("asyncagent() {{ '{BINARY}' \"$@\"; }}\n{commands}");
    let ran = finish(
        project.program("bash", &["-e", "-c", &script]).env("ASYNCAGENT_URL", &served.api.url),
        "",
    )
    .await;
    assert!(ran.ok, "{}{}", ran.out, ran.err);
    assert_eq!(read(&project, "NOTES.md"), "test\n");
}
