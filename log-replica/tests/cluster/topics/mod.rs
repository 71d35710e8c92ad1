//! Topics on real nodes.

mod cleaning;
mod compression;
mod frozen;
mod groups;
mod losses;
mod placement;
mod rights;
mod using;

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::PathBuf;

use log_replica::blocking::{Client, Topic};
use log_replica::{Record, TopicOptions, TopicStart};
use tidelog_testkit::{free_address, wait_for};

use crate::harness::Cluster;

fn create(client: &Client, name: &str, partitions: u32) -> Topic {
    client.create_topic(name, &TopicOptions::new().partitions(partitions)).unwrap()
}

/// Appends the numbers, each under one of 50 keys.
fn put(topic: &Topic, numbers: Range<u64>) {
    let submit = |number: u64| {
        let (key, value) = (format!("key {}", number % 50), number.to_string());
        topic.submit(Record::new(value.as_bytes()).key(key.as_bytes())).unwrap()
    };
    numbers
        .map(submit)
        .collect::<Vec<_>>()
        .into_iter()
        .for_each(|ticket| _ = ticket.wait().unwrap());
}

/// Every number in the topic, in order. Each key's must have been stored in order too.
fn numbers(topic: &Topic) -> Vec<u64> {
    let (mut all, mut last) = (Vec::new(), BTreeMap::new());
    for entry in topic.read(TopicStart::First).unwrap().map(Result::unwrap) {
        let number: u64 = str::from_utf8(entry.value().unwrap()).unwrap().parse().unwrap();
        let before = last.insert((entry.partition, entry.key().map(<[u8]>::to_vec)), number);
        assert!(before < Some(number), "{number} comes after {before:?}");
        all.push(number);
    }
    all.sort_unstable();
    all
}

#[track_caller]
fn assert_holds(topic: &Topic, expected: Range<u64>) {
    assert_eq!(numbers(topic), expected.collect::<Vec<_>>());
}

impl Cluster {
    /// The directories on a node whose names start with `prefix`, such as `orders-3-`.
    fn partition_dirs(&self, id: u64, prefix: &str) -> Vec<PathBuf> {
        let entries =
            std::fs::read_dir(self.dir(id).join("topics")).into_iter().flatten().flatten();
        let mut dirs: Vec<_> = entries
            .filter(|it| it.file_name().to_str().unwrap().starts_with(prefix))
            .map(|it| it.path())
            .collect();
        dirs.retain(|path| path.is_dir());
        dirs.sort();
        dirs
    }

    fn partition_dir(&self, id: u64, prefix: &str) -> PathBuf {
        self.partition_dirs(id, prefix).pop().unwrap()
    }

    /// Starts one more node, and makes it a member.
    fn grow(&mut self, client: &Client, id: u64, is_topics_only: bool) {
        self.peers.insert(id, free_address());
        self.start(id);
        match is_topics_only {
            true => client.add_topics_only_member(id, &self.peers[&id]).unwrap(),
            false => client.add_member(id, &self.peers[&id]).unwrap(),
        }
    }
}

/// Waits until the status has a problem with all these words, and returns it.
fn await_problem(client: &Client, words: &[&str]) -> String {
    wait_for("the status names the problem", || {
        let mut problems = client.status().ok()?.problems.into_iter();
        problems.find(|problem| words.iter().all(|word| problem.contains(word)))
    })
}

fn leader_of(topic: &Topic, index: usize) -> u64 {
    wait_for("the partition has a leader", || topic.describe().ok()?.partitions[index].leader).0
}
