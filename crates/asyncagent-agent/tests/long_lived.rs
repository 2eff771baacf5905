//! Agents that have been at work for long load only what they need, and lose nothing by it.

use std::{sync::Arc, time::Duration};

use asyncagent_agent::*;
use asyncagent_asgi_local::{store::conformance::behave, *};
use asyncagent_core::*;
use asyncagent_middleware::{Middleware, NewTask, is_notice};
use serde_json::{Value, json};

async fn finish(server: &Server, run: NewRun) -> Arc<Run> {
    let run = server.create_run(&"t".into(), run.creating_thread()).await.unwrap();
    let run = server.join(&run.thread_id, &run.id).await.unwrap();
    tokio::time::sleep(Duration::from_secs(5)).await;
    run
}

/// Has the model make these calls, and returns their results.
async fn call(server: &Server, calls: Vec<(&str, Value)>) -> Vec<Value> {
    let run = finish(server, NewRun::new("boss", [Message::human(json!(calls).to_string())])).await;
    let messages = server.messages(&run.thread_id, run.messages.clone().unwrap()).await.unwrap();
    let results = messages.iter().filter(|message| message.role == Role::Tool);
    results
        .map(|result| serde_json::from_str(&result.text()).unwrap_or_else(|_| panic!("{result:?}")))
        .collect()
}

fn on_worker(server: &Server) -> Middleware {
    server.register("worker", behave);
    Middleware::builder()
        .subagent(AsyncSubAgent::new("worker", "Works.", "worker"))
        .local(server.client())
        .build()
        .unwrap()
}

#[tokio::test(start_paused = true)]
async fn closed_tasks_are_put_away_and_can_still_be_listed_checked_and_updated() {
    let server = Server::start().await;
    let model = ScriptedModel::from_fn(|messages| {
        let calls: Vec<(String, Value)> =
            serde_json::from_str(&messages.last().unwrap().text()).unwrap_or_default();
        calls.into_iter().fold(Message::ai("ok"), |reply, (name, args)| reply.with_call(name, args))
    });
    let subagents = on_worker(&server);
    server
        .register("boss", Agent::new(model).with_subagents(subagents).with_compaction_at(u64::MAX));
    let start = |text: &str| ("start_async_task", json!({"description": text}));
    let first = call(&server, vec![start("the first")]).await[0]["task_id"].clone();
    for text in ["hi", "hi", "fail: no"] {
        call(&server, vec![start(text); 120]).await;
    }
    let thread = server.thread(&"t".into()).await.unwrap();
    assert_eq!(server.unshelved_state(&thread).await.unwrap(), JsonMap::new());
    assert_eq!(server.state(&thread).await.unwrap()["async_tasks"].as_object().unwrap().len(), 361);

    let list = |filter: &str| ("list_async_tasks", json!({"status_filter": filter}));
    let shouted = json!({"task_id": first.as_str().unwrap().to_uppercase()});
    let replies =
        call(&server, vec![("check_async_task", shouted), list("all"), list("success")]).await;
    assert_eq!(replies[0]["result"], "the first");
    assert_eq!(
        (&replies[1]["total"], &replies[1]["left_out"]),
        (&json!(361), &json!({"error": 20, "success": 241}))
    );
    assert_eq!(
        (&replies[2]["total"], &replies[2]["left_out"]),
        (&json!(241), &json!({"success": 141}))
    );

    call(&server, vec![("update_async_task", json!({"task_id": first, "message": "again"}))]).await;
    assert_eq!(call(&server, vec![list("all")]).await[0]["total"], 361);
    let history = server.messages(&thread.id, 0..usize::MAX).await.unwrap();
    let told: String = history.iter().filter(|it| is_notice(it)).map(Message::text).collect();
    assert_eq!(
        (told.matches("<status>").count(), told.matches("the first | again").count()),
        (362, 1)
    );
}

#[tokio::test(start_paused = true)]
async fn a_run_loads_from_its_last_summary_and_keeps_its_task_and_its_count_of_steps() {
    let (server, (sender, mut seen)) =
        (Server::start().await, tokio::sync::mpsc::unbounded_channel());
    let model = ScriptedModel::from_fn(|messages| match messages[0].text().starts_with('{') {
        true => Message::ai("a summary"),
        false => Message::ai("").with_call("read", json!({})),
    });
    let tool =
        FnTool::new("read", "Reads.", json!({"type": "object"}), move |_, run: RunContext| {
            sender.send((run.text(), run.messages().len())).unwrap();
            async { Ok("word ".repeat(400)) }
        });
    server.register(
        "reader",
        Agent::new(model)
            .with_tool(tool.needing_approval())
            .with_compaction_at(3_000)
            .with_max_steps(40),
    );
    let mut run = finish(&server, NewRun::new("reader", [Message::human("the task")])).await;
    while run.status == Status::Waiting {
        run = finish(&server, NewRun::answering("reader", "yes")).await;
    }
    assert!(run.error.as_ref().unwrap().contains("`max_steps` of 40"));
    let seen: Vec<_> = std::iter::from_fn(|| seen.try_recv().ok()).collect();
    assert_eq!(seen.len(), 40);
    assert!(seen.iter().all(|(text, loaded)| text == "the task" && *loaded < 20), "{seen:?}");
}

#[tokio::test(start_paused = true)]
async fn a_record_stays_small_through_hundreds_of_answers_and_updates() {
    let server = Server::start().await;
    let (subagents, mut conversation) =
        (on_worker(&server), asyncagent_middleware::Conversation::new("c"));
    server.register("worker", |run: RunContext| async move {
        (0..100).try_for_each(|n| {
            run.ask(n)
                .map(drop)
                .or_else(|asked| if run.text() == "ask" { Err(asked) } else { Ok(()) })
        })?;
        Ok(run.text())
    });
    let id = subagents
        .manage(&mut conversation)
        .start(NewTask::new("worker", "ask"))
        .await
        .unwrap()
        .id()
        .to_string();
    let update =
        |n: usize| asyncagent_middleware::Instruction::new(n.to_string()).with_key(n.to_string());
    for n in 0..200 {
        subagents.wake(&conversation).await;
        conversation.apply(subagents.notices(&conversation).await);
        let tasks = subagents.manage(&mut conversation);
        match tasks.check(&id).await.unwrap().question() {
            Some(question) => tasks.answer(&id, &question.id, n).await.unwrap(),
            None => tasks.update(&id, update(n)).await.unwrap(),
        };
    }
    let tasks = subagents.manage(&mut conversation);
    assert!(tasks.update(&id, update(100)).await.unwrap().record.runs().len() <= 34);
    assert_eq!(tasks.result(&id).await.unwrap().text(), "199", "a forgotten key is still spent");
    drop(tasks);
    conversation.apply(subagents.notices(&conversation).await);
    assert_eq!(
        conversation.messages.iter().map(|it| it.text().matches("<status>").count()).sum::<usize>(),
        201
    );
}

#[tokio::test(start_paused = true)]
async fn a_graph_that_wraps_an_agent_keeps_its_own_answer() {
    let server = Server::start().await;
    let write = || Message::ai("").with_call("write", json!({}));
    let tool =
        FnTool::new("write", "Writes.", json!({"type": "object"}), |_, _| async { Ok("Written.") });
    let agent = Arc::new(
        Agent::new(ScriptedModel::new([write(), write(), Message::ai("Done.")]))
            .with_tool(tool.needing_approval()),
    );
    server.register("wrapper", move |run: RunContext| {
        let agent = agent.clone();
        async move {
            run.ask("Begin?")?;
            agent.run(run).await
        }
    });
    let mut run = finish(&server, NewRun::new("wrapper", [Message::human("go")])).await;
    for question in ["Begin?", "Allow `write`", "Allow `write`"] {
        assert!(run.open_question().unwrap().text().starts_with(question));
        run = finish(&server, NewRun::answering("wrapper", "yes")).await;
    }
    assert_eq!(run.status, Status::Success);
}
