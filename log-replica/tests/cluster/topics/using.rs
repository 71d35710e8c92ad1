//! Making, filling, reading, changing and deleting topics.

use std::time::Duration;

use log_replica::blocking::Client;
use log_replica::{Batch, ErrorKind, Offset, Record, TopicOptions, TopicStart, partition_for_key};
use tidelog_testkit::{PATIENCE, wait_until};

use super::{assert_holds, create, leader_of, put};
use crate::harness::{Cluster, fill, options, values};

#[test]
fn keys_choose_partitions_and_keep_their_order_through_a_failover() {
    let mut cluster = Cluster::running(3, &[]);
    let client = cluster.client();
    let default_log = fill(&client, 0..5, 4);
    let topic = create(&client, "orders", 6);

    let placed = topic.append(Record::new(b"0").key(b"key 0")).unwrap();
    assert_eq!((placed.partition, placed.offset), (partition_for_key(b"key 0", 6), Offset(0)));
    let entry = topic.partition(placed.partition).unwrap().get(placed.offset).unwrap().unwrap();
    assert_eq!(entry.value(), Some(&b"0"[..]));

    let victim = leader_of(&topic, 0);
    std::thread::scope(|scope| {
        scope.spawn(|| {
            (1..3000).step_by(100).for_each(|from| put(&topic, from..(from + 100).min(3000)))
        });
        wait_until("entries flow", || {
            topic.partition(0).unwrap().high_watermark().unwrap() > Offset(20)
        });
        cluster.kill(victim);
    });
    assert_holds(&topic, 0..3000);
    assert_eq!(values(&client), default_log);
}

#[test]
fn entries_without_a_key_fill_one_partition_at_a_time() {
    let cluster = Cluster::running(1, &[]);
    let topic = create(&cluster.nodes[&1].client(), "plain", 4);
    let mut partitions: Vec<_> =
        (0..128).map(|_| topic.submit(&[7; 1000]).unwrap().partition()).collect();
    topic.sync().unwrap();
    partitions.dedup();
    assert!((6..=9).contains(&partitions.len()), "{partitions:?}");
    assert!(topic.describe().unwrap().partitions.iter().all(|it| it.high_watermark > Offset(0)));
}

#[test]
fn a_partition_does_all_that_a_log_does() {
    let cluster = Cluster::running(3, &[]);
    let options_in_sync = TopicOptions::new().partitions(2).set("commit", "in-sync");
    cluster.client().create_topic("ledger", &options_in_sync).unwrap();
    let log = Client::connect(&format!("{}/ledger/1", cluster.url()), options()).unwrap();

    let mut batch = Batch::new();
    ["a", "b"].into_iter().for_each(|value| batch.push(value));
    batch.set_if_next_offset(Offset(0));
    assert_eq!(log.append_batch(&batch).unwrap(), Offset(0)..Offset(2));
    assert_eq!(log.append_batch(&batch).unwrap_err().kind(), ErrorKind::Conflict);

    let mut batch = Batch::new();
    batch.push("c");
    batch.set_producer(log_replica::Producer { id: 7, sequence: 0 });
    assert_eq!(log.append_batch(&batch).unwrap(), log.append_batch(&batch).unwrap());
    assert_eq!(log.last_sequence(7).unwrap(), Some(0));

    log.cursor("mailer").unwrap().commit(2).unwrap();
    assert_eq!(log.cursors().unwrap(), [("mailer".into(), Offset(2))]);
    assert_eq!(cluster.client().cursors().unwrap(), []);
    log.trim_before(1).unwrap();
    assert_eq!(values(&log), ["b", "c"]);
    assert_eq!(log.wait_healthy().unwrap().replicas.len(), 3);

    let copy = log_segment::Options::new()
        .read_only(true)
        .open(cluster.partition_dir(1, "ledger-1-"))
        .unwrap();
    assert_eq!(copy.id(), log.id().unwrap());
    assert_eq!(log.transfer_leader(1).unwrap_err().kind(), ErrorKind::InvalidInput);
}

#[test]
fn a_reader_follows_every_partition_and_those_that_are_added() {
    let cluster = Cluster::running(3, &[]);
    let client = cluster.client();
    let topic = create(&client, "events", 2);
    put(&topic, 0..100);
    let mut reader = cluster.client().topic("events").unwrap().read(TopicStart::End).unwrap();
    assert!(reader.next().is_none() && !reader.wait(Duration::from_millis(20)).unwrap());

    client.alter_topic("events", &TopicOptions::new().partitions(3)).unwrap();
    for index in [2, 0] {
        let offset = topic.partition(index).unwrap().append("new").unwrap();
        assert!(reader.wait(PATIENCE).unwrap());
        let entry = reader.next().unwrap().unwrap();
        assert_eq!((entry.partition, entry.offset()), (index, offset));
    }
    let resumed = topic.read(TopicStart::Offsets(reader.next_offsets())).unwrap();
    assert_eq!(resumed.count(), 0);
    assert_eq!(topic.read(TopicStart::Time(0)).unwrap().count(), 102);
    assert_eq!(topic.read(TopicStart::Time(i64::MAX)).unwrap().count(), 0);
}

#[test]
fn bad_topics_are_refused_at_once_and_odd_names_stay_apart() {
    let cluster = Cluster::running(1, &[]);
    let (client, plain) = (cluster.client(), TopicOptions::new);
    for (name, options, cause) in [
        ("..", plain(), "cannot be a topic's name"),
        ("a/b", plain(), "cannot be a topic's name"),
        ("", plain(), "cannot be a topic's name"),
        (&"x".repeat(300), plain(), "1 to 249"),
        ("__mine", plain(), "internal"),
        ("t", plain().partitions(1_000_000), "1 to 10000 partitions"),
        ("t", plain().partitions(0), "1 to 10000 partitions"),
        ("t", plain().replicas(15), "1 to 14 replicas"),
        ("t", plain().replicas(2), "the cluster has 1"),
        ("t", plain().set("colour", "red"), "no setting \"colour\""),
        ("t", plain().set("max_age", "soon"), "write a time"),
        ("t", plain().set("segment_bytes", "0"), "the least is 1"),
        ("t", plain().set("min_in_sync", "1"), "needs commit=in-sync"),
    ] {
        let error = client.create_topic(name, &options).unwrap_err();
        assert!(
            error.kind() == ErrorKind::InvalidInput && error.to_string().contains(cause),
            "{error}"
        );
    }
    assert_eq!(client.topics().unwrap(), []);
    assert_eq!(cluster.partition_dirs(1, ""), [] as [std::path::PathBuf; 0]);

    let names = ["...", ".hidden", "A", "a", "a-1", &"x".repeat(249)];
    for name in names {
        create(&client, name, 1).append(name).unwrap();
    }
    assert!(client.topics().unwrap().iter().map(|it| &it.name).eq(names));
    for name in names {
        assert_eq!(values(&client.topic(name).unwrap().partition(0).unwrap()), [name]);
    }
    let lower = |dir: std::path::PathBuf| dir.to_str().unwrap().to_lowercase();
    assert_eq!(
        std::collections::BTreeSet::from_iter(cluster.partition_dirs(1, "").into_iter().map(lower))
            .len(),
        names.len()
    );

    assert_eq!(client.create_topic("a", &plain()).unwrap_err().kind(), ErrorKind::Conflict);
    for unknown in [
        client.topic("b").map(drop),
        Client::connect(&format!("{}/b/0", cluster.url()), options()).map(drop),
    ] {
        let error = unknown.unwrap_err();
        assert!(
            error.kind() == ErrorKind::NotALog && error.to_string().contains("\"b\""),
            "{error}"
        );
    }
    assert!(
        client.topic("a").unwrap().partition(1).unwrap_err().to_string().contains("no partition 1")
    );
}

#[test]
fn settings_can_be_altered_except_those_that_safety_rests_on() {
    let cluster = Cluster::running(1, &[]);
    let client = cluster.client();
    let topic =
        client.create_topic("t", &TopicOptions::new().partitions(2).set("Max-Age", "7d")).unwrap();
    client
        .alter_topic("t", &TopicOptions::new().set("max_bytes", "1MiB").set("max_age", "default"))
        .unwrap();
    assert_eq!(topic.describe().unwrap().settings, [("max_bytes".into(), "1048576".into())].into());
    for refused in [
        TopicOptions::new().set("commit", "in-sync"),
        TopicOptions::new().partitions(1),
        TopicOptions::new().replicas(3),
    ] {
        assert_eq!(client.alter_topic("t", &refused).unwrap_err().kind(), ErrorKind::InvalidInput);
    }
}

#[test]
fn a_topic_made_again_shares_nothing_with_the_old_one() {
    let mut cluster = Cluster::running(3, &[]);
    let (admin, user) = (cluster.client(), cluster.client());
    create(&admin, "orders", 3);
    let old = user.topic("orders").unwrap();
    put(&old, 0..100);
    old.partition(0).unwrap().cursor("mailer").unwrap().commit(1).unwrap();
    admin.wait_healthy().unwrap();
    let old_dirs = cluster.partition_dirs(3, "orders-");
    cluster.kill(3);

    admin.delete_topic("orders").unwrap();
    let new = create(&admin, "orders", 3);
    put(&new, 500..600);
    for error in [old.append("stale").unwrap_err(), old.read(TopicStart::First).unwrap_err()] {
        assert!(
            error.kind() == ErrorKind::NotALog
                && error.to_string().contains("\"orders\" has been deleted"),
            "{error}"
        );
    }
    assert!(old_dirs.iter().all(|dir| dir.exists()));

    cluster.start(3);
    admin.wait_healthy().unwrap();
    assert!(old_dirs.iter().all(|dir| !dir.exists()));
    assert!((1..=3).all(|id| cluster.partition_dirs(id, "orders-").len() == 3));
    assert_holds(&user.topic("orders").unwrap(), 500..600);
    assert_eq!(new.partition(0).unwrap().cursors().unwrap(), []);
}

/// How much slower it gets is for the benchmarks to say.
#[test]
fn a_quiet_topic_is_served_while_another_is_flooded_and_while_that_catches_up() {
    let mut cluster =
        Cluster::running(3, &[("catch_up_bytes_per_second", "64KiB"), ("fetch_bytes", "64KiB")]);
    let (flooder, client) = (cluster.client(), cluster.client());
    let (flooded, quiet) = (create(&flooder, "flooded", 3), create(&client, "quiet", 3));
    client.wait_healthy().unwrap();
    cluster.kill(3);
    std::thread::scope(|scope| {
        scope.spawn(|| (0..300).for_each(|_| drop(flooded.submit(&[0; 100_000][..]).unwrap())));
        (0..20).for_each(|number| put(&quiet, number..number + 1));
    });
    flooded.sync().unwrap();

    // The copy takes minutes at this rate, and every commit of the quiet topic now needs node 3.
    cluster.start(3);
    wait_until("the quiet topic is whole", || {
        quiet.describe().unwrap().partitions.iter().all(|it| it.in_sync.len() == 3)
    });
    cluster.kill(2);
    (20..40).for_each(|number| put(&quiet, number..number + 1));
    assert_holds(&quiet, 0..40);
    // Lag is judged by time, so node 3 is in sync until `failure_timeout` after it was killed.
    wait_until("node 3 is seen to lack the flood", || {
        flooded.describe().unwrap().partitions.iter().all(|it| it.in_sync.len() < 2)
    });
}

#[cfg(feature = "etcd")]
#[test]
fn topics_work_the_same_on_etcd() {
    let etcd = tidelog_testkit::Etcd::start();
    let url = etcd.url().to_owned();
    let serve = move |_, config| {
        log_replica::blocking::Node::serve(crate::harness::with(config, &[("etcd", &url)]))
    };
    let mut cluster = Cluster::custom(3, serve).started();
    let client = cluster.client();
    let topic = create(&client, "orders", 8);
    put(&topic, 0..200);
    cluster.grow(&client, 4, true);
    assert_eq!(client.wait_healthy().unwrap().topics.unwrap().nodes[3].replicas, 6);
    cluster.kill(leader_of(&topic, 0));
    put(&topic, 200..400);
    assert_holds(&topic, 0..400);
    client.delete_topic("orders").unwrap();
    wait_until("the files are gone", || {
        cluster.nodes.keys().all(|&id| cluster.partition_dirs(id, "").is_empty())
    });
}
