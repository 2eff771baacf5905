//! Lock, load, decide, write: the same few statements however large the batch.

use std::{
    collections::{BTreeSet, HashMap},
    sync::Arc,
};

use asyncagent_asgi_local::{
    Run, ServerError, Thread, ThreadStatus,
    store::{Change, Facts, NodeId, Op, StoreError},
};
use asyncagent_core::{RunId, ThreadId, Timestamp};
use deadpool_postgres::Object;

use super::{
    database::{key, query},
    read::{self, RUNS, THREADS},
    writes::Writes,
};
use crate::{
    damage::{Damage, Result, decide, failure},
    parts::{Parts, Stored},
    rows::status_code,
};

pub type Key = Vec<u8>;

/// Advisory locks also cover threads that don't exist yet. Every node takes them in one order:
/// threads, then roots, then users, each sorted.
async fn lock(client: &Object, space: i32, keys: &[Key]) -> Result<()> {
    let sql = "SELECT pg_advisory_xact_lock($1, hash) FROM
               (SELECT DISTINCT hashtext(encode(key, 'escape')) AS hash FROM unnest($2::bytea[]) AS key ORDER BY 1) AS hashes";
    query(client, sql, &[&(1634951527 + space), &keys]).await.map(drop)
}

/// What a batch has read, as its own earlier operations have changed it.
#[derive(Default)]
struct Loaded {
    threads: HashMap<Key, Result<Stored<Thread>, StoreError>>,
    runs: HashMap<(Key, RunId), Result<Arc<Run>, StoreError>>,
    live_under_root: HashMap<Key, usize>,
    live_of_user: HashMap<String, usize>,
}

/// Damage is one operation's error. Any other is the batch's.
fn sort_out<T>(read: Result<T>) -> Result<Result<T, StoreError>> {
    match read {
        Err(error) if error.is::<Damage>() => Ok(Err(failure(error))),
        read => read.map(Ok),
    }
}

async fn load(client: &Object, parts: &Parts, batch: &[(ThreadId, Op)]) -> Result<Loaded> {
    let ids: Vec<_> = batch.iter().map(|(id, _)| key(id.as_str())).collect();
    // A later statement than the lock, so that it sees what the lock's last holder wrote.
    lock(client, 1, &ids).await?;
    let mut loaded = Loaded::default();
    for (id, thread) in
        read::records(client, parts, THREADS, ("WHERE id = ANY($1)", &[&ids])).await?
    {
        loaded.threads.insert(id, sort_out(thread)?);
    }
    loaded.set_aside_the_damaged(client).await?;

    let (mut wanted, mut roots, mut users) = (Vec::new(), Vec::new(), BTreeSet::new());
    for (id, (_, op)) in ids.iter().zip(batch) {
        let thread = loaded.threads.get(id).and_then(|thread| Some(&*thread.as_ref().ok()?.record));
        wanted.extend(op.wants_run().filter(|_| thread.is_some()).map(|run_id| (id, run_id)));
        roots.extend(op.wants_root(thread).map(|root| key(&root)));
        // An earlier operation of the batch may end the thread.
        users.extend(op.wants_user(None));
    }
    loaded.load_runs(client, parts, &wanted).await?;
    if !roots.is_empty() {
        lock(client, 2, &roots).await?;
        let sql = "SELECT live_root, count(*) FROM asyncagent_threads WHERE live_root = ANY($1) GROUP BY 1";
        let counts = query(client, sql, &[&roots]).await?;
        loaded
            .live_under_root
            .extend(counts.iter().map(|row| (row.get(0), row.get::<_, i64>(1) as usize)));
    }
    if !users.is_empty() {
        lock(client, 3, &Vec::from_iter(users.iter().map(|user| key(user)))).await?;
        let ranges = users.iter().map(|user| Thread::live_roots_of(user));
        let (starts, ends): (Vec<_>, Vec<_>) =
            ranges.map(|it| (key(&it.start), key(&it.end))).unzip();
        let sql = "SELECT (SELECT count(*) FROM asyncagent_threads WHERE live_root >= low AND live_root < high)
               FROM unnest($1::bytea[], $2::bytea[]) WITH ORDINALITY AS keys (low, high, place) ORDER BY place";
        let counts = query(client, sql, &[&starts, &ends]).await?;
        let counts = counts.iter().map(|row| row.get::<_, i64>(0) as usize);
        loaded.live_of_user.extend(users.into_iter().map(String::from).zip(counts));
    }
    Ok(loaded)
}

impl Loaded {
    /// Takes them out of every queue and count. Their JSON stays, for whoever would mend it.
    async fn set_aside_the_damaged(&self, client: &Object) -> Result<()> {
        let damaged: Vec<_> =
            self.threads.iter().filter_map(|(id, thread)| thread.is_err().then_some(id)).collect();
        if !damaged.is_empty() {
            let sql = "UPDATE asyncagent_threads SET status = $2, live_root = NULL, unmet_graph = NULL, claimed_by = NULL WHERE id = ANY($1)";
            query(client, sql, &[&damaged, &status_code(ThreadStatus::Error)]).await?;
        }
        Ok(())
    }

    async fn load_runs(
        &mut self,
        client: &Object,
        parts: &Parts,
        wanted: &[(&Key, &RunId)],
    ) -> Result<()> {
        if wanted.is_empty() {
            return Ok(());
        }
        let ids: Vec<_> = wanted.iter().map(|(_, id)| key(id.as_str())).collect();
        for (thread, run) in
            read::records::<Run>(client, parts, RUNS, ("WHERE id = ANY($1)", &[&ids])).await?
        {
            match sort_out(run)? {
                Ok(run) => _ = self.runs.insert((thread, run.record.id.clone()), Ok(run.record)),
                // Its id can't be read, so it may be any that is wanted of its thread.
                Err(damage) => {
                    for (_, id) in wanted.iter().filter(|(wanted, _)| **wanted == thread) {
                        self.runs
                            .entry((thread.clone(), (*id).clone()))
                            .or_insert(Err(damage.clone()));
                    }
                }
            }
        }
        Ok(())
    }

    fn facts(&self, thread: &Key, op: &Op) -> Facts {
        let mut facts = Facts::default();
        match self.threads.get(thread) {
            Some(Err(damage)) => facts.damage = Some(damage.clone()),
            stored => facts.thread = stored.and_then(|it| Some(it.as_ref().ok()?.record.clone())),
        }
        let is_at_hand = |id: &RunId| facts.thread.as_ref().is_some_and(|it| it.run(id).is_some());
        let wanted = op.wants_run().filter(|id| !is_at_hand(id));
        match wanted
            .and_then(|id| self.runs.get(&(thread.clone(), id.clone())))
            .cloned()
            .transpose()
        {
            Ok(run) => facts.run = run,
            Err(damage) => facts.damage = Some(damage),
        }
        let root = op.wants_root(facts.thread.as_deref());
        facts.live_under_root =
            root.and_then(|root| self.live_under_root.get(&key(&root)).copied()).unwrap_or(0);
        let user = op.wants_user(facts.thread.as_deref());
        facts.live_of_user =
            user.and_then(|user| self.live_of_user.get(user).copied()).unwrap_or(0);
        facts
    }

    fn take_in(&mut self, thread: Key, change: &Change, stored: Option<Stored<Thread>>) {
        let before = self.threads.remove(&thread).and_then(Result::ok).map(|before| before.record);
        for (thread, step) in [(&before, -1), (&change.thread, 1)] {
            if let Some(thread) = thread
                && let Some(root) = thread.live_root()
            {
                let of_root = self.live_under_root.entry(key(&root)).or_default();
                for count in
                    self.live_of_user.get_mut(thread.user_key()).into_iter().chain([of_root])
                {
                    *count = count.saturating_add_signed(step);
                }
            }
        }
        self.runs.extend(
            change.runs.iter().map(|run| ((thread.clone(), run.id.clone()), Ok(run.clone()))),
        );
        change
            .deleted_runs
            .iter()
            .for_each(|run| _ = self.runs.remove(&(thread.clone(), run.id.clone())));
        match stored {
            Some(stored) => _ = self.threads.insert(thread, Ok(stored)),
            None => self.runs.retain(|(known, _), _| *known != thread),
        }
    }
}

/// Everything between `BEGIN` and `COMMIT`.
pub async fn apply(
    client: &Object,
    parts: &Parts,
    node: NodeId,
    batch: Vec<(ThreadId, Op)>,
    now: Timestamp,
) -> Result<Vec<Result<Change, ServerError>>> {
    let (mut loaded, mut writes, mut outcomes) =
        (load(client, parts, &batch).await?, Writes::default(), Vec::new());
    for (id, op) in batch {
        let thread = key(id.as_str());
        let outcome = decide(&id, loaded.facts(&thread, &op), op, now);
        if let Ok(change @ Change { dirty: true, .. }) = &outcome {
            let before = loaded.threads.get(&thread).and_then(|before| before.as_ref().ok());
            let stored = writes.add(parts, &id, before, change)?;
            loaded.take_in(thread, change, stored);
        }
        if let Err(ServerError::Damaged(_)) = outcome {
            writes.touch(&id);
        }
        outcomes.push(outcome);
    }
    writes.store(client, node, now).await?;
    Ok(outcomes)
}
