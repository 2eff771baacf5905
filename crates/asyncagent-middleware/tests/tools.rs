//! The tools on in-process subagents, on paused time.

mod common;

use std::{sync::Arc, time::Duration};

use asyncagent_middleware::{core::*, local::*, *};
use common::*;
use serde_json::{Value, json};

#[tokio::test(start_paused = true)]
async fn a_task_is_started_steered_checked_and_updated_after_its_end() {
    let server = server().await;
    let mut host = Host::new(&server, worker());
    let id = host.start("sleep: 60").await;
    let about = TaskMetadata::of(host.conversation.messages.last().unwrap()).remove(0);
    assert_eq!(
        (about.thread_id.as_str(), &*about.subagent, about.status),
        (&*id, "worker", Status::Running)
    );
    let found = server.search(&ThreadQuery::children_of(&"parent".into())).await.unwrap();
    assert_eq!(
        (found[0].id.as_str(), &found[0].metadata["subagent_name"]),
        (&*id, &json!("worker"))
    );

    assert_eq!(host.update(&id, "hurry").await["task_id"], id);
    pass(1).await;
    assert_eq!(host.on("check", &id).await["result"], "sleep: 60 | hurry");
    host.update(&id, "again").await;
    assert_eq!(host.wait(&id).await["result"], "sleep: 60 | hurry | again");
    assert_eq!(host.drain().await, "");
}

#[tokio::test(start_paused = true)]
async fn a_queued_update_is_pending_and_both_outcomes_arrive() {
    let mut host =
        Host::new(&server().await, worker().with_update_strategy(UpdateStrategy::Enqueue));
    let id = host.start("sleep: 5").await;
    assert_eq!(host.update(&id, "next").await["status"], "pending");
    assert_eq!(host.on("check", &id).await["status"], "pending");
    let notices = host.drain().await;
    assert_says(&notices, "<result>sleep: 5</result>");
    assert_says(&notices, "<result>sleep: 5 | next</result>");

    let first_run = host.conversation.tasks.get(&id).unwrap().runs()[0].run_id.clone();
    assert_eq!(
        host.call("check", json!({"task_id": id, "run_id": first_run})).await["result"],
        "sleep: 5"
    );
}

#[tokio::test(start_paused = true)]
async fn mistakes_get_an_answer_that_says_what_to_do() {
    let other = AsyncSubAgent::new("ghost", "Isn't registered.", "ghost");
    let mut host =
        Host::of(Middleware::builder().subagents([worker(), other]).local(server().await.client()));
    for (tool, args, words) in [
        ("start", json!({"description": "x"}), "Choose one of: worker, ghost"),
        ("start", json!({"description": "x", "subagent_type": "nobody"}), "no subagent `nobody`"),
        ("start", json!({"description": "x", "subagent_type": "ghost"}), "the graphs are: worker"),
        ("start", json!({"description": " "}), "`description` is required"),
        ("start", json!({"description": 7}), "must be a string"),
        ("start", json!("{\"description\": "), "aren't valid JSON"),
        ("check", json!([]), "must be a JSON object"),
        ("check", json!({"task_id": "nope"}), "no task `nope`"),
        ("cancel", Value::Null, "`task_id` is required"),
        ("list", json!({"status_filter": "busy"}), "one of: pending"),
        ("wait", json!({"until": "some"}), "one of: all, any"),
        ("wait", json!({"timeout_seconds": -1}), "0 or more"),
    ] {
        assert_says(host.call(tool, args).await.as_str().unwrap(), words);
    }
    assert!(host.conversation.tasks.is_empty());
}

#[tokio::test(start_paused = true)]
async fn small_slips_are_understood() {
    let mut host = Host::new(&server().await, worker());
    let reply =
        host.call("start", json!(r#"{"description": "hi", "subagent_name": " Worker "}"#)).await;
    let id = format!(" {}\n", reply["task_id"].as_str().unwrap().to_uppercase());
    assert_eq!(
        host.call("wait", json!({"task_ids": id, "until": "ANY", "timeout_seconds": "1e99"})).await
            ["tasks"][0]["result"],
        "hi"
    );
    assert_eq!(host.call("check", json!({"task_id": id, "offset": null})).await["result"], "hi");
    assert_eq!(host.call("list", json!({"status_filter": "COMPLETED"})).await["total"], 1);
}

#[tokio::test(start_paused = true)]
async fn the_job_vocabulary_renames_tools_argument_and_state() {
    let mut host = Host::of(
        Middleware::builder()
            .subagent(worker())
            .local(server().await.client())
            .names(Names::jobs()),
    );
    assert_eq!(host.subagents.tools()[1].parameters["required"], json!(["job_id"]));
    host.conversation
        .push(Message::ai("").with_call("launch_async_subagent", json!({"description": "hi"})));
    let id = host.run_tools().await[0]["job_id"].take();
    let saved = json!(host.conversation);
    assert_eq!(saved["async_subagent_jobs"][id.as_str().unwrap()]["description"], "hi");
    assert_eq!(json!(serde_json::from_value::<Conversation>(saved.clone()).unwrap()), saved);
}

#[tokio::test]
async fn schemas_and_guidance_stay_small() {
    let subagents = Host::new(&server().await, worker()).subagents;
    let size = json!(subagents.tools()).to_string().len() + subagents.guidance().len();
    assert!(size < 3_000, "{size}");
    assert_eq!(subagents.tools()[0].parameters["required"], json!(["description"]));
}

#[tokio::test]
async fn a_spec_that_cannot_work_here_is_refused() {
    let error = Middleware::builder().subagent(worker()).build().err().unwrap();
    assert_says(error, ".local(server.client())");
    let hooked = Middleware::builder().subagent(worker().with_webhook("https://example.com"));
    assert_says(hooked.local(server().await.client()).build().err().unwrap(), "field `webhook`");
}

#[tokio::test(start_paused = true)]
async fn a_fork_is_the_supervisors_history_unchanged_and_then_valid() {
    let server = server().await;
    let mut host = Host::new(&server, worker().with_mode(Mode::Fork));
    host.conversation.push(Message::human("background"));
    host.decide(&[("start", json!({"description": "one"})), ("list", json!({}))]);
    let before = host.conversation.messages.clone();
    let id = host.run_tools().await[0]["task_id"].take();

    let forked = server.messages(&id.as_str().unwrap().into(), 0..5).await.unwrap();
    assert_eq!(forked[..2], before);
    assert_eq!(mend(forked.clone(), Unanswered::Interrupted), forked);
    assert_eq!(forked[4], Message::human("one"));
}

#[tokio::test(start_paused = true)]
async fn each_conversation_has_its_own_context_and_its_own_tasks() {
    let server = Server::start().await;
    server.register("worker", |run: RunContext| async move {
        Ok(format!(
            "{} {}",
            run.context()["user"],
            run.trace().get("traceparent").unwrap_or_default()
        ))
    });
    let mut ann = Host::new(&server, worker());
    let mut bob =
        Host { subagents: ann.subagents.clone(), conversation: Conversation::new("parent") };
    let act_as = |host: &mut Host, user: u8| {
        host.conversation.context = Arc::new(JsonMap::from_iter([("user".into(), user.into())]));
        host.conversation.trace =
            TraceHeaders::pick([("Traceparent", &*format!("t{user}")), ("cookie", "no")]);
    };
    act_as(&mut ann, 1);
    act_as(&mut bob, 2);
    let (hers, his) = tokio::join!(ann.start("x"), bob.start("x"));
    assert_eq!(
        [&ann.wait(&hers).await["result"], &bob.wait(&his).await["result"]],
        ["1 t1", "2 t2"]
    );
    act_as(&mut ann, 3);
    ann.update(&hers, "more").await;
    assert_eq!(ann.wait(&hers).await["result"], "3 t3");
    for tool in ["check", "update", "cancel"] {
        assert_says(bob.call(tool, json!({"task_id": hers, "message": "x"})).await, "no task");
    }
}

#[tokio::test(start_paused = true)]
async fn a_wait_reports_each_task_and_cancels_none() {
    let mut host = Host::new(&server().await, worker());
    for description in ["fine", "fail: no paper", "sleep: 600"] {
        host.start(description).await;
        tokio::time::advance(Duration::from_millis(1)).await;
    }
    let began = tokio::time::Instant::now();
    let reply = host.call("wait", json!({"timeout_seconds": 2})).await;
    assert_eq!(began.elapsed().as_secs(), 2);
    let tasks = &reply["tasks"];
    assert_eq!(
        [&tasks[0]["result"], &tasks[1]["error"], &tasks[2]["status"]],
        ["fine", "no paper", "running"]
    );
    assert_says(&reply["note"], "1 still running");

    let quick = host.start("sleep: 5").await;
    let reply = host.call("wait", json!({"until": "any"})).await;
    assert_eq!([&reply["tasks"][1]["task_id"], &reply["tasks"][1]["status"]], [&*quick, "success"]);
    assert_eq!(host.drain().await.matches("<result>").count(), 1);
}

#[tokio::test(start_paused = true)]
async fn a_check_shows_progress_without_disturbing_the_task() {
    let server = Server::start().await;
    server.register("worker", |run: RunContext| async move {
        for step in 1..=5 {
            run.save(Step::from("…").with_activity(format!("step {step} of 5"))).await?;
            pass(10).await;
        }
        Ok(Message::ai("done").with_usage(Usage::new(3, 4)))
    });
    let mut host = Host::new(&server, worker());
    let id = host.start("go").await;
    pass(24).await;
    let reply = host.on("check", &id).await;
    assert_eq!(
        reply,
        json!({"task_id": id, "subagent": "worker", "status": "running", "activity": "step 3 of 5", "steps": 3,
               "elapsed_seconds": 24.0, "seconds_since_activity": 4.0})
    );
    let reply = host.wait(&id).await;
    assert_eq!(
        (&reply["duration_seconds"], &reply["usage"]["total_tokens"]),
        (&json!(50.0), &json!(7))
    );
}

#[tokio::test(start_paused = true)]
async fn long_results_are_previewed_within_bounds_and_read_whole_in_pages() {
    let (server, text) = (Server::start().await, "é世🦀<".repeat(100_000));
    let result =
        Content::with_attachments(text.clone(), vec![json!({"type": "image", "base64": "AA=="})]);
    server.register("worker", move |_: RunContext| {
        std::future::ready(Ok(Message::ai(result.clone())))
    });
    let mut host = Host::new(&server, worker());
    let id =
        host.turn(&vec![("start", json!({"description": "go"})); 10]).await[0]["task_id"].take();
    pass(1).await;
    let notice = host.notices().await;
    assert!(notice.chars().count() < 100_000);
    assert_eq!(notice.matches("The rest is cut").count(), 10);
    assert_eq!(host.conversation.messages.last().unwrap().content.attachments().count(), 10);

    let (mut read, mut offset) = (String::new(), json!(0));
    while !offset.is_null() {
        let mut page = host.call("check", json!({"task_id": id, "offset": offset})).await;
        assert!(page["result"].as_str().unwrap().chars().count() <= 24_000);
        read += page["result"].as_str().unwrap();
        offset = page["next_offset"].take();
    }
    assert_eq!(read, text);
}

#[tokio::test(start_paused = true)]
async fn a_list_is_refreshed_bounded_and_uses_up_no_outcome() {
    let mut host = Host::new(&server().await, worker());
    host.start("sleep: 600").await;
    host.turn(&vec![("start", json!({"description": "quick"})); 110]).await;
    pass(1).await;
    let all = host.call("list", json!({})).await;
    assert_eq!(
        (&all["total"], &all["left_out"], &all["tasks"][0]["status"]),
        (&json!(111), &json!({"success": 11}), &json!("running"))
    );
    assert_eq!(host.call("list", json!({"status_filter": "running"})).await["total"], 1);
    assert_eq!(host.notices().await.matches("<result>quick</result>").count(), 110);
}

#[tokio::test(start_paused = true)]
async fn max_running_counts_one_turns_launches_and_only_live_tasks() {
    let mut host = Host::new(&server().await, worker().with_max_running(2));
    let replies = host.turn(&vec![("start", json!({"description": "sleep: 5"})); 3]).await;
    assert!(replies[0].is_object() && replies[1].is_object());
    assert_says(&replies[2], "`max_running` of 2");
    pass(6).await;
    host.start("room again").await;
}

#[tokio::test(start_paused = true)]
async fn calls_on_one_task_in_one_turn_act_in_order() {
    let server = server().await;
    let mut host = Host::new(&server, worker());
    let id = host.start("sleep: 60").await;
    let (update, on) = (json!({"task_id": id, "message": "sleep: 61"}), json!({"task_id": id}));
    let replies = host
        .turn(&[("update", update.clone()), ("cancel", on.clone()), ("check", on.clone())])
        .await;
    assert_eq!(
        (&replies[1]["stop_confirmed"], &replies[2]["status"]),
        (&json!(true), &json!("cancelled"))
    );
    assert!(!server.thread(&id.as_str().into()).await.unwrap().is_live());
    assert_eq!(host.drain().await, "");

    // Replayed after a crash, the cancel must not stop the run that the update started.
    host.decide(&[("cancel", on), ("update", update)]);
    let _unsaved = host.subagents.run_tools(&host.conversation).await;
    let mut host = host.restarted(Host::new(&server, worker()));
    host.run_tools().await;
    assert_says(host.drain().await, "<result>sleep: 60 | sleep: 61 | sleep: 61</result>");
}
