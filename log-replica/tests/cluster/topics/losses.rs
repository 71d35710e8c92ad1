//! Files, records and nodes that are lost, and the way out of each.

use std::sync::Arc;
use std::time::Duration;

use log_replica::blocking::Node;
use log_replica::coordinator::{Coordinator, MemoryCoordinator};
use log_replica::{ErrorKind, NodeId, Offset, TopicOptions};
use tidelog_testkit::{flip_byte, segment_files, wait_for, wait_until};

use super::{assert_holds, await_problem, create, leader_of, put};
use crate::harness::{Cluster, fill, values};

fn block_on<T>(future: impl Future<Output = log_replica::Result<T>>) -> T {
    log_replica::blocking::wait_timeout(future, Duration::MAX).unwrap().unwrap()
}

#[test]
fn a_lost_directory_is_fetched_again_and_two_of_three_never_outvote_the_survivor() {
    let mut cluster = Cluster::running(3, &[]);
    let client = cluster.client();
    let topic = create(&client, "orders", 2);
    let [lost, other] = [0, 1].map(|index| topic.partition(index).unwrap());
    let expected = fill(&lost, 0..50, 10);
    let lose = |cluster: &mut Cluster, id| {
        cluster.kill(id);
        std::fs::remove_dir_all(cluster.partition_dir(id, "orders-0-")).unwrap();
    };
    lose(&mut cluster, 1);
    cluster.start(1);
    assert!(client.wait_healthy().is_ok() && values(&lost) == expected);

    cluster.kill(3);
    (1..=2).for_each(|id| lose(&mut cluster, id));
    (1..=3).for_each(|id| cluster.start(id));
    other.append("the others go on").unwrap();
    await_problem(&client, &["orders/0", "no leader"]);
    let error = lost.with_timeout(Duration::from_secs(2)).append("no").unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Unavailable);

    let restarted = client.recover_partitions(Some("orders"), Some(0)).unwrap();
    assert_eq!(
        (restarted.len(), restarted[0].node, restarted[0].next_offset),
        (1, Some(NodeId(3)), Offset(50))
    );
    client.wait_healthy().unwrap();
    assert_eq!(values(&lost), expected);
    assert!(client.recover_partitions(None, None).unwrap().is_empty());
}

#[test]
fn damage_is_repaired_from_a_peer_and_a_replica_past_repair_is_set_aside() {
    let mut cluster = Cluster::running(3, &[("scrub_interval", "500ms")]);
    let client = cluster.client();
    let topic = create(&client, "orders", 2);
    let expected: Vec<_> =
        (0..2).map(|index| fill(&topic.partition(index).unwrap(), 0..100, 100)).collect();
    client.wait_healthy().unwrap();
    cluster.nodes[&2].shutdown().unwrap();
    cluster.kill(2);
    flip_byte(&segment_files(&cluster.partition_dir(2, "orders-0-"))[0], 5000).unwrap();
    std::fs::write(cluster.partition_dir(2, "orders-1-").join("manifest"), [0xff; 100]).unwrap();
    cluster.start(2);

    for (prefix, expected) in ["orders-0-", "orders-1-"].into_iter().zip(expected) {
        wait_until("the copy is whole", || {
            let log =
                log_segment::Options::new().read_only(true).open(cluster.partition_dir(2, prefix));
            let entries = log.and_then(|log| log.read(..)?.collect::<Result<Vec<_>, _>>());
            entries.is_ok_and(|all| {
                all.iter().map(|it| it.value().unwrap()).eq(expected.iter().map(String::as_bytes))
            })
        });
    }
    assert_eq!(cluster.partition_dirs(2, "orders-1-").len(), 2);
    client.wait_healthy().unwrap();
}

#[test]
fn an_only_replica_past_repair_is_named_and_kept_while_the_others_go_on() {
    let mut cluster = Cluster::running(1, &[]);
    let client = cluster.client();
    let topic = create(&client, "orders", 2);
    let [broken, other] = [0, 1].map(|index| topic.partition(index).unwrap());
    fill(&broken, 0..10, 10);
    cluster.kill(1);
    let dir = cluster.partition_dir(1, "orders-0-");
    std::fs::write(dir.join("manifest"), [0xff; 100]).unwrap();
    cluster.start(1);
    other.append("it goes on").unwrap();
    await_problem(&client, &["orders/0", "manifest"]);
    assert_eq!(cluster.partition_dirs(1, "orders-0-"), std::slice::from_ref(&dir));

    let restarted = client.recover_partitions(Some("orders"), Some(0)).unwrap();
    assert!(restarted[0].to_string().contains("restarts empty"), "{}", restarted[0]);
    client.wait_healthy().unwrap();
    assert_eq!(
        cluster.client().topic("orders").unwrap().partition(0).unwrap().append("anew").unwrap(),
        Offset(0)
    );
    assert!(!segment_files(&dir).is_empty());
}

#[test]
fn a_record_that_the_coordinator_has_lost_deletes_nothing_and_can_be_rebuilt() {
    let coordinator = MemoryCoordinator::default();
    let shared = coordinator.clone();
    let mut cluster = Cluster::custom(3, move |_, config| {
        Node::serve(config.coordinator(Arc::new(shared.clone())))
    })
    .started();
    let client = cluster.client();
    for name in ["nameless", "recordless"] {
        put(
            &client
                .create_topic(name, &TopicOptions::new().partitions(3).set("max_age", "7d"))
                .unwrap(),
            0..100,
        );
    }
    client.wait_healthy().unwrap();
    let dir = cluster.partition_dir(1, "recordless-0-");
    let logs = format!("/log/{}/", dir.to_str().unwrap().rsplit('-').next().unwrap());
    for (name, stored) in block_on(coordinator.list("tidelog/topics/")) {
        if name.ends_with("/name/nameless") || name.contains(&logs) {
            block_on(coordinator.swap(&name, stored.version, None));
        }
    }
    for id in 1..=3 {
        cluster.kill(id);
        cluster.start(id);
    }
    await_problem(&client, &["recordless/0", "tidelog recover"]);
    wait_until("the strays are named", || {
        client.status().unwrap().warnings.iter().any(|it| it.contains("6 partitions"))
    });
    assert!((1..=3).all(|id| cluster.partition_dirs(id, "").len() == 6));

    let restarted = client.recover_partitions(None, None).unwrap();
    assert!(
        restarted.len() == 3 && restarted.iter().all(|it| it.topic == "recordless"),
        "{restarted:?}"
    );
    client.wait_healthy().unwrap();
    for name in ["nameless", "recordless"] {
        let topic = cluster.client().topic(name).unwrap();
        put(&topic, 100..150);
        assert_holds(&topic, 0..150);
        assert_eq!(topic.describe().unwrap().settings["max_age"], "7days");
    }
}

#[test]
fn a_recovery_of_partitions_where_there_are_none_starts_no_topics() {
    let cluster = Cluster::running(1, &[]);
    let client = cluster.client();
    assert!(client.recover_partitions(None, None).unwrap().is_empty());
    let error = client.recover_partitions(Some("orders"), None).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::NotALog);
    assert!(client.status().unwrap().topics.is_none() && !cluster.dir(1).join("topics").exists());
}

#[test]
fn a_lost_record_of_the_nodes_is_made_again_with_those_for_topics_only() {
    let coordinator = MemoryCoordinator::default();
    let shared = coordinator.clone();
    let mut cluster = Cluster::custom(1, move |_, config| {
        Node::serve(config.coordinator(Arc::new(shared.clone())))
    })
    .started();
    let client = cluster.client();
    cluster.grow(&client, 2, true);
    let options = TopicOptions::new().partitions(4).replicas(1);
    put(&client.create_topic("orders", &options).unwrap(), 0..100);
    client.wait_healthy().unwrap();
    assert!(!cluster.partition_dirs(2, "orders-").is_empty());

    let mut records = block_on(coordinator.list("tidelog/topics/")).into_iter();
    let (name, stored) = records.find(|(name, _)| name.ends_with("/nodes")).unwrap();
    block_on(coordinator.swap(&name, stored.version, None));
    let restarted = client.recover_partitions(None, None).unwrap();
    assert!(restarted.is_empty(), "{restarted:?}");
    client.wait_healthy().unwrap();
    assert_holds(&cluster.client().topic("orders").unwrap(), 0..100);
}

#[test]
fn after_the_quorum_is_lost_the_topics_are_rebuilt_from_the_nodes_that_are_left() {
    let mut cluster = Cluster::running(3, &[]);
    let client = cluster.client();
    (4..=5).for_each(|id| cluster.grow(&client, id, true));
    let topic = create(&client, "orders", 10);
    put(&topic, 0..500);
    let cursor = topic.partition(0).unwrap().high_watermark().unwrap();
    topic.partition(0).unwrap().cursor("mailer").unwrap().commit(cursor).unwrap();
    client.wait_healthy().unwrap();
    let partitions = topic.describe().unwrap().partitions;
    let is_short = |it: &&log_replica::PartitionStatus| {
        it.replicas.contains(&NodeId(2)) && it.replicas.contains(&NodeId(3))
    };
    let short: Vec<_> = partitions.iter().filter(is_short).map(|it| it.partition).collect();
    assert!(!short.is_empty() && short.len() < 10);

    cluster.kill(1);
    (2..=3).for_each(|id| cluster.wipe(id));
    assert!(
        log_replica::recover(cluster.dir(1)).unwrap().to_string().contains("Keep the directories")
    );
    cluster.peers.retain(|id, _| ![2, 3].contains(id));
    let alone = log_replica::Config::new(cluster.dir(1)).listen(&cluster.peers[&1]);
    cluster.nodes.insert(1, Node::serve(alone).unwrap());
    for id in 4..=5 {
        assert!(
            cluster.nodes[&id].stopped().unwrap_err().to_string().contains("start this node again")
        );
        cluster.kill(id);
        cluster.start(id);
    }

    let client = cluster.client();
    let topic = wait_for("the topic is back", || client.topic("orders").ok());
    (0..10)
        .filter(|index| !short.contains(index))
        .for_each(|index| _ = leader_of(&topic, index as usize));
    let error = client.remove_member(4).unwrap_err();
    assert!(error.to_string().contains("the only copy of orders/"), "{error}");
    let restarted = client.recover_partitions(None, None).unwrap();
    assert!(restarted.iter().map(|it| it.partition).eq(short), "{restarted:?}");
    let hasty = client.with_timeout(Duration::from_secs(3));
    let error = hasty.create_topic("refunds", &TopicOptions::new()).unwrap_err();
    assert!(error.to_string().contains("may be on node 2"), "{error}");
    (2..=3).for_each(|id| client.remove_member(id).unwrap());
    create(&client, "refunds", 1);
    client.wait_healthy().unwrap();
    put(&topic, 500..600);
    assert_holds(&topic, 0..600);
    assert_eq!(topic.partition(0).unwrap().cursors().unwrap(), [("mailer".into(), cursor)]);
}

#[test]
fn a_member_that_outlives_a_recovery_keeps_its_partitions_and_can_vote_again() {
    let mut cluster = Cluster::running(3, &[]);
    let client = cluster.client();
    let default_log = fill(&client, 0..10, 10);
    put(&create(&client, "orders", 4), 0..200);
    client.wait_healthy().unwrap();
    cluster.copy(1, 10).unwrap();
    (1..=3).for_each(|id| cluster.kill(id));
    log_replica::recover(cluster.dir(1)).unwrap();
    let follow = |cluster: &mut Cluster, id| {
        let advice = cluster.nodes[&id].stopped().unwrap_err().to_string();
        assert!(advice.contains("start this node again"), "{advice}");
        cluster.kill(id);
    };
    (1..=2).for_each(|id| cluster.start(id));
    follow(&mut cluster, 2);
    // Node 2 comes back with no default log, and meets only a node of the former cluster.
    cluster.kill(1);
    [3, 2].into_iter().for_each(|id| cluster.start(id));
    follow(&mut cluster, 3);
    let problem = cluster.nodes[&2].status().unwrap().problem;
    assert!(problem.as_ref().is_some_and(|it| it.contains("waiting for node 1")), "{problem:?}");
    [1, 3].into_iter().for_each(|id| cluster.start(id));
    let client = cluster.client();
    (2..=3).for_each(|id| client.add_member(id, &cluster.peers[&id]).unwrap());
    assert_eq!(client.wait_healthy().unwrap().replicas.len(), 3);
    assert_holds(&client.topic("orders").unwrap(), 0..200);
    assert_eq!(values(&client), default_log);
}

#[test]
fn a_sleeping_partition_is_locked_and_a_damaged_default_log_is_fetched_alone() {
    let mut cluster = Cluster::running(3, &[]);
    let client = cluster.client();
    let default_log = fill(&client, 0..10, 10);
    let topic = create(&client, "orders", 2);
    put(&topic, 0..100);
    client.wait_healthy().unwrap();

    let dir = cluster.partition_dir(2, "orders-0-");
    // An open log has room allocated past its end.
    wait_until("it is parked", || segment_files(&dir)[0].metadata().unwrap().len() < 16 << 10);
    let options = log_segment::Options::new();
    assert_eq!(
        log_segment::repair(&dir, None, true, &options).unwrap_err().kind(),
        ErrorKind::Locked
    );
    assert_eq!(options.open(&dir).unwrap_err().kind(), ErrorKind::Locked);

    cluster.kill(2);
    let identity = |dir: &std::path::Path| {
        std::os::unix::fs::MetadataExt::ino(&dir.join("partition").metadata().unwrap())
    };
    let before = identity(&dir);
    std::fs::write(cluster.dir(2).join("manifest"), [0xff; 100]).unwrap();
    cluster.start(2);
    client.wait_healthy().unwrap();
    assert_eq!(cluster.copy(2, 10).unwrap(), default_log);
    assert_eq!((cluster.partition_dirs(2, "orders-0-"), identity(&dir)), (vec![dir], before));
    assert_holds(&topic, 0..100);
}

#[cfg(feature = "etcd")]
#[test]
fn a_coordinator_restored_to_an_older_state_rolls_back_no_entry_setting_or_partition() {
    let mut etcd = tidelog_testkit::Etcd::start();
    let url = etcd.url().to_owned();
    let serve = move |_, config| Node::serve(crate::harness::with(config, &[("etcd", &url)]));
    let mut cluster = Cluster::custom(3, serve).started();
    let client = cluster.client();
    let topic = client.create_topic("orders", &TopicOptions::new().set("max_age", "1h")).unwrap();
    let mut expected = vec![fill(&topic.partition(0).unwrap(), 0..10, 10)];
    client.wait_healthy().unwrap();
    etcd.save();
    client.alter_topic("orders", &TopicOptions::new().partitions(2).set("max_age", "30d")).unwrap();
    expected.push(fill(&topic.partition(1).unwrap(), 10..20, 10));
    // This changes the partition's record within its epoch.
    topic.partition(0).unwrap().trim_before(1).unwrap();
    expected[0].remove(0);
    client.wait_healthy().unwrap();

    etcd.restore();
    cluster.kill(1);
    cluster.start(1);
    await_problem(&client, &["orders/0", "tidelog recover"]);
    assert_eq!(client.recover_partitions(None, None).unwrap().len(), 2);
    client.wait_healthy().unwrap();
    let topic = cluster.client().topic("orders").unwrap();
    assert_eq!(topic.describe().unwrap().settings["max_age"], "30days");
    assert!(
        (0..topic.partitions()).map(|index| values(&topic.partition(index).unwrap())).eq(expected)
    );
}

#[cfg(feature = "etcd")]
#[test]
fn a_topic_that_was_made_again_keeps_its_name_when_the_coordinator_goes_back_to_the_first() {
    let mut etcd = tidelog_testkit::Etcd::start();
    let url = etcd.url().to_owned();
    let serve = move |_, config| Node::serve(crate::harness::with(config, &[("etcd", &url)]));
    let cluster = Cluster::custom(3, serve).started();
    let client = cluster.client();
    put(&create(&client, "orders", 2), 0..10);
    client.wait_healthy().unwrap();
    etcd.save();
    client.delete_topic("orders").unwrap();
    put(&create(&client, "orders", 2), 10..100);
    client.wait_healthy().unwrap();

    etcd.restore();
    assert_eq!(client.recover_partitions(None, None).unwrap().len(), 2);
    client.wait_healthy().unwrap();
    assert_holds(&cluster.client().topic("orders").unwrap(), 10..100);
}

#[cfg(feature = "etcd")]
#[test]
fn a_recovery_deletes_no_earlier_topic_of_a_name_that_a_stopped_node_may_hold() {
    let mut etcd = tidelog_testkit::Etcd::start();
    let url = etcd.url().to_owned();
    let serve = move |_, config| Node::serve(crate::harness::with(config, &[("etcd", &url)]));
    let mut cluster = Cluster::custom(3, serve).started();
    let client = cluster.client();
    put(&create(&client, "orders", 1), 0..10);
    client.wait_healthy().unwrap();
    // The default log's record must not go back too, so it gets its next leader before the copy.
    cluster.kill(3);
    client.append("elected").unwrap();
    etcd.save();
    let earlier = cluster.partition_dir(3, "orders-0-");
    client.delete_topic("orders").unwrap();
    put(&create(&client, "orders", 1), 10..100);
    wait_until("the others have deleted the first", || {
        (1..=2).all(|id| cluster.partition_dirs(id, "orders-0-").len() == 1)
    });

    etcd.restore();
    client.recover_partitions(None, None).unwrap();
    cluster.start(3);
    wait_until("the status names the files that node 3 has kept", || {
        let warnings = client.status().map(|it| it.warnings).unwrap_or_default();
        warnings.iter().any(|it| it.contains("node 3 has the files of 1"))
    });
    assert_holds(&cluster.client().topic("orders").unwrap(), 10..100);
    assert_eq!(
        log_segment::Options::new().read_only(true).open(earlier).unwrap().next_offset(),
        Offset(10)
    );
}
