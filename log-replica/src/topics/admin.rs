//! What an operator's commands do to the catalog. Each is one swap, so none is ever half done.

use std::sync::Arc;

use log_segment::{Error, ErrorKind, Result};

use super::catalog::Catalog;
pub use super::placement::Presence;
use super::placement::{MAX_PER_NODE, Placer};
use super::records::{Label, NameRecord, Nodes, Tombstone, Topic, TopicId};
use super::settings::Settings;
use crate::protocol::{CommitRule, MAX_MEMBERS, NodeId};

pub const MAX_PER_TOPIC: u32 = 10_000;
pub const MAX_PER_CLUSTER: usize = 100_000;
pub const MAX_NODES: usize = 256;
const MAX_NAME: usize = 249;

/// A partition that moves has one member more.
const MAX_REPLICAS: usize = MAX_MEMBERS - 1;

/// How many deletions of one name may wait for a node that is down.
const MAX_TOMBSTONES: usize = 1000;

fn invalid<T>(message: String) -> Result<T> {
    Err(Error::new(ErrorKind::InvalidInput, message))
}

/// Kafka's rules, so that every topic can be reached by its clients.
pub fn check_name(name: &str) -> Result<()> {
    let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"._-".contains(&byte);
    if (1..=MAX_NAME).contains(&name.len())
        && name.bytes().all(is_allowed)
        && !matches!(name, "." | "..")
    {
        return Ok(());
    }
    let shown: String = name.chars().take(40).collect();
    let more = if shown.len() < name.len() { "..." } else { "" };
    invalid(format!(
        "{shown:?}{more} cannot be a topic's name: use 1 to {MAX_NAME} of a-z, A-Z, 0-9, \".\", \
         \"_\" and \"-\", and not \".\" or \"..\" alone"
    ))
}

/// Whether the cluster keeps the topic for itself. It has as many replicas as there can be, up to 3.
pub fn is_internal(name: &str) -> bool {
    name.starts_with("__")
}

pub fn unknown_topic(name: &str) -> Error {
    Error::new(ErrorKind::NotALog, format!("there is no topic {name:?}: create it first"))
}

pub fn check_index(name: &str, index: u32, partitions: u32) -> Result<()> {
    if index < partitions {
        return Ok(());
    }
    let last = partitions.saturating_sub(1);
    let message = format!("the topic {name:?} has no partition {index}: it has 0 to {last}");
    Err(Error::new(ErrorKind::NotALog, message))
}

/// Checks what needs no catalog.
fn check_label(label: &Label) -> Result<()> {
    let Label { name, partitions, replicas, settings, .. } = label;
    check_name(name)?;
    if !(1..=MAX_PER_TOPIC).contains(partitions) {
        return invalid(format!("a topic has 1 to {MAX_PER_TOPIC} partitions, not {partitions}"));
    }
    if !(1..=MAX_REPLICAS).contains(&(*replicas as usize)) {
        return invalid(format!("a topic has 1 to {MAX_REPLICAS} replicas, not {replicas}"));
    }
    if settings.get("upload_interval").is_some() && !settings.is_in_bucket() {
        return invalid("upload_interval needs local_bytes or local_age".into());
    }
    match settings.min_in_sync() {
        Some(_) if settings.commit() != CommitRule::InSync => {
            invalid("min_in_sync needs commit=in-sync".into())
        }
        Some(least) if least > *replicas as usize => {
            invalid(format!("min_in_sync is {least}, so the topic needs as many replicas"))
        }
        _ => match Settings::OF_COMPACTION.into_iter().find(|it| settings.get(it).is_some()) {
            Some(name) if settings.compaction().is_none() => {
                invalid(format!("{name} needs compact=true"))
            }
            _ => Ok(()),
        },
    }
}

/// Checks a topic that a user wants to make, as far as that needs no catalog.
pub fn check_new(label: &Label) -> Result<()> {
    check_label(label)?;
    match &label.name {
        name if is_internal(name) => {
            invalid(format!("{name:?} starts with \"__\", which is kept for internal topics"))
        }
        _ => Ok(()),
    }
}

/// The number of replicas for a topic that was given none.
pub fn default_replicas(nodes: &Nodes) -> u32 {
    nodes.entries.values().filter(|entry| !entry.is_leaving).count().clamp(1, 3) as u32
}

/// `topic` with its new label, and with targets for the partitions that it gains.
fn relabel(
    catalog: &Catalog,
    presence: impl Fn(NodeId) -> Presence,
    mut topic: Topic,
    label: Label,
) -> Result<Arc<Topic>> {
    check_label(&label)?;
    let mut placer = Placer::new(catalog, presence);
    let ((nodes, up), replicas) = (placer.node_counts(), label.replicas as usize);
    let added = (label.partitions as usize).saturating_sub(topic.targets.len());
    let grows = added > 0 || label.replicas > topic.label.replicas;
    if grows && replicas > nodes {
        return invalid(format!(
            "{replicas} replicas need as many nodes, and the cluster has {nodes}: add some, or ask \
             for fewer replicas"
        ));
    }
    if catalog.topics().map(|it| it.targets.len()).sum::<usize>() + added > MAX_PER_CLUSTER {
        return invalid(format!("a cluster has at most {MAX_PER_CLUSTER} partitions in all"));
    }
    if added > 0 && up < label.settings.min_in_sync().unwrap_or(replicas / 2 + 1) {
        let message = format!("too few nodes are up and able to hold topics: {up} of {nodes}");
        return Err(Error::new(ErrorKind::Unavailable, message));
    }
    let held: usize = topic.targets.iter().map(Vec::len).sum();
    let after = (placer.replicas() + label.partitions as usize * replicas).saturating_sub(held);
    topic.label = label;
    if grows && after > nodes * MAX_PER_NODE || placer.place_new(&mut topic).is_none() {
        return invalid(format!("a node holds at most {MAX_PER_NODE} partitions: add nodes"));
    }
    Ok(Arc::new(topic))
}

/// The record of a name once this topic has been made under it. Repeating that changes nothing.
pub fn create(
    catalog: &Catalog,
    presence: impl Fn(NodeId) -> Presence,
    mut record: NameRecord,
    id: TopicId,
    label: Label,
) -> Result<NameRecord> {
    let name = &label.name;
    match &record.live {
        Some(topic) if topic.id == id => return Ok(record),
        None if record.tombstones.iter().all(|tombstone| tombstone.id != id) => {}
        _ => {
            return Err(Error::new(
                ErrorKind::Conflict,
                format!("the topic {name:?} exists already"),
            ));
        }
    }
    // The caller chooses the id, and must not reach another topic's partitions by it.
    if catalog.topic(id).is_some()
        || catalog.is_deleted(id)
        || catalog.logs.range(id.logs()).next().is_some()
    {
        return Err(Error::new(ErrorKind::Conflict, "that id is another topic's"));
    }
    if record.tombstones.len() >= MAX_TOMBSTONES {
        return invalid(format!(
            "{MAX_TOMBSTONES} deletions of {name:?} wait for a node that is down: start or remove it"
        ));
    }
    let topic = Topic { id, label: label.clone(), targets: Vec::new(), founded: 0 };
    record.live = Some(relabel(catalog, presence, topic, label)?);
    Ok(record)
}

/// The record of a name once its topic has `label`.
pub fn alter(
    catalog: &Catalog,
    presence: impl Fn(NodeId) -> Presence,
    mut record: NameRecord,
    mut label: Label,
) -> Result<NameRecord> {
    let topic = record.live.clone().ok_or_else(|| unknown_topic(&label.name))?;
    let (old, new) = (&topic.label.settings, &label.settings);
    if label.partitions < topic.label.partitions {
        let (name, now) = (&label.name, topic.label.partitions);
        return invalid(format!("{name:?} has {now} partitions, and none can be removed"));
    }
    if (old.commit(), old.min_in_sync()) != (new.commit(), new.min_in_sync()) {
        return invalid(
            "commit and min_in_sync are fixed when a topic is made: make a new one".into(),
        );
    }
    if old.is_in_bucket() && !new.is_in_bucket() {
        return invalid(
            "a topic cannot leave its bucket, which may have the only copy of its oldest entries: \
             raise local_bytes instead"
                .into(),
        );
    }
    if old.is_in_bucket() && old.compaction().is_some() != new.compaction().is_some() {
        return invalid("compact is fixed once a topic is in a bucket: make a new one".into());
    }
    if label != topic.label {
        label.revision += 1;
        record.live = Some(relabel(catalog, presence, Topic::clone(&topic), label)?);
    }
    Ok(record)
}

/// The record of a name once the topic `id` is deleted, which it may be already.
pub fn delete(nodes: &Nodes, mut record: NameRecord, id: TopicId) -> NameRecord {
    if let Some(topic) = record.live.take_if(|topic| topic.id == id) {
        let pending = nodes.entries.keys().copied().collect();
        let in_bucket =
            if topic.label.settings.is_in_bucket() { topic.label.partitions } else { 0 };
        record.tombstones.push(Tombstone { id, pending, in_bucket });
    }
    record
}

/// A topic from a bucket, placed on this cluster's nodes. It has no more replicas than there are
/// of those. Its partitions must have their records before it is stored.
pub fn restore(
    catalog: &Catalog,
    presence: impl Fn(NodeId) -> Presence,
    id: TopicId,
    label: &Label,
) -> Result<Arc<Topic>> {
    let nodes = catalog.nodes.value.entries.values().filter(|it| !it.is_leaving).count() as u32;
    let label = Label { replicas: label.replicas.min(nodes.max(1)), ..label.clone() };
    let topic = Topic { id, label: label.clone(), targets: Vec::new(), founded: label.partitions };
    relabel(catalog, presence, topic, label.clone())
        .map_err(|error| error.context(format_args!("cannot restore {:?}", label.name)))
}

/// `nodes` once `id` is being drained. Every partition must have another node to go to.
pub fn drain(catalog: &Catalog, mut nodes: Nodes, id: NodeId, is_up: bool) -> Result<Nodes> {
    nodes.entries.entry(id).and_modify(|entry| entry.is_leaving = true);
    let left = nodes.entries.values().filter(|entry| !entry.is_leaving).count();
    // One that is dead and holds nothing is of no use to a topic that is short of nodes.
    let is_needed =
        |topic: &Topic| is_up || topic.targets.iter().any(|target| target.contains(&id));
    let wanted =
        |it: &Topic| if is_internal(&it.label.name) { 1 } else { it.label.replicas as usize };
    if let Some(topic) = catalog.topics().find(|it| wanted(it) > left && is_needed(it)) {
        let Label { name, replicas, .. } = &topic.label;
        return invalid(format!(
            "the topic {name:?} has {replicas} replicas, and without node {id} there are {left} \
             nodes: add a node first, or lower that with `topic alter --replicas`"
        ));
    }
    // A topic that was rebuilt has no target for a partition that still awaits its recovery.
    let lost = catalog.topics().find_map(|it| Some(it.id.log(it.first_without_target()?)));
    if let Some(name) = lost.filter(|_| is_up).map(|key| catalog.name_of(key)) {
        return invalid(format!(
            "node {id} may hold the only copy of {name}: use `tidelog recover` first"
        ));
    }
    let replicas: usize = catalog.topics().flat_map(|it| &it.targets).map(Vec::len).sum();
    if replicas > left * MAX_PER_NODE {
        return invalid(format!("a node holds at most {MAX_PER_NODE} partitions: add one first"));
    }
    Ok(nodes)
}
