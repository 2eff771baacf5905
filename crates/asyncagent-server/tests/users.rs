//! Two users on one server.

use std::{
    collections::BTreeSet,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use asyncagent_asgi_local::{GraphError, NewRun, RunContext, Server, Step, ThreadQuery};
use asyncagent_core::{Client, ClientError, Message, RunRequest, TaskRef, ThreadId, Uuid};
use asyncagent_server::{Accounts, Api, User};
use reqwest::Method;
use serde_json::{Value, json};
use tower_service::Service;

async fn work(run: RunContext) -> Result<Step, GraphError> {
    let text = run.text();
    run.save(Step::from(json!(run.context()).to_string()).with_file("f", &text)).await?;
    if text.contains("parent") {
        run.spawn("child", "work", text.replace("parent", "child")).await?;
    }
    run.tell(&text).await?;
    run.ask(text)?;
    std::future::pending().await
}

struct Site {
    server: Server,
    url: String,
    paths: Vec<String>,
    http: reqwest::Client,
}

impl Site {
    async fn start() -> Self {
        let server = Server::start().await;
        server.register("work", work);
        let add = |accounts: Accounts, name| accounts.with_key(User::new(name).unwrap(), name);
        let accounts = ["alice", "bob"].into_iter().fold(Accounts::default(), add);
        let api = Api::new(server.clone())
            .with_api_key("operator")
            .with_accounts(accounts)
            .with_metrics(String::new);
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let (url, paths) = (format!("http://{}", listener.local_addr().unwrap()), api.paths());
        tokio::spawn(api.serve(listener));
        Self { server, url, paths, http: reqwest::Client::new() }
    }

    fn request(
        &self,
        key: &str,
        method: Method,
        path: &str,
        body: &Value,
    ) -> reqwest::RequestBuilder {
        self.http.request(method, format!("{}{path}", self.url)).bearer_auth(key).json(body)
    }

    /// The status and, of a reply that stays open, what comes at once.
    async fn send(&self, key: &str, method: Method, path: &str, body: &Value) -> (u16, String) {
        let mut response = self
            .request(key, method, path, body)
            .header("last-event-id", "-1")
            .send()
            .await
            .unwrap();
        let status = response.status().as_u16();
        if response.headers().get("content-type").is_none_or(|kind| kind != "text/event-stream") {
            return (status, response.text().await.unwrap());
        }
        let mut text = Vec::new();
        while let Ok(Ok(Some(chunk))) =
            tokio::time::timeout(Duration::from_millis(20), response.chunk()).await
        {
            text.extend(chunk);
        }
        (status, String::from_utf8(text).unwrap())
    }

    async fn post(&self, key: &str, path: &str, body: Value) -> Value {
        let (status, text) = self.send(key, Method::POST, path, &body).await;
        assert_eq!(status, 200, "{text}");
        serde_json::from_str(&text).unwrap()
    }

    /// A thread and its run, once that has asked its question.
    async fn launch(&self, key: &str, text: &str, metadata: Value) -> [String; 2] {
        let body = json!({"assistant_id": "work", "input": {"messages": [text]}, "thread_metadata": metadata, "context": {"user_id": "bob"}});
        let run = self.post(key, "/runs", body).await;
        let ids = ["thread_id", "run_id"].map(|name| run[name].as_str().unwrap().to_owned());
        self.server.join(&ids[0].as_str().into(), &ids[1].as_str().into()).await.unwrap();
        ids
    }
}

const METHODS: [Method; 5] =
    [Method::GET, Method::POST, Method::PATCH, Method::PUT, Method::DELETE];

/// Every way that a path and a body can name these ids.
fn naming(path: &str, [thread, run]: &[String; 2], text: &str) -> (String, Vec<Value>) {
    let filled =
        path.replace("{thread_id}", thread).replace("{run_id}", run).replace("{graph}", "work");
    let input = json!({"messages": [text]});
    let rpc =
        |method, params| json!({"jsonrpc": "2.0", "id": 1, "method": method, "params": params});
    let mut bodies = vec![
        json!({"channels": ["values", "lifecycle"]}),
        json!({"ids": [thread], "thread_id": thread, "limit": 1000}),
        json!({"metadata": {"parent_thread_id": thread}}),
        json!([{"thread_id": thread, "run_id": run}]),
        json!({"assistant_id": "work", "thread_id": thread, "input": input, "multitask_strategy": "interrupt"}),
        json!({"assistant_id": "work", "thread_id": thread, "command": {"resume": "yes"}}),
        json!({"id": 1, "method": "input.respond", "params": {"interrupt_id": run.replace('-', ""), "response": 1}}),
        json!({"older_than_seconds": 0}),
    ];
    if path.starts_with("/a2a") {
        let message = json!({"messageId": Uuid::new_v4(), "taskId": thread, "role": "ROLE_USER", "parts": [{"text": text}]});
        bodies = vec![
            rpc("SendMessage", json!({"message": message})),
            rpc("ListTasks", json!({"contextId": thread})),
        ];
        let task = json!({"id": format!("{thread}.{run}"), "taskId": format!("{thread}.{run}"), "url": "https://example.com"});
        let methods =
            ["GetTask", "CancelTask", "SubscribeToTask", "ListTaskPushNotificationConfigs"];
        bodies.extend(methods.map(|method| rpc(method, task.clone())));
    }
    (filled.replace(['{', '}', '*'], "") + "?name=f&action=diff&tree=true", bodies)
}

#[tokio::test]
async fn on_every_route_another_users_thread_is_one_that_does_not_exist() {
    let site = Site::start().await;
    let bobs = site.launch("bob", "parent SECRET", json!({})).await;
    let bob = site.server.as_user(User::new("bob").unwrap());
    for thread in bob.search(&ThreadQuery::default()).await.unwrap() {
        bob.join(&thread.id, &thread.latest().unwrap().id).await.unwrap();
    }
    let before = bob.search(&ThreadQuery::default()).await.unwrap();
    assert_eq!(before.len(), 2, "a task is its parent's user's");
    for (path, method) in site.paths.iter().flat_map(|path| METHODS.map(|method| (path, method))) {
        let nobodys = [(); 2].map(|()| Uuid::new_v4().to_string());
        let ((theirs, bodies), (missing, others)) =
            (naming(path, &bobs, "x"), naming(path, &nobodys, "x"));
        for (body, other) in bodies.iter().zip(&others) {
            // An id can be taken only once.
            if path == "/threads" && body["thread_id"].is_string() && method == Method::POST {
                assert_eq!(site.send("alice", method.clone(), &theirs, body).await.0, 409);
                continue;
            }
            let (status, text) = site.send("alice", method.clone(), &theirs, body).await;
            assert!(!text.contains("SECRET"), "{method} {path} {body}: {text}");
            let (usual, words) = site.send("alice", method.clone(), &missing, other).await;
            assert_eq!(status, usual, "{method} {path} {body}: {text}");
            if status != 200 {
                assert_eq!(
                    text.replace(&bobs[0], &nobodys[0]).replace(&bobs[1], &nobodys[1]),
                    words
                );
            }
            let is_public = ["/ok", "/ready"].contains(&path.as_str());
            assert!(
                is_public || site.send("mallory", method.clone(), &theirs, body).await.0 == 401,
                "{path}"
            );
        }
    }
    assert_eq!(bob.search(&ThreadQuery::default()).await.unwrap(), before);
    let own = site.launch("alice", "mine", json!({})).await;
    for (method, path, body) in [
        (Method::GET, "/metrics".into(), json!({})),
        (Method::POST, "/threads/prune".into(), json!({"older_than_seconds": 0})),
        (Method::POST, format!("/tasks/{}/workspace?action=apply", own[0]), json!({})),
    ] {
        assert_eq!(site.send("alice", method, &path, &body).await.0, 403, "{path}");
    }
    assert!(
        site.send("operator", Method::GET, &format!("/threads/{}", bobs[0]), &json!({}))
            .await
            .1
            .contains("SECRET")
    );
}

#[tokio::test]
async fn random_requests_of_two_users_show_each_only_their_own() {
    let site = Site::start().await;
    let (users, mut random, mut known) =
        (["alice", "bob"], fastrand::Rng::with_seed(18), Vec::new());
    let mut feeds = Vec::new();
    for user in users {
        feeds.push(
            site.request(user, Method::GET, "/tasks/changes", &json!({})).send().await.unwrap(),
        );
    }
    for step in 0..1500 {
        let (me, words) = (random.usize(..2), ["of-alice", "of-bob"]);
        if step % 30 == 0 {
            let parent =
                random.choice(&known).map(|(_, ids): &(usize, [String; 2])| ids[0].clone());
            let lineage = json!({"parent_thread_id": parent, "root_thread_id": parent});
            known.push((
                me,
                site.launch(users[me], &format!("parent {}", words[me]), lineage).await,
            ));
        }
        let path = random.choice(&site.paths).unwrap();
        // An answered run never ends.
        if path.ends_with("wait")
            || path.ends_with("join")
            || path.starts_with("/a2a")
            || path == "/threads"
        {
            continue;
        }
        let (path, bodies) = naming(path, &random.choice(&known).unwrap().1, words[me]);
        let method = METHODS[[0, 0, 1, 1, 1, 2, 4][random.usize(..7)]].clone();
        let (_, text) = site.send(users[me], method, &path, random.choice(&bodies).unwrap()).await;
        assert!(!text.contains(words[1 - me]), "{path}: {text}");
    }
    for (me, mut feed) in feeds.into_iter().enumerate() {
        let ([last, _], mut heard) =
            (site.launch(users[me], "last", json!({})).await, String::new());
        while !heard.contains(&last) {
            heard += str::from_utf8(&feed.chunk().await.unwrap().unwrap()).unwrap();
        }
        known
            .iter()
            .for_each(|(user, [thread, _])| assert_eq!(heard.contains(thread), *user == me));
    }
}

#[tokio::test]
async fn context_keys_and_lineage_are_each_users_own() {
    let site = Site::start().await;
    let [bobs, _] = site.launch("bob", "mine", json!({})).await;
    let lineage = json!({"parent_thread_id": bobs, "root_thread_id": bobs, "task_depth": 2});
    let [alices, _] = site.launch("alice", "parent", lineage).await;
    let tree =
        site.post("alice", "/threads/search", json!({"metadata": {"root_thread_id": bobs}})).await;
    assert_eq!(tree.as_array().unwrap().len(), 2);
    assert_eq!(
        tree.as_array().unwrap().iter().find(|it| it["thread_id"] == alices).unwrap()["values"]["messages"]
            [1]["content"],
        r#"{"user_id":"alice"}"#
    );
    for key in ["bob", "operator"] {
        assert_eq!(
            site.post(key, "/threads/count", json!({"metadata": {"parent_thread_id": bobs}})).await,
            0
        );
    }
    site.send("bob", Method::POST, &format!("/tasks/{bobs}/cancel?tree=true"), &json!({})).await;
    let is_live = async |id: &str| site.server.thread(&id.into()).await.unwrap().is_live();
    assert_eq!((is_live(&bobs).await, is_live(&alices).await), (false, true));

    let (body, mut threads) =
        (json!({"assistant_id": "work", "input": {"messages": ["x"]}}), BTreeSet::new());
    for key in ["alice", "bob", "alice"] {
        let sent = site
            .request(key, Method::POST, "/runs", &body)
            .header("idempotency-key", "1")
            .send()
            .await;
        threads.insert(
            sent.unwrap().json::<Value>().await.unwrap()["thread_id"].as_str().unwrap().to_owned(),
        );
    }
    assert_eq!(threads.len(), 2);
}

#[tokio::test]
async fn a_flood_delays_another_user_by_one_run() {
    let server = Server::builder().max_concurrent(1).start().await.unwrap();
    let (gate, (started, mut order)) =
        (Arc::new(tokio::sync::Semaphore::new(0)), tokio::sync::mpsc::unbounded_channel());
    let turnstile = gate.clone();
    server.register("work", move |run: RunContext| {
        let (gate, _) = (turnstile.clone(), started.send(run.user().unwrap().name().to_owned()));
        async move {
            gate.acquire().await?.forget();
            Ok(())
        }
    });
    for name in ["alice"; 50].into_iter().chain(["bob"]) {
        let run = NewRun::new("work", [Message::human("")]).creating_thread();
        server
            .as_user(User::new(name).unwrap())
            .create_run(&Uuid::new_v4().into(), run)
            .await
            .unwrap();
    }
    gate.add_permits(2);
    let first = [order.recv().await, order.recv().await, order.recv().await];
    assert!(first.contains(&Some("bob".into())), "{first:?}");
}

#[tokio::test]
async fn nobody_can_take_the_id_that_anothers_key_leads_to() {
    let (site, twin) = (Site::start().await, Site::start().await);
    let keyed = async |site: &Site, user: &str, key: &str| -> Value {
        let body = json!({"assistant_id": "work", "input": {"messages": ["SECRET"]}});
        let request =
            site.request(user, Method::POST, "/runs", &body).header("idempotency-key", key);
        request.send().await.unwrap().json::<Value>().await.unwrap()["thread_id"].take()
    };
    let of_format_1 = |key: &str| Uuid::new_v5(&Uuid::NAMESPACE_OID, key.as_bytes());
    site.post(
        "bob",
        "/runs",
        json!({"assistant_id": "work", "input": "mine", "run_id": of_format_1("daily")}),
    )
    .await;
    for user in ["alice", "operator"] {
        let id = keyed(&twin, user, "daily").await;
        for (path, body) in [
            ("/threads", json!({"thread_id": id})),
            ("/runs", json!({"assistant_id": "work", "input": "mine", "run_id": id})),
            (
                "/runs",
                json!({"assistant_id": "work", "input": "mine", "thread_id": id, "if_not_exists": "create"}),
            ),
        ] {
            assert_eq!(site.send("bob", Method::POST, path, &body).await.0, 422, "{body}");
        }
        assert_eq!(keyed(&site, user, "daily").await, id);
        site.post(user, "/threads", json!({"thread_id": id, "if_exists": "do_nothing"})).await;
    }
    assert!(!site.post("bob", "/threads/search", json!({})).await.to_string().contains("SECRET"));

    let body = json!({"assistant_id": "work", "input": "old", "run_id": of_format_1("old")});
    assert_eq!(
        site.post("operator", "/runs", body).await["thread_id"],
        keyed(&site, "operator", "old").await
    );
}

#[tokio::test]
async fn a_supervisors_follow_up_never_lands_on_a_thread_that_took_its_tasks_id() {
    let site = Site::start().await;
    let [thread, run] = site.launch("alice", "hers", json!({})).await;
    let (client, task) = (site.server.client(), TaskRef::new(thread.as_str(), run.as_str()));
    let follow_up = || RunRequest::new("work", vec![Message::human("SECRET")]);
    let next = client.update(&task, follow_up()).await.unwrap();
    let next = site.server.run(&task.thread_id, &next).await.unwrap();
    assert_eq!(next.settings.context["user_id"], "alice");

    site.server.delete_thread(&task.thread_id).await.unwrap();
    site.post("bob", "/threads", json!({"thread_id": thread})).await;
    assert!(matches!(client.update(&task, follow_up()).await, Err(ClientError::NotFound(_))));
}

#[tokio::test]
async fn a_listener_changes_nothing_for_another_users_run() {
    let site = Site::start().await;
    site.server.register("wants", async |run: RunContext| {
        Ok::<_, GraphError>(Step::from(run.narrator().wanted().join(" ")))
    });
    let thread = ThreadId::generate();
    let [alice, bob] = ["alice", "bob"].map(|name| site.server.as_user(User::new(name).unwrap()));
    let _listening =
        [alice.listen(&thread, vec!["hers".into()]), bob.listen(&thread, vec!["his".into()])];
    let body = json!({"assistant_id": "wants", "input": "?", "if_not_exists": "create"});
    let values = site.post("alice", &format!("/threads/{thread}/runs/wait"), body).await;
    assert_eq!(values["messages"][1]["content"], "hers");
}

#[tokio::test(start_paused = true)]
async fn a_feed_ends_once_its_user_is_refused() {
    let (server, is_welcome) = (Server::start().await, Arc::new(AtomicBool::new(true)));
    let asked = is_welcome.clone();
    let identify =
        move |_| std::future::ready(User::new(if asked.load(Relaxed) { "alice" } else { "" }));
    let request = axum::http::Request::get("/tasks/changes").body(String::new()).unwrap();
    let feed = Api::new(server).with_users(identify).router().call(request).await.unwrap();
    assert_eq!(feed.status(), 200);
    let mut whole = std::pin::pin!(axum::body::to_bytes(feed.into_body(), usize::MAX));
    assert!(tokio::time::timeout(Duration::from_secs(600), &mut whole).await.is_err());
    is_welcome.store(false, Relaxed);
    assert!(tokio::time::timeout(Duration::from_secs(61), whole).await.is_ok());
}

#[tokio::test]
async fn a_repeat_finds_its_run_though_the_queue_is_full() {
    let server = Server::builder().max_concurrent(1).max_queued(1).start().await.unwrap();
    server.register("parked", async |_: RunContext| {
        std::future::pending::<Result<Step, GraphError>>().await
    });
    let create = async |name: &str| {
        let mut run = NewRun::new("parked", [Message::human("Wait.")]);
        (run.id, run.new_thread) = (Some(name.into()), Some(Default::default()));
        server.create_run(&name.into(), run).await
    };
    for name in ["running", "queued"] {
        create(name).await.unwrap();
    }
    assert!(create("more").await.unwrap_err().to_string().contains("max_queued"));
    assert_eq!(create("queued").await.unwrap().id.as_str(), "queued");
}
