use std::{
    collections::{BTreeMap, BTreeSet, HashMap, HashSet},
    ops::Range,
    sync::Arc,
};

use async_trait::async_trait;
use asyncagent_core::{File, JsonMap, Message, RunId, ThreadId, Timestamp};
use parking_lot::RwLock;

use serde_json::Value;

use super::{
    Abandoned, Change, Delivery, Facts, Found, FoundRun, Immediate, Need, NodeId, Op, StateQuery,
    Store, StoreError, decide, state::State,
};
use crate::{Letter, Run, RunQuery, ServerError, Thread, ThreadQuery};

/// Keeps threads until they are deleted or the process ends.
#[derive(Clone)]
pub struct MemoryStore {
    node: NodeId,
    data: Arc<RwLock<Data>>,
}

#[derive(Default)]
struct Data {
    /// The one node that is alive.
    node: Option<NodeId>,
    refuses_writes: bool,
    threads: HashMap<ThreadId, Entry>,
    children: HashMap<Box<str>, HashSet<ThreadId>>,
    of_user: HashMap<Box<str>, HashSet<ThreadId>>,
    live_under_root: BTreeMap<String, usize>,
    unclaimed: BTreeSet<(Arc<str>, Need, String, Timestamp, ThreadId)>,
    webhooks: HashMap<String, (Timestamp, Delivery)>,
    due: BTreeSet<(Timestamp, String)>,
}

struct Entry {
    thread: Arc<Thread>,
    /// Ordered by number.
    runs: Vec<Arc<Run>>,
    messages: Vec<Message>,
    inbox: Vec<Letter>,
    blobs: BTreeMap<String, Arc<[u8]>>,
    state: Option<Box<State>>,
}

impl MemoryStore {
    /// An empty store.
    pub fn new() -> Self {
        Self { node: NodeId::nil(), data: Arc::default() }.reopen()
    }

    /// The same threads as a restarted process would find them, for testing recovery.
    pub fn reopen(&self) -> Self {
        let node = NodeId::new_v4();
        self.data.write().node = Some(node);
        Self { node, data: self.data.clone() }
    }

    /// Fails every write, as a full disk or a database that is down would, for testing.
    pub fn refuse_writes(&self, refuse: bool) {
        self.data.write().refuses_writes = refuse;
    }

    fn read<T>(&self, id: &ThreadId, read: impl FnOnce(&Entry) -> T) -> Option<T> {
        self.data.read().threads.get(id).map(read)
    }
}

impl Default for MemoryStore {
    fn default() -> Self {
        Self::new()
    }
}

fn slice<T: Clone>(items: &[T], range: Range<usize>) -> Vec<T> {
    items.get(range.start..range.end.min(items.len())).unwrap_or_default().to_vec()
}

fn regroup(
    groups: &mut HashMap<Box<str>, HashSet<ThreadId>>,
    id: &ThreadId,
    [old, new]: [Option<&str>; 2],
) {
    if old == new {
        return;
    }
    if let Some(old) = old
        && let Some(members) = groups.get_mut(old)
        && members.remove(id)
        && members.is_empty()
    {
        groups.remove(old);
    }
    if let Some(new) = new {
        groups.entry(new.into()).or_default().insert(id.clone());
    }
}

impl Entry {
    fn run(&self, id: &RunId) -> Option<Arc<Run>> {
        self.runs.iter().rfind(|run| run.id == *id).cloned()
    }

    fn write(&mut self, change: &Change) {
        self.messages.truncate(change.first_message);
        // Most tasks stay at two messages and one run, so spare capacity would double their size.
        if self.messages.len() < 2 {
            self.messages.reserve_exact(change.messages.len().max(2 - self.messages.len()));
        }
        self.messages.extend_from_slice(&change.messages);
        for write in &change.state {
            self.state.get_or_insert_default().write(write.clone());
        }
        for name in &change.removed_state {
            self.state.get_or_insert_default().remove(name);
        }
        for (position, letter) in &change.inbox {
            self.inbox.truncate(*position);
            self.inbox.push(letter.clone());
        }
        self.blobs.extend(change.blobs.iter().cloned());
        for run in &change.runs {
            match self.runs.binary_search_by_key(&run.number, |known| known.number) {
                Ok(place) => self.runs[place] = run.clone(),
                Err(place) => self.runs.insert(place, run.clone()),
            }
        }
        for deleted in &change.deleted_runs {
            self.runs.retain(|run| run.id != deleted.id);
        }
    }
}

impl Data {
    fn apply(&mut self, id: ThreadId, op: Op, now: Timestamp) -> Result<Change, ServerError> {
        let entry = self.threads.get(&id);
        let before = entry.map(|entry| entry.thread.clone());
        let facts = Facts {
            thread: before.clone(),
            run: op.wants_run().and_then(|run_id| entry?.run(run_id)),
            live_under_root: op
                .wants_root(before.as_deref())
                .and_then(|root| self.live_under_root.get(&*root))
                .map_or(0, |n| *n),
            live_of_user: op.wants_user(before.as_deref()).map_or(0, |user| {
                self.live_under_root
                    .range(Thread::live_roots_of(user))
                    .map(|(_, count)| count)
                    .sum()
            }),
            damage: None,
        };
        let change = decide(&id, facts, op, now)?;
        if !change.dirty {
            return Ok(change);
        }
        self.reindex(&id, before.as_deref(), change.thread.as_deref());
        for delivery in &change.webhooks {
            self.schedule(delivery.clone(), now);
        }
        let Some(thread) = &change.thread else {
            self.threads.remove(&id);
            return Ok(change);
        };
        let entry = self.threads.entry(id).or_insert_with(|| Entry {
            thread: thread.clone(),
            runs: Vec::new(),
            messages: Vec::new(),
            inbox: Vec::new(),
            blobs: BTreeMap::new(),
            state: None,
        });
        entry.thread = thread.clone();
        entry.write(&change);
        Ok(change)
    }

    fn reindex(&mut self, id: &ThreadId, before: Option<&Thread>, after: Option<&Thread>) {
        regroup(&mut self.children, id, [before, after].map(|thread| thread?.parent()));
        regroup(&mut self.of_user, id, [before, after].map(|thread| thread?.user.as_deref()));
        let [old, new] = [before, after].map(|thread| thread.and_then(Thread::live_root));
        if old != new {
            if let Some(old) = old {
                match self.live_under_root.get_mut(&*old) {
                    Some(count) if *count > 1 => *count -= 1,
                    _ => drop(self.live_under_root.remove(&*old)),
                }
            }
            if let Some(new) = new {
                *self.live_under_root.entry(new.into()).or_default() += 1;
            }
        }

        let [old, new] = [before, after].map(|thread| {
            let (graph_id, need) = thread?.unmet_need()?;
            Some((
                graph_id.clone(),
                need,
                thread?.user_key().into(),
                thread?.updated_at,
                id.clone(),
            ))
        });
        old.map(|old| self.unclaimed.remove(&old));
        self.unclaimed.extend(new);
    }

    fn schedule(&mut self, delivery: Delivery, due: Timestamp) {
        self.unschedule(&delivery.id);
        self.due.insert((due, delivery.id.clone()));
        self.webhooks.insert(delivery.id.clone(), (due, delivery));
    }

    fn unschedule(&mut self, id: &str) -> Option<Delivery> {
        let (id, (due, delivery)) = self.webhooks.remove_entry(id)?;
        self.due.remove(&(due, id));
        Some(delivery)
    }

    /// From this user on.
    fn unclaimed(
        &self,
        graph_id: &str,
        need: Need,
        from: &str,
    ) -> impl Iterator<Item = (&ThreadId, &String)> + use<'_> {
        let first: (Arc<str>, _, _, _, _) =
            (graph_id.into(), need, from.into(), Timestamp::MIN, "".into());
        let (graph_id, entries) = (first.0.clone(), self.unclaimed.range(first..));
        entries
            .take_while(move |it| it.0 == graph_id && it.1 == need)
            .map(|(_, _, user, _, id)| (id, user))
    }

    fn candidates(&self, query: &ThreadQuery) -> Vec<Arc<Thread>> {
        let thread = |id| Some(self.threads.get::<ThreadId>(id)?.thread.clone());
        match (&query.ids, query.parent()) {
            (Some(ids), _) => ids.iter().filter_map(thread).collect(),
            (None, Some(parent)) => {
                self.children.get(parent).into_iter().flatten().filter_map(thread).collect()
            }
            (None, None) => {
                self.entries(query.user.as_deref()).map(|entry| entry.thread.clone()).collect()
            }
        }
    }

    /// Those of a user, or all.
    fn entries(&self, user: Option<&str>) -> Box<dyn Iterator<Item = &Entry> + '_> {
        match user.filter(|user| !user.is_empty()) {
            Some(user) => {
                Box::new(self.of_user.get(user).into_iter().flatten().map(|id| &self.threads[id]))
            }
            None => Box::new(self.threads.values()),
        }
    }
}

impl Immediate for MemoryStore {
    fn commit_one(&self, id: ThreadId, op: Op, now: Timestamp) -> Result<Change, ServerError> {
        let mut data = self.data.write();
        if data.node != Some(self.node) {
            return Err(StoreError::new("it was closed or reopened").into());
        }
        if data.refuses_writes {
            return Err(StoreError::new("it was told to refuse writes").into());
        }
        data.apply(id, op, now)
    }
}

#[async_trait]
impl Store for MemoryStore {
    fn node(&self) -> NodeId {
        self.node
    }

    async fn commit(
        &self,
        batch: Vec<(ThreadId, Op)>,
        now: Timestamp,
    ) -> Result<Vec<Result<Change, ServerError>>, StoreError> {
        Ok(batch.into_iter().map(|(id, op)| self.commit_one(id, op, now)).collect())
    }

    fn immediate(&self) -> Option<&dyn Immediate> {
        Some(self)
    }

    async fn thread(&self, id: &ThreadId) -> Result<Option<Arc<Thread>>, StoreError> {
        Ok(self.read(id, |entry| entry.thread.clone()))
    }

    async fn run(
        &self,
        thread: Option<&ThreadId>,
        id: &RunId,
    ) -> Result<Option<Arc<Run>>, StoreError> {
        Ok(match thread {
            Some(thread) => self.read(thread, |entry| entry.run(id)).flatten(),
            None => self.data.read().threads.values().find_map(|entry| entry.run(id)),
        })
    }

    async fn runs(&self, query: &RunQuery) -> Result<Vec<FoundRun>, StoreError> {
        let mut runs = match &query.thread_id {
            Some(thread) => self.read(thread, |entry| entry.runs.clone()).unwrap_or_default(),
            None => self
                .data
                .read()
                .entries(query.user.as_deref())
                .flat_map(|entry| entry.runs.clone())
                .collect(),
        };
        if query.thread_id.is_none() {
            runs.sort_by_key(|run| (run.created_at, run.number, run.id.clone()));
        }
        let matches = runs.into_iter().rev().filter(|run| query.matches(run));
        Ok(matches
            .skip(query.offset)
            .take(query.limit.unwrap_or(usize::MAX))
            .map(Found::Whole)
            .collect())
    }

    async fn messages(
        &self,
        id: &ThreadId,
        range: Range<usize>,
    ) -> Result<Vec<Message>, StoreError> {
        Ok(self.read(id, |entry| slice(&entry.messages, range)).unwrap_or_default())
    }

    async fn inbox(&self, id: &ThreadId, range: Range<usize>) -> Result<Vec<Letter>, StoreError> {
        Ok(self.read(id, |entry| slice(&entry.inbox, range)).unwrap_or_default())
    }

    async fn blob(&self, id: &ThreadId, name: &str) -> Result<Option<Arc<[u8]>>, StoreError> {
        Ok(self.read(id, |entry| entry.blobs.get(name).cloned()).flatten())
    }

    async fn blobs(&self, id: &ThreadId, prefix: &str) -> Result<Vec<File>, StoreError> {
        let list = |entry: &Entry| {
            let blobs = entry
                .blobs
                .range(prefix.to_owned()..)
                .take_while(|(name, _)| name.starts_with(prefix));
            blobs.map(|(name, bytes)| File::new(name, bytes.len() as u64)).collect()
        };
        Ok(self.read(id, list).unwrap_or_default())
    }

    async fn state(&self, id: &ThreadId, query: StateQuery) -> Result<JsonMap, StoreError> {
        Ok(self
            .read(id, |entry| Some(entry.state.as_ref()?.read(query)))
            .flatten()
            .unwrap_or_default())
    }

    async fn shelf(
        &self,
        id: &ThreadId,
        key: &str,
        label: &str,
        limit: usize,
    ) -> Result<(Vec<Value>, usize), StoreError> {
        let shelf = |entry: &Entry| Some(entry.state.as_ref()?.shelf(key, label, limit));
        Ok(self.read(id, shelf).flatten().unwrap_or_default())
    }

    async fn search(&self, query: &ThreadQuery) -> Result<Vec<Found<Thread>>, StoreError> {
        let candidates = self.data.read().candidates(query);
        Ok(query.page(candidates.into_iter()).into_iter().map(Found::Whole).collect())
    }

    async fn count(&self, query: &ThreadQuery) -> Result<usize, StoreError> {
        let candidates = self.data.read().candidates(query);
        Ok(query.count(candidates.into_iter()))
    }

    async fn unclaimed(
        &self,
        graph_id: &str,
        need: Need,
        after: &str,
        limit: usize,
    ) -> Result<Vec<(ThreadId, String)>, StoreError> {
        let (data, next) = (self.data.read(), format!("{after}\0"));
        let around = |need| {
            let earlier = data.unclaimed(graph_id, need, "").take_while(|(_, user)| **user < next);
            data.unclaimed(graph_id, need, &next).chain(earlier)
        };
        Ok(need
            .each()
            .flat_map(around)
            .take(limit)
            .map(|(id, user)| (id.clone(), user.clone()))
            .collect())
    }

    async fn count_queued(&self, graph_id: &str) -> Result<usize, StoreError> {
        let data = self.data.read();
        Ok(Need::Run.each().map(|need| data.unclaimed(graph_id, need, "").count()).sum())
    }

    async fn abandoned(&self) -> Result<Vec<Abandoned>, StoreError> {
        let data = self.data.read();
        let threads = data.threads.values().map(|entry| &entry.thread);
        let gone = |thread: &&Arc<Thread>| {
            thread.claim.is_some_and(|claim| Some(claim.owner.node) != data.node)
        };
        let mut threads: Vec<_> = threads.filter(gone).cloned().collect();
        threads.sort_by(|a, b| (a.updated_at, &a.id).cmp(&(b.updated_at, &b.id)));
        Ok(threads.iter().map(|thread| Abandoned::new(thread.id.clone(), Some(thread))).collect())
    }

    async fn take_webhooks(
        &self,
        now: Timestamp,
        until: Timestamp,
        limit: usize,
    ) -> Result<(Vec<Delivery>, Option<Timestamp>), StoreError> {
        let mut data = self.data.write();
        let due = data.due.iter().take_while(|(due, _)| *due <= now).take(limit);
        let mut taken: Vec<_> = due.map(|(_, id)| data.webhooks[id].1.clone()).collect();
        for delivery in &mut taken {
            delivery.attempts += 1;
            data.schedule(delivery.clone(), until);
        }
        Ok((taken, data.due.first().map(|(due, _)| *due)))
    }

    async fn settle_webhook(
        &self,
        id: &str,
        retry_at: Option<(Timestamp, u32)>,
    ) -> Result<(), StoreError> {
        let mut data = self.data.write();
        if let Some((delivery, (due, attempts))) = data.unschedule(id).zip(retry_at) {
            data.schedule(Delivery { attempts, ..delivery }, due);
        }
        Ok(())
    }

    async fn close(&self) {
        self.data.write().node.take_if(|node| *node == self.node);
    }
}
