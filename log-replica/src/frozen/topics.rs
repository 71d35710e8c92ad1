//! One of every message of wire version 3, and of every record of the topics.

use std::sync::Arc;
use std::time::Duration;

use log_core::{Epoch, LogId, Offset, Position};

use super::{Samples, compare};
use crate::TopicOptions;
use crate::api::ClientRequest;
use crate::api::topics::{Found, KnownMarks, PeerRequest, TopicRequest};
use crate::coordinator::{Changes, Versioned};
use crate::groups;
use crate::protocol::partition_store::Saved;
use crate::protocol::{
    ClusterId, ClusterRecord, CommitRule, Identity, NodeId, RequestId, VersionedRecord,
};
use crate::topics::bucket::Deed;
use crate::topics::rebuild::Copy;
use crate::topics::*;

const ID: TopicId = TopicId(1 << 60);

fn records(samples: &mut Samples) {
    let settings = Settings([("max_age".into(), 3)].into());
    let label = Label {
        name: "name".into(),
        created: 4,
        revision: 5,
        partitions: 6,
        replicas: 7,
        settings,
    };
    let topic = Topic {
        id: ID,
        label: label.clone(),
        targets: vec![vec![NodeId(8), NodeId(9)]],
        founded: 10,
    };
    let tombstones =
        vec![Tombstone { id: TopicId(11), pending: [NodeId(12)].into(), in_bucket: 13 }];
    let topics = [(topic.id, topic.label.clone())].into();
    let deed = Deed { id: 16, cluster: log_core::LogId(14), generation: 15, topics };
    samples.bytes("deed", &encode(&deed));
    samples.bytes("name", &encode(&NameRecord { live: Some(Arc::new(topic)), tombstones }));

    let entry = NodeEntry {
        address: "host:1".into(),
        zone: Some("zone".into()),
        is_topics_only: true,
        is_leaving: false,
    };
    let nodes = Nodes {
        entries: [(NodeId(3), entry)].into(),
        members_version: 4,
        unheard: [NodeId(5)].into(),
    };
    samples.bytes("nodes", &encode(&nodes));

    let record = ClusterRecord::of_partition(
        ClusterId(3),
        LogId(4),
        &[NodeId(5)],
        CommitRule::InSync,
        Some(1),
    );
    let (identity, versioned) = (Identity(7), VersionedRecord::new(6, record));
    let saved =
        Saved { id: NodeId(5), identity, versioned: versioned.clone(), label: encode(&label) };
    samples.bytes("partition", &saved.to_bytes());
    let position = Position::new(Epoch(8), Offset(9));
    samples.one("copy", Copy { key: ID.log(2), identity, label, versioned, position });

    let cursor = Key::Cursor(ID.log(2), "a/b".into());
    for key in
        [Key::Nodes, Key::Name("name".into()), Key::Log(ID.log(2)), cursor, Key::Barrier(NodeId(3))]
    {
        samples.bytes("key", key.to_string().as_bytes());
        assert_eq!(Key::parse(&key.to_string()), Some(key));
    }
}

fn messages(samples: &mut Samples) {
    let (name, options) =
        (|| "name".to_owned(), || TopicOptions::new().partitions(3).replicas(4).set("a", "b"));
    let requests = vec![
        TopicRequest::Log(ID.log(2), ClientRequest::ConfirmMark),
        TopicRequest::Find(name()),
        TopicRequest::Create(ID, name(), options()),
        TopicRequest::Alter(ID, name(), options()),
        TopicRequest::Delete(ID, name()),
        TopicRequest::List,
        TopicRequest::Describe(ID, name()),
        TopicRequest::Marks(
            ID,
            KnownMarks { known: vec![(2, Some(Epoch(3)), Offset(4))], beyond: 5 },
        ),
        TopicRequest::Health,
        TopicRequest::AddNode(NodeId(3), "host:1".into()),
        TopicRequest::Recover(Some(name()), Some(3)),
        TopicRequest::Peer(PeerRequest::Ancestry),
        TopicRequest::Span(ID.log(2), Epoch(3)),
        TopicRequest::FindGroups(true),
        TopicRequest::Group(name(), groups::Request::Delete),
        TopicRequest::ListGroups,
        TopicRequest::DescribeGroup(name()),
        TopicRequest::BeginRestore(name()),
        TopicRequest::RestoreTopic(ID),
    ];
    samples.every("request", requests);
    let requests = vec![
        PeerRequest::Describe(ID),
        PeerRequest::Report(3),
        PeerRequest::Inventory(3),
        PeerRequest::Ancestry,
        PeerRequest::Read(name()),
        PeerRequest::List(name()),
        PeerRequest::Swap(name(), 3, Some("value".into())),
        PeerRequest::Changes(name(), Some((3, 4))),
        PeerRequest::Bounds(vec![ID]),
        PeerRequest::Span(ID.log(2), Epoch(3)),
        PeerRequest::Holds(ID, Some(2)),
        PeerRequest::Lagging,
        PeerRequest::Published(ID.log(2), "s3://a".into(), 3),
    ];
    samples.every("peer", requests);

    let (nodes, leaders) =
        ([(NodeId(3), "host:1".into())].into(), vec![Some((NodeId(3), Epoch(4))), None]);
    samples.one("found", Found { id: ID, nodes, leaders, drops_applied: true, compression: 4 });
    let (first_offset, high_watermark, in_sync) = (Offset(4), Offset(5), vec![NodeId(6)]);
    samples.one(
        "report",
        LogReport { index: 2, leads: true, epoch: Epoch(3), first_offset, high_watermark, in_sync },
    );
    let records = vec![(name(), Versioned::new(5, "value".into()))];
    samples.one("changes", Changes { until: (3, 4), is_whole: true, records });
    let heartbeat = Heartbeat {
        from: NodeId(3),
        run: 4,
        hears: Some(5),
        failed: [ID.log(2)].into(),
        kafka: Some("host:2".into()),
    };
    // A pre-vote from node 3.
    let message = crate::net::frame::decode(&[3, 4, 1, 5, 6, 7, 3]).unwrap();
    samples.every("packet", vec![Packet::Heartbeat(heartbeat), Packet::Log(ID.log(2), message)]);
}

/// The records are those that a real coordinator writes for these requests.
fn consumer_groups(samples: &mut Samples) {
    use groups::{
        Assignment, Commit, Committed, Grant, Join, Reply, Request, Subscribed, Timeouts,
    };

    let (member, position) = (|| "member".into(), Position::new(Epoch(3), Offset(4)));
    let topic =
        || Subscribed { id: ID, name: "name".into(), partitions: 1, offsets: vec![(0, position)] };
    let timeouts = Timeouts { session: Duration::from_secs(5), handler: Duration::from_secs(6) };
    let expire_after = Some(Duration::from_secs(7));
    let (key, committed) = (ID.log(0), Committed { position, metadata: "text".into() });
    let requests = vec![
        Request::Join(Join { member: member(), topics: vec![topic()], timeouts, expire_after }),
        Request::Heartbeat(groups::Heartbeat {
            member: member(),
            epoch: 2,
            released: vec![(key, 9)],
            waits: true,
        }),
        Request::Commit(member(), vec![Commit { key, epoch: 2, committed: committed.clone() }]),
        Request::Leave(member()),
        Request::Reset(topic()),
        Request::Delete,
    ];
    samples.every("group-request", requests.clone());
    let grants = vec![(key, Grant { epoch: 8, is_revoked: true }, Some(committed))];
    let assignment = Reply::Assignment(Assignment { epoch: 9, grants });
    samples.every("group-reply", vec![Reply::Done, assignment, Reply::NotAMember]);
    let (start, mark, end_of_epoch) = (Offset(4), Offset(6), Offset(5));
    samples.one("span", crate::api::groups::Span { epoch: Epoch(3), start, mark, end_of_epoch });

    let now = groups::Now { elapsed: Duration::ZERO, unix_millis: 10 };
    let mut coordinator =
        groups::GroupCoordinator::new(now.elapsed, Default::default(), |_| 1, None);
    for request in requests {
        coordinator.handle_request(now, (RequestId(0), 0), "group", request, |_| Ok(()));
        for record in coordinator.poll_round(now.elapsed).into_iter().flat_map(|it| it.records) {
            samples.bytes("group-key", &record.key);
            record.value.into_iter().for_each(|value| samples.bytes("group-value", &value));
        }
    }
}

/// The same for the members of each of Kafka's protocols, and for a commit.
fn kafka_groups(samples: &mut Samples) {
    use groups::kafka::{
        ClientInfo, ConsumerHeartbeat, Join, ListedTopic, OffsetCommit, Request, Sender,
    };

    let sender = |instance: Option<&str>| Sender {
        member: "".into(),
        instance: instance.map(String::from),
        epoch: 0,
    };
    let client = || ClientInfo { id: "client".into(), host: "host".into() };
    let join = Join {
        sender: sender(Some("instance")),
        client: client(),
        nonce: 2,
        session_timeout: Duration::from_secs(5),
        rebalance_timeout: Duration::ZERO,
        protocol_type: "consumer".into(),
        protocols: vec![("range".into(), b"\0\0\0\0\0\x01\0\x04name"[..].into())],
        can_repeat_with_id: true,
        can_skip_assignment: true,
    };
    let heartbeat = ConsumerHeartbeat {
        sender: sender(None),
        client: client(),
        nonce: 3,
        rack: Some("rack".into()),
        rebalance_timeout: Some(Duration::from_secs(6)),
        topics: Some(["name".into()].into()),
        pattern: Some("pattern".into()),
        matches: None,
        assignor: Some("range".into()),
        owned: Some([].into()),
    };
    let commit = OffsetCommit {
        partition: 0,
        offset: 4,
        leader_epoch: -1,
        metadata: "text".into(),
        current_epoch: Epoch(3),
    };
    let (sender, topics) =
        (Sender { epoch: -1, ..sender(None) }, vec![("name".into(), vec![commit])]);
    let commit = Request::Commit { sender, knows_member_epochs: true, topics };

    let now = groups::Now { elapsed: Duration::ZERO, unix_millis: 10 };
    for request in [Request::Join(join), Request::ConsumerHeartbeat(heartbeat), commit] {
        let mut coordinator =
            groups::GroupCoordinator::new(now.elapsed, Default::default(), |_| 1, None);
        let topic = ListedTopic { id: ID, partitions: 1, drops_applied: false };
        coordinator.handle_topics(now, [("name".into(), topic)].into_iter().collect());
        coordinator.handle_kafka_request(now, RequestId(0), "group", request, &|_| true);
        for record in coordinator.poll_round(now.elapsed).into_iter().flat_map(|it| it.records) {
            samples.bytes("kafka-group-key", &record.key);
            record.value.into_iter().for_each(|value| samples.bytes("kafka-group-value", &value));
        }
    }
}

#[test]
fn every_message_and_record_of_topics_has_its_frozen_bytes() {
    let mut samples = Samples::default();
    records(&mut samples);
    messages(&mut samples);
    consumer_groups(&mut samples);
    kafka_groups(&mut samples);
    compare(&samples, "topics-v1");
}
