//! Retention and compaction of partitions, which may be asleep.

use log_replica::{Offset, Record, TopicOptions, TopicStart};
use tidelog_testkit::{segment_files, wait_until};

use crate::harness::{Cluster, fill};

const QUICK: &[(&str, &str)] = &[("clean_interval", "50ms")];

#[test]
fn a_log_that_nobody_touches_expires_on_every_node_once_its_cursor_lets_it() {
    let cluster = Cluster::running(3, QUICK);
    let client = cluster.client();
    let topic = client.create_topic("brief", &TopicOptions::new().partitions(2)).unwrap();
    let held = topic.partition(1).unwrap();
    held.cursor("slow").unwrap().commit(0).unwrap();
    (0..2).for_each(|index| drop(fill(&topic.partition(index).unwrap(), 0..40, 100)));
    client.alter_topic("brief", &TopicOptions::new().set("max_age", "1s")).unwrap();

    let first_offset = |id, prefix| {
        let options = log_segment::Options::new().read_only(true);
        options.open(cluster.partition_dir(id, prefix)).unwrap().first_offset()
    };
    wait_until("it has expired", || (1..=3).all(|id| first_offset(id, "brief-0-") == Offset(40)));
    assert_eq!(held.first_offset().unwrap(), Offset(0));
    held.cursor("slow").unwrap().commit(40).unwrap();
    wait_until("it has expired", || (1..=3).all(|id| first_offset(id, "brief-1-") == Offset(40)));
}

#[test]
fn a_busy_log_takes_a_new_limit_on_its_size() {
    let cluster = Cluster::running(3, QUICK);
    let client = cluster.client();
    let log = client.create_topic("big", &TopicOptions::new()).unwrap().partition(0).unwrap();
    fill(&log, 0..20, 1000);
    client.alter_topic("big", &TopicOptions::new().set("max_bytes", "64KiB")).unwrap();
    wait_until("old entries go", || {
        fill(&log, 0..20, 1000);
        log.first_offset().unwrap() > Offset(100)
    });
    let bytes = |id| {
        let files = segment_files(&cluster.partition_dir(id, "big-0-"));
        files.iter().filter_map(|file| Some(file.metadata().ok()?.len())).sum::<u64>()
    };
    wait_until("every replica is small", || (1..=3).all(|id| bytes(id) < 200_000));
}

#[test]
fn a_compacted_topic_keeps_the_newest_of_each_key_and_drops_old_tombstones() {
    let cluster = Cluster::running(3, QUICK);
    let settings = [
        ("compact", "true"),
        ("segment_bytes", "2KiB"),
        ("segment_age", "200ms"),
        ("tombstone_grace", "200ms"),
    ];
    let options = settings
        .into_iter()
        .fold(TopicOptions::new().partitions(2), |it, (name, value)| it.set(name, value));
    let topic = cluster.client().create_topic("state", &options).unwrap();
    let set = |keys: std::ops::Range<u8>| {
        keys.for_each(|key| drop(topic.submit(Record::new(&[key; 300]).key(&[key])).unwrap()));
        topic.sync().unwrap();
    };
    (0..20).for_each(|_| set(0..5));
    topic.append(Record::tombstone(&[0])).unwrap();
    // A compaction is due once half of what is sealed is new.
    wait_until("the deleted key and most of the old entries are gone", || {
        set(1..5);
        let entries = topic.read(TopicStart::First).unwrap().map(Result::unwrap);
        let keys: Vec<_> = entries.map(|entry| entry.key().unwrap()[0]).collect();
        assert!((1..5).all(|key| keys.contains(&key)));
        !keys.contains(&0) && keys.len() < 40
    });
}
