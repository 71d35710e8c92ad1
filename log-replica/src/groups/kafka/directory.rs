//! The cluster's topics by name. Kafka's members name topics that may not exist yet.

use std::collections::BTreeMap;

use crate::groups::Subscribed;
use crate::topics::{LogKey, TopicId};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ListedTopic {
    pub id: TopicId,
    pub partitions: u32,
    pub drops_applied: bool,
}

impl ListedTopic {
    pub(super) fn partition(&self, index: i32) -> Option<LogKey> {
        u32::try_from(index).ok().filter(|it| *it < self.partitions).map(|it| self.id.log(it))
    }

    pub(super) fn subscribed(&self, name: &str) -> Subscribed {
        let Self { id, partitions, .. } = *self;
        Subscribed { id, name: name.into(), partitions, offsets: Vec::new() }
    }
}

#[derive(Debug, Default)]
pub struct Directory {
    topics: BTreeMap<String, ListedTopic>,
    /// It rises with each change, and is 0 until the topics are known.
    version: u64,
}

impl FromIterator<(String, ListedTopic)> for Directory {
    fn from_iter<T: IntoIterator<Item = (String, ListedTopic)>>(topics: T) -> Self {
        Self { topics: topics.into_iter().collect(), version: 0 }
    }
}

impl Directory {
    /// This one as the successor of `old`, unless nothing has changed.
    pub(in crate::groups) fn after(self, old: &Self) -> Option<Self> {
        (old.version == 0 || self.topics != old.topics)
            .then(|| Self { version: old.version + 1, ..self })
    }

    pub fn version(&self) -> u64 {
        self.version
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.topics.keys().map(String::as_str)
    }

    pub(super) fn get(&self, name: &str) -> Option<&ListedTopic> {
        self.topics.get(name)
    }

    /// Whether the topic with this id is known to exist no more under its name.
    pub(super) fn is_gone(&self, id: TopicId, name: &str) -> bool {
        self.version > 0 && self.get(name).is_none_or(|it| it.id != id)
    }

    pub(in crate::groups) fn may_drop_applied(&self, name: &str) -> bool {
        self.version == 0 || self.get(name).is_some_and(|it| it.drops_applied)
    }
}
