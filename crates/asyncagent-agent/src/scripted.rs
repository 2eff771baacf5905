use std::{collections::VecDeque, sync::Arc};

use asyncagent_core::{Message, Role, async_trait};
use asyncagent_middleware::TaskMetadata;
use futures::{FutureExt, future::BoxFuture};
use parking_lot::Mutex;
use serde_json::Value;

use crate::{Model, ModelError, ModelRequest};

type Script = dyn Fn(&[Message]) -> BoxFuture<'static, Result<Message, ModelError>> + Send + Sync;

/// A model that says what you tell it to, for tests with no network. Clones share the script
/// and the record of calls.
#[derive(Clone)]
pub struct ScriptedModel {
    script: Arc<Script>,
    calls: Arc<Mutex<Vec<Vec<Message>>>>,
}

impl ScriptedModel {
    /// Gives these replies in order, and fails when they run out.
    pub fn new(replies: impl IntoIterator<Item = Message>) -> Self {
        let replies = Mutex::new(replies.into_iter().collect::<VecDeque<_>>());
        Self::from_async(move |_| {
            std::future::ready(
                replies
                    .lock()
                    .pop_front()
                    .ok_or_else(|| ModelError("the script has no more replies".into())),
            )
        })
    }

    /// Works each reply out from the conversation.
    pub fn from_fn(reply: impl Fn(&[Message]) -> Message + Send + Sync + 'static) -> Self {
        Self::from_async(move |messages| std::future::ready(Ok(reply(messages))))
    }

    /// The same, for a model that takes time or fails.
    pub fn from_async<F>(reply: impl Fn(&[Message]) -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output = Result<Message, ModelError>> + Send + 'static,
    {
        Self { script: Arc::new(move |messages| reply(messages).boxed()), calls: Arc::default() }
    }

    /// Stands, in a scripted call's arguments, for the id of the conversation's nth task, from 0.
    pub fn task(nth: usize) -> String {
        format!("{PLACEHOLDER}{nth}")
    }

    /// The conversation as the model saw it, for each call so far.
    pub fn calls(&self) -> Vec<Vec<Message>> {
        self.calls.lock().clone()
    }
}

const PLACEHOLDER: &str = "$task";

fn fill_in(value: &mut Value, messages: &[Message]) -> Result<(), ModelError> {
    match value {
        Value::Array(items) => items.iter_mut().try_for_each(|item| fill_in(item, messages)),
        Value::Object(fields) => fields.values_mut().try_for_each(|field| fill_in(field, messages)),
        Value::String(text) => {
            if let Some(nth) = text.strip_prefix(PLACEHOLDER).and_then(|nth| nth.parse().ok()) {
                *text = nth_task(messages, nth).ok_or_else(|| {
                    ModelError(format!("the script names task {nth}, which hasn't started"))
                })?;
            }
            Ok(())
        }
        _ => Ok(()),
    }
}

/// Tasks count in the order of the calls that started them, whichever returned first.
fn nth_task(messages: &[Message], nth: usize) -> Option<String> {
    let mut ids = Vec::new();
    for (place, message) in
        messages.iter().enumerate().filter(|(_, message)| message.role == Role::Ai)
    {
        for call in &message.tool_calls {
            let result = messages[place..]
                .iter()
                .find(|result| result.tool_call_id.as_ref() == Some(&call.id));
            for task in result.map(TaskMetadata::of).unwrap_or_default() {
                if !ids.contains(&task.task_id) {
                    ids.push(task.task_id);
                }
            }
        }
    }
    ids.get(nth).map(ToString::to_string)
}

#[async_trait]
impl Model for ScriptedModel {
    async fn reply(&self, request: ModelRequest<'_>) -> Result<Message, ModelError> {
        self.calls.lock().push(request.messages.to_vec());
        let mut reply = (self.script)(request.messages).await?;
        reply
            .tool_calls
            .iter_mut()
            .try_for_each(|call| fill_in(&mut call.args, request.messages))?;
        Ok(reply)
    }
}
