//! The events of a graph that makes its own. Where they can't be heard, as on another node, its
//! saved states stand in for them.

use std::sync::Arc;

use asyncagent_asgi_local::{Listener, Run, Server, ServerError};
use futures::Stream;

use super::{Item, Mark, Modes, ending};
use crate::{error::Result, wire::Values};

/// These marks have this plus the attempt in place of a position, and so follow any that has one.
const ATTEMPTS: usize = 1 << 24;
const SAVED: u8 = 0;
const HEARD: u8 = 1;
const ENDED: usize = 2 * ATTEMPTS;

pub fn events(
    server: Server,
    run: Arc<Run>,
    (modes, listener): (Modes, &Listener),
    mut sent: Mark,
) -> impl Stream<Item = Result<Item>> {
    async_stream::try_stream! {
            let (mut changes, mut heard_values_of) = (server.subscribe(&run.thread_id), None);
            // Its first event, if any can be heard, comes before its first save.
    let (mut seen, steps_before) = (None, run.steps);
            loop {
                let (thread, run) = match seen.take() {
                    Some(seen) => seen,
                    None => match server.thread_and_run(&run.thread_id, &run.id).await {
                        Err(ServerError::NoRun(_) | ServerError::NoThread(_)) => return,
                        found => found?,
                    },
                };
                while let Some(event) = listener.take(&run)? {
                    if event.mode == "values" && event.namespace.is_empty() {
                        heard_values_of = Some(event.attempt);
                    }
                    let mark = Mark(ATTEMPTS + event.attempt as usize, HEARD, event.number);
                    if mark > sent {
                        sent = mark;
                        let name = event.mode.trim_end_matches("-tuple").into();
                        yield Item { mark, name, namespace: event.namespace.clone(), json: event.data.get().into() };
                    }
                }
                let saved = match run.status.is_working() {
                    true => Mark(ATTEMPTS + run.attempt as usize, SAVED, run.steps as usize),
                    false => Mark(ENDED, SAVED, 0),
                };
                let is_unheard = heard_values_of.is_none_or(|attempt| attempt < run.attempt);
                if modes.values && is_unheard && (run.steps > steps_before || run.status.is_terminal() && run.steps > 0) && saved > sent && run.open_question().is_none() {
                    sent = saved;
                    yield Item::new(saved, "values", &Values::after(&server, &thread, &run).await?);
                }
                if !run.status.is_working() {
                    for item in ending(&server, (&thread, &run), modes, ENDED).await?.filter(|it| it.mark > sent) {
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
