//! Consumer groups, and what the tests of them share.

mod classic;
mod consumer;
mod failover;
mod offsets;
mod rights;

use bytes::{BufMut, Bytes, BytesMut};
use kafka_protocol::error::ResponseError::{self, *};
use kafka_protocol::messages::join_group_request::JoinGroupRequestProtocol;
use kafka_protocol::messages::offset_commit_request::{
    OffsetCommitRequestPartition, OffsetCommitRequestTopic,
};
use kafka_protocol::messages::offset_fetch_request::OffsetFetchRequestTopic;
use kafka_protocol::messages::sync_group_request::SyncGroupRequestAssignment;
use kafka_protocol::messages::*;
use kafka_protocol::protocol::{Encodable, StrBytes};
use tidelog_testkit::wait_for;

use crate::harness::{Cluster, Connection, name, text};

const GROUP: &str = "group";

fn id(group: &str) -> GroupId {
    GroupId(text(group))
}

fn error(code: i16) -> Option<ResponseError> {
    ResponseError::try_from_code(code)
}

/// The running node that coordinates the groups, once it answers for them.
fn coordinator(cluster: &Cluster) -> u64 {
    wait_for("the groups have a coordinator", || {
        let found = cluster.any().call(3, &FindCoordinatorRequest::default().with_key(text(GROUP)));
        let node =
            u64::try_from(found.node_id.0).ok().filter(|it| cluster.nodes.contains_key(it))?;
        cluster.connect(node).committed(GROUP, "any").is_ok().then_some(node)
    })
}

/// One node with the topic "orders", of two partitions.
fn single() -> (Cluster, Connection) {
    let cluster = Cluster::running(1, &[]);
    let mut connection = cluster.connect(coordinator(&cluster));
    connection.create("orders", 2, &[]);
    (cluster, connection)
}

/// What classic consumers put into their metadata and assignments.
fn embedded(message: &impl Encodable) -> Bytes {
    let mut bytes = BytesMut::new();
    bytes.put_i16(1);
    message.encode(&mut bytes, 1).unwrap();
    bytes.freeze()
}

fn join(group: &str, topic: &str) -> JoinGroupRequest {
    let metadata =
        embedded(&ConsumerProtocolSubscription::default().with_topics(vec![text(topic)]));
    JoinGroupRequest::default()
        .with_group_id(id(group))
        .with_session_timeout_ms(60_000)
        .with_protocol_type(text("consumer"))
        .with_protocols(vec![
            JoinGroupRequestProtocol::default().with_name(text("range")).with_metadata(metadata),
        ])
}

fn assignment(partitions: &[i32]) -> Bytes {
    let topic = consumer_protocol_assignment::TopicPartition::default()
        .with_topic(name("orders"))
        .with_partitions(partitions.into());
    embedded(&ConsumerProtocolAssignment::default().with_assigned_partitions(vec![topic]))
}

/// A member of either protocol, with its generation or epoch.
#[derive(Clone, Debug)]
struct Member {
    group: GroupId,
    id: StrBytes,
    epoch: i32,
}

impl Member {
    fn outsider(group: &str) -> Self {
        Self { group: id(group), id: text(""), epoch: -1 }
    }

    fn of(group: &str, joined: &JoinGroupResponse) -> Self {
        assert_eq!(error(joined.error_code), None);
        Self { group: id(group), id: joined.member_id.clone(), epoch: joined.generation_id }
    }

    fn sync(&self, assignments: &[(&Self, &[i32])]) -> SyncGroupRequest {
        let assign = |(member, partitions): &(&Self, &[i32])| {
            SyncGroupRequestAssignment::default()
                .with_member_id(member.id.clone())
                .with_assignment(assignment(partitions))
        };
        SyncGroupRequest::default()
            .with_group_id(self.group.clone())
            .with_member_id(self.id.clone())
            .with_generation_id(self.epoch)
            .with_protocol_type(Some(text("consumer")))
            .with_protocol_name(Some(text("range")))
            .with_assignments(assignments.iter().map(assign).collect())
    }

    fn heartbeat(&self) -> HeartbeatRequest {
        HeartbeatRequest::default()
            .with_group_id(self.group.clone())
            .with_member_id(self.id.clone())
            .with_generation_id(self.epoch)
    }

    fn leave(&self) -> LeaveGroupRequest {
        LeaveGroupRequest::default()
            .with_group_id(self.group.clone())
            .with_member_id(self.id.clone())
    }

    /// In partition 0.
    fn commit(&self, topic: &str, offset: i64) -> OffsetCommitRequest {
        let partition = OffsetCommitRequestPartition::default().with_committed_offset(offset);
        OffsetCommitRequest::default()
            .with_group_id(self.group.clone())
            .with_member_id(self.id.clone())
            .with_generation_id_or_member_epoch(self.epoch)
            .with_topics(vec![
                OffsetCommitRequestTopic::default()
                    .with_name(name(topic))
                    .with_partitions(vec![partition]),
            ])
    }

    /// Under `group.protocol=consumer`.
    fn consumer_heartbeat(&self) -> ConsumerGroupHeartbeatRequest {
        ConsumerGroupHeartbeatRequest::default()
            .with_group_id(self.group.clone())
            .with_member_id(self.id.clone())
            .with_member_epoch(self.epoch)
    }
}

/// The first heartbeat of a member under `group.protocol=consumer`.
fn subscribe(group: &str, member: &str, topics: &[&str]) -> ConsumerGroupHeartbeatRequest {
    let request = Member { group: id(group), id: text(member), epoch: 0 }.consumer_heartbeat();
    request
        .with_rebalance_timeout_ms(60_000)
        .with_subscribed_topic_names(Some(topics.iter().map(|it| name(it)).collect()))
        .with_topic_partitions(Some(Vec::new()))
}

fn partitions_in(response: &ConsumerGroupHeartbeatResponse) -> Option<Vec<i32>> {
    assert_eq!((error(response.error_code), &response.error_message), (None, &None));
    let topics = &response.assignment.as_ref()?.topic_partitions;
    Some(topics.iter().flat_map(|it| it.partitions.clone()).collect())
}

impl Connection {
    /// Becomes the one member of a classic group, which owns all of "orders".
    fn join_alone(&mut self, group: &str) -> Member {
        let member = Member::of(group, &self.call(3, &join(group, "orders")));
        assert_eq!(self.call(5, &member.sync(&[(&member, &[0, 1])])).error_code, 0);
        member
    }

    fn beat(&mut self, member: &Member) -> Option<ResponseError> {
        error(self.call(4, &member.heartbeat()).error_code)
    }

    fn commit(&mut self, member: &Member, topic: &str, offset: i64) -> Option<ResponseError> {
        error(self.call(9, &member.commit(topic, offset)).topics[0].partitions[0].error_code)
    }

    /// In partition 0, as the oldest version has it.
    fn committed(&mut self, group: &str, topic: &str) -> Result<i64, ResponseError> {
        let topics = vec![
            OffsetFetchRequestTopic::default()
                .with_name(name(topic))
                .with_partition_indexes(vec![0]),
        ];
        let request =
            OffsetFetchRequest::default().with_group_id(id(group)).with_topics(Some(topics));
        let partition = self.call(1, &request).topics.remove(0).partitions.remove(0);
        error(partition.error_code).map_or(Ok(partition.committed_offset), Err)
    }

    fn describe(&mut self, group: &str) -> describe_groups_response::DescribedGroup {
        self.call(6, &DescribeGroupsRequest::default().with_groups(vec![id(group)]))
            .groups
            .remove(0)
    }

    fn groups(&mut self) -> Vec<String> {
        let listed = self.call(5, &ListGroupsRequest::default());
        assert_eq!(error(listed.error_code), None);
        listed.groups.iter().map(|it| it.group_id.to_string()).collect()
    }
}

#[test]
fn every_node_names_the_same_coordinator_in_every_version() {
    let cluster = Cluster::running(3, &[]);
    let node = coordinator(&cluster);
    let expected =
        (0, node as i32, i32::from(cluster.nodes[&node].kafka_address().unwrap().port()));
    for version in cluster.any().versions::<FindCoordinatorRequest>() {
        let mut connection = cluster.connect(version as u64 % 3 + 1);
        if version < 4 {
            let found =
                connection.call(version, &FindCoordinatorRequest::default().with_key(text("a")));
            assert_eq!((found.error_code, found.node_id.0, found.port), expected);
        } else {
            let request =
                FindCoordinatorRequest::default().with_coordinator_keys(vec![text("a"), text("b")]);
            let found = connection.call(version, &request).coordinators;
            assert_eq!(
                Vec::from_iter(found.iter().map(|it| (it.error_code, it.node_id.0, it.port))),
                [expected; 2]
            );
        }
    }
}

#[test]
fn asking_for_a_transaction_coordinator_fails_for_good_and_says_why() {
    let cluster = Cluster::running(1, &[]);
    let found = cluster.any().call(3, &FindCoordinatorRequest::default().with_key_type(1));
    assert!(!error(found.error_code).unwrap().is_retriable());
    assert!(found.error_message.unwrap().contains("does not support transactions"));
    assert_eq!(cluster.any().groups(), [""; 0]);
}
