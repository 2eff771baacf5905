//! What a project is told when it can't be served.

use super::*;

#[tokio::test]
#[ignore = "needs Python: cargo xtask test"]
async fn each_mistake_and_each_missing_feature_is_named() {
    let graph = |place: &str| json!({"graphs": {"a": place}});
    let with = |key: &str, value: Value| json!({"graphs": {"a": "./flows.py:counter"}, key: value});
    let project = project();
    let saved = "from flows import counting\nfrom langgraph.checkpoint.memory import InMemorySaver\ngraph = counting.compile(InMemorySaver())";
    for (name, text) in
        [("broken.py", "\nimport tidepool"), ("saved.py", saved), ("odd.env", "A=1\nB='open")]
    {
        fs::write(project.path(name), text).unwrap();
    }
    for (config, words) in [
        (with("auth", json!({"path": "./auth.py:auth"})), &["`auth` (custom authentication"][..]),
        (with("http", json!({"app": "./app.py:app"})), &["`http.app` (custom routes)"]),
        (with("store", json!({"ttl": {"default_ttl": 1}})), &["`store` (the key-value store)"]),
        (with("http", json!({"cors": {"allow_origins": ["*"]}})), &["name each origin"]),
        (with("env", "odd.env".into()), &["odd.env:2: write each line"]),
        (graph("./agent.ts:graph"), &["only Python"]),
        (graph("./flows.py"), &["needs a file and a variable"]),
        (graph("./gone.py:graph"), &["there is no file", "gone.py"]),
        (graph("./flows.py:gone"), &["has no `gone`"]),
        (graph("./saved.py:graph"), &["has a `checkpointer`"]),
        (graph("./broken.py:graph"), &["Traceback", "broken.py\", line 2", "provides `tidepool`"]),
    ] {
        fs::write(project.path("langgraph.json"), config.to_string()).unwrap();
        let done = project
            .run(&["serve", "--listen", "127.0.0.1:0", "--config", "langgraph.json"], "")
            .await;
        words.iter().for_each(|words| assert_says(&done.err, words));
    }
    assert!(
        finish(&mut project.program(&python(), &["-m", "venv", "--without-pip", "bare"]), "")
            .await
            .ok
    );
    for (python, words) in
        [("bare/bin/python", "pip install -U langgraph"), ("python9", "Install Python")]
    {
        let config = format!("[agents.a]\nlanggraph = './flows.py:counter'\npython = '{python}'");
        fs::write(project.path("asyncagent.toml"), config).unwrap();
        assert_says(&project.run(&["serve", "--listen", "127.0.0.1:0"], "").await.err, words);
    }
}

#[tokio::test]
async fn routes_that_we_lack_say_so() {
    let project = Project::new("[agents.echo]\necho = {}");
    let served = project.serve().await;
    for (path, words) in [("/store/items/search", "the key-value store"), ("/runs/crons", "crons")]
    {
        let refusal =
            reqwest::Client::new().post(format!("{}{path}", served.api.url)).send().await.unwrap();
        assert_says(&refusal.text().await.unwrap(), &format!("doesn't support {words}"));
    }
}
