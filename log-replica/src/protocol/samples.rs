//! One of every message between peers and of every stored record, for the test of their bytes.

use std::time::Duration;

use bytes::Bytes;
use log_core::{Epoch, LogId, Offset, Position};

use super::message::{
    Body, Entries, Fetch, Health, HelloReply, LocalLog, PreVoteReply, Sender, SnapshotChunk,
};
use super::node_file::{Former, NodeState};
use super::record::Owner;
use super::record::tests::record_of;
use super::*;
use crate::frozen::Samples;

fn at(epoch: u64, offset: u64) -> Position {
    Position::new(Epoch(epoch), Offset(offset))
}

fn stored() -> VersionedRecord {
    let record = ClusterRecord {
        owner: Some(Owner { id: NodeId(1), run: 4 }),
        min_in_sync: Some(2),
        adopted: at(5, 6),
        first_offset: Offset(7),
        tombstones_below: Offset(8),
        ..record_of(CommitRule::InSync, &[Standing::Voter, Standing::Replacing, Standing::Learner])
    };
    VersionedRecord { version: 9, record }
}

pub(crate) fn status() -> Status {
    let replica = ReplicaStatus {
        id: NodeId(7),
        address: "host:1".into(),
        role: Role::Learner,
        reachable: true,
        repairing: false,
        next_offset: Offset(8),
        in_sync: true,
        lag: Duration::new(9, 10),
        behind: Some("why".into()),
    };
    Status {
        id: NodeId(1),
        role: Role::Follower,
        leader: Some(NodeId(2)),
        epoch: Epoch(3),
        first_offset: Offset(4),
        high_watermark: Offset(5),
        next_offset: Offset(6),
        ready: true,
        problem: Some("what".into()),
        replicas: vec![replica],
        counters: Counters { appends: 11, installs: 12, throttled: 13, ..Counters::default() },
        warnings: Vec::new(),
        clock: None,
        has_topics: false,
    }
}

fn fetch(health: Health) -> Body {
    Body::Fetch(Fetch {
        session: 1,
        round: 2,
        received: at(3, 4),
        synced: at(5, 6),
        mark: Offset(7),
        download: Some((8, 9)),
        is_stranded: true,
        health: Health { applied: Offset(10), compacted: Offset(11), ..health },
    })
}

pub(crate) fn add(samples: &mut Samples) {
    let batches = || Bytes::from("batches");
    let held = Some(LocalLog { log: LogId(2), end: Some(at(3, 4)) });
    let bodies = vec![
        Body::Hello { address: "host:1".into(), run: 1 },
        Body::HelloReply(HelloReply { run: 1, versioned: Some(stored()), held }.into()),
        Body::Record(stored().into()),
        Body::PreVote,
        Body::PreVoteReply(PreVoteReply { has_leader: false, can_lead: true, position: at(2, 3) }),
        fetch(Health { damaged: true, full: true, ..Health::default() }),
        fetch(Health { damaged: true, hung: true, ..Health::default() }),
        Body::Entries(Entries {
            session: 1,
            round: 2,
            after: at(3, 4),
            batches: batches(),
            has_marker: true,
            mark: Offset(5),
            applied: Offset(6),
        }),
        Body::Heartbeat { round: 1 },
        Body::Diverged { of: at(1, 2), at: at(3, 4) },
        Body::Snapshot(SnapshotChunk {
            snapshot: 1,
            position: at(2, 3),
            checkpoint: Some(Offset(4)),
            at: 5,
            bytes: "chunk".into(),
            start: Some("start".into()),
        }),
        Body::Resigned,
        Body::TimeoutNow,
        Body::RepairRequest { from: Offset(1) },
        Body::RepairReply { from: Offset(1), batches: batches(), first_offset: Offset(2) },
    ];
    samples.every("peer-body", bodies);
    let (id, identity, cluster) = (NodeId(1), Identity(2), ClusterId(3));
    let sender = Sender { id, identity, cluster: Some(cluster), version: 4, epoch: Epoch(5) };
    samples.one("peer-message", Message { sender, body: fetch(Health::default()) });

    use {Role::*, Standing::*};
    samples.every("role", vec![Leader, Candidate, Follower, Role::Learner, Outsider]);
    samples.every("standing", vec![Standing::Learner, Replacing, Voter]);
    samples.every("rule", vec![CommitRule::Majority, CommitRule::InSync]);
    samples.bytes("group-record", &stored().record.to_bytes());
    let former = Some(Former { cluster, epoch: Epoch(4), tombstones_below: Offset(5) });
    samples.one("node-state", NodeState { id, identity, versioned: Some(stored()), former });
}
