//! What is stored, and what each step writes again, follows the work.

use asyncagent_agent::{Agent, FnTool, ScriptedModel};
use asyncagent_asgi_local::{NewRun, RunContext, RunQuery};
use asyncagent_core::{JsonMap, Message, Status};
use serde_json::json;

use crate::{Place, on_both_stores, work::*};

async fn longest_row(place: &Place) -> i64 {
    let thread = place.pick(
        "SELECT max(length(thread)) FROM threads",
        "SELECT max(length(record)) FROM @threads",
    );
    place.number(thread).await.max(place.number("SELECT max(length(run)) FROM @runs").await)
}

async fn bytes_apart(place: &Place) -> i64 {
    place.number("SELECT coalesce(sum(length(value)), 0) FROM @blobs").await
}

on_both_stores!(each_approval_stores_as_much_as_the_first);
async fn each_approval_stores_as_much_as_the_first(place: Place) {
    let server = place.open().await;
    let model = ScriptedModel::from_fn(|_| {
        Message::ai("").with_call("write", json!({"text": "x".repeat(20_000)}))
    });
    let tool =
        FnTool::new("write", "Writes.", json!({"type": "object"}), |_, _| async { Ok("Written.") });
    server.register(
        "writer",
        Agent::new(model).with_tool(tool.needing_approval()).with_compaction_at(u64::MAX),
    );
    finish(&server, "t", say("writer", "go")).await;
    let first = bytes_apart(&place).await;
    for _ in 1..40 {
        assert_eq!(finish(&server, "t", NewRun::answering("writer", "yes")).await, Status::Waiting);
    }
    assert_eq!(bytes_apart(&place).await, 40 * first);
    assert!(longest_row(&place).await < 2_000);
    let runs = server.runs(&RunQuery::on(&"t".into())).await.unwrap();
    assert!(runs.iter().all(|run| run.answers.is_empty()), "no run is given a spent answer");
    server.shutdown().await;
}

on_both_stores!(a_large_context_metadata_and_queued_input_are_written_once);
async fn a_large_context_metadata_and_queued_input_are_written_once(place: Place) {
    let (server, sized) = (place.open().await, |bytes| {
        JsonMap::from_iter([("text".into(), "x".repeat(bytes).into())])
    });
    server.register("stepper", |run: RunContext| async move {
        if run.run().number == 0 {
            run.followed().await;
        }
        for _ in 0..20 {
            run.save("step").await?;
        }
        Ok(())
    });
    let mut run = say("stepper", "go");
    (run.new_thread, run.settings.context) = (Some(sized(100_000)), sized(1_000_000).into());
    server.create_run(&"t".into(), run.clone()).await.unwrap();
    run.messages = vec![Message::human("x".repeat(500_000))];
    finish(&server, "t", run).await;
    server.patch_thread(&"t".into(), sized(200_000)).await.unwrap();
    // The queued input and the first metadata have gone.
    assert_eq!(bytes_apart(&place).await / 1_000, 1_200);
    assert!(longest_row(&place).await < 2_000);
    // The two runs share their context.
    for (run, left) in
        server.runs(&RunQuery::on(&"t".into())).await.unwrap().iter().zip([1_200, 200])
    {
        server.delete_run(&run.thread_id, &run.id).await.unwrap();
        assert_eq!(bytes_apart(&place).await / 1_000, left);
    }
    server.shutdown().await;
}
