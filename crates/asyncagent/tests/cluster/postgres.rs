//! A PostgreSQL that a test can stop and start.

use std::os::unix::fs::PermissionsExt;

use rustix::process::{Pid, Signal, geteuid, kill_process};
use tokio::process::Child;

use crate::common::*;

pub fn signal(child: &Child, signal: Signal) {
    kill_process(Pid::from_raw(child.id().unwrap() as i32).unwrap(), signal).unwrap();
}

pub struct Postgres {
    pub folder: Project,
    pub port: String,
    child: Option<Child>,
}

impl Postgres {
    pub fn command(&self, program: &str, args: &[&str]) -> tokio::process::Command {
        let mut command = self.folder.program(program, args);
        command.env(
            "PATH",
            format!(
                "{}:{}",
                std::env::var("INTEROP_POSTGRES_BIN").unwrap(),
                std::env::var("PATH").unwrap()
            ),
        );
        // PostgreSQL refuses to run as root.
        if geteuid().is_root() {
            command.uid(65534);
        }
        command
    }

    /// With a certificate for `localhost`, signed by `ca.crt`.
    pub async fn new() -> Self {
        let port = std::net::TcpListener::bind("127.0.0.1:0")
            .unwrap()
            .local_addr()
            .unwrap()
            .port()
            .to_string();
        let mut this = Self { folder: Project::empty(), port, child: None };
        std::fs::set_permissions(this.folder.path(""), std::fs::Permissions::from_mode(0o777))
            .unwrap();
        let script = "set -e; initdb -D data -U postgres -A trust --no-sync --no-locale
            new='openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes'
            for name in ca other; do $new -subj /CN=$name -keyout $name.key -out $name.crt; done
            $new -subj /CN=localhost -CA ca.crt -CAkey ca.key -keyout data/server.key -out data/server.crt \
                -addext subjectAltName=DNS:localhost -addext basicConstraints=CA:FALSE
            openssl req -new -key data/server.key -subj /CN=localhost | openssl x509 -req -CA ca.crt -CAkey ca.key -out plain.crt";
        let made = finish(&mut this.command("sh", &["-c", script]), "").await;
        assert!(made.ok, "{}", made.err);
        this.start().await;
        this
    }

    pub async fn start(&mut self) {
        let mut command = self.command(
            "postgres",
            &["-D", "data", "-h", "127.0.0.1", "-k", "", "-p", &self.port, "-l"],
        );
        self.child = Some(command.stderr(std::process::Stdio::null()).spawn().unwrap());
        eventually(async || {
            tokio_postgres::connect(&self.url("127.0.0.1"), tokio_postgres::NoTls)
                .await
                .ok()
                .map(drop)
        })
        .await;
    }

    /// At once, as in a crash.
    pub async fn stop(&mut self) {
        let mut child = self.child.take().unwrap();
        signal(&child, Signal::QUIT);
        child.wait().await.unwrap();
    }

    pub fn url(&self, host: &str) -> String {
        format!("postgresql://postgres@{host}:{}/postgres", self.port)
    }

    pub async fn node(&self, project: &Project) -> Served {
        project.serve_on(&self.url("127.0.0.1")).await
    }
}
