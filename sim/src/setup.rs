//! What a simulated cluster is made of.

use std::collections::BTreeMap;
use std::ops::Range;
use std::time::Duration;

use log_replica::protocol::{CommitRule, Config, NodeId};
use log_segment::{Compression, Options};

use crate::machine::Machines;

/// The directory of the node on every machine.
pub(crate) const DIR: &str = "/data";

/// The settings of a [`World`](crate::World).
#[derive(Clone, Debug)]
pub struct Setup {
    /// Fixes every random choice.
    pub seed: u64,
    /// How many nodes form the cluster. They are numbered from 1.
    pub nodes: u64,
    /// Every node's settings, but for its id and peers.
    pub config: Config,
    /// The size of a segment.
    pub segment_bytes: u64,
    /// Whether producers compress some batches, and two of every three nodes pack their segments.
    pub compresses: bool,
    /// How many entries the application applies between checkpoints, if it writes any.
    pub checkpoint_every: Option<u64>,
    /// How many microseconds a disk job takes.
    pub disk_micros: Range<u64>,
    /// Whether to print every event.
    pub trace: bool,
}

impl Setup {
    /// A cluster with the product's default timing, and small segments and messages.
    pub fn new(nodes: u64, rule: CommitRule) -> Self {
        let mut config = Config::new(NodeId(1), BTreeMap::new());
        config.commit = rule;
        config.fetch_bytes = 1024;
        config.scrub_interval = Duration::from_secs(4);
        Self {
            seed: 1,
            nodes,
            config,
            segment_bytes: 2048,
            compresses: false,
            checkpoint_every: None,
            disk_micros: 500..3000,
            trace: false,
        }
    }

    pub(crate) fn config_of(&self, machine: u64, machines: &Machines) -> Config {
        let (mut config, id) = (self.config.clone(), machines[machine].id);
        let address = |machine: u64| machines[machine].address.clone();
        config.id = NodeId(id);
        // The operator lists those that formed the cluster, and any that has moved since.
        let listed = machines.iter().filter(|(id, it)| *id <= self.nodes || it.has_moved());
        config.peers = listed.map(|(id, _)| (NodeId(id), address(id))).collect();
        config.peers.remove(&NodeId(machine));
        config.peers.insert(NodeId(id), address(machine));
        config.state_machine = self.checkpoint_every.is_some();
        config
    }

    pub(crate) fn options(&self, node: u64) -> Options {
        let packs = self.compresses && !node.is_multiple_of(3);
        let compression = if packs { Compression::Zstd } else { Compression::None };
        Options::new().background(false).segment_bytes(self.segment_bytes).compression(compression)
    }
}
