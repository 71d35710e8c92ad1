//! Nodes in this process, with a directory as their bucket.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

use log_bucket::Bucket;
use log_replica::blocking::{Client, Node, Topic};
use log_replica::{ClientOptions, Config, TopicOptions};
use log_segment::{Batch, Entry, Offset, Options, Record, Result};
use tempfile::TempDir;
use tidelog_testkit::{PATIENCE, free_address, wait_for, wait_until};

use crate::faulty::Faulty;
use crate::fixture::{check_entry, files_below, value};

/// A directory that several clusters can use as their bucket.
pub struct Store(TempDir);

impl Store {
    pub fn new() -> Self {
        Self(TempDir::new().unwrap())
    }

    pub fn path(&self) -> PathBuf {
        self.0.path().into()
    }

    pub fn url(&self) -> String {
        format!("file://{}", self.0.path().display())
    }

    /// The offsets that it holds of a partition, each checked.
    pub fn published(&self, partition: &str) -> Result<std::ops::Range<u64>> {
        crate::fixture::read_log(&log_bucket::open(&format!("{}/{partition}", self.url()))?)
    }

    #[track_caller]
    pub fn await_published(&self, partition: &str, offsets: std::ops::Range<u64>) {
        wait_until("the bucket has these offsets", || {
            self.published(partition).is_ok_and(|it| it == offsets)
        });
    }

    pub fn packs(&self, topic: &str) -> Vec<PathBuf> {
        let mut files = files_below(&self.0.path().join(topic));
        files.retain(|it| it.extension().is_some_and(|it| it == "pack"));
        files
    }
}

pub struct Cluster {
    pub nodes: BTreeMap<u64, Node>,
    pub faulty: Arc<Faulty>,
    pub url: String,
    peers: BTreeMap<u64, String>,
    root: TempDir,
}

impl Cluster {
    pub fn start(size: u64, store: &Store) -> Self {
        let (url, peers) = (store.url(), (1..=size).map(|id| (id, free_address())).collect());
        let (faulty, _) = Faulty::over(&Bucket::open(&url).unwrap());
        let mut cluster =
            Self { nodes: BTreeMap::new(), faulty, url, peers, root: TempDir::new().unwrap() };
        (1..=size).for_each(|id| cluster.restart(id));
        cluster.client().wait_healthy().unwrap();
        cluster
    }

    pub fn config(&self, id: u64) -> Config {
        let (faulty, own) = (self.faulty.clone(), self.url.clone());
        let mut config = Config::new(self.root.path().join(id.to_string())).id(id);
        config.set("clean_interval", "50ms").unwrap();
        config.peers(self.peers.clone()).bucket(&self.url).open_bucket(Arc::new(move |url| {
            let bucket =
                if url == own { Bucket::over(faulty.clone(), url) } else { Bucket::open(url)? };
            Ok(Arc::new(bucket))
        }))
    }

    pub fn restart(&mut self, id: u64) {
        self.nodes.remove(&id);
        self.nodes.insert(id, Node::serve(self.config(id)).unwrap());
    }

    pub fn wipe(&mut self, id: u64) {
        self.nodes.remove(&id);
        std::fs::remove_dir_all(self.root.path().join(id.to_string())).unwrap();
    }

    pub fn client(&self) -> Client {
        let addresses = Vec::from_iter(self.peers.values().cloned()).join(",");
        Client::connect(&format!("tidelog://{addresses}"), ClientOptions::new().timeout(PATIENCE))
            .unwrap()
    }

    /// The directory on a node of the partition that is named as in `orders-3-`.
    pub fn dir(&self, id: u64, prefix: &str) -> Option<PathBuf> {
        let entries = std::fs::read_dir(self.root.path().join(format!("{id}/topics"))).ok()?;
        let is_meant =
            |it: &std::fs::DirEntry| it.file_name().to_str().unwrap().starts_with(prefix);
        entries.flatten().filter(is_meant).map(|it| it.path()).max()
    }

    /// Where a node's disk starts and ends for a partition.
    pub fn on_disk(&self, id: u64, prefix: &str) -> Option<std::ops::Range<u64>> {
        let log = Options::new().read_only(true).open(self.dir(id, prefix)?).ok()?;
        Some(log.local_offset().0..log.high_watermark().0)
    }

    /// Waits until each running node has at most 100 entries on its disk, up to `end`.
    #[track_caller]
    pub fn await_evicted(&self, prefix: &str, end: u64) {
        let is_evicted = |id: &u64| {
            self.on_disk(*id, prefix).is_some_and(|it| it.end == end && it.start + 100 >= end)
        };
        wait_until("the old entries have left every disk", || self.nodes.keys().all(is_evicted));
    }

    #[track_caller]
    pub fn await_warning(&self, text: &str) {
        let client = self.client();
        wait_until("the status has the warning", || {
            client.status().is_ok_and(|it| it.warnings.iter().any(|it| it.contains(text)))
        });
    }
}

/// For a topic that keeps some 40 entries of [`fill`] on the disk.
pub fn in_bucket() -> TopicOptions {
    let options = TopicOptions::new().set("local_bytes", "40KiB").set("segment_bytes", "16KiB");
    options.set("upload_interval", "100ms")
}

/// Appends as `fixture::append` does.
pub fn fill(log: &Client, count: u64) {
    let first = log.next_offset().unwrap().0;
    for start in (first..first + count).step_by(4) {
        let mut batch = Batch::new();
        for offset in start..start + 4 {
            let (key, value) = (offset.to_be_bytes(), value(offset, 1000));
            batch.push(Record::new(&value).key(&key).timestamp(10 * offset as i64));
        }
        drop(log.submit_batch(&batch).unwrap());
    }
    log.sync().unwrap();
}

/// The offsets that a client reads, each checked.
pub fn read(log: &Client) -> std::ops::Range<u64> {
    let entries: Vec<Entry> = log.read_linearizable(..).unwrap().map(Result::unwrap).collect();
    let first = entries.first().map_or(log.first_offset().unwrap(), Entry::offset);
    entries.iter().zip(first.0..).for_each(|(entry, offset)| check_entry(entry, Offset(offset)));
    first.0..first.0 + entries.len() as u64
}

pub fn leader_of(topic: &Topic) -> u64 {
    wait_for("the partition has a leader", || topic.describe().ok()?.partitions[0].leader).0
}
