//! The topics of one group, and its offsets in them. They outlast its members, of whatever kind.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use log_core::Position;

use super::coordinator::{Now, Round};
use super::messages::{Committed, Subscribed};
use super::records::{Part, Record, StoredOffset, Subscription};
use crate::topics::{LogKey, TopicId};

pub(super) struct Offsets {
    group: Arc<str>,
    topics: BTreeMap<TopicId, Subscription>,
    offsets: BTreeMap<LogKey, StoredOffset>,
    /// The topics that the catalog lacks. It may only be behind, so their offsets are kept.
    missing: BTreeSet<TopicId>,
    /// Of all the topics together.
    partitions: usize,
    metadata_bytes: usize,
}

impl Offsets {
    pub fn new(
        group: Arc<str>,
        topics: BTreeMap<TopicId, Subscription>,
        offsets: BTreeMap<LogKey, StoredOffset>,
    ) -> Self {
        let partitions = topics.values().map(|it| it.partitions as usize).sum();
        let metadata_bytes = offsets.values().map(|it| it.committed.metadata.len()).sum();
        Self { group, topics, offsets, missing: BTreeSet::new(), partitions, metadata_bytes }
    }

    pub fn is_empty(&self) -> bool {
        self.topics.is_empty()
    }

    pub fn partitions(&self) -> usize {
        self.partitions
    }

    pub fn metadata_bytes(&self) -> usize {
        self.metadata_bytes
    }

    pub fn topic(&self, id: TopicId) -> Option<&Subscription> {
        self.topics.get(&id)
    }

    pub fn has_topic(&self, id: TopicId) -> bool {
        self.topics.contains_key(&id)
    }

    pub fn topics(&self) -> impl Iterator<Item = (TopicId, &Subscription)> {
        self.topics.iter().map(|(&id, it)| (id, it))
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.topics.values().map(|it| it.name.as_str())
    }

    /// As [`Self::names`], without those of deleted topics.
    pub fn live_names(&self) -> impl Iterator<Item = &str> {
        self.topics().filter(|(id, _)| !self.missing.contains(id)).map(|(_, it)| it.name.as_str())
    }

    pub fn name_of(&self, id: TopicId) -> Option<&str> {
        self.topics.get(&id).map(|it| it.name.as_str())
    }

    pub fn get(&self, key: LogKey) -> Option<&StoredOffset> {
        self.offsets.get(&key)
    }

    pub fn of_topic(&self, id: TopicId) -> impl Iterator<Item = (LogKey, &StoredOffset)> {
        self.offsets.range(id.logs()).map(|(&key, it)| (key, it))
    }

    /// Where the group goes on in a partition. Without an offset that is the very start.
    pub fn position(&self, key: LogKey) -> Position {
        self.get(key).map(|it| it.committed.position).unwrap_or_default()
    }

    /// The partition's topic must be the group's.
    pub fn set(&mut self, key: LogKey, offset: StoredOffset, out: &mut Round) {
        out.records.push(Record::put(&self.group, Part::Offset(key), &offset));
        self.metadata_bytes += offset.committed.metadata.len();
        self.metadata_bytes -=
            self.offsets.insert(key, offset).map_or(0, |it| it.committed.metadata.len());
    }

    /// Sets the offsets that come with the topic.
    pub fn reset(&mut self, topic: &Subscribed, out: &mut Round) {
        for &(index, position) in &topic.offsets {
            let committed = Committed { position, ..Committed::default() };
            self.set(topic.id.log(index), committed.into(), out);
        }
    }

    pub fn delete(&mut self, key: LogKey, out: &mut Round) {
        if let Some(old) = self.offsets.remove(&key) {
            self.metadata_bytes -= old.committed.metadata.len();
            out.records.push(Record::delete(&self.group, Part::Offset(key)));
        }
    }

    pub fn subscribe(&mut self, topic: &Subscribed, unused_since: Option<i64>, out: &mut Round) {
        let name = topic.name.clone();
        let known = self.topics.get(&topic.id).map_or(0, |it| it.partitions);
        let new = Subscription { name, unused_since, partitions: topic.partitions.max(known) };
        out.records.push(Record::put(&self.group, Part::Subscription(topic.id), &new));
        self.partitions += (new.partitions - known) as usize;
        self.topics.insert(topic.id, new);
        // A topic that was made again shares nothing with the one before.
        self.forget(out, |id, old| id != topic.id && old.name == topic.name);
    }

    /// Drops the chosen topics that no member reads, with their offsets.
    pub fn forget(
        &mut self,
        out: &mut Round,
        mut is_chosen: impl FnMut(TopicId, &Subscription) -> bool,
    ) {
        let unused = self.topics().filter(|(_, it)| it.unused_since.is_some());
        for id in Vec::from_iter(unused.filter(|&(id, it)| is_chosen(id, it)).map(|it| it.0)) {
            for key in Vec::from_iter(self.of_topic(id).map(|(key, _)| key)) {
                self.delete(key, out);
            }
            self.partitions -= self.topics.remove(&id).map_or(0, |it| it.partitions as usize);
            out.records.push(Record::delete(&self.group, Part::Subscription(id)));
        }
    }

    /// Drops every topic of a group that has no members.
    pub fn clear(&mut self, now: Now, out: &mut Round) {
        self.note_unused(now, |_, _| false, out);
        self.forget(out, |_, _| true);
    }

    /// Starts the clock on the topics that no member reads any more.
    pub fn note_unused(
        &mut self,
        now: Now,
        is_read: impl Fn(TopicId, &str) -> bool,
        out: &mut Round,
    ) {
        for (&id, topic) in self.topics.iter_mut().filter(|(_, it)| it.unused_since.is_none()) {
            if !is_read(id, &topic.name) {
                topic.unused_since = Some(now.unix_millis);
                out.records.push(Record::put(&self.group, Part::Subscription(id), topic));
            }
        }
    }

    /// Drops the topics that no member has read for their `lifetime`, which is told whether the
    /// group has offsets in one. The clock may have jumped, so some of that time must have passed
    /// under this coordinator, which is `running`.
    pub fn expire(
        &mut self,
        now: Now,
        running: Duration,
        lifetime: impl Fn(&str, bool) -> Duration,
        out: &mut Round,
    ) {
        let mut expired = Vec::new();
        for (id, Subscription { name, unused_since, .. }) in self.topics() {
            let Some(since) = *unused_since else { continue };
            let has_offsets = self.of_topic(id).next().is_some();
            let after = lifetime(name, has_offsets);
            let unused = u128::try_from(now.unix_millis.saturating_sub(since));
            if unused.is_ok_and(|it| it >= after.as_millis())
                && running >= after.min(Duration::from_secs(600))
            {
                let (group, seconds) = (&self.group, after.as_secs());
                match has_offsets {
                    true => tracing::warn!(
                        "the group {group:?} has not read {name} for {seconds} s: its offsets expire"
                    ),
                    false => tracing::info!(
                        "the group {group:?} has not read {name} for {seconds} s, and forgets it"
                    ),
                }
                expired.push(id);
            }
        }
        if !expired.is_empty() {
            self.forget(out, |id, _| expired.contains(&id));
        }
    }

    /// Takes how many partitions each topic has. Returns whether one has gained some.
    pub fn on_partitions(&mut self, count: impl Fn(TopicId) -> u32) -> bool {
        let before = self.partitions;
        self.missing.clear();
        for (&id, topic) in &mut self.topics {
            let count = count(id);
            self.missing.extend((count == 0).then_some(id));
            let more = count.saturating_sub(topic.partitions);
            topic.partitions += more;
            self.partitions += more as usize;
        }
        self.partitions > before
    }
}
