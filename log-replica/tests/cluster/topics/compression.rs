//! Compressed batches and packs on real nodes.

use std::path::Path;

use log_core::{Compression, Limits};
use log_replica::blocking::{Client, Node};
use log_replica::{Batch, ErrorKind, TopicOptions};
use log_segment::{Options, Stats};
use tidelog_testkit::{flip_byte, wait_for, wait_until};

use crate::harness::{Cluster, fill, options, values, with};
use crate::wire::{ask, dial, greet};

fn stats(dir: &Path) -> Option<Stats> {
    Options::new().read_only(true).open(dir).ok()?.stats().ok()
}

/// Waits until a copy has committed `end` entries and packed all that it has sealed.
fn await_packed(dir: impl Fn() -> Option<std::path::PathBuf>, end: u64) -> Stats {
    wait_for("the copy is packed", || {
        let stats = stats(&dir()?).filter(|it| it.high_watermark.0 == end)?;
        let (_, sealed) = stats.segments.split_last()?;
        let is_packed = !sealed.is_empty() && sealed.iter().all(|it| it.file.ends_with(".pack"));
        is_packed.then_some(stats)
    })
}

fn padded(numbers: std::ops::Range<u64>) -> (Batch, Vec<String>) {
    let (mut batch, values) = (Batch::new(), numbers.map(|number| format!("{number:0100}")));
    let values = values.inspect(|value| batch.push(value)).collect();
    (batch, values)
}

#[test]
fn a_client_compresses_as_its_topic_is_set_and_every_replica_stores_those_bytes() {
    let cluster = Cluster::running(3, &[]);
    let zstd = TopicOptions::new().set("compression", "ZSTD");
    let topic = cluster.client().create_topic("clicks", &zstd).unwrap();
    assert_eq!(topic.describe().unwrap().settings["compression"], "zstd");
    let by_url = Client::connect(&format!("{}/clicks/0", cluster.url()), options()).unwrap();
    let mut expected = Vec::new();
    // One batch is small enough for the queue to merge, and the other is not.
    for client in [topic.partition(0).unwrap(), by_url] {
        for count in [500, 5000] {
            let (batch, values) = padded(expected.len() as u64..expected.len() as u64 + count);
            client.append_batch(&batch).unwrap();
            expected.extend(values);
        }
    }
    assert_eq!(values(&topic.partition(0).unwrap()), expected);
    for id in 1..=3 {
        let is_whole = |it: &Stats| it.high_watermark.0 == 11_000;
        let dir = || cluster.partition_dirs(id, "clicks-0-").pop();
        let stats = wait_for("it has all", || stats(&dir()?).filter(is_whole));
        assert!(stats.bytes < 60_000 && stats.segments.len() == 1, "{stats:?}");
    }
    let unknown = TopicOptions::new().set("compression", "brotli");
    let refusal = cluster.client().alter_topic("clicks", &unknown).unwrap_err().to_string();
    assert!(refusal.contains("choose none, lz4 or zstd"), "{refusal}");
}

#[test]
fn a_topic_that_is_set_to_compress_later_is_packed_and_packs_serve_repair_and_catching_up() {
    let mut cluster = Cluster::running(3, &[]);
    let client = cluster.client();
    let small = TopicOptions::new().set("segment_bytes", "16KiB");
    let log = client.create_topic("old", &small).unwrap().partition(0).unwrap();
    let expected = fill(&log, 0..600, 100);
    client.alter_topic("old", &TopicOptions::new().set("compression", "lz4")).unwrap();
    let packed =
        |cluster: &Cluster, id| await_packed(|| cluster.partition_dirs(id, "old-0-").pop(), 600);
    (1..=3)
        .map(|id| packed(&cluster, id))
        .for_each(|it| assert!(it.bytes < it.uncompressed_bytes / 2));

    let (pack, dir) = (packed(&cluster, 1).segments.remove(0), cluster.partition_dir(1, "old-0-"));
    cluster.kill(1);
    std::fs::remove_file(dir.join(pack.file)).unwrap();
    cluster.start(1);
    let is_whole = |dir: &Path| {
        let verified = Options::new().read_only(true).open(dir).and_then(|log| log.verify());
        verified.is_ok_and(|it| it.entries == 600 && it.damage.is_empty())
    };
    wait_until("the pack is mended", || is_whole(&dir));
    cluster.kill(2);
    std::fs::remove_dir_all(cluster.partition_dir(2, "old-0-")).unwrap();
    cluster.start(2);
    packed(&cluster, 2);
    assert!(is_whole(&cluster.partition_dir(2, "old-0-")));
    assert_eq!(values(&log), expected);
}

#[test]
fn a_node_packs_the_default_log_by_its_own_setting_and_mends_a_pack_from_plain_segments() {
    let cluster = Cluster::custom(3, |id, config| {
        let scrubs = [("segment_bytes", "16KiB"), ("scrub_interval", "100ms")];
        let compression = if id == 1 { Compression::Zstd } else { Compression::None };
        Node::serve(with(config, &scrubs).compression(compression))
    });
    let cluster = cluster.started();
    let expected = fill(&cluster.client(), 0..600, 100);
    let pack = await_packed(|| Some(cluster.dir(1)), 600).segments.remove(0);
    flip_byte(&cluster.dir(1).join(&pack.file), pack.bytes / 2).unwrap();
    wait_until("the pack is mended", || cluster.copy(1, 600).is_ok_and(|it| it == expected));
    assert_eq!(std::fs::read(cluster.dir(2).join("manifest")).unwrap()[8], 1, "still format 1");
}

/// The log was a local one, with compressed batches and packs, before it became the default log.
#[test]
fn a_client_of_wire_1_is_given_only_batches_of_format_1() {
    let cluster = Cluster::plan(1, &[]);
    let local = Options::new().compression(Compression::Zstd).open(cluster.dir(1)).unwrap();
    local.append_batch(&padded(0..200).0).unwrap();
    local.pack().unwrap();
    local.append_batch(&padded(200..400).0).unwrap();
    let id = local.id();
    local.close().unwrap();
    let cluster = cluster.started();
    let client = Client::connect(&cluster.url(), options().compression(Compression::Lz4)).unwrap();
    client.append_batch(&padded(400..600).0).unwrap();

    let mut socket = dial(&cluster.peers[&1]);
    greet(&mut socket);
    let read = postcard::to_stdvec(&(1u8, 2u8, Some(0u64), 1u32 << 20, 600u64)).unwrap();
    let answer = ask(&mut socket, &read);
    let (_, _, _, _, _, batches): (u8, u8, u8, u128, u64, &[u8]) =
        postcard::from_bytes(&answer).unwrap();
    let mut found = Vec::new();
    for batch in log_core::batches(batches, id).map(Result::unwrap) {
        assert_eq!(batch.header().format(), 1);
        let values = batch.entries().map(|entry| entry.unwrap().1.value().unwrap().to_vec());
        found.extend(values.map(|value| String::from_utf8(value).unwrap()));
    }
    assert_eq!(found, padded(0..600).1);
}

#[test]
fn a_node_refuses_a_small_batch_that_would_inflate_past_its_limit() {
    let cluster = Cluster::running(1, &[("batch_bytes", "64KiB"), ("entry_bytes", "1KiB")]);
    let bomb = padded(0..5000).0.compressed(Compression::Zstd, &Limits::default()).unwrap();
    let mut bytes = Vec::new();
    bomb.unwrap().to_wire(&mut bytes);
    assert!(bytes.len() < 64 << 10);
    let mut socket = dial(&cluster.peers[&1]);
    greet(&mut socket);
    let answer = ask(&mut socket, &postcard::to_stdvec(&(1u8, 1u8, &bytes, 0u8, false)).unwrap());
    let (_, _, _, kind, message): (u8, u8, u8, u8, &str) = postcard::from_bytes(&answer).unwrap();
    assert_eq!(ErrorKind::from_code(kind), Some(ErrorKind::TooLarge), "{message}");
    assert!(message.contains("inflated batch"), "{message}");
    assert_eq!(values(&cluster.client()), [""; 0]);
}
