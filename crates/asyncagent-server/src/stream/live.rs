//! The events of a graph that makes its own. Where they can't be heard, as on another node, its
//! saved states stand in for them.

use std::sync::Arc;

use asyncagent_asgi_local::{Listener, LiveEvent, Run, Server, ServerError};
use futures::Stream;

use super::{Item, Mark, Modes, ending};
use crate::{error::Result, wire::Values};

/// These marks have this plus the attempt in place of a position, and so follow any that has one.
const ATTEMPTS: usize = 1 << 24;
const SAVED: u8 = 0;
const HEARD: u8 = 1;
const ENDED: usize = 2 * ATTEMPTS;

/// What one reader has had of a run.
struct Reader {
    sent: Mark,
    /// The latest attempt whose states it has heard.
    heard_values_of: Option<u32>,
    /// A run's first event, if any can be heard, comes before its first save.
    steps_before: u64,
}

impl Reader {
    fn takes(&mut self, mark: Mark) -> bool {
        let is_new = mark > self.sent;
        if is_new {
            self.sent = mark;
        }
        is_new
    }

    fn hear(&mut self, event: &LiveEvent) -> Option<Item> {
        if event.mode == "values" && event.namespace.is_empty() {
            self.heard_values_of = Some(event.attempt);
        }
        let mark = Mark(ATTEMPTS + event.attempt as usize, HEARD, event.number);
        self.takes(mark).then(|| Item {
            mark,
            name: event.mode.trim_end_matches("-tuple").into(),
            namespace: event.namespace.clone(),
            json: event.data.get().into(),
        })
    }

    /// The mark of the run's saved state, if that stands in for one that it hasn't heard.
    fn unheard_state(&mut self, run: &Run) -> Option<Mark> {
        let mark = match run.status.is_working() {
            true => Mark(ATTEMPTS + run.attempt as usize, SAVED, run.steps as usize),
            false => Mark(ENDED, SAVED, 0),
        };
        let is_unheard = self.heard_values_of.is_none_or(|attempt| attempt < run.attempt);
        let has_saved = run.steps > self.steps_before || run.status.is_terminal() && run.steps > 0;
        (is_unheard && has_saved && run.open_question().is_none() && self.takes(mark))
            .then_some(mark)
    }
}

pub fn events(
    server: Server,
    run: Arc<Run>,
    (modes, listener): (Modes, &Listener),
    sent: Mark,
) -> impl Stream<Item = Result<Item>> {
    let mut reader = Reader { sent, heard_values_of: None, steps_before: run.steps };
    async_stream::try_stream! {
        let (mut changes, mut seen) = (server.subscribe(&run.thread_id), None);
        loop {
            let (thread, run) = match seen.take() {
                Some(seen) => seen,
                None => match server.thread_and_run(&run.thread_id, &run.id).await {
                    Err(ServerError::NoRun(_) | ServerError::NoThread(_)) => return,
                    found => found?,
                },
            };
            while let Some(event) = listener.take(&run)? {
                if let Some(item) = reader.hear(&event) {
                    yield item;
                }
            }
            if modes.values && let Some(mark) = reader.unheard_state(&run) {
                yield Item::new(mark, "values", &Values::after(&server, &thread, &run).await?);
            }
            if !run.status.is_working() {
                let last = ending(&server, (&thread, &run), modes, ENDED).await?;
                for item in last.filter(|it| it.mark > reader.sent) {
                    yield item;
                }
                return;
            }
            if server.is_stopping() {
                Err(ServerError::Stopped)?;
            }
            seen = tokio::select! {
                biased;
                () = changes.changed() => None,
                () = listener.heard(&run) => Some((thread, run.clone())),
            };
        }
    }
}
