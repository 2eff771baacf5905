//! Steers, notes and files between two nodes of one store.

use asyncagent_asgi_local::{NewRun, RunContext, Step, Strategy};
use asyncagent_core::{Client, Hint, Message, Status};
use futures::StreamExt;

use crate::{Place, on_both_stores, work::say};

on_both_stores!(a_run_hears_and_is_heard_by_another_node);
async fn a_run_hears_and_is_heard_by_another_node(place: Place) {
    let (home, away) = (place.open().await, place.open().await);
    let listener = |run: RunContext| async move {
        run.tell("listening").await?;
        run.steered().await;
        let steer = run.inbox().await?.remove(0);
        Ok(Step::from("done").with_file("heard", steer.text().as_bytes()))
    };
    [&home, &away].iter().for_each(|node| node.register("listener", listener));
    let mut hints = away.client().watch().await.unwrap().unwrap();
    let first =
        home.create_run(&"t".into(), say("listener", "go").creating_thread()).await.unwrap();
    while away.check(&first.thread_id, &first.id).await.map_or(true, |seen| seen.notes == 0) {
        let _: Hint = hints.next().await.unwrap();
    }
    let first = away.run(&first.thread_id, &first.id).await.unwrap();
    assert_eq!(away.notes(&first, 0).await.unwrap(), ["listening"]);

    let steer = NewRun::new("listener", [Message::human("left")]).with_strategy(Strategy::Steer);
    let steer = away.create_run(&first.thread_id, steer).await.unwrap();
    let ended = away.join(&steer.thread_id, &steer.id).await.unwrap();
    assert_eq!(ended.status, Status::Success);
    assert_eq!(*away.read_file(&ended, "heard").await.unwrap(), *b"left");
    home.shutdown().await;
    away.shutdown().await;
}
