use std::sync::Arc;

use asyncagent_core::{AsyncSubAgent, TaskRecord};

use super::Failure;
use crate::{
    tracking::{LOOK_LIMIT, refresh},
    turn::Turn,
};

/// Counts one more live task on a subagent, or names the limit that forbids it.
pub async fn admit(turn: &Turn<'_>, spec: &AsyncSubAgent) -> Result<(), Failure> {
    let mut admitted = turn.admitted.lock().await;
    let saved = &turn.conversation.tasks;
    let (own, all) =
        (admitted.get(spec.name.as_str()).copied().unwrap_or(0), admitted.values().sum::<usize>());
    let verdict = |live_on_it: usize, live: usize| {
        let refuse = |limit: String| {
            Err(Failure::new(format!("{limit} Wait for one to end, or cancel one.")))
        };
        if live_on_it + own >= spec.max_running {
            refuse(format!(
                "`{}` is at its limit `max_running` of {} live tasks.",
                spec.name, spec.max_running
            ))
        } else if live + all >= turn.shared.max_tasks {
            refuse(format!(
                "The limit `max_tasks` of {} live tasks is reached.",
                turn.shared.max_tasks
            ))
        } else {
            Ok(())
        }
    };
    if verdict(saved.live_on(&spec.name), saved.live()).is_err() {
        // Some may have ended since the state was saved.
        let live = saved.open().filter(|record| record.is_live());
        let tasks: Vec<_> = live
            .filter_map(|record| turn.record(record.task_id.as_str()))
            .map(|record| turn.track(&record))
            .collect();
        refresh(&tasks, None, LOOK_LIMIT).await;
        let count = |counts: &dyn Fn(&TaskRecord) -> bool| {
            tasks
                .iter()
                .filter(|task| {
                    task.read(|snapshot| snapshot.record.is_live() && counts(&snapshot.record))
                })
                .count()
        };
        verdict(count(&|record| *record.agent_name == *spec.name), count(&|_| true))?;
    }
    *admitted.entry(Arc::from(spec.name.as_str())).or_default() += 1;
    Ok(())
}
