//! Every check that isn't a test.

use anyhow::{Result, bail};
use xshell::{Shell, cmd};

use crate::install;

/// The product's heart: each is useful alone.
const HEART: [&str; 4] =
    ["asyncagent-core", "asyncagent-http", "asyncagent-asgi-local", "asyncagent-middleware"];
const MODEL_SQL_AND_WEB_SERVERS: [&str; 6] =
    ["rig-core", "rusqlite", "libsqlite3-sys", "tokio-postgres", "axum", "rmcp"];

pub fn run(sh: &Shell) -> Result<()> {
    cmd!(sh, "cargo fmt --all --check").run()?;
    cmd!(sh, "cargo clippy --locked --workspace --all-targets --all-features -- -D warnings")
        .run()?;
    cmd!(sh, "cargo doc --locked --no-deps --all-features")
        .env("RUSTDOCFLAGS", "-D warnings")
        .run()?;
    for folder in sh.read_dir("crates")? {
        let Some(name) = folder.file_name().filter(|name| *name != "asyncagent") else { continue };
        cmd!(sh, "cargo clippy --locked -p {name} -- -D warnings").run()?;
        cmd!(sh, "cargo clippy --locked -p {name} --no-default-features -- -D warnings").run()?;
    }
    boundaries(sh)?;

    let (python, node) = (install::python(sh)?, install::node(sh)?);
    let shim = "crates/asyncagent-programs/src/langgraph/shim.py";
    let ruff = ["--no-cache", "--config", "interop/ruff.toml", "interop", shim];
    cmd!(sh, "{python}/ruff check {ruff...}").run()?;
    cmd!(sh, "{python}/ruff format --check {ruff...}").run()?;
    cmd!(sh, "{python}/mypy --strict --cache-dir target/mypy {shim}").run()?;
    let (tools, page) = (node.join("node_modules/.bin"), "crates/asyncagent-server/page");
    cmd!(sh, "{tools}/oxlint --deny-warnings interop {page}").run()?;
    Ok(cmd!(sh, "{tools}/tsc --noEmit --strict --checkJs --target es2023 {page}/main.js").run()?)
}

fn boundaries(sh: &Shell) -> Result<()> {
    let forbid = |name: &str, flags: &[&str], forbidden: &dyn Fn(&str) -> bool| {
        let tree =
            cmd!(sh, "cargo tree --locked --edges normal --prefix none -p {name} {flags...}")
                .read()?;
        match tree.lines().filter_map(|line| line.split(' ').next()).find(|found| forbidden(found))
        {
            Some(found) => bail!("{name} {} must not depend on {found}", flags.join(" ")),
            None => Ok(()),
        }
    };
    for name in HEART {
        let outside = |found: &str| found.starts_with("asyncagent") && !HEART.contains(&found);
        forbid(name, &["--all-features"], &|found| {
            outside(found) || MODEL_SQL_AND_WEB_SERVERS.contains(&found)
        })?;
    }
    forbid("asyncagent-core", &[], &|found| found == "tokio")?;
    forbid("asyncagent-store", &[], &|found| MODEL_SQL_AND_WEB_SERVERS.contains(&found))?;
    let local_only = ["--no-default-features", "--features", "local"];
    forbid("asyncagent-middleware", &local_only, &|found| {
        ["reqwest", "hyper", "rustls"].contains(&found)
    })
}
