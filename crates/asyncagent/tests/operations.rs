//! What an operator sees: metrics, logs and traces.
#![cfg(unix)]

mod common;

use common::*;
use opentelemetry_proto::tonic::{
    collector::trace::v1::ExportTraceServiceRequest, trace::v1::Span,
};
use prost::Message;
use serde_json::{Value, json};
use wiremock::{Mock, MockServer, ResponseTemplate, matchers::*};

const LAUNCH: &str = r#"call start_async_task {"description": "PRIVATE WORDS"}"#;

fn supervisor(model_lines: &str) -> String {
    format!(
        "[agents.supervisor]\n{model_lines}\nsubagents = ['echo']\n[agents.echo]\necho = {{}}
         [subagents.echo]\ndescription = 'd'\ngraph_id = 'echo'\n"
    )
}

/// Has the model fail once, with an error that quotes the conversation.
async fn stumble(model: &MockServer) {
    let busy =
        ResponseTemplate::new(429).insert_header("retry-after", "0").set_body_string("PRIVATE");
    Mock::given(path("/v1/chat/completions"))
        .respond_with(busy)
        .up_to_n_times(1)
        .with_priority(1)
        .mount(model)
        .await;
}

#[tokio::test]
async fn metrics_count_runs_tokens_retries_queues_and_failed_webhooks() {
    let (model, model_lines) = parrot_model().await;
    stumble(&model).await;
    let project = Project::new(
        supervisor(&model_lines)
            + "[agents.one]\ncommand = ['sleep', '600']\nmax_concurrent = 1\n[server]\nallow_private_webhooks = true",
    );
    let served = project.serve().await;
    for graph in ["supervisor", "one", "one", "one"] {
        served.api.start(graph, "Hello").await;
    }
    let hooked = json!({"assistant_id": "echo", "input": "hi", "webhook": format!("{}/nowhere", model.uri())});
    served.api.try_post("/runs", &hooked).await.unwrap();

    let url = format!("{}/metrics", served.api.url);
    let wanted = [
        r#"asyncagent_runs_total{graph="supervisor",outcome="success"} 1"#,
        r#"asyncagent_runs_running{graph="one"} 1"#,
        r#"asyncagent_runs_queued{graph="one"} 2"#,
        r#"asyncagent_run_wait_seconds_bucket{graph="one",le="+Inf"} 1"#,
        r#"asyncagent_run_seconds_count{graph="echo"} 1"#,
        r#"asyncagent_tokens_total{graph="supervisor",kind="input"} 7"#,
        r#"asyncagent_tokens_total{graph="supervisor",kind="output"} 5"#,
        r#"asyncagent_retries_total{of="model"} 1"#,
    ];
    let scrape = async || reqwest::get(&url).await.unwrap().text().await.unwrap();
    let ended = [wanted[0], r#"asyncagent_webhook_failures_total{graph="echo"} "#];
    eventually(async || {
        Some(scrape().await).filter(|text| ended.iter().all(|line| text.contains(line)))
    })
    .await;
    let text = scrape().await;
    wanted.iter().for_each(|line| assert_says(&text, &format!("{line}\n")));
}

#[tokio::test]
async fn logs_have_ids_and_no_messages() {
    let (model, model_lines) = parrot_model().await;
    let project = Project::new(supervisor(&model_lines));
    for level in ["", "trace"] {
        stumble(&model).await;
        let mut chat = project.command(&["chat", "--store", "memory", "--thread", "top"]);
        let log =
            finish(chat.env("ASYNCAGENT_LOG_FORMAT", "json").env("ASYNCAGENT_LOG", level), LAUNCH)
                .await
                .err;
        assert!(!log.contains("PRIVATE"), "{log}");
        let lines: Vec<Value> =
            log.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
        let retry = lines.iter().find(|line| line["level"] == "WARN").unwrap();
        assert_eq!(retry["span"]["thread_id"], "top");
        let ended =
            lines.iter().find(|line| line["message"] == "run ended" && line["graph_id"] == "echo");
        let has_ids =
            |line: &Value| line["task_id"] == line["thread_id"] && line["run_id"].is_string();
        assert_eq!(ended.map(has_ids), (level == "trace").then_some(true), "{log}");
    }
}

#[tokio::test]
async fn a_subagents_run_nests_under_its_supervisors_in_an_exported_trace() {
    let ((_model, model_lines), receiver) = (parrot_model().await, MockServer::start().await);
    let export = Mock::given(path("/v1/traces")).and(header("x-team", "ours"));
    export.respond_with(ResponseTemplate::new(200)).expect(1..).mount(&receiver).await;
    let project = Project::new(supervisor(&model_lines));
    let mut chat = project.command(&["chat"]);
    chat.env("OTEL_EXPORTER_OTLP_ENDPOINT", receiver.uri())
        .env("OTEL_EXPORTER_OTLP_HEADERS", "x-team=ours");
    let chat = finish(&mut chat, LAUNCH).await;
    assert!(chat.ok, "{}", chat.err);

    let mut spans = Vec::<Span>::new();
    for request in receiver.received_requests().await.unwrap() {
        assert!(!String::from_utf8_lossy(&request.body).contains("PRIVATE"));
        let resources = ExportTraceServiceRequest::decode(&*request.body).unwrap().resource_spans;
        spans.extend(
            resources.into_iter().flat_map(|all| all.scope_spans).flat_map(|scope| scope.spans),
        );
    }
    assert!(
        spans.iter().filter(|span| span.name == "echo").all(|span| span
            .status
            .as_ref()
            .unwrap()
            .code
            == 1)
    );
    let parent_of = |name: &str| {
        let span = spans.iter().find(|span| span.name == name).unwrap();
        let is_parent = |other: &&Span| {
            (&other.trace_id, &other.span_id) == (&span.trace_id, &span.parent_span_id)
        };
        spans.iter().find(is_parent).map(|parent| parent.name.as_str())
    };
    assert_eq!(
        ["echo", "chat m", "supervisor"].map(parent_of),
        [Some("supervisor"), Some("supervisor"), None]
    );
    let attributes = |name: &str| {
        format!("{:?}", spans.iter().find(|span| span.name == name).unwrap().attributes)
    };
    for (span, key, value) in [
        ("supervisor", "gen_ai.operation.name", r#"StringValue("invoke_agent")"#),
        ("chat m", "gen_ai.operation.name", r#"StringValue("chat")"#),
        ("chat m", "gen_ai.provider.name", r#"StringValue("openai")"#),
        ("chat m", "gen_ai.request.model", r#"StringValue("m")"#),
        ("chat m", "gen_ai.usage.input_tokens", "IntValue(7)"),
    ] {
        assert_says(
            &attributes(span),
            &format!("{key:?}, value: Some(AnyValue {{ value: Some({value})"),
        );
    }
}
