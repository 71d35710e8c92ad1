//! The changes to the catalog that nobody asks for: it finishes creations and deletions, and moves
//! partitions.
//!
//! The lowest node that is up does this. Every step is a swap that is worked out afresh from the
//! catalog, so two stewards at once, or a crash between two steps, do no harm.

use std::collections::BTreeMap;
use std::sync::Arc;

use log_core::{Epoch, LogId};

use super::admin::default_replicas;
use super::catalog::{Catalog, Change, Stored};
use super::placement::{Placer, Presence};
use super::records::{Key, Label, NameRecord, Topic, TopicId};
use crate::protocol::{ClusterId, ClusterRecord, NodeId};

/// The most swaps that one round asks for.
const MAX_CHANGES: usize = 512;

pub(super) fn random_id(random: &mut impl FnMut() -> u64) -> u128 {
    u128::from(random()) << 64 | u128::from(random())
}

/// A partition's first record.
pub(super) fn first_record(
    topic: &Topic,
    voters: &[NodeId],
    random: &mut impl FnMut() -> u64,
) -> ClusterRecord {
    let (cluster, log) = (ClusterId(random_id(random)), LogId(random_id(random)));
    let settings = &topic.label.settings;
    ClusterRecord::of_partition(cluster, log, voters, settings.commit(), settings.min_in_sync())
}

fn replace(catalog: &Catalog, topic: Topic) -> Change {
    let name = topic.label.name.clone();
    let Stored { version, value } = &catalog.names[&name];
    Change::of_name(&name, *version, &NameRecord { live: Some(Arc::new(topic)), ..value.clone() })
}

/// Gives new partitions their records, and then says in the topic that they have them.
fn found(catalog: &Catalog, random: &mut impl FnMut() -> u64, changes: &mut Vec<Change>) {
    for topic in catalog.topics().filter(|topic| topic.founded < topic.label.partitions) {
        let new = topic.logs().skip(topic.founded as usize);
        let mut missing = new.filter(|key| !catalog.logs.contains_key(key)).peekable();
        if missing.peek().is_none() {
            changes.push(replace(
                catalog,
                Topic { founded: topic.label.partitions, ..Topic::clone(topic) },
            ));
        }
        for key in missing.take(MAX_CHANGES.saturating_sub(changes.len())) {
            changes.push(Change::of_log(
                key,
                0,
                &first_record(topic, topic.target(key.index), random),
            ));
        }
    }
}

/// Gives the groups' topic as many replicas as a new topic would have, and sends it to the bucket
/// once any other topic is there.
fn resize(catalog: &Catalog, changes: &mut Vec<Change>) {
    let (nodes, name) = (&catalog.nodes.value, crate::groups::TOPIC);
    let Some(topic) = catalog.named(name).filter(|_| !nodes.entries.is_empty()) else { return };
    let mut label = Label { replicas: default_replicas(nodes), ..topic.label.clone() };
    if catalog.topics().any(|it| it.label.settings.is_in_bucket()) {
        label.settings.0.insert("local_bytes".into(), 0);
    }
    if label != topic.label {
        label.revision += 1;
        changes.push(replace(catalog, Topic { label, ..Topic::clone(topic) }));
    }
}

/// The swaps that delete the records of a topic's partitions and cursors.
fn leftovers(catalog: &Catalog, id: TopicId) -> impl Iterator<Item = Change> {
    let logs = catalog.logs.range(id.logs()).map(|(key, it)| (Key::Log(*key), it.version));
    let cursors = catalog.cursors.range((id.log(0), String::new())..);
    let cursors = cursors.take_while(move |((key, _), _)| key.topic == id);
    let cursors = cursors.map(|((key, name), version)| (Key::Cursor(*key, name.clone()), *version));
    logs.chain(cursors).map(|(key, version)| Change { key, version, value: None })
}

/// Drops a deleted topic's records, and its tombstone once every node has deleted its files.
fn bury(catalog: &Catalog, changes: &mut Vec<Change>) {
    let is_node = |id| catalog.nodes.value.entries.contains_key(id);
    for (name, Stored { version, value }) in &catalog.names {
        let mut buried = Vec::new();
        for tombstone in &value.tombstones {
            let mut left = leftovers(catalog, tombstone.id).peekable();
            let is_awaited = tombstone.in_bucket > 0 || tombstone.pending.iter().any(is_node);
            if left.peek().is_none() && !is_awaited {
                buried.push(tombstone.id);
            }
            changes.extend(left.take(MAX_CHANGES.saturating_sub(changes.len())));
        }
        if !buried.is_empty() {
            let mut record = value.clone();
            record.tombstones.retain(|tombstone| !buried.contains(&tombstone.id));
            changes.push(Change::of_name(name, *version, &record));
        }
    }
    // A swap that made a record may have been late. One that never had a leader stands for no data.
    let strays = catalog.logs.iter().filter(|(key, stored)| {
        stored.record.epoch == Epoch(0) && catalog.topic(key.topic).is_none()
    });
    let strays = strays.take(MAX_CHANGES.saturating_sub(changes.len()));
    changes.extend(strays.map(|(key, it)| Change {
        key: Key::Log(*key),
        version: it.version,
        value: None,
    }));
}

/// The swaps that take creations and deletions a step further.
pub(super) fn finish(catalog: &Catalog, mut random: impl FnMut() -> u64) -> Vec<Change> {
    let mut changes = Vec::new();
    found(catalog, &mut random, &mut changes);
    resize(catalog, &mut changes);
    bury(catalog, &mut changes);
    changes
}

/// The swaps that start the next moves.
pub(super) fn moves(catalog: &Catalog, presence: impl Fn(NodeId) -> Presence) -> Vec<Change> {
    Placer::new(catalog, presence).plan().into_iter().map(|topic| replace(catalog, topic)).collect()
}

/// The swaps by which a node says that it has deleted the files of deleted topics.
pub(super) fn confirmations(
    catalog: &Catalog,
    id: NodeId,
    has_files: impl Fn(TopicId) -> bool,
) -> Vec<Change> {
    let confirm = |(name, Stored { version, value }): (&String, &Stored<NameRecord>)| {
        value.tombstones.first()?;
        let (mut record, mut has_changed) = (value.clone(), false);
        for tombstone in record.tombstones.iter_mut().filter(|it| !has_files(it.id)) {
            has_changed |= tombstone.pending.remove(&id);
        }
        has_changed.then(|| Change::of_name(name, *version, &record))
    };
    catalog.names.iter().filter_map(confirm).collect()
}

/// The swap that brings the record of the nodes up to date with the default log's members, and
/// with this node's zone.
pub(super) fn roster(
    catalog: &Catalog,
    members: &Stored<BTreeMap<NodeId, String>>,
    id: NodeId,
    zone: &Option<String>,
) -> Option<Change> {
    let Stored { version, value: old } = &catalog.nodes;
    let mut new = old.clone();
    if members.version > old.members_version {
        new.entries.retain(|id, entry| entry.is_topics_only || members.value.contains_key(id));
        for (&id, address) in &members.value {
            let entry = new.entries.entry(id).or_default();
            (entry.address, entry.is_topics_only) = (address.clone(), false);
        }
        if new != *old {
            new.members_version = members.version;
        }
    }
    new.entries.entry(id).and_modify(|entry| entry.zone.clone_from(zone));
    new.unheard.retain(|id| new.entries.contains_key(id));
    (*version > 0 && new != *old).then(|| Change::of_nodes(*version, &new))
}
