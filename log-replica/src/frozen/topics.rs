//! One of every message of wire version 3, and of every record of the topics.

use std::sync::Arc;

use log_core::{Epoch, LogId, Offset, Position};

use super::{Samples, compare};
use crate::TopicOptions;
use crate::api::ClientRequest;
use crate::api::topics::{Found, PeerRequest, TopicRequest};
use crate::coordinator::{Changes, Versioned};
use crate::protocol::partition_store::Saved;
use crate::protocol::{ClusterId, ClusterRecord, CommitRule, Identity, NodeId, VersionedRecord};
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
    let tombstones = vec![Tombstone { id: TopicId(11), pending: [NodeId(12)].into() }];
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
        TopicRequest::Marks(ID, vec![Offset(3)]),
        TopicRequest::Health,
        TopicRequest::AddNode(NodeId(3), "host:1".into()),
        TopicRequest::Recover(Some(name()), Some(3)),
        TopicRequest::Peer(PeerRequest::Ancestry),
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
    ];
    samples.every("peer", requests);

    let (nodes, leaders) =
        ([(NodeId(3), "host:1".into())].into(), vec![Some((NodeId(3), Epoch(4))), None]);
    samples.one("found", Found { id: ID, nodes, leaders });
    let (first_offset, high_watermark, in_sync) = (Offset(4), Offset(5), vec![NodeId(6)]);
    samples.one(
        "report",
        LogReport { index: 2, leads: true, epoch: Epoch(3), first_offset, high_watermark, in_sync },
    );
    let records = vec![(name(), Versioned::new(5, "value".into()))];
    samples.one("changes", Changes { until: (3, 4), is_whole: true, records });
    let heartbeat =
        Heartbeat { from: NodeId(3), run: 4, hears: Some(5), failed: [ID.log(2)].into() };
    // A pre-vote from node 3.
    let message = crate::net::frame::decode(&[3, 4, 1, 5, 6, 7, 3]).unwrap();
    samples.every("packet", vec![Packet::Heartbeat(heartbeat), Packet::Log(ID.log(2), message)]);
}

#[test]
fn every_message_and_record_of_topics_has_its_frozen_bytes() {
    let mut samples = Samples::default();
    records(&mut samples);
    messages(&mut samples);
    compare(&samples, "topics-v1");
}
