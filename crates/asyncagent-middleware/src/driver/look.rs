//! Asking servers about many tasks at once.

use std::{ops::Range, sync::Arc, time::Duration};

use asyncagent_core::{Client, ClientError, Observation, TaskRef, check_each};
use futures::{FutureExt, StreamExt, future::join_all, stream};
use tokio::time::{Instant, timeout_at};

use super::Task;
use crate::machine::{Event, Probe};

/// Looks at these tasks' runs, in one batch a server. A batch may leave out progress.
pub async fn look(tasks: &[Arc<Task>], with_progress: bool, limit: Duration) {
    let mut servers: Vec<Vec<&Arc<Task>>> = Vec::new();
    for task in tasks {
        match servers.iter_mut().find(|batch| Arc::ptr_eq(&batch[0].link, &task.link)) {
            Some(batch) => batch.push(task),
            None => servers.push(vec![task]),
        }
    }
    join_all(servers.into_iter().map(|batch| on_one_server(batch, with_progress, limit))).await;
}

/// The probes that have no answer yet. They fail when this is dropped, so that none is left out.
struct Unanswered<'a> {
    probes: Vec<Option<(&'a Arc<Task>, Probe)>>,
    limit: Duration,
}

impl<'a> Unanswered<'a> {
    /// Gives a probe its answer. Returns its task, if that has revealed a run to look at.
    fn answer(
        &mut self,
        place: usize,
        answer: Result<Observation, ClientError>,
        notes: Vec<String>,
    ) -> Option<&'a Arc<Task>> {
        let (task, probe) = self.probes.get_mut(place)?.take()?;
        if !notes.is_empty() {
            task.handle(Event::Notes(&probe, notes));
        }
        let revealed_a_run = answer.as_ref().is_ok_and(|seen| seen.next_run.is_some());
        task.handle(Event::Seen(&probe, answer));
        (revealed_a_run && task.read(|machine| machine.wants_look())).then_some(task)
    }
}

impl Drop for Unanswered<'_> {
    fn drop(&mut self) {
        // Dropped with its runtime, it has nobody to tell.
        if tokio::runtime::Handle::try_current().is_ok() {
            for (task, probe) in self.probes.drain(..).flatten() {
                let late = ClientError::Unreachable(format!("no answer in {:?}", self.limit));
                task.handle(Event::Seen(&probe, Err(late)));
            }
        }
    }
}

async fn on_one_server(mut tasks: Vec<&Arc<Task>>, with_progress: bool, limit: Duration) {
    let deadline = Instant::now() + limit;
    while let Some(link) = tasks.first().map(|task| task.link.clone()) {
        let mut probes = Vec::with_capacity(tasks.len());
        for task in tasks.drain(..) {
            let machine = &mut task.state.lock().machine;
            probes.extend(machine.probes(with_progress).map(|probe| (task, probe)));
        }
        probes.sort_by_key(|(_, probe)| !probe.exact);
        let runs: Vec<_> = probes.iter().map(|(_, probe)| probe.task.clone()).collect();
        let (exact, rough) = runs.split_at(probes.partition_point(|(_, probe)| probe.exact));
        let mut unanswered = Unanswered { probes: probes.into_iter().map(Some).collect(), limit };

        let one_by_one = match exact {
            [] => stream::empty().boxed(),
            [run] => link.client.check(run).map(|answer| (0, answer)).into_stream().boxed(),
            runs => check_each(runs.iter().map(|run| link.client.check(run)).collect()),
        };
        let together =
            if rough.is_empty() { stream::empty().boxed() } else { link.client.check_batch(rough) };
        let together = together.map(|(place, answer)| (exact.len() + place, answer));
        let mut answers = stream::select(one_by_one, together);
        let mut with_notes = Vec::new();
        // Each answer counts as it comes, so that a slow one costs only itself.
        while let Ok(Some((place, answer))) = timeout_at(deadline, answers.next()).await {
            let known = unanswered
                .probes
                .get(place)
                .and_then(Option::as_ref)
                .map(|(_, probe)| probe.notes_from);
            match (answer, known) {
                (Ok(seen), Some(known)) if seen.notes > known => {
                    with_notes.push((place, known, seen))
                }
                (answer, _) => tasks.extend(unanswered.answer(place, answer, Vec::new())),
            }
        }
        if with_notes.is_empty() {
            continue;
        }

        let (client, runs) = (&*link.client, &runs);
        let fetch = |(place, known, seen): (usize, usize, Observation)| async move {
            (place, notes(client, &runs[place], known..seen.notes).await, seen)
        };
        let mut answers = check_each(with_notes.into_iter().map(fetch).collect());
        while let Ok(Some((_, (place, notes, seen)))) = timeout_at(deadline, answers.next()).await {
            tasks.extend(match notes {
                Ok(notes) => unanswered.answer(place, Ok(seen), notes),
                Err(error) => unanswered.answer(place, Err(error), Vec::new()),
            });
        }
    }
}

/// At least those of a run's notes whose numbers are in the range.
pub async fn notes(
    client: &dyn Client,
    run: &TaskRef,
    range: Range<usize>,
) -> Result<Vec<String>, ClientError> {
    let mut notes = Vec::new();
    while notes.len() < range.len() {
        let more = client.notes(run, range.start + notes.len()).await?;
        if more.is_empty() {
            return Err(ClientError::BadReply("it lacks notes that the run has sent".into()));
        }
        notes.extend(more);
    }
    Ok(notes)
}
