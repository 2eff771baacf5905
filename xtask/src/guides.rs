//! Builds and runs each example of the manual that states its dependencies, outside the workspace
//! and with no others.

use std::{
    net::TcpStream,
    process::Command,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use xshell::{Shell, cmd};

use crate::peers::free_port;

/// Where a guide's server listens.
const ADDRESS: &str = "127.0.0.1:3000";

fn fenced<'a>(page: &'a str, label: &str) -> Option<&'a str> {
    page.split_once(&format!("```{label}\n"))?.1.split("```").next()
}

pub fn run(sh: &Shell) -> Result<()> {
    let (checkout, outside) = (sh.current_dir().canonicalize()?, tempfile::tempdir()?);
    let pages =
        [vec!["README.md".into()], sh.read_dir("docs")?, sh.read_dir("docs/guides")?].concat();
    // With the workspace's profile and target folder, most of what they need is built already.
    let _target = sh.push_env("CARGO_TARGET_DIR", checkout.join("target"));
    let profile =
        "[profile.dev]\ndebug = 'line-tables-only'\n[profile.dev.package.'*']\ndebug = false";
    for path in pages.iter().filter(|path| path.extension().is_some_and(|it| it == "md")) {
        let address = format!("127.0.0.1:{}", free_port()?);
        let page = sh.read_file(path)?.replace(ADDRESS, &address);
        let Some(dependencies) = fenced(&page, "toml Cargo.toml") else { continue };
        let name =
            format!("guide-{}", path.file_stem().unwrap_or_default().display()).to_lowercase();
        let _inside = sh.push_dir(sh.create_dir(outside.path().join(&name))?);
        let dependencies =
            dependencies.replace("../asyncagent/", &format!("{}/", checkout.display()));
        sh.write_file(
            "Cargo.toml",
            format!("[package]\nname = '{name}'\nedition = '2024'\n{dependencies}{profile}"),
        )?;
        sh.write_file("src/main.rs", fenced(&page, "rust").context("it has no example")?)?;
        sh.copy_file(checkout.join("Cargo.lock"), "Cargo.lock")?;
        sh.create_dir(".cargo")?;
        sh.copy_file(checkout.join(".cargo/config.toml"), ".cargo")?;
        eprintln!("{name}");
        cmd!(sh, "cargo build --quiet").run()?;
        let program = sh.cmd(checkout.join("target/debug").join(&name));
        let Some(script) = fenced(&page, "sh try") else {
            // The second time, it finds whatever the first has stored.
            program.run().and_then(|()| program.run())?;
            continue;
        };
        let (mut server, began) = (Command::from(program).spawn()?, Instant::now());
        while TcpStream::connect(&address).is_err() && began.elapsed() < Duration::from_secs(60) {
            std::thread::sleep(Duration::from_millis(50));
        }
        let tried = cmd!(sh, "timeout 60 bash -e -c {script}").quiet().ignore_status().output();
        server.kill().and_then(|()| server.wait())?;
        ensure!(tried?.status.success(), "the commands of {} failed", path.display());
    }
    Ok(())
}
