#![allow(dead_code, reason = "each test file uses its own part")]

use std::sync::Arc;

use asyncagent_core::*;
use asyncagent_http::Clients;
use axum::Router;

pub fn spec(url: &str, protocol: Protocol) -> AsyncSubAgent {
    AsyncSubAgent::new("worker", "Works.", "worker").with_url(url).with_protocol(protocol)
}

pub fn connect(url: &str, protocol: Protocol) -> Arc<dyn Client> {
    Clients::default().connect(&spec(url, protocol)).unwrap()
}

pub fn request(text: &str) -> RunRequest {
    RunRequest::new("worker", vec![Message::human(text)])
}

pub async fn serve(app: Router) -> String {
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    tokio::spawn(axum::serve(listener, app).into_future());
    url
}

pub async fn outcome(client: &dyn Client, task: &TaskRef) -> Observation {
    loop {
        let seen = client.check(task).await.unwrap();
        if !seen.status.is_working() {
            return seen;
        }
        tokio::time::sleep(std::time::Duration::from_millis(50)).await;
    }
}
