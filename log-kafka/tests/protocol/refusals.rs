//! Requests that are malformed, too large, too new, or for what we lack.

use std::io::Write;

use bytes::{Buf, Bytes};
use kafka_protocol::messages::*;
use kafka_protocol::protocol::Decodable;
use kafka_protocol::records::Compression;
use log_replica::Config;
use log_replica::blocking::Node;
use tidelog_testkit::wait_until;

use crate::batches::*;
use crate::harness::{Cluster, new_topic, text};

/// A request's header in the old layout, without a client id.
fn header(key: i16, version: i16) -> Vec<u8> {
    [key, version, 0, 9, -1].into_iter().flat_map(i16::to_be_bytes).collect()
}

#[test]
fn a_newer_api_versions_is_answered_in_version_0_and_any_other_closes_the_connection() {
    let cluster = Cluster::running(1, &[]);
    let mut connection = cluster.any();
    connection.send_frame(&[&header(18, 99)[..], b"of a later release"].concat());
    let mut answer = connection.receive_frame().unwrap();
    assert_eq!(answer.get_i32(), 9);
    let answer = ApiVersionsResponse::decode(&mut answer, 0).unwrap();
    assert_eq!((answer.error_code, answer.api_keys[0].api_key), (35, 18));
    for version in 0..=answer.api_keys[0].max_version {
        assert!(connection.call(version, &ApiVersionsRequest::default()).api_keys.len() > 10);
    }
    for (key, version) in [(3, 99), (1, 3), (999, 0)] {
        let mut connection = cluster.any();
        connection.send_frame(&header(key, version));
        assert_eq!(connection.receive_frame(), None);
    }
}

#[test]
fn the_oldest_versions_of_produce_are_told_that_they_are_unsupported() {
    let cluster = Cluster::running(1, &[]);
    let mut connection = cluster.any();
    let topic = [0, 0, 0, 1, 0, 1, b't', 0, 0, 0, 1, 0, 0, 0, 0];
    for (version, rest) in [(0, 8), (1, 12), (2, 20)] {
        connection
            .send_frame(&[&header(0, version)[..], &[0, 1, 0, 0, 0, 9], &topic, &[0; 4]].concat());
        let answer = connection.receive_frame().unwrap();
        assert_eq!(
            (&answer[4..19], &answer[19..21], answer.len() - 21),
            (&topic[..], &[0, 35][..], rest)
        );
    }
}

#[test]
fn a_malformed_request_closes_its_own_connection_and_stores_nothing() {
    let cluster = Cluster::running(1, &[]);
    let mut healthy = cluster.any();
    healthy.create("t", 1, &[]);
    let mut twice = produce("t", batch(&["v"]));
    twice.topic_data.push(twice.topic_data[0].clone());
    let whole = cluster.any().encode(8, &twice);
    let huge_count = [&header(3, 1)[..], &i32::MAX.to_be_bytes()].concat();
    let many_items = [&header(3, 1)[..], &500_000i32.to_be_bytes(), &vec![0; 1_000_000]].concat();
    let huge_varint = [&header(3, 12)[..], &[0, 0xff, 0xff, 0xff, 0xff, 0x0f]].concat();
    for frame in [&whole[..whole.len() - 1], &huge_count, &many_items, &huge_varint, &[]] {
        let mut connection = cluster.any();
        connection.send_frame(frame);
        assert_eq!(connection.receive_frame(), None);
    }
    for start in [&[0xff; 4], b"GET "] {
        let mut connection = cluster.any();
        connection.stream.write_all(start).unwrap();
        assert_eq!(connection.receive_frame(), None);
    }
    assert_eq!(healthy.produce("t", batch(&["v"])), (0, 0));
}

#[test]
fn a_batch_that_lies_or_inflates_past_the_limit_is_refused() {
    let cluster = Cluster::running(1, &[("batch_bytes", "1MiB"), ("entry_bytes", "1MiB")]);
    let mut connection = cluster.any();
    connection.create("t", 1, &[]);
    let (good, huge) = (batch(&["a", "b"]), [record(None, Some(&"0".repeat(4 << 20)), 1)]);
    let counted = |count: i32| {
        patched(&patched(&good, 57, &count.to_be_bytes()), 23, &(count - 1).to_be_bytes())
    };
    let mut flipped = good.to_vec();
    flipped[70] ^= 1;
    let mut cases = vec![
        (Bytes::from(flipped), 2),
        (counted(i32::MAX), 87),
        (counted(1), 87),
        (patched(&good, 61, &[0xfe, 0xff, 0xff, 0xff, 0x0f]), 87),
        (patched(&good, 16, &[1]), 87),
        ([&good[..], &good].concat().into(), 87),
        (Bytes::new(), 87),
        (patched(&good, 22, &[7]), 76),
    ];
    cases.extend(CODECS[1..].iter().map(|&codec| (encode(&huge, codec), 10)));
    cases.extend((1..5).map(|codec| (patched(&good, 22, &[codec]), 87)));
    for (index, (batch, error)) in cases.into_iter().enumerate() {
        assert_eq!(connection.produce("t", batch), (error, -1), "case {index}");
    }
    assert_eq!(connection.produce("t", good), (0, 0));
}

#[test]
fn transactions_and_settings_that_we_lack_are_refused_by_name() {
    let cluster = Cluster::running(1, &[]);
    let mut connection = cluster.any();
    connection.create("t", 1, &[]);
    let id = Some(TransactionalId(text("id")));
    assert_eq!(
        connection
            .call(4, &InitProducerIdRequest::default().with_transactional_id(id.clone()))
            .error_code,
        53
    );
    let flagged = patched(&encode(&[record(None, None, 1)], Compression::None), 22, &[0x10]);
    for request in [produce("t", flagged), produce("t", batch(&["v"])).with_transactional_id(id)] {
        assert!(
            produced(connection.call(9, &request))
                .error_message
                .unwrap()
                .contains("no transactions")
        );
    }
    for (name, value) in [
        ("unclean.leader.election.enable", "true"),
        ("max.compaction.lag.ms", "1000"),
        ("max.message.bytes", "200000000"),
        ("retention.ms", "-2"),
        ("cleanup.policy", "shred"),
        ("retention", "1"),
    ] {
        let request = CreateTopicsRequest::default().with_topics(vec![new_topic(
            "new",
            1,
            1,
            &[(name, value)],
        )]);
        let refused = connection.call(7, &request).topics.remove(0);
        assert!(refused.error_code == 40 && refused.error_message.unwrap().contains(name));
        let (error, message) = connection.alter(1, "t", (name, 0, value));
        assert!(error == 40 && message.contains(name));
    }
    assert_eq!((connection.topic("new").error_code, connection.offset("t", -1).offset), (3, 0));
}

#[test]
fn kafka_clients_count_against_the_limit_on_connections_and_a_long_poll_ends_with_its_client() {
    let cluster = Cluster::running(1, &[("max_connections", "2")]);
    let is_let_in = || {
        let mut connection = cluster.any();
        connection.send(0, &ApiVersionsRequest::default());
        connection.receive_frame().map(|_| connection)
    };
    let mut seated = [(); 2].map(|()| tidelog_testkit::wait_for("a seat is free", is_let_in));
    assert!(is_let_in().is_none());
    seated[0].create("t", 1, &[]);
    seated[1].send(12, &fetch("t", 0, 1).with_min_bytes(1).with_max_wait_ms(i32::MAX));
    let [_kept, polling] = seated;
    drop(polling);
    wait_until("its seat is free", || is_let_in().is_some());
}

#[test]
fn clients_that_read_nothing_hold_up_no_other() {
    let cluster = Cluster::running(1, &[]);
    let mut healthy = cluster.any();
    healthy.create("t", 1, &[]);
    let value = "v".repeat(3 << 20);
    healthy.produce("t", batch(&[&value]));
    let mut stalled = Vec::from_iter((0..20).map(|_| cluster.any()));
    for connection in &mut stalled {
        (0..4).for_each(|_| connection.send(12, &fetch("t", 0, i32::MAX)));
    }
    for offset in 1..4 {
        assert_eq!(records_in(&healthy.fetch("t", 0)).len(), 1);
        assert_eq!(healthy.produce("t", batch(&[&value])), (0, offset));
    }
}

#[test]
fn a_client_that_reads_nothing_is_dropped_once_others_wait_for_its_next_request() {
    let cluster = Cluster::running(1, &[]);
    let mut healthy = cluster.any();
    healthy.create("t", 1, &[]);
    healthy.produce("t", batch(&[&"v".repeat(150_000)]));
    // Each answer is too small to count, and each request so large that eight fill the buffers.
    let mut request = cluster.any().encode(12, &fetch("t", 0, i32::MAX)).to_vec();
    request.resize(4 << 20, 0);
    let frame = [&(request.len() as u32).to_be_bytes()[..], &request].concat();
    std::thread::scope(|threads| {
        let flood = |mut socket: std::net::TcpStream| {
            // Without that rule only the limit on a stall, of 30 s, would end it. A write that has
            // moved some bytes succeeds at its timeout, so the error takes two of these.
            socket.set_write_timeout(Some(std::time::Duration::from_secs(12))).unwrap();
            std::iter::repeat_with(|| socket.write_all(&frame))
                .find_map(Result::err)
                .unwrap()
                .kind()
        };
        let floods = Vec::from_iter(
            (0..10).map(|_| cluster.socket(1)).map(|it| threads.spawn(move || flood(it))),
        );
        let large = batch(&[&"v".repeat(1 << 20)]);
        wait_until("one is dropped", || {
            assert_eq!(healthy.produce("t", large.clone()).0, 0);
            floods.iter().any(|flood| flood.is_finished())
        });
        let first = floods.into_iter().find(|flood| flood.is_finished()).unwrap();
        assert_ne!(first.join().unwrap(), std::io::ErrorKind::WouldBlock);
        drop(cluster);
    });
}

#[test]
fn a_node_that_is_set_up_wrongly_does_not_start_and_says_why() {
    let dir = tempfile::tempdir().unwrap();
    let plain = || Config::new(dir.path()).listen("127.0.0.1:0");
    let with = |name: &str, value: &str| {
        let mut config = log_kafka::enable(plain()).kafka("127.0.0.1:0");
        config.set(name, value).map(|()| config)
    };
    let mut unheard_of = log_kafka::enable(plain());
    unheard_of.set("kafka_advertise", "localhost:9092").unwrap();
    for (config, cause) in [
        (Ok(plain().kafka("127.0.0.1:0")), "kafka::enable"),
        (Ok(unheard_of), "need --kafka"),
        (with("kafka", "0.0.0.0:0"), "--insecure"),
        (with("kafka", "9092"), "HOST:PORT"),
        (with("id", "2147483648"), "node ids"),
        (with("users", "users.txt"), "need TLS"),
        (with("topic_defaults", "partitions"), "NAME=VALUE"),
        (with("topic_defaults", "partitions=20000"), "10000 partitions"),
        (with("topic_defaults", "compaction_lag=1h"), "needs compact"),
    ] {
        let error = config.and_then(Node::serve).unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
}

#[test]
fn the_manual_lists_exactly_the_versions_that_are_advertised() {
    let manual =
        std::fs::read_to_string(concat!(env!("CARGO_MANIFEST_DIR"), "/../docs/kafka.md")).unwrap();
    let apis = Cluster::running(1, &[]).any().call(3, &ApiVersionsRequest::default()).api_keys;
    for api in &apis {
        let (name, min, max) =
            (ApiKey::try_from(api.api_key).unwrap(), api.min_version, api.max_version);
        let versions = if min == max { min.to_string() } else { format!("{min} to {max}") };
        assert!(manual.contains(&format!("| {name:?} | {versions} |")), "{name:?}: {versions}");
    }
    let table = manual.split("## Requests").nth(1).unwrap().split("\n\n").nth(1).unwrap();
    let is_versions = |cell: &&str| cell.trim().starts_with(|c: char| c.is_ascii_digit());
    assert_eq!(table.split('|').filter(is_versions).count(), apis.len());
}
