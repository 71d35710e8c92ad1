//! What Kafka's clients can read of the groups. A group of our own members looks like a classic one.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use bytes::Bytes;

use super::classic::Phase;
use super::consumer::JOINING;
use super::directory::Directory;
use super::embedded::CONSUMER;
use super::limits::require_rights;
use super::members::{Protocol, not_found};
use super::messages::{ClientInfo, Code, ConsumerHeartbeat, GroupError, Rights, Sender};
use crate::groups::MemberId;
use crate::groups::group::Group;
use crate::groups::records::StoredOffset;
use crate::topics::{LogKey, TopicId};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    Empty,
    PreparingRebalance,
    CompletingRebalance,
    Assigning,
    Reconciling,
    Stable,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum GroupType {
    /// Its members use tidelog's own client, or did.
    Native,
    Classic,
    Consumer,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Listing {
    pub name: Arc<str>,
    pub group_type: GroupType,
    pub protocol_type: String,
    pub state: State,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TopicPartitions {
    pub id: TopicId,
    pub name: String,
    pub partitions: Vec<u32>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct MemberDescription {
    pub id: MemberId,
    pub instance: Option<String>,
    pub client: ClientInfo,
    /// These two are a classic member's. A rebalance hides the first, and keeps the last assignment.
    pub metadata: Bytes,
    pub assignment: Bytes,
    /// The rest is known where the coordinator assigns.
    pub epoch: i32,
    pub rack: Option<String>,
    pub topics: BTreeSet<String>,
    pub pattern: Option<String>,
    pub assigned: Vec<TopicPartitions>,
    pub target: Vec<TopicPartitions>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Description {
    pub listing: Listing,
    /// The generation, or the group's epoch.
    pub epoch: i32,
    /// That of a stable generation, or the assignor.
    pub protocol: String,
    pub members: Vec<MemberDescription>,
}

/// A group's offsets in one topic.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct FetchedTopic {
    pub name: String,
    /// Set if the caller may not read it.
    pub error: Option<Code>,
    pub offsets: Vec<(LogKey, StoredOffset)>,
}

pub struct View<'a> {
    groups: &'a BTreeMap<Arc<str>, Group>,
    directory: &'a Directory,
    rights: Rights<'a>,
}

fn listing(name: &Arc<str>, group: &Group) -> Listing {
    let (group_type, protocol_type, state) = match group.kafka().protocol() {
        Protocol::None if group.sessions().len() == 0 => {
            (GroupType::Native, CONSUMER, State::Empty)
        }
        Protocol::None => (GroupType::Native, CONSUMER, State::Stable),
        Protocol::Classic(classic) => {
            let state = match classic.header().phase {
                _ if classic.roster().len() == 0 => State::Empty,
                Phase::Empty | Phase::Joining => State::PreparingRebalance,
                Phase::Syncing => State::CompletingRebalance,
                Phase::Stable => State::Stable,
            };
            (GroupType::Classic, &*classic.header().protocol_type, state)
        }
        Protocol::Consumer(it) if it.roster().len() == 0 => {
            (GroupType::Consumer, CONSUMER, State::Empty)
        }
        Protocol::Consumer(it) if it.is_assigning() => {
            (GroupType::Consumer, CONSUMER, State::Assigning)
        }
        Protocol::Consumer(it) if it.is_stable() => (GroupType::Consumer, CONSUMER, State::Stable),
        Protocol::Consumer(_) => (GroupType::Consumer, CONSUMER, State::Reconciling),
    };
    Listing { name: name.clone(), group_type, protocol_type: protocol_type.into(), state }
}

/// `keys` must be in order.
fn by_topic(group: &Group, keys: impl IntoIterator<Item = LogKey>) -> Vec<TopicPartitions> {
    let topic = |keys: &[LogKey]| {
        let (id, partitions) = (keys[0].topic, keys.iter().map(|it| it.index).collect());
        Some(TopicPartitions { id, name: group.offsets().name_of(id)?.into(), partitions })
    };
    Vec::from_iter(keys).chunk_by(|a, b| a.topic == b.topic).filter_map(topic).collect()
}

fn native_members(group: &Group) -> Vec<MemberDescription> {
    let mut owned = BTreeMap::<_, Vec<_>>::new();
    group.sessions().owners().iter().for_each(|(&key, id)| owned.entry(id).or_default().push(key));
    let describe = |(id, topics): (&MemberId, &BTreeSet<TopicId>)| MemberDescription {
        id: id.clone(),
        client: ClientInfo { id: "tidelog".into(), host: String::new() },
        topics: topics.iter().filter_map(|&id| Some(group.offsets().name_of(id)?.into())).collect(),
        assigned: by_topic(group, owned.remove(id).unwrap_or_default()),
        ..MemberDescription::default()
    };
    group.sessions().members().map(describe).collect()
}

impl<'a> View<'a> {
    pub(in crate::groups) fn new(
        groups: &'a BTreeMap<Arc<str>, Group>,
        directory: &'a Directory,
        rights: Rights<'a>,
    ) -> Self {
        Self { groups, directory, rights }
    }

    /// The groups that the caller may see.
    pub fn list(&self) -> Vec<Listing> {
        let groups = self.groups.iter().filter(|(_, it)| it.guarded_names(None).all(self.rights));
        groups.map(|(name, group)| listing(name, group)).collect()
    }

    pub fn describe(&self, name: &str) -> Result<Description, GroupError> {
        let (name, group) = self.groups.get_key_value(name).ok_or_else(|| not_found(name))?;
        require_rights(group.guarded_names(None), self.rights)?;
        let listing = listing(name, group);
        let is_stable = listing.state == State::Stable;
        let (epoch, protocol, members) = match group.kafka().protocol() {
            Protocol::None => (0, if is_stable { "uniform" } else { "" }, native_members(group)),
            Protocol::Classic(classic) => {
                let header = classic.header();
                let shown = |bytes: Option<&Bytes>, is_shown| {
                    bytes.filter(|_| is_shown).cloned().unwrap_or_default()
                };
                let members = classic.roster().iter().map(|(seat, it, _)| MemberDescription {
                    id: it.id.clone(),
                    instance: seat.instance(),
                    client: it.client.clone(),
                    metadata: shown(it.metadata(&header.protocol), is_stable),
                    assignment: shown(Some(&it.assignment), header.has_assignments),
                    ..MemberDescription::default()
                });
                (
                    header.generation,
                    if is_stable { &*header.protocol } else { "" },
                    members.collect(),
                )
            }
            Protocol::Consumer(consumers) => {
                let members = consumers.roster().iter().map(|(seat, it, _)| MemberDescription {
                    id: it.id.clone(),
                    instance: seat.instance(),
                    client: it.client.clone(),
                    epoch: it.epoch,
                    rack: it.rack.clone(),
                    topics: it.named.clone(),
                    pattern: it.pattern.clone(),
                    assigned: by_topic(group, it.assigned.iter().copied()),
                    target: by_topic(group, consumers.target_of(seat)),
                    ..MemberDescription::default()
                });
                (consumers.epoch(), consumers.assignor_name(), members.collect())
            }
        };
        Ok(Description { listing, epoch, protocol: protocol.into(), members })
    }

    /// A group's offsets in the `topics`, or without any in all that it has some in. Those of a
    /// topic that has been deleted do not count, even if another has its name.
    pub fn offsets(
        &self,
        name: &str,
        sender: &Sender,
        topics: Option<&BTreeMap<String, BTreeSet<i32>>>,
    ) -> Result<Vec<FetchedTopic>, GroupError> {
        let group = self.groups.get(name);
        if let Some(group) = group {
            match group.kafka().topics_of(sender) {
                Some(own) => require_rights(own.iter().map(String::as_str), self.rights)?,
                None => require_rights(group.guarded_names(None), self.rights)?,
            }
            if let Protocol::Consumer(consumers) = group.kafka().protocol()
                && !sender.is_outsider()
            {
                consumers.check_epoch(sender)?;
            }
        }
        let fetch = |name: &str, wanted: Option<&BTreeSet<i32>>| {
            let error = (!(self.rights)(name)).then_some(Code::TopicAuthorizationFailed);
            let known = group.zip(self.directory.get(name)).filter(|_| error.is_none());
            let offsets = known.into_iter().flat_map(|(group, it)| group.offsets().of_topic(it.id));
            let offsets = offsets
                .filter(|(key, _)| wanted.is_none_or(|it| it.contains(&key.index.cast_signed())));
            FetchedTopic {
                name: name.into(),
                error,
                offsets: offsets.map(|(key, it)| (key, it.clone())).collect(),
            }
        };
        Ok(match topics {
            Some(topics) => topics.iter().map(|(name, wanted)| fetch(name, Some(wanted))).collect(),
            None => {
                let names =
                    BTreeSet::from_iter(group.into_iter().flat_map(|it| it.offsets().names()));
                names
                    .into_iter()
                    .map(|name| fetch(name, None))
                    .filter(|it| !it.offsets.is_empty())
                    .collect()
            }
        })
    }

    /// The pattern whose [`Matches`](super::Matches) a heartbeat must bring, if any. Matching can
    /// take long, so the driver does it apart from the coordinator.
    pub fn unmatched_pattern(&self, name: &str, heartbeat: &ConsumerHeartbeat) -> Option<String> {
        let ConsumerHeartbeat { sender, pattern, topics, .. } = heartbeat;
        if sender.epoch <= JOINING || pattern.is_some() {
            return pattern.clone().filter(|it| !it.is_empty() && sender.epoch >= JOINING);
        }
        let Protocol::Consumer(group) = self.groups.get(name)?.kafka().protocol() else {
            return None;
        };
        // The topics that a member names are stored together with those that its pattern matches.
        let version = if topics.is_some() { u64::MAX } else { self.directory.version() };
        group.unmatched_pattern(sender, version).cloned()
    }
}
