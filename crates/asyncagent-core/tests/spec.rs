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

#[test]
fn only_public_addresses_count_as_public() {
    let private = "0.0.0.0 10.1.2.3 127.0.0.1 100.64.0.1 169.254.0.1 172.31.0.1 192.168.0.1 198.18.0.1 224.0.0.1 \
        255.255.255.255 :: ::1 fe80::1 fd00::1 ff02::1 ::ffff:10.0.0.1 ::127.0.0.1 64:ff9b::7f00:1 2002:c0a8:1:: 2001::1";
    let public = "1.1.1.1 100.128.0.1 172.32.0.1 2606:4700::1 ::ffff:1.1.1.1 64:ff9b::101:101";
    for (addresses, expected) in [(private, false), (public, true)] {
        for address in addresses.split_whitespace() {
            assert_eq!(is_public_address(address.parse().unwrap()), expected, "{address}");
        }
    }
    for url in ["http://localhost.", "http://a.LOCALHOST", "http://2130706433", "http://[::1]:1"] {
        assert!(has_private_host(&parse_http_url(url).unwrap()), "{url}");
    }
}
