use kafka_protocol::messages::leave_group_request::MemberIdentity;
use log_replica::{ConsumerOptions, ErrorKind};
use tidelog_testkit::wait_until;

use super::*;

#[test]
fn a_member_joins_syncs_beats_is_described_and_leaves_in_every_version() {
    let (_cluster, mut it) = single();
    let joins = it.versions::<JoinGroupRequest>();
    let others = [
        it.versions::<SyncGroupRequest>(),
        it.versions::<HeartbeatRequest>(),
        it.versions::<DescribeGroupsRequest>(),
        it.versions::<LeaveGroupRequest>(),
    ];
    assert!(others.iter().all(|it| it.start() == joins.start() && it.end() <= joins.end()));
    for version in joins {
        let [sync, beat, describe, leave] = others.each_ref().map(|it| version.min(*it.end()));
        let mut request = join(GROUP, "orders");
        let mut joined = it.call(version, &request);
        if version >= 4 {
            assert_eq!(error(joined.error_code), Some(MemberIdRequired));
            request.member_id = joined.member_id;
            joined = it.call(version, &request);
        }
        let (member, metadata) = (Member::of(GROUP, &joined), &request.protocols[0].metadata);
        assert_eq!((&joined.leader, &joined.members[0].metadata), (&member.id, metadata));
        assert_eq!(joined.protocol_name, Some(text("range")));
        assert_eq!(it.call(sync, &member.sync(&[(&member, &[1])])).assignment, assignment(&[1]));
        assert_eq!(it.call(beat, &member.heartbeat()).error_code, 0);

        let request = DescribeGroupsRequest::default().with_groups(vec![id(GROUP), id("none")]);
        let groups = it.call(describe, &request).groups;
        assert_eq!([&*groups[0].group_state, &*groups[1].group_state], ["Stable", "Dead"]);
        assert_eq!(error(groups[1].error_code), (describe >= 6).then_some(GroupIdNotFound));
        let shown = &groups[0].members[0];
        assert_eq!((&*shown.client_id, &*shown.client_host), ("test", "/127.0.0.1"));
        assert_eq!(
            (&shown.member_metadata, &shown.member_assignment),
            (metadata, &assignment(&[1]))
        );

        let leaver = MemberIdentity::default().with_member_id(member.id.clone());
        let batched =
            LeaveGroupRequest::default().with_group_id(id(GROUP)).with_members(vec![leaver]);
        let request = if leave < 3 { member.leave() } else { batched };
        for expected in [None, Some(UnknownMemberId)] {
            let left = it.call(leave, &request);
            assert_eq!(
                error(left.members.first().map_or(left.error_code, |it| it.error_code)),
                expected
            );
        }
    }
}

/// As cooperative consumers do it: one generation takes a partition away, and the next gives it.
#[test]
fn a_partition_is_handed_over_in_two_generations_and_its_old_owner_is_fenced() {
    let (cluster, mut first) = single();
    let (mut old, mut second) = (first.join_alone(GROUP), cluster.any());
    let mut newcomer = join(GROUP, "orders");
    second.send(3, &newcomer);
    wait_until("the group rebalances", || first.beat(&old) == Some(RebalanceInProgress));
    assert_eq!(first.commit(&old, "orders", 5), None);
    for share in [&[][..], &[0]] {
        let stale = old.clone();
        old = Member::of(GROUP, &first.call(3, &join(GROUP, "orders").with_member_id(old.id)));
        let new = Member::of(GROUP, &second.receive::<JoinGroupRequest>(3));
        second.send(5, &new.sync(&[]));
        first.call(5, &old.sync(&[(&old, &[1]), (&new, share)]));
        assert_eq!(second.receive::<SyncGroupRequest>(5).assignment, assignment(share));
        assert_eq!(first.commit(&stale, "orders", 9), Some(IllegalGeneration));
        if share.is_empty() {
            newcomer = join(GROUP, "more").with_member_id(new.id);
            second.send(3, &newcomer);
            wait_until("it rebalances again", || first.beat(&old) == Some(RebalanceInProgress));
        }
    }
    assert_eq!(second.committed(GROUP, "orders"), Ok(5));
    let owners = cluster
        .client()
        .describe_group(GROUP)
        .unwrap()
        .partitions
        .into_iter()
        .map(|it| it.member.unwrap());
    assert_eq!(Vec::from_iter(owners), [newcomer.member_id.to_string(), old.id.to_string()]);
}

#[test]
fn a_static_member_outlives_its_connection_and_is_fenced_by_its_successor() {
    let (cluster, mut it) = single();
    let instance = || Some(text("instance"));
    let request = join(GROUP, "orders").with_group_instance_id(instance());
    let old = Member::of(GROUP, &it.call(9, &request));
    it.call(5, &old.sync(&[(&old, &[0])]));
    drop(it);

    let mut it = cluster.any();
    let joined = it.call(9, &request);
    let new = Member::of(GROUP, &joined);
    assert!(joined.skip_assignment && new.epoch == old.epoch && new.id != old.id);
    assert_eq!(it.call(5, &new.sync(&[])).assignment, assignment(&[0]));
    let fenced = it.call(4, &old.heartbeat().with_group_instance_id(instance()));
    assert_eq!(error(fenced.error_code), Some(FencedInstanceId));

    let leavers = vec![MemberIdentity::default().with_group_instance_id(instance())];
    it.call(5, &LeaveGroupRequest::default().with_group_id(id(GROUP)).with_members(leavers));
    assert_eq!(&*it.describe(GROUP).group_state, "Empty");
}

#[test]
fn a_member_that_falls_silent_is_removed_and_cannot_commit() {
    let (_cluster, mut it) = single();
    let member =
        Member::of(GROUP, &it.call(3, &join(GROUP, "orders").with_session_timeout_ms(200)));
    wait_until("it is removed", || it.describe(GROUP).members.is_empty());
    assert_eq!(it.commit(&member, "orders", 1), Some(UnknownMemberId));
}

#[test]
fn our_members_and_kafkas_take_turns_in_a_group_and_each_side_sees_the_other() {
    let (cluster, mut it) = single();
    let client = cluster.client();
    let topic = client.topic("orders").unwrap();
    (0..3).for_each(|_| _ = topic.partition(0).unwrap().append("entry").unwrap());
    let member = it.join_alone(GROUP);
    it.commit(&member, "orders", 1);
    let shown = client.describe_group(GROUP).unwrap();
    assert_eq!(
        (shown.partitions[0].lag, &shown.members[0].topics[..]),
        (Some(2), &["orders".to_owned()][..])
    );
    let refusal = topic.consume(GROUP, &ConsumerOptions::new()).unwrap_err();
    assert!(
        refusal.kind() == ErrorKind::Conflict && refusal.to_string().contains("Kafka's protocol"),
        "{refusal}"
    );
    assert_eq!(client.delete_group(GROUP).unwrap_err().kind(), ErrorKind::Conflict);
    it.call(2, &member.leave());

    let ours = topic.consume(GROUP, &ConsumerOptions::new()).unwrap();
    let entry = ours.next(tidelog_testkit::PATIENCE).unwrap().unwrap();
    ours.commit(&entry).unwrap();
    assert_eq!(it.committed(GROUP, "orders"), Ok(2));
    let shown = it.describe(GROUP).members.remove(0).member_assignment;
    assert_eq!(shown[2..], assignment(&[0, 1])[2..]);
    assert_eq!(
        error(it.call(9, &join(GROUP, "orders")).error_code),
        Some(InconsistentGroupProtocol)
    );
    let refusal = it.call(1, &subscribe(GROUP, "one", &["orders"]));
    assert!(refusal.error_message.unwrap().contains("tidelog's own client"));
}

#[test]
fn metadata_of_any_bytes_is_passed_on_and_too_much_of_it_is_refused() {
    let (_cluster, mut it) = single();
    let with = |group, metadata: Vec<u8>| {
        let mut request = join(group, "orders");
        request.protocols[0].metadata = metadata.into();
        request
    };
    let lying = vec![0, 0, 0x7f, 0xff, 0xff, 0xff, 0x7f];
    assert_eq!(it.call(3, &with("odd", lying.clone())).members[0].metadata, lying);
    assert_eq!(it.call(3, &with("large", vec![1; 1 << 20])).members[0].metadata.len(), 1 << 20);
    assert_eq!(
        error(it.call(3, &with("huge", vec![1; 3 << 20])).error_code),
        Some(GroupMaxSizeReached)
    );
    assert_eq!(it.groups(), ["large", "odd"]);
}
