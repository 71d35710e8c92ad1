use log_core::{Offset, Position};
use log_segment::ErrorKind;

use super::*;
use crate::groups::{Subscribed, Timeouts};

const DAY: Duration = Duration::from_secs(86_400);

fn native_join() -> groups::Request {
    let topics = vec![Subscribed { id: A, name: "a".into(), partitions: 4, offsets: Vec::new() }];
    let timeouts = Timeouts { session: SESSION, handler: SESSION };
    groups::Request::Join(groups::Join {
        member: "ours".into(),
        topics,
        timeouts,
        expire_after: None,
    })
}

/// Lets time pass in one step, with no members.
fn leap(bench: &mut Bench, time: Duration) {
    bench.elapsed += time;
    bench.pass(Duration::from_secs(2));
}

#[test]
fn a_commit_without_a_member_makes_a_group_may_go_back_and_reads_back_as_sent() {
    let mut bench = Bench::new();
    bench.commit(&outsider(), 9).unwrap();
    let commits = vec![
        OffsetCommit { leader_epoch: 3, metadata: "text".into(), ..offset_commit(1, 4) },
        offset_commit(0, 2),
        offset_commit(2, -1),
        offset_commit(4, 1),
        OffsetCommit { metadata: "x".repeat(4097), ..offset_commit(3, 1) },
    ];
    let outcomes = vec![
        Ok(()),
        Ok(()),
        Ok(()),
        Err(Code::UnknownTopicOrPartition),
        Err(Code::OffsetMetadataTooLarge),
    ];
    assert_eq!(bench.ask(commit(&outsider(), "a", commits)), Ok(Reply::Each(outcomes)));
    bench.fail_over();
    assert_eq!(bench.offsets(), [(A.log(0), (2, -1)), (A.log(1), (4, 3)), (A.log(2), (-1, -1))]);
    let shown = bench.coordinator.overview(GROUP).unwrap().offsets;
    assert_eq!(shown[&A.log(0)].position, Position::new(Epoch(7), Offset(2)));
    assert_eq!(shown[&A.log(1)].metadata, "text");
}

#[test]
fn only_members_commit_while_there_are_any() {
    for kind in 0..3 {
        let mut bench = Bench::new();
        match kind {
            0 => drop(bench.form([join(1)])),
            1 => drop(bench.beat(first_heartbeat("one", &["a"]))),
            _ => drop(bench.ask_natively(native_join())),
        }
        assert_eq!(bench.commit(&outsider(), 1), Err(Code::UnknownMemberId));
        assert_eq!(bench.ask(Request::Delete), Err(Code::NonEmptyGroup));
        assert_eq!(
            bench.ask_natively(groups::Request::Delete).unwrap_err().kind(),
            ErrorKind::Conflict
        );
        let delete = Request::DeleteOffsets(vec![("a".into(), vec![0]), ("b".into(), vec![0])]);
        assert_eq!(
            bench.ask(delete),
            Ok(Reply::Each(vec![Err(Code::GroupSubscribedToTopic), Ok(())]))
        );
    }
}

#[test]
fn kinds_of_members_do_not_mix_and_an_empty_group_changes_its_kind_with_its_offsets() {
    let mut bench = Bench::new();
    let classic = bench.form([join(1)]).remove(0);
    bench.commit(&classic, 5).unwrap();
    assert_eq!(bench.beat(first_heartbeat("one", &["a"])), Err(Code::GroupIdNotFound));
    let refusal = bench.ask_natively(native_join()).unwrap_err();
    assert!(refusal.to_string().contains("use Kafka's protocol"), "{refusal}");
    bench.ask(Request::Leave(vec![classic])).unwrap();

    bench.beat(first_heartbeat("one", &["a"])).unwrap();
    assert_eq!(bench.ask(Request::Join(join(2))), Err(Code::InconsistentGroupProtocol));
    bench.beat(heartbeat("one", -1)).unwrap();

    let Ok(groups::Reply::Assignment(assignment)) = bench.ask_natively(native_join()) else {
        panic!()
    };
    assert_eq!(assignment.grants[0].2.as_ref().unwrap().position.offset, Offset(5));
    bench.fail_over();
    assert_eq!(bench.describe().members[0].assigned[0].partitions, [0, 1, 2, 3]);
    assert_eq!(bench.ask(Request::Join(join(2))), Err(Code::InconsistentGroupProtocol));
    assert_eq!(bench.beat(first_heartbeat("one", &["a"])), Err(Code::GroupIdNotFound));
}

#[test]
fn a_topic_that_is_made_again_has_no_offsets() {
    let mut bench = Bench::new();
    bench.commit(&outsider(), 5).unwrap();
    bench.set_topic("a", TopicId(3), 4);
    assert_eq!(bench.offsets(), []);
}

#[test]
fn a_member_that_gives_up_a_deleted_topic_commits_nothing_in_its_successor() {
    let mut bench = Bench::new();
    let first = bench.beat(first_heartbeat("one", &["a"])).unwrap();
    bench.set_topic("a", TopicId(3), 4);
    bench.beat(heartbeat("one", first.epoch)).unwrap();
    assert_eq!(bench.commit(&sender("one", first.epoch), 1000), Err(Code::UnknownTopicOrPartition));
    assert_eq!(bench.offsets(), []);

    let next = bench.beat(owning("one", first.epoch, &BTreeSet::new())).unwrap();
    bench.commit(&sender("one", next.epoch), 1).unwrap();
    assert_eq!(bench.offsets(), [(TopicId(3).log(0), (1, -1))]);
}

#[test]
fn a_group_holds_a_topic_from_its_join_until_its_offsets_are_deleted() {
    let mut bench = Bench::new();
    let held = |bench: &Bench| {
        Vec::from_iter(bench.coordinator.holds(A, 0..2).iter().map(|it| it.offset.0))
    };
    let member = bench.form([join(1)]).remove(0);
    assert_eq!(held(&bench), [0, 0]);
    bench.commit(&member, 5).unwrap();
    bench.ask(Request::Leave(vec![member])).unwrap();
    assert_eq!(held(&bench), [5, 0]);
    bench.ask(Request::DeleteOffsets(vec![("a".into(), vec![0])])).unwrap();
    assert_eq!(held(&bench), [0; 0]);
}

#[test]
fn offsets_expire_after_the_last_commit_and_the_group_leaves_no_record() {
    let mut bench = Bench::new();
    for _ in 0..2 {
        bench.commit(&outsider(), 5).unwrap();
        leap(&mut bench, 29 * DAY);
        assert_eq!(bench.offsets().len(), 1);
    }
    leap(&mut bench, DAY);
    assert!(bench.view(|it| it.list()).is_empty());
    let last = BTreeMap::from_iter(bench.log.iter().map(|it| (&it.key, &it.value)));
    assert!(last.values().all(|it| it.is_none()));
}

#[test]
fn a_group_that_has_committed_nothing_soon_goes_unless_it_holds_a_topic() {
    for drops_applied in [false, true] {
        let mut bench = Bench::new();
        bench.topics.get_mut("a").unwrap().drops_applied = drops_applied;
        bench.fail_over();
        let members = bench.form([join(1)]);
        bench.ask(Request::Leave(members)).unwrap();
        leap(&mut bench, Duration::from_secs(600));
        assert_eq!(bench.view(|it| it.list()).len(), usize::from(drops_applied));
    }
}

#[test]
fn a_deleted_group_is_gone_and_a_failed_request_makes_none() {
    let mut bench = Bench::new();
    bench.commit(&outsider(), 5).unwrap();
    assert_eq!(bench.ask(Request::Delete), Ok(Reply::Done));
    bench.fail_over();
    bench.denied = "a";
    assert_eq!(bench.commit(&outsider(), 5), Err(Code::TopicAuthorizationFailed));
    bench.denied = "";
    assert_eq!(bench.commit(&sender("one", 1), 5), Err(Code::GroupIdNotFound));
    assert_eq!(bench.ask(Request::Delete), Err(Code::GroupIdNotFound));
}

#[test]
fn a_group_with_more_topics_than_our_members_may_have_can_still_be_reset() {
    let mut bench = Bench::new();
    bench.commit(&outsider(), 5).unwrap();
    for number in 10..120 {
        bench.set_topic(&number.to_string(), TopicId(number), 1);
        bench.ask(commit(&outsider(), &number.to_string(), vec![offset_commit(0, 1)])).unwrap();
    }
    let offsets = vec![(0, Position::default())];
    let topic = Subscribed { id: A, name: "a".into(), partitions: 4, offsets };
    bench.ask_natively(groups::Request::Reset(topic)).unwrap();
    assert_eq!(bench.coordinator.holds(A, 0..1), [Position::default()]);
}

#[test]
fn a_cluster_has_a_limited_number_of_groups() {
    let mut bench = Bench::new();
    for number in 0..10_000 {
        bench.send_to(&number.to_string(), commit(&outsider(), "a", vec![offset_commit(0, 1)]));
    }
    assert_eq!(bench.commit(&outsider(), 1), Err(Code::LimitReached));
    assert_eq!(bench.ask(Request::Join(join(1))), Err(Code::LimitReached));
}
