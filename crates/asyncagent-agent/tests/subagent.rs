//! What a model agent does as a task: data, steers, messages, approvals, retries and budgets.

mod common;

use std::sync::{Arc, atomic::Ordering::SeqCst};

use asyncagent_agent::*;
use asyncagent_asgi_local::{store::MemoryStore, *};
use asyncagent_core::*;
use asyncagent_middleware::is_notice;
use common::*;
use serde_json::{Value, json};

#[track_caller]
fn assert_says(said: impl std::fmt::Display, words: &str) {
    assert!(said.to_string().contains(words), "{words:?} is not in: {said}");
}

async fn outcome(server: &Server, run: NewRun) -> Observation {
    let run = server.create_run(&TOP.into(), run.creating_thread()).await.unwrap();
    server.observe(&server.join(&run.thread_id, &run.id).await.unwrap()).await.unwrap()
}

fn task(text: &str) -> NewRun {
    NewRun::new("agent", [Message::human(text)])
}

#[cfg(feature = "schemas")]
#[tokio::test(start_paused = true)]
async fn a_reply_is_corrected_until_it_fits_the_schema_or_the_run_fails_with_the_reason() {
    let server = Server::start().await;
    let replies = [
        "It is 3.",
        r#"{"metres": "3"}"#,
        "```json\n{\"metres\": 3}\n```",
        "{}",
        "{}",
        "{}",
        r#"{"metres": 4}"#,
    ];
    let model = ScriptedModel::new(replies.map(Message::ai));
    let schema = json!({"type": "object", "required": ["metres"], "properties": {"metres": {"type": "number"}}});
    server.register(
        "agent",
        Agent::new(model.clone()).with_output_schema(Schema::new(schema).unwrap()),
    );

    let input = JsonMap::from_iter([("port".into(), "Brest".into())]);
    let seen =
        outcome(&server, NewRun::new("agent", [Message::human("How high?").with_input(input)]))
            .await;
    assert_eq!((seen.data.as_deref(), seen.result), (Some(&json!({"metres": 3})), None));
    let shown = model.calls().remove(2);
    assert_eq!(shown[0].text(), "How high?\n\nInput:\n{\"port\":\"Brest\"}");
    assert_says(shown[4].text(), r#"at /metres: "3" is not of type "number""#);

    let seen = outcome(&server, task("And now?")).await;
    assert_eq!((seen.status, seen.data), (Status::Error, None));
    assert_says(
        seen.error.unwrap(),
        r#"`output_schema`, after 2 corrections: "metres" is a required property"#,
    );
    let seen = outcome(&server, NewRun::retrying("agent")).await;
    assert_eq!(seen.data.as_deref(), Some(&json!({"metres": 4})));
}

#[tokio::test(start_paused = true)]
async fn a_steer_late_in_a_long_call_keeps_the_call_and_the_next_step_obeys() {
    let server = Server::start().await;
    let model = ScriptedModel::from_fn(|messages| match messages.last().unwrap().text().as_ref() {
        "stop there" => Message::ai("stopped"),
        _ => Message::ai("").with_call("dig", json!({"seconds": 30})),
    });
    let (dig, calls) = counting("dig");
    server.register("agent", Agent::new(model.clone()).with_tool(dig));
    send(&server, "agent", "dig", Strategy::Enqueue).await;
    pass(29).await;

    let seen = outcome(&server, task("stop there").with_strategy(Strategy::Steer)).await;
    assert_eq!((seen.result, calls.load(SeqCst)), (Some("stopped".into()), 1));
    let shown: Vec<_> =
        model.calls()[1].iter().map(|message| message.text().into_owned()).collect();
    assert_eq!(shown, ["dig", "", "counted", "stop there"]);
}

#[tokio::test(start_paused = true)]
async fn a_steer_during_the_last_model_call_or_a_wait_for_tasks_is_obeyed_by_the_same_work() {
    let server = Server::start().await;
    server.register("worker", store::conformance::behave);
    let model = ScriptedModel::from_async(|messages| {
        let reply = match messages.last().unwrap().text().as_ref() {
            "delegate" => starts(1, "sleep: 9000")
                .with_call("wait_async_tasks", json!({"timeout_seconds": 3600})),
            text => Message::ai(format!("heard {text}")),
        };
        async {
            pass(5).await;
            Ok(reply)
        }
    });
    host(&server, "agent", &model, on(&server, "worker"));
    for (first, pause) in [("think", 1), ("delegate", 10)] {
        let (began, first) =
            (tokio::time::Instant::now(), send(&server, "agent", first, Strategy::Enqueue).await);
        pass(pause).await;
        let seen = outcome(&server, task("left").with_strategy(Strategy::Steer)).await;
        assert_eq!(seen.result, Some("heard left".into()));
        assert_eq!(
            server.run(&first.thread_id, &first.id).await.unwrap().status,
            Status::Cancelled
        );
        assert!(began.elapsed().as_secs() < 20);
    }
    assert!(child(&server).await.is_live(), "a steer stops no task");
}

#[tokio::test(start_paused = true)]
async fn a_note_and_a_question_each_wake_the_supervisor_once_across_a_crash() {
    let store = MemoryStore::new();
    let boss = ScriptedModel::from_fn(|messages| match messages.last().unwrap().text().as_ref() {
        "go" => starts(1, "work"),
        text if text.contains("<question>Which port?") => Message::ai("").with_call(
            "update_async_task",
            json!({"task_id": ScriptedModel::task(0), "message": "Brest"}),
        ),
        _ => Message::ai("ok"),
    });
    let helper = ScriptedModel::from_fn(|messages| match messages.len() {
        1 => Message::ai("")
            .with_call("tell_supervisor", json!({"message": "a lead"}))
            .with_call("dig", json!({"seconds": 30})),
        4 => Message::ai("").with_call("ask_supervisor", json!({"question": "Which port?"})),
        _ => Message::ai(format!("done in {}", messages.last().unwrap().text())),
    });
    let boot = async || {
        let server = Server::builder().store(store.reopen()).start().await.unwrap();
        server.register(
            "helper",
            Agent::new(helper.clone())
                .with_supervisor_messages()
                .with_tool(counting("dig").0.safe_to_replay()),
        );
        host(&server, "boss", &boss, on(&server, "helper"));
        server
    };
    let server = boot().await;
    say(&server, "boss", "go").await;
    pass(10).await;
    assert_eq!(notices(&server).await.len(), 1);
    server.crash().await;

    let server = boot().await;
    pass(100).await;
    let notices = notices(&server).await;
    assert_eq!(notices.len(), 3, "{notices:?}");
    for (notice, words) in
        notices.iter().zip(["<task_note>a lead", "<question>Which port?", "<result>done in Brest"])
    {
        assert_says(notice, words);
    }
}

#[tokio::test(start_paused = true)]
async fn a_call_is_approved_refused_edited_or_dropped_and_the_transcript_says_which() {
    let server = Server::start().await;
    let model = ScriptedModel::from_fn(|messages| match messages.last().unwrap() {
        last if last.text() == "deploy" => {
            Message::ai("").with_call("deploy", json!({"to": "prod"}))
        }
        _ => Message::ai(
            messages.iter().rfind(|it| it.role == Role::Tool).unwrap().text().into_owned(),
        ),
    });
    let deploy =
        FnTool::new("deploy", "Deploys.", json!({"type": "object"}), |args: Value, _| async move {
            Ok(format!("on {}", args["to"]))
        });
    server.register("agent", Agent::new(model).with_tool(deploy.needing_approval()));
    let answer = |decision: Value| NewRun::answering("agent", json!({"decisions": [decision]}));
    let edit = json!({"type": "edit", "edited_action": {"name": "deploy", "args": {"to": "test"}}});
    for (next, words) in [
        (answer(json!({"type": "approve"})), r#"on "prod""#),
        (
            answer(json!({"type": "reject", "message": "not today"})),
            "not made. They said: not today",
        ),
        (answer(edit), "made with: {\"to\":\"test\"}\n\non \"test\""),
        (answer(json!({"type": "respond", "message": "done by hand"})), "done by hand"),
        (task("never mind"), "dropped with no answer, so the call never ran"),
    ] {
        let asked = outcome(&server, task("deploy")).await.question.unwrap();
        assert_eq!(asked.approval().unwrap().calls[0].args, json!({"to": "prod"}));
        let wrong = server.create_run(&TOP.into(), answer(json!({"type": "maybe"}))).await;
        assert!(matches!(wrong, Err(ServerError::BadAnswer(_))), "{wrong:?}");
        assert_says(outcome(&server, next).await.result.unwrap().text(), words);
    }
}

#[tokio::test(start_paused = true)]
async fn a_retry_after_a_limit_repeats_no_call_and_has_its_steps_anew() {
    let server = Server::start().await;
    let model = ScriptedModel::from_fn(|messages| match messages.len() {
        ..6 => Message::ai("").with_call("dig", json!({})),
        _ => Message::ai("done"),
    });
    let (dig, calls) = counting("dig");
    server.register("agent", Agent::new(model).with_tool(dig).with_max_steps(2));
    assert_says(outcome(&server, task("go")).await.error.unwrap(), "max_steps");
    assert_eq!(outcome(&server, NewRun::retrying("agent")).await.result, Some("done".into()));
    assert_eq!(calls.load(SeqCst), 3);
    let again = server.create_run(&TOP.into(), NewRun::retrying("agent")).await;
    assert_eq!(again.err(), Some(ServerError::NothingToRetry));
}

#[tokio::test(start_paused = true)]
async fn a_supervisor_that_restarts_a_failing_child_at_each_notice_stops_and_is_told_why() {
    let server = Server::start().await;
    server.register("worker", store::conformance::behave);
    let model = ScriptedModel::from_fn(|messages| match messages.last().unwrap() {
        last if last.role == Role::Human => starts(1, "fail: no paper"),
        last => Message::ai(last.text().into_owned()),
    });
    host(&server, "boss", &model, on(&server, "worker"));
    say(&server, "boss", "go").await;
    pass(3_600).await;
    assert_eq!(threads(&server).await.len(), 1 + 11);
    assert_says(history(&server).await.last().unwrap().text(), "`max_failures`");
}

/// A supervisor of three that each have three. Every model call takes 100 tokens.
fn tree(server: &Server, leaves: AsyncSubAgent) -> Arc<[ScriptedModel]> {
    let model = |children| {
        ScriptedModel::from_async(move |messages| {
            let reply = if messages.len() == 1 && children > 0 {
                starts(children, "work")
            } else {
                Message::ai("ok")
            };
            async {
                pass(1).await;
                Ok(reply.with_usage(Usage::new(90, 10)))
            }
        })
    };
    let models = [model(3), model(3), model(0)];
    host(server, "top", &models[0], on(server, "middle"));
    host(
        server,
        "middle",
        &models[1],
        asyncagent_middleware::Middleware::builder().subagent(leaves).local(server.client()),
    );
    models.into()
}

fn tokens(models: &[ScriptedModel]) -> u64 {
    100 * models.iter().map(|model| model.calls().len() as u64).sum::<u64>()
}

#[tokio::test(start_paused = true)]
async fn usage_adds_up_over_a_tree_on_one_server_or_two() {
    for is_remote in [false, true] {
        let (server, other) = (Server::start().await, Server::start().await);
        let leaves = AsyncSubAgent::new("leaf", "Works.", "leaf");
        let models = tree(
            &server,
            if is_remote { leaves.with_client(Arc::new(other.client())) } else { leaves },
        );
        [&server, &other].iter().for_each(|it| it.register("leaf", Agent::new(models[2].clone())));
        let run = say(&server, "top", "go").await;
        pass(100).await;

        assert_eq!(server.observe(&run).await.unwrap().usage.total_tokens, tokens(&models));
        let told = history(&server)
            .await
            .into_iter()
            .filter(is_notice)
            .map(|it| it.text().into_owned())
            .collect::<String>();
        let each = told
            .split("\"total_tokens\":")
            .skip(1)
            .map(|rest| rest.split('}').next().unwrap().parse::<u64>().unwrap());
        assert_eq!(each.sum::<u64>(), tokens(&models[1..]));
    }
}

#[tokio::test(start_paused = true)]
async fn a_tree_stops_at_its_budget_and_says_so() {
    let server = Server::builder().tree_token_budget(400).start().await.unwrap();
    let models = tree(&server, AsyncSubAgent::new("leaf", "Works.", "leaf"));
    server.register("leaf", Agent::new(models[2].clone()));
    say(&server, "top", "go").await;
    pass(7_200).await;

    // The calls that were under way when it was reached are finished.
    assert!((400..=1_200).contains(&tokens(&models)), "{}", tokens(&models));
    assert!(threads(&server).await.iter().all(|thread| !thread.is_live()));
    assert_says(notices(&server).await.concat(), "the limit `tree_token_budget` of 400 is spent");
    assert!(server.thread(&TOP.into()).await.unwrap().run_count < 20);
    let spent = tokens(&models);
    assert_says(say(&server, "top", "more").await.error.as_ref().unwrap(), "`tree_token_budget`");
    assert_eq!(tokens(&models), spent);
}
