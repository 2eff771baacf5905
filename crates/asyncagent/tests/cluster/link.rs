use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream},
    sync::watch,
    time::sleep,
};

use crate::{common::*, postgres::Postgres};

/// Stands between nodes and their database, and does to their traffic what it is told.
pub struct Link {
    url: String,
    pub frozen: watch::Sender<bool>,
    /// What to do to the next commit.
    pub fault: Arc<Mutex<Option<Fault>>>,
}

#[derive(PartialEq)]
pub enum Fault {
    /// The connection drops, and the commit lands afterwards.
    LandsLate,
    /// The reply is held up until `frozen` next changes.
    RepliesLate,
}

impl Link {
    pub async fn to(postgres: &Postgres) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!(
            "postgresql://postgres@{}/postgres?sslmode=disable",
            listener.local_addr().unwrap()
        );
        let link = Self { url, frozen: watch::Sender::new(false), fault: Arc::default() };
        let (database, frozen, fault) =
            (format!("127.0.0.1:{}", postgres.port), link.frozen.clone(), link.fault.clone());
        tokio::spawn(async move {
            while let Ok((node, _)) = listener.accept().await {
                let database = TcpStream::connect(&database).await.unwrap();
                tokio::spawn(Self::carry(node, database, frozen.subscribe(), fault.clone()));
            }
        });
        link
    }

    async fn carry(
        mut node: TcpStream,
        mut database: TcpStream,
        mut frozen: watch::Receiver<bool>,
        fault: Arc<Mutex<Option<Fault>>>,
    ) -> Option<()> {
        let (mut asked, mut replied) = (Vec::new(), Vec::new());
        loop {
            let read = tokio::select! {
                read = node.read_buf(&mut asked) => read,
                read = database.read_buf(&mut replied) => read,
            };
            read.ok().filter(|bytes| *bytes > 0)?;
            frozen.wait_for(|frozen| !frozen).await.ok()?;
            let fault = fault.lock().unwrap().take_if(|_| asked.ends_with(b"COMMIT\0"));
            if fault == Some(Fault::LandsLate) {
                node.shutdown().await.ok()?;
                sleep(Duration::from_millis(300)).await;
            }
            database.write_all(&std::mem::take(&mut asked)).await.ok()?;
            if fault == Some(Fault::RepliesLate) {
                frozen.changed().await.ok()?;
            }
            node.write_all(&std::mem::take(&mut replied)).await.ok()?;
        }
    }

    pub async fn node(&self, project: &Project) -> Served {
        project.serve_on(&self.url).await
    }
}
