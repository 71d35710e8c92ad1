//! A node's directory with topics and a group, which every later release must serve whole. See
//! `tests/frozen/README.md`.

use std::path::Path;
use std::time::Duration;

use log_replica::blocking::Node;
use log_replica::{Config, ConsumerOptions, Offset, TopicOptions};
use tempfile::TempDir;
use tidelog_testkit::{PATIENCE, free_address};

use super::{assert_holds, create, put};
use crate::frozen::freeze;
use crate::harness::copy_files;

/// The sample must outlast any release, and a group that nobody reads expires by the wall clock.
const CENTURY: Duration = Duration::from_secs(100 * 365 * 86_400);

fn start(dir: &Path) -> Node {
    let config = Config::new(dir).id(1).peers([(1, free_address())]);
    Node::serve(config).unwrap()
}

/// Over two starts: a compressed topic that grows, a cursor, a group, and a name used twice.
fn write_directory(dir: &Path) {
    let node = start(dir);
    let options = TopicOptions::new().partitions(2).set("compression", "zstd");
    put(&node.client().create_topic("orders", &options).unwrap(), 0..60);
    put(&create(&node.client(), "again", 2), 100..110);
    node.shutdown().unwrap();

    let node = start(dir);
    let client = node.client();
    let orders = client.alter_topic("orders", &TopicOptions::new().partitions(3)).unwrap();
    put(&orders, 60..100);
    orders.partition(1).unwrap().cursor("mailer").unwrap().commit(4).unwrap();
    client.delete_topic("again").unwrap();
    let again = create(&client, "again", 1);
    put(&again, 0..5);
    let consumer = again.consume("workers", &ConsumerOptions::new().expire_after(CENTURY)).unwrap();
    consumer.next(PATIENCE).unwrap().unwrap();
    consumer.commit_offset("again", 0, 1, "saved").unwrap();
    consumer.close().unwrap();
    node.shutdown().unwrap();
}

#[test]
fn a_frozen_directory_serves_every_topic_cursor_and_group() {
    let dir = TempDir::new().unwrap();
    copy_files(&freeze("topics-v1/node", write_directory), dir.path());
    let node = start(dir.path());
    let client = node.client();

    let (orders, again) = (client.topic("orders").unwrap(), client.topic("again").unwrap());
    assert_eq!((orders.partitions(), again.partitions()), (3, 1));
    assert_eq!(orders.describe().unwrap().settings["compression"], "zstd");
    let mailer = orders.partition(1).unwrap().cursor("mailer").unwrap();
    assert_eq!(mailer.offset().unwrap(), Some(Offset(4)));
    put(&orders, 100..120);
    assert_holds(&orders, 0..120);
    assert_holds(&again, 0..5);

    assert_eq!(client.describe_group("workers").unwrap().partitions[0].metadata, "saved");
    let consumer = again.consume("workers", &ConsumerOptions::new()).unwrap();
    assert_eq!(consumer.next(PATIENCE).unwrap().unwrap().offset(), Offset(1));
}
