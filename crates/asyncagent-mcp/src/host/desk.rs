//! One host's conversation. Its model is the host's, so the thread holds only tasks.

use std::{
    fs::{self, File, TryLockError},
    io,
    path::Path,
};

use asyncagent_agent::{saved_tasks, saving};
use asyncagent_asgi_local::{Server, Step};
use asyncagent_core::{Command, JsonMap, Launch, Message, TaskRecord, ThreadId, ToolCall, Uuid};
use asyncagent_middleware::{Conversation, Middleware, is_roster};
use serde_json::Value;

use super::HostError;

/// Where the arguments of a start or an update are kept until its records are saved.
const UNSAVED: [&str; 2] = ["mcp", "unsaved_call"];

/// The bytes of text in one result, which has them again as structured content. Hosts cut at about
/// 25,000 tokens, or 50 KB.
const REPLY_LIMIT: usize = 20_000;

pub struct Desk {
    server: Server,
    subagents: Middleware,
    pub conversation: Conversation,
    /// A host that has just started may have forgotten its tasks.
    needs_roster: bool,
    /// The arguments of a call that a crash cut off, until its server has said what it did.
    cut_off: Option<Value>,
    is_calling: bool,
    _lock: Option<File>,
}

/// Takes a conversation for as long as the file stays open. `None` if another process has it.
fn try_lock(folder: &Path, id: &ThreadId) -> io::Result<Option<File>> {
    fs::create_dir_all(folder)?;
    let file = File::create(
        folder.join(Uuid::new_v5(&Uuid::NAMESPACE_OID, id.as_str().as_bytes()).to_string()),
    )?;
    match file.try_lock() {
        Ok(()) => Ok(Some(file)),
        Err(TryLockError::WouldBlock) => Ok(None),
        Err(TryLockError::Error(error)) => Err(error),
    }
}

/// The conversation for a host in this folder. A second window of the same host gets the next one.
fn choose(
    locks: Option<&Path>,
    named: Option<&ThreadId>,
    host: &str,
) -> Result<(ThreadId, Option<File>), HostError> {
    let folder = std::env::current_dir()?;
    for window in (1..).take_while(|window| *window == 1 || named.is_none()) {
        let own = Uuid::new_v5(
            &Uuid::NAMESPACE_OID,
            format!("{window} {host:?} {}", folder.display()).as_bytes(),
        );
        let id = named.cloned().unwrap_or_else(|| own.into());
        let Some(locks) = locks else { return Ok((id, None)) };
        if let Some(lock) = try_lock(locks, &id)? {
            return Ok((id, Some(lock)));
        }
    }
    Err(HostError::InUse)
}

impl Desk {
    pub async fn open(
        server: &Server,
        subagents: &Middleware,
        locks: Option<&Path>,
        named: Option<&ThreadId>,
        host: &str,
    ) -> Result<Self, HostError> {
        let (id, lock) = choose(locks, named, host)?;
        let purpose = format!("The MCP host {host}, in {}", std::env::current_dir()?.display());
        let metadata = JsonMap::from_iter([(Launch::DESCRIPTION.into(), purpose.into())]);
        let thread = server.create_thread_as(&id, metadata, true).await?;
        if thread.run_count > 0 {
            return Err(HostError::Chat(id));
        }
        let (mut conversation, state) = (subagents.conversation(id), server.state(&thread).await?);
        conversation.tasks = saved_tasks(subagents, &state)?;
        (conversation.reply_limit, conversation.is_woken) = (Some(REPLY_LIMIT), false);
        let cut_off = match state.get(UNSAVED[0]) {
            Some(notes) => Some(notes[UNSAVED[1]].clone()),
            // Format 1 keeps such a call as the thread's last message.
            None => {
                let last = server
                    .messages(
                        &thread.id,
                        thread.message_count.saturating_sub(1)..thread.message_count,
                    )
                    .await?;
                last.into_iter().flat_map(|message| message.tool_calls).map(|call| call.args).next()
            }
        };
        let (server, subagents, cut_off) =
            (server.clone(), subagents.clone(), cut_off.filter(|args| !args.is_null()));
        let mut desk = Self {
            server,
            subagents,
            conversation,
            needs_roster: true,
            cut_off,
            is_calling: false,
            _lock: lock,
        };
        desk.recover().await?;
        desk.needs_roster = desk.conversation.tasks.live() > 0;
        Ok(desk)
    }

    /// Finds what the call that was cut off did, and sends nothing.
    async fn recover(&mut self) -> Result<(), HostError> {
        let Some(args) = &self.cut_off else { return Ok(()) };
        let mut found = self.conversation.clone();
        let tasks = self.subagents.manage(&mut found);
        let task_id = args[&self.subagents.names().id].as_str();
        let mut is_settled = true;
        if let Some(task_id) = task_id {
            is_settled &= !tasks.check(task_id).await.is_ok_and(|task| task.stale.is_some());
        }
        // A retry may have started its task over.
        if task_id.is_none() || !args["retry"].is_null() {
            is_settled &= tasks.recover().await.is_ok();
        }
        drop(tasks);
        self.cut_off.take_if(|_| is_settled);
        self.is_calling = true;
        self.save(found.tasks.open().cloned().collect()).await
    }

    pub async fn save(&mut self, tasks: Vec<TaskRecord>) -> Result<(), HostError> {
        if tasks.is_empty() && !self.is_calling {
            return Ok(());
        }
        let command = Command { messages: Vec::new(), tasks };
        let mut step = saving(&self.subagents, &self.conversation, &command);
        if std::mem::take(&mut self.is_calling) {
            step =
                step.with_state(UNSAVED[0], UNSAVED[1], self.cut_off.clone().unwrap_or_default());
        }
        self.conversation.apply(command);
        // It keeps the thread and its tasks from being pruned while any is open.
        self.server
            .append(
                &self.conversation.id,
                step.with_standby(self.conversation.tasks.open().len() > 0),
            )
            .await?;
        self.subagents.follow(&self.conversation);
        Ok(())
    }

    /// Makes a call. One that makes a run is noted first, so that a restart can find what it did.
    pub async fn call(&mut self, call: &ToolCall) -> Result<Command, HostError> {
        self.recover().await?;
        let names = self.subagents.names();
        if call.name == names.start || call.name == names.update {
            let note =
                serde_json::json!({&names.id: call.args[&names.id], "retry": call.args["retry"]});
            self.server
                .append(
                    &self.conversation.id,
                    Step::default().with_state(UNSAVED[0], UNSAVED[1], note),
                )
                .await?;
            self.is_calling = true;
        }
        Ok(self.subagents.call(&self.conversation, call).await)
    }

    /// The outcomes that the host hasn't seen, as far as they fit beside this reply.
    pub async fn notices(&mut self, reply: &[Message]) -> Result<Vec<Message>, HostError> {
        let used: usize = reply.iter().map(|message| message.text().len()).sum();
        self.conversation.reply_limit = Some(REPLY_LIMIT.saturating_sub(used));
        let Command { mut messages, tasks } = self.subagents.notices(&self.conversation).await;
        self.conversation.reply_limit = Some(REPLY_LIMIT);
        self.save(tasks).await?;
        messages.retain(|message| self.needs_roster || !is_roster(message));
        self.needs_roster = false;
        Ok(messages)
    }
}
