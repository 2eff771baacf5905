//! Metrics and log lines about runs. Neither holds anything that a user or a graph wrote.

use std::sync::Arc;

use asyncagent_core::{Status, Timestamp, clock};
use metrics::{counter, histogram};
use tracing::Span;

use crate::{
    Run, Thread,
    store::{Change, Ending},
};

fn seconds(from: Timestamp, to: Timestamp) -> f64 {
    clock::between(from, to).as_secs_f64()
}

/// A task's id is its thread's. Other threads have none.
fn task_id(thread: Option<&Thread>) -> Option<&str> {
    thread.filter(|thread| thread.is_task()).map(|thread| thread.id.as_str())
}

pub fn started(thread: &Thread, run: &Run) {
    let Run { id, thread_id, graph_id, attempt, .. } = run;
    if *attempt == 1 {
        histogram!("asyncagent_run_wait_seconds", "graph" => graph_id.clone())
            .record(seconds(run.created_at, run.updated_at));
    } else {
        counter!("asyncagent_retries_total", "of" => "run").increment(1);
    }
    tracing::info!(task_id = task_id(Some(thread)), %thread_id, run_id = %id, %graph_id, attempt, "run started");
}

/// Notes on the run's span how its graph ended.
pub fn ending(ending: &Ending) {
    let (status, code) = match ending {
        Ending::Success(_) => (Status::Success, "ok"),
        Ending::Question(_) => (Status::Waiting, "ok"),
        Ending::Error(_) => (Status::Error, "error"),
        Ending::Timeout => (Status::Timeout, "error"),
    };
    Span::current().record("status", status.as_str()).record("otel.status_code", code);
}

pub fn committed(change: &Change) {
    if let Some((graph_id, usage)) = &change.spent {
        let kinds = [
            ("input", usage.input_tokens),
            ("output", usage.output_tokens),
            ("cache_read", usage.input_token_details.cache_read),
            ("cache_creation", usage.input_token_details.cache_creation),
        ];
        for (kind, tokens) in kinds.into_iter().filter(|(_, tokens)| *tokens > 0) {
            counter!("asyncagent_tokens_total", "graph" => graph_id.clone(), "kind" => kind)
                .increment(tokens);
        }
    }
    for run in &change.ended {
        let Run { id, thread_id, graph_id, status, .. } = &**run;
        let outcome = Arc::<str>::from(status.as_str());
        counter!("asyncagent_runs_total", "graph" => graph_id.clone(), "outcome" => outcome)
            .increment(1);
        let seconds = run.started_at.map(|started_at| seconds(started_at, run.updated_at));
        if let Some(seconds) = seconds {
            histogram!("asyncagent_run_seconds", "graph" => graph_id.clone()).record(seconds);
        }
        let task_id = || task_id(change.thread.as_deref());
        match status {
            Status::Error | Status::Timeout => {
                tracing::warn!(task_id = task_id(), %thread_id, run_id = %id, %graph_id, %status, seconds, "run failed")
            }
            _ => {
                tracing::info!(task_id = task_id(), %thread_id, run_id = %id, %graph_id, %status, seconds, "run ended")
            }
        }
    }
}
