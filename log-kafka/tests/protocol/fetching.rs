//! A consumer always gets on, and finds offsets.

use kafka_protocol::messages::delete_records_request::{
    DeleteRecordsPartition, DeleteRecordsTopic,
};
use kafka_protocol::messages::*;
use kafka_protocol::records::Compression;
use log_replica::{Record, TopicOptions};
use tidelog_testkit::wait_until;

use crate::batches::*;
use crate::harness::{Cluster, name};

fn offsets(partition: &fetch_response::PartitionData) -> Vec<i64> {
    records_in(partition).iter().map(|record| record.offset).collect()
}

#[test]
fn every_version_fetches_from_inside_a_batch_and_gets_empty_records_at_the_end() {
    let cluster = Cluster::running(1, &[]);
    let mut connection = cluster.any();
    connection.create("t", 1, &[]);
    connection.produce("t", batch(&["a", "b", "c"]));
    connection.produce("t", batch(&["d"]));
    let id = connection.topic("t").topic_id;
    for version in connection.versions::<FetchRequest>() {
        let mut from = |offset| {
            let mut request = fetch("t", offset, 1 << 20).with_isolation_level(1);
            request.topics[0].topic_id = id;
            fetched(connection.call(version, &request))
        };
        let all = from(1);
        assert_eq!(
            (offsets(&all), all.high_watermark, all.last_stable_offset),
            (vec![0, 1, 2, 3], 4, 4)
        );
        assert_eq!((from(4).error_code, from(4).records), (0, Some(Default::default())));
        assert_eq!((from(5).error_code, from(-1).error_code), (1, 1));
    }
    assert_eq!(connection.fetch("missing", 0).error_code, 3);
    assert_eq!(fetched(connection.call(13, &fetch("t", 0, 1))).error_code, 100);
    let in_session = fetch("t", 0, 1).with_session_id(5).with_session_epoch(1);
    assert_eq!(connection.call(12, &in_session).error_code, 70);
}

#[test]
fn size_limits_hold_except_for_the_first_batch_of_an_answer() {
    let cluster = Cluster::running(1, &[]);
    let (mut connection, large) = (cluster.any(), "v".repeat(300_000));
    for topic in ["one", "two"] {
        connection.create(topic, 1, &[]);
        (0..3).for_each(|_| _ = connection.produce(topic, batch(&[&large])));
    }
    let mut counts = |partition_bytes, max_bytes| {
        let mut request = fetch("one", 0, partition_bytes).with_max_bytes(max_bytes);
        request.topics.extend(fetch("two", 0, partition_bytes).topics);
        let topics = connection.call(12, &request).responses;
        Vec::from_iter(topics.iter().map(|it| records_in(&it.partitions[0]).len()))
    };
    assert_eq!(counts(10, i32::MAX), [1, 0]);
    assert_eq!(counts(i32::MAX, 0), [1, 0]);
    assert_eq!(counts(700_000, i32::MAX), [2, 2]);
    assert_eq!(counts(700_000, 1_000_000), [2, 1]);
}

#[test]
fn a_batch_that_does_not_fit_uses_up_the_answer_so_that_no_more_partitions_are_read() {
    let cluster = Cluster::running(1, &[]);
    let (mut connection, large) = (cluster.any(), "v".repeat(300_000));
    let mut request = FetchRequest::default().with_max_bytes(500_000);
    for (topic, value) in [("one", &*large), ("two", &large), ("three", "small")] {
        connection.create(topic, 1, &[]);
        connection.produce(topic, batch(&[value]));
        request.topics.extend(fetch(topic, 0, 1 << 20).topics);
    }
    let topics = connection.call(12, &request).responses;
    let counts = Vec::from_iter(topics.iter().map(|it| records_in(&it.partitions[0]).len()));
    assert_eq!(counts, [1, 0, 0]);
}

#[test]
fn a_long_poll_ends_when_enough_has_arrived() {
    let cluster = Cluster::running(1, &[]);
    let (mut consumer, mut producer) = (cluster.any(), cluster.any());
    producer.create("t", 1, &[]);
    consumer.send(12, &fetch("t", 0, 1 << 20).with_max_wait_ms(i32::MAX).with_min_bytes(1000));
    producer.produce("t", batch(&["too little"]));
    producer.produce("t", batch(&[&"v".repeat(1000)]));
    assert_eq!(offsets(&fetched(consumer.receive::<FetchRequest>(12))), [0, 1]);
    let waited = consumer.call(12, &fetch("t", 2, 1 << 20).with_max_wait_ms(20).with_min_bytes(1));
    assert_eq!(offsets(&fetched(waited)), [0; 0]);
}

#[test]
fn a_consumer_gets_past_the_gaps_of_compaction_and_a_lag_keeps_entries_from_it() {
    let cluster = Cluster::running(1, &[("clean_interval", "20ms")]);
    let (client, mut connection) = (cluster.client(), cluster.any());
    let options = TopicOptions::new().set("compact", "true").set("segment_bytes", "1");
    let logs = [("lagged", options.clone().set("compaction_lag", "1h")), ("t", options)].map(
        |(topic, options)| client.create_topic(topic, &options).unwrap().partition(0).unwrap(),
    );
    let append =
        |key: &[u8]| logs.iter().for_each(|log| _ = log.append(Record::new(key).key(key)).unwrap());
    (0..20).for_each(|_| append(b"a"));
    // A compaction is due only once half of what it may touch is new, so appends go on.
    let await_compaction = |topic| {
        let mut connection = cluster.any();
        wait_until("it is compacted", || {
            append(b"b");
            offsets(&connection.fetch(topic, 0)).first() == Some(&19)
        });
    };
    await_compaction("t");
    assert_eq!(offsets(&fetched(connection.call(12, &fetch("t", 7, 1)))), [19]);
    assert_eq!(connection.values("t")[..2], ["a", "b"]);
    assert_eq!(connection.values("lagged")[..20], ["a"; 20]);
    client.alter_topic("lagged", &TopicOptions::new().set("compaction_lag", "300ms")).unwrap();
    await_compaction("lagged");
    assert_eq!(
        connection.produce("t", encode(&[record(None, Some("v"), 1)], Compression::None)).0,
        87
    );
}

#[test]
fn zstd_is_refused_from_an_old_producer_and_served_to_any_consumer() {
    let cluster = Cluster::running(1, &[]);
    let (mut connection, zstd) =
        (cluster.any(), encode(&[record(None, None, 1)], Compression::Zstd));
    connection.create("t", 1, &[]);
    assert_eq!(produced(connection.call(6, &produce("t", zstd.clone()))).error_code, 76);
    assert_eq!(produced(connection.call(7, &produce("t", zstd))).error_code, 0);
    assert_eq!(
        [9, 10].map(|it| fetched(connection.call(it, &fetch("t", 0, 1))).error_code),
        [0, 0]
    );
}

#[test]
fn offsets_are_found_by_time_and_move_with_deleted_records() {
    let cluster = Cluster::running(1, &[]);
    let mut connection = cluster.any();
    connection.create("t", 1, &[]);
    assert_eq!([-1, -2, -3, 0].map(|time| connection.offset("t", time).offset), [0, 0, -1, -1]);
    for times in [[10, 30, 20], [90, 40, 90]] {
        connection.produce("t", encode(&times.map(|it| record(None, None, it)), Compression::Lz4));
    }
    for version in connection.versions::<ListOffsetsRequest>() {
        let mut at = |time| {
            let found = &connection.call(version, &list_offsets("t", time)).topics[0].partitions[0];
            (found.error_code, found.offset, found.timestamp)
        };
        assert_eq!(
            [-1, -2, 0, 15, 31, 91].map(&mut at),
            [(0, 6, -1), (0, 0, -1), (0, 0, 10), (0, 1, 30), (0, 3, 90), (0, -1, -1)]
        );
        assert_eq!(at(-3), if version < 7 { (35, -1, -1) } else { (0, 3, 90) });
    }
    for version in connection.versions::<DeleteRecordsRequest>() {
        let mut delete = |offset| {
            let partitions = vec![DeleteRecordsPartition::default().with_offset(offset)];
            let topics = vec![
                DeleteRecordsTopic::default().with_name(name("t")).with_partitions(partitions),
            ];
            let request =
                DeleteRecordsRequest::default().with_topics(topics).with_timeout_ms(60_000);
            let deleted = &connection.call(version, &request).topics[0].partitions[0];
            (deleted.error_code, deleted.low_watermark)
        };
        let start = 2 + i64::from(version);
        assert_eq!([start, 1, 7].map(&mut delete), [(0, start), (0, start), (1, -1)]);
        assert_eq!([-2, 0].map(|time| connection.offset("t", time).offset), [start; 2]);
        assert_eq!(connection.fetch("t", start - 1).error_code, 1);
        assert_eq!(connection.fetch("t", start).log_start_offset, start);
    }
    assert_eq!(connection.offset("t", -3).offset, 5);
}
