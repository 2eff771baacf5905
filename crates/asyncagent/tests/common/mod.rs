#![allow(dead_code, reason = "each test file uses its own part")]

use std::{fs, path::PathBuf, process::Stdio, time::Duration};

use serde_json::{Value, json};
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader},
    process::{Child, Command},
};
use wiremock::{Mock, MockServer, Request, ResponseTemplate, matchers::path};

pub const BINARY: &str = env!("CARGO_BIN_EXE_asyncagent");

/// A folder with a configuration.
pub struct Project(tempfile::TempDir);

pub struct Finished {
    pub ok: bool,
    pub code: Option<i32>,
    pub out: String,
    pub err: String,
}

impl Project {
    pub fn empty() -> Self {
        Self(tempfile::Builder::new().prefix("é space ").tempdir().unwrap())
    }

    pub fn new(config: impl AsRef<[u8]>) -> Self {
        let project = Self::empty();
        fs::write(project.path("asyncagent.toml"), config).unwrap();
        project
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn program(&self, program: &str, args: &[&str]) -> Command {
        let mut command = Command::new(program);
        command
            .args(args)
            .current_dir(&self.0)
            .env_clear()
            .env("PATH", std::env::var_os("PATH").unwrap());
        command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .kill_on_drop(true);
        command
    }

    pub fn command(&self, args: &[&str]) -> Command {
        self.program(BINARY, args)
    }

    pub async fn run(&self, args: &[&str], input: &str) -> Finished {
        finish(&mut self.command(args), input).await
    }

    /// Copies these files of `interop`, and lets them import its packages.
    pub fn with_node_files(&self, files: &[&str]) {
        for file in files {
            fs::copy(interop(file), self.path(file.rsplit('/').next().unwrap())).unwrap();
        }
        let packages = std::env::var("INTEROP_NODE").unwrap() + "/node_modules";
        std::os::unix::fs::symlink(packages, self.path("node_modules")).unwrap();
    }

    /// Runs a script that must succeed.
    pub async fn node(&self, args: &[&str]) {
        let passed = std::env::vars()
            .filter(|(name, _)| name.starts_with("INTEROP_") || name == "PAGE_PICTURES");
        let done =
            finish(self.program("node", args).envs(passed).env("HOME", self.path("")), "").await;
        assert!(done.ok, "{}{}", done.out, done.err);
    }

    pub async fn serve(&self) -> Served {
        Served::start(&mut self.command(&["serve", "--listen", "127.0.0.1:0"])).await
    }

    pub async fn serve_on(&self, store: &str) -> Served {
        Served::start(self.command(&["serve", "--listen", "127.0.0.1:0"]).args(["--store", store]))
            .await
    }
}

/// The path of a file in the repository's `interop`.
pub fn interop(name: &str) -> String {
    format!("{}/../../interop/{name}", env!("CARGO_MANIFEST_DIR"))
}

/// The URL of an empty database on the tests' PostgreSQL.
pub async fn new_database() -> String {
    let (server, name) =
        (std::env::var("INTEROP_POSTGRES_URL").unwrap(), asyncagent_core::Uuid::new_v4().simple());
    let (client, connection) =
        tokio_postgres::connect(&server, tokio_postgres::NoTls).await.unwrap();
    tokio::spawn(connection);
    client.batch_execute(&format!("CREATE DATABASE test{name}")).await.unwrap();
    format!("{server}/test{name}")
}

/// The example with this label in one of the manual's guides.
pub fn guide(name: &str, label: &str) -> String {
    let page =
        fs::read_to_string(format!("{}/../../docs/guides/{name}.md", env!("CARGO_MANIFEST_DIR")))
            .unwrap();
    page.split_once(&format!("```{label}\n")).unwrap().1.split("```").next().unwrap().into()
}

pub fn free_port() -> u16 {
    std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port()
}

pub async fn finish(command: &mut Command, input: &str) -> Finished {
    let mut child = command.spawn().unwrap();
    // It may have exited already.
    let _ = child.stdin.take().unwrap().write_all(input.as_bytes()).await;
    let output = child.wait_with_output().await.unwrap();
    let [out, err] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    Finished { ok: output.status.success(), code: output.status.code(), out, err }
}

pub struct Served {
    pub child: Child,
    pub api: Api,
}

#[derive(Clone)]
pub struct Api {
    pub url: String,
    http: reqwest::Client,
}

impl Served {
    pub async fn start(command: &mut Command) -> Self {
        let mut child = command.stderr(Stdio::null()).spawn().unwrap();
        let mut lines = BufReader::new(child.stdout.take().unwrap()).lines();
        let mut line = String::new();
        while !line.contains("http://") {
            line = lines.next_line().await.unwrap().unwrap();
        }
        Self {
            child,
            api: Api { url: line.rsplit(' ').next().unwrap().into(), http: reqwest::Client::new() },
        }
    }
}

impl Api {
    pub async fn try_post(&self, path: &str, body: &Value) -> reqwest::Result<Value> {
        self.http
            .post(format!("{}{path}", self.url))
            .json(body)
            .send()
            .await?
            .error_for_status()?
            .json()
            .await
    }

    pub async fn try_get(&self, path: &str) -> reqwest::Result<Value> {
        self.http.get(format!("{}{path}", self.url)).send().await?.error_for_status()?.json().await
    }

    pub async fn get(&self, path: &str) -> Value {
        self.try_get(path).await.unwrap()
    }

    /// Starts a run on a new thread, and returns its path.
    pub async fn try_start(&self, graph: &str, text: &str) -> reqwest::Result<String> {
        let run = self
            .try_post("/runs", &json!({"assistant_id": graph, "input": {"messages": [text]}}))
            .await?;
        Ok(format!(
            "/threads/{}/runs/{}",
            run["thread_id"].as_str().unwrap(),
            run["run_id"].as_str().unwrap()
        ))
    }

    pub async fn start(&self, graph: &str, text: &str) -> String {
        self.try_start(graph, text).await.unwrap()
    }

    /// A run's result or error.
    pub async fn outcome(&self, run: &str) -> String {
        let values = self.get(&format!("{run}/join")).await;
        let reply =
            values["messages"].as_array().map(|messages| &messages.last().unwrap()["content"]);
        reply.unwrap_or(&values["__error__"]["message"]).as_str().unwrap().into()
    }
}

/// For what another process does, and can't be subscribed to.
pub async fn eventually<T>(mut look: impl AsyncFnMut() -> Option<T>) -> T {
    for _ in 0..6000 {
        if let Some(found) = look().await {
            return found;
        }
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
    panic!("it didn't happen within a minute");
}

#[track_caller]
pub fn assert_says(said: &str, words: &str) {
    assert!(said.contains(words), "{words:?} is not in: {said}");
}

/// `call TOOL ARGUMENTS` makes that call. Anything else is repeated.
fn parrot(request: &Request) -> ResponseTemplate {
    let body: Value = request.body_json().unwrap();
    let last = body["messages"].as_array().unwrap().last().unwrap()["content"].as_str().unwrap();
    let delta = match last.strip_prefix("call ").and_then(|call| call.split_once(' ')) {
        Some((name, arguments)) => {
            json!({"tool_calls": [{"index": 0, "id": "call_0", "function": {"name": name, "arguments": arguments}}]})
        }
        None => json!({"content": format!("heard: {}", last.replace('\n', ""))}),
    };
    let events = [
        json!({"choices": [{"delta": delta}]}),
        json!({"choices": [{"delta": {}, "finish_reason": "stop"}]}),
        json!({"choices": [], "usage": {"prompt_tokens": 7, "completion_tokens": 5, "total_tokens": 12}}),
    ];
    ResponseTemplate::new(200).set_body_raw(
        events.map(|event| format!("data: {event}\n\n")).concat() + "data: [DONE]\n\n",
        "text/event-stream",
    )
}

/// A stand-in for a Chat Completions server, and the lines that give it to an agent.
pub async fn parrot_model() -> (MockServer, String) {
    slow_parrot_model(Duration::ZERO).await
}

pub async fn slow_parrot_model(delay: Duration) -> (MockServer, String) {
    let (model, reply) =
        (MockServer::start().await, move |request: &Request| parrot(request).set_delay(delay));
    Mock::given(path("/v1/chat/completions")).respond_with(reply).mount(&model).await;
    let lines = format!("model = 'openai:m'\nbase_url = '{}/v1'", model.uri());
    (model, lines)
}

pub async fn is_alive(project: &Project, id: &str) -> bool {
    let state = finish(&mut project.program("ps", &["-o", "stat=", "-p", id]), "").await.out;
    !matches!(state.trim().chars().next(), None | Some('Z'))
}

/// The command in a terminal, which `script` gives it.
pub fn in_a_terminal(project: &Project, args: &str) -> Command {
    let line = format!("stty cols 200 rows 50; exec '{BINARY}' {args}");
    let mut command = match cfg!(target_os = "linux") {
        true => {
            project.program("script", &["--quiet", "--return", "--command", &line, "/dev/null"])
        }
        false => project.program("script", &["-q", "/dev/null", "sh", "-c", &line]),
    };
    command.env("TERM", "xterm");
    command
}

/// A process that is typed at, and read, as a test goes on.
pub struct Talk {
    pub child: Child,
    unread: Vec<u8>,
}

impl Talk {
    pub fn to(command: &mut Command) -> Self {
        Self { child: command.spawn().unwrap(), unread: Vec::new() }
    }

    pub async fn send(&mut self, text: &str) {
        self.child.stdin.as_mut().unwrap().write_all(text.as_bytes()).await.unwrap();
    }

    /// All that it prints, up to these words.
    pub async fn until(&mut self, words: &str) -> String {
        loop {
            let found = self.unread.windows(words.len()).position(|it| it == words.as_bytes());
            if let Some(at) = found {
                return String::from_utf8_lossy(self.unread.drain(..at + words.len()).as_slice())
                    .into();
            }
            let read = self.child.stdout.as_mut().unwrap().read_buf(&mut self.unread);
            let read = tokio::time::timeout(Duration::from_secs(60), read).await;
            assert!(
                matches!(read, Ok(Ok(1..))),
                "{words:?} is not in: {}",
                String::from_utf8_lossy(&self.unread)
            );
        }
    }
}
