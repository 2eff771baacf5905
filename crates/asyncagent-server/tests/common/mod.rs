#![allow(dead_code, reason = "each test file uses its own part")]

use asyncagent_asgi_local::{Server, store::conformance::behave};
use asyncagent_http::Webhooks;
use asyncagent_server::Api;
use axum::Router;
use reqwest::RequestBuilder;
use serde_json::{Value, json};

pub struct Served {
    pub server: Server,
    pub url: String,
    pub http: reqwest::Client,
}

pub async fn serve_as(app: impl FnOnce(Api) -> Router) -> Served {
    let server = Server::builder().webhooks(Webhooks::default()).start().await.unwrap();
    server.register("worker", behave);
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    tokio::spawn(axum::serve(listener, app(Api::new(server.clone()))).into_future());
    Served { server, url, http: reqwest::Client::new() }
}

pub async fn serve() -> Served {
    serve_as(Api::router).await
}

pub fn say(text: &str) -> Value {
    json!({"assistant_id": "worker", "input": {"messages": [{"role": "user", "content": text}]}})
}

pub fn with(mut body: Value, more: Value) -> Value {
    body.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    body
}

pub async fn reply(request: RequestBuilder) -> (u16, Value) {
    let response = request.send().await.unwrap();
    (response.status().as_u16(), response.json().await.unwrap_or_default())
}

impl Served {
    pub fn get(&self, path: &str) -> RequestBuilder {
        self.http.get(format!("{}{path}", self.url))
    }

    pub fn post(&self, path: &str, body: Value) -> RequestBuilder {
        self.http.post(format!("{}{path}", self.url)).json(&body)
    }

    /// The path of a new thread.
    pub async fn thread(&self) -> String {
        format!(
            "/threads/{}",
            reply(self.post("/threads", json!({}))).await.1["thread_id"].as_str().unwrap()
        )
    }

    /// The path of a new run.
    pub async fn run(&self, thread: &str, body: Value) -> String {
        let (status, run) = reply(self.post(&format!("{thread}/runs"), body)).await;
        assert_eq!(status, 200, "{run}");
        format!("{thread}/runs/{}", run["run_id"].as_str().unwrap())
    }
}
