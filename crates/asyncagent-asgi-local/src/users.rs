//! Keeping users apart. A [`Server`] that acts for a user shows and changes only that user's threads.
//!
//! Reads by id go through [`Server::thread`], searches through [`Server::scoped`], and writes
//! through [`Op::For`], which `decide` checks under the store's lock.

use std::{borrow::Cow, sync::Arc};

use asyncagent_core::JsonMap;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::{RunContext, Server, ServerError, Thread, ThreadQuery, store::Op};

/// With a root's digest, a name still fits in a key of any store's index.
const MAX_NAME: usize = 200;

/// Someone whose threads are their own. Whoever isn't one is the *operator*, and sees all.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "(String, JsonMap)", into = "(String, JsonMap)")]
pub struct User {
    pub(crate) name: Arc<str>,
    pub(crate) context: JsonMap,
}

impl User {
    /// The name has 1 to 200 bytes, and no control characters. It is [fixed](Self::with_context) as `user_id`.
    pub fn new(name: impl AsRef<str>) -> Result<Self, String> {
        let name = name.as_ref();
        match (1..=MAX_NAME).contains(&name.len()) && !name.contains(char::is_control) {
            true => {
                Ok(Self { name: name.into(), context: JsonMap::new() }
                    .with_context("user_id", name))
            }
            false => Err(format!(
                "a user's name must have 1 to {MAX_NAME} bytes, and no control characters"
            )),
        }
    }

    /// Fixes a value in the context of each run that they start, whatever they send.
    pub fn with_context(mut self, key: impl Into<String>, value: impl Into<Value>) -> Self {
        self.context.insert(key.into(), value.into());
        self
    }

    /// Their name.
    pub fn name(&self) -> &str {
        &self.name
    }
}

impl TryFrom<(String, JsonMap)> for User {
    type Error = String;

    fn try_from((name, context): (String, JsonMap)) -> Result<Self, String> {
        Ok(Self { context, ..Self::new(name)? })
    }
}

impl From<User> for (String, JsonMap) {
    fn from(user: User) -> Self {
        (user.name().into(), user.context)
    }
}

impl Thread {
    /// Its user, with the values that were fixed for its latest run.
    pub(crate) fn acting_user(&self) -> Option<User> {
        let name = self.user.clone()?;
        let settings = self.latest().map(|run| &run.settings);
        let fixed = settings
            .into_iter()
            .flat_map(|it| it.context.iter().filter(|(key, _)| it.fixed.contains(key)));
        Some(User {
            name,
            context: fixed.map(|(key, value)| (key.clone(), value.clone())).collect(),
        })
    }
}

impl RunContext {
    /// Whose thread this is, unless it is the operator's.
    pub fn user(&self) -> Option<User> {
        self.thread().acting_user()
    }
}

impl Server {
    /// The same server as this user sees it. What they create is theirs, with all its tasks, and
    /// anyone else's thread isn't found.
    #[must_use]
    pub fn as_user(&self, user: User) -> Self {
        Self { engine: self.engine.clone(), user: Some(user.into()) }
    }

    /// Who it acts for, unless that is the operator.
    pub fn user(&self) -> Option<&User> {
        self.user.as_deref()
    }

    /// Fails if it acts for a user. `deed` completes "only the operator may".
    pub fn require_operator(&self, deed: &'static str) -> Result<(), ServerError> {
        self.user.as_ref().map_or(Ok(()), |_| Err(ServerError::Forbidden(deed)))
    }

    pub(crate) fn user_name(&self) -> Option<Arc<str>> {
        self.user.as_ref().map(|user| user.name.clone())
    }

    /// As the thread's own user sees it.
    pub(crate) fn as_user_of(&self, thread: &Thread) -> Self {
        Self { engine: self.engine.clone(), user: thread.acting_user().map(Arc::new) }
    }

    pub(crate) fn may_see(&self, thread: &Thread) -> bool {
        self.user.as_ref().is_none_or(|user| thread.user.as_ref() == Some(&user.name))
    }

    pub(crate) fn signed(&self, op: Op) -> Op {
        match self.user.clone() {
            Some(user) => Op::For { user, max_live: self.engine.max_tasks_per_user, op: op.into() },
            None => op,
        }
    }

    /// A thread's children are only those of its own user, whoever else names it as a parent.
    pub(crate) async fn scoped<'a>(
        &self,
        query: &'a ThreadQuery,
    ) -> Result<Cow<'a, ThreadQuery>, ServerError> {
        let user = match (self.user_name(), query.parent()) {
            (Some(name), _) => name,
            (None, Some(parent)) if query.user.is_none() => {
                match self.engine.store.thread(&parent.into()).await {
                    Err(error) if error.is_lasting => return Ok(Cow::Borrowed(query)),
                    parent => parent?.and_then(|parent| parent.user.clone()).unwrap_or_default(),
                }
            }
            (None, _) => return Ok(Cow::Borrowed(query)),
        };
        Ok(Cow::Owned(ThreadQuery { user: Some(user), ..query.clone() }))
    }
}
