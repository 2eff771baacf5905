use asyncagent_core::{AsyncSubAgent, TaskRecord};
use foldhash::HashMap;
use parking_lot::Mutex;

use super::{Limit, TaskManager};

impl TaskManager<'_> {
    /// Counts one more live task on a subagent, or names the limit that forbids it. The count
    /// holds until the admission is dropped, by when the task's record should have been noted.
    pub(super) async fn admit(&self, spec: &AsyncSubAgent) -> Result<Admission<'_>, Limit> {
        let (saved, max_tasks) = (&self.conversation().tasks, self.supervisor.max_tasks);
        let verdict = |on_it: usize, all: usize| match () {
            () if on_it >= spec.max_running => {
                Err(Limit::MaxRunning { subagent: spec.name.clone(), limit: spec.max_running })
            }
            () if all >= max_tasks => Err(Limit::MaxTasks(max_tasks)),
            () => Ok(()),
        };
        let mut ever = self.admitted.lock().await;
        if verdict(saved.live_on(&spec.name) + *ever, saved.live() + *ever).is_err() {
            // Some may have ended since they were last seen.
            let under_way = self.under_way.lock().clone();
            let live = self.with_changes(saved.open()).into_iter().filter(TaskRecord::is_live);
            let mut tasks: Vec<_> = live.map(|record| self.task(&record)).collect();
            self.refresh().await;
            tasks.retain(|task| task.read(|machine| machine.record().is_live()));
            let on_it = tasks
                .iter()
                .filter(|task| task.read(|machine| *machine.record().agent_name == *spec.name));
            verdict(
                on_it.count() + under_way.get(&spec.name).unwrap_or(&0),
                tasks.len() + under_way.values().sum::<usize>(),
            )?;
        }
        *ever += 1;
        *self.under_way.lock().entry(spec.name.clone()).or_default() += 1;
        Ok(Admission { under_way: &self.under_way, subagent: spec.name.clone() })
    }
}

pub struct Admission<'a> {
    under_way: &'a Mutex<HashMap<String, usize>>,
    subagent: String,
}

impl Drop for Admission<'_> {
    fn drop(&mut self) {
        self.under_way.lock().get_mut(&self.subagent).into_iter().for_each(|count| *count -= 1);
    }
}
