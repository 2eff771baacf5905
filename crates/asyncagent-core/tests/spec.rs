//! A wrong spec is refused by subagent and field, and no error or `Debug` output holds a secret.

use std::time::Duration;

use asyncagent_core::*;

fn local() -> AsyncSubAgent {
    AsyncSubAgent::new("coder", "Writes code.", "graph")
}

fn remote() -> AsyncSubAgent {
    local().with_url("https://example.com")
}

#[test]
fn each_mistake_names_the_subagent_and_the_field() {
    for (field, spec) in [
        ("description", AsyncSubAgent::new("coder", " ", "graph")),
        ("graph_id", AsyncSubAgent::new("coder", "Writes code.", "")),
        ("url", local().with_url("localhost:2024")),
        ("url", local().with_url("https://me:SECRET@example.com")),
        ("url", local().with_url("https://example.com?key=SECRET")),
        ("headers", remote().with_header("authorization: SECRET", "")),
        ("headers", remote().with_header("x-key", "SECRET\nx: y")),
        ("headers", remote().with_header("x-key", "SECRET").with_header("X-Key", "SECRET")),
        ("headers", local().with_header("x-key", "SECRET")),
        ("protocol", local().with_protocol(Protocol::Beamweaver)),
        ("webhook", local().with_webhook("/hook/SECRET")),
        ("timeout", local().with_timeout(Duration::ZERO)),
        ("timeout", local().with_timeout(Duration::MAX)),
        ("max_running", local().with_max_running(0)),
    ] {
        let error = spec.validate().unwrap_err().to_string();
        assert!(error.starts_with(&format!("subagent `coder`, field `{field}`")), "{error}");
        assert!(!format!("{error} {spec:?}").contains("SECRET"), "{error} {spec:?}");
    }
}

#[test]
fn a_set_needs_members_with_distinct_names() {
    assert_eq!(AsyncSubAgent::validate_all(&[]), Err(SpecError::NoSubagents));
    let error = AsyncSubAgent::validate_all(&[local(), remote()]).unwrap_err();
    assert!(matches!(error, SpecError::Field { field: "name", .. }));
}

#[test]
fn a_base_url_has_one_spelling() {
    for url in ["HTTPS://Example.com:443/api/", " https://example.com/api#top"] {
        assert_eq!(local().with_url(url).base_url(), Ok(Some("https://example.com/api".into())));
    }
}
