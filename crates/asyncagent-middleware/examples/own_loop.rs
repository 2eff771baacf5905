//! Background subagents in your own agent loop. `model` stands for your call to a provider.

use asyncagent_middleware::{
    AsyncSubAgent, Conversation, Message, Middleware,
    local::{RunContext, Server},
};

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let server = Server::start().await;
    server.register(
        "research",
        |run: RunContext| async move { Ok(format!("Notes on {}", run.text())) },
    );
    let subagents = Middleware::builder()
        .subagent(AsyncSubAgent::new("researcher", "Digs through sources.", "research"))
        .local(server.client())
        .build()?;

    let mut conversation = Conversation::new("chat-1");
    conversation.push(Message::human("Look into tides."));
    loop {
        conversation.apply(subagents.notices(&conversation).await);
        conversation.push(model(&conversation.messages)); // with subagents.tools() and .guidance()
        if !conversation.pending_calls().is_empty() {
            conversation.apply(subagents.run_tools(&conversation).await);
        } else if !subagents.wake_or_done(&conversation).await {
            break;
        }
    }
    conversation
        .messages
        .iter()
        .for_each(|message| println!("{}: {}", message.role.as_role(), message.text()));
    Ok(())
}

fn model(messages: &[Message]) -> Message {
    match messages.len() {
        1 => Message::ai("")
            .with_call("start_async_task", serde_json::json!({"description": "tides"})),
        _ => Message::ai("Noted."),
    }
}
