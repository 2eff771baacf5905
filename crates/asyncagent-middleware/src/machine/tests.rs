use std::time::Duration;

use asyncagent_core::{Location, Origin, Status, UpdateStrategy};

use super::*;

const LAUNCH: Uuid = Uuid::from_u128(1);
const NEXT: Uuid = Uuid::from_u128(2);

/// A machine whose launch is on a remote server, and its clock.
struct Rig {
    machine: Machine,
    now: Timestamp,
}

fn lost() -> ClientError {
    ClientError::OutcomeUnknown { thread_id: Some("task".into()), cause: "lost".into() }
}

impl Rig {
    fn restored(record: &TaskRecord, spec: AsyncSubAgent) -> Self {
        let mut rig = Self {
            machine: Machine::new(record.clone(), Some(spec.into())),
            now: Timestamp::UNIX_EPOCH,
        };
        rig.give(Event::Saved(record));
        rig
    }

    fn running(spec: impl FnOnce(AsyncSubAgent) -> AsyncSubAgent) -> Self {
        let mut run = RunRecord::new(0, LAUNCH, Timestamp::UNIX_EPOCH);
        (run.run_id, run.status) = (Some("first".into()), Status::Running);
        let origin = Origin {
            created_at: run.requested_at,
            task_id: "task".into(),
            thread_id: "task".into(),
            agent_name: "worker".into(),
            graph_id: "worker".into(),
            description: "work".into(),
            input: None,
            is_adopted: false,
            location: Location::Remote {
                url: "http://server".into(),
                protocol: Default::default(),
            },
        };
        Self::restored(
            &TaskRecord::new(origin, run),
            spec(AsyncSubAgent::new("worker", "Works.", "worker")),
        )
    }

    fn give(&mut self, event: Event<'_>) {
        self.machine.handle(event, self.now);
    }

    fn follow_up(&mut self) {
        let order =
            Order::FollowUp(self.machine.request(NEXT, vec![Message::human("more")]).into());
        self.give(Event::Order { key: NEXT, order, in_doubt: false });
    }

    fn see(&mut self, seen: Result<Observation, ClientError>) {
        for probe in self.machine.probes(false).collect::<Vec<_>>() {
            self.give(Event::Seen(&probe, seen.clone()));
        }
    }

    /// The next request that changes or finds something, on a plain server whose run has this status.
    fn next(&mut self, status: Status) -> Option<Request> {
        self.now = self.machine.timer().unwrap_or(self.now);
        loop {
            match self.machine.poll(self.now)? {
                Request::Features => {
                    self.give(Event::Reply(Reply::Features(Ok(Features::default()))))
                }
                Request::Look => {
                    self.see(Ok(Observation::new(status.clone())));
                    self.give(Event::Reply(Reply::Looked));
                }
                request => return Some(request),
            }
        }
    }

    fn phase(&self, key: Uuid) -> Phase {
        self.machine.run(key).unwrap().phase
    }
}

#[test]
fn a_follow_up_whose_reply_is_lost_is_looked_up_and_sent_again_only_if_it_is_absent() {
    for found in [Some(RunId::from("second")), None] {
        let mut rig = Rig::running(|spec| spec);
        rig.follow_up();
        assert!(matches!(rig.next(Status::Running), Some(Request::Send(NEXT, ..))));
        assert!(rig.next(Status::Running).is_none(), "one request is out at a time");
        rig.give(Event::Reply(Reply::Send(NEXT, Err(lost()))));
        assert!(matches!(rig.next(Status::Running), Some(Request::Find(NEXT, _))));
        rig.give(Event::Reply(Reply::Find(NEXT, Ok(found.clone()))));
        assert_eq!(
            matches!(rig.next(Status::Running), Some(Request::Send(NEXT, ..))),
            found.is_none()
        );
        assert_eq!(rig.phase(NEXT), if found.is_some() { Phase::Live } else { Phase::Sending });
    }
}

#[test]
fn a_queued_follow_up_is_saved_waits_its_turn_and_is_in_doubt_after_a_restart() {
    let mut rig = Rig::running(|spec| spec.with_update_strategy(UpdateStrategy::Enqueue));
    rig.follow_up();
    assert!(rig.next(Status::Running).is_none());
    assert_eq!(rig.machine.first_try(NEXT), Some(Ok(None)));
    let saved = rig.machine.record().clone();
    assert_eq!(saved.latest().unsent, Some((UpdateStrategy::Enqueue, "more".into())));
    assert_eq!(
        Rig::restored(&saved, AsyncSubAgent::new("worker", "", "")).phase(NEXT),
        Phase::InDoubt
    );

    rig.see(Ok(Observation::new(Status::Success)));
    assert!(matches!(rig.next(Status::Success), Some(Request::Send(NEXT, ..))));
}

#[test]
fn a_cancel_is_repeated_until_it_is_taken_and_drops_what_is_queued() {
    let mut rig = Rig::running(|spec| spec.with_update_strategy(UpdateStrategy::Enqueue));
    rig.follow_up();
    rig.next(Status::Running);
    rig.give(Event::Cancel);
    for reply in [Err(ClientError::Unreachable("down".into())), Ok(())] {
        assert!(matches!(rig.next(Status::Running), Some(Request::Cancel(_))));
        rig.give(Event::Reply(Reply::Cancel(reply.clone())));
        assert_eq!(rig.machine.stopped(), reply.err().map(Err));
    }
    assert!(rig.next(Status::Cancelled).is_none());
    assert_eq!((rig.machine.stopped(), rig.machine.record().is_live()), (Some(Ok(())), false));
}

#[test]
fn a_run_that_passes_its_timeout_is_stopped_and_ends_as_timed_out() {
    let mut rig = Rig::running(|spec| spec.with_timeout(Duration::from_secs(60)));
    assert_eq!(rig.machine.timer(), Timestamp::from_second(60).ok());
    assert!(matches!(rig.next(Status::Running), Some(Request::Cancel(_))));
    rig.give(Event::Reply(Reply::Cancel(Ok(()))));
    rig.next(Status::Cancelled);
    assert_eq!(*rig.machine.record().status(), Status::Timeout);
}

#[test]
fn an_answer_is_refused_once_another_run_has_followed_its_asker() {
    let mut rig = Rig::running(|spec| spec);
    let mut answered = Observation::new(Status::Waiting);
    (answered.next_run, answered.answered) = (Some("second".into()), true);
    rig.see(Ok(answered));
    let order = Order::Answer(rig.machine.request(NEXT, Vec::new()).into(), "yes".into(), LAUNCH);
    rig.give(Event::Order { key: NEXT, order, in_doubt: false });
    assert!(rig.next(Status::Waiting).is_none());
    assert!(matches!(rig.machine.first_try(NEXT), Some(Err(ClientError::Refused(_)))));
}

#[test]
fn a_look_that_was_overtaken_is_ignored_and_a_task_is_lost_only_after_a_while() {
    let mut rig = Rig::running(|spec| spec);
    let early = rig.machine.probes(false).next().unwrap();
    rig.see(Ok(Observation::new(Status::Waiting)));
    rig.give(Event::Seen(&early, Ok(Observation::new(Status::Running))));
    for (second, status) in [(1, Status::Waiting), (20, Status::Waiting), (22, Status::Error)] {
        rig.now = Timestamp::from_second(second).unwrap();
        rig.see(Err(ClientError::NotFound("it".into())));
        assert_eq!(*rig.machine.record().status(), status);
    }
}

#[test]
fn an_outcome_is_read_before_its_run_is_followed_up() {
    let mut rig = Rig::running(|spec| spec);
    rig.follow_up();
    assert!(matches!(rig.next(Status::Success), Some(Request::Send(NEXT, ..))));
    rig.give(Event::Reply(Reply::Send(NEXT, Ok(TaskRef::new("task", "second")))));
    // Some clients answer only for a task's latest run.
    rig.see(Ok(Observation::new(Status::Running)));
    assert_eq!(rig.machine.record().runs()[0].status, Status::Success);
}
