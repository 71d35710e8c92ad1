//! What clients are told while nodes come and go.

use std::collections::BTreeMap;

use kafka_protocol::messages::offset_for_leader_epoch_request::{
    OffsetForLeaderPartition, OffsetForLeaderTopic,
};
use kafka_protocol::messages::*;
use log_replica::blocking::Node;
use tidelog_testkit::{wait_for, wait_until};

use crate::batches::*;
use crate::harness::{Cluster, Connection, name};

/// The error code, the epoch that was found, and where it ends.
fn end_of_epoch(
    connection: &mut Connection,
    version: i16,
    current: i32,
    asked: i32,
) -> (i16, i32, i64) {
    let partition = OffsetForLeaderPartition::default()
        .with_current_leader_epoch(current)
        .with_leader_epoch(asked);
    let topic =
        OffsetForLeaderTopic::default().with_topic(name("t")).with_partitions(vec![partition]);
    let request = OffsetForLeaderEpochRequest::default().with_topics(vec![topic]);
    let end = &connection.call(version, &request).topics[0].partitions[0];
    (end.error_code, end.leader_epoch, end.end_offset)
}

#[test]
fn five_batches_in_flight_are_stored_once_and_in_order_while_leaders_are_killed() {
    let mut cluster = Cluster::running(3, &[]);
    cluster.any().create("t", 1, &[]);
    let values = Vec::from_iter((0..30).map(|number| number.to_string()));
    let send = |connection: &mut Connection, from: usize| {
        for (number, value) in values.iter().enumerate().skip(from).take(5) {
            connection.send(12, &produce("t", numbered(&[value], 7, 0, number as i32)));
        }
    };
    for (round, from) in (0..30).step_by(5).enumerate() {
        let leader = cluster.leader("t", 0);
        let mut doomed = cluster.connect(leader);
        send(&mut doomed, from);
        (0..round).for_each(|_| _ = doomed.receive::<ProduceRequest>(12));
        cluster.kill(leader);
        let offsets = wait_for("a leader takes them", || {
            let mut connection = cluster.connect(cluster.leader("t", 0));
            send(&mut connection, from);
            let answers = [(); 5].map(|()| produced(connection.receive::<ProduceRequest>(12)));
            answers
                .iter()
                .all(|it| it.error_code == 0)
                .then(|| answers.map(|it| it.base_offset as usize))
        });
        assert_eq!(offsets, [0, 1, 2, 3, 4].map(|index| from + index));
        cluster.start(leader);
        cluster.client().wait_healthy().unwrap();
    }
    assert_eq!(cluster.connect(cluster.leader("t", 0)).values("t"), values);
}

#[test]
fn after_a_failover_metadata_is_true_and_a_consumer_keeps_its_offset() {
    let mut cluster = Cluster::running(3, &[]);
    cluster.any().create("t", 1, &[]);
    cluster.client().wait_healthy().unwrap();
    let old = cluster.leader("t", 0);
    let other = 1 + old % 3;
    assert_eq!(cluster.connect(old).produce("t", batch(&["a", "b"])), (0, 0));
    assert_eq!(cluster.connect(other).produce("t", batch(&["c"])).0, 6);
    assert_eq!(cluster.connect(other).fetch("t", 0).error_code, 6);
    let first = records_in(&cluster.connect(old).fetch("t", 0))[0].partition_leader_epoch;
    wait_until("all are in sync", || {
        cluster.connect(other).topic("t").partitions[0].isr_nodes.len() == 3
    });

    cluster.kill(old);
    let mut connection = cluster.connect(cluster.leader("t", 0));
    wait_until("it is written to", || connection.produce("t", numbered(&["c"], 1, 0, 0)).0 == 0);
    wait_until("the dead node is not listed", || connection.brokers().len() == 2);
    let metadata = connection.call(12, &MetadataRequest::default().with_topics(None));
    let (partition, dead) = (&metadata.topics[0].partitions[0], BrokerId(old as i32));
    assert!(metadata.brokers.iter().any(|it| it.node_id == metadata.controller_id));
    assert!(partition.replica_nodes.contains(&dead) && !partition.isr_nodes.contains(&dead));
    assert_eq!(partition.offline_replicas, [dead]);

    let second = partition.leader_epoch;
    assert!(second > first);
    for version in connection.versions::<OffsetForLeaderEpochRequest>() {
        let mut ask = |current, asked| end_of_epoch(&mut connection, version, current, asked);
        assert_eq!([ask(second, first), ask(-1, second)], [(0, first, 2), (0, second, 3)]);
        assert_eq!([ask(first, first).0, ask(second + 1, first).0], [74, 75]);
        assert_eq!(ask(second, second + 1), (0, -1, -1));
    }
    let mut stale = fetch("t", 2, 1 << 20);
    stale.topics[0].partitions[0].current_leader_epoch = first;
    assert_eq!(fetched(connection.call(12, &stale)).error_code, 74);
    assert_eq!([-2, -1].map(|time| connection.offset("t", time).leader_epoch), [first, second]);
}

#[test]
fn after_a_forced_recovery_a_consumer_sees_the_truncation() {
    let mut cluster = Cluster::running(3, &[]);
    let client = cluster.client();
    client.create_topic("t", &Default::default()).unwrap();
    client.wait_healthy().unwrap();
    let leader = cluster.leader("t", 0);
    let (behind, third) = (1 + leader % 3, 1 + (leader + 1) % 3);
    assert_eq!(cluster.connect(leader).produce("t", batch(&["kept"])), (0, 0));
    client.wait_healthy().unwrap();
    cluster.kill(behind);
    wait_until("two take it", || {
        cluster.connect(leader).produce("t", numbered(&["lost"], 1, 0, 0)).0 == 0
    });
    let read = records_in(&cluster.connect(leader).fetch("t", 1)).remove(0).partition_leader_epoch;
    for id in [leader, third] {
        cluster.kill(id);
        std::fs::remove_dir_all(cluster.dir(id).join("topics")).unwrap();
    }
    (1..=3).for_each(|id| cluster.start(id));
    wait_until("it is restarted", || {
        client.recover_partitions(Some("t"), Some(0)).is_ok_and(|it| it.len() == 1)
    });

    let mut connection = wait_for("it takes a batch", || {
        let mut connection = cluster.connect(cluster.leader("t", 0));
        (connection.produce("t", numbered(&["new", "newer"], 2, 0, 0)) == (0, 1))
            .then_some(connection)
    });
    client.wait_healthy().unwrap();
    assert!(connection.topic("t").partitions[0].leader_epoch > read);
    let (error, _, end) = end_of_epoch(&mut cluster.connect(cluster.leader("t", 0)), 4, -1, read);
    assert_eq!((error, end), (0, 1), "the consumer stood at 2");
}

#[test]
fn a_node_that_lacks_the_port_or_has_other_defaults_is_named_by_status() {
    let mut cluster = Cluster::plan(2, &[]);
    cluster.start(1);
    cluster.settings.push(("topic_defaults".into(), "max_age=7d".into()));
    let _plain = Node::serve(cluster.config(2)).unwrap();
    let mut connection = cluster.any();
    connection.create("t", 2, &[]);
    let status = cluster.client().wait_healthy().unwrap();
    let warnings = status.warnings.join("\n");
    assert!(
        warnings.contains("node 2 has not") && warnings.contains("\"max_age=7days\" on node 2"),
        "{warnings}"
    );
    let mut leaders = Vec::from_iter(
        connection.topic("t").partitions.iter().map(|it| (it.leader_id.0, it.error_code)),
    );
    leaders.sort();
    assert_eq!((leaders, connection.brokers()), (vec![(-1, 5), (1, 0)], vec![1]));
}

#[test]
fn a_node_that_hears_no_majority_still_names_the_others() {
    let mut cluster = Cluster::running(3, &[]);
    let mut connection = cluster.connect(3);
    (1..=2).for_each(|id| cluster.kill(id));
    let request = MetadataRequest::default().with_topics(None);
    wait_until("it has lost both", || connection.call(12, &request).controller_id.0 == 3);
    assert_eq!(connection.brokers(), [1, 2, 3]);
}

#[test]
fn a_batch_that_overtakes_another_at_a_failover_is_told_to_retry_and_a_lasting_gap_is_refused() {
    let mut cluster = Cluster::running(3, &[]);
    cluster.any().create("t", 1, &[]);
    let send = |connection: &mut Connection, sequence: i32| {
        connection.produce("t", numbered(&["x"], 7, 0, sequence))
    };
    let old = cluster.leader("t", 0);
    assert_eq!(send(&mut cluster.connect(old), 0), (0, 0));
    cluster.client().wait_healthy().unwrap();
    let mut followers =
        BTreeMap::from_iter((1..=3).filter(|id| *id != old).map(|id| (id, cluster.connect(id))));
    followers.values_mut().for_each(|connection| assert_eq!(send(connection, 1).0, 6));

    cluster.kill(old);
    let new = wait_for("a leader knows the first batch", || {
        followers.keys().copied().find(|id| send(&mut cluster.connect(*id), 0) == (0, 0))
    });
    let connection = followers.get_mut(&new).unwrap();
    let answers = [2, 2, 1, 2].map(|sequence| send(connection, sequence));
    assert_eq!(answers, [(19, -1), (19, -1), (0, 1), (0, 2)]);

    // This connection has not seen the batch that is missing.
    let mut connection = cluster.connect(new);
    let answers = [4, 3, 4, 9, 9].map(|sequence| send(&mut connection, sequence));
    assert_eq!(answers, [(19, -1), (0, 3), (0, 4), (19, -1), (45, -1)]);
}
