//! A cluster in this process.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use log_replica::blocking::{Client, Node};
use log_replica::{ClientOptions, Config, Offset, Result, StateMachine, Stateless};
use tempfile::TempDir;
use tidelog_testkit::{PATIENCE, free_address, wait_for, wait_until};

pub struct Cluster<S: StateMachine = Stateless> {
    pub nodes: BTreeMap<u64, Node<S>>,
    pub peers: BTreeMap<u64, String>,
    launch: Box<dyn Fn(u64, Config) -> Result<Node<S>>>,
    root: TempDir,
}

pub fn options() -> ClientOptions {
    ClientOptions::new().timeout(PATIENCE)
}

pub fn connect(address: &str) -> Client {
    Client::connect(&format!("tidelog://{address}"), options()).unwrap()
}

pub fn with(mut config: Config, settings: &[(&str, &str)]) -> Config {
    settings.iter().for_each(|(name, value)| config.set(name, value).unwrap());
    config
}

/// Every committed value from the first offset on.
pub fn values(client: &Client) -> Vec<String> {
    let entries = client.read_linearizable(..).unwrap().map(Result::unwrap);
    entries.map(|entry| String::from_utf8(entry.value().unwrap().to_vec()).unwrap()).collect()
}

/// Appends the numbers, padded to `width` bytes, one batch each if `apart`.
pub fn fill(client: &Client, numbers: std::ops::Range<u64>, width: usize) -> Vec<String> {
    let values: Vec<_> = numbers.map(|number| format!("{number:0width$}")).collect();
    for some in values.chunks(20) {
        some.iter().for_each(|value| drop(client.submit(value).unwrap()));
        client.sync().unwrap();
    }
    values
}

/// Every file below `dir`, by its path from there.
pub fn files(dir: &Path) -> BTreeMap<PathBuf, Vec<u8>> {
    let mut found = BTreeMap::new();
    for entry in std::fs::read_dir(dir).unwrap().map(Result::unwrap) {
        let name = PathBuf::from(entry.file_name());
        if entry.path().is_dir() {
            found.extend(files(&entry.path()).into_iter().map(|(at, all)| (name.join(at), all)));
        } else {
            found.insert(name, std::fs::read(entry.path()).unwrap());
        }
    }
    found
}

pub fn copy_files(from: &Path, to: &Path) {
    for (name, bytes) in files(from) {
        std::fs::create_dir_all(to.join(&name).parent().unwrap()).unwrap();
        std::fs::write(to.join(name), bytes).unwrap();
    }
}

impl Cluster {
    pub fn plan(size: u64, settings: &'static [(&str, &str)]) -> Self {
        Self::custom(size, move |_, config| Node::serve(with(config, settings)))
    }

    pub fn running(size: u64, settings: &'static [(&str, &str)]) -> Self {
        Self::plan(size, settings).started()
    }
}

impl<S: StateMachine> Cluster<S> {
    pub fn custom(size: u64, launch: impl Fn(u64, Config) -> Result<Node<S>> + 'static) -> Self {
        if std::env::var_os("TIDELOG_TEST_LOG").is_some() {
            let _ = tracing_subscriber::fmt().with_max_level(tracing::Level::INFO).try_init();
        }
        let peers = (1..=size).map(|id| (id, free_address())).collect();
        Self {
            nodes: BTreeMap::new(),
            peers,
            launch: Box::new(launch),
            root: TempDir::new().unwrap(),
        }
    }

    pub fn started(mut self) -> Self {
        self.peers.clone().into_keys().for_each(|id| self.start(id));
        self.settle();
        self
    }

    pub fn dir(&self, id: u64) -> PathBuf {
        self.root.path().join(id.to_string())
    }

    pub fn config(&self, id: u64) -> Config {
        with(Config::new(self.dir(id)).id(id).peers(self.peers.clone()), &[("timeout", "90s")])
    }

    pub fn start(&mut self, id: u64) {
        self.nodes.insert(id, (self.launch)(id, self.config(id)).unwrap());
    }

    /// Without a handover.
    pub fn kill(&mut self, id: u64) {
        self.nodes.remove(&id);
    }

    pub fn wipe(&mut self, id: u64) {
        self.kill(id);
        std::fs::remove_dir_all(self.dir(id)).unwrap();
    }

    pub fn url(&self) -> String {
        format!("tidelog://{}", self.peers.values().cloned().collect::<Vec<_>>().join(","))
    }

    pub fn client(&self) -> Client {
        Client::connect(&self.url(), options()).unwrap()
    }

    /// Waits until the cluster is healthy and every running node knows that it is part of it.
    pub fn settle(&self) {
        for node in self.nodes.values() {
            wait_until("the node is ready", || node.status().unwrap().ready);
        }
        self.nodes.values().next().unwrap().client().wait_healthy().unwrap();
    }

    pub fn leader(&self) -> u64 {
        wait_for("a node leads", || {
            self.nodes.iter().find(|(_, node)| node.leadership().is_leader).map(|(id, _)| *id)
        })
    }

    pub fn follower(&self) -> u64 {
        let leader = self.leader();
        *self.nodes.keys().find(|id| **id != leader).unwrap()
    }

    /// The values in a node's own files, once it has committed up to `end`.
    pub fn copy(&self, id: u64, end: u64) -> Result<Vec<String>> {
        let log = wait_for("the node has caught up", || {
            let log = log_segment::Options::new().read_only(true).open(self.dir(id)).ok()?;
            (log.high_watermark() >= Offset(end)).then_some(log)
        });
        let text = |value: &[u8]| String::from_utf8_lossy(value).into_owned();
        log.read(..end)?.map(|entry| Ok(text(entry?.value().unwrap_or_default()))).collect()
    }
}
