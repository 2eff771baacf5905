//! The real binary with few open files, and more work than that.
#![cfg(unix)]

mod common;

use common::*;
use futures::future::join_all;
use serde_json::json;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};

/// With at most 256 open files, and its log in the file `log`.
async fn serve(project: &Project) -> Served {
    let script = "ulimit -n 256; exec \"$0\" serve --listen 127.0.0.1:0 2> log";
    Served::start(&mut project.program("sh", &["-c", script, BINARY])).await
}

fn log(project: &Project) -> String {
    std::fs::read_to_string(project.path("log")).unwrap()
}

async fn connect(api: &Api, sent: &str) -> TcpStream {
    let mut stream = TcpStream::connect(api.url.trim_start_matches("http://")).await.unwrap();
    stream.write_all(sent.as_bytes()).await.unwrap();
    stream
}

#[tokio::test]
async fn connections_that_never_finish_a_request_make_way() {
    let project = Project::new("[agents.echo]\necho = {}");
    let served = serve(&project).await;
    let starts =
        ["", "GET /ok HTTP/1.1\r\nHo", "POST /threads HTTP/1.1\r\ncontent-length: 9\r\n\r\n{"];
    let mut stalled = Vec::new();
    for start in starts.iter().cycle().take(300) {
        stalled.push(connect(&served.api, start).await);
    }
    assert_eq!(served.api.outcome(&served.api.start("echo", "hi").await).await, "hi");
    for stream in &mut stalled[..3] {
        assert!(
            matches!(stream.read(&mut [0]).await, Ok(0) | Err(_)),
            "it is closed with no reply"
        );
    }
    assert_says(&log(&project), "open files have run short");
}

#[tokio::test]
async fn streams_past_the_limit_are_refused_and_the_rest_can_be_served() {
    let project = Project::new("[agents.parked]\necho = { delay = '1h' }");
    let served = serve(&project).await;
    let (run, mut streams) = (served.api.start("parked", "hi").await, Vec::new());
    for _ in 0..300 {
        let mut stream = connect(&served.api, &format!("GET {run}/stream HTTP/1.1\r\n\r\n")).await;
        let mut status = [0; 12];
        stream.read_exact(&mut status).await.unwrap();
        match &status[9..] {
            b"200" => streams.push(stream),
            _ => {
                let mut refusal = String::new();
                stream.read_to_string(&mut refusal).await.unwrap();
                assert_says(&refusal, "the limit of 84 open streams");
            }
        }
    }
    assert_eq!(streams.len(), 84);
    served.api.get("/ok").await;
    served.api.try_post(&format!("{run}/cancel?wait=1"), &json!({})).await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn agents_and_commands_wait_for_open_files() {
    let (_model, lines) = slow_parrot_model(std::time::Duration::from_secs(1)).await;
    let project = Project::new(format!(
        "[agents.model]\n{lines}\nretry_for = '0s'\n[agents.command]\ncommand = ['sh', '-c', 'sleep 0.3; cat']\nmax_concurrent = 500"
    ));
    let (served, mut runs) = (serve(&project).await, Vec::new());
    for graph in ["model"; 300].into_iter().chain(["command"; 40]) {
        runs.push(served.api.start(graph, "hi").await);
    }
    for run in runs {
        let outcome = served.api.outcome(&run).await;
        assert!(["heard: hi", "hi"].contains(&&*outcome), "{outcome}");
    }
    assert_says(&log(&project), "open files have run short, so work waits");
}

#[tokio::test(flavor = "multi_thread")]
async fn what_would_fill_the_memory_is_refused_by_name() {
    let project = Project::new("[agents.echo]\necho = {}");
    let (served, http) = (project.serve().await, reqwest::Client::new());
    let objects = |count| format!("{{\"a\":[{}{{}}]}}", "{\"a\":1},".repeat(count));
    let post = async |field: &str, value: &str| {
        let body = format!("{{\"assistant_id\":\"echo\",\"input\":\"hi\",\"{field}\":{value}}}");
        let reply = http.post(format!("{}/runs", served.api.url)).body(body).send().await.unwrap();
        (reply.status().as_u16(), reply.text().await.unwrap())
    };
    for (field, count, words) in [
        ("thread_metadata", 25_000, "the metadata is larger than the limit"),
        ("metadata", 25_000, "the metadata is larger than the limit"),
        ("context", 25_000, "the run context is larger than the limit"),
    ] {
        let (status, text) = post(field, &objects(count)).await;
        assert_eq!(status, 413);
        assert_says(&text, words);
    }
    let huge = objects(2_000_000);
    for (status, text) in join_all((0..8).map(|_| post("context", &huge))).await {
        assert_says(
            &text,
            if status == 429 { "requests in flight" } else { "more JSON values than the limit" },
        );
    }
    assert_eq!(post("context", &json!({"text": "x".repeat(3 << 20)}).to_string()).await.0, 200);
}
