use super::*;

fn all(id: TopicId, count: u32) -> BTreeSet<LogKey> {
    (0..count).map(|index| id.log(index)).collect()
}

/// "one" owns all of "a", and has been told in epoch 1 to keep only the half that is returned.
fn revoking() -> (Bench, BTreeSet<LogKey>) {
    let mut bench = Bench::new();
    assert_eq!(bench.beat(first_heartbeat("one", &["a"])).unwrap().assignment, Some(all(A, 4)));
    assert_eq!(bench.beat(first_heartbeat("two", &["a"])).unwrap().assignment, Some([].into()));
    let told = bench.beat(heartbeat("one", 1)).unwrap();
    assert_eq!(told.epoch, 1);
    (bench, told.assignment.unwrap())
}

#[test]
fn a_partition_moves_only_once_its_owner_has_given_it_up() {
    let (mut bench, kept) = revoking();
    bench.beat(owning("one", 1, &all(A, 4))).unwrap();
    assert_eq!(bench.beat(heartbeat("two", 2)).unwrap().assignment, None);
    assert_eq!(bench.describe().listing.state, State::Reconciling);
    assert_eq!(bench.commit(&sender("one", 1), 5), Ok(()));

    assert_eq!(bench.beat(owning("one", 1, &kept)).unwrap().epoch, 2);
    assert_eq!(bench.beat(heartbeat("two", 2)).unwrap().assignment, Some(&all(A, 4) - &kept));
    assert_eq!(bench.describe().listing.state, State::Stable);
    assert_eq!(bench.commit(&sender("one", 1), 6), Err(Code::StaleMemberEpoch));
}

#[test]
fn a_member_that_missed_an_answer_goes_on_and_any_other_epoch_is_fenced() {
    let (mut bench, kept) = revoking();
    bench.beat(owning("one", 1, &kept)).unwrap();
    let again = bench.beat(owning("one", 1, &kept)).unwrap();
    assert_eq!((again.epoch, again.assignment), (2, Some(kept.clone())));
    for stale in [owning("one", 1, &all(A, 4)), heartbeat("one", 1), owning("one", 3, &kept)] {
        assert_eq!(bench.beat(stale), Err(Code::FencedMemberEpoch));
    }
    assert_eq!(bench.beat(heartbeat("three", 2)), Err(Code::UnknownMemberId));
    assert_eq!(bench.beat(first_heartbeat("one", &["a"])).unwrap().assignment, Some(kept));
}

#[test]
fn a_member_that_keeps_a_revoked_partition_or_falls_silent_is_removed() {
    let (mut bench, _) = revoking();
    bench.pass(REBALANCE);
    assert_eq!(bench.commit(&sender("one", 1), 5), Err(Code::UnknownMemberId));
    assert_eq!(bench.beat(heartbeat("two", 2)).unwrap().assignment, Some(all(A, 4)));
    bench.pass(Duration::from_secs(45));
    assert_eq!(bench.describe().listing.state, State::Empty);
}

#[test]
fn a_failover_changes_neither_epochs_nor_owners() {
    let (mut bench, kept) = revoking();
    bench.beat(owning("one", 1, &kept)).unwrap();
    bench.beat(heartbeat("two", 2)).unwrap();
    let before = bench.describe();
    bench.fail_over();
    assert_eq!(bench.beat(heartbeat("one", 2)).unwrap().assignment, None);
    assert_eq!(bench.describe(), before);
}

#[test]
fn the_assignment_follows_subscriptions_and_topics_that_appear_grow_or_are_made_again() {
    let (mut bench, new) = (Bench::new(), TopicId(3));
    let mut last = bench.beat(first_heartbeat("one", &["c"])).unwrap();
    assert_eq!(last.assignment, Some([].into()));
    let mut settle = |bench: &mut Bench, topics: Option<&[&str]>| {
        last = bench
            .beat(ConsumerHeartbeat { topics: topics.map(names), ..heartbeat("one", last.epoch) })
            .unwrap();
        let owned = last.assignment.clone().unwrap();
        last = bench.beat(owning("one", last.epoch, &owned)).unwrap();
        last.assignment.clone().unwrap_or(owned)
    };
    for (id, partitions) in [(new, 1), (new, 3), (TopicId(4), 2)] {
        bench.set_topic("c", id, partitions);
        assert_eq!(settle(&mut bench, None), all(id, partitions));
    }
    assert_eq!(settle(&mut bench, Some(&["b"])), all(B, 4));
}

#[test]
fn a_pattern_is_matched_again_when_the_topics_change() {
    let mut bench = Bench::new();
    let matched = |bench: &Bench, heartbeat: ConsumerHeartbeat, topics: &[&str]| {
        let pattern = bench.view(|it| it.unmatched_pattern(GROUP, &heartbeat)).unwrap();
        let version = bench.coordinator.directory().version();
        ConsumerHeartbeat {
            matches: Some(Matches { pattern, version, topics: names(topics) }),
            ..heartbeat
        }
    };
    let first = ConsumerHeartbeat { pattern: Some("[ac]".into()), ..first_heartbeat("one", &[]) };
    assert_eq!(bench.beat(matched(&bench, first, &["a"])).unwrap().assignment, Some(all(A, 4)));
    assert_eq!(bench.view(|it| it.unmatched_pattern(GROUP, &heartbeat("one", 1))), None);
    bench.set_topic("c", TopicId(3), 1);
    let next = bench.beat(matched(&bench, heartbeat("one", 1), &["a", "c"])).unwrap();
    assert_eq!(next.assignment.unwrap().len(), 5);
    let none = ConsumerHeartbeat { pattern: Some(String::new()), ..heartbeat("one", next.epoch) };
    assert_eq!(bench.beat(none).unwrap().assignment, Some([].into()));
}

#[test]
fn range_gives_partitions_of_one_number_to_one_member_and_other_assignors_are_refused() {
    let mut bench = Bench::new();
    let asking = |id, name: &str| ConsumerHeartbeat {
        assignor: Some(name.into()),
        ..first_heartbeat(id, &["a", "b"])
    };
    assert_eq!(bench.beat(asking("x", "sticky")), Err(Code::UnsupportedAssignor));
    ["x", "y", "z"].into_iter().for_each(|id| _ = bench.beat(asking(id, "range")).unwrap());
    let targets = bench.describe().members.into_iter().map(|it| it.target);
    let shares =
        Vec::from_iter(targets.map(|it| Vec::from_iter(it.into_iter().map(|it| it.partitions))));
    assert_eq!(shares, [[vec![0, 1], vec![0, 1]], [vec![2], vec![2]], [vec![3], vec![3]]]);
}

#[test]
fn a_static_member_that_has_left_for_a_while_hands_its_partitions_to_its_successor() {
    let mut bench = Bench::new();
    let seated = |mut heartbeat: ConsumerHeartbeat| {
        heartbeat.sender.instance = Some("seat".into());
        heartbeat
    };
    bench.beat(seated(first_heartbeat("old", &["a"]))).unwrap();
    assert_eq!(bench.beat(seated(first_heartbeat("new", &["a"]))), Err(Code::UnreleasedInstanceId));
    assert_eq!(bench.beat(seated(heartbeat("old", -2))).unwrap().epoch, -2);
    bench.fail_over();
    let back = bench.beat(seated(first_heartbeat("new", &["a"]))).unwrap();
    assert_eq!((back.epoch, back.assignment), (1, Some(all(A, 4))));
    assert_eq!(bench.beat(seated(heartbeat("old", 1))), Err(Code::FencedInstanceId));
    assert_eq!(bench.beat(heartbeat("new", -1)).unwrap().epoch, -1);
    assert_eq!(bench.describe().listing.state, State::Empty);
}

#[test]
fn a_limited_caller_cannot_subscribe_to_other_topics_or_join_their_readers() {
    let mut bench = Bench::new();
    bench.denied = "b";
    assert_eq!(bench.beat(first_heartbeat("one", &["b"])), Err(Code::TopicAuthorizationFailed));
    bench.denied = "";
    bench.beat(first_heartbeat("one", &["later"])).unwrap();
    bench.denied = "later";
    assert_eq!(bench.beat(first_heartbeat("two", &["a"])), Err(Code::GroupAuthorizationFailed));
    assert_eq!(bench.beat(heartbeat("one", -1)), Err(Code::GroupAuthorizationFailed));
}

#[test]
fn a_group_has_a_limited_number_of_topics() {
    let topics = Some((0..1001).map(|it| format!("topic-{it}")).collect());
    let greedy = ConsumerHeartbeat { topics, ..first_heartbeat("one", &[]) };
    assert_eq!(Bench::new().beat(greedy), Err(Code::LimitReached));
}
