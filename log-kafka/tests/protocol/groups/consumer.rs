use kafka_protocol::messages::consumer_group_heartbeat_request::TopicPartitions;

use super::*;

#[test]
fn a_partition_moves_once_its_owner_has_confirmed_in_every_version() {
    let (_cluster, mut it) = single();
    let topic_id = it.topic("orders").topic_id;
    assert_eq!(
        it.versions::<ConsumerGroupHeartbeatRequest>(),
        it.versions::<ConsumerGroupDescribeRequest>()
    );
    for version in it.versions::<ConsumerGroupHeartbeatRequest>() {
        let group = format!("group-{version}");
        let [(mut one, owned), (two, none)] = ["one", "two"].map(|member| {
            let joined = it.call(
                version,
                &subscribe(&group, if version == 0 { "" } else { member }, &["orders"]),
            );
            let member = Member {
                group: id(&group),
                id: joined.member_id.clone().unwrap(),
                epoch: joined.member_epoch,
            };
            (member, partitions_in(&joined).unwrap())
        });
        assert_eq!((owned, none), (vec![0, 1], vec![]));
        assert_eq!(partitions_in(&it.call(version, &one.consumer_heartbeat())), Some(vec![0]));
        assert_eq!(partitions_in(&it.call(version, &two.consumer_heartbeat())), None);
        assert_eq!(it.commit(&one, "orders", 3), None);

        let kept =
            vec![TopicPartitions::default().with_topic_id(topic_id).with_partitions(vec![0])];
        let confirmed =
            it.call(version, &one.consumer_heartbeat().with_topic_partitions(Some(kept)));
        assert_eq!(partitions_in(&it.call(version, &two.consumer_heartbeat())), Some(vec![1]));
        assert_eq!(it.commit(&one, "orders", 4), Some(StaleMemberEpoch));
        one.epoch = confirmed.member_epoch;
        assert_eq!(it.commit(&one, "orders", 4), None);

        let request =
            ConsumerGroupDescribeRequest::default().with_group_ids(vec![id(&group), id("none")]);
        let groups = it.call(version, &request).groups;
        assert_eq!((&*groups[0].group_state, &*groups[0].assignor_name), ("Stable", "uniform"));
        let shown = groups[0].members.iter().find(|it| it.member_id == two.id).unwrap();
        let shown = &shown.assignment.topic_partitions[0];
        assert_eq!(
            (shown.topic_id, &shown.topic_name, &shown.partitions),
            (topic_id, &name("orders"), &vec![1])
        );
        assert_eq!(error(groups[1].error_code), Some(GroupIdNotFound));
        assert_eq!(error(it.describe(&group).error_code), Some(GroupIdNotFound));

        it.call(version, &one.consumer_heartbeat().with_member_epoch(-1));
        assert_eq!(partitions_in(&it.call(version, &two.consumer_heartbeat())), Some(vec![0, 1]));
    }
}

#[test]
fn a_pattern_takes_in_topics_as_they_are_made_and_never_an_internal_one() {
    let (_cluster, mut it) = single();
    let by_pattern =
        |pattern| subscribe(GROUP, "one", &[]).with_subscribed_topic_regex(Some(text(pattern)));
    assert_eq!(error(it.call(1, &by_pattern("(")).error_code), Some(InvalidRegularExpression));
    let joined = it.call(1, &by_pattern(".*s"));
    assert_eq!(partitions_in(&joined), Some(vec![0, 1]));

    it.create("other", 5, &[]);
    it.create("refunds", 1, &[]);
    let member = Member { group: id(GROUP), id: text("one"), epoch: joined.member_epoch };
    assert_eq!(partitions_in(&it.call(1, &member.consumer_heartbeat())).unwrap().len(), 3);
}

#[test]
fn the_two_protocols_do_not_mix_and_groups_are_listed_by_state_and_type_in_every_version() {
    let (_cluster, mut it) = single();
    it.join_alone("classic");
    it.call(1, &subscribe("consumer", "one", &["orders"]));
    it.commit(&Member::outsider("empty"), "orders", 1);
    let refusal = it.call(1, &subscribe("classic", "one", &["orders"]));
    assert_eq!(error(refusal.error_code), Some(GroupIdNotFound));
    assert!(refusal.error_message.unwrap().contains("group.protocol=classic"));
    assert_eq!(
        error(it.call(9, &join("consumer", "orders")).error_code),
        Some(InconsistentGroupProtocol)
    );

    for version in it.versions::<ListGroupsRequest>() {
        let mut request = ListGroupsRequest::default();
        request.states_filter.extend((version >= 4).then(|| text("stable")));
        request.types_filter.extend((version >= 5).then(|| text("Consumer")));
        let groups = it.call(version, &request).groups;
        let expected = match version {
            ..4 => &[("classic", "consumer"), ("consumer", "consumer"), ("empty", "")][..],
            4 => &[("classic", "consumer"), ("consumer", "consumer")],
            _ => &[("consumer", "consumer")],
        };
        assert_eq!(
            Vec::from_iter(groups.iter().map(|it| (&**it.group_id, &*it.protocol_type))),
            expected
        );
    }
}
