//! `chat` from a pipe, with a stand-in for a Chat Completions server.
#![cfg(unix)]

mod common;

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering},
};

use asyncagent_asgi_local::{Server, store::conformance::behave};
use axum::{
    extract::Request,
    http::StatusCode,
    middleware::{Next, from_fn},
    response::IntoResponse,
};
use common::*;
use serde_json::json;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use wiremock::MockServer;

async fn project() -> (Project, MockServer) {
    let (model, model_lines) = parrot_model().await;
    let subagents = ["echo", "gated", "asker"]
        .map(|name| format!("[subagents.{name}]\ndescription = 'd'\ngraph_id = '{name}'\n"));
    let config = format!(
        "[agents.supervisor]\n{model_lines}\nsubagents = ['echo', 'gated', 'asker']
         [agents.asker]\n{model_lines}\nask_person = true
         [agents.echo]\necho = {{ delay = '200ms' }}
         [agents.gated]\ncommand = ['sh', '-c', 'until [ -e open ]; do sleep 0.05; done; cat']\nrerun = true\n{}",
        subagents.concat()
    );
    (Project::new(config), model)
}

fn start(subagent: &str, description: &str) -> String {
    format!(
        "call start_async_task {}\n",
        json!({"subagent_type": subagent, "description": description})
    )
}

#[tokio::test]
async fn each_line_is_a_turn_and_the_end_of_input_waits_for_the_tasks() {
    let (project, model) = project().await;
    let input = format!("{}\n{}hello\n", start("echo", "first"), start("echo", "second"));
    let chat = finish(project.command(&["chat"]).env("OPENAI_API_KEY", "SECRET"), &input).await;
    assert!(chat.ok, "{}", chat.err);
    for words in ["<result>first</result>", "<result>second</result>"] {
        assert_eq!(chat.out.matches(words).count(), 1, "{}", chat.out);
    }
    assert!(
        model.received_requests().await.unwrap().iter().all(|request| !format!(
            "{:?}",
            request.headers
        )
        .contains("SECRET"))
    );
}

#[tokio::test]
async fn a_waiting_task_is_reported_and_answered_in_a_later_chat() {
    let (project, _model) = project().await;
    let first = project
        .run(
            &["chat", "--thread", "mine"],
            &start("asker", r#"call ask_person {"question": "Which?"}"#),
        )
        .await;
    assert_says(first.out.split_once("not finished").unwrap().1, "| Which?");
    let second = project.run(&["chat", "--thread", "mine"], "/tasks\n/answer the blue one\n").await;
    assert_says(&second.out, "waiting    asker");
    assert_says(&second.out, "<result>heard: the blue one</result>");
}

#[tokio::test]
async fn new_input_ends_a_wait_and_a_person_cancels_a_task() {
    let (project, _model) = project().await;
    let chat = project
        .run(
            &["chat"],
            &format!(
                "{}call wait_async_tasks {{\"timeout_seconds\": 3600}}\nhello\n/cancel\n",
                start("gated", "x")
            ),
        )
        .await;
    assert_says(&chat.out, "heard: hello");
    assert_says(&chat.out, "<status>cancelled</status>");
}

#[tokio::test]
async fn a_killed_chat_resumes_with_its_tasks_here_or_in_a_server() {
    for beside_a_server in [false, true] {
        let (project, _model) = project().await;
        let mut chat = project.command(&["chat", "--thread", "mine"]).spawn().unwrap();
        chat.stdin
            .as_mut()
            .unwrap()
            .write_all(start("gated", "survivor").as_bytes())
            .await
            .unwrap();
        let mut lines = BufReader::new(chat.stdout.take().unwrap()).lines();
        while !lines.next_line().await.unwrap().unwrap().starts_with("heard") {}
        let served = if beside_a_server { Some(project.serve().await) } else { None };
        chat.kill().await.unwrap();
        std::fs::write(project.path("open"), "").unwrap();

        match served {
            Some(Served { api, child: _alive }) => {
                eventually(async || {
                    api.get("/threads/mine")
                        .await
                        .to_string()
                        .contains("heard: Background")
                        .then_some(())
                })
                .await;
            }
            None => assert_says(
                &project.run(&["chat", "--thread", "mine"], "").await.out,
                "<result>survivor</result>",
            ),
        }
        assert_eq!(project.run(&["chat", "--thread", "mine"], "").await.out, "");
    }
}

#[tokio::test]
async fn a_model_alone_needs_no_file() {
    let chat = Project::empty()
        .run(&["chat", "--model", "ollama:any", "--store", "memory"], "/tasks\n")
        .await;
    assert_eq!((chat.ok, chat.out.as_str()), (true, "  No tasks yet.\n"));
}

#[tokio::test]
async fn a_cancel_that_was_unconfirmed_is_sent_again_at_the_next_start() {
    let ((_model, model_lines), server) = (parrot_model().await, Server::start().await);
    server.register("worker", behave);
    let refuses = Arc::new(AtomicBool::new(true));
    let gate = refuses.clone();
    let routes = asyncagent_server::Api::new(server.clone()).router().layer(from_fn(
        move |request: Request, next: Next| {
            let is_refused =
                gate.load(Ordering::SeqCst) && request.uri().path().ends_with("/cancel");
            async move {
                if is_refused {
                    StatusCode::INTERNAL_SERVER_ERROR.into_response()
                } else {
                    next.run(request).await
                }
            }
        },
    ));
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let project = Project::new(format!(
        "[agents.supervisor]\n{model_lines}\nsubagents = ['far']\n[subagents.far]\ndescription = 'd'\ngraph_id = 'worker'\nurl = 'http://{}'",
        listener.local_addr().unwrap()
    ));
    tokio::spawn(axum::serve(listener, routes).into_future());

    let mut chat = project.command(&["chat", "--thread", "mine"]).spawn().unwrap();
    chat.stdin
        .as_mut()
        .unwrap()
        .write_all((start("far", "sleep: 600") + "/cancel\n").as_bytes())
        .await
        .unwrap();
    let mut complaints = BufReader::new(chat.stderr.take().unwrap()).lines();
    while !complaints.next_line().await.unwrap().unwrap().contains("unconfirmed") {}
    chat.kill().await.unwrap();
    refuses.store(false, Ordering::SeqCst);
    assert_says(
        &project.run(&["chat", "--thread", "mine"], "").await.out,
        "<status>cancelled</status>",
    );
}

#[tokio::test]
async fn a_conversation_is_found_by_list_by_the_start_of_its_id_and_as_the_last() {
    let (project, _model) = project().await;
    let first = project.run(&["chat"], &start("echo", "kept")).await;
    let id = first.err.trim().rsplit(' ').next().unwrap();
    let listed = project.run(&["chat", "--list"], "").await.out;
    assert!(listed.starts_with(id) && listed.lines().count() == 1, "{listed}");
    for args in [&["chat", "--thread", &id[..13]][..], &["chat", "--continue"]] {
        let again = project.run(args, "/tasks\n").await;
        assert!(
            again.out.contains("echo: kept") && !again.err.contains("new one"),
            "{}",
            again.err
        );
    }
    assert_says(&project.run(&["chat", "--thread", "beef"], "").await.err, "this is a new one");
}

#[tokio::test]
async fn beside_a_server_closing_the_terminal_ends_nothing() {
    let (project, _model) = project().await;
    let config = std::fs::read_to_string(project.path("asyncagent.toml")).unwrap();
    std::fs::write(project.path("asyncagent.toml"), config.replace("rerun = true", "")).unwrap();
    let _served = project.serve().await;
    let mut chat = Talk::to(&mut project.command(&["chat"]));
    chat.send(&start("gated", "survived")).await;
    chat.until("heard: ").await;
    chat.child.kill().await.unwrap();
    std::fs::write(project.path("open"), "").unwrap();
    assert_says(&project.run(&["chat", "--continue"], "/result\n").await.out, "\nsurvived\n");
}

#[tokio::test]
async fn a_terminal_follows_and_steers_keeps_history_and_says_what_leaving_stops() {
    let (project, _model) = project().await;
    let mut chat = Talk::to(&mut in_a_terminal(&project, "chat"));
    for (typed, shown) in [
        ("", "> "),
        ("two\\\r", "\n"),
        ("lines\r", "heard: twolines"),
        (&start("gated", "slow job").replace('\n', "\r"), "don't poll"),
        ("/follow\r", "  | > slow job"),
        ("/steer faster\r", "can't be steered"),
        ("/quit\r", "Leaving stops the tasks that run in this terminal (1)"),
        ("/quit\r", "To resume this conversation"),
    ] {
        chat.send(typed).await;
        chat.until(shown).await;
    }
    let mut chat = Talk::to(&mut in_a_terminal(&project, "chat"));
    chat.until("> ").await;
    chat.send("\x1b[A").await;
    chat.until("/steer faster").await;
}
