//! What has been appended to each partition, and what has been seen committed there.

use std::collections::{BTreeMap, BTreeSet};

use log_replica::topics::{LogKey, TopicId};

#[derive(Default)]
pub(super) struct Ledger {
    /// For each value that was sent, its partition and the life of the topic that it was meant for.
    sent: Vec<(LogKey, u64)>,
    /// Counts the topics that have been made under each id.
    lives: BTreeMap<TopicId, u64>,
    /// The fewest replicas that each topic has ever been asked to have.
    pub least_replicas: BTreeMap<TopicId, u32>,
    /// The partitions that were recovered by force.
    pub recovered: BTreeSet<LogKey>,
    /// Where the bucket was last seen to end.
    pub published: BTreeMap<LogKey, u64>,
    /// By offset.
    committed: BTreeMap<LogKey, BTreeMap<u64, u64>>,
}

impl Ledger {
    pub fn on_created(&mut self, id: TopicId) {
        *self.lives.entry(id).or_default() += 1;
        self.committed.retain(|key, _| key.topic != id);
    }

    pub fn new_value(&mut self, key: LogKey) -> u64 {
        self.sent.push((key, self.lives[&key.topic]));
        self.sent.len() as u64 - 1
    }

    /// Takes an entry that was served or acknowledged.
    pub fn on_committed(&mut self, key: LogKey, offset: u64, value: u64) {
        assert!(
            self.sent.get(value as usize) == Some(&(key, self.lives[&key.topic])),
            "Isolated: {key:?} has the value {value}, which was appended to another log"
        );
        let known = *self.committed.entry(key).or_default().entry(offset).or_insert(value);
        assert!(known == value, "Stable: {key:?} has {value} at offset {offset}, and had {known}");
    }

    /// The offset after the last entry that is known to be committed.
    pub fn end(&self, key: LogKey) -> u64 {
        let last = self.committed.get(&key).and_then(|entries| entries.last_key_value());
        last.map_or(0, |(offset, _)| offset + 1)
    }

    /// The operator has accepted that anything of this partition may be lost, unless it is published.
    pub fn forget(&mut self, key: LogKey) {
        let published = self.published.get(&key).copied().unwrap_or(0);
        self.committed.entry(key).or_default().split_off(&published);
        self.recovered.insert(key);
    }
}
