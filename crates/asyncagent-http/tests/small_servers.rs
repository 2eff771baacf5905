//! The dialects that have no server to install, against small ones written from their descriptions.

mod common;

use asyncagent_asgi_local::{store::conformance::behave, *};
use asyncagent_core::{conformance::Suite, *};
use axum::{
    Json, Router,
    extract::{Path, State},
    http::StatusCode,
    routing::{get, post},
};
use common::*;
use serde_json::{Value, json};

type Reply = Result<Json<Value>, StatusCode>;

async fn engine() -> Server {
    let server = Server::start().await;
    server.register("worker", behave);
    server
}

async fn run(server: &Server, thread: &ThreadId, messages: &Value) -> RunId {
    let messages: Vec<Message> = serde_json::from_value(messages.clone()).unwrap();
    let run = NewRun::new("worker", messages).with_strategy(Strategy::Interrupt).creating_thread();
    server.create_run(thread, run).await.unwrap().id.clone()
}

async fn values(server: &Server, thread: &ThreadId) -> Value {
    let messages = server.messages(thread, 0..usize::MAX).await.unwrap();
    json!({"messages": messages.iter().map(|message| json!({"role": message.role.as_role(), "content": message.content})).collect::<Vec<_>>()})
}

/// Five routes, its own thread ids, and `cancelled`.
#[tokio::test]
async fn a_minimal_server_conforms() {
    async fn create_thread(State(server): State<Server>) -> Reply {
        Ok(Json(json!({"thread_id": server.create_thread(JsonMap::new()).await.unwrap().id})))
    }
    async fn get_thread(State(server): State<Server>, Path(thread): Path<ThreadId>) -> Reply {
        Ok(Json(json!({"values": values(&server, &thread).await})))
    }
    async fn create_run(
        State(server): State<Server>,
        Path(thread): Path<ThreadId>,
        Json(body): Json<Value>,
    ) -> Reply {
        Ok(Json(json!({"run_id": run(&server, &thread, &body["input"]["messages"]).await})))
    }
    async fn get_run(
        State(server): State<Server>,
        Path((thread, id)): Path<(ThreadId, RunId)>,
    ) -> Reply {
        let run = server.run(&thread, &id).await.or(Err(StatusCode::NOT_FOUND))?;
        Ok(Json(json!({"status": run.status, "error": run.error})))
    }
    async fn cancel(State(server): State<Server>, Path((thread, id)): Path<(ThreadId, RunId)>) {
        server.cancel_run(&thread, &id).await.unwrap();
    }
    let app = Router::new()
        .route("/threads", post(create_thread))
        .route("/threads/{t}", get(get_thread))
        .route("/threads/{t}/runs", post(create_run))
        .route("/threads/{t}/runs/{r}", get(get_run))
        .route("/threads/{t}/runs/{r}/cancel", post(cancel));
    let client = connect(&serve(app.with_state(engine().await)).await, Protocol::Langgraph);
    Suite::new(&*client, "worker").run().await;
}

#[tokio::test]
async fn beamweaver_conforms_with_bodies_that_are_strings() {
    async fn create(State(server): State<Server>, Json(body): Json<Value>) -> Reply {
        assert_eq!(body.as_object().unwrap().keys().collect::<Vec<_>>(), ["assistant_id", "input"]);
        let thread = ThreadId::from(format!("a b/{}", Uuid::new_v4()));
        run(&server, &thread, &body["input"]["messages"]).await;
        Ok(Json(json!({"task_id": thread}).to_string().into()))
    }
    async fn check(State(server): State<Server>, Path(id): Path<ThreadId>) -> Reply {
        let run =
            server.thread(&id).await.or(Err(StatusCode::NOT_FOUND))?.latest().unwrap().clone();
        let status = if run.status == Status::Success { "complete" } else { run.status.as_str() };
        Ok(Json(
            json!({"status": status, "error": run.error, "values": values(&server, &id).await})
                .to_string()
                .into(),
        ))
    }
    async fn input(
        State(server): State<Server>,
        Path(id): Path<ThreadId>,
        Json(body): Json<Value>,
    ) {
        run(&server, &id, &json!([body["message"]])).await;
    }
    async fn cancel(State(server): State<Server>, Path(id): Path<ThreadId>) {
        server.cancel_thread(&id).await.unwrap();
    }
    let app = Router::new()
        .route("/runs", post(create))
        .route("/runs/{id}", get(check))
        .route("/runs/{id}/input", post(input))
        .route("/runs/{id}/cancel", post(cancel));
    let client = connect(&serve(app.with_state(engine().await)).await, Protocol::Beamweaver);
    Suite::new(&*client, "worker").run().await;
}
