//! A web service for many users, which misses no outcome across a crash.
//!
//! `cargo run --example service FOLDER`, then post text to `/chat/ID`, and get `/chat/ID` later.

use std::{collections::HashMap, error::Error, fs, io, path::PathBuf, sync::Arc, time::Duration};

use asyncagent_middleware::{
    AsyncSubAgent, Conversation, Message, Middleware,
    core::Role,
    is_notice,
    local::{RunContext, Server},
};
use asyncagent_store::SqliteStore;
use axum::{
    Json, Router,
    extract::{Path, State},
    http::StatusCode,
    routing::get,
};
use futures::StreamExt;
use serde_json::{Value, json};
use tokio::sync::Mutex;

struct Service {
    subagents: Middleware,
    folder: PathBuf,
    turns: Mutex<HashMap<String, Arc<Mutex<()>>>>,
}

impl Service {
    /// Takes a turn for each conversation with news, from the saved ones on.
    async fn follow_news(self: Arc<Self>, saved: Vec<Conversation>) {
        let mut news = self.subagents.news(saved);
        while let Some(id) = news.next().await {
            tokio::spawn(self.clone().turn(id.to_string(), None));
        }
    }

    async fn turn(self: Arc<Self>, id: String, input: Option<Message>) -> io::Result<()> {
        let lock = self.turns.lock().await.entry(id.clone()).or_default().clone();
        let _one_at_a_time = lock.lock().await;
        let (subagents, mut conversation) = (&self.subagents, self.load(&id)?);
        // First, for a conversation that was saved in the middle of its calls.
        conversation.apply(subagents.run_tools(&conversation).await);
        input.into_iter().for_each(|input| conversation.push(input));
        loop {
            conversation.apply(subagents.notices(&conversation).await);
            self.save(&conversation)?;
            if conversation.messages.last().is_none_or(|last| last.role == Role::Ai) {
                return Ok(());
            }
            conversation.push(model(&conversation.messages));
            self.save(&conversation)?;
            conversation.apply(subagents.run_tools(&conversation).await);
        }
    }
}

/// Your database.
impl Service {
    fn file(&self, id: &str) -> PathBuf {
        let name: String = id.bytes().map(|byte| format!("{byte:02x}")).collect();
        self.folder.join(name + ".json")
    }

    fn load(&self, id: &str) -> io::Result<Conversation> {
        match fs::read(self.file(id)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Conversation::new(id)),
            saved => Ok(serde_json::from_slice(&saved?)?),
        }
    }

    fn load_all(&self) -> io::Result<Vec<Conversation>> {
        let files = fs::read_dir(&self.folder)?.flatten().map(|entry| entry.path());
        let files = files.filter(|file| file.extension().is_some_and(|kind| kind == "json"));
        files.map(|file| Ok(serde_json::from_slice(&fs::read(file)?)?)).collect()
    }

    fn save(&self, conversation: &Conversation) -> io::Result<()> {
        let file = self.file(conversation.id.as_str());
        fs::write(file.with_extension("new"), serde_json::to_vec(conversation)?)?;
        fs::rename(file.with_extension("new"), file)
    }
}

/// Your call to a provider, with `subagents.tools()` and `subagents.guidance()`.
fn model(messages: &[Message]) -> Message {
    match messages.last() {
        Some(last) if is_notice(last) => Message::ai("The notes have come."),
        Some(last) if last.role == Role::Human => {
            Message::ai("").with_call("start_async_task", json!({"description": last.text()}))
        }
        _ => Message::ai("I'm on it."),
    }
}

type Reply = Result<Json<Vec<Value>>, StatusCode>;

async fn say(State(service): State<Arc<Service>>, Path(id): Path<String>, text: String) -> Reply {
    // Spawned, so that a caller who hangs up doesn't cut the turn off.
    match tokio::spawn(service.clone().turn(id.clone(), Some(Message::human(text)))).await {
        Ok(Ok(())) => history(State(service), Path(id)).await,
        _ => Err(StatusCode::INTERNAL_SERVER_ERROR),
    }
}

async fn history(State(service): State<Arc<Service>>, Path(id): Path<String>) -> Reply {
    let conversation = service.load(&id).map_err(|_| StatusCode::INTERNAL_SERVER_ERROR)?;
    Ok(Json(conversation.messages.iter().map(Message::to_openai).collect()))
}

/// Serves until it is killed.
#[tokio::main]
pub async fn main() -> Result<(), Box<dyn Error>> {
    let folder = PathBuf::from(std::env::args_os().nth(1).ok_or("give a folder for the data")?);
    fs::create_dir_all(&folder)?;
    let server =
        Server::builder().store(SqliteStore::open(folder.join("tasks.db")).await?).start().await?;
    server.register("research", |run: RunContext| async move {
        tokio::time::sleep(Duration::from_millis(300)).await;
        Ok(format!("Notes on {}", run.text()))
    });
    let researcher = AsyncSubAgent::new("researcher", "Digs through sources.", "research");
    let subagents = Middleware::builder().subagent(researcher).local(server.client()).build()?;

    let service = Arc::new(Service { subagents, folder, turns: Mutex::default() });
    tokio::spawn(service.clone().follow_news(service.load_all()?));
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await?;
    println!("http://{}", listener.local_addr()?);
    let routes = Router::new().route("/chat/{id}", get(history).post(say));
    Ok(axum::serve(listener, routes.with_state(service)).await?)
}
