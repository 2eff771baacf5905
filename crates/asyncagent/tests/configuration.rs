//! First steps, and mistakes in the configuration.

mod common;

use common::*;

#[tokio::test]
async fn the_demo_starts_steers_cancels_and_collects() {
    let project = Project::empty();
    let demo = project.run(&["demo"], "").await;
    assert!(demo.ok, "{}", demo.err);
    for words in [
        "is scripted",
        "[update_async_task] lister",
        ": cancelled",
        "78498 primes",
        "cubes are 1, 8, 27",
    ] {
        assert_eq!(demo.out.matches(words).count(), 1, "{words}: {}", demo.out);
    }
    assert!(!project.path(".asyncagent").exists());
}

#[tokio::test]
async fn init_writes_a_file_that_works_and_never_overwrites_one() {
    let project = Project::empty();
    assert_says(&project.run(&["chat"], "").await.err, "asyncagent init");
    assert!(project.run(&["init"], "").await.ok);
    assert_eq!(project.run(&["chat", "--agent", "echo"], "hi\n").await.out, "hi\n");
    assert_says(&project.run(&["init"], "").await.err, "was not written");
}

#[tokio::test]
async fn a_mistake_names_the_file_the_line_and_the_fix() {
    const SUBAGENT: &str = "[subagents.s]\ndescription = 'd'\ngraph_id = 'echo'\n";
    for (text, line, words) in [
        ("[agents.a]\nmodle = 'x'".into(), 2, "Did you mean `model`?"),
        ("[agents.a]\ncommand = 'cat -n'".into(), 2, "expected a list"),
        ("[agents.a]\nmodel = “x”".into(), 2, "curly quote"),
        ("[agent.a]".into(), 1, "Did you mean `agents`?"),
        ("[agents.a]\nmodel = 'gpt'".into(), 2, "`provider:model`"),
        ("[agents.a]\nmodel = 'openai:m'".into(), 2, "set the variable OPENAI_API_KEY"),
        (
            "[agents.a]\nmodel = 'openai:m'\napi_key_env = 'sk-SECRET'".into(),
            3,
            "the name of a variable",
        ),
        ("[agents.a]\nmodel = 'ollama:m'\nsubagents = ['x']".into(), 3, "add `[subagents.x]`"),
        ("[agents.a]\nmodel = 'ollama:m'\ncommand = ['x']".into(), 1, "exactly one of"),
        (
            "[agents.a]\ncommand = ['x']\nsystem_prompt = ''".into(),
            3,
            "only for an agent with `model`",
        ),
        ("[agents.a]\nmodel = 'ollama:m'\ntemperature = -1".into(), 3, "0 or more"),
        (
            "[agents.a]\nmodel = 'ollama:m'\nreasoning_effort = 'hihg'".into(),
            3,
            "Did you mean `high`?",
        ),
        ("[agents.a]\nmodel = 'ollama:m'\nidle_timeout = '0s'".into(), 3, "above zero"),
        ("[agents.a]\necho = {}\nmax_concurrent = 1".into(), 3, "only for an agent with"),
        ("[agents.a]\ncommand = []".into(), 2, "is empty"),
        (
            "[agents.a]\ncommand = ['x']\n[agents.a.env]\nK = '${UNSET}'".into(),
            4,
            "UNSET is not set",
        ),
        ("[agents.a]\necho = { delay = 'soon' }".into(), 2, "a duration"),
        ("[subagents.s]\ndescription = 'd'".into(), 1, "`graph_id`: it is missing"),
        (SUBAGENT.replace("'echo'", "'ecko'"), 3, "or use one of: echo"),
        (format!("{SUBAGENT}url = 'example.com'"), 4, "isn't a URL"),
        (format!("{SUBAGENT}mode = 'forked'"), 4, "Did you mean `fork`?"),
        (format!("{SUBAGENT}headers = 'SECRET'"), 4, "expected a table"),
        (format!("{SUBAGENT}headers = {{ a = 'SECRET }}"), 4, "string"),
    ] {
        let chat = Project::new(format!("{text}\n[agents.echo]\necho = {{}}"))
            .run(&["chat", "--agent", "echo"], "")
            .await;
        assert!(!chat.ok && !chat.err.contains("SECRET"), "{text}: {}", chat.err);
        assert_says(&chat.err, &format!("asyncagent.toml:{line}: "));
        assert_says(&chat.err, words);
    }
}

#[tokio::test]
async fn a_file_reads_the_same_however_it_was_saved_and_paths_start_from_it() {
    let text = "[agents.a]\ncommand = ['sh', '-c', '''\ncat é.txt\necho ${LEFT_ALONE-$GIVEN}''']\nenv = { GIVEN = '$${x} ${MINE}' }\n";
    for saved in [text.to_owned(), text.replace('\n', "\r\n"), format!("\u{feff}{text}")] {
        let project = Project::new(saved);
        std::fs::write(project.path("é.txt"), "beside\n").unwrap();
        let (config, elsewhere) = (project.path("asyncagent.toml"), Project::empty());
        let mut chat =
            elsewhere.command(&["chat", "--agent", "a", "--config", config.to_str().unwrap()]);
        let chat = finish(chat.env("MINE", "mine"), "go\r\n").await;
        assert_eq!(chat.out, "beside\n${x} mine\n", "{}", chat.err);
        assert!(project.path(".asyncagent/store.db").exists());
    }
    assert_says(
        &Project::new(b"\n# caf\xe9").run(&["chat"], "").await.err,
        "asyncagent.toml:2: the file isn't UTF-8",
    );
}

#[tokio::test]
async fn serving_beyond_loopback_needs_a_key() {
    let refused =
        Project::new("[agents.a]\necho = {}").run(&["serve", "--listen", "0.0.0.0:0"], "").await;
    assert_says(&refused.err, "set ASYNCAGENT_API_KEY");
}

#[tokio::test]
async fn a_models_settings_reach_its_provider() {
    let (model, model_lines) = parrot_model().await;
    let project = Project::new(format!(
        "[agents.supervisor]\n{model_lines}\ntemperature = 1\nmax_tokens = 99\nreasoning_effort = 'low'
         headers = {{ x-team = '${{TEAM}}' }}\nextra_body = {{ top_k = 3, stream_options = {{ extra = true }} }}
         max_concurrent = 2\nretry_for = '5m'"
    ));
    let chat = finish(project.command(&["chat"]).env("TEAM", "blue"), "hi\n").await;
    assert_eq!(chat.out, "heard: hi\n", "{}", chat.err);
    let request = model.received_requests().await.unwrap().remove(0);
    let body: serde_json::Value = request.body_json().unwrap();
    let sent = ["temperature", "max_tokens", "reasoning_effort", "top_k", "stream_options"]
        .map(|key| body[key].to_string());
    assert_eq!(sent, ["1.0", "99", "\"low\"", "3", r#"{"extra":true,"include_usage":true}"#]);
    assert_eq!(request.headers["x-team"], "blue");
    assert!(!request.headers.contains_key("authorization"));
}

#[tokio::test]
#[cfg(target_os = "linux")]
async fn certificates_that_could_not_be_read_are_read_again() {
    let project = Project::new(
        "[agents.a]\nmodel = 'openai:m'\nbase_url = 'https://127.0.0.1:0'\nretry_for = '0s'",
    );
    let (mut serve, roots) =
        (project.command(&["serve", "--listen", "127.0.0.1:0"]), project.path("roots.pem"));
    let Served { api, child: _child } = Served::start(serve.env("SSL_CERT_FILE", &roots)).await;
    assert_says(&api.outcome(&api.start("a", "hi").await).await, "No CA certificates");
    let make = "req -x509 -newkey ed25519 -nodes -subj /CN=a -keyout key.pem -out roots.pem";
    assert!(
        finish(&mut project.program("openssl", &make.split(' ').collect::<Vec<_>>()), "").await.ok
    );
    assert_says(&api.outcome(&api.start("a", "hi").await).await, "Connection refused");
}
