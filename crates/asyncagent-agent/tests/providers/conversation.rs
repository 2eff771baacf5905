//! One long conversation, through every provider in turn.

use std::{sync::Arc, time::Duration};

use asyncagent_agent::{Agent, FnTool};
use asyncagent_asgi_local::{NewRun, Run, Server};
use asyncagent_core::{AsyncSubAgent, Content, Message, Mode, Status, ThreadId, Usage};
use asyncagent_middleware::Middleware;
use serde_json::{Value, json};
use tokio::sync::Notify;

use crate::{mock::*, *};

/// The model: it acts on the end of what the user says, and otherwise repeats what it was given.
fn script(seen: &Seen) -> Reply {
    let calls = |calls: &[(&str, Value)]| Reply {
        reasoning: Some("I need a tool.".into()),
        text: "One moment.".into(),
        calls: calls.iter().map(|(name, args)| (name.to_string(), args.clone())).collect(),
    };
    let unread = seen.turns.iter().rev().take_while(|turn| !matches!(turn, Turn::Assistant { .. }));
    let mut heard: Vec<_> = unread
        .map(|turn| match turn {
            Turn::Result { call: (_, args), text } => format!("{} is {text}", args["of"]),
            Turn::User(text) => text.clone(),
            other => format!("{other:?}"),
        })
        .collect();
    heard.reverse();
    let reply = match heard.join("; ") {
        _ if seen.system.starts_with("Summarise") => says("They talked."),
        said if said.ends_with("balances") => {
            calls(&[("balance", json!({"of": "first"})), ("balance", json!({"of": "second"}))])
        }
        said if said.ends_with("picture") => calls(&[("web_search", json!({}))]),
        said if said.ends_with("delegate") => calls(&[
            ("start_async_task", json!({"description": "the fork's job"})),
            ("balance", json!({"of": "slowly"})),
        ]),
        said => says(&format!("heard {said:.2000}")),
    };
    Reply { reasoning: Some("Let me think.".into()), ..reply }
}

/// The first call ends only after the second.
fn balance() -> FnTool {
    let second_done = Arc::new(Notify::new());
    let schema = json!({"anyOf": [{"properties": {"of": {"type": "string"}}}, {"properties": {"all": {"type": "array"}}}]});
    FnTool::new("balance", "An account's balance.", schema, move |args: Value, _| {
        let second_done = second_done.clone();
        async move {
            match args["of"].as_str() {
                Some("first") => second_done.notified().await,
                Some("second") => second_done.notify_one(),
                _ => tokio::time::sleep(Duration::from_millis(200)).await,
            }
            Ok(format!("the {} balance", args["of"].as_str().unwrap_or_default()))
        }
    })
}

struct Chat {
    server: Server,
    thread: ThreadId,
}

impl Chat {
    /// The fork runs on `other`.
    fn host(&self, model: &Provider, other: &Provider, prompt: &str, compact_at: u64) {
        let picture = FnTool::new("web_search", "Finds a picture.", json!({}), |_, _| async {
            Ok(Content::with_attachments("found".into(), vec![image("image/jpeg", &png(1, 0))]))
        });
        let fork = AsyncSubAgent::new("fork", "Works.", "fork").with_mode(Mode::Fork);
        let subagents = Middleware::builder().subagent(fork).local(self.server.client());
        let agent = Agent::new(model.clone())
            .with_system_prompt(format!("{prompt} {}", "Be exact. ".repeat(600)))
            .with_compaction_at(compact_at)
            .with_tool(balance())
            .with_tool(picture);
        self.server.register("fork", Agent::new(other.clone()));
        self.server.register("boss", agent.with_subagents(subagents.build().unwrap()));
    }

    async fn say(&self, text: &str) -> (Arc<Run>, String) {
        let run = NewRun::new("boss", [Message::human(text)]).creating_thread();
        let run = self.server.create_run(&self.thread, run).await.unwrap();
        let run = self.server.join(&self.thread, &run.id).await.unwrap();
        assert_eq!((&run.status, &run.error), (&Status::Success, &None), "after {text:.20}");
        let reply = self.server.observe(&run).await.unwrap().result.unwrap().text().into_owned();
        (run, reply)
    }

    /// All that has been said, once no task is open.
    async fn settled(&self) -> String {
        let mut changes = self.server.subscribe(&self.thread);
        while self.server.thread(&self.thread).await.unwrap().need().is_some() {
            changes.changed().await;
        }
        let messages = self.server.messages(&self.thread, 0..usize::MAX).await.unwrap();
        messages.iter().map(Message::text).collect()
    }
}

#[tokio::test]
async fn one_conversation_goes_through_every_provider_with_no_refusal() {
    let chat = Chat { server: Server::start().await, thread: "chat".into() };
    let mut all = Vec::new();
    for kind in Kind::ALL {
        let mock = Mock::start(kind, Rules::default(), script).await;
        all.push((kind, provider(name(kind), &mock.base_url()), mock));
    }
    for (place, (kind, model, mock)) in all.iter().enumerate() {
        println!("{kind:?}");
        let other = &all[(place + all.len() - 1) % all.len()].1;
        chat.host(model, other, "The first prompt.", 100_000);
        let (_, reply) = chat.say("balances").await;
        assert_eq!(reply, r#"heard "first" is the first balance; "second" is the second balance"#);

        let (run, reply) = chat.say("picture").await;
        assert_says(&reply, if *kind == Kind::DeepSeek { "omitted" } else { "image/png" });
        let Usage { input_tokens, input_token_details: cached, .. } = run.usage;
        assert!(cached.cache_read * 10 > input_tokens * 7, "{:?}", run.usage);
        assert!(mock.seen().last().unwrap().tools.contains(&"web_search".into()));

        chat.say("delegate").await;
        assert_eq!(
            chat.settled().await.matches("the fork's job</result>").count(),
            2 * (place + 1)
        );

        chat.host(model, other, "An edited prompt.", 100_000);
        assert_eq!(chat.say("hello").await.1, "heard hello");
        chat.host(model, other, "An edited prompt.", 1_500);
        chat.say("balances").await;
        assert!(
            matches!(&mock.seen().last().unwrap().turns[0], Turn::User(text) if text.contains("They talked."))
        );
        assert_eq!(mock.refusals(), [""; 0]);
    }
    assert!(all.iter().all(|(_, _, mock)| mock.refusals().is_empty()));
    assert!(chat.settled().await.starts_with("balances"));
}
