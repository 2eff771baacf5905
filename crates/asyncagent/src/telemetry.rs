//! Logs, metrics and traces.

use std::{collections::HashMap, sync::OnceLock, time::Duration};

use anyhow::{Context, Result, bail};
use asyncagent_core::TraceHeaders;
use metrics::{describe_counter, describe_gauge, describe_histogram};
use metrics_exporter_prometheus::{PrometheusBuilder, PrometheusHandle};
use opentelemetry::{propagation::TextMapPropagator, trace::TracerProvider};
use opentelemetry_otlp::SpanExporter;
use opentelemetry_sdk::{Resource, propagation::TraceContextPropagator, trace::SdkTracerProvider};
use tracing::Span;
use tracing_opentelemetry::OpenTelemetrySpanExt;
use tracing_subscriber::{
    Layer, filter::Targets, fmt, layer::SubscriberExt, util::SubscriberInitExt,
};

use crate::{config::variable, terminal};

/// From a quick echo to an hour's research.
const SECONDS: [f64; 12] =
    [0.001, 0.01, 0.1, 0.5, 1.0, 5.0, 15.0, 60.0, 300.0, 900.0, 3600.0, 14400.0];

static TRACES: OnceLock<SdkTracerProvider> = OnceLock::new();

/// Starts the log and, if the environment names a receiver, the export of traces.
pub fn start(is_chat: bool) -> Result<()> {
    // Libraries' debug logs can hold requests, so a bare level applies to our own crates only.
    // A chat shows failed runs and retries in its own words.
    let format = variable("ASYNCAGENT_LOG_FORMAT").map(|format| format.to_lowercase());
    let usual = match is_chat && format.is_none() {
        true => {
            "asyncagent=warn,asyncagent_asgi_local::engine::report=off,asyncagent_agent::provider::call=off"
        }
        false => "warn",
    };
    let wanted = variable("ASYNCAGENT_LOG").unwrap_or(usual.into());
    let wanted = if wanted.contains('=') { wanted } else { format!("asyncagent={wanted}") };
    let wanted: Targets =
        wanted.parse().context("ASYNCAGENT_LOG must be a level, such as `info`")?;
    let log = fmt::layer().with_ansi(false).with_writer(|| terminal::Log);
    let log = match format.as_deref() {
        None | Some("text") => log.boxed(),
        Some("json") => log.json().flatten_event(true).with_span_list(false).boxed(),
        Some(_) => bail!("ASYNCAGENT_LOG_FORMAT must be `text` or `json`"),
    };
    let traces = traces().context("traces can't be exported")?.map(|provider| {
        let ours = Targets::new().with_target("asyncagent", tracing::Level::INFO);
        let tracer = TRACES.get_or_init(|| provider).tracer("asyncagent");
        tracing_opentelemetry::layer()
            .with_tracer(tracer)
            .with_location(false)
            .with_threads(false)
            .with_filter(ours)
    });
    let log = log.with_filter(wanted.with_target("opentelemetry", tracing::Level::WARN));
    tracing_subscriber::registry().with(log).with(traces).init();
    Ok(())
}

fn traces() -> Result<Option<SdkTracerProvider>> {
    let setting = |name: &str| {
        variable(&format!("OTEL_EXPORTER_OTLP_TRACES_{name}"))
            .or(variable(&format!("OTEL_EXPORTER_OTLP_{name}")))
    };
    let is =
        |name, word: &str| variable(name).is_some_and(|value| value.eq_ignore_ascii_case(word));
    if setting("ENDPOINT").is_none()
        || is("OTEL_SDK_DISABLED", "true")
        || is("OTEL_TRACES_EXPORTER", "none")
    {
        return Ok(None);
    }
    if let Some(other) = setting("PROTOCOL").filter(|protocol| protocol != "http/protobuf") {
        // These variables are often set for a whole machine, and are no reason not to work.
        terminal::warn(&format!(
            "no traces are exported: the OTLP protocol is `{other}`, and only `http/protobuf` is supported"
        ));
        return Ok(None);
    }
    let named = variable("OTEL_SERVICE_NAME").is_some()
        || variable("OTEL_RESOURCE_ATTRIBUTES").is_some_and(|all| all.contains("service.name="));
    let resource = if named {
        Resource::builder()
    } else {
        Resource::builder().with_service_name("asyncagent")
    };
    let exporter = SpanExporter::builder().with_http().build()?;
    Ok(Some(
        SdkTracerProvider::builder()
            .with_resource(resource.build())
            .with_batch_exporter(exporter)
            .build(),
    ))
}

pub fn is_tracing() -> bool {
    TRACES.get().is_some()
}

/// Puts a run's span under its caller's, and returns the headers for the run's own tasks.
pub fn continue_trace(span: &Span, caller: &TraceHeaders) -> TraceHeaders {
    let propagator = TraceContextPropagator::new();
    let mut headers: HashMap<_, _> =
        caller.iter().map(|(name, value)| (name.into(), value.into())).collect();
    let _ = span.set_parent(propagator.extract(&headers));
    propagator.inject_context(&span.context(), &mut headers);
    TraceHeaders::pick(headers.iter().map(|(name, value): (&String, &String)| (&**name, &**value)))
}

/// Sends the spans that are still waiting.
pub fn finish() {
    if let Some(provider) = TRACES.get() {
        let _ = provider.shutdown();
    }
}

/// Starts collecting metrics.
pub fn metrics() -> Result<PrometheusHandle> {
    let handle = PrometheusBuilder::new().set_buckets(&SECONDS)?.install_recorder()?;
    describe_counter!("asyncagent_runs_total", "Runs that ended, or paused for a person.");
    describe_gauge!("asyncagent_runs_running", "Runs at work in this process.");
    describe_gauge!("asyncagent_runs_queued", "Threads whose run waits for a slot.");
    describe_histogram!("asyncagent_run_wait_seconds", "From a run's creation to its first start.");
    describe_histogram!("asyncagent_run_seconds", "From a run's first start to its end.");
    describe_counter!("asyncagent_tokens_total", "Tokens that models read and wrote.");
    describe_counter!("asyncagent_retries_total", "Calls and runs that were tried again.");
    describe_counter!("asyncagent_webhook_failures_total", "Failed attempts to call a webhook.");
    let upkeep = handle.clone();
    // Samples pile up until they are counted into their buckets.
    tokio::spawn(async move {
        loop {
            tokio::time::sleep(Duration::from_secs(1)).await;
            upkeep.run_upkeep();
        }
    });
    Ok(handle)
}
