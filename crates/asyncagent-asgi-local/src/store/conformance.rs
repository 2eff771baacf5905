//! The test suite that every [`Store`] passes. It panics at the first fault.

use crate::User;
use std::time::Duration;

use asyncagent_core::{
    File, JsonMap, Lineage, Message, RunId, Status, ThreadId, Timestamp, clock,
    conformance::{Behaviour, Suite},
};
use serde_json::{Value, json};

pub use super::model::check_against_model;
use super::{Change, Ending, Exit, Found, Need, Op, Owner, StateQuery, Store};
use crate::{
    GraphError, Letter, NewRun, RunContext, RunQuery, Server, ServerError, Shelf, SortBy,
    StateWrite, Step, ThreadQuery, ThreadStatus, Webhook,
};

/// The graph that the client conformance suite needs.
pub async fn behave(run: RunContext) -> Result<String, GraphError> {
    match Behaviour::of(run.messages()) {
        Behaviour::Fail(text) => Err(text.into()),
        Behaviour::Ask(question) => {
            Ok(format!("answer: {}", run.ask(question)?.as_str().unwrap_or_default()))
        }
        Behaviour::Reply(delay, text) => {
            tokio::time::sleep(delay).await;
            Ok(text)
        }
    }
}

/// Runs the suite. Each call of `open` gives a new connection to the same, at first empty, data.
/// The connection before it has been closed.
pub async fn check_store<S: Store>(mut open: impl AsyncFnMut() -> S) {
    let store = open().await;
    searches_filter_sort_and_page(&store).await;
    contents_come_back_unchanged(&store).await;
    large_values_come_back_whole(&store).await;
    shelved_state_is_read_only_when_asked_for(&store).await;
    files_and_notes_come_back_whole(&store).await;
    runs_are_listed_newest_first(&store).await;
    a_batch_is_decided_in_order(&store).await;
    let left_running = claims_are_exclusive_and_found_in_order(&store).await;
    webhooks_are_leased_until_settled(&store).await;
    users_are_apart_and_take_turns(&store).await;
    a_common_tag_finds_all_its_threads(&store).await;
    assert_eq!(store.abandoned().await.unwrap(), []);
    store.close().await;

    let store = open().await;
    let abandoned = store.abandoned().await.unwrap();
    assert!(abandoned.iter().any(|thread| thread.thread_id == left_running));
    let server = Server::builder().store(store).start().await.unwrap();
    server.register("worker", behave);
    Suite::new(&server.client(), "worker").with_answer().with_find().with_search().run().await;
    server.shutdown().await;
}

fn object(value: Value) -> JsonMap {
    serde_json::from_value(value).unwrap()
}

async fn apply(store: &impl Store, id: &ThreadId, op: Op) -> Change {
    store.commit(vec![(id.clone(), op)], clock::now()).await.unwrap().remove(0).unwrap()
}

fn create(run: NewRun, worker: Option<Owner>) -> Op {
    Op::CreateRun { run: Box::new(run.creating_thread()), fresh_id: RunId::generate(), worker }
}

async fn searches_filter_sort_and_page(store: &impl Store) {
    let ids: Vec<_> = (0..4).map(|n| ThreadId::from(format!("search-{n}"))).collect();
    for (n, id) in ids.iter().enumerate() {
        let metadata = object(
            json!({Lineage::PARENT: format!("p{}", n % 2), "deep": {"n": n, "tags": ["a", "b"]}, "user": n / 2, "all": true}),
        );
        apply(store, id, Op::CreateThread { metadata, exists_ok: false }).await;
    }
    apply(store, &ids[1], create(NewRun::new("searched", [Message::human("hi")]), None)).await;
    apply(
        store,
        &ids[0],
        Op::PatchThread { metadata: object(json!({Lineage::PARENT: "p1", "user": 1})) },
    )
    .await;

    let all = ThreadQuery::default;
    for (query, expected) in [
        (all(), vec![0, 1, 3, 2]),
        (
            ThreadQuery {
                sort_by: SortBy::CreatedAt,
                ascending: true,
                offset: 1,
                limit: Some(2),
                ..all()
            },
            vec![1, 2],
        ),
        (ThreadQuery { sort_by: SortBy::Id, ..all() }, vec![3, 2, 1, 0]),
        (ThreadQuery::children_of(&"p1".into()), vec![0, 1, 3]),
        (ThreadQuery::children_of(&"p0".into()), vec![2]),
        (
            ThreadQuery { metadata: object(json!({"deep": {"n": 3, "tags": ["b"]}})), ..all() },
            vec![3],
        ),
        (ThreadQuery { metadata: object(json!({"graph_id": "searched"})), ..all() }, vec![1]),
        (ThreadQuery { metadata: object(json!({"user": 1, "all": true})), ..all() }, vec![0, 3, 2]),
        (ThreadQuery { metadata: object(json!({"user": 0})), ..all() }, vec![1]),
        (ThreadQuery { metadata: object(json!({"user": "0"})), ..all() }, vec![]),
        (ThreadQuery { status: Some(ThreadStatus::Busy), ..all() }, vec![1]),
        (
            ThreadQuery { ids: Some(vec![ids[2].clone(), "none".into(), ids[2].clone()]), ..all() },
            vec![2],
        ),
        (ThreadQuery { updated_before: Some(Timestamp::UNIX_EPOCH), ..all() }, vec![]),
    ] {
        let found: Vec<_> =
            store.search(&query).await.unwrap().iter().map(|thread| thread.id().clone()).collect();
        assert_eq!(
            found,
            expected.iter().map(|&n: &usize| ids[n].clone()).collect::<Vec<_>>(),
            "{query:?}"
        );
        assert_eq!(
            store.count(&query).await.unwrap(),
            if query.limit.is_some() { 4 } else { expected.len() }
        );
    }
}

async fn a_common_tag_finds_all_its_threads(store: &impl Store) {
    let metadata = object(json!({"stage": "live"}));
    let create = |_| {
        (ThreadId::generate(), Op::CreateThread { metadata: metadata.clone(), exists_ok: false })
    };
    store.commit((0..5_100).map(create).collect(), clock::now()).await.unwrap();
    assert_eq!(store.count(&ThreadQuery { metadata, ..ThreadQuery::default() }).await, Ok(5_100));
}

async fn contents_come_back_unchanged(store: &impl Store) {
    let (id, owner) = (ThreadId::from("odd \0 ' id"), Owner { node: store.node(), epoch: 0 });
    let odd = "nul \0, quote ' \" \\u0000, 世界 🦀 \u{ffff}";
    let deep = (0..150).fold(json!(0.1 + 0.2), |inner, _| json!([inner]));
    let run = apply(store, &id, create(NewRun::new("g", [Message::human(odd)]), Some(owner)))
        .await
        .subject
        .unwrap();
    let step = Step::from(odd)
        .with_state("k", odd, json!(1))
        .with_state("k", odd, json!(odd))
        .with_state("k", "deep", deep.clone());
    let thread =
        apply(store, &id, Op::Finish { draft: None, owner, ending: Ending::Success(step) })
            .await
            .thread;

    assert_eq!(store.thread(&id).await.unwrap(), thread);
    assert_eq!(
        store.messages(&id, 0..usize::MAX).await.unwrap(),
        [Message::human(odd), Message::ai(odd)]
    );
    assert_eq!(store.messages(&id, 1..2).await.unwrap(), [Message::ai(odd)]);
    assert_eq!(
        json!(store.state(&id, StateQuery::All).await.unwrap()),
        json!({"k": {odd: odd, "deep": deep}})
    );
    assert_eq!(store.run(None, &run.id).await.unwrap().unwrap().status, Status::Success);
    assert_eq!(store.run(Some(&"other".into()), &run.id).await.unwrap(), None);

    apply(store, &id, Op::DeleteThread { idle_before: None }).await;
    apply(store, &id, Op::CreateThread { metadata: JsonMap::new(), exists_ok: false }).await;
    assert_eq!(store.messages(&id, 0..9).await.unwrap(), []);
    assert_eq!(store.state(&id, StateQuery::All).await.unwrap(), JsonMap::new());
    assert_eq!(store.runs(&RunQuery::on(&id)).await.unwrap(), []);
}

async fn files_and_notes_come_back_whole(store: &impl Store) {
    let (id, owner) = (ThreadId::from("files"), Owner { node: store.node(), epoch: 0 });
    apply(store, &id, create(NewRun::new("files", [Message::human("hi")]), Some(owner))).await;
    let bytes: Vec<_> = (0..=255).cycle().take(70_000).collect();
    let mut first =
        Step::default().with_file("é%_", "old").with_file("Z", "").with_data(json!([1]));
    first.notes = vec!["nul \0".into()];
    let second = Step::default().with_file("é%_", &bytes);
    apply(store, &id, Op::Save { owner, write: 1, step: first }).await;
    apply(store, &id, Op::Finish { owner, ending: Ending::Success(second), draft: None }).await;

    let files = [File::new("file/0/Z", 0), File::new("file/0/é%_", 70_000)];
    assert_eq!(store.blobs(&id, "file/0/").await.unwrap(), files);
    assert!(*store.blob(&id, "file/0/é%_").await.unwrap().unwrap() == bytes);
    assert_eq!(*store.blob(&id, "file/0/Z").await.unwrap().unwrap(), [0_u8; 0]);
    assert_eq!(store.blob(&id, "file/0/z").await.unwrap(), None);
    assert_eq!(store.inbox(&id, 0..9).await.unwrap(), [Letter::Note { text: "nul \0".into() }]);

    apply(store, &id, Op::DeleteThread { idle_before: None }).await;
    apply(store, &id, Op::CreateThread { metadata: JsonMap::new(), exists_ok: false }).await;
    assert_eq!(store.blobs(&id, "").await.unwrap(), []);
}

async fn large_values_come_back_whole(store: &impl Store) {
    let (id, owner) = (ThreadId::from("large"), Owner { node: store.node(), epoch: 0 });
    let large = |what: &str| object(json!({"what": what, "padding": "\0é".repeat(10_000)}));
    let mut run = NewRun::new("large", [Message::human("hi")]);
    (run.new_thread, run.settings.metadata) = (Some(large("thread")), large("run"));
    run.settings.context = large("context").into();
    let queued = NewRun::new("large", [Message::human("queued ".repeat(10_000))]);
    let ask =
        || Op::Finish { owner, ending: Ending::Question(large("question").into()), draft: None };
    let ops = [
        create(run, Some(owner)),
        ask(),
        create(NewRun::answering("large", large("answer")), Some(owner)),
        create(queued, None),
        Op::PatchThread { metadata: object(json!({"what": "patched"})) },
        Op::Save { owner, write: 1, step: "step".into() },
        ask(),
    ];
    for op in ops {
        // As text, so that no value is at hand when it is read again.
        let written = json!(apply(store, &id, op).await.thread).to_string();
        let read = json!(store.thread(&id).await.unwrap()).to_string();
        assert!(read == written);
    }
    assert_eq!(store.messages(&id, 3..4).await.unwrap()[0].text().len(), 70_000);
    let Letter::Answer { value, .. } = store.inbox(&id, 0..9).await.unwrap().remove(0) else {
        panic!("not an answer")
    };
    assert!(value == Value::from(large("answer")));

    let threads =
        ThreadQuery { metadata: object(json!({"what": "patched"})), ..ThreadQuery::default() };
    assert_eq!(store.search(&threads).await.unwrap()[0].id(), &id);
    let runs = RunQuery { metadata: object(json!({"what": "run"})), ..RunQuery::default() };
    let first = match store.runs(&runs).await.unwrap().remove(0) {
        Found::Whole(run) => run,
        Found::Named((thread, run)) => store.run(Some(&thread), &run).await.unwrap().unwrap(),
    };
    assert!(*first.settings.context == large("context"));
    assert!(first.question.as_ref().unwrap().value == Value::from(large("question")));
    apply(store, &id, Op::DeleteThread { idle_before: None }).await;
    assert_eq!(store.inbox(&id, 0..9).await.unwrap(), []);
}

async fn shelved_state_is_read_only_when_asked_for(store: &impl Store) {
    let id = ThreadId::from("shelves");
    apply(store, &id, Op::CreateThread { metadata: JsonMap::new(), exists_ok: false }).await;
    let writes = [
        (1, Some("a")),
        (3, Some("a")),
        (2, Some("a")),
        (4, Some("a")),
        (4, Some("b")),
        (5, Some("a")),
        (5, None),
    ];
    for (place, label) in writes {
        let shelf = label.map(|label| Shelf { label: label.into(), place });
        let write =
            StateWrite { key: "k".into(), entry: place.to_string(), value: place.into(), shelf };
        apply(store, &id, Op::Append { step: Step { state: vec![write], ..Step::default() } })
            .await;
    }
    let state = async |query| json!(store.state(&id, query).await.unwrap());
    assert_eq!(state(StateQuery::Unshelved).await, json!({"k": {"5": 5}}));
    let named = StateQuery::Named("k".into(), ["1", "5", "9"].map(String::from).into());
    assert_eq!(state(named).await, json!({"k": {"1": 1, "5": 5}}));
    assert_eq!(state(StateQuery::All).await["k"].as_object().unwrap().len(), 5);
    assert_eq!(store.shelf(&id, "k", "a", 2).await, Ok((vec![json!(3), json!(2)], 3)));
    assert_eq!(store.shelf(&id, "other", "a", 2).await, Ok((Vec::new(), 0)));
}

async fn runs_are_listed_newest_first(store: &impl Store) {
    let runs = [("listed-1", "m"), ("listed-2", "z"), ("listed-1", "a"), ("listed-2", "k")];
    for (thread, id) in runs {
        let mut run = NewRun::new("listed", [Message::human("hi")]);
        run.id = Some(id.into());
        apply(store, &thread.into(), create(run, None)).await;
    }
    let id = |found| match found {
        Found::<crate::Run, _>::Whole(run) => run.id.to_string(),
        Found::Named((_, id)) => RunId::to_string(&id),
    };
    let latest = store.runs(&RunQuery { limit: Some(4), ..RunQuery::default() }).await.unwrap();
    assert_eq!(latest.into_iter().map(id).collect::<Vec<_>>(), ["k", "a", "z", "m"]);
}

async fn a_batch_is_decided_in_order(store: &impl Store) {
    let launch = |id: &str| {
        let mut run = NewRun::new("limited", [Message::human("hi")]);
        (run.new_thread, run.max_tasks) =
            (Some(Lineage::under(&"root".into(), None).to_metadata("a")), Some(2));
        (ThreadId::from(id), create(run, None))
    };
    let cancel = ("one".into(), Op::Cancel { run_id: None, rollback: false, draft: None });
    let batch =
        vec![launch("one"), launch("two"), launch("three"), cancel, launch("four"), launch("one")];
    let errors: Vec<_> =
        store.commit(batch, clock::now()).await.unwrap().into_iter().map(Result::err).collect();
    let full = Some(ServerError::Limit { name: "max_tasks", limit: 2 });
    assert_eq!(errors, [None, None, full.clone(), None, None, full]);
    assert_eq!(store.thread(&"three".into()).await.unwrap(), None);
}

async fn users_are_apart_and_take_turns(store: &impl Store) {
    let launch = |user: &str, id: &str| {
        let op = create(NewRun::new("shared", [Message::human("hi")]), None).into();
        (id.into(), Op::For { user: User::new(user).unwrap().into(), max_live: 2, op })
    };
    let batch =
        [("al", "a1"), ("al", "a2"), ("al", "a3"), ("alice", "b1"), ("alice", "a1"), ("é", "c1")];
    let outcomes =
        store.commit(batch.map(|(user, id)| launch(user, id)).into(), clock::now()).await;
    let errors = Vec::from_iter(outcomes.unwrap().into_iter().map(Result::err));
    let full = Some(ServerError::Limit { name: "max_tasks_per_user", limit: 2 });
    assert_eq!(
        errors,
        [None, None, full.clone(), None, Some(ServerError::NoThread("a1".into())), None]
    );
    assert_eq!(
        store.commit(vec![launch("al", "a3")], clock::now()).await.unwrap()[0].clone().err(),
        full
    );
    apply(store, &"o1".into(), create(NewRun::new("shared", [Message::human("hi")]), None)).await;

    for (after, order) in
        [("", "a1 a2 b1 c1 o1"), ("al", "b1 c1 o1 a1 a2"), ("é", "o1 a1 a2 b1 c1")]
    {
        let found = store.unclaimed("shared", Need::Run, after, 9).await.unwrap();
        assert_eq!(Vec::from_iter(found.iter().map(|(id, _)| id.as_str())).join(" "), order);
    }
    for sort_by in [SortBy::UpdatedAt, SortBy::CreatedAt, SortBy::Id] {
        let query = ThreadQuery { user: Some("al".into()), sort_by, ..ThreadQuery::default() };
        let found = store.search(&query).await.unwrap();
        assert_eq!(Vec::from_iter(found.iter().map(|it| it.id().as_str())), ["a2", "a1"]);
        assert_eq!(store.count(&query).await, Ok(2));
    }
    let runs =
        store.runs(&RunQuery { user: Some("alice".into()), ..RunQuery::default() }).await.unwrap();
    assert!(matches!(&runs[..], [Found::Whole(run)] if run.thread_id.as_str() == "b1"), "{runs:?}");
}

async fn claims_are_exclusive_and_found_in_order(store: &impl Store) -> ThreadId {
    let ids = ["z", "y", "x"].map(ThreadId::from);
    for id in &ids {
        apply(store, id, create(NewRun::new("queued", [Message::human("hi")]), None)).await;
    }
    let unclaimed = async || {
        let found = store.unclaimed("queued", Need::Run, "", 2).await.unwrap();
        Vec::from_iter(found.into_iter().map(|(id, _)| id))
    };
    assert_eq!(unclaimed().await, ids[..2]);
    assert_eq!(store.count_queued("queued").await, Ok(ids.len()));
    let claim = |epoch| Op::Claim {
        worker: Owner { node: store.node(), epoch },
        graph_id: "queued".into(),
        need: Need::Run,
    };
    assert!(apply(store, &ids[0], claim(1)).await.dirty);
    assert!(!apply(store, &ids[0], claim(2)).await.dirty);
    assert_eq!(unclaimed().await, ids[1..]);
    let owner = Owner { node: store.node(), epoch: 1 };
    apply(store, &ids[0], Op::Release { owner, exit: Exit::Orderly }).await;
    assert_eq!(unclaimed().await, ids[..2], "a run that has begun goes first");
    assert_eq!(store.count_queued("queued").await, Ok(ids.len()));
    assert!(apply(store, &ids[0], claim(1)).await.dirty);

    let save = |epoch| {
        (
            ids[0].clone(),
            Op::Save { owner: Owner { node: store.node(), epoch }, write: 1, step: "once".into() },
        )
    };
    let outcomes = store.commit(vec![save(2), save(1), save(1)], clock::now()).await.unwrap();
    assert_eq!(outcomes[0].as_ref().err(), Some(&ServerError::Replaced));
    assert_eq!(store.messages(&ids[0], 0..9).await.unwrap().len(), 2);
    ids[0].clone()
}

async fn webhooks_are_leased_until_settled(store: &impl Store) {
    let mut run = NewRun::new("hooked", [Message::human("hi")]);
    run.settings.webhook =
        Some(Webhook { url: "https://example.com".into(), allow_private: false });
    apply(store, &"hooked".into(), create(run, None)).await;
    apply(store, &"hooked".into(), Op::DeleteThread { idle_before: None }).await;

    let [soon, later, latest] =
        [1, 2, 3].map(|hours| clock::after(Duration::from_secs(hours * 3600)));
    let (taken, next) = store.take_webhooks(clock::now(), later, 9).await.unwrap();
    assert_eq!(
        (taken.len(), taken[0].attempts, &taken[0].run.status, next),
        (1, 1, &Status::Cancelled, Some(later))
    );
    assert_eq!(store.take_webhooks(soon, latest, 9).await.unwrap().0, []);
    store.settle_webhook(&taken[0].id, Some((soon, 1))).await.unwrap();
    assert_eq!(store.take_webhooks(soon, latest, 9).await.unwrap().0[0].attempts, 2);
    store.settle_webhook(&taken[0].id, None).await.unwrap();
    assert_eq!(store.take_webhooks(latest, latest, 9).await.unwrap(), (Vec::new(), None));
}
