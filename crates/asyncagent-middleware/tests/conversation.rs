//! Conversations as hosts really save and build them.

mod common;

use asyncagent_middleware::{core::Role, local::ThreadQuery, *};
use common::*;
use serde_json::{Value, json};

/// Written by release 0.1.0, with one task told, one waiting, and a call that has no result.
const FORMAT_1: &str = include_str!("saved/conversation-1.json");

fn load(saved: Value) -> Result<Conversation, String> {
    serde_json::from_value(saved).map_err(|error| error.to_string())
}

#[test]
fn format_1_loads_whole_whatever_its_tasks_are_called() {
    let old: Value = serde_json::from_str(FORMAT_1).unwrap();
    for key in ["async_tasks", "async_subagent_jobs", "zebra"] {
        let mut saved = old.clone();
        saved[key] = saved.as_object_mut().unwrap().remove("async_tasks").unwrap();
        let mut expected = saved.clone();
        (saved["prefs"], saved["user_id"]) = (json!({}), json!(7));
        expected["format_version"] = 2.into();
        if key != "async_tasks" {
            expected["state_key"] = key.into();
        }
        let loaded = load(saved).unwrap();
        assert_eq!((loaded.tasks.len(), loaded.pending_calls().len()), (2, 1));
        assert_eq!(json!(loaded), expected);
        assert_eq!(json!(load(expected.clone()).unwrap()), expected);
    }
}

#[test]
fn unknown_keys_are_ignored_missing_tasks_are_none_and_the_rest_is_named() {
    for extra in [
        json!({}),
        json!({"prefs": {}}),
        json!({"user_id": 7, "async_tasks": null}),
        json!({"format_version": 2, "prefs": {"a": 1}}),
    ] {
        let mut saved = json!({"id": "1", "messages": []});
        saved.as_object_mut().unwrap().extend(extra.as_object().unwrap().clone());
        assert_eq!(
            json!(load(saved).unwrap()),
            json!({"format_version": 2, "id": "1", "messages": [], "async_tasks": {}})
        );
    }
    assert_says(
        load(json!({"format_version": 3, "id": "1", "messages": []})).unwrap_err(),
        "format 3",
    );
    let mut twice: Value = serde_json::from_str(FORMAT_1).unwrap();
    twice["backup"] = twice["async_tasks"].clone();
    assert_says(load(twice).unwrap_err(), "both `async_tasks` and `backup`");
}

#[tokio::test(start_paused = true)]
async fn a_call_that_was_added_by_hand_is_replayed_once_and_an_equal_one_is_new() {
    let server = server().await;
    let mut host = Host::new(&server, worker());
    let mut reply = Message::ai("");
    reply.tool_calls.push(ToolCall::new(
        "call_0",
        "start_async_task",
        json!({"description": "hello"}),
    ));
    for launches in 1..=3 {
        if launches == 3 {
            host.conversation.messages.clear();
        }
        host.conversation.messages.push(reply.clone());
        let _unsaved = host.subagents.run_tools(&host.conversation).await;
        host = host.restarted(Host::new(&server, worker()));
        host.run_tools().await;
        assert_eq!(host.drain().await.matches("<result>").count(), 1);
        assert_eq!(
            (server.count(&ThreadQuery::default()).await.unwrap(), host.conversation.tasks.len()),
            (launches, launches)
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_result_that_comes_after_a_notice_leaves_a_valid_history() {
    let mut host = Host::new(&server().await, worker());
    host.start("hello").await;
    pass(1).await;
    let reply = Message::ai("").with_call("weather", json!({}));
    let call = reply.tool_calls[0].clone();
    host.conversation.push(reply);
    assert_says(host.notices().await, "<result>hello");
    host.conversation.push(Message::tool(&call, "sunny"));
    let tail: Vec<_> =
        host.conversation.messages[2..].iter().map(|message| message.role.clone()).collect();
    assert_eq!(tail, [Role::Ai, Role::Tool, Role::Human]);
    assert_eq!(host.conversation.messages[3].text(), "sunny");
}

#[tokio::test(start_paused = true)]
async fn a_result_that_is_cleared_anywhere_in_a_long_history_brings_a_roster() {
    let mut host = Host::new(&server().await, worker());
    let mut ids = Vec::new();
    for _ in 0..40 {
        ids.push(host.start("sleep: 600").await);
    }
    assert_eq!(host.notices().await, "");
    host.conversation.messages[2 * 17 + 1].content = "(cleared)".into();
    let mut told = String::new();
    for _ in 0..10 {
        told += &host.notices().await;
    }
    assert_eq!((told.matches("\n- ").count(), told.contains(&ids[17])), (1, true), "{told}");
}
