use kafka_protocol::messages::offset_delete_request::{
    OffsetDeleteRequestPartition, OffsetDeleteRequestTopic,
};
use kafka_protocol::messages::offset_fetch_request::{
    OffsetFetchRequestGroup, OffsetFetchRequestTopics,
};
use log_replica::{GroupStart, Offset, Retention, TopicOptions};
use tidelog_testkit::wait_until;

use super::*;

/// Partition, offset, leader epoch and metadata: of both partitions of "orders", or of `all` that
/// have an offset.
fn fetch(it: &mut Connection, version: i16, all: bool) -> Vec<(i32, i64, i32, String)> {
    macro_rules! rows {
        ($topics:expr) => {{
            let topics = &$topics;
            let rows = topics
                .iter()
                .flat_map(|it| &it.partitions)
                .inspect(|it| assert_eq!(it.error_code, 0));
            rows.map(|it| {
                (
                    it.partition_index,
                    it.committed_offset,
                    it.committed_leader_epoch,
                    it.metadata.as_deref().unwrap().into(),
                )
            })
            .collect()
        }};
    }
    if version < 8 {
        let topic = OffsetFetchRequestTopic::default()
            .with_name(name("orders"))
            .with_partition_indexes(vec![0, 1, 0]);
        let request = OffsetFetchRequest::default()
            .with_group_id(id(GROUP))
            .with_topics((!all).then(|| vec![topic]));
        return rows!(it.call(version, &request).topics);
    }
    let topic = OffsetFetchRequestTopics::default()
        .with_name(name("orders"))
        .with_partition_indexes(vec![0, 1, 0]);
    let group = |group| {
        OffsetFetchRequestGroup::default()
            .with_group_id(id(group))
            .with_topics((!all).then(|| vec![topic.clone()]))
    };
    let groups = it
        .call(
            version,
            &OffsetFetchRequest::default().with_groups(vec![group("none"), group(GROUP)]),
        )
        .groups;
    assert!(
        groups[0].topics.iter().flat_map(|it| &it.partitions).all(|it| it.committed_offset == -1)
    );
    rows!(groups[1].topics)
}

#[test]
fn a_commit_without_a_member_reads_back_with_its_epoch_and_metadata_in_every_version() {
    let (_cluster, mut it) = single();
    for commit_version in it.versions::<OffsetCommitRequest>() {
        let (offset, epoch) =
            (100 - i64::from(commit_version), if commit_version >= 7 { 0 } else { -1 });
        let mut request = Member::outsider(GROUP).commit("orders", offset);
        let partitions = &mut request.topics[0].partitions;
        (partitions[0].committed_leader_epoch, partitions[0].committed_metadata) =
            (epoch, Some(text("note")));
        partitions.push(partitions[0].clone().with_partition_index(2));
        let outcomes = it.call(commit_version, &request).topics.remove(0).partitions;
        assert_eq!(
            Vec::from_iter(outcomes.iter().map(|it| error(it.error_code))),
            [None, Some(UnknownTopicOrPartition)]
        );
        for version in it.versions::<OffsetFetchRequest>() {
            let stored = (0, offset, if version >= 5 { epoch } else { -1 }, "note".to_owned());
            assert_eq!(
                fetch(&mut it, version, false),
                [stored.clone(), (1, -1, -1, String::new())]
            );
            assert_eq!(fetch(&mut it, version.max(2), true), [stored]);
        }
    }
}

#[test]
fn offsets_and_groups_are_deleted_only_without_members_in_every_version() {
    let (cluster, mut it) = single();
    let topic = OffsetDeleteRequestTopic::default()
        .with_name(name("orders"))
        .with_partitions(vec![OffsetDeleteRequestPartition::default()]);
    let forget = OffsetDeleteRequest::default().with_group_id(id(GROUP)).with_topics(vec![topic]);
    let delete = DeleteGroupsRequest::default().with_groups_names(vec![id(GROUP)]);
    assert_eq!(it.versions::<OffsetDeleteRequest>(), 0..=0);
    for version in it.versions::<DeleteGroupsRequest>() {
        let member = it.join_alone(GROUP);
        it.commit(&member, "orders", 1);
        assert_eq!(
            error(it.call(0, &forget).topics[0].partitions[0].error_code),
            Some(GroupSubscribedToTopic)
        );
        assert_eq!(error(it.call(version, &delete).results[0].error_code), Some(NonEmptyGroup));
        assert_eq!(it.commit(&Member::outsider(GROUP), "orders", 2), Some(UnknownMemberId));
        it.call(2, &member.leave());

        assert_eq!(it.call(0, &forget).topics[0].partitions[0].error_code, 0);
        assert_eq!(it.committed(GROUP, "orders"), Ok(-1));
        cluster.client().reset_group(GROUP, "orders", None, GroupStart::First).unwrap();
        assert_eq!(it.committed(GROUP, "orders"), Ok(0));
        assert_eq!(it.call(version, &delete).results[0].error_code, 0);
        assert_eq!(error(it.call(0, &forget).error_code), Some(GroupIdNotFound));
        assert!(cluster.client().groups().unwrap().is_empty());
    }
}

#[test]
fn a_topic_that_is_deleted_and_made_again_has_no_offsets() {
    let (cluster, mut it) = single();
    it.commit(&Member::outsider(GROUP), "orders", 7);
    cluster.client().delete_topic("orders").unwrap();
    it.create("orders", 1, &[]);
    assert_eq!(it.committed(GROUP, "orders"), Ok(-1));
}

#[test]
fn drop_applied_waits_for_a_kafka_group_from_its_join_on() {
    let cluster = Cluster::running(1, &[]);
    let options = TopicOptions::new().set("drop_applied", "true").set("segment_bytes", "1KiB");
    let log = cluster.client().create_topic("orders", &options).unwrap().partition(0).unwrap();
    let mut it = cluster.connect(coordinator(&cluster));
    let idle = it.join_alone("idle");
    (0..40).for_each(|_| _ = log.append(&[0; 200][..]).unwrap());
    it.commit(&Member::outsider("eager"), "orders", 40);
    log.retain(&Retention::new().drop_applied(true)).unwrap();
    assert_eq!(log.first_offset().unwrap(), Offset(0));

    it.commit(&idle, "orders", 20);
    wait_until("what both have handled goes", || log.first_offset().unwrap() > Offset(0));
    assert!(log.first_offset().unwrap() <= Offset(20));
}
