//! What people answer to an approval, and what its asker is sent.

use asyncagent_core::*;
use serde_json::{Value, json};

fn asking(value: Value) -> Question {
    Question { id: "1".into(), value }
}

fn two_calls() -> Question {
    asking(json!({
        "action_requests": [{"name": "deploy", "args": {"to": "prod"}}, {"name": "mail", "args": {}}],
        "review_configs": [
            {"action_name": "deploy", "allowed_decisions": ["approve", "edit", "reject"]},
            {"action_name": "mail", "allowed_decisions": ["approve", "reject"]},
        ],
    }))
}

#[test]
fn words_and_decisions_become_one_decision_for_each_call() {
    let (approve, reject) = (json!({"type": "approve"}), json!({"type": "reject"}));
    let reason = json!({"type": "reject", "message": "yes, but only on Monday"});
    let edit = json!({"type": "edit", "edited_action": {"name": "deploy", "args": {"to": "test"}}});
    let args = JsonMap::from_iter([("to".into(), "test".into())]);
    for (answer, decisions) in [
        (json!(" Yes. "), [&approve, &approve]),
        (json!(true), [&approve, &approve]),
        (json!("no"), [&reject, &reject]),
        (json!("yes, but only on Monday"), [&reason, &reason]),
        (json!(["yes", "no"]), [&approve, &reject]),
        (vec![Decision::edit(args), Decision::approve()].into(), [&edit, &approve]),
        (json!({"decisions": [edit, reject]}).to_string().into(), [&edit, &reject]),
    ] {
        let sent = two_calls().accept(answer).unwrap();
        assert_eq!(sent, json!({"decisions": decisions}));
        assert_eq!(two_calls().accept(sent.clone()), Ok(sent));
    }
    assert_eq!(
        two_calls().text(),
        "Allow these 2 calls? (yes or no)\n1. `deploy` with {\"to\":\"prod\"}\n2. `mail` with {}"
    );
}

#[test]
fn an_answer_that_can_not_be_right_is_refused_with_the_reason() {
    let edit = |name: &str, args: Value| json!({"type": "edit", "edited_action": {"name": name, "args": args}});
    for (answer, why) in [
        (json!(""), "empty"),
        (json!(null), "a decision is yes, no"),
        (json!(r#"{"type": "approve""#), "isn't valid JSON"),
        (json!({"type": "accept"}), "unknown variant `accept`"),
        (json!({"type": "approve", "args": {"to": "test"}}), "unknown field `args`"),
        (json!({"decisions": [{"type": "approve"}]}), "1 decisions for 2 calls"),
        (edit("deploy", json!({})), "1 decisions for 2 calls"),
        (json!(["yes", edit("mail", json!({}))]), "`mail` doesn't allow `edit`"),
        (json!([edit("erase", json!({})), "yes"]), "and not the tool"),
        (json!([edit("deploy", json!("test")), "yes"]), "expected a map"),
    ] {
        let refusal = two_calls().accept(answer).unwrap_err();
        assert!(refusal.contains(why), "{refusal}");
    }
}

#[test]
fn a_relayed_approval_keeps_its_calls_and_a_refusal_that_says_ok_stays_one() {
    let own = asking(Approval::question("deploy", &json!({"to": "prod"}), "1"));
    let relayed = asking(own.relayed_for("task"));
    assert_eq!(relayed.approval().unwrap().calls, own.approval().unwrap().calls);
    let passed_down = own.accept(relayed.accept(Decision::refuse("ok").into()).unwrap()).unwrap();
    assert_eq!(own.approval().unwrap().decide(&passed_down), Ok(vec![Decision::refuse("ok")]));
}
