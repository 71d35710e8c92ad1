//! What an operator, or bad luck, does to a [`World`].

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::time::Duration;

use log_replica::protocol::{Bug, NodeId};
use log_replica::topics::admin::{self, Presence};
use log_replica::topics::rebuild::{self, Inventory};
use log_replica::topics::{
    Catalog, Change, Label, LogKey, NameRecord, NodeEntry, Nodes, Settings, Stored, TopicId,
};
use log_segment::{Compression, Result};

use super::world::{DIR, World};
use crate::network::COORDINATOR;

impl World {
    /// The nodes that are members.
    pub fn members(&self) -> Vec<u64> {
        self.coordinator.catalog.nodes.value.entries.keys().map(|id| id.0).collect()
    }

    /// Every partition of every topic.
    pub fn logs(&self) -> Vec<LogKey> {
        self.coordinator.catalog.topics().flat_map(|topic| topic.logs()).collect()
    }

    /// The running node that leads a partition in its newest epoch.
    pub fn leader(&self, key: LogKey) -> Option<u64> {
        let record = &self.coordinator.catalog.logs.get(&key)?.record;
        let owner = record.owner()?;
        let view = self.machine(owner.0)?.view(key);
        (view.leader == Some(owner) && view.epoch == record.epoch).then_some(owner.0)
    }

    /// How many entries of a partition are known to be committed.
    pub fn committed(&self, key: LogKey) -> u64 {
        self.ledger.end(key)
    }

    fn update_nodes(&mut self, next: impl FnOnce(&Self, Nodes) -> Result<Nodes>) {
        let Stored { version, value } = self.coordinator.catalog.nodes.clone();
        if let Ok(nodes) = next(self, value) {
            self.store(Change::of_nodes(version, &nodes));
        }
    }

    /// Makes a node a member, and starts it.
    pub fn add_node(&mut self, id: u64) {
        self.update_nodes(|_, mut nodes| {
            nodes.entries.insert(NodeId(id), NodeEntry::default());
            Ok(nodes)
        });
        self.start(id);
    }

    /// Marks a node as leaving, if the others have room for its partitions.
    pub fn drain(&mut self, id: u64) {
        self.update_nodes(|world, nodes| {
            admin::drain(&world.coordinator.catalog, nodes, NodeId(id), true)
        });
    }

    /// Removes the nodes that have been drained, and stops them for good.
    pub fn remove_drained(&mut self) {
        let catalog = &self.coordinator.catalog;
        let mut nodes = catalog.nodes.value.entries.iter();
        if let Some((&id, _)) = nodes.find(|(id, it)| it.is_leaving && catalog.held_by(**id) == 0) {
            self.update_nodes(|_, mut nodes| {
                nodes.entries.remove(&id);
                Ok(nodes)
            });
            self.kill(id.0, false);
            self.nodes.remove(&id.0);
            self.tally.count("nodes removed");
        }
    }

    fn update_name(
        &mut self,
        name: &str,
        next: impl FnOnce(&Self, NameRecord) -> Result<NameRecord>,
    ) -> bool {
        let Stored { version, value } =
            self.coordinator.catalog.names.get(name).cloned().unwrap_or_default();
        let Some(record) = next(self, value.clone()).ok().filter(|new| *new != value) else {
            return false;
        };
        if let Some(topic) = &record.live {
            let least = self.ledger.least_replicas.entry(topic.id).or_insert(u32::MAX);
            *least = topic.label.replicas.min(*least);
        }
        self.store(Change::of_name(name, version, &record));
        true
    }

    fn presence(&self, id: NodeId) -> Presence {
        if self.machine(id.0).is_some() { Presence::Up } else { Presence::Away }
    }

    /// Makes a topic, unless that is refused.
    pub fn create(
        &mut self,
        name: &str,
        partitions: u32,
        replicas: u32,
        is_in_sync: bool,
    ) -> Option<TopicId> {
        let reuses = self.config.protocol.bug == Some(Bug::ReuseTopicId);
        let id = TopicId(if reuses { name.bytes().map(u64::from).sum() } else { self.rng.u64(..) });
        let compression =
            if id.0.is_multiple_of(3) { Compression::Zstd } else { Compression::None };
        let settings = [
            ("commit", is_in_sync.into()),
            ("compression", compression.code().into()),
            ("segment_bytes", 1024),
        ];
        let mut settings = Settings(settings.map(|(name, value)| (name.into(), value)).into());
        if self.bucket.is_some() {
            let local_bytes = [0, 600][self.rng.usize(..2)];
            settings.0.extend([("segment_bytes".into(), 1), ("local_bytes".into(), local_bytes)]);
        }
        let created = self.now.as_millis() as i64;
        let label =
            Label { name: name.into(), created, revision: 1, partitions, replicas, settings };
        let is_made = self.update_name(name, |world, mut record| {
            record.tombstones.retain(|_| !reuses);
            // The bug also has no catalog to tell it that the id is taken.
            let mut blank = Catalog::default();
            blank.nodes = world.coordinator.catalog.nodes.clone();
            admin::create(
                if reuses { &blank } else { &world.coordinator.catalog },
                |id| world.presence(id),
                record,
                id,
                label,
            )
        });
        is_made.then(|| {
            self.ledger.on_created(id);
            self.tally.count("topics made");
            id
        })
    }

    /// Gives a topic more partitions or another number of replicas, unless that is refused.
    pub fn alter(&mut self, name: &str, more: u32, replicas: u32) {
        self.update_name(name, |world, record| {
            let old = &record.live.as_ref().ok_or_else(|| admin::unknown_topic(name))?.label;
            let label = Label { partitions: old.partitions + more, replicas, ..old.clone() };
            admin::alter(&world.coordinator.catalog, |id| world.presence(id), record, label)
        });
    }

    /// Deletes a topic, if there is one of this name.
    pub fn delete(&mut self, name: &str) {
        let Some(id) = self.coordinator.catalog.named(name).map(|topic| topic.id) else { return };
        self.update_name(name, |world, record| {
            Ok(admin::delete(&world.coordinator.catalog.nodes.value, record, id))
        });
        self.tally.count("topics deleted");
    }

    /// What the nodes hold, once each of them runs and has looked at all its directories.
    pub(super) fn inventory(&self) -> Option<Inventory> {
        self.nodes.keys().map(|&id| Some((NodeId(id), self.machine(id)?.inventory()?))).collect()
    }

    /// Restarts a partition from its greatest copy.
    pub fn recover(&mut self, key: LogKey) {
        let Some(inventory) = self.inventory() else { return };
        let is_meant = |topic: &log_replica::topics::Topic, index| topic.id.log(index) == key;
        let mut published = BTreeMap::new();
        let plan = loop {
            let (catalog, random) = (&self.coordinator.catalog, || self.rng.u64(..));
            let plan = rebuild::plan(catalog, &inventory, &published, is_meant, random);
            let Some((key, name)) = plan.to_look_up.first() else { break plan };
            let Some(fenced) = self.fence(*key, name) else { return };
            published.insert(*key, fenced);
        };
        if plan.restarts.iter().any(|it| it.is_from_bucket) {
            self.tally.count("recoveries from the bucket");
        }
        self.ledger.forget(key);
        self.ledger.least_replicas.insert(key.topic, 1);
        plan.logs.into_iter().chain(plan.names).for_each(|change| self.store(change));
        self.tally.count("forced recoveries");
    }

    /// The names of the directories on a node's disk.
    pub fn dirs(&self, id: u64) -> BTreeSet<String> {
        let names = log_segment::disk::Disk::list(&self.nodes[&id].disk, Path::new(DIR));
        names.unwrap_or_default().into_iter().filter(|name| name.contains('-')).collect()
    }

    /// Stops a node, and deletes its directory of one partition, or of all.
    pub fn lose(&mut self, id: u64, key: Option<LogKey>) {
        self.kill(id, false);
        let is_meant = |name: &String| {
            key.is_none_or(|key| name.contains(&format!("-{}-{}", key.index, key.topic)))
        };
        for name in self.dirs(id).into_iter().filter(is_meant) {
            self.say(|| format!("node {id} loses {name}"));
            self.nodes[&id].disk.delete(PathBuf::from(DIR).join(name));
        }
    }

    /// Cuts a node's power, and deletes its journal.
    pub fn lose_journal(&mut self, id: u64) {
        self.kill(id, true);
        self.nodes[&id].disk.delete(PathBuf::from(DIR).join("journal"));
    }

    /// Has a node die in the middle of its disk work, after this many more calls.
    pub fn crash_after(&mut self, id: u64, calls: u64) {
        self.nodes[&id].disk.crash_at_call(calls);
    }

    /// Has every disk call of one partition on a node hang.
    pub fn hang(&mut self, id: u64, key: LogKey) {
        self.nodes.get_mut(&id).into_iter().for_each(|node| _ = node.hung.insert(key));
    }

    /// Freezes a node's process.
    pub fn pause(&mut self, id: u64) {
        self.process(id).into_iter().for_each(|process| _ = process.paused.get_or_insert_default());
    }

    /// Lets a frozen process, and its disk calls that hung, go on.
    pub fn resume(&mut self, id: u64) {
        self.nodes.get_mut(&id).into_iter().for_each(|node| node.hung.clear());
        let Some(process) = self.process(id) else { return };
        let waiting = process
            .paused
            .take()
            .unwrap_or_default()
            .into_iter()
            .chain(std::mem::take(&mut process.stuck));
        waiting.for_each(|input| self.post(id, Duration::ZERO, input));
    }

    /// Drops all that one node, or the coordinator as node 0, sends to another.
    pub fn cut(&mut self, from: u64, to: u64) {
        self.say(|| format!("the link from {from} to {to} is cut"));
        self.network.cut.insert((from, to));
    }

    /// Cuts a node off from the coordinator and from every other.
    pub fn isolate(&mut self, id: u64) {
        for other in self.members().into_iter().chain([COORDINATOR]) {
            self.network.cut.extend([(id, other), (other, id)]);
        }
    }

    /// Mends every link.
    pub fn reconnect(&mut self) {
        self.network.heal();
    }

    /// Ends every fault, and starts every member.
    pub fn heal(&mut self) {
        self.say(|| "all is healed".into());
        self.network.heal();
        self.network.unruliness = 0;
        self.bucket.iter().for_each(|bucket| bucket.set_failing(0));
        for id in self.members() {
            if self.nodes.get(&id).is_some_and(|node| node.disk.has_crashed()) {
                self.kill(id, true);
            }
            self.resume(id);
            self.start(id);
        }
    }
}
