use std::{sync::Arc, time::Duration};

use asyncagent_asgi_local::{NewRun, Run, Server};
use asyncagent_core::{Message, ThreadId};

pub fn say(graph: &str, text: &str) -> NewRun {
    NewRun::new(graph, [Message::human(text)]).creating_thread()
}

pub async fn start(server: &Server, run: NewRun) -> Arc<Run> {
    server.create_run(&ThreadId::generate(), run).await.unwrap()
}

pub async fn ended(server: &Server, run: &Run) -> Arc<Run> {
    server.join(&run.thread_id, &run.id).await.unwrap()
}

pub async fn texts(server: &Server, run: &Run) -> Vec<String> {
    let messages = server.messages(&run.thread_id, 0..usize::MAX).await.unwrap();
    messages.iter().map(|message| message.text().into_owned()).collect()
}

/// Moves the paused clock on, letting everything that is due happen.
pub async fn pass(seconds: u64) {
    tokio::time::sleep(Duration::from_secs(seconds)).await;
}
