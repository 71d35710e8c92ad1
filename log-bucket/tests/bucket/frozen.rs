//! `tests/frozen/v1` has a log with evicted entries, its bucket, and a cluster's. Every later release
//! must read them. Never write them again.

use std::path::{Path, PathBuf};
use std::process::Command;

use log_bucket::Bucket;
use log_replica::ConsumerOptions;
use log_segment::{ErrorKind, Offset, Options, Source};
use tidelog_testkit::{PATIENCE, wait_until};

use crate::cluster::{Cluster, Store, fill, in_bucket, read};
use crate::fixture::{Fixture, append, assert_fails, read_log};

fn copy_into(from: &Path, to: &Path) {
    std::fs::create_dir_all(to).unwrap();
    assert!(Command::new("cp").arg("-R").arg(from.join(".")).arg(to).status().unwrap().success());
}

/// A copy of a sample. One that is missing is made, if `TIDELOG_REWRITE_FROZEN` is set.
fn sample(name: &str, make: impl FnOnce(&Store)) -> Store {
    let frozen = PathBuf::from(env!("CARGO_MANIFEST_DIR")).join("tests/frozen/v1").join(name);
    if std::env::var_os("TIDELOG_REWRITE_FROZEN").is_some() && !frozen.exists() {
        let made = Store::new();
        make(&made);
        copy_into(&made.path(), &frozen);
    }
    let store = Store::new();
    copy_into(&frozen, &store.path());
    store
}

fn local_options(store: &Store) -> Options {
    let bucket = Bucket::open(&(store.url() + "/bucket")).unwrap();
    log_bucket::enable_on(Options::new().background(false).segment_bytes(300), bucket)
}

#[test]
fn a_log_and_its_bucket_in_the_first_format_are_read_and_go_on() {
    let named = |store| local_options(store).bucket("s3://history/events").local_bytes(0);
    let store = sample("local", |store| {
        let options = local_options(store).bucket("s3://history/events").local_bytes(0);
        let log = options.open(store.path().join("log")).unwrap();
        (0..4).for_each(|_| append(&log, 2, 100));
        log.truncate_from(6).unwrap();
        (0..3).for_each(|_| append(&log, 1, 100));
        log.trim_before(1).unwrap();
        log.cursor("billing").unwrap().commit(3).unwrap();
        log.publish().unwrap();
        append(&log, 1, 100);
        log.close().unwrap();
        let _ = std::fs::remove_file(store.path().join("log/reserve"));
    });
    let bucket = log_bucket::open(&(store.url() + "/bucket")).unwrap();
    assert_eq!((read_log(&bucket).unwrap(), bucket.offset_at(65).unwrap()), (1..9, Offset(7)));
    let summary = bucket.describe().unwrap();
    assert_eq!(summary.cursors(), [("billing".to_owned(), Offset(3))]);
    assert_eq!(summary.epochs().last().unwrap().offset, Offset(6));

    let path = store.path().join("log");
    let log = local_options(&store).read_only(true).open(&path).unwrap();
    let stats = log.stats().unwrap().bucket.unwrap();
    assert!(stats.url == "s3://history/events" && stats.local_offset > Offset(6));
    assert_eq!(read_log(&log).unwrap(), 1..10);
    named(&store).open(&path).unwrap().publish().unwrap();
    assert_eq!(store.published("bucket").unwrap(), 1..10);
}

#[test]
fn a_cluster_is_restored_from_the_first_format() {
    let store = sample("cluster", |store| {
        let cluster = Cluster::start(1, store);
        let client = cluster.client();
        let topic = client.create_topic("orders", &in_bucket()).unwrap();
        client.create_topic("deleted", &in_bucket()).unwrap();
        fill(&topic.partition(0).unwrap(), 4);
        let consumer = topic.consume("mailer", &ConsumerOptions::new()).unwrap();
        consumer.commit(&consumer.next(PATIENCE).unwrap().unwrap()).unwrap();
        consumer.close().unwrap();
        client.delete_topic("deleted").unwrap();
        client.wait_healthy().unwrap();
        let groups = client.topic("__groups").unwrap().partition(0).unwrap();
        wait_until("the group is published", || {
            let published = log_bucket::open(&(store.url() + "/__groups/0"));
            published.is_ok_and(|it| it.high_watermark() == groups.high_watermark().unwrap())
        });
    });
    assert_fails(store.published("deleted/0"), ErrorKind::NotALog, "has been deleted");
    let cluster = Cluster::start(1, &store);
    let client = cluster.client();
    assert_eq!(client.restore(&store.url()).unwrap().len(), 1);
    assert_eq!(read(&client.topic("orders").unwrap().partition(0).unwrap()), 0..4);
    assert_eq!(client.describe_group("mailer").unwrap().partitions[0].offset, Some(Offset(1)));
}

#[test]
fn a_later_format_is_refused_by_its_number() {
    let (it, _publisher) = Fixture::with_packs(1);
    let mut bytes = std::fs::read(it.catalog()).unwrap();
    bytes.truncate(bytes.len() - 4);
    bytes[8] = 2;
    bytes.extend(crc32fast::hash(&bytes).to_le_bytes());
    std::fs::write(it.catalog(), bytes).unwrap();
    assert_fails(it.claim(&it.log), ErrorKind::Unsupported, "format 2");
}
