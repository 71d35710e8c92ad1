//! What is stored for a producer's batches, and that it is stored once.

use bytes::Bytes;
use kafka_protocol::messages::*;
use kafka_protocol::records::{Compression, Record, TimestampType};
use log_replica::Batch;
use tidelog_testkit::wait_until;

use crate::batches::*;
use crate::harness::{Cluster, text};

#[test]
fn nulls_empties_and_odd_timestamps_come_back_in_every_codec_through_both_kinds_of_client() {
    let cluster = Cluster::running(1, &[]);
    let mut connection = cluster.any();
    let mut sent = Vec::new();
    for (key, timestamp) in [(None, -1), (Some(""), 0), (Some("k"), -86_400_000)] {
        sent.extend([None, Some(""), Some("v")].map(|value| record(key, value, timestamp)));
    }
    sent[0].headers.extend([(text("null"), None), (text(""), Some(Bytes::new()))]);
    let parts = |it: &Record| (it.key.clone(), it.value.clone(), it.timestamp, it.headers.clone());
    for codec in CODECS {
        let topic = format!("{codec:?}");
        connection.create(&topic, 1, &[]);
        assert_eq!(connection.produce(&topic, encode(&sent, codec)), (0, 0));

        let [batch] = &batches_in(&connection.fetch(&topic, 0))[..] else {
            panic!("not one batch")
        };
        assert_eq!(batch.compression, codec);
        assert_eq!(
            Vec::from_iter(batch.records.iter().map(parts)),
            Vec::from_iter(sent.iter().map(parts))
        );

        let log = cluster.client().topic(&topic).unwrap().partition(0).unwrap();
        let entries = Vec::from_iter(log.read(..).unwrap().map(Result::unwrap));
        assert_eq!(entries.len(), sent.len());
        for (entry, sent) in entries.iter().zip(&sent) {
            let expected = (sent.key.as_deref(), sent.value.as_deref(), sent.timestamp);
            assert_eq!((entry.key(), entry.value(), entry.timestamp()), expected);
        }
        let headers = Vec::from_iter(entries[0].headers().nullable());
        assert_eq!(headers, [(&b"null"[..], None), (b"", Some(&b""[..]))]);
    }
}

#[test]
fn our_own_entries_are_records_with_the_same_offsets() {
    let cluster = Cluster::running(1, &[]);
    let mut connection = cluster.any();
    connection.create("t", 1, &[]);
    let (log, mut ours) =
        (cluster.client().topic("t").unwrap().partition(0).unwrap(), Batch::new());
    ours.push(log_replica::Record::new(b"a").key(b"k").timestamp(5));
    ours.push(log_replica::Record::tombstone(b"k"));
    log.append_batch(&ours).unwrap();
    assert_eq!(connection.produce("t", batch(&["c"])), (0, 2));
    let records = records_in(&connection.fetch("t", 0));
    let found = Vec::from_iter(records.iter().map(|it| (it.offset, it.value.as_deref())));
    assert_eq!(found, [(0, Some(&b"a"[..])), (1, None), (2, Some(b"c"))]);
    assert_eq!(
        (records[0].timestamp, records[1].timestamp),
        (5, log.get(1).unwrap().unwrap().timestamp())
    );
}

#[test]
fn every_version_and_every_acks_stores_its_batch() {
    let cluster = Cluster::running(1, &[]);
    let mut connection = cluster.any();
    connection.create("t", 1, &[]);
    let (versions, mut count) = (connection.versions::<ProduceRequest>(), 0);
    assert_eq!(*versions.start(), 0, "or librdkafka would not compress");
    for version in 3..=*versions.end() {
        connection.send(version, &produce("t", batch(&["v"])).with_acks(0));
        for acks in [1, -1] {
            count += 1;
            let answer =
                produced(connection.call(version, &produce("t", batch(&["v"])).with_acks(acks)));
            assert_eq!((answer.error_code, answer.base_offset), (0, count));
        }
        count += 1;
    }
    assert_eq!(
        produced(connection.call(9, &produce("t", batch(&["v"])).with_acks(2))).error_code,
        21
    );
    assert_eq!(connection.offset("t", -1).offset, count);
    connection.send(9, &produce("missing", batch(&["v"])).with_acks(0));
    assert_eq!(connection.receive_frame(), None, "that is how such a client learns of an error");
}

#[test]
fn a_retry_is_stored_once_and_a_gap_or_an_old_epoch_is_refused() {
    let cluster = Cluster::running(1, &[]);
    let mut connection = cluster.any();
    connection.create("t", 1, &[]);
    let mut send = |values: &[&str], epoch, sequence| {
        connection.produce("t", numbered(values, 7, epoch, sequence))
    };
    assert_eq!(send(&["a", "b"], 0, 0), (0, 0));
    assert_eq!(send(&["c"], 0, 2), (0, 2));
    assert_eq!(send(&["a", "b"], 0, 0), (0, 0));
    assert_eq!(send(&["gap"], 0, 4), (45, -1));
    assert_eq!(send(&["late start"], 1, 3), (45, -1));
    assert_eq!(send(&["d"], 1, 0), (0, 3));
    assert_eq!(send(&["old"], 0, 3), (47, -1));
    assert_eq!(connection.values("t"), ["a", "b", "c", "d"]);
}

#[test]
fn the_sequence_wraps_and_a_forgotten_producer_goes_on_at_any() {
    let cluster = Cluster::running(1, &[]);
    let mut connection = cluster.any();
    connection.create("t", 1, &[]);
    assert_eq!(connection.produce("t", numbered(&["a", "b", "c"], 1, 0, i32::MAX - 1)), (0, 0));
    assert_eq!(connection.produce("t", numbered(&["d"], 1, 0, 1)), (0, 3));
    assert_eq!(connection.produce("t", numbered(&["a", "b", "c"], 1, 0, i32::MAX - 1)), (0, 0));
    assert_eq!(connection.produce("t", numbered(&["gap"], 1, 0, 50)).0, 45);
    for others in Vec::from_iter(2..10_102).chunks(100) {
        others
            .iter()
            .for_each(|&id| connection.send(12, &produce("t", numbered(&["x"], id, 0, 0))));
        others.iter().for_each(|_| {
            assert_eq!(produced(connection.receive::<ProduceRequest>(12)).error_code, 0)
        });
    }
    assert_eq!(connection.produce("t", numbered(&["back"], 1, 0, 50)), (0, 10_104));
}

#[test]
fn a_second_batch_does_not_overtake_a_first_that_was_refused() {
    let mut cluster = Cluster::running(1, &[]);
    let mut connection = cluster.any();
    assert_eq!(connection.produce("t", numbered(&["first"], 7, 0, 0)).0, 3);
    cluster.any().create("t", 1, &[]);
    assert_eq!(connection.produce("t", numbered(&["second"], 7, 0, 1)).0, 19);
    assert_eq!(connection.produce("t", numbered(&["first"], 7, 0, 0)), (0, 0));
    assert_eq!(connection.produce("t", numbered(&["second"], 7, 0, 1)), (0, 1));

    // Nor does it if the first may be on its way to the leader before.
    cluster.kill(1);
    cluster.start(1);
    let mut connection = cluster.connect(cluster.leader("t", 0));
    wait_until("it takes batches", || {
        connection.produce("t", numbered(&["third"], 7, 0, 2)).0 == 0
    });
    assert_eq!(cluster.any().produce("t", numbered(&["second"], 8, 0, 1)).0, 19);
    assert_eq!(cluster.any().produce("t", numbered(&["first"], 8, 0, 0)), (0, 3));
}

#[test]
fn producer_ids_differ_across_versions_and_restarts() {
    let (mut cluster, mut ids) = (Cluster::running(1, &[]), std::collections::BTreeSet::new());
    for _ in 0..2 {
        let mut connection = cluster.any();
        for version in connection.versions::<InitProducerIdRequest>() {
            let given = connection
                .call(version, &InitProducerIdRequest::default().with_transactional_id(None));
            assert_eq!((given.error_code, given.producer_epoch), (0, 0));
            assert!(given.producer_id.0 > 0 && ids.insert(given.producer_id.0));
        }
        cluster.kill(1);
        cluster.start(1);
    }
}

#[test]
fn a_topic_can_choose_the_codec_the_time_and_the_largest_batch() {
    let cluster = Cluster::running(1, &[]);
    let mut connection = cluster.any();
    let sent = [record(Some("k"), Some(&"v".repeat(500)), 5)];
    for (setting, served) in [("uncompressed", Compression::None), ("gzip", Compression::Gzip)] {
        connection.create(setting, 1, &[("compression.type", setting)]);
        CODECS
            .into_iter()
            .for_each(|codec| assert_eq!(connection.produce(setting, encode(&sent, codec)).0, 0));
        let batches = batches_in(&connection.fetch(setting, 0));
        let found =
            Vec::from_iter(batches.iter().map(|it| (it.compression, it.records[0].value.clone())));
        assert_eq!(found, vec![(served, sent[0].value.clone()); 5]);
    }

    connection.create(
        "timed",
        1,
        &[("message.timestamp.type", "LogAppendTime"), ("max.message.bytes", "400")],
    );
    assert_eq!(connection.produce("timed", encode(&sent, Compression::None)).0, 10);
    let answer = produced(connection.call(12, &produce("timed", encode(&sent, Compression::Lz4))));
    assert_eq!((answer.error_code, answer.base_offset), (0, 0));
    assert_eq!(
        records_in(&connection.fetch("timed", 0))[0].timestamp_type,
        TimestampType::LogAppend
    );
    assert!(answer.log_append_time_ms > 1 << 40);
    assert_eq!(connection.offset("timed", 6).timestamp, answer.log_append_time_ms);
}

#[test]
fn a_packed_topic_still_serves_each_batch_in_a_codec_that_was_chosen() {
    let cluster = Cluster::running(1, &[("clean_interval", "20ms")]);
    let options =
        log_replica::TopicOptions::new().set("compression", "gzip").set("segment_bytes", "4KiB");
    let log = cluster.client().create_topic("t", &options).unwrap().partition(0).unwrap();
    let value = "v".repeat(300);
    (0..50).for_each(|_| _ = log.append(&value).unwrap());
    let has_pack = |dir: std::path::PathBuf| {
        let logs = dir.read_dir().unwrap().filter_map(|it| it.unwrap().path().read_dir().ok());
        logs.flatten().any(|file| file.unwrap().path().extension().is_some_and(|it| it == "pack"))
    };
    wait_until("a segment is packed", || has_pack(cluster.dir(1).join("topics")));
    let batches = batches_in(&cluster.any().fetch("t", 0));
    assert!(!batches.is_empty() && batches.iter().all(|it| it.compression == Compression::None));
    assert_eq!(cluster.any().values("t"), vec![value; 50]);
}
