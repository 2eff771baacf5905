//! What each operation does to a thread. Nothing here does I/O or reads a clock.

use std::sync::Arc;

use asyncagent_core::{ThreadId, Timestamp};

use super::{
    Change, Claim, Ending, Exit, Facts, Hold, Op,
    bounds::{CONTEXT, METADATA, check_files},
    edit::Edit,
    tags,
};
use crate::{NewRun, RunSettings, ServerError, Strategy, Thread, User, thread::Orphans};

/// What an operation does to a thread.
pub fn decide(id: &ThreadId, facts: Facts, op: Op, now: Timestamp) -> Result<Change, ServerError> {
    let Op::For { user, max_live, op } = op else { return decide_for(None, id, facts, op, now) };
    if facts
        .thread
        .as_ref()
        .map_or(facts.damage.is_some(), |it| it.user.as_ref() != Some(&user.name))
    {
        let creates = matches!(*op, Op::CreateThread { .. });
        return Err(if creates { ServerError::ThreadExists } else { ServerError::NoThread }(
            id.clone(),
        ));
    }
    let is_full = facts.live_of_user >= max_live;
    let change = decide_for(Some(&user), id, facts, *op, now)?;
    match is_full && change.dirty && change.subject.is_some() {
        true => Err(ServerError::Limit { name: "max_tasks_per_user", limit: max_live }),
        false => Ok(change),
    }
}

fn decide_for(
    user: Option<&User>,
    id: &ThreadId,
    facts: Facts,
    op: Op,
    now: Timestamp,
) -> Result<Change, ServerError> {
    let Facts { thread, run: wanted, live_under_root, damage, .. } = facts;
    if let Some(damage) = damage {
        let deletes = matches!(op, Op::DeleteThread { idle_before: None });
        return if deletes {
            Ok(Change { dirty: true, ..Change::default() })
        } else {
            Err(damage.into())
        };
    }
    let Some(thread) = thread else { return create(user, id, op, live_under_root, now) };
    let wanted = op.wants_run().and_then(|id| thread.run(id).cloned()).or(wanted);
    let unchanged =
        |subject| Ok(Change { thread: Some(thread.clone()), subject, ..Change::default() });
    let held_by =
        |owner| thread.claim.filter(|_| thread.owner() == Some(owner)).ok_or(ServerError::Replaced);

    let mut edit = Edit::new((*thread).clone(), now);
    match op {
        Op::CreateThread { exists_ok: true, .. } => return unchanged(None),
        Op::CreateThread { .. } => return Err(ServerError::ThreadExists(id.clone())),
        Op::PatchThread { metadata } => {
            Arc::make_mut(&mut edit.thread.metadata).extend(metadata);
            METADATA.check(&edit.thread.metadata)?;
            edit.change.tags = Some(tags(&edit.thread.metadata));
        }
        Op::DeleteThread { idle_before } => {
            let in_use = |since| {
                thread.is_live()
                    || thread.standby
                    || thread.is_stopping()
                    || thread.orphans.is_some()
                    || thread.updated_at >= since
            };
            if idle_before.is_some_and(in_use) {
                return unchanged(None);
            }
            edit.drop_question();
            edit.roll_back();
            return Ok(Change { thread: None, ..edit.done() });
        }
        Op::CreateRun { .. } if wanted.is_some() => return unchanged(wanted),
        Op::CreateRun { run, fresh_id, worker } => {
            check_settings(&run.settings)?;
            check_room(thread.max_tasks.filter(|_| !thread.is_live()), live_under_root)?;
            edit.add_run(*run, user, fresh_id, worker)?;
        }
        Op::Cancel { run_id: Some(run_id), rollback, draft } => {
            let run = wanted.ok_or(ServerError::NoRun(run_id))?;
            edit.keep_draft(draft.filter(|(writer, _)| !rollback && *writer == run.id));
            if !edit.cancel_one(&run.id, rollback) {
                return unchanged(Some(run));
            }
        }
        Op::Cancel { .. } if !thread.is_live() => match thread.has_children && thread.is_task() {
            true => edit.leave(Orphans::All),
            false => return unchanged(None),
        },
        Op::Cancel { rollback: true, .. } => edit.roll_back(),
        Op::Cancel { draft, .. } => {
            edit.keep_draft(draft);
            edit.cancel_all();
        }
        Op::Adopt if thread.has_children => return unchanged(None),
        Op::Adopt => edit.thread.has_children = true,
        Op::Disown => {
            edit.cancel_all();
            edit.thread.standby = false;
            edit.leave(Orphans::All);
        }
        Op::Swept { owner } => {
            held_by(owner)?;
            edit.thread.orphans = None;
        }
        Op::SetPush { run_id, push } => {
            edit.set_webhook(&run_id, push).then_some(()).ok_or(ServerError::NoRun(run_id))?;
        }
        Op::DeleteRun { run_id } => edit.delete_run(wanted.ok_or(ServerError::NoRun(run_id))?)?,
        Op::Claim { worker, graph_id, need }
            if thread.unmet_need().is_some_and(|(graph, unmet)| {
                *graph == graph_id && need.covers().contains(&unmet)
            }) =>
        {
            edit.claim(worker);
        }
        Op::Claim { .. } => return unchanged(None),
        Op::Save { owner, write, .. } if write <= held_by(owner)?.writes => return unchanged(None),
        Op::Save { owner, write, mut step } => {
            check_files(&step)?;
            let hold = if step.lingers { Hold::Lingering } else { held_by(owner)?.hold };
            edit.thread.claim = Some(Claim { owner, writes: write, hold });
            let question = step.question.take();
            edit.save(step);
            question.into_iter().for_each(|question| edit.pause(Arc::unwrap_or_clone(question)));
        }
        Op::Append { step } if step.messages.is_empty() && step.standby.is_none() => {
            edit.set_state(step.state, step.removed_state)
        }
        Op::Append { .. } if thread.need().is_some() => return Err(ServerError::Busy),
        Op::Append { step } => edit.save(step),
        Op::Finish { owner, ending, draft } => {
            held_by(owner)?;
            edit.keep_draft(draft);
            let unfit = match &ending {
                Ending::Success(step) => check_files(step).err(),
                _ => None,
            };
            edit.finish(unfit.map_or(ending, |why| Ending::Error(why.to_string())));
        }
        Op::Wake { owner, fresh_id, worker } => {
            held_by(owner)?;
            let last = thread.last.as_ref().ok_or(ServerError::Replaced)?;
            let mut run = NewRun::new(last.graph_id.clone(), []);
            run.settings = RunSettings {
                strategy: Strategy::Enqueue,
                attended: false,
                ..(*last.settings).clone()
            };
            edit.add_run(run, None, fresh_id, worker)?;
        }
        Op::For { .. } => return Err(ServerError::Forbidden("act for another user")),
        Op::Release { exit: Exit::CleanedUp, .. } if !thread.is_stopping() => {
            return unchanged(None);
        }
        Op::Release { owner, exit } => {
            thread.claim.filter(|claim| claim.owner == owner).ok_or(ServerError::Replaced)?;
            edit.release(exit);
        }
    }
    Ok(edit.done())
}

/// The operations that make sense for a thread that doesn't exist.
fn create(
    user: Option<&User>,
    id: &ThreadId,
    op: Op,
    live_under_root: usize,
    now: Timestamp,
) -> Result<Change, ServerError> {
    let missing = || ServerError::NoThread(id.clone());
    let new_thread = |metadata| {
        METADATA.check(&metadata)?;
        let mut edit = Edit::new(Thread::new(id.clone(), metadata, now), now);
        edit.thread.user = user.map(|user| user.name.clone());
        edit.change.tags = Some(tags(&edit.thread.metadata)).filter(|tags| !tags.is_empty());
        Ok::<_, ServerError>(edit)
    };
    match op {
        Op::CreateThread { metadata, .. } => Ok(new_thread(metadata)?.done()),
        Op::CreateRun { mut run, fresh_id, worker } => {
            let mut edit = new_thread(run.new_thread.take().ok_or_else(missing)?)?;
            check_settings(&run.settings)?;
            check_room(run.max_tasks, live_under_root)?;
            edit.thread.max_tasks = run.max_tasks;
            edit.add_run(*run, user, fresh_id, worker)?;
            Ok(edit.done())
        }
        Op::Save { .. } | Op::Swept { .. } | Op::Finish { .. } | Op::Wake { .. } => {
            Err(ServerError::Replaced)
        }
        _ => Err(missing()),
    }
}

fn check_settings(settings: &RunSettings) -> Result<(), ServerError> {
    METADATA.check(&settings.metadata).and_then(|()| CONTEXT.check(&settings.context))
}

fn check_room(max_tasks: Option<usize>, live_under_root: usize) -> Result<(), ServerError> {
    let reached = max_tasks.filter(|limit| live_under_root >= *limit);
    reached.map_or(Ok(()), |limit| Err(ServerError::Limit { name: "max_tasks", limit }))
}
