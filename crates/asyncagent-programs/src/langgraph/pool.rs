//! Which process a job goes to.

use std::sync::Arc;

use parking_lot::Mutex;

use super::{
    Project,
    worker::{Death, Worker},
};
use crate::ProgramError;

/// Another process is started once each has this many jobs.
const BUSY: usize = 4;

pub struct Pool {
    project: Project,
    /// Those that take new jobs, and how many there may be.
    workers: Mutex<(Vec<Arc<Worker>>, usize)>,
}

impl Pool {
    pub fn new(project: Project) -> Self {
        Self { workers: Mutex::new((Vec::new(), project.max_workers)), project }
    }

    pub fn least_busy(&self) -> Result<Arc<Worker>, ProgramError> {
        let (workers, most) = &mut *self.workers.lock();
        // The project's files were changed under those that run, which still work.
        if workers.iter().any(|worker| matches!(worker.death.get(), Some(Death::Broken(_)))) {
            *most = (workers.len() - 1).max(1);
        }
        workers.retain(|worker| worker.takes_jobs());
        let best = workers.iter().min_by_key(|worker| (!worker.is_ready(), worker.load())).cloned();
        match best {
            Some(best) if workers.len() >= *most || workers.iter().any(|it| it.load() < BUSY) => {
                Ok(best)
            }
            best => {
                let fresh = Worker::start(&self.project)?;
                workers.push(fresh.clone());
                Ok(best.unwrap_or(fresh))
            }
        }
    }

    /// Nothing says which job crashed a process. So its jobs are split between two that take no
    /// others, and the one that goes on crashing them is soon alone.
    pub fn heir_of(&self, crashed: &Worker) -> Result<Arc<Worker>, ProgramError> {
        let (heirs, count) = &mut *crashed.heirs.lock();
        *count += 1;
        let heir = &mut heirs[*count % 2];
        let worker = heir.upgrade().filter(|it| it.takes_jobs());
        let worker = worker.map_or_else(|| Worker::start(&self.project), Ok)?;
        *heir = Arc::downgrade(&worker);
        Ok(worker)
    }
}
