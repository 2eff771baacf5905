//! What a long run of a real deep agent costs.

use std::time::Instant;

use serde_json::{Value, json};

use crate::{
    connection::saying,
    process::{Process, interop, project},
    prose, row, table,
};

pub async fn run() {
    table("Steps of a deep agent | Its messages and files as JSON | The store | The run");
    for steps in [20, 200] {
        let folder = project("");
        let node = Process::with_python(folder.path(), &interop("project/langgraph.json")).await;
        let file = |step| json!([["write_file", {"file_path": format!("/{step}"), "content": prose(1_000)}]]);
        let body = saying("deep", &Value::from_iter((0..steps).map(file)).to_string());
        let (mut connection, began) = (node.connect().await, Instant::now());
        let run = connection.start(&body).await;
        let values: Value = connection.send(&run.path("/join"), "").await;
        let took = began.elapsed();
        assert_eq!(values["files"].as_object().unwrap().len(), steps);
        let store = rusqlite::Connection::open(folder.path().join("store.db")).unwrap();
        let sql = "SELECT page_count * page_size FROM pragma_page_count, pragma_page_size";
        let stored = store.query_row(sql, [], |row| row.get::<_, i64>(0)).unwrap();
        row!(
            "{steps} | {} kB | {} kB | {took:.2?}",
            values.to_string().len() / 1000,
            stored / 1000
        );
    }
}
