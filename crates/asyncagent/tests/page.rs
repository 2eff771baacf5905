//! The page in a real browser, which `cargo xtask test` installs.

mod common;

use std::{env, path::Path};

use common::*;

async fn tour(name: &str, url: &str) {
    // Node looks for packages beside the script.
    let script = Path::new(&env::var("INTEROP_NODE").unwrap()).join(format!("page_{name}.mjs"));
    std::fs::copy(concat!(env!("CARGO_MANIFEST_DIR"), "/../../interop/page_tour.mjs"), &script)
        .unwrap();
    let (home, browser) = (Project::empty(), env::var("INTEROP_CHROMIUM").unwrap());
    let mut node = home.program("node", &[script.to_str().unwrap(), &browser, name, url]);
    let toured = finish(node.args(env::var("PAGE_PICTURES")).env("HOME", home.path("")), "").await;
    assert_eq!(toured.out, "ok\n", "{}", toured.err);
}

#[tokio::test]
#[ignore = "needs a browser: cargo xtask test"]
async fn the_demo_is_shown_as_a_tree_and_approved_by_keyboard_and_on_a_phone() {
    let project = Project::empty();
    let demo =
        Served::start(&mut project.command(&["demo", "--serve", "--listen", "127.0.0.1:0"])).await;
    tour("demo", &demo.api.url).await;
}

#[tokio::test]
#[ignore = "needs a browser: cargo xtask test"]
async fn a_person_with_the_key_starts_steers_cancels_and_answers_among_ten_thousand_tasks() {
    let (_model, model_lines) = parrot_model().await;
    let project = Project::new(format!(
        "[agents.boss]\n{model_lines}\nsubagents = ['slow']\nask_person = true
         [agents.echo]\necho = {{}}\n[agents.slow]\necho = {{ delay = '1h' }}
         [subagents.slow]\ndescription = 'd'\ngraph_id = 'slow'"
    ));
    let mut serve = project.command(&["serve", "--listen", "127.0.0.1:0", "--store", "memory"]);
    let served = Served::start(serve.env("ASYNCAGENT_API_KEY", "page-key")).await;
    tour("served", &served.api.url).await;
}
