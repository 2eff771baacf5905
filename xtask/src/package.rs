//! What a user would do with the published crates, done outside the checkout.

use std::path::Path;

use anyhow::{Result, ensure};
use xshell::{Shell, cmd};

/// Each small project's name, dependencies and `main`.
const PROJECTS: [(&str, &str, &str); 3] = [
    (
        "core-alone",
        r#"asyncagent-core = "*""#,
        r#"asyncagent_core::AsyncSubAgent::new("a", "b", "c").validate().unwrap();"#,
    ),
    (
        "core-and-http",
        "asyncagent-core = \"*\"\nasyncagent-http = \"*\"",
        r#"let spec = asyncagent_core::AsyncSubAgent::new("a", "b", "c").with_url("http://localhost");
           asyncagent_http::Clients::default().connect(&spec).unwrap();"#,
    ),
    (
        "local-only",
        r#"asyncagent-middleware = { version = "*", default-features = false, features = ["local"] }"#,
        "let _ = (asyncagent_middleware::Middleware::builder(), asyncagent_middleware::local::Server::builder());",
    ),
];

pub fn run(sh: &Shell) -> Result<()> {
    let (checkout, outside) = (sh.current_dir().canonicalize()?, tempfile::tempdir()?);
    let target = checkout.join("target");
    // The builds below are the verification, and share their dependencies.
    cmd!(sh, "cargo package --locked --workspace --exclude xtask --no-verify --allow-dirty")
        .run()?;

    sh.change_dir(outside.path());
    sh.set_var("CARGO_TARGET_DIR", target.join("outside"));
    sh.set_var("CARGO_PROFILE_DEV_DEBUG", "false");
    // The unpacked packages stand in for a registry.
    let mut patches = String::from("[patch.crates-io]\n");
    for folder in sh.read_dir(checkout.join("crates"))? {
        let name = folder.file_name().unwrap_or_default().to_string_lossy().into_owned();
        let archive = target.join(format!("package/{name}-{}.crate", env!("CARGO_PKG_VERSION")));
        let unpacked = sh.create_dir(format!("packages/{name}"))?;
        cmd!(sh, "tar xzf {archive} -m --strip-components 1 -C {unpacked}").quiet().run()?;
        patches += &format!("{name} = {{ path = {unpacked:?} }}\n");
    }
    sh.write_file("packages/.cargo/config.toml", patches)?;

    let url = format!("file://{}", checkout.display());
    install_and_run(sh, "from-git", &["--locked", "--git", &url, "asyncagent"])?;
    sh.change_dir("packages");
    // The packaged lock file names the registry for our own crates, so the checkout's pins are used.
    sh.copy_file(checkout.join("Cargo.lock"), "asyncagent/Cargo.lock")?;
    install_and_run(sh, "from-package", &["--path", "asyncagent"])?;
    sh.copy_file(checkout.join("Cargo.lock"), "asyncagent-rig/Cargo.lock")?;
    cmd!(sh, "cargo check --quiet --manifest-path asyncagent-rig/Cargo.toml").run()?;

    for (name, dependencies, main) in PROJECTS {
        let _inside = sh.push_dir(sh.create_dir(name)?);
        sh.write_file(
            "Cargo.toml",
            format!(
                "[package]\nname = \"{name}\"\nedition = \"2024\"\n[dependencies]\n{dependencies}\n"
            ),
        )?;
        sh.write_file("src/main.rs", format!("fn main() {{ {main} }}"))?;
        cmd!(sh, "cargo run --quiet").run()?;
    }
    let tree = cmd!(sh, "cargo tree --prefix none --manifest-path local-only/Cargo.toml").read()?;
    let unwanted = tree.lines().find(|line| {
        ["http", "hyper", "reqwest", "tls", "sql", "postgres"]
            .iter()
            .any(|word| line.split(' ').next().is_some_and(|name| name.contains(word)))
    });
    ensure!(unwanted.is_none(), "the middleware with only `local` depends on {unwanted:?}");
    Ok(())
}

fn install_and_run(sh: &Shell, root: &str, source: &[&str]) -> Result<()> {
    cmd!(sh, "cargo install --quiet --debug --root {root} {source...}").run()?;
    let demo =
        sh.cmd(sh.current_dir().join(Path::new(root).join("bin/asyncagent"))).arg("demo").read()?;
    ensure!(demo.contains("78498 primes"), "the demo printed: {demo}");
    Ok(())
}
