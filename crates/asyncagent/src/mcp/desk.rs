//! One host's conversation. Its model is the host's, so the thread holds only calls and tasks.

use std::{
    fs::{self, File, TryLockError},
    path::Path,
};

use anyhow::{Result, bail};
use asyncagent_agent::{saved_tasks, saving};
use asyncagent_asgi_local::Server;
use asyncagent_core::{Command, JsonMap, Launch, Message, ThreadId, Unanswered, Uuid, mend};
use asyncagent_middleware::{Conversation, Middleware, is_roster};

pub struct Desk {
    server: Server,
    subagents: Middleware,
    pub conversation: Conversation,
    /// A host that has just started may have forgotten its tasks.
    needs_roster: bool,
    _lock: Option<File>,
}

/// Takes a conversation for as long as the file stays open. `None` if another process has it.
fn try_lock(store: &Path, id: &str) -> Result<Option<File>> {
    let mut folder = store.as_os_str().to_owned();
    folder.push("-hosts");
    fs::create_dir_all(&folder)?;
    let file = File::create(
        Path::new(&folder).join(Uuid::new_v5(&Uuid::NAMESPACE_OID, id.as_bytes()).to_string()),
    )?;
    match file.try_lock() {
        Ok(()) => Ok(Some(file)),
        Err(TryLockError::WouldBlock) => Ok(None),
        Err(TryLockError::Error(error)) => Err(error.into()),
    }
}

/// The conversation for a host in this folder. A second window of the same host gets the next one.
fn choose(
    store: Option<&Path>,
    named: Option<&str>,
    host: &str,
) -> Result<(ThreadId, Option<File>)> {
    let folder = std::env::current_dir()?;
    for window in 1.. {
        let own = Uuid::new_v5(
            &Uuid::NAMESPACE_OID,
            format!("{window} {host:?} {}", folder.display()).as_bytes(),
        );
        let id = named.map_or_else(|| own.into(), ThreadId::from);
        let Some(store) = store else { return Ok((id, None)) };
        match try_lock(store, id.as_str())? {
            Some(lock) => return Ok((id, Some(lock))),
            None if named.is_some() => break,
            None => {}
        }
    }
    bail!(
        "another host is using this conversation: give each its own `--thread`, or leave that out"
    )
}

impl Desk {
    pub async fn open(
        server: &Server,
        subagents: &Middleware,
        store: Option<&Path>,
        named: Option<&str>,
        host: &str,
    ) -> Result<Self> {
        let (id, lock) = choose(store, named, host)?;
        let purpose = format!("The MCP host {host}, in {}", std::env::current_dir()?.display());
        let metadata = JsonMap::from_iter([(Launch::DESCRIPTION.into(), purpose.into())]);
        let thread = server.create_thread_as(&id, metadata, true).await?;
        if thread.run_count > 0 {
            bail!("the conversation `{id}` is a chat: choose another `--thread`");
        }
        let mut conversation = subagents.conversation(id);
        conversation.tasks = saved_tasks(subagents, &server.state(&thread).await?)?;
        let needs_roster = conversation.tasks.live() > 0;
        // The last call may have been cut off after its launch was sent.
        let last = server
            .messages(&thread.id, thread.message_count.saturating_sub(1)..thread.message_count)
            .await?;
        conversation.messages = mend(last, Unanswered::Interrupted);
        let mut desk = Self {
            server: server.clone(),
            subagents: subagents.clone(),
            conversation,
            needs_roster,
            _lock: lock,
        };
        desk.save(subagents.settle(&desk.conversation).await).await?;
        desk.conversation.messages.clear();
        Ok(desk)
    }

    pub async fn save(&mut self, command: Command) -> Result<()> {
        if !command.is_empty() {
            let step = saving(&self.subagents, &self.conversation, &command);
            self.conversation.tasks.extend(command.tasks);
            // It keeps the thread and its tasks from being pruned while any is open.
            let step = step.with_standby(self.conversation.tasks.open().len() > 0);
            self.server.append(&self.conversation.id, step).await?;
        }
        Ok(())
    }

    /// Makes a call. One that `launches` is saved first, so that a restart can find what it did.
    /// One whose reply `is_unread` uses up no outcome.
    pub async fn call(
        &mut self,
        call: Message,
        launches: bool,
        is_unread: impl FnOnce() -> bool,
    ) -> Result<Command> {
        self.conversation.messages.clear();
        self.conversation.push(call);
        if launches {
            self.server
                .append(&self.conversation.id, self.conversation.messages.clone().into())
                .await?;
        }
        let command = self.subagents.run_tools(&self.conversation).await;
        self.conversation.messages.clear();
        if is_unread() {
            return Ok(Command::default());
        }
        let kept = if launches { command.messages.clone() } else { Vec::new() };
        self.save(Command { messages: kept, tasks: command.tasks.clone() }).await?;
        Ok(command)
    }

    /// The outcomes that the host hasn't seen.
    pub async fn notices(&mut self) -> Result<Vec<Message>> {
        let Command { mut messages, tasks } = self.subagents.notices(&self.conversation).await;
        self.save(Command { messages: Vec::new(), tasks }).await?;
        messages.retain(|message| self.needs_roster || !is_roster(message));
        self.needs_roster = false;
        Ok(messages)
    }
}
