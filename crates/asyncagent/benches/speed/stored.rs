//! A store that holds many finished tasks.

use asyncagent_asgi_local::{NewRun, Server, ThreadQuery, User};
use asyncagent_core::{Lineage, Message, ThreadId};
use asyncagent_store::{PostgresStore, SqliteStore};
use futures::future::join_all;
use serde_json::{Value, json};

use crate::{
    connection::{Ids, saying},
    median,
    process::{Process, connect_to_database, new_database, project},
    row, table, text, timed,
    tools::with_graphs,
};

/// The tasks of one supervisor.
const EACH: usize = 100;

fn first_user(server: &Server) -> Server {
    server.as_user(User::new("first").unwrap())
}

async fn fill(server: &Server, supervisors: std::ops::Range<usize>) {
    for first in supervisors.step_by(10) {
        let tasks = (0..10 * EACH).map(async |n| {
            let (thread, mut run) =
                (ThreadId::generate(), NewRun::new("echo", [Message::human(text())]));
            let supervisor = (first + n / EACH).to_string();
            let metadata = run
                .new_thread
                .insert(Lineage::under(&supervisor.as_str().into(), None).to_metadata("echo"));
            metadata.insert("user".into(), supervisor.into());
            // The oldest are one user's, so that a scan from the newest would come to them last.
            let server = if first + n / EACH == 0 { &first_user(server) } else { server };
            server.join(&thread, &server.create_run(&thread, run).await.unwrap().id).await.unwrap();
        });
        join_all(tasks).await;
    }
}

async fn measure(kind: &str, store: &str) {
    let (folder, mut filled) = (project(""), 0);
    for supervisors in [100, 10_000] {
        let builder = match kind {
            "SQLite" => {
                Server::builder().store(SqliteStore::open(folder.path().join(store)).await.unwrap())
            }
            _ => Server::builder().store(PostgresStore::open(store).await.unwrap()),
        };
        let server = with_graphs(builder.start().await.unwrap());
        fill(&server, filled..supervisors).await;
        let mut times = [const { Vec::new() }; 6];
        for _ in 0..7 {
            let own =
                timed(&mut times[5], first_user(&server).search(&ThreadQuery::default())).await;
            assert_eq!(own.unwrap().len(), EACH);
        }
        server.shutdown().await;
        filled = supervisors;

        for round in 0..7 {
            let node = Process::ours(folder.path(), store).await;
            let mut connection = node.connect().await;
            times[0].push(node.start_up);
            let parent = json!({Lineage::PARENT: (1 + round * supervisors / 7).to_string()});
            let searches = [
                (json!({"metadata": parent, "limit": 1000}), EACH),
                (json!({"limit": 100}), 100),
                (json!({"metadata": {"user": parent[Lineage::PARENT]}, "limit": 1000}), EACH),
            ];
            for (times, (query, found)) in times[1..].iter_mut().zip(searches) {
                assert_eq!(
                    timed(
                        times,
                        connection.send::<Vec<Value>>("/threads/search", &query.to_string())
                    )
                    .await
                    .len(),
                    found
                );
            }
            // The second run is queued behind the first, and found and claimed when that is cancelled.
            let first = connection.start(&saying("parked", "hi")).await;
            let second: Ids = connection
                .send(&format!("/threads/{}/runs", first.thread_id), &saying("echo", "hi"))
                .await;
            let claim = async {
                connection.send::<Value>(&first.path("/cancel?wait=1"), "{}").await;
                connection.result(&second).await
            };
            assert_eq!(timed(&mut times[4], claim).await, "hi");
        }
        row!(
            "{kind} | {} | {}",
            supervisors * EACH,
            times.map(|times| format!("{:.1?}", median(times))).join(" | ")
        );
    }
}

/// The seconds of CPU that PostgreSQL's processes have had, and the database's bytes.
async fn spent(database: &tokio_postgres::Client) -> [f64; 2] {
    let processes = database.query("SELECT pid FROM pg_stat_activity", &[]).await.unwrap();
    let nanoseconds = processes.iter().filter_map(|row| {
        let times =
            std::fs::read_to_string(format!("/proc/{}/schedstat", row.get::<_, i32>(0))).ok()?;
        times.split(' ').next()?.parse::<f64>().ok()
    });
    let size =
        database.query_one("SELECT pg_database_size(current_database())", &[]).await.unwrap();
    [nanoseconds.sum::<f64>() / 1e9, size.get::<_, i64>(0) as f64]
}

async fn cost_to_postgres() {
    const SUPERVISORS: usize = 1_000;
    let url = new_database().await;
    let store = PostgresStore::open(&url).await.unwrap();
    let (server, database) = (
        with_graphs(Server::builder().store(store).start().await.unwrap()),
        connect_to_database(&url).await,
    );
    let before = spent(&database).await;
    fill(&server, 0..SUPERVISORS).await;
    let after = spent(&database).await;
    let [seconds, bytes] = [0, 1].map(|n| (after[n] - before[n]) / (SUPERVISORS * EACH) as f64);
    table("What a task costs PostgreSQL |");
    row!("CPU time | {:.2} ms", seconds * 1e3);
    row!("Disk, before a vacuum | {:.1} kB", bytes / 1e3);
    server.shutdown().await;
}

pub async fn run() {
    cost_to_postgres().await;
    table(
        "Store | Finished tasks | Restart | A supervisor's 100 | The latest 100 | A user's 100, by metadata | Start a queued run | A user's own 100, in the library",
    );
    measure("SQLite", "store.db").await;
    measure("PostgreSQL", &new_database().await).await;
}
