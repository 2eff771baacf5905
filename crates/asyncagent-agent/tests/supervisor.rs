//! Agents as supervisors and as subagents, hosted by the engine on paused time.

mod common;

use std::{
    sync::{Arc, atomic::Ordering::SeqCst},
    time::Duration,
};

use asyncagent_agent::*;
use asyncagent_asgi_local::{
    store::{MemoryStore, conformance::behave},
    *,
};
use asyncagent_core::*;
use asyncagent_middleware::Middleware;
use common::*;
use serde_json::json;

#[tokio::test(start_paused = true)]
async fn tasks_that_end_during_a_model_call_all_reach_the_model_once() {
    let server = Server::start().await;
    server.register("worker", behave);
    let model = ScriptedModel::from_async(|messages| {
        let reply = if messages.len() == 1 { starts(19, "sleep: 1") } else { Message::ai("ok") };
        async {
            pass(5).await;
            Ok(reply)
        }
    });
    host(&server, "boss", &model, on(&server, "worker"));
    say(&server, "boss", "go").await;
    pass(60).await;
    let calls = model.calls();
    assert_eq!((calls.len(), calls[2].last().unwrap().text().matches("<result>").count()), (3, 19));
    assert!(threads(&server).await.iter().all(|thread| !thread.standby));
}

#[tokio::test(start_paused = true)]
async fn a_result_is_delivered_once_wherever_the_process_dies() {
    // Each round dies one write later.
    for writes in 1..12 {
        let (store, model) = (MemoryStore::new(), delegator(1, "sleep: 1"));
        let boot = async || {
            let server = Server::builder().store(store.reopen()).start().await.unwrap();
            server.register("worker", behave);
            host(&server, "boss", &model, on(&server, "worker"));
            server
        };
        let server = boot().await;
        let mut changes = server.subscribe(&TOP.into());
        send(&server, "boss", "go", Strategy::Enqueue).await;
        for _ in 0..writes {
            let _ = tokio::time::timeout(Duration::from_secs(5), changes.changed()).await;
        }
        server.crash().await;
        let server = boot().await;
        pass(60).await;
        assert_eq!(
            (notices(&server).await.len(), threads(&server).await.len()),
            (1, 2),
            "after {writes} writes"
        );
        assert!(
            history(&server).await.last().unwrap().text().contains("<result>sleep: 1</result>")
        );
    }
}

#[tokio::test(start_paused = true)]
async fn approval_runs_a_tool_once_and_refusal_never() {
    for (answer, runs) in
        [(json!("Yes"), 1), (json!(true), 1), (json!("no"), 0), (json!("yes, but not now"), 0)]
    {
        let (server, (tool, count)) = (Server::start().await, counting("deploy"));
        let worker = ScriptedModel::new([
            Message::ai("").with_call("deploy", json!({})),
            Message::ai("done"),
        ]);
        server.register("worker", Agent::new(worker).with_tool(tool.needing_approval()));
        host(&server, "boss", &delegator(1, "ship it"), on(&server, "worker"));
        say(&server, "boss", "go").await;
        pass(5).await;
        assert!(notices(&server).await[0].contains("<question>Allow `deploy`"));
        assert_eq!(count.load(SeqCst), 0);

        server
            .create_run(&child(&server).await.id, NewRun::answering("worker", answer))
            .await
            .unwrap();
        pass(5).await;
        assert_eq!(count.load(SeqCst), runs);
        assert!(notices(&server).await[1].contains("<result>done</result>"));
    }
}

#[tokio::test(start_paused = true)]
async fn the_supervisors_model_cannot_approve() {
    let (server, (tool, count)) = (Server::start().await, counting("deploy"));
    let worker =
        ScriptedModel::new([Message::ai("").with_call("deploy", json!({})), Message::ai("done")]);
    server.register("worker", Agent::new(worker).with_tool(tool.needing_approval()));
    let approve = json!({"task_id": ScriptedModel::task(0), "message": "yes"});
    let script = [
        starts(1, "ship it").with_call("wait_async_tasks", json!({})),
        Message::ai("").with_call("update_async_task", approve),
    ];
    host(
        &server,
        "boss",
        &ScriptedModel::new(script.into_iter().chain(vec![Message::ai("ok"); 2])),
        on(&server, "worker"),
    );
    say(&server, "boss", "go").await;
    pass(5).await;
    assert_eq!(count.load(SeqCst), 0);
    assert!(
        history(&server).await.iter().any(|message| message.text().contains("dropped_question"))
    );
}

#[tokio::test(start_paused = true)]
async fn a_task_with_a_task_of_its_own_ends_after_it_even_with_one_slot() {
    let server = Server::builder().max_concurrent(1).start().await.unwrap();
    server.register("worker", behave);
    host(&server, "middle", &delegator(1, "sleep: 5"), on(&server, "worker"));
    host(&server, "boss", &delegator(1, "delegate"), on(&server, "middle"));
    say(&server, "boss", "go").await;
    pass(3).await;
    assert!(child(&server).await.is_live());
    pass(5).await;
    let notices = notices(&server).await;
    assert!(notices.len() == 1 && notices[0].contains("sleep: 5"), "{notices:?}");
}

#[tokio::test(start_paused = true)]
async fn a_question_travels_up_the_tree_and_its_answer_down() {
    let server = asking_tree().await;
    server.create_run(&child(&server).await.id, NewRun::answering("middle", "main")).await.unwrap();
    pass(5).await;
    assert!(notices(&server).await[1].contains("on main"));
}

#[tokio::test(start_paused = true)]
async fn a_question_that_is_answered_below_closes_above_at_once() {
    let server = asking_tree().await;
    let middle = child(&server).await.id.clone();
    let asker = server.search(&ThreadQuery::children_of(&middle)).await.unwrap()[0].id.clone();
    server.create_run(&asker, NewRun::answering("worker", "main")).await.unwrap();
    tokio::time::sleep(Duration::from_millis(1)).await;
    assert_eq!(
        server.create_run(&middle, NewRun::answering("middle", "late")).await,
        Err(ServerError::NoQuestion)
    );
    pass(5).await;
    assert!(notices(&server).await.last().unwrap().contains("on main"));
}

/// Three levels, of which the lowest has asked a person.
async fn asking_tree() -> Server {
    let server = Server::start().await;
    let ask = Message::ai("").with_call("ask_person", json!({"question": "Which branch?"}));
    let worker = ScriptedModel::from_fn(move |messages| {
        if messages.len() == 1 {
            ask.clone()
        } else {
            Message::ai(format!("on {}", messages[2].text()))
        }
    });
    server.register("worker", Agent::new(worker).with_questions());
    host(&server, "middle", &delegator(1, "work"), on(&server, "worker"));
    host(&server, "boss", &delegator(1, "delegate"), on(&server, "middle"));
    say(&server, "boss", "go").await;
    pass(5).await;
    assert!(notices(&server).await[0].contains("<question>Which branch?</question>"));
    server
}

#[tokio::test(start_paused = true)]
async fn an_interrupt_keeps_a_finished_call_and_closes_a_blocked_one() {
    let (server, (tool, count)) = (Server::start().await, counting("work"));
    let calls =
        Message::ai("").with_call("work", json!({})).with_call("work", json!({"seconds": 600}));
    let model = ScriptedModel::new([calls, Message::ai("steered")]);
    server.register("agent", Agent::new(model.clone()).with_tool(tool));
    send(&server, "agent", "go", Strategy::Enqueue).await;
    pass(1).await;
    send(&server, "agent", "steer", Strategy::Interrupt).await;
    pass(1000).await;

    let seen = model.calls().pop().unwrap();
    assert_eq!(
        (seen[2].text().as_ref(), Unanswered::Interrupted.marks(&seen[3]), seen[4].text().as_ref()),
        ("counted", true, "steer")
    );
    assert_eq!((seen.len(), count.load(SeqCst)), (5, 2));
}

#[tokio::test(start_paused = true)]
async fn a_call_runs_once_however_long_it_takes_and_a_crash_replays_only_safe_ones() {
    let (store, (risky, risky_count), (safe, safe_count)) =
        (MemoryStore::new(), counting("risky"), counting("safe"));
    let slow = json!({"seconds": 86_400});
    let model = ScriptedModel::new([
        Message::ai("").with_call("risky", slow.clone()).with_call("safe", slow),
        Message::ai("done"),
    ]);
    let agent =
        Arc::new(Agent::new(model.clone()).with_tool(risky).with_tool(safe.safe_to_replay()));
    let boot = async || {
        let (server, agent) =
            (Server::builder().store(store.reopen()).start().await.unwrap(), agent.clone());
        server.register("agent", move |run| {
            let agent = agent.clone();
            async move { agent.run(run).await }
        });
        server
    };
    let server = boot().await;
    let run = send(&server, "agent", "go", Strategy::Enqueue).await;
    pass(80_000).await;
    assert_eq!((risky_count.load(SeqCst), safe_count.load(SeqCst)), (1, 1));
    server.crash().await;
    boot().await.join(&run.thread_id, &run.id).await.unwrap();
    assert_eq!((risky_count.load(SeqCst), safe_count.load(SeqCst)), (1, 2));
    assert!(Unanswered::Interrupted.marks(&model.calls()[1][2]));
}

/// A client whose launches take a while to arrive.
struct SlowLaunch(LocalClient);

#[async_trait]
impl Client for SlowLaunch {
    async fn start(&self, launch: Launch) -> Result<TaskRef, ClientError> {
        pass(if launch.run.text() == "sleep: 601" { 2 } else { 0 }).await;
        self.0.start(launch).await
    }

    async fn check(&self, task: &TaskRef) -> Result<Observation, ClientError> {
        self.0.check(task).await
    }

    async fn update(&self, task: &TaskRef, run: RunRequest) -> Result<RunId, ClientError> {
        self.0.update(task, run).await
    }

    async fn cancel(&self, task: &TaskRef) -> Result<(), ClientError> {
        self.0.cancel(task).await
    }
}

#[tokio::test(start_paused = true)]
async fn cancelling_the_top_of_a_tree_stops_a_launch_that_is_under_way() {
    let server = Server::start().await;
    server.register("worker", behave);
    let middle =
        ScriptedModel::new([starts(1, "sleep: 600")
            .with_call("start_async_task", json!({"description": "sleep: 601"}))]);
    let slow = AsyncSubAgent::new("worker", "Works.", "worker")
        .with_client(Arc::new(SlowLaunch(server.client())));
    host(&server, "middle", &middle, Middleware::builder().subagent(slow));
    let upper = delegator(1, "delegate");
    host(&server, "upper", &upper, on(&server, "middle"));
    host(&server, "boss", &delegator(1, "delegate"), on(&server, "upper"));
    say(&server, "boss", "go").await;
    pass(1).await;

    let calls = upper.calls().len();
    server.cancel_thread(&child(&server).await.id).await.unwrap();
    let tasks: Vec<_> =
        threads(&server).await.into_iter().filter(|thread| thread.parent().is_some()).collect();
    assert_eq!(tasks.len(), 4);
    assert!(
        tasks
            .iter()
            .all(|task| task.last.as_ref().is_some_and(|run| run.status == Status::Cancelled))
    );
    pass(1000).await;
    assert_eq!((middle.calls().len(), upper.calls().len()), (1, calls));
}

#[tokio::test(start_paused = true)]
async fn a_task_that_fails_or_times_out_cancels_its_tasks() {
    for fails in [true, false] {
        let server = Server::start().await;
        server.register("worker", behave);
        let middle = if fails {
            ScriptedModel::new([starts(1, "sleep: 600")])
        } else {
            delegator(1, "sleep: 600")
        };
        host(&server, "middle", &middle, on(&server, "worker"));
        let spec = AsyncSubAgent::new("middle", "Delegates.", "middle")
            .with_timeout(Duration::from_secs(2));
        host(
            &server,
            "boss",
            &delegator(1, "go"),
            Middleware::builder().subagent(spec).local(server.client()),
        );
        say(&server, "boss", "go").await;
        pass(5).await;
        let threads = threads(&server).await;
        assert!(threads.len() == 3 && threads.iter().all(|thread| !thread.is_live()));
    }
}

#[tokio::test(start_paused = true)]
async fn a_fork_bomb_meets_its_limits_also_after_a_restart() {
    for (max_tasks, limit, tasks) in [(256, "`max_depth`", 5 + 25 + 125), (20, "`max_tasks`", 20)] {
        let store = MemoryStore::new();
        let model = ScriptedModel::from_async(|messages| {
            let launch = messages.last().is_some_and(|last| last.text() == "multiply");
            async move {
                pass(if launch { 1 } else { 1_000 }).await;
                Ok(if launch { starts(5, "multiply") } else { Message::ai("ok") })
            }
        });
        let boot = async || {
            let server = Server::builder().store(store.reopen()).start().await.unwrap();
            let spec = AsyncSubAgent::new("bomb", "Multiplies.", "bomb").with_mode(Mode::Fork);
            host(
                &server,
                "bomb",
                &model,
                Middleware::builder().subagent(spec).local(server.client()).max_tasks(max_tasks),
            );
            server
        };
        let server = boot().await;
        send(&server, "bomb", "multiply", Strategy::Enqueue).await;
        pass(2).await;
        server.crash().await;
        let server = boot().await;
        pass(20).await;
        assert_eq!(threads(&server).await.len(), tasks + 1);
        assert!(
            model
                .calls()
                .iter()
                .flatten()
                .any(|message| message.is_error() && message.text().contains(limit))
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_budget_or_a_step_limit_ends_a_loop_with_its_partial_output() {
    let server = Server::start().await;
    let model = ScriptedModel::from_fn(|_| {
        Message::ai("thinking").with_call("nothing", json!({})).with_usage(Usage::new(300, 100))
    });
    server.register("worker", Agent::new(model.clone()).with_token_budget(1_000));
    host(&server, "boss", &delegator(1, "loop"), on(&server, "worker"));
    say(&server, "boss", "go").await;
    pass(5).await;
    assert_eq!(model.calls().len(), 3);
    for words in ["`token_budget` of 1000", "\"total_tokens\":1200", "<partial_output>thinking"] {
        assert!(notices(&server).await[0].contains(words), "{words}");
    }

    server.register("looper", Agent::new(model.clone()).with_max_steps(2));
    assert!(
        say(&server, "looper", "go").await.error.as_ref().unwrap().contains("`max_steps` of 2")
    );
    assert_eq!(model.calls().len(), 5);
}

#[tokio::test(start_paused = true)]
async fn a_live_task_outlasts_compaction() {
    let server = Server::start().await;
    server.register("worker", behave);
    let model = ScriptedModel::from_fn(|messages| match &*messages.last().unwrap().text() {
        "go" => starts(1, "sleep: 600"),
        transcript if transcript.starts_with("{\"") && messages.len() == 1 => {
            Message::ai("They talked.")
        }
        _ => Message::ai("ok"),
    });
    server.register(
        "boss",
        Agent::new(model.clone())
            .with_subagents(on(&server, "worker").build().unwrap())
            .with_compaction_at(400),
    );
    say(&server, "boss", "go").await;
    say(&server, "boss", &"long ".repeat(400)).await;

    let compacted = model.calls().pop().unwrap();
    assert!(
        compacted[0].text().ends_with("They talked.")
            && compacted.iter().all(|message| message.tool_calls.is_empty())
    );
    assert!(
        compacted
            .last()
            .unwrap()
            .text()
            .contains(&format!("{} (worker, running): sleep: 600", child(&server).await.id))
    );
    pass(700).await;
    let last = model.calls().pop().unwrap();
    assert!(
        last[0].text().ends_with("They talked.")
            && last.last().unwrap().text().contains("<result>sleep: 600</result>")
    );
    assert_eq!(history(&server).await[0].text(), "go");
}

#[tokio::test(start_paused = true)]
async fn new_input_ends_a_wait_and_stopping_a_turn_leaves_its_tasks() {
    for stop_the_turn in [false, true] {
        let server = Server::start().await;
        server.register("worker", behave);
        let model = ScriptedModel::from_fn(|messages| match messages.len() {
            1 => starts(1, "sleep: 30").with_call("wait_async_tasks", json!({})),
            _ => Message::ai("ok"),
        });
        host(&server, "boss", &model, on(&server, "worker"));
        send(&server, "boss", "go", Strategy::Enqueue).await;
        pass(1).await;
        if stop_the_turn {
            server.cancel_thread(&TOP.into()).await.unwrap();
        } else {
            say(&server, "boss", "never mind").await;
            assert!(model.calls()[1][3].text().contains("ended early"));
        }
        assert!(child(&server).await.is_live());
        pass(60).await;
        assert_eq!(notices(&server).await.len(), 1);
    }
}

#[tokio::test(start_paused = true)]
async fn a_tool_reports_progress_while_anothers_result_is_saved() {
    let reporting = FnTool::new("report", "Reports.", json!({}), |_, run: RunContext| async move {
        run.progress("busy").await?;
        Ok("reported")
    });
    let calls = Message::ai("").with_call("report", json!({})).with_call("work", json!({}));
    let server = Server::start().await;
    server.register(
        "agent",
        Agent::new(ScriptedModel::new([calls, Message::ai("done")]))
            .with_tool(reporting)
            .with_tool(counting("work").0),
    );
    let run =
        tokio::time::timeout(Duration::from_secs(60), say(&server, "agent", "go")).await.unwrap();
    assert_eq!(run.status, Status::Success);
}

#[tokio::test(start_paused = true)]
async fn wakes_compact_too() {
    let server = Server::start().await;
    server.register("worker", |run: RunContext| async move {
        pass(run.text().parse()?).await;
        Ok("x".repeat(2_000))
    });
    let model = ScriptedModel::from_fn(|messages| match &*messages[messages.len() - 1].text() {
        "go" => (1..=20).fold(Message::ai(""), |reply, n| {
            reply.with_call("start_async_task", json!({"description": n.to_string()}))
        }),
        _ => Message::ai("ok"),
    });
    server.register(
        "boss",
        Agent::new(model.clone())
            .with_subagents(on(&server, "worker").build().unwrap())
            .with_compaction_at(4_000),
    );
    say(&server, "boss", "go").await;
    pass(60).await;
    assert!(
        model.calls().iter().all(|call| call
            .iter()
            .map(|message| message.text().len())
            .sum::<usize>()
            < 20_000)
    );
    assert_eq!(notices(&server).await.concat().matches("<result>").count(), 20);
}

#[tokio::test(start_paused = true)]
async fn a_rollback_keeps_the_history_valid_and_loses_no_outcome() {
    let (server, (tool, _)) = (Server::start().await, counting("deploy"));
    let model = ScriptedModel::new([
        Message::ai("").with_call("deploy", json!({"seconds": 600})),
        Message::ai("ok"),
    ]);
    server.register("agent", Agent::new(model.clone()).with_tool(tool.needing_approval()));
    say(&server, "agent", "go").await;
    server.create_run(&TOP.into(), NewRun::answering("agent", "yes")).await.unwrap();
    send(&server, "agent", "no, wait", Strategy::Rollback).await;
    pass(1).await;
    assert!(Unanswered::Interrupted.marks(&model.calls()[1][2]));

    let server = Server::start().await;
    server.register("worker", behave);
    let slow = ScriptedModel::from_async(|messages| {
        let reply = if messages.len() == 1 { starts(1, "sleep: 30") } else { Message::ai("ok") };
        async {
            pass(10).await;
            Ok(reply)
        }
    });
    host(&server, "boss", &slow, on(&server, "worker"));
    send(&server, "boss", "go", Strategy::Enqueue).await;
    pass(45).await;
    send(&server, "boss", "something else", Strategy::Rollback).await;
    pass(60).await;
    assert_eq!(notices(&server).await.len(), 1);
}

#[tokio::test(start_paused = true)]
async fn a_question_travels_up_past_a_busy_sibling_and_deleting_the_top_stops_all() {
    let server = Server::start().await;
    server.register("worker", behave);
    let both = starts(1, "sleep: 600")
        .with_call("start_async_task", json!({"description": "ask: may I?"}));
    let middle =
        ScriptedModel::from_fn(
            move |messages| if messages.len() == 1 { both.clone() } else { Message::ai("ok") },
        );
    host(&server, "middle", &middle, on(&server, "worker"));
    host(&server, "boss", &delegator(1, "delegate"), on(&server, "middle"));
    say(&server, "boss", "go").await;
    pass(5).await;
    assert!(notices(&server).await[0].contains("<question>may I?"));
    server.delete_thread(&TOP.into()).await.unwrap();
    assert!(threads(&server).await.iter().all(|thread| !thread.is_live()));
}

#[tokio::test(start_paused = true)]
async fn deleting_a_supervisor_stops_its_tasks_on_other_servers() {
    let (server, elsewhere) = (Server::start().await, Server::start().await);
    elsewhere.register("worker", behave);
    let spec =
        AsyncSubAgent::new("worker", "Works.", "worker").with_client(Arc::new(elsewhere.client()));
    host(&server, "boss", &delegator(1, "sleep: 600"), Middleware::builder().subagent(spec));
    say(&server, "boss", "go").await;
    assert!(threads(&elsewhere).await[0].is_live());
    server.delete_thread(&TOP.into()).await.unwrap();
    assert!(!threads(&elsewhere).await[0].is_live());
}

#[tokio::test(start_paused = true)]
async fn answering_notices_takes_no_steps() {
    let server = Server::start().await;
    server.register("worker", behave);
    let middle = ScriptedModel::from_fn(|messages| match messages.len() {
        1 => (1..=120).fold(Message::ai(""), |reply, n| {
            reply.with_call("start_async_task", json!({"description": format!("sleep: {n}")}))
        }),
        _ => Message::ai("noted"),
    });
    let subagents = on(&server, "worker").build().unwrap();
    server
        .register("middle", Agent::new(middle.clone()).with_subagents(subagents).with_max_steps(2));
    host(&server, "boss", &delegator(1, "delegate"), on(&server, "middle"));
    say(&server, "boss", "go").await;
    pass(200).await;
    assert_eq!(middle.calls().len(), 122);
    assert!(
        threads(&server)
            .await
            .iter()
            .all(|thread| thread.latest().unwrap().status == Status::Success)
    );
}

#[tokio::test(start_paused = true)]
async fn an_empty_reply_is_asked_for_again_and_never_passes_silently() {
    let empty = || {
        Message::ai(vec![json!({"type": "reasoning", "reasoning": "Hm."})])
            .with_usage(Usage::new(1, 1))
    };
    let look = || Message::ai("Let me look first.").with_call("work", json!({}));
    for (script, words) in [
        (
            vec![empty(), Message::ai("Found.")],
            r#""total_tokens":2}</usage>
<result>Found."#,
        ),
        (vec![empty(), empty()], "<error>the model gave an empty reply"),
        (vec![look(), empty(), empty()], "</result_is_earlier>\n<result>Let me look first."),
        (vec![empty(), look(), empty()], "</result_is_earlier>\n<result>Let me look first."),
    ] {
        let server = Server::start().await;
        server.register(
            "worker",
            Agent::new(ScriptedModel::new(script)).with_tool(counting("work").0),
        );
        host(&server, "boss", &delegator(1, "find it"), on(&server, "worker"));
        say(&server, "boss", "go").await;
        pass(5).await;
        let notice = notices(&server).await.remove(0);
        assert!(notice.contains(words), "{notice}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_summary_that_fails_blocks_nothing() {
    for summary in
        [Ok(Message::ai("")), Err(ModelError("no".into())), Ok(Message::ai("long ".repeat(9_000)))]
    {
        let model = ScriptedModel::from_async(move |messages| {
            let bytes: usize = messages.iter().map(|message| message.text().len()).sum();
            std::future::ready(match messages[0].text().starts_with("{\"") {
                true => summary.clone(),
                false if bytes > 10_000 => Err(ModelError("it doesn't fit".into())),
                false => Ok(Message::ai("ok")),
            })
        });
        let server = Server::start().await;
        server.register("agent", Agent::new(model.clone()).with_compaction_at(2_000));
        for _ in 0..6 {
            assert_eq!(say(&server, "agent", &"word ".repeat(1_000)).await.error, None);
        }
        assert!(model.calls().pop().unwrap()[0].text().contains("are cut here"));
        assert_eq!(history(&server).await[0].text().len(), 5_000);
    }
}

#[tokio::test(start_paused = true)]
async fn a_model_reads_the_runs_context_and_runs_are_limited() {
    struct ByUser;

    #[async_trait]
    impl Model for ByUser {
        async fn reply(&self, request: ModelRequest<'_>) -> Result<Message, ModelError> {
            pass(10).await;
            Ok(Message::ai(request.context["user"].to_string()))
        }
    }

    let server = Server::start().await;
    server.register("agent", Agent::new(ByUser).with_max_concurrent(1));
    let mut run = NewRun::new("agent", [Message::human("Hi")]).creating_thread();
    run.settings.context = Arc::new(JsonMap::from_iter([("user".into(), 7.into())]));
    server.create_run(&TOP.into(), run.clone()).await.unwrap();
    assert_eq!(server.create_run(&"other".into(), run).await.unwrap().status, Status::Pending);
    pass(11).await;
    assert_eq!(history(&server).await[1].text(), "7");
}
