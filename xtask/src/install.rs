//! Puts the peers and SDKs, at pinned versions, under `target/interop`.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use xshell::{Shell, cmd};

fn home(sh: &Shell) -> PathBuf {
    sh.current_dir().join("target/interop")
}

/// Runs `install` unless `folder` was made from the same `lockfile`.
fn cached(
    sh: &Shell,
    folder: &Path,
    lockfile: &str,
    install: impl FnOnce() -> Result<()>,
) -> Result<()> {
    let (wanted, stamp) = (sh.read_file(lockfile)?, folder.join("installed-from"));
    if sh.read_file(&stamp).ok().as_ref() != Some(&wanted) {
        sh.remove_path(folder)?;
        sh.create_dir(folder)?;
        install()?;
        sh.write_file(stamp, wanted)?;
    }
    Ok(())
}

/// The `bin` folder of a Python environment with the peers, the SDK and the linter.
pub fn python(sh: &Shell) -> Result<PathBuf> {
    environment(sh, "python", "interop/requirements.txt")
}

/// The same with the A2A SDK and ADK, and with the SDK for A2A 0.3. Their pins clash with the peers'.
pub fn a2a(sh: &Shell) -> Result<[PathBuf; 2]> {
    Ok([
        environment(sh, "a2a", "interop/a2a/requirements.txt")?,
        environment(sh, "a2a-0.3", "interop/a2a/requirements-0.3.txt")?,
    ])
}

fn environment(sh: &Shell, name: &str, lockfile: &str) -> Result<PathBuf> {
    let venv = home(sh).join(name);
    cached(sh, &venv, lockfile, || {
        let create = |version: &&str| {
            // pyenv has a shim for every version, which works only when that version is chosen.
            let python = sh.cmd(format!("python{version}")).env("PYENV_VERSION", version);
            python.args(["-m", "venv"]).arg(&venv).quiet().ignore_stderr().run().is_ok()
        };
        if !["3.12", "3.13"].iter().any(create) {
            cmd!(sh, "uv venv --seed --python 3.12 {venv}").run().context(
                "Aegra needs Python 3.12 or 3.13. Install it with its venv module, or install uv, which fetches it",
            )?;
        }
        Ok(cmd!(sh, "{venv}/bin/python -m pip install --quiet --no-deps -r {lockfile}").run()?)
    })?;
    Ok(venv.join("bin"))
}

/// A folder whose `node_modules` has the JavaScript SDK, the browser's driver and the linters.
pub fn node(sh: &Shell) -> Result<PathBuf> {
    let folder = home(sh).join("node");
    cached(sh, &folder, "interop/package-lock.json", || {
        sh.copy_file("interop/package.json", &folder)?;
        sh.copy_file("interop/package-lock.json", &folder)?;
        cmd!(sh, "npm ci --silent --prefix {folder}")
            .run()
            .context("the JavaScript SDK's test needs Node.js 20 or later, with npm")
    })?;
    Ok(folder)
}

/// A folder whose `node_modules` has opencode and codex-acp.
pub fn coders(sh: &Shell) -> Result<PathBuf> {
    without_scripts(sh, "coders")
}

/// Their packages have the programs. Their scripts would only fetch or report.
fn without_scripts(sh: &Shell, name: &str) -> Result<PathBuf> {
    let (folder, lockfile) = (home(sh).join(name), format!("interop/{name}/package-lock.json"));
    cached(sh, &folder, &lockfile, || {
        sh.copy_file(format!("interop/{name}/package.json"), &folder)?;
        sh.copy_file(&lockfile, &folder)?;
        Ok(cmd!(sh, "npm ci --silent --ignore-scripts --prefix {folder}").run()?)
    })?;
    Ok(folder)
}

/// A folder with Restate and its handler, and a Node.js that is new enough for that.
pub fn restate(sh: &Shell) -> Result<(PathBuf, PathBuf)> {
    let (folder, newer) = (without_scripts(sh, "restate")?, home(sh).join("node22"));
    sh.copy_file("interop/restate/echo.mjs", &folder)?;
    if cmd!(sh, "node --print parseInt(process.versions.node)").read()?.parse::<u32>()? >= 22 {
        return Ok((folder, "node".into()));
    }
    if !newer.exists() {
        cmd!(
            sh,
            "micromamba create --quiet --yes --prefix {newer} --channel conda-forge nodejs=22"
        )
        .run()
        .context(
            "Restate's SDK needs Node.js 22: install it, or install micromamba, which fetches it",
        )?;
    }
    Ok((folder, newer.join("bin/node")))
}

/// Finds a program, installing Debian's package of it if that is allowed.
fn system(sh: &Shell, package: &str, find: impl Fn() -> Option<PathBuf>) -> Result<PathBuf> {
    if find().is_none() && rustix::process::geteuid().is_root() {
        let _ = cmd!(sh, "apt-get update")
            .run()
            .and_then(|()| cmd!(sh, "apt-get install -y {package}").run());
    }
    find().with_context(|| {
        format!("the tests need {package}: install it with apt-get or brew, and put it on PATH")
    })
}

fn on_path() -> Vec<PathBuf> {
    std::env::split_paths(&std::env::var_os("PATH").unwrap_or_default()).collect()
}

/// The folder with `initdb` and `postgres`.
pub fn postgres(sh: &Shell) -> Result<PathBuf> {
    system(sh, "postgresql", || {
        let versions = sh.read_dir("/usr/lib/postgresql").unwrap_or_default();
        let debian = versions.into_iter().rev().map(|version| version.join("bin"));
        debian.chain(on_path()).find(|folder| folder.join("initdb").exists())
    })
}

/// A browser for the page's tests.
pub fn chromium(sh: &Shell) -> Result<PathBuf> {
    system(sh, "chromium", || {
        let names = ["chromium", "chromium-browser", "google-chrome"];
        on_path()
            .iter()
            .flat_map(|folder| names.map(|name| folder.join(name)))
            .find(|path| path.exists())
    })
}
