use super::*;

const SECOND: Duration = Duration::from_secs(1);

fn beat(bench: &mut Bench, sender: &Sender) -> Result<(), Code> {
    bench.ask(Request::Heartbeat(sender.clone())).map(drop)
}

fn offering(nonce: u128, protocols: &[&str]) -> Join {
    Join {
        protocols: protocols.iter().map(|it| (it.to_string(), Bytes::new())).collect(),
        ..join(nonce)
    }
}

#[test]
fn a_first_join_gets_an_id_that_lapses_unless_it_is_used() {
    let mut bench = Bench::new();
    let [used, unused] = [1, 2].map(|nonce| {
        match bench.ask(Request::Join(Join { can_repeat_with_id: true, ..join(nonce) })) {
            Ok(Reply::MemberIdRequired(id)) => sender(&id, -1),
            other => panic!("{other:?}"),
        }
    });
    assert_eq!(bench.describe().listing.state, State::Empty);
    let asked = bench.send(rejoin(&used));
    bench.pass(SESSION);
    assert_eq!(bench.joined(asked).members.len(), 1);
    assert_eq!(bench.ask(rejoin(&unused)), Err(Code::UnknownMemberId));
}

#[test]
fn only_the_leader_gets_the_metadata_and_a_sync_waits_for_the_leaders() {
    let mut bench = Bench::new();
    let asked = [1, 2].map(|nonce| bench.send(Request::Join(join(nonce))));
    bench.pass(SECOND);
    let [leader, follower] = asked.map(|id| bench.joined(id));
    assert_eq!((leader.members.len(), follower.members.len()), (2, 0));
    assert_eq!((&follower.leader, follower.generation), (&leader.member, 1));

    let waiting = bench.send(sync(&sender(&follower.member, 1), &follower));
    assert_eq!(bench.commit(&sender(&leader.member, 1), 5), Err(Code::RebalanceInProgress));
    assert!(!bench.replies.contains_key(&waiting));
    bench.ask(sync(&sender(&leader.member, 1), &leader)).unwrap();
    let Ok(Reply::Synced(synced)) = &bench.replies[&waiting] else { panic!() };
    assert_eq!(synced.assignment, assignment_of(&follower.member, 1));
}

#[test]
fn a_member_commits_until_the_next_generation_and_is_fenced_from_then_on() {
    let mut bench = Bench::new();
    let old = bench.form([join(1)]).remove(0);
    let newcomer = bench.send(Request::Join(join(2)));
    assert_eq!(beat(&mut bench, &old), Err(Code::RebalanceInProgress));
    assert_eq!(bench.commit(&old, 5), Ok(()));
    bench.ask(rejoin(&old)).unwrap();
    assert_eq!(bench.joined(newcomer).generation, 2);
    assert_eq!(bench.commit(&old, 6), Err(Code::IllegalGeneration));
    assert_eq!(bench.offsets(), [(A.log(0), (5, -1))]);
}

#[test]
fn a_silent_member_is_removed_after_its_session_and_one_that_never_rejoins_after_the_rebalance() {
    let mut bench = Bench::new();
    let members = bench.form([join(1), join(2), join(3)]);
    bench.pass(SESSION - SECOND);
    members[..2].iter().for_each(|it| beat(&mut bench, it).unwrap());
    bench.pass(SECOND);
    assert_eq!(beat(&mut bench, &members[2]), Err(Code::UnknownMemberId));

    let asked = bench.send(rejoin(&members[1]));
    for _ in 0..REBALANCE.as_secs() {
        assert_eq!(beat(&mut bench, &members[0]), Err(Code::RebalanceInProgress));
        bench.pass(SECOND);
    }
    let joined = bench.joined(asked);
    assert_eq!((joined.members.len(), joined.leader), (1, members[1].member.clone()));
}

#[test]
fn a_leader_that_never_assigns_is_removed() {
    let mut bench = Bench::new();
    let asked = [1, 2].map(|nonce| bench.send(Request::Join(join(nonce))));
    bench.pass(Duration::from_millis(100));
    let [leader, follower] = asked.map(|id| bench.joined(id));
    let waiting = bench.send(sync(&sender(&follower.member, 1), &follower));
    for _ in 0..REBALANCE.as_secs() {
        beat(&mut bench, &sender(&leader.member, 1)).unwrap();
        bench.pass(SECOND);
    }
    assert_eq!(bench.replies[&waiting], Err(Code::RebalanceInProgress));
    assert_eq!(bench.describe().members.len(), 1);
}

#[test]
fn a_follower_starts_a_rebalance_only_with_new_metadata_and_the_leader_always() {
    let mut bench = Bench::new();
    let members = bench.form([join(1), join(2)]);
    let same = bench.send(rejoin(&members[1]));
    assert_eq!(bench.joined(same).generation, 1);

    let changed = Join { sender: members[1].clone(), ..offering(0, &["range"]) };
    for request in [Request::Join(changed), rejoin(&members[0])] {
        let mut bench = Bench::new();
        bench.form([join(1), join(2)]);
        bench.send(request);
        assert_eq!(bench.describe().listing.state, State::PreparingRebalance);
    }
}

#[test]
fn the_protocol_is_the_one_that_most_prefer_of_those_that_all_have() {
    let mut bench = Bench::new();
    bench.form([
        offering(1, &["x", "y", "z"]),
        offering(2, &["w", "z", "y"]),
        offering(3, &["z", "y"]),
    ]);
    assert_eq!(bench.describe().protocol, "z");
    let other_type = Join { protocol_type: "connect".into(), ..offering(4, &["z"]) };
    for join in [offering(4, &["x"]), offering(4, &[]), other_type] {
        assert_eq!(bench.ask(Request::Join(join)), Err(Code::InconsistentGroupProtocol));
    }
}

#[test]
fn a_static_member_restarts_without_a_rebalance_and_fences_the_one_before() {
    let mut bench = Bench::new();
    let old = bench.form([static_join(1, "one"), static_join(2, "two")]);
    let asked = bench.send(Request::Join(static_join(3, "one")));
    let joined = bench.joined(asked);
    assert_eq!(
        (joined.generation, joined.skips_assignment, &joined.leader),
        (1, true, &joined.member)
    );
    bench.fail_over();

    let new = Sender { member: joined.member.clone(), ..old[0].clone() };
    let Ok(Reply::Synced(synced)) = bench.ask(sync(&new, &joined)) else { panic!() };
    assert_eq!(synced.assignment, assignment_of(&old[0].member, 1));
    assert_eq!(beat(&mut bench, &old[0]), Err(Code::FencedInstanceId));
    assert_eq!(bench.commit(&old[0], 1), Err(Code::FencedInstanceId));
    assert_eq!(beat(&mut bench, &old[1]), Ok(()));

    let asked =
        bench.send(Request::Join(Join { can_skip_assignment: false, ..static_join(4, "one") }));
    let joined = bench.joined(asked);
    assert!(joined.leader != joined.member && joined.members.is_empty());
}

#[test]
fn a_static_member_that_comes_back_with_other_topics_starts_a_rebalance() {
    let mut bench = Bench::new();
    bench.form([static_join(1, "one")]);
    let protocols = vec![("range".into(), subscription(&["b"]))];
    let asked = bench.send(Request::Join(Join { protocols, ..static_join(2, "one") }));
    assert_eq!(bench.joined(asked).generation, 2);
}

#[test]
fn a_leave_has_an_outcome_for_each_member_and_the_last_empties_the_group() {
    let mut bench = Bench::new();
    let members = bench.form([static_join(1, "one"), join(2)]);
    let by_instance = |name: &str| Sender { instance: Some(name.into()), ..outsider() };
    let wrong_id = Sender { member: "other".into(), ..by_instance("one") };
    let leavers = vec![wrong_id, by_instance("none"), by_instance("one"), members[1].clone()];
    let outcomes = vec![Err(Code::FencedInstanceId), Err(Code::UnknownMemberId), Ok(()), Ok(())];
    assert_eq!(bench.ask(Request::Leave(leavers)), Ok(Reply::Each(outcomes)));
    bench.fail_over();
    let group = bench.describe();
    assert_eq!((group.listing.state, group.epoch), (State::Empty, 2));
}

#[test]
fn a_stable_generation_survives_a_failover() {
    let mut bench = Bench::new();
    let members = bench.form([join(1), join(2)]);
    let before = bench.describe();
    bench.pass(SESSION - SECOND);
    bench.fail_over();
    bench.pass(SESSION - SECOND);
    assert_eq!(bench.describe(), before);
    assert_eq!(bench.commit(&members[1], 3), Ok(()));
}

#[test]
fn members_ids_and_bytes_are_limited_and_a_refused_join_leaves_nothing() {
    let mut bench = Bench::new();
    let big = |nonce, bytes: usize| Join {
        protocols: vec![("range".into(), vec![0; bytes].into())],
        ..join(nonce)
    };
    assert_eq!(bench.ask(Request::Join(big(0, 2 << 20))), Err(Code::LimitReached));
    let hasty = Join { session_timeout: Duration::ZERO, ..join(0) };
    assert_eq!(bench.ask(Request::Join(hasty)), Err(Code::InvalidSessionTimeout));
    assert!(bench.log.is_empty() && bench.view(|it| it.list()).is_empty());

    (0..31).for_each(|nonce| _ = bench.send(Request::Join(big(nonce, 1 << 20))));
    assert_eq!(bench.ask(Request::Join(big(31, 1 << 20))), Err(Code::LimitReached));
    let first = |nonce| Request::Join(Join { can_repeat_with_id: true, ..join(nonce) });
    (31..1000).for_each(|nonce| _ = bench.ask(first(nonce)).unwrap());
    assert_eq!(bench.ask(first(1000)), Err(Code::LimitReached));
}

#[test]
fn assignments_that_are_too_large_are_refused_and_the_group_rebalances() {
    let mut bench = Bench::new();
    let asked = bench.send(Request::Join(join(1)));
    bench.pass(SECOND);
    let id = bench.joined(asked).member;
    let assignments = vec![(id.to_string(), vec![0; 2 << 20].into())];
    let sync =
        SyncRequest { sender: sender(&id, 1), protocol_type: None, protocol: None, assignments };
    assert_eq!(bench.ask(Request::Sync(sync)), Err(Code::LimitReached));
    assert_eq!(bench.describe().listing.state, State::PreparingRebalance);
}

#[test]
fn a_limited_caller_neither_disturbs_nor_reads_a_group_that_uses_other_topics() {
    let mut bench = Bench::new();
    let both = Join {
        protocols: vec![("range".into(), subscription(&["a", "b"]))],
        ..static_join(2, "one")
    };
    let members = bench.form([join(1), both]);
    bench.denied = "b";
    for request in [
        Request::Join(join(3)),
        rejoin(&members[0]),
        Request::Leave(vec![Sender { member: "".into(), ..members[1].clone() }]),
        commit(&members[1], "a", vec![offset_commit(0, 1)]),
        Request::DeleteOffsets(vec![("a".into(), vec![0])]),
        Request::Delete,
    ] {
        assert_eq!(bench.ask(request), Err(Code::GroupAuthorizationFailed));
    }
    assert!(bench.view(|it| it.list().is_empty()
        && it.describe(GROUP).is_err()
        && it.offsets(GROUP, &outsider(), None).is_err()));
    assert_eq!(bench.commit(&members[0], 1), Ok(()));
}

#[test]
fn a_group_of_other_than_consumers_has_no_topics_and_is_guarded_by_its_name() {
    let mut bench = Bench::new();
    let worker = |nonce| Join { protocol_type: "connect".into(), ..join(nonce) };
    bench.form([worker(1)]);
    assert!(bench.coordinator.topics().is_empty());
    bench.denied = GROUP;
    assert_eq!(bench.ask(Request::Join(worker(2))), Err(Code::GroupAuthorizationFailed));
    assert!(bench.view(|it| it.list()).is_empty());
}
