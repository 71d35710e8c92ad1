//! One node's copy of the coordinator's records. It may be behind, and may even go back.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use bytes::Bytes;
use log_segment::Result;

use super::bucket::Departed;
use super::records::{Key, LogKey, NameRecord, Nodes, Topic, TopicId, decode, encode};
use crate::protocol::{ClusterRecord, NodeId, Standing, VersionedRecord};

/// A record and its version, which is zero if there is no such record.
#[derive(Clone, Debug, Default)]
pub struct Stored<T> {
    pub version: u64,
    pub value: T,
}

/// A record that has, or is to have, this value. `version` is the new one, or the one to replace.
#[derive(Clone, Debug)]
pub struct Change {
    pub key: Key,
    pub version: u64,
    pub value: Option<Bytes>,
}

impl Change {
    /// Replaces a name's record, or deletes it if it says nothing.
    pub fn of_name(name: &str, version: u64, record: &NameRecord) -> Self {
        let value = (*record != NameRecord::default()).then(|| encode(record));
        Self { key: Key::Name(name.into()), version, value }
    }

    pub fn of_log(key: LogKey, version: u64, record: &ClusterRecord) -> Self {
        Self { key: Key::Log(key), version, value: Some(record.to_bytes().into()) }
    }

    pub fn of_nodes(version: u64, nodes: &Nodes) -> Self {
        Self { key: Key::Nodes, version, value: Some(encode(nodes)) }
    }
}

#[derive(Debug, Default)]
pub struct Catalog {
    pub nodes: Stored<Nodes>,
    pub names: BTreeMap<String, Stored<NameRecord>>,
    pub logs: BTreeMap<LogKey, VersionedRecord>,
    /// The version of each cursor.
    pub cursors: BTreeMap<(LogKey, String), u64>,
    /// The greatest version that has been seen.
    pub version: u64,
    topics: BTreeMap<TopicId, Arc<Topic>>,
    deleted: BTreeSet<TopicId>,
}

impl Catalog {
    pub fn topic(&self, id: TopicId) -> Option<&Arc<Topic>> {
        self.topics.get(&id)
    }

    pub fn named(&self, name: &str) -> Option<&Arc<Topic>> {
        self.names.get(name)?.value.live.as_ref()
    }

    /// In order of name.
    pub fn topics(&self) -> impl Iterator<Item = &Arc<Topic>> {
        self.names.values().filter_map(|stored| stored.value.live.as_ref())
    }

    pub fn is_deleted(&self, id: TopicId) -> bool {
        self.deleted.contains(&id)
    }

    /// The deleted topics that have yet to leave the bucket.
    pub fn departed(&self) -> Vec<Departed> {
        let names = self.names.iter();
        let tombstones =
            names.flat_map(|(name, it)| it.value.tombstones.iter().map(move |it| (name, it)));
        let departed = tombstones.filter(|(_, it)| it.in_bucket > 0);
        departed
            .map(|(name, it)| Departed { name: name.clone(), id: it.id, partitions: it.in_bucket })
            .collect()
    }

    pub fn has_cursors(&self, key: LogKey) -> bool {
        self.cursors.range((key, String::new())..).next().is_some_and(|((it, _), _)| *it == key)
    }

    /// `TOPIC/N`, as in a URL.
    pub fn name_of(&self, key: LogKey) -> String {
        match self.topic(key.topic) {
            Some(topic) => format!("{}/{}", topic.label.name, key.index),
            None => format!("{}/{}", key.topic, key.index),
        }
    }

    /// Whether exactly the nodes of its target hold the partition, each as a voter.
    pub fn is_in_place(&self, topic: &Topic, index: u32) -> bool {
        let target = topic.target(index);
        self.logs.get(&topic.id.log(index)).is_some_and(|VersionedRecord { record, .. }| {
            record.members.len() == target.len()
                && (record.members.iter())
                    .all(|(id, member)| member.standing == Standing::Voter && target.contains(id))
        })
    }

    /// How many partitions a node holds, or is to hold.
    pub fn held_by(&self, id: NodeId) -> usize {
        let holds = |topic: &Topic, key: LogKey| {
            topic.target(key.index).contains(&id)
                || self.logs.get(&key).is_some_and(|it| it.record.members.contains_key(&id))
        };
        self.topics().map(|topic| topic.logs().filter(|key| holds(topic, *key)).count()).sum()
    }

    /// The name of every record.
    pub(super) fn keys(&self) -> impl Iterator<Item = Key> + '_ {
        let cursors = self.cursors.keys().map(|(key, name)| Key::Cursor(*key, name.clone()));
        let names = self.names.keys().cloned().map(Key::Name);
        [Key::Nodes]
            .into_iter()
            .chain(names)
            .chain(self.logs.keys().copied().map(Key::Log))
            .chain(cursors)
    }

    /// The same, each with its version.
    pub fn versions(&self) -> impl Iterator<Item = (Key, u64)> + '_ {
        self.keys().map(|key| (key.clone(), self.version_of(&key)))
    }

    pub(super) fn version_of(&self, key: &Key) -> u64 {
        match key {
            Key::Nodes => Some(self.nodes.version),
            Key::Name(name) => self.names.get(name).map(|stored| stored.version),
            Key::Log(key) => self.logs.get(key).map(|stored| stored.version),
            Key::Cursor(key, name) => self.cursors.get(&(*key, name.clone())).copied(),
            Key::Barrier(_) => None,
        }
        .unwrap_or(0)
    }

    /// Takes what the coordinator holds. A record that cannot be read changes nothing.
    pub fn apply(&mut self, Change { key, version, value }: &Change) -> Result<()> {
        let version = *version;
        self.version = self.version.max(version);
        match (key, value) {
            (Key::Nodes, Some(value)) => self.nodes = Stored { version, value: decode(value)? },
            (Key::Nodes, None) => self.nodes = Stored::default(),
            (Key::Name(name), value) => {
                let record = value.as_deref().map(decode).transpose()?;
                self.set_name(name, record.map(|value| Stored { version, value }));
            }
            (Key::Log(key), Some(value)) => {
                let record = ClusterRecord::from_bytes(value)?;
                self.logs.insert(*key, VersionedRecord::new(version, record));
            }
            (Key::Log(key), None) => drop(self.logs.remove(key)),
            (Key::Cursor(key, name), Some(_)) => {
                _ = self.cursors.insert((*key, name.clone()), version)
            }
            (Key::Cursor(key, name), None) => _ = self.cursors.remove(&(*key, name.clone())),
            (Key::Barrier(_), _) => {}
        }
        Ok(())
    }

    fn set_name(&mut self, name: &str, new: Option<Stored<NameRecord>>) {
        if let Some(Stored { value: old, .. }) = self.names.remove(name) {
            old.live.iter().for_each(|topic| drop(self.topics.remove(&topic.id)));
            old.tombstones.iter().for_each(|tombstone| _ = self.deleted.remove(&tombstone.id));
        }
        if let Some(new) = new {
            self.topics.extend(new.value.live.iter().map(|topic| (topic.id, topic.clone())));
            self.deleted.extend(new.value.tombstones.iter().map(|tombstone| tombstone.id));
            self.names.insert(name.into(), new);
        }
    }
}
