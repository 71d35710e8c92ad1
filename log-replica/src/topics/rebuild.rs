//! Rebuilds lost records from the copies that the nodes hold, and restarts partitions that have
//! lost their quorum.
//!
//! A rebuilt record has a new cluster id and a far higher epoch. A replica takes it up only if it
//! names that replica's identity, and is deaf to the old leader from then on.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use log_core::{Epoch, Position};
use log_segment::bucket::Published;
use serde::{Deserialize, Serialize};

use super::bucket::restored_record;
use super::catalog::{Catalog, Change};
use super::records::{Label, LogKey, NameRecord, Topic, TopicId};
use super::steward::{first_record, random_id};
use crate::protocol::{
    ClusterId, ClusterRecord, CommitRule, Identity, Member, NodeId, Standing, VersionedRecord,
};

/// A rebuilt record skips this many epochs. Lost members may have taken some that nobody else heard
/// of, and an epoch that is used twice would make different logs look the same.
pub(super) const EPOCH_GAP: u64 = 1 << 16;

/// Whether a partition may have been recovered by force between these two of its epochs, so that an
/// offset of the earlier may name another entry in the later.
pub fn is_recovered_between(earlier: Epoch, later: Epoch) -> bool {
    later.0.saturating_sub(earlier.0) >= EPOCH_GAP / 2
}

/// What one node holds of one partition.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Copy {
    pub key: LogKey,
    pub identity: Identity,
    pub label: Label,
    /// The newest record that it knows.
    pub versioned: VersionedRecord,
    pub position: Position,
}

impl Copy {
    /// Whether `stored` is of the same life of the partition, and no older than its own record.
    pub(super) fn is_superseded_by(&self, stored: &VersionedRecord) -> bool {
        let (own, new) = (&self.versioned.record, &stored.record);
        own.cluster == new.cluster
            && stored.version >= self.versioned.version
            && new.epoch >= own.epoch
    }
}

/// The copies of every node that has answered.
pub type Inventory = BTreeMap<NodeId, Vec<Copy>>;

/// A partition that restarts from one copy, or else from its bucket or from nothing.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Restart {
    pub key: LogKey,
    pub topic: String,
    pub from: Option<NodeId>,
    pub is_from_bucket: bool,
    /// Entries from here on are lost, if there were any.
    pub end: Position,
}

#[derive(Debug, Default)]
pub struct Plan {
    /// To be stored first, so that no topic names a partition whose record is still to come.
    pub logs: Vec<Change>,
    pub names: Vec<Change>,
    pub restarts: Vec<Restart>,
    /// With their topics' names. If there are any, the plan must be made again with what the bucket
    /// holds of them.
    pub to_look_up: Vec<(LogKey, String)>,
}

type Copies<'a> = BTreeMap<NodeId, &'a Copy>;

/// The newest record that any copy knows.
fn newest<'a>(copies: &Copies<'a>) -> Option<&'a ClusterRecord> {
    let records = copies.values().map(|copy| &copy.versioned);
    records.max_by_key(|it| (it.record.epoch, it.version)).map(|it| &it.record)
}

fn epoch_after(copies: &Copies, stored: Option<&ClusterRecord>) -> Epoch {
    let epochs = newest(copies).into_iter().chain(stored).map(|record| record.epoch.0);
    Epoch(epochs.max().unwrap_or(0).saturating_add(EPOCH_GAP))
}

/// Whether a partition needs no help: its record is the newest, and enough of its voters have
/// answered to elect a leader, whether or not they have one right now.
fn can_go_on(stored: &VersionedRecord, copies: &Copies, inventory: &Inventory) -> bool {
    let record = &stored.record;
    let is_ahead = |copy: &&Copy| match copy.versioned.record.cluster == record.cluster {
        true => !copy.is_superseded_by(stored),
        false => copy.versioned.record.epoch >= record.epoch,
    };
    let intact =
        || copies.iter().filter(|(id, it)| record.counts(**id) && record.admits(**id, it.identity));
    let answering = record.seats().filter(|id| inventory.contains_key(id)).count();
    let votes = if record.commit == CommitRule::InSync { answering } else { intact().count() };
    let can_elect = match record.is_unused() {
        true => answering >= record.quorum(),
        false => votes >= record.quorum() && intact().any(|(_, it)| it.position >= record.adopted),
    };
    can_elect && !copies.values().any(is_ahead)
}

/// A record that loses nothing, if enough voters have answered to hold all that was committed. None
/// of them may be running.
fn restored(copies: &Copies, random: &mut impl FnMut() -> u64) -> Option<ClusterRecord> {
    let old = newest(copies)?;
    let is_voter =
        |(id, copy): &(&NodeId, &&Copy)| old.is_voter(**id) && old.admits(**id, copy.identity);
    let voters = || copies.iter().filter(is_voter);
    // They must meet every commit quorum, and be enough for a new one.
    if voters().count() < (old.seats().count() + 1 - old.quorum()).max(old.quorum()) {
        return None;
    }
    let mut record = old.reborn(ClusterId(random_id(random)), epoch_after(copies, None));
    record.adopted = voters().map(|(_, copy)| copy.position).max()?;
    if record.commit == CommitRule::InSync {
        record.in_sync = voters().map(|(&id, _)| id).collect();
    }
    Some(record)
}

/// A record whose only voter has the greatest copy. The others catch up with it.
fn forced(
    copies: &Copies,
    stored: Option<&ClusterRecord>,
    random: &mut impl FnMut() -> u64,
) -> Option<(ClusterRecord, NodeId)> {
    let (&from, greatest) = copies.iter().max_by_key(|(_, copy)| copy.position)?;
    let epoch = epoch_after(copies, stored);
    let mut record = greatest.versioned.record.reborn(ClusterId(random_id(random)), epoch);
    let member = |(&id, copy): (&NodeId, &&Copy)| {
        let standing = if id == from { Standing::Voter } else { Standing::Learner };
        (id, Member { address: Member::by_id(id), identity: Some(copy.identity), standing })
    };
    let same_log = copies.iter().filter(|(_, copy)| copy.versioned.record.log == record.log);
    record.members = same_log.map(member).collect();
    record.in_sync = [from].into_iter().filter(|_| record.commit == CommitRule::InSync).collect();
    record.adopted = greatest.position;
    record.first_offset = record.first_offset.min(greatest.position.offset);
    Some((record, from))
}

/// The topics that the catalog has, and those that only the copies know of. Of two with one name the
/// later counts, since the earlier was deleted before it was made.
fn topics(catalog: &Catalog, inventory: &Inventory) -> Vec<Topic> {
    let mut found = BTreeMap::<&str, (TopicId, &Label)>::new();
    for Copy { key, label, .. } in inventory.values().flatten() {
        let is_later = |(_, known): &(_, &Label)| {
            (label.created, label.revision) > (known.created, known.revision)
        };
        let is_earlier = |it: &Arc<Topic>| it.id != key.topic && it.label.created < label.created;
        if catalog.named(&label.name).is_none_or(is_earlier)
            && !catalog.is_deleted(key.topic)
            && found.get(&*label.name).is_none_or(is_later)
        {
            found.insert(&label.name, (key.topic, label));
        }
    }
    let kept = catalog.topics().filter(|it| !found.contains_key(&*it.label.name));
    let found = found.values().map(|&(id, label)| Topic {
        id,
        label: label.clone(),
        targets: vec![Vec::new(); label.partitions as usize],
        founded: label.partitions,
    });
    kept.map(|topic| Topic::clone(topic)).chain(found).collect()
}

/// The swaps that bring back what the catalog lacks. A partition that cannot go on restarts from
/// its greatest copy, whatever that lacks, if `accepts_loss` says so; or from what is `published`
/// of it, if that is more. The catalog must be no older than the inventory.
pub fn plan(
    catalog: &Catalog,
    inventory: &Inventory,
    published: &BTreeMap<LogKey, Arc<Published>>,
    accepts_loss: impl Fn(&Topic, u32) -> bool,
    mut random: impl FnMut() -> u64,
) -> Plan {
    let mut held = BTreeMap::<LogKey, Copies>::new();
    for (&id, copies) in inventory {
        copies.iter().for_each(|copy| _ = held.entry(copy.key).or_default().insert(id, copy));
    }
    let (mut plan, mut spare) = (Plan::default(), inventory.keys().copied().cycle());
    let is_rebuilding = !catalog.nodes.value.unheard.is_empty();
    let has_heard_all = catalog.nodes.value.entries.keys().all(|id| inventory.contains_key(id));
    for mut topic in topics(catalog, inventory) {
        let labels =
            held.range(topic.id.logs()).flat_map(|(_, it)| it.values()).map(|it| &it.label);
        if let Some(label) =
            labels.max_by_key(|it| it.revision).filter(|it| it.revision > topic.label.revision)
        {
            (topic.label, topic.founded) = (label.clone(), label.partitions);
            topic.targets.resize(label.partitions as usize, Vec::new());
        }
        for key in topic.logs().take(topic.founded as usize) {
            let (copies, stored) = (held.remove(&key).unwrap_or_default(), catalog.logs.get(&key));
            let old = stored.map(|stored| &stored.record);
            // Only after a forced recovery is it certain that no replica without a record runs.
            let lossless =
                (is_rebuilding && stored.is_none()).then(|| restored(&copies, &mut random));
            let mut record = lossless.flatten();
            if record.is_none()
                && !stored.is_some_and(|it| can_go_on(it, &copies, inventory))
                && accepts_loss(&topic, key.index)
            {
                let bucket = published
                    .get(&key)
                    .filter(|it| copies.values().all(|copy| copy.position < it.end.position()));
                let survivor = bucket.is_none().then(|| forced(&copies, old, &mut random));
                let (new, from) = survivor.flatten().unzip();
                let new = new.or_else(|| {
                    let voters = [spare.next()?];
                    let empty = match bucket {
                        Some(it) => restored_record(&topic, &voters, it, &mut random),
                        None => first_record(&topic, &voters, &mut random),
                    };
                    Some(empty.reborn(empty.cluster, epoch_after(&copies, old).max(empty.epoch)))
                });
                plan.restarts.extend(new.as_ref().map(|it| Restart {
                    key,
                    topic: topic.label.name.clone(),
                    from,
                    is_from_bucket: bucket.is_some(),
                    end: bucket.map_or(it.adopted, |it| it.end.position()),
                }));
                record = new;
            }
            let target = &mut topic.targets[key.index as usize];
            if let Some(record) = record.as_ref().or(old.filter(|_| target.is_empty())) {
                let ids: BTreeSet<_> =
                    record.members.keys().map(|&id| (!record.is_voter(id), id)).collect();
                *target = ids.into_iter().map(|(_, id)| id).collect();
            }
            let version = stored.map_or(0, |stored| stored.version);
            plan.logs.extend(record.map(|record| Change::of_log(key, version, &record)));
        }
        if topic.label.settings.is_in_bucket() {
            let restarts = plan.restarts.iter().filter(|it| it.key.topic == topic.id);
            let unknown = restarts.filter(|it| !published.contains_key(&it.key));
            plan.to_look_up.extend(unknown.map(|it| (it.key, it.topic.clone())));
        }
        if catalog.topic(topic.id).is_none_or(|old| **old != topic) {
            let name = topic.label.name.clone();
            let mut old = catalog.names.get(&name).cloned().unwrap_or_default();
            // An earlier topic of this name is buried again if no node has an entry of it.
            let is_empty = |id: &TopicId| {
                let mut copies = held.range(id.logs()).flat_map(|(_, it)| it.values());
                has_heard_all && copies.all(|copy| copy.position.offset.0 == 0)
            };
            let earlier = old.value.live.as_ref().map(|it| it.id).filter(|id| *id != topic.id);
            if let Some(id) = earlier.filter(is_empty) {
                old.value = super::admin::delete(&catalog.nodes.value, old.value, id);
            }
            let record = NameRecord { live: Some(Arc::new(topic)), ..old.value };
            plan.names.push(Change::of_name(&name, old.version, &record));
        }
    }
    plan
}
