//! The reducer's laws, on random records that collide often.

use asyncagent_core::*;
use proptest::{
    prelude::*,
    test_runner::{Config, RngSeed},
};

fn at(second: i64) -> Timestamp {
    Timestamp::from_second(second).unwrap()
}

fn origin(task: u8, created: i64) -> Origin {
    Origin {
        created_at: at(created),
        task_id: format!("task-{task}").into(),
        thread_id: format!("task-{task}").into(),
        agent_name: ["writer", "reader"][created as usize % 2].into(),
        graph_id: "graph".into(),
        description: "do it".into(),
        input: None,
        location: Location::InProcess,
        is_adopted: false,
    }
}

prop_compose! {
    fn any_run()(
        number in 0..3u32,
        key in 0..4u128,
        status in prop::sample::select([&Status::KNOWN[..], &[Status::from_wire("Odd")]].concat()),
        times in [0..4i64, 0..4],
        run_id in prop::option::of(0..2u8),
        unsent in prop::option::of(0..2u8),
        flags in any::<[bool; 3]>(),
        questions in prop::collection::btree_set("[ab]", 0..2),
    ) -> RunRecord {
        let mut run = RunRecord::new(number, Uuid::from_u128(key), at(times[0]));
        (run.status, run.observed_at) = (status, at(times[1]));
        run.run_id = run_id.map(|id| id.to_string().into());
        run.unsent = unsent.map(|text| (UpdateStrategy::Enqueue, text.to_string().into()));
        [run.cancel_requested, run.superseded, run.reported] = flags;
        run.reported_questions = questions;
        run
    }
}

fn any_records() -> impl Strategy<Value = Vec<TaskRecord>> {
    let record = (0..3u8, 0..3i64, any_run())
        .prop_map(|(task, created, run)| TaskRecord::new(origin(task, created), run));
    prop::collection::vec(record, 0..24)
}

fn reduce(records: &[TaskRecord]) -> TaskState {
    records.iter().cloned().collect()
}

proptest! {
    #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    #[test]
    fn order_does_not_matter(
        (records, shuffled) in any_records().prop_flat_map(|all| (Just(all.clone()), Just(all).prop_shuffle()))
    ) {
        prop_assert_eq!(reduce(&records), reduce(&shuffled));
    }

    #[test]
    fn grouping_does_not_matter(records in any_records(), size in 1..8usize) {
        let groups: Vec<_> = records.chunks(size).map(reduce).collect();
        let merged: TaskState = groups.iter().flat_map(|group| group.iter().cloned()).collect();
        prop_assert_eq!(merged, reduce(&records));
    }

    #[test]
    fn repetition_does_not_matter(records in any_records(), every in 1..4usize) {
        let mut state = reduce(&records);
        state.extend(records.iter().step_by(every).cloned());
        prop_assert_eq!(state, reduce(&records));
    }

    #[test]
    fn state_survives_serde(records in any_records()) {
        let state = reduce(&records);
        let saved = serde_json::to_string(&state).unwrap();
        prop_assert_eq!(serde_json::from_str::<TaskState>(&saved).unwrap(), state);
    }

    #[test]
    fn indexes_agree_with_the_records(records in any_records()) {
        let state = reduce(&records);
        prop_assert_eq!(state.open().len(), state.iter().filter(|task| task.is_open()).count());
        let writing = state.iter().filter(|task| task.is_live() && &*task.agent_name == "writer");
        prop_assert_eq!(state.live_on("writer"), writing.count());
    }
}

fn seen(number: u32, status: Status, second: i64) -> TaskRecord {
    let mut run = RunRecord::new(number, Uuid::from_u128(number.into()), at(0));
    run.run_id = Some(format!("run-{number}").into());
    run.observe(status, at(second));
    TaskRecord::new(origin(0, 0), run)
}

#[test]
fn terminal_is_final_for_a_run_but_not_for_its_task() {
    let mut state = reduce(&[seen(0, Status::Cancelled, 1), seen(0, Status::Running, 2)]);
    assert_eq!(state.get("task-0").unwrap().status(), &Status::Cancelled);
    state.extend([seen(1, Status::Running, 1), seen(0, Status::Cancelled, 9)]);
    assert_eq!(state.get("task-0").unwrap().status(), &Status::Running);
}

#[test]
fn a_saved_record_has_the_documented_fields() {
    let saved = serde_json::to_value(reduce(&[seen(0, Status::Running, 5)])).unwrap();
    assert_eq!(
        saved,
        serde_json::json!({"task-0": {
            "task_id": "task-0", "thread_id": "task-0", "run_id": "run-0", "status": "running",
            "agent_name": "writer", "graph_id": "graph", "description": "do it",
            "location": {"kind": "in_process"},
            "created_at": "1970-01-01T00:00:00Z",
            "last_checked_at": "1970-01-01T00:00:05Z",
            "last_updated_at": "1970-01-01T00:00:00Z",
            "runs": [{
                "number": 0, "key": Uuid::nil(), "run_id": "run-0", "status": "running",
                "requested_at": "1970-01-01T00:00:00Z", "observed_at": "1970-01-01T00:00:05Z",
            }],
        }})
    );
}
